"""BITFIELD: integers of any width, at any bit offset of a string."""

from typing import Final

from tidelog_node.commands.bitmap import parse_bit_offset
from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import DENY_OOM, FAST, READ, READ_WRITE_ACCESS, WRITE
from tidelog_node.commands.request import CommandSpec, TypedRequest
from tidelog_node.datatypes.string import StringValue, get_string_type
from tidelog_node.protocol.arguments import SYNTAX_ERROR, Arguments, parse_int
from tidelog_node.protocol.replies import CommandError
from tidelog_node.versions import VERSION_2

_INVALID_TYPE: Final = (
    b"ERR Invalid bitfield type. Use something like i16 u8. "
    b"Note that u64 is not supported but i64 is."
)
_ARGUMENT_COUNTS: Final = {b"GET": 2, b"SET": 3, b"INCRBY": 3, b"OVERFLOW": 1}


class BitfieldOperation:
    """One GET, SET or INCRBY, on the `width` bits from bit `offset`."""

    def __init__(self, name: bytes, overflow: bytes, args: Arguments) -> None:
        self.name = name
        self.overflow = overflow
        encoding = args.read_bytes()
        self.is_signed = encoding.startswith(b"i")
        self.width = parse_int(encoding[1:], _INVALID_TYPE)
        if encoding[:1] not in (b"i", b"u") or not 1 <= self.width <= 63 + self.is_signed:
            raise CommandError(_INVALID_TYPE)
        offset = args.read_bytes()
        unit_bits = self.width if offset.startswith(b"#") else 1
        self.offset = parse_bit_offset(offset.removeprefix(b"#"), unit_bits)
        self.operand = 0 if name == b"GET" else args.read_int()

    def get_minimum(self) -> int:
        return -(1 << (self.width - 1)) if self.is_signed else 0

    def wrap_number(self, number: int) -> int:
        return (number - self.get_minimum()) % (1 << self.width) + self.get_minimum()

    def compute_new_number(self, old_number: int) -> int | None:
        """Return None if the result overflows under OVERFLOW FAIL."""
        if self.name == b"INCRBY":
            number = old_number + self.operand
        else:
            # Redis converts a negative operand of an unsigned SET to 64 unsigned bits.
            number = self.operand if self.is_signed else self.operand % (1 << 64)
        minimum = self.get_minimum()
        clamped_number = max(minimum, min(number, minimum + (1 << self.width) - 1))
        if clamped_number == number or self.overflow == b"SAT":
            return clamped_number
        return self.wrap_number(number) if self.overflow == b"WRAP" else None


class BitfieldRequest(TypedRequest):
    """BITFIELD or BITFIELD_RO."""

    def __init__(self, key: bytes, operations: list[BitfieldOperation]) -> None:
        super().__init__()
        self.key = key
        self.operations = operations


def parse_bitfield(args: Arguments) -> BitfieldRequest:
    key = args.read_bytes()
    operations: list[BitfieldOperation] = []
    overflow = b"WRAP"
    while args.has_more():
        name = args.read_keyword()
        if name not in _ARGUMENT_COUNTS or args.count_remaining() < _ARGUMENT_COUNTS[name]:
            raise CommandError(SYNTAX_ERROR)
        if name != b"OVERFLOW":
            operations.append(BitfieldOperation(name, overflow, args))
            continue
        overflow = args.read_keyword()
        if overflow not in (b"WRAP", b"SAT", b"FAIL"):
            raise CommandError(b"ERR Invalid OVERFLOW type specified")
    if args.command_name == "bitfield_ro" and any(item.name != b"GET" for item in operations):
        raise CommandError(b"ERR BITFIELD_RO only supports the GET subcommand")
    return BitfieldRequest(key, operations)


@command(
    "BITFIELD key [GET encoding offset | [OVERFLOW WRAP|SAT|FAIL] "
    "(SET encoding offset n | INCRBY encoding offset step)] [GET encoding offset ...]",
    "Get, set and increment integers within a string. The operations may repeat in any order.",
    "bitmap",
    WRITE | DENY_OOM,
    access=READ_WRITE_ACCESS,
    parse=parse_bitfield,
    since=VERSION_2,
)
def execute_bitfield(context: Context, request: BitfieldRequest) -> list[int | None]:
    return _run_operations(context, request)


@command(
    "BITFIELD_RO key [GET encoding offset ...]",
    "Get integers from within a string.",
    "bitmap",
    READ | FAST,
    parse=parse_bitfield,
    since=VERSION_2,
)
def execute_bitfield_ro(context: Context, request: BitfieldRequest) -> list[int | None]:
    return _run_operations(context, request)


def _run_operations(context: Context, request: BitfieldRequest) -> list[int | None]:
    value = context.keyspace.get_typed(context.db, request.key, StringValue)
    # The new bytes by index. They are written at the end, because that write may be rejected.
    new_bytes: dict[int, int] = {}
    replies: list[int | None] = []
    for operation in request.operations:
        context.preemption.add_work(10)
        stop_bit = operation.offset + operation.width
        start, stop, shift = operation.offset // 8, -(-stop_bit // 8), -stop_bit % 8
        stored = (b"" if value is None else value.read_range(start, stop)).ljust(
            stop - start, b"\0"
        )
        data = bytes([new_bytes.get(start + index, byte) for index, byte in enumerate(stored)])
        window = int.from_bytes(data, "big")
        old_number = operation.wrap_number(window >> shift)
        if operation.name == b"GET":
            replies.append(old_number)
            continue
        number = operation.compute_new_number(old_number)
        if number is not None:
            window ^= ((old_number ^ number) & ((1 << operation.width) - 1)) << shift
        replies.append(old_number if number is not None and operation.name == b"SET" else number)
        # As in Redis, even a failed write extends the string.
        for index, byte in enumerate(window.to_bytes(stop - start, "big")):
            new_bytes[start + index] = byte
    if new_bytes:
        parts = _merge_adjacent_bytes(context, new_bytes)
        get_string_type(context.keyspace).write_parts(context.db, request.key, parts)
    return replies


def _merge_adjacent_bytes(context: Context, new_bytes: dict[int, int]) -> list[tuple[int, bytes]]:
    parts: list[tuple[int, bytes]] = []
    for start in new_bytes:
        context.preemption.add_work()
        if start - 1 not in new_bytes:
            run = bytearray()
            while start + len(run) in new_bytes:
                context.preemption.add_work()
                run.append(new_bytes[start + len(run)])
            parts.append((start, bytes(run)))
    return parts


SPECS: Final[list[CommandSpec]] = [execute_bitfield, execute_bitfield_ro]
