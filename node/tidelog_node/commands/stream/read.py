"""XLEN, XRANGE, XREVRANGE and XREAD."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import BLOCKING, FAST, READ
from tidelog_node.commands.request import NEVER_BLOCKS, CommandSpec, TypedRequest
from tidelog_node.commands.stream.read_options import ReadOptions, parse_read_options
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.entry_id import MAX_ID, parse_id, parse_range_end, parse_range_start
from tidelog_node.protocol.replies import (
    NULL_ARRAY,
    WOULD_BLOCK,
    CommandError,
    Entries,
    EntriesByStream,
    Reply,
    ReplyMarker,
)
from tidelog_node.streams.read_budget import ReadBudget
from tidelog_node.streams.stream import Stream

# Represents XREAD's ID `+`, which selects the last entry.
_LAST_ENTRY: Final = -1
# MAXSIZE measures entries individually, so repeating a key would multiply the work without bound.
_MAX_REPEATED_KEY_COST: Final = 20_000


@command("XLEN key", "Count the entries of a stream.", "stream", READ | FAST)
def execute_xlen(context: Context, args: Arguments) -> int:
    stream = context.keyspace.get_typed(context.db, args.read_bytes(), Stream)
    return 0 if stream is None else int(stream.length)


class RangeRequest(TypedRequest):
    """A parsed XRANGE or XREVRANGE. Both bounds are inclusive."""

    def __init__(self, key: bytes, first_id: int, last_id: int, is_reversed: bool) -> None:
        super().__init__()
        self.key = key
        self.first_id = first_id
        self.last_id = last_id
        self.is_reversed = is_reversed
        self.max_count: int | None = None


def parse_range(args: Arguments) -> RangeRequest:
    is_reversed = args.command_name == "xrevrange"
    key = args.read_bytes()
    start = args.read_bytes()
    end = args.read_bytes()
    if is_reversed:
        start, end = end, start
    request = RangeRequest(key, parse_range_start(start), parse_range_end(end), is_reversed)
    while args.accept_option(b"COUNT", 1):
        request.max_count = max(0, args.read_int())
    args.require_end()
    return request


@command(
    "XRANGE key start end [COUNT count]",
    "Read the entries between two IDs, oldest first.",
    "stream",
    READ,
    parse=parse_range,
)
def execute_xrange(context: Context, request: RangeRequest) -> Reply:
    return _read_range(context, request)


@command(
    "XREVRANGE key end start [COUNT count]",
    "Read the entries between two IDs, newest first.",
    "stream",
    READ,
    parse=parse_range,
)
def execute_xrevrange(context: Context, request: RangeRequest) -> Reply:
    return _read_range(context, request)


def _read_range(context: Context, request: RangeRequest) -> Reply:
    stream = context.keyspace.get_typed(context.db, request.key, Stream)
    if stream is None:
        return []
    if request.max_count == 0:
        return NULL_ARRAY
    return stream.read_range(
        request.first_id, request.last_id, request.max_count or 0, request.is_reversed
    )


class ReadRequest(TypedRequest):
    """A parsed XREAD. If it blocks, the same object is executed again when a key changes."""

    def __init__(self, options: ReadOptions) -> None:
        super().__init__()
        self.options = options
        self.block_ms = options.block_ms
        # The ID to read after in each stream. The first execution sets them, which fixes `$`.
        self.after_ids: list[int] = []

    def get_keys(self) -> list[bytes]:
        return self.options.keys


def parse_xread(args: Arguments) -> ReadRequest:
    return ReadRequest(parse_read_options(args, is_group_read=False))


def find_xread_keys(args: list[bytes]) -> list[bytes]:
    return parse_read_options(Arguments(args, 1), is_group_read=False).keys


@command(
    "XREAD [COUNT count] [MAXCOUNT count] [MAXSIZE bytes] [BLOCK ms] STREAMS key [key ...]"
    " id [id ...]",
    "Read the entries after an ID in each of several streams, or block until there are any.",
    "stream",
    READ | BLOCKING,
    keys=find_xread_keys,
    parse=parse_xread,
)
def execute_xread(context: Context, request: ReadRequest) -> EntriesByStream | ReplyMarker:
    options = request.options
    if not request.after_ids:
        request.after_ids = [
            _resolve_after_id(context, key, options.id_args[index])
            for index, key in enumerate(options.keys)
        ]
    results = _read_streams(context, request)
    if results:
        return EntriesByStream(results)
    return NULL_ARRAY if request.block_ms == NEVER_BLOCKS or context.in_transaction else WOULD_BLOCK


def _resolve_after_id(context: Context, key: bytes, id_arg: bytes) -> int:
    context.preemption.add_work()
    context.keyspace.evict_values()
    stream = context.keyspace.get_typed(context.db, key, Stream)
    if id_arg == b"$":
        return 0 if stream is None else stream.last_id
    if id_arg == b"+":
        return _LAST_ENTRY
    if id_arg == b">":
        raise CommandError(
            b"ERR The > ID can be specified only when calling XREADGROUP using the GROUP "
            b"<group> <consumer> option."
        )
    return parse_id(id_arg)


def _read_streams(context: Context, request: ReadRequest) -> list[tuple[bytes, Reply]]:
    budget = request.options.create_budget()
    results: list[tuple[bytes, Reply]] = []
    measured_keys: set[bytes] = set()
    repeated_key_cost = 0
    for index, key in enumerate(request.options.keys):
        context.preemption.add_work()
        context.keyspace.evict_values()
        # No WRONGTYPE error here: a blocked client stays blocked if its key changes type.
        stream = context.keyspace.get(context.db, key)
        if not isinstance(stream, Stream) or stream.length == 0 or budget.is_exhausted():
            continue
        after_id = request.after_ids[index]
        first_id = stream.get_last_entry_id() if after_id == _LAST_ENTRY else after_id + 1
        entries = stream.read_range(first_id, MAX_ID, budget.begin_stream(key))
        if entries.count == 0:
            continue
        if budget.has_size_limit():
            entry_count, cost = _charge_entries(context, budget, entries)
            if key in measured_keys:
                repeated_key_cost += cost
                if repeated_key_cost > _MAX_REPEATED_KEY_COST:
                    raise CommandError(
                        b"ERR with MAXSIZE, repeated keys can return about 20000 entries or "
                        b"20 MiB at most; name each key once"
                    )
            measured_keys.add(key)
            entries = stream.read_range(first_id, MAX_ID, entry_count)
        else:
            budget.charge_count(entries.count)
        results.append((key, entries))
    return results


def _charge_entries(context: Context, budget: ReadBudget, entries: Entries) -> tuple[int, int]:
    """Consume `entries` until `budget` is exhausted, and report work after each block.

    Return the number of entries that fit, and their cost: 1 for each entry and each KiB loaded.
    """
    entry_count = loaded_bytes = 0
    last_bodies = b""
    while not budget.is_exhausted() and (block := entries.read_block()) is not None:
        charged_count = budget.charge_fitting_entries(
            Entries(block.stop - block.start, False, [block])
        )
        context.preemption.add_work(1 + charged_count)
        entry_count += charged_count
        if block.bodies is not last_bodies:
            last_bodies = block.bodies
            loaded_bytes += len(last_bodies)
    return entry_count, entry_count + loaded_bytes // 1024


SPECS: Final[list[CommandSpec]] = [execute_xlen, execute_xrange, execute_xrevrange, execute_xread]
