"""`tidelog shards`: lists shards and changes their plan. The shards move the slots themselves."""

import time
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from tidelog_node.cli.connection import with_client
from tidelog_node.cli.errors import CliError
from tidelog_node.cli.output import (
    create_progress_bar,
    json_option,
    print_json,
    print_table,
)
from tidelog_node.cli.server_parameters import SHARD_ID
from tidelog_node.text import escape_unprintable

if TYPE_CHECKING:
    from tidelog import Client, Shard

_POLL_INTERVAL_SECONDS = 0.1
# Longer than an election, during which a shard is unavailable too.
_PROBLEM_DELAY_SECONDS = 1.5
_NOT_SHARDED = (
    "this cluster has no shards; restart its nodes with --shard 1, or `tidelog up` with --shards"
)
_STILL_MOVING = "The slots keep moving. `tidelog shards list` shows the progress."

shard_option = click.option(
    "--shard", "shard_id", type=SHARD_ID, help="In a sharded cluster, the shard to use."
)
_wait_option = click.option(
    "--wait/--no-wait", default=True, help="Wait until the slots have moved."
)


def is_available(shard: "Shard") -> bool:
    return any(node.is_available for node in shard.nodes)


def print_shards(shards: "list[Shard]") -> None:
    print_table(
        ["shard", "state", "slots", "planned", "to move", "nodes up", "leader"],
        (
            [
                shard.shard_id,
                shard.state,
                shard.slot_count,
                shard.target_slot_count,
                shard.outgoing_slot_count,
                f"{sum(node.is_available for node in shard.nodes)} of {len(shard.nodes)}",
                next((node.endpoints.get("resp") for node in shard.nodes if node.is_leader), None),
            ]
            for shard in shards
        ),
    )
    for problem in _list_problems(shards):
        click.echo(problem)


def _list_problems(shards: "list[Shard]") -> list[str]:
    problems = []
    for shard in shards:
        has_moves = shard.outgoing_slot_count or shard.slot_count != shard.target_slot_count
        if (has_moves or shard.state == "draining") and not is_available(shard):
            problems.append(f"Shard {shard.shard_id} is stuck: it has no quorum; start its nodes.")
        elif shard.problem:
            reason = escape_unprintable(shard.problem)
            problems.append(f"Shard {shard.shard_id} is stuck: {reason}.")
    return problems


@click.group("shards")
def shards_group() -> None:
    """List, add and remove shards, while clients run."""


@shards_group.command("list")
@json_option
@with_client
def list_shards(client: "Client", as_json: bool) -> None:
    """List the shards and their slots, as seen by the node that responds."""
    status = client.status()
    if not status.shards:
        raise CliError(
            "this node has not reached shard 1 yet; see its log"
            if status.shard_id
            else _NOT_SHARDED
        )
    if as_json:
        print_json(map(asdict, status.shards))
    else:
        print_shards(status.shards)


@shards_group.command("add")
@click.argument("shard_ids", type=SHARD_ID, nargs=-1, required=True, metavar="N...")
@_wait_option
@with_client
def add_shards(client: "Client", shard_ids: tuple[int, ...], wait: bool) -> None:
    """Give new shards their share of the slots.

    First start the nodes of each on empty data directories, with --shard N and --join. This waits
    up to --timeout for them to register. Ctrl-C does not stop the move.
    """
    from tidelog import NotFoundError, UncertainError

    deadline = time.monotonic() + click.get_current_context().params["timeout"]
    while True:
        try:
            _plan_slots(client, "ACTION_ADD", shard_ids)
            break
        except (NotFoundError, UncertainError):  # Repeating a plan changes nothing.
            if time.monotonic() > deadline:
                raise
        time.sleep(_POLL_INTERVAL_SECONDS)
    _report_moves(client, wait)


@shards_group.command("remove")
@click.argument("shard_id", type=SHARD_ID, metavar="N")
@_wait_option
@with_client
def remove_shard(client: "Client", shard_id: int, wait: bool) -> None:
    """Move a shard's slots to the others, and remove it.

    Keep its nodes running until it has left the list. Ctrl-C does not stop the move; `add` does.
    """
    _plan_slots(client, "ACTION_REMOVE", (shard_id,))
    shards = _report_moves(client, wait)
    if all(shard.shard_id != shard_id for shard in shards):
        click.echo(f"Removed shard {shard_id}. Stop its nodes, and delete their data directories.")
    elif wait:
        raise CliError(f"shard {shard_id} was added again meanwhile, and is not removed")


@shards_group.command("rebalance")
@_wait_option
@with_client
def rebalance_shards(client: "Client", wait: bool) -> None:
    """Divide the slots equally among the shards, including those on standby.

    Ctrl-C does not stop the move.
    """
    _plan_slots(client, "ACTION_REBALANCE", ())
    _report_moves(client, wait)


def _plan_slots(client: "Client", action: str, shard_ids: tuple[int, ...]) -> None:
    from tidelog.v1.admin_pb2 import PlanSlotsRequest, PlanSlotsResponse

    request = PlanSlotsRequest(action=PlanSlotsRequest.Action.Value(action), shard_ids=shard_ids)
    client.call("Admin/PlanSlots", request, PlanSlotsResponse)


def _report_moves(client: "Client", wait: bool) -> "list[Shard]":
    """Print the shards, with `wait` once the plan is carried out, and return them."""
    from tidelog import TidelogError

    try:
        shards = _watch_moves(client) if wait else client.shards()
    except (KeyboardInterrupt, TidelogError):
        click.echo(_STILL_MOVING, err=True)
        raise
    print_shards(shards)
    if not _is_settled(shards):
        click.echo(_STILL_MOVING)
    return shards


def _is_settled(shards: "list[Shard]") -> bool:
    return not any(shard.outgoing_slot_count or shard.state == "draining" for shard in shards)


def _watch_moves(client: "Client") -> "list[Shard]":
    total_count = 0
    # By problem: when it appeared, or None once it is printed.
    problem_times: dict[str, float | None] = {}
    with create_progress_bar() as bar:
        task = bar.add_task("Moving slots", total=None)
        while not _is_settled(shards := client.shards()):
            remaining_count = sum(shard.outgoing_slot_count for shard in shards)
            total_count = max(total_count, remaining_count)
            bar.update(task, completed=total_count - remaining_count, total=total_count)
            now = time.monotonic()
            problem_times = {text: problem_times.get(text, now) for text in _list_problems(shards)}
            for text, first_time in problem_times.items():
                if first_time is not None and now - first_time > _PROBLEM_DELAY_SECONDS:
                    bar.console.out(f"{text} It is retried.", highlight=False)
                    problem_times[text] = None
            time.sleep(_POLL_INTERVAL_SECONDS)
    return shards


COMMANDS: list[click.Command] = [shards_group]
