"""The key layout of consumer group records, and the size accounting of loaded groups.

Keys follow the stream's prefix for groups:

a                         the freed ID ranges that an ACKED policy has not trimmed yet
h group-ID                a group's header: its name, position and counts
r group-ID b entry-ID     the body of a redriven entry
r group-ID c name-hash    a consumer
r group-ID e entry-ID     the last reason that XNACK gave for a pending entry
r group-ID n node-ID      a node of the pending list
r group-ID o consumer-ID  a consumer's name, to resolve the owner of a range

An ordered group has these too, after `r group-ID q generation`:

c key chunk-index         a full chunk of the IDs in a key's queue
d 0 n node-ID             a node of the set of deferred entries
h entry-ID                the key whose lock an entry holds
k key                     a locked key
r 0 n node-ID             a node of the set of ready entries
"""

from typing import Final

from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.storage.overlay import Overlay, get_prefix_end

FREED_RANGES: Final = b"a"
HEADERS: Final = b"h"
CONTENTS: Final = b"r"

STORED_BODY: Final = b"b"
CONSUMER: Final = b"c"
NODE: Final = b"n"
NACK_REASON: Final = b"e"
CONSUMER_NAME: Final = b"o"
ORDERING: Final = b"q"

QUEUE_CHUNK: Final = b"c"
DEFERRED: Final = b"d"
LOCK_HOLDER: Final = b"h"
KEY_LOCK: Final = b"k"
READY: Final = b"r"


class GroupCache:
    """The limits and usage of all loaded groups. A unit of weight is one range, or 200 bytes."""

    def __init__(self) -> None:
        self.weight = 0
        self.max_weight = 192 * 1024
        # The maximum number of ranges in a leaf, or children in a branch. It determines the
        # records, so it must be equal on all replicas.
        self.node_width = 64
        # The object IDs of the streams whose loaded groups are dirty.
        self.dirty_stream_ids: set[int] = set()


class GroupCacheShare:
    """The part of the cache's weight that the loaded groups of one stream account for."""

    def __init__(self, cache: GroupCache) -> None:
        self.cache = cache
        self.weight = 0
        self._is_released = False

    def add_weight(self, delta: int) -> None:
        if not self._is_released:
            self.weight += delta
            self.cache.weight += delta

    def release(self) -> None:
        """Call when the groups are unloaded. The running command may still use them."""
        self.add_weight(-self.weight)
        self._is_released = True


class GroupRecords:
    """The records of one group. They share a key prefix, so one operation drops them all."""

    def __init__(self, records: Overlay, cache_share: GroupCacheShare, prefix: bytes) -> None:
        self.cache = cache_share.cache
        self.cache_share = cache_share
        self.preemption = records.preemption
        self._records = records
        self._prefix = prefix

    def open_namespace(self, kind: bytes, number: int) -> "GroupRecords":
        return GroupRecords(self._records, self.cache_share, self._prefix + kind + pack_u64(number))

    def get(self, kind: bytes, suffix: bytes) -> bytes | None:
        return self._records.get(self._prefix + kind + suffix)

    def put(self, kind: bytes, suffix: bytes, record: bytes) -> None:
        self._records.put(self._prefix + kind + suffix, record)

    def delete(self, kind: bytes, suffix: bytes) -> None:
        self._records.delete(self._prefix + kind + suffix)

    def get_all(self, kind: bytes) -> list[bytes]:
        return [record for _, record in self._records.scan_prefix(self._prefix + kind)]

    def get_first(self, kind: bytes, count: int) -> list[bytes]:
        return [record for _, record in self.scan_from(kind, b"", count)]

    def scan_from(self, kind: bytes, start: bytes, count: int) -> list[tuple[bytes, bytes]]:
        """Return the suffix and the value of up to `count` records, from the suffix `start` on."""
        prefix = self._prefix + kind
        rows = self._records.scan(prefix + start, get_prefix_end(prefix), count)
        return [(key[len(prefix) :], record) for key, record in rows]

    def scan_suffixes(self, kind: bytes, start: bytes, stop: bytes, count: int) -> list[bytes]:
        prefix = self._prefix + kind
        keys = self._records.scan_keys(prefix + start, prefix + stop, count)
        return [key[len(prefix) :] for key in keys]

    def has_any(self, kind: bytes, low_suffix: bytes, high_suffix: bytes) -> bool:
        """Return True if a record of `kind` exists from `low_suffix` to `high_suffix`."""
        return bool(self.scan_suffixes(kind, low_suffix, high_suffix + b"\0", 1))

    def require_by_id(self, kind: bytes, record_id: int) -> bytes:
        return self.require(kind, pack_u64(record_id))

    def require(self, kind: bytes, suffix: bytes) -> bytes:
        """Return a record that another record refers to. A missing one means corruption."""
        record = self.get(kind, suffix)
        if record is None:
            raise self._records.build_corruption_error(
                f"consumer group record {kind.decode()}/{suffix.hex()} is missing "
                f"(group prefix {self._prefix.hex()})"
            )
        return record

    def put_by_id(self, kind: bytes, record_id: int, record: bytes) -> None:
        self.put(kind, pack_u64(record_id), record)

    def delete_by_id(self, kind: bytes, record_id: int) -> None:
        self.delete(kind, pack_u64(record_id))

    def drop_all(self) -> None:
        self._records.drop_prefix(self._prefix)
