"""A consumer group and the operations on its pending entries."""

from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64

from tidelog_node.format_constants import (
    OWNER_MASK_BITS,
    TOKEN_GROUP_TAG_COUNT,
    UNLOGGED_POLL_MS,
    UNLOGGED_POLL_TTL_DIVISOR,
)
from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.keyspace.timers import CONSUMER_EXPIRY_TIMER, DEAD_LETTER_TIMER, DEFERRAL_TIMER
from tidelog_node.protocol.entry_id import MAX_ID, MAX_ID_PART, pack_id
from tidelog_node.protocol.entry_interval import IdInterval, create_interval
from tidelog_node.streams.groups.consumers import Consumer, ConsumerTable
from tidelog_node.streams.groups.nack_reasons import NackReasons
from tidelog_node.streams.groups.ordering import GroupOrdering
from tidelog_node.streams.groups.packing import RecordReader, write_bytes, write_id, write_varint
from tidelog_node.streams.groups.pending import PendingList
from tidelog_node.streams.groups.pending_filters import OwnerRemoval
from tidelog_node.streams.groups.pending_tree_nodes import LeafContents
from tidelog_node.streams.groups.records import CONTENTS, STORED_BODY, GroupRecords
from tidelog_node.streams.groups.scope import GroupScope
from tidelog_node.streams.pending_range import NEVER, NO_OWNER, RETURNED, PendingRange
from tidelog_node.streams.policies.rules import NO_RULES, UNSET, GroupRules
from tidelog_node.streams.stream import Stream
from tidelog_node.streams.timers import move_timer

# The value of `entries_read` when deletions make it impossible to compute.
UNKNOWN_ENTRIES_READ: Final = -1


class ConsumerGroup:
    """A consumer group: its position in the stream, its consumers and its pending list.

    Every change to the pending list goes through this class, which keeps the list, the pending
    counts and the policy timers consistent.
    """

    def __init__(self, scope: GroupScope, object_id: int, name: bytes) -> None:
        self.scope = scope
        self.execution = scope.keyspace.execution
        self.preemption = scope.keyspace.preemption
        self.clock = scope.keyspace.clock
        self.object_id = object_id
        self.name = name
        prefix = scope.prefix + CONTENTS + pack_u64(object_id)
        self.records = GroupRecords(scope.keyspace.records, scope.cache_share, prefix)
        self.consumers = ConsumerTable(self.records)
        self.pending = PendingList(self.records)
        self.nack_reasons = NackReasons(self.records)
        # None until the group first has an ORDERBY policy.
        self.ordering: GroupOrdering | None = None
        self.last_id = 0
        self.entries_read = UNKNOWN_ENTRIES_READ
        self.pending_count = 0
        # The number of pending entries that have no owner.
        self.released_count = 0
        # The due time of the dead-letter timer; 0 if it is not set. It is stored in this form.
        self.dead_letter_due_ms = 0
        self.last_delivery_sequence: i64 = 0
        self.is_dirty = False
        # The remaining fields are caches. They are not saved, and do not affect results.
        self._rules = NO_RULES
        self._rules_epoch = -1
        self._no_redelivery_before_ms: i64 = 0

    def save(self) -> bytes:
        """Write the group's dirty records, and return its encoded header."""
        self.consumers.save()
        self.pending.save()
        writer = BytesWriter()
        write_bytes(writer, self.name)
        write_id(writer, self.last_id)
        write_varint(writer, (self.entries_read - UNKNOWN_ENTRIES_READ) & MAX_ID_PART)
        write_varint(writer, self.pending_count)
        write_varint(writer, self.released_count)
        write_varint(writer, self.dead_letter_due_ms)
        write_varint(writer, self.last_delivery_sequence)
        write_varint(writer, self.consumers.count)
        write_varint(writer, self.consumers.last_consumer_id)
        self.pending.write_header(writer)
        # Cluster version 1 has neither of these fields, so they are omitted while unused.
        ordering = self.ordering
        if self.nack_reasons.count or ordering is not None:
            write_varint(writer, self.nack_reasons.count)
        if ordering is not None:
            write_varint(writer, ordering.generation)
            ordering.save(writer)
        return writer.getvalue()

    def read_header(self, reader: RecordReader) -> None:
        """Decode the header that `save` returned. `reader` is positioned after the name."""
        self.last_id = reader.read_id()
        self.entries_read = reader.read_varint() + UNKNOWN_ENTRIES_READ
        self.pending_count = reader.read_varint()
        self.released_count = reader.read_varint()
        self.dead_letter_due_ms = reader.read_varint()
        self.last_delivery_sequence = reader.read_varint()
        self.consumers.count = reader.read_varint()
        self.consumers.last_consumer_id = reader.read_varint()
        self.pending.read_header(reader)
        if reader.has_more():
            self.nack_reasons.count = reader.read_varint()
        if reader.has_more():
            self.ordering = GroupOrdering(self.records, reader.read_varint())
            self.ordering.read_header(reader)

    def mark_dirty(self) -> None:
        if not self.is_dirty:
            self.is_dirty = True
            self.scope.mark_group_dirty(self.object_id)

    def get_rules(self) -> GroupRules:
        scope = self.scope
        if self._rules_epoch != scope.policies.epoch:
            self._rules_epoch = scope.policies.epoch
            self._rules = scope.policies.find_group_rules(scope.key, self.name)
            self._no_redelivery_before_ms = 0
        return self._rules

    def set_position(self, last_id: int, entries_read: int) -> None:
        """Set the last delivered ID and the count of entries read, as XGROUP SETID does."""
        if last_id > self.last_id:
            self.scope.add_freed_range(self.last_id + 1, last_id)
        self.last_id = last_id
        self.entries_read = entries_read
        self.mark_dirty()
        self.notify_readers()

    def get_or_create_ordering(self) -> GroupOrdering:
        """Return the ordering state for a command that may change it."""
        if self.ordering is None:
            self.ordering = GroupOrdering(self.records, 0)
        self.mark_dirty()
        return self.ordering

    def suspend_ordering(self) -> None:
        """Record that entries become pending without locks, which a later ORDERBY must add."""
        if self.ordering is not None and self.ordering.field:
            self.get_or_create_ordering().field = b""

    def set_deferral_timer(self, due_ms: int) -> None:
        ordering = self.get_or_create_ordering()
        ordering.deferral_due_ms = move_timer(
            self.scope.keyspace,
            DEFERRAL_TIMER,
            self._get_timer_payload(),
            ordering.deferral_due_ms,
            due_ms,
        )

    def get_deferred_count(self) -> int:
        return 0 if self.ordering is None else self.ordering.deferred_count

    def list_referenced_sets(self) -> list[PendingList]:
        """Return the sets of entries before the group's position that it still needs."""
        id_sets = [self.pending] if self.pending_count else []
        if self.ordering is not None and self.ordering.deferred_count:
            id_sets.append(self.ordering.deferred)
        return id_sets

    def release_keys(self, first_id: int, last_id: int) -> None:
        """Record that the group has finished with these entries, which are not pending."""
        self.scope.add_freed_range(first_id, last_id)
        if self.ordering is not None and self.ordering.release_locks(first_id, last_id):
            self.notify_readers()

    def get_or_create_consumer(self, name: bytes) -> Consumer:
        """Return the consumer `name`, creating it if necessary, and update its `seen_ms`."""
        consumer = self.consumers.get_by_name(name)
        if consumer is None:
            consumer = self.consumers.create(name)
            consumer.seen_ms = self.execution.now_ms
            self.schedule_consumer_expiry(consumer)
        consumer.seen_ms = self.execution.now_ms
        self.consumers.mark_dirty(consumer)
        self.mark_dirty()
        return consumer

    def get_unlogged_poll_ms(self) -> i64:
        """Return how long the empty polls of a consumer that was seen recently go unlogged."""
        ttl_ms = self.get_rules().consumer_ttl_ms
        if ttl_ms == UNSET:
            return UNLOGGED_POLL_MS
        return min(UNLOGGED_POLL_MS, ttl_ms // UNLOGGED_POLL_TTL_DIVISOR)

    def was_seen_recently(self, consumer_name: bytes) -> bool:
        consumer = self.consumers.get_by_name(consumer_name)
        if consumer is None:
            return False
        now_ms: i64 = self.execution.now_ms
        return now_ms < consumer.get_max_seen_ms() + self.get_unlogged_poll_ms()

    def remove_consumer(self, consumer: Consumer) -> None:
        """Delete `consumer` and its pending entries."""
        if self._has_entry_records():
            entry_id = 0
            while consumer.pending_count:
                owned = self.pending.find_first_by_owner(entry_id, MAX_ID, consumer.consumer_id)
                assert owned is not None
                self.discard_pending(owned.first_id, owned.last_id)
                entry_id = owned.last_id + 1
        elif consumer.pending_count:
            has_own_bit = self.consumers.last_consumer_id < OWNER_MASK_BITS
            removal = OwnerRemoval(
                consumer.consumer_id, has_own_bit and not self.has_stored_body(0, MAX_ID)
            )
            self.pending.remove_owner(removal)
            for low_id, high_id in reversed(removal.removed_ranges):
                self.preemption.add_work()
                self.scope.add_freed_range(low_id, high_id)
            for entry_id in removal.stored_body_ids:
                self.records.delete(STORED_BODY, pack_id(entry_id))
            self.pending_count -= consumer.pending_count
            if self.pending_count == 0:
                self.set_dead_letter_timer(NEVER)
        self._set_consumer_timer(consumer, NEVER)
        self.consumers.remove(consumer)
        self.mark_dirty()

    def add_pending(
        self,
        first_id: int,
        last_id: int,
        owner: i64,
        time_ms: i64,
        delivery_count: i64,
        has_stored_body: bool,
    ) -> PendingRange:
        """Add the IDs `first_id` to `last_id`, none of which may be pending already."""
        if self.ordering is not None and first_id == last_id:
            # FORCE can name a deferred entry.
            deferred = self.ordering.remove_deferred(first_id)
            has_stored_body = has_stored_body or (deferred is not None and deferred.has_stored_body)
        self.last_delivery_sequence += 1
        pending_range = PendingRange(
            create_interval(first_id, last_id),
            owner,
            time_ms,
            self.last_delivery_sequence,
            delivery_count,
            has_stored_body,
        )
        self.pending.add(pending_range)
        self._record_delivery(pending_range, pending_range.get_entry_count())
        return pending_range

    def has_pending_from(self, entry_id: int) -> bool:
        return self.pending_count > 0 and self.pending.get_last_id() >= entry_id

    def deliver_ranges(self, id_ranges: list[tuple[int, int]], owner: i64, is_append: bool) -> None:
        """Record the first delivery of `id_ranges`, which are neither pending nor deferred.

        `is_append` is True if they are sorted and follow every pending ID.
        """
        now_ms: i64 = self.execution.now_ms
        ranges: list[PendingRange] = []
        entry_count = 0
        for first_id, last_id in id_ranges:
            self.last_delivery_sequence += 1
            ids = create_interval(first_id, last_id)
            ranges.append(PendingRange(ids, owner, now_ms, self.last_delivery_sequence, 1, False))
            entry_count += ids.get_entry_count()
        if is_append:
            self.pending.extend(ranges)
        else:
            for pending_range in ranges:
                self.pending.add(pending_range)
        # All the ranges have the same due time, so the first represents them.
        self._record_delivery(ranges[0], entry_count)

    def update_pending(
        self, pending_range: PendingRange, owner: i64, time_ms: i64, delivery_count: i64
    ) -> None:
        """Set the delivery state of `pending_range`, which must be a current part of the list."""
        self.last_delivery_sequence += 1
        # Ranges with equal times and sequences are redelivered in ID order.
        is_returned = owner == NO_OWNER and time_ms == RETURNED
        updated_range = PendingRange(
            pending_range,
            owner,
            time_ms,
            0 if is_returned else self.last_delivery_sequence,
            delivery_count,
            pending_range.has_stored_body,
        )
        self.pending.replace(updated_range)
        self._record_delivery(updated_range, updated_range.get_entry_count())
        self._adjust_pending_count(pending_range.owner, -pending_range.get_entry_count())

    def extend_lease(self, pending_range: PendingRange) -> None:
        """Restart the timeout of an owned range. It keeps its sequence, and so its token."""
        extended_range = PendingRange(
            pending_range,
            pending_range.owner,
            self.execution.now_ms,
            pending_range.delivery_sequence,
            pending_range.delivery_count,
            pending_range.has_stored_body,
        )
        self.pending.replace(extended_range)
        self._record_delivery(extended_range, 0)

    def get_delivery_token(self) -> int:
        """Return a token that covers every past delivery of this group, and no later one."""
        group_tag = self.object_id % TOKEN_GROUP_TAG_COUNT
        return (int(self.last_delivery_sequence) + 1) * TOKEN_GROUP_TAG_COUNT + group_tag

    def is_covered_by_token(self, pending_range: PendingRange, token: int) -> bool:
        """A recreated group restarts its sequence, so a token also holds part of the group's ID."""
        sequence_limit, group_tag = divmod(token, TOKEN_GROUP_TAG_COUNT)
        return (
            group_tag == self.object_id % TOKEN_GROUP_TAG_COUNT
            and int(pending_range.delivery_sequence) < sequence_limit
        )

    def discard_pending(self, low_id: int, high_id: int) -> int:
        """Remove the pending entries from `low_id` to `high_id`, and return their count."""
        if low_id > high_id:
            return 0
        return self.discard_interval(create_interval(low_id, high_id))

    def discard_interval(self, bounds: IdInterval) -> int:
        """Like `discard_pending`."""
        initial_count = self.pending_count
        while self.pending_count:
            pending_range = self.pending.remove_first(bounds)
            if pending_range is None:
                break
            self._adjust_pending_count(pending_range.owner, -pending_range.get_entry_count())
            if self.ordering is not None or self.scope.has_acked_policy():
                self.release_keys(pending_range.first_id, pending_range.last_id)
            if self.nack_reasons.count:
                self.nack_reasons.delete_range(pending_range.first_id, pending_range.last_id)
            if pending_range.has_stored_body:
                self.records.delete(STORED_BODY, pack_id(pending_range.first_id))
            if not bounds.ends_after(pending_range):
                break
        if self.dead_letter_due_ms and self.pending_count == 0:
            self.set_dead_letter_timer(NEVER)
        return initial_count - self.pending_count

    def can_discard_leaf(self, leaf: LeafContents) -> bool:
        # An ACKED policy needs each freed range, which `discard_leaf` does not report.
        return leaf.entry_count > 0 and not (
            self.scope.has_acked_policy() or self._has_entry_records()
        )

    def discard_leaf(self, leaf: LeafContents) -> None:
        """Do what `discard_pending` does for the IDs of `leaf`, in one step."""
        self.pending.remove_leaf(leaf.first_id)
        for owner, entry_count in leaf.counts_by_owner.items():
            self._adjust_pending_count(owner, -entry_count)

    def get_body(self, stream: Stream, pending_range: PendingRange) -> bytes | None:
        """Return the body of the first entry of `pending_range`, or None if it was deleted."""
        if pending_range.has_stored_body:
            return self.records.get(STORED_BODY, pack_id(pending_range.first_id))
        return stream.get_body(pending_range.first_id)

    def has_stored_body(self, low_id: int, high_id: int) -> bool:
        """Return True if a redriven entry is pending from `low_id` to `high_id`."""
        return self.records.has_any(STORED_BODY, pack_id(low_id), pack_id(high_id))

    def may_have_body(self, stream: Stream, low_id: int, high_id: int) -> bool:
        """Return False only if no pending entry from `low_id` to `high_id` has a body."""
        return 0 <= stream.find_next_id(low_id) <= high_id or self.has_stored_body(low_id, high_id)

    def get_next_redelivery_ms(self) -> i64:
        self._no_redelivery_before_ms = self.pending.get_next_due_ms(
            self.get_rules().redelivery_deadline
        )
        return self._no_redelivery_before_ms

    def has_redelivery(self) -> bool:
        if self.pending_count == 0:
            return False
        self.get_rules()
        now_ms: i64 = self.execution.now_ms
        return now_ms >= self._no_redelivery_before_ms and now_ms >= self.get_next_redelivery_ms()

    def apply_policy(self) -> None:
        """Recompute the dead-letter and consumer expiry timers after a policy change."""
        self.set_dead_letter_timer(
            self.pending.get_next_due_ms(self.get_rules().dead_letter_deadline)
        )
        if self.get_rules().consumer_ttl_ms != UNSET:
            for consumer in self.consumers.list_sorted():
                self.preemption.add_work()
                self.schedule_consumer_expiry(consumer)

    def set_dead_letter_timer(self, due_ms: int) -> None:
        new_due_ms = move_timer(
            self.scope.keyspace,
            DEAD_LETTER_TIMER,
            self._get_timer_payload(),
            self.dead_letter_due_ms,
            due_ms,
        )
        if new_due_ms != self.dead_letter_due_ms:
            self.dead_letter_due_ms = new_due_ms
            self.mark_dirty()

    def get_consumer_expiry_ms(self, consumer: Consumer) -> int:
        """Return when CONSUMERTTL removes `consumer` if it stays idle, or NEVER."""
        ttl_ms = self.get_rules().consumer_ttl_ms
        if ttl_ms == UNSET or consumer.pending_count:
            return NEVER
        return int(consumer.get_max_seen_ms()) + ttl_ms

    def schedule_consumer_expiry(self, consumer: Consumer) -> None:
        """Ensure that the timer of `consumer` fires no later than its expiry.

        A timer that fires early is rescheduled, so a read does not have to move it.
        """
        due_ms = self.get_consumer_expiry_ms(consumer)
        if due_ms != NEVER and (consumer.expiry_timer_ms == 0 or due_ms < consumer.expiry_timer_ms):
            self._set_consumer_timer(consumer, due_ms)

    def _set_consumer_timer(self, consumer: Consumer, due_ms: int) -> None:
        timer_payload = self._get_timer_payload() + pack_u64(consumer.consumer_id)
        consumer.expiry_timer_ms = move_timer(
            self.scope.keyspace,
            CONSUMER_EXPIRY_TIMER,
            timer_payload,
            consumer.expiry_timer_ms,
            due_ms,
        )
        self.consumers.mark_dirty(consumer)
        self.mark_dirty()

    def _record_delivery(self, pending_range: PendingRange, entry_count: int) -> None:
        """Update counts and timers for `entry_count` entries with the state of `pending_range`."""
        self._adjust_pending_count(pending_range.owner, entry_count)
        rules = self.get_rules()
        if rules.policy is not None or pending_range.owner == NO_OWNER:
            due_ms = rules.redelivery_deadline.get_due_ms(pending_range)
            if due_ms < self._no_redelivery_before_ms:
                self._no_redelivery_before_ms = due_ms
            due_ms = rules.dead_letter_deadline.get_due_ms(pending_range)
            if due_ms != NEVER and (
                self.dead_letter_due_ms == 0 or due_ms < self.dead_letter_due_ms
            ):
                self.set_dead_letter_timer(due_ms)
        self.notify_readers()

    def _adjust_pending_count(self, owner: i64, delta: int) -> None:
        self.pending_count += delta
        self.mark_dirty()
        if owner == NO_OWNER:
            self.released_count += delta
            return
        consumer = self.consumers.get_by_id(owner)
        consumer.pending_count += delta
        self.consumers.mark_dirty(consumer)
        if consumer.pending_count == 0:
            self.schedule_consumer_expiry(consumer)

    def _has_entry_records(self) -> bool:
        """Return True if removing a pending entry may also remove a lock or a reason."""
        ordering = self.ordering
        return self.nack_reasons.count > 0 or (
            ordering is not None and ordering.locks.key_count > 0
        )

    def notify_readers(self) -> None:
        self.scope.keyspace.events.notify_group_changed(self.scope.db, self.scope.key, self.name)

    def _get_timer_payload(self) -> bytes:
        return self.scope.timer_payload + pack_u64(self.object_id)
