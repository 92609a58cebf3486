"""The commands that take elements from an end of a list, with their blocking forms."""

from typing import Final

from tidelog_node.commands.blocking import LIST_WAIT_QUEUE
from tidelog_node.commands.collection_reads import REPLY_ITEM_BYTES
from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import (
    BLOCKING,
    DENY_OOM,
    FAST,
    LARGE_REPLY,
    READ_WRITE_ACCESS,
    WRITE,
)
from tidelog_node.commands.lists.reads import get_list, read_elements
from tidelog_node.commands.pop_options import (
    KEYS_BEFORE_TIMEOUT,
    NEGATIVE_COUNT,
    PopRequest,
    find_multi_pop_keys,
    get_end_range,
    parse_blocking_pop,
    parse_multi_pop,
    parse_timeout_seconds,
    read_end,
)
from tidelog_node.commands.request import NEVER_BLOCKS, CommandSpec
from tidelog_node.datatypes.list_value import (
    ListValue,
    create_list,
    get_element_size,
)
from tidelog_node.datatypes.tree_value import TreeValue
from tidelog_node.protocol.arguments import (
    Arguments,
    create_arity_error,
)
from tidelog_node.protocol.replies import NULL_ARRAY, Reply
from tidelog_node.versions import VERSION_2


def _pop_elements(context: Context, value: TreeValue, is_first: bool, count: int) -> list[bytes]:
    assert isinstance(value, ListValue)
    start, stop = get_end_range(value, is_first, count)
    elements = read_elements(context, value, start, stop, is_write=True)
    value.remove_range(start, stop)
    value.delete_if_empty()
    if not is_first:
        elements.reverse()
    return elements


@command(
    "LPOP key [count]",
    "Remove and return the first elements of a list.",
    "list",
    WRITE | LARGE_REPLY | FAST,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_lpop(context: Context, args: Arguments) -> Reply:
    return _pop_from_key(context, args, is_first=True)


@command(
    "RPOP key [count]",
    "Remove and return the last elements of a list.",
    "list",
    WRITE | LARGE_REPLY | FAST,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_rpop(context: Context, args: Arguments) -> Reply:
    return _pop_from_key(context, args, is_first=False)


def _pop_from_key(context: Context, args: Arguments, is_first: bool) -> Reply:
    key = args.read_bytes()
    if args.count_remaining() > 1:
        raise create_arity_error(args.command_name)
    count = args.read_int_at_least(0, NEGATIVE_COUNT) if args.has_more() else None
    value = get_list(context, key)
    if value is None:
        return None if count is None else NULL_ARRAY
    if count is not None:
        return _pop_elements(context, value, is_first, count)
    elements = _pop_elements(context, value, is_first, 1)
    return elements[0] if elements else None


def parse_blpop(args: Arguments) -> PopRequest:
    return parse_blocking_pop(args, LIST_WAIT_QUEUE, args.command_name == "blpop")


@command(
    "BLPOP key [key ...] timeout",
    "Wait for the first element of any of several lists.",
    "list",
    WRITE | BLOCKING,
    access=READ_WRITE_ACCESS,
    parse=parse_blpop,
    keys=KEYS_BEFORE_TIMEOUT,
    since=VERSION_2,
)
def execute_blpop(context: Context, request: PopRequest) -> Reply:
    return _pop_with_key(context, request)


@command(
    "BRPOP key [key ...] timeout",
    "Wait for the last element of any of several lists.",
    "list",
    WRITE | BLOCKING,
    access=READ_WRITE_ACCESS,
    parse=parse_blpop,
    keys=KEYS_BEFORE_TIMEOUT,
    since=VERSION_2,
)
def execute_brpop(context: Context, request: PopRequest) -> Reply:
    return _pop_with_key(context, request)


def _pop_with_key(context: Context, request: PopRequest) -> Reply:
    value = request.find_source(context)
    if value is None:
        return request.get_empty_reply(context)
    return [value.key, *_pop_elements(context, value, request.is_first, 1)]


def parse_lmpop(args: Arguments) -> PopRequest:
    return parse_multi_pop(args, LIST_WAIT_QUEUE, b"LEFT", b"RIGHT")


@command(
    "LMPOP numkeys key [key ...] LEFT|RIGHT [COUNT count]",
    "Pop elements from the first of several lists that exists.",
    "list",
    WRITE | LARGE_REPLY,
    access=READ_WRITE_ACCESS,
    parse=parse_lmpop,
    keys=find_multi_pop_keys,
    since=VERSION_2,
)
def execute_lmpop(context: Context, request: PopRequest) -> Reply:
    return _pop_batch(context, request)


@command(
    "BLMPOP timeout numkeys key [key ...] LEFT|RIGHT [COUNT count]",
    "Like LMPOP, but wait for an element.",
    "list",
    WRITE | BLOCKING,
    access=READ_WRITE_ACCESS,
    parse=parse_lmpop,
    keys=find_multi_pop_keys,
    since=VERSION_2,
)
def execute_blmpop(context: Context, request: PopRequest) -> Reply:
    return _pop_batch(context, request)


def _pop_batch(context: Context, request: PopRequest) -> Reply:
    value = request.find_source(context)
    if value is None:
        return request.get_empty_reply(context)
    return [value.key, _pop_elements(context, value, request.is_first, request.max_count)]


class MoveRequest(PopRequest):
    """LMOVE, RPOPLPUSH or one of their blocking forms."""

    def __init__(
        self, source: bytes, destination: bytes, is_first: bool, pushes_first: bool, block_ms: int
    ) -> None:
        super().__init__(LIST_WAIT_QUEUE, [source], is_first, 1, block_ms)
        self.destination = destination
        self.pushes_first = pushes_first


def parse_lmove(args: Arguments) -> MoveRequest:
    source, destination = args.read_bytes(), args.read_bytes()
    is_first, pushes_first = False, True
    if args.command_name.endswith("move"):
        is_first, pushes_first = (
            read_end(args, b"LEFT", b"RIGHT"),
            read_end(args, b"LEFT", b"RIGHT"),
        )
    block_ms = parse_timeout_seconds(args.read_bytes()) if args.has_more() else NEVER_BLOCKS
    return MoveRequest(source, destination, is_first, pushes_first, block_ms)


@command(
    "LMOVE key destkey LEFT|RIGHT LEFT|RIGHT",
    "Move an element from an end of one list to an end of another.",
    "list",
    WRITE | LARGE_REPLY | DENY_OOM,
    access=READ_WRITE_ACCESS,
    parse=parse_lmove,
    since=VERSION_2,
)
def execute_lmove(context: Context, request: MoveRequest) -> Reply:
    return _move_element(context, request)


@command(
    "BLMOVE key destkey LEFT|RIGHT LEFT|RIGHT timeout",
    "Like LMOVE, but wait for an element.",
    "list",
    WRITE | DENY_OOM | BLOCKING,
    access=READ_WRITE_ACCESS,
    parse=parse_lmove,
    since=VERSION_2,
)
def execute_blmove(context: Context, request: MoveRequest) -> Reply:
    return _move_element(context, request)


@command(
    "RPOPLPUSH key destkey",
    "The same as LMOVE with RIGHT LEFT.",
    "list",
    WRITE | LARGE_REPLY | DENY_OOM,
    access=READ_WRITE_ACCESS,
    parse=parse_lmove,
    since=VERSION_2,
)
def execute_rpoplpush(context: Context, request: MoveRequest) -> Reply:
    return _move_element(context, request)


@command(
    "BRPOPLPUSH key destkey timeout",
    "The same as BLMOVE with RIGHT LEFT.",
    "list",
    WRITE | DENY_OOM | BLOCKING,
    access=READ_WRITE_ACCESS,
    parse=parse_lmove,
    since=VERSION_2,
)
def execute_brpoplpush(context: Context, request: MoveRequest) -> Reply:
    return _move_element(context, request)


def _move_element(context: Context, request: MoveRequest) -> Reply:
    source = get_list(context, request.wait_keys[0])
    if source is None:
        reply = request.get_empty_reply(context)
        return None if reply is NULL_ARRAY else reply
    destination = get_list(context, request.destination)
    start, stop = get_end_range(source, request.is_first, 1)
    item = source.tree.get_item(start)
    context.reply_limit.charge_write(REPLY_ITEM_BYTES + get_element_size(item))
    element = source.load_element(item)
    if len(item) < len(element):
        context.keyspace.copy_budget.charge(len(element))
    source.remove_range(start, stop)
    if destination is None:
        destination = create_list(context.keyspace, context.db, request.destination)
    destination.insert_element(0 if request.pushes_first else int(destination.tree.count), element)
    context.events.notify_key_changed(context.db, request.destination)
    source.delete_if_empty()
    return element


SPECS: Final[list[CommandSpec]] = [
    execute_lpop,
    execute_rpop,
    execute_blpop,
    execute_brpop,
    execute_lmpop,
    execute_blmpop,
    execute_lmove,
    execute_blmove,
    execute_rpoplpush,
    execute_brpoplpush,
]
