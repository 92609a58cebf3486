"""Parses, verifies and searches one page of LMDB's B+ tree.

Pages have no checksums, but they have invariants that are cheap to check: a page contains its own
number, its nodes exactly fill its end, and its keys lie between two keys of its parent.

    page = number (8) | unused (2) | kind (2) | end of offsets (2) | start of nodes (2) | offsets
    node = size of value, or child's number (4) | flags (2) | size of key (2) | key | value
"""

from typing import Final, final

from librt.strings import BytesWriter, read_i64_le, read_u16_le, read_u32_le, read_u64_be
from mypy_extensions import i64, u64

from tidelog_node.storage.byte_ranges import (
    compare_range,
    compare_ranges,
    count_common_bytes,
)
from tidelog_node.storage.value_format import TRAILER_BYTES

_PAGE_HEADER_BYTES: Final = 16
_NODE_HEADER_BYTES: Final = 8
_BRANCH: Final = 1
_LEAF: Final = 2
# Marks a node whose value is in overflow pages. The node holds the first page's number.
_OVERFLOW_FLAG: Final = 1
_WORD_BYTES: Final = 8


@final
class Page:
    """A page that covers the keys from `low` up to but excluding `high`. A leaf has `height` 1.

    Its other methods are safe only if `is_valid` has returned True.
    """

    def __init__(self, data: bytes, number: i64, height: i64, low: bytes, high: bytes) -> None:
        self.data = data
        self.number = number
        self.height = height
        self.low = low
        self.high = high
        self.node_count: i64 = (i64(read_u16_le(data, 12)) - _PAGE_HEADER_BYTES) >> 1
        # The children of a branch that are in the `PageCache`.
        self.children: list[Page | None] = _NO_CHILDREN if height == 1 else [None] * self.node_count
        # Every key from `low` to `high` starts with the same bytes.
        self._prefix_bytes = count_common_bytes(low, high)
        # The last run of adjacent inline records that matched their checksums. `data` is a copy,
        # so they cannot change.
        self._verified_start: i64 = 0
        self._verified_stop: i64 = 0
        # The index at which a key was last proved missing. New keys that ascend share one.
        self.verified_gap_index: i64 = -1

    def is_valid(self, file_page_count: i64, scratch: BytesWriter) -> bool:
        """`scratch` is a page of zeros. It is that again if the result is True."""
        data = self.data
        kind = _LEAF if self.height == 1 else _BRANCH
        return (
            read_i64_le(data, 0) == self.number
            and read_u16_le(data, 10) == kind
            and self._has_valid_nodes(file_page_count, scratch)
            and self._has_valid_keys()
        )

    def is_verified(self, index: i64) -> bool:
        return self._verified_start <= index < self._verified_stop

    def mark_verified(self, index: i64) -> None:
        if index == self._verified_stop:
            self._verified_stop += 1
        elif index == self._verified_start - 1:
            self._verified_start = index
        else:
            self._verified_start, self._verified_stop = index, index + 1

    def covers_key(self, key: bytes) -> bool:
        return self.low <= key < self.high

    def bisect(self, key: bytes, start: i64, includes_equal: bool) -> i64:
        """Return the first index from `start` on whose key is not less than `key`.

        With `includes_equal`, an equal key counts as less. `key` must be from `low` to `high`, so
        the word after their common prefix decides most comparisons.
        """
        data, stop = self.data, self.node_count
        key_bytes: i64 = len(key)
        has_word = key_bytes >= _WORD_BYTES
        word_offset = min(self._prefix_bytes, key_bytes - _WORD_BYTES) if has_word else i64(0)
        word = read_u64_be(key, word_offset) if has_word else u64(0)
        limit = i64(includes_equal)
        while start < stop:
            middle = (start + stop) >> 1
            offset = i64(read_u16_le(data, _PAGE_HEADER_BYTES + 2 * middle)) + _NODE_HEADER_BYTES
            end = offset + i64(read_u16_le(data, offset - 2))
            offset += word_offset
            own_word = read_u64_be(data, offset) if has_word and offset + 8 <= end else word
            if own_word < word or (
                own_word == word
                and compare_ranges(data, offset, end, key, word_offset, key_bytes) < limit
            ):
                start = middle + 1
            else:
                stop = middle
        return start

    def compare_key(self, index: i64, key: bytes) -> i64:
        """Like `compare_range`, for the key at `index`."""
        offset = self._get_node_offset(index)
        return compare_range(self.data, offset + _NODE_HEADER_BYTES, self._get_key_end(offset), key)

    def get_key(self, index: i64) -> bytes:
        """A branch's first node has no key of its own."""
        offset = self._get_node_offset(index)
        return self.data[offset + _NODE_HEADER_BYTES : self._get_key_end(offset)]

    def get_child_number(self, index: i64) -> i64:
        offset = self._get_node_offset(index)
        return i64(read_u32_le(self.data, offset)) | i64(read_u16_le(self.data, offset + 4)) << 32

    def locate_value(self, index: i64) -> tuple[bool, i64, i64]:
        """Return whether a stored value is inline, and its range in `data` or else in the file."""
        data, offset = self.data, self._get_node_offset(index)
        is_inline = read_u16_le(data, offset + 4) == 0
        start = self._get_key_end(offset)
        if not is_inline:
            start = read_i64_le(data, start) * len(data) + _PAGE_HEADER_BYTES
        return is_inline, start, start + i64(read_u32_le(data, offset))

    def _get_node_offset(self, index: i64) -> i64:
        return i64(read_u16_le(self.data, _PAGE_HEADER_BYTES + 2 * index))

    def _get_key_end(self, offset: i64) -> i64:
        return offset + _NODE_HEADER_BYTES + i64(read_u16_le(self.data, offset + 6))

    def _compare_nodes(self, index: i64, other_index: i64) -> i64:
        offset, other_offset = self._get_node_offset(index), self._get_node_offset(other_index)
        return compare_ranges(
            self.data,
            offset + _NODE_HEADER_BYTES,
            self._get_key_end(offset),
            self.data,
            other_offset + _NODE_HEADER_BYTES,
            self._get_key_end(other_offset),
        )

    def _has_valid_nodes(self, file_page_count: i64, is_node_start: BytesWriter) -> bool:
        """Return whether the nodes exactly fill the page's end, and each has one offset."""
        data = self.data
        page_bytes: i64 = len(data)
        offsets_end = i64(read_u16_le(data, 12))
        offset = i64(read_u16_le(data, 14))
        if offsets_end & 1 or not _PAGE_HEADER_BYTES < offsets_end <= offset:
            return False
        node_count: i64 = 0
        while offset + _NODE_HEADER_BYTES <= page_bytes:
            is_node_start[offset] = 1
            node_count += 1
            end = offset + _NODE_HEADER_BYTES + i64(read_u16_le(data, offset + 6))
            if self.height == 1:
                value_bytes = i64(read_u32_le(data, offset))
                flags = i64(read_u16_le(data, offset + 4))
                if value_bytes < TRAILER_BYTES:
                    return False
                if flags == _OVERFLOW_FLAG and end + 8 <= page_bytes:
                    page_count = (_PAGE_HEADER_BYTES + value_bytes + page_bytes - 1) // page_bytes
                    if not 0 <= read_i64_le(data, end) <= file_page_count - page_count:
                        return False
                    value_bytes = 8
                elif flags:
                    return False
                end += value_bytes
            offset = (end + 1) & ~1
        if offset != page_bytes or node_count != self.node_count:
            return False
        for index in range(node_count):
            offset = i64(read_u16_le(data, _PAGE_HEADER_BYTES + 2 * index))
            if offset >= page_bytes or not is_node_start[offset]:
                return False
            is_node_start[offset] = 0
        return True

    def _has_valid_keys(self) -> bool:
        """The key hashes in a leaf's records protect its other keys."""
        first_index = i64(self.height != 1)
        last_index = self.node_count - 1
        if last_index < first_index:
            return self.low <= self.high
        if self.compare_key(first_index, self.low) < 0:
            return False
        if self.height == 1:
            return (
                self._compare_nodes(0, last_index) <= 0
                and self.compare_key(last_index, self.high) < 0
            )
        for index in range(first_index, last_index):
            if self._compare_nodes(index, index + 1) > 0:
                return False
        return self.compare_key(last_index, self.high) <= 0


_NO_CHILDREN: Final[list[Page | None]] = []
