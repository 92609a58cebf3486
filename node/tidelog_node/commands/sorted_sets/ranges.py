"""The commands on a range of a sorted set: by rank, by score or by member."""

from typing import Final, final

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
    LONG_READ_KEY_COUNT,
    CommandSpec,
    TypedRequest,
)
from tidelog_node.commands.sorted_sets.elements import (
    CopiedElements,
    build_elements_reply,
    get_sorted_set,
    read_elements,
)
from tidelog_node.datatypes.sorted_set import (
    SortedSetValue,
)
from tidelog_node.datatypes.tree_value import resolve_rank_range
from tidelog_node.protocol.arguments import (
    SYNTAX_ERROR,
    Arguments,
    parse_int,
)
from tidelog_node.protocol.double import parse_double
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.versions import VERSION_2

_BY_RANK: Final = 0
_BY_SCORE: Final = 1
_BY_LEX: Final = 2
_INVALID_SCORE_BOUND: Final = b"ERR min or max is not a float"


@final
class RangeBound:
    """One end of a range of scores or of members."""

    def __init__(self, text: bytes, kind: int) -> None:
        self._is_exclusive = text.startswith(b"(")
        self._text = text
        self._score: float | None = None
        if kind == _BY_SCORE:
            number = text[1:] if self._is_exclusive else text
            self._score = (
                parse_double(number.lstrip(), _INVALID_SCORE_BOUND, True) if number else 0.0
            )
        elif text not in (b"-", b"+") and not (self._is_exclusive or text.startswith(b"[")):
            raise CommandError(b"ERR min or max not valid string range item")

    def find_rank(self, value: SortedSetValue, is_upper: bool) -> int:
        """Return the start of the range, or with `is_upper` its stop."""
        includes_equal = is_upper != self._is_exclusive
        if self._score is not None:
            return int(value.count_below_score(self._score, includes_equal))
        if self._text in (b"-", b"+"):
            return 0 if self._text == b"-" else int(value.tree.count)
        member = self._text[1:] + (b"\0" if includes_equal else b"")
        return int(value.count_below_member(member))


class SortedRangeRequest(TypedRequest):
    """A command on a range. Without `bounds`, it is from index `first` to index `last`."""

    def __init__(self, key: bytes) -> None:
        super().__init__()
        self.key = key
        self.destination = b""
        self.first = 0
        self.last = 0
        self.bounds: list[RangeBound] = []
        self.is_reversed = False
        self.with_scores = False
        self.offset = 0
        self.limit = -1

    def set_range(self, kind: int, first: bytes, last: bytes) -> None:
        if kind == _BY_RANK:
            self.first, self.last = parse_int(first), parse_int(last)
        else:
            self.bounds = [RangeBound(first, kind), RangeBound(last, kind)]
            if self.is_reversed:
                self.bounds.reverse()

    def resolve_ranks(self, value: SortedSetValue) -> tuple[int, int]:
        """Return the selected ranks in ascending order, as a start and a stop."""
        total_count = int(value.tree.count)
        if not self.bounds:
            start, stop = resolve_rank_range(self.first, self.last, total_count)
            return (total_count - stop, total_count - start) if self.is_reversed else (start, stop)
        start, stop = self.bounds[0].find_rank(value, False), self.bounds[1].find_rank(value, True)
        count = stop - start - self.offset
        if count <= 0 or self.offset < 0:
            return 0, 0
        count = count if self.limit < 0 else min(count, self.limit)
        start = stop - self.offset - count if self.is_reversed else start + self.offset
        return start, start + count

    def needs_snapshot(self, context: Context) -> bool:
        if not self.spec.has_flag(LARGE_REPLY):
            return False
        value = context.keyspace.get(self.db, self.key)
        if not isinstance(value, SortedSetValue):
            return False
        if value.estimate_read_cost(value.tree.count) <= LONG_READ_KEY_COUNT:
            return False
        start, stop = self.resolve_ranks(value)
        return value.estimate_read_cost(stop - start) > LONG_READ_KEY_COUNT


def _get_range_kind(command_name: str) -> int:
    if "lex" in command_name:
        return _BY_LEX
    return _BY_SCORE if command_name.endswith(("score", "count")) else _BY_RANK


def parse_fixed_range(args: Arguments) -> SortedRangeRequest:
    request = SortedRangeRequest(args.read_bytes())
    request.set_range(_get_range_kind(args.command_name), args.read_bytes(), args.read_bytes())
    return request


def parse_zrange(args: Arguments) -> SortedRangeRequest:
    name = args.command_name
    is_store = name == "zrangestore"
    destination = args.read_bytes() if is_store else b""
    request = SortedRangeRequest(args.read_bytes())
    request.destination = destination
    request.is_reversed = name.startswith("zrev")
    first, last = args.read_bytes(), args.read_bytes()
    kind, is_general = _get_range_kind(name), is_store or name == "zrange"
    while args.has_more():
        if not is_store and args.accept_option(b"WITHSCORES"):
            request.with_scores = True
        elif args.accept_option(b"LIMIT", 2):
            request.offset, request.limit = args.read_int(), args.read_int()
        elif is_general and not request.is_reversed and args.accept_option(b"REV"):
            request.is_reversed = True
        elif is_general and kind == _BY_RANK and args.accept_option(b"BYSCORE"):
            kind = _BY_SCORE
        elif is_general and kind == _BY_RANK and args.accept_option(b"BYLEX"):
            kind = _BY_LEX
        else:
            raise CommandError(SYNTAX_ERROR)
    if request.limit != -1 and kind == _BY_RANK:
        raise CommandError(
            b"ERR syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX"
        )
    if request.with_scores and kind == _BY_LEX:
        raise CommandError(b"ERR syntax error, WITHSCORES not supported in combination with BYLEX")
    request.set_range(kind, first, last)
    return request


@command(
    "ZRANGE key first last [BYSCORE|BYLEX] [REV] [LIMIT offset count] [WITHSCORES]",
    "Return a range of members, by rank, by score or in byte order.",
    "sortedset",
    READ | LARGE_REPLY,
    parse=parse_zrange,
    since=VERSION_2,
)
def execute_zrange(context: Context, request: SortedRangeRequest) -> Reply:
    return _read_range(context, request)


@command(
    "ZREVRANGE key first last [WITHSCORES]",
    "The same as ZRANGE with REV.",
    "sortedset",
    READ | LARGE_REPLY,
    parse=parse_zrange,
    since=VERSION_2,
)
def execute_zrevrange(context: Context, request: SortedRangeRequest) -> Reply:
    return _read_range(context, request)


@command(
    "ZRANGEBYSCORE key min max [WITHSCORES] [LIMIT offset count]",
    "The same as ZRANGE with BYSCORE.",
    "sortedset",
    READ | LARGE_REPLY,
    parse=parse_zrange,
    since=VERSION_2,
)
def execute_zrangebyscore(context: Context, request: SortedRangeRequest) -> Reply:
    return _read_range(context, request)


@command(
    "ZREVRANGEBYSCORE key max min [WITHSCORES] [LIMIT offset count]",
    "The same as ZRANGE with BYSCORE REV.",
    "sortedset",
    READ | LARGE_REPLY,
    parse=parse_zrange,
    since=VERSION_2,
)
def execute_zrevrangebyscore(context: Context, request: SortedRangeRequest) -> Reply:
    return _read_range(context, request)


@command(
    "ZRANGEBYLEX key min-member max-member [LIMIT offset count]",
    "The same as ZRANGE with BYLEX.",
    "sortedset",
    READ | LARGE_REPLY,
    parse=parse_zrange,
    since=VERSION_2,
)
def execute_zrangebylex(context: Context, request: SortedRangeRequest) -> Reply:
    return _read_range(context, request)


@command(
    "ZREVRANGEBYLEX key max-member min-member [LIMIT offset count]",
    "The same as ZRANGE with BYLEX REV.",
    "sortedset",
    READ | LARGE_REPLY,
    parse=parse_zrange,
    since=VERSION_2,
)
def execute_zrevrangebylex(context: Context, request: SortedRangeRequest) -> Reply:
    return _read_range(context, request)


def _read_range(context: Context, request: SortedRangeRequest) -> Reply:
    value = get_sorted_set(context, request.key)
    if value is None:
        return []
    start, stop = request.resolve_ranks(value)
    elements = read_elements(context, value, start, stop, is_write=False)
    if request.is_reversed:
        elements.reverse()
    return build_elements_reply(context, elements, request.with_scores)


@command(
    "ZRANGESTORE destkey key first last [BYSCORE|BYLEX] [REV] [LIMIT offset count]",
    "Store a range as a new sorted set.",
    "sortedset",
    WRITE | DENY_OOM,
    access=READ_WRITE_ACCESS,
    parse=parse_zrange,
    since=VERSION_2,
)
def execute_zrangestore(context: Context, request: SortedRangeRequest) -> int:
    value = get_sorted_set(context, request.key)
    result = CopiedElements(context)
    if value is not None:
        start, stop = request.resolve_ranks(value)
        result.add_range(value, start, stop)
    return result.replace_key(request.destination)


@command(
    "ZCOUNT key min max",
    "Count the members within a range of scores.",
    "sortedset",
    READ | FAST,
    parse=parse_fixed_range,
    since=VERSION_2,
)
def execute_zcount(context: Context, request: SortedRangeRequest) -> int:
    return _count_range(context, request)


@command(
    "ZLEXCOUNT key min-member max-member",
    "Count the members within a range, in byte order.",
    "sortedset",
    READ | FAST,
    parse=parse_fixed_range,
    since=VERSION_2,
)
def execute_zlexcount(context: Context, request: SortedRangeRequest) -> int:
    return _count_range(context, request)


def _count_range(context: Context, request: SortedRangeRequest) -> int:
    value = get_sorted_set(context, request.key)
    if value is None:
        return 0
    start, stop = request.resolve_ranks(value)
    return stop - start


@command(
    "ZREMRANGEBYRANK key first last",
    "Remove the members within a range of ranks.",
    "sortedset",
    WRITE,
    access=WRITE_ACCESS,
    parse=parse_fixed_range,
    since=VERSION_2,
)
def execute_zremrangebyrank(context: Context, request: SortedRangeRequest) -> int:
    return _remove_range(context, request)


@command(
    "ZREMRANGEBYSCORE key min max",
    "Remove the members within a range of scores.",
    "sortedset",
    WRITE,
    access=WRITE_ACCESS,
    parse=parse_fixed_range,
    since=VERSION_2,
)
def execute_zremrangebyscore(context: Context, request: SortedRangeRequest) -> int:
    return _remove_range(context, request)


@command(
    "ZREMRANGEBYLEX key min-member max-member",
    "Remove the members within a range, in byte order.",
    "sortedset",
    WRITE,
    access=WRITE_ACCESS,
    parse=parse_fixed_range,
    since=VERSION_2,
)
def execute_zremrangebylex(context: Context, request: SortedRangeRequest) -> int:
    return _remove_range(context, request)


def _remove_range(context: Context, request: SortedRangeRequest) -> int:
    value = get_sorted_set(context, request.key)
    if value is None:
        return 0
    start, stop = request.resolve_ranks(value)
    removed_count = stop - start
    if removed_count == int(value.tree.count):
        context.keyspace.destroy_value(value)
    else:
        value.charge_removal(removed_count)
        value.remove_range(start, stop)
    return removed_count


SPECS: Final[list[CommandSpec]] = [
    execute_zrange,
    execute_zrevrange,
    execute_zrangebyscore,
    execute_zrevrangebyscore,
    execute_zrangebylex,
    execute_zrevrangebylex,
    execute_zrangestore,
    execute_zcount,
    execute_zlexcount,
    execute_zremrangebyrank,
    execute_zremrangebyscore,
    execute_zremrangebylex,
]
