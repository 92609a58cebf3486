"""What the pops of lists and sorted sets share: their request, and the parsing of their options."""

from math import ceil
from typing import Final

from tidelog_node.commands.blocking import LIST_WAIT_QUEUE, BlockingPop
from tidelog_node.commands.context import Context
from tidelog_node.commands.request import NEVER_BLOCKS
from tidelog_node.datatypes.list_value import ListValue
from tidelog_node.datatypes.sorted_set import SortedSetValue
from tidelog_node.datatypes.tree_value import TreeValue
from tidelog_node.protocol.arguments import MAX_TIMEOUT_MS, SYNTAX_ERROR, Arguments
from tidelog_node.protocol.double import parse_double
from tidelog_node.protocol.replies import CommandError

NEGATIVE_COUNT: Final = b"ERR value is out of range, must be positive"
# The keys of `key [key ...] timeout`.
KEYS_BEFORE_TIMEOUT: Final = (1, -2, 1)

_INVALID_TIMEOUT: Final = b"ERR timeout is not a float or out of range"


class PopRequest(BlockingPop):
    """A pop from the first or the last end of the first non-empty key."""

    def __init__(
        self, wait_queue_id: int, keys: list[bytes], is_first: bool, count: int, block_ms: int
    ) -> None:
        super().__init__(wait_queue_id, keys, count, block_ms)
        self.is_first = is_first

    def count_deliverable(self, context: Context, key: bytes, limit: int) -> int:
        value = context.keyspace.get(context.db, key)
        if not isinstance(value, TreeValue):
            return 0
        is_list = isinstance(value, ListValue)
        is_own_type = is_list == (self.wait_queue_id == LIST_WAIT_QUEUE)
        return min(int(value.tree.count), limit) if is_own_type else 0

    def find_source(self, context: Context) -> TreeValue | None:
        """Return the value of the first key that exists. Raise WRONGTYPE for another type."""
        keyspace = context.keyspace
        for key in self.wait_keys:
            context.preemption.add_work()
            value: TreeValue | None
            if self.wait_queue_id == LIST_WAIT_QUEUE:
                value = keyspace.get_typed(context.db, key, ListValue)
            else:
                value = keyspace.get_typed(context.db, key, SortedSetValue)
            if value is not None:
                return value
        return None


def get_end_range(value: TreeValue, is_first: bool, max_count: int) -> tuple[int, int]:
    """Return the ranks of the first or last `max_count` elements, as a start and a stop."""
    total_count = int(value.tree.count)
    count = min(max_count, total_count)
    return (0, count) if is_first else (total_count - count, total_count)


def parse_timeout_seconds(text: bytes) -> int:
    """Return a timeout in milliseconds, rounded up."""
    timeout_ms = parse_double(text, _INVALID_TIMEOUT) * 1000
    if timeout_ms > MAX_TIMEOUT_MS:
        raise CommandError(b"ERR timeout is out of range")
    if timeout_ms <= -1:
        raise CommandError(b"ERR timeout is negative")
    return ceil(timeout_ms)


def read_end(args: Arguments, first_name: bytes, last_name: bytes) -> bool:
    """Read the name of an end, and return True for the first."""
    name = args.read_keyword()
    if name not in (first_name, last_name):
        raise CommandError(SYNTAX_ERROR)
    return name == first_name


def parse_blocking_pop(args: Arguments, wait_queue_id: int, is_first: bool) -> PopRequest:
    """Parse `key [key ...] timeout`."""
    keys = args.read_list(args.count_remaining() - 1)
    return PopRequest(wait_queue_id, keys, is_first, 1, parse_timeout_seconds(args.read_bytes()))


def parse_multi_pop(
    args: Arguments, wait_queue_id: int, first_name: bytes, last_name: bytes
) -> PopRequest:
    """Parse `[timeout] numkeys key [key ...] end [COUNT count]`."""
    timeout = args.read_bytes() if args.command_name.startswith("b") else None
    keys = _read_counted_keys(args)
    is_first = read_end(args, first_name, last_name)
    count = 1
    if args.accept_option(b"COUNT", 1):
        count = args.read_int_at_least(1, b"ERR count should be greater than 0")
    args.require_end()
    block_ms = NEVER_BLOCKS if timeout is None else parse_timeout_seconds(timeout)
    return PopRequest(wait_queue_id, keys, is_first, count, block_ms)


def find_multi_pop_keys(args: list[bytes]) -> list[bytes]:
    return _read_counted_keys(Arguments(args, 2 if args[0][:1] in b"bB" else 1))


def _read_counted_keys(args: Arguments) -> list[bytes]:
    return args.read_list(args.read_int_at_least(1, b"ERR numkeys should be greater than 0"))
