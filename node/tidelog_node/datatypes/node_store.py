"""The records of a `CountedTree`'s nodes, and the write-back cache that all trees share.

prefix  t  node-ID   ->  a node other than the root
prefix  u  index     ->  the ID of a detached node, whose subtree has yet to be freed
"""

from typing import Final, final

from librt.strings import read_u64_be
from msgspec import msgpack
from mypy_extensions import i64

from tidelog_node.datatypes.tree_node import NodeFields, TreeNode, decode_node
from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.keyspace.values import Value, ValueCache
from tidelog_node.limits import MIB

_NODE: Final = b"t"
_DETACHED: Final = b"u"
_ENCODER: Final = msgpack.Encoder()
_NODE_DECODER: Final = msgpack.Decoder(NodeFields)
# The approximate memory of a `NodeStore` that has loaded nodes.
_STORE_MEMORY_BYTES: Final = 512
_NODE_WORK_UNITS: Final = 4


@final
class TreeCache:
    """Bounds the memory of the nodes that all trees have loaded."""

    def __init__(self) -> None:
        self.max_bytes: i64 = 16 * MIB
        self.size_bytes: i64 = 0
        self.stores: list[NodeStore] = []

    def evict_if_full(self) -> None:
        """Evict all leaves. Every descent needs branches, so they may keep most of the cache."""
        if self.size_bytes > self.max_bytes:
            stores, self.stores = self.stores, []
            self.size_bytes = 0
            for store in stores:
                store.evict_nodes(self.max_bytes * 3 // 4 - self.size_bytes)


@final
class NodeStore:
    """Loads and saves the nodes of one tree, other than its root.

    A node that it returns is valid until the next call of `begin_read` or `begin_change` on any
    tree.
    """

    def __init__(self, value_cache: ValueCache, tree_cache: TreeCache, prefix: bytes) -> None:
        self.last_id = 0
        # The size of the stack of detached nodes.
        self.detached_count = 0
        self.preemption = value_cache.preemption
        self._value_cache = value_cache
        self._tree_cache = tree_cache
        self._prefix = prefix
        # Set only while there are dirty nodes, so that a clean value is in no reference cycle.
        self._dirty_owner: Value | None = None
        self._nodes: dict[int, TreeNode] = {}
        self._is_in_cache = False
        self._is_used_since_eviction = False

    def begin_read(self) -> None:
        self.preemption.add_work()
        self._tree_cache.evict_if_full()
        self._is_used_since_eviction = True

    def begin_change(self, owner: Value) -> None:
        self.begin_read()
        self._dirty_owner = owner

    def load_node(self, node_id: int) -> TreeNode:
        node = self._nodes.get(node_id)
        if node is None:
            self.preemption.add_work(_NODE_WORK_UNITS)
            node = decode_node(_NODE_DECODER.decode(self._read_record(_NODE, node_id)))
            node.has_record = True
            self._cache_node(node_id, node)
        return node

    def add_node(self, node: TreeNode) -> int:
        """Return the ID that it assigns to `node`."""
        self.last_id += 1
        self.mark_dirty(node)
        self._cache_node(self.last_id, node)
        return self.last_id

    def remove_node(self, node_id: int) -> TreeNode:
        """Delete the record of a node, and return the node."""
        node = self.load_node(node_id)
        del self._nodes[node_id]
        self._tree_cache.size_bytes -= node.estimate_memory_bytes()
        if node.has_record:
            node.has_record = False
            self._value_cache.records.delete(self._get_record_key(_NODE, node_id))
        return node

    def merge_nodes(self, node: TreeNode, sibling_id: int) -> None:
        """Append the contents of a sibling to `node`, and delete the sibling."""
        sibling = self.remove_node(sibling_id)
        self._tree_cache.size_bytes += sibling.estimate_memory_bytes()
        node.append_node(sibling)
        self.mark_dirty(node)

    def mark_dirty(self, node: TreeNode) -> None:
        if not node.dirty_bytes:
            # As much as its record will count in the overlay.
            overhead_bytes = self._value_cache.records.change_overhead_bytes
            node.dirty_bytes = node.get_size_bytes() + overhead_bytes
            self._value_cache.dirty_bytes += node.dirty_bytes

    def account_new_bytes(self, size_bytes: i64) -> None:
        if self._is_in_cache:
            self._tree_cache.size_bytes += size_bytes

    def push_detached(self, node_id: int) -> None:
        record_key = self._get_record_key(_DETACHED, self.detached_count)
        self._value_cache.records.insert(record_key, pack_u64(node_id))
        self.detached_count += 1

    def remove_detached_leaf(self) -> TreeNode:
        """Delete one leaf of a detached subtree and the branches above it, and return the leaf."""
        self.begin_read()
        while True:
            self.detached_count -= 1
            record = self._read_record(_DETACHED, self.detached_count)
            self._value_cache.records.delete(self._get_record_key(_DETACHED, self.detached_count))
            node = self.remove_node(int(read_u64_be(record, 0)))
            if node.is_leaf():
                return node
            for index in range(node.width):
                self.push_detached(node.get_child_id(index))

    def save_nodes(self) -> None:
        owner, self._dirty_owner = self._dirty_owner, None
        if owner is not None and not owner.is_deleted:
            for node_id, node in self._nodes.items():
                self._save_node(node_id, node)

    def evict_nodes(self, max_kept_bytes: i64) -> None:
        """Keep only branches, up to `max_kept_bytes`, and only if the tree is in use."""
        owner, nodes = self._dirty_owner, self._nodes
        self._nodes = {}
        self._is_in_cache = False
        if owner is not None and owner.is_deleted:
            return
        self.preemption.add_work(1 + len(nodes) // 4)
        free_bytes: i64 = max_kept_bytes if self._is_used_since_eviction else 0
        self._is_used_since_eviction = False
        for node_id, node in nodes.items():
            if not node.is_leaf() and node.estimate_memory_bytes() <= free_bytes:
                free_bytes -= node.estimate_memory_bytes()
                self._cache_node(node_id, node)
            else:
                self._save_node(node_id, node)

    def discard_nodes(self) -> None:
        """Forget the loaded nodes without saving them."""
        self._dirty_owner = None
        self._nodes = {}

    def _save_node(self, node_id: int, node: TreeNode) -> None:
        if not node.dirty_bytes:
            return
        records = self._value_cache.records
        self.preemption.add_work(_NODE_WORK_UNITS)
        record_key = self._get_record_key(_NODE, node_id)
        if node.has_record:
            records.put(record_key, _ENCODER.encode(node.get_fields()))
        else:
            records.insert(record_key, _ENCODER.encode(node.get_fields()))
        self._value_cache.dirty_bytes -= node.dirty_bytes
        node.dirty_bytes, node.has_record = 0, True

    def _cache_node(self, node_id: int, node: TreeNode) -> None:
        if not self._is_in_cache:
            self._is_in_cache = True
            self._tree_cache.stores.append(self)
            # This object, which may outlive its value.
            self._tree_cache.size_bytes += _STORE_MEMORY_BYTES
        self._nodes[node_id] = node
        self._tree_cache.size_bytes += node.estimate_memory_bytes()

    def _get_record_key(self, kind: bytes, number: int) -> bytes:
        return b"".join([self._prefix, kind, pack_u64(number)])

    def _read_record(self, kind: bytes, number: int) -> bytes:
        record_key = self._get_record_key(kind, number)
        record = self._value_cache.records.get(record_key)
        if record is None:
            raise self._value_cache.records.build_corruption_error(
                f"a record of a list or sorted set is missing (record key {record_key.hex()})"
            )
        return record
