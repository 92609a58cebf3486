"""The maintenance that a replica runs once per status interval."""

from tidelog_node.cluster.peers import PeerTable
from tidelog_node.cluster.timeouts import STATUS_INTERVAL_TICKS
from tidelog_node.raft.core import Raft
from tidelog_node.rate_limited_logger import RateLimitedLogger
from tidelog_node.replication.catch_up import CatchUpController
from tidelog_node.replication.leader_tasks import LeaderTasks
from tidelog_node.replication.log_writer import LogWriter
from tidelog_node.replication.peer_connector import PeerConnector
from tidelog_node.replication.peer_status_handler import PeerStatusHandler
from tidelog_node.replication.store_tasks import StoreTasks


class PeriodicTasks:
    """Checks the disk, compacts the log, contacts the peers and reconciles the membership."""

    def __init__(
        self,
        raft: Raft,
        peers: PeerTable,
        log_writer: LogWriter,
        store_tasks: StoreTasks,
        catch_up: CatchUpController,
        connector: PeerConnector,
        status_handler: PeerStatusHandler,
        leader_tasks: LeaderTasks,
        log: RateLimitedLogger,
    ) -> None:
        self._raft = raft
        self._peers = peers
        self._log_writer = log_writer
        self._store_tasks = store_tasks
        self._catch_up = catch_up
        self._connector = connector
        self._status_handler = status_handler
        self._leader_tasks = leader_tasks
        self._log = log
        self._uptime_ticks = 0

    def tick(self) -> None:
        if self._uptime_ticks % STATUS_INTERVAL_TICKS == 0:
            self._run_tasks()
        self._uptime_ticks += 1

    def _run_tasks(self) -> None:
        raft, connector = self._raft, self._connector
        statuses = self._peers.get_reachable_statuses()
        self._leader_tasks.request_version_check()
        is_disk_low = self._store_tasks.check_disk_space()
        self._catch_up.update(self._store_tasks.checkpointer.checkpoint_index, is_disk_low)
        connector.peer_progress.retain_members(set(raft.membership.members) - {raft.id})
        connector.peer_progress.sync_if_due()
        connector.broadcast_status()
        connector.dial_missing_peers()
        if raft.is_leader:
            self._leader_tasks.reconcile_membership(statuses)
            self._leader_tasks.update_space_flag(is_disk_low, statuses)
            if self._log_writer.is_stalled():
                self._log.warn("a sync of the log is not returning; check this node's disk")
                raft.transfer_leadership()
        self._status_handler.check_membership(statuses, self._uptime_ticks)
        if is_disk_low:
            self._log.warn("the disk is nearly full; trim or delete streams, or add space")
