"""Loads and saves the nodes of one pending list, and accounts for them in the group cache."""

from typing import Final

from tidelog_node.streams.groups.pending_filters import ANY_OWNER
from tidelog_node.streams.groups.pending_tree_nodes import PendingNode, may_contain_owner
from tidelog_node.streams.groups.records import NODE, GroupRecords

# The work of decoding or encoding one node.
NODE_WORK_UNITS: Final = 40


class PendingNodeStore:
    """The storage layer of a `PendingList`: node IDs, node records and cache accounting."""

    def __init__(self, records: GroupRecords) -> None:
        self.next_node_id = 1
        self.loaded_count = 0
        self._records = records
        self.preemption = records.preemption
        self._max_width = records.cache.node_width

    def read_record(self, node: PendingNode) -> bytes:
        return self._records.require_by_id(NODE, node.node_id)

    def is_over_cache_limit(self) -> bool:
        return self.loaded_count * self._max_width > self._records.cache.max_weight

    def load_node(self, node: PendingNode) -> PendingNode:
        if not node.is_loaded:
            self._decode_node(node, self.read_record(node))
        return node

    def load_node_for_owner(self, node: PendingNode, owner: int) -> bool:
        """Load `node` and return True, unless it is a leaf whose record lacks `owner`.

        The owner mask gives many false positives once consumers share its bits, and searching the
        record is much cheaper than decoding it.
        """
        if not node.is_loaded:
            record = self.read_record(node)
            if node.height == 0 and owner != ANY_OWNER and not may_contain_owner(record, owner):
                return False
            self._decode_node(node, record)
        return True

    def create_node(self, height: int) -> PendingNode:
        self.next_node_id += 1
        self.adjust_loaded_count(1)
        return PendingNode(self.next_node_id - 1, height, False)

    def save_node(self, node: PendingNode) -> None:
        if not node.is_dirty:
            return
        for child in node.children:
            self.save_node(child)
        if node.get_width():
            self.preemption.add_work(NODE_WORK_UNITS)
            self._records.put_by_id(NODE, node.node_id, node.encode())
            node.is_stored = True
        else:
            self.delete_node(node)
        node.is_dirty = False

    def delete_node(self, node: PendingNode) -> None:
        if node.is_stored:
            self._records.delete_by_id(NODE, node.node_id)
            node.is_stored = False

    def unload_node(self, node: PendingNode) -> None:
        """Unload a clean node, so that a long search does not fill the cache."""
        node.ranges, node.children, node.is_loaded = [], [], False
        self.adjust_loaded_count(-1)

    def can_cache_more(self) -> bool:
        return self.loaded_count * self._max_width < self._records.cache.max_weight // 2

    def adjust_loaded_count(self, delta: int) -> None:
        self.loaded_count += delta
        self._records.cache_share.add_weight(delta * self._max_width)

    def _decode_node(self, node: PendingNode, record: bytes) -> None:
        self.preemption.add_work(NODE_WORK_UNITS)
        node.decode(record)
        self.adjust_loaded_count(1)
