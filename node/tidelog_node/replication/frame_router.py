"""Decodes the frames that peers send, and passes each to the component that handles it."""

from collections.abc import Callable

from tidelog_node.cluster import frames, messages
from tidelog_node.cluster.data_directory import DataDirectory
from tidelog_node.cluster.frames import read_frame_field
from tidelog_node.cluster.peers import Peer, PeerTable
from tidelog_node.raft import codec as raft_codec
from tidelog_node.raft.core import Raft
from tidelog_node.replication.effect_relay import EffectRelay
from tidelog_node.replication.forwarder import Forwarder
from tidelog_node.replication.leader_tasks import LeaderTasks
from tidelog_node.replication.peer_connector import PeerConnector
from tidelog_node.replication.peer_status_handler import PeerStatusHandler
from tidelog_node.replication.pipeline import Pipeline
from tidelog_node.replication.snapshot_receiver import SnapshotReceiver
from tidelog_node.replication.snapshot_sender import SnapshotSender
from tidelog_node.settings import Settings
from tidelog_node.transport.link import Link
from tidelog_node.transport.link_handler import LinkHandler
from tidelog_node.versions import VERSION_1


class FrameRouter(LinkHandler):
    """The replica as the transport sees it. From outside the cluster it accepts only statuses."""

    def __init__(
        self,
        settings: Settings,
        directory: DataDirectory,
        raft: Raft,
        peers: PeerTable,
        forwarder: Forwarder,
        pipeline: Pipeline,
        connector: PeerConnector,
        status_handler: PeerStatusHandler,
        leader_tasks: LeaderTasks,
        snapshot_sender: SnapshotSender,
        snapshot_receiver: SnapshotReceiver,
        effect_relay: EffectRelay,
        schedule_processing: Callable[[], None],
    ) -> None:
        # Takes over each link on which a node of another shard introduces itself.
        self.shard_handler: LinkHandler | None = None
        # A reload replaces them.
        self.settings = settings
        self._directory = directory
        self._raft = raft
        self._peers = peers
        self._forwarder = forwarder
        self._pipeline = pipeline
        self._connector = connector
        self._status_handler = status_handler
        self._leader_tasks = leader_tasks
        self._snapshot_sender = snapshot_sender
        self._snapshot_receiver = snapshot_receiver
        self._effect_relay = effect_relay
        self._schedule_processing = schedule_processing

    def get_cluster_version(self) -> int:
        return self._directory.identity.cluster_version

    def accepts_empty_secret(self) -> bool:
        """A version 1 build has the empty secret unless one is configured.

        A new data directory is at version 1 only because it has not yet joined its cluster, so it
        accepts the empty secret only if there is no password to protect.
        """
        identity = self._directory.identity
        if self.settings.peer_secret or identity.cluster_version > VERSION_1:
            return False
        return identity.initial_config is not None or not self.settings.password

    def on_link_opened(self, link: Link) -> None:
        self._peers.by_link[link] = Peer(link)
        self._connector.send_status([link])

    def on_link_closed(self, link: Link) -> None:
        if self.shard_handler is not None:
            self.shard_handler.on_link_closed(link)
        self._raft.report_unreachable(self._peers.remove_link(link))
        self._schedule_processing()

    def on_frame(self, link: Link, frame: bytes) -> None:
        peer = self._peers.by_link.get(link)
        kind = frame[0]
        if kind == frames.SHARD_MESSAGE and self.shard_handler is not None:
            if peer is not None:
                self._peers.remove_link(link)
                self.shard_handler.on_link_opened(link)
            self.shard_handler.on_frame(link, frame)
            return
        if peer is None:
            return
        peer.silent_ticks = 0
        if kind == frames.MESSAGE:
            self._route_message(peer, messages.decode_message(frame))
        elif not peer.is_in_cluster:
            return
        elif kind < frames.FIRST_CLUSTER_KIND:
            self._step_raft(peer, frame, 0)
        elif kind == frames.SCRIPT_EFFECTS:
            self._step_raft(peer, frame, self._effect_relay.receive_effects(frame))
        elif kind == frames.PROPOSAL:
            self._peers.request_eager_replication(peer)
            self._forwarder.accept_proposal(frame)
        elif kind == frames.BARRIER_REQUEST:
            self._peers.request_eager_replication(peer)
            self._forwarder.accept_barrier_request(peer.replica_id, frame)
        elif kind == frames.BARRIER_REPLY:
            self._pipeline.resolve_barrier(
                read_frame_field(frame, 0),
                read_frame_field(frame, 1),
                read_frame_field(frame, 2),
                read_frame_field(frame, 3),
            )
        self._schedule_processing()

    def _step_raft(self, peer: Peer, frame: bytes, offset: int) -> None:
        raft = self._raft
        if offset < len(frame):
            raft.step(raft_codec.decode_message(frame, offset, peer.replica_id, raft.id))

    def _route_message(self, peer: Peer, message: messages.PeerMessage) -> None:
        if isinstance(message, messages.PeerStatus):
            self._status_handler.handle_status(peer, message)
        elif not peer.is_in_cluster:
            return
        elif isinstance(message, messages.SnapshotOffer):
            self._snapshot_receiver.handle_offer(peer.replica_id, message)
        elif isinstance(message, messages.SnapshotChunk):
            self._snapshot_receiver.handle_chunk(message)
        elif isinstance(message, messages.SnapshotPull):
            self._snapshot_sender.handle_pull(message)
        elif isinstance(message, messages.SnapshotEnd):
            self._snapshot_sender.handle_end(message)
        else:
            self._leader_tasks.handle_request(message)
