"""Cooperative preemption: the points at which a long command lets the event loop run.

A compiled loop never releases the GIL, so a command that takes seconds would block Raft's
heartbeats. Commands therefore report their work here, and the replica may suspend them. No other
command runs meanwhile, so a suspended command is still atomic.
"""

from collections.abc import Callable

from mypy_extensions import i64


class Preemption:
    """Counts the work of commands. A unit is roughly a microsecond."""

    def __init__(self) -> None:
        # Local to this process. It must never decide a replicated result.
        self.work_units: i64 = 0
        self.on_check: Callable[[], None] | None = None
        self._units_per_check: i64 = 1000
        self._next_check_units: i64 = 0

    def set_check(self, on_check: Callable[[], None], units_per_check: i64) -> None:
        """Call `on_check` every `units_per_check` units, which is cheaper than reading a clock."""
        self.on_check = on_check
        self._units_per_check = units_per_check

    def add_work(self, units: i64 = 1) -> None:
        """Report `units` of work. The caller may be suspended here."""
        self.work_units += units
        if self.work_units >= self._next_check_units:
            self._next_check_units = self.work_units + self._units_per_check
            if self.on_check is not None:
                self.on_check()
