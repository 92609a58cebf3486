"""The commands that add, replace and remove a list's elements, other than the pops."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import DENY_OOM, FAST, READ_WRITE_ACCESS, WRITE, WRITE_ACCESS
from tidelog_node.commands.lists.reads import (
    ElementSearch,
    ListRangeRequest,
    get_list,
    resolve_index,
)
from tidelog_node.commands.pop_options import read_end
from tidelog_node.commands.request import CommandSpec
from tidelog_node.datatypes.element_table import RECORD_OVERHEAD_BYTES
from tidelog_node.datatypes.list_value import ListValue, create_list
from tidelog_node.datatypes.tree_value import resolve_rank_range
from tidelog_node.format_constants import (
    MAX_INLINE_LIST_ELEMENT_BYTES,
    MAX_TREE_LEAF_BYTES,
    MAX_UNCHARGED_LREM_BYTES,
)
from tidelog_node.protocol.arguments import (
    MAX_INT,
    MIN_INT,
    NO_SUCH_KEY,
    Arguments,
)
from tidelog_node.protocol.replies import OK, CommandError, Status
from tidelog_node.versions import VERSION_2

# What a short element takes in its leaf, beyond its data. It is part of the log format.
_ITEM_OVERHEAD_BYTES: Final = 4


@command(
    "LPUSH key element [element ...]",
    "Prepend elements to a list, and return its length.",
    "list",
    WRITE | DENY_OOM | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_lpush(context: Context, args: Arguments) -> int:
    return _push_elements(context, args, is_first=True, can_create=True)


@command(
    "RPUSH key element [element ...]",
    "Append elements to a list, and return its length.",
    "list",
    WRITE | DENY_OOM | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_rpush(context: Context, args: Arguments) -> int:
    return _push_elements(context, args, is_first=False, can_create=True)


@command(
    "LPUSHX key element [element ...]",
    "Prepend elements to a list, if it exists.",
    "list",
    WRITE | DENY_OOM | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_lpushx(context: Context, args: Arguments) -> int:
    return _push_elements(context, args, is_first=True, can_create=False)


@command(
    "RPUSHX key element [element ...]",
    "Append elements to a list, if it exists.",
    "list",
    WRITE | DENY_OOM | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_rpushx(context: Context, args: Arguments) -> int:
    return _push_elements(context, args, is_first=False, can_create=False)


def _push_elements(context: Context, args: Arguments, is_first: bool, can_create: bool) -> int:
    key = args.read_bytes()
    value = get_list(context, key)
    if value is None:
        if not can_create:
            return 0
        value = create_list(context.keyspace, context.db, key)
    while args.has_more():
        value.insert_element(0 if is_first else int(value.tree.count), args.read_bytes())
    context.events.notify_key_changed(context.db, key)
    return int(value.tree.count)


@command(
    "LINSERT key BEFORE|AFTER pivot element",
    "Insert an element next to the first occurrence of another.",
    "list",
    WRITE | DENY_OOM,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_linsert(context: Context, args: Arguments) -> int:
    key, is_before = args.read_bytes(), read_end(args, b"BEFORE", b"AFTER")
    value = get_list(context, key)
    if value is None:
        return 0
    ranks = ElementSearch(value, args.read_bytes(), False, MAX_INT).find_next_ranks()
    if not ranks:
        return -1
    value.insert_element(ranks[0] + (0 if is_before else 1), args.read_bytes())
    context.events.notify_key_changed(context.db, key)
    return int(value.tree.count)


@command(
    "LSET key index element",
    "Replace the element at an index.",
    "list",
    WRITE | DENY_OOM,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_lset(context: Context, args: Arguments) -> Status:
    value = get_list(context, args.read_bytes())
    if value is None:
        raise CommandError(NO_SUCH_KEY)
    rank = resolve_index(value, args.read_int())
    if rank is None:
        raise CommandError(b"ERR index out of range")
    value.remove_range(rank, rank + 1)
    value.insert_element(rank, args.read_bytes())
    return OK


@command(
    "LREM key count element",
    "Remove the first occurrences of an element: the last for a negative count, and all for 0.",
    "list",
    WRITE,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_lrem(context: Context, args: Arguments) -> int:
    key, count = args.read_bytes(), args.read_int()
    if count == MIN_INT:
        raise CommandError(
            b"ERR value is out of range, value must between %d and %d" % (-MAX_INT, MAX_INT)
        )
    value = get_list(context, key)
    if value is None:
        return 0
    element, is_reversed, max_count = args.read_bytes(), count < 0, abs(count) or MAX_INT
    # Scattered matches rewrite a leaf each, so a large list needs a pass that only counts them.
    if _estimate_rewritten_bytes(value, max_count) > MAX_UNCHARGED_LREM_BYTES:
        match_count = ElementSearch(value, element, is_reversed, MAX_INT).count_matches(max_count)
        context.keyspace.copy_budget.charge(_estimate_rewritten_bytes(value, match_count))
    search = ElementSearch(value, element, is_reversed, MAX_INT)
    removed_count = 0
    while removed_count < max_count and (ranks := search.find_next_ranks()):
        ranks = ranks[: max_count - removed_count]
        value.remove_matches(ranks[::-1] if is_reversed else ranks)
        removed_count += len(ranks)
        search.skip_removed(len(ranks))
    value.delete_if_empty()
    return removed_count


def _estimate_rewritten_bytes(value: ListValue, match_count: int) -> int:
    """Return the most that removing `match_count` scattered elements adds to the overlay."""
    count = int(value.tree.count)
    tree_bytes = min(int(value.size_bytes), count * MAX_INLINE_LIST_ELEMENT_BYTES)
    leaf_bytes = min(tree_bytes + _ITEM_OVERHEAD_BYTES * count, match_count * MAX_TREE_LEAF_BYTES)
    return leaf_bytes + RECORD_OVERHEAD_BYTES * min(match_count, value.count_element_records())


@command(
    "LTRIM key first last",
    "Keep only the elements between two indexes, inclusive.",
    "list",
    WRITE,
    access=WRITE_ACCESS,
    parse=ListRangeRequest,
    since=VERSION_2,
)
def execute_ltrim(context: Context, request: ListRangeRequest) -> Status:
    value = get_list(context, request.key)
    if value is None:
        return OK
    count = int(value.tree.count)
    start, stop = resolve_rank_range(request.first, request.last, count)
    if start == stop:
        context.keyspace.destroy_value(value)
        return OK
    value.charge_removal(count - (stop - start))
    value.remove_range(stop, count)
    value.remove_range(0, start)
    return OK


SPECS: Final[list[CommandSpec]] = [
    execute_lpush,
    execute_rpush,
    execute_lpushx,
    execute_rpushx,
    execute_linsert,
    execute_lset,
    execute_lrem,
    execute_ltrim,
]
