"""Decides which of a consumer's calls may deliver the next entries."""

import math
import time
from collections import deque
from typing import Final

from tidelog._consume_call import ConsumeCall
from tidelog._receiver import Receiver

# A call that leaves its credit unused for the timeout probably has nothing to deliver. The timeout
# is a multiple of the shortest recent response time, because a longer one may include idle time.
_MIN_TIMEOUT_SECONDS: Final = 0.025
_TIMEOUT_FACTOR: Final = 3
_SAMPLE_COUNT: Final = 8
_MAX_SAMPLE_SECONDS: Final = 0.5


class CreditScheduler:
    """Grants credit to one call at a time, so that a backlog in all streams fills only one batch.

    A call that has nothing to deliver keeps its credit, so an idle consumer waits on all streams.
    The calls take turns, or with `is_prioritized` the earliest comes first. The methods need the
    buffer's lock.
    """

    def __init__(self, receivers: list[Receiver], is_prioritized: bool) -> None:
        #: When a call without credit was last granted some.
        self.grant_time = 0.0
        self._receivers = deque(receivers)
        self._is_prioritized = is_prioritized
        self._response_seconds = deque([0.0] * _SAMPLE_COUNT, _SAMPLE_COUNT)
        # The calls of the last grant, each with its page count at that time.
        self._granted_calls: list[tuple[ConsumeCall, int]] = []

    def get_idle_start_time(self) -> float | None:
        """Return since when all streams have been polled, or None if one may have entries."""
        start_time, has_several_calls = self.grant_time, len(self._receivers) > 1
        for receiver in self._receivers:
            call = receiver.call
            if call is None or call.is_waiting_for_node():
                return None
            if has_several_calls and not call.credit:
                return None
            start_time = max(start_time, receiver.call_start_time, call.confirmation_time)
        return start_time

    def request_entries(self, batch_size: int, waiting_count: int, pipelined_count: int) -> float:
        """Ask for a batch. Return the seconds after which to repeat this if none has arrived.

        A single call may also ask for the batch after it, up to a credit of `pipelined_count`.
        """
        if len(self._receivers) == 1:
            if (call := self._receivers[0].call) is not None:
                # Otherwise each of hundreds of handlers would send its own message for one entry.
                has_doubled = waiting_count >= 2 * call.credit
                call.request_entries(max(batch_size, waiting_count * has_doubled), pipelined_count)
            return math.inf
        candidates = []
        for receiver in self._receivers:
            if (call := receiver.call) is not None and not call.is_half_closed:
                self._record_response(call)
                call.send_update()  # In an ordered group, its read may be waiting for acks.
                if not call.credit:
                    candidates.append((receiver, call))
        grant_count = self._choose_grant_count()
        if candidates and grant_count:
            self._granted_calls, self.grant_time = [], time.monotonic()
            for receiver, call in candidates[:grant_count]:
                call.send_update(max(batch_size, waiting_count))
                self._granted_calls.append((call, call.page_count))
                if not self._is_prioritized:
                    self._receivers.remove(receiver)
                    self._receivers.append(receiver)
        if len(candidates) <= grant_count:
            return math.inf
        return max(self._get_expiry_time() - time.monotonic(), 0.0)

    def _record_response(self, call: ConsumeCall) -> None:
        seconds, call.response_seconds = call.response_seconds, None
        if seconds is not None and seconds <= _MAX_SAMPLE_SECONDS:
            self._response_seconds.append(seconds)

    def _get_expiry_time(self) -> float:
        timeout = max(_TIMEOUT_FACTOR * min(self._response_seconds), _MIN_TIMEOUT_SECONDS)
        return self.grant_time + timeout

    def _choose_grant_count(self) -> int:
        """Return 0 while a response is expected. Double the count after each grant without one."""
        granted_calls = self._granted_calls
        if not granted_calls or any(call.page_count > count for call, count in granted_calls):
            return 1
        if time.monotonic() < self._get_expiry_time():
            return 0
        return 1 if self._is_prioritized else 2 * len(granted_calls)
