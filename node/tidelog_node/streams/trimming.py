"""The trimming that XTRIM and XADD perform."""

from typing import Final

from tidelog_node.format_constants import APPROXIMATE_TRIM_STEP
from tidelog_node.protocol.entry_id import MAX_ID
from tidelog_node.streams.groups.references import drop_references, trim_unreferenced
from tidelog_node.streams.groups.store import GroupStore
from tidelog_node.streams.stream import Stream

# The value of an absent option. It is an integer because XADD compares it for every entry.
UNSET: Final = -1


class TrimOptions:
    """The parsed trimming options of one command, which it can apply to a stream."""

    def __init__(self) -> None:
        self.is_requested = False
        self.max_length = UNSET
        self.min_id = UNSET
        self.is_approximate = False
        # The maximum number of entries that one `apply` removes; 0 for no limit.
        self.limit = UNSET
        # b"keepref", b"delref" or b"acked"; empty if none was given, which acts as KEEPREF.
        self.reference_policy = b""

    def apply(self, group_store: GroupStore, stream: Stream) -> int:
        """Trim `stream`, and return the number of entries removed."""
        if self.max_length != UNSET:
            excess_count = stream.length - self.max_length
        else:
            excess_count = stream.count_range(0, self.min_id - 1) if self.min_id else 0
        if excess_count <= 0:
            return 0
        if self.limit and excess_count > self.limit:
            excess_count = stream.entries.round_trim_count(self.limit, APPROXIMATE_TRIM_STEP)
        elif self.is_approximate and self.reference_policy in (b"", b"keepref"):
            excess_count = stream.entries.round_trim_count(excess_count, APPROXIMATE_TRIM_STEP)
        if excess_count and stream.group_count:
            if self.reference_policy == b"acked":
                last_id = MAX_ID if self.min_id == UNSET else self.min_id - 1
                return trim_unreferenced(group_store.load(stream), stream, last_id, excess_count)
            if self.reference_policy == b"delref":
                drop_references(
                    group_store.load(stream), stream, stream.entries.get_id_by_rank(excess_count)
                )
        return stream.remove_oldest(excess_count)

    def apply_after_appends(
        self, group_store: GroupStore, stream: Stream, append_count: int
    ) -> None:
        """Trim after a batch of appends, each of which may remove up to `limit` entries."""
        for _ in range(append_count):
            stream.cache.preemption.add_work()
            if self.apply(group_store, stream) == 0:
                return
