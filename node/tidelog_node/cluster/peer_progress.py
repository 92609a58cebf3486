"""Detects a replica that runs on an old copy of its data directory.

Such a replica has lost entries that it acknowledged, so its vote could elect a leader that lacks
them. Each node records the highest progress that it has seen of each peer, and includes that in its
status. A replica that is behind a peer's record of it stops, and the peer ignores it meanwhile.
"""

import errno
from struct import Struct
from typing import Final

from tidelog_node.cluster.host import Host
from tidelog_node.cluster.messages import PeerStatus, ReplicaProgress
from tidelog_node.errors import CorruptionError
from tidelog_node.wal.disk import File
from tidelog_node.wal.records import encode_envelope, read_record

PROGRESS_FILE: Final = "peer-progress"

# Replica ID, run ID, incarnation, synced index. Rows of zeros are padding.
_ROW: Final = Struct("<QQQQ")
# With the record header this fits one sector, so that overwriting the file is atomic.
_MIN_ROW_COUNT: Final = 15
_SYNC_INTERVAL_MS: Final = 5000


def is_behind(progress: ReplicaProgress, recorded: ReplicaProgress) -> bool:
    return (
        progress.incarnation < recorded.incarnation or progress.synced_index < recorded.synced_index
    )


class PeerProgressFile:
    """The highest progress that this node has seen of each peer.

    The file is overwritten immediately, which survives kill -9, and synced in the background. It
    only serves detection, so a full disk or a bad checksum does not stop the node.
    """

    def __init__(self, host: Host) -> None:
        self.by_replica_id: dict[int, ReplicaProgress] = {}
        self._host = host
        self._file: File | None = None
        self._row_count = _MIN_ROW_COUNT
        self._sync_due_ms: int | None = None
        self._is_syncing = False
        try:
            rows = _ROW.iter_unpack(read_record(host.disk, PROGRESS_FILE))
        except CorruptionError:
            return
        self.by_replica_id = {row[0]: ReplicaProgress(*row[1:]) for row in rows if row[0]}
        self._file = host.disk.open(PROGRESS_FILE)
        self._row_count = max(self._row_count, self._file.get_size() // _ROW.size)

    def record_status(self, status: PeerStatus) -> bool:
        """Record a member's progress. If it is an old copy, record nothing and return False."""
        if status.start_progress is None:
            return True  # A version 1 build does not report its start progress.
        progress = ReplicaProgress(
            status.start_progress.run_id, status.incarnation, status.synced_index
        )
        recorded = self.by_replica_id.get(status.replica_id)
        is_new_run = recorded is None or recorded.run_id != progress.run_id
        if recorded is not None and is_new_run and is_behind(status.start_progress, recorded):
            return False
        if recorded is not None:
            progress = ReplicaProgress(
                progress.run_id,
                max(progress.incarnation, recorded.incarnation),
                max(progress.synced_index, recorded.synced_index),
            )
        if progress != recorded:
            self.by_replica_id[status.replica_id] = progress
            self._write_file(sync_delay_ms=0 if is_new_run else _SYNC_INTERVAL_MS)
        return True

    def retain_members(self, replica_ids: set[int]) -> None:
        """Remove the records of replicas that are not in `replica_ids`."""
        for replica_id in self.by_replica_id.keys() - replica_ids:
            del self.by_replica_id[replica_id]

    def sync_if_due(self) -> None:
        due_ms = self._sync_due_ms
        if due_ms is not None and due_ms <= self._host.read_monotonic_ms() and not self._is_syncing:
            self._sync_due_ms = None
            self._is_syncing = True
            self._host.run_job(self._sync_file, self._finish_sync)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _write_file(self, sync_delay_ms: int) -> None:
        rows = [
            _ROW.pack(replica_id, progress.run_id, progress.incarnation, progress.synced_index)
            for replica_id, progress in self.by_replica_id.items()
        ]
        self._row_count = max(self._row_count, len(rows))
        try:
            if self._file is None:
                self._file = self._host.disk.create(PROGRESS_FILE)
            self._file.write(
                0, encode_envelope(b"".join(rows).ljust(self._row_count * _ROW.size, b"\0"), 1)
            )
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            return
        due_ms = self._host.read_monotonic_ms() + sync_delay_ms
        self._sync_due_ms = due_ms if self._sync_due_ms is None else min(self._sync_due_ms, due_ms)

    def _sync_file(self) -> None:
        assert self._file is not None
        self._file.sync()
        self._host.disk.sync_directory()

    def _finish_sync(self, _: None) -> None:
        self._is_syncing = False
