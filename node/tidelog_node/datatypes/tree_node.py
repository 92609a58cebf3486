"""One node of a `CountedTree`. It is packed in memory as it is on disk, so loading it is a copy."""

from typing import Final, TypeAlias, final

from librt.strings import BytesWriter, read_u16_le, read_u64_be, write_u16_le
from mypy_extensions import i64, u16

from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.storage.byte_ranges import compare_range, is_range_equal, prefetch_bytes

# The arguments of `TreeNode`.
NodeFields: TypeAlias = tuple[bytes, bytes, bytes, list[int]]

# The approximate memory of a cached node, excluding its contents.
_NODE_OVERHEAD_BYTES: Final = 448

_END_BYTES: Final = 2
_ID_BYTES: Final = 8
# Leaves share it, so it is never modified.
_NO_COUNTS: Final[list[int]] = []


@final
class TreeNode:
    """A leaf, or a branch. `data` holds its items, and `ends` the offset at which each one ends.

    A branch has an item, an ID and an item count for each child. In a sorted tree, that item is a
    separator: it follows the items of the earlier children, and does not follow any of its child's.
    """

    def __init__(self, data: bytes, ends: bytes, child_ids: bytes, counts: list[int]) -> None:
        self.data = data
        self._ends = ends
        self._child_ids = child_ids
        self.counts = counts or _NO_COUNTS
        self.width: i64 = len(ends) // _END_BYTES
        # What it added to `ValueCache.dirty_bytes`. It is 0 unless the node is dirty.
        self.dirty_bytes: i64 = 0
        self.has_record = False

    def prefetch(self) -> i64:
        return prefetch_bytes(self.data) + prefetch_bytes(self._ends)

    def get_fields(self) -> NodeFields:
        return self.data, self._ends, self._child_ids, self.counts

    def is_leaf(self) -> bool:
        return len(self.counts) == 0

    def count_items(self) -> int:
        return int(self.width) if self.is_leaf() else sum(self.counts)

    def get_size_bytes(self) -> i64:
        return len(self.data) + len(self._ends) + len(self._child_ids)

    def estimate_memory_bytes(self) -> i64:
        return _NODE_OVERHEAD_BYTES + self.get_size_bytes() + 8 * len(self.counts)

    def get_item(self, index: i64) -> bytes:
        return self.data[self._get_offset(index) : self._get_offset(index + 1)]

    def get_items(self, start: i64, stop: i64) -> list[bytes]:
        """`stop` may exceed `width`."""
        return [self.get_item(index) for index in range(start, min(stop, self.width))]

    def get_child_id(self, index: i64) -> int:
        return int(read_u64_be(self._child_ids, _ID_BYTES * index))

    def bisect(self, item: bytes) -> i64:
        """Return the number of items that are less than `item`."""
        start: i64 = 0
        stop = self.width
        while start < stop:
            middle = (start + stop) >> 1
            offset, end = self._get_offset(middle), self._get_offset(middle + 1)
            if compare_range(self.data, offset, end, item) < 0:
                start = middle + 1
            else:
                stop = middle
        return start

    def find_by_suffix(self, prefix_bytes: i64, suffix: bytes) -> bytes | None:
        item_bytes: i64 = prefix_bytes + len(suffix)
        offset: i64 = 0
        for index in range(self.width):
            end = self._get_offset(index + 1)
            if end - offset == item_bytes and is_range_equal(
                self.data, offset + prefix_bytes, suffix
            ):
                return self.data[offset:end]
            offset = end
        return None

    def find_by_prefix(self, start: i64, stop: i64, prefix: bytes, is_whole: bool) -> list[int]:
        """Return the indexes of the items that start with `prefix`, or if `is_whole` equal it."""
        indexes: list[int] = []
        prefix_bytes: i64 = len(prefix)
        offset = self._get_offset(start)
        for index in range(start, stop):
            end = self._get_offset(index + 1)
            fits = end - offset == prefix_bytes if is_whole else end - offset >= prefix_bytes
            if fits and is_range_equal(self.data, offset, prefix):
                indexes.append(int(index))
            offset = end
        return indexes

    def insert_item(self, index: i64, item: bytes) -> None:
        offset = self._get_offset(index)
        ends = BytesWriter()
        ends.write(self._ends[: _END_BYTES * index])
        write_u16_le(ends, u16(offset + len(item)))
        self._write_ends(ends, index, len(item))
        self._set_items(b"".join([self.data[:offset], item, self.data[offset:]]), ends)

    def append_items(self, items: list[bytes]) -> None:
        ends = BytesWriter()
        ends.write(self._ends)
        offset: i64 = len(self.data)
        for item in items:
            offset += len(item)
            write_u16_le(ends, u16(offset))
        self._set_items(self.data + b"".join(items), ends)

    def remove_items(self, start: i64, stop: i64) -> None:
        start_offset, stop_offset = self._get_offset(start), self._get_offset(stop)
        ends = BytesWriter()
        ends.write(self._ends[: _END_BYTES * start])
        self._write_ends(ends, stop, start_offset - stop_offset)
        self._set_items(self.data[:start_offset] + self.data[stop_offset:], ends)

    def remove_matches(self, start: i64, stop: i64, item: bytes) -> int:
        """Remove and count the items equal to `item` in a range. `stop` may exceed `width`."""
        old_width = self.width
        data, ends = BytesWriter(), BytesWriter()
        for index in range(old_width):
            own_item = self.get_item(index)
            if not start <= index < stop or own_item != item:
                data.write(own_item)
                write_u16_le(ends, u16(len(data)))
        self._set_items(data.getvalue(), ends)
        return int(old_width - self.width)

    def insert_child(self, index: i64, separator: bytes, child_id: int, count: int) -> None:
        self.insert_item(index, separator)
        ids, offset = self._child_ids, _ID_BYTES * index
        self._child_ids = b"".join([ids[:offset], pack_u64(child_id), ids[offset:]])
        if self.counts is _NO_COUNTS:
            self.counts = []
        self.counts.insert(index, count)

    def remove_child(self, index: i64) -> int:
        """Return the ID of the removed child."""
        child_id = self.get_child_id(index)
        self.remove_items(index, index + 1)
        ids, offset = self._child_ids, _ID_BYTES * index
        self._child_ids = ids[:offset] + ids[offset + _ID_BYTES :]
        self.counts.pop(index)
        return child_id

    def split_off(self, start: i64) -> "TreeNode":
        """Move the items or children from index `start` to a new node."""
        ids, offset = self._child_ids, _ID_BYTES * start
        sibling = TreeNode(self.data, self._ends, ids[offset:], self.counts[start:])
        sibling.remove_items(0, start)
        self.remove_items(start, self.width)
        self._child_ids, self.counts = ids[:offset], self.counts[:start]
        return sibling

    def append_node(self, sibling: "TreeNode") -> None:
        ends = BytesWriter()
        ends.write(self._ends)
        sibling._write_ends(ends, 0, len(self.data))
        self._set_items(self.data + sibling.data, ends)
        self._child_ids += sibling._child_ids
        if sibling.counts:
            self.counts = self.counts + sibling.counts

    def _get_offset(self, index: i64) -> i64:
        """Return the offset of an item in `data`. `index` may equal `width`."""
        return i64(read_u16_le(self._ends, _END_BYTES * (index - 1))) if index > 0 else i64(0)

    def _write_ends(self, output: BytesWriter, start: i64, shift: i64) -> None:
        """Write the end offsets from index `start` on, with `shift` added to each."""
        ends = self._ends
        for index in range(start, self.width):
            write_u16_le(output, u16(i64(read_u16_le(ends, _END_BYTES * index)) + shift))

    def _set_items(self, data: bytes, ends: BytesWriter) -> None:
        self.data, self._ends = data, ends.getvalue()
        self.width = len(ends) // _END_BYTES


def create_empty_node() -> TreeNode:
    return TreeNode(b"", b"", b"", _NO_COUNTS)


def decode_node(fields: NodeFields) -> TreeNode:
    return TreeNode(fields[0], fields[1], fields[2], fields[3])
