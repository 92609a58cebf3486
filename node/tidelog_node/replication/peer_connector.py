"""Dials the other nodes, and sends them this node's status five times a second."""

from tidelog_node.cluster.clock import SteadyClock
from tidelog_node.cluster.config import ClusterConfig
from tidelog_node.cluster.data_directory import DataDirectory
from tidelog_node.cluster.host import Host
from tidelog_node.cluster.messages import (
    ArchiveProgress,
    PeerStatus,
    ReplicaProgress,
    encode_message,
)
from tidelog_node.cluster.peer_progress import PeerProgressFile
from tidelog_node.cluster.peers import PeerTable
from tidelog_node.raft.core import Raft
from tidelog_node.replication.applier import Applier
from tidelog_node.replication.availability import AvailabilityMonitor
from tidelog_node.replication.pipeline import Pipeline
from tidelog_node.replication.store_tasks import StoreTasks
from tidelog_node.settings import Settings
from tidelog_node.transport.link import Link


class PeerConnector:
    """The sending side of the status exchange. `PeerStatusHandler` is the receiving side."""

    def __init__(
        self,
        settings: Settings,
        host: Host,
        directory: DataDirectory,
        raft: Raft,
        peers: PeerTable,
        pipeline: Pipeline,
        applier: Applier,
        store_tasks: StoreTasks,
        availability: AvailabilityMonitor,
        steady_clock: SteadyClock,
    ) -> None:
        self.peer_progress = PeerProgressFile(host)
        self.start_progress = ReplicaProgress(
            host.random.randrange(2**62), directory.identity.incarnation - 1, raft.last_index
        )
        # The archiver sets it.
        self.archive_progress: ArchiveProgress | None = None
        self._settings = settings
        self._host = host
        self._directory = directory
        self._raft = raft
        self._peers = peers
        self._pipeline = pipeline
        self._applier = applier
        self._store_tasks = store_tasks
        self._availability = availability
        self._steady_clock = steady_clock

    def build_status(self) -> PeerStatus:
        identity, settings = self._directory.identity, self._settings
        applied_index = self._applier.applied_state.index
        return PeerStatus(
            node_id=identity.node_id,
            replica_id=identity.replica_id,
            incarnation=identity.incarnation,
            configured_node_ids=sorted(settings.peers),
            endpoints={
                name: str(address) for name, address in settings.advertised_addresses.items()
            },
            initial_config=identity.initial_config,
            cluster_id=self._directory.cluster_id,
            config=self._applier.config,
            applied_index=applied_index,
            synced_index=min(applied_index, self._raft.log.synced_index),
            wall_ms=self._steady_clock.read_ms(),
            is_disk_low=self._store_tasks.disk_monitor.is_disk_low,
            has_waiting_clients=self._pipeline.executor.has_waiting_clients(),
            digest=self._store_tasks.digest_runner.digest,
            max_version=settings.max_cluster_version,
            cluster_version=identity.cluster_version,
            is_available=self._availability.is_available,
            write_limit=self._pipeline.throttle.bytes_per_second,
            start_progress=self.start_progress,
            peer_progress=self.peer_progress.by_replica_id,
            is_leader=self._raft.is_leader,
            term_starts=self._applier.applied_state.term_starts,
            archive=self.archive_progress,
        )

    def send_status(self, links: list[Link]) -> None:
        if links:
            frame = encode_message(self.build_status())
            for link in links:
                link.send(frame, True)

    def broadcast_status(self) -> None:
        self.send_status(list(self._peers.by_link))

    def get_addresses(self, config: ClusterConfig) -> dict[int, str]:
        """Return the addresses by node ID. --peers overrides `config`, so that nodes can move."""
        stored = {node_id: member.address for node_id, member in config.members.items()}
        return stored | {node_id: str(address) for node_id, address in self._settings.peers.items()}

    def dial_missing_peers(self) -> None:
        peers = self._peers.by_replica_id.values()
        connected_node_ids = {peer.status.node_id for peer in peers if peer.status}
        for node_id, address in self.get_addresses(self._applier.config).items():
            if node_id != self._settings.node_id and node_id not in connected_node_ids:
                self._host.dial(address)
