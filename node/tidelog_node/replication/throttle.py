"""Enforces the write limit that the leader sets while a follower catches up.

Each node counts the bytes that the whole cluster commits, and delays its own proposals while they
exceed the limit. Committed entries are never delayed, since every read waits for them to apply.
"""

from typing import Final

from tidelog_node.raft.config import TICK_MS

# The value of `PeerStatus.write_limit` that means no limit.
UNLIMITED: Final = 0
# The longest that the limit delays a write: one second. A client that times out sends its write
# again, as redis-py does after five seconds, which would store the entry twice.
MAX_DELAY_TICKS: Final = 1000 // TICK_MS
_BURST_TICKS: Final = 8


class WriteThrottle:
    """A token bucket that counts bytes of log. Its deficit is at most one second of the limit."""

    def __init__(self) -> None:
        self.bytes_per_second = UNLIMITED
        self._exempt_index = 0
        self._credit_bytes = 0

    def set_limit(self, bytes_per_second: int, exempt_index: int) -> None:
        """Entries up to `exempt_index` are not charged: they are a backlog, not new writes."""
        self.bytes_per_second = bytes_per_second
        self._exempt_index = exempt_index
        self._credit_bytes = max(self._credit_bytes, -bytes_per_second)

    def charge_entry(self, index: int, size_bytes: int) -> None:
        if index > self._exempt_index:
            self._credit_bytes = max(self._credit_bytes - size_bytes, -self.bytes_per_second)

    def is_exhausted(self) -> bool:
        return self._credit_bytes < 0

    def tick(self) -> None:
        tick_bytes = self.bytes_per_second * TICK_MS // 1000
        self._credit_bytes = min(self._credit_bytes + tick_bytes, _BURST_TICKS * tick_bytes)
