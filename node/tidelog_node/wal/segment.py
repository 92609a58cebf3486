"""One file of the log: a header, then one record for each entry.

    | salt: u32 | size: u32 | index: i64 | term: i64 | time: i64 | kind: u8 | starts batch: u8 |
    | XXH3 of the fields above and the data, seeded by the salt: u64 | data |

The last record is followed by zero padding, or by stale records if the file was reused. Each use of
a file has a new random salt, so neither a stale record nor client data can be read as a record.
"""

import struct
from bisect import bisect_right
from typing import Final, final

from librt.strings import (
    BytesWriter,
    read_i64_le,
    read_u32_le,
    write_i64_le,
    write_u32_le,
)
from mypy_extensions import i64, u64

from tidelog_node.errors import CorruptionError
from tidelog_node.hashing import compute_xxh3, compute_xxh3_digest
from tidelog_node.raft.entries import Entry
from tidelog_node.wal.disk import File
from tidelog_node.wal.records import encode_envelope

FORMAT_VERSION: Final = 1
SEGMENT_PREFIX: Final = "log-0"
# Also the offset of the first record.
SEGMENT_HEADER_BYTES: Final = 36

_FIELDS_BYTES: Final = 34
_RECORD_HEADER_BYTES: Final = 42
# The sparse index holds the offset of one record for about this many bytes of the file.
_INDEX_INTERVAL_BYTES: Final = 64 * 1024
# Copying this many bytes costs more than another system call.
_MIN_SEPARATE_WRITE_BYTES: Final = 96 * 1024


def encode_records(entries: list[Entry], salt: int) -> list[bytes]:
    """Return the buffers to write consecutively. A large entry's data is one, and is not copied."""
    buffers: list[bytes] = []
    parts: list[bytes] = []
    for entry in entries:
        out = BytesWriter()
        write_u32_le(out, salt)
        write_u32_le(out, len(entry.data))
        write_i64_le(out, entry.index)
        write_i64_le(out, entry.term)
        write_i64_le(out, entry.time_ms)
        out.append(entry.kind)
        out.append(0 if parts or buffers else 1)
        fields = out.getvalue()
        parts.append(fields)
        parts.append(_compute_checksum(fields, entry.data, salt))
        if len(entry.data) < _MIN_SEPARATE_WRITE_BYTES:
            parts.append(entry.data)
        else:
            buffers += [b"".join(parts), entry.data]
            parts = []
    if parts:
        buffers.append(b"".join(parts))
    return buffers


def _compute_checksum(fields: bytes, data: bytes, salt: int) -> bytes:
    return compute_xxh3_digest(fields, compute_xxh3(data, u64(salt)))


def decode_record(block: bytes, offset: i64, salt: int) -> Entry | None:
    """Return the entry at `offset`, or None if no intact record starts there."""
    start: i64 = offset + _RECORD_HEADER_BYTES
    if start > len(block) or int(read_u32_le(block, offset)) != salt:
        return None
    end: i64 = start + i64(read_u32_le(block, offset + 4))
    if end > len(block):
        return None
    data = block[start:end]
    fields = block[offset : offset + _FIELDS_BYTES]
    if _compute_checksum(fields, data, salt) != block[offset + _FIELDS_BYTES : start]:
        return None
    return Entry(
        read_i64_le(fields, 8), read_i64_le(fields, 16), read_i64_le(fields, 24), fields[32], data
    )


def get_record_bytes(entry: Entry) -> int:
    return _RECORD_HEADER_BYTES + len(entry.data)


def has_later_batch(block: bytes, offset: int, salt: int) -> bool:
    """Return True if a batch starts after `offset`, which proves that `offset` was synced."""
    salt_bytes = salt.to_bytes(4, "little")
    while (offset := block.find(salt_bytes, offset + 1)) >= 0:
        if decode_record(block, offset, salt) is not None and block[offset + _FIELDS_BYTES - 1]:
            return True
    return False


@final
class SegmentExtent:
    """The identity of a segment file and the range of the log that it holds."""

    def __init__(self, number: int, salt: int, prev_index: int, prev_term: int) -> None:
        self.number = number
        self.salt = salt
        # The entry before the segment's first entry.
        self.prev_index = prev_index
        self.prev_term = prev_term
        # The end offset of its records. After a truncation, they continue beyond `last_index`.
        self.length = SEGMENT_HEADER_BYTES
        self.last_index = prev_index

    def get_file_name(self) -> str:
        return f"{SEGMENT_PREFIX}{self.number:011}"

    def encode_header(self) -> bytes:
        return encode_envelope(struct.pack("<2q", self.number, self.salt), FORMAT_VERSION)


@final
class LogSegment:
    """An open segment file. One thread may append while another reads earlier entries."""

    def __init__(self, extent: SegmentExtent, file: File, path: str) -> None:
        self.extent = extent
        self.file = file
        self.path = path
        self._sparse_indexes = [extent.prev_index + 1]
        self._sparse_offsets = [SEGMENT_HEADER_BYTES]

    def register_entry(self, entry: Entry) -> None:
        """Add `entry`, whose record is already in the file, to the extent and the sparse index."""
        extent = self.extent
        offset = extent.length
        extent.length = offset + get_record_bytes(entry)
        extent.last_index = entry.index
        if offset - self._sparse_offsets[-1] >= _INDEX_INTERVAL_BYTES:
            self._sparse_offsets.append(offset)
            self._sparse_indexes.append(entry.index)

    def estimate_end_offset(self, index: int) -> int:
        """Return the approximate offset at which the records up to `index` end."""
        if index >= self.extent.last_index:
            return self.extent.length
        return self._sparse_offsets[max(0, bisect_right(self._sparse_indexes, index + 1) - 1)]

    def read_entries(self, first_index: int, last_index: int, max_bytes: int) -> list[Entry]:
        last_index = min(last_index, self.extent.last_index)
        start_slot = bisect_right(self._sparse_indexes, first_index) - 1
        index = self._sparse_indexes[start_slot]
        start = self._sparse_offsets[start_slot]
        length = self.extent.length
        stop_slot = min(
            bisect_right(self._sparse_indexes, last_index),
            bisect_right(self._sparse_offsets, start + _INDEX_INTERVAL_BYTES + max_bytes),
        )
        end = self._sparse_offsets[stop_slot] if stop_slot < len(self._sparse_offsets) else length
        block = self.file.read(start, end - start)
        entries: list[Entry] = []
        offset = 0
        while start + offset < end and index <= last_index and max_bytes > 0:
            entry = decode_record(block, offset, self.extent.salt)
            if entry is None or entry.index != index:
                raise self.build_corruption_error(start + offset)
            if index >= first_index:
                entries.append(entry)
                max_bytes -= entry.get_size_bytes()
            offset += get_record_bytes(entry)
            index += 1
        return entries

    def build_corruption_error(self, offset: int) -> CorruptionError:
        return CorruptionError(
            self.path, f"the synced record at byte {offset} is corrupt or missing"
        )
