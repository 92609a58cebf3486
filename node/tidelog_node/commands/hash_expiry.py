"""The commands that set and read the expiry of hash fields, and those that also access values."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.expiration import SECOND_MS, are_conditions_met
from tidelog_node.commands.flags import (
    DENY_OOM,
    FAST,
    LARGE_REPLY,
    READ,
    READ_WRITE_ACCESS,
    WRITE,
    WRITE_ACCESS,
)
from tidelog_node.commands.hash_options import (
    parse_access_options,
    parse_expire_options,
    parse_fields,
)
from tidelog_node.commands.hashes import find_payload, get_hash
from tidelog_node.commands.request import CommandSpec
from tidelog_node.datatypes.hash import KEEP_EXPIRY, HashValue, create_hash
from tidelog_node.datatypes.hash_payload import get_data_size, get_expires_ms
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.versions import VERSION_2

# The replies for each field.
_MISSING_FIELD: Final = -2
_NO_EXPIRY: Final = -1
_CONDITION_NOT_MET: Final = 0
_EXPIRY_CHANGED: Final = 1
_FIELD_DELETED: Final = 2


@command(
    "HEXPIRE key seconds [NX|XX|GT|LT] FIELDS numfields field [field ...]",
    "Set the time to live of fields, in seconds.",
    "hash",
    WRITE | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_hexpire(context: Context, args: Arguments) -> list[int]:
    return _expire_fields(context, args, b"EX")


@command(
    "HPEXPIRE key milliseconds [NX|XX|GT|LT] FIELDS numfields field [field ...]",
    "Set the time to live of fields, in milliseconds.",
    "hash",
    WRITE | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_hpexpire(context: Context, args: Arguments) -> list[int]:
    return _expire_fields(context, args, b"PX")


@command(
    "HEXPIREAT key unix-seconds [NX|XX|GT|LT] FIELDS numfields field [field ...]",
    "Set the expiry time of fields, in Unix seconds.",
    "hash",
    WRITE | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_hexpireat(context: Context, args: Arguments) -> list[int]:
    return _expire_fields(context, args, b"EXAT")


@command(
    "HPEXPIREAT key unix-ms [NX|XX|GT|LT] FIELDS numfields field [field ...]",
    "Set the expiry time of fields, in Unix milliseconds.",
    "hash",
    WRITE | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_hpexpireat(context: Context, args: Arguments) -> list[int]:
    return _expire_fields(context, args, b"PXAT")


def _expire_fields(context: Context, args: Arguments, unit_option: bytes) -> list[int]:
    value = get_hash(context, args.read_bytes())
    options = parse_expire_options(context, args, unit_option)
    if value is None:
        return [_MISSING_FIELD] * len(options.fields)
    conditions = set() if options.condition is None else {options.condition}
    results: list[int] = []
    for field in options.fields:
        context.preemption.add_work()
        payload = value.find_payload(field)
        if payload is None:
            results.append(_MISSING_FIELD)
        elif not are_conditions_met(conditions, get_expires_ms(payload), options.expires_ms):
            results.append(_CONDITION_NOT_MET)
        elif options.is_deadline_past(context):
            value.delete_field(field)
            results.append(_FIELD_DELETED)
        else:
            value.set_field_expiry(field, payload, options.expires_ms, options.is_absolute)
            results.append(_EXPIRY_CHANGED)
    value.delete_if_empty()
    return results


@command(
    "HTTL key FIELDS numfields field [field ...]",
    "Return the time to live of fields, in seconds.",
    "hash",
    READ | FAST,
    since=VERSION_2,
)
def execute_httl(context: Context, args: Arguments) -> list[int]:
    return _read_expiries(context, args, unit_ms=SECOND_MS, is_absolute=False)


@command(
    "HPTTL key FIELDS numfields field [field ...]",
    "Return the time to live of fields, in milliseconds.",
    "hash",
    READ | FAST,
    since=VERSION_2,
)
def execute_hpttl(context: Context, args: Arguments) -> list[int]:
    return _read_expiries(context, args, unit_ms=1, is_absolute=False)


@command(
    "HEXPIRETIME key FIELDS numfields field [field ...]",
    "Return the expiry time of fields, in Unix seconds.",
    "hash",
    READ | FAST,
    since=VERSION_2,
)
def execute_hexpiretime(context: Context, args: Arguments) -> list[int]:
    return _read_expiries(context, args, unit_ms=SECOND_MS, is_absolute=True)


@command(
    "HPEXPIRETIME key FIELDS numfields field [field ...]",
    "Return the expiry time of fields, in Unix milliseconds.",
    "hash",
    READ | FAST,
    since=VERSION_2,
)
def execute_hpexpiretime(context: Context, args: Arguments) -> list[int]:
    return _read_expiries(context, args, unit_ms=1, is_absolute=True)


def _read_expiries(context: Context, args: Arguments, unit_ms: int, is_absolute: bool) -> list[int]:
    value = get_hash(context, args.read_bytes())
    base_ms = context.clock.to_log_ms(0) if is_absolute else context.now_ms
    results: list[int] = []
    for field in parse_fields(args):
        context.preemption.add_work()
        payload = find_payload(value, field)
        if payload is None:
            results.append(_MISSING_FIELD)
        elif expires_ms := get_expires_ms(payload):
            results.append((max(expires_ms - base_ms, 0) + unit_ms - 1) // unit_ms)
        else:
            results.append(_NO_EXPIRY)
    return results


@command(
    "HPERSIST key FIELDS numfields field [field ...]",
    "Remove the expiry of fields.",
    "hash",
    WRITE | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_hpersist(context: Context, args: Arguments) -> list[int]:
    value = get_hash(context, args.read_bytes())
    results: list[int] = []
    for field in parse_fields(args):
        context.preemption.add_work()
        payload = find_payload(value, field)
        if value is None or payload is None:
            results.append(_MISSING_FIELD)
        elif get_expires_ms(payload):
            value.set_field_expiry(field, payload, 0)
            results.append(_EXPIRY_CHANGED)
        else:
            results.append(_NO_EXPIRY)
    return results


@command(
    "HGETDEL key FIELDS numfields field [field ...]",
    "Delete fields, and return their values.",
    "hash",
    WRITE | FAST | LARGE_REPLY,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_hgetdel(context: Context, args: Arguments) -> list[bytes | None]:
    value = get_hash(context, args.read_bytes())
    return _take_fields(context, value, parse_fields(args))


@command(
    "HGETEX key [EX seconds | PX ms | EXAT unix-seconds | PXAT unix-ms | PERSIST] "
    "FIELDS numfields field [field ...]",
    "Return the values of fields, and change their expiry.",
    "hash",
    WRITE | FAST | LARGE_REPLY,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_hgetex(context: Context, args: Arguments) -> list[bytes | None]:
    value = get_hash(context, args.read_bytes())
    options = parse_access_options(context, args, has_values=False)
    if value is None or options.is_deadline_past(context):
        return _take_fields(context, value, options.fields)
    _charge_values(context, value, options.fields)
    values: list[bytes | None] = []
    for field in options.fields:
        values.append(_read_for_reply(context, value, field))
        payload = None if options.expiry_option is None else value.find_payload(field)
        if payload is not None and (options.has_deadline or get_expires_ms(payload)):
            value.set_field_expiry(field, payload, options.expires_ms, options.is_absolute)
    return values


def _take_fields(
    context: Context, value: HashValue | None, fields: list[bytes]
) -> list[bytes | None]:
    if value is None:
        return [None] * len(fields)
    _charge_values(context, value, fields)
    values: list[bytes | None] = []
    for field in fields:
        values.append(_read_for_reply(context, value, field))
        value.delete_field(field)
    value.delete_if_empty()
    return values


def _charge_values(context: Context, value: HashValue, fields: list[bytes]) -> None:
    size_bytes = 0
    for field in fields:
        context.preemption.add_work()
        payload = value.find_payload(field)
        size_bytes += 0 if payload is None else get_data_size(payload)
    context.reply_limit.charge_write(size_bytes)


def _read_for_reply(context: Context, value: HashValue, field: bytes) -> bytes | None:
    context.preemption.add_work()
    payload = value.find_payload(field) if context.needs_reply else None
    return None if payload is None else value.read_data(field, payload)


@command(
    "HSETEX key [FNX|FXX] [EX seconds | PX ms | EXAT unix-seconds | PXAT unix-ms | KEEPTTL] "
    "FIELDS numfields field value [field value ...]",
    "Set fields and their expiry, optionally only if none or all of them exist.",
    "hash",
    WRITE | DENY_OOM | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_hsetex(context: Context, args: Arguments) -> int:
    key = args.read_bytes()
    options = parse_access_options(context, args, has_values=True)
    value = get_hash(context, key)
    fields = options.fields[::2]
    if options.condition is not None:
        for field in fields:
            context.preemption.add_work()
            if (find_payload(value, field) is not None) != (options.condition == b"FXX"):
                return 0
    value = value or create_hash(context.keyspace, context.db, key)
    expires_ms = KEEP_EXPIRY if options.expiry_option == b"KEEPTTL" else options.expires_ms
    for index, field in enumerate(fields):
        context.preemption.add_work()
        if options.is_deadline_past(context):
            value.delete_field(field)
        else:
            value.set_field(field, options.fields[2 * index + 1], expires_ms, options.is_absolute)
    value.delete_if_empty()
    return 1


SPECS: Final[list[CommandSpec]] = [
    execute_hexpire,
    execute_hpexpire,
    execute_hexpireat,
    execute_hpexpireat,
    execute_httl,
    execute_hpttl,
    execute_hexpiretime,
    execute_hpexpiretime,
    execute_hpersist,
    execute_hgetdel,
    execute_hgetex,
    execute_hsetex,
]
