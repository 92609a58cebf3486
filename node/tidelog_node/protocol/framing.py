"""The length headers of a RESP request, such as `*3` and `$5`."""

from typing import Final

from mypy_extensions import i64

from tidelog_node.protocol.digits import DOLLAR, ZERO

CR: Final = 13
LF: Final = 10

_MAX_DIGITS: Final = 9


def read_length(data: bytes, offset: i64, prefix: i64) -> tuple[i64, i64]:
    """Return the length in the header at `offset`, and the offset after the header.

    The length is -1 unless the header is complete and canonical: `prefix`, up to `_MAX_DIGITS`
    digits without a leading zero, and CRLF.
    """
    last_offset: i64 = len(data) - 1
    if offset + 3 > last_offset or i64(data[offset]) != prefix:
        return -1, offset
    length = i64(data[offset + 1]) - ZERO
    if length < 0 or length > 9:
        return -1, offset
    end = offset + 2
    while end < last_offset:
        byte = i64(data[end])
        if byte == CR:
            return (length if data[end + 1] == LF else i64(-1)), end + 2
        if byte < ZERO or byte > ZERO + 9 or length == 0 or end - offset > _MAX_DIGITS:
            break
        length = length * 10 + byte - ZERO
        end += 1
    return -1, offset


def skip_bulk_string(data: bytes, offset: i64) -> i64:
    """Return the end of the bulk string at `offset`, or -1 if it is incomplete or not canonical."""
    size_bytes, start = read_length(data, offset, DOLLAR)
    end = start + size_bytes + 2
    if size_bytes < 0 or end > len(data) or data[end - 2] != CR or data[end - 1] != LF:
        return -1
    return end
