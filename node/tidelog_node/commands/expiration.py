"""The commands that set and read the expiry time of a key."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import FAST, READ, WRITE, WRITE_ACCESS
from tidelog_node.commands.request import CommandSpec, TypedRequest
from tidelog_node.keyspace.values import Value
from tidelog_node.protocol.arguments import (
    Arguments,
    format_argument,
    is_int64,
    parse_int,
)
from tidelog_node.protocol.replies import CommandError

SECOND_MS: Final = 1000

_NO_EXPIRY_REPLY: Final = -1
_MISSING_KEY_REPLY: Final = -2


class Expiration:
    """An expiry time as a command specifies it: a duration, or a Unix time if `is_absolute`."""

    def __init__(self, time_ms: int, is_absolute: bool, command_name: str) -> None:
        if not is_int64(time_ms):
            raise create_expire_time_error(command_name)
        self._time_ms = time_ms
        self.is_absolute = is_absolute
        self._command_name = command_name

    def to_log_ms(self, context: Context) -> int:
        if self.is_absolute:
            expires_ms = context.clock.to_log_ms(self._time_ms)
        else:
            expires_ms = context.now_ms + self._time_ms
        if expires_ms > 0 and not is_int64(expires_ms):
            raise create_expire_time_error(self._command_name)
        return expires_ms


def create_expire_time_error(command_name: str) -> CommandError:
    return CommandError(b"ERR invalid expire time in '%b' command" % command_name.encode())


def set_expiry_or_delete(
    context: Context, value: Value, expires_ms: int, is_absolute: bool = False
) -> None:
    if expires_ms <= context.now_ms:
        context.keyspace.delete(value.db, value.key)
    else:
        context.keyspace.set_expiry(value, expires_ms, is_absolute)


def get_ttl_ms(context: Context, value: Value) -> int:
    return max(value.expires_ms - context.now_ms, 0)


class ExpireRequest(TypedRequest):
    """EXPIRE, PEXPIRE, EXPIREAT or PEXPIREAT. `conditions` is a subset of NX, XX, GT and LT."""

    def __init__(self, key: bytes, expiration: Expiration, conditions: set[bytes]) -> None:
        super().__init__()
        self.key = key
        self.expiration = expiration
        self.conditions = conditions


def parse_expire(args: Arguments) -> ExpireRequest:
    key = args.read_bytes()
    amount = args.read_bytes()
    conditions: set[bytes] = set()
    while args.has_more():
        option = args.read_bytes()
        if option.upper() not in (b"NX", b"XX", b"GT", b"LT"):
            raise CommandError(b"ERR Unsupported option " + format_argument(option, len(option)))
        conditions.add(option.upper())
    if b"NX" in conditions and len(conditions) > 1:
        raise CommandError(b"ERR NX and XX, GT or LT options at the same time are not compatible")
    if b"GT" in conditions and b"LT" in conditions:
        raise CommandError(b"ERR GT and LT options at the same time are not compatible")
    name = args.command_name
    time_ms = parse_int(amount) * (1 if name.startswith("p") else SECOND_MS)
    return ExpireRequest(key, Expiration(time_ms, name.endswith("at"), name), conditions)


def _expire_key(context: Context, request: ExpireRequest) -> int:
    expires_ms = request.expiration.to_log_ms(context)
    value = context.keyspace.get(context.db, request.key)
    if value is None or not are_conditions_met(request.conditions, value.expires_ms, expires_ms):
        return 0
    set_expiry_or_delete(context, value, expires_ms, request.expiration.is_absolute)
    return 1


def are_conditions_met(conditions: set[bytes], old_expires_ms: int, new_expires_ms: int) -> bool:
    if old_expires_ms == 0:
        return b"XX" not in conditions and b"GT" not in conditions
    if b"GT" in conditions:
        return new_expires_ms > old_expires_ms
    if b"LT" in conditions:
        return new_expires_ms < old_expires_ms
    return b"NX" not in conditions


def _read_expiry(context: Context, key: bytes, unit_ms: int, is_absolute: bool) -> int:
    value = context.keyspace.get(context.db, key)
    if value is None:
        return _MISSING_KEY_REPLY
    if value.expires_ms == 0:
        return _NO_EXPIRY_REPLY
    if is_absolute:
        time_ms = context.clock.to_unix_ms(value.expires_ms)
    else:
        time_ms = get_ttl_ms(context, value)
    return (time_ms + unit_ms // 2) // unit_ms


@command(
    "EXPIRE key seconds [NX|XX|GT|LT]",
    "Set a key's time to live, in seconds.",
    "keyspace",
    WRITE | FAST,
    access=WRITE_ACCESS,
    parse=parse_expire,
)
def execute_expire(context: Context, request: ExpireRequest) -> int:
    return _expire_key(context, request)


@command(
    "PEXPIRE key milliseconds [NX|XX|GT|LT]",
    "Set a key's time to live, in milliseconds.",
    "keyspace",
    WRITE | FAST,
    access=WRITE_ACCESS,
    parse=parse_expire,
)
def execute_pexpire(context: Context, request: ExpireRequest) -> int:
    return _expire_key(context, request)


@command(
    "EXPIREAT key unix-seconds [NX|XX|GT|LT]",
    "Set a key's expiry time, in Unix seconds.",
    "keyspace",
    WRITE | FAST,
    access=WRITE_ACCESS,
    parse=parse_expire,
)
def execute_expireat(context: Context, request: ExpireRequest) -> int:
    return _expire_key(context, request)


@command(
    "PEXPIREAT key unix-ms [NX|XX|GT|LT]",
    "Set a key's expiry time, in Unix milliseconds.",
    "keyspace",
    WRITE | FAST,
    access=WRITE_ACCESS,
    parse=parse_expire,
)
def execute_pexpireat(context: Context, request: ExpireRequest) -> int:
    return _expire_key(context, request)


@command("TTL key", "Return a key's time to live, in seconds.", "keyspace", READ | FAST)
def execute_ttl(context: Context, args: Arguments) -> int:
    return _read_expiry(context, args.read_bytes(), unit_ms=SECOND_MS, is_absolute=False)


@command("PTTL key", "Return a key's time to live, in milliseconds.", "keyspace", READ | FAST)
def execute_pttl(context: Context, args: Arguments) -> int:
    return _read_expiry(context, args.read_bytes(), unit_ms=1, is_absolute=False)


@command("EXPIRETIME key", "Return a key's expiry time, in Unix seconds.", "keyspace", READ | FAST)
def execute_expiretime(context: Context, args: Arguments) -> int:
    return _read_expiry(context, args.read_bytes(), unit_ms=SECOND_MS, is_absolute=True)


@command(
    "PEXPIRETIME key", "Return a key's expiry time, in Unix milliseconds.", "keyspace", READ | FAST
)
def execute_pexpiretime(context: Context, args: Arguments) -> int:
    return _read_expiry(context, args.read_bytes(), unit_ms=1, is_absolute=True)


@command("PERSIST key", "Remove a key's expiry.", "keyspace", WRITE | FAST, access=WRITE_ACCESS)
def execute_persist(context: Context, args: Arguments) -> int:
    value = context.keyspace.get(context.db, args.read_bytes())
    if value is None or value.expires_ms == 0:
        return 0
    context.keyspace.set_expiry(value, 0)
    return 1


SPECS: Final[list[CommandSpec]] = [
    execute_expire,
    execute_pexpire,
    execute_expireat,
    execute_pexpireat,
    execute_ttl,
    execute_pttl,
    execute_expiretime,
    execute_pexpiretime,
    execute_persist,
]
