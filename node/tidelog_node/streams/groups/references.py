"""Trimming that consults the pending lists: ACKED and DELREF.

Both compare a whole leaf of a pending list with the stream's IDs in one step, and process single
ranges only where the two differ.
"""

from heapq import heappop, heapreplace

from tidelog_node.streams.groups.consumer_groups import ConsumerGroups
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.live_entries import LiveEntryCursor
from tidelog_node.streams.groups.pending import PendingList
from tidelog_node.streams.stream import Stream


class _PendingCursor:
    """Moves forward over the entries of a stream that one group has pending, or deferred."""

    def __init__(self, stream: Stream, id_set: PendingList) -> None:
        # The group's first pending ID after the last result of `skip_pending`, if any.
        self.next_pending_id: int | None = None
        self._stream = stream
        self._pending = id_set
        self._next_leaf_id = 0

    def skip_pending(self, entry_id: int, last_id: int) -> int:
        """Return the first entry from the live `entry_id` on that is not pending.

        If there is none up to `last_id`, the result is -1 or is greater than `last_id`.
        """
        stream = self._stream
        while 0 <= entry_id <= last_id:
            if entry_id >= self._next_leaf_id:
                leaf = self._pending.get_leaf_contents(entry_id)
                self._next_leaf_id = leaf.next_leaf_id
                if entry_id <= leaf.last_id and leaf.packed_ids.endswith(
                    stream.get_packed_ids(entry_id, leaf.last_id, leaf.entry_count + 1)
                ):
                    entry_id = stream.find_next_id(leaf.last_id + 1)
                    continue
            pending_range = self._pending.find_first(entry_id, last_id)
            if pending_range is None or pending_range.first_id > entry_id:
                self.next_pending_id = None if pending_range is None else pending_range.first_id
                break
            entry_id = stream.find_next_id(pending_range.last_id + 1)
        return entry_id


def trim_unreferenced(groups: ConsumerGroups, stream: Stream, last_id: int, max_count: int) -> int:
    """Remove up to `max_count` entries through `last_id` that no group needs. Return the count."""
    last_id = min(last_id, groups.get_first_undelivered_id() - 1)
    cursors = [
        _PendingCursor(stream, id_set)
        for group in groups.by_name.values()
        for id_set in group.list_referenced_sets()
    ]
    # Items are (lower bound on the cursor's next pending ID, index of the cursor).
    heap = [(0, index) for index in range(len(cursors))]
    removed_count = 0
    entry_id = stream.find_next_id(0)
    while 0 <= entry_id <= last_id and removed_count < max_count:
        stream.cache.preemption.add_work(3)
        if not heap:
            return removed_count + stream.remove_range(entry_id, last_id, max_count - removed_count)
        pending_id, index = heap[0]
        if entry_id < pending_id:
            removed_count += stream.remove_range(
                entry_id, pending_id - 1, max_count - removed_count
            )
            entry_id = stream.find_next_id(pending_id)
            continue
        cursor = cursors[index]
        entry_id = cursor.skip_pending(entry_id, last_id)
        if cursor.next_pending_id is None:
            heappop(heap)
        else:
            heapreplace(heap, (cursor.next_pending_id, index))
    return removed_count


def drop_references(groups: ConsumerGroups, stream: Stream, last_id: int) -> None:
    """Remove the stream's entries up to `last_id` from every pending list."""
    first_id = stream.get_first_id()
    live_cursor = LiveEntryCursor(stream)
    for group in groups.by_name.values():
        stream.cache.preemption.add_work()
        _drop_group_references(group, stream, live_cursor, first_id, last_id)


def _drop_group_references(
    group: ConsumerGroup, stream: Stream, live_cursor: LiveEntryCursor, low_id: int, high_id: int
) -> None:
    next_leaf_id = 0
    while group.pending_count and low_id <= high_id:
        if low_id >= next_leaf_id:
            leaf = group.pending.get_leaf_contents(low_id)
            next_leaf_id = leaf.next_leaf_id
            if (
                low_id <= leaf.first_id
                and leaf.last_id <= high_id
                and group.can_discard_leaf(leaf)
                and leaf.packed_ids
                == stream.get_packed_ids(leaf.first_id, leaf.last_id, leaf.entry_count + 1)
            ):
                group.discard_leaf(leaf)
                low_id = next_leaf_id
                continue
        pending_range = group.pending.find_first(low_id, min(high_id, next_leaf_id - 1))
        if pending_range is None:
            low_id = next_leaf_id
            continue
        pending_range, is_live = live_cursor.split_by_liveness(pending_range)
        if is_live and not pending_range.has_stored_body:
            group.discard_pending(pending_range.first_id, pending_range.last_id)
        low_id = pending_range.last_id + 1
