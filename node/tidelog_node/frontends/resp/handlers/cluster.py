"""The CLUSTER subcommands that describe the shards, from this node's view and without a quorum.

A shard's best node, normally its leader, is presented as a primary, and the others as its replicas.
"""

from collections.abc import Callable
from typing import Final

from tidelog_node.commands.cluster import CLUSTER_DISABLED
from tidelog_node.coordination.view import (
    NodeView,
    ShardView,
    compute_node_name,
)
from tidelog_node.frontends.node import Node
from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.frontends.resp.replies import VerbatimReply
from tidelog_node.frontends.resp.routing import NOT_INITIALIZED
from tidelog_node.keyspace.slots import SLOT_COUNT, get_slot
from tidelog_node.protocol.arguments import format_argument
from tidelog_node.protocol.replies import OK, CommandError, Map, Reply
from tidelog_node.settings import Address

# No node has this ID, so its name can identify the shard.
_SHARD_NAME_ID: Final = 0


def find_own_shard(node: Node) -> ShardView | None:
    """Return None without shards, and while this node's shard is not in the map."""
    view = node.shards.get_view()
    if view is None:
        return None
    return next((shard for shard in view.shards if shard.shard_id == view.shard_id), None)


def find_primary_address(node: Node) -> Address | None:
    """Return the address of the primary if this node is presented as its replica."""
    shard = find_own_shard(node)
    return None if shard is None or shard.nodes[0].is_self else get_resp_address(shard.nodes[0])


def get_resp_address(node: NodeView) -> Address | None:
    endpoint = node.endpoints.get("resp")
    return None if endpoint is None else Address.parse(endpoint)


def _list_shards(node: Node) -> list[ShardView]:
    view = node.shards.get_view()
    return [] if view is None else [shard for shard in view.shards if shard.nodes]


def _get_own_name(node: Node, node_id: int) -> str:
    state = node.shards.state
    if state is None:
        raise CommandError(NOT_INITIALIZED)
    return compute_node_name(state.token, node_id)


def _execute_slots(node: Node, args: list[bytes]) -> Reply:
    ranges: list[tuple[int, int, list[Reply]]] = []
    for shard in _list_shards(node):
        nodes: list[Reply] = []
        for member in shard.nodes:
            address = get_resp_address(member)
            # As in Redis, a replica that has failed is omitted.
            if address is not None and (member.is_available or not nodes):
                nodes.append([address.host.encode(), address.port, member.name.encode(), Map([])])
        if nodes:
            ranges += [(start, stop - 1, nodes) for start, stop in shard.slot_ranges]
    return [[first, last, *nodes] for first, last, nodes in sorted(ranges, key=lambda row: row[0])]


def _execute_shards(node: Node, args: list[bytes]) -> Reply:
    port_field = b"tls-port" if node.settings.tls else b"port"
    shards: list[Reply] = []
    for shard in _list_shards(node):
        nodes: list[Reply] = []
        for member in shard.nodes:
            address = get_resp_address(member)
            if address is not None:
                host = address.host.encode()
                items: list[Reply] = [b"id", member.name.encode(), port_field, address.port]
                items += [b"ip", host, b"endpoint", host]
                items += [b"role", b"replica" if nodes else b"master", b"replication-offset", 0]
                nodes.append(
                    Map([*items, b"health", b"online" if member.is_available else b"fail"])
                )
        bounds = [bound for start, stop in shard.slot_ranges for bound in (start, stop - 1)]
        shards.append(Map([b"slots", bounds, b"nodes", nodes]))
    return shards


def _describe_node(shard: ShardView, member: NodeView) -> str:
    """Return a line of CLUSTER NODES."""
    primary, address = shard.nodes[0], get_resp_address(member)
    is_primary = member is primary
    flags = ["myself"] * member.is_self + ["master" if is_primary else "slave"]
    flags += ["fail"] * (not member.is_available) + ["noaddr"] * (address is None)
    peer_port = Address.parse(member.peer_address).port
    fields: list[object] = [
        member.name,
        ":0@0" if address is None else f"{address.host}:{address.port}@{peer_port}",
        ",".join(flags),
        "-" if is_primary else primary.name,
        # The times of the last ping and pong.
        0,
        0,
        shard.epoch,
        "connected" if member.is_available or member.is_self else "disconnected",
    ]
    for start, stop in shard.slot_ranges if is_primary else []:
        fields.append(start if stop == start + 1 else f"{start}-{stop - 1}")
    return " ".join(map(str, fields))


def _execute_nodes(node: Node, args: list[bytes]) -> Reply:
    shards, settings = _list_shards(node), node.settings
    lines = [_describe_node(shard, member) for shard in shards for member in shard.nodes]
    if not any(member.is_self for shard in shards for member in shard.nodes):
        # Clients require this line, even from a shard that is joining or has been removed.
        name, address = _get_own_name(node, settings.node_id), settings.advertised_addresses["resp"]
        lines.append(f"{name} {address.host}:{address.port}@0 myself,master - 0 0 0 connected")
    return VerbatimReply("".join(line + "\n" for line in lines).encode())


def _execute_replicas(node: Node, args: list[bytes]) -> Reply:
    for shard in _list_shards(node):
        names = [member.name.encode() for member in shard.nodes]
        if args[2] == names[0]:
            return [_describe_node(shard, member).encode() for member in shard.nodes[1:]]
        if args[2] in names:
            raise CommandError(b"ERR The specified node is not a master")
    raise CommandError(b"ERR Unknown node %b" % format_argument(args[2]))


def _execute_info(node: Node, args: list[bytes]) -> Reply:
    """The state is "ok" while another shard is down, because clients would stop using all slots."""
    shards = _list_shards(node)
    assigned_count = sum(shard.slot_count for shard in shards)
    served_count = sum(shard.slot_count for shard in shards if shard.nodes[0].is_available)
    own_epochs = [shard.epoch for shard in shards if any(member.is_self for member in shard.nodes)]
    fields = {
        "state": "ok" if node.is_available and assigned_count == SLOT_COUNT else "fail",
        "slots_assigned": assigned_count,
        "slots_ok": served_count,
        "slots_pfail": 0,
        "slots_fail": assigned_count - served_count,
        "known_nodes": sum(len(shard.nodes) for shard in shards) + (not own_epochs),
        "size": sum(shard.slot_count > 0 for shard in shards),
        "current_epoch": max((shard.epoch for shard in shards), default=0),
        "my_epoch": max(own_epochs, default=0),
    }
    lines = [f"cluster_{name}:{value}\r\n" for name, value in fields.items()]
    return VerbatimReply("".join(lines).encode())


def _execute_myid(node: Node, args: list[bytes]) -> Reply:
    return _get_own_name(node, node.settings.node_id).encode()


def _execute_myshardid(node: Node, args: list[bytes]) -> Reply:
    return _get_own_name(node, _SHARD_NAME_ID).encode()


def _execute_keyslot(node: Node, args: list[bytes]) -> Reply:
    return get_slot(args[2])


def _execute_asking(node: Node, args: list[bytes]) -> Reply:
    return OK


def _create_handler(execute: Callable[[Node, list[bytes]], Reply]) -> Handler:
    def execute_if_sharded(connection: Connection, args: list[bytes]) -> Reply:
        if not connection.context.router.is_enabled:
            raise CommandError(CLUSTER_DISABLED)
        return execute(connection.context.node, args)

    return Handler(execute_if_sharded)


HANDLERS: Final = {
    "cluster|slots": _create_handler(_execute_slots),
    "cluster|shards": _create_handler(_execute_shards),
    "cluster|nodes": _create_handler(_execute_nodes),
    "cluster|replicas": _create_handler(_execute_replicas),
    "cluster|info": _create_handler(_execute_info),
    "cluster|myid": _create_handler(_execute_myid),
    "cluster|myshardid": _create_handler(_execute_myshardid),
    "cluster|keyslot": _create_handler(_execute_keyslot),
    "asking": _create_handler(_execute_asking),
}
