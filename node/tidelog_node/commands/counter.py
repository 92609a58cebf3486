"""The commands that treat a string as a number."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.expiration import Expiration, set_expiry_or_delete
from tidelog_node.commands.flags import DENY_OOM, FAST, READ_WRITE_ACCESS, WRITE
from tidelog_node.commands.request import CommandSpec, TypedRequest
from tidelog_node.commands.string_options import EXPIRY_OPTIONS, parse_expiration
from tidelog_node.datatypes.string import StringValue, set_string
from tidelog_node.protocol.arguments import (
    MAX_INT,
    MIN_INT,
    NOT_AN_INTEGER,
    SYNTAX_ERROR,
    Arguments,
    is_int64,
    parse_int,
)
from tidelog_node.protocol.digits import format_int
from tidelog_node.protocol.long_double import (
    MAX_FLOAT_TEXT_BYTES,
    MAX_LONG_DOUBLE,
    NOT_A_FLOAT,
    ZERO_LONG_DOUBLE,
    LongDouble,
    add_long_doubles,
    convert_from_units,
    convert_to_units,
    format_long_double,
    parse_long_double,
)
from tidelog_node.protocol.replies import CommandError, Double, Reply
from tidelog_node.versions import VERSION_2

_MAX_INTEGER_BYTES: Final = 20
# Exact arithmetic on long doubles costs about this many units of work.
FLOAT_WORK_UNITS: Final = 20
_MAX_FLOAT_UNITS: Final = convert_to_units(MAX_LONG_DOUBLE)
_MIN_FLOAT_UNITS: Final = -_MAX_FLOAT_UNITS
# Each option of INCREX, with the name under which it may be given once.
_INCREX_OPTION_GROUPS: Final = {
    b"BYINT": b"step",
    b"BYFLOAT": b"step",
    b"LBOUND": b"LBOUND",
    b"UBOUND": b"UBOUND",
    b"SATURATE": b"SATURATE",
    b"ENX": b"ENX",
    b"PERSIST": b"expiry",
    **dict.fromkeys(sorted(EXPIRY_OPTIONS), b"expiry"),
}


@command(
    "INCR key",
    "Increment an integer by one. A missing key counts as 0.",
    "string",
    WRITE | DENY_OOM | FAST,
    access=READ_WRITE_ACCESS,
)
def execute_incr(context: Context, args: Arguments) -> int:
    return _increment_key(context, args.read_bytes(), 1)


class IncrementRequest(TypedRequest):
    """INCRBY."""

    def __init__(self, key: bytes, step: int) -> None:
        super().__init__()
        self.key = key
        self.step = step


def parse_incrby(args: Arguments) -> IncrementRequest:
    return IncrementRequest(args.read_bytes(), args.read_int())


@command(
    "INCRBY key step",
    "Increment an integer by a number. A missing key counts as 0.",
    "string",
    WRITE | DENY_OOM | FAST,
    access=READ_WRITE_ACCESS,
    parse=parse_incrby,
)
def execute_incrby(context: Context, request: IncrementRequest) -> int:
    return _increment_key(context, request.key, request.step)


@command(
    "DECR key",
    "Decrement an integer by one. A missing key counts as 0.",
    "string",
    WRITE | DENY_OOM | FAST,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_decr(context: Context, args: Arguments) -> int:
    return _increment_key(context, args.read_bytes(), -1)


@command(
    "DECRBY key step",
    "Decrement an integer by a number. A missing key counts as 0.",
    "string",
    WRITE | DENY_OOM | FAST,
    access=READ_WRITE_ACCESS,
    parse=parse_incrby,
    since=VERSION_2,
)
def execute_decrby(context: Context, request: IncrementRequest) -> int:
    if request.step == MIN_INT:
        raise CommandError(b"ERR decrement would overflow")
    return _increment_key(context, request.key, -request.step)


def _increment_key(context: Context, key: bytes, step: int) -> int:
    number = _read_integer(context.keyspace.get_typed(context.db, key, StringValue))
    total = add_integers(number, step)
    set_string(context.keyspace, context.db, key, format_int(total), keep_expiry=True)
    return total


def add_integers(number: int, step: int) -> int:
    """Return the sum. Raise CommandError unless it fits in 64 bits."""
    total = number + step
    if not is_int64(total):
        raise CommandError(b"ERR increment or decrement would overflow")
    return total


@command(
    "INCRBYFLOAT key step",
    "Increment a floating-point number. A missing key counts as 0.",
    "string",
    WRITE | DENY_OOM | FAST,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_incrbyfloat(context: Context, args: Arguments) -> bytes:
    key = args.read_bytes()
    number = _read_float(context, context.keyspace.get_typed(context.db, key, StringValue))
    text = format_long_double(add_long_doubles(number, parse_long_double(args.read_bytes())))
    set_string(context.keyspace, context.db, key, text, keep_expiry=True)
    return text


def _read_integer(value: StringValue | None) -> int:
    if value is not None and value.size > _MAX_INTEGER_BYTES:
        raise CommandError(NOT_AN_INTEGER)
    return 0 if value is None else parse_int(value.get_data())


def _read_float(context: Context, value: StringValue | None) -> LongDouble:
    context.preemption.add_work(FLOAT_WORK_UNITS)
    if value is not None and value.size > MAX_FLOAT_TEXT_BYTES:
        raise CommandError(NOT_A_FLOAT)
    return ZERO_LONG_DOUBLE if value is None else parse_long_double(value.get_data())


class BoundedIncrementRequest(TypedRequest):
    """INCREX. If `is_float`, its numbers are results of `convert_to_units`."""

    def __init__(self, key: bytes, options: dict[bytes, bytes]) -> None:
        super().__init__()
        self.key = key
        self.is_float = b"BYFLOAT" in options
        self.saturates = b"SATURATE" in options
        self.persists = b"PERSIST" in options
        self.keeps_existing_expiry = b"ENX" in options
        self.expiration: Expiration | None = None
        self.step = 1
        self.lower_bound = _MIN_FLOAT_UNITS if self.is_float else MIN_INT
        self.upper_bound = _MAX_FLOAT_UNITS if self.is_float else MAX_INT


def parse_increx(args: Arguments) -> BoundedIncrementRequest:
    key = args.read_bytes()
    options: dict[bytes, bytes] = {}
    groups: list[bytes] = []
    while args.has_more():
        option = args.read_keyword()
        group = _INCREX_OPTION_GROUPS.get(option)
        if group is None or group in groups:
            raise CommandError(SYNTAX_ERROR)
        groups.append(group)
        options[option] = b"" if option in (b"SATURATE", b"ENX", b"PERSIST") else args.read_bytes()
        if b"ENX" in options and b"PERSIST" in options:
            raise CommandError(SYNTAX_ERROR)
        if group == b"step":
            # Redis validates a step as soon as it reads it.
            step = _parse_operand(options[option], option == b"BYFLOAT", b"Increment")
            if _is_overflow(step):
                raise CommandError(b"ERR BYFLOAT increment cannot be Infinity")
    args.add_work(FLOAT_WORK_UNITS)
    request = BoundedIncrementRequest(key, options)
    if b"step" in groups:
        request.step = step
    if b"LBOUND" in options:
        request.lower_bound = _parse_operand(options[b"LBOUND"], request.is_float, b"LBOUND")
    if b"UBOUND" in options:
        request.upper_bound = _parse_operand(options[b"UBOUND"], request.is_float, b"UBOUND")
    if request.lower_bound > request.upper_bound:
        raise CommandError(b"ERR LBOUND can't be greater than UBOUND")
    for option, amount in options.items():
        if option in EXPIRY_OPTIONS:
            request.expiration = parse_expiration(option, amount, args.command_name)
    if request.keeps_existing_expiry and request.expiration is None:
        raise CommandError(b"ERR ENX flag requires an expiration")
    return request


def _parse_operand(text: bytes, is_float: bool, name: bytes) -> int:
    if is_float:
        return convert_to_units(parse_long_double(text, b"ERR %b is not a valid float" % name))
    return parse_int(text, b"ERR %b is not an integer or out of range" % name)


@command(
    "INCREX key [BYINT step | BYFLOAT step] [SATURATE] [LBOUND bound] [UBOUND bound] "
    "[EX seconds | PX ms | EXAT unix-seconds | PXAT unix-ms | PERSIST] [ENX]",
    "Increment a number within bounds, and set its expiry. Return it and the applied increment.",
    "string",
    WRITE | DENY_OOM | FAST,
    access=READ_WRITE_ACCESS,
    parse=parse_increx,
    since=VERSION_2,
)
def execute_increx(context: Context, request: BoundedIncrementRequest) -> list[Reply]:
    expiration = request.expiration
    expires_ms = 0 if expiration is None else expiration.to_log_ms(context)
    value = context.keyspace.get_typed(context.db, request.key, StringValue)
    if request.is_float:
        number = convert_to_units(_read_float(context, value))
    else:
        number = _read_integer(value)
    if _is_overflow(number):
        raise CommandError(b"ERR value cannot be Infinity")
    unbounded_total = _round_number(request, number + request.step)
    total = max(request.lower_bound, min(unbounded_total, request.upper_bound))
    if (total != unbounded_total or _is_overflow(total)) and not request.saturates:
        return _build_increx_reply(request, number, 0)
    step = _round_number(request, total - number)
    if _is_overflow(total) or _is_overflow(step):
        raise CommandError(b"ERR applied increment would be Infinity")
    if not request.is_float and not is_int64(step):
        raise CommandError(b"ERR applied increment would overflow")
    data = _format_units(total) if request.is_float else format_int(total)
    value = set_string(context.keyspace, context.db, request.key, data, not request.persists)
    if expiration is not None and not (request.keeps_existing_expiry and value.expires_ms):
        set_expiry_or_delete(context, value, expires_ms, expiration.is_absolute)
    return _build_increx_reply(request, total, step)


def _round_number(request: BoundedIncrementRequest, number: int) -> int:
    return convert_to_units(convert_from_units(number)) if request.is_float else number


def _is_overflow(number: int) -> bool:
    return not (is_int64(number) or _MIN_FLOAT_UNITS <= number <= _MAX_FLOAT_UNITS)


def _format_units(number: int) -> bytes:
    return format_long_double(convert_from_units(number))


def _build_increx_reply(request: BoundedIncrementRequest, total: int, step: int) -> list[Reply]:
    if request.is_float:
        return [Double(_format_units(total)), Double(_format_units(step))]
    return [total, step]


SPECS: Final[list[CommandSpec]] = [
    execute_incr,
    execute_incrby,
    execute_decr,
    execute_decrby,
    execute_incrbyfloat,
    execute_increx,
]
