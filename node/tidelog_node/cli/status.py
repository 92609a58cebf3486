"""`tidelog status`: the health of a cluster, its shards and its nodes."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from tidelog_node.cli.connection import with_client
from tidelog_node.cli.errors import CliError, ExitCode
from tidelog_node.cli.output import json_option, print_json, print_table
from tidelog_node.cli.shards import is_available, print_shards, shard_option
from tidelog_node.versions import VERSION_1

if TYPE_CHECKING:
    from tidelog import Client, NodeStatus

_FRONT_ENDS = ("resp", "grpc", "http")


@click.command("status")
@shard_option
@json_option
@with_client
def show_status(client: "Client", shard_id: int | None, as_json: bool) -> None:
    """Show the nodes and the leader, of every shard.

    Exits with status 4 if the cluster, or one of its shards, cannot serve requests.
    """
    status = client.status(shard_id=shard_id)
    shards = status.shards if shard_id is None else []
    down_ids = [shard.shard_id for shard in shards if shard.slot_count and not is_available(shard)]
    if as_json:
        print_json([asdict(status)])
    elif shards:
        _print_all_shards(status, bool(down_ids))
    else:
        _print_members(status)
    if not status.ready:
        raise CliError(
            f"{_describe_node(status)} knows no leader, or is catching up; start the nodes that "
            "are down, or see its log",
            ExitCode.UNAVAILABLE,
        )
    if down_ids:
        raise CliError(
            f"shard {', '.join(map(str, down_ids))} cannot serve its slots; start its nodes",
            ExitCode.UNAVAILABLE,
        )


def _print_members(status: "NodeStatus") -> None:
    from rich.filesize import decimal

    health = _describe_health(status, [member.reachable for member in status.members])
    click.echo(f"{health}, in term {status.term}, as seen by {_describe_node(status)}.")
    used, free = decimal(status.state_bytes + status.log_bytes), decimal(status.free_bytes)
    click.echo(f"Its data uses {used}, and {free} is free.")
    # A build of version 1 does not report it.
    click.echo(f"The cluster version is {status.cluster_version or VERSION_1}.\n")
    print_table(
        ["node", "role", "reachable", "applied", "max version", *_FRONT_ENDS],
        (
            [
                member.node_id,
                member.role,
                member.reachable,
                member.applied_index,
                member.max_cluster_version or None,
                *map(member.endpoints.get, _FRONT_ENDS),
            ]
            for member in status.members
        ),
    )


def _print_all_shards(status: "NodeStatus", is_shard_down: bool) -> None:
    nodes = [
        (shard.shard_id, node)
        for shard in status.shards
        for node in sorted(shard.nodes, key=lambda node: node.node_id)
    ]
    health = _describe_health(status, [node.is_available for _, node in nodes])
    if is_shard_down:
        health = "Not serving all slots"
    click.echo(f"{health}, as seen by {_describe_node(status)}. --shard N shows more.\n")
    print_shards(status.shards)
    click.echo()
    print_table(
        ["shard", "node", "leader", "available", *_FRONT_ENDS],
        (
            [shard_id, node.node_id, node.is_leader, node.is_available]
            + [node.endpoints.get(name) for name in _FRONT_ENDS]
            for shard_id, node in nodes
        ),
    )


def _describe_node(status: "NodeStatus") -> str:
    return f"node {status.node_id}" + (f" of shard {status.shard_id}" if status.shard_id else "")


def _describe_health(status: "NodeStatus", up_flags: list[bool]) -> str:
    if not status.ready:
        return "Not serving"
    if status.no_space:
        return "Rejecting new entries because a disk is nearly full"
    if all(up_flags):
        return "Healthy"
    return f"Serving, with {up_flags.count(False)} of {len(up_flags)} nodes down"


COMMANDS: list[click.Command] = [show_status]
