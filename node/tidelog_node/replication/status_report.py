"""Builds the status that a node reports to clients."""

from tidelog_node.cluster.config import UNASSIGNED_REPLICA_ID, ClusterConfig
from tidelog_node.cluster.messages import PeerStatus
from tidelog_node.cluster.status import MemberStatus, NodeStatus
from tidelog_node.replication.replica import Replica


def build_node_status(replica: Replica) -> NodeStatus:
    raft = replica.raft
    config = ClusterConfig.decode(raft.membership.context)
    own_status = replica.connector.build_status()
    return NodeStatus(
        node_id=own_status.node_id,
        cluster_id=own_status.cluster_id,
        cluster_version=replica.applier.machine.get_cluster_version(),
        role=raft.role,
        leader_id=config.get_node_id(raft.leader_id),
        term=raft.term,
        commit_index=raft.commit_index,
        applied_index=own_status.applied_index,
        ready=replica.is_ready(),
        no_space=replica.applier.applied_state.is_out_of_space,
        free_bytes=replica.directory.disk.get_free_bytes(),
        state_bytes=replica.directory.store.get_file_bytes(),
        log_bytes=replica.wal.get_size_bytes(),
        members=_build_member_statuses(replica, config, own_status),
    )


def _build_member_statuses(
    replica: Replica, config: ClusterConfig, own_status: PeerStatus
) -> list[MemberStatus]:
    addresses = replica.connector.get_addresses(config)
    reachable_ids = {
        own_status.replica_id,
        *(status.replica_id for status in replica.peers.get_reachable_statuses()),
    }
    last_statuses = replica.peers.last_statuses | {own_status.replica_id: own_status}
    members = []
    for node_id, member in sorted(config.members.items()):
        status = last_statuses.get(member.replica_id)
        members.append(
            MemberStatus(
                node_id=node_id,
                address=addresses[node_id],
                role=_get_role(replica, member.replica_id),
                reachable=member.replica_id in reachable_ids,
                is_available=member.replica_id in reachable_ids
                and status is not None
                and status.is_available,
                applied_index=status.applied_index if status else 0,
                synced_index=status.synced_index if status else 0,
                endpoints=status.endpoints if status else {},
                max_cluster_version=status.max_version if status else 0,
            )
        )
    return members


def _get_role(replica: Replica, replica_id: int) -> str:
    if replica_id == UNASSIGNED_REPLICA_ID:
        return "vacant"
    if replica_id == replica.raft.leader_id:
        return "leader"
    return "follower" if replica_id in replica.raft.membership.voters else "learner"
