"""A write-back cache of the consumer groups of all streams."""

from collections.abc import Callable

from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.streams.groups.consumer_groups import ConsumerGroups
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.records import GroupCache
from tidelog_node.streams.groups.scope import GroupScope
from tidelog_node.streams.pending_range import NEVER
from tidelog_node.streams.policies.registry import PolicyRegistry
from tidelog_node.streams.stream import Stream
from tidelog_node.streams.timers import find_timer_stream, read_payload_id


class GroupStore:
    """The cache of loaded groups. It loads, saves and evicts all of a stream's groups together."""

    def __init__(
        self, keyspace: Keyspace, policies: list[PolicyRegistry], cache: GroupCache
    ) -> None:
        self._keyspace = keyspace
        self._policies = policies
        self._cache = cache
        self._groups_by_stream_id: dict[int, ConsumerGroups] = {}

    def load(self, stream: Stream) -> ConsumerGroups:
        groups = self._groups_by_stream_id.get(stream.object_id)
        if groups is None:
            scope = GroupScope(self._keyspace, self._policies[stream.db], self._cache, stream)
            groups = self._groups_by_stream_id[stream.object_id] = ConsumerGroups(scope, stream)
        return groups

    def find_timer_group(self, stream: Stream | None, payload: bytes) -> ConsumerGroup | None:
        """Return the group of `stream` that a timer's `payload` names, if it still exists."""
        if stream is None or not stream.group_count:
            return None
        return self.load(stream).get_by_id(read_payload_id(payload, 1))

    def fire_consumer_expiry_timer(self, payload: bytes) -> None:
        group = self.find_timer_group(find_timer_stream(self._keyspace, payload), payload)
        if group is None:
            return
        consumer = group.consumers.get_by_id(read_payload_id(payload, 2))
        consumer.expiry_timer_ms = 0
        group.consumers.mark_dirty(consumer)
        group.mark_dirty()
        if group.get_consumer_expiry_ms(consumer) <= self._keyspace.execution.now_ms:
            group.remove_consumer(consumer)
        else:
            group.schedule_consumer_expiry(consumer)

    def save(self) -> None:
        for stream_id in self._cache.dirty_stream_ids:
            self._groups_by_stream_id[stream_id].save()
        self._cache.dirty_stream_ids.clear()

    def save_matching_groups(self, matches_key: Callable[[bytes], bool], limit: int) -> int:
        """Save the groups of up to `limit` streams whose keys match. Return how many remain."""
        stream_ids = [
            stream_id
            for stream_id in self._cache.dirty_stream_ids
            if matches_key(self._groups_by_stream_id[stream_id].scope.key)
        ]
        for stream_id in stream_ids[:limit]:
            self._groups_by_stream_id[stream_id].save()
            self._cache.dirty_stream_ids.remove(stream_id)
        return max(len(stream_ids) - limit, 0)

    def evict_groups(self) -> None:
        """If the cache is over its limit, evict the oldest groups until a sixteenth of it is free.

        Emptying it would stall this node, and refilling it would run Python's cycle collector. The
        caller must not hold a reference to a group.
        """
        cache = self._cache
        if cache.weight <= cache.max_weight:
            return
        excess_weight = cache.weight - cache.max_weight + cache.max_weight // 16
        stream_ids: list[int] = []
        for stream_id, groups in self._groups_by_stream_id.items():
            stream_ids.append(stream_id)
            excess_weight -= groups.scope.cache_share.weight
            if excess_weight <= 0:
                break
        for stream_id in stream_ids:
            self._keyspace.preemption.add_work()
            self._groups_by_stream_id[stream_id].save()
            self.unload_groups(stream_id)

    def handle_delete(self, stream: Stream) -> None:
        if stream.group_count:
            groups = self.load(stream)
            groups.scope.set_freed_ranges([], NEVER)
            for group in groups.by_name.values():
                self._keyspace.preemption.add_work()
                group.set_dead_letter_timer(NEVER)
        self.unload_groups(stream.object_id)

    def handle_rename(self, stream: Stream) -> None:
        """Unload the groups, because they cache the old key and its policies."""
        groups = self._groups_by_stream_id.get(stream.object_id)
        if groups is not None:
            groups.save()
            self.unload_groups(stream.object_id)

    def handle_flush(self, db: int) -> None:
        for stream_id, groups in list(self._groups_by_stream_id.items()):
            if groups.scope.db == db:
                self.unload_groups(stream_id)

    def unload_groups(self, stream_id: int) -> None:
        """Discard a stream's loaded groups, without saving them."""
        groups = self._groups_by_stream_id.pop(stream_id, None)
        if groups is not None:
            groups.scope.cache_share.release()
            self._cache.dirty_stream_ids.discard(stream_id)
