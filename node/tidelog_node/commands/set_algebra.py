"""The intersection, union and difference of sets.

Each operation yields its result in batches, so a command can stop at its limit. It only reads, so
it may keep using a set that the cache has evicted.
"""

from collections.abc import Iterator
from typing import Final

from tidelog_node.commands.collection_reads import REPLY_ITEM_BYTES, estimate_read_cost
from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import DENY_OOM, LARGE_REPLY, READ, READ_WRITE_ACCESS, WRITE
from tidelog_node.commands.request import (
    LONG_READ_KEY_COUNT,
    CommandSpec,
    TypedRequest,
    append_prefetch_keys,
)
from tidelog_node.commands.sets import get_set
from tidelog_node.datatypes.element_table import RECORD_OVERHEAD_BYTES
from tidelog_node.datatypes.set import SetValue, create_set, is_integer
from tidelog_node.format_constants import MAX_INLINE_MAP_COUNT
from tidelog_node.keyspace.values import ITEM_OVERHEAD_BYTES
from tidelog_node.limits import MIB
from tidelog_node.protocol.arguments import SYNTAX_ERROR, Arguments
from tidelog_node.protocol.replies import CommandError, SetReply
from tidelog_node.versions import VERSION_2

# A difference loads this much of the smaller sets that it subtracts, and searches the others.
_MAX_SUBTRACTED_BYTES: Final = 64 * MIB
# Loading more sets than this to estimate the cost of a read would itself take long.
_MAX_ESTIMATED_KEY_COUNT: Final = 1000
_STORE_KEYS: Final = (1, -1, 1)


class SetOperationRequest(TypedRequest):
    """A read of the sets at `keys`. `limit` is that of SINTERCARD, and 0 for none."""

    def __init__(self, keys: list[bytes]) -> None:
        super().__init__()
        self.keys = keys
        self.limit = 0

    def collect_prefetch_keys(self, keys: list[bytes]) -> None:
        append_prefetch_keys(keys, self.keys)

    def needs_snapshot(self, context: Context) -> bool:
        if len(self.keys) > _MAX_ESTIMATED_KEY_COUNT:
            return True
        total_cost = scanned_cost = 0
        for index, key in enumerate(self.keys):
            context.keyspace.evict_values()
            cost = estimate_read_cost(context, key)
            total_cost += cost
            # A difference scans its first set, and an intersection its smallest.
            if index == 0 or (cost < scanned_cost and self.spec.name != "sdiff"):
                scanned_cost = cost
        if self.spec.name == "sunion":
            return total_cost > LONG_READ_KEY_COUNT
        return scanned_cost * len(self.keys) > LONG_READ_KEY_COUNT


def parse_set_operation(args: Arguments) -> SetOperationRequest:
    return SetOperationRequest(args.read_remaining())


def parse_sintercard(args: Arguments) -> SetOperationRequest:
    request = SetOperationRequest(_read_counted_keys(args))
    while args.has_more():
        if not args.accept_option(b"LIMIT", 1):
            raise CommandError(SYNTAX_ERROR)
        request.limit = args.read_int_at_least(0, b"ERR LIMIT can't be negative")
    return request


def _read_counted_keys(args: Arguments) -> list[bytes]:
    count = args.read_int_at_least(1, b"ERR numkeys should be greater than 0")
    return args.read_list(count, b"ERR Number of keys can't be greater than number of args")


def _find_sintercard_keys(args: list[bytes]) -> list[bytes]:
    return _read_counted_keys(Arguments(args, 1))


def _load_set(context: Context, key: bytes) -> SetValue | None:
    context.preemption.add_work()
    context.keyspace.evict_values()
    return get_set(context, key)


def _count_members(context: Context, keys: list[bytes]) -> dict[bytes, int]:
    """Return the size of each distinct key's set. Raise WRONGTYPE if any key has another type."""
    counts: dict[bytes, int] = {}
    for key in keys:
        value = _load_set(context, key)
        counts[key] = 0 if value is None else value.count
    return counts


def _iterate_batches(value: SetValue | None) -> Iterator[list[bytes]]:
    cursor = 0
    while value is not None:
        cursor, members = value.export_batch(cursor)
        yield members
        if cursor == 0:
            return


def _filter_members(
    context: Context, members: list[bytes], keys: list[bytes], is_member: bool
) -> list[bytes]:
    """Keep the `members` that all sets at `keys` have, or without `is_member`, that none has."""
    for key in keys:
        if not members:
            break
        value = _load_set(context, key)
        assert value is not None
        context.preemption.add_work(len(members))
        members = [member for member in members if value.has_member(member) == is_member]
    return members


def _iterate_intersection(context: Context, keys: list[bytes]) -> Iterator[list[bytes]]:
    counts = _count_members(context, keys)
    sorted_keys = sorted(counts, key=counts.__getitem__)
    other_keys = sorted_keys[1:]
    for members in _iterate_batches(_load_set(context, sorted_keys[0])):
        yield _filter_members(context, members, other_keys, is_member=True)


def _iterate_union(context: Context, keys: list[bytes]) -> Iterator[list[bytes]]:
    seen_members: set[bytes] = set()
    for key in _count_members(context, keys):
        for members in _iterate_batches(_load_set(context, key)):
            yield [member for member in members if member not in seen_members]
            seen_members.update(members)


def _iterate_difference(context: Context, keys: list[bytes]) -> Iterator[list[bytes]]:
    first = _load_set(context, keys[0])
    other_counts = _count_members(context, keys[1:])
    if first is None or keys[0] in other_counts:
        return
    loaded_members: set[bytes] = set()
    loaded_bytes = 0
    searched_keys: list[bytes] = []
    for key in sorted(other_counts, key=other_counts.__getitem__):
        value = _load_set(context, key)
        if value is None:
            continue
        loaded_bytes += value.size_bytes + value.count * ITEM_OVERHEAD_BYTES
        if value.count > first.count or loaded_bytes > _MAX_SUBTRACTED_BYTES:
            searched_keys.append(key)
        else:
            for members in _iterate_batches(value):
                loaded_members.update(members)
    for members in _iterate_batches(first):
        remaining_members = [member for member in members if member not in loaded_members]
        yield _filter_members(context, remaining_members, searched_keys, is_member=False)


def _measure_members(members: list[bytes], overhead_bytes: int) -> int:
    return sum(overhead_bytes + len(member) for member in members)


def _build_reply(context: Context, batches: Iterator[list[bytes]], overhead_bytes: int) -> SetReply:
    members: list[bytes] = []
    for batch in batches:
        context.reply_limit.charge_read(_measure_members(batch, overhead_bytes))
        members += batch
    if len(members) <= MAX_INLINE_MAP_COUNT and all(is_integer(member) for member in members):
        members.sort(key=int)
    return SetReply(list(members))


def _store_result(context: Context, key: bytes, batches: Iterator[list[bytes]]) -> int:
    copy_budget = context.keyspace.copy_budget
    members: list[bytes] = []
    size_bytes = 0
    for batch in batches:
        members += batch
        size_bytes += _measure_members(batch, RECORD_OVERHEAD_BYTES)
        if size_bytes > copy_budget.max_bytes:
            break
    copy_budget.charge(size_bytes)
    context.keyspace.prepare_overwrite(context.db, key, has_new_value=bool(members))
    if members:
        return create_set(context.keyspace, context.db, key).import_batch(members)
    return 0


@command(
    "SINTER key [key ...]",
    "Return the members that all sets have.",
    "set",
    READ | LARGE_REPLY,
    parse=parse_set_operation,
    since=VERSION_2,
)
def execute_sinter(context: Context, request: SetOperationRequest) -> SetReply:
    return _build_reply(context, _iterate_intersection(context, request.keys), REPLY_ITEM_BYTES)


@command(
    "SINTERCARD numkeys key [key ...] [LIMIT count]",
    "Count the members that all sets have.",
    "set",
    READ,
    keys=_find_sintercard_keys,
    parse=parse_sintercard,
    since=VERSION_2,
)
def execute_sintercard(context: Context, request: SetOperationRequest) -> int:
    count = 0
    for members in _iterate_intersection(context, request.keys):
        count += len(members)
        if 0 < request.limit <= count:
            return request.limit
    return count


@command(
    "SUNION key [key ...]",
    "Return the members that any of the sets has.",
    "set",
    READ | LARGE_REPLY,
    parse=parse_set_operation,
    since=VERSION_2,
)
def execute_sunion(context: Context, request: SetOperationRequest) -> SetReply:
    # Each member is also in the hash table that detects duplicates.
    return _build_reply(context, _iterate_union(context, request.keys), 2 * REPLY_ITEM_BYTES)


@command(
    "SDIFF key [key ...]",
    "Return the members of the first set that no other set has.",
    "set",
    READ | LARGE_REPLY,
    parse=parse_set_operation,
    since=VERSION_2,
)
def execute_sdiff(context: Context, request: SetOperationRequest) -> SetReply:
    return _build_reply(context, _iterate_difference(context, request.keys), REPLY_ITEM_BYTES)


@command(
    "SINTERSTORE destkey key [key ...]",
    "Store the result of SINTER, and count its members.",
    "set",
    WRITE | DENY_OOM,
    access=READ_WRITE_ACCESS,
    keys=_STORE_KEYS,
    since=VERSION_2,
)
def execute_sinterstore(context: Context, args: Arguments) -> int:
    key = args.read_bytes()
    return _store_result(context, key, _iterate_intersection(context, args.read_remaining()))


@command(
    "SUNIONSTORE destkey key [key ...]",
    "Store the result of SUNION, and count its members.",
    "set",
    WRITE | DENY_OOM,
    access=READ_WRITE_ACCESS,
    keys=_STORE_KEYS,
    since=VERSION_2,
)
def execute_sunionstore(context: Context, args: Arguments) -> int:
    key = args.read_bytes()
    return _store_result(context, key, _iterate_union(context, args.read_remaining()))


@command(
    "SDIFFSTORE destkey key [key ...]",
    "Store the result of SDIFF, and count its members.",
    "set",
    WRITE | DENY_OOM,
    access=READ_WRITE_ACCESS,
    keys=_STORE_KEYS,
    since=VERSION_2,
)
def execute_sdiffstore(context: Context, args: Arguments) -> int:
    key = args.read_bytes()
    return _store_result(context, key, _iterate_difference(context, args.read_remaining()))


SPECS: Final[list[CommandSpec]] = [
    execute_sinter,
    execute_sintercard,
    execute_sunion,
    execute_sdiff,
    execute_sinterstore,
    execute_sunionstore,
    execute_sdiffstore,
]
