"""Copies the keys of one database of one shard, in parallel batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from queue import LifoQueue
from threading import Lock
from typing import NamedTuple

from tidelog_node.migration.batching import run_batched, split_by_weight
from tidelog_node.migration.collection_copiers import HashCopier, SetCopier, SortedSetCopier
from tidelog_node.migration.connection import KeyRejectedError, RedisConnection
from tidelog_node.migration.key_reader import PAGE_BYTES
from tidelog_node.migration.key_writer import ChangeExecutor, Origin
from tidelog_node.migration.results import ImportOutcome, ImportResult
from tidelog_node.migration.sequence_copiers import (
    STRING_BYTES_PER_ENTRY,
    ListCopier,
    StringCopier,
)
from tidelog_node.migration.stream_copier import StreamCopier
from tidelog_node.migration.target import Target
from tidelog_node.migration.value_copier import PASS_COUNT, ValueCopier

# Several workers keep both servers busy: one writes to the target while another reads the source.
_WORKER_COUNT = 8
_MAX_QUEUED_BATCHES = 1000
# Round trips dominate the cost of a small key, so a batch of keys shares them.
_MAX_BATCH_ENTRIES = 5000
# The fixed cost of a key in a batch, expressed in entries.
_KEY_OVERHEAD_ENTRIES = 50
_VALUE_COPIERS: dict[str, type[ValueCopier]] = {
    copier.type_name: copier
    for copier in (StringCopier, HashCopier, ListCopier, SetCopier, SortedSetCopier)
}


class ListedKey(NamedTuple):
    """The type and length that a key had when it was listed."""

    type_name: str
    length: int

    def count_entries(self) -> int:
        if self.type_name == "string":
            return 1 + self.length // STRING_BYTES_PER_ENTRY
        return self.length


class ProgressTracker:
    """Sums the progress of all workers. `on_progress` gets the number of completed entries."""

    def __init__(self, on_progress: Callable[[int], None]) -> None:
        # Once it is set, each worker raises CancelledError at its next report.
        self.is_stopped = False
        self._on_progress = on_progress
        self._work_done = 0
        self._lock = Lock()

    def create_callback(self, entry_count: int) -> Callable[[int], None]:
        """Return the callback for a key with `entry_count` entries, which each pass reports."""
        remaining_work = PASS_COUNT * entry_count

        def record_progress(page_length: int) -> None:
            nonlocal remaining_work
            if self.is_stopped:
                raise CancelledError
            work = min(page_length, remaining_work)
            remaining_work -= work
            with self._lock:
                self._work_done += work
                self._on_progress(self._work_done // PASS_COUNT)

        return record_progress


class ShardCopier:
    """Copies `listed_keys` from the source database `db` to `target_db`."""

    def __init__(
        self,
        listed_keys: dict[bytes, ListedKey],
        db: int,
        target_db: int,
        origin: Origin,
        quick: bool,
        progress: ProgressTracker,
    ) -> None:
        self._listed_keys = listed_keys
        self._db = db
        self._target_db = target_db
        self._origin = origin
        self._quick = quick
        self._progress = progress
        self._idle_connections: LifoQueue[tuple[RedisConnection, Target]] = LifoQueue()

    def run(self, shard: RedisConnection, target: Target) -> list[ImportResult]:
        """Return the results. A value that the source no longer has gets none."""
        for _ in range(_WORKER_COUNT):
            self._idle_connections.put((shard.clone(), target.clone()))
        results: list[ImportResult] = []
        pool = ThreadPoolExecutor(_WORKER_COUNT)
        try:
            futures: deque[Future[list[ImportResult]]] = deque()
            for keys in _split_by_entry_count(self._listed_keys):
                futures.append(pool.submit(self._copy_batch, keys))
                if len(futures) > _MAX_QUEUED_BATCHES:
                    results += futures.popleft().result()
            for future in futures:
                results += future.result()
        except BaseException:
            self._progress.is_stopped = True
            raise
        finally:
            pool.shutdown(cancel_futures=True)
            while not self._idle_connections.empty():
                for connection in self._idle_connections.get():
                    connection.close()
        return results

    def _copy_batch(self, keys: list[bytes]) -> list[ImportResult]:
        source, target = self._idle_connections.get()
        try:
            source.select(self._db)
            target.select(self._target_db)
            executor = ChangeExecutor(target)
            results: list[ImportResult] = []
            for batch in _split_by_memory_usage(source, keys):
                jobs = [self._copy_key(source, executor, key) for key in batch]
                results += filter(None, run_batched(jobs))
            return results
        except BaseException:
            source.close()
            target.close()
            raise
        finally:
            self._idle_connections.put((source, target))

    async def _copy_key(
        self, source: RedisConnection, executor: ChangeExecutor, key: bytes
    ) -> ImportResult | None:
        listed_key = self._listed_keys[key]
        type_name = listed_key.type_name
        record_progress = self._progress.create_callback(listed_key.count_entries())
        args = (source, executor, key, self._origin, record_progress)
        copier: StreamCopier | ValueCopier = (
            StreamCopier(*args, self._quick)
            if type_name == "stream"
            else _VALUE_COPIERS[type_name](*args)
        )
        try:
            outcome, reason = await copier.run(), ""
        except KeyRejectedError as error:
            outcome, reason = ImportOutcome.REJECTED, str(error)
        record_progress(PASS_COUNT * listed_key.count_entries())
        if outcome is None:
            return None
        return ImportResult(self._db, key, type_name, outcome, reason, copier.stats)


def _split_by_entry_count(listed_keys: dict[bytes, ListedKey]) -> Iterator[list[bytes]]:
    return split_by_weight(
        sorted(listed_keys),
        lambda key: _KEY_OVERHEAD_ENTRIES + listed_keys[key].count_entries(),
        _MAX_BATCH_ENTRIES,
    )


def _split_by_memory_usage(source: RedisConnection, keys: list[bytes]) -> Iterable[list[bytes]]:
    """Split `keys` into batches that fit in memory: a key with few entries may have large ones.

    A key whose memory usage is unavailable gets its own batch.
    """
    if len(keys) == 1:
        return [keys]
    replies = source.run_pipeline([("MEMORY", "USAGE", key, "SAMPLES", 0) for key in keys])
    sizes = {key: size for key, size in zip(keys, replies, strict=True) if isinstance(size, int)}
    return split_by_weight(keys, lambda key: sizes.get(key, PAGE_BYTES), PAGE_BYTES)
