"""Copies a backup from a running cluster: its only snapshot, or one of each shard."""

import io
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, BinaryIO, Final, cast

from tidelog import Client, NotFoundError, TidelogError
from tidelog.v1.admin_pb2 import BackupRequest, BackupResponse
from tidelog_node.cli.connection import translate_error
from tidelog_node.cli.errors import CliError, ExitCode
from tidelog_node.cli.output import create_progress_bar
from tidelog_node.sharding.records import STANDBY
from tidelog_node.storage.backup_file import BackupReader, merge_backups

# How long to take new snapshots while moves make them inconsistent.
_RETRY_TIMEOUT_SECONDS: Final = 60.0
_RETRY_INTERVAL_SECONDS: Final = 0.2


class _BackupStream(io.RawIOBase):
    """One Backup call, as a file. `shard_id` is None without shards."""

    def __init__(self, client: Client, shard_id: int | None) -> None:
        self.estimated_bytes = 0
        self._shard_id = shard_id
        self._responses = client.call_stream(
            "Admin/Backup", BackupRequest(), BackupResponse, shard_id=shard_id
        )
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(self.receive_data())
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def receive_data(self) -> bytes:
        """Return the data of the next response, or b"" at the end."""
        try:
            response = next(self._responses, BackupResponse())
        except TidelogError as error:
            if self._shard_id is None or isinstance(error, NotFoundError):
                raise
            raise translate_error(error, f"Shard {self._shard_id} was not backed up") from None
        self.estimated_bytes = max(self.estimated_bytes, response.estimated_bytes)
        return response.data

    def close(self) -> None:
        cast(Generator[BackupResponse], self._responses).close()  # This cancels the call.
        super().close()


def download_backup(client: Client, file: BinaryIO) -> None:
    with create_progress_bar(counts_bytes=True) as bar, ExitStack() as stack:
        task = bar.add_task("Copying", total=None)
        if client.status().shard_id:
            streams, parts = _open_all_shards(client, stack)
        else:
            streams = [stack.enter_context(_BackupStream(client, None))]
            parts = iter(streams[0].receive_data, b"")
        written_bytes = 0
        for part in parts:
            written_bytes += file.write(part)
            estimated_bytes = sum(stream.estimated_bytes for stream in streams)
            bar.update(task, completed=written_bytes, total=max(written_bytes, estimated_bytes))


def _open_all_shards(
    client: Client, stack: ExitStack
) -> tuple[list[_BackupStream], Iterator[bytes]]:
    """Return streams, which `stack` closes, in which each slot is served by exactly one shard.

    The first frame of each stream shows that, so a retry costs no transfer.
    """
    from tidelog_node.server.shard_backup import InconsistentSnapshotsError, ShardSnapshots

    deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
    while True:
        shards = [shard for shard in client.status().shards if shard.state != STANDBY]
        streams = [stack.enter_context(_BackupStream(client, shard.shard_id)) for shard in shards]
        try:
            # Concurrently, so that the snapshots are close in time.
            with ThreadPoolExecutor(max(1, len(streams))) as pool:
                readers = list(pool.map(_read_description, streams))
            snapshots = ShardSnapshots([reader.description for reader in readers])
            return streams, merge_backups(readers, snapshots.cluster_id)
        except (InconsistentSnapshotsError, NotFoundError) as error:
            if time.monotonic() > deadline:
                raise CliError(
                    f"no consistent backup within {_RETRY_TIMEOUT_SECONDS:g} s ({error}); "
                    "see `tidelog shards list` for a move that is stuck",
                    ExitCode.UNAVAILABLE,
                ) from None
        stack.close()
        time.sleep(_RETRY_INTERVAL_SECONDS)


def _read_description(stream: _BackupStream) -> BackupReader:
    return BackupReader(io.BufferedReader(stream), "the backup of a shard")
