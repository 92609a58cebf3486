"""Log time: the time with which a leader stamps entries.

Each node ignores a step of its wall clock until the step has persisted long enough to be confirmed.
The leader takes its own reading, unless the other voters disagree, and adds the replicated offset
of log time from Unix time. If that would move log time backwards, log time follows the monotonic
clock instead, and the leader logs a new offset, which is called a correction.

A `base` is a time minus this node's monotonic clock, so it is constant until that time steps.
"""

from typing import Final

import structlog

from tidelog_node.cluster.host import Host
from tidelog_node.raft.membership import Membership

# How long a step of the wall clock must last to be accepted.
STEP_CONFIRMATION_MS: Final = 30_000

# A smaller change of the wall clock is accepted immediately.
_MIN_STEP_MS: Final = 100
# How far the leader's clock may be from the majority's.
_TOLERANCE_MS: Final = 1000
# Greater than the maximum difference between the clocks of two successive leaders.
_MIN_CORRECTION_MS: Final = 3 * _TOLERANCE_MS
# Longer than the status interval, so that a delayed reading of a voter's clock is replaced first.
_CORRECTION_INTERVAL_MS: Final = 1000
_NEVER: Final = 2**62


class SteadyClock:
    """This node's wall clock, excluding steps that are not yet confirmed."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._base_ms = host.read_wall_ms() - host.read_monotonic_ms()
        # The monotonic time from which the first reading counts as confirmed.
        self._confirmed_at_ms = host.read_monotonic_ms() + STEP_CONFIRMATION_MS
        # The step that is being ignored (0 for none), and the monotonic time to accept it at.
        self._step_ms = 0
        self._accept_at_ms = 0

    def read_ms(self) -> int:
        wall_ms = self._host.read_wall_ms()
        steady_ms = self._host.read_monotonic_ms() + self._base_ms
        return wall_ms if abs(wall_ms - steady_ms) <= _MIN_STEP_MS else steady_ms

    def is_confirmed(self) -> bool:
        return self._step_ms == 0 and self._host.read_monotonic_ms() >= self._confirmed_at_ms

    def update(self, start_unix_ms: int) -> None:
        """`start_unix_ms`: the Unix time of the log's last entry when the node started, or 0."""
        monotonic_ms = self._host.read_monotonic_ms()
        wall_ms = self._host.read_wall_ms()
        step_ms = wall_ms - monotonic_ms - self._base_ms
        if abs(step_ms) <= _MIN_STEP_MS:
            if abs(self._step_ms) > _TOLERANCE_MS:
                structlog.get_logger().info("a step of the wall clock ended", step_ms=self._step_ms)
            self._base_ms += step_ms
            self._step_ms = 0
            return
        if self._step_ms == 0 or abs(step_ms - self._step_ms) > _TOLERANCE_MS:
            self._step_ms = step_ms
            self._accept_at_ms = monotonic_ms + STEP_CONFIRMATION_MS
            if abs(step_ms) > _TOLERANCE_MS:
                structlog.get_logger().warning(
                    "the wall clock stepped; ignoring the step until it has lasted",
                    step_ms=step_ms,
                    confirmation_ms=STEP_CONFIRMATION_MS,
                )
        # If the node started during a step, the log's last entry shows that its first reading was
        # wrong.
        was_started_during_step = (
            monotonic_ms < self._confirmed_at_ms
            and step_ms < -STEP_CONFIRMATION_MS
            and 0 < start_unix_ms <= wall_ms
        )
        if was_started_during_step or monotonic_ms >= self._accept_at_ms:
            structlog.get_logger().warning("accepted a step of the wall clock", step_ms=step_ms)
            self._base_ms += step_ms
            self._step_ms = 0
            self._confirmed_at_ms = monotonic_ms


class ClusterClock:
    """Computes log time from the voters' wall clocks and the replicated offset."""

    def __init__(self, host: Host, replica_id: int) -> None:
        self.steady_clock = SteadyClock(host)
        self._host = host
        self._replica_id = replica_id
        self._bases_ms: dict[int, int] = {}
        self._median_base_ms = 0
        self._has_clock_quorum = False
        self._offset_ms = 0
        self._start_unix_ms: int | None = None
        self._last_entry_ms = 0
        # The base at which log time continues from the last entry.
        self._log_base_ms = -_NEVER
        # False until `_log_base_ms` includes the time for which this node was not running.
        self._is_synchronized = False
        # Whether log time is Unix time plus the offset. If not, a correction is needed.
        self._is_offset_valid = True
        self._correct_at_ms = _NEVER

    def record_peer_time(self, replica_id: int, wall_ms: int) -> None:
        self._bases_ms[replica_id] = wall_ms - self._host.read_monotonic_ms()

    def update(self, membership: Membership, last_entry_ms: int, offset_ms: int) -> None:
        """`last_entry_ms`: the time of the last log entry. `offset_ms`: the applied offset."""
        if self._start_unix_ms is None:
            self._start_unix_ms = max(last_entry_ms - offset_ms, 0)
        self.steady_clock.update(self._start_unix_ms)
        self.record_peer_time(self._replica_id, self.steady_clock.read_ms())
        self._update_median(membership)
        self._offset_ms = offset_ms
        self._update_log_base(last_entry_ms)

    def read_log_time_ms(self) -> int:
        """The log time for an entry that is appended now."""
        if self._is_offset_valid:
            return self._read_unix_ms() + self._offset_ms
        # A step forward first undoes earlier corrections. Only the rest counts as elapsed time.
        return max(self._host.read_monotonic_ms() + self._log_base_ms, self._read_unix_ms())

    def take_correction_ms(self) -> int | None:
        """Return the offset that the leader must log now, or None."""
        if self._is_offset_valid:
            return None
        monotonic_ms = self._host.read_monotonic_ms()
        if monotonic_ms < self._correct_at_ms:
            return None
        self._correct_at_ms = monotonic_ms + _CORRECTION_INTERVAL_MS
        return self._compute_offset_ms()

    def _read_unix_ms(self) -> int:
        median_ms = self._host.read_monotonic_ms() + self._median_base_ms
        own_ms = self.steady_clock.read_ms()
        return max(median_ms - _TOLERANCE_MS, min(own_ms, median_ms + _TOLERANCE_MS))

    def _compute_offset_ms(self) -> int:
        offset_ms = self._host.read_monotonic_ms() + self._log_base_ms - self._read_unix_ms()
        return offset_ms if offset_ms > _MIN_CORRECTION_MS else 0

    def _update_median(self, membership: Membership) -> None:
        bases_ms = [self._bases_ms[voter] for voter in membership.voters if voter in self._bases_ms]
        bases_ms.sort(reverse=True)
        # The latest time that a majority has reached. One clock that is far ahead cannot move it.
        majority_bases_ms = bases_ms[: membership.quorum_size]
        median_ms = majority_bases_ms[-1] if majority_bases_ms else self._bases_ms[self._replica_id]
        agreeing_bases_ms = [
            base_ms for base_ms in bases_ms if abs(base_ms - median_ms) <= _MIN_CORRECTION_MS
        ]
        self._median_base_ms = median_ms
        self._has_clock_quorum = len(agreeing_bases_ms) >= membership.quorum_size

    def _update_log_base(self, last_entry_ms: int) -> None:
        monotonic_ms = self._host.read_monotonic_ms()
        if last_entry_ms < self._last_entry_ms:  # The log was truncated.
            self._log_base_ms = -_NEVER
            self._is_synchronized = False
        self._last_entry_ms = last_entry_ms
        self._log_base_ms = max(self._log_base_ms, last_entry_ms - monotonic_ms)
        unix_base_ms = self._read_unix_ms() - monotonic_ms
        error_ms = unix_base_ms + self._offset_ms - self._log_base_ms
        if abs(error_ms) <= _MIN_CORRECTION_MS:
            self._log_base_ms += error_ms
            self._is_synchronized = True
            self._is_offset_valid = True
        elif error_ms > 0:
            is_downtime = not self._is_synchronized and unix_base_ms < self._log_base_ms
            self._is_offset_valid = self._offset_ms == 0 or is_downtime
        else:
            self._is_offset_valid = False

        # The node may have started during a step, so an unconfirmed reading causes no correction.
        can_correct = self.steady_clock.is_confirmed() and (error_ms > 0 or self._has_clock_quorum)
        if self._is_offset_valid or not can_correct:
            self._correct_at_ms = _NEVER
        elif self._correct_at_ms == _NEVER:
            self._correct_at_ms = monotonic_ms + (_CORRECTION_INTERVAL_MS if error_ms < 0 else 0)
