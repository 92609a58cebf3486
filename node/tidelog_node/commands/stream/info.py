"""XPENDING and XINFO, which describe streams, groups and pending entries."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command, declare_help
from tidelog_node.commands.flags import (
    LARGE_REPLY,
    READ,
)
from tidelog_node.commands.request import (
    CommandSpec,
    TypedRequest,
)
from tidelog_node.commands.stream.group_lookup import (
    require_group_in_stream,
    require_stream_and_group,
)
from tidelog_node.commands.stream.options import (
    create_subcommand_error,
)
from tidelog_node.commands.stream.results import (
    ConsumerInfo,
    ConsumerPendingCount,
    GroupInfo,
    PendingEntriesPage,
    PendingSummary,
    StreamInfo,
    StreamStats,
    build_map,
)
from tidelog_node.commands.stream.stream_lookup import require_stream
from tidelog_node.limits import MIB
from tidelog_node.protocol.arguments import (
    MAX_INT,
    SYNTAX_ERROR,
    Arguments,
)
from tidelog_node.protocol.entry_id import (
    MAX_ID,
    format_id,
    parse_range_end,
    parse_range_start,
)
from tidelog_node.protocol.replies import CommandError, Entries, EntryBlock, IdRows, Map
from tidelog_node.streams.groups.consumers import NEVER_ACTIVE, Consumer
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.listing import list_pending, list_pending_by_owner
from tidelog_node.streams.groups.pending_filters import ANY_OWNER, PendingFilter
from tidelog_node.streams.pending_range import NEVER, RELEASED
from tidelog_node.streams.stream import Stream

_DEFAULT_FULL_COUNT: Final = 10
# The most arguments that XPENDING accepts after the group.
_MAX_RANGE_ARGUMENT_COUNT: Final = 6
# A read that is estimated to take more work units runs on a snapshot.
_LONG_READ_UNITS: Final = 20_000
# The work to describe one consumer or group, or to find one pending entry that matches a filter.
_ITEM_UNITS: Final = 8
# The most entry data that XINFO STREAM FULL loads at once in order to run on a snapshot.
_MAX_LOADED_BYTES: Final = 32 * MIB


def _find_stream(context: Context, db: int, key: bytes) -> Stream | None:
    """Return None, rather than raise WRONGTYPE, for a key of another type."""
    value = context.keyspace.get(db, key)
    return value if isinstance(value, Stream) else None


def _list_groups(context: Context, stream: Stream) -> list[ConsumerGroup]:
    return context.streams.get_groups(stream).list_sorted() if stream.group_count else []


class ListPendingRequest(TypedRequest):
    """A parsed XPENDING."""

    def __init__(self, key: bytes, group_name: bytes) -> None:
        super().__init__()
        self.key = key
        self.group_name = group_name
        self.is_summary = True
        self.min_idle_ms = 0
        self.count = 0
        self.start_id = 0
        self.end_id = MAX_ID
        self.consumer_name: bytes | None = None

    def may_have_large_reply(self) -> bool:
        return not self.is_summary

    def needs_snapshot(self, context: Context) -> bool:
        group = context.streams.get_group(_find_stream(context, self.db, self.key), self.group_name)
        if group is None:
            return False
        if self.is_summary:
            return group.consumers.count * _ITEM_UNITS > _LONG_READ_UNITS
        is_filtered = self.consumer_name is not None or self.min_idle_ms > 0
        row_count = min(self.count, group.pending_count)
        return row_count * (_ITEM_UNITS if is_filtered else 1) > _LONG_READ_UNITS


def parse_xpending(args: Arguments) -> ListPendingRequest:
    request = ListPendingRequest(args.read_bytes(), args.read_bytes())
    if not args.has_more():
        return request
    request.is_summary = False
    if not 3 <= args.count_remaining() <= _MAX_RANGE_ARGUMENT_COUNT:
        raise CommandError(SYNTAX_ERROR)
    if args.accept_option(b"IDLE"):
        request.min_idle_ms = args.read_int()
    # Like Redis, validate the count before the range, and ignore arguments after the consumer.
    start, end = args.read_bytes(), args.read_bytes()
    request.count = args.read_int()
    request.start_id = parse_range_start(start)
    request.end_id = parse_range_end(end)
    if args.has_more():
        request.consumer_name = args.read_bytes()
    return request


@command(
    "XPENDING key group [[IDLE min-idle-ms] start end count [consumer]]",
    "Summarize a group's pending entries, or list a range of them.",
    "stream",
    READ,
    parse=parse_xpending,
)
def execute_xpending(
    context: Context, request: ListPendingRequest
) -> PendingSummary | PendingEntriesPage:
    _, group = require_stream_and_group(context, request.key, request.group_name)
    if request.is_summary:
        return _summarize_pending(group)
    owner, max_count = ANY_OWNER, request.count
    if request.consumer_name is not None:
        consumer = group.consumers.get_by_name(request.consumer_name)
        if consumer is None:
            return PendingEntriesPage(IdRows())
        owner, max_count = consumer.consumer_id, min(max_count, consumer.pending_count)
    max_delivery_time_ms = NEVER
    if request.min_idle_ms > 0:
        max_delivery_time_ms = max(context.now_ms - request.min_idle_ms, RELEASED)
    pending_filter = PendingFilter(request.start_id, request.end_id, owner, max_delivery_time_ms)
    return PendingEntriesPage(list_pending(group, pending_filter, max_count, True))


def _summarize_pending(group: ConsumerGroup) -> PendingSummary:
    if not group.pending_count:
        return PendingSummary(0, 0, 0, [])
    consumers: list[ConsumerPendingCount] = []
    for consumer in group.consumers.list_sorted():
        group.preemption.add_work()
        if consumer.pending_count:
            consumers.append(ConsumerPendingCount(consumer.name, consumer.pending_count))
    return PendingSummary(
        group.pending_count, group.pending.get_first_id(), group.pending.get_last_id(), consumers
    )


class StreamInfoRequest(TypedRequest):
    """A parsed XINFO STREAM."""

    def __init__(self, key: bytes) -> None:
        super().__init__()
        self.key = key
        self.is_full = False
        self.count = _DEFAULT_FULL_COUNT

    def needs_snapshot(self, context: Context) -> bool:
        stream = _find_stream(context, self.db, self.key)
        if stream is None or not self.is_full or not stream.group_count:
            return False
        work_units = stream.group_count * _ITEM_UNITS
        if work_units <= _LONG_READ_UNITS:
            for group in context.streams.get_groups(stream).by_name.values():
                row_count = min(group.pending_count, self.count * (group.consumers.count + 1))
                work_units += group.consumers.count * _ITEM_UNITS + row_count
        return work_units > _LONG_READ_UNITS and self._can_load_entries(stream)

    def _can_load_entries(self, stream: Stream) -> bool:
        excess_bytes = stream.get_size_bytes() - _MAX_LOADED_BYTES
        if excess_bytes <= 0 or self.count <= _DEFAULT_FULL_COUNT:
            return True
        return self.count < stream.entries.count_excess_entries(excess_bytes)


def parse_xinfo_stream(args: Arguments) -> StreamInfoRequest:
    request = StreamInfoRequest(args.read_bytes())
    request.is_full = args.accept_option(b"FULL")
    try:
        if request.is_full and args.count_remaining() == 2 and args.accept_option(b"COUNT"):
            count = args.read_int()
            request.count = _DEFAULT_FULL_COUNT if count < 0 else count or MAX_INT
        if args.has_more():
            raise create_subcommand_error(args.values)
    except CommandError as error:
        request.deferred_error = error.text
    return request


@command(
    "XINFO STREAM key [FULL [COUNT n]]",
    "Describe a stream; with FULL, its entries, groups and consumers too.",
    "stream",
    READ | LARGE_REPLY,
    parse=parse_xinfo_stream,
)
def execute_xinfo_stream(context: Context, request: StreamInfoRequest) -> StreamInfo | Map:
    stream = require_stream(context, request.key)
    request.raise_deferred_error()
    if not request.is_full:
        return StreamInfo(stream)
    reply = StreamStats(stream).build_map()
    entries = stream.read_range(0, MAX_ID, request.count)
    if request.needs_snapshot(context):
        entries = _load_entries(entries)
    groups = [
        _describe_group(stream, group, request.count) for group in _list_groups(context, stream)
    ]
    reply.items += [b"entries", entries, b"groups", groups]
    return reply


def _describe_group(stream: Stream, group: ConsumerGroup, max_row_count: int) -> Map:
    group.preemption.add_work(_ITEM_UNITS)
    rows = list_pending(group, PendingFilter(0, MAX_ID), max_row_count, False)
    consumers = group.consumers.list_sorted()
    rows_by_owner = list_pending_by_owner(group, consumers, max_row_count)
    consumer_maps = [
        _describe_consumer(group, consumer, rows_by_owner[consumer.consumer_id])
        for consumer in consumers
    ]
    info = GroupInfo(stream, group)
    return build_map(
        {
            b"name": info.name,
            b"last-delivered-id": format_id(info.last_delivered_id),
            b"entries-read": info.entries_read,
            b"lag": info.lag,
            b"pel-count": info.pending_count,
            b"nacked-count": group.released_count,
            b"pending": rows,
            b"consumers": consumer_maps,
        }
    )


def _describe_consumer(group: ConsumerGroup, consumer: Consumer, rows: IdRows) -> Map:
    group.preemption.add_work(2)
    clock, active_ms = group.clock, int(consumer.active_ms)
    return build_map(
        {
            b"name": consumer.name,
            b"seen-time": clock.to_unix_ms(int(consumer.seen_ms)),
            b"active-time": -1 if active_ms == NEVER_ACTIVE else clock.to_unix_ms(active_ms),
            b"pel-count": consumer.pending_count,
            b"pending": rows,
        }
    )


def _load_entries(entries: Entries) -> Entries:
    """Load every block now, so that the reply outlives the snapshot."""
    blocks: list[EntryBlock] = []
    while (block := entries.read_block()) is not None:
        blocks.append(block)
    return Entries(entries.count, False, blocks)


class GroupsInfoRequest(TypedRequest):
    """A parsed XINFO GROUPS."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.key = args.read_bytes()

    def needs_snapshot(self, context: Context) -> bool:
        stream = _find_stream(context, self.db, self.key)
        return stream is not None and stream.group_count * _ITEM_UNITS > _LONG_READ_UNITS


@command(
    "XINFO GROUPS key",
    "List a stream's groups, with their lag.",
    "stream",
    READ | LARGE_REPLY,
    parse=GroupsInfoRequest,
)
def execute_xinfo_groups(context: Context, request: GroupsInfoRequest) -> list[GroupInfo]:
    stream = require_stream(context, request.key)
    rows: list[GroupInfo] = []
    for group in _list_groups(context, stream):
        context.preemption.add_work(_ITEM_UNITS)
        rows.append(GroupInfo(stream, group))
    return rows


class ConsumersInfoRequest(TypedRequest):
    """A parsed XINFO CONSUMERS."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.key = args.read_bytes()
        self.group_name = args.read_bytes()

    def needs_snapshot(self, context: Context) -> bool:
        group = context.streams.get_group(_find_stream(context, self.db, self.key), self.group_name)
        return group is not None and group.consumers.count * _ITEM_UNITS > _LONG_READ_UNITS


@command(
    "XINFO CONSUMERS key group",
    "List a group's consumers.",
    "stream",
    READ | LARGE_REPLY,
    parse=ConsumersInfoRequest,
)
def execute_xinfo_consumers(context: Context, request: ConsumersInfoRequest) -> list[ConsumerInfo]:
    stream = require_stream(context, request.key)
    group = require_group_in_stream(context, stream, request.group_name)
    now_ms = context.now_ms
    rows: list[ConsumerInfo] = []
    for consumer in group.consumers.list_sorted():
        context.preemption.add_work(2)
        active_ms = int(consumer.active_ms)
        inactive_ms = None if active_ms == NEVER_ACTIVE else now_ms - active_ms
        idle_ms = now_ms - int(consumer.seen_ms)
        rows.append(ConsumerInfo(consumer.name, consumer.pending_count, idle_ms, inactive_ms))
    return rows


SPECS: Final[list[CommandSpec]] = [
    execute_xpending,
    execute_xinfo_stream,
    execute_xinfo_groups,
    execute_xinfo_consumers,
    declare_help("XINFO", "stream"),
]
