"""The cluster configuration: the address and replica ID of each member.

Users identify a member by its node ID. Raft identifies it by its replica ID, which is generated
randomly for each data directory. A wiped data directory gets a new replica ID, so it cannot vote.
The configuration is replicated as the context of each Raft membership.
"""

import hashlib

import msgspec

from tidelog_node.raft.membership import Membership

UNASSIGNED_REPLICA_ID = 0


class MemberConfig(msgspec.Struct, frozen=True, rename={"replica_id": "folder_id"}):
    """One configured member. Its replica ID is unassigned until a node joins with its node ID."""

    address: str
    replica_id: int = UNASSIGNED_REPLICA_ID


class ClusterConfig(
    msgspec.Struct, frozen=True, rename={"members": "seats", "is_bootstrapping": "forming"}
):
    """The members of a cluster, by node ID."""

    # By node ID.
    members: dict[int, MemberConfig]
    # Incremented by every change, so that a delayed duplicate of a request has no effect.
    version: int = 0
    # A cluster that starts from a restored directory serves no client until every member is a
    # voter.
    is_bootstrapping: bool = False

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "ClusterConfig":
        return msgspec.msgpack.decode(data, type=cls) if data else cls({})

    def get_replica_ids(self) -> set[int]:
        return {member.replica_id for member in self.members.values()} - {UNASSIGNED_REPLICA_ID}

    def get_node_id(self, replica_id: int) -> int:
        """Return the node ID of `replica_id`, or 0 if it is not a member."""
        for node_id, member in self.members.items():
            if member.replica_id == replica_id != UNASSIGNED_REPLICA_ID:
                return node_id
        return 0

    def build_initial_membership(self) -> Membership:
        return Membership.create(self.get_replica_ids(), context=self.encode())

    def compute_cluster_id(self) -> str:
        """Return the ID of the cluster that has this initial configuration."""
        member_ids = sorted(
            (node_id, member.replica_id) for node_id, member in self.members.items()
        )
        return hashlib.sha256(repr(member_ids).encode()).hexdigest()[:16]
