"""Applies a changed policy to the streams that already exist."""

from tidelog_node.format_constants import (
    MAX_LOG_ENTRY_RECONCILED_COUNT,
    RECONCILED_GROUP_UNITS_PER_STEP,
    RECONCILED_KEYS_PER_STEP,
    RECONCILED_NAME_BYTES_PER_STEP,
)
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import pack_u8, pack_u64
from tidelog_node.keyspace.timers import (
    RECONCILE_GROUPS_TIMER,
    RECONCILE_KEYS_TIMER,
)
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.records import CONSUMER_NAME
from tidelog_node.streams.groups.store import GroupStore
from tidelog_node.streams.log_entry_budget import LogEntryBudget
from tidelog_node.streams.policies.patterns import PolicyPattern
from tidelog_node.streams.policies.registry import PolicyRegistry
from tidelog_node.streams.policies.rules import UNSET
from tidelog_node.streams.retention import RetentionEnforcer
from tidelog_node.streams.stream import NO_POLICY_EPOCH, Stream
from tidelog_node.streams.timers import find_timer_stream, read_payload_id
from tidelog_node.versions import VERSION_2


class PolicyReconciler:
    """Applies policies to existing streams, in steps of bounded size."""

    def __init__(
        self,
        keyspace: Keyspace,
        policies: list[PolicyRegistry],
        groups: GroupStore,
        retention: RetentionEnforcer,
    ) -> None:
        self._keyspace = keyspace
        self._execution = keyspace.execution
        self._records = keyspace.records
        self._timers = keyspace.timers
        self._policies = policies
        self._groups = groups
        self._retention = retention
        # Counts keys, groups and consumers.
        self._budget = LogEntryBudget(keyspace.execution, MAX_LOG_ENTRY_RECONCILED_COUNT)

    def reconcile_new_key(self, stream: Stream) -> None:
        """Apply the policies of the key under which an existing `stream` has just appeared."""
        stream.policy_epoch = NO_POLICY_EPOCH
        if self._policies[stream.db].has_matching_policy(stream.key):
            self._reconcile_stream(stream)

    def reconcile_policy_change(self, db: int, pattern: bytes) -> None:
        """Apply a change to the matching streams: at once if they are few, otherwise in steps."""
        self._retention.invalidate_policy_cache()
        # Blocked readers must recompute the time of their next redelivery.
        self._keyspace.events.notify_database_changed(db)
        key = PolicyPattern(pattern).exact_name
        if key is not None:
            self._reconcile_key(db, key)
        # The change may have broken a cycle through `key` that disabled the dead letters of other
        # streams, so those are reconciled too.
        if key is None or self._policies[db].is_dead_letter_target(key):
            if self._budget.is_exhausted():
                self._defer_reconcile(db, 0)
            else:
                self._budget.charge(min(self._keyspace.get_key_count(db), RECONCILED_KEYS_PER_STEP))
                self._reconcile_key_batch(db, 0)

    def schedule_reconciliation(self, db: int) -> None:
        """Reapply the policies to all streams, in steps. Inert keys miss a policy change."""
        self._defer_reconcile(db, 0)

    def fire_keys_timer(self, payload: bytes) -> None:
        cursor = self._records.get(self._policies[payload[0]].cursor_key)
        if cursor is not None:
            self._reconcile_key_batch(payload[0], int.from_bytes(cursor, "big"))

    def fire_groups_timer(self, payload: bytes) -> None:
        stream = find_timer_stream(self._keyspace, payload)
        if stream is not None and stream.group_count:
            first_group_id, first_consumer_id = (
                read_payload_id(payload, 1),
                read_payload_id(payload, 2),
            )
            count = self._reconcile_groups(
                stream, first_group_id, first_consumer_id, RECONCILED_GROUP_UNITS_PER_STEP
            )
            self._timers.charge_budget(count)

    def _reconcile_stream(self, stream: Stream) -> None:
        self._retention.reconcile(stream)
        if not stream.group_count:
            return
        budget = self._budget
        limit = 0 if budget.is_exhausted() else RECONCILED_GROUP_UNITS_PER_STEP
        budget.charge(self._reconcile_groups(stream, 0, 1, limit))

    def _reconcile_groups(
        self, stream: Stream, first_group_id: int, first_consumer_id: int, limit: int
    ) -> int:
        """Set the timers of groups and consumers, starting at the given IDs. Return their count.

        From cluster version 2, stop after about `limit` of them, and set a timer to continue.
        """
        groups = self._groups.load(stream)
        count = 0
        for group in groups.by_name.values():
            self._keyspace.preemption.add_work()
            if group.object_id < first_group_id:
                continue
            start_id = first_consumer_id if group.object_id == first_group_id else 1
            consumer_count = (
                0 if group.get_rules().consumer_ttl_ms == UNSET else group.consumers.count
            )
            if count + consumer_count < limit or self._execution.cluster_version < VERSION_2:
                group.apply_policy()
                count += 1 + consumer_count
                continue
            stop_id = min(start_id + max(limit - count, 0), group.consumers.last_consumer_id + 1)
            count += 1 + stop_id - start_id
            _schedule_consumer_expiries(group, start_id, stop_id)
            if count > limit:
                payload = groups.scope.timer_payload + pack_u64(group.object_id) + pack_u64(stop_id)
                self._timers.add(self._execution.now_ms + 1, RECONCILE_GROUPS_TIMER, payload)
                break
        return count

    def _reconcile_key(self, db: int, key: bytes) -> None:
        stream = self._keyspace.get(db, key)
        if isinstance(stream, Stream):
            self._reconcile_stream(stream)

    def _reconcile_key_batch(self, db: int, cursor: int) -> None:
        policies = self._policies[db]
        max_name_bytes = (
            RECONCILED_NAME_BYTES_PER_STEP if self._execution.cluster_version >= VERSION_2 else 0
        )
        cursor, key_infos = self._keyspace.scan(
            db, cursor, RECONCILED_KEYS_PER_STEP, max_name_bytes
        )
        for key_info in key_infos:
            # Other keys need no work: the timers of a deleted policy have no effect when they fire.
            if policies.has_matching_policy(key_info.key):
                self._reconcile_key(db, key_info.key)
        if cursor:
            self._defer_reconcile(db, cursor)
        else:
            self._records.delete(policies.cursor_key)

    def _defer_reconcile(self, db: int, cursor: int) -> None:
        self._records.put(self._policies[db].cursor_key, pack_u64(cursor))
        self._timers.add(self._execution.now_ms + 1, RECONCILE_KEYS_TIMER, pack_u8(db))


def _schedule_consumer_expiries(group: ConsumerGroup, start_id: int, stop_id: int) -> None:
    """Like `ConsumerGroup.apply_policy`, but only for consumer IDs `start_id` to `stop_id - 1`."""
    group.set_dead_letter_timer(
        group.pending.get_next_due_ms(group.get_rules().dead_letter_deadline)
    )
    for consumer_id in range(start_id, stop_id):
        if group.records.get(CONSUMER_NAME, pack_u64(consumer_id)) is not None:
            group.schedule_consumer_expiry(group.consumers.get_by_id(consumer_id))
