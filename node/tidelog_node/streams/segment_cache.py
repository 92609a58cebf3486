"""Bounds the memory of the stored segments that all streams have loaded."""

import weakref
from collections import deque
from typing import Final

from mypy_extensions import i64

from tidelog_node.heap import release_free_memory
from tidelog_node.keyspace.values import ValueCache
from tidelog_node.limits import MIB
from tidelog_node.streams.segment import COLUMN_BYTES, Segment, find_segment_index

_BASE_LIMIT_BYTES: Final = 24 * MIB
# The cache remembers about this many evicted segments, and grows if they are loaded again.
_MAX_EVICTED_COUNT: Final = 1024
_RETURN_STEP_BYTES: Final = 8 * MIB
_SEGMENT_OVERHEAD_BYTES: Final = 512


class SegmentCache:
    """A FIFO cache of loaded segments, and the segments that lazy replies share.

    While a larger cache would have had more hits, it borrows the part of one half of the value
    cache that values do not use. A scan loads each segment once, so it borrows nothing.
    """

    def __init__(self, value_cache: ValueCache, segment_bytes: int) -> None:
        self.value_cache = value_cache
        # The size at which a stream's tail is sealed.
        self.segment_bytes: i64 = segment_bytes
        # Oldest first, each with its stream's prefix and sorted list of loaded segments.
        self._segments: deque[tuple[bytes, list[Segment], Segment]] = deque()
        self.cached_bytes: i64 = 0
        self._borrowed_bytes: i64 = 0
        # The stream prefix and the first position of recently evicted segments.
        self._evicted_keys: set[tuple[bytes, int]] = set()
        # The segments that lazy replies are sending, by generation, stream prefix and position.
        # Each is in a set of its own, because a set can be weakly referenced.
        self._holders: weakref.WeakValueDictionary[tuple[int, bytes, int], set[Segment]] = (
            weakref.WeakValueDictionary()
        )
        self._generation = 0

    def add(self, prefix: bytes, stream_segments: list[Segment], segment: Segment) -> None:
        """Account for `segment`, which was added to `stream_segments`, and evict older ones."""
        size_bytes = _estimate_segment_bytes(segment)
        self._segments.append((prefix, stream_segments, segment))
        self.cached_bytes += size_bytes
        # The margin keeps a small growth of the values from making it return memory at once.
        can_borrow = self._borrowed_bytes + size_bytes + MIB <= self._get_unused_bytes()
        # A miss is costly because it loads entries that the read does not need.
        can_borrow = can_borrow and segment.stop - segment.start > 1
        if can_borrow and (prefix, int(segment.start)) in self._evicted_keys:
            self._borrowed_bytes += size_bytes
        self._evict_segments()

    def return_borrowed_memory(self) -> None:
        """Shrink the cache if values need memory that it has borrowed."""
        if self._borrowed_bytes and self._borrowed_bytes > self._get_unused_bytes():
            self._borrowed_bytes = max(self._get_unused_bytes() - _RETURN_STEP_BYTES, 0)
            self._evict_segments()
            # Values are small objects, whose allocator cannot reuse the memory of segments.
            release_free_memory()

    def _get_unused_bytes(self) -> i64:
        values = self.value_cache
        return max(values.max_bytes // 2 - values.cached_bytes - values.lazily_loaded_bytes, 0)

    def _evict_segments(self) -> None:
        max_bytes = _BASE_LIMIT_BYTES + self._borrowed_bytes
        while self.cached_bytes > max_bytes and len(self._segments) > 1:
            prefix, stream_segments, segment = self._segments.popleft()
            self.cached_bytes -= _estimate_segment_bytes(segment)
            if len(self._evicted_keys) == _MAX_EVICTED_COUNT:
                self._evicted_keys.clear()
            self._evicted_keys.add((prefix, int(segment.start)))
            index = find_segment_index(stream_segments, segment.start)
            if index < len(stream_segments) and stream_segments[index] is segment:
                del stream_segments[index]

    def get_segment_holder(self, prefix: bytes, position: int) -> set[Segment]:
        """Return the set through which replies share the segment at `position`. It starts empty."""
        return self._holders.setdefault((self._generation, prefix, position), set())

    def expire_replies(self, prefix: bytes) -> None:
        """Expire the lazy replies of a stream whose positions are about to be reused."""
        self._generation += 1
        self.value_cache.pins.expire_all(prefix)


def _estimate_segment_bytes(segment: Segment) -> i64:
    column_bytes = (segment.stop - segment.start) * COLUMN_BYTES
    return len(segment.record) + column_bytes + _SEGMENT_OVERHEAD_BYTES
