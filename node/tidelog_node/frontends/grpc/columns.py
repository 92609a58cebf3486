"""Per-entry loops that convert between `PackedEntries` columns and RESP-encoded entry bodies."""

from typing import Final

from librt.strings import BytesWriter, read_u32_le, read_u64_be, write_u32_le, write_u64_be
from mypy_extensions import i64, u8, u32

from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.limits import MAX_ARGUMENTS, MAX_ENTRY_BYTES, MAX_REQUEST_BYTES, MIB
from tidelog_node.protocol.entry_body import ENTRY_TOO_LARGE
from tidelog_node.protocol.entry_id import ID_BYTES
from tidelog_node.protocol.replies import CommandError, Entries, EntryBlock
from tidelog_node.streams.segment import get_body_offset

PAGE_BYTES: Final = MIB
NO_FIELDS: Final = b"ERR an entry needs at least one field"
REQUEST_TOO_LARGE: Final = b"ERR the request is too large"

_INCONSISTENT_COLUMNS: Final = b"ERR the columns of the packed entries do not agree"
# An upper bound on the size of an entry's ID and counters, in a typed or a packed page.
_ENTRY_OVERHEAD_BYTES: Final = 64
_ARRAY_PREFIX: Final = 42
_BULK_PREFIX: Final = 36
_CR: Final = 13
_LF: Final = 10
_DIGIT_ZERO: Final = 48


def fill_append_batch(
    batch: AppendBatch, key: bytes, field_counts: bytes, sizes: bytes, data: bytes
) -> None:
    """Validate a client's columns, and store them in `batch` as entries of the stream `key`."""
    if len(field_counts) % 4:
        raise CommandError(_INCONSISTENT_COLUMNS)
    bodies = BytesWriter()
    ends = BytesWriter()
    size_offset: i64 = 0
    data_offset: i64 = 0
    entry_count: i64 = len(field_counts) // 4
    for entry_index in range(entry_count):
        element_count = 2 * i64(read_u32_le(field_counts, entry_index * 4))
        if element_count == 0:
            raise CommandError(NO_FIELDS)
        if size_offset + element_count * 4 > len(sizes):
            raise CommandError(_INCONSISTENT_COLUMNS)
        if element_count > MAX_ARGUMENTS or len(bodies) > MAX_REQUEST_BYTES:
            raise CommandError(REQUEST_TOO_LARGE)
        _write_header(bodies, _ARRAY_PREFIX, element_count)
        entry_offset = data_offset
        for _ in range(element_count):
            size = i64(read_u32_le(sizes, size_offset))
            if data_offset + size > len(data):
                raise CommandError(_INCONSISTENT_COLUMNS)
            _write_header(bodies, _BULK_PREFIX, size)
            bodies.write(data[data_offset : data_offset + size])
            bodies.append(_CR)
            bodies.append(_LF)
            size_offset += 4
            data_offset += size
        if data_offset - entry_offset > MAX_ENTRY_BYTES:
            raise CommandError(ENTRY_TOO_LARGE)
        write_u32_le(ends, u32(len(bodies)))
    if size_offset != len(sizes) or data_offset != len(data):
        raise CommandError(_INCONSISTENT_COLUMNS)
    batch.set_columns(
        [key], int(entry_count).to_bytes(4, "little"), ends.getvalue(), bodies.getvalue()
    )


def _write_header(out: BytesWriter, prefix: u8, length: i64) -> None:
    out.append(prefix)
    _write_decimal(out, length)
    out.append(_CR)
    out.append(_LF)


def _write_decimal(out: BytesWriter, number: i64) -> None:
    if number >= 10:
        _write_decimal(out, number // 10)
    out.append(u8(_DIGIT_ZERO + number % 10))


def format_packed_ids(packed: bytes) -> list[bytes]:
    """Return each packed ID as `ms-seq`. Consecutive IDs reuse a formatted `ms-` prefix."""
    if len(packed) % ID_BYTES:
        raise CommandError(b"ERR packed IDs take 16 bytes each")
    if len(packed) > MAX_ARGUMENTS * ID_BYTES:
        raise CommandError(REQUEST_TOO_LARGE)
    formatted_ids: list[bytes] = []
    writer = BytesWriter()
    prefix_size: i64 = 0
    offset: i64 = 0
    while offset < len(packed):
        ms = read_u64_be(packed, offset)
        seq = read_u64_be(packed, offset + 8)
        if offset == 0 or ms != read_u64_be(packed, offset - ID_BYTES):
            writer.truncate(0)
            writer.write(b"%d-" % int(ms))
            prefix_size = len(writer)
        writer.truncate(prefix_size)
        if seq >> 63:
            writer.write(b"%d" % int(seq))
        else:
            _write_decimal(writer, i64(seq))
        formatted_ids.append(writer.getvalue())
        offset += ID_BYTES
    return formatted_ids


class EntryColumns:
    """Complete entries, in the column layout of `PackedEntries`."""

    def __init__(self) -> None:
        self.entry_count: i64 = 0
        # An upper bound on the size of the entries in a message.
        self.estimated_bytes: i64 = 0
        self.ids = BytesWriter()
        self.field_counts = BytesWriter()
        self.sizes = BytesWriter()
        self.data = BytesWriter()

    def add_entry(self, block: EntryBlock, index: i64, start: i64, stop: i64) -> None:
        """Add entry `index` of `block`, whose body is `block.bodies[start:stop]`."""
        self.entry_count += 1
        self.estimated_bytes += stop - start + _ENTRY_OVERHEAD_BYTES
        write_u64_be(self.ids, read_u64_be(block.ids, index * 16))
        write_u64_be(self.ids, read_u64_be(block.ids, index * 16 + 8))
        bodies = block.bodies
        element_count: i64 = 0
        offset = start
        while offset < stop:
            is_bulk_string = bodies[offset] == _BULK_PREFIX
            size: i64 = 0
            offset += 1
            while bodies[offset] != _CR:
                size = size * 10 + bodies[offset] - _DIGIT_ZERO
                offset += 1
            offset += 2
            if is_bulk_string:
                write_u32_le(self.sizes, u32(size))
                self.data.write(bodies[offset : offset + size])
                offset += size + 2
                element_count += 1
        write_u32_le(self.field_counts, u32(element_count >> 1))


class Paginator:
    """Splits a reply's entries into pages. Only a page with one entry can exceed PAGE_BYTES."""

    def __init__(self, entries: Entries, max_entries_per_page: i64) -> None:
        self._entries = entries
        self._max_entries_per_page = max_entries_per_page
        self._block = entries.read_block()
        self._block_offset: i64 = 0

    def read_page(self) -> EntryColumns | None:
        """Return the next page, or None after the last one."""
        page = EntryColumns()
        is_reversed = self._entries.is_reversed
        while (block := self._block) is not None:
            while self._block_offset < block.stop - block.start:
                index = (
                    block.stop - 1 - self._block_offset
                    if is_reversed
                    else block.start + self._block_offset
                )
                start = get_body_offset(block.ends, index)
                stop = get_body_offset(block.ends, index + 1)
                page_bytes = page.estimated_bytes + stop - start
                if page.entry_count == self._max_entries_per_page or (
                    page.entry_count and page_bytes > PAGE_BYTES
                ):
                    return page
                page.add_entry(block, index, start, stop)
                self._block_offset += 1
            self._block = self._entries.read_block()
            self._block_offset = 0
        return page if page.entry_count else None
