"""Reads the pages of LMDB's B+ tree from its file, and verifies each one before it is used.

LMDB trusts its pages, so a corrupt count, offset or child pointer would hide records or crash the
process. All reads therefore use verified copies and never call LMDB, and a write first verifies the
pages that LMDB will use.
"""

import os
from io import FileIO
from typing import Final, final

from librt.strings import BytesWriter, read_i64_le, read_u16_le
from mypy_extensions import i64

from tidelog_node.errors import CorruptionError
from tidelog_node.storage.overlay import MAX_KEY_BYTES, StoreClosedError
from tidelog_node.storage.page_cache import PageCache
from tidelog_node.storage.page_format import Page

# Offsets of fields in each of the file's two header pages.
_DEPTH_OFFSET: Final = 94
_LEAF_COUNT_OFFSET: Final = 104
_ROOT_OFFSET: Final = 128
_TRANSACTION_OFFSET: Final = 144

_MAX_KEY_SENTINEL: Final = b"\xff" * (MAX_KEY_BYTES + 1)
DEFAULT_PAGE_CACHE_BYTES: Final = 512 * 1024


@final
class PageVerifier:
    """Verifies the tree of one commit, which an open transaction must hold. Not thread-safe."""

    def __init__(
        self,
        file: FileIO,
        page_bytes: i64,
        transaction_id: int,
        max_cache_bytes: i64 = DEFAULT_PAGE_CACHE_BYTES,
    ) -> None:
        self._file = file
        self.is_closed = False
        self._page_bytes = page_bytes
        self._file_page_count: i64 = os.fstat(file.fileno()).st_size // page_bytes
        self._scratch = BytesWriter()
        self._scratch.write(bytes(page_bytes))
        header_number: i64 = transaction_id % 2
        self._header = self._read_page(header_number)
        if read_i64_le(self._header, _TRANSACTION_OFFSET) != transaction_id:
            raise self._build_page_error(header_number)
        self._root: Page | None = None
        leaf_count = read_i64_le(self._header, _LEAF_COUNT_OFFSET)
        self._cache = PageCache(max_cache_bytes // page_bytes, leaf_count)
        # Sequential access needs two comparisons with these leaves instead of a tree search.
        self._last_leaf: Page | None = None
        self._deletable_leaf: Page | None = None
        # The size of the leaves that `find_leaf` has moved to. Keys in order visit each once.
        self.visited_bytes: i64 = 0

    def close(self) -> None:
        """Free the cached pages. Any later lookup raises StoreClosedError."""
        self.is_closed = True
        self._root = self._last_leaf = self._deletable_leaf = None
        self._cache.clear()

    def find_leaf(self, key: bytes) -> Page:
        leaf = self._last_leaf
        if leaf is None or not leaf.covers_key(key):
            leaf = self._last_leaf = self._descend(key, False, False)
            self.visited_bytes += self._page_bytes
        return leaf

    def find_next_leaf(self, leaf: Page) -> Page | None:
        return None if leaf.high == _MAX_KEY_SENTINEL else self._descend(leaf.high, False, False)

    def find_previous_leaf(self, leaf: Page) -> Page | None:
        return self._descend(leaf.low, True, False) if leaf.low else None

    def check_for_delete(self, key: bytes) -> None:
        """Verify the pages that deleting `key` may merge, and the next leaf, to which it may move.

        A merge would mask their corruption.
        """
        leaf = self._deletable_leaf
        if leaf is None or not leaf.covers_key(key):
            leaf = self._deletable_leaf = self._descend(key, False, True)
            self.find_next_leaf(leaf)

    def read_file(self, start: i64, stop: i64) -> bytes:
        if self.is_closed or self._file.closed:
            raise StoreClosedError(str(self._file.name))
        data = os.pread(self._file.fileno(), stop - start, start)
        if len(data) < stop - start:
            raise self._build_page_error(start // self._page_bytes)
        return data

    def build_corruption_error(self, problem: str) -> CorruptionError:
        return CorruptionError(str(self._file.name), problem)

    def _descend(self, key: bytes, is_before_key: bool, with_siblings: bool) -> Page:
        page = self._root
        if page is None:
            number = read_i64_le(self._header, _ROOT_OFFSET)
            height = i64(read_u16_le(self._header, _DEPTH_OFFSET))
            page = self._root = self._load_page(number, height, b"", _MAX_KEY_SENTINEL)
        while page.height > 1:
            index = page.bisect(key, 1, not is_before_key) - 1
            if with_siblings:
                self._get_child(page, max(index - 1, 0))
                self._get_child(page, min(index + 1, page.node_count - 1))
            page = self._get_child(page, index)
        return page

    def _get_child(self, parent: Page, index: i64) -> Page:
        page = parent.children[index]
        if page is None:
            low = parent.get_key(index) if index > 0 else parent.low
            high = parent.get_key(index + 1) if index + 1 < parent.node_count else parent.high
            page = self._load_page(parent.get_child_number(index), parent.height - 1, low, high)
            self._cache.add_page(parent, index, page)
        return page

    def _load_page(self, number: i64, height: i64, low: bytes, high: bytes) -> Page:
        page = Page(self._read_page(number), number, height, low, high)
        if not page.is_valid(self._file_page_count, self._scratch):
            self._scratch.truncate(0)
            self._scratch.write(bytes(self._page_bytes))
            raise self._build_page_error(number)
        return page

    def _read_page(self, number: i64) -> bytes:
        if not 0 <= number < self._file_page_count:
            raise self._build_page_error(number)
        return self.read_file(number * self._page_bytes, (number + 1) * self._page_bytes)

    def _build_page_error(self, number: i64) -> CorruptionError:
        return self.build_corruption_error(f"page {number}, or the pointer to it, is corrupt")
