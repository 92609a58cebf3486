"""Writes Raft's batches to the write-ahead log."""

from collections.abc import Callable
from typing import Final

from tidelog_node.cluster.host import Host
from tidelog_node.raft.core import Raft
from tidelog_node.raft.storage import WriteBatch
from tidelog_node.wal.log import WriteAheadLog

_MAINTENANCE_DELAY_TICKS: Final = 20
_STALL_TIMEOUT_TICKS: Final = 80


class LogWriter:
    """Keeps at most one write in flight. Entries that arrive meanwhile form the next batch."""

    def __init__(
        self, host: Host, raft: Raft, wal: WriteAheadLog, schedule_processing: Callable[[], None]
    ) -> None:
        self._host = host
        self._raft = raft
        self._wal = wal
        self._schedule_processing = schedule_processing
        self._is_busy = False
        self._is_starting_write = False
        # None while it runs the log's maintenance instead.
        self._batch: WriteBatch | None = None
        self._maintenance_wait_ticks = 0
        self._busy_ticks = 0
        # Bound once, as compiled code would look both up by name for each write.
        self._write_job = self._write_batch
        self._write_callback = self._finish_write

    def is_stalled(self) -> bool:
        return self._busy_ticks >= _STALL_TIMEOUT_TICKS

    def tick(self) -> None:
        if self._is_busy:
            self._busy_ticks += 1
        if self._wal.needs_maintenance:
            self._maintenance_wait_ticks += 1

    def start_write(self) -> bool:
        """Start the next write, if one is due. Return True if it is already durable."""
        if self._is_busy:
            return False
        self._batch = self._raft.begin_write()
        if self._batch is None and self._maintenance_wait_ticks < _MAINTENANCE_DELAY_TICKS:
            return False
        self._is_busy = True
        self._is_starting_write = True
        self._host.sync_log(self._write_job, self._write_callback)
        self._is_starting_write = False
        return not self._is_busy

    def _write_batch(self) -> None:
        if self._batch is None:
            self._wal.run_maintenance()
        else:
            self._wal.write(self._batch)

    def _finish_write(self) -> None:
        self._is_busy = False
        self._busy_ticks = 0
        if self._batch is None:
            self._maintenance_wait_ticks = 0
        else:
            self._raft.end_write(self._batch)
        # `end_write` may itself append to the log, as when it completes an election.
        if not self._is_starting_write or self._raft.log.has_unwritten_changes():
            self._schedule_processing()
