"""XREADGROUP on one stream: new entries, due entries, or the consumer's history."""

from functools import partial
from typing import final

from mypy_extensions import i64, mypyc_attr

from tidelog_node.format_constants import MAX_REDELIVERED_COUNT, V1_READ_BATCH_SIZE
from tidelog_node.protocol.arguments import MAX_INT
from tidelog_node.protocol.entry_id import MAX_ID
from tidelog_node.protocol.replies import Entries, Reply
from tidelog_node.streams.groups.consumers import Consumer
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.health import advance_group
from tidelog_node.streams.groups.live_entries import LiveEntryCursor
from tidelog_node.streams.groups.outstanding import discard_deferred
from tidelog_node.streams.groups.pending_reply import PendingReplyBuilder
from tidelog_node.streams.groups.version_1 import ReadChunk
from tidelog_node.streams.groups.work_budget import WorkBudget
from tidelog_node.streams.ordered_reader import OrderedSelector
from tidelog_node.streams.pending_range import NO_OWNER, DeadlineRule, IdleDeadline, PendingRange
from tidelog_node.streams.read_budget import ReadBudget
from tidelog_node.streams.registry import StreamRegistry
from tidelog_node.streams.stream import Stream


class ClaimDeadline(DeadlineRule):
    """Makes a range due for a read with CLAIM: once it is idle or due for redelivery."""

    def __init__(self, group: ConsumerGroup, idle_ms: i64) -> None:
        self._idle = IdleDeadline(idle_ms)
        self._redelivery = group.get_rules().redelivery_deadline

    def get_due_ms(self, pending_range: PendingRange) -> i64:
        return min(self._idle.get_due_ms(pending_range), self._redelivery.get_due_ms(pending_range))


def collect_due_ranges(
    stream: Stream,
    group: ConsumerGroup,
    deadline: DeadlineRule,
    until_ms: i64,
    max_count: int,
    is_live_only: bool,
) -> list[PendingRange]:
    """Return ranges with up to `max_count` entries that are due by `until_ms`, earliest first."""
    ranges: list[PendingRange] = []
    due_ranges = group.pending.iterate_due(deadline, until_ms)
    live_cursor = LiveEntryCursor(stream)
    while max_count > 0 and (pending_range := due_ranges.pop_next()) is not None:
        low_id = pending_range.first_id
        while max_count > 0 and low_id <= pending_range.last_id:
            group.preemption.add_work()
            subrange = pending_range.clip(low_id, pending_range.last_id)
            is_included = True
            if is_live_only:
                subrange, is_included = live_cursor.split_by_liveness(subrange)
            low_id = subrange.last_id + 1
            if is_included:
                ranges.append(subrange.take_first(max_count))
                max_count -= subrange.get_entry_count()
            elif due_ranges.node_filter is None:
                # Deleted entries stay pending, and a trim can leave any number of them, so skip the
                # nodes that hold no live entry.
                due_ranges.node_filter = partial(group.may_have_body, stream)
    return ranges


@final
@mypyc_attr(free_list_len=1)
class GroupReader:
    """Executes one XREADGROUP on one stream for one consumer, within the command's budgets."""

    def __init__(
        self,
        stream: Stream,
        group: ConsumerGroup,
        consumer: Consumer,
        read_budget: ReadBudget,
        work_budget: WorkBudget,
        chunk: ReadChunk | None,
        registry: StreamRegistry,
        with_deliveries: bool,
    ) -> None:
        self.entry_count = 0
        # The last pending ID that `read_history` visited.
        self.last_visited_id = 0
        self._stream = stream
        self._group = group
        self._consumer = consumer
        self._read_budget = read_budget
        self._max_count = read_budget.begin_stream(stream.key) or MAX_INT
        self._now_ms: i64 = group.execution.now_ms
        self._work_budget = work_budget
        self._chunk = chunk
        self._registry = registry
        self._dead_letters = registry.dead_letters
        self._ordering_budget = registry.ordering_budget
        self._with_deliveries = with_deliveries

    def read_history(self, after_id: int) -> Reply:
        """Redeliver the consumer's pending entries after `after_id`. Deleted ones have no body."""
        stream, group = self._stream, self._group
        work_budget = self._work_budget
        reply_builder = PendingReplyBuilder(stream, group, work_budget, self._with_deliveries)
        owner = self._consumer.consumer_id
        # This count avoids searching the rest of the list after the consumer's last entry.
        unvisited_count = self._consumer.pending_count
        while unvisited_count and self._get_remaining_count():
            pending_range = group.pending.find_first_by_owner(after_id + 1, MAX_ID, owner)
            if pending_range is None:
                break
            pending_range, is_live = reply_builder.live_cursor.split_by_liveness(
                pending_range.take_first(self._get_remaining_count())
            )
            if self._chunk is not None:
                pending_range = (
                    pending_range if is_live else pending_range.take_first(V1_READ_BATCH_SIZE)
                )
                self._chunk.charge_pending_range(0 if is_live else pending_range.get_entry_count())
            unvisited_count -= pending_range.get_entry_count()
            if is_live and self._dead_letters.dead_letter_if_exhausted(
                stream, group, pending_range, work_budget
            ):
                after_id = pending_range.last_id
                continue
            pending_range = self._clip_to_budget(pending_range)
            reply_builder.add_range(pending_range, is_live)
            if is_live:
                self._registry.record_redelivery(pending_range)
                group.update_pending(
                    pending_range, owner, self._now_ms, pending_range.get_next_delivery_count()
                )
            after_id = pending_range.last_id
        self.last_visited_id = after_id
        return reply_builder.build()

    def read_due_and_new(self, no_ack: bool) -> Reply:
        """Deliver the entries that a policy or a redrive has made due, then new entries."""
        group = self._group
        if not (group.has_redelivery() or self._with_deliveries or _is_ordered(group)):
            return self.read_new(no_ack)
        reply_builder = PendingReplyBuilder(
            self._stream, group, self._work_budget, self._with_deliveries
        )
        self._redeliver_due(reply_builder)
        return self._finish_with_new(reply_builder, no_ack)

    def read_with_claim(self, idle_ms: int, no_ack: bool) -> Reply:
        """Deliver idle entries, then new ones, each with its idle time and delivery count."""
        stream, group = self._stream, self._group
        reply_builder = PendingReplyBuilder(
            stream, group, self._work_budget, self._with_deliveries, is_claim_read=True
        )
        deadline = ClaimDeadline(group, idle_ms)
        for pending_range in collect_due_ranges(
            stream, group, deadline, self._now_ms, self._get_remaining_count(), True
        ):
            if (
                not self._dead_letters.dead_letter_if_exhausted(
                    stream, group, pending_range, self._work_budget
                )
                and self._get_remaining_count()
            ):
                claimed_range = self._clip_to_budget(pending_range)
                reply_builder.add_range(claimed_range, True)
                self._claim_range(claimed_range)
        return self._finish_with_new(reply_builder, no_ack)

    def _finish_with_new(self, reply_builder: PendingReplyBuilder, no_ack: bool) -> Entries:
        if _is_ordered(self._group):
            entries = self._read_ordered(reply_builder, no_ack)
        else:
            entries = self.read_new(no_ack)
        if entries is not None:
            reply_builder.add_entries(entries)
        return reply_builder.build()

    def _read_ordered(self, reply_builder: PendingReplyBuilder, no_ack: bool) -> Entries | None:
        """Add the ready entries to `reply_builder`, and return the eligible new ones."""
        stream, group = self._stream, self._group
        selector = OrderedSelector(stream, group, self._ordering_budget, no_ack)
        self._deliver_ready(reply_builder, selector, no_ack)
        field = group.get_rules().order_field
        if field is None:
            return self.read_new(no_ack)
        max_count = self._get_remaining_count()
        if not selector.adopt_pending(field) or max_count == 0 or group.last_id >= stream.last_id:
            return None
        selector.select_new(field, max_count, self._read_budget, self.entry_count == 0)
        selected_count = selector.selected.id_count
        if selected_count == 0:
            # After XGROUP SETID, the scan can release the lock of a pending entry that it passes.
            self._deliver_ready(reply_builder, selector, no_ack)
            return None
        self.entry_count += selected_count
        id_ranges = selector.selected.take_ranges()
        first_id, last_id = id_ranges[0][0], id_ranges[-1][1]
        if no_ack:
            group.scope.add_freed_range(first_id, last_id)
        else:
            self._deliver_ranges(id_ranges, group.has_pending_from(first_id))
        if not reply_builder.needs_reply:
            return None
        positions = selector.selected_positions
        if positions[-1] - positions[0] < len(positions):
            return stream.read_range(first_id, last_id)
        return stream.read_by_positions(positions)

    def _deliver_ready(
        self, reply_builder: PendingReplyBuilder, selector: OrderedSelector, no_ack: bool
    ) -> None:
        """Deliver the deferred entries that have got their locks, oldest first."""
        group, owner, now_ms = self._group, self._consumer.consumer_id, self._now_ms
        id_ranges: list[tuple[int, int]] = []
        while self._get_remaining_count() and (entry := selector.take_ready()) is not None:
            entry_id = entry.first_id
            self._clip_to_budget(entry)
            if entry.has_stored_body:
                # A redriven entry stays pending even with NOACK, as every redelivery does.
                undelivered = PendingRange(entry, NO_OWNER, now_ms, 0, 0, True)
                reply_builder.add_range(undelivered, True)
                self._flush_ready(id_ranges)
                group.add_pending(entry_id, entry_id, owner, now_ms, 1, True)
                self._consumer.active_ms = now_ms
                continue
            reply_builder.add_first_delivery(selector.ready_position)
            if no_ack:
                group.release_keys(entry_id, entry_id)
            else:
                id_ranges.append((entry_id, entry_id))
        self._flush_ready(id_ranges)

    def _flush_ready(self, id_ranges: list[tuple[int, int]]) -> None:
        if id_ranges:
            self._group.deliver_ranges(id_ranges, self._consumer.consumer_id, False)
            self._consumer.active_ms = self._now_ms
            id_ranges.clear()

    def is_chunk_exhausted(self) -> bool:
        return self._chunk is not None and self._chunk.is_exhausted()

    def _get_remaining_count(self) -> int:
        # An empty reply would tell the client that there is no more to read.
        is_full = self.entry_count > 0 and not self._work_budget.can_copy()
        if is_full or self.is_chunk_exhausted() or self._read_budget.is_exhausted():
            return 0
        return self._max_count - self.entry_count

    def _clip_to_budget(self, pending_range: PendingRange) -> PendingRange:
        """Return the prefix of `pending_range` that fits MAXSIZE, and charge it to the budget."""
        read_budget = self._read_budget
        if read_budget.has_size_limit():
            last_id = pending_range.first_id - 1
            while last_id < pending_range.last_id and not read_budget.is_exhausted():
                self._group.preemption.add_work(2)
                last_id += 1
                body = self._group.get_body(self._stream, pending_range.clip(last_id, last_id))
                read_budget.charge_entry(last_id, len(body or b""))
            pending_range = pending_range.clip(pending_range.first_id, last_id)
        else:
            read_budget.charge_count(pending_range.get_entry_count())
        self.entry_count += pending_range.get_entry_count()
        return pending_range

    def _claim_range(self, pending_range: PendingRange) -> None:
        self._registry.record_redelivery(pending_range)
        self._group.update_pending(
            pending_range,
            self._consumer.consumer_id,
            self._now_ms,
            pending_range.get_next_delivery_count(),
        )
        self._consumer.active_ms = self._now_ms

    def _redeliver_due(self, reply_builder: PendingReplyBuilder) -> None:
        stream, group = self._stream, self._group
        # Deleted entries do not count towards COUNT, so this limit bounds the work on them.
        remaining_redeliveries = MAX_REDELIVERED_COUNT
        while remaining_redeliveries > 0 and self._get_remaining_count() and group.has_redelivery():
            max_count = min(remaining_redeliveries, self._get_remaining_count())
            for pending_range in collect_due_ranges(
                stream, group, group.get_rules().redelivery_deadline, self._now_ms, max_count, False
            ):
                low_id = pending_range.first_id
                while low_id <= pending_range.last_id and self._get_remaining_count():
                    subrange, is_live = reply_builder.live_cursor.split_by_liveness(
                        pending_range.clip(low_id, pending_range.last_id)
                    )
                    if is_live:
                        subrange = self._clip_to_budget(subrange)
                        reply_builder.add_range(subrange, True)
                        self._claim_range(subrange)
                    else:
                        group.discard_pending(subrange.first_id, subrange.last_id)
                    remaining_redeliveries -= subrange.get_entry_count()
                    low_id = subrange.last_id + 1

    def read_new(self, no_ack: bool) -> Entries | None:
        """Deliver unread entries. Return None if there are none, or if no reply is needed."""
        stream, group, read_budget = self._stream, self._group, self._read_budget
        max_count = self._get_remaining_count()
        if max_count == 0 or group.last_id >= stream.last_id:
            return None
        start_id = group.last_id + 1
        if read_budget.has_size_limit():
            max_count = read_budget.charge_fitting_entries(
                stream.read_range(start_id, MAX_ID, max_count), group.preemption
            )
        if no_ack and max_count >= stream.length:
            first_id, last_id, count = (
                stream.find_next_id(start_id),
                stream.get_last_entry_id(),
                stream.count_range(start_id, MAX_ID),
            )
        else:
            first_id, last_id, count = self._deliver_new_batches(max_count, no_ack)
        if count == 0:
            return None
        if not read_budget.has_size_limit():
            read_budget.charge_count(count)
        self.entry_count += count
        if no_ack:
            group.scope.add_freed_range(first_id, last_id)
        advance_group(stream, group, first_id, last_id, count)
        return stream.read_range(first_id, last_id) if group.execution.needs_reply else None

    def _deliver_new_batches(self, max_count: int, no_ack: bool) -> tuple[int, int, int]:
        """Deliver up to `max_count` new entries. Return their first ID, last ID and count."""
        first_id, last_id, count = 0, self._group.last_id, 0
        while count < max_count:
            target_count = min(max_count, count + V1_READ_BATCH_SIZE)
            id_ranges = self._stream.get_id_ranges(last_id + 1, MAX_ID, target_count - count)
            if not id_ranges:
                break
            if count == 0:
                first_id = id_ranges[0][0]
            # After XGROUP SETID, entries that are still pending can be delivered as new.
            may_overlap = not no_ack and self._group.has_pending_from(id_ranges[0][0])
            self._group.preemption.add_work(10 + len(id_ranges))
            if not no_ack:
                # XREDRIVE can have deferred these entries under a policy that was since removed.
                discard_deferred(self._group, id_ranges)
                self._deliver_ranges(id_ranges, may_overlap)
            for low_id, last_id in id_ranges:
                count += 1 if low_id == last_id else last_id - low_id + 1
            if self._chunk is not None:
                self._chunk.charge_new_ranges(len(id_ranges), may_overlap, count == target_count)
            if count < target_count or self.is_chunk_exhausted():
                break
        return first_id, last_id, count

    def _deliver_ranges(self, id_ranges: list[tuple[int, int]], may_overlap: bool) -> None:
        group, owner = self._group, self._consumer.consumer_id
        if may_overlap:
            for low_id, high_id in id_ranges:
                group.discard_pending(low_id, high_id)
                group.add_pending(low_id, high_id, owner, self._now_ms, 1, False)
        else:
            group.deliver_ranges(id_ranges, owner, True)
        self._consumer.active_ms = self._now_ms


def _is_ordered(group: ConsumerGroup) -> bool:
    """Return True if `group` has ORDERBY, or still has the queues of a policy that had it."""
    ordering = group.ordering
    if group.get_rules().order_field is not None:
        return True
    group.suspend_ordering()
    return ordering is not None and ordering.ready_count > 0
