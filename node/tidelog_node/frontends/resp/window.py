"""Limits the in-flight commands of one connection that may have large replies.

Stream entries are loaded lazily, but a string or a long list is in memory as soon as its command
runs, and its size is unknown until then. As in TCP slow start, each pipeline therefore begins with
a small window of such commands, which grows while their replies are small.
"""

from typing import Final

from mypy_extensions import i64

from tidelog_node.limits import MIB

_WINDOW_BYTES: Final = 8 * MIB
_INITIAL_ESTIMATE_BYTES: Final = MIB
_MIN_ESTIMATE_BYTES: Final = 32 * 1024


class ReplyWindow:
    """Estimates the memory of outstanding replies from the sizes of recent ones."""

    def __init__(self) -> None:
        self._request_count: i64 = 0
        self._estimated_reply_bytes: i64 = _INITIAL_ESTIMATE_BYTES

    def is_full(self) -> bool:
        return self._request_count * self._estimated_reply_bytes >= _WINDOW_BYTES

    def add_request(self) -> None:
        self._request_count += 1

    def add_reply(self, reply_bytes: i64) -> None:
        self._request_count -= 1
        self._estimated_reply_bytes = max(
            _MIN_ESTIMATE_BYTES, max(reply_bytes, self._estimated_reply_bytes // 2)
        )

    def reset_estimate(self) -> None:
        """Call between pipelines, because one pipeline's reply sizes do not predict the next."""
        self._estimated_reply_bytes = _INITIAL_ESTIMATE_BYTES
