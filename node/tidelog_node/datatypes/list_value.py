"""The list type. Each item of its tree is an element, or refers to the record of a long one.

0  element
1  size  XXH3  number      The element is the record `prefix v number`.
"""

from typing import Final, final

from librt.strings import read_u64_be
from mypy_extensions import i64
from xxhash import xxh3_64_digest

from tidelog_node.datatypes.counted_tree import CountedTree
from tidelog_node.datatypes.node_store import TreeCache
from tidelog_node.datatypes.tree_value import TreeValue, TreeValueType
from tidelog_node.format_constants import MAX_INLINE_LIST_ELEMENT_BYTES
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import pack_u64

_TYPE_NAME: Final = b"list"
_TYPE_TAG: Final = 20
_INLINE: Final = b"\0"
_EXTERNAL: Final = b"\1"
_NUMBER_OFFSET: Final = 17


def get_element_size(item: bytes) -> i64:
    return i64(len(item)) - 1 if item[0] == 0 else i64(read_u64_be(item, 1))


def encode_item_prefix(element: bytes) -> bytes:
    """Return the item of a short element, and the start of any item of a long one."""
    if len(element) <= MAX_INLINE_LIST_ELEMENT_BYTES:
        return _INLINE + element
    return _EXTERNAL + pack_u64(len(element)) + xxh3_64_digest(element)


@final
class ListValue(TreeValue):
    """A list. Ranks must be within it."""

    def open_tree(self, tree: CountedTree, counters: list[int]) -> None:
        self._last_external_number = counters[0] if counters else 0
        self._external_count = counters[1] if counters else 0
        self.tree = tree

    def get_counters(self) -> list[int]:
        return [self._last_external_number, self._external_count]

    def count_element_records(self) -> int:
        return self._external_count

    def get_type_tag(self) -> int:
        return _TYPE_TAG

    def get_type_name(self) -> bytes:
        return _TYPE_NAME

    def load_element(self, item: bytes) -> bytes:
        if item[0] == 0:
            return item[1:]
        record_key = self._get_external_key(item)
        element = self.cache.records.get(record_key)
        if element is None:
            raise self.cache.records.build_corruption_error(
                f"a list element is missing (record key {record_key.hex()})"
            )
        return element

    def insert_element(self, rank: i64, element: bytes) -> None:
        self.cache.preemption.add_work()
        self.mark_modified()
        item = encode_item_prefix(element)
        if item[0] != 0:
            self._last_external_number += 1
            self._external_count += 1
            item += pack_u64(self._last_external_number)
            self.cache.records.insert(self._get_external_key(item), element)
        self.size_bytes += len(element)
        self.insert_item(rank, item)

    def free_items(self, items: list[bytes], is_detached: bool) -> None:
        self.cache.preemption.add_work(len(items) // 4)
        for item in items:
            self.size_bytes -= get_element_size(item)
            if item[0] != 0:
                self._external_count -= 1
                self.cache.records.delete(self._get_external_key(item))

    def find_ranks(self, element: bytes, item_prefix: bytes, start: i64, stop: i64) -> list[int]:
        """Return the ranks from `start` to before `stop` that hold `element`."""
        is_inline = item_prefix[0] == 0
        ranks = self.tree.find_by_prefix(start, stop, item_prefix, is_inline)
        if is_inline:
            return ranks
        return [rank for rank in ranks if self.load_element(self.tree.get_item(rank)) == element]

    def remove_matches(self, ranks: list[int]) -> None:
        """Remove `ranks`, which ascend and are all occurrences of one element in their range."""
        self.mark_modified()
        item = self.tree.get_item(ranks[0])
        removed_count = 0
        while removed_count < len(ranks):
            start = ranks[removed_count] - removed_count
            # The items of a long element differ, because each has its own record.
            if item[0] == 0 and removed_count + 1 < len(ranks):
                items = self.tree.remove_run(self, start, ranks[-1] + 1 - removed_count, item)
            else:
                items = self.tree.remove_run(self, start, start + 1)
            self.free_items(items, False)
            removed_count += len(items)

    def _get_external_key(self, item: bytes) -> bytes:
        return self.tree.get_prefix() + b"v" + item[_NUMBER_OFFSET:]


class ListType(TreeValueType):
    """The `ValueType` of lists."""

    def __init__(self, keyspace: Keyspace, tree_cache: TreeCache) -> None:
        super().__init__(keyspace, tree_cache, _TYPE_NAME, _TYPE_TAG, is_sorted=False)

    def construct_value(self, db: int, key: bytes, object_id: int) -> TreeValue:
        return ListValue(self.keyspace, db, key, object_id)


def create_list(keyspace: Keyspace, db: int, key: bytes) -> ListValue:
    """Replace any value of `key` with an empty list, to which the caller must add an element."""
    list_type = keyspace.types.get_by_tag(_TYPE_TAG)
    assert isinstance(list_type, ListType)
    value = list_type.create_value(db, key)
    assert isinstance(value, ListValue)
    return value
