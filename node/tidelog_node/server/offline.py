"""Checks, recovers and restores the data directory of a stopped node."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from random import Random

from msgspec.structs import replace

from tidelog_node.cluster.data_directory import (
    IDENTITY_FILE,
    STATE_DIRECTORY,
    Identity,
    generate_replica_id,
    read_applied_state,
    read_identity,
    write_checkpoint_now,
    write_identity,
)
from tidelog_node.cluster.directory_lock import DirectoryLock
from tidelog_node.errors import CorruptionError, StartError
from tidelog_node.keyspace.events import EventBus
from tidelog_node.raft.entries import Entry
from tidelog_node.replication.applier import Applier
from tidelog_node.server.entry_description import describe_entry, has_commands
from tidelog_node.server.ownership import check_owner
from tidelog_node.server.replay import Replayer, read_replay_position
from tidelog_node.server.shard_backup import install_shard_map
from tidelog_node.settings import Settings
from tidelog_node.sharding.records import ShardMap
from tidelog_node.state_machine.machine import CommandStateMachine
from tidelog_node.storage.backup_file import BackupReader
from tidelog_node.storage.snapshot import install_snapshots
from tidelog_node.storage.store import Store
from tidelog_node.wal.disk import LocalDisk
from tidelog_node.wal.recovery import LogScanner, verify_log


def check_directory(path: Path) -> str:
    """Verify all data that the node would rely on, and return a summary. Raises CorruptionError."""
    with _open_directory(path) as (identity, store):
        store.verify()
        state = f"state at index {store.applied_index}"
        if identity.is_restored:
            return f"restored for a new cluster: {state}"
        disk = LocalDisk(path)
        log = verify_log(disk, read_applied_state(store, identity).get_snapshot_metadata())
        cluster = (
            f"cluster {identity.initial_config.compute_cluster_id()}"
            if identity.initial_config
            else "no cluster"
        )
        summary = f"node {identity.node_id} of {cluster}: {state}; log at {log}"
        if identity.old_copy_evidence is not None:
            raise CorruptionError(
                str(path), f"it is an old copy, as {identity.old_copy_evidence} ({summary})"
            )
        position = read_replay_position(disk)
        if position is not None and position.entry_index > store.applied_index:
            return f"{summary}.\nThe last recovery stopped at {position.describe_failure()}"
        if identity.is_recovering:
            return f"{summary}.\nThe last recovery did not finish; run `tidelog recover` again"
        return summary


def describe_log_entry(path: Path, index: int) -> str:
    with _open_directory(path) as (identity, store):
        if identity.is_restored:
            raise StartError(f"{path} is restored for a new cluster, and has no log")
        with closing(
            LogScanner(LocalDisk(path), read_applied_state(store, identity).get_snapshot_metadata())
        ) as log:
            log.scan_all()
            return describe_entry(_read_entry(log, index))


def recover_directory(
    path: Path, skipped_indexes: Collection[int] = (), skipped_timer_ids: Collection[str] = ()
) -> list[str]:
    """Prepare a surviving node to bootstrap a new cluster. Return descriptions of what was skipped.

    Its whole log is applied, since any entry in it may have been acknowledged.
    """
    check_owner(path)
    with _open_directory(path) as (identity, store):
        if identity.is_restored:
            if skipped_indexes or skipped_timer_ids:
                raise StartError(f"{path} is recovered already, and has no log entry to skip")
            return []
        if identity.initial_config is None:
            raise StartError(f"{path} never belonged to a cluster, so it has nothing to recover")
        store.verify()
        disk, applied_state = LocalDisk(path), read_applied_state(store, identity)
        machine = CommandStateMachine(store, EventBus(), Settings.segment_bytes)

        def write_checkpoint() -> None:
            # The checkpoint may include uncommitted entries, so from here on the directory must not
            # start as its old replica. A failure before this point leaves it unchanged.
            version = max(identity.cluster_version, machine.state.execution.cluster_version)
            write_identity(disk, replace(identity, is_recovering=True, cluster_version=version))
            write_checkpoint_now(machine, applied_state)

        with closing(LogScanner(disk, applied_state.get_snapshot_metadata())) as log:
            log.scan(history_bytes=0)
            # An interrupted recovery may have checkpointed beyond an entry that it skipped.
            report = [
                _describe_skipped_entry(log, index, applied_state.index)
                for index in sorted(set(skipped_indexes))
                if not (identity.is_recovering and 0 < index <= applied_state.index)
            ]
            applier = Applier(machine, applied_state, None)
            with closing(
                Replayer(disk, applier, machine.state.timers, skipped_indexes, skipped_timer_ids)
            ) as replayer:
                for entry in log.read_entries(applied_state.index + 1):
                    replayer.apply_entry(entry)
                    if machine.get_dirty_bytes() >= Settings.checkpoint_bytes:
                        write_checkpoint()
        write_checkpoint()
        mark_as_restored(path, machine.state.execution.cluster_version)
        replayer.remove_position()
        return report + [f"Dropped {timer}." for timer in replayer.dropped_timers.values()]


def restore_directories(
    reader: BackupReader, paths: dict[int, Path], shard_map: ShardMap | None
) -> None:
    """Restore snapshots of `reader` to `paths`, whose keys are their indexes in the backup.

    Nothing is installed unless the whole backup is valid. `shard_map` is None without shards.
    """
    with ExitStack() as stack:
        for path in paths.values():
            stack.enter_context(closing(lock_empty_directory(path)))
        directories = {index: path / STATE_DIRECTORY for index, path in paths.items()}
        install_snapshots(directories, reader.read_indexed_chunks())
        for path in paths.values():
            if shard_map is not None:
                install_shard_map(path / STATE_DIRECTORY, shard_map)
            mark_as_restored(path, reader.version)


def lock_empty_directory(path: Path) -> DirectoryLock:
    lock = DirectoryLock(path, create=True)
    if (path / IDENTITY_FILE).exists() or (path / STATE_DIRECTORY).exists():
        lock.close()
        raise StartError(f"{path} holds a node's data already; restore into an empty directory")
    return lock


def shrink_directory(path: Path) -> tuple[int, int]:
    """Rewrite the data file without its free pages. Return its size before and after."""
    check_owner(path)
    with _open_directory(path) as (identity, store):

        def read_and_close_store() -> Iterator[tuple[int, bytes]]:
            with closing(store), closing(store.export_snapshot()) as reader:
                while chunk := reader.read_chunk():
                    yield 0, chunk

        old_bytes = store.get_file_bytes()
        machine = CommandStateMachine(store, EventBus(), Settings.segment_bytes)
        while machine.has_garbage():
            write_checkpoint_now(machine, read_applied_state(store, identity))
        install_snapshots({0: path / STATE_DIRECTORY}, read_and_close_store())
        with closing(Store.open(path / STATE_DIRECTORY)) as new_store:
            return old_bytes, new_store.get_file_bytes()


@contextmanager
def _open_directory(path: Path) -> Iterator[tuple[Identity, Store]]:
    with closing(DirectoryLock(path)):
        if not any(path.iterdir()):
            raise StartError(f"{path} is empty")
        identity = read_identity(LocalDisk(path))
        with closing(Store.open(path / STATE_DIRECTORY)) as store:
            yield identity, store


def _read_entry(log: LogScanner, index: int) -> Entry:
    entry = next(log.read_entries(index), None)
    if entry is None:
        raise StartError(f"entry {index} is not in the log, which holds {log.describe_range()}")
    return entry


def _describe_skipped_entry(log: LogScanner, index: int, applied_index: int) -> str:
    """Raises StartError unless the entry at `index` can be skipped."""
    if index <= applied_index:
        raise StartError(f"entry {index} is applied already: the state is at index {applied_index}")
    entry = _read_entry(log, index)
    if not has_commands(entry):
        raise StartError(
            f"entry {index} holds no commands to skip. Run `tidelog recover` without "
            f"`--skip-entry {index}`: if a timer fails there, the error names it"
        )
    return f"Skipped: {describe_entry(entry)}"


def mark_as_restored(path: Path, cluster_version: int) -> None:
    identity = Identity(
        generate_replica_id(Random()), 0, is_restored=True, cluster_version=cluster_version
    )
    write_identity(LocalDisk(path), identity)
