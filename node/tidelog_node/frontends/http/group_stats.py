"""Finds the consumer groups with the largest backlogs, among any number of streams.

A scan of the keyspace selects the groups. It runs only on demand, in time slices, and is followed
by a cooldown that limits it to 5% of the node's time. The statistics of the selected groups are
read again for every request.
"""

import asyncio
import heapq
import time
from collections import deque
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Final

from tidelog_node.errors import CorruptionError
from tidelog_node.frontends.http.throughput import HISTORY_SECONDS
from tidelog_node.frontends.http.time_slicer import TimeSlicer
from tidelog_node.frontends.node import Node
from tidelog_node.limits import DATABASE_COUNT
from tidelog_node.state_machine.state import ReplicatedState
from tidelog_node.streams.groups.health import GroupHealth
from tidelog_node.streams.stream import Stream

# The number of groups selected by lag, and by each of the other two criteria.
MAX_GROUPS: Final = 500
MAX_PENDING_GROUPS: Final = 100
MAX_DEAD_LETTER_STREAMS: Final = 100
_SCAN_COUNT: Final = 64
_MIN_SAMPLE_INTERVAL_SECONDS: Final = 0.9
_COOLDOWN_FACTOR: Final = 19
# A scan this short needs no cooldown, so the statistics of a small cluster are always current.
_COOLDOWN_THRESHOLD_SECONDS: Final = 0.01


@dataclass(frozen=True)
class GroupSample:
    """The health of one consumer group at one point in time."""

    db: int
    key: bytes
    stream_object_id: int
    health: GroupHealth

    @property
    def backlog(self) -> int:
        return self.health.lag + self.health.pending_count


@dataclass
class GroupStats:
    """The result of one scan."""

    # Ordered by backlog, largest first.
    top_groups: list[GroupSample] = field(default_factory=list)
    # Totals over all streams and groups.
    stream_count: int = 0
    entry_count: int = 0
    group_count: int = 0
    total_lag: int = 0
    pending_count: int = 0
    idempotency_key_count: int = 0
    duplicate_count: int = 0
    recurring_count: int = 0
    # (database, key) pairs.
    dead_letter_streams: set[tuple[int, bytes]] = field(default_factory=set)
    # The Unix time at which the scan ended. 0 until the first scan has ended.
    scanned_at: float = 0.0

    def add_stream(self, state: ReplicatedState, stream: Stream) -> None:
        self.stream_count += 1
        self.entry_count += stream.length
        if (producers := stream.producers) is not None:
            self.idempotency_key_count += producers.tracked_request_count
            self.idempotency_key_count += producers.retained_keys.key_count
            self.duplicate_count += producers.duplicate_count
        for group in sample_groups(state, stream):
            self.top_groups.append(group)
            self.group_count += 1
            self.total_lag += group.health.lag
            self.pending_count += group.health.pending_count
            key = group.health.dead_letter_key
            if key is not None and len(self.dead_letter_streams) < MAX_DEAD_LETTER_STREAMS:
                self.dead_letter_streams.add((stream.db, key))
        if len(self.top_groups) > 2 * MAX_GROUPS:
            self.top_groups = select_largest_backlogs(self.top_groups)


def sample_groups(state: ReplicatedState, stream: Stream) -> list[GroupSample]:
    now_ms = max(state.execution.log_ms, state.clock.to_log_ms(int(1000 * time.time())))
    healths = state.streams.get_group_health(stream, now_ms)
    return [GroupSample(stream.db, stream.key, stream.object_id, health) for health in healths]


def select_largest_backlogs(groups: list[GroupSample]) -> list[GroupSample]:
    """Return the worst groups by lag, by pending count and by pending age, ordered by backlog.

    Each criterion has its own ranking. In a combined one, busy groups with many pending entries
    would displace the groups that lag or are stuck.
    """
    selected = heapq.nlargest(MAX_GROUPS, groups, key=attrgetter("health.lag", "backlog"))
    pending_groups = [group for group in groups if group.health.pending_count]
    for criterion in ("health.pending_count", "health.oldest_pending_age_ms"):
        selected += heapq.nlargest(MAX_PENDING_GROUPS, pending_groups, key=attrgetter(criterion))
    distinct_groups = {id(group): group for group in selected}.values()
    return sorted(distinct_groups, key=attrgetter("backlog"), reverse=True)


def find_stream(state: ReplicatedState, db: int, key: bytes) -> Stream | None:
    """Return the stream at `key`, unless this shard does not serve its slot."""
    if not state.keyspace.slots.serves_key(key):
        return None
    state.release_memory()
    value = state.keyspace.get(db, key)
    return value if isinstance(value, Stream) else None


class GroupStatsScanner:
    """Scans the keyspace in the background, and caches the resulting `GroupStats`."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._last_stats = GroupStats()
        self._scan_task: asyncio.Task[None] | None = None
        self._next_scan_at = 0.0
        # (Unix time, total lag, total pending count), sampled on request, about once a second at
        # most.
        self.backlog_history: deque[tuple[float, int, int]] = deque(maxlen=HISTORY_SECONDS)

    def stop(self) -> None:
        if self._scan_task is not None:
            self._scan_task.cancel()

    async def get_stats(self, timeout_seconds: float) -> GroupStats:
        """Return the result of the last scan, with current values for its top groups.

        If a new scan is due, start it and wait up to `timeout_seconds` for it to end.
        """
        if self._scan_task is None and time.monotonic() >= self._next_scan_at:
            self._scan_task = asyncio.create_task(self._scan_keyspace())
            await asyncio.wait([self._scan_task], timeout=timeout_seconds)
        previous = self._last_stats
        current = replace(previous, top_groups=await self._resample_groups(previous.top_groups))
        for sign, groups in ((-1, previous.top_groups), (1, current.top_groups)):
            current.total_lag += sign * sum(group.health.lag for group in groups)
            current.pending_count += sign * sum(group.health.pending_count for group in groups)
        if current.scanned_at and (
            not self.backlog_history
            or time.time() - self.backlog_history[-1][0] >= _MIN_SAMPLE_INTERVAL_SECONDS
        ):
            self.backlog_history.append((time.time(), current.total_lag, current.pending_count))
        return current

    async def _resample_groups(self, groups: list[GroupSample]) -> list[GroupSample]:
        names_by_stream: dict[tuple[int, bytes], set[bytes]] = {}
        for group in groups:
            names_by_stream.setdefault((group.db, group.key), set()).add(group.health.name)
        samples: list[GroupSample] = []
        time_slicer = TimeSlicer()
        for (db, key), group_names in names_by_stream.items():
            state = await self._node.get_idle_state()
            if stream := find_stream(state, db, key):
                samples += [
                    group
                    for group in sample_groups(state, stream)
                    if group.health.name in group_names
                ]
            await time_slicer.yield_if_due()
        return select_largest_backlogs(samples)

    async def _scan_keyspace(self) -> None:
        stats, time_slicer = GroupStats(), TimeSlicer()
        try:
            for db in range(DATABASE_COUNT):
                await self._scan_database(db, stats, time_slicer)
        except CorruptionError as error:
            self._node.fail(error)
            return
        finally:
            self._scan_task = None
        stats.top_groups = select_largest_backlogs(stats.top_groups)
        stats.scanned_at = time.time()
        self._last_stats = stats
        if time_slicer.busy_seconds > _COOLDOWN_THRESHOLD_SECONDS:
            self._next_scan_at = time.monotonic() + _COOLDOWN_FACTOR * time_slicer.busy_seconds

    async def _scan_database(self, db: int, stats: GroupStats, time_slicer: TimeSlicer) -> None:
        streams = (await self._node.get_idle_state()).streams
        stats.idempotency_key_count += streams.schedules[db].get_idempotency_key_count()
        stats.recurring_count += streams.recurring[db].get_count()
        cursor = 0
        while True:
            state = await self._node.get_idle_state()
            cursor, key_infos = state.keyspace.scan(db, cursor, _SCAN_COUNT)
            for key_info in key_infos:
                state = await self._node.get_idle_state()
                if key_info.type_name == b"stream" and (
                    stream := find_stream(state, db, key_info.key)
                ):
                    stats.add_stream(state, stream)
                await time_slicer.yield_if_due()
            if not cursor:
                return
