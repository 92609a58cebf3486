"""XIMPORT: the operations that `tidelog import` needs in addition to Redis's commands.

An imported stream has an import marker: a fingerprint of its state when the import ended, followed
by the source server's identity. A later import uses it to decide whether it may overwrite the
stream.
"""

from typing import Final

from xxhash import xxh3_128

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command, declare_help
from tidelog_node.commands.flags import DANGEROUS, DENY_OOM, READ, WRITE, WRITE_ACCESS
from tidelog_node.commands.request import CommandSpec, TypedRequest
from tidelog_node.commands.stream.stream_lookup import require_stream
from tidelog_node.keyspace.layout import IMPORTED
from tidelog_node.protocol.arguments import (
    NOT_AN_INTEGER,
    Arguments,
    create_arity_error,
    format_argument,
)
from tidelog_node.protocol.replies import OK, CommandError, Reply, Status
from tidelog_node.streams.groups.consumers import NEVER_ACTIVE
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.pending_range import NO_OWNER, RELEASED
from tidelog_node.streams.stream import Stream

_FINGERPRINT_BYTES: Final = 16
_WRITE_FLAGS: Final = WRITE | DENY_OOM | DANGEROUS


def _compute_fingerprint(context: Context, stream: Stream) -> bytes:
    """Return a hash that changes with the entries, the expiry, and any group read or ack."""
    hasher = xxh3_128(b"%d" % int(stream.version))
    if stream.group_count:
        for group in context.streams.get_groups(stream).list_sorted():
            context.preemption.add_work()
            hasher.update(b" %d %d %d" % (group.object_id, group.last_id, group.pending_count))
    return hasher.digest()


@command(
    "XIMPORT ORIGIN key",
    "Return the server that a key was imported from, and 1 if the key is unchanged since.",
    "stream",
    READ,
)
def execute_ximport_origin(context: Context, args: Arguments) -> list[Reply] | None:
    key = args.read_bytes()
    value = context.keyspace.get(context.db, key)
    if value is None:
        origin = context.keyspace.import_markers.read_tombstone(context.db, key)
        return None if origin is None else [origin, 0]
    if isinstance(value, Stream):
        marker = context.records.get(value.prefix + IMPORTED)
        if marker is not None:
            is_unchanged = marker.startswith(_compute_fingerprint(context, value))
            return [marker[_FINGERPRINT_BYTES:], int(is_unchanged)]
    origin, is_unchanged = context.keyspace.import_markers.read_marker(value)
    return [origin, int(is_unchanged)]


@command(
    "XIMPORT MARK key origin",
    "Mark a stream as imported in its current state, and create it if it is missing.",
    "stream",
    _WRITE_FLAGS,
    access=WRITE_ACCESS,
)
def execute_ximport_mark(context: Context, args: Arguments) -> Status:
    key = args.read_bytes()
    origin = args.read_bytes()
    stream = context.keyspace.get_typed(context.db, key, Stream)
    if stream is None:
        stream = context.streams.appender.create_stream(context.db, key)
    context.records.put(stream.prefix + IMPORTED, _compute_fingerprint(context, stream) + origin)
    return OK


@command(
    "XIMPORT COUNTERS key last-id entries-added max-deleted-id",
    "Set a stream's counters. Unlike XSETID, it can lower all three.",
    "stream",
    _WRITE_FLAGS,
    access=WRITE_ACCESS,
)
def execute_ximport_counters(context: Context, args: Arguments) -> Status:
    key = args.read_bytes()
    last_id = args.read_id()
    entries_added = args.read_int_at_least(0, NOT_AN_INTEGER)
    max_deleted_id = args.read_id()
    stream = require_stream(context, key)
    if last_id < max(stream.get_last_entry_id(), max_deleted_id) or entries_added < stream.length:
        raise CommandError(b"ERR these counters do not fit the stream's entries")
    stream.set_last_id(last_id)
    stream.entries_added = entries_added
    stream.max_deleted_id = max_deleted_id
    return OK


class _GroupImportRequest(TypedRequest):
    """A request whose key and group are followed by rows of `row_length` arguments each."""

    def __init__(self, args: Arguments, row_length: int) -> None:
        super().__init__()
        self.key = args.read_bytes()
        self.group_name = args.read_bytes()
        if args.count_remaining() % row_length:
            raise create_arity_error(args.command_name)

    def require_group(self, context: Context) -> ConsumerGroup:
        """Unlike the NOGROUP error of Redis's commands, this one truncates long names."""
        stream = context.keyspace.get_typed(context.db, self.key, Stream)
        group = context.streams.get_group(stream, self.group_name)
        if group is None:
            raise CommandError(
                b"NOGROUP No such key '%b' or consumer group '%b'"
                % (format_argument(self.key), format_argument(self.group_name))
            )
        return group


def _subtract_idle_time(context: Context, idle_ms: int) -> int:
    """Return the log time that was `idle_ms` ago."""
    return max(context.now_ms - idle_ms, 0)


class ImportPendingRequest(_GroupImportRequest):
    """A parsed XIMPORT PENDING."""

    def __init__(self, args: Arguments) -> None:
        super().__init__(args, 4)
        # Entry ID, consumer name, idle time (-1 if released) and delivery count.
        self.rows: list[tuple[int, bytes, int, int]] = []


def parse_ximport_pending(args: Arguments) -> ImportPendingRequest:
    request = ImportPendingRequest(args)
    while args.has_more():
        entry_id = args.read_id()
        consumer_name = args.read_bytes()
        idle_ms = args.read_int_at_least(-1, NOT_AN_INTEGER)
        delivery_count = args.read_int_at_least(0, NOT_AN_INTEGER)
        request.rows.append((entry_id, consumer_name, idle_ms, delivery_count))
    return request


@command(
    "XIMPORT PENDING key group id consumer idle-ms deliveries [id ...]",
    "Make entries pending, including deleted ones. An idle time of -1 means released.",
    "stream",
    _WRITE_FLAGS,
    access=WRITE_ACCESS,
    parse=parse_ximport_pending,
)
def execute_ximport_pending(context: Context, request: ImportPendingRequest) -> Status:
    group = request.require_group(context)
    for entry_id, consumer_name, idle_ms, delivery_count in request.rows:
        context.preemption.add_work(5)
        group.discard_pending(entry_id, entry_id)
        if idle_ms < 0:
            group.add_pending(entry_id, entry_id, NO_OWNER, RELEASED, delivery_count, False)
        else:
            consumer_id = group.get_or_create_consumer(consumer_name).consumer_id
            delivered_ms = _subtract_idle_time(context, idle_ms)
            group.add_pending(entry_id, entry_id, consumer_id, delivered_ms, delivery_count, False)
    return OK


class ImportConsumersRequest(_GroupImportRequest):
    """A parsed XIMPORT CONSUMERS."""

    def __init__(self, args: Arguments) -> None:
        super().__init__(args, 3)
        # Consumer name, idle time and inactive time (-1 if it has never been active).
        self.rows: list[tuple[bytes, int, int]] = []


def parse_ximport_consumers(args: Arguments) -> ImportConsumersRequest:
    request = ImportConsumersRequest(args)
    while args.has_more():
        consumer_name = args.read_bytes()
        idle_ms = args.read_int_at_least(0, NOT_AN_INTEGER)
        inactive_ms = args.read_int_at_least(-1, NOT_AN_INTEGER)
        request.rows.append((consumer_name, idle_ms, inactive_ms))
    return request


@command(
    "XIMPORT CONSUMERS key group consumer idle-ms inactive-ms [consumer ...]",
    "Create consumers, and set their idle and inactive times.",
    "stream",
    _WRITE_FLAGS,
    access=WRITE_ACCESS,
    parse=parse_ximport_consumers,
)
def execute_ximport_consumers(context: Context, request: ImportConsumersRequest) -> Status:
    group = request.require_group(context)
    for consumer_name, idle_ms, inactive_ms in request.rows:
        context.preemption.add_work(5)
        consumer = group.get_or_create_consumer(consumer_name)
        consumer.seen_ms = _subtract_idle_time(context, idle_ms)
        consumer.unlogged_until_ms = 0
        consumer.active_ms = (
            NEVER_ACTIVE if inactive_ms < 0 else _subtract_idle_time(context, inactive_ms)
        )
        group.schedule_consumer_expiry(consumer)
    return OK


SPECS: Final[list[CommandSpec]] = [
    execute_ximport_origin,
    execute_ximport_mark,
    execute_ximport_counters,
    execute_ximport_pending,
    execute_ximport_consumers,
    declare_help("XIMPORT", "stream"),
]
