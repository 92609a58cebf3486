"""The messages that a consumer has fetched and not yet handed over, and how many to fetch next."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final

from tidelog._modes import require_positive
from tidelog.message import Message

# The adaptive batch size is what the application processes in this time, within these limits.
_TARGET_BATCH_SECONDS: Final = 0.05
_MAX_BATCH_ENTRIES: Final = 4000
_MAX_BATCH_BYTES: Final = 4 * 1024 * 1024
_MAX_BATCH_GROWTH: Final = 4
# Prefetching saves one round trip for each batch, which is negligible if a batch takes longer.
_MAX_PREFETCH_BATCH_SECONDS: Final = 2 * _TARGET_BATCH_SECONDS
# A message that has waited this long is behind a slow job, so another worker should have it.
_MAX_WAIT_SECONDS: Final = 5 * _TARGET_BATCH_SECONDS


@dataclass
class Batch:
    """The remaining messages of one page. Handlers take them from the left, without a lock."""

    messages: deque[Message[Any]]
    size_bytes: int = 0
    #: True if it may repeat an entry that has been acknowledged since.
    has_duplicates: bool = False
    arrival_time: float = field(default_factory=time.monotonic)


class BatchSizer:
    """Chooses how many entries to request, from the application's processing rate.

    Small batches keep a slow worker from holding entries that others could process. Large batches
    save a fast worker round trips.
    """

    def __init__(self, fixed_size: int | None) -> None:
        self.batch_size = 1 if fixed_size is None else require_positive("batch_size", fixed_size)
        self.is_adaptive = fixed_size is None
        #: True if the last batch was processed quickly enough to justify prefetching.
        self.is_fast = False
        self._entry_count = 0
        self._size_bytes = 0
        self._start_time = 0.0

    def start_batch(self, batch: Batch) -> None:
        self._entry_count, self._size_bytes = len(batch.messages), batch.size_bytes
        self._start_time = time.monotonic()

    def finish_batch(self) -> None:
        entry_count, self._entry_count = self._entry_count, 0
        if not entry_count:
            return
        elapsed_seconds = max(time.monotonic() - self._start_time, 1e-6)
        self.is_fast = elapsed_seconds < _MAX_PREFETCH_BATCH_SECONDS
        if self.is_adaptive:
            factor = min(
                _TARGET_BATCH_SECONDS / elapsed_seconds, _MAX_BATCH_BYTES / self._size_bytes
            )
            growth_limit = max(self.batch_size, entry_count * _MAX_BATCH_GROWTH)
            self.batch_size = min(int(entry_count * factor), growth_limit, _MAX_BATCH_ENTRIES)
            self.is_fast = self.batch_size > 1
            self.batch_size = max(self.batch_size, 1)

    def record_stall(self) -> None:
        self._entry_count, self.is_fast = 0, False
        if self.is_adaptive:
            self.batch_size = 1


class MessageBuffer:
    """The batch that is being handed over, and the batches after it. Its methods need `lock`."""

    def __init__(self, sizer: BatchSizer, limit: int | None) -> None:
        #: Guards the state that a consumer's tasks share. It is never held across an `await`.
        self.lock = threading.RLock()
        #: The number of messages that were buffered, minus those that were removed again.
        self.accepted_count = 0
        self.current = Batch(deque())
        self.queued: deque[Batch] = deque()
        self._sizer = sizer
        self._limit = math.inf if limit is None else limit

    def get_remaining_count(self) -> float:
        """Return how many more messages the consumer's limit allows."""
        return self._limit - self.accepted_count

    def add_batch(self, batch: Batch) -> list[Message[Any]]:
        """Queue `batch`. Return its messages beyond the limit, which several calls can exceed."""
        surplus = []
        while len(batch.messages) > max(self.get_remaining_count(), 0):
            surplus.append(batch.messages.pop())
        self.accepted_count += len(batch.messages)
        self.queued.append(batch)
        return surplus

    def get_message_count(self) -> int:
        return sum(len(batch.messages) for batch in (self.current, *self.queued))

    def list_messages(self) -> list[Message[Any]]:
        messages: list[Message[Any]] = []
        for batch in (self.current, *self.queued):
            messages += batch.messages.copy()
        return messages

    def is_stalled(self) -> bool:
        """Return True if messages that were fetched speculatively have waited too long."""
        oldest = next((batch for batch in (self.current, *self.queued) if batch.messages), None)
        if oldest is None or time.monotonic() - oldest.arrival_time < _MAX_WAIT_SECONDS:
            return False
        return self._sizer.is_adaptive or self.get_message_count() >= self._sizer.batch_size

    def remove_messages(self, predicate: Callable[[Message[Any]], bool]) -> list[Message[Any]]:
        """Remove and return the messages that satisfy `predicate`."""
        removed: list[Message[Any]] = []
        for batch in (self.current, *self.queued):
            # Pop from the right, so that a concurrent handler never receives one out of order.
            popped = []
            with contextlib.suppress(IndexError):
                while True:
                    popped.append(batch.messages.pop())
            for message in reversed(popped):
                (removed if predicate(message) else batch.messages).append(message)
        self.accepted_count -= len(removed)
        return removed
