"""The commands that take the lowest or highest members, with their blocking forms."""

from typing import Final

from tidelog_node.commands.blocking import SORTED_SET_WAIT_QUEUE
from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import BLOCKING, FAST, LARGE_REPLY, READ_WRITE_ACCESS, WRITE
from tidelog_node.commands.pop_options import (
    KEYS_BEFORE_TIMEOUT,
    NEGATIVE_COUNT,
    PopRequest,
    find_multi_pop_keys,
    get_end_range,
    parse_blocking_pop,
    parse_multi_pop,
)
from tidelog_node.commands.request import CommandSpec
from tidelog_node.commands.sorted_sets.elements import (
    build_flat_reply,
    get_sorted_set,
    read_elements,
)
from tidelog_node.datatypes.sorted_set import SortedSetValue
from tidelog_node.datatypes.tree_value import TreeValue
from tidelog_node.protocol.arguments import (
    SYNTAX_ERROR,
    Arguments,
)
from tidelog_node.protocol.replies import CommandError, Pairs, Reply
from tidelog_node.versions import VERSION_2


def _pop_members(context: Context, value: TreeValue, is_first: bool, count: int) -> list[Reply]:
    """Return the removed members, each followed by its score."""
    assert isinstance(value, SortedSetValue)
    start, stop = get_end_range(value, is_first, count)
    elements = read_elements(context, value, start, stop, is_write=True)
    value.charge_removal(stop - start)
    value.remove_range(start, stop)
    value.delete_if_empty()
    if not is_first:
        elements.reverse()
    return build_flat_reply(context, elements, with_scores=True)


@command(
    "ZPOPMIN key [count]",
    "Remove and return the members with the lowest scores.",
    "sortedset",
    WRITE | LARGE_REPLY | FAST,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_zpopmin(context: Context, args: Arguments) -> Reply:
    return _pop_from_key(context, args, is_first=True)


@command(
    "ZPOPMAX key [count]",
    "Remove and return the members with the highest scores.",
    "sortedset",
    WRITE | LARGE_REPLY | FAST,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_zpopmax(context: Context, args: Arguments) -> Reply:
    return _pop_from_key(context, args, is_first=False)


def _pop_from_key(context: Context, args: Arguments, is_first: bool) -> Reply:
    key = args.read_bytes()
    if args.count_remaining() > 1:
        raise CommandError(SYNTAX_ERROR)
    has_count = args.has_more()
    count = args.read_int_at_least(0, NEGATIVE_COUNT) if has_count else 1
    value = get_sorted_set(context, key)
    items = [] if value is None else _pop_members(context, value, is_first, count)
    return Pairs(items) if has_count else items


def parse_bzpopmin(args: Arguments) -> PopRequest:
    return parse_blocking_pop(args, SORTED_SET_WAIT_QUEUE, args.command_name == "bzpopmin")


@command(
    "BZPOPMIN key [key ...] timeout",
    "Wait for the lowest member of any of several sorted sets.",
    "sortedset",
    WRITE | BLOCKING | FAST,
    access=READ_WRITE_ACCESS,
    parse=parse_bzpopmin,
    keys=KEYS_BEFORE_TIMEOUT,
    since=VERSION_2,
)
def execute_bzpopmin(context: Context, request: PopRequest) -> Reply:
    return _pop_with_key(context, request)


@command(
    "BZPOPMAX key [key ...] timeout",
    "Wait for the highest member of any of several sorted sets.",
    "sortedset",
    WRITE | BLOCKING | FAST,
    access=READ_WRITE_ACCESS,
    parse=parse_bzpopmin,
    keys=KEYS_BEFORE_TIMEOUT,
    since=VERSION_2,
)
def execute_bzpopmax(context: Context, request: PopRequest) -> Reply:
    return _pop_with_key(context, request)


def _pop_with_key(context: Context, request: PopRequest) -> Reply:
    value = request.find_source(context)
    if value is None:
        return request.get_empty_reply(context)
    return [value.key, *_pop_members(context, value, request.is_first, 1)]


def parse_zmpop(args: Arguments) -> PopRequest:
    return parse_multi_pop(args, SORTED_SET_WAIT_QUEUE, b"MIN", b"MAX")


@command(
    "ZMPOP numkeys key [key ...] MIN|MAX [COUNT count]",
    "Pop members from the first of several sorted sets that exists.",
    "sortedset",
    WRITE | LARGE_REPLY,
    access=READ_WRITE_ACCESS,
    parse=parse_zmpop,
    keys=find_multi_pop_keys,
    since=VERSION_2,
)
def execute_zmpop(context: Context, request: PopRequest) -> Reply:
    return _pop_batch(context, request)


@command(
    "BZMPOP timeout numkeys key [key ...] MIN|MAX [COUNT count]",
    "Like ZMPOP, but wait for a member.",
    "sortedset",
    WRITE | BLOCKING,
    access=READ_WRITE_ACCESS,
    parse=parse_zmpop,
    keys=find_multi_pop_keys,
    since=VERSION_2,
)
def execute_bzmpop(context: Context, request: PopRequest) -> Reply:
    return _pop_batch(context, request)


def _pop_batch(context: Context, request: PopRequest) -> Reply:
    value = request.find_source(context)
    if value is None:
        return request.get_empty_reply(context)
    items = _pop_members(context, value, request.is_first, request.max_count)
    pairs: list[Reply] = []
    for index in range(0, len(items), 2):
        context.preemption.add_work()
        pairs.append(items[index : index + 2])
    return [value.key, pairs]


SPECS: Final[list[CommandSpec]] = [
    execute_zpopmin,
    execute_zpopmax,
    execute_bzpopmin,
    execute_bzpopmax,
    execute_zmpop,
    execute_bzmpop,
]
