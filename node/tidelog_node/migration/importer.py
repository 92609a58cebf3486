"""Runs an import: lists the source's keys, has them copied, and reports outcomes."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, compress

from redis.exceptions import NoPermissionError

from tidelog_node.limits import DATABASE_COUNT
from tidelog_node.migration.batching import run_batched
from tidelog_node.migration.connection import (
    KeyRejectedError,
    RedisConnection,
    ServerError,
    UnreachableError,
)
from tidelog_node.migration.key_reader import LENGTH_COMMANDS, KeyChangedError
from tidelog_node.migration.key_writer import ChangeExecutor, KeyWriter, Origin
from tidelog_node.migration.results import MISSING_LENGTH, ImportOutcome, ImportResult
from tidelog_node.migration.shard_copier import ListedKey, ProgressTracker, ShardCopier
from tidelog_node.migration.source import Source, scan_all_keys
from tidelog_node.migration.target import Target
from tidelog_node.protocol.glob import Glob
from tidelog_node.versions import VERSION_2

_DB_OUT_OF_RANGE_REASON = f"Tidelog's last database is {DATABASE_COUNT - 1}; name another in --to"
_SHARDED_DB_REASON = (
    "a sharded Tidelog has only db 0; name the source's database in its URL, and end --to in /0"
)
_AMBIGUOUS_DB_REASON = (
    "--to names one database, which takes db 0; name the source's database in its URL"
)
_NO_PERMISSION_REASON = "the source's user has no permission to read it"


class Migration:
    """One import run. The constructor checks both servers and lists the keys, read-only."""

    def __init__(
        self,
        source: RedisConnection,
        target: RedisConnection,
        pattern: bytes,
        type_names: Sequence[str] = ("stream",),
    ) -> None:
        self._target = _open_target(target, type_names)
        if source.address == target.address:
            raise ServerError("the source and the target are the same server")
        self._source = Source(source)
        self._source_db = source.url_db
        self._target_db = target.url_db
        self._pattern = pattern
        self._type_names = type_names
        # By database and key. Results are withheld until the source has passed its final check.
        self._results: dict[int, dict[bytes, ImportResult]] = {}
        # By database, shard and key.
        self._listed_keys: dict[int, dict[RedisConnection, dict[bytes, ListedKey]]] = {}
        with closing(self._source):
            self._source.check_consistency()
            # By database: the number of keys excluded because the URL selects another database.
            self.excluded_key_counts = {
                db: key_count
                for db, key_count in sorted(self._source.count_keys().items())
                if self._source_db not in (None, db)
            }
            for db in self._find_databases():
                self._results[db] = {}
                self._listed_keys[db] = {
                    shard: self._list_keys(shard, db) for shard in self._source.shards
                }
        self.total_entries = sum(
            listed_key.count_entries()
            for shards in self._listed_keys.values()
            for listed_keys in shards.values()
            for listed_key in listed_keys.values()
        )

    def run(
        self, quick: bool, prune: bool, on_progress: Callable[[int], None]
    ) -> Generator[ImportResult]:
        """Copy the keys, and yield a result for each key.

        `on_progress` is called, from any thread, with the completed part of `total_entries`.
        """
        with closing(self._source), closing(self._target):
            # The server may close a connection that is idle during a long copy.
            self._target.close()
            progress = ProgressTracker(on_progress)
            for db, shards in self._listed_keys.items():
                target_db, origin = self._get_target_db(db), self._source.get_origin(db)
                for shard, listed_keys in shards.items():
                    copier = ShardCopier(listed_keys, db, target_db, origin, quick, progress)
                    for result in copier.run(shard, self._target):
                        self._results[db][result.key] = result
            self._source.check_consistency()
            databases = self._find_databases()
            for db in databases:
                yield from self._rescan_database(db)
            self._source.check_consistency()
            for _, results in sorted(self._results.items()):
                yield from (results[key] for key in sorted(results))
            for db in databases:
                if not self._get_rejection_reason(db):
                    yield from self._find_orphans(db, prune)

    def _find_databases(self) -> list[int]:
        """Return the source databases that have keys, or may have copies in the target."""
        if self._source_db is not None:
            return [self._source_db]
        databases = {*self._source.count_keys(), *self._results}
        if self._target_db is not None:
            return sorted({0, *databases})
        # A database that the source has emptied may still have copies, if the source has it at all.
        for name in self._target.seed_connection.read_info("keyspace"):
            db = int(name.removeprefix("db"))
            try:
                self._source.shards[0].select(db)
            except UnreachableError:
                raise
            except ServerError:
                continue
            databases.add(db)
        return sorted(databases)

    def _get_target_db(self, db: int) -> int:
        return db if self._target_db is None else self._target_db

    def _get_rejection_reason(self, db: int) -> str:
        """Return why the keys of source database `db` cannot be imported, or ""."""
        if self._source_db is None and self._target_db is not None and db != 0:
            return _AMBIGUOUS_DB_REASON
        if self._target.is_sharded and self._get_target_db(db) != 0:
            return _SHARDED_DB_REASON
        return _DB_OUT_OF_RANGE_REASON if self._get_target_db(db) >= DATABASE_COUNT else ""

    def _list_keys(self, shard: RedisConnection, db: int) -> dict[bytes, ListedKey]:
        """Return the keys to copy, and record the others of the same types as rejected."""
        shard.select(db)
        db_reason = self._get_rejection_reason(db)
        listed_keys: dict[bytes, ListedKey] = {}
        for type_name, keys in self._scan_types(shard):
            replies = shard.run_pipeline([(LENGTH_COMMANDS[type_name], key) for key in keys])
            for key, reply in zip(keys, replies, strict=True):
                is_denied = isinstance(reply, NoPermissionError)
                if reason := _NO_PERMISSION_REASON if is_denied else db_reason:
                    self._results[db][key] = ImportResult(
                        db, key, type_name, ImportOutcome.REJECTED, reason
                    )
                else:
                    listed_keys[key] = ListedKey(type_name, reply if isinstance(reply, int) else 0)
        return listed_keys

    def _scan_types(self, connection: RedisConnection) -> Iterator[tuple[str, list[bytes]]]:
        """Yield the matching keys in pages, each with the type of its keys."""
        for type_name in self._type_names:
            for keys in connection.scan_type(self._pattern, type_name):
                yield type_name, keys

    def _rescan_database(self, db: int) -> Iterator[ImportResult]:
        """Yield the keys of other types, and record the keys that changed as behind."""
        results = self._results.setdefault(db, {})
        glob = Glob(self._pattern)
        # By key: the reply of its length command.
        lengths: dict[bytes, object] = {}
        for shard in self._source.shards:
            for scanned_keys in scan_all_keys(shard, db):
                keys = [key for key in scanned_keys if key in results or glob.matches(key)]
                commands = [(_get_rescan_command(results.get(key)), key) for key in keys]
                for key, reply in zip(keys, shard.run_pipeline(commands), strict=True):
                    if key in results:
                        lengths[key] = reply
                    elif isinstance(reply, NoPermissionError):
                        reason = f"skipped: {_NO_PERMISSION_REASON}"
                        yield ImportResult(db, key, None, ImportOutcome.SKIPPED, reason)
                    elif (type_name := shard.check_reply(reply).decode()) in self._type_names:
                        results[key] = ImportResult(db, key, type_name, ImportOutcome.BEHIND)
                    elif type_name != "none":
                        reason = f"skipped: its type is {type_name}"
                        yield ImportResult(db, key, type_name, ImportOutcome.SKIPPED, reason)
        for key, result in results.items():
            is_identical = result.outcome is ImportOutcome.IDENTICAL
            if is_identical and not result.stats.matches_length(lengths.get(key, MISSING_LENGTH)):
                results[key] = replace(result, outcome=ImportOutcome.BEHIND)

    def _find_orphans(self, db: int, prune: bool) -> Iterator[ImportResult]:
        """Yield the unused copies of keys that the source no longer has."""
        for shard in self._source.shards:
            shard.select(db)
        self._target.select(self._get_target_db(db))
        executor, origin = ChangeExecutor(self._target), self._source.get_origin(db)
        outcome = ImportOutcome.PRUNED if prune else ImportOutcome.ORPHANED
        # A key that moves between two shards may be listed by both.
        seen_keys: set[bytes] = set()
        pages = chain.from_iterable(map(self._scan_types, self._target.list_shards()))
        for type_name, scanned_keys in pages:
            keys = sorted({key for key in scanned_keys if key not in self._results[db]} - seen_keys)
            orphan_flags = run_batched([self._is_orphan(executor, key, origin) for key in keys])
            keys = list(compress(keys, orphan_flags))
            seen_keys.update(keys)
            if keys:
                # A key counts as deleted only if its server held all its data when it replied.
                self._source.check_consistency()
            if prune:
                deleted_flags = run_batched([_delete_copy(executor, key, origin) for key in keys])
                keys = list(compress(keys, deleted_flags))
            yield from (ImportResult(db, key, type_name, outcome) for key in keys)

    async def _is_orphan(self, executor: ChangeExecutor, key: bytes, origin: Origin) -> bool:
        try:
            if not await KeyWriter(executor, key, origin).has_copy():
                return False
        except KeyRejectedError:
            return False
        shard = self._source.get_shard(key)
        reply = await shard.call_batched("TYPE", key)
        if isinstance(reply, NoPermissionError):
            return False
        return shard.check_reply(reply).decode() not in self._type_names


def _open_target(target: RedisConnection, type_names: Sequence[str]) -> Target:
    """Raises ServerError unless `target` is a Tidelog that can store keys of `type_names`."""
    server_info = target.read_info("server")
    if "tidelog_version" not in server_info:
        raise ServerError(f"the target at {target.address} is not Tidelog; set --to")
    if set(type_names) != {"stream"}:
        cluster_version = int(target.read_info("raft").get("cluster_version", 1))
        if cluster_version < VERSION_2:
            raise ServerError(
                f"{target.name} is at cluster version {cluster_version}, and types other than "
                f"stream need {VERSION_2}; upgrade every node first"
            )
    return Target(target, is_sharded=server_info.get("redis_mode") == "cluster")


def _get_rescan_command(result: ImportResult | None) -> str:
    if result is None or result.type_name is None:
        return "TYPE"
    return LENGTH_COMMANDS[result.type_name]


async def _delete_copy(executor: ChangeExecutor, key: bytes, origin: Origin) -> bool:
    try:
        await KeyWriter(executor, key, origin).delete()
    except (KeyRejectedError, KeyChangedError):
        return False
    return True
