"""The items of a stream, with its groups. A list is its length, followed by its rows.

stream    last ID, highest deleted ID, entries added, list of (ID, body), list of groups
group     name, last ID, entries read, list of consumers, list of pending entries,
          list of deferred entries
consumer  name, seen time, active time or -1
pending   ID, consumer, time or state, delivery count, stored body, nack reason, locked key
deferred  ID, key, stored body

A body is its number of fields and values, followed by them. Times are Unix times.
"""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.dump.items import (
    BAD_DATA,
    ItemWriter,
    ValueImage,
    read_int_between,
    read_optional,
)
from tidelog_node.format_constants import MAX_LITERAL_ORDER_KEY_BYTES, MAX_NACK_REASON_BYTES
from tidelog_node.keyspace.values import Value
from tidelog_node.limits import MAX_ARGUMENTS
from tidelog_node.protocol.arguments import MAX_INT, Arguments
from tidelog_node.protocol.entry_body import decode_body, encode_body
from tidelog_node.protocol.entry_id import ID_BYTES, MAX_ID, format_id, pack_id, unpack_id
from tidelog_node.protocol.replies import CommandError
from tidelog_node.streams.groups.consumers import NEVER_ACTIVE
from tidelog_node.streams.groups.group import UNKNOWN_ENTRIES_READ, ConsumerGroup
from tidelog_node.streams.groups.ordering import GroupOrdering
from tidelog_node.streams.groups.pending import PendingList
from tidelog_node.streams.groups.records import STORED_BODY
from tidelog_node.streams.pending_range import NO_OWNER, REDRIVEN, PendingRange
from tidelog_node.streams.segment import get_body_offset
from tidelog_node.streams.stream import Stream

# It leaves room for clock offsets in 64 bits.
_MAX_TIME_MS: Final = 1 << 60
# A dead letter has up to five fields more than a command can give.
_MAX_BODY_ITEM_COUNT: Final = 2 * MAX_ARGUMENTS


def write_stream(context: Context, writer: ItemWriter, stream: Stream) -> None:
    writer.add(format_id(stream.last_id))
    writer.add(format_id(stream.max_deleted_id))
    writer.add_int(min(stream.entries_added, MAX_INT))
    writer.add_int(stream.length)
    cursor = stream.open_cursor(0, MAX_ID, 0, False)
    while (block := stream.read_next_block(cursor)) is not None:
        for index in range(block.start, block.stop):
            writer.add(format_id(unpack_id(block.ids, index * ID_BYTES)))
            _write_fields(writer, decode_body(block.bodies, get_body_offset(block.ends, index)))
    writer.add_int(stream.group_count)
    if stream.group_count:
        for group in context.streams.get_groups(stream).by_name.values():
            _write_group(writer, stream, group)


def _write_fields(writer: ItemWriter, fields: list[bytes]) -> None:
    writer.add_int(len(fields))
    for field in fields:
        writer.add(field)


def _write_stored_body(
    writer: ItemWriter, stream: Stream, group: ConsumerGroup, entry: PendingRange
) -> None:
    body = group.get_body(stream, entry) if entry.has_stored_body else None
    _write_fields(writer, [] if body is None else decode_body(body))


def _find_entry_after(id_set: PendingList, entry: PendingRange | None) -> PendingRange | None:
    next_range = id_set.find_first(0 if entry is None else entry.last_id + 1, MAX_ID)
    return None if next_range is None else next_range.take_first(1)


def _write_group(writer: ItemWriter, stream: Stream, group: ConsumerGroup) -> None:
    ordering, clock = group.ordering, group.clock
    writer.add(group.name)
    writer.add(format_id(group.last_id))
    writer.add_int(max(UNKNOWN_ENTRIES_READ, min(group.entries_read, MAX_INT)))
    writer.add_int(group.consumers.count)
    for consumer in group.consumers.list_sorted():
        writer.add(consumer.name)
        writer.add_int(max(clock.to_unix_ms(consumer.seen_ms), 0))
        is_active = consumer.active_ms != NEVER_ACTIVE
        writer.add_int(max(clock.to_unix_ms(consumer.active_ms), 0) if is_active else -1)
    writer.add_int(group.pending_count)
    entry: PendingRange | None = None
    while (entry := _find_entry_after(group.pending, entry)) is not None:
        writer.add(format_id(entry.first_id))
        is_owned = entry.owner != NO_OWNER
        writer.add_optional(group.consumers.get_by_id(entry.owner).name if is_owned else None)
        time_ms = int(entry.time_ms)
        writer.add_int(time_ms if time_ms < 0 else max(clock.to_unix_ms(time_ms), 0))
        writer.add_int(entry.delivery_count)
        _write_stored_body(writer, stream, group, entry)
        writer.add_optional(group.nack_reasons.get(entry.first_id))
        writer.add_optional(
            None if ordering is None else ordering.locks.find_held_key(entry.first_id)
        )
    writer.add_int(group.get_deferred_count())
    if ordering is not None:
        _write_deferred(writer, stream, group, ordering)


def _write_deferred(
    writer: ItemWriter, stream: Stream, group: ConsumerGroup, ordering: GroupOrdering
) -> None:
    written_ids: set[int] = set()
    for entry, key in ordering.iterate_deferred():
        if entry.first_id not in written_ids:
            written_ids.add(entry.first_id)
            writer.add(format_id(entry.first_id))
            writer.add(key)
            _write_stored_body(writer, stream, group, entry)
    if len(written_ids) != ordering.deferred_count:
        raise CommandError(b"ERR a deferred entry is in no key's queue")


def _read_count(args: Arguments) -> int:
    return read_int_between(args, 0, args.count_remaining())


def _read_body(args: Arguments) -> bytes:
    """Return an empty body for zero fields."""
    fields = args.read_list(read_int_between(args, 0, _MAX_BODY_ITEM_COUNT))
    _require(len(fields) % 2 == 0)
    args.add_work(len(fields) // 8)
    return encode_body(fields) if fields else b""


def _require(condition: bool) -> None:
    if not condition:
        raise CommandError(BAD_DATA)


def _to_past_log_ms(context: Context, unix_ms: int) -> int:
    return max(0, min(context.clock.to_log_ms(unix_ms), context.now_ms))


class _PendingImage:
    """One pending entry."""

    def __init__(self, args: Arguments) -> None:
        self.entry_id = args.read_id()
        self.consumer_name = read_optional(args)
        minimum_ms = REDRIVEN if self.consumer_name is None else 0
        self.time_ms = read_int_between(args, minimum_ms, _MAX_TIME_MS)
        self.delivery_count = read_int_between(args, 0, MAX_INT)
        self.stored_body = _read_body(args)
        self.reason = read_optional(args)
        self.locked_key = read_optional(args)
        _require(len(self.reason or b"") <= MAX_NACK_REASON_BYTES)
        _require(len(self.locked_key or b"") <= MAX_LITERAL_ORDER_KEY_BYTES)
        _require(self.time_ms != REDRIVEN or self.delivery_count == 0)

    def add_to_group(self, context: Context, group: ConsumerGroup) -> None:
        entry_id, owner, time_ms = self.entry_id, NO_OWNER, self.time_ms
        if self.consumer_name is not None:
            consumer = group.consumers.get_by_name(self.consumer_name)
            assert consumer is not None
            owner, time_ms = int(consumer.consumer_id), _to_past_log_ms(context, time_ms)
        elif time_ms >= 0:
            time_ms = max(context.clock.to_log_ms(time_ms), 0)
        if self.stored_body:
            group.records.put(STORED_BODY, pack_id(entry_id), self.stored_body)
        group.add_pending(
            entry_id, entry_id, owner, time_ms, self.delivery_count, bool(self.stored_body)
        )
        if self.reason is not None:
            group.nack_reasons.put(entry_id, self.reason)
        if self.locked_key is not None:
            group.get_or_create_ordering().locks.add_holder(self.locked_key, entry_id)


class _GroupImage:
    """One consumer group."""

    def __init__(self, args: Arguments) -> None:
        self.name = args.read_bytes()
        self._last_id = args.read_id()
        self._entries_read = read_int_between(args, UNKNOWN_ENTRIES_READ, MAX_INT)
        self._consumer_times: dict[bytes, tuple[int, int]] = {}
        for _ in range(_read_count(args)):
            name, seen_ms = args.read_bytes(), read_int_between(args, 0, _MAX_TIME_MS)
            self._consumer_times[name] = (seen_ms, read_int_between(args, -1, _MAX_TIME_MS))
        self._pending = [_PendingImage(args) for _ in range(_read_count(args))]
        self._deferred = [
            (args.read_id(), args.read_bytes(), _read_body(args)) for _ in range(_read_count(args))
        ]
        entry_ids: set[int] = set()
        for entry in self._pending:
            args.add_work(1)
            _require(entry.consumer_name is None or entry.consumer_name in self._consumer_times)
            entry_ids.add(entry.entry_id)
        for entry_id, key, _ in self._deferred:
            args.add_work(1)
            _require(len(key) <= MAX_LITERAL_ORDER_KEY_BYTES)
            entry_ids.add(entry_id)
        _require(len(entry_ids) == len(self._pending) + len(self._deferred))

    def add_to_stream(self, context: Context, stream: Stream) -> None:
        group = context.streams.get_groups(stream).create(stream, self.name)
        group.set_position(self._last_id, self._entries_read)
        for name, (seen_ms, active_ms) in self._consumer_times.items():
            context.preemption.add_work(3)
            consumer = group.get_or_create_consumer(name)
            consumer.seen_ms = _to_past_log_ms(context, seen_ms)
            consumer.active_ms = (
                NEVER_ACTIVE if active_ms < 0 else _to_past_log_ms(context, active_ms)
            )
        for entry in self._pending:
            entry.add_to_group(context, group)
        for entry_id, key, stored_body in self._deferred:
            if stored_body:
                group.records.put(STORED_BODY, pack_id(entry_id), stored_body)
            group.get_or_create_ordering().defer_entry(entry_id, key, bool(stored_body))


class StreamImage(ValueImage):
    """A stream. It has no idempotency keys."""

    def __init__(self, args: Arguments) -> None:
        self._last_id = args.read_id()
        self._max_deleted_id = args.read_id()
        self._entries_added = read_int_between(args, 0, MAX_INT)
        self._entries = [(args.read_id(), _read_body(args)) for _ in range(_read_count(args))]
        previous_id = 0
        for entry_id, body in self._entries:
            args.add_work(1)
            _require(previous_id < entry_id <= self._last_id and body != b"")
            previous_id = entry_id
        _require(len(self._entries) <= self._entries_added)
        self._groups: dict[bytes, _GroupImage] = {}
        for _ in range(_read_count(args)):
            group = _GroupImage(args)
            self._groups[group.name] = group
        args.require_end()

    def create_value(self, context: Context, db: int, key: bytes) -> Value:
        stream = context.streams.appender.create_stream(db, key)
        for entry_id, body in self._entries:
            context.preemption.add_work(1 + len(body) // 1024)
            stream.append(entry_id, body)
        stream.set_last_id(self._last_id)
        stream.max_deleted_id = self._max_deleted_id
        stream.entries_added = self._entries_added
        for group in self._groups.values():
            context.preemption.add_work(5)
            group.add_to_stream(context, stream)
        context.streams.reconciler.reconcile_new_key(stream)
        return stream
