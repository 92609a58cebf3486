"""Describes the cluster in Sentinel's terms: the leader is the master, followers are replicas."""

from typing import Final

from tidelog_node.cluster.status import MemberStatus, NodeStatus
from tidelog_node.frontends.resp.connection import Connection
from tidelog_node.frontends.resp.handlers.info import (
    compute_run_id,
)
from tidelog_node.protocol.replies import NULL_ARRAY, CommandError, Map, Reply, Status
from tidelog_node.settings import Address

SERVICE_NAME: Final = b"tidelog"


def _get_endpoint(member: MemberStatus, port_name: str) -> Address | None:
    address = member.endpoints.get(port_name)
    return Address.parse(address) if address else None


def _get_available_members(status: NodeStatus) -> list[MemberStatus]:
    """Return the members to advertise, or none if this node is unavailable and may be stale."""
    members = [member for member in status.members if member.is_available]
    return members if any(member.node_id == status.node_id for member in members) else []


def _find_available_leader(status: NodeStatus) -> MemberStatus | None:
    """Return the leader if it is available and this node knows its RESP address."""
    for member in _get_available_members(status):
        if member.node_id == status.leader_id and _get_endpoint(member, "resp"):
            return member
    return None


def find_master_address(status: NodeStatus) -> Address | None:
    leader = _find_available_leader(status)
    return _get_endpoint(leader, "resp") if leader else None


def _get_quorum_size(status: NodeStatus) -> int:
    return sum(member.role in ("leader", "follower") for member in status.members) // 2 + 1


def _describe_member(
    status: NodeStatus, member: MemberStatus, flags: str, **extra_fields: object
) -> Map:
    address = _get_endpoint(member, "sentinel" if flags == "sentinel" else "resp")
    assert address is not None
    fields = {
        "name": SERVICE_NAME.decode() if flags == "master" else address,
        "ip": address.host,
        "port": address.port,
        "runid": compute_run_id(status, member.node_id),
        "flags": flags,
    } | {name.replace("_", "-"): value for name, value in extra_fields.items()}
    return Map([str(item).encode() for pair in fields.items() for item in pair])


def describe_replicas(status: NodeStatus) -> list[Map]:
    master_address = find_master_address(status)
    return [
        _describe_member(
            status,
            member,
            "slave",
            role_reported="slave",
            master_link_status="ok" if master_address else "err",
            master_host=master_address.host if master_address else "?",
            master_port=master_address.port if master_address else 0,
            slave_repl_offset=member.applied_index,
        )
        for member in _get_available_members(status)
        if member.role == "follower" and _get_endpoint(member, "resp")
    ]


def describe_sentinels(status: NodeStatus) -> list[Map]:
    return [
        _describe_member(status, member, "sentinel")
        for member in _get_available_members(status)
        if member.node_id != status.node_id and _get_endpoint(member, "sentinel")
    ]


def _count_other_sentinels(status: NodeStatus) -> int:
    """Include unavailable nodes, as Redis does: clients compare this count to the cluster size."""
    other_members = [member for member in status.members if member.node_id != status.node_id]
    return sum(_get_endpoint(member, "sentinel") is not None for member in other_members)


def describe_masters(status: NodeStatus) -> list[Map]:
    leader = _find_available_leader(status)
    if leader is None:
        return []
    description = _describe_member(
        status,
        leader,
        "master",
        role_reported="master",
        config_epoch=status.term,
        num_slaves=len(describe_replicas(status)),
        num_other_sentinels=_count_other_sentinels(status),
        quorum=_get_quorum_size(status),
    )
    return [description]


def describe_master(status: NodeStatus) -> Reply:
    for description in describe_masters(status):
        return description
    raise CommandError(b"NOQUORUM this node does not know the leader")


def describe_master_address(status: NodeStatus) -> Reply:
    address = find_master_address(status)
    return [address.host.encode(), b"%d" % address.port] if address else NULL_ARRAY


def check_quorum(status: NodeStatus) -> Reply:
    """Count the voters that this node reaches: they, not Sentinel ports, elect a leader."""
    voters = [member for member in status.members if member.role in ("leader", "follower")]
    usable_count = sum(member.reachable for member in voters)
    if usable_count < _get_quorum_size(status):
        raise CommandError(
            b"NOQUORUM %d usable Sentinels. Not enough available Sentinels to reach the majority "
            b"and authorize a failover. Start the nodes that are down" % usable_count
        )
    return Status(
        b"OK %d usable Sentinels. Quorum and failover authorization can be reached" % usable_count
    )


def get_run_id(status: NodeStatus) -> Reply:
    return compute_run_id(status, status.node_id).encode()


def build_sentinel_section(connection: Connection, status: NodeStatus) -> dict[str, object]:
    master_address = find_master_address(status)
    if master_address is None:
        return {"sentinel_masters": 0, "sentinel_tilt": 0}
    summary = (
        f"name={SERVICE_NAME.decode()},status=ok,"
        f"address={master_address},slaves={len(describe_replicas(status))},"
        f"sentinels={_count_other_sentinels(status) + 1}"
    )
    return {"sentinel_masters": 1, "sentinel_tilt": 0, "master0": summary}
