"""Protects data from a wall clock that steps, and applies the leader's clock corrections."""

from tidelog_node.format_constants import CORRECTED_DEADLINES_PER_STEP, MAX_TIMER_OVERDUE_MS
from tidelog_node.keyspace.execution import ExecutionState
from tidelog_node.keyspace.log_clock import LogClock
from tidelog_node.keyspace.timers import CORRECTION_TIMER, Timers
from tidelog_node.versions import VERSION_2


class ClockStepHandler:
    """Suspends deletion after a jump of log time, and moves deadlines after a correction."""

    def __init__(self, execution: ExecutionState, clock: LogClock, timers: Timers) -> None:
        self._execution = execution
        self._clock = clock
        self._timers = timers

    def begin_term(self, time_ms: int) -> None:
        """Call it with the time of a term's first entry, before that entry is applied.

        A leader that has just started cannot distinguish downtime from a clock that is ahead. So
        the data that a jump of log time would delete stays on disk until a correction can arrive.
        """
        execution = self._execution
        if (
            execution.cluster_version >= VERSION_2
            and time_ms - execution.log_ms > MAX_TIMER_OVERDUE_MS
            and 0 < self._timers.get_next_due_ms() < time_ms - MAX_TIMER_OVERDUE_MS
        ):
            self._timers.suspend_deletion(time_ms)

    def correct_clock(self, offset_ms: int) -> None:
        """Apply the log entry that sets the offset of log time from Unix time."""
        if offset_ms != self._clock.offset_ms:
            self._clock.set_offset(offset_ms, self._execution.now_ms)
            self.correct_deadline_batch(b"")

    def correct_deadline_batch(self, cursor: bytes) -> None:
        """Correct the deadlines that follow `cursor`, and set a timer for the next batch."""
        cursor, deadlines = self._timers.scan_deadlines(cursor, CORRECTED_DEADLINES_PER_STEP)
        for deadline in deadlines:
            self._timers.correct_deadline(deadline)
        if cursor:
            self._timers.add(self._execution.now_ms, CORRECTION_TIMER, cursor)
