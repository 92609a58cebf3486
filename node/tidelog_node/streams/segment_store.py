"""Stores a stream's segments: the open tail, sealed segments in memory, and records.

A stored segment has two records, so that it can be found by position and by ID:

    prefix d stop last-ID  ->  the segment
    prefix i last-ID stop  ->  its ranges of consecutive IDs; empty if there are too many

A segment without live entries may have no records.
"""

from typing import Final, final

from librt.strings import BytesWriter, read_u64_be, write_u64_be
from mypy_extensions import i64, u64

from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.limits import MIB
from tidelog_node.protocol.entry_id import MAX_PART_U64, pack_id, unpack_id
from tidelog_node.protocol.entry_interval import get_next_id, is_id_less
from tidelog_node.storage.overlay import BYTES_PER_WORK_UNIT, RecordView
from tidelog_node.streams.segment import (
    COLUMN_BYTES,
    Segment,
    SegmentWriter,
    find_segment_index,
    get_body_offset,
)
from tidelog_node.streams.segment_cache import SegmentCache
from tidelog_node.streams.tombstones import TombstoneBitmap

# A tail up to this size is saved in its key's record, which then needs no overflow page.
_MAX_INLINE_TAIL_BYTES: Final = 1400
_NO_LIMIT: Final = 0x7FFF_FFFF
_ID_RANGE_BYTES: Final = 32
# A segment's ID ranges are stored if they average at least this many entries.
_MIN_ENTRIES_PER_RANGE: Final = 32
_INDEX_BATCH_SIZE: Final = 256
# Compaction copies a whole segment to the overlay, so it is skipped once the overlay is this large.
_MAX_COMPACTION_OVERLAY_BYTES: Final = 96 * MIB
_EMPTY_SEGMENT: Final = SegmentWriter(0, 0, 0, 0).build()
# Shared by the many streams that have no such segments. It is never modified.
_NO_SEGMENTS: Final[list[Segment]] = []


def get_segment_key(prefix: bytes, position: i64) -> bytes:
    """Return a lower bound for the record key of the segment that contains `position`."""
    return prefix + b"d" + pack_u64(position + 1)


def load_segment(records: RecordView, prefix: bytes, position: i64) -> Segment | None:
    """Return the first stored segment whose `stop` exceeds `position`."""
    rows = records.scan(get_segment_key(prefix, position), prefix + b"e", 1)
    return Segment(rows[0][1]) if rows else None


def require_segment(
    records: RecordView, prefix: bytes, segment: Segment | None, position: i64
) -> Segment:
    """Return `segment`. Raise CorruptionError unless it contains the live entry at `position`."""
    if segment is None or not segment.start <= position < segment.stop:
        raise records.build_corruption_error(
            f"no segment contains position {position} (stream prefix {prefix.hex()})"
        )
    return segment


@final
class SegmentStore:
    """The segments of one stream. It appends to the tail, and finds segments by position or ID."""

    def __init__(self, segment_cache: SegmentCache, prefix: bytes, saved_tail: bytes) -> None:
        self.segment_cache = segment_cache
        self._cache = segment_cache.value_cache
        self.prefix = prefix
        # The tail as a segment, as a writer, or as both until the next append.
        self._tail: Segment | None = Segment(saved_tail) if saved_tail else _EMPTY_SEGMENT
        self._writer: SegmentWriter | None = None
        self._tail_start: i64 = self._tail.start
        # The position and offset of the next entry.
        self.stop: i64 = self._tail.stop
        self.end_offset: i64 = self._tail.get_offset(self.stop)
        # Sealed segments that are not stored yet, and recently loaded ones. Sorted by position.
        self._sealed_segments = _NO_SEGMENTS
        self._cached_segments = _NO_SEGMENTS

    def add_entry(self, ms: u64, seq: u64, body: bytes) -> None:
        had_writer = self._writer is not None
        writer = self._open_tail()
        writer.add_entry(ms, seq, body)
        self._record_append(writer, 1, len(body), had_writer)

    def add_batch(
        self, ms: u64, seq: u64, bodies: bytes, ends: bytes, start: i64, stop: i64
    ) -> None:
        """Add the bodies `start` to `stop - 1` under consecutive IDs that start at `ms-seq`."""
        while start < stop:
            had_writer = self._writer is not None
            writer = self._open_tail()
            start_offset = get_body_offset(ends, start)
            free_bytes = self.segment_cache.segment_bytes - writer.get_size_bytes()
            batch_stop = stop
            fills_tail = (
                get_body_offset(ends, stop) - start_offset + (stop - start) * COLUMN_BYTES
                > free_bytes
            )
            if fills_tail:
                batch_stop = start + 1
                while (
                    get_body_offset(ends, batch_stop)
                    - start_offset
                    + (batch_stop - start) * COLUMN_BYTES
                    < free_bytes
                ):
                    batch_stop += 1
            writer.add_batch(ms, seq, bodies, ends, start, batch_stop, fills_tail)
            body_bytes = get_body_offset(ends, batch_stop) - start_offset
            self._record_append(writer, batch_stop - start, body_bytes, had_writer)
            seq += u64(batch_stop - start)
            start = batch_stop

    def get_tail(self) -> Segment:
        if self._tail is None:
            assert self._writer is not None
            self._tail = self._writer.build()
        return self._tail

    def get_segment(self, position: i64) -> Segment:
        """Return the segment that contains the live entry at `position`."""
        return require_segment(
            self._cache.records, self.prefix, self._find_segment(position), position
        )

    def find_position(self, ms: u64, seq: u64, head: i64) -> i64:
        """Return a position that separates the live entries below `ms-seq` from the others."""
        if self._is_in_tail(ms, seq):
            return max(head, self.get_tail().find_position(ms, seq))
        segment = _find_segment_by_id(self._sealed_segments, ms, seq) or _find_segment_by_id(
            self._cached_segments, ms, seq
        )
        if segment is None:
            start_key = self.prefix + b"i" + _pack_id_parts(ms, seq)
            index_keys = self._cache.records.scan_keys(start_key, self.prefix + b"j", 1)
            if not index_keys:
                return max(head, self._get_stored_stop())
            stop = i64(read_u64_be(index_keys[0], len(start_key)))
            if stop <= head:
                return head
            segment = self._find_segment(stop - 1)
        return max(head, segment.find_position(ms, seq))

    def get_id_ranges(self, start: i64, stop: i64) -> list[tuple[i64, i64, int]]:
        """Return (start, stop, first ID) for ranges of consecutive IDs that cover the live entries.

        The ranges may include deleted entries and extend past `stop`. They are read from the index
        records where possible, which avoids loading bodies.
        """
        id_ranges: list[tuple[i64, i64, int]] = []
        while start < stop:
            segment = self._find_segment(start)
            id_ranges += segment.get_id_ranges(
                max(start, segment.start), min(stop, segment.stop), _NO_LIMIT
            )
            self._cache.preemption.add_work(1 + (min(stop, segment.stop) - start) // 4)
            start = segment.stop
            remaining_segment_count = (min(stop, self._get_stored_stop()) - start) // (
                start - segment.start + 1
            )
            if remaining_segment_count > 1 and _pack_id_ranges(segment):
                start_key = self.prefix + b"i" + pack_id(segment.get_id(segment.stop - 1) + 1)
                limit = min(remaining_segment_count, _INDEX_BATCH_SIZE)
                for _, packed in self._cache.records.scan(start_key, self.prefix + b"j", limit):
                    if not packed:
                        break
                    self._cache.preemption.add_work(len(packed) // _ID_RANGE_BYTES)
                    id_ranges += _unpack_id_ranges(packed)
                    start = id_ranges[-1][1]
        return id_ranges

    def discard_sealed_before(self, head: i64) -> None:
        """Discard the sealed segments before `head`, so that they are never written."""
        if self._sealed_segments and self._sealed_segments[0].stop <= head:
            del self._sealed_segments[: find_segment_index(self._sealed_segments, head)]

    def reclaim_space(self, start: i64, stop: i64, head: i64, tombstones: TombstoneBitmap) -> None:
        """Delete or compact stored segments after positions `start` to `stop - 1` were deleted."""
        stop = min(stop, self._get_stored_stop())
        if start >= stop or self._cache.pins.is_pinned(self.prefix):
            return
        first_segment = self._find_segment(start)
        last_segment = self._find_segment(stop - 1)
        if first_segment is not last_segment:
            self._delete_records(first_segment.stop, last_segment.start)
        can_compact = self._cache.records.changed_bytes < _MAX_COMPACTION_OVERLAY_BYTES
        for segment in (
            (first_segment,) if first_segment is last_segment else (first_segment, last_segment)
        ):
            if segment.stop <= self._get_stored_stop():
                compacted = _compact_segment(segment, head, tombstones, can_compact)
                if compacted is not segment:
                    self._delete_records(segment.start, segment.stop)
                    if compacted is not None:
                        self._store_segment(compacted)

    def truncate(self, stop: i64) -> None:
        """Drop the entries after the live one at `stop - 1`, so that their IDs can be reused."""
        self.segment_cache.expire_replies(self.prefix)
        segment = self.get_segment(stop - 1)
        del self._sealed_segments[find_segment_index(self._sealed_segments, stop - 1) :]
        self._delete_records(stop - 1, self.stop)
        self._cache.preemption.add_work(len(segment.record) // BYTES_PER_WORK_UNIT)
        self._cache.dirty_bytes += len(segment.record)
        self._set_tail(segment.open_writer(segment.start, stop))
        self.stop = stop
        self.end_offset = segment.get_offset(stop)

    def store_sealed(self, head: i64, tombstones: TombstoneBitmap) -> None:
        """Store all segments except a short tail, so that a lazy reply can load them on demand."""
        if len(self.get_tail().record) > _MAX_INLINE_TAIL_BYTES:
            self._seal_tail()
        for segment in self._sealed_segments:
            self._cache.preemption.add_work(20)
            compacted = _compact_segment(segment, head, tombstones, True)
            if compacted is not None:
                self._store_segment(compacted)
        self._sealed_segments = _NO_SEGMENTS

    def save(self, head: i64, tombstones: TombstoneBitmap) -> bytes:
        """Store all segments except a short tail, and return that tail's record."""
        if head > self._tail_start:
            self._set_tail(self.get_tail().open_writer(head, self.stop))
        self.store_sealed(head, tombstones)
        record = self.get_tail().record
        self._writer = None
        return record

    def drop_before(self, head: i64) -> None:
        """Mark the stored segments that end before `head` for garbage collection."""
        records = self._cache.records
        for key in records.scan_keys(
            self.prefix + b"d", get_segment_key(self.prefix, head), 1, True
        ):
            records.drop_range(self.prefix + b"d", key + b"\0")
            records.drop_range(self.prefix + b"i", self._get_index_key(key) + b"\0")

    def _open_tail(self) -> SegmentWriter:
        if self._writer is None:
            tail = self.get_tail()
            self._writer = tail.open_writer(tail.start, tail.stop)
        self._tail = None
        return self._writer

    def _set_tail(self, writer: SegmentWriter) -> None:
        self._writer = writer
        self._tail = None
        self._tail_start = writer.start

    def _record_append(
        self, writer: SegmentWriter, count: i64, body_bytes: i64, had_writer: bool
    ) -> None:
        self.stop += count
        self.end_offset += body_bytes
        self._cache.dirty_bytes += body_bytes + count * COLUMN_BYTES
        if writer.get_size_bytes() >= self.segment_cache.segment_bytes:
            self._seal_tail()
        elif not had_writer and writer.get_size_bytes() <= _MAX_INLINE_TAIL_BYTES:
            # A writer takes more memory than the rest of a small stream.
            self._tail, self._writer = writer.build(), None
        self._cache.preemption.add_work(1 + body_bytes // BYTES_PER_WORK_UNIT + count // 32)

    def _seal_tail(self) -> None:
        segment = self.get_tail()
        if self._sealed_segments is _NO_SEGMENTS:
            self._sealed_segments = []
        self._sealed_segments.append(segment)
        ms, seq = segment.last_ms, segment.last_seq
        if not _is_max_id(ms, seq):
            ms, seq = get_next_id(ms, seq)
        self._set_tail(SegmentWriter(self.stop, self.end_offset, ms, seq))

    def _is_in_tail(self, ms: u64, seq: u64) -> bool:
        """Return True if no earlier segment has an ID from `ms-seq` on."""
        writer = self._writer
        if writer is None:
            tail = self.get_tail()
            floor_ms, floor_seq = tail.floor_ms, tail.floor_seq
        else:
            floor_ms, floor_seq = writer.floor_ms, writer.floor_seq
        # A floor of MAX_ID + 1 is stored as MAX_ID, but that entry is then in an earlier segment.
        if _is_max_id(floor_ms, floor_seq) and self._tail_start == self.stop:
            return False
        return not is_id_less(ms, seq, floor_ms, floor_seq)

    def _get_stored_stop(self) -> i64:
        return self._sealed_segments[0].start if self._sealed_segments else self._tail_start

    def _find_segment(self, position: i64) -> Segment:
        """Return the first segment whose `stop` exceeds `position`, or else the tail."""
        if position >= self._tail_start:
            return self.get_tail()
        if position >= self._get_stored_stop():
            return self._sealed_segments[find_segment_index(self._sealed_segments, position)]
        index = find_segment_index(self._cached_segments, position)
        if index < len(self._cached_segments) and self._cached_segments[index].start <= position:
            return self._cached_segments[index]
        segment = load_segment(self._cache.records, self.prefix, position)
        if segment is None:
            return self._sealed_segments[0] if self._sealed_segments else self.get_tail()
        if index < len(self._cached_segments) and self._cached_segments[index].stop == segment.stop:
            return self._cached_segments[index]
        if self._cached_segments is _NO_SEGMENTS:
            self._cached_segments = []
        self._cached_segments.insert(index, segment)
        self.segment_cache.add(self.prefix, self._cached_segments, segment)
        return segment

    def _store_segment(self, segment: Segment) -> None:
        last_id = _pack_id_parts(segment.last_ms, segment.last_seq)
        key = get_segment_key(self.prefix, segment.stop - 1) + last_id
        self._cache.records.put(key, segment.record)
        self._cache.records.put(self._get_index_key(key), _pack_id_ranges(segment))

    def _delete_records(self, start: i64, stop: i64) -> None:
        """Delete the stored segments whose last position is from `start` to `stop - 1`."""
        records = self._cache.records
        start_key, stop_key = (
            get_segment_key(self.prefix, start),
            get_segment_key(self.prefix, stop),
        )
        for key in records.scan_keys(start_key, stop_key, _NO_LIMIT):
            records.delete(key)
            records.delete(self._get_index_key(key))
        segments = self._cached_segments
        del segments[find_segment_index(segments, start) : find_segment_index(segments, stop)]
        self._cache.has_garbage = True

    def _get_index_key(self, key: bytes) -> bytes:
        return self.prefix + b"i" + key[-16:] + key[-24:-16]


def _is_max_id(ms: u64, seq: u64) -> bool:
    return ms == MAX_PART_U64 and seq == MAX_PART_U64


def _pack_id_parts(ms: u64, seq: u64) -> bytes:
    writer = BytesWriter()
    write_u64_be(writer, ms)
    write_u64_be(writer, seq)
    return writer.getvalue()


def _pack_id_ranges(segment: Segment) -> bytes:
    limit = (segment.stop - segment.start) // _MIN_ENTRIES_PER_RANGE + 1
    id_ranges = segment.get_id_ranges(segment.start, segment.stop, limit)
    if id_ranges[-1][1] < segment.stop:
        return b""
    return b"".join(
        [
            pack_u64(start) + pack_u64(stop) + pack_id(first_id)
            for start, stop, first_id in id_ranges
        ]
    )


def _unpack_id_ranges(packed: bytes) -> list[tuple[i64, i64, int]]:
    return [
        (
            i64(read_u64_be(packed, offset)),
            i64(read_u64_be(packed, offset + 8)),
            unpack_id(packed, offset + 16),
        )
        for offset in range(0, len(packed), _ID_RANGE_BYTES)
    ]


def _compact_segment(
    segment: Segment, head: i64, tombstones: TombstoneBitmap, can_compact: bool
) -> Segment | None:
    """Return None if no entry is live, a compacted copy if at most a third are, else `segment`."""
    start = min(max(segment.start, head), segment.stop)
    live_count = tombstones.count_live(start, segment.stop)
    if live_count == 0:
        return None
    if live_count * 3 > segment.get_body_count() or not can_compact:
        return segment
    return segment.compact(tombstones.get_live_spans(start, segment.stop))


def _find_segment_by_id(segments: list[Segment], ms: u64, seq: u64) -> Segment | None:
    """Return the segment whose ID range covers `ms-seq`, if it is among `segments`."""
    low: i64 = 0
    high: i64 = len(segments)
    while low < high:
        middle = (low + high) >> 1
        segment = segments[middle]
        if is_id_less(segment.last_ms, segment.last_seq, ms, seq):
            low = middle + 1
        else:
            high = middle
    if low == len(segments):
        return None
    segment = segments[low]
    return None if is_id_less(ms, seq, segment.floor_ms, segment.floor_seq) else segment
