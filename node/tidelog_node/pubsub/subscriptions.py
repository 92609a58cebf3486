"""Subscriber counts. Each node replicates its own, so that any node can report the total.

key:    SUBSCRIPTIONS | kind (1) | hash of the name (16) | node ID (8)
value:  subscriber count (8) | name
"""

from typing import Final, final

from librt.strings import read_u64_be
from xxhash import xxh3_128_digest

from tidelog_node.keyspace.layout import SUBSCRIPTIONS, pack_u64
from tidelog_node.protocol.glob import Glob
from tidelog_node.storage.overlay import Overlay, get_prefix_end

# The events for a published message. Their details are the channel and the message.
PUBLISHED: Final = "published"
SHARD_PUBLISHED: Final = "shard-published"

# The kinds of subscription.
CHANNEL: Final = b"c"
PATTERN: Final = b"p"
SHARD_CHANNEL: Final = b"s"

_PATTERN_PREFIX: Final = SUBSCRIPTIONS + PATTERN
_U64_BYTES: Final = 8
# A bucket is the records that share their kind and the first byte of their hash.
_BUCKET_PREFIX_BYTES: Final = 3
_MAX_CACHED_BYTES: Final = 1024 * 1024
_CACHED_ITEM_OVERHEAD_BYTES: Final = 192
_MAX_CACHED_GLOBS: Final = 256
_MAX_CACHED_PATTERN_BYTES: Final = 256


@final
class Row:
    """One node's count of the subscribers of a channel or pattern."""

    def __init__(self, key: bytes, record: bytes) -> None:
        self.node_id = int(read_u64_be(key, len(key) - _U64_BYTES))
        self.name = record[_U64_BYTES:]
        self.count = int(read_u64_be(record, 0))


@final
class SubscriberCounts:
    """Reads and changes the counts. It caches those that each PUBLISH needs."""

    def __init__(self, records: Overlay) -> None:
        self._records = records
        self._rows_by_prefix: dict[bytes, list[Row]] = {}
        self._cached_bytes = 0
        # Most channels have no subscriber, and there are too many of those to cache.
        self._is_empty_by_bucket: dict[bytes, bool] = {}
        self._globs: dict[bytes, Glob] = {}

    def find_channel_rows(self, kind: bytes, channel: bytes) -> list[Row]:
        prefix = _get_prefix(kind, channel)
        if self._is_bucket_empty(prefix[:_BUCKET_PREFIX_BYTES]):
            return []
        return [row for row in self._load_rows(prefix) if row.name == channel]

    def find_receiver_rows(self, kind: bytes, channel: bytes) -> list[Row]:
        """Like `find_channel_rows`, and also the rows of the patterns that receive its messages."""
        rows = self.find_channel_rows(kind, channel)
        if kind == CHANNEL:
            for row in self._load_rows(_PATTERN_PREFIX):
                if self._get_glob(row.name).matches(channel, self._records.preemption):
                    rows.append(row)
        return rows

    def find_names(self, kind: bytes, node_ids: set[int] | None) -> set[bytes]:
        """Return the channels or patterns that have subscribers on `node_ids`."""
        return {row.name for row in _select_rows(self._load_rows(SUBSCRIPTIONS + kind), node_ids)}

    def set_count(self, node_id: int, kind: bytes, name: bytes, count: int) -> None:
        prefix = _get_prefix(kind, name)
        if count:
            self._records.put(prefix + pack_u64(node_id), pack_u64(count) + name)
        else:
            self._records.delete(prefix + pack_u64(node_id))
        self._rows_by_prefix.pop(prefix, None)
        self._rows_by_prefix.pop(SUBSCRIPTIONS + kind, None)
        if count:
            self._is_empty_by_bucket[prefix[:_BUCKET_PREFIX_BYTES]] = False
        else:
            self._is_empty_by_bucket.pop(prefix[:_BUCKET_PREFIX_BYTES], None)

    def clear_node(self, node_id: int) -> None:
        suffix = pack_u64(node_id)
        for key, _ in self._records.scan_prefix(SUBSCRIPTIONS):
            if key.endswith(suffix):
                self._records.delete(key)
        self._rows_by_prefix.clear()
        self._is_empty_by_bucket.clear()

    def _is_bucket_empty(self, prefix: bytes) -> bool:
        is_empty = self._is_empty_by_bucket.get(prefix)
        if is_empty is None:
            is_empty = not self._records.scan_keys(prefix, get_prefix_end(prefix), 1)
            self._is_empty_by_bucket[prefix] = is_empty
        return is_empty

    def _get_glob(self, pattern: bytes) -> Glob:
        glob = self._globs.get(pattern)
        if glob is None:
            glob = Glob(pattern)
            if len(pattern) <= _MAX_CACHED_PATTERN_BYTES:
                if len(self._globs) == _MAX_CACHED_GLOBS:
                    self._globs.clear()
                self._globs[pattern] = glob
        return glob

    def _load_rows(self, prefix: bytes) -> list[Row]:
        rows = self._rows_by_prefix.get(prefix)
        if rows is None:
            rows = self._rows_by_prefix[prefix] = _read_rows(self._records, prefix)
            self._cached_bytes += _CACHED_ITEM_OVERHEAD_BYTES * (1 + len(rows))
            self._cached_bytes += sum([len(row.name) for row in rows])
            if self._cached_bytes > _MAX_CACHED_BYTES:
                self._rows_by_prefix.clear()
                self._cached_bytes = 0
        self._records.preemption.add_work(len(rows))
        return rows


def has_subscribers(records: Overlay, node_id: int) -> bool:
    return bool(_select_rows(_read_rows(records, SUBSCRIPTIONS), {node_id}))


def count_subscribers(rows: list[Row], node_ids: set[int] | None) -> int:
    total = 0
    for row in _select_rows(rows, node_ids):
        total += row.count
    return total


def _get_prefix(kind: bytes, name: bytes) -> bytes:
    digest: bytes = xxh3_128_digest(name)
    return SUBSCRIPTIONS + kind + digest


def _read_rows(records: Overlay, prefix: bytes) -> list[Row]:
    return [Row(key, record) for key, record in records.scan_prefix(prefix)]


def _select_rows(rows: list[Row], node_ids: set[int] | None) -> list[Row]:
    """A `node_ids` of None selects all nodes."""
    return rows if node_ids is None else [row for row in rows if row.node_id in node_ids]
