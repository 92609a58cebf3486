"""What `tidelog check` and `tidelog restore` do with the URL of an archive."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from tidelog_node.archive.errors import ObjectStoreError
from tidelog_node.archive.object_store import ObjectStore
from tidelog_node.archive.timeline import format_time
from tidelog_node.archive.verification import verify_archive
from tidelog_node.cli.errors import CliError, ExitCode, translate_file_errors
from tidelog_node.cli.output import show_spinner
from tidelog_node.cli.stream_parameters import format_duration
from tidelog_node.server.archive_restore import ArchiveRestore
from tidelog_node.settings import ArchiveLocation


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    with translate_file_errors(path):
        try:
            yield
        except ObjectStoreError as error:
            advice = "Check the URL, --archive-endpoint, --archive-region and the credentials"
            raise CliError(f"{error}. {advice}", ExitCode.UNAVAILABLE) from None


def check_archive(location: ArchiveLocation) -> None:
    with _translate_errors(Path(location.url)):
        with show_spinner("Verifying"):
            report = asyncio.run(verify_archive(ObjectStore(location)))
        for line in report.lines:
            click.echo(line)
        if problems := [*report.damage, *report.omissions]:
            for problem in problems[1:]:
                click.echo(f"Error: {problem}", err=True)
            raise problems[0]
    click.echo(f"{location.url} is valid.")


def restore_archive(
    location: ArchiveLocation,
    until_ms: int | None,
    cluster_ids: Collection[str],
    data: Path,
    select_directories: Callable[[list[int]], dict[int, Path]],
) -> tuple[list[int], dict[int, Path]]:
    """Return the IDs of the shards, and the restored directories by index into that list."""
    with _translate_errors(data), show_spinner("Restoring"):
        restore = ArchiveRestore(ObjectStore(location), cluster_ids, _print_warning)
        result = asyncio.run(restore.run(until_ms, data, select_directories))
    click.echo(f"Restored {result.description} as of {format_time(result.until_ms)}.")
    if until_ms is None:
        age = format_duration(max(1, round(time.time() - result.until_ms / 1000)) * 1000)
        click.echo(f"The archive ends there, {age} ago. It has no write from after that time.")
    return result.shard_ids, result.paths


def _print_warning(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)
