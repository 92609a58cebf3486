"""The state that the consumer groups of one stream share."""

from typing import Final

from librt.strings import read_u64_be

from tidelog_node.format_constants import MAX_FREED_SPANS
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import GROUPS, pack_u64
from tidelog_node.keyspace.timers import ACKED_TRIM_TIMER
from tidelog_node.streams.groups.id_ranges import (
    coarsen_id_ranges,
    decode_id_ranges,
    encode_id_ranges,
)
from tidelog_node.streams.groups.records import FREED_RANGES, GroupCache, GroupCacheShare
from tidelog_node.streams.policies.registry import PolicyRegistry
from tidelog_node.streams.stream import Stream
from tidelog_node.streams.timers import move_timer, round_up_to_trim_grid

_DIRTY_GROUP_BYTES: Final = 512


class GroupScope:
    """A stream as its groups see it: its key, its policies, and the IDs that they have freed."""

    def __init__(
        self, keyspace: Keyspace, policies: PolicyRegistry, cache: GroupCache, stream: Stream
    ) -> None:
        self.keyspace = keyspace
        self.policies = policies
        self.cache = cache
        self.cache_share = GroupCacheShare(cache)
        self.db = stream.db
        self.key = stream.key
        self.prefix: bytes = stream.prefix + GROUPS
        self.timer_payload = stream.get_timer_payload()
        self.dirty_group_ids: list[int] = []
        # For ACKED: the ID ranges that some group no longer needs, and when they will be trimmed.
        self.freed_ranges: list[tuple[int, int]] = []
        self.trim_due_ms = 0
        self._stream_id = stream.object_id
        self._is_freed_dirty = False
        # The cached result of `has_acked_policy`, and the policy epoch of that lookup.
        self._is_acked = False
        self._acked_epoch = -1

    def mark_group_dirty(self, group_id: int) -> None:
        self.dirty_group_ids.append(group_id)
        self.keyspace.cache.dirty_bytes += _DIRTY_GROUP_BYTES
        self.cache.dirty_stream_ids.add(self._stream_id)

    def has_acked_policy(self) -> bool:
        if self._acked_epoch != self.policies.epoch:
            self._acked_epoch = self.policies.epoch
            policy = self.policies.find_stream_policy(self.key)
            self._is_acked = policy is not None and policy.is_acked
        return self._is_acked

    def add_freed_range(self, low_id: int, high_id: int) -> None:
        """Record that one group no longer needs these IDs, so ACKED may be able to trim them."""
        if not self.has_acked_policy():
            return
        id_ranges = self.freed_ranges
        if id_ranges and id_ranges[-1][1] + 1 == low_id:
            id_ranges[-1] = (id_ranges[-1][0], high_id)
        else:
            id_ranges.append((low_id, high_id))
            if len(id_ranges) > MAX_FREED_SPANS:
                id_ranges = coarsen_id_ranges(id_ranges)
        due_ms = self.trim_due_ms or round_up_to_trim_grid(self.keyspace.execution.now_ms)
        self.set_freed_ranges(id_ranges, due_ms)

    def set_freed_ranges(self, id_ranges: list[tuple[int, int]], due_ms: int) -> None:
        self.freed_ranges = id_ranges
        if due_ms != self.trim_due_ms:
            self.trim_due_ms = move_timer(
                self.keyspace, ACKED_TRIM_TIMER, self.timer_payload, self.trim_due_ms, due_ms
            )
        if not self._is_freed_dirty:
            self._is_freed_dirty = True
            self.cache.dirty_stream_ids.add(self._stream_id)

    def load_freed_ranges(self) -> None:
        record = self.keyspace.records.get(self.prefix + FREED_RANGES)
        if record is not None:
            self.trim_due_ms = int(read_u64_be(record, 0))
            self.freed_ranges = decode_id_ranges(record[8:])

    def save_freed_ranges(self) -> None:
        if not self._is_freed_dirty:
            return
        self._is_freed_dirty = False
        if self.freed_ranges:
            record = pack_u64(self.trim_due_ms) + encode_id_ranges(self.freed_ranges)
            self.keyspace.records.put(self.prefix + FREED_RANGES, record)
        else:
            self.keyspace.records.delete(self.prefix + FREED_RANGES)
