"""Extends the leases of the messages that a consumer holds."""

import math
import time
from typing import Any, Final

from tidelog._deliveries import get_tracker
from tidelog._outage import logger
from tidelog._receiver import Receiver
from tidelog.message import Message

_MAX_PERIOD_SECONDS: Final = 0.5
_MIN_PERIOD_SECONDS: Final = 0.01
# A message is first extended within two periods, which leaves half of the timeout as a margin.
_PERIODS_PER_TIMEOUT: Final = 4
_TIMEOUT_REFRESH_SECONDS: Final = 5.0
_RECOVERY_INTERVAL_SECONDS: Final = 5.0
# An entry must be idle for one interval, and can just miss a check. The rest is a margin.
MAX_RECOVERY_SECONDS: Final = 2 * _RECOVERY_INTERVAL_SECONDS + 2
# Without a timeout of the group's, an entry that a worker has left idle this long is requeued.
_ABANDONED_IDLE_MS: Final = 60_000


class LeaseKeeper:
    """Once each period, extends the messages that were also held in the previous period.

    Fast jobs therefore cost no extension.
    """

    def __init__(
        self, receiver: Receiver, claim_idle_ms: int | None, max_processing_ms: int
    ) -> None:
        #: When `renew_leases` should next run.
        self.due_time = 0.0
        #: True if the last renewal ended over half a timeout after the one before it began.
        self.is_late = False
        self._renewal_time = time.monotonic()
        self._receiver = receiver
        self._claim_idle_ms = claim_idle_ms
        self._max_processing_ms = max_processing_ms
        self._redeliver_ms: dict[bytes, int | None] = {}
        self._next_refresh_time = 0.0
        self._next_recovery_time = 0.0
        self._next_requeue_time = 0.0
        # By `id(message)`: each held message, and when its handler started (None once overdue).
        self._held: dict[int, tuple[Message[Any], float | None]] = {}

    async def renew_leases(self, buffered: list[Message[Any]], running: list[Message[Any]]) -> None:
        now, receiver = time.monotonic(), self._receiver
        due_messages = self._update_held(buffered, running, now)
        should_refresh = now >= self._next_refresh_time and (self._held or not self._redeliver_ms)
        try:
            for tracker in receiver.trackers.values():
                messages = [item for item in due_messages if tracker.is_outstanding(item)]
                if messages or should_refresh:
                    self._redeliver_ms[tracker.stream], lost_ids = await tracker.extend(messages)
                    self._discard_lost([item for item in messages if item.id in lost_ids])
        finally:
            timeout_seconds = self._get_timeout_seconds()
            period_seconds = min(timeout_seconds / _PERIODS_PER_TIMEOUT, _MAX_PERIOD_SECONDS)
            self.due_time = now + max(period_seconds, _MIN_PERIOD_SECONDS)
            self.is_late = time.monotonic() - self._renewal_time > timeout_seconds / 2
            self._renewal_time = now
        if should_refresh:
            self._next_refresh_time = now + _TIMEOUT_REFRESH_SECONDS
        if receiver.was_interrupted and now >= self._next_recovery_time:
            # A frozen node can still deliver to the abandoned call when it resumes. The minimum
            # idle time excludes the entries in flight on the current call.
            self._next_recovery_time = now + _RECOVERY_INTERVAL_SECONDS
            for tracker in receiver.trackers.values():
                await tracker.release_unknown(int(_RECOVERY_INTERVAL_SECONDS * 1000))
        if self._claim_idle_ms is None and now >= self._next_requeue_time:
            self._next_requeue_time = now + _ABANDONED_IDLE_MS / 1000 / _PERIODS_PER_TIMEOUT
            for tracker in receiver.trackers.values():
                if self._redeliver_ms.get(tracker.stream) is None:
                    await tracker.requeue_abandoned(_ABANDONED_IDLE_MS)

    def _update_held(
        self, buffered: list[Message[Any]], running: list[Message[Any]], now: float
    ) -> list[Message[Any]]:
        """Record the held messages, and return those to extend."""
        previous, self._held = self._held, {id(item): (item, now) for item in buffered}
        for message in running:
            _, start_time = previous.get(id(message), (message, now))
            if start_time is not None and now - start_time > self._max_processing_ms / 1000:
                logger.warning(
                    "%s: entry %s exceeded max_processing_ms=%d, so its lease is not extended",
                    get_tracker(message).description,
                    message.id,
                    self._max_processing_ms,
                )
                start_time = None
            self._held[id(message)] = (message, start_time)
        held = map(self._held.__getitem__, previous.keys() & self._held.keys())
        due_messages = [message for message, start_time in held if start_time is not None]
        return sorted(due_messages, key=lambda message: message.id)

    def _discard_lost(self, messages: list[Message[Any]]) -> None:
        """Drop the buffered ones among `messages`, which later deliveries own."""
        if lost_keys := set(map(id, messages)):
            for message in self._receiver.remove_messages(lambda item: id(item) in lost_keys):
                get_tracker(message).discard_message(message)

    def _get_timeout_seconds(self) -> float:
        """Return the shortest time after which a held message is redelivered."""
        timeouts_ms = (self._claim_idle_ms, *self._redeliver_ms.values())
        return min((item / 1000 for item in timeouts_ms if item is not None), default=math.inf)
