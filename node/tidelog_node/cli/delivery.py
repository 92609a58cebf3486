"""The commands for scheduled entries and dead letters."""

from collections import Counter
from itertools import islice
from typing import TYPE_CHECKING, Any, Final

import click

from tidelog_node.cli.connection import with_client
from tidelog_node.cli.errors import CliError, ExitCode
from tidelog_node.cli.formatting import Columns, Record, format_fields, limit_option, print_records
from tidelog_node.cli.inspection import require_stream
from tidelog_node.cli.json_lines import convert_fields_to_json
from tidelog_node.cli.output import create_progress_bar, json_option, print_json
from tidelog_node.cli.stream_parameters import (
    DURATION,
    ENTRY_ID,
    TIMESTAMP,
    add_idempotency_options,
    build_idempotency_arguments,
    format_timestamp,
    parse_fields,
)

if TYPE_CHECKING:
    from tidelog import Client, Entry, EntryId

_SKIPPED_REASON: Final = "that the group has yet to process, or without a valid tidelog-id"
_REDRIVE_PAGE_SIZE: Final = 200


@click.command("schedule")
@click.argument("stream")
@click.argument("fields", nargs=-1, required=True)
@click.option("--delay", type=DURATION, help="The delay until the entry is appended.")
@click.option("--at", type=TIMESTAMP, help="An ISO 8601 time, local if it has no zone, or Unix ms.")
@add_idempotency_options
@json_option
@with_client
def schedule_entry(
    client: "Client",
    stream: str,
    fields: tuple[str, ...],
    delay: int | None,
    at: int | None,
    as_json: bool,
    **idempotency_options: Any,
) -> None:
    """Schedule an entry, and print its handle.

    FIELDS have the same form as for `add`.
    """
    if (delay is None) == (at is None):
        raise click.UsageError("give one of --delay and --at")
    handle = client.stream(stream).schedule(
        parse_fields(fields),
        delay_ms=delay,
        at_unix_ms=at,
        **build_idempotency_arguments(**idempotency_options),
    )
    if as_json:
        print_json([{"handle": str(handle), "due_ms": handle.ms}])
    else:
        click.echo(handle)


@click.command("scheduled")
@click.argument("stream")
@limit_option
@json_option
@with_client
def list_scheduled(client: "Client", stream: str, limit: int | None, as_json: bool) -> None:
    """List scheduled entries, earliest first."""
    records = (
        {
            "handle": entry.id,
            "due_ms": entry.id.ms,
            "fields": (convert_fields_to_json if as_json else format_fields)(entry.fields),
        }
        for entry in client.stream(stream).scheduled()
    )
    columns: Columns = {"handle": "handle", "due": _format_due_time, "fields": "fields"}
    print_records(records, columns, as_json, limit)


def _format_due_time(record: Record) -> str:
    return format_timestamp(record["due_ms"])


@click.command("unschedule")
@click.argument("stream")
@click.argument("handles", nargs=-1, required=True, type=ENTRY_ID)
@json_option
@with_client
def unschedule_entries(
    client: "Client", stream: str, handles: tuple[str, ...], as_json: bool
) -> None:
    """Cancel scheduled entries.

    Exits with status 7 if a handle is no longer scheduled.
    """
    unique_handles = set(handles)
    cancelled_count = client.stream(stream).unschedule(list(unique_handles))
    if as_json:
        print_json([{"cancelled": cancelled_count}])
    else:
        click.echo(f"Cancelled {cancelled_count:,}.")
    if cancelled_count < len(unique_handles):
        missing_count = len(unique_handles) - cancelled_count
        raise CliError(f"{missing_count} of the handles were not scheduled", ExitCode.NOT_FOUND)


@click.command("redrive")
@click.argument("dead_letters")
@click.option("--stream", help="Only the dead letters from this stream.")
@click.option("--group", help="Only the dead letters from this group.")
@click.option("--start", type=ENTRY_ID, help="The first ID in DEAD_LETTERS to redrive.")
@click.option("--end", type=ENTRY_ID, help="The last ID in DEAD_LETTERS to redrive.")
@json_option
@with_client
def redrive_dead_letters(
    client: "Client",
    dead_letters: str,
    stream: str | None,
    group: str | None,
    start: str | None,
    end: str | None,
    as_json: bool,
) -> None:
    """Redeliver dead letters to their original groups.

    Other groups do not receive them again. Exits with status 1 if some cannot be redriven.
    """
    from tidelog import NotFoundError

    info = require_stream(client, dead_letters)
    # Read the end ID now. Otherwise an entry that fails again immediately would loop forever.
    entries = iter(client.stream(dead_letters).range(start, end or info.last_id))
    redriven_count, skipped_counts = 0, Counter[str]()
    with create_progress_bar() as progress:
        task = progress.add_task("Redriving", total=info.length)
        while page := list(islice(entries, _REDRIVE_PAGE_SIZE)):
            for (stream_name, group_name), count in Counter(map(_get_origin, page)).items():
                if stream not in (None, stream_name) or group not in (None, group_name):
                    continue
                if stream_name is None or group_name is None:
                    skipped_counts["not dead letters"] += count
                    continue
                origin_group = client.stream(stream_name).group(group_name)
                next_start: EntryId | None = page[0].id
                try:
                    # The limits of a log entry can end a call before the end of the page.
                    while next_start is not None:
                        result = origin_group.redrive(
                            dead_letters, next_start, page[-1].id, count=len(page)
                        )
                        next_start = result.next_start
                        redriven_count += result.redriven
                        skipped_counts[_SKIPPED_REASON] += result.skipped
                except NotFoundError:
                    reason = f"for the deleted group '{group_name}' of '{stream_name}'"
                    skipped_counts[reason] += count
            progress.advance(task, len(page))
    if as_json:
        print_json([{"redriven": redriven_count, "stuck": skipped_counts.total()}])
    else:
        click.echo(f"Redrove {redriven_count:,}.")
    if skipped_counts.total():
        reasons = "; ".join(
            f"{count:,} {reason}" for reason, count in (+skipped_counts).most_common(5)
        )
        raise CliError(f"some entries remain in '{dead_letters}': {reasons}")


def _get_origin(dead_letter: "Entry") -> tuple[str | None, str | None]:
    stream_name, group_name = (
        None if value is None else value.decode(errors="surrogateescape")
        for value in (dead_letter.get("tidelog-stream"), dead_letter.get("tidelog-group"))
    )
    return stream_name, group_name


COMMANDS: list[click.Command] = [
    schedule_entry,
    list_scheduled,
    unschedule_entries,
    redrive_dead_letters,
]
