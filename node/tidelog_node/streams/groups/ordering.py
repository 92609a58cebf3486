"""The state of a group that orders its entries by key. See docs/ordering.md."""

from collections.abc import Iterator
from typing import Final, final

from librt.strings import BytesWriter

from tidelog_node.protocol.entry_id import MAX_ID, pack_id
from tidelog_node.protocol.entry_interval import create_interval
from tidelog_node.streams.groups.key_locks import KeyLockTable
from tidelog_node.streams.groups.packing import RecordReader, write_bytes, write_id, write_varint
from tidelog_node.streams.groups.pending import PendingList
from tidelog_node.streams.groups.records import DEFERRED, ORDERING, READY, GroupRecords
from tidelog_node.streams.pending_range import NO_OWNER, PendingRange

ADOPTION_COMPLETE: Final = MAX_ID

_LOCKS_PER_PAGE: Final = 1024


def create_id_range(first_id: int, last_id: int, has_stored_body: bool = False) -> PendingRange:
    """Return an element for a `PendingList` that serves as a set of IDs."""
    return PendingRange(create_interval(first_id, last_id), NO_OWNER, 0, 0, 0, has_stored_body)


@final
class GroupOrdering:
    """The key locks of a group, and the entries that it has passed over because of them.

    A *deferred* entry is before the group's position but has not been delivered. It waits in its
    key's queue until it gets the lock, and is then also *ready*.
    """

    def __init__(self, group_records: GroupRecords, generation: int) -> None:
        # Part of every record key, so that a reset takes constant time.
        self.generation = generation
        self.records = group_records.open_namespace(ORDERING, generation)
        self.locks = KeyLockTable(self.records, 0, 0)
        self.deferred = PendingList(self.records.open_namespace(DEFERRED, 0))
        self.ready = PendingList(self.records.open_namespace(READY, 0))
        self.deferred_count = 0
        self.ready_count = 0
        # The ORDERBY field of the last read, or b"" if there was none.
        self.field = b""
        # The pending entries after this ID were delivered without a lock, and must be given one.
        self.adopted_id = ADOPTION_COMPLETE
        # The due time of the timer that defers a long backlog; 0 if it is not set.
        self.deferral_due_ms = 0

    def save(self, writer: BytesWriter) -> None:
        """Write the dirty records, and append this state's fields to the group's header."""
        self.locks.save()
        write_varint(writer, self.locks.key_count)
        write_varint(writer, self.locks.holder_count)
        write_varint(writer, self.deferred_count)
        write_varint(writer, self.ready_count)
        write_bytes(writer, self.field)
        write_id(writer, self.adopted_id)
        write_varint(writer, self.deferral_due_ms)
        for id_set in (self.deferred, self.ready):
            id_set.save()
            id_set.write_header(writer)

    def read_header(self, reader: RecordReader) -> None:
        key_count = reader.read_varint()
        self.locks = KeyLockTable(self.records, key_count, reader.read_varint())
        self.deferred_count = reader.read_varint()
        self.ready_count = reader.read_varint()
        self.field = reader.read_bytes()
        self.adopted_id = reader.read_id()
        self.deferral_due_ms = reader.read_varint()
        self.deferred.read_header(reader)
        self.ready.read_header(reader)

    def is_deferred(self, entry_id: int) -> bool:
        return self.deferred_count > 0 and self.deferred.contains(entry_id)

    def defer_entry(self, entry_id: int, key: bytes, has_stored_body: bool) -> None:
        """Add an entry that is neither pending nor deferred to the end of its key's queue."""
        self.deferred.add(create_id_range(entry_id, entry_id, has_stored_body))
        self.deferred_count += 1
        # It can still be ready if it was claimed with FORCE before a read took it.
        if self.locks.is_holder(entry_id):
            return
        lock = self.locks.find_lock(key)
        if lock is None:
            self.locks.add_holder(key, entry_id)
            self._add_ready(entry_id)
        else:
            self.locks.push_queue(lock, pack_id(entry_id))

    def remove_deferred(self, entry_id: int) -> PendingRange | None:
        if not self.deferred_count:
            return None
        removed = self.deferred.remove_first(create_interval(entry_id, entry_id))
        if removed is not None:
            self.deferred_count -= 1
        return removed

    def pop_ready(self) -> int:
        """Remove and return the oldest ready entry, which must exist. It keeps its lock."""
        ready_range = self.ready.remove_first(create_interval(0, MAX_ID))
        assert ready_range is not None
        self.ready_count -= 1
        return ready_range.first_id

    def release_locks(self, first_id: int, last_id: int) -> bool:
        """Release the locks of a range of IDs. Return True if that made an entry ready."""
        if self.locks.holder_count == 0:
            return False
        next_ids = self.locks.release_range(first_id, last_id)
        for next_id in next_ids:
            self._add_ready(next_id)
        self.locks.update_cache_weight()
        return len(next_ids) > 0

    def copy_from(self, source: "GroupOrdering", pending: PendingList, max_id: int) -> None:
        """Copy the locks of `pending`, and the deferred entries up to `max_id` or redriven."""
        self.field, self.adopted_id = source.field, source.adopted_id
        entry_id = -1
        while (pending_range := pending.find_first(entry_id + 1, MAX_ID)) is not None:
            entry_id = pending_range.first_id
            if (held_key := source.locks.find_held_key(entry_id)) is not None:
                self.locks.add_holder(held_key, entry_id)
        for entry, key in source.iterate_deferred():
            is_kept = entry.first_id <= max_id or entry.has_stored_body
            if is_kept and not self.is_deferred(entry.first_id):
                self.defer_entry(entry.first_id, key, entry.has_stored_body)
        self.locks.update_cache_weight()

    def iterate_deferred(self) -> Iterator[tuple[PendingRange, bytes]]:
        """Yield each deferred entry with its key: the ready ones, then each queue in its order.

        An entry can occur twice, because XCLAIM FORCE leaves it in its queue, and XREDRIVE can then
        add it to another.
        """
        for entry_id, key in self._iterate_queued_ids():
            entry = self.deferred.find_first(entry_id, entry_id)
            if entry is not None:
                yield entry, key

    def _iterate_queued_ids(self) -> Iterator[tuple[int, bytes]]:
        entry_id = -1
        while (ready_range := self.ready.find_first(entry_id + 1, MAX_ID)) is not None:
            entry_id = ready_range.first_id
            if (key := self.locks.find_held_key(entry_id)) is not None:
                yield entry_id, key
        start_key = b""
        while page := self.locks.list_locks(start_key, _LOCKS_PER_PAGE):
            for lock in page:
                for position in range(lock.head_position, lock.tail_position):
                    yield self.locks.get_queued_id(lock, position), lock.key
            start_key = page[-1].key + b"\0"

    def _add_ready(self, entry_id: int) -> None:
        if not self.ready.contains(entry_id):
            self.ready.add(create_id_range(entry_id, entry_id))
            self.ready_count += 1
