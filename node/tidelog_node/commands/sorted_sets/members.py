"""The commands that add, remove and look up the members of a sorted set."""

from math import isnan
from typing import Final

from tidelog_node.commands.collection_reads import (
    REPLY_ITEM_BYTES,
    ElementScanRequest,
    RandomReadRequest,
    parse_element_scan,
    parse_random_read,
    select_matching,
)
from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import (
    DENY_OOM,
    FAST,
    LARGE_REPLY,
    READ,
    READ_WRITE_ACCESS,
    WRITE,
    WRITE_ACCESS,
)
from tidelog_node.commands.request import (
    CommandSpec,
    TypedRequest,
)
from tidelog_node.commands.sorted_sets.elements import (
    build_elements_reply,
    build_score_reply,
    get_sorted_set,
    read_elements,
)
from tidelog_node.datatypes.sorted_set import (
    SCORE_BYTES,
    SortedSetValue,
    create_sorted_set,
    decode_score,
    encode_score,
)
from tidelog_node.protocol.arguments import (
    MAX_INT,
    SYNTAX_ERROR,
    Arguments,
    create_arity_error,
)
from tidelog_node.protocol.digits import ZERO, format_int
from tidelog_node.protocol.double import format_double, parse_double
from tidelog_node.protocol.replies import NULL_ARRAY, CommandError, Double, Reply
from tidelog_node.versions import VERSION_2

_ADD_OPTIONS: Final = (b"NX", b"XX", b"GT", b"LT", b"CH", b"INCR")


class AddMembersRequest(TypedRequest):
    """ZADD or ZINCRBY. `options` is a subset of `_ADD_OPTIONS`."""

    def __init__(self, key: bytes, options: list[bytes]) -> None:
        super().__init__()
        self.key = key
        self.options = options
        self.members: list[bytes] = []
        self.scores: list[float] = []


def _is_add_option(argument: bytes) -> bool:
    """The test of the first byte rejects most scores without a copy."""
    return 2 <= len(argument) <= 4 and argument[0] > ZERO + 9 and argument.upper() in _ADD_OPTIONS


def parse_zadd(args: Arguments) -> AddMembersRequest:
    request = AddMembersRequest(
        args.read_bytes(), [b"INCR"] if args.command_name == "zincrby" else []
    )
    options = request.options
    while args.has_more() and _is_add_option(args.peek()):
        option = args.read_keyword()
        if option not in options:
            options.append(option)
    if args.count_remaining() % 2 or not args.has_more():
        raise CommandError(SYNTAX_ERROR)
    if len(options) > 1:
        if b"NX" in options and b"XX" in options:
            raise CommandError(b"ERR XX and NX options at the same time are not compatible")
        if sum([option in options for option in (b"NX", b"GT", b"LT")]) > 1:
            raise CommandError(b"ERR GT, LT, and/or NX options at the same time are not compatible")
    if args.count_remaining() > 2 and b"INCR" in options:
        raise CommandError(b"ERR INCR option supports a single increment-element pair")
    while args.has_more():
        request.scores.append(parse_double(args.read_bytes()))
        request.members.append(args.read_bytes())
    return request


def _get_zadd_access(args: list[bytes]) -> int:
    has_increment = any(argument[:5].upper() == b"INCR" for argument in args[2:-2])
    return READ_WRITE_ACCESS if has_increment else WRITE_ACCESS


@command(
    "ZADD key [NX|XX] [GT|LT] [CH] [INCR] score member [score member ...]",
    "Add members to a sorted set, or update their scores.",
    "sortedset",
    WRITE | DENY_OOM | FAST,
    access=_get_zadd_access,
    parse=parse_zadd,
    since=VERSION_2,
)
def execute_zadd(context: Context, request: AddMembersRequest) -> Reply:
    return _add_members(context, request)


@command(
    "ZINCRBY key step member",
    "Increment the score of a member.",
    "sortedset",
    WRITE | DENY_OOM | FAST,
    access=READ_WRITE_ACCESS,
    parse=parse_zadd,
    since=VERSION_2,
)
def execute_zincrby(context: Context, request: AddMembersRequest) -> Reply:
    return _add_members(context, request)


def _add_members(context: Context, request: AddMembersRequest) -> Reply:
    options = request.options
    is_increment = b"INCR" in options
    value = get_sorted_set(context, request.key)
    if value is None:
        if b"XX" in options:
            return None if is_increment else 0
        value = create_sorted_set(context.keyspace, context.db, request.key)
    added_count = updated_count = 0
    stored_score: bytes | None = None
    for index, member in enumerate(request.members):
        context.preemption.add_work(2)
        old_score = value.get_score(member)
        if (b"XX" if old_score is None else b"NX") in options:
            continue
        number = request.scores[index]
        if is_increment and old_score is not None:
            number += decode_score(old_score)
            if isnan(number):
                raise CommandError(b"ERR resulting score is not a number (NaN)")
        score = encode_score(number)
        if old_score is None:
            value.add_member(member, score)
            added_count += 1
        elif (b"GT" in options and score <= old_score) or (b"LT" in options and score >= old_score):
            continue
        elif score != old_score:
            value.update_score(member, old_score, score)
            updated_count += 1
        stored_score = score
    if added_count:
        context.events.notify_key_changed(context.db, request.key)
    if is_increment:
        return None if stored_score is None else build_score_reply(stored_score)
    return added_count + (updated_count if b"CH" in options else 0)


@command(
    "ZREM key member [member ...]",
    "Remove members, and count those that existed.",
    "sortedset",
    WRITE | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_zrem(context: Context, args: Arguments) -> int:
    value = get_sorted_set(context, args.read_bytes())
    if value is None:
        return 0
    removed_count = 0
    while args.has_more():
        member = args.read_bytes()
        score = value.get_score(member)
        if score is not None:
            rank = value.find_rank(score, member)
            value.remove_range(rank, rank + 1)
            removed_count += 1
    value.delete_if_empty()
    return removed_count


@command(
    "ZCARD key", "Count the members of a sorted set.", "sortedset", READ | FAST, since=VERSION_2
)
def execute_zcard(context: Context, args: Arguments) -> int:
    value = get_sorted_set(context, args.read_bytes())
    return 0 if value is None else int(value.tree.count)


@command(
    "ZSCORE key member", "Return the score of a member.", "sortedset", READ | FAST, since=VERSION_2
)
def execute_zscore(context: Context, args: Arguments) -> Double | None:
    return _look_up_score(get_sorted_set(context, args.read_bytes()), args.read_bytes())


@command(
    "ZMSCORE key member [member ...]",
    "Return the scores of several members.",
    "sortedset",
    READ | FAST,
    since=VERSION_2,
)
def execute_zmscore(context: Context, args: Arguments) -> list[Double | None]:
    value = get_sorted_set(context, args.read_bytes())
    return [_look_up_score(value, args.read_bytes()) for _ in range(args.count_remaining())]


def _look_up_score(value: SortedSetValue | None, member: bytes) -> Double | None:
    score = None if value is None else value.get_score(member)
    return None if score is None else build_score_reply(score)


@command(
    "ZRANK key member [WITHSCORE]",
    "Return the rank of a member, from the lowest score.",
    "sortedset",
    READ | FAST,
    since=VERSION_2,
)
def execute_zrank(context: Context, args: Arguments) -> Reply:
    return _look_up_rank(context, args, is_reversed=False)


@command(
    "ZREVRANK key member [WITHSCORE]",
    "Return the rank of a member, from the highest score.",
    "sortedset",
    READ | FAST,
    since=VERSION_2,
)
def execute_zrevrank(context: Context, args: Arguments) -> Reply:
    return _look_up_rank(context, args, is_reversed=True)


def _look_up_rank(context: Context, args: Arguments, is_reversed: bool) -> Reply:
    key, member = args.read_bytes(), args.read_bytes()
    if args.count_remaining() > 1:
        raise create_arity_error(args.command_name)
    with_score = args.accept_option(b"WITHSCORE")
    args.require_end()
    value = get_sorted_set(context, key)
    score = None if value is None else value.get_score(member)
    if value is None or score is None:
        return NULL_ARRAY if with_score else None
    rank = value.find_rank(score, member)
    if is_reversed:
        rank = value.tree.count - 1 - rank
    return [int(rank), build_score_reply(score)] if with_score else int(rank)


def parse_zrandmember(args: Arguments) -> RandomReadRequest:
    return parse_random_read(args, b"WITHSCORES")


@command(
    "ZRANDMEMBER key [count [WITHSCORES]]",
    "Return random members. A negative count allows repetitions.",
    "sortedset",
    READ | LARGE_REPLY,
    parse=parse_zrandmember,
    since=VERSION_2,
)
def execute_zrandmember(context: Context, request: RandomReadRequest) -> Reply:
    value = get_sorted_set(context, request.key)
    if value is None:
        return [] if request.has_count else None
    random, total_count = context.execution.get_read_random(), int(value.tree.count)
    count = -request.count if request.count < 0 else min(request.count, total_count)
    context.reply_limit.charge_read(min(count * REPLY_ITEM_BYTES, MAX_INT // 2))
    elements: list[bytes] = []
    if request.count >= total_count:
        elements = read_elements(context, value, 0, total_count, is_write=False)
    drawn_ranks: set[int] = set()
    for index in range(count - len(elements)):
        if request.count < 0:
            rank = random.draw_below(total_count)
        else:
            # Floyd's sampling algorithm.
            highest_rank = total_count - count + index
            rank = random.draw_below(highest_rank + 1)
            rank = highest_rank if rank in drawn_ranks else rank
            drawn_ranks.add(rank)
        elements += read_elements(context, value, rank, rank + 1, is_write=False)
    if not request.has_count:
        return elements[0][SCORE_BYTES:]
    return build_elements_reply(context, elements, request.has_values)


@command(
    "ZSCAN key cursor [MATCH pattern] [COUNT count]",
    "List members and their scores incrementally.",
    "sortedset",
    READ | LARGE_REPLY,
    parse=parse_element_scan,
    since=VERSION_2,
)
def execute_zscan(context: Context, request: ElementScanRequest) -> Reply:
    value = get_sorted_set(context, request.key)
    if value is None:
        return [b"0", []]
    request.raise_deferred_error()
    if value.table is None:
        elements = read_elements(context, value, 0, value.tree.count, is_write=False)
        cursor, rows = 0, [(element[SCORE_BYTES:], element) for element in elements]
    else:
        cursor, rows = value.table.scan(request.cursor, request.count)
        rows = [(member, score) for member, score in rows if not value.is_stale(member, score)]
    items: list[bytes] = []
    for member, score in select_matching(context, request.pattern, rows):
        items.append(member)
        items.append(format_double(decode_score(score)))
    return [format_int(cursor), items]


SPECS: Final[list[CommandSpec]] = [
    execute_zadd,
    execute_zincrby,
    execute_zrem,
    execute_zcard,
    execute_zscore,
    execute_zmscore,
    execute_zrank,
    execute_zrevrank,
    execute_zrandmember,
    execute_zscan,
]
