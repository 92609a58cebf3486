"""Operations on a group's outstanding entries: those that are pending, or deferred by ORDERBY."""

from tidelog_node.protocol.entry_body import find_field
from tidelog_node.protocol.entry_id import MAX_ID, pack_id
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.key_locks import shorten_order_key
from tidelog_node.streams.groups.ordering import GroupOrdering
from tidelog_node.streams.groups.records import STORED_BODY
from tidelog_node.streams.pending_range import NEVER, NO_OWNER, REDRIVEN


def is_outstanding(group: ConsumerGroup, entry_id: int) -> bool:
    """Return True if `entry_id` is pending or deferred."""
    if group.ordering is not None and group.ordering.is_deferred(entry_id):
        return True
    return group.pending.contains(entry_id)


def get_last_outstanding_id(group: ConsumerGroup) -> int:
    """Return the highest ID that is pending or deferred; 0 if there is none."""
    last_id = 0
    for id_set in group.list_referenced_sets():
        last_id = max(last_id, id_set.get_last_id())
    return last_id


def redrive_entry(group: ConsumerGroup, entry_id: int, body: bytes) -> None:
    """Make `entry_id` due for redelivery with `body`, even if the stream has deleted it.

    The entry must be neither pending nor deferred. In an ordered group it waits for its key.
    """
    group.records.put(STORED_BODY, pack_id(entry_id), body)
    field = group.get_rules().order_field
    value = None if field is None else find_field(body, 0, field)
    if value is None:
        if field is None:
            group.suspend_ordering()
        group.add_pending(entry_id, entry_id, NO_OWNER, REDRIVEN, 0, True)
    else:
        group.get_or_create_ordering().defer_entry(entry_id, shorten_order_key(value), True)
        group.notify_readers()


def discard_deferred(group: ConsumerGroup, id_ranges: list[tuple[int, int]]) -> None:
    """Remove `id_ranges` from the deferred entries. The caller makes them pending."""
    ordering = group.ordering
    if ordering is None or ordering.deferred_count == 0:
        return
    for low_id, high_id in id_ranges:
        while (entry := ordering.deferred.find_first(low_id, high_id)) is not None:
            group.preemption.add_work()
            ordering.remove_deferred(entry.first_id)
            if entry.has_stored_body:
                group.records.delete(STORED_BODY, pack_id(entry.first_id))


def truncate_deferred(group: ConsumerGroup, max_id: int) -> None:
    """Discard the deferred entries after `max_id`, except the redriven ones."""
    old = group.ordering
    if old is None or (
        old.deferred_count and old.deferred.get_last_id() <= max_id == group.last_id
    ):
        return
    group.set_deferral_timer(NEVER)
    new = group.ordering = GroupOrdering(group.records, old.generation + 1)
    # If no entry remains, the next read locks the keys of the pending entries again.
    if old.deferred_count and (
        old.deferred.find_first(0, max_id) is not None or group.has_stored_body(0, MAX_ID)
    ):
        new.copy_from(old, group.pending, max_id)
    old.records.drop_all()
    group.scope.add_freed_range(0, MAX_ID)
