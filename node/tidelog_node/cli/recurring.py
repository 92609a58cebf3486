"""`tidelog recurring`: the schedules that append an entry repeatedly."""

from typing import TYPE_CHECKING

import click

from tidelog_node.cli.connection import with_client
from tidelog_node.cli.errors import CliError, ExitCode
from tidelog_node.cli.formatting import Columns, Record, format_fields, limit_option, print_records
from tidelog_node.cli.json_lines import convert_fields_to_json
from tidelog_node.cli.output import json_option
from tidelog_node.cli.stream_parameters import (
    DURATION,
    TIMESTAMP,
    format_duration,
    format_timestamp,
    parse_fields,
    to_datetime,
    to_timedelta,
)

if TYPE_CHECKING:
    from tidelog import Client


@click.group("recurring")
def recurring_group() -> None:
    """Manage schedules that append an entry repeatedly."""


@recurring_group.command("set")
@click.argument("stream")
@click.argument("name")
@click.argument("fields", nargs=-1, required=True)
@click.option("--every", type=DURATION, help="The interval, counted from --start or from 1970.")
@click.option("--cron", metavar="EXPRESSION", help="A cron expression, such as '0 9 * * MON-FRI'.")
@click.option("--time-zone", metavar="ZONE", help="The IANA time zone of --cron; UTC by default.")
@click.option("--start", type=TIMESTAMP, help="The time before which nothing is appended.")
@click.option(
    "--catch-up", type=DURATION, help="How late a missed occurrence may be; 1d by default."
)
@with_client
def set_recurring(
    client: "Client",
    stream: str,
    name: str,
    fields: tuple[str, ...],
    every: int | None,
    cron: str | None,
    time_zone: str | None,
    start: int | None,
    catch_up: int | None,
) -> None:
    """Create or replace a schedule.

    FIELDS have the same form as for `add`.
    """
    if (every is None) == (cron is None):
        raise click.UsageError("give one of --every and --cron")
    if time_zone is not None and cron is None:
        raise click.UsageError("--time-zone applies only to --cron")
    client.stream(stream).set_recurring(
        name,
        parse_fields(fields),
        every=to_timedelta(every),
        cron=cron,
        time_zone=time_zone,
        start=None if start is None else to_datetime(start),
        catch_up=to_timedelta(catch_up),
    )


@recurring_group.command("list")
@click.argument("stream")
@limit_option
@json_option
@with_client
def list_recurring(client: "Client", stream: str, limit: int | None, as_json: bool) -> None:
    """List a stream's schedules."""
    format_pairs = convert_fields_to_json if as_json else format_fields
    records = (
        vars(schedule) | {"fields": format_pairs(schedule.fields)}
        for schedule in client.stream(stream).recurring()
    )
    columns: Columns = {
        "name": "name",
        "rule": _format_rule,
        "next": lambda record: record["next_unix_ms"] and format_timestamp(record["next_unix_ms"]),
        "fields": "fields",
    }
    print_records(records, columns, as_json, limit)


def _format_rule(record: Record) -> str:
    if record["every_ms"]:
        return f"every {format_duration(record['every_ms'])}"
    return f"{record['cron']} ({record['time_zone']})"


@recurring_group.command("delete")
@click.argument("stream")
@click.argument("name")
@with_client
def delete_recurring(client: "Client", stream: str, name: str) -> None:
    """Delete a schedule."""
    if not client.stream(stream).delete_recurring(name):
        raise CliError(f"'{stream}' has no recurring schedule '{name}'", ExitCode.NOT_FOUND)


COMMANDS: list[click.Command] = [recurring_group]
