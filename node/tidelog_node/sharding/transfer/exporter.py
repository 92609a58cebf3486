"""Reads the records of some slots, and then their changes, as batches for a `SlotImporter`."""

from typing import Final, final

from librt.strings import read_u64_be

from tidelog_node.keyspace.key_records import get_record_object_id
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import TIMERS, VALUE_PREFIX_BYTES, pack_u64
from tidelog_node.keyspace.slots import SlotRanges
from tidelog_node.keyspace.timers import decode_timer
from tidelog_node.protocol.replies import CommandError
from tidelog_node.sharding.transfer.batch import (
    DATA,
    GARBAGE,
    KEY,
    ROW,
    TIMER,
    ChangeBuffer,
    TransferBatch,
    decode_timer_key,
    encode_timer_key,
)
from tidelog_node.sharding.transfer.resolver import SlotResolver
from tidelog_node.sharding.transfer.steps import DB, SCAN_BATCH_SIZE, SlotFilter
from tidelog_node.sharding.transfer.tables import create_tables
from tidelog_node.sharding.transfer.tracker import ChangeTracker, get_data_object_id
from tidelog_node.storage.overlay import GARBAGE_PREFIX, get_prefix_end
from tidelog_node.streams.registry import StreamRegistry

# Changes get a larger budget than the scan, because they must keep up with the writes.
_BATCH_UNITS: Final = 16384
_SCAN_UNITS: Final = 6144
# What a change costs the importer.
_CHANGE_UNITS: Final = 4
_SAVED_VALUES_PER_BATCH: Final = 2048
# The backlog with which an export is nearly caught up.
_MAX_FINAL_CHANGE_COUNT: Final = 8192
_MAX_FINAL_BATCH_COUNT: Final = 4

# The phases of the scan. A timer follows the object or row to which it belongs.
_OBJECTS: Final = 0
_ROWS: Final = 1
_TIMERS: Final = 2
_DONE: Final = 3


@final
class SlotExporter:
    """The source's side of a transfer. It runs on one node, and changes no replicated state."""

    def __init__(
        self, keyspace: Keyspace, streams: StreamRegistry, slot_ranges: SlotRanges
    ) -> None:
        # Whether the batches so far equal the state of the slots at the last `read_batch`.
        self.is_caught_up = False
        # Whether the scan is done, and the remaining changes fit in a few batches.
        self.is_nearly_caught_up = False
        self._keyspace = keyspace
        self._streams = streams
        self._records = keyspace.records
        self._database = keyspace.get_database(DB)
        self._schedule_scope = streams.schedules[DB].scope
        self._clock_offset_ms = keyspace.clock.offset_ms
        policies = streams.policies[DB]
        self._policy_epoch = policies.epoch
        is_reconciling = self._records.get(policies.cursor_key) is not None
        self._policy_digest = b"" if is_reconciling else policies.compute_digest()

        self._slots = SlotFilter(slot_ranges)
        self._resolver = SlotResolver(keyspace, streams)
        self._budget = self._resolver.budget
        self._tables = create_tables(keyspace, streams, self._budget)
        self._buffer = ChangeBuffer()
        self._phase = _OBJECTS
        self._table_index = 0
        # The next record key of the scan of a table, or of the timers.
        self._cursor = b""
        # No object between the last one and this record has data. It is valid for one batch.
        self._next_data_key = b""
        self.tracker = ChangeTracker(keyspace, self._slots, self._resolver, self._tables)
        self._records.observer = self.tracker

    def read_batch(self, max_bytes: int) -> bytes:
        """Return at most `max_bytes`, or b"" if this step found nothing to copy.

        Call it between commands. It raises CommandError if the transfer must start again.
        """
        self._check_state()
        keyspace, tracker, buffer = self._keyspace, self.tracker, self._buffer
        # Until the scan is done, checkpoints save the dirty values, and so keep segments large.
        is_scanned = self._phase == _DONE
        unsaved_count = self._save_dirty_values() if is_scanned else 0
        self._budget.remaining_units = _BATCH_UNITS
        self._next_data_key = b""
        buffer.begin_batch(max_bytes)
        self._copy_changes()
        self._budget.remaining_units = min(self._budget.remaining_units, _SCAN_UNITS)
        self._continue_scan()

        # A deadline can move only once it matches its shard's clock.
        is_settled = is_scanned and not keyspace.timers.is_correcting_deadlines()
        backlog_count = unsaved_count + tracker.get_backlog_count() + int(buffer.is_full())
        backlog_bytes = tracker.get_backlog_bytes() + buffer.get_deferred_bytes()
        self.is_caught_up = is_settled and backlog_count == 0
        self.is_nearly_caught_up = (
            is_settled
            and backlog_count <= _MAX_FINAL_CHANGE_COUNT
            and backlog_bytes <= _MAX_FINAL_BATCH_COUNT * max_bytes
        )
        return self._encode_batch() if buffer.changes else b""

    def close(self) -> None:
        if self._records.observer is self.tracker:
            self._records.observer = None

    def _check_state(self) -> None:
        keyspace = self._keyspace
        reason = self.tracker.failure
        if (
            keyspace.get_database(DB) is not self._database
            or self._streams.schedules[DB].scope != self._schedule_scope
        ):
            reason = b"the database was flushed"
        elif keyspace.clock.offset_ms != self._clock_offset_ms:
            reason = b"the clock was corrected"
        elif not reason and self._records.observer is not self.tracker:
            reason = b"it was closed or replaced"
        if reason:
            self.is_caught_up = self.is_nearly_caught_up = False
            raise CommandError(b"TRYAGAIN the slot export must start again, because " + reason)

    def _save_dirty_values(self) -> int:
        """Write the slots' changes that are only in memory, and return how many keys remain."""
        has_key, limit = self._slots.has_key, _SAVED_VALUES_PER_BATCH
        unsaved_count = self._streams.groups.save_matching_groups(has_key, limit)
        return unsaved_count + self._keyspace.store.save_matching_values(has_key, limit)

    def _encode_batch(self) -> bytes:
        keyspace = self._keyspace
        has_same_policies = self._streams.policies[DB].epoch == self._policy_epoch
        return TransferBatch(
            keyspace.execution.last_object_id,
            int(keyspace.cache.last_version),
            keyspace.clock.deletion_resume_ms,
            self._policy_digest if has_same_policies else b"",
            self._buffer.changes,
        ).encode()

    def _can_continue(self) -> bool:
        return not (self._budget.is_exhausted() or self._buffer.is_full())

    def _add_change(self, kind: int, key: bytes, value: bytes | None) -> None:
        self._budget.remaining_units -= _CHANGE_UNITS
        self._buffer.add(kind, key, value)

    def _copy_changes(self) -> None:
        """Each kind of change waits until none of the earlier kinds remains, as does the scan.

        So the importer knows the owner of each record and timer, and gets no record of a range
        that it has dropped.
        """
        tracker = self.tracker
        while tracker.objects.sizes and self._can_continue():
            packed_id = tracker.objects.pop_key()
            object_id = int(read_u64_be(packed_id, 0))
            key = self._resolver.find_object_key(object_id)
            record = None if key is None else self._read_key_record(key, object_id)
            self._add_change(KEY, packed_id, record)
        while tracker.data.sizes and self._can_continue():
            record_key = tracker.data.pop_key()
            if tracker.is_exported(get_data_object_id(record_key), False):
                self._copy_data_record(record_key)
        while tracker.dropped_ranges and self._can_continue():
            start, stop = tracker.dropped_ranges.popitem()
            has_end = stop.startswith(start[:VALUE_PREFIX_BYTES])
            stop_suffix = stop[VALUE_PREFIX_BYTES:] if has_end else b""
            self._add_change(GARBAGE, start[VALUE_PREFIX_BYTES - 8 :], stop_suffix)
        while tracker.rows.sizes and self._can_continue():
            row_key = tracker.rows.pop_key()
            self._add_change(ROW, row_key, self._tables[row_key[0]].read_row(row_key[1:]))
        while tracker.timers.sizes and self._can_continue():
            timer_key = tracker.timers.pop_key()
            timer = decode_timer_key(timer_key)
            origin = self._keyspace.timers.find_origin(timer.due_ms, timer.kind, timer.payload)
            self._add_change(TIMER, timer_key, origin)

    def _continue_scan(self) -> None:
        while self._phase != _DONE and self._can_continue():
            if self.tracker.data_cursor:
                self._scan_data()
            elif self._phase == _OBJECTS:
                self._scan_objects()
            elif self._phase == _ROWS:
                self._scan_rows()
            else:
                self._scan_timers()

    def _scan_objects(self) -> None:
        """Scan in order of object ID, which a rename does not change."""
        tracker, database = self.tracker, self._database
        index_keys = self._records.scan_keys(
            database.get_id_index_key(tracker.next_object_id),
            database.get_id_index_key(tracker.last_object_id + 1),
            SCAN_BATCH_SIZE,
        )
        if not index_keys:
            tracker.next_object_id = tracker.last_object_id + 1
            tracker.tracks_rows = True
            self._phase = _ROWS
        for index_key in index_keys:
            object_id = int(read_u64_be(index_key, len(database.id_index_prefix)))
            tracker.next_object_id = object_id + 1
            key = self._resolver.find_object_key(object_id)
            if key is not None and self._slots.has_key(key):
                self._copy_object(key, object_id)
            if not self._can_continue():
                return

    def _copy_object(self, key: bytes, object_id: int) -> None:
        record = self._read_key_record(key, object_id)
        if record is None:
            return
        self._add_change(KEY, pack_u64(object_id), record)
        prefix = self._database.get_value_prefix(object_id)
        if self._next_data_key < prefix:
            stop = get_prefix_end(self._database.value_data_prefix)
            record_keys = self._records.scan_keys(prefix, stop, 1)
            self._next_data_key = record_keys[0] if record_keys else stop
            self._budget.remaining_units -= _CHANGE_UNITS
        if self._next_data_key.startswith(prefix):
            self.tracker.data_cursor = prefix
            self._scan_data()

    def _read_key_record(self, key: bytes, object_id: int) -> bytes | None:
        """Return None if `object_id` is only the scan position of another object."""
        record = self._budget.read_record(self._database.get_record_key(key))
        return record if record is not None and get_record_object_id(record) == object_id else None

    def _scan_data(self) -> None:
        """Copy the records of one object, except those that are marked as garbage."""
        tracker = self.tracker
        prefix = tracker.data_cursor[:VALUE_PREFIX_BYTES]
        for marker_key, stop in self._records.scan_prefix(GARBAGE_PREFIX + prefix):
            if not self._copy_data_until(marker_key[len(GARBAGE_PREFIX) :]):
                return
            if not stop.startswith(prefix):
                tracker.data_cursor = b""
                return
            tracker.data_cursor = max(tracker.data_cursor, stop)
        if self._copy_data_until(get_prefix_end(prefix)):
            tracker.data_cursor = b""

    def _copy_data_until(self, stop: bytes) -> bool:
        """Return False if the batch ends first."""
        tracker = self.tracker
        while self._can_continue():
            record_keys = self._records.scan_keys(tracker.data_cursor, stop, SCAN_BATCH_SIZE)
            self._budget.remaining_units -= _CHANGE_UNITS
            for record_key in record_keys:
                self._copy_data_record(record_key)
                tracker.data_cursor = record_key + b"\0"
                if not self._can_continue():
                    return False
            if len(record_keys) < SCAN_BATCH_SIZE:
                return True
        return False

    def _copy_data_record(self, record_key: bytes) -> None:
        record = self._budget.read_record(record_key)
        self._add_change(DATA, record_key[VALUE_PREFIX_BYTES - 8 :], record)

    def _scan_rows(self) -> None:
        table = self._tables[self._table_index]
        prefix = table.get_prefix()
        record_keys = self._records.scan_keys(
            self._cursor or prefix, get_prefix_end(prefix), SCAN_BATCH_SIZE
        )
        if not record_keys:
            self._cursor = b""
            self._table_index += 1
            if self._table_index == len(self._tables):
                self.tracker.tracks_timers = True
                self._phase = _TIMERS
        for record_key in record_keys:
            self._cursor = record_key + b"\0"
            self._budget.remaining_units -= 1
            row_id = record_key[len(prefix) :]
            if self._slots.has_slot(table.find_slot(row_id)):
                self._add_change(ROW, bytes([self._table_index]) + row_id, table.read_row(row_id))
            if not self._can_continue():
                return

    def _scan_timers(self) -> None:
        rows = self._records.scan(self._cursor or TIMERS, get_prefix_end(TIMERS), SCAN_BATCH_SIZE)
        if not rows:
            self._phase = _DONE
        for record_key, origin in rows:
            self._cursor = record_key + b"\0"
            self._budget.remaining_units -= 1
            timer = decode_timer(record_key, origin)
            if timer and self._slots.has_slot(
                self._resolver.find_timer_slot(timer.kind, timer.payload)
            ):
                self._add_change(TIMER, encode_timer_key(timer), origin)
            if not self._can_continue():
                return
