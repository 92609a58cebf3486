"""Deferred reply parts, which are encoded one chunk at a time as the client reads."""

from typing import Final

from librt.strings import BytesWriter, read_u64_be, write_u16_le, write_u32_le
from mypy_extensions import i64, u32, u64

from tidelog_node.protocol.digits import (
    CRLF,
    DASH,
    DOLLAR,
    MAX_FAST_INT,
    STAR,
    count_digits,
    write_decimal,
    write_header,
)
from tidelog_node.protocol.entry_id import MAX_ID_PART, split_id
from tidelog_node.protocol.replies import (
    Entries,
    EntryBlock,
    IdRange,
    IdRows,
    format_delivery_token,
)
from tidelog_node.streams.segment import get_body_offset

# Slightly above the transport's high-water mark, so that it writes each chunk immediately.
CHUNK_BYTES: Final = 72 * 1024
# A reply references values of at least this size instead of copying them.
MIN_SHARED_BYTES: Final = 4096

# The estimated memory of a part, of a lazy reply's pin and cursor, and of a range in `IdRows`.
PART_BYTES: Final = 256
LAZY_ENTRIES_BYTES: Final = 16 * 1024
ROW_RANGE_BYTES: Final = 200

# The bytes `*2\r\n`, `*4\r\n` and `*5\r\n` as little-endian integers, which take one write.
PAIR_HEADER: Final = 0x0A0D_322A
_FOUR_ITEM_HEADER: Final = 0x0A0D_342A
_FIVE_ITEM_HEADER: Final = 0x0A0D_352A
_INTEGER_PREFIX: Final = 58


class DeferredPart:
    """Output that is not encoded yet, with its memory accounting."""

    def __init__(self, private_bytes: i64) -> None:
        self.private_bytes: i64 = PART_BYTES + private_bytes
        # Large values that other replies may also reference.
        self.shared_buffers: list[bytes] = []
        # True if writing this part loads entries from the store.
        self.is_lazy = False

    def add_buffer(self, buffer: bytes) -> None:
        if len(buffer) < MIN_SHARED_BYTES:
            self.private_bytes += len(buffer)
        else:
            self.shared_buffers.append(buffer)

    def write_chunk(self, writer: BytesWriter) -> bool:
        """Write until `writer` holds a full chunk. Return True if the part is finished."""
        raise NotImplementedError

    def get_loaded_buffer(self) -> bytes:
        """Return the segment that a lazy part has loaded and not finished writing."""
        return b""


class BytesPart(DeferredPart):
    """Bytes that are already in their final encoding."""

    def __init__(self, data: bytes) -> None:
        super().__init__(0)
        self.add_buffer(data)
        self._data = data
        self._offset: i64 = 0

    def write_chunk(self, writer: BytesWriter) -> bool:
        self._offset = _write_slice(writer, self._data, self._offset, len(self._data))
        return self._offset == len(self._data)


class IdRangePart(DeferredPart):
    """Consecutive entry IDs, each of which is the reply to one XADD."""

    def __init__(self, id_range: IdRange) -> None:
        super().__init__(0)
        self._id_range = id_range

    def write_chunk(self, writer: BytesWriter) -> bool:
        write_ids(writer, self._id_range)
        return True


class RowsPart(DeferredPart):
    """Rows that start with an entry ID. It consumes `rows.ranges`, to free them incrementally."""

    def __init__(self, rows: IdRows) -> None:
        super().__init__(len(rows.ranges) * ROW_RANGE_BYTES)
        self._ranges = rows.ranges
        self._ranges.reverse()

    def write_chunk(self, writer: BytesWriter) -> bool:
        last_details: list[bytes | int] | None = None
        encoded_details = b""
        while self._ranges and len(writer) < CHUNK_BYTES:
            first_id, count, details = self._ranges.pop()
            if details is not last_details:
                last_details, encoded_details = details, _encode_details(details)
            ms, seq = split_id(first_id)
            # After the maximum sequence number, the range continues in the next millisecond.
            max_count: i64 = 1 if count == 1 else min(count, MAX_ID_PART - int(seq) + 1)
            written_count: i64 = 0
            while written_count < max_count and len(writer) < CHUNK_BYTES:
                write_header(writer, STAR, 1 + len(details))
                _write_id(writer, ms, seq + u64(written_count))
                writer.write(encoded_details)
                written_count += 1
            if written_count < count:
                self._ranges.append(
                    (first_id + int(written_count), count - int(written_count), details)
                )
        return not self._ranges


class EntriesPart(DeferredPart):
    """Stream entries. `deleted_body` is written in place of the fields of a deleted entry."""

    def __init__(self, entries: Entries, deleted_body: bytes) -> None:
        super().__init__(LAZY_ENTRIES_BYTES if entries.is_lazy else 0)
        self.is_lazy = entries.is_lazy
        for buffer in entries.get_buffers():
            self.add_buffer(buffer)
        self._entries = entries
        self._deleted_body = deleted_body
        self._written_count: i64 = 0
        self._block: EntryBlock | None = None
        # The number of entries written from `_block`, and the offset at which a partly written body
        # resumes, or -1.
        self._block_count: i64 = 0
        self._body_offset: i64 = -1

    def write_chunk(self, writer: BytesWriter) -> bool:
        while len(writer) < CHUNK_BYTES:
            block = self._block
            if block is None:
                block = self._block = self._entries.read_block()
                if block is None:
                    return True
                self._block_count = 0
            if self._write_block(writer, block):
                self._block = None
        return False

    def get_loaded_buffer(self) -> bytes:
        return self._block.bodies if self.is_lazy and self._block is not None else b""

    def _write_block(self, writer: BytesWriter, block: EntryBlock) -> bool:
        ids = block.ids
        is_reversed = self._entries.is_reversed
        claim_history = self._entries.claim_history
        row_header: u32 = PAIR_HEADER if claim_history is None else _FOUR_ITEM_HEADER
        encoded_token = b""
        if self._entries.delivery_token:
            token = format_delivery_token(self._entries.delivery_token)
            row_header, encoded_token = _FIVE_ITEM_HEADER, b"$%d\r\n%b\r\n" % (len(token), token)
        for step in range(self._block_count, block.stop - block.start):
            index = block.stop - 1 - step if is_reversed else block.start + step
            start = self._body_offset
            if start < 0:
                if len(writer) >= CHUNK_BYTES:
                    self._block_count = step
                    return False
                write_u32_le(writer, row_header)
                _write_id(writer, read_u64_be(ids, index * 16), read_u64_be(ids, index * 16 + 8))
                start = get_body_offset(block.ends, index)
            end = get_body_offset(block.ends, index + 1)
            if start == end:
                writer.write(self._deleted_body)
            else:
                start = _write_slice(writer, block.bodies, start, end)
            if start < end:
                self._block_count = step
                self._body_offset = start
                return False
            self._body_offset = -1
            if claim_history is not None:
                is_claimed = self._written_count < len(claim_history)
                idle_ms, delivery_count = (
                    claim_history[self._written_count] if is_claimed else (0, 0)
                )
                write_integer(writer, idle_ms)
                write_integer(writer, delivery_count)
                writer.write(encoded_token)
                self._written_count += 1
        return True


def _write_slice(writer: BytesWriter, data: bytes, start: i64, end: i64) -> i64:
    """Write as much of `data[start:end]` as fits in the chunk. Return the offset reached."""
    if end - start > MIN_SHARED_BYTES:
        end = min(end, start + max(0, CHUNK_BYTES - len(writer)))
    writer.write(data[start:end])
    return end


def _encode_details(details: list[bytes | int]) -> bytes:
    writer = BytesWriter()
    for detail in details:
        if isinstance(detail, bytes):
            write_header(writer, DOLLAR, len(detail))
            writer.write(detail)
            write_u16_le(writer, CRLF)
        else:
            write_integer(writer, detail)
    return writer.getvalue()


def write_integer(writer: BytesWriter, number: int) -> None:
    if 0 <= number <= MAX_FAST_INT:
        write_header(writer, _INTEGER_PREFIX, number)
    else:
        writer.write(b":%d\r\n" % number)


def _write_id(writer: BytesWriter, ms: u64, seq: u64) -> None:
    write_header(writer, DOLLAR, count_digits(ms) + 1 + count_digits(seq))
    write_decimal(writer, ms)
    writer.append(DASH)
    write_decimal(writer, seq)
    write_u16_le(writer, CRLF)


def write_ids(writer: BytesWriter, id_range: IdRange) -> None:
    ms = u64(id_range.ms)
    first_seq = u64(id_range.seq)
    for step in range(i64(id_range.count)):
        _write_id(writer, ms, first_seq + u64(step))
