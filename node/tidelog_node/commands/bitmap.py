"""The commands that treat a string as an array of bits. Bit 0 is the first byte's highest."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import DENY_OOM, FAST, READ, READ_WRITE_ACCESS, WRITE
from tidelog_node.commands.request import CommandSpec, TypedRequest
from tidelog_node.commands.substring import resolve_string_range
from tidelog_node.datatypes.string import SLICE_BYTES, StringValue, get_string_type
from tidelog_node.format_constants import MAX_STRING_BYTES
from tidelog_node.limits import MIB
from tidelog_node.protocol.arguments import SYNTAX_ERROR, Arguments, parse_int
from tidelog_node.protocol.replies import CommandError
from tidelog_node.versions import VERSION_2

_INVALID_OFFSET: Final = b"ERR bit offset is not an integer or out of range"
_INVALID_BIT: Final = b"ERR bit is not an integer or out of range"
_LONG_READ_BYTES: Final = 4 * MIB
_BINARY_OPERATIONS: Final = (b"DIFF", b"DIFF1", b"ANDOR")
_OPERATIONS: Final = (b"AND", b"OR", b"XOR", b"NOT", b"ONE", *_BINARY_OPERATIONS)


def parse_bit_offset(text: bytes, unit_bits: int = 1) -> int:
    offset = parse_int(text, _INVALID_OFFSET) * unit_bits
    if not 0 <= offset < 8 * MAX_STRING_BYTES:
        raise CommandError(_INVALID_OFFSET)
    return offset


def _read_byte(value: StringValue | None, index: int) -> int:
    return 0 if value is None or index >= value.size else value.read_range(index, index + 1)[0]


@command("GETBIT key offset", "Return one bit.", "bitmap", READ | FAST, since=VERSION_2)
def execute_getbit(context: Context, args: Arguments) -> int:
    key, offset = args.read_bytes(), parse_bit_offset(args.read_bytes())
    byte = _read_byte(context.keyspace.get_typed(context.db, key, StringValue), offset // 8)
    return byte >> (7 - offset % 8) & 1


@command(
    "SETBIT key offset bit",
    "Set or clear one bit, and return its previous value.",
    "bitmap",
    WRITE | DENY_OOM,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_setbit(context: Context, args: Arguments) -> int:
    key, offset = args.read_bytes(), parse_bit_offset(args.read_bytes())
    bit = args.read_int(_INVALID_BIT)
    if bit not in (0, 1):
        raise CommandError(_INVALID_BIT)
    value = context.keyspace.get_typed(context.db, key, StringValue)
    index, shift = offset // 8, 7 - offset % 8
    byte = _read_byte(value, index)
    old_bit = byte >> shift & 1
    if bit != old_bit or value is None or index >= value.size:
        part = bytes([byte & ~(1 << shift) | bit << shift])
        get_string_type(context.keyspace).write_parts(context.db, key, [(index, part)])
    return old_bit


class BitRangeRequest(TypedRequest):
    """BITCOUNT or BITPOS, over inclusive offsets in units of `unit_bits`."""

    def __init__(self, key: bytes) -> None:
        super().__init__()
        self.key = key
        self.first = 0
        self.last = -1
        self.has_last = False
        self.unit_bits = 8
        # The bit that BITPOS searches for.
        self.bit = 1

    def resolve_bit_range(self, value: StringValue) -> tuple[int, int]:
        start, stop = resolve_string_range(self.first, self.last, 8 * value.size // self.unit_bits)
        return start * self.unit_bits, stop * self.unit_bits

    def needs_snapshot(self, context: Context) -> bool:
        value = context.keyspace.get(self.db, self.key)
        if not isinstance(value, StringValue):
            return False
        start, stop = self.resolve_bit_range(value)
        return stop - start > 8 * _LONG_READ_BYTES


def _parse_unit_bits(text: bytes) -> int:
    if text.upper() not in (b"BIT", b"BYTE"):
        raise CommandError(SYNTAX_ERROR)
    return 1 if text.upper() == b"BIT" else 8


def parse_bitcount(args: Arguments) -> BitRangeRequest:
    request = BitRangeRequest(args.read_bytes())
    if args.count_remaining() not in (0, 2, 3):
        raise CommandError(SYNTAX_ERROR)
    if args.has_more():
        request.first, request.last = args.read_int(), args.read_int()
    if args.has_more():
        request.unit_bits = _parse_unit_bits(args.read_bytes())
    return request


def _read_bits(value: StringValue, start: int, stop: int) -> int:
    """Return the bits from `start` to before `stop`, as a big-endian integer."""
    data = value.read_range(start // 8, -(-stop // 8))
    bits = int.from_bytes(data, "big")
    return bits >> (-stop % 8) & ((1 << (stop - start)) - 1) if (start | stop) % 8 else bits


@command(
    "BITCOUNT key [first last [BYTE|BIT]]",
    "Count the bits that are set.",
    "bitmap",
    READ,
    parse=parse_bitcount,
    since=VERSION_2,
)
def execute_bitcount(context: Context, request: BitRangeRequest) -> int:
    value = context.keyspace.get_typed(context.db, request.key, StringValue)
    if value is None or request.last < request.first < 0:
        return 0
    start, stop = request.resolve_bit_range(value)
    bit_count = 0
    for offset in range(start, stop, 8 * SLICE_BYTES):
        bit_count += _read_bits(value, offset, min(offset + 8 * SLICE_BYTES, stop)).bit_count()
    return bit_count


def parse_bitpos(args: Arguments) -> BitRangeRequest:
    request = BitRangeRequest(args.read_bytes())
    request.bit = args.read_int()
    if request.bit not in (0, 1):
        raise CommandError(b"ERR The bit argument must be 1 or 0.")
    options = args.read_remaining()
    if len(options) > 3:
        raise CommandError(SYNTAX_ERROR)
    if options:
        request.first = parse_int(options[0])
    if len(options) == 3:
        request.unit_bits = _parse_unit_bits(options[2])
    if len(options) >= 2:
        request.last = parse_int(options[1])
        request.has_last = True
    return request


@command(
    "BITPOS key bit [first [last [BYTE|BIT]]]",
    "Return the offset of the first bit that is set or clear, or -1.",
    "bitmap",
    READ,
    parse=parse_bitpos,
    since=VERSION_2,
)
def execute_bitpos(context: Context, request: BitRangeRequest) -> int:
    value = context.keyspace.get_typed(context.db, request.key, StringValue)
    if value is None:
        return -request.bit
    start, stop = request.resolve_bit_range(value)
    if start >= stop:
        return -1
    for offset in range(start, stop, 8 * SLICE_BYTES):
        slice_stop = min(offset + 8 * SLICE_BYTES, stop)
        bits = _read_bits(value, offset, slice_stop)
        if request.bit == 0:
            bits ^= (1 << (slice_stop - offset)) - 1
        if bits:
            return slice_stop - bits.bit_length()
    # Without an explicit end, the string counts as followed by zeros.
    return stop if request.bit == 0 and not request.has_last else -1


@command(
    "BITOP AND|OR|XOR|NOT|DIFF|DIFF1|ANDOR|ONE destkey key [key ...]",
    "Store a bitwise combination of strings, and return its length.",
    "bitmap",
    WRITE | DENY_OOM,
    access=READ_WRITE_ACCESS,
    keys=(2, -1, 1),
    since=VERSION_2,
)
def execute_bitop(context: Context, args: Arguments) -> int:
    operation, destination = args.read_keyword(), args.read_bytes()
    keys = args.read_remaining()
    if operation not in _OPERATIONS:
        raise CommandError(SYNTAX_ERROR)
    if operation == b"NOT" and len(keys) != 1:
        raise CommandError(b"ERR BITOP NOT must be called with a single source key.")
    if operation in _BINARY_OPERATIONS and len(keys) < 2:
        raise CommandError(
            b"ERR BITOP %b must be called with at least two source keys." % operation
        )
    keyspace = context.keyspace
    sizes = [_get_size(context, key) for key in keys]
    size = max(sizes)
    # Charging the input bounds the time of a command that repeats a long key.
    keyspace.copy_budget.charge(max(size, sum(sizes) // 16))
    parts = [
        (offset, _combine_slices(context, operation, keys, offset, min(SLICE_BYTES, size - offset)))
        for offset in range(0, size, SLICE_BYTES)
    ]
    keyspace.prepare_overwrite(context.db, destination, has_new_value=bool(parts))
    if parts:
        get_string_type(keyspace).create_from_parts(context.db, destination, parts)
    return size


def _get_size(context: Context, key: bytes) -> int:
    context.preemption.add_work()
    context.keyspace.evict_values()
    value = context.keyspace.get_typed(context.db, key, StringValue)
    return 0 if value is None else value.size


def _combine_slices(
    context: Context, operation: bytes, keys: list[bytes], offset: int, size: int
) -> bytes:
    # The bits of the first key, and those set in all, any, an odd number or several of the rest.
    first = any_bits = odd_bits = repeated_bits = 0
    all_bits = -1
    for index, key in enumerate(keys):
        context.preemption.add_work(1 + size // 1024)
        context.keyspace.evict_values()
        value = context.keyspace.get_typed(context.db, key, StringValue)
        data = b"" if value is None else value.read_range(offset, offset + size)
        # Little-endian, so that a shorter string is padded at its end.
        bits = int.from_bytes(data, "little")
        if index == 0:
            first = bits
        else:
            all_bits &= bits
            repeated_bits |= any_bits & bits
            any_bits |= bits
            odd_bits ^= bits
    if operation == b"AND":
        result = first & all_bits
    elif operation == b"OR":
        result = first | any_bits
    elif operation == b"XOR":
        result = first ^ odd_bits
    elif operation == b"NOT":
        result = first ^ ((1 << (8 * size)) - 1)
    elif operation == b"DIFF":
        result = first & ~any_bits
    elif operation == b"DIFF1":
        result = ~first & any_bits
    elif operation == b"ANDOR":
        result = first & any_bits
    else:
        result = (first ^ any_bits) & ~repeated_bits
    return result.to_bytes(size, "little")


SPECS: Final[list[CommandSpec]] = [
    execute_getbit,
    execute_setbit,
    execute_bitcount,
    execute_bitpos,
    execute_bitop,
]
