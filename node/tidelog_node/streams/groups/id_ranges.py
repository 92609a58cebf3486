"""Inclusive ranges of consecutive IDs, which let a group process many entries in one step."""

from typing import final

from librt.strings import BytesWriter
from mypy_extensions import i64, u64

from tidelog_node.protocol.entry_id import IdFactory
from tidelog_node.streams.groups.packing import RecordReader, write_id, write_varint


def encode_id_ranges(id_ranges: list[tuple[int, int]]) -> bytes:
    writer = BytesWriter()
    write_varint(writer, len(id_ranges))
    for low_id, high_id in id_ranges:
        write_id(writer, low_id)
        write_id(writer, high_id)
    return writer.getvalue()


def decode_id_ranges(record: bytes) -> list[tuple[int, int]]:
    reader = RecordReader(record)
    return [(reader.read_id(), reader.read_id()) for _ in range(reader.read_varint())]


def coarsen_id_ranges(id_ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return at most half as many ranges that cover `id_ranges`, by merging the smallest gaps."""
    id_ranges = merge_id_ranges(id_ranges, 0)
    gaps = sorted(
        [id_ranges[index][0] - id_ranges[index - 1][1] for index in range(1, len(id_ranges))]
    )
    return merge_id_ranges(id_ranges, gaps[len(gaps) // 2] - 1) if gaps else id_ranges


def merge_id_ranges(id_ranges: list[tuple[int, int]], max_gap: int) -> list[tuple[int, int]]:
    """Sort `id_ranges`, and merge those that are separated by at most `max_gap` IDs."""
    merged: list[tuple[int, int]] = []
    for low_id, high_id in sorted(id_ranges):
        if merged and low_id <= merged[-1][1] + max_gap + 1:
            merged[-1] = (merged[-1][0], max(high_id, merged[-1][1]))
        else:
            merged.append((low_id, high_id))
    return merged


@final
class IdRangeBuilder:
    """Joins ascending IDs into ranges. It allocates 128-bit integers only once for each range."""

    def __init__(self) -> None:
        self.id_count: i64 = 0
        self.range_count: i64 = 0
        self._id_ranges: list[tuple[int, int]] = []
        self._id_factory = IdFactory()
        # The last range, which is not in `_id_ranges` yet.
        self._ms: u64 = 0
        self._first_seq: u64 = 0
        self._length: u64 = 0

    def add_id(self, ms: u64, seq: u64) -> bool:
        """Return True if the ID starts a new range."""
        self.id_count += 1
        if self._length and ms == self._ms and seq - self._first_seq == self._length:
            self._length += 1
            return False
        self._close_range()
        self._ms, self._first_seq, self._length = ms, seq, 1
        self.range_count += 1
        return True

    def take_ranges(self) -> list[tuple[int, int]]:
        """Return the ranges, and reset the builder."""
        self._close_range()
        id_ranges, self._id_ranges = self._id_ranges, []
        self.id_count = self.range_count = 0
        return id_ranges

    def _close_range(self) -> None:
        if self._length:
            first_id = self._id_factory.create_id(self._ms, self._first_seq)
            last_id = first_id if self._length == 1 else first_id + int(self._length - 1)
            self._id_ranges.append((first_id, last_id))
            self._length = 0
