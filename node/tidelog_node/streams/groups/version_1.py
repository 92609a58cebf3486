"""What group commands need only to apply the log entries of cluster version 1.

A node of that version could not suspend a command. It stopped XAUTOCLAIM early, and logged an
XREADGROUP with no COUNT as a series of chunks. No node proposes a chunk now, so a chunk needs no
reply, but it must stop at the same entry as it did on the node that proposed it.
"""

from typing import Final

from tidelog_node.format_constants import (
    V1_CONTINUATION_BUDGET,
    V1_FIRST_CHUNK_BUDGET,
    V1_FULL_BATCH_COST,
    V1_NEW_RANGE_COST,
    V1_PENDING_RANGE_COST,
)
from tidelog_node.protocol.entry_id import ID_BYTES, unpack_id
from tidelog_node.streams.groups.consumers import Consumer
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.pending_filters import PendingFilter
from tidelog_node.streams.pending_range import FATAL

# These replace the command's name in the log, so no client can send them.
_FIRST_CHUNK_NAME: Final = b""
_CONTINUATION_PREFIX: Final = b"+"


class ReadChunk:
    """One log entry of a chunked XREADGROUP, and its remaining budget."""

    def __init__(self, command_name: bytes) -> None:
        self.is_continuation = command_name != _FIRST_CHUNK_NAME
        self._command_name = command_name
        self._remaining_cost = (
            V1_CONTINUATION_BUDGET if self.is_continuation else V1_FIRST_CHUNK_BUDGET
        )

    def can_continue(self, group: ConsumerGroup) -> bool:
        """Whether `group` is still within the range of IDs that this continuation names."""
        start_id = unpack_id(self._command_name, 1)
        return start_id <= group.last_id < unpack_id(self._command_name, 1 + ID_BYTES)

    def is_exhausted(self) -> bool:
        return self._remaining_cost <= 0

    def charge_pending_range(self, deleted_count: int) -> None:
        self._remaining_cost -= V1_PENDING_RANGE_COST + deleted_count

    def charge_new_ranges(self, range_count: int, may_overlap: bool, is_full_batch: bool) -> None:
        range_cost = V1_NEW_RANGE_COST + (V1_PENDING_RANGE_COST if may_overlap else 0)
        self._remaining_cost -= range_count * range_cost + (
            V1_FULL_BATCH_COST if is_full_batch else 0
        )


def parse_chunk(command_name: bytes) -> ReadChunk | None:
    """Return None if `command_name` is that of a whole XREADGROUP."""
    is_chunk = command_name == _FIRST_CHUNK_NAME or command_name.startswith(_CONTINUATION_PREFIX)
    return ReadChunk(command_name) if is_chunk else None


def repeat_history_read(
    group: ConsumerGroup,
    consumer: Consumer,
    low_id: int,
    high_id: int,
    previous_delivery_sequence: int,
    repeat_count: int,
) -> int:
    """Apply up to `repeat_count` repeats of a history read in one pass, and return how many.

    Version 1 let XREADGROUP repeat a key any number of times. The preceding read covered `low_id`
    to `high_id`, and the ranges that it delivered have sequences above
    `previous_delivery_sequence`. A repeat only increases their delivery counts and sequences,
    unless it dead-letters an entry or copies a redriven body.
    """
    if low_id <= high_id and group.has_stored_body(low_id, high_id):
        return 0
    delivered_ranges = [
        pending_range
        for pending_range in group.pending.scan(
            PendingFilter(low_id, high_id, consumer.consumer_id)
        )
        if pending_range.delivery_sequence > previous_delivery_sequence
    ]
    if not delivered_ranges:
        return repeat_count
    rules = group.get_rules()
    if rules.dead_letter_key is not None:
        highest_delivery_count = max(
            [int(pending_range.delivery_count) for pending_range in delivered_ranges]
        )
        repeat_count = min(repeat_count, int(rules.max_delivery_count) - 1 - highest_delivery_count)
    if repeat_count <= 0:
        return 0
    group.last_delivery_sequence += (repeat_count - 1) * len(delivered_ranges)
    for pending_range in delivered_ranges:
        delivery_count = min(int(pending_range.delivery_count) + repeat_count, FATAL)
        group.update_pending(
            pending_range, consumer.consumer_id, group.execution.now_ms, delivery_count
        )
    return repeat_count
