"""`tidelog add`: one entry from arguments, or many from JSON Lines."""

import os
import stat
import sys
from io import BufferedReader
from typing import TYPE_CHECKING, Any

import click

from tidelog_node.cli.connection import translate_error, with_client
from tidelog_node.cli.errors import CliError, ExitCode
from tidelog_node.cli.json_lines import IdPair, InvalidLineError, ParsedLine, read_batches
from tidelog_node.cli.output import create_progress_bar, json_option, print_json
from tidelog_node.cli.stream_parameters import (
    COUNT,
    ENTRY_ID,
    add_idempotency_options,
    build_idempotency_arguments,
    parse_fields,
)

if TYPE_CHECKING:
    from tidelog import Client, EntryId, Stream, Sync


@click.command("add")
@click.argument("stream")
@click.argument("fields", nargs=-1)
@click.option(
    "--file", "-f", "source", type=click.File("rb"), help="Read JSON Lines from this file."
)
@click.option("--id", "entry_id", type=ENTRY_ID, help="The ID of the entry given as FIELDS.")
@click.option("--new-ids", is_flag=True, help="Ignore the IDs of exported entries.")
@click.option("--maxlen", type=COUNT, help="Trim the stream to this length.")
@add_idempotency_options
@json_option
@with_client
def add_entries(
    client: "Client",
    stream: str,
    fields: tuple[str, ...],
    source: BufferedReader | None,
    entry_id: str | None,
    new_ids: bool,
    maxlen: int | None,
    as_json: bool,
    **idempotency_options: Any,
) -> None:
    """Append entries to a stream.

    FIELDS form one entry: `item rope count 3`, or `item=rope count=3`. Without FIELDS, each line of
    --file or standard input is an entry: {"item": "rope", "count": 3}, or a line from `export`.
    """
    if fields and source:
        raise click.UsageError("give FIELDS or --file, not both")
    if entry_id and not fields:
        raise click.UsageError("--id is for an entry that is given as FIELDS")
    idempotency_arguments = build_idempotency_arguments(**idempotency_options)
    if idempotency_arguments["idempotency_key"] and (entry_id or not fields):
        raise click.UsageError("--idempotency-key is for an entry given as FIELDS, without --id")
    if not fields and not source and sys.stdin.isatty():
        raise click.UsageError("give FIELDS, --file, or JSON Lines on standard input")
    target = client.stream(stream)
    last_id: EntryId | None
    if fields:
        last_id = target.append(
            parse_fields(fields),
            id=entry_id,
            **idempotency_arguments,
            **_build_trim_options(maxlen),
        )
        added_count, summary = 1, str(last_id)
    else:
        loader = _JsonLinesLoader(target, new_ids, maxlen)
        loader.load(source or sys.stdin.buffer)  # type: ignore[arg-type]
        added_count, last_id, summary = (
            loader.added_count,
            loader.last_id,
            f"Added {_format_entry_count(loader.added_count)}.",
        )
    if as_json:
        print_json([{"added": added_count, "last_id": last_id and str(last_id)}])
    else:
        click.echo(summary)


class _JsonLinesLoader:
    """Appends JSON Lines to a stream, and reports how many were added if it fails."""

    def __init__(self, stream: "Stream[Sync]", new_ids: bool, maxlen: int | None) -> None:
        self.added_count = 0
        self.last_id: EntryId | None = None
        self._stream = stream
        self._maxlen = maxlen
        self._initial_last_id = None if new_ids else self._read_last_id()

    def _read_last_id(self) -> IdPair:
        from tidelog import AccessError, NotFoundError

        try:
            last_id = self._stream.info().last_id
        except (NotFoundError, AccessError):  # The user may have write permission only.
            return 0, 0
        return last_id.ms, last_id.seq

    def load(self, source: BufferedReader) -> None:
        file_status = os.fstat(source.fileno())
        size_bytes = file_status.st_size if stat.S_ISREG(file_status.st_mode) else None
        try:
            with create_progress_bar(counts_bytes=size_bytes is not None) as progress:
                task = progress.add_task("Validating", total=size_bytes)
                if size_bytes is not None:
                    # Validate a regular file first, so that an invalid line leaves the stream
                    # unchanged.
                    start = source.tell()
                    for _ in read_batches(source, self._initial_last_id):
                        progress.update(task, completed=source.tell())
                    source.seek(start)
                progress.reset(task, description="Adding")
                for batch in read_batches(source, self._initial_last_id):
                    self._append_batch(batch)
                    progress.update(
                        task, completed=self.added_count if size_bytes is None else source.tell()
                    )
        except InvalidLineError as error:
            raise CliError(f"{error}. {self._describe_progress()}") from None
        except KeyboardInterrupt:
            raise CliError(
                f"interrupted after at least {_format_entry_count(self.added_count)}",
                ExitCode.INTERRUPTED,
            ) from None

    def _append_batch(self, batch: list[ParsedLine]) -> None:
        from tidelog import BulkAppendError, EntryId, NewEntry

        entries = (
            NewEntry(line.fields, EntryId(*line.entry_id)) if line.entry_id else line.fields
            for line in batch
        )
        try:
            ids = self._stream.append_many(entries, **_build_trim_options(self._maxlen))
        except BulkAppendError as error:
            self.added_count += len(error.confirmed)
            line = batch[min(error.refused, default=len(error.confirmed))]
            outcome = f"Failed at line {line.number}. {self._describe_progress()}"
            if error.uncertain:
                outcome += f", and the next {error.uncertain:,} may have been"
            raise translate_error(error.__cause__ or error, outcome) from None
        self.added_count += len(ids)
        self.last_id = ids[-1] if ids else self.last_id

    def _describe_progress(self) -> str:
        if not self.added_count:
            return "Nothing was added"
        verb = "was" if self.added_count == 1 else "were"
        return f"{_format_entry_count(self.added_count)} {verb} added"


def _build_trim_options(maxlen: int | None) -> dict[str, Any]:
    return {} if maxlen is None else {"maxlen": maxlen}


def _format_entry_count(count: int) -> str:
    return "1 entry" if count == 1 else f"{count:,} entries"


COMMANDS: list[click.Command] = [add_entries]
