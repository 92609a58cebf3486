"""Schedules the scrub of the store, which finds corruption in records that no client reads."""

from typing import Final

import structlog

from tidelog_node.cluster.data_directory import DataDirectory
from tidelog_node.cluster.host import Host
from tidelog_node.raft.config import TICK_MS

_MIN_PAUSE_TICKS: Final = 60_000 // TICK_MS
# The pause after a pass is this many times as long as the pass.
_PAUSE_FACTOR: Final = 9


class Scrubber:
    """Runs at most one step per tick, on a worker thread. Corruption stops the node."""

    def __init__(self, host: Host, directory: DataDirectory) -> None:
        self.is_running = False
        self._host = host
        self._directory = directory
        self._pass_ticks = 0
        self._pause_ticks = 0
        self.restart()

    def restart(self) -> None:
        """Start on a newly opened store: immediately, unless it was verified when it was opened."""
        self._pass_ticks = 0
        self._pause_ticks = _MIN_PAUSE_TICKS if self._directory.store.is_verified else 0

    def tick(self) -> None:
        if self._pause_ticks:
            self._pause_ticks -= 1
            return
        self._pass_ticks += 1
        if not self.is_running:
            self.is_running = True
            self._host.run_job(self._directory.store.run_scrub_step, self._finish_step)

    def _finish_step(self, is_pass_complete: bool) -> None:
        self.is_running = False
        if not is_pass_complete:
            return
        self._pause_ticks = max(_MIN_PAUSE_TICKS, _PAUSE_FACTOR * self._pass_ticks)
        if self._pause_ticks > _MIN_PAUSE_TICKS:  # A small store would log this every minute.
            seconds = self._pass_ticks * TICK_MS // 1000
            structlog.get_logger().info("scrubbed the store", seconds=seconds)
        self._pass_ticks = 0
