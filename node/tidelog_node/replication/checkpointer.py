"""Decides when to checkpoint the state, and writes each checkpoint on a worker thread."""

from collections.abc import Callable
from functools import partial
from typing import Final

import structlog

from tidelog_node.cluster.data_directory import DataDirectory
from tidelog_node.cluster.host import Host
from tidelog_node.limits import MIB
from tidelog_node.replication.applier import Applier
from tidelog_node.storage.checkpoint import Checkpoint
from tidelog_node.storage.store import StoreFullError
from tidelog_node.wal.space import release_space

_IDLE_CHECKPOINT_TICKS: Final = 200
_URGENT_CHECKPOINT_TICKS: Final = 4
_MAX_PREPARATION_COUNT: Final = 64
_MIN_WRITE_STALL_BYTES: Final = 4 * MIB
# A checkpoint that did not fit the disk is retried at this interval, if this much space is free.
_RETRY_INTERVAL_TICKS: Final = 40
_RETRY_FREE_BYTES: Final = 4 * MIB


class Checkpointer:
    """Runs one checkpoint at a time: after `checkpoint_bytes` of changes, or on a timer."""

    def __init__(
        self,
        host: Host,
        directory: DataDirectory,
        applier: Applier,
        checkpoint_bytes: int,
        schedule_processing: Callable[[], None],
    ) -> None:
        # The applied index of the last durable checkpoint.
        self.checkpoint_index = applier.applied_state.index
        self.is_checkpointing = False
        self._host = host
        self._directory = directory
        self._applier = applier
        self._checkpoint_bytes = checkpoint_bytes
        self._schedule_processing = schedule_processing
        self._stalled_checkpoint: Checkpoint | None = None
        # The steps that have prepared the checkpoint that is due.
        self._preparation_count = 0
        self._ticks_since_checkpoint = 0

    def is_waiting_for_space(self) -> bool:
        return self._stalled_checkpoint is not None

    def is_write_stalled(self) -> bool:
        """Return True if applying must wait for the running checkpoint to free memory."""
        return self.is_checkpointing and self._applier.machine.get_dirty_bytes() >= max(
            self._checkpoint_bytes, _MIN_WRITE_STALL_BYTES
        )

    def on_entry_applied(self) -> None:
        if not self.is_checkpointing and (
            self._preparation_count
            or self._applier.log_bytes_since_checkpoint >= 2 * self._checkpoint_bytes
            or self._applier.machine.get_dirty_bytes() >= self._checkpoint_bytes
        ):
            self._prepare_or_start_checkpoint()

    def on_snapshot_installed(self) -> None:
        self.checkpoint_index = self._applier.applied_state.index

    def tick(self, is_disk_low: bool) -> None:
        self._ticks_since_checkpoint += 1
        self._retry_checkpoint()
        is_dirty = (
            self._applier.applied_state.index > self.checkpoint_index
            or self._directory.store.has_dirty_checksum()
        )
        has_garbage = self._applier.machine.has_garbage()
        # Under load, the regular checkpoints collect garbage, so it is urgent only when idle.
        is_urgent = is_disk_low if is_dirty else has_garbage
        interval_ticks = _URGENT_CHECKPOINT_TICKS if is_urgent else _IDLE_CHECKPOINT_TICKS
        is_due = (is_dirty or has_garbage) and self._ticks_since_checkpoint >= interval_ticks
        if not self.is_checkpointing and (is_due or self._preparation_count):
            self._prepare_or_start_checkpoint()

    def start_checkpoint(self) -> None:
        if self.is_checkpointing:
            return
        applier = self._applier
        self.is_checkpointing = True
        self._preparation_count = 0
        applier.log_bytes_since_checkpoint = 0
        self._start_write(applier.machine.begin_checkpoint(applier.applied_state.encode()))

    def _prepare_or_start_checkpoint(self) -> None:
        """Saving many values at once would stall clients, so entries are applied between steps."""
        machine = self._applier.machine
        self._preparation_count += 1
        if (
            self._preparation_count > _MAX_PREPARATION_COUNT
            or machine.get_dirty_bytes() >= 2 * self._checkpoint_bytes
            or machine.prepare_checkpoint()
        ):
            self.start_checkpoint()

    def _start_write(self, checkpoint: Checkpoint) -> None:
        # Not closures: compiled, they would form a reference cycle that retains the checkpoint.
        self._host.run_job(
            partial(self._write_checkpoint, checkpoint), partial(self._finish_write, checkpoint)
        )

    def _finish_write(self, checkpoint: Checkpoint, _: None) -> None:
        if checkpoint.is_written:
            self._applier.call_when_idle(partial(self._end_checkpoint, checkpoint))
        else:
            index = checkpoint.applied_index
            structlog.get_logger().warning("a checkpoint waits for disk space", index=index)
            self._stalled_checkpoint = checkpoint

    def _end_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._applier.machine.end_checkpoint(checkpoint)
        self.checkpoint_index = checkpoint.applied_index
        self.is_checkpointing = False
        self._ticks_since_checkpoint = 0
        self._schedule_processing()

    def _write_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Runs on a worker thread. Leaves `checkpoint` unwritten if it does not fit the disk."""
        while not checkpoint.is_written:
            try:
                checkpoint.write(self._checkpoint_bytes)
            except StoreFullError:
                if not release_space(self._directory.disk, may_use_small_reserves=False):
                    return

    def _retry_checkpoint(self) -> None:
        checkpoint = self._stalled_checkpoint
        if (
            checkpoint is not None
            and self._ticks_since_checkpoint % _RETRY_INTERVAL_TICKS == 0
            and self._directory.disk.get_free_bytes() >= _RETRY_FREE_BYTES
        ):
            self._stalled_checkpoint = None
            self._start_write(checkpoint)
