"""The backup and restore commands."""

import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import click

from tidelog_node.cli.archive_options import (
    add_store_options,
    build_archive_location,
    is_archive_url,
)
from tidelog_node.cli.connection import with_client
from tidelog_node.cli.errors import CliError, translate_file_errors
from tidelog_node.cli.local_layout import get_node_directory
from tidelog_node.cli.options import DEFAULTS, env_option
from tidelog_node.cli.output import create_progress_bar
from tidelog_node.cli.server_parameters import PATH, SHARD_ID, reject_cluster_directory
from tidelog_node.cli.stream_parameters import TIMESTAMP

if TYPE_CHECKING:
    from tidelog import Client
    from tidelog_node.server.shard_backup import ShardSnapshots
    from tidelog_node.storage.backup_file import BackupReader

BOOTSTRAP_INSTRUCTIONS = """\
Start a node on {directory}, and every other node in its --peers on an empty data directory.
They form a new cluster, which serves requests once all nodes have the data."""
_SHARD_INSTRUCTIONS = """\
For each shard, start a node on its directory, and every other node in its --peers on an empty one.
Give each node --shard, and outside shard 1 also --join with the new peer addresses of shard 1."""


# In place of a file name, it means standard input or output.
PIPE = "-"


@contextmanager
def open_backup(source: str) -> Iterator[tuple[BinaryIO, Path]]:
    """Yield the file that `source` names, or standard input, and its name for messages."""
    if source == PIPE and sys.stdin.isatty():
        raise CliError("standard input is a terminal; redirect it, and give Docker Compose -T")
    name = Path("standard input" if source == PIPE else source)
    with translate_file_errors(name), click.open_file(source, "rb") as file:
        yield cast(BinaryIO, file), name


@contextmanager
def _open_backup_reader(file: BinaryIO, name: Path, activity: str) -> Iterator["BackupReader"]:
    from tidelog_node.storage.backup_file import BackupReader

    with create_progress_bar(counts_bytes=True) as bar:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):
            file = bar.wrap_file(file, status.st_size, description=activity)
        yield BackupReader(file, str(name))


def _read_shard_snapshots(reader: "BackupReader", name: Path) -> "ShardSnapshots | None":
    """Return None for the backup of a cluster without shards."""
    descriptions = reader.description.list_snapshots()
    if not descriptions[0].shard_record:
        return None
    from tidelog_node.server.shard_backup import InconsistentSnapshotsError, ShardSnapshots

    try:
        return ShardSnapshots(descriptions)
    except InconsistentSnapshotsError as error:
        raise CliError(f"{name} is not a backup of a whole cluster: {error}") from None


def _describe_backup(reader: "BackupReader", snapshots: "ShardSnapshots | None") -> str:
    description = reader.description
    backup_time = datetime.fromtimestamp(description.taken_at_ms / 1000, UTC)
    time_text = f"taken {backup_time:%Y-%m-%d %H:%M:%S} UTC"
    if snapshots is None:
        return f"cluster {description.cluster_id} at index {description.index}, {time_text}"
    if len(snapshots.shard_ids) == 1:
        return f"cluster {snapshots.cluster_id} with 1 shard, {time_text}"
    spread_ms = max(shard.taken_at_ms for shard in description.shards) - description.taken_at_ms
    return (
        f"cluster {snapshots.cluster_id} with shards {', '.join(map(str, snapshots.shard_ids))}, "
        f"{time_text}. The shards were captured at different moments, within {spread_ms:,} ms"
    )


def verify_backup(file: BinaryIO, name: Path) -> str:
    """Read the whole backup, and return its description."""
    with _open_backup_reader(file, name, "Verifying") as reader:
        for _ in reader.read_chunks():
            pass
    return _describe_backup(reader, _read_shard_snapshots(reader, name))


@contextmanager
def _replace_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a private temporary file, and rename it to `path` once it is complete and synced."""
    from tidelog_node.storage.files import sync_directory

    descriptor, temporary_path = tempfile.mkstemp(".partial", f".{path.name}.", path.parent)
    try:
        with open(descriptor, "w+b") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary_path, path)
    except BaseException:
        os.unlink(temporary_path)
        raise
    sync_directory(path.parent)


def _check_can_overwrite(path: Path) -> None:
    from tidelog_node.storage.backup_file import MAGIC

    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(MAGIC)) in (MAGIC, b""):
                return
    if path.exists():
        raise CliError(f"{path} exists and is not a backup; choose another name")


@click.command("backup")
@click.argument("destination", metavar="FILE")
@with_client
def create_backup(client: "Client", destination: str) -> None:
    """Back up a running cluster, with all its shards, to FILE, or with - to standard output.

    The backup contains every write acknowledged before it began. An existing backup in FILE is
    replaced only once the new one is complete.
    """
    from tidelog_node.cli.backup_download import download_backup

    if is_archive_url(destination):
        raise CliError("a backup goes to a file or to -; for an archive, use `serve --archive`")
    if destination == PIPE:
        if sys.stdout.isatty():
            raise CliError("standard output is a terminal; redirect it, and give Docker Compose -T")
        download_backup(client, sys.stdout.buffer)
        return
    file = Path(destination)
    with translate_file_errors(file):
        _check_can_overwrite(file)
        with _replace_atomically(file) as temporary_file:
            download_backup(client, temporary_file)
            size_bytes = temporary_file.tell()
            temporary_file.seek(0)
            summary = verify_backup(temporary_file, file)
    click.echo(f"Wrote {file} ({size_bytes:,} bytes): {summary}.")


@click.command("restore")
@click.argument("source")
@env_option(
    "--data",
    type=PATH,
    default=DEFAULTS.data_directory,
    help="The empty data directory to restore to.",
)
@env_option("--shard", "shard_id", type=SHARD_ID, help="Restore only this shard, to --data itself.")
@click.option(
    "--until",
    "until_ms",
    type=TIMESTAMP,
    help="The moment to restore from an archive: ISO 8601 or Unix ms. By default the latest.",
)
@click.option(
    "--cluster",
    "cluster_ids",
    multiple=True,
    metavar="ID",
    help="The cluster to restore, if the archive holds several. Repeatable, for shards.",
)
@add_store_options
def restore_backup(
    source: str,
    data: Path,
    shard_id: int | None,
    until_ms: int | None,
    cluster_ids: tuple[str, ...],
    **store_options: Any,
) -> None:
    """Start a new cluster from SOURCE: a backup file, - for standard input, or an archive's URL.

    This writes the data directory of its first node. The other nodes start on empty directories.
    With shards, it writes one directory for each shard under --data, as `tidelog up` expects them.
    """
    from tidelog_node.server.ownership import find_existing_ancestor, inherit_owner

    reject_cluster_directory(data)
    with translate_file_errors(data):
        ancestor = find_existing_ancestor(data)
    select_directories = partial(_select_directories, shard_id=shard_id, data=data)
    if is_archive_url(source):
        from tidelog_node.cli.archive import restore_archive

        if shard_id is not None and until_ms is None:
            raise click.UsageError("--shard needs --until, so that all shards get the same moment")
        location = build_archive_location(source, store_options)
        shard_ids, paths = restore_archive(
            location, until_ms, cluster_ids, data, select_directories
        )
    elif until_ms is not None or cluster_ids:
        raise click.UsageError("--until and --cluster need the URL of an archive, not a file")
    else:
        shard_ids, paths = _restore_file(source, data, select_directories)
    with translate_file_errors(data):
        inherit_owner(ancestor, paths.values())
    if data.stat().st_uid == 0:
        click.echo(f"If the node does not run as root, first run `chown -R USER: {data}`.")
    if not shard_ids:
        click.echo(BOOTSTRAP_INSTRUCTIONS.format(directory=data))
        return
    for index, path in paths.items():
        click.echo(f"  Shard {shard_ids[index]}: {path}")
    if shard_id is not None and len(shard_ids) > 1:
        origin = "file" if until_ms is None else "archive and --until"
        click.echo(f"Restore every other shard from this same {origin}.")
    click.echo(_SHARD_INSTRUCTIONS)
    if shard_id is None:
        click.echo(f"To run the cluster on this machine: tidelog up --data {data}")


def _restore_file(
    source: str, data: Path, select_directories: Callable[[list[int]], dict[int, Path]]
) -> tuple[list[int], dict[int, Path]]:
    """Return the IDs of the shards, and the restored directories by index into that list."""
    from tidelog_node.server.offline import restore_directories

    with (
        open_backup(source) as (file, name),
        _open_backup_reader(file, name, "Restoring") as reader,
        translate_file_errors(data),
    ):
        snapshots = _read_shard_snapshots(reader, name)
        shard_ids = snapshots.shard_ids if snapshots else []
        paths = select_directories(shard_ids)
        restore_directories(reader, paths, snapshots.build_restored_map() if snapshots else None)
    click.echo(f"Restored {_describe_backup(reader, snapshots)}.")
    return shard_ids, paths


def _select_directories(shard_ids: list[int], shard_id: int | None, data: Path) -> dict[int, Path]:
    """Return the directory of each snapshot to restore, by its index in the backup."""
    if shard_id is not None:
        if shard_id not in shard_ids:
            contents = f"shards {', '.join(map(str, shard_ids))}" if shard_ids else "no shards"
            raise CliError(f"--shard {shard_id} is not in the backup, which has {contents}")
        return {shard_ids.index(shard_id): data}
    if not shard_ids:
        return {0: data}
    if os.path.exists(data / "identity"):
        raise CliError(f"{data} holds a node's data already; restore into an empty directory")
    return {index: get_node_directory(data, id, 1) for index, id in enumerate(shard_ids)}


COMMANDS: list[click.Command] = [create_backup, restore_backup]
