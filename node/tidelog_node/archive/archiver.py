"""Archives while this node is the leader, and follows the leader's progress otherwise.

No write waits for the archive. Its only effect on the replica is that every node keeps the entries
that are not yet uploaded, up to a limit, so that any next leader can continue.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final, NamedTuple

import structlog

from tidelog_node.archive.errors import ArchiveError
from tidelog_node.archive.group_objects import GroupObjects
from tidelog_node.archive.object_store import ObjectStore
from tidelog_node.archive.session import ArchiveSession
from tidelog_node.archive.source import ArchiveSource
from tidelog_node.cluster.messages import ArchiveProgress
from tidelog_node.protocol.replies import CommandError
from tidelog_node.settings import ArchiveSettings

_POLL_SECONDS: Final = 0.1
_FLUSH_TIMEOUT_SECONDS: Final = 2.0
_WARNING_INTERVAL_SECONDS: Final = 60.0
# The archive counts as behind after this many intervals, and never before this many seconds.
_MAX_LAG_INTERVAL_COUNT: Final = 5
_MIN_REPORTED_LAG_SECONDS: Final = 10.0

log = structlog.get_logger()


class ArchiveStatus(NamedTuple):
    """The counters are this node's own. The rest is about the group's archive."""

    # The latest moment to which the archive can be restored, or 0.
    restorable_unix_ms: int
    lag_seconds: float
    snapshot_age_seconds: float
    gap_count: int
    error_count: int
    uploaded_bytes: int


class Archiver:
    """Runs an `ArchiveSession` for each term in which this node is the leader."""

    def __init__(
        self,
        settings: ArchiveSettings,
        store: ObjectStore,
        source: ArchiveSource,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._settings = settings
        self._source = source
        self._replica = source.replica
        self._fail = fail
        self._group = GroupObjects(store, "")
        self._progress = ArchiveProgress()
        self._session: tuple[ArchiveSession, asyncio.Task[None]] | None = None
        self._error_count = 0
        self._is_behind = False
        self._start_time = time.monotonic()
        self._next_error_log_time = self._next_lag_log_time = 0.0
        self._monitor_task = asyncio.create_task(self._monitor())
        self._monitor_task.add_done_callback(self._check_task)

    def get_status(self) -> ArchiveStatus:
        offset_ms = self._replica.applier.machine.get_clock_offset_ms()
        return ArchiveStatus(
            max(0, self._progress.restorable_ms - offset_ms),
            self._get_age_seconds(self._progress.restorable_ms),
            self._get_age_seconds(self._progress.snapshot_ms),
            self._progress.gap_count,
            self._error_count,
            self._group.uploaded_bytes,
        )

    async def stop(self) -> None:
        """Upload the last entries, unless the store is slow."""
        self._monitor_task.cancel()
        if self._session is not None:
            session, task = self._session
            with suppress(TimeoutError, ArchiveError, CommandError):
                async with asyncio.timeout(_FLUSH_TIMEOUT_SECONDS):
                    await session.flush()
            task.cancel()
            await asyncio.wait([task])

    async def _monitor(self) -> None:
        while True:
            self._source.record_clock_correction()
            self._update_session()
            self._update_progress()
            self._log_lag()
            await asyncio.sleep(_POLL_SECONDS)

    def _update_session(self) -> None:
        raft = self._replica.raft
        if self._session and not (raft.is_leader and raft.term == self._session[0].term):
            self._session[1].cancel()
            self._session = None
        if self._session is None and raft.is_leader:
            # A new node has no cluster ID until it has joined.
            self._group.cluster_id = self._replica.directory.cluster_id
            session = ArchiveSession(
                self._settings, self._source, self._group, raft.term, self._report_error
            )
            self._session = (session, asyncio.create_task(session.run()))
            self._session[1].add_done_callback(self._check_task)

    def _update_progress(self) -> None:
        replica = self._replica
        leader_status = replica.peers.get_status(replica.raft.leader_id)
        if self._session is not None:
            self._progress = self._session[0].get_progress(self._progress)
        elif leader_status and leader_status.archive and leader_status.archive.index:
            self._progress = leader_status.archive
        replica.connector.archive_progress = self._progress
        replica.catch_up.archived_index = self._progress.index

    def _get_age_seconds(self, log_ms: int) -> float:
        """If `log_ms` is 0, which means unknown, return the time since this node started."""
        if not log_ms:
            return time.monotonic() - self._start_time
        return max(0, self._replica.raft.clock_ms - log_ms) / 1000

    def _log_lag(self) -> None:
        lag_seconds = self._get_age_seconds(self._progress.restorable_ms)
        max_lag_seconds = _MAX_LAG_INTERVAL_COUNT * self._settings.interval_ms / 1000
        if lag_seconds <= max(max_lag_seconds, _MIN_REPORTED_LAG_SECONDS):
            if self._is_behind:
                log.info("the archive has caught up")
            self._is_behind = False
        elif time.monotonic() >= self._next_lag_log_time:
            self._next_lag_log_time = time.monotonic() + _WARNING_INTERVAL_SECONDS
            self._is_behind = True
            log.warning(
                "the archive is behind; see the leader's log for the cause",
                lag_seconds=round(lag_seconds),
            )

    def _report_error(self, error: ArchiveError) -> None:
        self._error_count += 1
        if time.monotonic() >= self._next_error_log_time:
            self._next_error_log_time = time.monotonic() + _WARNING_INTERVAL_SECONDS
            log.warning(f"archiving failed, and will be retried: {error}")

    def _check_task(self, task: asyncio.Task[None]) -> None:
        """Errors of the store are handled, so this one is the node's own, such as corruption."""
        error = None if task.cancelled() else task.exception()
        if error is not None:
            self._fail(error.exceptions[0] if isinstance(error, ExceptionGroup) else error)
