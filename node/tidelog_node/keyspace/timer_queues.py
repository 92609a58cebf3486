"""The records that keep timers in order of due time. After TIMERS, their keys are:

    due kind payload                the shared queue of cluster version 1
    0xf0 kind due payload           a queue for each kind
    0xf1 kind owner due payload     a queue for each owner, if a key can own many such timers
    0xf2 kind owner                 the head of an owner's queue
    0xf3 kind due payload           a parked timer: it fell due while its key was inert
    0xf3 kind 0 owner               a parked owner, whose timers stay in its queue

An owner is a key. Unless it is parked, its queue has one entry in the kind's queue, whose payload
is the owner.
"""

from typing import Final

from librt.strings import BytesWriter, read_u64_be, write_u64_be
from mypy_extensions import u64

from tidelog_node.keyspace.layout import TIMERS, pack_u8, pack_u64
from tidelog_node.storage.overlay import Overlay, get_prefix_end

KIND_QUEUES: Final = TIMERS + b"\xf0"
OWNER_QUEUES: Final = TIMERS + b"\xf1"
OWNER_HEADS: Final = TIMERS + b"\xf2"
PARKED_TIMERS: Final = TIMERS + b"\xf3"

_NOT_COMPUTED: Final = -1
_COUNT_BATCH_SIZE: Final = 1024


class TimerQueue:
    """The records from `prefix` to `stop`. Each key is `prefix`, a due time and a payload."""

    def __init__(self, records: Overlay, prefix: bytes, stop: bytes) -> None:
        self.prefix = prefix
        self.stop = stop
        self._records = records
        # A lower bound on all keys. Scans start here to skip the deletions of fired timers.
        self._scan_start = prefix
        self._next_due_ms = _NOT_COMPUTED

    def put(self, due_ms: int, payload: bytes, value: bytes, is_new: bool = False) -> None:
        """With `is_new`, which promises that the timer is missing, cancelling it is cheaper."""
        key = self._build_key(due_ms, payload)
        if is_new:
            self._records.insert(key, value)
        else:
            self._records.put(key, value)
        if self._next_due_ms <= 0 or due_ms <= self._next_due_ms:
            self._scan_start = min(self._scan_start, key)
            if self._next_due_ms != _NOT_COMPUTED:
                self._next_due_ms = due_ms

    def get(self, due_ms: int, payload: bytes) -> bytes | None:
        return self._records.get(self._build_key(due_ms, payload))

    def delete(self, due_ms: int, payload: bytes) -> bytes:
        """Return the key that was deleted."""
        key = self._build_key(due_ms, payload)
        self._records.delete(key)
        if due_ms == self._next_due_ms:
            self._next_due_ms = _NOT_COMPUTED
        return key

    def get_next_due_ms(self) -> int:
        """Return 0 if the queue is empty."""
        if self._next_due_ms == _NOT_COMPUTED:
            first_keys = self._records.scan_keys(self._scan_start, self.stop, 1)
            self._scan_start = first_keys[0] if first_keys else self.stop
            self._next_due_ms = self.split_key(first_keys[0])[0] if first_keys else 0
        return self._next_due_ms

    def may_contain(self, due_ms: int) -> bool:
        return self._next_due_ms == _NOT_COMPUTED or 0 < self._next_due_ms <= due_ms

    def scan_due(self, now_ms: int, limit: int) -> list[tuple[bytes, bytes]]:
        return self._records.scan(self._scan_start, self.prefix + pack_u64(now_ms + 1), limit)

    def split_key(self, key: bytes) -> tuple[int, bytes]:
        """Return the due time and the payload."""
        return int(read_u64_be(key, len(self.prefix))), key[len(self.prefix) + 8 :]

    def _build_key(self, due_ms: int, payload: bytes) -> bytes:
        return _build_timer_key(self.prefix, due_ms, payload)


class OwnerQueue:
    """One owner's timers of one kind.

    Its head record holds the due time of its entry in `kind_queue`, followed by its first key.
    After `move` or `delete`, that key is only a lower bound, and the entry falls due early.
    """

    def __init__(self, records: Overlay, kind_queue: TimerQueue, kind: int, owner: bytes) -> None:
        self._records = records
        self._kind_queue = kind_queue
        self._owner = owner
        suffix = pack_u8(kind) + owner
        self._prefix = OWNER_QUEUES + suffix
        self._head_key = OWNER_HEADS + suffix

    def put(self, due_ms: int, payload: bytes, value: bytes) -> None:
        key = self._build_key(due_ms, payload)
        self._records.put(key, value)
        head = self._records.get(self._head_key)
        if head is None or key < head[8:]:
            self._replace_head(head, due_ms, key)

    def move(self, old_due_ms: int, due_ms: int, payload: bytes, value: bytes) -> None:
        """Reschedule a timer that exists. A later time changes only its own records."""
        self.delete(old_due_ms, payload)
        if due_ms >= old_due_ms:
            self._records.insert(self._build_key(due_ms, payload), value)
        else:
            self.put(due_ms, payload, value)

    def get(self, due_ms: int, payload: bytes) -> bytes | None:
        return self._records.get(self._build_key(due_ms, payload))

    def delete(self, due_ms: int, payload: bytes) -> bytes:
        """Return the key that was deleted. If it may have been the last, call `requeue`."""
        key = self._build_key(due_ms, payload)
        self._records.delete(key)
        return key

    def get_first_key(self) -> bytes:
        """Return a lower bound on the keys, or b"" if the queue is empty."""
        return (self._records.get(self._head_key) or b"")[8:]

    def has_first_key(self) -> bool:
        """Return whether `get_first_key` names a timer that exists."""
        key = self.get_first_key()
        return len(key) > 0 and self._records.get(key) is not None

    def scan_due(self, now_ms: int, limit: int) -> list[tuple[bytes, bytes]]:
        start = self.get_first_key()
        stop = self._prefix + pack_u64(now_ms + 1)
        return self._records.scan(start, stop, limit) if start and start < stop else []

    def count_due(self, now_ms: int, limit: int) -> int:
        """Count up to `limit` of the timers that are due at `now_ms`."""
        start = self.get_first_key()
        stop = self._prefix + pack_u64(now_ms + 1)
        count = 0
        while start and start < stop and count < limit:
            keys = self._records.scan_keys(start, stop, min(limit - count, _COUNT_BATCH_SIZE))
            count += len(keys)
            start = keys[-1] + b"\0" if keys else stop
        return count

    def list_first(self, limit: int) -> list[tuple[int, bytes]]:
        """Return the due time and the payload of the first `limit` timers."""
        start = self.get_first_key()
        keys = self._records.scan_keys(start, get_prefix_end(self._prefix), limit) if start else []
        return [split_owner_key(key, len(self._owner)) for key in keys]

    def requeue(self, now_ms: int) -> None:
        """Queue the owner for its first timer, behind the owners that are due before `now_ms`."""
        head = self._records.get(self._head_key)
        if head is None:
            return
        first_keys = self._records.scan_keys(head[8:], get_prefix_end(self._prefix), 1)
        if first_keys:
            due_ms = int(read_u64_be(first_keys[0], len(self._prefix)))
            self._replace_head(head, max(due_ms, now_ms), first_keys[0])
        else:
            self._kind_queue.delete(int(read_u64_be(head, 0)), self._owner)
            self._records.delete(self._head_key)

    def dequeue(self) -> None:
        """Remove the owner from the kind's queue, so that none of its timers fires."""
        head = self._records.get(self._head_key)
        if head is not None:
            self._kind_queue.delete(int(read_u64_be(head, 0)), self._owner)

    def _replace_head(self, head: bytes | None, due_ms: int, first_key: bytes) -> None:
        if head is not None:
            self._kind_queue.delete(int(read_u64_be(head, 0)), self._owner)
        self._kind_queue.put(due_ms, self._owner, b"")
        self._records.put(self._head_key, pack_u64(due_ms) + first_key)

    def _build_key(self, due_ms: int, payload: bytes) -> bytes:
        return _build_timer_key(self._prefix, due_ms, payload[len(self._owner) :])


class ParkedTimers:
    """The timers that wait for their slot to be served. They keep their due time and payload."""

    def __init__(self, records: Overlay) -> None:
        self._records = records
        # False saves `get` and `delete` their record access.
        self._may_have_timers = self._has_timers()

    def put(self, due_ms: int, kind: int, payload: bytes, origin: bytes) -> None:
        self._records.put(_build_parked_key(due_ms, kind, payload), origin)
        self._may_have_timers = True

    def get(self, due_ms: int, kind: int, payload: bytes) -> bytes | None:
        if not self._may_have_timers:
            return None
        return self._records.get(_build_parked_key(due_ms, kind, payload))

    def delete(self, due_ms: int, kind: int, payload: bytes) -> None:
        if self.get(due_ms, kind, payload) is not None:
            self._records.delete(_build_parked_key(due_ms, kind, payload))

    def scan(self, start: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        return self._records.scan(max(start, PARKED_TIMERS), get_prefix_end(PARKED_TIMERS), limit)

    def end_scan(self) -> None:
        self._may_have_timers = self._has_timers()

    def _has_timers(self) -> bool:
        return len(self.scan(b"", 1)) > 0


def _build_timer_key(prefix: bytes, due_ms: int, suffix: bytes) -> bytes:
    writer = BytesWriter()
    writer.write(prefix)
    write_u64_be(writer, u64(due_ms))
    writer.write(suffix)
    return writer.getvalue()


def _build_parked_key(due_ms: int, kind: int, payload: bytes) -> bytes:
    return _build_timer_key(PARKED_TIMERS + pack_u8(kind), due_ms, payload)


def split_kind_key(key: bytes) -> tuple[int, int, bytes]:
    """Return the due time, the kind and the payload of a parked timer, or one in a kind's queue."""
    kind_index = len(KIND_QUEUES)
    return int(read_u64_be(key, kind_index + 1)), key[kind_index], key[kind_index + 9 :]


def split_owner_key(key: bytes, owner_bytes: int) -> tuple[int, bytes]:
    """Return the due time and the payload in the key of an owner's timer."""
    owner_start = len(OWNER_QUEUES) + 1
    due_start = owner_start + owner_bytes
    return int(read_u64_be(key, due_start)), key[owner_start:due_start] + key[due_start + 8 :]
