"""Restores a cluster, with all its shards, from an archive to a point in time."""

import shutil
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Final, NamedTuple

from tidelog_node.archive.catalog import GroupCatalog, load_catalogs, select_catalog
from tidelog_node.archive.errors import ArchiveError
from tidelog_node.archive.object_store import ObjectStore
from tidelog_node.archive.replay import GroupReplay
from tidelog_node.archive.shard_cut import align_shards
from tidelog_node.archive.verification import build_missing_shard_error
from tidelog_node.cluster.data_directory import STATE_DIRECTORY
from tidelog_node.server.offline import lock_empty_directory, mark_as_restored
from tidelog_node.server.shard_backup import ShardSnapshots, install_shard_map
from tidelog_node.sharding.records import FIRST_SHARD_ID, NO_SHARD_ID, encode_record
from tidelog_node.storage.backup_file import BackupDescription
from tidelog_node.storage.files import sync_directory

# The stores are built here, so that a restore that fails leaves no node's data.
_STAGING_DIRECTORY: Final = "restoring"


class RestoreResult(NamedTuple):
    """`shard_ids` is empty without shards. The keys of `paths` are indexes into it."""

    description: str
    until_ms: int
    shard_ids: list[int]
    paths: dict[int, Path]


class ArchiveRestore:
    """`cluster_ids` selects among groups that the time alone does not distinguish."""

    def __init__(
        self, store: ObjectStore, cluster_ids: Collection[str], warn: Callable[[str], None]
    ) -> None:
        self._store = store
        self._cluster_ids = cluster_ids
        self._warn = warn
        self._catalogs: list[GroupCatalog] = []

    async def run(
        self,
        until_ms: int | None,
        data: Path,
        select_directories: Callable[[list[int]], dict[int, Path]],
    ) -> RestoreResult:
        """Restore the state at the Unix time `until_ms`, or at the end of the archive."""
        catalog = await self._select_first_group(until_ms)
        time_ms = await self._find_end_ms(catalog) if until_ms is None else until_ms
        with ExitStack() as stack:
            stack.enter_context(closing(lock_empty_directory(data)))
            staging = data / _STAGING_DIRECTORY
            shutil.rmtree(staging, ignore_errors=True)
            stack.callback(shutil.rmtree, staging, ignore_errors=True)
            replays = await self._replay_groups(catalog, time_ms, staging, stack)
            shard_ids = [shard_id for shard_id in replays if shard_id != NO_SHARD_ID]
            paths = select_directories(shard_ids)
            for path in set(paths.values()) - {data}:
                stack.enter_context(closing(lock_empty_directory(path)))
            _install_replays(list(replays.values()), paths, time_ms)
        description = f"cluster {catalog.group.cluster_id}"
        if shard_ids:
            description += f" with shards {', '.join(map(str, shard_ids))}"
        else:
            description += f" at index {replays[NO_SHARD_ID].applied_state.index}"
        return RestoreResult(description, time_ms, shard_ids, paths)

    async def _replay_groups(
        self, first_catalog: GroupCatalog, until_ms: int, staging: Path, stack: ExitStack
    ) -> dict[int, GroupReplay]:
        """Return the replays, which `stack` closes, by shard ID."""

        async def replay_group(catalog: GroupCatalog) -> GroupReplay:
            if catalog.head_error is not None:
                self._warn(f"{catalog.head_error}; using the copy in the last snapshot")
            directory = staging / catalog.group.cluster_id
            replay = await GroupReplay.restore(catalog, until_ms, directory, self._warn)
            return stack.enter_context(closing(replay))

        async def replay_shard(shard_id: int, token: str) -> GroupReplay:
            catalog = await self._select_shard(first_catalog, shard_id, token, until_ms)
            return await replay_group(catalog)

        first = await replay_group(first_catalog)
        if first.shard_state is None:
            return {NO_SHARD_ID: first}
        replays = await align_shards(first, replay_shard)
        for shard_id, replay in replays.items():
            excess_ms = replay.applied_state.time_ms - replay.catalog.timeline.to_log_ms(until_ms)
            if excess_ms > 0:
                self._warn(f"shard {shard_id} includes {excess_ms:,} ms more, to complete a move")
        return replays

    async def _select_first_group(self, until_ms: int | None) -> GroupCatalog:
        """Return shard 1, or the only group of a cluster without shards."""
        self._catalogs, errors = await load_catalogs(self._store)
        known_ids = [catalog.group.cluster_id for catalog in self._catalogs]
        for cluster_id in self._cluster_ids:
            if cluster_id not in known_ids:
                raise ArchiveError(
                    f"--cluster {cluster_id} is not in the archive, which has "
                    f"{', '.join(known_ids)}"
                )
        if errors and not self._cluster_ids:
            raise ArchiveError(f"{errors[0]}; select one of {', '.join(known_ids)} with --cluster")
        candidates = [item for item in self._catalogs if item.head.shard_id <= FIRST_SHARD_ID]
        if not candidates:
            raise build_missing_shard_error(FIRST_SHARD_ID)
        return await select_catalog(candidates, until_ms, self._cluster_ids)

    async def _select_shard(
        self, first: GroupCatalog, shard_id: int, token: str, until_ms: int | None
    ) -> GroupCatalog:
        # A shard's first head, of which its first snapshot has a copy, may predate its map.
        candidates = [
            catalog
            for catalog in self._catalogs
            if catalog.head.shard_token == token
            and catalog.head.sharded_cluster_id in (first.head.sharded_cluster_id, "")
        ]
        if not candidates:
            raise build_missing_shard_error(shard_id)
        return await select_catalog(candidates, until_ms, self._cluster_ids)

    async def _find_end_ms(self, first: GroupCatalog) -> int:
        """Return the last Unix time that the archives of all shards reach."""
        catalogs = [first] + [
            await self._select_shard(first, shard_id, token, None)
            for shard_id, token in first.head.active_shards.items()
            if shard_id != FIRST_SHARD_ID
        ]
        for catalog in catalogs:
            if catalog.head_error is not None:
                raise ArchiveError(
                    f"{catalog.head_error}, so the end of the archive is unknown; "
                    f"it reaches at least --until {catalog.format_log_time(catalog.head.log_ms)}"
                )
        return min(catalog.end_unix_ms for catalog in catalogs)


def _install_replays(replays: list[GroupReplay], paths: dict[int, Path], until_ms: int) -> None:
    descriptions = [
        BackupDescription(
            replay.catalog.group.cluster_id,
            replay.applied_state.index,
            until_ms,
            encode_record(replay.shard_state),
        )
        for replay in replays
        if replay.shard_state is not None
    ]
    shard_map = ShardSnapshots(descriptions).build_restored_map() if descriptions else None
    for index in paths:
        replays[index].write_checkpoint()
        replays[index].close()
        if shard_map is not None:
            install_shard_map(replays[index].directory, shard_map)
    for index, path in paths.items():
        replays[index].directory.rename(path / STATE_DIRECTORY)
        sync_directory(path)
        mark_as_restored(path, replays[index].machine.get_cluster_version())
