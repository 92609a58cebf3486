"""Builds replies from a stream's entries: eagerly if they are short, otherwise lazily."""

from typing import Final, final

from librt.strings import BytesWriter, write_u32_le
from mypy_extensions import i64, mypyc_attr, u32

from tidelog_node.keyspace.pins import Pin
from tidelog_node.keyspace.values import ValueCache
from tidelog_node.limits import MIB
from tidelog_node.protocol.entry_id import pack_id
from tidelog_node.protocol.replies import Entries, EntryBlock, ReplyExpiredError
from tidelog_node.storage.overlay import Overlay, StoreClosedError
from tidelog_node.streams.segment import Segment
from tidelog_node.streams.segment_store import (
    SegmentStore,
    get_segment_key,
    load_segment,
    require_segment,
)
from tidelog_node.streams.tombstones import TombstoneBitmap

# The bytes that are loaded while a command runs: for one range, and for a whole read or log entry.
# The rest is loaded as the reply is sent.
_MAX_EAGER_RANGE_BYTES: Final = 512 * 1024
_MAX_EAGER_TOTAL_BYTES: Final = 8 * MIB
# Once all unsent replies together hold this many bytes, only small replies are loaded eagerly.
_MAX_LOADED_BYTES: Final = 48 * MIB
_SMALL_REPLY_BYTES: Final = 4096
# A reply of at most 1/16 of its segment is copied, so that the segment's memory can be freed.
_COPIED_FRACTION: Final = 16
_SELECTION_BLOCK_BYTES: Final = 64 * 1024


@final
@mypyc_attr(free_list_len=1)
class EntryCursor:
    """Iterates over the live entries at positions `start` to `stop - 1`, in either direction."""

    def __init__(
        self, tombstones: TombstoneBitmap, start: i64, stop: i64, is_reverse: bool
    ) -> None:
        self.tombstones = tombstones
        self.start = start
        self.stop = stop
        self.is_reverse = is_reverse

    def seek_next_live(self) -> i64:
        """Skip tombstones, and return the position of the next entry; -1 at the end."""
        if self.is_reverse:
            self.stop = self.tombstones.find_previous_live(self.start, self.stop) + 1
            return self.stop - 1 if self.start < self.stop else i64(-1)
        self.start = self.tombstones.find_next_live(self.start, self.stop)
        return self.start if self.start < self.stop else i64(-1)

    def read_block(self, segment: Segment) -> EntryBlock:
        """Consume and return the entries up to the next tombstone or the end of `segment`."""
        if self.is_reverse:
            stop = self.stop
            self.stop = (
                self.tombstones.find_previous_deleted(max(self.start, segment.start), stop) + 1
            )
            return segment.get_block(self.stop, stop)
        start = self.start
        self.start = self.tombstones.find_next_deleted(start, min(self.stop, segment.stop))
        return segment.get_block(start, self.start)


def read_entries(
    cache: ValueCache, segments: SegmentStore, head: i64, cursor: EntryCursor
) -> Entries:
    """Return the entries of `cursor`. Those beyond the eager limits are pinned, not loaded."""
    count = cursor.tombstones.count_live(cursor.start, cursor.stop)
    blocks: list[EntryBlock] = []
    loaded_bytes: i64 = 0
    segment: Segment | None = None
    while (position := cursor.seek_next_live()) >= 0:
        if segment is None or not segment.start <= position < segment.stop:
            if (
                loaded_bytes > _MAX_EAGER_RANGE_BYTES
                or cache.reply_bytes > _MAX_EAGER_TOTAL_BYTES
                or (
                    _is_memory_low(cache)
                    and not _is_small_span(segments.get_segment(position), cursor)
                )
            ):
                segments.store_sealed(head, cursor.tombstones)
                pinned_entries = PinnedEntries(count, blocks, cache, segments, cursor)
                return _charge_reply(cache, pinned_entries, loaded_bytes)
            segment = segments.get_segment(position)
            loaded_bytes += len(segment.record)
        cache.preemption.add_work(2)
        blocks.append(cursor.read_block(segment))
    if segment is not None and len(blocks) == 1:
        blocks[0] = _detach_block(segment, blocks[0])
        loaded_bytes = len(blocks[0].bodies)
    return _charge_reply(cache, Entries(count, cursor.is_reverse, blocks), loaded_bytes)


def _is_memory_low(cache: ValueCache) -> bool:
    return cache.pins.loaded_bytes > _MAX_LOADED_BYTES


def _is_small_span(segment: Segment, cursor: EntryCursor) -> bool:
    if cursor.start < segment.start or cursor.stop > segment.stop:
        return False
    return segment.get_offset(cursor.stop) - segment.get_offset(cursor.start) <= _SMALL_REPLY_BYTES


def _charge_reply(cache: ValueCache, entries: Entries, loaded_bytes: i64) -> Entries:
    cache.reply_bytes += loaded_bytes
    if loaded_bytes > _SMALL_REPLY_BYTES:
        entries.lease = cache.pins.create_lease(loaded_bytes)
    return entries


def _detach_block(segment: Segment, block: EntryBlock) -> EntryBlock:
    """Return a copy of `block` if it is a small part of `segment`, otherwise `block` itself."""
    start, stop = segment.start + block.start, segment.start + block.stop
    body_bytes = segment.get_offset(stop) - segment.get_offset(start)
    if body_bytes * _COPIED_FRACTION > len(segment.record):
        return block
    return segment.copy_block(start, stop)


def read_selected_entries(
    cache: ValueCache,
    segments: SegmentStore,
    head: i64,
    tombstones: TombstoneBitmap,
    ids: list[int],
    positions: list[int],
) -> Entries:
    """Return the entries at `positions`. One at -1 has an empty body, and its ID from `ids`."""
    cursor = _SelectionCursor(ids, positions)
    blocks: list[EntryBlock] = []
    loaded_bytes: i64 = 0
    max_bytes: i64 = _MAX_EAGER_TOTAL_BYTES - cache.reply_bytes
    if _is_memory_low(cache) and not _is_small_selection(segments, positions):
        max_bytes = -1
    while cursor.read_count < len(positions):
        if loaded_bytes > max_bytes and max(positions) >= 0:
            segments.store_sealed(head, tombstones)
            start = min([position for position in positions if position >= 0])
            pinned_segments = _PinnedSegments(cache, segments, start, max(positions) + 1)
            return _charge_reply(
                cache, _PinnedSelection(blocks, cursor, pinned_segments), loaded_bytes
            )
        blocks.append(cursor.read_block(segments))
        cache.preemption.add_work(blocks[-1].stop - blocks[-1].start)
        loaded_bytes += len(blocks[-1].bodies)
    return _charge_reply(cache, Entries(len(positions), False, blocks), loaded_bytes)


def _is_small_selection(segments: SegmentStore, positions: list[int]) -> bool:
    size_bytes: i64 = 0
    for position in positions:
        if position >= 0:
            segment = segments.get_segment(position)
            size_bytes += segment.get_offset(position + 1) - segment.get_offset(position)
            if size_bytes > _SMALL_REPLY_BYTES:
                return False
    return True


class _SelectionCursor:
    """Copies entries at arbitrary positions into blocks."""

    def __init__(self, ids: list[int], positions: list[int]) -> None:
        self.positions = positions
        self.read_count = 0
        self._ids = ids

    def read_block(self, segments: "SegmentStore | _PinnedSegments") -> EntryBlock:
        ids, ends, bodies = BytesWriter(), BytesWriter(), BytesWriter()
        positions = self.positions
        segment: Segment | None = None
        while self.read_count < len(positions) and len(bodies) + len(ids) < _SELECTION_BLOCK_BYTES:
            start: i64 = positions[self.read_count]
            if start < 0:
                ids.write(pack_id(self._ids[self.read_count]))
                write_u32_le(ends, u32(len(bodies)))
                self.read_count += 1
                continue
            if segment is None or not segment.start <= start < segment.stop:
                segment = segments.get_segment(start)
            start_offset, stop = segment.get_offset(start), start
            # Adjacent entries are copied together.
            while (
                stop < segment.stop
                and self.read_count < len(positions)
                and i64(positions[self.read_count]) == stop
                and (size := segment.get_offset(stop + 1) - start_offset) < _SELECTION_BLOCK_BYTES
            ):
                write_u32_le(ends, u32(len(bodies) + size))
                self.read_count += 1
                stop += 1
            if stop == start:
                # A large entry gets its own block, which avoids copying its body.
                if len(ids):
                    break
                self.read_count += 1
                return segment.get_block(start, start + 1)
            bodies.write(segment.get_bodies(start, stop))
            ids.write(segment.get_packed_ids(start, stop))
        return EntryBlock(ids.getvalue(), ends.getvalue(), bodies.getvalue(), 0, len(ends) // 4)


class _PinnedSegments:
    """Pins the segments of positions `start` to `stop - 1`, so that they are not freed."""

    def __init__(self, cache: ValueCache, segments: SegmentStore, start: i64, stop: i64) -> None:
        self._records: Overlay = cache.records
        self._prefix = segments.prefix
        self._segment_cache = segments.segment_cache
        tail = segments.get_tail()
        self._tail = tail if stop > tail.start else None
        self._segment: Segment | None = None
        self._segment_holder: set[Segment] | None = None
        self._pin_holder: set[None] = set()
        self.pin = Pin(
            get_segment_key(segments.prefix, start), segments.prefix + b"e", self._pin_holder
        )
        cache.pins.add(segments.prefix, self.pin)

    def get_segment(self, position: i64) -> Segment:
        if self._tail is not None and position >= self._tail.start:
            return self._tail
        segment = self._segment
        if segment is None or not segment.start <= position < segment.stop:
            segment = self._segment = self._load_segment(position)
        return segment

    def get_buffers(self) -> list[bytes]:
        return [] if self._tail is None else [self._tail.record]

    def _load_segment(self, position: i64) -> Segment:
        """Load a segment. Replies that read the same `position` share one copy."""
        if self.pin.is_expired:
            raise ReplyExpiredError
        holder = self._segment_holder = self._segment_cache.get_segment_holder(
            self._prefix, position
        )
        if not holder:
            try:
                segment = load_segment(self._records, self._prefix, position)
            except StoreClosedError:
                raise ReplyExpiredError from None
            holder.add(require_segment(self._records, self._prefix, segment, position))
        return next(iter(holder))

    def release_before(self, position: i64) -> None:
        self.pin.start = get_segment_key(self._prefix, position)


class _PinnedSelection(Entries):
    """A lazy reply of entries that were selected by ID."""

    def __init__(
        self, blocks: list[EntryBlock], cursor: _SelectionCursor, segments: _PinnedSegments
    ) -> None:
        super().__init__(len(cursor.positions), False, blocks)
        self.is_lazy = True
        self._cursor = cursor
        self._segments = segments

    def get_buffers(self) -> list[bytes]:
        return super().get_buffers() + self._segments.get_buffers()

    def read_block(self) -> EntryBlock | None:
        block = super().read_block()
        if block is not None:
            return block
        if self._cursor.read_count < self.count:
            return self._cursor.read_block(self._segments)
        self._segments.pin.is_expired = True
        return None


class PinnedEntries(Entries):
    """A lazy reply of a range. It loads one segment at a time, and pins the remaining ones."""

    def __init__(
        self,
        count: int,
        blocks: list[EntryBlock],
        cache: ValueCache,
        segments: SegmentStore,
        cursor: EntryCursor,
    ) -> None:
        super().__init__(count, cursor.is_reverse, blocks)
        self._cursor = EntryCursor(
            cursor.tombstones.copy(), cursor.start, cursor.stop, cursor.is_reverse
        )
        self._segments = _PinnedSegments(cache, segments, cursor.start, cursor.stop)
        self.is_lazy = True

    def get_buffers(self) -> list[bytes]:
        return super().get_buffers() + self._segments.get_buffers()

    def read_block(self) -> EntryBlock | None:
        block = super().read_block()
        if block is not None:
            return block
        self._blocks.clear()
        self._next_block_index = 0
        position = self._cursor.seek_next_live()
        if position < 0:
            self._segments.pin.is_expired = True
            return None
        segment = self._segments.get_segment(position)
        self._segments.release_before(self._cursor.start)
        return self._cursor.read_block(segment)
