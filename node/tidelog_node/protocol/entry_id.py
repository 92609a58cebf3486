"""Entry IDs. An ID is one int, `ms << 64 | seq`, so the next ID is `id + 1`."""

from typing import Final, final

from librt.strings import BytesWriter, read_u64_be
from mypy_extensions import i64, u64

from tidelog_node.protocol.digits import DASH, ZERO, write_decimal
from tidelog_node.protocol.replies import CommandError, Reply, StructuredReply

MAX_ID_PART: Final = 0xFFFF_FFFF_FFFF_FFFF
MAX_ID: Final = 0xFFFF_FFFF_FFFF_FFFF_FFFF_FFFF_FFFF_FFFF
MAX_PART_U64: Final[u64] = 0xFFFF_FFFF_FFFF_FFFF
ID_BYTES: Final = 16
INVALID_ID: Final = b"ERR Invalid stream ID specified as stream command argument"

_MAX_TEXT_BYTES: Final = 127
# Any number with this many digits fits in an i64.
_MAX_MACHINE_WORD_DIGITS: Final = 18


class EntryIdReply(StructuredReply):
    """An entry ID as a command's result."""

    def __init__(self, entry_id: int) -> None:
        self.entry_id = entry_id

    def to_generic(self) -> Reply:
        return format_id(self.entry_id)


def create_id(ms: int, seq: int) -> int:
    return (ms << 64) + seq  # Compiled, `+` is faster than `|`.


def split_id(entry_id: int) -> tuple[u64, u64]:
    """Return `ms` and `seq`."""
    packed_id = pack_id(entry_id)
    return read_u64_be(packed_id, 0), read_u64_be(packed_id, 8)


@final
class IdFactory:
    """A faster `create_id` for a series of IDs, most of which have the `ms` of the last one."""

    def __init__(self) -> None:
        self._ms: u64 = 0
        self._base_id = 0

    def create_id(self, ms: u64, seq: u64) -> int:
        if ms != self._ms:
            self._ms, self._base_id = ms, int(ms) << 64
        return self._base_id + int(seq) if seq else self._base_id


def format_id(entry_id: int) -> bytes:
    ms, seq = split_id(entry_id)
    out = BytesWriter()
    write_decimal(out, ms)
    out.append(DASH)
    write_decimal(out, seq)
    return out.getvalue()


def pack_id(entry_id: int) -> bytes:
    """Return 16 bytes that sort in the same order as IDs."""
    return entry_id.to_bytes(ID_BYTES, "big")


def unpack_id(data: bytes, offset: i64 = 0) -> int:
    return create_id(int(read_u64_be(data, offset)), int(read_u64_be(data, offset + 8)))


def parse_plain_id(text: bytes) -> tuple[i64, i64]:
    """Return `ms` and `seq` of a short `ms-seq` ID, or (-1, -1) if `text` needs the slow path."""
    ms: i64 = -1
    number: i64 = 0
    digit_count: i64 = 0
    size: i64 = len(text)
    for offset in range(size):
        byte: i64 = text[offset]
        if ZERO <= byte <= ZERO + 9 and digit_count < _MAX_MACHINE_WORD_DIGITS:
            number = number * 10 + byte - ZERO
            digit_count += 1
        elif byte == DASH and digit_count and ms < 0:
            ms, number, digit_count = number, 0, 0
        else:
            return -1, -1
    if ms < 0 or digit_count == 0:
        return -1, -1
    return ms, number


def parse_id(text: bytes, missing_seq: int = 0) -> int:
    """Parse `ms-seq`, or `ms` alone."""
    ms, seq = parse_plain_id(text)
    if ms >= 0:
        return create_id(int(ms), int(seq))
    if len(text) > _MAX_TEXT_BYTES:
        raise CommandError(INVALID_ID)
    dash = text.find(b"-")
    if dash < 0:
        return create_id(_parse_part(text), missing_seq)
    return create_id(_parse_part(text[:dash]), _parse_part(text[dash + 1 :]))


def parse_bound(text: bytes, missing_seq: int = 0) -> int:
    """Parse an ID, or `-` or `+` for the minimum and the maximum."""
    if text == b"-":
        return 0
    if text == b"+":
        return MAX_ID
    return parse_id(text, missing_seq)


def parse_range_start(text: bytes) -> int:
    """Return the first ID in a range. A leading `(` makes the bound exclusive."""
    if not text.startswith(b"("):
        return parse_bound(text)
    excluded = parse_id(text[1:])
    if excluded == MAX_ID:
        raise CommandError(b"ERR invalid start ID for the interval")
    return excluded + 1


def parse_range_end(text: bytes) -> int:
    """Return the last ID in a range. A leading `(` makes the bound exclusive."""
    if not text.startswith(b"("):
        return parse_bound(text, MAX_ID_PART)
    excluded = parse_id(text[1:], MAX_ID_PART)
    if excluded == 0:
        raise CommandError(b"ERR invalid end ID for the interval")
    return excluded - 1


def _parse_part(text: bytes) -> int:
    if not text.isdigit():
        # Redis falls back to C's strtoull, which accepts leading whitespace and a sign.
        text = text.lstrip()
        if text.startswith(b"+") or (text.startswith(b"-0") and not text[1:].strip(b"0")):
            text = text[1:]
        if not text.isdigit():
            raise CommandError(INVALID_ID)
    value = int(text)
    if value > MAX_ID_PART:
        raise CommandError(INVALID_ID)
    return value
