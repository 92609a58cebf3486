"""`tidelog policy`: retention for streams, and redelivery and dead letters for groups."""

from typing import TYPE_CHECKING, Any

import click

from tidelog_node.cli.connection import with_client
from tidelog_node.cli.errors import CliError, ExitCode
from tidelog_node.cli.formatting import Record, limit_option, print_records
from tidelog_node.cli.output import json_option
from tidelog_node.cli.server_parameters import create_size_type, format_size
from tidelog_node.cli.stream_parameters import COUNT, DURATION, format_duration

if TYPE_CHECKING:
    from tidelog import Client

# For each rule except the backoff: its flag, parameter type, formatter and help text.
_RULES: dict[str, tuple[str, Any, Any, str]] = {
    "max_age_ms": ("--max-age", DURATION, format_duration, "Remove entries older than this."),
    "max_length": ("--maxlen", COUNT, str, "Keep at most this many entries."),
    "max_bytes": ("--max-bytes", create_size_type(0), format_size, "Keep at most this many bytes."),
    "redeliver_ms": ("--redeliver", DURATION, format_duration, "Redeliver after this idle time."),
    "retry_delay_ms": ("--retry-delay", DURATION, format_duration, "Wait this long after a nack."),
    "max_deliveries": ("--max-deliveries", COUNT, str, "Dead-letter after this many deliveries."),
    "dead_letter_stream": ("--dead-letter", str, str, "The dead-letter stream."),
    "dead_letter_suffix": (
        "--dead-letter-suffix",
        str,
        str,
        "Give each stream a dead-letter stream in its own slot, with this suffix.",
    ),
    "consumer_ttl_ms": ("--consumer-ttl", DURATION, format_duration, "Remove idle consumers."),
    "order_by": ("--order-by", str, str, "Deliver entries in order for each value of this field."),
}
_RETENTION_RULES = ("max_age_ms", "max_length", "max_bytes", "acked")


def _add_rule_options(command: Any) -> Any:
    for name, (flag, parameter_type, _, help_text) in reversed(_RULES.items()):
        command = click.option(flag, name, type=parameter_type, help=help_text)(command)
    return command


def _format_as_options(policy: Record) -> str:
    options = [
        f"{flag} {format_value(policy[name])}"
        for name, (flag, _, format_value, _) in _RULES.items()
        if policy[name] is not None
    ]
    if policy["backoff_factor"]:
        limit = format_duration(policy["backoff_max_ms"])
        options.append(f"--backoff {policy['backoff_factor']:g} {limit}")
    return " ".join([*options, "--acked"] if policy["acked"] else options)


_COLUMNS: Any = {"streams": "pattern", "groups": "group_pattern", "rules": _format_as_options}
_group_option = click.option(
    "--group", "group_pattern", metavar="GLOB", help="The groups to match."
)


@click.group("policy")
def policy_group() -> None:
    """Set retention, redelivery and dead letters."""


@policy_group.command("set")
@click.argument("pattern")
@_group_option
@_add_rule_options
@click.option("--acked", is_flag=True, help="Remove entries once all groups have acknowledged.")
@click.option(
    "--backoff",
    type=(float, DURATION),
    metavar="FACTOR LIMIT",
    help="Multiply --redeliver and --retry-delay by FACTOR with each delivery, up to LIMIT.",
)
@with_client
def set_policy(client: "Client", backoff: tuple[float, int] | None, **rules: Any) -> None:
    """Replace the policy for the glob PATTERN.

    --max-age, --maxlen, --max-bytes and --acked are for streams. The other rules need --group.
    """
    from tidelog import Policy

    is_group_policy = rules["group_pattern"] is not None
    flags = {name: flag for name, (flag, *_) in _RULES.items() if rules[name] is not None}
    flags |= {"acked": "--acked"} if rules["acked"] else {}
    flags |= {"backoff": "--backoff"} if backoff else {}
    for name, flag in flags.items():
        if (name in _RETENTION_RULES) == is_group_policy:
            reason = (
                "cannot be used with --group"
                if is_group_policy
                else "needs --group, such as --group '*'"
            )
            raise click.UsageError(f"{flag} {reason}")
    factor, limit_ms = backoff or (None, None)
    client.set_policy(Policy(**rules, backoff_factor=factor, backoff_max_ms=limit_ms))


@policy_group.command("get")
@click.argument("stream")
@click.option("--group", help="Show this group's policy instead of the stream's.")
@json_option
@with_client
def get_policy(client: "Client", stream: str, group: str | None, as_json: bool) -> None:
    """Show the policy that applies to a stream or group."""
    stream_handle = client.stream(stream)
    policy = stream_handle.policy() if group is None else stream_handle.group(group).policy()
    if policy is None:
        subject = f"'{stream}'" if group is None else f"group '{group}' of '{stream}'"
        raise CliError(f"no policy applies to {subject}", ExitCode.NOT_FOUND)
    print_records([vars(policy)], _COLUMNS, as_json)


@policy_group.command("list")
@limit_option
@json_option
@with_client
def list_policies(client: "Client", limit: int | None, as_json: bool) -> None:
    """List all policies."""
    print_records(map(vars, client.policies()), _COLUMNS, as_json, limit)


@policy_group.command("delete")
@click.argument("pattern")
@_group_option
@with_client
def delete_policy(client: "Client", pattern: str, group_pattern: str | None) -> None:
    """Delete the policy that was set with this PATTERN and --group."""
    if not client.delete_policy(pattern, group_pattern):
        raise CliError(f"no policy for '{pattern}'; see `tidelog policy list`", ExitCode.NOT_FOUND)


COMMANDS: list[click.Command] = [policy_group]
