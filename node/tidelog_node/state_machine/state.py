"""The composition root: it builds the parts of the replicated state and connects them."""

from functools import partial
from struct import Struct
from typing import Final

from tidelog_node.datatypes.hash import HashType
from tidelog_node.datatypes.list_value import ListType
from tidelog_node.datatypes.node_store import TreeCache
from tidelog_node.datatypes.set import SetType
from tidelog_node.datatypes.sorted_set import SortedSetType
from tidelog_node.datatypes.string import StringType
from tidelog_node.datatypes.tree_value import fire_tree_cleanup_timer
from tidelog_node.format_constants import (
    CORRECTED_DEADLINES_PER_STEP,
    RECONCILED_KEYS_PER_STEP,
    UNPARKED_TIMERS_PER_STEP,
)
from tidelog_node.keyspace.clock_steps import ClockStepHandler
from tidelog_node.keyspace.events import EventBus
from tidelog_node.keyspace.execution import ExecutionState
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import CLUSTER_VERSION, COUNTERS
from tidelog_node.keyspace.log_clock import LogClock
from tidelog_node.keyspace.timers import (
    ACKED_TRIM_TIMER,
    CONSUMER_EXPIRY_TIMER,
    CORRECTION_TIMER,
    DEAD_LETTER_TIMER,
    DEFERRAL_TIMER,
    EXPIRY_TIMER,
    FIELD_CLEANUP_TIMER,
    FIELD_EXPIRY_TIMER,
    MAX_AGE_TIMER,
    PRODUCER_TIMER,
    RECONCILE_GROUPS_TIMER,
    RECONCILE_KEYS_TIMER,
    SCHEDULE_KEYS_TIMER,
    SCHEDULE_TIMER,
    SESSION_TIMER,
    STREAM_KEYS_TIMER,
    TREE_CLEANUP_TIMER,
    UNPARK_TIMER,
    TimerHandler,
    Timers,
)
from tidelog_node.keyspace.values import ValueCache
from tidelog_node.limits import DATABASE_COUNT
from tidelog_node.sharding.store import ShardStore
from tidelog_node.sharding.transfer.resolver import SlotResolver
from tidelog_node.state_machine.session_store import SessionStore
from tidelog_node.storage.overlay import Overlay
from tidelog_node.streams.registry import StreamRegistry
from tidelog_node.streams.stream_type import StreamType
from tidelog_node.versions import VERSION_1

# Log time, last object ID and last key version. The keyspace's statistics follow them.
_COUNTERS: Final = Struct("<QQQ")


class ReplicatedState:
    """Everything that a command may read or change. None of its parts refers back to it."""

    def __init__(self, records: Overlay, events: EventBus, index: int, segment_bytes: int) -> None:
        record = records.get(COUNTERS) or _COUNTERS.pack(0, DATABASE_COUNT, 0)
        log_ms, last_object_id, last_version = _COUNTERS.unpack_from(record)
        # Cluster version 1 stores no version record.
        version_record = records.get(CLUSTER_VERSION)
        cluster_version = version_record[0] if version_record else VERSION_1

        self.records = records
        self.preemption = records.preemption
        self.events = events
        self.segment_bytes = segment_bytes
        self.execution = execution = ExecutionState(index, log_ms, cluster_version, last_object_id)
        self.cache = cache = ValueCache(records, events, last_version)
        self.clock = clock = LogClock(records)
        self.timers = timers = Timers(records, execution, clock)
        self.keyspace = Keyspace(cache, execution, clock, timers, events, record[_COUNTERS.size :])
        self.streams = StreamRegistry(self.keyspace, segment_bytes)
        self.shards = ShardStore(self.keyspace)
        self.tree_cache = TreeCache()
        self.sessions = SessionStore(records, execution, timers)
        self.clock_steps = ClockStepHandler(execution, clock, timers)

        # The number of write commands that this process has applied. It is not replicated.
        self.applied_write_count = 0

        self._hash_type = HashType(self.keyspace)
        self.keyspace.types.register(
            [
                StringType(self.keyspace),
                self._hash_type,
                SetType(self.keyspace),
                ListType(self.keyspace, self.tree_cache),
                SortedSetType(self.keyspace, self.tree_cache),
                StreamType(self.keyspace, self.streams),
            ]
        )
        timers.handlers = self._build_timer_handlers()
        timers.is_inert = SlotResolver(self.keyspace, self.streams).is_timer_inert

    def _build_timer_handlers(self) -> dict[int, TimerHandler]:
        """The costs decide how many timers a log entry fires, so they are part of the format."""
        keyspace, streams = self.keyspace, self.streams
        retention, reconciler = streams.retention, streams.reconciler
        return {
            EXPIRY_TIMER: TimerHandler(
                keyspace.fire_expiry_timer, 1, keyspace.move_expiry, keyspace.update_expiry_timer
            ),
            FIELD_EXPIRY_TIMER: TimerHandler(
                self._hash_type.fire_expiry_timer, 2, self._hash_type.move_expiry
            ),
            FIELD_CLEANUP_TIMER: TimerHandler(self._hash_type.fire_cleanup_timer, 2),
            TREE_CLEANUP_TIMER: TimerHandler(partial(fire_tree_cleanup_timer, keyspace), 4),
            PRODUCER_TIMER: TimerHandler(streams.producer_expiry.fire_timer, 4),
            SESSION_TIMER: TimerHandler(self.sessions.fire_idle_timer, 16),
            CORRECTION_TIMER: TimerHandler(
                self.clock_steps.correct_deadline_batch, CORRECTED_DEADLINES_PER_STEP
            ),
            UNPARK_TIMER: TimerHandler(self.timers.unpark_batch, UNPARKED_TIMERS_PER_STEP),
            SCHEDULE_TIMER: TimerHandler(
                streams.fire_schedule_timer, 1, streams.handle_schedule_move
            ),
            SCHEDULE_KEYS_TIMER: TimerHandler(streams.fire_schedule_keys_timer, 2),
            STREAM_KEYS_TIMER: TimerHandler(streams.producer_expiry.fire_keys_timer, 2),
            DEAD_LETTER_TIMER: TimerHandler(streams.dead_letters.fire_timer, 2),
            DEFERRAL_TIMER: TimerHandler(streams.fire_deferral_timer, 2),
            MAX_AGE_TIMER: TimerHandler(retention.fire_max_age_timer, 2),
            ACKED_TRIM_TIMER: TimerHandler(retention.fire_acked_trim_timer, 2),
            CONSUMER_EXPIRY_TIMER: TimerHandler(streams.groups.fire_consumer_expiry_timer, 1),
            RECONCILE_KEYS_TIMER: TimerHandler(
                reconciler.fire_keys_timer, RECONCILED_KEYS_PER_STEP
            ),
            RECONCILE_GROUPS_TIMER: TimerHandler(reconciler.fire_groups_timer, 1),
        }

    def raise_cluster_version(self, version: int) -> None:
        """Apply the log entry that raises the cluster version. A lower `version` has no effect."""
        if version > self.execution.cluster_version:
            self.execution.cluster_version = version
            self.records.put(CLUSTER_VERSION, bytes([version]))

    def release_memory(self) -> None:
        """Reset the reply accounting and bound the caches, between log entries."""
        self.cache.reply_bytes = 0
        self.keyspace.evict_values()

    def save(self) -> None:
        """Write all changes that are only in memory to the records."""
        keyspace_stats = self.keyspace.save()
        execution = self.execution
        counters = _COUNTERS.pack(
            execution.log_ms, execution.last_object_id, self.cache.last_version
        )
        self.records.put(COUNTERS, counters + keyspace_stats)
