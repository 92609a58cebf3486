"""A group's pending entries: a B+ tree of ranges that is loaded and saved node by node.

The tree's shape depends only on the sequence of changes, never on which nodes are cached, so
replicas write identical records. There is no secondary index: searches by due time or by owner use
the summary that each node has in its parent. See docs/pending-list.md.
"""

from collections.abc import Iterator

from librt.strings import BytesWriter
from mypy_extensions import i64

from tidelog_node.protocol.entry_id import MAX_ID
from tidelog_node.protocol.entry_interval import IdInterval, create_interval, is_id_less
from tidelog_node.streams.groups.due_ranges import DueRangeIterator
from tidelog_node.streams.groups.packing import RecordReader, write_varint
from tidelog_node.streams.groups.pending_filters import ANY_OWNER, OwnerRemoval, PendingFilter
from tidelog_node.streams.groups.pending_node_store import NODE_WORK_UNITS, PendingNodeStore
from tidelog_node.streams.groups.pending_tree_nodes import LeafContents, PendingNode
from tidelog_node.streams.groups.records import GroupRecords
from tidelog_node.streams.pending_range import (
    NEVER,
    DeadlineRule,
    DeliveryTimeDeadline,
    PendingRange,
)


class PendingList:
    """The pending entries of one group, as disjoint ranges ordered by ID.

    All ID bounds are inclusive. `ConsumerGroup` maintains the counts and timers that depend on it.
    """

    def __init__(self, records: GroupRecords) -> None:
        self._nodes = PendingNodeStore(records)
        self._preemption = records.preemption
        self._max_width = records.cache.node_width
        self._root = PendingNode(0, 0, False)

    def write_header(self, writer: BytesWriter) -> None:
        """Write the tree's fields of the group header. Call `save` first."""
        write_varint(writer, self._nodes.next_node_id)
        write_varint(writer, self._root.node_id)
        write_varint(writer, self._root.height + 1 if self._root.is_stored else 0)

    def read_header(self, reader: RecordReader) -> None:
        self._nodes.next_node_id = reader.read_varint()
        node_id = reader.read_varint()
        level_count = reader.read_varint()
        self._reset_root(node_id, max(level_count - 1, 0), level_count > 0)

    def save(self) -> None:
        self._nodes.save_node(self._root)

    def add(self, pending_range: PendingRange) -> None:
        """Insert `pending_range`. None of its IDs may be pending already."""
        self._begin_operation()
        self._rebalance_root(self._insert_range(self._root, pending_range))

    def extend(self, ranges: list[PendingRange]) -> None:
        """Append `ranges`, which are sorted and follow every pending ID, one leaf at a time."""
        start = 0
        while start < len(ranges):
            # `add` loads the path to the last leaf and marks it dirty.
            self.add(ranges[start])
            start += 1
            if start < len(ranges):
                leaf = self._get_last_leaf()
                stop = start + self._max_width - len(leaf.ranges)
                leaf.ranges += ranges[start:stop]
                start = stop

    def remove_owner(self, removal: OwnerRemoval) -> None:
        """Remove every range of `removal.owner`, and record the removed IDs in `removal`."""
        self._begin_operation()
        root = self._root
        self._remove_owner_ranges(root, MAX_ID, removal)
        if root.height and not root.children:
            self._nodes.delete_node(root)
            self._reset_root(root.node_id, 0, False)
        self._rebalance_root(False)

    def remove_first(self, bounds: IdInterval) -> PendingRange | None:
        """Remove and return the first range within `bounds`, clipped to them."""
        self._begin_operation()
        removed = self._remove_range(self._root, bounds, None)
        if removed is not None:
            self._rebalance_root(False)
        return removed

    def replace(self, pending_range: PendingRange) -> None:
        """Overwrite the IDs of `pending_range`, which must all be in one existing range."""
        self._begin_operation()
        self._remove_range(self._root, pending_range, pending_range)
        self._rebalance_root(False)

    def contains(self, entry_id: int) -> bool:
        self._begin_operation()
        ids = create_interval(entry_id, entry_id)
        node = self._nodes.load_node(self._root)
        while node.height:
            node = self._nodes.load_node(node.children[node.find_child_index(ids)])
        index = node.find_range_index(ids)
        return index < len(node.ranges) and not ids.precedes(node.ranges[index])

    def find_first(self, low_id: int, high_id: int) -> PendingRange | None:
        """Return the first range from `low_id` to `high_id`, clipped to them."""
        return self.find_first_by_owner(low_id, high_id, ANY_OWNER)

    def find_first_by_owner(self, low_id: int, high_id: int, owner: int) -> PendingRange | None:
        """Like `find_first`, but consider only the ranges of `owner`."""
        range_filter = PendingFilter(low_id, high_id, owner)
        if range_filter.is_empty:
            return None
        self._begin_operation()
        return self._search_node(self._root, range_filter)

    def scan(self, range_filter: PendingFilter) -> Iterator[PendingRange]:
        """Yield the matching ranges in ID order, clipped. The list must not change meanwhile."""
        self._begin_operation()
        if range_filter.is_empty:
            return
        bounds = range_filter.bounds
        for leaf in self._scan_leaves(self._nodes.load_node(self._root), range_filter):
            self._preemption.add_work(NODE_WORK_UNITS)
            for index in range(leaf.find_range_index(bounds), len(leaf.ranges)):
                pending_range = leaf.ranges[index]
                if bounds.precedes(pending_range):
                    return
                if range_filter.matches_range(pending_range):
                    yield pending_range.intersect(bounds)

    def get_leaf_contents(self, entry_id: int) -> LeafContents:
        """Return the contents of the leaf for `entry_id`, without building its ranges."""
        self._begin_operation()
        contents = LeafContents(MAX_ID + 1)
        node = self._root
        if node.height == 0:
            return contents
        ids = create_interval(entry_id, entry_id)
        while node.height:
            index = self._nodes.load_node(node).find_child_index(ids)
            if index + 1 < len(node.children):
                contents.next_leaf_id = node.children[index + 1].low_id
            node = node.children[index]
        self._preemption.add_work(NODE_WORK_UNITS // 4)
        contents.decode(node.encode() if node.is_dirty else self._nodes.read_record(node))
        return contents

    def remove_leaf(self, entry_id: int) -> None:
        """Remove the leaf that holds `entry_id`, which must not be the root, without loading it."""
        self._begin_operation()
        self._remove_leaf(self._root, create_interval(entry_id, entry_id))
        self._rebalance_root(False)

    def get_first_id(self) -> int:
        """Return the lowest pending ID. The list must not be empty."""
        return self._nodes.load_node(self._root).low_id

    def get_last_id(self) -> int:
        """Return the highest pending ID. The list must not be empty."""
        return self._get_last_leaf().ranges[-1].last_id

    def get_next_due_ms(self, deadline: DeadlineRule) -> i64:
        """Return the earliest due time of any range under `deadline`, or NEVER."""
        root = self._nodes.load_node(self._root)
        root.summarize()
        due_ms: i64 = NEVER
        for pending_range in root.oldest_ranges:
            range_due_ms = deadline.get_due_ms(pending_range)
            if range_due_ms < due_ms:
                due_ms = range_due_ms
        return due_ms

    def get_oldest_delivery_ms(self) -> int:
        """Return the earliest delivery time of an entry that has an owner, or NEVER."""
        return int(self.get_next_due_ms(DeliveryTimeDeadline()))

    def iterate_due(self, deadline: DeadlineRule, until_ms: i64) -> DueRangeIterator:
        self._begin_operation()
        return DueRangeIterator(self._nodes, self._nodes.load_node(self._root), deadline, until_ms)

    def _get_last_leaf(self) -> PendingNode:
        node = self._nodes.load_node(self._root)
        while node.height:
            node = self._nodes.load_node(node.children[-1])
        return node

    def _begin_operation(self) -> None:
        """Report work, and evict the tree if it exceeds the cache's limit.

        One command may visit many more nodes than the cache holds.
        """
        self._preemption.add_work(2)
        if self._nodes.is_over_cache_limit():
            self.save()
            self._nodes.adjust_loaded_count(-self._nodes.loaded_count)
            self._reset_root(self._root.node_id, self._root.height, self._root.is_stored)

    def _reset_root(self, node_id: int, height: int, is_stored: bool) -> None:
        self._root = PendingNode(node_id, height, is_stored)
        self._root.is_summarized = False

    def _insert_range(self, node: PendingNode, pending_range: PendingRange) -> bool:
        """Insert into the subtree of `node`. Return True if the range is now its last."""
        self._nodes.load_node(node)
        if node.height:
            index = node.find_child_index(pending_range)
            is_at_end = (
                self._insert_range(node.children[index], pending_range)
                and index == len(node.children) - 1
            )
            self._rebalance_child(node, index, is_at_end)
        else:
            index = node.find_range_index(pending_range)
            is_at_end = index == len(node.ranges)
            node.ranges.insert(index, pending_range)
        node.mark_dirty()
        return is_at_end

    def _remove_range(
        self, node: PendingNode, bounds: IdInterval, replacement: PendingRange | None
    ) -> PendingRange | None:
        self._nodes.load_node(node)
        if node.height == 0:
            return _remove_from_leaf(node, bounds, replacement)
        index = node.find_child_index(bounds)
        removed = self._remove_range(node.children[index], bounds, replacement)
        if removed is None:
            index += 1
            if index == len(node.children) or node.children[index].starts_after(bounds):
                return None
            removed = self._remove_range(node.children[index], bounds, replacement)
        self._rebalance_child(node, index, False)
        node.mark_dirty()
        return removed

    def _remove_leaf(self, branch: PendingNode, ids: IdInterval) -> None:
        index = self._nodes.load_node(branch).find_child_index(ids)
        if branch.height == 1:
            self._remove_child(branch, index)
        else:
            self._remove_leaf(branch.children[index], ids)
            self._rebalance_child(branch, index, False)
        branch.mark_dirty()

    def _remove_child(self, parent: PendingNode, index: int) -> None:
        child = parent.children.pop(index)
        self._nodes.delete_node(child)
        self._nodes.adjust_loaded_count(-1 if child.is_loaded else 0)

    def _remove_owner_ranges(self, node: PendingNode, high_id: int, removal: OwnerRemoval) -> None:
        """Apply `removal` to the subtree of `node`, whose IDs are at most `high_id`."""
        self._nodes.load_node(node)
        self._preemption.add_work(NODE_WORK_UNITS // 4)
        removed_count = len(removal.removed_ranges)
        removal.filter_leaf(node)
        for index in range(len(node.children) - 1, -1, -1):
            child = node.children[index]
            low_id, was_loaded = child.low_id, child.is_loaded
            child.summarize()
            if (
                child.height == 0
                and child.owner_mask == removal.owner_mask
                and removal.can_trust_masks
            ):
                removal.removed_ranges.append((low_id, high_id))
                self._remove_child(node, index)
            elif child.owner_mask & removal.owner_mask and self._nodes.load_node_for_owner(
                child, removal.owner
            ):
                self._remove_owner_ranges(child, high_id, removal)
                self._rebalance_child(node, index, False)
                if child.get_width() and not was_loaded:
                    child.summarize()
                    self._nodes.save_node(child)
                    self._nodes.unload_node(child)
            high_id = low_id - 1
        if len(removal.removed_ranges) > removed_count:
            node.mark_dirty()

    def _rebalance_child(self, parent: PendingNode, index: int, was_appended: bool) -> None:
        """Remove the child at `index` if it is empty, or split it if it is too wide."""
        child = parent.children[index]
        width = child.get_width()
        if width == 0:
            self._remove_child(parent, index)
        elif width > self._max_width:
            # Deliveries arrive in ID order, so splitting at the end leaves nodes full.
            split_index = width - 1 if was_appended else width // 2
            sibling = self._nodes.create_node(child.height)
            sibling.ranges, child.ranges = child.ranges[split_index:], child.ranges[:split_index]
            sibling.children, child.children = (
                child.children[split_index:],
                child.children[:split_index],
            )
            sibling.mark_dirty()
            parent.children.insert(index + 1, sibling)

    def _rebalance_root(self, was_appended: bool) -> None:
        root = self._root
        if root.get_width() > self._max_width:
            self._root = self._nodes.create_node(root.height + 1)
            self._root.children.append(root)
            self._rebalance_child(self._root, 0, was_appended)
            self._root.mark_dirty()
        while len(self._root.children) == 1:
            self._nodes.delete_node(self._root)
            self._nodes.adjust_loaded_count(-1)
            self._root = self._nodes.load_node(self._root.children[0])

    def _search_node(self, node: PendingNode, range_filter: PendingFilter) -> PendingRange | None:
        self._nodes.load_node(node)
        bounds = range_filter.bounds
        if node.height == 0:
            for index in range(node.find_range_index(bounds), len(node.ranges)):
                pending_range = node.ranges[index]
                if bounds.precedes(pending_range):
                    break
                if range_filter.matches_range(pending_range):
                    return pending_range.intersect(bounds)
            return None
        for index in range(node.find_child_index(bounds), len(node.children)):
            child = node.children[index]
            if child.starts_after(bounds):
                break
            # Ignore a stale summary here: a command that modifies this node repeatedly would
            # recompute it at every step.
            is_being_modified = not child.is_summarized and not is_id_less(
                bounds.first_ms, bounds.first_seq, child.low_ms, child.low_seq
            )
            was_loaded = child.is_loaded
            if (
                is_being_modified or range_filter.may_match_node(child)
            ) and self._nodes.load_node_for_owner(child, range_filter.owner):
                match = self._search_node(child, range_filter)
                if match is not None:
                    return match
                self._preemption.add_work(5)
                # Cache branches, because searches for other owners are likely to need them.
                if not was_loaded and not (child.height and self._nodes.can_cache_more()):
                    self._nodes.unload_node(child)
        return None

    def _scan_leaves(self, node: PendingNode, range_filter: PendingFilter) -> Iterator[PendingNode]:
        if node.height == 0:
            yield node
            return
        self._preemption.add_work(5)
        for index in range(node.find_child_index(range_filter.bounds), len(node.children)):
            child = node.children[index]
            if child.starts_after(range_filter.bounds):
                return
            was_loaded = child.is_loaded
            if range_filter.may_match_node(child) and self._nodes.load_node_for_owner(
                child, range_filter.owner
            ):
                yield from self._scan_leaves(child, range_filter)
                if not was_loaded and not self._nodes.can_cache_more():
                    self._nodes.unload_node(child)


def _remove_from_leaf(
    leaf: PendingNode, bounds: IdInterval, replacement: PendingRange | None
) -> PendingRange | None:
    """Remove or replace the first range within `bounds`. Return the removed part."""
    ranges = leaf.ranges
    index = leaf.find_range_index(bounds)
    if index == len(ranges) or bounds.precedes(ranges[index]):
        return None
    pending_range = ranges[index]
    # The first part that remains overwrites the range, and the others are inserted after it.
    stop = index
    if pending_range.starts_before(bounds):
        stop = _put_range(ranges, index, stop, pending_range.get_part_before(bounds))
    if replacement is not None:
        stop = _put_range(ranges, index, stop, replacement)
    if pending_range.ends_after(bounds):
        stop = _put_range(ranges, index, stop, pending_range.get_part_after(bounds))
    if stop == index:
        ranges.pop(index)
    leaf.mark_dirty()
    return pending_range.intersect(bounds)


def _put_range(ranges: list[PendingRange], start: i64, stop: i64, part: PendingRange) -> i64:
    """Add `part` to the items from `start` to `stop - 1`, and return their new `stop`."""
    if stop == start:
        ranges[stop] = part
    else:
        ranges.insert(stop, part)
    return stop + 1
