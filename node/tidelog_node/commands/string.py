"""The commands that set and get whole strings."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.expiration import (
    Expiration,
    set_expiry_or_delete,
)
from tidelog_node.commands.flags import (
    DENY_OOM,
    FAST,
    LARGE_REPLY,
    READ,
    READ_WRITE_ACCESS,
    WRITE,
    WRITE_ACCESS,
)
from tidelog_node.commands.request import CommandSpec, TypedRequest, require_cluster_version
from tidelog_node.commands.string_options import (
    EXISTENCE_CONDITIONS,
    EXPIRY_OPTIONS,
    VALUE_CONDITIONS,
    StringOptions,
    compute_string_digest,
    is_condition_met,
    parse_expiration,
    parse_string_options,
)
from tidelog_node.datatypes.string import StringValue, set_string
from tidelog_node.protocol.arguments import (
    Arguments,
    create_arity_error,
)
from tidelog_node.protocol.replies import OK, CommandError, Status
from tidelog_node.versions import VERSION_2

_SET_OPTIONS: Final = frozenset(
    [*EXISTENCE_CONDITIONS, *VALUE_CONDITIONS, *EXPIRY_OPTIONS, b"GET", b"KEEPTTL"]
)
_MSETEX_OPTIONS: Final = frozenset([*EXISTENCE_CONDITIONS, *EXPIRY_OPTIONS, b"KEEPTTL"])
_GETEX_OPTIONS: Final = frozenset([*EXPIRY_OPTIONS, b"PERSIST"])
_NO_OPTIONS: Final = StringOptions()
_ALL_PAIR_KEYS: Final = (1, -1, 2)


class SetRequest(TypedRequest):
    """SET and its options."""

    def __init__(
        self, key: bytes, data: bytes, options: StringOptions, expiration: Expiration | None
    ) -> None:
        super().__init__()
        self.key = key
        self.data = data
        self.options = options
        self.expiration = expiration

    def may_have_large_reply(self) -> bool:
        return self.options.has_get

    def check_proposal(self, cluster_version: int) -> None:
        super().check_proposal(cluster_version)
        if self.options.condition in VALUE_CONDITIONS:
            require_cluster_version(cluster_version, VERSION_2, "SET with a value condition")


def parse_set(args: Arguments) -> SetRequest:
    key, data = args.read_bytes(), args.read_bytes()
    if not args.has_more():
        return SetRequest(key, data, _NO_OPTIONS, None)
    options = parse_string_options(args, _SET_OPTIONS)
    return SetRequest(key, data, options, options.parse_expiration(args.command_name))


def _get_set_access(args: list[bytes]) -> int:
    """A value condition reveals whether a guess is right, so it needs read access as GET does."""
    options = [option.upper() for option in args[3:]]
    reads_value = any(option == b"GET" or option in VALUE_CONDITIONS for option in options)
    return READ_WRITE_ACCESS if reads_value else WRITE_ACCESS


@command(
    "SET key value [NX | XX | IFEQ value | IFNE value | IFDEQ digest | IFDNE digest] [GET] "
    "[EX seconds | PX ms | EXAT unix-seconds | PXAT unix-ms | KEEPTTL]",
    "Set a key to a string, overwriting a value of any type.",
    "string",
    WRITE | DENY_OOM,
    access=_get_set_access,
    parse=parse_set,
)
def execute_set(context: Context, request: SetRequest) -> bytes | Status | None:
    key, options, expiration = request.key, request.options, request.expiration
    expires_ms = 0 if expiration is None else expiration.to_log_ms(context)
    old_data: bytes | None = None
    if options.has_get:
        old_data = _load_for_write(
            context, context.keyspace.get_typed(context.db, key, StringValue)
        )
    condition = options.condition
    if condition is not None and not is_condition_met(context, key, condition, options.operand):
        return old_data
    _store_string(context, key, request.data, options, expiration, expires_ms)
    return old_data if options.has_get else OK


def _store_string(
    context: Context,
    key: bytes,
    data: bytes,
    options: StringOptions,
    expiration: Expiration | None,
    expires_ms: int,
) -> None:
    keyspace = context.keyspace
    if 0 < expires_ms <= context.now_ms:
        keyspace.delete(context.db, key)
        return
    if expiration is None:
        set_string(keyspace, context.db, key, data, options.expiry_option == b"KEEPTTL")
    else:
        value = _set_string_before_expiry(context, key, data)
        keyspace.set_expiry(value, expires_ms, expiration.is_absolute)


def _set_string_before_expiry(context: Context, key: bytes, data: bytes) -> StringValue:
    """The old expiry stays until the caller replaces it, because extending one is cheaper."""
    keep_expiry = context.cluster_version >= VERSION_2
    return set_string(context.keyspace, context.db, key, data, keep_expiry)


def parse_setex(args: Arguments) -> SetRequest:
    key = args.read_bytes()
    option = b"EX" if args.command_name == "setex" else b"PX"
    expiration = parse_expiration(option, args.read_bytes(), args.command_name)
    return SetRequest(key, args.read_bytes(), _NO_OPTIONS, expiration)


@command(
    "SETEX key seconds value",
    "Set a key to a string, with a time to live in seconds.",
    "string",
    WRITE | DENY_OOM,
    access=WRITE_ACCESS,
    parse=parse_setex,
)
def execute_setex(context: Context, request: SetRequest) -> Status:
    return _set_with_ttl(context, request)


@command(
    "PSETEX key milliseconds value",
    "Set a key to a string, with a time to live in milliseconds.",
    "string",
    WRITE | DENY_OOM,
    access=WRITE_ACCESS,
    parse=parse_setex,
    since=VERSION_2,
)
def execute_psetex(context: Context, request: SetRequest) -> Status:
    return _set_with_ttl(context, request)


def _set_with_ttl(context: Context, request: SetRequest) -> Status:
    assert request.expiration is not None
    expires_ms = request.expiration.to_log_ms(context)
    value = _set_string_before_expiry(context, request.key, request.data)
    set_expiry_or_delete(context, value, expires_ms)
    return OK


class MultiSetRequest(TypedRequest):
    """MSET, MSETNX or MSETEX. `pairs` alternates keys and strings."""

    def __init__(
        self, pairs: list[bytes], options: StringOptions, expiration: Expiration | None
    ) -> None:
        super().__init__()
        self.pairs = pairs
        self.options = options
        self.expiration = expiration


def parse_mset(args: Arguments) -> MultiSetRequest:
    if args.count_remaining() % 2:
        raise create_arity_error(args.command_name)
    options = StringOptions()
    options.condition = b"NX" if args.command_name == "msetnx" else None
    return MultiSetRequest(args.read_remaining(), options, None)


def _read_counted_pairs(args: Arguments) -> list[bytes]:
    key_count = args.read_int_at_least(1, b"ERR invalid numkeys value")
    if key_count >= 1 << 31:
        raise CommandError(b"ERR invalid numkeys value")
    return args.read_list(2 * key_count, b"ERR wrong number of key-value pairs")


def parse_msetex(args: Arguments) -> MultiSetRequest:
    pairs = _read_counted_pairs(args)
    options = parse_string_options(args, _MSETEX_OPTIONS)
    return MultiSetRequest(pairs, options, options.parse_expiration(args.command_name))


def _find_msetex_keys(args: list[bytes]) -> list[bytes]:
    return _read_counted_pairs(Arguments(args, 1))[::2]


@command(
    "MSET key value [key value ...]",
    "Set several keys to strings.",
    "string",
    WRITE | DENY_OOM,
    access=WRITE_ACCESS,
    parse=parse_mset,
    keys=_ALL_PAIR_KEYS,
    since=VERSION_2,
)
def execute_mset(context: Context, request: MultiSetRequest) -> Status:
    _set_pairs(context, request)
    return OK


@command(
    "MSETNX key value [key value ...]",
    "Set several keys to strings, unless any of them exists.",
    "string",
    WRITE | DENY_OOM,
    access=WRITE_ACCESS,
    parse=parse_mset,
    keys=_ALL_PAIR_KEYS,
    since=VERSION_2,
)
def execute_msetnx(context: Context, request: MultiSetRequest) -> int:
    return _set_pairs(context, request)


@command(
    "MSETEX numkeys key value [key value ...] [NX|XX] "
    "[EX seconds | PX ms | EXAT unix-seconds | PXAT unix-ms | KEEPTTL]",
    "Set several keys to strings, with one expiry, if all of them meet the condition.",
    "string",
    WRITE | DENY_OOM,
    access=WRITE_ACCESS,
    parse=parse_msetex,
    keys=_find_msetex_keys,
    since=VERSION_2,
)
def execute_msetex(context: Context, request: MultiSetRequest) -> int:
    return _set_pairs(context, request)


def _set_pairs(context: Context, request: MultiSetRequest) -> int:
    pairs, options, expiration = request.pairs, request.options, request.expiration
    expires_ms = 0 if expiration is None else expiration.to_log_ms(context)
    condition = options.condition
    if condition is not None:
        for index in range(0, len(pairs), 2):
            context.preemption.add_work()
            context.keyspace.evict_values()
            if not is_condition_met(context, pairs[index], condition, b""):
                return 0
    for index in range(0, len(pairs), 2):
        context.preemption.add_work()
        context.keyspace.evict_values()
        _store_string(context, pairs[index], pairs[index + 1], options, expiration, expires_ms)
    return 1


@command(
    "SETNX key value",
    "Set a key to a string, unless the key exists.",
    "string",
    WRITE | DENY_OOM | FAST,
    access=WRITE_ACCESS,
)
def execute_setnx(context: Context, args: Arguments) -> int:
    key = args.read_bytes()
    if context.keyspace.get(context.db, key) is not None:
        return 0
    set_string(context.keyspace, context.db, key, args.read_bytes())
    return 1


@command("GET key", "Return the string at a key.", "string", READ | FAST | LARGE_REPLY)
def execute_get(context: Context, args: Arguments) -> bytes | None:
    value = context.keyspace.get_typed(context.db, args.read_bytes(), StringValue)
    return None if value is None else _load_for_read(context, value)


@command(
    "MGET key [key ...]", "Return the strings at several keys.", "string", READ | FAST | LARGE_REPLY
)
def execute_mget(context: Context, args: Arguments) -> list[bytes | None]:
    strings: list[bytes | None] = []
    while args.has_more():
        context.keyspace.evict_values()
        value = context.keyspace.get(context.db, args.read_bytes())
        strings.append(_load_for_read(context, value) if isinstance(value, StringValue) else None)
    return strings


@command(
    "GETDEL key",
    "Return the string at a key, and delete the key.",
    "string",
    WRITE | FAST | LARGE_REPLY,
    access=READ_WRITE_ACCESS,
)
def execute_getdel(context: Context, args: Arguments) -> bytes | None:
    key = args.read_bytes()
    value = context.keyspace.get_typed(context.db, key, StringValue)
    if value is None:
        return None
    data = _load_for_write(context, value)
    context.keyspace.delete(context.db, key)
    return data


@command(
    "GETSET key value",
    "Set a key to a string, and return its previous string.",
    "string",
    WRITE | DENY_OOM | FAST | LARGE_REPLY,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_getset(context: Context, args: Arguments) -> bytes | None:
    key = args.read_bytes()
    old_data = _load_for_write(context, context.keyspace.get_typed(context.db, key, StringValue))
    set_string(context.keyspace, context.db, key, args.read_bytes())
    return old_data


@command(
    "GETEX key [EX seconds | PX ms | EXAT unix-seconds | PXAT unix-ms | PERSIST]",
    "Return the string at a key, and set or remove its expiry.",
    "string",
    WRITE | FAST | LARGE_REPLY,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_getex(context: Context, args: Arguments) -> bytes | None:
    key = args.read_bytes()
    options = parse_string_options(args, _GETEX_OPTIONS)
    value = context.keyspace.get_typed(context.db, key, StringValue)
    if value is None:
        return None
    expiration = options.parse_expiration(args.command_name)
    expires_ms = 0 if expiration is None else expiration.to_log_ms(context)
    data = _load_for_write(context, value)
    if expiration is not None:
        set_expiry_or_delete(context, value, expires_ms, expiration.is_absolute)
    elif options.expiry_option == b"PERSIST" and value.expires_ms:
        context.keyspace.set_expiry(value, 0)
    return data


def _get_delex_access(args: list[bytes]) -> int:
    return WRITE_ACCESS if len(args) == 2 else READ_WRITE_ACCESS


@command(
    "DELEX key [IFEQ value | IFNE value | IFDEQ digest | IFDNE digest]",
    "Delete a key if its string meets the condition.",
    "string",
    WRITE | FAST,
    access=_get_delex_access,
    since=VERSION_2,
)
def execute_delex(context: Context, args: Arguments) -> int:
    key = args.read_bytes()
    if args.count_remaining() not in (0, 2):
        raise create_arity_error(args.command_name)
    value = context.keyspace.get(context.db, key)
    if value is not None and args.has_more():
        if not isinstance(value, StringValue):
            raise CommandError(b"ERR Key should be of string type if conditions are specified")
        condition = args.read_keyword()
        if condition not in VALUE_CONDITIONS:
            raise CommandError(b"ERR Invalid condition. Use IFEQ, IFNE, IFDEQ, or IFDNE")
        if not is_condition_met(context, key, condition, args.read_bytes()):
            return 0
    return int(context.keyspace.delete(context.db, key))


@command(
    "DIGEST key",
    "Return the XXH3 hash of a string, for IFDEQ and IFDNE.",
    "string",
    READ | FAST,
    since=VERSION_2,
)
def execute_digest(context: Context, args: Arguments) -> bytes | None:
    value = context.keyspace.get_typed(context.db, args.read_bytes(), StringValue)
    return None if value is None else compute_string_digest(value)


def _load_for_read(context: Context, value: StringValue) -> bytes:
    context.reply_limit.charge_read(value.size)
    return value.get_data()


def _load_for_write(context: Context, value: StringValue | None) -> bytes | None:
    """Every replica checks the reply limit, but only the node that replies loads the data."""
    if value is None:
        return None
    if context.cluster_version >= VERSION_2:
        context.reply_limit.charge_write(value.size)
    return value.get_data() if context.needs_reply else None


SPECS: Final[list[CommandSpec]] = [
    execute_set,
    execute_setex,
    execute_setnx,
    execute_psetex,
    execute_mset,
    execute_msetnx,
    execute_msetex,
    execute_get,
    execute_mget,
    execute_getdel,
    execute_getset,
    execute_getex,
    execute_delex,
    execute_digest,
]
