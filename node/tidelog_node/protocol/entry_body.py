"""An entry's body: alternating names and values, framed as a RESP array of bulk strings."""

from typing import Final

from librt.strings import BytesWriter, read_i8, write_u16_le
from mypy_extensions import i64

from tidelog_node.limits import MAX_ENTRY_BYTES
from tidelog_node.protocol.digits import CRLF, DOLLAR, STAR, write_header
from tidelog_node.protocol.replies import CommandError

ENTRY_TOO_LARGE: Final = b"ERR Elements are too large to be stored"


def encode_body(fields: list[bytes], start: i64 = 0) -> bytes:
    """Encode `fields[start:]` as a RESP array of bulk strings."""
    out = BytesWriter()
    write_header(out, STAR, len(fields) - start)
    for index in range(start, len(fields)):
        field = fields[index]
        write_header(out, DOLLAR, len(field))
        out.write(field)
        write_u16_le(out, CRLF)
    return out.getvalue()


def check_entry_size(fields: list[bytes], start: i64 = 0) -> None:
    size = 0
    for index in range(start, len(fields)):
        size += len(fields[index])
    if size > MAX_ENTRY_BYTES:
        raise CommandError(ENTRY_TOO_LARGE)


def decode_body(data: bytes, offset: i64 = 0) -> list[bytes]:
    """Return the names and values of the body that starts at `offset`."""
    count, offset = _read_header(data, offset)
    fields: list[bytes] = []
    for _ in range(count):
        size, offset = _read_header(data, offset)
        fields.append(data[offset : offset + size])
        offset += size + 2
    return fields


def find_field(data: bytes, offset: i64, name: bytes) -> bytes | None:
    """Return the value of the first field `name` of the body that starts at `offset`."""
    count, offset = _read_header(data, offset)
    for _ in range(count // 2):
        size, offset = _read_header(data, offset)
        is_match = size == len(name) and _has_prefix_at(data, offset, name)
        size, offset = _read_header(data, offset + size + 2)
        if is_match:
            return data[offset : offset + size]
        offset += size + 2
    return None


def _has_prefix_at(data: bytes, offset: i64, prefix: bytes) -> bool:
    """Like `data.startswith(prefix, offset)`, which would allocate when it is compiled."""
    index: i64 = len(prefix) - 1
    while index >= 0 and read_i8(data, offset + index) == read_i8(prefix, index):
        index -= 1
    return index < 0


def _read_header(data: bytes, offset: i64) -> tuple[i64, i64]:
    number: i64 = 0
    offset += 1
    while (byte := i64(read_i8(data, offset))) != 13:
        number = number * 10 + byte - 48
        offset += 1
    return number, offset + 2
