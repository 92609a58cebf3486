"""The entries that a leader proposes by itself: membership, version, clock, timers and others."""

import structlog
from msgspec.structs import replace

from tidelog_node.cluster.clock import ClusterClock
from tidelog_node.cluster.config import UNASSIGNED_REPLICA_ID, ClusterConfig
from tidelog_node.cluster.frames import CLOCK, DIGEST, EVICT, SPACE, VERSION, encode_frame
from tidelog_node.cluster.messages import (
    ChangeMembershipRequest,
    LeaderRequest,
    PeerStatus,
    TransferLeadershipRequest,
)
from tidelog_node.cluster.peers import PeerTable
from tidelog_node.raft.core import Raft
from tidelog_node.raft.membership import NO_NODE_ID, Membership
from tidelog_node.replication.applier import Applier
from tidelog_node.versions import VERSION_2


class LeaderTasks:
    """Leader-only tasks outside Raft. A follower updates their inputs, in case it is elected."""

    def __init__(
        self, raft: Raft, peers: PeerTable, applier: Applier, clock: ClusterClock, max_version: int
    ) -> None:
        self._raft = raft
        self._peers = peers
        self._applier = applier
        self._clock = clock
        self._max_version = max_version
        # Stays set on a follower, so that a new leader checks the version in its first pass.
        self._is_version_check_due = True
        self._proposed_version = 0
        self._proposed_version_term = 0
        self._previous_commit_index = 0
        self._space_entry_index = 0
        # By replica ID: the term and the index of the last EVICT entry that this node proposed.
        self._evictions: dict[int, tuple[int, int]] = {}
        self._is_resigning = False

    def on_peer_status(self, status: PeerStatus) -> None:
        self.request_version_check()
        self._clock.record_peer_time(status.replica_id, status.wall_ms)
        self.update_clock()

    def request_version_check(self) -> None:
        self._is_version_check_due = True

    def update_clock(self) -> None:
        """Set the log time with which Raft stamps new entries."""
        raft = self._raft
        machine = self._applier.machine
        # A slot move can advance the state's log time beyond that of the last entry.
        last_time_ms = max(raft.log.metadata.last_time_ms, machine.get_log_ms())
        self._clock.update(raft.membership, last_time_ms, machine.get_clock_offset_ms())
        raft.clock_ms = self._clock.read_log_time_ms()

    def propose_version_and_clock(self) -> None:
        """Propose a VERSION or CLOCK entry if one is due. Call it on a leader in every pass."""
        if self._is_version_check_due:
            self._is_version_check_due = False
            self._raise_cluster_version()
        self._correct_clock()

    def evict_dead_waiters(self, own_incarnation: int) -> None:
        """Propose an EVICT entry for each node that has waiters and may be dead.

        Call it on a leader in every pass, before it proposes appends. If the node is alive after
        all, it registers its waiters again.
        """
        raft, applier = self._raft, self._applier
        for replica_id, incarnation in applier.machine.waiters.get_incarnations().items():
            if replica_id == raft.id:
                is_running = incarnation == own_incarnation
            else:
                is_running = replica_id in raft.membership.members and self._peers.is_running(
                    replica_id, incarnation
                )
            if is_running:
                continue
            term, index = self._evictions.get(replica_id, (0, 0))
            if term != raft.term or index <= applier.applied_state.index:
                index = raft.propose(encode_frame(EVICT, [replica_id]))
                self._evictions[replica_id] = (raft.term, index)

    def propose_timer_entry(self) -> bool:
        """Propose an empty entry and return True if a timer is due and no entry will fire it."""
        raft = self._raft
        return (
            raft.is_leader
            and raft.last_index == self._applier.applied_state.index
            and 0 < self._applier.machine.get_next_due_ms() <= raft.clock_ms
            and raft.propose(b"") != 0
        )

    def update_space_flag(self, is_disk_low: bool, statuses: list[PeerStatus]) -> None:
        """Propose a SPACE entry if the replicated flag differs from what the voters report."""
        raft, applied_state = self._raft, self._applier.applied_state
        is_any_disk_low = is_disk_low or any(
            status.is_disk_low and status.replica_id in raft.membership.voters
            for status in statuses
        )
        is_flag_current = applied_state.term == raft.term and applied_state.index >= min(
            self._space_entry_index, raft.last_index
        )
        if is_flag_current and is_any_disk_low != applied_state.is_out_of_space:
            self._space_entry_index = raft.propose(encode_frame(SPACE, [int(is_any_disk_low)]))

    def reconcile_membership(self, statuses: list[PeerStatus]) -> None:
        """Propose at most one change that brings a configured member closer to being a voter."""
        raft = self._raft
        caught_up_index = self._previous_commit_index
        self._previous_commit_index = raft.commit_index
        if not raft.can_change_membership:
            return
        config = self._decode_config()
        voters = set(raft.membership.voters)
        for status in statuses:
            member = config.members.get(status.node_id)
            can_join = not status.cluster_id and status.max_version >= self._get_logged_version()
            if member is not None and member.replica_id == UNASSIGNED_REPLICA_ID and can_join:
                assigned = {status.node_id: replace(member, replica_id=status.replica_id)}
                self._propose_config(replace(config, members=config.members | assigned), voters)
                structlog.get_logger().info("adding a learner", node_id=status.node_id)
                return
        for learner_id in raft.membership.learners:
            progress = raft.followers[learner_id]
            if progress.is_active() and progress.match_index >= caught_up_index > 0:
                self._propose_config(config, voters | {learner_id})
                node_id = config.get_node_id(learner_id)
                structlog.get_logger().info("promoting a learner to voter", node_id=node_id)
                return
        if config.is_bootstrapping and len(voters) == len(config.members):
            self._propose_config(replace(config, is_bootstrapping=False), voters)

    def handle_request(self, request: LeaderRequest) -> None:
        """Handle `request`, or drop it. Its sender retries until it observes the effect."""
        raft = self._raft
        if not raft.can_propose:
            return
        if isinstance(request, ChangeMembershipRequest):
            self._change_membership(request.config)
        elif isinstance(request, TransferLeadershipRequest):
            if request.term == raft.term:
                raft.transfer_leadership(request.transferee_id)
        elif request.nonce != self._applier.applied_state.digest_nonce:
            raft.propose(encode_frame(DIGEST, [request.nonce]))

    def resign(self) -> bool:
        """Start a leadership transfer if leading. Return True once it has ended or cannot end."""
        raft = self._raft
        if raft.can_propose and raft.transfer_leadership():
            self._is_resigning = True
        elif raft.can_propose or raft.leader_id not in (NO_NODE_ID, raft.id):
            self._is_resigning = False
        connected_voters = [
            voter for voter in raft.membership.voters if self._peers.get_link(voter)
        ]
        return not self._is_resigning or len(connected_voters) < raft.membership.quorum_size

    def _raise_cluster_version(self) -> None:
        """Propose the highest version that every member supports, if the cluster is below it.

        An unreachable member counts as supporting no version: its build may be being rolled back,
        or a node with an older build may be about to replace it.
        """
        raft = self._raft
        statuses = self._peers.get_reachable_statuses()
        supported = {status.replica_id: status.max_version for status in statuses}
        supported[raft.id] = self._max_version
        members = self._decode_config().members.values()
        version = min([supported.get(member.replica_id, 0) for member in members])
        if version > self._get_logged_version() and raft.propose(encode_frame(VERSION, [version])):
            self._proposed_version = version
            self._proposed_version_term = raft.term

    def _get_logged_version(self) -> int:
        """Return the cluster version, including a raise that this leader has proposed."""
        is_proposed = self._proposed_version_term == self._raft.term
        return max(
            self._applier.machine.get_cluster_version(),
            self._proposed_version if is_proposed else 0,
        )

    def _correct_clock(self) -> None:
        """Propose a new offset of log time from Unix time, if a wrong clock has been corrected."""
        if self._applier.machine.get_cluster_version() < VERSION_2 or not self._raft.can_propose:
            return
        offset_ms = self._clock.take_correction_ms()
        if offset_ms is not None:
            self._raft.propose(encode_frame(CLOCK, [offset_ms]))
            step_ms = self._applier.machine.get_clock_offset_ms() - offset_ms
            structlog.get_logger().warning("corrected the cluster's clock", step_ms=step_ms)

    def _change_membership(self, config: ClusterConfig) -> None:
        raft = self._raft
        if config.version != self._decode_config().version + 1:
            return
        if raft.id not in config.get_replica_ids():
            raft.transfer_leadership()  # The next leader removes this node.
        elif raft.can_change_membership:
            self._propose_config(config, set(raft.membership.voters) & config.get_replica_ids())

    def _propose_config(self, config: ClusterConfig, voters: set[int]) -> None:
        # Every change increments the version, which invalidates requests based on an older one.
        context = replace(config, version=self._decode_config().version + 1).encode()
        learners = config.get_replica_ids() - voters
        self._raft.propose_membership(Membership.create(voters, learners, context))

    def _decode_config(self) -> ClusterConfig:
        """Return the latest configuration in the log, which may not be committed yet."""
        return ClusterConfig.decode(self._raft.membership.context)
