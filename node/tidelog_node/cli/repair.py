"""The repair commands: check and recover."""

from pathlib import Path
from typing import Any

import click

from tidelog_node.cli.archive_options import (
    add_store_options,
    build_archive_location,
    is_archive_url,
)
from tidelog_node.cli.backup import BOOTSTRAP_INSTRUCTIONS, PIPE, open_backup, verify_backup
from tidelog_node.cli.errors import translate_file_errors
from tidelog_node.cli.output import show_spinner
from tidelog_node.cli.server_parameters import reject_cluster_directory

_RECOVERY_WARNING = """\
This bootstraps a new cluster from {directory} alone. Use it only if a majority of the nodes is
permanently lost, or if every node stops on the same log entry.

  - Writes that the lost nodes acknowledged, but that never reached this node, are lost. Entries
    may be missing, and delivered or acknowledged ones may be delivered again.
  - Writes that reached this node but were never acknowledged take effect.
  - The old members cannot rejoin with their data. Keep them stopped, or there will be two clusters.

If several nodes survive, choose the one with the latest log: `tidelog check` shows it.
"""


@click.command("check")
@click.argument("source")
@click.option("--entry", type=int, metavar="INDEX", help="Only show this entry of the Raft log.")
@add_store_options
def check_data(source: str, entry: int | None, **store_options: Any) -> None:
    """Verify a stopped node's data directory, a backup or an archive.

    SOURCE is a path, - for standard input, or an archive's URL. Exits with status 3 if it finds
    corruption.
    """
    if is_archive_url(source):
        from tidelog_node.cli.archive import check_archive

        if entry is not None:
            raise click.UsageError("--entry needs a data directory, not an archive")
        check_archive(build_archive_location(source, store_options))
        return
    path = Path(source)
    with translate_file_errors(path):
        if entry is not None:
            click.echo(_describe_log_entry(path, entry))
            return
        if source == PIPE or path.is_file():
            with open_backup(source) as (file, path):
                summary = f"a backup of {verify_backup(file, path)}"
        else:
            summary = _check_directory(path)
    click.echo(f"{path} is valid: {summary}.")


def _describe_log_entry(path: Path, index: int) -> str:
    from tidelog_node.server.offline import describe_log_entry

    reject_cluster_directory(path)
    return describe_log_entry(path, index)


def _check_directory(path: Path) -> str:
    from tidelog_node.server.offline import check_directory

    reject_cluster_directory(path)
    with show_spinner("Verifying"):
        return check_directory(path)


@click.command("recover")
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--yes", is_flag=True, help="Accept the possible data loss without a prompt.")
@click.option(
    "--skip-entry",
    "skipped_indexes",
    type=int,
    multiple=True,
    metavar="INDEX",
    help="Drop the commands of a log entry that cannot be applied. Repeatable.",
)
@click.option(
    "--skip-timer",
    "skipped_timer_ids",
    multiple=True,
    metavar="ID",
    help="Drop a timer that cannot be fired. Repeatable.",
)
def recover_cluster(
    directory: Path, yes: bool, skipped_indexes: tuple[int, ...], skipped_timer_ids: tuple[str, ...]
) -> None:
    """Recover from a lost majority or a failing log entry.

    DIRECTORY is the data directory of one stopped surviving node. Acknowledged writes that never
    reached that node are lost.
    """
    from tidelog_node.server.offline import recover_directory

    reject_cluster_directory(directory)
    click.echo(_RECOVERY_WARNING.format(directory=directory))
    with translate_file_errors(directory):
        if not yes:
            click.confirm("Continue?", abort=True)
        with show_spinner("Recovering"):
            report = recover_directory(directory, skipped_indexes, skipped_timer_ids)
    for description in report:
        click.echo(description)
    click.echo(f"Recovered.\n{BOOTSTRAP_INSTRUCTIONS.format(directory=directory)}")


COMMANDS: list[click.Command] = [check_data, recover_cluster]
