"""The ordered key-value interface, and the overlay that buffers writes until a checkpoint."""

from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64, mypyc_attr, u8

from tidelog_node.preemption import Preemption
from tidelog_node.storage.key_index import KeyIndex

MAX_KEY_BYTES: Final = 500
# A garbage marker's key is this byte plus the start of a range to delete. Its value is the end.
GARBAGE_PREFIX: Final = b"~"
# Its value is the cluster version, as one byte. A store at version 1 lacks this record.
CLUSTER_VERSION_KEY: Final = b"V"
# Its value is the state of the shard. A store without shards lacks this record.
SHARD_KEY: Final = b"X"

CHANGE_OVERHEAD_BYTES: Final = 256
_MAX_BATCH_SIZE: Final = 1024
# Copying, checking or decompressing this many bytes is one unit of work.
BYTES_PER_WORK_UNIT: Final = 2048
# It is compared by identity, and no record has this object as its value.
_UNCHANGED: Final = bytes(2)


class StoreClosedError(Exception):
    """The store has been closed, for example because a snapshot is replacing it."""


def get_prefix_end(prefix: bytes) -> bytes:
    """Return the smallest key that is greater than every key that starts with `prefix`."""
    size: i64 = len(prefix)
    while prefix[size - 1] == 0xFF:
        size -= 1
    writer = BytesWriter()
    writer.write(prefix)
    writer.truncate(size)
    writer[size - 1] = u8(prefix[size - 1] + 1)
    return writer.getvalue()


@mypyc_attr(weakrefs=True)
class RecordView:
    """Read access to ordered records. Ranges include `start` and exclude `stop`."""

    def get(self, key: bytes) -> bytes | None:
        raise NotImplementedError

    def select_range(
        self, start: bytes, stop: bytes, limit: int, reverse: bool, needs_values: bool
    ) -> list[tuple[bytes, bytes]]:
        """Return up to `limit` records. Unless `needs_values`, their values are unspecified."""
        raise NotImplementedError

    def build_corruption_error(self, problem: str) -> Exception:
        """Return the error to raise when the records are inconsistent."""
        raise NotImplementedError

    def get_change_overhead_bytes(self) -> int:
        """Return what each changed record counts towards the next checkpoint, beyond its size."""
        return CHANGE_OVERHEAD_BYTES

    def scan(
        self, start: bytes, stop: bytes, limit: int, reverse: bool = False
    ) -> list[tuple[bytes, bytes]]:
        return self.select_range(start, stop, limit, reverse, True)

    def scan_keys(
        self, start: bytes, stop: bytes, limit: int, reverse: bool = False
    ) -> list[bytes]:
        return [key for key, _ in self.select_range(start, stop, limit, reverse, False)]

    def scan_prefix(self, prefix: bytes) -> list[tuple[bytes, bytes]]:
        """Return every record whose key starts with `prefix`."""
        rows: list[tuple[bytes, bytes]] = []
        start = prefix
        while True:
            batch = self.scan(start, get_prefix_end(prefix), _MAX_BATCH_SIZE)
            rows += batch
            if len(batch) < _MAX_BATCH_SIZE:
                return rows
            start = batch[-1][0] + b"\0"


class RecordObserver:
    """Receives each change to an overlay, while the record exists. It may only read records."""

    def handle_put(self, key: bytes, value: bytes) -> None:
        """Called after the record is stored."""
        raise NotImplementedError

    def handle_delete(self, key: bytes) -> None:
        """Called before the record is deleted."""
        raise NotImplementedError


@final
class Overlay(RecordView):
    """An in-memory write buffer over a parent view. Reads see the buffered changes first."""

    def __init__(self, parent: RecordView) -> None:
        self.parent = parent
        # Each access reports its work first, so any loop over records can be preempted.
        self.preemption = Preemption()
        # A value of None is a deletion.
        self.changes: dict[bytes, bytes | None] = {}
        self.changed_bytes: i64 = 0
        self.change_overhead_bytes: i64 = parent.get_change_overhead_bytes()
        self.has_garbage = False
        # The keys in `changes` other than the deletions, which a scan need not visit in order.
        self._index = KeyIndex(self.changes)
        # The keys in `changes` that the parent is known to lack.
        self._new_keys: set[bytes] = set()
        # Set only while this node exports slots.
        self.observer: RecordObserver | None = None

    def get(self, key: bytes) -> bytes | None:
        self.preemption.add_work(2)
        value = self.changes.get(key, _UNCHANGED)
        if value is not _UNCHANGED:
            return value
        value = self.parent.get(key)
        if value is not None:
            self.preemption.add_work(len(value) // BYTES_PER_WORK_UNIT)
        return value

    def put(self, key: bytes, value: bytes) -> None:
        assert len(key) <= MAX_KEY_BYTES
        self.preemption.add_work(len(value) // BYTES_PER_WORK_UNIT)
        self._record_change(key, value)
        self.changed_bytes += len(value)
        if self.observer is not None:
            self.observer.handle_put(key, value)

    def insert(self, key: bytes, value: bytes) -> None:
        """Like `put`, for a missing `key`.

        Deleting it before the next checkpoint then leaves no deletion for scans to skip.
        """
        old_count = len(self.changes)
        self.put(key, value)
        if len(self.changes) > old_count:
            self._new_keys.add(key)

    def delete(self, key: bytes) -> None:
        if self.observer is not None:
            self.observer.handle_delete(key)
        self._record_change(key, None)
        if key in self._new_keys:
            self._new_keys.remove(key)
            del self.changes[key]
            self.changed_bytes -= len(key) + self.change_overhead_bytes

    def drop_range(self, start: bytes, stop: bytes) -> None:
        """Mark a range as garbage, for later checkpoints to delete. Never access it again."""
        self.put(GARBAGE_PREFIX + start, stop)
        self.has_garbage = True

    def drop_prefix(self, prefix: bytes) -> None:
        self.drop_range(prefix, get_prefix_end(prefix))

    def freeze(self) -> "Overlay":
        """Move all changes into a new overlay, which becomes the parent, and return it."""
        frozen = Overlay(self.parent)
        frozen.changes, self.changes = self.changes, {}
        frozen._index, self._index = self._index, KeyIndex(self.changes)
        self._new_keys = set()
        self.change_overhead_bytes = frozen.change_overhead_bytes
        frozen.preemption = self.preemption
        frozen.changed_bytes, self.changed_bytes = self.changed_bytes, 0
        frozen.has_garbage, self.has_garbage = self.has_garbage, False
        self.parent = frozen
        return frozen

    def copy_onto(self, base: RecordView) -> "Overlay":
        """Return a copy of the changes in this overlay and its ancestors, with `base` as parent."""
        parent = self.parent
        copy = parent.copy_onto(base) if isinstance(parent, Overlay) else Overlay(base)
        for key, value in self.changes.items():
            self.preemption.add_work()
            copy._record_change(key, value)
        return copy

    def build_corruption_error(self, problem: str) -> Exception:
        return self.parent.build_corruption_error(problem)

    def select_range(
        self, start: bytes, stop: bytes, limit: int, reverse: bool, needs_values: bool
    ) -> list[tuple[bytes, bytes]]:
        rows: list[tuple[bytes, bytes]] = []
        batch_size = min(limit, _MAX_BATCH_SIZE)
        while len(rows) < limit and start < stop:
            own_keys = self._index.select_keys(start, stop, batch_size, reverse, self.preemption)
            # Values can be large, so if the batch exceeds `limit`, load only those returned.
            has_values = needs_values and batch_size <= limit - len(rows)
            parent_rows = self.parent.select_range(start, stop, batch_size, reverse, has_values)
            self.preemption.add_work(2 + len(own_keys) + len(parent_rows))
            last_key = self._merge_batches(
                own_keys, parent_rows, batch_size, reverse, needs_values, has_values, rows, limit
            )
            if last_key is None:
                break
            if reverse:
                stop = last_key
            else:
                start = last_key + b"\0"
            # Deletions hid some of the parent's records. A larger batch skips more of them at once.
            batch_size = min(batch_size * 2, _MAX_BATCH_SIZE)
        return rows

    def _merge_batches(
        self,
        own_keys: list[bytes],
        parent_rows: list[tuple[bytes, bytes]],
        batch_size: int,
        reverse: bool,
        needs_values: bool,
        has_values: bool,
        rows: list[tuple[bytes, bytes]],
        limit: int,
    ) -> bytes | None:
        """Merge a batch of this overlay's keys and a batch of the parent's records into `rows`.

        Return the last merged key if a full batch was exhausted, so that the caller must fetch
        more. Otherwise return None.
        """
        own_index = parent_index = 0
        while len(rows) < limit and (own_index < len(own_keys) or parent_index < len(parent_rows)):
            is_own = parent_index == len(parent_rows)
            if not is_own and own_index < len(own_keys):
                key, parent_key = own_keys[own_index], parent_rows[parent_index][0]
                is_own = key >= parent_key if reverse else key <= parent_key
                if key == parent_key:
                    parent_index += 1
            value: bytes | None
            if is_own:
                key = own_keys[own_index]
                value = self.changes[key]
                own_index += 1
            else:
                key, value = parent_rows[parent_index]
                parent_index += 1
                if key in self.changes:
                    value = None
                elif needs_values and not has_values:
                    value = self.get(key)
                elif value is not None and len(value) >= BYTES_PER_WORK_UNIT:
                    self.preemption.add_work(len(value) // BYTES_PER_WORK_UNIT)
            if value is not None:
                rows.append((key, value))
            if own_index == batch_size or parent_index == batch_size:
                return key
        return None

    def _record_change(self, key: bytes, value: bytes | None) -> None:
        self.preemption.add_work()
        old_count = len(self.changes)
        old_value = self.changes.setdefault(key, value)
        if len(self.changes) > old_count:
            self.changed_bytes += len(key) + self.change_overhead_bytes
        else:
            self.changes[key] = value
            if old_value is not None:
                self.changed_bytes -= len(old_value)
                if value is None:
                    self._index.remove(key)
                return
        if value is not None:
            self._index.add(key)
