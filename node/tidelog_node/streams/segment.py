"""A segment: consecutive entries of one stream, in columns. It is immutable.

An entry's position is the number of entries appended before it, and its offset is the total size
of their bodies. Both are equal on all replicas, although segment boundaries are not.
"""

from typing import Final, final

from librt.strings import (
    BytesWriter,
    read_u32_le,
    read_u64_be,
    read_u64_le,
    write_u32_le,
    write_u64_be,
    write_u64_le,
)
from mypy_extensions import i64, u32, u64

from tidelog_node.gather_writer import GatherWriter
from tidelog_node.protocol.entry_id import unpack_id
from tidelog_node.protocol.replies import EntryBlock

# The bytes of each entry besides its body: 16 in the ID column and 4 in the `ends` column.
COLUMN_BYTES: Final = 20
_TRAILER_BYTES: Final = 40


def get_body_offset(ends: bytes, index: i64) -> i64:
    """Return the start offset of body `index`. `ends` holds each body's end offset as a u32."""
    return i64(read_u32_le(ends, index * 4 - 4)) if index else i64(0)


@final
class Segment:
    """A decoded record of bodies, IDs, end offsets and a trailer.

    Bodies come first, so the record itself serves as the body column without a copy.
    """

    def __init__(self, record: bytes) -> None:
        trailer_offset: i64 = len(record) - _TRAILER_BYTES
        count = i64(read_u32_le(record, trailer_offset))
        self.record = record
        self.start = i64(read_u64_le(record, trailer_offset + 8))
        self.stop: i64 = self.start + count
        self.offset = i64(read_u64_le(record, trailer_offset + 16))
        # The offsets of two columns in `record`.
        self._ids_offset: i64 = trailer_offset - count * COLUMN_BYTES
        self._ends_offset: i64 = trailer_offset - count * 4
        # The last ID, or 0-0 in an empty segment.
        self.last_ms = read_u64_be(record, self._ends_offset - 16) if count else u64(0)
        self.last_seq = read_u64_be(record, self._ends_offset - 8) if count else u64(0)
        # Every entry of earlier segments has an ID below this.
        self.floor_ms = read_u64_be(record, trailer_offset + 24)
        self.floor_seq = read_u64_be(record, trailer_offset + 32)
        # Copies of the two columns, which the first `get_block` makes for all replies.
        self._ids = b""
        self._ends = b""

    def get_body_count(self) -> i64:
        """Return the number of bodies that `compact` has not zeroed."""
        return i64(read_u32_le(self.record, len(self.record) - _TRAILER_BYTES + 4))

    def get_id(self, position: i64) -> int:
        return unpack_id(self.record, self._get_id_offset(position))

    def has_id(self, position: i64, ms: u64, seq: u64) -> bool:
        record, offset = self.record, self._get_id_offset(position)
        return read_u64_be(record, offset) == ms and read_u64_be(record, offset + 8) == seq

    def get_packed_ids(self, start: i64, stop: i64) -> bytes:
        return self.record[self._get_id_offset(start) : self._get_id_offset(stop)]

    def get_offset(self, position: i64) -> i64:
        return self.offset + self._get_body_offset(position)

    def get_bodies(self, start: i64, stop: i64) -> bytes:
        return self.record[self._get_body_offset(start) : self._get_body_offset(stop)]

    def get_id_ranges(self, start: i64, stop: i64, limit: i64) -> list[tuple[i64, i64, int]]:
        """Return (start, stop, first ID) for the first `limit` ranges of consecutive IDs."""
        id_ranges: list[tuple[i64, i64, int]] = []
        record = self.record
        while start < stop and len(id_ranges) < limit:
            range_start = start
            offset = self._get_id_offset(start)
            ms, seq = read_u64_be(record, offset), read_u64_be(record, offset + 8)
            while start < stop and read_u64_be(record, offset) == ms:
                if read_u64_be(record, offset + 8) - seq != u64(start - range_start):
                    break
                start += 1
                offset += 16
            id_ranges.append((range_start, start, self.get_id(range_start)))
        return id_ranges

    def get_block(self, start: i64, stop: i64) -> EntryBlock:
        if len(self._ids) == 0:
            self._ids = self.get_packed_ids(self.start, self.stop)
            self._ends = self.record[self._ends_offset : len(self.record) - _TRAILER_BYTES]
        return EntryBlock(self._ids, self._ends, self.record, start - self.start, stop - self.start)

    def copy_block(self, start: i64, stop: i64) -> EntryBlock:
        """Like `get_block`, but the result does not keep the segment in memory."""
        ends = BytesWriter()
        self._write_ends(ends, start, stop)
        ids, bodies = self.get_packed_ids(start, stop), self.get_bodies(start, stop)
        return EntryBlock(ids, ends.getvalue(), bodies, 0, stop - start)

    def find_position(self, ms: u64, seq: u64) -> i64:
        """Return the position of the first ID that is at least `ms-seq`; `stop` if none is."""
        record = self.record
        low, high = self.start, self.stop
        while low < high:
            middle = (low + high) >> 1
            offset = self._get_id_offset(middle)
            middle_ms = read_u64_be(record, offset)
            if middle_ms < ms or (middle_ms == ms and read_u64_be(record, offset + 8) < seq):
                low = middle + 1
            else:
                high = middle
        return low

    def compact(self, live_spans: list[tuple[i64, i64]]) -> "Segment":
        """Return a copy in which the bodies outside `live_spans` are zeroed.

        Offsets stay valid, and the zeros take almost no space once they are compressed.
        """
        out = BytesWriter()
        body_count: i64 = 0
        for start, stop in live_spans:
            out.write(bytes(self._get_body_offset(start) - len(out)))
            out.write(self.get_bodies(start, stop))
            body_count += stop - start
        out.write(bytes(self._ids_offset - len(out)))
        body_count_offset: i64 = len(self.record) - _TRAILER_BYTES + 4
        out.write(self.record[self._ids_offset : body_count_offset])
        write_u32_le(out, u32(body_count))
        out.write(self.record[body_count_offset + 4 :])
        return Segment(out.getvalue())

    def open_writer(self, start: i64, stop: i64) -> "SegmentWriter":
        """Return a writer that holds the positions `start` to `stop - 1`."""
        writer = SegmentWriter(start, self.get_offset(start), self.floor_ms, self.floor_seq)
        if start < stop:
            writer.bodies.write(self.get_bodies(start, stop))
            writer.ids.write(self.get_packed_ids(start, stop))
            self._write_ends(writer.ends, start, stop)
        return writer

    def _get_id_offset(self, position: i64) -> i64:
        return self._ids_offset + (position - self.start) * 16

    def _get_body_offset(self, position: i64) -> i64:
        if position == self.start:
            return 0
        return i64(read_u32_le(self.record, self._ends_offset + (position - self.start - 1) * 4))

    def _write_ends(self, out: BytesWriter, start: i64, stop: i64) -> None:
        """Write the end offsets of the bodies `start` to `stop - 1`, relative to the first."""
        start_offset = self._get_body_offset(start)
        for position in range(start + 1, stop + 1):
            write_u32_le(out, u32(self._get_body_offset(position) - start_offset))


@final
class SegmentWriter:
    """Builds a stream's tail: the segment that receives its appends."""

    def __init__(self, start: i64, offset: i64, floor_ms: u64, floor_seq: u64) -> None:
        self.start = start
        self.offset = offset
        self.floor_ms = floor_ms
        self.floor_seq = floor_seq
        self.bodies = GatherWriter()
        self.ids = BytesWriter()
        self.ends = BytesWriter()

    def get_size_bytes(self) -> i64:
        return self.bodies.get_size_bytes() + len(self.ids) + len(self.ends)

    def add_batch(
        self, ms: u64, seq: u64, bodies: bytes, ends: bytes, start: i64, stop: i64, is_last: bool
    ) -> None:
        """Add the bodies `start` to `stop - 1` under consecutive IDs that start at `ms-seq`.

        If `is_last`, the writer is about to be discarded, so it may keep `bodies` in memory.
        """
        start_offset, end_offset = get_body_offset(ends, start), get_body_offset(ends, stop)
        shift = self.bodies.get_size_bytes() - start_offset
        if is_last or end_offset - start_offset == len(bodies):
            self.bodies.write_slice(bodies, start_offset, end_offset)
        else:
            self.bodies.write(bodies[start_offset:end_offset])
        for index in range(start, stop):
            write_u32_le(self.ends, u32(i64(read_u32_le(ends, index * 4)) + shift))
            write_u64_be(self.ids, ms)
            write_u64_be(self.ids, seq + u64(index - start))

    def add_entry(self, ms: u64, seq: u64, body: bytes) -> None:
        self.bodies.write(body)
        write_u32_le(self.ends, u32(self.bodies.get_size_bytes()))
        write_u64_be(self.ids, ms)
        write_u64_be(self.ids, seq)

    def build(self) -> Segment:
        out = self.bodies.buffer
        buffered_bytes: i64 = len(out)
        count = u32(len(self.ends) // 4)
        out.write(self.ids.getvalue())
        out.write(self.ends.getvalue())
        write_u32_le(out, count)
        write_u32_le(out, count)
        write_u64_le(out, u64(self.start))
        write_u64_le(out, u64(self.offset))
        write_u64_be(out, self.floor_ms)
        write_u64_be(out, self.floor_seq)
        segment = Segment(self.bodies.join())
        out.truncate(buffered_bytes)
        return segment


def find_segment_index(segments: list[Segment], position: i64) -> i64:
    """Return the index of the first segment whose `stop` exceeds `position`."""
    low: i64 = 0
    high: i64 = len(segments)
    while low < high:
        middle = (low + high) >> 1
        if segments[middle].stop <= position:
            low = middle + 1
        else:
            high = middle
    return low
