"""The archiving that a node does during one term as the leader."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final

from tidelog_node.archive.errors import ArchiveError, LowDiskSpaceError
from tidelog_node.archive.group_objects import GroupObjects
from tidelog_node.archive.log_uploader import ArchiveConflictError, LogUploader
from tidelog_node.archive.objects import ArchiveHead, SnapshotKey
from tidelog_node.archive.pruning import find_oldest_needed, prune_archive
from tidelog_node.archive.snapshot_uploader import UploadedParts, upload_manifest, upload_parts
from tidelog_node.archive.source import ArchiveSource
from tidelog_node.cluster.messages import ArchiveProgress
from tidelog_node.limits import MIB
from tidelog_node.protocol.replies import CommandError
from tidelog_node.replication.admin import AdminError
from tidelog_node.settings import ArchiveSettings

# Snapshots and retention are checked once in this many intervals.
_MAINTENANCE_INTERVAL_COUNT: Final = 15
# A snapshot is also due after this much log, or twice the last snapshot's size if that is more.
# That bounds the time of a restore.
_MIN_LOG_BYTES_PER_SNAPSHOT: Final = 1024 * MIB
# A snapshot from further in the future was taken while a clock was ahead, and is replaced.
_MAX_CLOCK_DIFFERENCE_MS: Final = 3000


class ArchiveSession:
    """Two loops, so that the log keeps up while a snapshot is uploaded."""

    def __init__(
        self,
        settings: ArchiveSettings,
        source: ArchiveSource,
        group: GroupObjects,
        term: int,
        report_error: Callable[[ArchiveError], None],
    ) -> None:
        self.term = term
        self._settings = settings
        self._source = source
        self._group = group
        self._report_error = report_error
        self._uploader = LogUploader(source, group, term)
        self._upload_lock = asyncio.Lock()
        self._upload_requested = asyncio.Event()
        self._maintenance_requested = asyncio.Event()
        self._last_snapshot: SnapshotKey | None = None
        self._snapshot_due_bytes = _MIN_LOG_BYTES_PER_SNAPSHOT
        # The oldest and the newest snapshot as of the last pruning.
        self._pruned_for: tuple[SnapshotKey, SnapshotKey | None] | None = None
        # Kept until their manifest is confirmed, as a request that timed out can still succeed.
        self._pending_parts: UploadedParts | None = None
        # Each attempt grows the data file, so none follows one that ran out of disk space.
        self._is_waiting_for_space = False
        self._is_superseded = False

    async def run(self) -> None:
        interval_seconds = self._settings.interval_ms / 1000
        maintenance_seconds = interval_seconds * _MAINTENANCE_INTERVAL_COUNT
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._repeat(self.flush, self._upload_requested, interval_seconds))
            tasks.create_task(
                self._repeat(self._maintain, self._maintenance_requested, maintenance_seconds)
            )

    async def flush(self) -> None:
        """Return once the archive has every entry that is committed."""
        async with self._upload_lock:
            is_caught_up = False
            while not is_caught_up:
                if self._is_superseded:
                    await self._source.confirm_position()  # A deposed leader finds out here.
                    raise ArchiveConflictError(self._group.url)
                old_head = self._uploader.head
                is_caught_up = await self._uploader.upload_entries()
                head = self._uploader.head
                if head and (old_head is None or old_head.base_index != head.base_index):
                    self._maintenance_requested.set()

    def get_progress(self, previous: ArchiveProgress) -> ArchiveProgress:
        head, snapshot = self._uploader.head, self._last_snapshot
        if head is None:
            return previous
        is_restorable = (
            snapshot is not None
            and snapshot.log_index >= head.base_index
            and snapshot.log_ms <= head.log_ms
        )
        return ArchiveProgress(
            head.index,
            head.log_ms if is_restorable else previous.restorable_ms,
            snapshot.log_ms if snapshot else previous.snapshot_ms,
            len(head.gaps),
        )

    async def _repeat(
        self, step: Callable[[], Awaitable[None]], requested: asyncio.Event, interval_seconds: float
    ) -> None:
        loop = asyncio.get_running_loop()
        while True:
            requested.clear()
            next_time = loop.time() + interval_seconds
            try:
                await step()
            except ArchiveError as error:
                if self._source.replica.raft.term == self.term:
                    self._report_error(error)
            except (CommandError, AdminError):
                pass  # There is no quorum, which the node reports itself.
            with suppress(TimeoutError):
                async with asyncio.timeout_at(next_time):
                    await requested.wait()

    async def _maintain(self) -> None:
        head, group = self._uploader.head, self._group
        if head is None or self._is_superseded:
            return
        heads = await group.list_heads()
        if max(heads, default=0) > self.term:
            # Either this leader is deposed, which ends the session, or a copy has taken over.
            self._is_superseded = True
            return
        snapshots = await group.list_snapshots()
        self._last_snapshot = newest = max(snapshots, default=None)
        if self._pending_parts or newest is None or self._is_snapshot_due(newest, head):
            await self._take_snapshot(head)
        if self.term in heads:
            await self._prune(snapshots, head, heads[self.term])

    async def _take_snapshot(self, head: ArchiveHead) -> None:
        log_bytes = self._uploader.log_bytes
        if self._is_waiting_for_space and self._source.is_disk_nearly_low():
            self._report_error(LowDiskSpaceError())
            return
        self._is_waiting_for_space = False
        try:
            parts = self._pending_parts or await upload_parts(self._source, self._group, head)
            self._pending_parts = parts
            await upload_manifest(self._group, parts)
        except ArchiveError as error:
            self._is_waiting_for_space = isinstance(error, LowDiskSpaceError)
            self._pruned_for = None  # The parts of this attempt may have filled the store.
            self._report_error(error)
            return
        self._last_snapshot, self._pending_parts = parts.key, None
        max_log_bytes = max(_MIN_LOG_BYTES_PER_SNAPSHOT, 2 * parts.size_bytes)
        self._snapshot_due_bytes = log_bytes + max_log_bytes
        self._upload_requested.set()

    async def _prune(
        self, snapshots: dict[SnapshotKey, int], head: ArchiveHead, store_now_ms: int
    ) -> None:
        oldest = find_oldest_needed(snapshots, head, store_now_ms, self._settings.retention_ms)
        newest = max(snapshots, default=None)
        if (oldest, newest) != self._pruned_for:
            pending_key = self._pending_parts.key if self._pending_parts else None
            await prune_archive(self._group, oldest, self.term, store_now_ms, pending_key)
            self._pruned_for = (oldest, newest)
            self._uploader.pruned_index = oldest.log_index

    def _is_snapshot_due(self, newest: SnapshotKey, head: ArchiveHead) -> bool:
        age_ms = self._source.replica.raft.clock_ms - newest.log_ms
        return (
            newest.log_index < head.base_index
            or not -_MAX_CLOCK_DIFFERENCE_MS < age_ms < self._settings.snapshot_interval_ms
            or self._uploader.log_bytes >= self._snapshot_due_bytes
        )
