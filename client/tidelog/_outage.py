"""Waits out an outage of the cluster, with exponential backoff."""

import logging
import math
import random
import threading
import time
from typing import Final

from tidelog._engine import Engine

logger: Final = logging.getLogger("tidelog")

_INITIAL_DELAY_SECONDS: Final = 0.05
_MAX_DELAY_SECONDS: Final = 2.0
# A failover is shorter, and is not worth a warning.
_QUIET_SECONDS: Final = 2.0
_WARNING_INTERVAL_SECONDS: Final = 30.0


class OutageLog:
    """Reports an outage once for `subject`, however many of its operations wait for it to end."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._lock = threading.Lock()
        self._waiters: set[object] = set()
        self._start_time = 0.0
        self._warning_time = 0.0

    def add_waiter(self, waiter: object, start_time: float, error: Exception) -> None:
        """Record that `waiter` has been failing since `start_time`."""
        now = time.monotonic()
        with self._lock:
            if not self._waiters:
                self._start_time = start_time
            needs_warning = (
                not self._waiters or now - self._warning_time >= _WARNING_INTERVAL_SECONDS
            )
            self._waiters.add(waiter)
            if needs_warning:
                self._warning_time = now
        if needs_warning:
            logger.warning("%s: waiting for the cluster: %s", self._subject, error)

    def remove_waiter(self, waiter: object, has_succeeded: bool) -> None:
        if waiter not in self._waiters:
            return
        with self._lock:
            has_resumed = has_succeeded and self._waiters == {waiter}
            self._waiters.discard(waiter)
        if has_resumed:
            outage_seconds = time.monotonic() - self._start_time
            logger.warning("%s: resumed after %.1f s", self._subject, outage_seconds)


class OutageBackoff:
    """Tracks one caller's consecutive failures to reach the cluster."""

    def __init__(self, engine: Engine, outage_log: OutageLog, timeout: float | None) -> None:
        self._engine = engine
        self._outage_log = outage_log
        self._timeout = timeout
        self._success_time = time.monotonic()
        self._delay_seconds = 0.0

    def record_success(self) -> None:
        self._outage_log.remove_waiter(self, has_succeeded=True)
        self._success_time = time.monotonic()
        self._delay_seconds = 0.0

    def close(self) -> None:
        self._outage_log.remove_waiter(self, has_succeeded=False)

    async def wait_for_retry(self, error: Exception) -> bool:
        """Sleep before the next attempt. Return False if the caller must raise instead.

        That is after `timeout`, or if no node has ever responded: the address is probably wrong.
        """
        outage_seconds = time.monotonic() - self._success_time
        if not self._engine.router.has_connected or outage_seconds >= (self._timeout or math.inf):
            return False
        if outage_seconds >= _QUIET_SECONDS:
            self._outage_log.add_waiter(self, self._success_time, error)
        await self._engine.transport.sleep(self._delay_seconds * random.uniform(0.5, 1))
        self._delay_seconds = min(
            2 * self._delay_seconds or _INITIAL_DELAY_SECONDS, _MAX_DELAY_SECONDS
        )
        return True
