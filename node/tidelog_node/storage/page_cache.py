"""Bounds the memory of verified pages. A cached page is linked from its parent's `children`."""

from collections import deque
from typing import Final, final

from mypy_extensions import i64

from tidelog_node.storage.page_format import Page

# So that a tree whose branches fill the cache still keeps its most recent leaves.
_MIN_PAGES_PER_LEVEL: Final = 32
# A cache is selective if the tree's leaves would fill it over this many times.
_SELECTIVE_RATIO: Final = 2
# A smaller cache stays in the CPU's cache, so filling it costs nothing.
_MIN_SELECTIVE_PAGE_COUNT: Final = 256


@final
class PageCache:
    """Evicts the oldest page of the lowest level, because a higher page serves more lookups.

    Caching a leaf that is never read again doubles the cost of reading it. So a selective cache
    admits a leaf only if it has recently rejected that leaf.
    """

    def __init__(self, max_page_count: i64, leaf_count: i64) -> None:
        self._free_page_count = max_page_count
        is_selective = _MIN_SELECTIVE_PAGE_COUNT <= max_page_count < leaf_count // _SELECTIVE_RATIO
        # A direct-mapped table of page numbers, which is empty unless the cache is selective.
        self._rejected_numbers = [0] * (max_page_count if is_selective else i64(0))
        # For each level from the leaves up: the parent of each page, and the page's index in it.
        self._levels: list[deque[tuple[Page, int]]] = []

    def add_page(self, parent: Page, index: i64, page: Page) -> None:
        if page.height == 1 and len(self._rejected_numbers):
            slot = page.number % len(self._rejected_numbers)
            if self._rejected_numbers[slot] != page.number:
                self._rejected_numbers[slot] = page.number
                return
        if self._free_page_count <= 0:
            self._evict_page()
        while len(self._levels) < page.height:
            self._levels.append(deque())
        self._levels[page.height - 1].append((parent, int(index)))
        self._free_page_count -= 1
        parent.children[index] = page

    def clear(self) -> None:
        self._levels = []

    def _evict_page(self) -> None:
        for level in self._levels:
            if len(level) > _MIN_PAGES_PER_LEVEL:
                parent, index = level.popleft()
                parent.children[index] = None
                self._free_page_count += 1
                return
