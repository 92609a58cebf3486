"""The commands that read and write the fields of a hash."""

from typing import Final

from tidelog_node.commands.collection_reads import (
    REPLY_ITEM_BYTES,
    ElementScanRequest,
    RandomReadRequest,
    WholeReadRequest,
    parse_element_scan,
    parse_random_read,
    parse_whole_read,
    read_random_members,
    scan_elements,
)
from tidelog_node.commands.context import Context
from tidelog_node.commands.counter import FLOAT_WORK_UNITS, add_integers
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import (
    DENY_OOM,
    FAST,
    LARGE_REPLY,
    READ,
    READ_WRITE_ACCESS,
    WRITE,
    WRITE_ACCESS,
)
from tidelog_node.commands.request import LONG_READ_KEY_COUNT, CommandSpec
from tidelog_node.datatypes.hash import KEEP_EXPIRY, HashValue, create_hash
from tidelog_node.datatypes.hash_payload import get_data_size
from tidelog_node.protocol.arguments import Arguments, create_arity_error, parse_int
from tidelog_node.protocol.digits import format_int
from tidelog_node.protocol.long_double import (
    MAX_FLOAT_TEXT_BYTES,
    ZERO_LONG_DOUBLE,
    add_long_doubles,
    format_long_double,
    is_infinite,
    parse_long_double,
)
from tidelog_node.protocol.replies import OK, CommandError, Map, Pairs, Reply, Status
from tidelog_node.versions import VERSION_2

_NOT_AN_INTEGER: Final = b"ERR hash value is not an integer"
_NOT_A_FLOAT: Final = b"ERR hash value is not a float"


def get_hash(context: Context, key: bytes) -> HashValue | None:
    return context.keyspace.get_typed(context.db, key, HashValue)


def get_or_create_hash(context: Context, key: bytes) -> HashValue:
    return get_hash(context, key) or create_hash(context.keyspace, context.db, key)


def find_payload(value: HashValue | None, field: bytes) -> bytes | None:
    return None if value is None else value.find_payload(field)


def _read_field(context: Context, value: HashValue | None, field: bytes) -> bytes | None:
    payload = find_payload(value, field)
    return None if value is None or payload is None else _read_data(context, value, field, payload)


def _read_data(context: Context, value: HashValue, field: bytes, payload: bytes) -> bytes:
    context.reply_limit.charge_read(REPLY_ITEM_BYTES + get_data_size(payload))
    return value.read_data(field, payload)


@command(
    "HSET key field value [field value ...]",
    "Set fields of a hash, and count those that are new.",
    "hash",
    WRITE | DENY_OOM | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_hset(context: Context, args: Arguments) -> int:
    return _set_fields(context, args)


@command(
    "HMSET key field value [field value ...]",
    "The same as HSET, but reply OK.",
    "hash",
    WRITE | DENY_OOM | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_hmset(context: Context, args: Arguments) -> Status:
    _set_fields(context, args)
    return OK


def _set_fields(context: Context, args: Arguments) -> int:
    if args.count_remaining() % 2 == 0:
        raise create_arity_error(args.command_name)
    value = get_or_create_hash(context, args.read_bytes())
    added_count = 0
    while args.has_more():
        added_count += value.set_field(args.read_bytes(), args.read_bytes())
    return added_count


@command(
    "HSETNX key field value",
    "Set a field of a hash unless it exists.",
    "hash",
    WRITE | DENY_OOM | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_hsetnx(context: Context, args: Arguments) -> int:
    value = get_or_create_hash(context, args.read_bytes())
    field = args.read_bytes()
    if value.has_member(field):
        return 0
    value.set_field(field, args.read_bytes())
    return 1


@command(
    "HDEL key field [field ...]",
    "Delete fields of a hash, and count those that existed.",
    "hash",
    WRITE | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_hdel(context: Context, args: Arguments) -> int:
    value = get_hash(context, args.read_bytes())
    if value is None:
        return 0
    deleted_count = 0
    while args.has_more():
        deleted_count += value.delete_field(args.read_bytes())
    value.delete_if_empty()
    return deleted_count


@command(
    "HINCRBY key field step",
    "Increment the integer in a field. A missing field counts as 0.",
    "hash",
    WRITE | DENY_OOM | FAST,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_hincrby(context: Context, args: Arguments) -> int:
    key, field, step = args.read_bytes(), args.read_bytes(), args.read_int()
    text = _read_number_text(context, key, field, _NOT_AN_INTEGER)
    total = add_integers(0 if text is None else parse_int(text, _NOT_AN_INTEGER), step)
    get_or_create_hash(context, key).set_field(field, format_int(total), KEEP_EXPIRY)
    return total


@command(
    "HINCRBYFLOAT key field step",
    "Increment the floating-point number in a field. A missing field counts as 0.",
    "hash",
    WRITE | DENY_OOM | FAST,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_hincrbyfloat(context: Context, args: Arguments) -> bytes:
    context.preemption.add_work(FLOAT_WORK_UNITS)
    key, field, step = args.read_bytes(), args.read_bytes(), parse_long_double(args.read_bytes())
    if is_infinite(step):
        raise CommandError(b"ERR value is NaN or Infinity")
    text = _read_number_text(context, key, field, _NOT_A_FLOAT)
    number = ZERO_LONG_DOUBLE if text is None else parse_long_double(text, _NOT_A_FLOAT)
    total_text = format_long_double(add_long_doubles(number, step))
    get_or_create_hash(context, key).set_field(field, total_text, KEEP_EXPIRY)
    return total_text


def _read_number_text(context: Context, key: bytes, field: bytes, error: bytes) -> bytes | None:
    """Raise `error` without loading the value if it is too long to be a number."""
    value = get_hash(context, key)
    payload = find_payload(value, field)
    if value is None or payload is None:
        return None
    if get_data_size(payload) > MAX_FLOAT_TEXT_BYTES:
        raise CommandError(error)
    return value.read_data(field, payload)


@command(
    "HGET key field",
    "Return the value of a field.",
    "hash",
    READ | FAST | LARGE_REPLY,
    since=VERSION_2,
)
def execute_hget(context: Context, args: Arguments) -> bytes | None:
    return _read_field(context, get_hash(context, args.read_bytes()), args.read_bytes())


@command(
    "HMGET key field [field ...]",
    "Return the values of fields.",
    "hash",
    READ | FAST | LARGE_REPLY,
    since=VERSION_2,
)
def execute_hmget(context: Context, args: Arguments) -> list[bytes | None]:
    value = get_hash(context, args.read_bytes())
    values: list[bytes | None] = []
    while args.has_more():
        values.append(_read_field(context, value, args.read_bytes()))
    return values


@command(
    "HEXISTS key field", "Return whether a field exists.", "hash", READ | FAST, since=VERSION_2
)
def execute_hexists(context: Context, args: Arguments) -> int:
    payload = find_payload(get_hash(context, args.read_bytes()), args.read_bytes())
    return 0 if payload is None else 1


@command(
    "HSTRLEN key field",
    "Return the length of a field's value.",
    "hash",
    READ | FAST,
    since=VERSION_2,
)
def execute_hstrlen(context: Context, args: Arguments) -> int:
    payload = find_payload(get_hash(context, args.read_bytes()), args.read_bytes())
    return 0 if payload is None else get_data_size(payload)


class HashLengthRequest(WholeReadRequest):
    """HLEN, which is a long read only while very many expired fields await deletion."""

    def needs_snapshot(self, context: Context) -> bool:
        value = context.keyspace.get(context.db, self.key)
        limit = LONG_READ_KEY_COUNT
        return isinstance(value, HashValue) and value.count_expired(limit) == limit


def parse_hlen(args: Arguments) -> HashLengthRequest:
    return HashLengthRequest(args.read_bytes())


@command(
    "HLEN key",
    "Count the fields of a hash.",
    "hash",
    READ | FAST,
    parse=parse_hlen,
    since=VERSION_2,
)
def execute_hlen(context: Context, request: HashLengthRequest) -> int:
    value = get_hash(context, request.key)
    return 0 if value is None else value.get_length()


@command(
    "HGETALL key",
    "Return all fields of a hash, with their values.",
    "hash",
    READ | LARGE_REPLY,
    parse=parse_whole_read,
    since=VERSION_2,
)
def execute_hgetall(context: Context, request: WholeReadRequest) -> Map:
    return Map(_read_all(context, request.key, has_fields=True, has_values=True))


@command(
    "HKEYS key",
    "Return all fields of a hash.",
    "hash",
    READ | LARGE_REPLY,
    parse=parse_whole_read,
    since=VERSION_2,
)
def execute_hkeys(context: Context, request: WholeReadRequest) -> list[Reply]:
    return _read_all(context, request.key, has_fields=True, has_values=False)


@command(
    "HVALS key",
    "Return all values of a hash.",
    "hash",
    READ | LARGE_REPLY,
    parse=parse_whole_read,
    since=VERSION_2,
)
def execute_hvals(context: Context, request: WholeReadRequest) -> list[Reply]:
    return _read_all(context, request.key, has_fields=False, has_values=True)


def _read_all(context: Context, key: bytes, has_fields: bool, has_values: bool) -> list[Reply]:
    value = get_hash(context, key)
    items: list[Reply] = []
    if value is None:
        return items
    # Charging for the items first rejects a huge hash before any of it is read.
    context.reply_limit.charge_read(
        value.get_length() * REPLY_ITEM_BYTES * (has_fields + has_values)
    )
    cursor = 0
    while True:
        cursor, elements = value.read_page(cursor)
        for field, payload in elements:
            if has_fields:
                context.reply_limit.charge_read(len(field))
                items.append(field)
            if has_values:
                context.reply_limit.charge_read(get_data_size(payload))
                items.append(value.read_data(field, payload))
        if cursor == 0:
            return items


@command(
    "HSCAN key cursor [MATCH pattern] [COUNT count] [NOVALUES]",
    "List the fields of a hash incrementally. A cursor is valid on every node.",
    "hash",
    READ | LARGE_REPLY,
    parse=parse_element_scan,
    since=VERSION_2,
)
def execute_hscan(context: Context, request: ElementScanRequest) -> list[Reply]:
    value = get_hash(context, request.key)
    cursor, elements = scan_elements(context, request, value)
    items: list[bytes] = []
    for field, payload in elements:
        items.append(field)
        if value is not None and request.has_values:
            items.append(_read_data(context, value, field, payload))
    return [cursor, items]


def parse_hrandfield(args: Arguments) -> RandomReadRequest:
    return parse_random_read(args, b"WITHVALUES")


@command(
    "HRANDFIELD key [count [WITHVALUES]]",
    "Return random fields of a hash. A negative count allows repetitions.",
    "hash",
    READ | LARGE_REPLY,
    parse=parse_hrandfield,
    since=VERSION_2,
)
def execute_hrandfield(context: Context, request: RandomReadRequest) -> Reply:
    value = get_hash(context, request.key)
    fields = read_random_members(context, value, request.count)
    if not request.has_count:
        return fields[0] if fields else None
    if not request.has_values:
        return fields
    items: list[Reply] = []
    for field in fields:
        context.preemption.add_work()
        items.append(field)
        items.append(_read_field(context, value, field))
    return Pairs(items)


SPECS: Final[list[CommandSpec]] = [
    execute_hset,
    execute_hmset,
    execute_hsetnx,
    execute_hdel,
    execute_hincrby,
    execute_hincrbyfloat,
    execute_hget,
    execute_hmget,
    execute_hexists,
    execute_hstrlen,
    execute_hlen,
    execute_hgetall,
    execute_hkeys,
    execute_hvals,
    execute_hscan,
    execute_hrandfield,
]
