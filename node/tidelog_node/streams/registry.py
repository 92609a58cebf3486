"""Builds the services that all streams share, in order of dependency."""

from tidelog_node.format_constants import MAX_LOG_ENTRY_COPIED_BYTES
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.limits import DATABASE_COUNT
from tidelog_node.streams.appender import StreamAppender
from tidelog_node.streams.dead_letters import DeadLetterRouter
from tidelog_node.streams.groups.consumer_groups import ConsumerGroups
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.health import GroupHealth, compute_group_health
from tidelog_node.streams.groups.records import GroupCache
from tidelog_node.streams.groups.store import GroupStore
from tidelog_node.streams.log_entry_budget import LogEntryBudget
from tidelog_node.streams.ordered_reader import OrderedSelector, OrderingBudget
from tidelog_node.streams.pending_range import NEVER, PendingRange
from tidelog_node.streams.policies.registry import PolicyRegistry
from tidelog_node.streams.producer_expiry import ProducerExpiry
from tidelog_node.streams.reconcile import PolicyReconciler
from tidelog_node.streams.recurring import NAME_OFFSET, RecurringSchedules
from tidelog_node.streams.retention import RetentionEnforcer
from tidelog_node.streams.schedules import ScheduledEntries
from tidelog_node.streams.segment_cache import SegmentCache
from tidelog_node.streams.stream import Stream
from tidelog_node.streams.timers import find_timer_stream


class StreamRegistry:
    """The entry point to consumer groups, policies and schedules.

    The cache may evict groups and consumers, so a command must not keep a reference to one.
    """

    def __init__(self, keyspace: Keyspace, segment_bytes: int) -> None:
        self.segment_cache = SegmentCache(keyspace.cache, segment_bytes)
        self.group_cache = GroupCache()
        self.policies = [PolicyRegistry(keyspace.records, db) for db in range(DATABASE_COUNT)]
        # Limits the bodies of dead letters and redriven entries.
        self.copy_budget = LogEntryBudget(keyspace.execution, MAX_LOG_ENTRY_COPIED_BYTES)
        self.ordering_budget = OrderingBudget(keyspace.execution)
        self._keyspace = keyspace
        self.groups = GroupStore(keyspace, self.policies, self.group_cache)
        self.retention = RetentionEnforcer(keyspace, self.policies, self.groups)
        self.reconciler = PolicyReconciler(keyspace, self.policies, self.groups, self.retention)
        appender = StreamAppender(keyspace, self.segment_cache, self.retention)
        self.appender = appender
        self.dead_letters = DeadLetterRouter(keyspace, self.groups, appender, self.copy_budget)
        self.schedules = [ScheduledEntries(keyspace, appender, db) for db in range(DATABASE_COUNT)]
        self.recurring = [RecurringSchedules(keyspace, entries) for entries in self.schedules]
        self.producer_expiry = ProducerExpiry(keyspace)

    def get_groups(self, stream: Stream) -> ConsumerGroups:
        return self.groups.load(stream)

    def get_group(self, stream: Stream | None, name: bytes) -> ConsumerGroup | None:
        if stream is None or not stream.group_count:
            return None
        return self.groups.load(stream).by_name.get(name)

    def get_group_health(self, stream: Stream, now_ms: int) -> list[GroupHealth]:
        return compute_group_health(self.groups, stream, now_ms)

    def record_redelivery(self, pending_range: PendingRange) -> None:
        """Count the entries of `pending_range`, which a consumer receives again, for monitoring."""
        keyspace = self._keyspace
        keyspace.events.delivery_counters.record_redeliveries(
            keyspace.execution.index, pending_range.get_entry_count()
        )

    def create_group(self, stream: Stream, name: bytes, last_id: int, entries_read: int) -> None:
        self.groups.load(stream).create(stream, name).set_position(last_id, entries_read)

    def destroy_group(self, stream: Stream, group: ConsumerGroup) -> None:
        groups = self.groups.load(stream)
        groups.destroy(stream, group)
        if not stream.group_count:
            groups.scope.set_freed_ranges([], NEVER)
            groups.save()
        if self.retention.has_any_policy():
            self.retention.reconcile(stream)

    def fire_deferral_timer(self, payload: bytes) -> None:
        stream = find_timer_stream(self._keyspace, payload)
        group = self.groups.find_timer_group(stream, payload)
        if stream is not None and group is not None:
            OrderedSelector(stream, group, self.ordering_budget, False).continue_deferral()

    def fire_schedule_timer(self, payload: bytes) -> None:
        if len(payload) > NAME_OFFSET:
            self.recurring[payload[0]].fire_timer(payload)
        else:
            self.schedules[payload[0]].fire_timer(payload)

    def handle_schedule_move(self, payload: bytes, due_ms: int) -> None:
        if len(payload) > NAME_OFFSET:
            self.recurring[payload[0]].handle_clock_correction(payload)

    def fire_schedule_keys_timer(self, payload: bytes) -> None:
        self.schedules[payload[0]].fire_keys_timer()
