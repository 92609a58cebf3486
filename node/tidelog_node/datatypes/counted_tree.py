"""A sequence of byte strings on disk: a B+ tree whose branches count their subtrees' items.

Every change is by rank, so one tree serves lists and sorted sets. If the items are kept sorted,
`bisect` finds the rank of any of them. The root is stored in the key's record, so a small tree is
one record. The shape depends only on the sequence of changes, never on what is cached.
"""

from typing import Final, final

from mypy_extensions import i64

from tidelog_node.datatypes.node_store import NodeStore, TreeCache
from tidelog_node.datatypes.tree_node import TreeNode, create_empty_node
from tidelog_node.format_constants import (
    MAX_SORTED_LEAF_BYTES,
    MAX_TREE_LEAF_BYTES,
    MAX_TREE_NODE_WIDTH,
)
from tidelog_node.keyspace.key_records import Database
from tidelog_node.keyspace.values import Value, ValueCache
from tidelog_node.storage.byte_ranges import count_common_bytes

# What an item adds to its node beyond its data.
_ITEM_OVERHEAD_BYTES: Final = 4


def _is_overfull(node: TreeNode, max_leaf_bytes: i64) -> bool:
    return node.width > MAX_TREE_NODE_WIDTH or (
        len(node.data) > max_leaf_bytes and node.width > 1 and node.is_leaf()
    )


def _is_underfull(node: TreeNode, max_leaf_bytes: i64) -> bool:
    """Return whether `node` fills at most a quarter of its capacity."""
    return 4 * node.width <= MAX_TREE_NODE_WIDTH and (
        4 * len(node.data) <= max_leaf_bytes or not node.is_leaf()
    )


def _can_merge(left: TreeNode, right: TreeNode, max_leaf_bytes: i64) -> bool:
    """Return whether a merged node would have a quarter free, so that it does not split at once."""
    return 4 * (left.width + right.width) <= 3 * MAX_TREE_NODE_WIDTH and (
        4 * (len(left.data) + len(right.data)) <= 3 * max_leaf_bytes or not left.is_leaf()
    )


@final
class CountedTree:
    """The items of one value.

    The caller marks `owner` as dirty before a change, and its `save` calls `NodeStore.save_nodes`.
    """

    def __init__(
        self,
        value_cache: ValueCache,
        tree_cache: TreeCache,
        database: Database,
        object_id: int,
        is_sorted: bool,
        root: TreeNode,
    ) -> None:
        self._value_cache = value_cache
        self._tree_cache = tree_cache
        self._database = database
        self._object_id = object_id
        # None until `nodes` is used, which a tree that has always been one leaf never does.
        self.opened_nodes: NodeStore | None = None
        self.root = root
        self.count: i64 = root.count_items()
        self._is_sorted = is_sorted
        self._max_leaf_bytes: i64 = MAX_SORTED_LEAF_BYTES if is_sorted else MAX_TREE_LEAF_BYTES
        # Set by `_find_child`: the rank within that child.
        self._child_rank: i64 = 0

    @property
    def nodes(self) -> NodeStore:
        nodes = self.opened_nodes
        if nodes is None:
            nodes = NodeStore(self._value_cache, self._tree_cache, self.get_prefix())
            self.opened_nodes = nodes
        return nodes

    def get_prefix(self) -> bytes:
        """Return the prefix of the records that the tree's value owns."""
        return self._database.get_value_prefix(self._object_id)

    def bisect(self, item: bytes) -> i64:
        """Return the number of items that are less than `item`."""
        self._begin_read()
        node, count = self.root, self.count
        rank: i64 = 0
        while not node.is_leaf():
            index = max(node.bisect(item) - 1, i64(0))
            counts = node.counts
            if 2 * index < len(counts):
                for earlier_index in range(index):
                    rank += counts[earlier_index]
            else:
                rank += count
                for later_index in range(index, len(counts)):
                    rank -= counts[later_index]
            count = counts[index]
            node = self.nodes.load_node(node.get_child_id(index))
        return rank + node.bisect(item)

    def get_item(self, rank: i64) -> bytes:
        leaf = self._find_leaf(rank)
        return leaf.get_item(self._child_rank)

    def find_by_suffix(self, prefix_bytes: i64, suffix: bytes) -> bytes | None:
        """Scan all items for one that continues with `suffix` after its first `prefix_bytes`."""
        rank: i64 = 0
        while rank < self.count:
            leaf = self._find_leaf(rank)
            item = leaf.find_by_suffix(prefix_bytes, suffix)
            if item is not None:
                return item
            rank += leaf.width
        return None

    def find_by_prefix(self, start: i64, stop: i64, prefix: bytes, is_whole: bool) -> list[int]:
        """Like `TreeNode.find_by_prefix`, for a range of ranks."""
        ranks: list[int] = []
        while start < stop:
            leaf = self._find_leaf(start)
            first_index = self._child_rank
            count = min(stop - start, leaf.width - first_index)
            for index in leaf.find_by_prefix(first_index, first_index + count, prefix, is_whole):
                ranks.append(int(start - first_index) + index)
            self._value_cache.preemption.add_work(count // 16)
            start += count
        return ranks

    def read_run(self, start: i64, stop: i64) -> list[bytes]:
        """Return the first items of a range that is not empty: those that are in one leaf."""
        leaf = self._find_leaf(start)
        items = leaf.get_items(self._child_rank, self._child_rank + stop - start)
        self._value_cache.preemption.add_work(len(items) // 4)
        return items

    def insert(self, owner: Value, rank: i64, item: bytes) -> None:
        self._begin_change(owner)
        self._account_new_item(item)
        # Filling a tree from either end then leaves full nodes.
        edge: i64 = 1 if rank == self.count else -1 if rank == 0 else 0
        self._insert_item(self.root, self.count, rank, item, edge)
        self.count += 1
        if _is_overfull(self.root, MAX_TREE_LEAF_BYTES):
            if self.opened_nodes is None:
                self.nodes.begin_change(owner)
            child = self.root
            self.root = create_empty_node()
            self._add_child(self.root, 0, child, child.get_item(0) if self._is_sorted else b"")
            self._split_child(self.root, 0, child, edge)

    def append_items(self, owner: Value, items: list[bytes]) -> None:
        """Like `insert` of each item at the end, but it rewrites each leaf only twice."""
        index: i64 = 0
        while index < len(items):
            self.insert(owner, self.count, items[index])
            index = self._fill_last_leaf(items, index + 1)

    def remove_run(
        self, owner: Value, start: i64, stop: i64, match: bytes | None = None
    ) -> list[bytes]:
        """Remove and return the items that `read_run` would return, or those equal to `match`."""
        self._begin_change(owner)
        items = self._remove_items(self.root, self.count, start, stop - start, match)
        self.count -= len(items)
        self._collapse_root()
        return items

    def detach_range(self, owner: Value, start: i64, stop: i64) -> i64:
        """Remove the whole subtrees within a range without loading them, and count their items.

        The rest of the range is in at most two leaves. `nodes.remove_detached_leaf` frees the
        subtrees.
        """
        self.nodes.begin_change(owner)
        detached_count = self._detach_children(self.root, start, stop)
        self.count -= detached_count
        self._collapse_root()
        return detached_count

    def _begin_read(self) -> None:
        if self.opened_nodes is None:
            self._value_cache.preemption.add_work()
        else:
            self.opened_nodes.begin_read()

    def _begin_change(self, owner: Value) -> None:
        if self.opened_nodes is None:
            self._value_cache.preemption.add_work()
        else:
            self.opened_nodes.begin_change(owner)

    def _account_new_item(self, item: bytes) -> None:
        size_bytes: i64 = _ITEM_OVERHEAD_BYTES + len(item)
        self._value_cache.dirty_bytes += size_bytes
        if self.opened_nodes is not None:
            self.opened_nodes.account_new_bytes(size_bytes)

    def _fill_last_leaf(self, items: list[bytes], start: i64) -> i64:
        """Append the items from `start` that fit in the last leaf, and return the next index.

        It must follow an insertion at the end, which has marked that leaf and its ancestors dirty.
        """
        branches: list[TreeNode] = []
        node = self.root
        while not node.is_leaf():
            branches.append(node)
            node = self.nodes.load_node(node.get_child_id(node.width - 1))
        free_bytes: i64 = self._max_leaf_bytes if branches else MAX_TREE_LEAF_BYTES
        free_bytes -= len(node.data)
        stop = start
        while stop < len(items) and node.width + stop - start < MAX_TREE_NODE_WIDTH:
            free_bytes -= len(items[stop])
            if free_bytes < 0:
                break
            self._account_new_item(items[stop])
            stop += 1
        node.append_items(items[start:stop])
        self.count += stop - start
        for branch in branches:
            branch.counts[-1] += int(stop - start)
        self._value_cache.preemption.add_work((stop - start) // 4)
        return stop

    def _find_leaf(self, rank: i64) -> TreeNode:
        self._begin_read()
        node, count = self.root, self.count
        self._child_rank = rank
        while not node.is_leaf():
            index = self._find_child(node, count, self._child_rank)
            count = node.counts[index]
            node = self.nodes.load_node(node.get_child_id(index))
        return node

    def _find_child(self, branch: TreeNode, count: i64, rank: i64) -> i64:
        """Return the index of the child that holds `rank`, searching from the nearer end."""
        counts = branch.counts
        index: i64 = 0
        if 2 * rank < count:
            while rank >= counts[index]:
                rank -= counts[index]
                index += 1
        else:
            index = len(counts) - 1
            rank -= count - counts[index]
            while rank < 0:
                index -= 1
                rank += counts[index]
        self._child_rank = rank
        return index

    def _load_for_change(self, parent: TreeNode, index: i64) -> TreeNode:
        child = self.nodes.load_node(parent.get_child_id(index))
        self.nodes.mark_dirty(child)
        return child

    def _add_child(self, parent: TreeNode, index: i64, child: TreeNode, separator: bytes) -> None:
        parent.insert_child(index, separator, self.nodes.add_node(child), child.count_items())

    def _insert_item(self, node: TreeNode, count: i64, rank: i64, item: bytes, edge: i64) -> None:
        if node.is_leaf():
            node.insert_item(rank, item)
            return
        index = self._find_child(node, count, rank)
        child_rank = self._child_rank
        if self._is_sorted and child_rank == 0 and item < node.get_item(index):
            if index > 0:
                index -= 1
                child_rank = node.counts[index]
            else:
                node.remove_items(0, 1)
                node.insert_item(0, item)
        child = self._load_for_change(node, index)
        self._insert_item(child, node.counts[index], child_rank, item, edge)
        node.counts[index] += 1
        if _is_overfull(child, self._max_leaf_bytes):
            self._split_child(node, index, child, edge)

    def _split_child(self, parent: TreeNode, index: i64, child: TreeNode, edge: i64) -> None:
        width = child.width
        sibling = child.split_off(width - 1 if edge > 0 else i64(1) if edge < 0 else width // 2)
        separator = sibling.get_item(0) if self._is_sorted else b""
        if self._is_sorted and child.is_leaf():
            # The shortest separator makes branches about half as large.
            common_bytes = count_common_bytes(child.get_item(child.width - 1), separator)
            separator = separator[: common_bytes + 1]
        self._add_child(parent, index + 1, sibling, separator)
        parent.counts[index] -= parent.counts[index + 1]

    def _remove_items(
        self, node: TreeNode, count: i64, rank: i64, max_count: i64, match: bytes | None
    ) -> list[bytes]:
        if node.is_leaf():
            if match is not None:
                return [match] * node.remove_matches(rank, rank + max_count, match)
            items = node.get_items(rank, rank + max_count)
            node.remove_items(rank, rank + len(items))
            return items
        index = self._find_child(node, count, rank)
        child = self._load_for_change(node, index)
        items = self._remove_items(child, node.counts[index], self._child_rank, max_count, match)
        if child.width == 0:
            self.nodes.remove_node(node.remove_child(index))
            self._merge_children(node, index - 1)
        else:
            node.counts[index] -= len(items)
            if _is_underfull(child, self._max_leaf_bytes):
                self._merge_children(node, index)
                self._merge_children(node, index - 1)
        return items

    def _merge_children(self, parent: TreeNode, index: i64) -> None:
        """Merge the children at `index` and `index + 1`, if both exist and they fit in one node."""
        if index < 0 or index + 1 >= parent.width:
            return
        left = self.nodes.load_node(parent.get_child_id(index))
        right = self.nodes.load_node(parent.get_child_id(index + 1))
        if _can_merge(left, right, self._max_leaf_bytes):
            parent.counts[index] += parent.counts[index + 1]
            self.nodes.merge_nodes(left, parent.remove_child(index + 1))

    def _detach_children(self, node: TreeNode, start: i64, stop: i64) -> i64:
        """`start` and `stop` are relative to the first item of `node`, and may lie outside it."""
        detached_count: i64 = 0
        index: i64 = 0
        offset: i64 = 0
        while index < len(node.counts) and offset < stop:
            count: i64 = node.counts[index]
            if start <= offset and offset + count <= stop:
                self.nodes.push_detached(node.remove_child(index))
                detached_count += count
            else:
                if start < offset + count:
                    child = self._load_for_change(node, index)
                    child_count = self._detach_children(child, start - offset, stop - offset)
                    node.counts[index] -= int(child_count)
                    detached_count += child_count
                index += 1
            offset += count
        return detached_count

    def _collapse_root(self) -> None:
        while len(self.root.counts) == 1:
            self.root = self.nodes.remove_node(self.root.get_child_id(0))
