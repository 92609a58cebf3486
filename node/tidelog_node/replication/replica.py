"""One node's member of one Raft group: connects consensus, the log and the state machine.

Incoming frames, requests and finished jobs only change memory and schedule a *pass*
(`_process_ready`), which then does all the work that is ready. This is the only batching: nothing
waits on a timer to fill a batch.
"""

from typing import Final

import structlog

from tidelog_node.cluster.clock import ClusterClock
from tidelog_node.cluster.config import ClusterConfig
from tidelog_node.cluster.data_directory import DataDirectory, read_applied_state
from tidelog_node.cluster.host import Host
from tidelog_node.cluster.messages import LeaderRequest
from tidelog_node.cluster.peers import PeerTable
from tidelog_node.keyspace.events import EventBus
from tidelog_node.raft.config import TICK_MS, RaftConfig
from tidelog_node.raft.core import Raft
from tidelog_node.raft.membership import NO_NODE_ID
from tidelog_node.rate_limited_logger import RateLimitedLogger
from tidelog_node.replication.applier import Applier, open_state_machine
from tidelog_node.replication.apply_loop import ApplyLoop
from tidelog_node.replication.availability import AvailabilityMonitor
from tidelog_node.replication.catch_up import CatchUpController
from tidelog_node.replication.forwarder import Forwarder
from tidelog_node.replication.frame_router import FrameRouter
from tidelog_node.replication.leader_tasks import LeaderTasks
from tidelog_node.replication.log_writer import LogWriter
from tidelog_node.replication.peer_connector import PeerConnector
from tidelog_node.replication.peer_status_handler import PeerStatusHandler
from tidelog_node.replication.periodic_tasks import PeriodicTasks
from tidelog_node.replication.pipeline import Pipeline
from tidelog_node.replication.snapshot_installer import SnapshotInstaller
from tidelog_node.replication.snapshot_receiver import SnapshotReceiver
from tidelog_node.replication.snapshot_sender import SnapshotSender
from tidelog_node.replication.store_tasks import StoreTasks
from tidelog_node.settings import Settings
from tidelog_node.state_machine.interface import StateMachineFactory
from tidelog_node.versions import VERSION_2
from tidelog_node.wal.log import RESERVE_BYTES, SEGMENT_BYTES, open_log

_DEFAULT_RAFT_CONFIG: Final = RaftConfig()


class Replica:
    """Creates the components of a replica, and calls them in order on each pass and each tick."""

    def __init__(
        self,
        settings: Settings,
        host: Host,
        directory: DataDirectory,
        create_machine: StateMachineFactory,
        raft_config: RaftConfig = _DEFAULT_RAFT_CONFIG,
    ) -> None:
        self.directory = directory
        self.events = events = EventBus()
        self._host = host
        self._is_pass_scheduled = False
        self._pass_callback = self._process_ready
        self._known_leader_id = NO_NODE_ID
        # The terms in which this node has known a leader, after the first since its start.
        self.election_count = 0
        self._last_leader_term = 0
        schedule = self.schedule_processing
        log = RateLimitedLogger(host.read_monotonic_ms)

        # Consensus and the log.
        replica_id = directory.identity.replica_id
        applied_state = read_applied_state(directory.store, directory.identity)
        self.wal, persistent_state = open_log(
            host.disk,
            applied_state.get_snapshot_metadata(),
            min(SEGMENT_BYTES, settings.checkpoint_bytes),
            min(RESERVE_BYTES, settings.disk_reserve_bytes // 8),
        )
        self.raft = raft = Raft(replica_id, persistent_state, self.wal, host.random, raft_config)
        events.delivery_counters.last_replayed_index = raft.last_index
        self.peers = peers = PeerTable(replica_id, raft.deferred_follower_ids)
        self._log_writer = LogWriter(host, raft, self.wal, schedule)
        clock = ClusterClock(host, replica_id)

        # Requests and the state machine.
        self._forwarder = Forwarder(raft, peers, clock)
        self.pipeline = pipeline = Pipeline(
            directory, self._forwarder, host, events, schedule, settings.time_slice_us
        )
        machine = open_state_machine(create_machine, directory, events, pipeline)
        self.applier = applier = Applier(machine, applied_state, pipeline)
        self.store_tasks = store_tasks = StoreTasks(settings, host, directory, applier, schedule)
        self._leader_tasks = leader_tasks = LeaderTasks(
            raft, peers, applier, clock, settings.max_cluster_version
        )
        self.apply_loop = ApplyLoop(
            directory, events, raft, peers, pipeline, applier, store_tasks, leader_tasks, schedule
        )

        # Replicas that are behind.
        installer = SnapshotInstaller(
            create_machine, directory, events, raft, pipeline, applier, store_tasks
        )
        self.snapshot_sender = SnapshotSender(host, directory, raft, peers)
        self.snapshot_receiver = SnapshotReceiver(
            host, directory, raft, peers, installer, log, settings.disk_reserve_bytes
        )
        self.catch_up = catch_up = CatchUpController(
            settings, host.disk, raft, self.wal, peers, self.snapshot_sender, pipeline
        )
        self.availability = AvailabilityMonitor(events, raft, applier, self.snapshot_receiver)

        # Peers.
        self.connector = PeerConnector(
            settings,
            host,
            directory,
            raft,
            peers,
            pipeline,
            applier,
            store_tasks,
            self.availability,
            clock.steady_clock,
        )
        status_handler = PeerStatusHandler(
            settings, directory, raft, peers, applier, self.connector, leader_tasks, log
        )
        self.link_handler = FrameRouter(
            settings,
            directory,
            raft,
            peers,
            self._forwarder,
            pipeline,
            self.connector,
            status_handler,
            leader_tasks,
            self.snapshot_sender,
            self.snapshot_receiver,
            self.apply_loop.effect_relay,
            schedule,
        )
        self._periodic_tasks = PeriodicTasks(
            raft,
            peers,
            self._log_writer,
            store_tasks,
            catch_up,
            self.connector,
            status_handler,
            leader_tasks,
            log,
        )

    def start(self) -> None:
        self._handle_tick()

    def prepare_shutdown(self) -> bool:
        """Start a leadership transfer if this node is the leader.

        Return True once no request is in flight and the transfer has ended or cannot succeed.
        """
        has_resigned = self._leader_tasks.resign()
        self.schedule_processing()
        return has_resigned and self.pipeline.is_idle()

    def close(self) -> None:
        """Close all files. The host must have stopped, with no job running."""
        self.pipeline.executor.close()
        self.connector.peer_progress.close()
        self.wal.run_maintenance()
        self.wal.close()
        self.directory.store.close()

    def is_ready(self) -> bool:
        """Return True if this node knows a leader, has caught up and can serve requests."""
        has_leader = self.raft.leader_id != NO_NODE_ID
        return has_leader and self.pipeline.is_caught_up and self.availability.can_serve()

    def send_to_leader(self, request: LeaderRequest) -> None:
        if self.raft.is_leader:
            self._leader_tasks.handle_request(request)
            self.schedule_processing()
        else:
            self.peers.send_message(self.raft.leader_id, request)

    def schedule_processing(self) -> None:
        """Schedule one pass, to run after the input that has already arrived."""
        if not self._is_pass_scheduled:
            self._is_pass_scheduled = True
            self._host.call_soon(self._pass_callback)

    def _process_ready(self) -> None:
        self._is_pass_scheduled = False
        if self._forwarder.refresh_route(self.availability.can_serve()):
            self.pipeline.resend()
        # A leader applies before it syncs, as clients are waiting for those replies. A follower
        # syncs first, as the leader's commit is waiting for that sync.
        if self.raft.is_leader:
            self._leader_tasks.propose_version_and_clock()
            self._leader_tasks.evict_dead_waiters(self.pipeline.incarnation)
            self._apply_and_reply()
        self.apply_loop.predict_no_ops()
        self.pipeline.dispatch()
        # Messages are sent before the leader's own write, so that followers sync in parallel.
        self._send_messages()
        if self._log_writer.start_write():
            self._send_messages()
        self._apply_and_reply()
        if self.raft.leader_id != self._known_leader_id:
            self._on_leader_changed()

    def _send_messages(self) -> None:
        for message in self.raft.take_messages():
            self.peers.send_raft_message(message)

    def _apply_and_reply(self) -> None:
        barrier = self._forwarder.answer_barriers()
        if barrier is not None:
            self.pipeline.resolve_barrier(
                barrier.incarnation, barrier.batch_number, barrier.index, barrier.time_ms
            )
        self.apply_loop.run_ready_work()

    def _on_leader_changed(self) -> None:
        raft = self.raft
        self._known_leader_id = raft.leader_id
        if raft.leader_id == NO_NODE_ID:
            self.pipeline.is_caught_up = False
        else:
            if 0 < self._last_leader_term < raft.term:
                self.election_count += 1
            self._last_leader_term = raft.term
            node_id = ClusterConfig.decode(raft.membership.context).get_node_id(raft.leader_id)
            structlog.get_logger().info("leader changed", leader_id=node_id, term=raft.term)
        self.events.emit("leader", [])

    def _handle_tick(self) -> None:
        self._host.call_later(TICK_MS, self._handle_tick)
        self.peers.tick()
        self._periodic_tasks.tick()
        self._leader_tasks.update_clock()
        self.raft.can_announce_syncs = self.applier.machine.get_cluster_version() >= VERSION_2
        self.raft.tick()
        self.apply_loop.check_progress()
        self.pipeline.tick()
        self.availability.tick()
        self.snapshot_sender.tick()
        self.snapshot_receiver.tick()
        self._log_writer.tick()
        self.apply_loop.tick()
        self.schedule_processing()
