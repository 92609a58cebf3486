"""The sorted set type.

Each item of its tree is an encoded score followed by the member, so items sort as bytes. A long
member is represented by its first bytes, its ID and its size, and such items are ordered by
comparing whole members.

A large set also has an `ElementTable` from each member to its encoded score. The members of
detached subtrees stay in it until they are freed, so meanwhile a lookup also checks the tree.
"""

from typing import Final, final

from librt.strings import BytesWriter, read_f64_be, read_u64_be, write_f64_be
from mypy_extensions import i64

from tidelog_node.datatypes.counted_tree import CountedTree
from tidelog_node.datatypes.element_table import ElementTable, get_member_id
from tidelog_node.datatypes.node_store import TreeCache
from tidelog_node.datatypes.tree_value import TreeValue, TreeValueType
from tidelog_node.format_constants import MAX_INLINE_SORTED_SET_COUNT
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import pack_u64

SCORE_BYTES: Final = 8

_TYPE_NAME: Final = b"zset"
_TYPE_TAG: Final = 21
# It equals the length above which `get_member_id` returns a hash.
_MAX_LITERAL_MEMBER_BYTES: Final = 200
MAX_LITERAL_ITEM_BYTES: Final = SCORE_BYTES + _MAX_LITERAL_MEMBER_BYTES
_SIZE_BYTES: Final = 8
_INVERTED_BYTES: Final = bytes(range(255, -1, -1))


def encode_score(score: float) -> bytes:
    """Return bytes that sort as the scores do: with the sign bit set, or with all bits inverted."""
    writer = BytesWriter()
    write_f64_be(writer, -abs(score))
    return writer.getvalue().translate(_INVERTED_BYTES) if score < 0 else writer.getvalue()


def decode_score(item: bytes) -> float:
    """Decode the score at the start of `item`."""
    if item[0] < 0x80:
        return read_f64_be(item[:SCORE_BYTES].translate(_INVERTED_BYTES), 0)
    return -read_f64_be(item, 0)


def _encode_item(member: bytes, score: bytes) -> bytes:
    if len(member) <= _MAX_LITERAL_MEMBER_BYTES:
        return score + member
    start = member[:_MAX_LITERAL_MEMBER_BYTES]
    return b"".join([score, start, get_member_id(member), pack_u64(len(member))])


def _get_member_size(item: bytes) -> i64:
    if len(item) <= MAX_LITERAL_ITEM_BYTES:
        return len(item) - SCORE_BYTES
    return i64(read_u64_be(item, len(item) - _SIZE_BYTES))


@final
class SortedSetValue(TreeValue):
    """A sorted set. Its methods take and return encoded scores."""

    def open_tree(self, tree: CountedTree, counters: list[int]) -> None:
        self.tree = tree
        has_table = len(counters) > 0 and counters[0] != 0
        self.table = ElementTable(self.cache, tree.get_prefix()) if has_table else None
        self._has_had_long_member = len(counters) > 0 and counters[1] != 0

    def get_counters(self) -> list[int]:
        return [0 if self.table is None else 1, 1 if self._has_had_long_member else 0]

    def count_element_records(self) -> int:
        return 0 if self.table is None else int(self.tree.count + self.detached_item_count)

    def get_type_tag(self) -> int:
        return _TYPE_TAG

    def get_type_name(self) -> bytes:
        return _TYPE_NAME

    def get_score(self, member: bytes) -> bytes | None:
        table = self.table
        if table is None:
            item = self.tree.find_by_suffix(SCORE_BYTES, member)
            return None if item is None else item[:SCORE_BYTES]
        score = table.get(member)
        return None if score is None or self.is_stale(member, score) else score

    def is_stale(self, member: bytes, score: bytes) -> bool:
        """Return whether an element of `table` has been removed by detaching its subtree."""
        if not self.detached_item_count:
            return False
        rank = self.find_rank(score, member)
        return rank == self.tree.count or self.tree.get_item(rank) != _encode_item(member, score)

    def load_member(self, item: bytes) -> bytes:
        member = self._find_member(item)
        if member is None:
            raise self.cache.records.build_corruption_error(
                f"a long member of a sorted set is missing (prefix {self.tree.get_prefix().hex()})"
            )
        return member

    def load_element(self, item: bytes) -> bytes:
        """Return the encoded score of `item`, followed by its whole member."""
        is_literal = len(item) <= MAX_LITERAL_ITEM_BYTES
        return item if is_literal else item[:SCORE_BYTES] + self.load_member(item)

    def find_rank(self, score: bytes, member: bytes) -> i64:
        """Return the number of elements that sort before the given one."""
        if len(member) <= _MAX_LITERAL_MEMBER_BYTES:
            return self.tree.bisect(score + member)
        prefix = score + member[:_MAX_LITERAL_MEMBER_BYTES]
        start, stop = self.tree.bisect(prefix + b"\0"), self.tree.bisect(prefix + b"\xff")
        return self._bisect_members(member, start, stop)

    def count_below_member(self, member: bytes) -> i64:
        """Return the number of members less than `member`. It assumes that all scores are equal."""
        score = self.tree.get_item(0)[:SCORE_BYTES]
        if self.tree.get_item(self.tree.count - 1).startswith(score):
            return self.find_rank(score, member)
        # Redis leaves this case unspecified. This result is right if the members are in order.
        return self._bisect_members(member, 0, self.tree.count)

    def count_below_score(self, score: float, includes_equal: bool) -> i64:
        encoded = encode_score(score)
        if includes_equal:
            encoded = pack_u64(int(read_u64_be(encoded, 0)) + 1)
        return self.tree.bisect(encoded)

    def add_member(self, member: bytes, score: bytes) -> None:
        """Add `member`, which must be missing."""
        self.mark_modified()
        if len(member) > _MAX_LITERAL_MEMBER_BYTES:
            self._has_had_long_member = True
        if self.table is None and (
            self._has_had_long_member or self.tree.count >= MAX_INLINE_SORTED_SET_COUNT
        ):
            self._create_table()
        self.size_bytes += SCORE_BYTES + len(member)
        table = self.table
        if table is not None and (not self.detached_item_count or table.get(member) is None):
            table.insert(member, score)
        else:
            self._replace_score(member, score)
        self.insert_item(self.find_rank(score, member), _encode_item(member, score))

    def fill(self, elements: list[bytes]) -> None:
        """Add `elements`, which ascend, to an empty set. It replaces them with their items."""
        self.mark_modified()
        for element in elements:
            self.size_bytes += len(element)
            if len(element) > MAX_LITERAL_ITEM_BYTES:
                self._has_had_long_member = True
        if self._has_had_long_member or len(elements) > MAX_INLINE_SORTED_SET_COUNT:
            table = self.table = ElementTable(self.cache, self.tree.get_prefix())
            for index, element in enumerate(elements):
                member, score = element[SCORE_BYTES:], element[:SCORE_BYTES]
                table.insert(member, score)
                if len(element) > MAX_LITERAL_ITEM_BYTES:
                    elements[index] = _encode_item(member, score)
        self.tree.append_items(self, elements)

    def update_score(self, member: bytes, old_score: bytes, score: bytes) -> None:
        self.mark_modified()
        rank = self.find_rank(old_score, member)
        self.tree.remove_run(self, rank, rank + 1)
        self._replace_score(member, score)
        self.insert_item(self.find_rank(score, member), _encode_item(member, score))

    def free_items(self, items: list[bytes], is_detached: bool) -> None:
        table = self.table
        for item in items:
            self.size_bytes -= SCORE_BYTES + _get_member_size(item)
            if table is None:
                continue
            if is_detached:
                self._free_detached_item(table, item)
            else:
                table.delete(self.load_member(item))

    def compact(self) -> None:
        """Drop the table of a set that has shrunk to a quarter of the inline limit."""
        table = self.table
        if table is None or self._has_had_long_member:
            return
        if 4 * self.tree.count <= MAX_INLINE_SORTED_SET_COUNT:
            for item in self._list_items():
                table.delete(item[SCORE_BYTES:])
            self.table = None

    def _free_detached_item(self, table: ElementTable, item: bytes) -> None:
        # Since it was detached, the member may have been added, and even removed, again.
        member, score = self._find_member(item), item[:SCORE_BYTES]
        if member is not None and table.get(member) == score and self.is_stale(member, score):
            table.delete(member)

    def _find_member(self, item: bytes) -> bytes | None:
        table = self.table
        if table is None or len(item) <= MAX_LITERAL_ITEM_BYTES:
            return item[SCORE_BYTES:]
        return table.find_long_member(item[MAX_LITERAL_ITEM_BYTES:-_SIZE_BYTES])

    def _bisect_members(self, member: bytes, start: i64, stop: i64) -> i64:
        """Return the first rank of a range with equal scores whose member is at least `member`."""
        while start < stop:
            middle = (start + stop) // 2
            if self.load_member(self.tree.get_item(middle)) < member:
                start = middle + 1
            else:
                stop = middle
        return start

    def _replace_score(self, member: bytes, score: bytes) -> None:
        if self.table is not None:
            self.table.update(member, score)

    def _list_items(self) -> list[bytes]:
        items: list[bytes] = []
        while len(items) < self.tree.count:
            items += self.tree.read_run(len(items), self.tree.count)
        return items

    def _create_table(self) -> None:
        table = ElementTable(self.cache, self.tree.get_prefix())
        for item in self._list_items():
            table.insert(item[SCORE_BYTES:], item[:SCORE_BYTES])
        self.table = table


class SortedSetType(TreeValueType):
    """The `ValueType` of sorted sets."""

    def __init__(self, keyspace: Keyspace, tree_cache: TreeCache) -> None:
        super().__init__(keyspace, tree_cache, _TYPE_NAME, _TYPE_TAG, is_sorted=True)

    def construct_value(self, db: int, key: bytes, object_id: int) -> TreeValue:
        return SortedSetValue(self.keyspace, db, key, object_id)


def create_sorted_set(keyspace: Keyspace, db: int, key: bytes) -> SortedSetValue:
    """Replace any value of `key` with an empty sorted set, to which the caller adds a member."""
    sorted_set_type = keyspace.types.get_by_tag(_TYPE_TAG)
    assert isinstance(sorted_set_type, SortedSetType)
    value = sorted_set_type.create_value(db, key)
    assert isinstance(value, SortedSetValue)
    return value
