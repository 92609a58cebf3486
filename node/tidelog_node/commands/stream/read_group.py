"""XREADGROUP."""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from tidelog_node.commands.blocking import ConsumingRead
from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import BLOCKING, READ_WRITE_ACCESS, WRITE
from tidelog_node.commands.request import CommandSpec, require_cluster_version
from tidelog_node.commands.stream.group_lookup import require_stream_and_group
from tidelog_node.commands.stream.read_options import NO_CLAIM, ReadOptions, parse_read_options
from tidelog_node.commands.stream.repeat_limits import create_repeat_error, find_repeated_argument
from tidelog_node.limits import MAX_REQUEST_BYTES
from tidelog_node.protocol.arguments import MAX_INT, Arguments, format_argument
from tidelog_node.protocol.entry_id import MAX_ID, parse_id
from tidelog_node.protocol.replies import (
    NULL_ARRAY,
    WOULD_BLOCK,
    CommandError,
    EntriesByStream,
    Reply,
    ReplyMarker,
)
from tidelog_node.streams.group_reader import ClaimDeadline, GroupReader, collect_due_ranges
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.version_1 import parse_chunk, repeat_history_read
from tidelog_node.streams.groups.work_budget import WorkBudget
from tidelog_node.streams.pending_range import NEVER
from tidelog_node.streams.stream import Stream
from tidelog_node.versions import VERSION_2

# Represents the ID `>`. Redis also treats an explicit maximum ID as `>`.
_NEW_ENTRIES: Final = MAX_ID
_MEANINGLESS_ID: Final = (
    b"ERR The %b ID is meaningless in the context of XREADGROUP: you want to read the history of "
    b"this consumer by specifying a proper ID, or use the > ID to get new messages. The %b ID "
    b"would just return an empty result set."
)


class ReadGroupRequest(ConsumingRead):
    """A parsed XREADGROUP. Blocked reads with equal CLAIM idle times share a wait queue."""

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options.group_name, options.claim_idle_ms)
        self.options = options
        self.block_ms = options.block_ms
        # The parser must not raise it: a version 1 log may hold a request that exceeds the limits.
        self.limit_error: bytes | None = None
        self.may_be_no_op = _is_poll(options)

    def get_keys(self) -> list[bytes]:
        return self.options.keys

    def check_proposal(self, cluster_version: int) -> None:
        super().check_proposal(cluster_version)
        if self.options.with_deliveries:
            require_cluster_version(cluster_version, VERSION_2, "WITHDELIVERIES")
        self.raise_limit_error()

    def raise_limit_error(self) -> None:
        if self.limit_error is not None:
            raise CommandError(self.limit_error)

    def is_no_op(self, context: Context) -> bool:
        now_ms: i64 = context.now_ms
        for key in self.options.keys:
            context.preemption.add_work()
            stream, group = _require_group(context, key, self.group_name)
            consumer = group.consumers.get_by_name(self.options.consumer_name)
            if consumer is None or now_ms >= consumer.unlogged_until_ms:
                return False
            if self._count_group_deliverable(stream, group, 1):
                return False
        return True

    def execute_no_op(self, context: Context) -> Reply:
        return NULL_ARRAY

    def needs_confirmation(self) -> bool:
        return self.options.is_no_ack

    def get_max_entry_count(self) -> int:
        return self.options.count or self.options.max_count

    def count_deliverable(self, context: Context, key: bytes, limit: int) -> int:
        try:
            stream, group = _require_group(context, key, self.group_name)
        except CommandError:
            return limit
        return self._count_group_deliverable(stream, group, limit)

    def _count_group_deliverable(self, stream: Stream, group: ConsumerGroup, limit: int) -> int:
        entry_count = 0
        if group.last_id < stream.last_id:
            entry_count = stream.count_range(group.last_id + 1, MAX_ID, limit)
        if group.ordering is not None:
            # This is an upper bound, as a read may find that it must defer the unread entries.
            entry_count = min(entry_count + group.ordering.ready_count, limit)
        has_claim = self.options.claim_idle_ms != NO_CLAIM
        if entry_count < limit and (has_claim or group.has_redelivery()):
            deadline = (
                ClaimDeadline(group, self.options.claim_idle_ms)
                if has_claim
                else group.get_rules().redelivery_deadline
            )
            for due_range in collect_due_ranges(
                stream, group, deadline, group.execution.now_ms, limit - entry_count, has_claim
            ):
                entry_count += due_range.get_entry_count()
        return entry_count

    def get_claim_due_ms(self, context: Context, key: bytes) -> int | None:
        try:
            stream, group = _require_group(context, key, self.group_name)
        except CommandError:
            return None
        if group.ordering is not None and (
            group.ordering.ready_count or stream.find_next_id(group.last_id + 1) >= 0
        ):
            # A read has used up its log entry's budget for searching. The next entry has a new one.
            return context.now_ms + 1
        due_ms = NEVER
        if self.options.claim_idle_ms != NO_CLAIM:
            deadline = ClaimDeadline(group, self.options.claim_idle_ms)
            for due_range in collect_due_ranges(stream, group, deadline, NEVER, 1, True):
                due_ms = deadline.get_due_ms(due_range)
        elif group.get_rules().policy is not None or group.released_count:
            due_ms = group.get_next_redelivery_ms()
        return None if due_ms == NEVER else max(due_ms, 1)


def _is_poll(options: ReadOptions) -> bool:
    """Return True for a read of only new entries that does not block."""
    for id_arg in options.id_args:
        if id_arg != b">":
            return False
    return options.block_ms < 0


def parse_xreadgroup(args: Arguments) -> ReadGroupRequest:
    request = ReadGroupRequest(parse_read_options(args, is_group_read=True))
    if len(request.options.keys) > 1:
        try:
            _check_limits(args, request.options)
        except CommandError as error:
            request.limit_error = error.text
    return request


def _check_limits(args: Arguments, options: ReadOptions) -> None:
    """Reject a multi-key read whose cost would be quadratic in the request size."""
    # Each key costs a lookup of both names, and may store the consumer's name.
    name_bytes = len(options.keys) * (len(options.group_name) + len(options.consumer_name))
    if name_bytes > MAX_REQUEST_BYTES:
        raise CommandError(
            b"ERR XREADGROUP's group and consumer names take %d bytes over its %d keys, and "
            b"the limit is %d" % (name_bytes, len(options.keys), MAX_REQUEST_BYTES)
        )
    # Only `>` without CLAIM never visits an entry twice, so its key may repeat without limit.
    limited_keys: list[bytes] = []
    for index, key in enumerate(options.keys):
        args.add_work(1)
        if options.claim_idle_ms != NO_CLAIM or options.id_args[index] != b">":
            limited_keys.append(key)
    repeated_key = find_repeated_argument(limited_keys, args)
    if repeated_key is not None:
        raise create_repeat_error(b"XREADGROUP", format_argument(repeated_key))


def find_xreadgroup_keys(args: list[bytes]) -> list[bytes]:
    return parse_read_options(Arguments(args, 1), is_group_read=True).keys


@command(
    "XREADGROUP GROUP group consumer [COUNT n] [MAXCOUNT n] [MAXSIZE bytes] [BLOCK ms] "
    "[CLAIM min-idle-ms] [NOACK] [WITHDELIVERIES] STREAMS key [key ...] id [id ...]",
    "Deliver new entries to a consumer with `>`, or read its pending entries after an ID.",
    "stream",
    WRITE | BLOCKING,
    access=READ_WRITE_ACCESS,
    keys=find_xreadgroup_keys,
    is_subcommand=False,
    parse=parse_xreadgroup,
)
def execute_xreadgroup(
    context: Context, request: ReadGroupRequest
) -> EntriesByStream | ReplyMarker:
    # A front end may shorten `request.block_ms`, but only on its own node.
    if request.options.block_ms > MAX_INT - context.now_ms:
        raise CommandError(b"ERR timeout is out of range")
    if context.cluster_version >= VERSION_2:
        request.raise_limit_error()
    results = _read_streams(context, request)
    if results:
        return EntriesByStream(results)
    return WOULD_BLOCK if request.block_ms >= 0 and not context.in_transaction else NULL_ARRAY


@final
@mypyc_attr(free_list_len=1)
class _StreamRead:
    """Consecutive occurrences of one key with one ID, which start at `key_index`."""

    def __init__(self, key_index: int, stream: Stream, group: ConsumerGroup, after_id: int) -> None:
        self.key_index = key_index
        self.stream = stream
        self.group = group
        self.after_id = after_id
        self.occurrence_count = 1


def _read_streams(context: Context, request: ReadGroupRequest) -> list[tuple[bytes, Reply]]:
    options = request.options
    # Cluster version 1 split a long read into chunks, and logged a marker in the command's name.
    chunk = parse_chunk(request.args[0])
    is_continuation = chunk is not None and chunk.is_continuation
    read_budget = options.create_budget()
    work_budget = WorkBudget()
    claim_idle_ms = options.claim_idle_ms
    can_merge_repeats = not (context.needs_reply or options.max_count or options.max_bytes)
    is_poll = request.may_be_no_op and context.cluster_version >= VERSION_2
    results: list[tuple[bytes, Reply]] = []
    for read in _resolve_reads(context, options, skips_missing=is_continuation):
        stream, group, after_id = read.stream, read.group, read.after_id
        is_resumed = is_continuation and read.key_index == 0 and after_id == _NEW_ENTRIES
        if is_resumed and chunk is not None and not chunk.can_continue(group):
            continue
        remaining_count = read.occurrence_count
        while remaining_count and not read_budget.is_exhausted():
            context.preemption.add_work(3)
            remaining_count -= 1
            is_frequent_poll = is_poll and group.was_seen_recently(options.consumer_name)
            consumer = group.get_or_create_consumer(options.consumer_name)
            previous_sequence = group.last_delivery_sequence
            reader = GroupReader(
                stream,
                group,
                consumer,
                read_budget,
                work_budget,
                chunk,
                context.streams,
                options.with_deliveries,
            )
            if after_id != _NEW_ENTRIES:
                # As in Redis, a history read also disables CLAIM for the keys that follow.
                claim_idle_ms = NO_CLAIM
                entries = reader.read_history(after_id)
                if remaining_count and can_merge_repeats and work_budget.can_copy():
                    remaining_count -= repeat_history_read(
                        group,
                        consumer,
                        after_id + 1,
                        reader.last_visited_id,
                        previous_sequence,
                        remaining_count,
                    )
            elif is_resumed:
                entries = reader.read_new(options.is_no_ack)
            elif claim_idle_ms == NO_CLAIM:
                entries = reader.read_due_and_new(options.is_no_ack)
            else:
                entries = reader.read_with_claim(claim_idle_ms, options.is_no_ack)
            if reader.entry_count or after_id != _NEW_ENTRIES:
                results.append((stream.key, entries))
            elif is_frequent_poll:
                consumer.unlogged_until_ms = consumer.seen_ms + group.get_unlogged_poll_ms()
            if reader.is_chunk_exhausted() and reader.last_visited_id != MAX_ID:
                return results
    return results


def _resolve_reads(
    context: Context, options: ReadOptions, skips_missing: bool
) -> list[_StreamRead]:
    """Look up every group and parse every ID, so that any error precedes the first change."""
    reads: list[_StreamRead] = []
    for index, key in enumerate(options.keys):
        context.preemption.add_work()
        try:
            stream, group = _require_group(context, key, options.group_name)
        except CommandError:
            if skips_missing:
                continue
            raise
        after_id = _parse_after_id(options.id_args[index])
        if reads and reads[-1].group is group and reads[-1].after_id == after_id:
            reads[-1].occurrence_count += 1
        else:
            reads.append(_StreamRead(index, stream, group, after_id))
    return reads


def _require_group(context: Context, key: bytes, group_name: bytes) -> tuple[Stream, ConsumerGroup]:
    return require_stream_and_group(context, key, group_name, b" in XREADGROUP with GROUP option")


def _parse_after_id(id_arg: bytes) -> int:
    if id_arg == b">":
        return _NEW_ENTRIES
    if id_arg == b"$" or id_arg == b"+":
        raise CommandError(_MEANINGLESS_ID % (id_arg, id_arg))
    return parse_id(id_arg)


SPECS: Final[list[CommandSpec]] = [execute_xreadgroup]
