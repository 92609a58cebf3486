"""The cluster's timeouts. They count ticks, so that they do not expire while a node is paused."""

from typing import Final

# Three seconds. redis-py retries after five, which would store an entry twice.
QUORUM_TIMEOUT_TICKS: Final = 120
RESEND_INTERVAL_TICKS: Final = 20
STATUS_INTERVAL_TICKS: Final = 8
# A link that has been silent for this long is closed and dialed again.
PEER_TIMEOUT_TICKS: Final = 80
# Either side aborts a snapshot transfer if the other has been silent for this long.
SNAPSHOT_TIMEOUT_TICKS: Final = 120
