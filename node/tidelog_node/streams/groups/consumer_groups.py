"""The groups of one stream, and queries for the entries that any of them references."""

from typing import Final

from librt.strings import read_u64_be

from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.preemptible_sort import sort_names
from tidelog_node.protocol.entry_id import MAX_ID
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.packing import RecordReader
from tidelog_node.streams.groups.records import HEADERS
from tidelog_node.streams.groups.scope import GroupScope
from tidelog_node.streams.pending_range import NEVER, PendingRange
from tidelog_node.streams.stream import Stream

_GROUP_WEIGHT: Final = 12


class ConsumerGroups:
    """The consumer groups of one stream."""

    def __init__(self, scope: GroupScope, stream: Stream) -> None:
        self.scope = scope
        self._keyspace = scope.keyspace
        # In order of creation.
        self.by_name: dict[bytes, ConsumerGroup] = {}
        self._by_id: dict[int, ConsumerGroup] = {}
        self._sorted_groups: list[ConsumerGroup] | None = None
        if stream.group_count:
            self._load_groups()
        # Cap the weight, or a stream with very many groups would be evicted after every command.
        scope.cache_share.add_weight(
            min(_GROUP_WEIGHT * (len(self.by_name) + 1), scope.cache.max_weight // 4)
        )

    def list_sorted(self) -> list[ConsumerGroup]:
        """Return the groups, sorted by name. Do not modify the result."""
        if self._sorted_groups is None:
            names = sort_names(list(self.by_name), self._keyspace.preemption)
            self._sorted_groups = [self.by_name[name] for name in names]
        return self._sorted_groups

    def get_by_id(self, group_id: int) -> ConsumerGroup | None:
        return self._by_id.get(group_id)

    def create(self, stream: Stream, name: bytes) -> ConsumerGroup:
        self.scope.cache_share.add_weight(_GROUP_WEIGHT)
        stream.group_count += 1
        stream.mark_dirty()
        return self._register_group(
            ConsumerGroup(self.scope, self._keyspace.execution.allocate_id(), name)
        )

    def destroy(self, stream: Stream, group: ConsumerGroup) -> None:
        group.set_dead_letter_timer(NEVER)
        group.records.drop_all()
        self._keyspace.records.delete(self._get_header_key(group))
        del self.by_name[group.name]
        del self._by_id[group.object_id]
        self._sorted_groups = None
        stream.group_count -= 1
        stream.mark_dirty()
        self._keyspace.events.notify_group_changed(self.scope.db, self.scope.key, group.name)

    def get_first_undelivered_id(self) -> int:
        """Return the lowest ID that is after the position of at least one group."""
        self._add_group_work()
        last_id = MAX_ID
        for group in self.by_name.values():
            last_id = min(last_id, group.last_id)
        return last_id + 1

    def find_first_pending(self, low_id: int, high_id: int) -> PendingRange | None:
        """Return the first range from `low_id` to `high_id` that is pending or deferred."""
        self._add_group_work()
        first_range: PendingRange | None = None
        for group in self.by_name.values():
            for id_set in group.list_referenced_sets():
                first_range = (
                    id_set.find_first(
                        low_id, high_id if first_range is None else first_range.first_id - 1
                    )
                    or first_range
                )
        return first_range

    def discard_pending(self, low_id: int, high_id: int) -> None:
        self._add_group_work()
        for group in self.by_name.values():
            group.discard_pending(low_id, high_id)

    def save(self) -> None:
        for group_id in self.scope.dirty_group_ids:
            group = self._by_id.get(group_id)
            if group is not None:
                group.is_dirty = False
                self._keyspace.records.put(self._get_header_key(group), group.save())
        self.scope.dirty_group_ids.clear()
        self.scope.save_freed_ranges()

    def _add_group_work(self) -> None:
        """Report the work of a loop that does a cheap operation on each group."""
        self._keyspace.preemption.add_work(1 + len(self.by_name) // 16)

    def _load_groups(self) -> None:
        records = self._keyspace.records
        for key, header in records.scan_prefix(self.scope.prefix + HEADERS):
            self._keyspace.preemption.add_work(3)
            reader = RecordReader(header)
            group = ConsumerGroup(
                self.scope, int(read_u64_be(key, len(key) - 8)), reader.read_bytes()
            )
            self._register_group(group).read_header(reader)
        self.scope.load_freed_ranges()

    def _register_group(self, group: ConsumerGroup) -> ConsumerGroup:
        self.by_name[group.name] = self._by_id[group.object_id] = group
        self._sorted_groups = None
        return group

    def _get_header_key(self, group: ConsumerGroup) -> bytes:
        return self.scope.prefix + HEADERS + pack_u64(group.object_id)
