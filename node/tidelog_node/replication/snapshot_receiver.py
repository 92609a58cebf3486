"""The follower's side of a snapshot transfer: builds a new store next to the old one.

It requests the next chunk when it starts to write one, so at most two are in memory.
"""

from functools import partial

import structlog

from tidelog_node.cluster.applied_state import decode_applied_state
from tidelog_node.cluster.data_directory import STATE_DIRECTORY, DataDirectory
from tidelog_node.cluster.host import Host
from tidelog_node.cluster.messages import SnapshotChunk, SnapshotEnd, SnapshotOffer, SnapshotPull
from tidelog_node.cluster.peers import PeerTable
from tidelog_node.cluster.timeouts import RESEND_INTERVAL_TICKS, SNAPSHOT_TIMEOUT_TICKS
from tidelog_node.raft.core import Raft
from tidelog_node.rate_limited_logger import RateLimitedLogger
from tidelog_node.replication.snapshot_installer import SnapshotInstaller
from tidelog_node.storage.snapshot import SnapshotWriter


class SnapshotDownload:
    """The state of the transfer that is being received."""

    def __init__(self, sender_id: int, offer: SnapshotOffer, writer: SnapshotWriter) -> None:
        self.sender_id = sender_id
        self.transfer_id = offer.transfer_id
        self.applied_state = decode_applied_state(offer.applied_state)
        self.writer = writer
        self.next_chunk_index = 0
        self.waiting_chunk: SnapshotChunk | None = None
        self.is_writing = False
        self.is_complete = False
        self.ticks = 0
        self.silent_ticks = 0


class SnapshotReceiver:
    """Accepts the leader's offer, pulls the chunks, and installs the result."""

    def __init__(
        self,
        host: Host,
        directory: DataDirectory,
        raft: Raft,
        peers: PeerTable,
        installer: SnapshotInstaller,
        log: RateLimitedLogger,
        reserve_bytes: int,
    ) -> None:
        self.download: SnapshotDownload | None = None
        self._host = host
        self._directory = directory
        self._raft = raft
        self._peers = peers
        self._installer = installer
        self._log = log
        self._reserve_bytes = reserve_bytes

    def handle_offer(self, sender_id: int, offer: SnapshotOffer) -> None:
        if sender_id != self._raft.leader_id or offer.term != self._raft.term:
            return
        download = self.download
        if download is not None:
            is_busy = download.is_writing or download.is_complete
            if is_busy or download.transfer_id == offer.transfer_id or offer.is_in_progress:
                return
            self._discard_download(download, False)
        applied_state = decode_applied_state(offer.applied_state)
        is_unneeded = not self._raft.needs_snapshot(applied_state.index, applied_state.term)
        if is_unneeded or offer.is_in_progress:
            self._peers.send_message(sender_id, SnapshotEnd(offer.transfer_id, is_unneeded))
        elif self._has_free_space(offer.total_bytes + self._reserve_bytes):
            structlog.get_logger().info(
                "receiving a snapshot", index=applied_state.index, bytes=offer.total_bytes
            )
            self.download = SnapshotDownload(
                sender_id, offer, SnapshotWriter(self._directory.path / STATE_DIRECTORY)
            )
            self._request_chunk(self.download)

    def handle_chunk(self, chunk: SnapshotChunk) -> None:
        download = self.download
        if download is None or download.transfer_id != chunk.transfer_id:
            return
        if chunk.chunk_index == download.next_chunk_index:
            download.waiting_chunk = chunk
            self._write_next_chunk(download)

    def tick(self) -> None:
        download = self.download
        if download is None:
            return
        download.ticks += 1
        download.silent_ticks += 1
        if download.ticks % RESEND_INTERVAL_TICKS == 0:
            self._request_chunk(download)  # Also serves as a keepalive.
        if download.is_writing:
            return
        if not self._raft.needs_snapshot(download.applied_state.index, download.applied_state.term):
            self._discard_download(download, True)
        elif download.is_complete:
            if self._installer.can_install():
                self.download = None
                self._installer.install_snapshot(download.writer, download.applied_state)
                self._peers.send_message(
                    download.sender_id, SnapshotEnd(download.transfer_id, True)
                )
        elif download.silent_ticks >= SNAPSHOT_TIMEOUT_TICKS:
            self._discard_download(download, False)

    def _write_next_chunk(self, download: SnapshotDownload) -> None:
        chunk = download.waiting_chunk
        if chunk is None or download.is_writing:
            return
        if not self._has_free_space(self._reserve_bytes // 2):
            self._discard_download(download, False)
            return

        def finish_write(_: None) -> None:
            download.is_writing = False
            download.silent_ticks = 0
            download.is_complete = not chunk.data
            self._write_next_chunk(download)

        download.waiting_chunk = None
        download.is_writing = True
        download.next_chunk_index += 1
        self._request_chunk(download)
        writer = download.writer
        job = partial(writer.write_chunk, chunk.data) if chunk.data else writer.finish
        self._host.run_job(job, finish_write)

    def _request_chunk(self, download: SnapshotDownload) -> None:
        self._peers.send_message(
            download.sender_id, SnapshotPull(download.transfer_id, download.next_chunk_index)
        )

    def _has_free_space(self, required_bytes: int) -> bool:
        if self._directory.disk.get_free_bytes() >= required_bytes:
            return True
        self._log.warn(
            "no disk space for a snapshot next to the old data; "
            "add space, or restart on an empty data directory and run the command that is logged"
        )
        return False

    def _discard_download(self, download: SnapshotDownload, is_unneeded: bool) -> None:
        self.download = None
        download.writer.abort()
        self._peers.send_message(download.sender_id, SnapshotEnd(download.transfer_id, is_unneeded))
