"""The commands that read or modify a range of a string's bytes."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import DENY_OOM, FAST, LARGE_REPLY, READ, WRITE, WRITE_ACCESS
from tidelog_node.commands.request import CommandSpec
from tidelog_node.datatypes.string import SLICE_BYTES, StringValue, get_string_type, set_string
from tidelog_node.format_constants import MAX_STRING_BYTES
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.replies import CommandError
from tidelog_node.versions import VERSION_2


@command("STRLEN key", "Return the length of a string.", "string", READ | FAST, since=VERSION_2)
def execute_strlen(context: Context, args: Arguments) -> int:
    value = context.keyspace.get_typed(context.db, args.read_bytes(), StringValue)
    return 0 if value is None else value.size


@command(
    "GETRANGE key first last",
    "Return the bytes between two offsets, inclusive. A negative offset counts from the end.",
    "string",
    READ | LARGE_REPLY,
    since=VERSION_2,
)
def execute_getrange(context: Context, args: Arguments) -> bytes:
    return _read_substring(context, args)


@command(
    "SUBSTR key first last", "The same as GETRANGE.", "string", READ | LARGE_REPLY, since=VERSION_2
)
def execute_substr(context: Context, args: Arguments) -> bytes:
    return _read_substring(context, args)


def _read_substring(context: Context, args: Arguments) -> bytes:
    key, first, last = args.read_bytes(), args.read_int(), args.read_int()
    value = context.keyspace.get_typed(context.db, key, StringValue)
    if value is None or last < first < 0:
        return b""
    start, stop = resolve_string_range(first, last, value.size)
    context.reply_limit.charge_read(max(stop - start, 0))
    if stop - start <= SLICE_BYTES:
        return value.read_range(start, stop)
    return b"".join(value.iterate_slices(start, stop))


def resolve_string_range(first: int, last: int, length: int) -> tuple[int, int]:
    """Convert inclusive offsets, which may be negative, to a start and an exclusive stop."""
    start = max(first + length, 0) if first < 0 else first
    stop = 1 + (max(last + length, 0) if last < 0 else last)
    return start, min(stop, length)


@command(
    "APPEND key value",
    "Append to a string, and return its length.",
    "string",
    WRITE | DENY_OOM | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_append(context: Context, args: Arguments) -> int:
    key, data = args.read_bytes(), args.read_bytes()
    value = context.keyspace.get_typed(context.db, key, StringValue)
    if value is None:
        return set_string(context.keyspace, context.db, key, data).size
    return _write_substring(context, key, value.size, data)


@command(
    "SETRANGE key offset value",
    "Overwrite a string from an offset, padding it with zeros, and return its length.",
    "string",
    WRITE | DENY_OOM,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_setrange(context: Context, args: Arguments) -> int:
    key, offset, data = args.read_bytes(), args.read_int(), args.read_bytes()
    if offset < 0:
        raise CommandError(b"ERR offset is out of range")
    value = context.keyspace.get_typed(context.db, key, StringValue)
    if not data:
        return 0 if value is None else value.size
    return _write_substring(context, key, offset, data)


def _write_substring(context: Context, key: bytes, offset: int, data: bytes) -> int:
    if offset + len(data) > MAX_STRING_BYTES:
        raise CommandError(b"ERR string exceeds maximum allowed size (proto-max-bulk-len)")
    return get_string_type(context.keyspace).write_parts(context.db, key, [(offset, data)]).size


SPECS: Final[list[CommandSpec]] = [
    execute_strlen,
    execute_getrange,
    execute_substr,
    execute_append,
    execute_setrange,
]
