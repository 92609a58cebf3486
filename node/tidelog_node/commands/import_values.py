"""The XIMPORT subcommands for values other than streams."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import DANGEROUS, DENY_OOM, WRITE, WRITE_ACCESS
from tidelog_node.commands.hashes import get_hash
from tidelog_node.commands.request import CommandSpec, TypedRequest
from tidelog_node.datatypes.hash import create_hash
from tidelog_node.format_constants import MAX_FIELD_EXPIRY_MS, MAX_IMPORT_ORIGIN_BYTES
from tidelog_node.protocol.arguments import (
    NOT_AN_INTEGER,
    WRONG_TYPE,
    Arguments,
    create_arity_error,
)
from tidelog_node.protocol.replies import OK, CommandError, Status
from tidelog_node.streams.stream import Stream
from tidelog_node.versions import VERSION_2

_WRITE_FLAGS: Final = WRITE | DENY_OOM | DANGEROUS
_NOT_AN_UNCHANGED_COPY: Final = b"ERR the key is not an unchanged import from this origin"


def _read_origin(args: Arguments) -> bytes:
    origin = args.read_bytes()
    if len(origin) > MAX_IMPORT_ORIGIN_BYTES:
        raise CommandError(b"ERR origin is longer than %d bytes" % MAX_IMPORT_ORIGIN_BYTES)
    return origin


@command(
    "XIMPORT MARKVALUE key origin",
    "Mark a key that is not a stream as imported in its current state, which may be missing.",
    "keyspace",
    _WRITE_FLAGS,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_ximport_markvalue(context: Context, args: Arguments) -> Status:
    key, origin = args.read_bytes(), _read_origin(args)
    value = context.keyspace.get(context.db, key)
    if isinstance(value, Stream):
        raise CommandError(WRONG_TYPE)
    # The import's own write may have emptied or replaced its copy.
    context.keyspace.import_markers.delete_tombstone(context.db, key)
    if value is not None:
        context.keyspace.import_markers.write_marker(value, origin)
    return OK


class ImportFieldsRequest(TypedRequest):
    """A parsed XIMPORT FIELDS."""

    def __init__(self, key: bytes, origin: bytes) -> None:
        super().__init__()
        self.key = key
        self.origin = origin
        # Field, value and time to live.
        self.rows: list[tuple[bytes, bytes, int]] = []


def parse_ximport_fields(args: Arguments) -> ImportFieldsRequest:
    request = ImportFieldsRequest(args.read_bytes(), _read_origin(args))
    if args.count_remaining() % 3:
        raise create_arity_error(args.command_name)
    while args.has_more():
        field, data = args.read_bytes(), args.read_bytes()
        request.rows.append((field, data, args.read_int_at_least(-1, NOT_AN_INTEGER)))
    return request


# It checks the marker itself, because fields that keep expiring would abort every WATCH.
@command(
    "XIMPORT FIELDS key origin field value ttl-ms [field ...]",
    "Set fields and mark the hash, unless it has changed since `origin` marked it. "
    "A TTL of -1 means none, and 0 deletes the field.",
    "hash",
    _WRITE_FLAGS,
    access=WRITE_ACCESS,
    since=VERSION_2,
    parse=parse_ximport_fields,
)
def execute_ximport_fields(context: Context, request: ImportFieldsRequest) -> Status:
    keyspace = context.keyspace
    value = get_hash(context, request.key)
    if value is None:
        if keyspace.import_markers.read_tombstone(context.db, request.key) is not None:
            raise CommandError(_NOT_AN_UNCHANGED_COPY)
        value = create_hash(keyspace, context.db, request.key)
    else:
        origin, is_unchanged = keyspace.import_markers.read_marker(value)
        if origin != request.origin or not is_unchanged:
            raise CommandError(_NOT_AN_UNCHANGED_COPY)
    max_ttl_ms = max(MAX_FIELD_EXPIRY_MS - keyspace.get_unix_ms(), 1)
    for field, data, ttl_ms in request.rows:
        context.preemption.add_work()
        if ttl_ms == 0:
            value.delete_field(field)
        else:
            expires_ms = 0 if ttl_ms < 0 else context.now_ms + min(ttl_ms, max_ttl_ms)
            value.set_field(field, data, expires_ms)
    value.finish_import_change(request.origin)
    return OK


SPECS: Final[list[CommandSpec]] = [execute_ximport_markvalue, execute_ximport_fields]
