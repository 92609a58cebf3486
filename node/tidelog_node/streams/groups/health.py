"""Consumer group lag: by Redis's rules for XINFO, and as exact values for monitoring."""

from dataclasses import dataclass

from tidelog_node.protocol.entry_id import MAX_ID
from tidelog_node.streams.groups.group import UNKNOWN_ENTRIES_READ, ConsumerGroup
from tidelog_node.streams.groups.store import GroupStore
from tidelog_node.streams.stream import Stream


def estimate_entries_read(stream: Stream, entry_id: int) -> int:
    """Return the number of entries ever added up to `entry_id`, by Redis's rules.

    Return UNKNOWN_ENTRIES_READ where Redis cannot determine it.
    """
    added_count, last_id, max_deleted_id = (
        stream.entries_added,
        stream.last_id,
        stream.max_deleted_id,
    )
    if added_count == 0 or (stream.length == 0 and entry_id <= last_id):
        return added_count
    if 0 < entry_id < max_deleted_id or entry_id > last_id:
        return UNKNOWN_ENTRIES_READ
    if entry_id == last_id:
        return added_count
    first_id = stream.get_first_id()
    if max_deleted_id >= first_id or entry_id > first_id:
        return UNKNOWN_ENTRIES_READ
    return added_count - int(stream.length) + (1 if entry_id == first_id else 0)


def is_entries_read_valid(stream: Stream, group: ConsumerGroup) -> bool:
    """Return True if `group.entries_read` is known and no deletion is at or after its position."""
    max_deleted_id = stream.max_deleted_id
    return group.entries_read != UNKNOWN_ENTRIES_READ and (
        max_deleted_id == 0 or max_deleted_id < group.last_id
    )


def advance_group(
    stream: Stream, group: ConsumerGroup, first_id: int, last_id: int, count: int
) -> None:
    """Advance the position over `count` entries, and update `entries_read` as Redis would."""
    if is_entries_read_valid(stream, group) and group.last_id >= stream.get_first_id():
        group.entries_read += count
    else:
        entries_read = estimate_entries_read(stream, first_id)
        group.entries_read = (
            estimate_entries_read(stream, last_id)
            if entries_read == UNKNOWN_ENTRIES_READ
            else entries_read + count - 1
        )
    group.last_id = last_id


def compute_redis_lag(stream: Stream, group: ConsumerGroup) -> int | None:
    """Return the lag of XINFO, which includes the deferred entries of an ordered group."""
    unread_count = _estimate_unread_count(stream, group)
    return None if unread_count is None else unread_count + group.get_deferred_count()


def _estimate_unread_count(stream: Stream, group: ConsumerGroup) -> int | None:
    if stream.length == 0 or stream.entries_added == 0:
        return 0
    first_id = stream.get_first_id()
    if group.last_id < first_id and stream.max_deleted_id < first_id:
        return int(stream.length)
    if is_entries_read_valid(stream, group):
        return stream.entries_added - group.entries_read
    entries_read = estimate_entries_read(stream, group.last_id)
    return None if entries_read == UNKNOWN_ENTRIES_READ else stream.entries_added - entries_read


@dataclass(frozen=True)
class GroupHealth:
    """The monitoring statistics of one consumer group."""

    name: bytes
    # The number of entries that the group has not received, including deferred ones.
    lag: int
    pending_count: int
    # The time since the oldest delivery that still has an owner; 0 if there is none.
    oldest_pending_age_ms: int
    consumer_count: int
    last_delivered_id: int
    dead_letter_key: bytes | None
    # The pending entries without an owner, such as those that wait for a retry.
    released_count: int
    deferred_count: int
    locked_key_count: int


def compute_group_health(group_store: GroupStore, stream: Stream, now_ms: int) -> list[GroupHealth]:
    """Return the statistics of each group, sorted by name. No pending list is scanned."""
    if not stream.group_count:
        return []
    group_store.evict_groups()
    return [
        GroupHealth(
            group.name,
            stream.count_range(group.last_id + 1, MAX_ID) + group.get_deferred_count(),
            group.pending_count,
            max(0, now_ms - group.pending.get_oldest_delivery_ms()),
            group.consumers.count,
            group.last_id,
            group.get_rules().dead_letter_key,
            group.released_count,
            group.get_deferred_count(),
            0 if group.ordering is None else group.ordering.locks.key_count,
        )
        for group in group_store.load(stream).list_sorted()
    ]
