"""Selects the entries that a read of an ordered group may deliver. See docs/ordering.md."""

from typing import Final, final

from librt.strings import read_u64_be
from mypy_extensions import i64, u64

from tidelog_node.format_constants import (
    DEFERRAL_BYTES_PER_UNIT,
    DEFERRAL_LOOKUP_UNITS,
    DEFERRAL_RANGE_UNITS,
    DEFERRAL_UNITS_PER_TIMER_UNIT,
    LOOKAHEAD_DEFERRAL_UNITS,
    MAX_CACHED_LOCK_COUNT,
    MAX_LOG_ENTRY_DEFERRAL_UNITS,
    MAX_LOG_ENTRY_ORDERING_UNITS,
    MIN_READ_DEFERRAL_UNITS,
    ORDERING_BYTES_PER_UNIT,
    ORDERING_DISCARD_UNITS,
    ORDERING_LOCK_UNITS,
    TIMER_DEFERRAL_UNITS,
)
from tidelog_node.keyspace.execution import ExecutionState
from tidelog_node.protocol.entry_body import find_field
from tidelog_node.protocol.entry_id import ID_BYTES, MAX_ID, create_id, unpack_id
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.health import advance_group
from tidelog_node.streams.groups.id_ranges import IdRangeBuilder
from tidelog_node.streams.groups.key_locks import shorten_order_key
from tidelog_node.streams.groups.lock_holders import create_compact_id
from tidelog_node.streams.groups.ordering import ADOPTION_COMPLETE, GroupOrdering, create_id_range
from tidelog_node.streams.groups.outstanding import get_last_outstanding_id
from tidelog_node.streams.log_entry_budget import LogEntryBudget
from tidelog_node.streams.pending_range import NEVER, PendingRange
from tidelog_node.streams.read_budget import ReadBudget
from tidelog_node.streams.segment import get_body_offset
from tidelog_node.streams.stream import Stream

_DEFERRED_RANGES_PER_FLUSH: Final = 1024


@final
class OrderingBudget:
    """Limits the work of all reads of ordered groups in one log entry."""

    def __init__(self, execution: ExecutionState) -> None:
        self.locking = LogEntryBudget(execution, MAX_LOG_ENTRY_ORDERING_UNITS)
        self.deferral = LogEntryBudget(execution, MAX_LOG_ENTRY_DEFERRAL_UNITS)


@final
class OrderedSelector:
    """One read's search for eligible entries. It locks what it selects, and defers what it skips.

    The caller delivers the selected entries.
    """

    def __init__(
        self, stream: Stream, group: ConsumerGroup, budget: OrderingBudget, is_no_ack: bool
    ) -> None:
        # The results of `select_new`. The stream positions are collected only for a reply.
        self.selected = IdRangeBuilder()
        self.selected_positions: list[int] = []
        # The stream position of the last result of `take_ready`, unless that has a stored body.
        self.ready_position = 0
        self._stream = stream
        self._group = group
        self._ordering: GroupOrdering = group.get_or_create_ordering()
        self._lock_budget = budget.locking
        self._deferral_budget = budget.deferral
        self._is_no_ack = is_no_ack
        self._deferred = IdRangeBuilder()
        self._deferral_units: i64 = 0
        # After XGROUP SETID or XCLAIM FORCE, entries up to this ID may be pending or deferred.
        self._last_known_id = 0

    def take_ready(self) -> PendingRange | None:
        """Return the oldest deferred entry that has got its lock, skipping any that was deleted."""
        ordering, group, budget = self._ordering, self._group, self._lock_budget
        while ordering.ready_count and not budget.is_exhausted():
            budget.charge(ORDERING_LOCK_UNITS)
            entry_id = ordering.pop_ready()
            entry = ordering.remove_deferred(entry_id)
            if entry is not None:
                self.ready_position = self._stream.find_entry(entry_id)
                if entry.has_stored_body or self.ready_position >= 0:
                    return entry
            if not group.pending.contains(entry_id):
                group.release_keys(entry_id, entry_id)
            budget.charge(ORDERING_DISCARD_UNITS)
            # The other half is for new entries, so that a trimmed backlog delays no other key.
            if budget.get_remaining_units() < MAX_LOG_ENTRY_ORDERING_UNITS // 2:
                break
        return None

    def adopt_pending(self, field: bytes) -> bool:
        """Lock the keys of entries that predate the policy. Return True once all are locked."""
        ordering, group, locks = self._ordering, self._group, self._ordering.locks
        if ordering.field != field:
            ordering.field, ordering.adopted_id = field, 0
        while ordering.adopted_id != ADOPTION_COMPLETE:
            if self._lock_budget.is_exhausted():
                return False
            pending_range = group.pending.find_first(ordering.adopted_id + 1, MAX_ID)
            if pending_range is None:
                ordering.adopted_id = ADOPTION_COMPLETE
                break
            entry_id = ordering.adopted_id = pending_range.first_id
            body = group.get_body(self._stream, pending_range) or b""
            self._lock_budget.charge(ORDERING_LOCK_UNITS + len(body) // ORDERING_BYTES_PER_UNIT)
            group.preemption.add_work(2 + len(body) // ORDERING_BYTES_PER_UNIT)
            value = find_field(body, 0, field) if body else None
            if value is not None and not locks.is_holder(entry_id):
                locks.add_holder(shorten_order_key(value), entry_id)
        return True

    def select_new(
        self, field: bytes, max_count: i64, read_budget: ReadBudget, is_empty: bool
    ) -> None:
        """Select up to `max_count` entries after the group's position, and advance it.

        `is_empty` is False if the reply already holds an entry. If it does not, and the search
        reaches its limit, a timer continues it.
        """
        if self._lock_budget.is_exhausted():
            return
        max_units: i64 = MIN_READ_DEFERRAL_UNITS
        if self._ordering.deferral_due_ms == 0:
            max_units = max(max_units, self._deferral_budget.get_remaining_units())
        if not is_empty:
            max_units = min(max_units, LOOKAHEAD_DEFERRAL_UNITS)
        self._scan_new(field, max_count, read_budget, max_units)
        self._deferral_budget.charge(self._deferral_units)
        if not read_budget.has_size_limit():
            read_budget.charge_count(self.selected.id_count)
        if is_empty and self.selected.id_count == 0 and self._deferral_units >= max_units:
            self._group.set_deferral_timer(self._group.execution.now_ms)

    def continue_deferral(self) -> None:
        """Handle the timer: defer some more entries, and stop before the first eligible one."""
        ordering, group = self._ordering, self._group
        ordering.deferral_due_ms = 0
        field = group.get_rules().order_field
        if field == ordering.field and ordering.adopted_id == ADOPTION_COMPLETE:
            self._scan_new(ordering.field, 0, ReadBudget(0, 0, 0), TIMER_DEFERRAL_UNITS)
        units = self._deferral_units
        group.scope.keyspace.timers.charge_budget(units // DEFERRAL_UNITS_PER_TIMER_UNIT)
        group.set_deferral_timer(group.execution.now_ms if units >= TIMER_DEFERRAL_UNITS else NEVER)
        group.notify_readers()

    def _scan_new(
        self, field: bytes, max_count: i64, read_budget: ReadBudget, max_deferral_units: i64
    ) -> None:
        """Select or defer each entry after the group's position, until a limit is reached."""
        stream, group, locks = self._stream, self._group, self._ordering.locks
        self._last_known_id = get_last_outstanding_id(group)
        has_known_ids = self._last_known_id > group.last_id
        needs_positions, has_size_limit = group.execution.needs_reply, read_budget.has_size_limit()
        max_lock_units: i64 = self._lock_budget.get_remaining_units()
        takes_locks = max_count > 0 and not self._is_no_ack
        lock_units: i64 = 0
        scanned_count: i64 = 0
        first_id = last_id = 0
        cursor = stream.open_cursor(group.last_id + 1, MAX_ID, 0, False)
        is_done = False
        while not is_done and (block := stream.read_next_block(cursor)) is not None:
            ids, index = block.ids, block.start
            while not is_done and index < block.stop:
                offset = get_body_offset(block.ends, index)
                size = get_body_offset(block.ends, index + 1) - offset
                group.preemption.add_work(1 + size // ORDERING_BYTES_PER_UNIT)
                ms, seq = read_u64_be(ids, index * ID_BYTES), read_u64_be(ids, index * ID_BYTES + 8)
                value = find_field(block.bodies, offset, field)
                key = None if value is None else shorten_order_key(value)
                is_deferred = has_known_ids and self._prepare_replay(ms, seq)
                if not is_deferred and key is not None:
                    if takes_locks:
                        lock = locks.try_lock(key, create_compact_id(int(ms), int(seq)))
                    else:
                        lock = locks.find_lock(key)
                    if lock is not None:
                        locks.push_queue(lock, ids[index * ID_BYTES : (index + 1) * ID_BYTES])
                        self._record_deferral(ms, seq)
                        is_deferred = True
                if is_deferred:
                    self._deferral_units += 1 + size // DEFERRAL_BYTES_PER_UNIT
                    is_done = self._deferral_units >= max_deferral_units
                elif max_count == 0:
                    is_done = True
                    break
                else:
                    self.selected.add_id(ms, seq)
                    if needs_positions:
                        self.selected_positions.append(cursor.start - block.stop + index)
                    lock_units += ORDERING_LOCK_UNITS + size // ORDERING_BYTES_PER_UNIT
                    is_done = self.selected.id_count == max_count or lock_units >= max_lock_units
                    if has_size_limit:
                        read_budget.charge_entry(unpack_id(ids, index * ID_BYTES), size)
                        is_done = is_done or read_budget.is_exhausted()
                    # The client will read again, so the search need not be as long.
                    max_deferral_units = min(max_deferral_units, LOOKAHEAD_DEFERRAL_UNITS)
                index += 1
            if index > block.start:
                if scanned_count == 0:
                    first_id = unpack_id(ids, block.start * ID_BYTES)
                scanned_count += index - block.start
                last_id = unpack_id(ids, (index - 1) * ID_BYTES)
        self._flush_deferred()
        self._lock_budget.charge(lock_units)
        locks.update_cache_weight()
        if scanned_count:
            advance_group(stream, group, first_id, last_id, scanned_count)

    def _prepare_replay(self, ms: u64, seq: u64) -> bool:
        """Discard any earlier delivery of the entry `ms-seq`. Return True if it is deferred."""
        entry_id = create_id(int(ms), int(seq))
        if entry_id > self._last_known_id:
            return False
        self._deferral_units += DEFERRAL_LOOKUP_UNITS
        self._flush_deferred()
        self._group.discard_pending(entry_id, entry_id)
        return self._ordering.is_deferred(entry_id)

    def _record_deferral(self, ms: u64, seq: u64) -> None:
        if self._deferred.range_count == _DEFERRED_RANGES_PER_FLUSH:
            self._flush_deferred()
        self._ordering.deferred_count += 1
        if self._deferred.add_id(ms, seq):
            self._deferral_units += DEFERRAL_RANGE_UNITS
        if self._ordering.locks.key_count > MAX_CACHED_LOCK_COUNT:
            self._deferral_units += DEFERRAL_LOOKUP_UNITS

    def _flush_deferred(self) -> None:
        if self._deferred.id_count == 0:
            return
        ranges = [create_id_range(first, last) for first, last in self._deferred.take_ranges()]
        if ranges[0].first_id > self._last_known_id:
            self._ordering.deferred.extend(ranges)
        else:
            for id_range in ranges:
                self._ordering.deferred.add(id_range)
