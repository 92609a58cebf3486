"""Lets a lagging follower catch up while writes continue.

The leader keeps the log that the follower needs, as far as its disk allows. If the follower is far
behind, or has just received a snapshot, the leader also announces a write limit of half the
follower's speed, which every node enforces on its own proposals.
"""

from typing import Final

import structlog

from tidelog_node.cluster.peers import PeerTable
from tidelog_node.cluster.timeouts import STATUS_INTERVAL_TICKS
from tidelog_node.limits import MIB
from tidelog_node.raft.config import TICK_MS
from tidelog_node.raft.core import Raft
from tidelog_node.replication.pipeline import Pipeline
from tidelog_node.replication.snapshot_sender import SnapshotSender, SnapshotUpload
from tidelog_node.replication.throttle import UNLIMITED
from tidelog_node.settings import Settings
from tidelog_node.wal.disk import Disk
from tidelog_node.wal.log import WriteAheadLog

_UPDATES_PER_SECOND: Final = 1000 // (STATUS_INTERVAL_TICKS * TICK_MS)
# A follower that makes no progress for this long delays neither compaction nor writers.
_STALL_UPDATES: Final = 10 * _UPDATES_PER_SECOND
_CAUGHT_UP_BYTES: Final = 16 * MIB
_MIN_FAR_BEHIND_BYTES: Final = 64 * MIB
# The lowest write limit, in bytes per second, however slow a follower is.
_MIN_WRITE_LIMIT: Final = 4 * MIB
# The limit is low enough that writers need at least this long to fill the free space.
_FILL_SECONDS: Final = 20


class _FollowerLag:
    """The leader's measurements of one follower."""

    def __init__(self, index: int) -> None:
        # The follower needs the entries after this one.
        self.index = index
        self.sent_snapshot_bytes = 0
        self.bytes_per_second = 0
        self.stalled_updates = 0
        self.had_snapshot = False
        self.limits_writes = False


class CatchUpController:
    """Decides how much log to keep, and the write limit."""

    def __init__(
        self,
        settings: Settings,
        disk: Disk,
        raft: Raft,
        wal: WriteAheadLog,
        peers: PeerTable,
        sender: SnapshotSender,
        pipeline: Pipeline,
    ) -> None:
        # The last entry that is known to be in the archive. The archiver sets it.
        self.archived_index = 0
        self._settings = settings
        self._disk = disk
        self._raft = raft
        self._wal = wal
        self._peers = peers
        self._sender = sender
        self._pipeline = pipeline
        self._lags: dict[int, _FollowerLag] = {}
        # This node's applied index at the last update. A follower's status may be as old as that.
        self._reference_index = 0

    def update(self, checkpoint_index: int, is_disk_low: bool) -> None:
        """Set the write limit and compact the log. Call it every `STATUS_INTERVAL_TICKS`."""
        max_index = self._raft.last_index
        if self._raft.is_leader:
            max_index = self._update_followers()
        else:
            self._lags.clear()
            leader_status = self._peers.get_status(self._raft.leader_id)
            if leader_status is None:
                self._apply_write_limit(UNLIMITED, 0)
            else:
                self._apply_write_limit(leader_status.write_limit, leader_status.applied_index)
        self._compact_log(checkpoint_index, max_index, is_disk_low)

    def _compact_log(self, checkpoint_index: int, max_index: int, is_disk_low: bool) -> None:
        """Compact up to the checkpoint, but keep up to `log_keep_bytes` that others need.

        Entries after `max_index` are kept whatever their size, unless the disk is nearly full.
        """
        raft = self._raft
        needed_index = checkpoint_index
        for replica_id in raft.membership.members:
            if replica_id != raft.id:
                needed_index = min(needed_index, self._peers.get_applied_index(replica_id))
        if self._settings.archive is not None:
            affordable_bytes = max(0, self._wal.get_size_bytes() + self._get_usable_bytes())
            affordable_index = self._wal.find_compaction_index(affordable_bytes)
            needed_index = min(needed_index, max(self.archived_index, affordable_index))
        keep_bytes = 0 if is_disk_low else self._settings.log_keep_bytes
        index = min(
            checkpoint_index, max(needed_index, self._wal.find_compaction_index(keep_bytes))
        )
        raft.compact_log(index if is_disk_low else min(index, max_index))

    def _get_usable_bytes(self) -> int:
        """Stay above the reserve, so that keeping log never causes NOSPACE."""
        return self._disk.get_free_bytes() - self._settings.disk_reserve_bytes * 3 // 2

    def _apply_write_limit(self, bytes_per_second: int, exempt_index: int) -> None:
        member_count = len(self._raft.membership.members)
        self._pipeline.throttle.set_limit(bytes_per_second, exempt_index)
        self._pipeline.backpressure.set_write_limit(bytes_per_second, member_count)

    def _update_followers(self) -> int:
        """Set the write limit, and return the highest index to which the log may be compacted."""
        raft, wal = self._raft, self._wal
        usable_bytes = self._get_usable_bytes()
        max_log_bytes = max(0, wal.get_size_bytes() + usable_bytes)
        far_behind_bytes = max(
            _MIN_FAR_BEHIND_BYTES, min(self._settings.log_keep_bytes, max_log_bytes // 2)
        )
        uploads = {upload.follower_id: upload for upload in self._sender.uploads.values()}
        self._lags = {
            follower_id: self._measure_lag(follower_id, uploads) for follower_id in raft.followers
        }
        needed_index = raft.last_index
        limits: list[int] = []
        for follower_id, lag in self._lags.items():
            is_live = lag.stalled_updates < _STALL_UPDATES
            is_linked = self._peers.get_link(follower_id) is not None
            # A follower that is installing a snapshot can be unresponsive until its link times out.
            if follower_id in uploads or (is_live and (is_linked or lag.had_snapshot)):
                needed_index = min(needed_index, lag.index)
            lag_bytes = wal.get_bytes_between(lag.index, self._reference_index)
            if lag_bytes <= _CAUGHT_UP_BYTES or not (is_live and is_linked):
                lag.limits_writes = False
            elif lag_bytes > far_behind_bytes or (lag.had_snapshot and follower_id not in uploads):
                lag.limits_writes = True
            if lag.limits_writes:
                limit = min(lag.bytes_per_second // 2, usable_bytes // _FILL_SECONDS)
                limits.append(max(limit, _MIN_WRITE_LIMIT))
        self._announce_write_limit(min(limits) if limits else UNLIMITED)
        self._reference_index = raft.log.applied_index
        return max(needed_index, wal.find_compaction_index(max_log_bytes))

    def _measure_lag(self, follower_id: int, uploads: dict[int, SnapshotUpload]) -> _FollowerLag:
        applied_index = self._peers.get_applied_index(follower_id)
        lag = self._lags.get(follower_id) or _FollowerLag(applied_index)
        progress_bytes = 0
        upload = uploads.get(follower_id)
        if upload is not None:
            lag.index = upload.reader.applied_index
            progress_bytes = max(0, upload.sent_bytes - lag.sent_snapshot_bytes)
            lag.sent_snapshot_bytes = upload.sent_bytes
            lag.had_snapshot = True
        has_advanced = applied_index > lag.index
        if has_advanced:
            progress_bytes += self._wal.get_bytes_between(lag.index, applied_index)
            lag.index = applied_index
        behind_bytes = self._wal.get_bytes_between(applied_index, self._reference_index)
        if upload is None and applied_index >= lag.index and behind_bytes <= _CAUGHT_UP_BYTES:
            lag.had_snapshot = False
        if progress_bytes or has_advanced or applied_index >= self._reference_index:
            lag.stalled_updates = 0
        else:
            lag.stalled_updates += 1
        # A moving average over about two seconds.
        lag.bytes_per_second += (progress_bytes * _UPDATES_PER_SECOND - lag.bytes_per_second) // 8
        return lag

    def _announce_write_limit(self, bytes_per_second: int) -> None:
        was_limited = self._pipeline.throttle.bytes_per_second != UNLIMITED
        if was_limited and bytes_per_second == UNLIMITED:
            structlog.get_logger().info("writes are no longer limited")
        elif not was_limited and bytes_per_second != UNLIMITED:
            structlog.get_logger().warning(
                "limiting writes until a follower catches up", bytes_per_second=bytes_per_second
            )
        self._apply_write_limit(bytes_per_second, 0)
