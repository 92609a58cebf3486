"""The commands that delete, rename, inspect and list keys of any type."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command, declare_help
from tidelog_node.commands.flags import (
    DANGEROUS,
    FAST,
    LARGE_REPLY,
    NO_KEY_ACCESS,
    READ,
    READ_WRITE_ACCESS,
    WRITE,
    WRITE_ACCESS,
)
from tidelog_node.commands.request import LONG_READ_KEY_COUNT, CommandSpec, TypedRequest
from tidelog_node.commands.shards.slot_import import abort_import
from tidelog_node.limits import DATABASE_COUNT, MIB
from tidelog_node.protocol.arguments import NO_SUCH_KEY, SYNTAX_ERROR, Arguments
from tidelog_node.protocol.digits import format_int
from tidelog_node.protocol.entry_id import parse_id
from tidelog_node.protocol.glob import check_pattern, compile_glob
from tidelog_node.protocol.replies import OK, CommandError, Reply, Status, StructuredReply
from tidelog_node.versions import VERSION_2

_DEFAULT_SCAN_COUNT: Final = 10
# COUNT is only a hint, and one SCAN call must not delay other clients.
_MAX_SCAN_COUNT: Final = 10_000
_MAX_SCAN_KEY_BYTES: Final = 4 * MIB
# A longer pattern can be slow to match against even a few keys.
_MAX_SHORT_PATTERN_BYTES: Final = 256
# What MEMORY USAGE adds for a key's metadata records.
_KEY_OVERHEAD_BYTES: Final = 64


@command(
    "DEL key [key ...]",
    "Delete keys, and count those that existed. Their space is freed in the background.",
    "keyspace",
    WRITE,
    access=WRITE_ACCESS,
)
def execute_del(context: Context, args: Arguments) -> int:
    return _delete_keys(context, args)


@command("UNLINK key [key ...]", "The same as DEL.", "keyspace", WRITE | FAST, access=WRITE_ACCESS)
def execute_unlink(context: Context, args: Arguments) -> int:
    return _delete_keys(context, args)


def _delete_keys(context: Context, args: Arguments) -> int:
    deleted_count = 0
    while args.has_more():
        context.keyspace.evict_values()
        deleted_count += context.keyspace.delete(context.db, args.read_bytes())
    return deleted_count


@command("EXISTS key [key ...]", "Count the keys that exist.", "keyspace", READ | FAST)
def execute_exists(context: Context, args: Arguments) -> int:
    return _count_existing_keys(context, args)


@command(
    "TOUCH key [key ...]",
    "The same as EXISTS, as access times are not tracked.",
    "keyspace",
    READ | FAST,
    since=VERSION_2,
)
def execute_touch(context: Context, args: Arguments) -> int:
    return _count_existing_keys(context, args)


def _count_existing_keys(context: Context, args: Arguments) -> int:
    existing_count = 0
    while args.has_more():
        context.keyspace.evict_values()
        if context.keyspace.get(context.db, args.read_bytes()) is not None:
            existing_count += 1
    return existing_count


@command("TYPE key", "Return the type of a key's value, or none.", "keyspace", READ | FAST)
def execute_type(context: Context, args: Arguments) -> Status:
    value = context.keyspace.get(context.db, args.read_bytes())
    return Status(b"none" if value is None else value.get_type_name())


@command(
    "RENAME key newkey",
    "Rename a key, keeping its expiry and groups, and overwrite any value at the new name.",
    "keyspace",
    WRITE,
    access=READ_WRITE_ACCESS,
)
def execute_rename(context: Context, args: Arguments) -> Status:
    value = context.keyspace.get(context.db, args.read_bytes())
    if value is None:
        raise CommandError(NO_SUCH_KEY)
    context.keyspace.rename(value, args.read_bytes())
    return OK


@command(
    "RENAMENX key newkey",
    "Rename a key, unless the new name exists.",
    "keyspace",
    WRITE | FAST,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_renamenx(context: Context, args: Arguments) -> int:
    value = context.keyspace.get(context.db, args.read_bytes())
    if value is None:
        raise CommandError(NO_SUCH_KEY)
    new_key = args.read_bytes()
    if context.keyspace.get(context.db, new_key) is not None:
        return 0
    context.keyspace.rename(value, new_key)
    return 1


class RandomKeyRequest(TypedRequest):
    """RANDOMKEY, which is a long read while it may have to skip the keys of a slot move."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()

    def needs_snapshot(self, context: Context) -> bool:
        return context.keyspace.slots.has_inert_slots


@command(
    "RANDOMKEY",
    "Return a random key.",
    "keyspace",
    READ | LARGE_REPLY,
    since=VERSION_2,
    parse=RandomKeyRequest,
)
def execute_randomkey(context: Context, request: RandomKeyRequest) -> bytes | None:
    return context.keyspace.pick_key(context.db, context.execution.get_read_random())


class KeysRequest(TypedRequest):
    """KEYS, which is a long read unless the pattern's prefix selects few keys."""

    def __init__(self, pattern: bytes) -> None:
        super().__init__()
        self.pattern = pattern

    def needs_snapshot(self, context: Context) -> bool:
        if len(self.pattern) > _MAX_SHORT_PATTERN_BYTES:
            return True
        prefix = compile_glob(self.pattern).get_prefix()
        return context.keyspace.has_more_keys_than(self.db, prefix, LONG_READ_KEY_COUNT)


def parse_keys(args: Arguments) -> KeysRequest:
    return KeysRequest(args.read_bytes())


@command(
    "KEYS pattern",
    "List all keys that match a glob pattern.",
    "keyspace",
    READ | DANGEROUS | LARGE_REPLY,
    parse=parse_keys,
)
def execute_keys(context: Context, request: KeysRequest) -> list[bytes]:
    glob = compile_glob(check_pattern(request.pattern))
    context.preemption.add_work(len(request.pattern))
    keys: list[bytes] = []
    for key in context.keyspace.iterate_keys(context.db, glob.get_prefix()):
        if glob.matches(key, context.preemption):
            context.reply_limit.charge_read(len(key))
            keys.append(key)
    return keys


class ScanRequest(TypedRequest):
    """SCAN and its options."""

    def __init__(self, cursor: int) -> None:
        super().__init__()
        self.cursor = cursor
        self.count = _DEFAULT_SCAN_COUNT
        self.pattern = b"*"
        self.type_name: bytes | None = None
        self.has_values = True

    def needs_snapshot(self, context: Context) -> bool:
        return len(self.pattern) > _MAX_SHORT_PATTERN_BYTES


class ScanPage(StructuredReply):
    """The result of one SCAN call. `cursor` is 0 once the iteration is complete."""

    def __init__(self, cursor: int, keys: list[bytes]) -> None:
        self.cursor = cursor
        self.keys = keys

    def to_generic(self) -> Reply:
        return [format_int(self.cursor), self.keys]


def parse_scan(args: Arguments) -> ScanRequest:
    request = ScanRequest(parse_cursor(args.read_bytes()))
    parse_scan_options(args, request)
    return request


def parse_scan_options(args: Arguments, request: ScanRequest) -> None:
    """Parse the options of SCAN, or of a command that scans one key's elements."""
    while args.has_more():
        if args.accept_option(b"MATCH", 1):
            request.pattern = check_pattern(args.read_bytes())
        elif args.command_name == "scan" and args.accept_option(b"TYPE", 1):
            request.type_name = args.read_bytes().lower()
        elif args.accept_option(b"COUNT", 1):
            request.count = min(args.read_int(), _MAX_SCAN_COUNT)
            if request.count < 1:
                raise CommandError(SYNTAX_ERROR)
        elif args.accept_option(b"NOVALUES"):
            if args.command_name != "hscan":
                raise CommandError(b"ERR NOVALUES option can only be used in HSCAN")
            request.has_values = False
        else:
            raise CommandError(SYNTAX_ERROR)


def parse_cursor(text: bytes) -> int:
    """A cursor has the syntax of an entry ID's first part."""
    if text == b"0":
        return 0
    try:
        return parse_id(text + b"-0") >> 64
    except CommandError:
        raise CommandError(b"ERR invalid cursor") from None


@command(
    "SCAN cursor [MATCH pattern] [COUNT count] [TYPE type]",
    "List keys incrementally. A cursor is valid on every node.",
    "keyspace",
    READ | LARGE_REPLY,
    parse=parse_scan,
)
def execute_scan(context: Context, request: ScanRequest) -> ScanPage:
    glob = compile_glob(request.pattern)
    context.preemption.add_work(len(request.pattern))
    cursor, key_infos = context.keyspace.scan(
        context.db,
        request.cursor,
        request.count,
        _MAX_SCAN_KEY_BYTES,
        request.type_name is not None,
    )
    keys: list[bytes] = []
    for info in key_infos:
        has_type = request.type_name is None or request.type_name == info.type_name
        if has_type and glob.matches(info.key, context.preemption):
            context.reply_limit.charge_read(len(info.key))
            keys.append(info.key)
    return ScanPage(cursor, keys)


@command("DBSIZE", "Count the keys of the selected database.", "keyspace", READ | FAST)
def execute_dbsize(context: Context, args: Arguments) -> int:
    return context.keyspace.get_key_count(context.db)


def parse_flush(args: Arguments) -> TypedRequest:
    """Accept either mode. Space is always freed in the background."""
    if not args.accept_option(b"SYNC"):
        args.accept_option(b"ASYNC")
    args.require_end()
    return TypedRequest()


@command(
    "FLUSHDB [ASYNC|SYNC]",
    "Delete every key of the selected database.",
    "keyspace",
    WRITE | DANGEROUS,
    access=NO_KEY_ACCESS,
    parse=parse_flush,
)
def execute_flushdb(context: Context, request: TypedRequest) -> Status:
    abort_import(context)
    context.keyspace.flush(context.db)
    return OK


@command(
    "FLUSHALL [ASYNC|SYNC]",
    "Delete every key of every database.",
    "keyspace",
    WRITE | DANGEROUS,
    access=NO_KEY_ACCESS,
    parse=parse_flush,
)
def execute_flushall(context: Context, request: TypedRequest) -> Status:
    abort_import(context)
    for db in range(DATABASE_COUNT):
        context.keyspace.flush(db)
    return OK


@command(
    "MEMORY USAGE key [SAMPLES count]",
    "Estimate the size of a key's data and groups in bytes, before compression.",
    "",
    READ,
)
def execute_memory_usage(context: Context, args: Arguments) -> int | None:
    key = args.read_bytes()
    while args.has_more():
        if not args.accept_option(b"SAMPLES", 1) or args.read_int() < 0:
            raise CommandError(SYNTAX_ERROR)
    value = context.keyspace.get(context.db, key)
    if value is None:
        return None
    return _KEY_OVERHEAD_BYTES + len(key) + context.keyspace.estimate_size_bytes(value)


SPECS: Final[list[CommandSpec]] = [
    execute_del,
    execute_unlink,
    execute_exists,
    execute_type,
    execute_touch,
    execute_rename,
    execute_renamenx,
    execute_randomkey,
    execute_keys,
    execute_scan,
    execute_dbsize,
    execute_flushdb,
    execute_flushall,
    execute_memory_usage,
    declare_help("MEMORY"),
]
