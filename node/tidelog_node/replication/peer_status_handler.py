"""Handles the statuses of peers: checks each sender, and bootstraps or joins a cluster."""

from tidelog_node.cluster import bootstrap
from tidelog_node.cluster.data_directory import DataDirectory
from tidelog_node.cluster.messages import PeerStatus, ReplicaProgress
from tidelog_node.cluster.peer_progress import is_behind
from tidelog_node.cluster.peers import Peer, PeerTable
from tidelog_node.cluster.timeouts import PEER_TIMEOUT_TICKS
from tidelog_node.errors import StartError
from tidelog_node.raft.core import Raft
from tidelog_node.raft.membership import NO_NODE_ID
from tidelog_node.rate_limited_logger import RateLimitedLogger
from tidelog_node.replication.applier import Applier
from tidelog_node.replication.leader_tasks import LeaderTasks
from tidelog_node.replication.peer_connector import PeerConnector
from tidelog_node.settings import Settings


class PeerStatusHandler:
    """Decides which cluster this node is in, and which peers may exchange Raft messages with it."""

    def __init__(
        self,
        settings: Settings,
        directory: DataDirectory,
        raft: Raft,
        peers: PeerTable,
        applier: Applier,
        connector: PeerConnector,
        leader_tasks: LeaderTasks,
        log: RateLimitedLogger,
    ) -> None:
        self._settings = settings
        self._directory = directory
        self._raft = raft
        self._peers = peers
        self._applier = applier
        self._connector = connector
        self._leader_tasks = leader_tasks
        self._log = log
        self._uptime_ticks = 0

    def handle_status(self, peer: Peer, status: PeerStatus) -> None:
        if status.replica_id == self._raft.id:
            self._log.warn("a peer address leads to this node, or to a copy of its data directory")
            self._peers.close_link(peer.link)
            return
        self._peers.record_status(peer, status, self._check_peer(status))
        self._leader_tasks.on_peer_status(status)
        self._try_bootstrap()

    def check_membership(self, statuses: list[PeerStatus], uptime_ticks: int) -> None:
        """Bootstrap if that is possible now, and log any problem with the configuration."""
        self._uptime_ticks = uptime_ticks
        if self._raft.leader_id == NO_NODE_ID:
            self._try_bootstrap()
            bootstrap.check_cluster_id(self._settings, self._directory, statuses)
        if uptime_ticks >= PEER_TIMEOUT_TICKS:  # Until then, the peers may still be starting.
            bootstrap.log_config_warnings(
                self._log, self._settings, self._directory, self._applier.config, statuses
            )

    def _check_peer(self, status: PeerStatus) -> bool:
        """Return True if the sender of `status` may take part in this node's Raft group."""
        if not status.cluster_id or status.cluster_id != self._directory.cluster_id:
            return False
        self._check_own_progress(status)
        if status.cluster_version > self._settings.max_cluster_version:
            raise StartError(
                f"the cluster is at version {status.cluster_version}; remove "
                f"--max-cluster-version {self._settings.max_cluster_version} or upgrade this node"
            )
        # A snapshot may follow, and the data directory must record its version beforehand.
        self._directory.raise_cluster_version(status.cluster_version)
        if not self._connector.peer_progress.record_status(status):
            self._log.warn(
                "a node is refused: its data directory is an old copy", node_id=status.node_id
            )
            return False
        return self._check_history(status)

    def _check_history(self, status: PeerStatus) -> bool:
        """Return False if the sender has applied other entries. If it is the leader, stop."""
        index = self._applier.applied_state.find_divergence(
            status.term_starts, status.applied_index
        )
        if index is None:
            return True
        if status.is_leader:
            self._directory.reject_diverged(index, status.node_id)
        self._log.warn("a node is refused: it has diverged", node_id=status.node_id, index=index)
        return False

    def _check_own_progress(self, status: PeerStatus) -> None:
        """Stop this node if `status` shows that this node's data directory is an old copy."""
        recorded = status.peer_progress.get(self._raft.id)
        if recorded is None:
            return
        progress = self._connector.start_progress
        if recorded.run_id == progress.run_id:
            # A virtual machine that is restored with its memory keeps the same run ID.
            incarnation = self._directory.identity.incarnation
            progress = ReplicaProgress(progress.run_id, incarnation, self._raft.last_index)
        if is_behind(progress, recorded):
            self._directory.reject_old_copy(
                f"node {status.node_id} has seen it at incarnation {recorded.incarnation} and log "
                f"index {recorded.synced_index}, and it is at {progress.incarnation} and "
                f"{progress.synced_index}"
            )

    def _try_bootstrap(self) -> None:
        if self._directory.cluster_id:
            return
        config = bootstrap.find_initial_config(
            self._settings, self._raft.id, self._peers.get_reachable_statuses(), self._uptime_ticks
        )
        if config is None:
            return
        membership = config.build_initial_membership()
        self._directory.join_cluster(config)
        self._applier.set_membership(membership)
        self._raft.bootstrap(membership)
        for peer in self._peers.by_replica_id.values():
            peer.is_in_cluster = peer.status is not None and peer.status.initial_config == config
        self._connector.broadcast_status()
