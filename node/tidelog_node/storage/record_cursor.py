"""Finds and reads the records in verified pages, and verifies each record that it uses."""

from typing import final

import zstandard
from mypy_extensions import i64, u64

from tidelog_node.storage.page_format import Page
from tidelog_node.storage.pages import PageVerifier
from tidelog_node.storage.value_format import (
    TRAILER_BYTES,
    describe_invalid_record,
    get_checksum,
    get_compression_flag,
    has_valid_checksum,
    matches_key,
    matches_record,
)


@final
class RecordCursor:
    """A position in one commit's records. Only `seek` and `seek_range` may be called first."""

    def __init__(self, verifier: PageVerifier) -> None:
        self._verifier = verifier
        self._leaf: Page
        # After a seek, it may equal the leaf's node count.
        self._index: i64 = 0
        self._decompressor: zstandard.ZstdDecompressor | None = None

    def seek(self, key: bytes) -> bool:
        """Move to `key` and return True, or prove that it is missing and return False.

        If a corrupt key makes the binary search go wrong, it ends next to that key. Verifying both
        adjacent keys therefore proves that `key` is missing.
        """
        leaf = self._leaf = self._verifier.find_leaf(key)
        index = self._index = leaf.bisect(key, 0, False)
        if index < leaf.node_count and leaf.compare_key(index, key) == 0:
            return True
        if leaf.verified_gap_index != index:
            self._verify_adjacent_keys(leaf, index)
            leaf.verified_gap_index = index
        return False

    def seek_range(self, key: bytes, reverse: bool) -> bytes | None:
        """Move to the first key from `key` on, or with `reverse` to the last key before it.

        Return that key, or None if there is none.
        """
        if self.seek(key):
            self._read_verified_key(self._leaf, self._index)
        if not reverse:
            self._index -= 1
        return self._move(reverse)

    def advance(self, current_key: bytes, reverse: bool) -> bytes | None:
        """Move to the adjacent record, and return its key or None."""
        key = self._move(reverse)
        if key is not None and (key >= current_key if reverse else key <= current_key):
            raise self._verifier.build_corruption_error(
                f"its records are out of order at key {key.hex()}"
            )
        return key

    def read_value(self, key: bytes) -> bytes:
        """Return the verified value of the current record, whose key is `key`."""
        leaf, index = self._leaf, self._index
        is_inline, start, end = leaf.locate_value(index)
        if is_inline:
            data = leaf.data
            content = data[start : end - TRAILER_BYTES]
        else:
            content = self._verifier.read_file(start, end - TRAILER_BYTES)
            data, end = self._read_trailer(leaf, index)
        if not leaf.is_verified(index):
            if not matches_record(key, content, data, end):
                raise self._verifier.build_corruption_error(describe_invalid_record(key))
            if is_inline:
                leaf.mark_verified(index)
        if not get_compression_flag(data, end):
            return content
        decompressor = self._decompressor
        if decompressor is None:
            decompressor = self._decompressor = zstandard.ZstdDecompressor()
        return decompressor.decompress(content)

    def read_stored(self, key: bytes) -> bytes:
        """Like `read_value`, but return the stored form."""
        is_inline, start, end = self._leaf.locate_value(self._index)
        stored = self._leaf.data[start:end] if is_inline else self._verifier.read_file(start, end)
        if not has_valid_checksum(key, stored):
            raise self._verifier.build_corruption_error(describe_invalid_record(key))
        return stored

    def read_checksum(self) -> u64:
        """Return the checksum in the current record's trailer, without verifying it."""
        data, end = self._read_trailer(self._leaf, self._index)
        return get_checksum(data, end)

    def _verify_adjacent_keys(self, leaf: Page, index: i64) -> None:
        """Verify the keys at `index` and before it, either of which may be in another leaf."""
        if index < leaf.node_count:
            self._read_verified_key(leaf, index)
        elif next_leaf := self._verifier.find_next_leaf(leaf):
            self._read_verified_key(next_leaf, 0)
        if index > 0:
            self._read_verified_key(leaf, index - 1)
        elif previous_leaf := self._verifier.find_previous_leaf(leaf):
            self._read_verified_key(previous_leaf, previous_leaf.node_count - 1)

    def _move(self, reverse: bool) -> bytes | None:
        leaf = self._leaf
        index = self._index - 1 if reverse else self._index + 1
        if not 0 <= index < leaf.node_count:
            verifier = self._verifier
            sibling = (
                verifier.find_previous_leaf(leaf) if reverse else verifier.find_next_leaf(leaf)
            )
            if sibling is None:
                return None
            leaf = self._leaf = sibling
            index = leaf.node_count - 1 if reverse else i64(0)
        self._index = index
        return self._read_verified_key(leaf, index)

    def _read_verified_key(self, leaf: Page, index: i64) -> bytes:
        key = leaf.get_key(index)
        if leaf.is_verified(index):
            return key
        data, end = self._read_trailer(leaf, index)
        if not matches_key(key, data, end):
            raise self._verifier.build_corruption_error(describe_invalid_record(key))
        return key

    def _read_trailer(self, leaf: Page, index: i64) -> tuple[bytes, i64]:
        """Return bytes that contain a record's trailer, and the offset at which it ends."""
        is_inline, _, end = leaf.locate_value(index)
        if is_inline:
            return leaf.data, end
        return self._verifier.read_file(end - TRAILER_BYTES, end), TRAILER_BYTES
