"""The core's timeouts, in ticks, and its memory limits."""

from dataclasses import dataclass
from typing import Final

from tidelog_node.limits import MIB

TICK_MS: Final = 25
HEARTBEAT_INTERVAL_TICKS: Final = 2
# The minimum. Each actual timeout is random, between this value and twice this value.
ELECTION_TIMEOUT_TICKS: Final = 12
# A leader steps down if a quorum has not responded for this long (CheckQuorum, §6.2).
CHECK_QUORUM_TIMEOUT_TICKS: Final = 2 * ELECTION_TIMEOUT_TICKS
# A leader aborts a leadership transfer that has not finished after this long (§3.10).
TRANSFER_TIMEOUT_TICKS: Final = 2 * ELECTION_TIMEOUT_TICKS


@dataclass(frozen=True)
class RaftConfig:
    """Soft limits: one entry or message may exceed each, so an entry of any size can replicate."""

    # Entries in one AppendEntries message.
    max_append_bytes: int = MIB
    # Entries sent to one follower and not yet synced there.
    max_inflight_bytes: int = 8 * MIB
    # Synced entries kept in memory for a slow follower or a slow state machine.
    max_tail_bytes: int = 16 * MIB
    # Entries that accumulate before deferred followers receive them ahead of the next tick.
    max_deferred_bytes: int = MIB // 4
