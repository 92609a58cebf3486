"""What the commands of hashes and sets share: scans, random samples and the limits of reads."""

from collections.abc import Callable
from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.generic import ScanRequest, parse_cursor, parse_scan_options
from tidelog_node.commands.request import LONG_READ_KEY_COUNT, TypedRequest
from tidelog_node.datatypes.element_map import ElementMap
from tidelog_node.datatypes.element_table import SPARSE_SAMPLE_RATIO, Element, MemberSample
from tidelog_node.datatypes.tree_value import TreeValue
from tidelog_node.keyspace.random_source import RandomSource
from tidelog_node.protocol.arguments import MAX_INT, MIN_INT, Arguments
from tidelog_node.protocol.digits import format_int
from tidelog_node.protocol.glob import Glob
from tidelog_node.protocol.replies import CommandError

# The memory of a string in a reply, excluding its data. It is part of the log format.
REPLY_ITEM_BYTES: Final = 48

# Reading this many bytes takes about as long as reading one element.
_BYTES_PER_ELEMENT: Final = 2048


def estimate_read_cost(context: Context, key: bytes) -> int:
    """Return the cost of reading all of `key`, in elements. It is 0 for another type."""
    value = context.keyspace.get(context.db, key)
    if isinstance(value, TreeValue):
        return value.estimate_read_cost(value.tree.count)
    if not isinstance(value, ElementMap):
        return 0
    return value.count + value.get_size_bytes() // _BYTES_PER_ELEMENT


class WholeReadRequest(TypedRequest):
    """A command that reads every element of `key`, which is a long read if there are many."""

    def __init__(self, key: bytes) -> None:
        super().__init__()
        self.key = key

    def needs_snapshot(self, context: Context) -> bool:
        return estimate_read_cost(context, self.key) > LONG_READ_KEY_COUNT


def parse_whole_read(args: Arguments) -> WholeReadRequest:
    return WholeReadRequest(args.read_bytes())


class ElementScanRequest(ScanRequest):
    """HSCAN, SSCAN or ZSCAN. Redis reports invalid options only if the key exists."""

    def __init__(self, key: bytes, cursor: int) -> None:
        super().__init__(cursor)
        self.key = key


def parse_element_scan(args: Arguments) -> ElementScanRequest:
    request = ElementScanRequest(args.read_bytes(), parse_cursor(args.read_bytes()))
    try:
        parse_scan_options(args, request)
    except CommandError as error:
        request.deferred_error = error.text
    return request


def scan_elements(
    context: Context, request: ElementScanRequest, value: ElementMap | None
) -> tuple[bytes, list[Element]]:
    """Return the next cursor and the matching elements, and charge the reply for their members."""
    if value is None:
        return b"0", []
    request.raise_deferred_error()
    cursor, elements = value.read_page(request.cursor, request.count)
    return format_int(cursor), select_matching(context, request.pattern, elements)


def select_matching(context: Context, pattern: bytes, elements: list[Element]) -> list[Element]:
    """Return the elements whose members match `pattern`, and charge the reply for the members."""
    if pattern != b"*":
        glob = Glob(pattern)
        context.preemption.add_work(len(pattern))
        elements = [element for element in elements if glob.matches(element[0], context.preemption)]
    for member, _ in elements:
        context.reply_limit.charge_read(REPLY_ITEM_BYTES + len(member))
    return elements


class RandomReadRequest(TypedRequest):
    """HRANDFIELD, SRANDMEMBER or ZRANDMEMBER. A negative `count` allows repetitions."""

    def __init__(self, key: bytes) -> None:
        super().__init__()
        self.key = key
        self.has_count = False
        self.count = 1
        self.has_values = False

    def needs_snapshot(self, context: Context) -> bool:
        cost = abs(self.count) * SPARSE_SAMPLE_RATIO
        if cost <= LONG_READ_KEY_COUNT:
            return False
        whole_cost = estimate_read_cost(context, self.key)
        return max(whole_cost, -self.count) > LONG_READ_KEY_COUNT


def parse_random_read(args: Arguments, values_option: bytes | None) -> RandomReadRequest:
    """Parse `key [count [values_option]]`."""
    request = RandomReadRequest(args.read_bytes())
    if args.has_more():
        request.has_count = True
        request.count = args.read_int()
        if request.count == MIN_INT:
            raise CommandError(
                b"ERR value is out of range, value must between %d and %d" % (-MAX_INT, MAX_INT)
            )
        request.has_values = values_option is not None and args.accept_option(values_option)
        args.require_end()
        if request.has_values and abs(request.count) > MAX_INT // 2:
            raise CommandError(b"ERR value is out of range")
    return request


def read_random_members(context: Context, value: ElementMap | None, count: int) -> list[bytes]:
    """Return the members that a `RandomReadRequest` with `count` selects."""
    if value is None:
        return []
    random, reply_limit = context.execution.get_read_random(), context.reply_limit
    if count >= 0:
        return sample_members(value, random, count, reply_limit.charge_read)
    draw_count = -count
    reply_limit.charge_read(min(draw_count * REPLY_ITEM_BYTES, MAX_INT // 2))
    table = value.table
    is_sparse = draw_count * SPARSE_SAMPLE_RATIO <= value.count == value.get_length()
    candidates: list[bytes] = []
    if table is None or not is_sparse:
        table = None
        candidate_count = draw_count * SPARSE_SAMPLE_RATIO
        candidates = sample_members(value, random, candidate_count, reply_limit.charge_read)
        if not candidates:
            return []
    members: list[bytes] = []
    for _ in range(draw_count):
        context.preemption.add_work()
        if table is None:
            members.append(candidates[random.draw_below(len(candidates))])
        else:
            members.append(table.pick_member(random))
        reply_limit.charge_read(len(members[-1]))
    return members


def sample_members(
    value: ElementMap, random: RandomSource, count: int, charge_reply: Callable[[int], None]
) -> list[bytes]:
    """Return `count` distinct random members, or all of them if there are no more than that."""
    table = value.table
    members: list[bytes] = []
    if table is None:
        members = [member for member, _ in value.read_page(0)[1]]
    else:
        expired_count = value.count - value.get_length()
        sample = MemberSample(table, random, min(count + expired_count, value.count), value.count)
        while batch := sample.read_batch():
            for member in batch:
                if not expired_count or value.has_member(member):
                    charge_reply(REPLY_ITEM_BYTES + len(member))
                    members.append(member)
    if count < len(members):
        members = [members[index] for index in random.draw_distinct(len(members), count)]
    if table is None:
        charge_reply(sum(REPLY_ITEM_BYTES + len(member) for member in members))
    return members
