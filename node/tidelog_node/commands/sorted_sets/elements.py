"""Reads and stores the elements of sorted sets for commands, within their limits."""

from tidelog_node.commands.collection_reads import REPLY_ITEM_BYTES
from tidelog_node.commands.context import Context
from tidelog_node.datatypes.element_table import RECORD_OVERHEAD_BYTES
from tidelog_node.datatypes.sorted_set import (
    SCORE_BYTES,
    SortedSetValue,
    create_sorted_set,
    decode_score,
)
from tidelog_node.protocol.double import format_double
from tidelog_node.protocol.replies import Double, Pairs, Reply


def get_sorted_set(context: Context, key: bytes) -> SortedSetValue | None:
    return context.keyspace.get_typed(context.db, key, SortedSetValue)


def build_score_reply(item: bytes) -> Double:
    """Return the score at the start of `item`."""
    return Double(format_double(decode_score(item)))


def read_elements(
    context: Context, value: SortedSetValue, start: int, stop: int, is_write: bool
) -> list[bytes]:
    """Return a range within the reply's limit. An element is its encoded score and its member."""
    elements: list[bytes] = []
    while start < stop:
        for item in value.tree.read_run(start, stop):
            element = value.load_element(item)
            if is_write:
                context.reply_limit.charge_write(2 * REPLY_ITEM_BYTES + len(element))
            else:
                context.reply_limit.charge_read(2 * REPLY_ITEM_BYTES + len(element))
            elements.append(element)
            start += 1
    return elements


def build_flat_reply(context: Context, elements: list[bytes], with_scores: bool) -> list[Reply]:
    """It consumes `elements`, so that a long reply is not in memory twice."""
    items: list[Reply] = []
    if context.needs_reply:
        for index, element in enumerate(elements):
            elements[index] = b""
            context.preemption.add_work()
            items.append(element[SCORE_BYTES:])
            if with_scores:
                items.append(build_score_reply(element))
    return items


def build_elements_reply(context: Context, elements: list[bytes], with_scores: bool) -> Reply:
    items = build_flat_reply(context, elements, with_scores)
    return Pairs(items) if with_scores else items


class CopiedElements:
    """Collects the elements that a command will store, and fails once they exceed the limit."""

    def __init__(self, context: Context) -> None:
        self.elements: list[bytes] = []
        self._context = context
        self._size_bytes = 0

    def reserve(self, member: bytes) -> None:
        """Account for an element that the caller will append to `elements`."""
        self._size_bytes += RECORD_OVERHEAD_BYTES + 2 * len(member)
        budget = self._context.keyspace.copy_budget
        if self._size_bytes > budget.max_bytes:
            budget.charge(self._size_bytes)

    def add_range(self, value: SortedSetValue, start: int, stop: int) -> None:
        while start < stop:
            for item in value.tree.read_run(start, stop):
                self.elements.append(value.load_element(item))
                self.reserve(self.elements[-1])
                start += 1

    def replace_key(self, key: bytes) -> int:
        """Make the elements, which must ascend, the value of `key`, and return their count."""
        context = self._context
        context.keyspace.copy_budget.charge(self._size_bytes)
        context.keyspace.prepare_overwrite(context.db, key, has_new_value=bool(self.elements))
        if self.elements:
            create_sorted_set(context.keyspace, context.db, key).fill(self.elements)
        return len(self.elements)
