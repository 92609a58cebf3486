"""The commands that inspect a cluster: streams, groups and pending."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, Final

import click

from tidelog_node.cli.connection import with_client
from tidelog_node.cli.errors import CliError, ExitCode
from tidelog_node.cli.formatting import (
    Columns,
    Record,
    create_duration_column,
    limit_option,
    print_records,
)
from tidelog_node.cli.output import json_option
from tidelog_node.cli.stream_parameters import DURATION

if TYPE_CHECKING:
    from tidelog import Client, StreamInfo

_PIPELINE_SIZE: Final = 250


@click.command("streams")
@click.argument("pattern", default="*")
@limit_option
@json_option
@with_client
def list_streams(client: "Client", pattern: str, limit: int | None, as_json: bool) -> None:
    """List the streams that match a glob."""
    records = (
        {"name": name} | vars(info) | {"idempotency": vars(info.idempotency)}
        for name, info in _describe_streams(client, pattern)
    )
    columns = {"stream": "name", "length": "length", "groups": "groups"}
    columns |= {"first id": "first_entry_id", "last id": "last_entry_id"}
    print_records(records, columns, as_json, limit)


def _describe_streams(client: "Client", pattern: str) -> Iterator[tuple[str, "StreamInfo"]]:
    """Yield the name and info of each matching stream, sorted by name.

    Streams that are deleted concurrently, or that the user cannot read, are omitted.
    """
    from tidelog import AccessError, NotFoundError

    names = iter(sorted(client.streams(pattern)))
    while batch := list(islice(names, _PIPELINE_SIZE)):
        pipeline = client.pipeline(atomic=False)
        for name in batch:
            pipeline.stream(name).info()
        for name, outcome in zip(batch, pipeline.execute(raise_errors=False), strict=True):
            if isinstance(outcome, AccessError):  # One forbidden operation fails its whole batch.
                outcome = _get_info_or_error(client, name)
            if not isinstance(outcome, Exception):
                yield name, outcome
            elif not isinstance(outcome, NotFoundError | AccessError):
                raise outcome


def _get_info_or_error(client: "Client", name: str) -> Any:
    from tidelog import CommandError

    try:
        return client.stream(name).info()
    except CommandError as error:
        return error


def require_stream(client: "Client", stream: str) -> "StreamInfo":
    """Return the info of `stream`, or fail with exit status 7 if it does not exist."""
    from tidelog import NotFoundError

    try:
        return client.stream(stream).info()
    except NotFoundError:
        raise CliError(f"there is no stream '{stream}'", ExitCode.NOT_FOUND) from None


@click.command("groups")
@click.argument("stream", required=False)
@click.argument("group", required=False)
@limit_option
@json_option
@with_client
def list_groups(
    client: "Client", stream: str | None, group: str | None, limit: int | None, as_json: bool
) -> None:
    """List consumer groups, or a group's consumers.

    Without STREAM, it lists the groups of all streams. With GROUP, it lists that group's consumers.
    """
    columns: Columns
    if stream is None:
        names = (name for name, info in _describe_streams(client, "*") if info.groups)
    else:
        require_stream(client, stream)
        if group is not None:
            consumers = map(vars, client.stream(stream).group(group).consumers())
            columns = {
                "consumer": "name",
                "pending": "pending",
                "idle": create_duration_column("idle_ms"),
            }
            print_records(consumers, columns, as_json, limit)
            return
        names = (name for name in [stream])
    records: Iterator[Record] = (
        {"stream": name} | vars(info) for name in names for info in client.stream(name).groups()
    )
    columns = {
        "stream": "stream",
        "group": "name",
        "lag": "lag",
        "pending": "pending",
        "consumers": "consumers",
        "last delivered": "last_delivered_id",
    }
    print_records(records, columns, as_json, limit)


@click.command("pending")
@click.argument("stream")
@click.argument("group")
@click.option("--consumer", help="Only this consumer's entries.")
@click.option("--min-idle", type=DURATION, default="0", help="Only entries idle this long.")
@limit_option
@json_option
@with_client
def list_pending(
    client: "Client",
    stream: str,
    group: str,
    consumer: str | None,
    min_idle: int,
    limit: int | None,
    as_json: bool,
) -> None:
    """List a group's unacknowledged entries."""
    entries = client.stream(stream).group(group).pending(consumer=consumer, min_idle_ms=min_idle)
    columns: Columns = {
        "id": "id",
        "consumer": "consumer",
        "idle": create_duration_column("idle_ms"),
        "deliveries": "deliveries",
    }
    print_records(map(vars, entries), columns, as_json, limit)


@click.command("locks")
@click.argument("stream")
@click.argument("group")
@limit_option
@json_option
@with_client
def list_locks(client: "Client", stream: str, group: str, limit: int | None, as_json: bool) -> None:
    """List the locked keys of an ordered group."""
    locked_keys = client.stream(stream).group(group).locked_keys()
    columns: Columns = {name: name for name in ("key", "id", "consumer", "deferred")}
    print_records(map(vars, locked_keys), columns, as_json, limit)


COMMANDS: list[click.Command] = [list_streams, list_groups, list_pending, list_locks]
