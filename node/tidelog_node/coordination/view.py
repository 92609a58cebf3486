"""A node's view of all shards: the shard map, with what the links say about each node."""

from dataclasses import dataclass
from hashlib import sha1

from tidelog_node.coordination.links import ShardLinks
from tidelog_node.keyspace.slots import SlotRanges, count_slots
from tidelog_node.replication.replica import Replica
from tidelog_node.replication.status_report import build_node_status
from tidelog_node.sharding.planner import find_outgoing_slots
from tidelog_node.sharding.records import ShardState, SlotSpan
from tidelog_node.sharding.spans import get_shard_ranges, merge_spans


@dataclass(frozen=True)
class NodeView:
    """One node, as of the last status that it sent."""

    node_id: int
    # Its ID in Redis Cluster's protocol: 40 hexadecimal digits.
    name: str
    peer_address: str
    # Advertised addresses, by front end. Empty if it has never been reachable.
    endpoints: dict[str, str]
    is_leader: bool
    is_available: bool
    is_self: bool


@dataclass(frozen=True)
class ShardView:
    """One shard."""

    shard_id: int
    # "standby", "active" or "draining".
    state: str
    slot_ranges: SlotRanges
    slot_count: int
    target_slot_count: int
    # The slots that it has yet to give away.
    outgoing_slot_count: int
    # The highest epoch of its slots.
    epoch: int
    # Why it cannot move slots, or "".
    problem: str
    # The leader first, and then the available nodes.
    nodes: list[NodeView]


@dataclass(frozen=True)
class ClusterView:
    """All shards. It needs no quorum, so it may be stale."""

    # The shard of this node. It is missing from `shards` while it joins, and once it is removed.
    shard_id: int
    cluster_id: str
    revision: int
    is_moving: bool
    shards: list[ShardView]


def compute_node_name(shard_token: str, node_id: int) -> str:
    return sha1(f"{shard_token}:{node_id}".encode(), usedforsecurity=False).hexdigest()


def get_routed_owners(state: ShardState) -> list[SlotSpan]:
    """Return where clients should go. For a released slot that is the target, which holds them."""
    move = state.slot_export
    owners = state.shard_map.owners
    return merge_spans(owners, move.spans) if move is not None and move.is_released else owners


def build_cluster_view(
    state: ShardState, owners: list[SlotSpan], replica: Replica, links: ShardLinks, own_problem: str
) -> ClusterView:
    """`owners` is the result of `get_routed_owners`."""
    shard_map = state.shard_map
    shards = []
    for shard_id, entry in sorted(shard_map.shards.items()):
        slot_ranges = get_shard_ranges(owners, shard_id)
        problems = [status.problem for status, _ in links.list_nodes(shard_id) if status.is_leader]
        if shard_id == state.shard_id:
            problems = [own_problem]
        shards.append(
            ShardView(
                shard_id=shard_id,
                state=entry.state,
                slot_ranges=slot_ranges,
                slot_count=count_slots(slot_ranges),
                target_slot_count=count_slots(get_shard_ranges(shard_map.targets, shard_id)),
                outgoing_slot_count=sum(
                    map(len, find_outgoing_slots(shard_map, shard_id).values())
                ),
                epoch=max((span.epoch for span in owners if span.shard_id == shard_id), default=0),
                problem=problems[0] if problems else "",
                nodes=list_node_views(state, replica, links, shard_id),
            )
        )
    is_moving = any(shard.outgoing_slot_count for shard in shards)
    return ClusterView(state.shard_id, shard_map.cluster_id, shard_map.revision, is_moving, shards)


def list_node_views(
    state: ShardState, replica: Replica, links: ShardLinks, shard_id: int
) -> list[NodeView]:
    entry = state.shard_map.shards.get(shard_id)
    if entry is None:
        return []
    addresses = {member.node_id: member.peer_address for member in entry.members}
    endpoints = {member.node_id: member.endpoints for member in entry.members}
    available_ids: set[int] = set()
    leader_id = own_id = 0
    if shard_id == state.shard_id:
        own_status = build_node_status(replica)
        leader_id, own_id = own_status.leader_id, own_status.node_id
        addresses = {member.node_id: member.address for member in own_status.members}
        endpoints |= {m.node_id: m.endpoints for m in own_status.members if m.endpoints}
        available_ids = {member.node_id for member in own_status.members if member.is_available}
    for index, (status, _) in enumerate(links.list_nodes(shard_id)):
        endpoints[status.node_id] = status.endpoints
        if status.is_available:
            available_ids.add(status.node_id)
        if index == 0 and status.is_leader:
            leader_id = status.node_id
    nodes = [
        NodeView(
            node_id=node_id,
            name=compute_node_name(entry.token, node_id),
            peer_address=address,
            endpoints=endpoints.get(node_id, {}),
            is_leader=node_id == leader_id,
            is_available=node_id in available_ids,
            is_self=node_id == own_id,
        )
        for node_id, address in addresses.items()
    ]
    return sorted(nodes, key=lambda node: (not node.is_available, not node.is_leader, node.node_id))
