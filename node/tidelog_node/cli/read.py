"""The commands that print entries: tail, consume and export."""

import os
import signal
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Final

import click

from tidelog_node.cli.connection import with_client
from tidelog_node.cli.errors import CliError, ExitCode
from tidelog_node.cli.formatting import format_entry_line
from tidelog_node.cli.inspection import require_stream
from tidelog_node.cli.output import create_progress_bar, json_option
from tidelog_node.cli.stream_parameters import BOUND, COUNT, DURATION

if TYPE_CHECKING:
    from tidelog import Client, Entry

_PROGRESS_INTERVAL_ENTRIES: Final = 1000


def _print_entry(entry: "Entry", as_json: bool) -> None:
    sys.stdout.buffer.write(format_entry_line(entry, as_json))
    sys.stdout.buffer.flush()


@click.command("tail")
@click.argument("stream")
@click.option(
    "--lines", "-n", type=COUNT, default="10", help="The number of entries; 10 by default."
)
@click.option("--follow", "-f", is_flag=True, help="Keep printing entries as they are appended.")
@json_option
@with_client
def tail_stream(client: "Client", stream: str, lines: int, follow: bool, as_json: bool) -> None:
    """Print the last entries of a stream."""
    source = client.stream(stream)
    # Scan one extra entry to find the exclusive start ID, so that no entry has to be buffered.
    count, start, end = 0, None, None
    for entry in source.range(reverse=True, limit=lines + 1):
        count, end = count + 1, end or entry.id
        start = entry.id if count > lines else None
    entries: Iterable[Entry] = ()
    if follow:
        # Exit immediately: no cleanup is needed, and gRPC logs errors for an interrupted call.
        signal.signal(signal.SIGINT, lambda *_: os._exit(ExitCode.INTERRUPTED))
        entries = source.tail(start or "beginning")
    elif end:
        entries = source.range(after=start, end=end)
    else:
        require_stream(client, stream)
    for entry in entries:
        _print_entry(entry, as_json)


@click.command("consume")
@click.argument("stream")
@click.argument("group")
@click.argument("consumer", default="cli")
@click.option(
    "--create", is_flag=True, help="Create the group, at the beginning, if it is missing."
)
@click.option("--ack/--no-ack", default=True, help="With --no-ack, entries stay pending.")
@click.option("--count", "-n", type=COUNT, help="Stop after this many entries.")
@click.option("--idle-timeout", type=DURATION, help="Stop after this long without an entry.")
@click.option("--claim-idle", type=DURATION, help="Claim pending entries that are idle this long.")
@json_option
@with_client
def consume_entries(
    client: "Client",
    stream: str,
    group: str,
    consumer: str,
    create: bool,
    ack: bool,
    count: int | None,
    idle_timeout: int | None,
    claim_idle: int | None,
    as_json: bool,
) -> None:
    """Read and acknowledge as a consumer of a group.

    Each entry is acknowledged once it is printed. The command starts with the entries that are
    pending for CONSUMER, which defaults to "cli".
    """
    from tidelog import NotFoundError

    if idle_timeout == 0:
        raise click.BadParameter("it must be greater than 0", param_hint="--idle-timeout")
    # Treat SIGTERM like Ctrl-C, so that the acks of printed entries are committed before exit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    source = client.stream(stream).group(group, create=create)
    try:
        with source.consume(
            consumer, limit=count, idle_timeout_ms=idle_timeout, claim_idle_ms=claim_idle
        ) as messages:
            for message in messages:
                _print_entry(message, as_json)
                if ack:
                    message.ack()
    except NotFoundError:
        reason = f"there is no group '{group}' on '{stream}'; use --create to create it"
        raise CliError(reason, ExitCode.NOT_FOUND) from None


@click.command("export")
@click.argument("stream")
@click.option("--output", "-o", type=click.Path(dir_okay=False), help="Write to this file.")
@click.option("--start", type=BOUND, help="The first ID or time to include, or an age such as 2h.")
@click.option("--end", type=BOUND, help="The last ID or time to include, or an age.")
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
@with_client
def export_stream(
    client: "Client",
    stream: str,
    output: str | None,
    start: str | timedelta | None,
    end: str | timedelta | None,
) -> None:
    """Write a stream as JSON Lines that `add` reads back."""
    info = require_stream(client, stream)
    entries = client.stream(stream).range(start, info.last_id if end is None else end)
    with (
        open(output, "wb") if output else nullcontext(sys.stdout.buffer) as file,
        create_progress_bar() as progress,
    ):
        total = info.length if start is None and end is None else None
        task = progress.add_task("Exporting", total=total, visible=not file.isatty())
        for exported_count, entry in enumerate(entries, start=1):
            file.write(format_entry_line(entry, as_json=True))
            if exported_count % _PROGRESS_INTERVAL_ENTRIES == 0:
                progress.update(task, completed=exported_count)


COMMANDS: list[click.Command] = [tail_stream, consume_entries, export_stream]
