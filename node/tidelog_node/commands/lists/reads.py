"""The commands that read a list."""

from typing import Final

from tidelog_node.commands.collection_reads import (
    REPLY_ITEM_BYTES,
)
from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import FAST, LARGE_REPLY, READ
from tidelog_node.commands.pop_options import get_end_range
from tidelog_node.commands.request import LONG_READ_KEY_COUNT, CommandSpec, TypedRequest
from tidelog_node.datatypes.list_value import (
    ListValue,
    encode_item_prefix,
    get_element_size,
)
from tidelog_node.datatypes.tree_value import resolve_rank_range
from tidelog_node.protocol.arguments import (
    MAX_INT,
    MIN_INT,
    SYNTAX_ERROR,
    Arguments,
)
from tidelog_node.protocol.replies import CommandError
from tidelog_node.versions import VERSION_2

_SEARCH_BATCH_SIZE: Final = 256


def get_list(context: Context, key: bytes) -> ListValue | None:
    return context.keyspace.get_typed(context.db, key, ListValue)


def read_elements(
    context: Context, value: ListValue, start: int, stop: int, is_write: bool
) -> list[bytes]:
    """Return a range for a reply, within its limit. It is empty if the reply is not needed."""
    elements: list[bytes] = []
    while start < stop:
        items = value.tree.read_run(start, stop)
        start += len(items)
        size_bytes = 0
        for item in items:
            size_bytes += REPLY_ITEM_BYTES + get_element_size(item)
        if is_write:
            context.reply_limit.charge_write(size_bytes)
        else:
            context.reply_limit.charge_read(size_bytes)
        if context.needs_reply:
            for item in items:
                elements.append(value.load_element(item))
    return elements


class ElementSearch:
    """Finds the ranks that hold `element`, among the first or last `max_length` elements."""

    def __init__(
        self, value: ListValue, element: bytes, is_reversed: bool, max_length: int
    ) -> None:
        self._value = value
        self._element = element
        self._item_prefix = encode_item_prefix(element)
        self._is_reversed = is_reversed
        self._start, self._stop = get_end_range(value, not is_reversed, max_length)

    def find_next_ranks(self) -> list[int]:
        """Return the next matches in the order of the search, or an empty list at its end."""
        ranks: list[int] = []
        while not ranks and self._start < self._stop:
            if self._is_reversed:
                start, stop = max(self._start, self._stop - _SEARCH_BATCH_SIZE), self._stop
                self._stop = start
            else:
                start, stop = self._start, min(self._stop, self._start + _SEARCH_BATCH_SIZE)
                self._start = stop
            ranks = self._value.find_ranks(self._element, self._item_prefix, start, stop)
        return ranks[::-1] if self._is_reversed else ranks

    def count_matches(self, max_count: int) -> int:
        """Count the remaining matches, up to `max_count`."""
        count = 0
        while count < max_count and (ranks := self.find_next_ranks()):
            count += len(ranks)
        return min(count, max_count)

    def skip_removed(self, removed_count: int) -> None:
        """Continue correctly after the caller has removed some of the last matches."""
        if not self._is_reversed:
            self._start -= removed_count
            self._stop -= removed_count


def resolve_index(value: ListValue, index: int) -> int | None:
    """Return the rank of `index`, which may be negative, or None if it is out of range."""
    count = int(value.tree.count)
    return index % count if -count <= index < count else None


@command("LLEN key", "Return the length of a list.", "list", READ | FAST, since=VERSION_2)
def execute_llen(context: Context, args: Arguments) -> int:
    value = get_list(context, args.read_bytes())
    return 0 if value is None else int(value.tree.count)


@command(
    "LINDEX key index",
    "Return one element. A negative index counts from the end.",
    "list",
    READ | LARGE_REPLY,
    since=VERSION_2,
)
def execute_lindex(context: Context, args: Arguments) -> bytes | None:
    value = get_list(context, args.read_bytes())
    rank = None if value is None else resolve_index(value, args.read_int())
    if value is None or rank is None:
        return None
    return read_elements(context, value, rank, rank + 1, is_write=False)[0]


class ListRangeRequest(TypedRequest):
    """LRANGE or LTRIM."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.key = args.read_bytes()
        self.first = args.read_int()
        self.last = args.read_int()

    def needs_snapshot(self, context: Context) -> bool:
        value = context.keyspace.get(self.db, self.key)
        if self.is_write or not isinstance(value, ListValue):
            return False
        start, stop = resolve_rank_range(self.first, self.last, value.tree.count)
        return value.estimate_read_cost(stop - start) > LONG_READ_KEY_COUNT


@command(
    "LRANGE key first last",
    "Return the elements between two indexes, inclusive.",
    "list",
    READ | LARGE_REPLY,
    parse=ListRangeRequest,
    since=VERSION_2,
)
def execute_lrange(context: Context, request: ListRangeRequest) -> list[bytes]:
    value = get_list(context, request.key)
    if value is None:
        return []
    start, stop = resolve_rank_range(request.first, request.last, value.tree.count)
    return read_elements(context, value, start, stop, is_write=False)


class PositionRequest(TypedRequest):
    """LPOS. `count` is None without COUNT."""

    def __init__(self, key: bytes, element: bytes) -> None:
        super().__init__()
        self.key = key
        self.element = element
        self.rank = 1
        self.count: int | None = None
        self.max_length = MAX_INT

    def needs_snapshot(self, context: Context) -> bool:
        value = context.keyspace.get(self.db, self.key)
        if not isinstance(value, ListValue):
            return False
        # Comparing an element is much faster than returning it.
        return min(int(value.tree.count), self.max_length) > 20 * LONG_READ_KEY_COUNT


def parse_lpos(args: Arguments) -> PositionRequest:
    request = PositionRequest(args.read_bytes(), args.read_bytes())
    while args.has_more():
        if args.accept_option(b"RANK", 1):
            request.rank = args.read_int()
            if request.rank == MIN_INT:
                raise CommandError(
                    b"ERR value is out of range, value must between %d and %d" % (-MAX_INT, MAX_INT)
                )
            if request.rank == 0:
                raise CommandError(
                    b"ERR RANK can't be zero: use 1 to start from the first match, 2 from the "
                    b"second ... or use negative to start from the end of the list"
                )
        elif args.accept_option(b"COUNT", 1):
            request.count = args.read_int_at_least(0, b"ERR COUNT can't be negative") or MAX_INT
        elif args.accept_option(b"MAXLEN", 1):
            max_length = args.read_int_at_least(0, b"ERR MAXLEN can't be negative")
            request.max_length = max_length or MAX_INT
        else:
            raise CommandError(SYNTAX_ERROR)
    return request


@command(
    "LPOS key element [RANK rank] [COUNT count] [MAXLEN n]",
    "Return the indexes at which an element occurs.",
    "list",
    READ | LARGE_REPLY,
    parse=parse_lpos,
    since=VERSION_2,
)
def execute_lpos(context: Context, request: PositionRequest) -> list[int] | int | None:
    value = get_list(context, request.key)
    ranks: list[int] = []
    if value is not None:
        search = ElementSearch(value, request.element, request.rank < 0, request.max_length)
        skipped_count, max_count = abs(request.rank) - 1, request.count or 1
        while len(ranks) < max_count and (matches := search.find_next_ranks()):
            new_ranks = matches[skipped_count:][: max_count - len(ranks)]
            context.reply_limit.charge_read(REPLY_ITEM_BYTES * len(new_ranks))
            ranks += new_ranks
            skipped_count = max(0, skipped_count - len(matches))
    if request.count is None:
        return ranks[0] if ranks else None
    return ranks


SPECS: Final[list[CommandSpec]] = [execute_llen, execute_lindex, execute_lrange, execute_lpos]
