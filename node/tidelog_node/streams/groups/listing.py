"""Rows of pending entries, as XPENDING and XINFO STREAM FULL list them."""

from tidelog_node.format_constants import OWNER_MASK_BITS
from tidelog_node.protocol.entry_id import MAX_ID
from tidelog_node.protocol.replies import IdRows
from tidelog_node.streams.groups.consumers import Consumer
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.pending_filters import PendingFilter
from tidelog_node.streams.groups.pending_tree_nodes import get_owner_bit
from tidelog_node.streams.pending_range import NO_OWNER, PendingRange


def list_pending(
    group: ConsumerGroup, range_filter: PendingFilter, max_count: int, shows_idle: bool
) -> IdRows:
    """Return rows of ID, owner, delivery time (idle time if `shows_idle`) and delivery count."""
    rows = IdRows()
    if max_count <= 0:
        return rows
    previous_range: PendingRange | None = None
    columns: list[bytes | int] = []
    for pending_range in group.pending.scan(range_filter):
        # Ranges of one delivery share a list, which halves the memory of a long reply.
        if previous_range is None or not _is_same_delivery(pending_range, previous_range):
            previous_range, columns = (
                pending_range,
                _build_delivery_columns(group, pending_range, shows_idle),
            )
        rows.add_range(
            pending_range.first_id,
            min(pending_range.get_entry_count(), max_count - rows.count),
            columns,
        )
        if rows.count == max_count:
            break
    return rows


def list_pending_by_owner(
    group: ConsumerGroup, consumers: list[Consumer], max_count: int
) -> dict[int, IdRows]:
    """Return each consumer's first `max_count` rows of ID, delivery time and delivery count.

    One scan serves all consumers. It skips nodes whose owners already have all their rows.
    """
    rows_by_owner: dict[int, IdRows] = {}
    remaining_by_owner: dict[int, int] = {}
    unfinished_by_bit: dict[int, int] = {}
    for consumer in consumers:
        group.preemption.add_work()
        rows_by_owner[consumer.consumer_id] = IdRows()
        if consumer.pending_count:
            remaining_by_owner[consumer.consumer_id] = min(consumer.pending_count, max_count)
            bit = consumer.consumer_id % OWNER_MASK_BITS
            unfinished_by_bit[bit] = unfinished_by_bit.get(bit, 0) + 1
    range_filter = PendingFilter(0, MAX_ID)
    range_filter.owner_mask = sum([get_owner_bit(bit) for bit in unfinished_by_bit])
    for pending_range in group.pending.scan(range_filter):
        owner = int(pending_range.owner)
        count = min(pending_range.get_entry_count(), remaining_by_owner.get(owner, 0))
        if count == 0:
            continue
        unix_ms = group.clock.to_unix_ms(int(pending_range.time_ms))
        rows_by_owner[owner].add_range(
            pending_range.first_id, count, [unix_ms, int(pending_range.delivery_count)]
        )
        remaining_by_owner[owner] -= count
        if remaining_by_owner[owner] == 0:
            unfinished_by_bit[owner % OWNER_MASK_BITS] -= 1
            if unfinished_by_bit[owner % OWNER_MASK_BITS] == 0:
                range_filter.owner_mask ^= get_owner_bit(owner)
    return rows_by_owner


def _is_same_delivery(pending_range: PendingRange, other: PendingRange) -> bool:
    return (
        pending_range.owner == other.owner
        and pending_range.time_ms == other.time_ms
        and pending_range.delivery_count == other.delivery_count
    )


def _build_delivery_columns(
    group: ConsumerGroup, pending_range: PendingRange, shows_idle: bool
) -> list[bytes | int]:
    if pending_range.owner == NO_OWNER:
        return [b"", -1 if shows_idle else 0, int(pending_range.delivery_count)]
    log_ms = int(pending_range.time_ms)
    time_ms = group.execution.now_ms - log_ms if shows_idle else group.clock.to_unix_ms(log_ms)
    return [
        group.consumers.get_by_id(pending_range.owner).name,
        time_ms,
        int(pending_range.delivery_count),
    ]
