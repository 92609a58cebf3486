"""A stream's entries by position. A position counts the entries that were appended earlier.

Entries never move. Trimming advances `head`, and deleting a later entry leaves a tombstone.
"""

from typing import Final, final

from mypy_extensions import i64

from tidelog_node.keyspace.layout import ENTRIES, pack_u64
from tidelog_node.streams.segment_cache import SegmentCache
from tidelog_node.streams.segment_store import SegmentStore
from tidelog_node.streams.tombstones import TombstoneBitmap

_NO_TOMBSTONES: Final = TombstoneBitmap({})
_TOMBSTONES: Final = b"h"


@final
class EntryLog:
    """Combines the segments and the tombstones of one stream. `Stream` saves its counters."""

    def __init__(
        self, segment_cache: SegmentCache, stream_prefix: bytes, generation: int, saved_tail: bytes
    ) -> None:
        self._segment_cache = segment_cache
        self._cache = segment_cache.value_cache
        self._stream_prefix = stream_prefix
        # Part of the segments' record keys. It is incremented when positions restart at 0.
        self.generation = generation
        self.segments = SegmentStore(
            segment_cache, _get_prefix(stream_prefix, generation), saved_tail
        )
        # The number of live entries.
        self.length: i64 = 0
        # The position of the first entry, which is live unless `length` is 0.
        self.head: i64 = 0
        # The size of the bodies of the deleted entries after `head`.
        self.tombstone_bytes: i64 = 0
        self._loaded_tombstones: TombstoneBitmap | None = None
        self._has_head_moved = False
        # The ID at `head`, or -1 if it is not known. Finding it may load a segment.
        self._first_id = -1

    def get_tombstones(self) -> TombstoneBitmap:
        """Return the tombstones for reading. A log that has none needs no record lookup."""
        if self.length == self.segments.stop - self.head:
            return _NO_TOMBSTONES
        return self._load_tombstones()

    def get_size_bytes(self) -> int:
        """Return the size of the live entries' bodies."""
        if self.length == 0:
            return 0
        return self.segments.end_offset - self._get_start_offset(self.head) - self.tombstone_bytes

    def get_id(self, position: i64) -> int:
        return self.segments.get_segment(position).get_id(position)

    def get_first_id(self) -> int:
        """Return the ID of the first entry; 0 if there is none."""
        if self.length == 0:
            return 0
        if self._first_id == -1:
            self._first_id = self.get_id(self.head)
        return self._first_id

    def get_id_by_rank(self, rank: int) -> int:
        """Return the ID of the `rank`th live entry, counted from 1."""
        return self.get_id(self.skip_oldest(rank) - 1)

    def get_last_position(self) -> i64:
        return self.get_tombstones().find_previous_live(self.head, self.segments.stop)

    def skip_oldest(self, count: int) -> i64:
        """Return the position after the oldest `count` live entries."""
        count = min(count, self.length)
        return self.get_tombstones().skip_forward(self.head, self.segments.stop, count)

    def round_trim_count(self, count: int, step: i64) -> int:
        """Return how many of the oldest `count` entries lie in whole blocks of `step` positions."""
        if count >= self.length:
            return self.length
        tombstones = self.get_tombstones()
        position = tombstones.find_next_live(self.skip_oldest(count), self.segments.stop)
        return tombstones.count_live(self.head, max(self.head, position - position % step))

    def count_excess_entries(self, max_bytes: int) -> int:
        """Return how many of the oldest entries to remove so the bodies fit in `max_bytes`."""
        excess_bytes = self.get_size_bytes() - max_bytes
        tombstones = self.get_tombstones()
        count: i64 = 0
        start = self.head
        while excess_bytes > 0:
            self._cache.preemption.add_work(3)
            stop = tombstones.find_next_deleted(start, self.segments.stop)
            target_offset = self._get_start_offset(start) + excess_bytes
            excess_bytes = target_offset - self._get_end_offset(stop - 1)
            low, high = start, stop - 1
            while excess_bytes <= 0 and low < high:
                # Exponential search keeps the usual small trim within the first segment.
                middle = min((low + high) >> 1, low + (low - start))
                if self._get_end_offset(middle) < target_offset:
                    low = middle + 1
                else:
                    high = middle
            count += high + 1 - start
            start = tombstones.find_next_live(stop, self.segments.stop)
        return count

    def remove(self, start: i64, stop: i64) -> i64:
        """Remove the live entries at positions `start` to `stop - 1`, and return their count."""
        tombstones = self.get_tombstones()
        self._cache.preemption.add_work(3 + tombstones.estimate_work(start, stop))
        count = tombstones.count_live(start, stop)
        if count == 0:
            return 0
        if start > self.head:
            self.tombstone_bytes += self._count_live_bytes(start, stop)
            tombstones = self._load_tombstones()
            tombstones.add(start, stop)
            self.segments.reclaim_space(start, stop, self.head, tombstones)
        else:
            stop = tombstones.find_next_live(stop, self.segments.stop)
            if stop - start > count:
                self._clear_tombstones_before(stop)
            self.head = stop
            self._first_id = -1
            self._has_head_moved = True
            self._cache.has_garbage = True
            self.segments.discard_sealed_before(stop)
        self.length -= count
        return count

    def truncate_deleted_tail(self) -> None:
        """Drop the entries after the last live one, so that lower IDs can be appended in order."""
        if self.length == 0:
            self._cache.records.drop_prefix(self.segments.prefix)
            self.generation += 1
            prefix = _get_prefix(self._stream_prefix, self.generation)
            self.segments = SegmentStore(self._segment_cache, prefix, b"")
            self._loaded_tombstones = None
            self.head = 0
            return
        stop = self.get_last_position() + 1
        if stop < self.segments.stop:
            self.tombstone_bytes -= self.segments.end_offset - self._get_end_offset(stop - 1)
            self._load_tombstones().clear(stop, self.segments.stop)
            self.segments.truncate(stop)

    def save(self) -> bytes:
        """Write the segments and tombstones, and return the constructor's `saved_tail`."""
        if self._loaded_tombstones is not None:
            self._loaded_tombstones.save(self._cache.records, self.segments.prefix + _TOMBSTONES)
        if self._has_head_moved:
            self._has_head_moved = False
            self.segments.drop_before(self.head)
        return self.segments.save(self.head, self.get_tombstones())

    def _load_tombstones(self) -> TombstoneBitmap:
        if self._loaded_tombstones is None:
            prefix = self.segments.prefix + _TOMBSTONES
            self._loaded_tombstones = TombstoneBitmap.load(self._cache.records, prefix)
            self._cache.lazily_loaded_bytes += self._loaded_tombstones.get_memory_bytes()
        return self._loaded_tombstones

    def _get_start_offset(self, position: i64) -> i64:
        return self.segments.get_segment(position).get_offset(position)

    def _get_end_offset(self, position: i64) -> i64:
        if position == self.segments.stop - 1:
            return self.segments.end_offset
        return self.segments.get_segment(position).get_offset(position + 1)

    def _clear_tombstones_before(self, new_head: i64) -> None:
        is_at_end = new_head == self.segments.stop
        new_offset = self.segments.end_offset if is_at_end else self._get_start_offset(new_head)
        skipped_bytes = new_offset - self._get_start_offset(self.head)
        self.tombstone_bytes -= skipped_bytes - self._count_live_bytes(self.head, new_head)
        self._load_tombstones().clear(self.head, new_head)

    def _count_live_bytes(self, start: i64, stop: i64) -> i64:
        tombstones = self.get_tombstones()
        size_bytes: i64 = 0
        while (first := tombstones.find_next_live(start, stop)) < stop:
            self._cache.preemption.add_work(3)
            start = tombstones.find_next_deleted(first, stop)
            size_bytes += self._get_end_offset(start - 1) - self._get_start_offset(first)
        return size_bytes


def _get_prefix(stream_prefix: bytes, generation: int) -> bytes:
    return stream_prefix + ENTRIES + pack_u64(generation)
