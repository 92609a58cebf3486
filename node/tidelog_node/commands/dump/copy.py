"""COPY, DUMP and RESTORE."""

from typing import Final

from tidelog_node.commands.collection_reads import estimate_read_cost
from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.dump.datatypes import (
    HashImage,
    ListImage,
    SetImage,
    SortedSetImage,
    StringImage,
    write_hash,
    write_set,
    write_string,
    write_tree,
)
from tidelog_node.commands.dump.items import (
    BAD_DATA,
    FRAMING_BYTES,
    ITEM_BYTES,
    LENGTH_BYTES,
    ItemWriter,
    ValueImage,
    decode_payload,
    encode_payload,
)
from tidelog_node.commands.dump.stream import StreamImage, write_stream
from tidelog_node.commands.expiration import Expiration
from tidelog_node.commands.flags import (
    DANGEROUS,
    DENY_OOM,
    LARGE_REPLY,
    READ,
    READ_WRITE_ACCESS,
    WRITE,
    WRITE_ACCESS,
)
from tidelog_node.commands.request import LONG_READ_KEY_COUNT, CommandSpec, TypedRequest
from tidelog_node.datatypes.hash import HashValue
from tidelog_node.datatypes.set import SetValue
from tidelog_node.datatypes.string import StringValue
from tidelog_node.datatypes.tree_value import TreeValue
from tidelog_node.keyspace.values import Value
from tidelog_node.limits import MAX_ENTRY_BYTES
from tidelog_node.protocol.arguments import SYNTAX_ERROR, Arguments, parse_database, parse_int
from tidelog_node.protocol.replies import OK, CommandError, Status
from tidelog_node.streams.stream import Stream
from tidelog_node.versions import VERSION_2

_TOO_LARGE_TO_DUMP: Final = (
    b"ERR the payload would exceed %d bytes, the most that RESTORE accepts" % MAX_ENTRY_BYTES
)


def _write_value(context: Context, writer: ItemWriter, value: Value) -> None:
    writer.add(value.get_type_name())
    if isinstance(value, StringValue):
        write_string(writer, value)
    elif isinstance(value, HashValue):
        write_hash(writer, value)
    elif isinstance(value, SetValue):
        write_set(writer, value)
    elif isinstance(value, TreeValue):
        write_tree(writer, value)
    else:
        assert isinstance(value, Stream)
        write_stream(context, writer, value)


def _parse_image(context: Context, items: list[bytes]) -> ValueImage:
    args = Arguments(items, 0, "", context.preemption)
    try:
        type_name = args.read_bytes()
        if type_name == b"string":
            return StringImage(args)
        if type_name == b"hash":
            return HashImage(args)
        if type_name == b"list":
            return ListImage(args)
        if type_name == b"set":
            return SetImage(args)
        if type_name == b"zset":
            return SortedSetImage(args)
        if type_name == b"stream":
            return StreamImage(args)
    except CommandError:
        pass
    raise CommandError(BAD_DATA)


def _replace_value(
    context: Context, db: int, key: bytes, image: ValueImage, expires_ms: int, is_absolute: bool
) -> None:
    is_expired = 0 < expires_ms < context.now_ms
    context.keyspace.prepare_overwrite(db, key, has_new_value=not is_expired)
    if not is_expired:
        value = image.create_value(context, db, key)
        if expires_ms and not value.is_deleted:
            context.keyspace.set_expiry(value, expires_ms, is_absolute)


def _check_hidden_stream(context: Context, db: int, key: bytes) -> None:
    """Without REPLACE, a stream that a jump of the clock has hidden must not be deleted."""
    error = context.streams.appender.find_creation_error(db, key)
    if error is not None:
        raise error


@command(
    "COPY key destkey [DB db] [REPLACE]",
    "Copy a value and its expiry to another key.",
    "keyspace",
    WRITE | DENY_OOM,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_copy(context: Context, args: Arguments) -> int:
    key, destination = args.read_bytes(), args.read_bytes()
    db, can_replace = context.db, False
    while args.has_more():
        if args.accept_option(b"REPLACE"):
            can_replace = True
        elif args.accept_option(b"DB", 1):
            db = parse_database(args.read_bytes())
            if db and context.keyspace.slots.is_sharded:
                raise CommandError(b"ERR DB index is out of range")
        else:
            raise CommandError(SYNTAX_ERROR)
    if (db, destination) == (context.db, key):
        raise CommandError(b"ERR source and destination objects are the same")
    keyspace = context.keyspace
    value = keyspace.get(context.db, key)
    if value is None or (not can_replace and keyspace.get(db, destination) is not None):
        return 0
    if not can_replace:
        _check_hidden_stream(context, db, destination)
    max_bytes = keyspace.copy_budget.max_bytes
    error = b"ERR the command would write more than the limit of %d bytes" % max_bytes
    writer = ItemWriter(context.preemption, max_bytes, ITEM_BYTES, error)
    _write_value(context, writer, value)
    keyspace.copy_budget.charge(writer.size_bytes)
    image = _parse_image(context, writer.items)
    _replace_value(context, db, destination, image, value.expires_ms, False)
    return 1


class DumpRequest(TypedRequest):
    """DUMP, which is a long read of a large value."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.key = args.read_bytes()

    def needs_snapshot(self, context: Context) -> bool:
        value = context.keyspace.get(self.db, self.key)
        cost = value.length if isinstance(value, Stream) else estimate_read_cost(context, self.key)
        return cost > LONG_READ_KEY_COUNT


@command(
    "DUMP key",
    "Serialize a value for RESTORE. The payload is Tidelog's own, and Redis cannot restore it.",
    "keyspace",
    READ | LARGE_REPLY,
    parse=DumpRequest,
    since=VERSION_2,
)
def execute_dump(context: Context, request: DumpRequest) -> bytes | None:
    value = context.keyspace.get(context.db, request.key)
    if value is None:
        return None
    max_bytes = MAX_ENTRY_BYTES - FRAMING_BYTES
    writer = ItemWriter(context.preemption, max_bytes, LENGTH_BYTES, _TOO_LARGE_TO_DUMP)
    _write_value(context, writer, value)
    context.reply_limit.charge_read(writer.size_bytes)
    return encode_payload(writer.items, context.preemption)


@command(
    "RESTORE key ttl-ms payload [REPLACE] [ABSTTL] [IDLETIME seconds | FREQ n]",
    "Create a key from the result of DUMP. IDLETIME and FREQ have no effect.",
    "keyspace",
    WRITE | DENY_OOM | DANGEROUS,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_restore(context: Context, args: Arguments) -> Status:
    key, ttl, payload = args.read_bytes(), args.read_bytes(), args.read_bytes()
    can_replace = is_absolute = False
    while args.has_more():
        if args.accept_option(b"REPLACE"):
            can_replace = True
        elif args.accept_option(b"ABSTTL"):
            is_absolute = True
        elif args.accept_option(b"IDLETIME", 1) or args.accept_option(b"FREQ", 1):
            args.read_int()
        else:
            raise CommandError(SYNTAX_ERROR)
    if not can_replace:
        if context.keyspace.get(context.db, key) is not None:
            raise CommandError(b"BUSYKEY Target key name already exists.")
        _check_hidden_stream(context, context.db, key)
    ttl_ms = parse_int(ttl)
    if ttl_ms < 0:
        raise CommandError(b"ERR Invalid TTL value, must be >= 0")
    expires_ms = (
        max(Expiration(ttl_ms, is_absolute, "restore").to_log_ms(context), 1) if ttl_ms else 0
    )
    items = decode_payload(payload, context.preemption)
    context.keyspace.copy_budget.charge(len(payload) + ITEM_BYTES * len(items))
    _replace_value(context, context.db, key, _parse_image(context, items), expires_ms, is_absolute)
    return OK


SPECS: Final[list[CommandSpec]] = [execute_copy, execute_dump, execute_restore]
