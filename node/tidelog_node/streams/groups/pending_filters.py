"""The criteria by which a search or a removal selects ranges and nodes of a pending list."""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from tidelog_node.protocol.entry_interval import create_interval
from tidelog_node.streams.groups.pending_tree_nodes import (
    PendingNode,
    get_owner_bit,
)
from tidelog_node.streams.pending_range import NEVER, PendingRange

ANY_OWNER: Final = -1
_ALL_OWNERS_MASK: Final = -1


@final
@mypyc_attr(free_list_len=1)
class PendingFilter:
    """Selects the ranges from `low_id` to `high_id` delivered to `owner` by `latest_ms`."""

    def __init__(
        self, low_id: int, high_id: int, owner: int = ANY_OWNER, latest_ms: i64 = NEVER
    ) -> None:
        self.is_empty = low_id > high_id
        self.bounds = create_interval(0, 0) if self.is_empty else create_interval(low_id, high_id)
        self.owner = owner
        self.latest_ms = latest_ms
        # Nodes with none of these owner bits are skipped. It may be narrowed during a scan.
        self.owner_mask = _ALL_OWNERS_MASK if owner == ANY_OWNER else get_owner_bit(owner)

    def matches_range(self, pending_range: PendingRange) -> bool:
        return pending_range.time_ms <= self.latest_ms and (
            self.owner == ANY_OWNER or pending_range.owner == self.owner
        )

    def may_match_node(self, node: PendingNode) -> bool:
        """Return False if the summary of `node` proves that none of its ranges matches."""
        if self.owner_mask == _ALL_OWNERS_MASK and self.latest_ms == NEVER:
            return True
        node.summarize()
        if not node.owner_mask & self.owner_mask:
            return False
        return self.latest_ms == NEVER or any(
            pending_range.time_ms <= self.latest_ms for pending_range in node.oldest_ranges
        )


class OwnerRemoval:
    """The parameters and results of removing all the ranges of one consumer."""

    def __init__(self, owner: int, can_trust_masks: bool) -> None:
        self.owner = owner
        self.owner_mask = get_owner_bit(owner)
        # True if a leaf whose mask equals `owner_mask` can be deleted without being read: no other
        # consumer has that bit, and no range has a stored body.
        self.can_trust_masks = can_trust_masks
        # These ID ranges cover all removed IDs, and may include IDs that were not removed.
        self.removed_ranges: list[tuple[int, int]] = []
        self.stored_body_ids: list[int] = []

    def filter_leaf(self, leaf: PendingNode) -> None:
        owned_ranges = [
            pending_range for pending_range in leaf.ranges if pending_range.owner == self.owner
        ]
        if owned_ranges:
            leaf.ranges = [
                pending_range for pending_range in leaf.ranges if pending_range.owner != self.owner
            ]
            self.removed_ranges.append((owned_ranges[0].first_id, owned_ranges[-1].last_id))
            self.stored_body_ids += [
                pending_range.first_id
                for pending_range in owned_ranges
                if pending_range.has_stored_body
            ]
