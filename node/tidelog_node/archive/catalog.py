"""What an archive holds: its Raft groups, and the times to which each can be restored."""

import re
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from tidelog_node.archive.errors import ArchiveError
from tidelog_node.archive.group_objects import GroupObjects
from tidelog_node.archive.object_store import ObjectStore
from tidelog_node.archive.objects import ArchiveHead, SegmentKey, SnapshotKey
from tidelog_node.archive.timeline import Timeline, format_time
from tidelog_node.errors import CorruptionError


class LogChain(NamedTuple):
    """The contiguous log that follows a snapshot. It is complete up to the log time `end_ms`."""

    snapshot: SnapshotKey
    segments: list[SegmentKey]
    end_index: int
    end_ms: int
    # True if it ends neither at the head nor at a recorded gap, so that an object is missing.
    is_broken: bool


class GroupCatalog:
    """The listing of one group. If `head_error` is set, `head` is inferred from other objects."""

    def __init__(
        self,
        group: GroupObjects,
        head: ArchiveHead,
        snapshots: list[SnapshotKey],
        head_error: CorruptionError | None = None,
    ) -> None:
        self.group = group
        self.head = head
        self.head_error = head_error
        self.snapshots = [key for key in snapshots if key.log_ms <= head.log_ms]
        self.timeline = Timeline(head.corrections)
        self.end_unix_ms = self.timeline.to_unix_ms(head.log_ms)

    @classmethod
    async def load(cls, group: GroupObjects) -> "GroupCatalog":
        try:
            head = await group.read_head()
            if head is None:
                raise CorruptionError(group.url, "it has no head")
            return cls(group, head, list(await group.list_snapshots()))
        except CorruptionError as error:
            snapshots = list(await group.list_snapshots())
            if not snapshots:
                raise
            newest = snapshots[-1]
            head = (await group.read_manifest(newest)).head
            head = replace(head, index=newest.log_index, log_ms=newest.log_ms)
            for segment in (await group.list_segments(newest.log_index))[-1:]:
                log_ms = max(head.log_ms, segment.last_ms)
                head = replace(head, index=segment.last_index, log_ms=log_ms)
            return cls(group, head, snapshots, error)

    def describe(self) -> str:
        shard = f" (shard {self.head.shard_id})" if self.head.shard_id else ""
        return f"cluster {self.group.cluster_id}{shard}"

    def format_log_time(self, log_ms: int) -> str:
        return format_time(self.timeline.to_unix_ms(log_ms))

    def spans_time(self, unix_ms: int) -> bool:
        """Return True if `unix_ms` is between the first snapshot and the head, even in a gap."""
        log_ms = self.timeline.to_log_ms(unix_ms)
        return bool(self.snapshots) and self.snapshots[0].log_ms <= log_ms <= self.head.log_ms

    def build_chain(self, snapshot: SnapshotKey, segments: list[SegmentKey]) -> LogChain:
        unvisited = sorted(segments, key=lambda key: key.first_index, reverse=True)
        candidates: list[SegmentKey] = []
        chain: list[SegmentKey] = []
        index = snapshot.log_index
        while index < self.head.index:
            while unvisited and unvisited[-1].first_index <= index + 1:
                candidates.append(unvisited.pop())
            candidates = [key for key in candidates if key.last_index > index]
            if not candidates:
                break
            chain.append(max(candidates, key=lambda key: (key.term, key.last_index)))
            index = chain[-1].last_index
        if index >= self.head.index:
            return LogChain(snapshot, chain, index, self.head.log_ms, False)
        # A missing entry can have the same time as the last one that is present.
        end_ms = max(snapshot.log_ms, chain[-1].last_ms - 1 if chain else 0)
        for gap in self.head.gaps:
            if gap.last_index <= index < gap.resume_index:
                return LogChain(snapshot, chain, index, max(end_ms, gap.last_ms), False)
        return LogChain(snapshot, chain, index, end_ms, True)

    async def list_chains(self) -> list[LogChain]:
        """Return one chain for each range of time that can be restored."""
        segments = await self.group.list_segments()
        chains: list[LogChain] = []
        for snapshot in self.snapshots:
            if not chains or snapshot.log_ms > chains[-1].end_ms:
                chains.append(self.build_chain(snapshot, segments))
        return chains

    def describe_ranges(self, chains: list[LogChain]) -> str:
        ranges = [
            f"from {self.format_log_time(chain.snapshot.log_ms)} "
            f"to {self.format_log_time(chain.end_ms)}"
            for chain in chains
        ]
        if not ranges:
            return f"{self.describe()} has no complete snapshot yet"
        return f"{self.describe()} can be restored {', and '.join(ranges)}"

    def build_missing_log_error(self, chain: LogChain) -> CorruptionError:
        return CorruptionError(self.group.url, f"the log after index {chain.end_index} is missing")


async def load_catalogs(store: ObjectStore) -> tuple[list[GroupCatalog], list[CorruptionError]]:
    """Return the groups of the archive, and an error for each that cannot be identified."""
    catalogs, errors = [], []
    for name in await store.list_directories():
        if re.fullmatch("[0-9a-f]{16}", name):
            try:
                catalogs.append(await GroupCatalog.load(GroupObjects(store, name)))
            except CorruptionError as error:
                errors.append(error)
    if not catalogs:
        raise errors[0] if errors else ArchiveError(f"{store.url} holds no archive; check its path")
    return catalogs, errors


async def select_catalog(
    candidates: list[GroupCatalog], until_ms: int | None, cluster_ids: Collection[str]
) -> GroupCatalog:
    """Return the only candidate that `cluster_ids` names, or that existed at `until_ms`."""
    named = [catalog for catalog in candidates if catalog.group.cluster_id in cluster_ids]
    candidates = matches = named or candidates
    if until_ms is not None and len(candidates) > 1:
        matches = [catalog for catalog in candidates if catalog.spans_time(until_ms)]
    if len(matches) == 1:
        return matches[0]
    ranges = [item.describe_ranges(await item.list_chains()) for item in matches or candidates]
    problem = (
        "the archive holds several clusters, so select one with --cluster"
        if matches
        else "no cluster in the archive covers that time"
    )
    raise ArchiveError(f"{problem}: {'; '.join(ranges)}")
