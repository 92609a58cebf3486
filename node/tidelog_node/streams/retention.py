"""Enforces stream policies: MAXLEN and MAXBYTES on each append, MAXAGE and ACKED by timer."""

from typing import Final

from librt.strings import read_u64_be

from tidelog_node.format_constants import ACKED_TRIM_STEP_COUNT
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.keyspace.timers import MAX_AGE_TIMER
from tidelog_node.protocol.entry_id import (
    ID_BYTES,
    MAX_ID,
    MAX_ID_PART,
    create_id,
    pack_id,
    unpack_id,
)
from tidelog_node.streams.groups.id_ranges import merge_id_ranges
from tidelog_node.streams.groups.store import GroupStore
from tidelog_node.streams.pending_range import NEVER
from tidelog_node.streams.policies.registry import PolicyRegistry
from tidelog_node.streams.policies.rules import UNSET, Policy
from tidelog_node.streams.stream import Stream
from tidelog_node.streams.timers import (
    find_timer_stream,
    move_timer,
    round_up_to_trim_grid,
)

# A record under a stream's prefix: a first ID, a last ID, and a log time at which they existed.
_AGE_MARK: Final = b"a"


class RetentionEnforcer:
    """Trims streams according to their policies."""

    def __init__(
        self, keyspace: Keyspace, policies: list[PolicyRegistry], groups: GroupStore
    ) -> None:
        self._keyspace = keyspace
        self._execution = keyspace.execution
        self._records = keyspace.records
        self._clock = keyspace.clock
        self._policies = policies
        self._groups = groups
        self._has_any_policy: bool | None = None

    def has_any_policy(self) -> bool:
        """Return whether any database has a stream policy. If not, appends skip this class."""
        if self._has_any_policy is None:
            self._has_any_policy = any(policies.has_stream_policy() for policies in self._policies)
        return self._has_any_policy

    def invalidate_policy_cache(self) -> None:
        self._has_any_policy = None

    def enforce_limits(self, stream: Stream) -> None:
        policy = self._get_limiting_policy(stream)
        if policy is None:
            return
        if policy.max_length != UNSET:
            stream.remove_oldest(int(stream.length) - policy.max_length)
        if policy.max_bytes != UNSET:
            stream.remove_oldest(stream.entries.count_excess_entries(policy.max_bytes))
        age_ms = policy.max_age_ms
        if age_ms == UNSET or not stream.length:
            return
        # A later timer was set for an ID in the future, and XSETID may have lowered the IDs since.
        latest_due_ms = round_up_to_trim_grid(self._execution.now_ms + age_ms)
        if not 0 < stream.retention_due_ms <= latest_due_ms:
            self.set_max_age_timer(
                stream, round_up_to_trim_grid(self._get_first_entry_log_ms(stream) + age_ms)
            )

    def reconcile(self, stream: Stream) -> None:
        """Reapply the policy of `stream`, after that policy or its set of groups has changed."""
        self.set_max_age_timer(stream, NEVER)
        self.enforce_limits(stream)
        if stream.group_count:
            self._groups.load(stream).scope.add_freed_range(0, MAX_ID)

    def set_max_age_timer(self, stream: Stream, due_ms: int) -> None:
        payload = stream.get_timer_payload()
        moved_ms = move_timer(
            self._keyspace, MAX_AGE_TIMER, payload, stream.retention_due_ms, due_ms
        )
        if moved_ms != stream.retention_due_ms:
            stream.retention_due_ms = moved_ms
            stream.mark_dirty()

    def fire_max_age_timer(self, payload: bytes) -> None:
        stream = find_timer_stream(self._keyspace, payload)
        if stream is None:
            return
        stream.retention_due_ms = 0
        stream.mark_dirty()
        policy = self._get_limiting_policy(stream)
        if policy is not None and policy.max_age_ms != UNSET:
            self._remove_expired_entries(stream, policy.max_age_ms)
        self.enforce_limits(stream)

    def fire_acked_trim_timer(self, payload: bytes) -> None:
        stream = find_timer_stream(self._keyspace, payload)
        if stream is None or not stream.group_count:
            return
        groups = self._groups.load(stream)
        policy = self._get_policy(stream)
        # The oldest range is popped first, because advancing the head needs no tombstones.
        id_ranges = (
            merge_id_ranges(groups.scope.freed_ranges, 0)[::-1]
            if policy is not None and policy.is_acked
            else []
        )
        undelivered_id = groups.get_first_undelivered_id()
        step_count = 0
        while id_ranges and step_count < ACKED_TRIM_STEP_COUNT:
            step_count += stream.group_count
            first_id, last_id = id_ranges.pop()
            first_id, last_id = stream.find_next_id(first_id), min(last_id, undelivered_id - 1)
            if first_id < 0 or first_id >= undelivered_id:
                id_ranges = []
            elif first_id <= last_id:
                pending_range = groups.find_first_pending(first_id, last_id)
                stream.remove_range(
                    first_id, last_id if pending_range is None else pending_range.first_id - 1
                )
                if pending_range is not None and pending_range.last_id < last_id:
                    id_ranges.append((pending_range.last_id + 1, last_id))
        self._keyspace.timers.charge_budget(step_count // 8)
        groups.scope.trim_due_ms = 0
        groups.scope.set_freed_ranges(id_ranges, self._execution.now_ms if id_ranges else NEVER)

    def _get_policy(self, stream: Stream) -> Policy | None:
        policies = self._policies[stream.db]
        if stream.policy_epoch != policies.epoch:
            stream.policy_epoch = policies.epoch
            stream.policy = policies.find_stream_policy(stream.key)
        policy = stream.policy
        return policy if isinstance(policy, Policy) else None

    def _get_limiting_policy(self, stream: Stream) -> Policy | None:
        """Return the policy whose limits apply. ACKED overrides them if the stream has a group."""
        policy = self._get_policy(stream)
        return None if policy is None or (policy.is_acked and stream.group_count) else policy

    def _get_first_entry_log_ms(self, stream: Stream) -> int:
        """Return the log time from which the age of the first entry counts.

        A clock that ran ahead leaves IDs in the future, whose times do not give their age. Such
        entries age from the time of a mark that is stored here, so none is removed early.
        """
        first_id = stream.get_first_id()
        if not self._keyspace.get_unix_ms() < first_id >> 64 <= self._clock.peak_unix_ms:
            return self._clock.get_id_log_ms(first_id >> 64)
        age_mark = self._read_age_mark(stream)
        if age_mark is not None:
            return age_mark[1]
        last_id = min(stream.last_id, create_id(self._clock.peak_unix_ms, MAX_ID_PART))
        mark = pack_id(first_id) + pack_id(last_id) + pack_u64(self._execution.now_ms)
        self._records.put(stream.prefix + _AGE_MARK, mark)
        return self._execution.now_ms

    def _read_age_mark(self, stream: Stream) -> tuple[int, int] | None:
        """Return the last marked ID and the mark's log time; None if the head is unmarked."""
        mark = self._records.get(stream.prefix + _AGE_MARK) if self._clock.peak_unix_ms else None
        if mark is None:
            return None
        last_id = unpack_id(mark, ID_BYTES)
        if not unpack_id(mark, 0) <= stream.get_first_id() <= last_id:
            return None
        return last_id, int(read_u64_be(mark, 2 * ID_BYTES))

    def _remove_expired_entries(self, stream: Stream, age_ms: int) -> None:
        cutoff_ms = self._clock.get_id_cutoff_ms(
            stream.get_first_id() >> 64, self._execution.now_ms - age_ms
        )
        if cutoff_ms > 0:
            stream.remove_range(0, create_id(cutoff_ms, 0) - 1)
        age_mark = self._read_age_mark(stream)
        if age_mark is None:
            return
        marked_id, marked_ms = age_mark
        if marked_ms + age_ms < self._execution.now_ms:
            stream.remove_range(0, marked_id)
            self._records.delete(stream.prefix + _AGE_MARK)
