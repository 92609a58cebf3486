"""The leader's side of a snapshot transfer: offers its last checkpoint and serves the chunks."""

from msgspec.structs import replace

from tidelog_node.cluster.data_directory import DataDirectory
from tidelog_node.cluster.host import Host
from tidelog_node.cluster.messages import SnapshotChunk, SnapshotEnd, SnapshotOffer, SnapshotPull
from tidelog_node.cluster.peers import PeerTable
from tidelog_node.cluster.timeouts import SNAPSHOT_TIMEOUT_TICKS, STATUS_INTERVAL_TICKS
from tidelog_node.raft.core import Raft
from tidelog_node.storage.snapshot import SnapshotReader


class SnapshotUpload:
    """The state of the transfer to one follower."""

    def __init__(self, follower_id: int, offer: SnapshotOffer, reader: SnapshotReader) -> None:
        self.follower_id = follower_id
        self.offer = offer
        self.reader = reader
        # The last chunk that was read, kept in case it is requested again.
        self.chunk: SnapshotChunk | None = None
        self.is_reading = False
        self.sent_bytes = 0
        self.silent_ticks = 0


class SnapshotSender:
    """Starts an upload for each follower whose next entry has been compacted."""

    def __init__(self, host: Host, directory: DataDirectory, raft: Raft, peers: PeerTable) -> None:
        self.uploads: dict[int, SnapshotUpload] = {}
        self._host = host
        self._directory = directory
        self._raft = raft
        self._peers = peers

    def tick(self) -> None:
        for follower_id in self._raft.take_snapshot_requests():
            transfer_id = self._host.random.getrandbits(62)
            reader = self._directory.store.export_snapshot()
            offer = SnapshotOffer(
                transfer_id, self._raft.term, reader.cluster_state, reader.total_bytes
            )
            self.uploads[transfer_id] = SnapshotUpload(follower_id, offer, reader)
            self._peers.send_message(follower_id, offer)
        for upload in list(self.uploads.values()):
            if self._is_stale(upload) or self._is_abandoned(upload):
                self._end_upload(upload, False)
                continue
            upload.silent_ticks += 1
            if upload.silent_ticks % STATUS_INTERVAL_TICKS == 0:
                is_in_progress = upload.chunk is not None
                self._peers.send_message(
                    upload.follower_id, replace(upload.offer, is_in_progress=is_in_progress)
                )

    def handle_pull(self, pull: SnapshotPull) -> None:
        upload = self.uploads.get(pull.transfer_id)
        if upload is None:
            return
        upload.silent_ticks = 0
        link = self._peers.get_link(upload.follower_id)
        if upload.is_reading or link is None:
            return
        chunk = upload.chunk
        if chunk is None:
            if pull.chunk_index == 0:
                self._read_next_chunk(upload, 0)
        elif pull.chunk_index == chunk.chunk_index + 1:
            if chunk.data:
                self._read_next_chunk(upload, pull.chunk_index)
        elif pull.chunk_index == chunk.chunk_index and not link.is_send_buffer_full():
            self._peers.send_message(upload.follower_id, chunk, is_urgent=False)

    def handle_end(self, end: SnapshotEnd) -> None:
        upload = self.uploads.get(end.transfer_id)
        if upload is not None:
            self._end_upload(upload, end.is_installed)

    def _read_next_chunk(self, upload: SnapshotUpload, chunk_index: int) -> None:
        def send_chunk(data: bytes) -> None:
            upload.is_reading = False
            upload.sent_bytes += len(data)
            upload.chunk = SnapshotChunk(upload.offer.transfer_id, chunk_index, data)
            self._peers.send_message(upload.follower_id, upload.chunk, is_urgent=False)

        upload.is_reading = True
        self._host.run_job(upload.reader.read_chunk, send_chunk)

    def _is_abandoned(self, upload: SnapshotUpload) -> bool:
        # An open offer blocks compaction, and a follower that reconnects should get a newer
        # snapshot.
        if upload.sent_bytes == 0 and self._peers.get_link(upload.follower_id) is None:
            return True
        return upload.silent_ticks >= SNAPSHOT_TIMEOUT_TICKS

    def _is_stale(self, upload: SnapshotUpload) -> bool:
        return (
            upload.offer.term != self._raft.term or upload.follower_id not in self._raft.followers
        )

    def _end_upload(self, upload: SnapshotUpload, is_installed: bool) -> None:
        if upload.is_reading:
            return  # A later tick ends it.
        del self.uploads[upload.offer.transfer_id]
        if not self._is_stale(upload):
            index = upload.reader.applied_index if is_installed else 0
            self._raft.end_snapshot(upload.follower_id, index)
        upload.reader.close()
