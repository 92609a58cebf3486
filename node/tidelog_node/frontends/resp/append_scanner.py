"""The XADD fast path: consecutive `XADD key [options] * ...` commands become one append batch.

An entry is stored in its RESP encoding, so the scanner validates and copies its fields as one slice
and allocates no object per argument. Any other input is left to `RespParser`, which produces the
same result more slowly.
"""

from typing import Final

from librt.strings import BytesWriter, read_u16_le, read_u32_le, write_u32_le
from mypy_extensions import i64, u32

from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.gather_writer import GatherWriter
from tidelog_node.protocol.digits import CRLF, DOLLAR, STAR, write_header
from tidelog_node.protocol.framing import read_length, skip_bulk_string
from tidelog_node.protocol.replies import CommandError

# Far below the limits on entry size and argument count, so the scanner need not check those.
_MAX_COMMAND_BYTES: Final = 1024 * 1024
_MAX_BATCH_BYTES: Final = 256 * 1024
_MAX_OPTIONS: Final = 7

# The bytes `$4\r\n` and `xadd` as little-endian integers, so that each takes one comparison, and
# the mask that converts four ASCII letters to lowercase.
_XADD_HEADER_U32: Final = 0x0A0D_3424
_XADD_NAME_U32: Final = 0x6464_6178
_LOWERCASE_MASK: Final = 0x2020_2020
_XADD_BULK_BYTES: Final = 10
_AUTO_ID_BULK_BYTES: Final = 7
# The first letters of NOMKSTREAM, MAXLEN, MINID, KEEPREF, DELREF and ACKED.
_OPTION_INITIALS: Final = b"nmkdaNMKDA"


class AppendScanner:
    """Extracts append batches from raw input. Connections share one, to reuse its buffers."""

    def __init__(self) -> None:
        # The offset at which the most recent batch ended.
        self.end_offset: i64 = 0
        self._bodies = GatherWriter()
        self._body_ends = BytesWriter()
        self._span_stops = BytesWriter()

    def scan_batch(self, data: bytes, offset: i64, db: int) -> AppendBatch | None:
        """Return the batch of XADD commands that starts at `offset`, or None if there is none."""
        _, key_offset = _read_xadd_header(data, offset)
        options_offset = skip_bulk_string(data, key_offset) if key_offset > 0 else i64(-1)
        if options_offset < 0:
            return None
        options: list[bytes] = []
        fields_offset = _read_options(data, options_offset, options)
        if fields_offset < 0:
            return None
        try:
            batch = AppendBatch(db, options)
        except CommandError:
            return None
        keys = self._copy_entries(
            data, offset, options_offset, fields_offset - options_offset, len(options)
        )
        if not keys:
            return None
        batch.set_columns(
            keys,
            _drain_writer(self._span_stops),
            _drain_writer(self._body_ends),
            self._bodies.join(),
        )
        self._bodies.clear()
        return batch

    def _copy_entries(
        self, data: bytes, offset: i64, options_offset: i64, options_bytes: i64, option_count: i64
    ) -> list[bytes]:
        """Copy consecutive commands whose options equal those at `options_offset`.

        A span is a sequence of entries with the same key. Return the key of each span.
        """
        bodies = self._bodies
        keys: list[bytes] = []
        count: i64 = 0
        span_key_offset: i64 = 0
        span_key_bytes: i64 = 0
        while bodies.get_size_bytes() < _MAX_BATCH_BYTES:
            argument_count, key_offset = _read_xadd_header(data, offset)
            field_item_count = argument_count - 3 - option_count
            if field_item_count < 2 or field_item_count & 1:
                break
            is_same_key = count > 0 and _are_ranges_equal(
                data, span_key_offset, key_offset, span_key_bytes
            )
            key_end = (
                key_offset + span_key_bytes if is_same_key else skip_bulk_string(data, key_offset)
            )
            if key_end < 0 or not _are_ranges_equal(data, options_offset, key_end, options_bytes):
                break
            fields_offset = key_end + options_bytes
            end = _skip_bulk_strings(data, fields_offset, field_item_count)
            if end < 0 or end - offset > _MAX_COMMAND_BYTES:
                break
            if not is_same_key:
                if count:
                    write_u32_le(self._span_stops, u32(count))
                span_key_offset = key_offset
                span_key_bytes = key_end - key_offset
                keys.append(data[read_length(data, key_offset, DOLLAR)[1] : key_end - 2])
            write_header(bodies.buffer, STAR, field_item_count)
            bodies.write_slice(data, fields_offset, end)
            write_u32_le(self._body_ends, u32(bodies.get_size_bytes()))
            count += 1
            offset = end
        if count:
            write_u32_le(self._span_stops, u32(count))
        self.end_offset = offset
        return keys


def _read_xadd_header(data: bytes, offset: i64) -> tuple[i64, i64]:
    """Return the argument count and key offset of an XADD at `offset`, or else (0, 0)."""
    argument_count, name_offset = read_length(data, offset, STAR)
    if (
        argument_count < 5
        or name_offset + _XADD_BULK_BYTES > len(data)
        or read_u32_le(data, name_offset) != _XADD_HEADER_U32
        or read_u32_le(data, name_offset + 4) | _LOWERCASE_MASK != _XADD_NAME_U32
        or read_u16_le(data, name_offset + 8) != CRLF
    ):
        return i64(0), i64(0)
    return argument_count, name_offset + _XADD_BULK_BYTES


def _read_options(data: bytes, offset: i64, options: list[bytes]) -> i64:
    """Append the arguments before `*` to `options`. Return the offset of the fields, or -1."""
    while len(options) <= _MAX_OPTIONS:
        end = skip_bulk_string(data, offset)
        if end < 0:
            break
        start = read_length(data, offset, DOLLAR)[1]
        if end - offset == _AUTO_ID_BULK_BYTES and data[start] == STAR:
            return end
        if not options and data[start] not in _OPTION_INITIALS:
            break
        options.append(data[start : end - 2])
        offset = end
    return -1


def _skip_bulk_strings(data: bytes, offset: i64, count: i64) -> i64:
    while count and offset >= 0:
        offset = skip_bulk_string(data, offset)
        count -= 1
    return offset


def _are_ranges_equal(data: bytes, first_offset: i64, second_offset: i64, size_bytes: i64) -> bool:
    """Compare two ranges of `data` without copying them. `size_bytes` must be at least 4."""
    if second_offset + size_bytes > len(data):
        return False
    compared_bytes: i64 = 0
    while compared_bytes < size_bytes:
        # The final 4-byte read overlaps the previous one, to stay within the range.
        compared_bytes = min(compared_bytes, size_bytes - 4)
        if read_u32_le(data, first_offset + compared_bytes) != read_u32_le(
            data, second_offset + compared_bytes
        ):
            return False
        compared_bytes += 4
    return True


def _drain_writer(writer: BytesWriter) -> bytes:
    value = writer.getvalue()
    writer.truncate(0)
    return value
