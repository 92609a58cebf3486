"""The contribution of consumer groups to MEMORY USAGE."""

from typing import Final

from tidelog_node.streams.groups.records import CONSUMER_NAME
from tidelog_node.streams.groups.store import GroupStore
from tidelog_node.streams.stream import Stream

# Estimated record sizes, including keys and excluding names.
_GROUP_BYTES: Final = 128
_CONSUMER_BYTES: Final = 128
# A pending entry whose ID is not consecutive with its neighbours' IDs.
_PENDING_ENTRY_BYTES: Final = 32
_SAMPLED_NAME_COUNT: Final = 16


def estimate_group_bytes(group_store: GroupStore, stream: Stream) -> int:
    """Estimate the size of the groups of `stream`, with their consumers and pending entries."""
    if not stream.group_count:
        return 0
    total_bytes = 0
    for group in group_store.load(stream).by_name.values():
        group.preemption.add_work()
        total_bytes += _GROUP_BYTES + len(group.name)
        total_bytes += (group.pending_count + group.get_deferred_count()) * _PENDING_ENTRY_BYTES
        consumer_count = group.consumers.count
        if consumer_count:
            names = group.records.get_first(CONSUMER_NAME, min(consumer_count, _SAMPLED_NAME_COUNT))
            name_bytes = sum([len(name) for name in names]) * consumer_count // len(names)
            # A name is stored twice: in the consumer's record and in the index by consumer ID.
            total_bytes += consumer_count * _CONSUMER_BYTES + 2 * name_bytes
    return total_bytes
