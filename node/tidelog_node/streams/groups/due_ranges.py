"""Iteration over a pending list in order of due time."""

from collections.abc import Callable
from heapq import heappop, heappush

from mypy_extensions import i64

from tidelog_node.protocol.entry_id import MAX_ID
from tidelog_node.streams.groups.pending_node_store import NODE_WORK_UNITS, PendingNodeStore
from tidelog_node.streams.groups.pending_tree_nodes import PendingNode
from tidelog_node.streams.pending_range import NEVER, DeadlineRule, PendingRange


class DueRangeIterator:
    """Returns the ranges that are due by `until_ms`, earliest first.

    A best-first search over node summaries loads only the nodes that hold the returned ranges. Any
    change to the list invalidates the iterator.
    """

    def __init__(
        self, nodes: PendingNodeStore, root: PendingNode, deadline: DeadlineRule, until_ms: i64
    ) -> None:
        self._nodes = nodes
        self._deadline = deadline
        self._until_ms = until_ms
        # If set, a node is skipped unless this returns True for the bounds of its IDs.
        self.node_filter: Callable[[int, int], bool] | None = None
        # Items are (sort key, range or node, upper bound on its IDs). A node has the key of its
        # earliest range. Keys are unique, because each includes a range's first ID.
        self._heap: list[tuple[tuple[int, int, int, int], PendingRange | PendingNode, int]] = []
        self._expand_node(root, MAX_ID)

    def pop_next(self) -> PendingRange | None:
        while self._heap:
            self._nodes.preemption.add_work(2)
            _, item, high_id = heappop(self._heap)
            if isinstance(item, PendingRange):
                return item
            if self.node_filter is None or self.node_filter(item.low_id, high_id):
                self._expand_node(self._nodes.load_node(item), high_id)
        return None

    def _expand_node(self, node: PendingNode, high_id: int) -> None:
        self._nodes.preemption.add_work(NODE_WORK_UNITS)
        for pending_range in node.ranges:
            if self._is_due(pending_range):
                heappush(
                    self._heap,
                    (self._get_sort_key(pending_range), pending_range, pending_range.last_id),
                )
        for child in reversed(node.children):
            child.summarize()
            sort_keys = [
                self._get_sort_key(pending_range)
                for pending_range in child.oldest_ranges
                if self._is_due(pending_range)
            ]
            if sort_keys:
                heappush(self._heap, (min(sort_keys), child, high_id))
            high_id = child.low_id - 1

    def _is_due(self, pending_range: PendingRange) -> bool:
        due_ms = self._deadline.get_due_ms(pending_range)
        return due_ms <= self._until_ms and due_ms != NEVER

    def _get_sort_key(self, pending_range: PendingRange) -> tuple[int, int, int, int]:
        return (
            int(self._deadline.get_due_ms(pending_range)),
            int(pending_range.time_ms),
            int(pending_range.delivery_sequence),
            pending_range.first_id,
        )
