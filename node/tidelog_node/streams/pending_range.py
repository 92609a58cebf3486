"""Pending ranges, the elements of a pending list, and the rules that give their due times."""

from typing import Final, final

from mypy_extensions import i64

from tidelog_node.format_constants import MAX_DISTINCT_DELIVERY_COUNT
from tidelog_node.protocol.entry_interval import (
    IdInterval,
    create_interval,
    get_next_id,
    get_previous_id,
)

# Values of `PendingRange.time_ms` for entries that no consumer owns. They are stored.
RELEASED: Final = -1
REDRIVEN: Final = -2
# XNACK SILENT DELAY 0 returned the entries unprocessed. They are due immediately, in ID order.
RETURNED: Final = 0
# Keeps the tiers of delayed ranges apart from those of other ranges without an owner.
_DELAYED_TIER_OFFSET: Final = 2 * MAX_DISTINCT_DELIVERY_COUNT
# Consumer IDs start at 1.
NO_OWNER: Final = 0
# The delivery count that XNACK FATAL sets, and at which counting stops.
FATAL: Final = 2**63 - 1
# The due time of an event that is not scheduled.
NEVER: Final = 2**63 - 1


@final
class PendingRange(IdInterval):
    """Pending entries with consecutive IDs and the same delivery state. Immutable.

    `owner` is a consumer ID or NO_OWNER, and `time_ms` is the time of the last delivery. Without an
    owner, it is RELEASED, REDRIVEN, or the time until which XNACK has delayed the range.
    """

    def __init__(
        self,
        ids: IdInterval,
        owner: i64,
        time_ms: i64,
        delivery_sequence: i64,
        delivery_count: i64,
        has_stored_body: bool,
    ) -> None:
        super().__init__(ids.first_ms, ids.first_seq, ids.last_ms, ids.last_seq)
        self.owner = owner
        self.time_ms = time_ms
        # Increases with each delivery in the group, to order deliveries within one millisecond.
        self.delivery_sequence = delivery_sequence
        self.delivery_count = delivery_count
        # True for a redriven entry, whose body the group stores. Such a range has one entry.
        self.has_stored_body = has_stored_body

    def intersect(self, bounds: IdInterval) -> "PendingRange":
        """Return the part within `bounds`, which must not be empty."""
        has_prefix, has_suffix = self.starts_before(bounds), self.ends_after(bounds)
        if not (has_prefix or has_suffix):
            return self
        part = self._copy_with_ids(bounds)
        if not has_prefix:
            part.first_ms, part.first_seq = self.first_ms, self.first_seq
        if not has_suffix:
            part.last_ms, part.last_seq = self.last_ms, self.last_seq
        return part

    def get_part_before(self, bounds: IdInterval) -> "PendingRange":
        """This range must start before `bounds`."""
        part = self._copy_with_ids(self)
        part.last_ms, part.last_seq = get_previous_id(bounds.first_ms, bounds.first_seq)
        return part

    def get_part_after(self, bounds: IdInterval) -> "PendingRange":
        """This range must end after `bounds`."""
        part = self._copy_with_ids(self)
        part.first_ms, part.first_seq = get_next_id(bounds.last_ms, bounds.last_seq)
        return part

    def clip(self, low_id: int, high_id: int) -> "PendingRange":
        """Return the part from `low_id` to `high_id`, which must not be empty."""
        if low_id <= self.first_id and self.last_id <= high_id:
            return self
        return self._copy_with_ids(
            create_interval(max(low_id, self.first_id), min(high_id, self.last_id))
        )

    def take_first(self, count: int) -> "PendingRange":
        if count >= self.get_entry_count():
            return self
        return self.clip(self.first_id, self.first_id + count - 1)

    def _copy_with_ids(self, ids: IdInterval) -> "PendingRange":
        return PendingRange(
            ids,
            self.owner,
            self.time_ms,
            self.delivery_sequence,
            self.delivery_count,
            self.has_stored_body,
        )

    def is_delayed(self) -> bool:
        """Return True if XNACK gave the range a due time, which may have passed."""
        return self.owner == NO_OWNER and self.time_ms >= 0

    def get_tier(self) -> i64:
        """Return a key for the delivery count and for whether the range is owned or delayed.

        Within a tier, no `DeadlineRule` makes a newer range due before an older one. A tree node
        therefore needs only the oldest range of each tier to compute its earliest due time.
        """
        tier = self.delivery_count
        if tier > MAX_DISTINCT_DELIVERY_COUNT:
            tier = MAX_DISTINCT_DELIVERY_COUNT + 1 if tier == FATAL else MAX_DISTINCT_DELIVERY_COUNT
        if self.owner != NO_OWNER:
            return tier
        return -1 - tier - (_DELAYED_TIER_OFFSET if self.time_ms >= 0 else 0)

    def is_older(self, other: "PendingRange") -> bool:
        if self.time_ms != other.time_ms:
            return self.time_ms < other.time_ms
        if self.delivery_sequence != other.delivery_sequence:
            return self.delivery_sequence < other.delivery_sequence
        return self.starts_before(other)

    def get_next_delivery_count(self) -> i64:
        return self.delivery_count if self.delivery_count == FATAL else self.delivery_count + 1


class DeadlineRule:
    """The base class of rules that compute when a range is due, such as for redelivery."""

    def get_due_ms(self, pending_range: PendingRange) -> i64:
        raise NotImplementedError


class IdleDeadline(DeadlineRule):
    """Makes a range due after `idle_ms`. A released range has delivery time 0."""

    def __init__(self, idle_ms: i64) -> None:
        self.idle_ms = idle_ms

    def get_due_ms(self, pending_range: PendingRange) -> i64:
        return add_saturating(
            pending_range.time_ms if pending_range.time_ms > 0 else 0, self.idle_ms
        )


class DeliveryTimeDeadline(DeadlineRule):
    """Makes a range due at its delivery time, or never if it has no owner."""

    def get_due_ms(self, pending_range: PendingRange) -> i64:
        return i64(NEVER) if pending_range.owner == NO_OWNER else pending_range.time_ms


def add_saturating(time_ms: i64, delay_ms: i64) -> i64:
    return i64(NEVER) if delay_ms >= NEVER - time_ms else time_ms + delay_ms
