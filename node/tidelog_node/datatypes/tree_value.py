"""What lists and sorted sets share: a `CountedTree`, and the key's record that holds its root."""

from typing import Final

from librt.strings import read_u64_be
from msgspec import msgpack
from mypy_extensions import i64

from tidelog_node.datatypes.counted_tree import CountedTree
from tidelog_node.datatypes.element_table import RECORD_OVERHEAD_BYTES
from tidelog_node.datatypes.node_store import TreeCache
from tidelog_node.datatypes.tree_node import NodeFields, TreeNode, create_empty_node, decode_node
from tidelog_node.format_constants import MAX_EAGER_REMOVAL_COUNT
from tidelog_node.keyspace.key_records import Database
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.timers import TREE_CLEANUP_TIMER
from tidelog_node.keyspace.value_types import ValueType
from tidelog_node.keyspace.values import VALUE_OVERHEAD_BYTES, Value
from tidelog_node.storage.overlay import BYTES_PER_WORK_UNIT

# The approximate memory of a tree and its root, excluding the root's contents, and of a node store.
_TREE_OVERHEAD_BYTES: Final = 256
_NODE_STORE_BYTES: Final = 224
_ENCODER: Final = msgpack.Encoder()
# The data size, the last node ID, the counts of detached nodes and of their items, the subclass's
# counters, and the root.
_DECODER: Final = msgpack.Decoder(tuple[int, int, int, int, list[int], NodeFields])


class TreeValue(Value):
    """The base class of lists and sorted sets. A command deletes the key of one that it empties.

    Removing a long range only detaches its subtrees. A timer then frees them, one leaf at a time.
    """

    def __init__(self, keyspace: Keyspace, db: int, key: bytes, object_id: int) -> None:
        super().__init__(keyspace.cache, db, key, object_id)
        self.keyspace = keyspace
        self.detached_item_count: i64 = 0
        # It includes the detached items.
        self.size_bytes: i64 = 0
        self.tree: CountedTree

    def prefetch(self) -> i64:
        return super().prefetch() + self.tree.root.prefetch()

    def open_tree(self, tree: CountedTree, counters: list[int]) -> None:
        """Set `tree`, and restore the result of `get_counters`, which is empty for a new value."""
        raise NotImplementedError

    def get_counters(self) -> list[int]:
        raise NotImplementedError

    def count_element_records(self) -> int:
        """Return the number of items, detached ones included, that have a record of their own."""
        raise NotImplementedError

    def free_items(self, items: list[bytes], is_detached: bool) -> None:
        """Delete the records of items that have left the tree, and reduce `size_bytes`."""
        raise NotImplementedError

    def compact(self) -> None:
        """Called after a removal that leaves nothing detached, to switch to a smaller encoding."""

    def estimate_read_cost(self, count: int) -> int:
        """Return the cost of reading `count` elements of average size, in small elements."""
        return count + self._estimate_size_bytes(count) // BYTES_PER_WORK_UNIT

    def charge_removal(self, count: int) -> None:
        """Charge the log entry for the records that removing `count` items in a range deletes."""
        record_count = min(min(count, self.count_element_records()), MAX_EAGER_REMOVAL_COUNT)
        if record_count > 1:
            self.keyspace.copy_budget.charge(RECORD_OVERHEAD_BYTES * record_count)

    def insert_item(self, rank: i64, item: bytes) -> None:
        """Call it last: the value's other records must already include `item`."""
        nodes = self.tree.opened_nodes
        last_node_id = 0 if nodes is None else nodes.last_id
        self.tree.insert(self, rank, item)
        # Freeing a leaf for each new one keeps up with any write load, which the timer may not.
        if nodes is not None and nodes.detached_count and nodes.last_id != last_node_id:
            self.free_detached_leaf()

    def remove_range(self, start: i64, stop: i64) -> None:
        if start == stop:
            return
        self.mark_modified()
        if stop - start > MAX_EAGER_REMOVAL_COUNT:
            if not self.detached_item_count:
                self.schedule_cleanup()
            detached_count = self.tree.detach_range(self, start, stop)
            self.detached_item_count += detached_count
            stop -= detached_count
        while start < stop:
            items = self.tree.remove_run(self, start, stop)
            stop -= len(items)
            self.free_items(items, False)
        if not self.detached_item_count:
            self.compact()

    def schedule_cleanup(self) -> None:
        payload = self.get_timer_payload()
        self.keyspace.timers.add(self.keyspace.execution.now_ms, TREE_CLEANUP_TIMER, payload)

    def free_detached_leaf(self) -> None:
        self.mark_dirty()
        leaf = self.tree.nodes.remove_detached_leaf()
        items = leaf.get_items(0, leaf.width)
        self.free_items(items, True)
        self.detached_item_count -= len(items)
        if not self.detached_item_count:
            self.compact()

    def delete_if_empty(self) -> None:
        if self.tree.count == 0:
            self.keyspace.destroy_value(self)

    def get_size_bytes(self) -> int:
        return self._estimate_size_bytes(self.tree.count)

    def estimate_cached_bytes(self) -> i64:
        store_bytes: i64 = 0 if self.tree.opened_nodes is None else _NODE_STORE_BYTES
        return VALUE_OVERHEAD_BYTES + _TREE_OVERHEAD_BYTES + store_bytes + self.record_bytes

    def save(self) -> bytes:
        nodes, root = self.tree.opened_nodes, self.tree.root
        if nodes is not None:
            nodes.save_nodes()
        return _ENCODER.encode(
            (
                self.size_bytes,
                0 if nodes is None else nodes.last_id,
                0 if nodes is None else nodes.detached_count,
                self.detached_item_count,
                self.get_counters(),
                root.get_fields(),
            )
        )

    def _estimate_size_bytes(self, count: int) -> int:
        item_count = int(self.tree.count + self.detached_item_count)
        return count * int(self.size_bytes) // max(item_count, 1)


class TreeValueType(ValueType):
    """Creates, decodes and frees the values of one `TreeValue` class."""

    def __init__(
        self, keyspace: Keyspace, tree_cache: TreeCache, name: bytes, tag: int, is_sorted: bool
    ) -> None:
        super().__init__(name, [tag])
        self.keyspace = keyspace
        self._tree_cache = tree_cache
        self._is_sorted = is_sorted

    def construct_value(self, db: int, key: bytes, object_id: int) -> TreeValue:
        raise NotImplementedError

    def create_value(self, db: int, key: bytes) -> TreeValue:
        """Replace any value of `key` with an empty one, to which the caller must add an item."""
        keyspace = self.keyspace
        value = self.construct_value(db, key, keyspace.execution.allocate_id())
        tree = self._create_tree(keyspace.get_database(db), value.object_id, create_empty_node())
        value.open_tree(tree, [])
        keyspace.insert(value)
        return value

    def decode(
        self, database: Database, key: bytes, object_id: int, tag: int, payload: bytes
    ) -> Value:
        size_bytes, last_id, node_count, item_count, counters, root = _DECODER.decode(payload)
        tree = self._create_tree(database, object_id, decode_node(root))
        if last_id:
            tree.nodes.last_id, tree.nodes.detached_count = last_id, node_count
        value = self.construct_value(database.index, key, object_id)
        value.size_bytes, value.detached_item_count = size_bytes, item_count
        value.open_tree(tree, counters)
        return value

    def handle_delete(self, value: Value) -> None:
        assert isinstance(value, TreeValue)
        tree, nodes = value.tree, value.tree.opened_nodes
        if nodes is not None:
            nodes.discard_nodes()
        has_nodes = nodes is not None and (nodes.detached_count > 0 or not tree.root.is_leaf())
        if has_nodes or value.count_element_records():
            self.keyspace.records.drop_prefix(tree.get_prefix())

    def _create_tree(self, database: Database, object_id: int, root: TreeNode) -> CountedTree:
        return CountedTree(
            self.keyspace.cache, self._tree_cache, database, object_id, self._is_sorted, root
        )


def fire_tree_cleanup_timer(keyspace: Keyspace, payload: bytes) -> None:
    """Free one detached leaf of a value, and set a timer for the others."""
    value = keyspace.store.load_by_id(payload[0], int(read_u64_be(payload, 1)))
    if isinstance(value, TreeValue) and value.detached_item_count:
        old_size_bytes, old_record_count = value.size_bytes, value.count_element_records()
        value.free_detached_leaf()
        keyspace.timers.charge_budget(old_record_count - value.count_element_records())
        keyspace.timers.charge_bytes(old_size_bytes - value.size_bytes)
        if value.detached_item_count:
            value.schedule_cleanup()


def resolve_rank_range(first: int, last: int, count: int) -> tuple[int, int]:
    """Convert inclusive indexes, which may be negative, to a start and a stop that is not less."""
    start = min(max(first + count, 0) if first < 0 else first, count)
    return start, max(min((last + count if last < 0 else last) + 1, count), start)
