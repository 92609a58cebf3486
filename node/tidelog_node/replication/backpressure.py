"""Bounds the size of the requests that a node has accepted and not yet answered."""

from collections.abc import Callable
from typing import Final

from tidelog_node.limits import MIB
from tidelog_node.replication.throttle import UNLIMITED

_MAX_IN_FLIGHT_BYTES: Final = 16 * MIB


class Backpressure:
    """Becomes active at the maximum, and stays active until half of that has drained."""

    def __init__(self, schedule_processing: Callable[[], None]) -> None:
        # While True, front ends must not submit requests.
        self.is_active = False
        self._schedule_processing = schedule_processing
        self._in_flight_bytes = 0
        self._max_bytes = _MAX_IN_FLIGHT_BYTES
        self._drain_callbacks: list[Callable[[], None]] = []

    def set_write_limit(self, bytes_per_second: int, member_count: int) -> None:
        """Under a write limit, accept only this node's share of one second of writes."""
        self._max_bytes = _MAX_IN_FLIGHT_BYTES
        if bytes_per_second != UNLIMITED:
            self._max_bytes = min(self._max_bytes, bytes_per_second // max(member_count, 1))

    def add_bytes(self, size_bytes: int) -> None:
        self._in_flight_bytes += size_bytes
        if self._in_flight_bytes >= self._max_bytes:
            self.is_active = True

    def remove_bytes(self, size_bytes: int) -> None:
        self._in_flight_bytes -= size_bytes

    def on_drain(self, callback: Callable[[], None]) -> None:
        """Call `callback` once, in the first pass in which backpressure is not active."""
        self._drain_callbacks.append(callback)
        self._schedule_processing()

    def release_if_drained(self) -> None:
        if self._in_flight_bytes < self._max_bytes // 2:
            self.is_active = False
        if self._drain_callbacks and not self.is_active:
            callbacks = self._drain_callbacks
            self._drain_callbacks = []
            for callback in callbacks:
                callback()
