"""The format of a batch: a MessagePack array of the source's counters and a list of changes.

A change is a kind, a key, and a value, which is nil for a deletion. Object IDs are the source's.

    KEY        object-ID               the value's KEYS record
    DATA       object-ID suffix        a record under the value's prefix
    GARBAGE    object-ID suffix        the suffix that ends a dropped range; empty for no end
    ROW        table-index row-ID      a row of a `RowTable`
    TIMER      kind due payload        the timer's origin
    FRAGMENT                           a part of the value of the next change of another kind
"""

from typing import Final, TypeAlias, final

from librt.strings import read_u64_be
from msgspec import DecodeError, msgpack

from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.keyspace.timers import StoredTimer
from tidelog_node.protocol.replies import CommandError

KEY: Final = 0
DATA: Final = 1
GARBAGE: Final = 2
ROW: Final = 3
TIMER: Final = 4
FRAGMENT: Final = 5

Change: TypeAlias = tuple[int, bytes, bytes | None]

# Upper bounds on the encoding of a batch without changes, and of a change without its data.
_HEADER_BYTES: Final = 64
_CHANGE_BYTES: Final = 16
# It fits any change's key, so that every batch makes progress.
MIN_BATCH_BYTES: Final = 1024
_DECODER: Final = msgpack.Decoder(
    tuple[int, int, int, bytes, list[tuple[int, bytes, bytes | None]]]
)


@final
class TransferBatch:
    """Changes to apply in order, and the state of the source when it read them."""

    def __init__(
        self,
        last_object_id: int,
        last_version: int,
        deletion_resume_ms: int,
        policy_digest: bytes,
        changes: list[Change],
    ) -> None:
        self.last_object_id = last_object_id
        self.last_version = last_version
        self.deletion_resume_ms = deletion_resume_ms
        # Identifies the policies that have been applied to all exported keys; empty if none does.
        self.policy_digest = policy_digest
        self.changes = changes

    def encode(self) -> bytes:
        return msgpack.encode(
            (
                self.last_object_id,
                self.last_version,
                self.deletion_resume_ms,
                self.policy_digest,
                self.changes,
            )
        )


def decode_batch(data: bytes) -> TransferBatch:
    try:
        last_object_id, last_version, resume_ms, policy_digest, changes = _DECODER.decode(data)
    except DecodeError as error:
        raise CommandError(b"ERR invalid slot transfer batch: " + str(error).encode()) from None
    return TransferBatch(last_object_id, last_version, resume_ms, policy_digest, changes)


def encode_timer_key(timer: StoredTimer) -> bytes:
    return bytes([timer.kind]) + pack_u64(timer.due_ms) + timer.payload


def decode_timer_key(key: bytes) -> StoredTimer:
    return StoredTimer(int(read_u64_be(key, 1)), key[0], key[9:], b"")


@final
class ChangeBuffer:
    """Collects the changes of a batch. One that does not fit is deferred to the next batches."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self._free_bytes = 0
        self._deferred_change: Change | None = None
        # The length of the deferred value that fragments have covered.
        self._sent_bytes = 0

    def begin_batch(self, max_bytes: int) -> None:
        self.changes = []
        self._free_bytes = max(max_bytes, MIN_BATCH_BYTES) - _HEADER_BYTES
        change, self._deferred_change = self._deferred_change, None
        if change is None:
            return
        kind, key, value = change
        start, stop = self._sent_bytes, self._sent_bytes + self._free_bytes - _CHANGE_BYTES
        if value is None or len(key) + len(value) <= stop:
            self._sent_bytes = 0
            self.add(kind, key, None if value is None else value[start:])
        else:
            self.add(FRAGMENT, b"", value[start:stop])
            self._sent_bytes = min(stop, len(value))
            self._deferred_change = change

    def add(self, kind: int, key: bytes, value: bytes | None) -> None:
        assert not self.is_full()
        self._free_bytes -= _CHANGE_BYTES + len(key) + (0 if value is None else len(value))
        if self._free_bytes < 0:
            self._deferred_change = (kind, key, value)
        else:
            self.changes.append((kind, key, value))

    def is_full(self) -> bool:
        return self._deferred_change is not None

    def get_deferred_bytes(self) -> int:
        change = self._deferred_change
        return 0 if change is None else len(change[2] or b"") - self._sent_bytes
