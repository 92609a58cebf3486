"""Deletes the records of slots that have moved away, or whose import was discarded."""

from typing import Final, final

from librt.strings import read_u64_be

from tidelog_node.format_constants import PURGE_STEP_UNITS, PURGED_RECORD_UNITS
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import TIMERS
from tidelog_node.keyspace.slots import SlotRanges
from tidelog_node.keyspace.timers import CORRECTION_TIMER, decode_timer
from tidelog_node.sharding.transfer.objects import InertObjects
from tidelog_node.sharding.transfer.resolver import SlotResolver
from tidelog_node.sharding.transfer.steps import DB, SCAN_BATCH_SIZE, SlotFilter
from tidelog_node.sharding.transfer.tables import create_tables
from tidelog_node.storage.overlay import BYTES_PER_WORK_UNIT, get_prefix_end
from tidelog_node.streams.registry import StreamRegistry

# A cursor is a section, and the position after that section's prefix. Timers come first, because
# only their objects and rows give their slots. The tables follow the objects.
_TIMER_SECTION: Final = 0
_OBJECT_SECTION: Final = 1
_FIRST_TABLE_SECTION: Final = 2


@final
class SlotPurger:
    """The replicated steps that end a transfer, other than the importer's own."""

    def __init__(self, keyspace: Keyspace, streams: StreamRegistry) -> None:
        self._keyspace = keyspace
        self._streams = streams

    def purge_step(self, slot_ranges: SlotRanges, cursor: bytes) -> bytes:
        """Delete some records of inert slots, and return the next cursor. b"" starts and ends."""
        cursor = _PurgeStep(self._keyspace, self._streams, slot_ranges).run(cursor or b"\0")
        if not cursor:
            # Stale timers of the slots may still be parked. They have no effect when they fire.
            self._keyspace.timers.unpark_batch(b"")
        return cursor

    def handle_reclaim(self, slot_ranges: SlotRanges) -> None:
        """Catch up on what the keys missed while released. The slots must already be SERVED."""
        keyspace = self._keyspace
        keyspace.timers.unpark_batch(b"")
        if keyspace.clock.corrected_at_ms:
            keyspace.timers.add(keyspace.execution.now_ms, CORRECTION_TIMER, b"")
        if self._streams.policies[DB].list_sorted():
            self._streams.reconciler.schedule_reconciliation(DB)


@final
class _PurgeStep:
    """Its budget counts only what is equal on all replicas, so they all stop at the same record."""

    def __init__(
        self, keyspace: Keyspace, streams: StreamRegistry, slot_ranges: SlotRanges
    ) -> None:
        self._keyspace = keyspace
        self._database = keyspace.get_database(DB)
        self._slots = SlotFilter(slot_ranges)
        self._resolver = SlotResolver(keyspace, streams)
        self._budget = self._resolver.budget
        self._tables = create_tables(keyspace, streams, self._budget)
        self._objects = InertObjects(keyspace, streams)

    def run(self, cursor: bytes) -> bytes:
        self._budget.remaining_units = PURGE_STEP_UNITS
        while cursor and not self._budget.is_exhausted():
            cursor = self._purge_batch(cursor[0], cursor[1:])
        self._database.key_count += self._objects.added_key_count
        self._database.expiring_count += self._objects.added_expiring_count
        return cursor

    def _purge_batch(self, section: int, position: bytes) -> bytes:
        prefix = self._get_prefix(section)
        record_keys = self._keyspace.records.scan_keys(
            prefix + position, get_prefix_end(prefix), SCAN_BATCH_SIZE
        )
        if not record_keys:
            is_last = section + 1 == _FIRST_TABLE_SECTION + len(self._tables)
            return b"" if is_last else bytes([section + 1])
        for record_key in record_keys:
            position = record_key[len(prefix) :]
            if section == _TIMER_SECTION:
                is_deleted = self._purge_timer(record_key)
            elif section == _OBJECT_SECTION:
                is_deleted = self._purge_object(int(read_u64_be(position, 0)))
            else:
                is_deleted = self._purge_row(section - _FIRST_TABLE_SECTION, position)
            self._budget.remaining_units -= PURGED_RECORD_UNITS if is_deleted else 1
            if self._budget.is_exhausted():
                break
        return bytes([section]) + position + b"\0"

    def _get_prefix(self, section: int) -> bytes:
        if section == _TIMER_SECTION:
            return TIMERS
        if section == _OBJECT_SECTION:
            return self._database.id_index_prefix
        return self._tables[section - _FIRST_TABLE_SECTION].get_prefix()

    def _purge_timer(self, record_key: bytes) -> bool:
        timer = decode_timer(record_key, b"")
        if timer is None or not self._slots.has_slot(
            self._resolver.find_timer_slot(timer.kind, timer.payload)
        ):
            return False
        self._keyspace.timers.cancel(timer.due_ms, timer.kind, timer.payload)
        return True

    def _purge_object(self, object_id: int) -> bool:
        key = self._resolver.find_object_key(object_id)
        if key is None or not self._slots.has_key(key):
            return False
        self._objects.deleted_string_bytes = 0
        self._objects.delete_object(object_id, key)
        self._budget.remaining_units -= self._objects.deleted_string_bytes // BYTES_PER_WORK_UNIT
        return True

    def _purge_row(self, table_index: int, row_id: bytes) -> bool:
        table = self._tables[table_index]
        if not self._slots.has_slot(table.find_slot(row_id)):
            return False
        table.delete_row(row_id)
        return True
