"""The commands that manage a running cluster's members: members, transfer-leader and digest."""

import time
from typing import TYPE_CHECKING, Any

import click

from tidelog_node.cli.connection import with_client
from tidelog_node.cli.errors import CliError, ExitCode
from tidelog_node.cli.output import (
    create_progress_bar,
    json_option,
    print_json,
    print_table,
    show_spinner,
)
from tidelog_node.cli.server_parameters import NODE_ID, PEERS
from tidelog_node.cli.shards import shard_option
from tidelog_node.cli.stream_parameters import DURATION, format_duration
from tidelog_node.settings import Address

if TYPE_CHECKING:
    from tidelog import Client

# Longer than the node's own 10-second timeout, whose error is more informative.
_CHANGE_TIMEOUT_SECONDS = 20.0
# A digest reads all the data.
_DIGEST_TIMEOUT_SECONDS = 24 * 3600.0

_wait_option = click.option(
    "--wait/--no-wait", default=True, help="Wait until the node has caught up and is a voter."
)
_start_timeout_option = click.option(
    "--start-timeout",
    "start_timeout_ms",
    type=DURATION,
    default="1m",
    show_default=True,
    help="Stop waiting, with status 4, once the node has been unreachable for this long.",
)


def _call_admin(
    client: "Client",
    shard_id: int | None,
    method: str,
    timeout_seconds: float = _CHANGE_TIMEOUT_SECONDS,
    **fields: Any,
) -> Any:
    from tidelog.v1 import admin_pb2

    request = getattr(admin_pb2, f"{method}Request")(**fields)
    response_type = getattr(admin_pb2, f"{method}Response")
    return client.call(
        f"Admin/{method}", request, response_type, timeout=timeout_seconds, shard_id=shard_id
    )


def _require_shard_id(client: "Client", shard_id: int | None) -> None:
    """Node IDs repeat in each shard, so a change must not depend on which node responds."""
    if shard_id is None and len(client.shards()) > 1:
        raise click.UsageError("this cluster has several shards; select one with --shard")


@click.group("members")
def members_group() -> None:
    """List, add, remove and replace a cluster's nodes."""


@members_group.command("list")
@json_option
@shard_option
@with_client
def list_members(client: "Client", shard_id: int | None, as_json: bool) -> None:
    """List the members, as seen by the node that responds."""
    status = client.status(shard_id=shard_id)
    if not status.ready:
        click.echo(f"Node {status.node_id} is not ready, so this may be out of date.", err=True)
    columns = ["id", "address", "role", "reachable", "applied"]
    rows = [
        (member.node_id, member.address, member.role, member.reachable, member.applied_index)
        for member in status.members
    ]
    if as_json:
        print_json(dict(zip(columns, row, strict=True)) for row in rows)
    else:
        print_table(columns, rows)


@members_group.command("add")
@click.argument("nodes", type=PEERS, metavar="ID=HOST:PORT,...")
@_wait_option
@_start_timeout_option
@shard_option
@with_client
def add_members(
    client: "Client",
    shard_id: int | None,
    nodes: dict[int, Address],
    wait: bool,
    start_timeout_ms: int,
) -> None:
    """Add nodes by their peer addresses.

    Start each on an empty data directory, with a --peers that lists itself and the members. It
    joins as a learner, and becomes a voter once it has caught up.
    """
    _require_shard_id(client, shard_id)
    for node_id, address in nodes.items():
        _call_admin(client, shard_id, "AddMember", node_id=node_id, address=str(address))
        click.echo(f"Added node {node_id} at {address}.")
    if wait:
        for node_id in nodes:
            _wait_for_promotion(client, shard_id, node_id, start_timeout_ms)


@members_group.command("remove")
@click.argument("node_id", type=NODE_ID, metavar="ID")
@shard_option
@with_client
def remove_member(client: "Client", shard_id: int | None, node_id: int) -> None:
    """Remove a node from the cluster permanently."""
    _require_shard_id(client, shard_id)
    _call_admin(client, shard_id, "RemoveMember", node_id=node_id)
    click.echo(f"Removed node {node_id}. Stop it, and remove it from the other nodes' --peers.")


@members_group.command("replace")
@click.argument("node", metavar="ID[=HOST:PORT]")
@_wait_option
@_start_timeout_option
@shard_option
@with_client
def replace_member(
    client: "Client", shard_id: int | None, node: str, wait: bool, start_timeout_ms: int
) -> None:
    """Replace a member with a node that has no data.

    Use this when a data directory is corrupted or lost. Start the node on an empty data directory;
    it copies the data from its peers.
    """
    if "=" in node:
        [(node_id, address), *others] = PEERS(node).items()
        if others:
            raise click.BadParameter("replace one node at a time")
    else:
        node_id, address = NODE_ID(node), ""
    _require_shard_id(client, shard_id)
    _call_admin(client, shard_id, "ReplaceMember", node_id=node_id, address=str(address))
    click.echo(f"Removed the old replica of node {node_id} from the cluster.")
    if wait:
        _wait_for_promotion(client, shard_id, node_id, start_timeout_ms)


def _wait_for_promotion(
    client: "Client", shard_id: int | None, node_id: int, timeout_ms: int
) -> None:
    """Wait until the node is a voter. Raise CliError once it is unreachable for `timeout_ms`."""
    last_seen_time = time.monotonic()
    with create_progress_bar() as bar:
        task = bar.add_task(f"Node {node_id} is catching up", total=None)
        while time.monotonic() - last_seen_time < timeout_ms / 1000:
            status = client.status(shard_id=shard_id)
            member = next((member for member in status.members if member.node_id == node_id), None)
            if member is not None and member.reachable:
                if member.role in ("leader", "follower"):
                    break
                last_seen_time = time.monotonic()
                bar.update(task, completed=member.applied_index, total=status.commit_index)
            time.sleep(0.1)
        else:
            raise CliError(
                f"node {node_id} has been unreachable for {format_duration(timeout_ms)}. The "
                "change is stored, so do not repeat it: start the node on an empty data directory "
                "or see its log, and follow it with `tidelog members list`",
                ExitCode.UNAVAILABLE,
            )
    click.echo(f"Node {node_id} has caught up and is a voter.")


@click.command("transfer-leader")
@click.argument("node_id", type=NODE_ID, metavar="[ID]", required=False)
@shard_option
@with_client
def transfer_leader(client: "Client", shard_id: int | None, node_id: int | None) -> None:
    """Transfer leadership to another node.

    Without an ID, the most up-to-date follower becomes the leader.
    """
    _require_shard_id(client, shard_id)
    response = _call_admin(client, shard_id, "TransferLeader", node_id=node_id)
    click.echo(f"Node {response.leader_id} leads.")


@click.command("digest")
@json_option
@shard_option
@with_client
def compare_digests(client: "Client", shard_id: int | None, as_json: bool) -> None:
    """Compare the state of all replicas.

    Each replica hashes all its data at the same log index. Exits with status 3 if the digests
    differ, and 4 if a member does not respond. Without --shard, it checks every shard.
    """
    shard_ids: list[int | None] = [shard_id]
    if shard_id is None and (shards := client.shards()):
        shard_ids = [shard.shard_id for shard in shards]
    records = []
    differing_names, silent_names = [], []
    for selected_id in shard_ids:
        with show_spinner("Hashing"):
            response = _call_admin(client, selected_id, "Digest", _DIGEST_TIMEOUT_SECONDS)
        digests = dict(response.digests) | dict.fromkeys(response.silent_node_ids)
        shard_field = {"shard": selected_id} if selected_id else {}
        records += [
            shard_field | {"id": node_id, "index": response.index, "digest": digests[node_id]}
            for node_id in sorted(digests)
        ]
        suffix = f" of shard {selected_id}" if selected_id else ""
        if len(set(response.digests.values())) > 1:
            differing_names.append(f"the replicas{suffix}")
        silent_names += [f"{node_id}{suffix}" for node_id in response.silent_node_ids]
    if as_json:
        print_json(records)
    else:
        print_table(list(records[0]), [list(record.values()) for record in records])
    if differing_names:
        raise CliError(
            f"{' and '.join(differing_names)} differ; "
            "keep a copy of the divergent node's data directory, and replace that node",
            ExitCode.CORRUPTED,
        )
    if silent_names:
        raise CliError(
            f"not compared: no response from node {', '.join(silent_names)}; "
            "start it, and compare again",
            ExitCode.UNAVAILABLE,
        )


COMMANDS: list[click.Command] = [members_group, transfer_leader, compare_digests]
