"""The leader's record of each follower's progress, and flow control."""

from enum import Enum, auto
from typing import final

from tidelog_node.raft.config import CHECK_QUORUM_TIMEOUT_TICKS


class ProgressState(Enum):
    """How the leader replicates to a follower."""

    # The last matching index is unknown: send one empty AppendEntries at a time to find it.
    PROBE = auto()
    # Pipeline entries without waiting for responses, up to `max_inflight_bytes` (§10.2.2).
    REPLICATE = auto()
    # The entries that the follower needs are compacted, so the driver is sending a snapshot.
    SNAPSHOT = auto()


@final
class FollowerProgress:
    """What the leader has sent to one follower, and what the follower has acknowledged."""

    def __init__(self, member_id: int, next_index: int) -> None:
        self.member_id = member_id
        self.state = ProgressState.REPLICATE
        # The follower has synced the leader's log up to this index. Always below `next_index`.
        self.match_index = 0
        self.next_index = next_index
        # Ticks since its last message, or since the leader began to track it.
        self.inactive_ticks = 0
        self.has_responded = False
        # Whether a client may be waiting on it, as of the last `Leader.collect_messages`.
        self.has_clients = False
        # Ticks since it last acknowledged more entries, or since the leader began to wait for that.
        self.stalled_ticks = 0
        self.is_probe_due = False
        # The remaining backoff after a failed snapshot transfer.
        self.snapshot_delay_ticks = 0
        # The latest read round that it has answered.
        self.read_round = 0
        self.sent_read_round = 0
        self.sent_commit_index = 0
        # The index of the last `LeaderSynced` that was sent to it.
        self.sent_synced_index = 0
        self.inflight_bytes = 0
        # The last index and the size of each unacknowledged AppendEntries message.
        self._inflight: list[tuple[int, int]] = []

    def is_active(self) -> bool:
        return self.has_responded and self.inactive_ticks < CHECK_QUORUM_TIMEOUT_TICKS

    def get_known_commit_index(self) -> int:
        """Return the commit index that it was sent, or that it can infer from `LeaderSynced`."""
        return max(self.sent_commit_index, min(self.sent_synced_index, self.match_index))

    def is_ahead_of(self, other: "FollowerProgress") -> bool:
        """Compare by match index, then read round, then the ID. `other` must have no clients."""
        if self.match_index != other.match_index:
            return self.match_index > other.match_index
        if self.read_round != other.read_round:
            return self.read_round > other.read_round
        # A follower with clients receives every entry anyway, so it wins a tie.
        return self.has_clients or self.member_id < other.member_id

    def enter_state(self, state: ProgressState, next_index: int) -> None:
        self.state = state
        self.next_index = max(next_index, self.match_index + 1)
        self.is_probe_due = state is ProgressState.PROBE
        self.inflight_bytes = 0
        self._inflight.clear()

    def record_sent(self, last_index: int, size_bytes: int) -> None:
        if not self._inflight:
            self.stalled_ticks = 0
        self.next_index = last_index + 1
        self.inflight_bytes += size_bytes
        self._inflight.append((last_index, size_bytes))

    def record_synced(self, index: int) -> None:
        self.match_index = index
        self.next_index = max(self.next_index, index + 1)
        self.stalled_ticks = 0
        acknowledged_count = 0
        for last_index, size_bytes in self._inflight:
            if last_index > index:
                break
            self.inflight_bytes -= size_bytes
            acknowledged_count += 1
        del self._inflight[:acknowledged_count]
