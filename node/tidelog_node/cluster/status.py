"""A node's view of itself and its peers. It needs no quorum, so it may be stale."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemberStatus:
    """One member, as of the last status that it sent."""

    node_id: int
    address: str
    # "leader", "follower", "learner", or "vacant" for a member with no replica assigned.
    role: str
    reachable: bool
    # True if it is reachable and reports that it can serve clients.
    is_available: bool
    applied_index: int
    # The highest index that is both applied and on that node's disk.
    synced_index: int
    # Advertised addresses, by front end: "resp", "grpc", "http" and "sentinel".
    endpoints: dict[str, str]
    # The highest cluster version that it supports. 0 if it has sent no status.
    max_cluster_version: int


@dataclass(frozen=True)
class NodeStatus:
    """The status that INFO, the metrics and the command line report."""

    node_id: int
    cluster_id: str
    cluster_version: int
    # "leader", "follower", "candidate" or "learner".
    role: str
    # 0 while no leader is known.
    leader_id: int
    term: int
    commit_index: int
    applied_index: int
    # True if the node knows a leader and has caught up.
    ready: bool
    no_space: bool
    free_bytes: int
    state_bytes: int
    log_bytes: int
    members: list[MemberStatus]
