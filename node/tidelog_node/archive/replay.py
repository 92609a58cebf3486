"""Rebuilds the state of one Raft group at a point in time, from a snapshot and the log."""

from collections import deque
from collections.abc import AsyncGenerator, Callable
from pathlib import Path

from tidelog_node.archive.catalog import GroupCatalog, LogChain
from tidelog_node.archive.errors import ArchiveError
from tidelog_node.archive.group_objects import GroupObjects
from tidelog_node.archive.objects import SnapshotKey
from tidelog_node.archive.timeline import format_time
from tidelog_node.cluster.applied_state import decode_applied_state
from tidelog_node.cluster.data_directory import write_checkpoint_now
from tidelog_node.errors import ApplyError, CorruptionError
from tidelog_node.keyspace.events import EventBus
from tidelog_node.raft.codec import decode_message
from tidelog_node.raft.entries import Entry
from tidelog_node.raft.messages import AppendEntries
from tidelog_node.replication.applier import Applier
from tidelog_node.settings import Settings
from tidelog_node.sharding.records import ShardState
from tidelog_node.state_machine.machine import CommandStateMachine
from tidelog_node.storage.snapshot import SnapshotWriter
from tidelog_node.storage.store import Store


class GroupReplay:
    """An open store in `directory`, to which the entries of a chain are applied."""

    def __init__(self, catalog: GroupCatalog, chain: LogChain, directory: Path) -> None:
        self.catalog = catalog
        self.directory = directory
        self._store = Store.open(directory)
        self.machine = CommandStateMachine(self._store, EventBus(), Settings.segment_bytes)
        self.applied_state = decode_applied_state(self._store.cluster_state)
        self._applier = Applier(self.machine, self.applied_state, None)
        self._segments: AsyncGenerator[list[bytes]] = catalog.group.read_segments(chain.segments)
        self._entries: deque[Entry] = deque()
        self._is_closed = False

    @classmethod
    async def restore(
        cls, catalog: GroupCatalog, until_ms: int, directory: Path, warn: Callable[[str], None]
    ) -> "GroupReplay":
        """Return a replay that has applied exactly the entries up to the Unix time `until_ms`."""
        log_ms = catalog.timeline.to_log_ms(until_ms)
        chain = await _install_best_snapshot(catalog, until_ms, directory, warn)
        replay = cls(catalog, chain, directory)
        try:
            await replay._apply_while(lambda entry: entry.time_ms <= log_ms)
        except BaseException:
            replay.close()
            raise
        return replay

    @property
    def shard_state(self) -> ShardState | None:
        return self.machine.state.shards.state

    async def advance_to_shard_change(self) -> bool:
        """Apply entries until the shard's record changes. Return False if the log ends first."""
        old_state = self.shard_state
        await self._apply_while(lambda _: self.shard_state is old_state)
        return self.shard_state is not old_state

    def write_checkpoint(self) -> None:
        write_checkpoint_now(self.machine, self.applied_state)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._store.close()

    async def _apply_while(self, should_apply: Callable[[Entry], bool]) -> None:
        entries = self._entries
        while entries or await self._read_segment():
            if not should_apply(entries[0]):
                return
            entry = entries.popleft()
            try:
                self._applier.apply_entry(entry)
            except ApplyError as error:
                raise ArchiveError(
                    f"log entry {entry.index} cannot be applied: {error.__cause__!r}; "
                    f"choose an --until before {self.catalog.format_log_time(entry.time_ms)}"
                ) from error
            if self.machine.get_dirty_bytes() >= Settings.checkpoint_bytes:
                self.write_checkpoint()

    async def _read_segment(self) -> bool:
        """Queue the entries of the next segment that are not applied. Return False at the end."""
        index, term = self.applied_state.index, self.applied_state.term
        for data in await anext(self._segments, []):
            message = decode_message(data, 0, 0, 0)
            assert isinstance(message, AppendEntries)
            previous_term = message.prev_term
            for entry in message.entries:
                if entry.index == index + 1 and previous_term != term:
                    raise CorruptionError(
                        self.catalog.group.url, f"its log has two histories at index {index}"
                    )
                if entry.index > index:
                    self._entries.append(entry)
                previous_term = entry.term
        return bool(self._entries)


async def _install_best_snapshot(
    catalog: GroupCatalog, until_ms: int, directory: Path, warn: Callable[[str], None]
) -> LogChain:
    """Install the last intact snapshot whose log reaches `until_ms`, and return that log."""
    log_ms = catalog.timeline.to_log_ms(until_ms)
    damage: CorruptionError | None = None
    for snapshot in reversed([key for key in catalog.snapshots if key.log_ms <= log_ms]):
        chain = catalog.build_chain(snapshot, await catalog.group.list_segments(snapshot.log_index))
        if chain.end_ms < log_ms:
            if chain.is_broken and damage is None:
                damage = catalog.build_missing_log_error(chain)
            break
        if damage is not None:
            warn(f"{damage}; using an earlier snapshot")
        try:
            await _install_snapshot(catalog.group, snapshot, directory)
            return chain
        except CorruptionError as error:
            damage = error
    if damage is not None:
        raise damage
    if log_ms > catalog.head.log_ms:
        problem = "is after the end of the archive"
    elif catalog.spans_time(until_ms):
        problem = "is in a gap of the archive"
    else:
        problem = "is before the first snapshot"
    ranges = catalog.describe_ranges(await catalog.list_chains())
    raise ArchiveError(f"{format_time(until_ms)} {problem}: {ranges}")


async def _install_snapshot(group: GroupObjects, snapshot: SnapshotKey, directory: Path) -> None:
    writer = SnapshotWriter(directory)
    try:
        async for chunks in group.read_snapshot(snapshot):
            for chunk in chunks:
                writer.write_chunk(chunk)
        writer.finish()
    except BaseException:
        writer.abort()
        raise
    writer.install()
