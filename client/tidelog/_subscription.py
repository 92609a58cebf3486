"""Hands a consumer's messages to its handlers, and runs its background tasks.

    Receiver         keeps a Consume call open, and fills the buffer
    LeaseKeeper      extends the leases of one receiver's buffered and running messages
    CreditScheduler  chooses the receiver that fetches next
    Subscription     requests entries as handlers take messages, and recalls a stalled buffer

Each receiver has its own tasks, so an unavailable shard delays no other. The tasks are threads for
a blocking client.
"""

import contextlib
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, Final

from tidelog._buffer import BatchSizer, MessageBuffer
from tidelog._credit import CreditScheduler
from tidelog._deliveries import describe_consumer, get_tracker
from tidelog._failover import Deadline
from tidelog._leases import MAX_RECOVERY_SECONDS, LeaseKeeper
from tidelog._modes import Mode, require_positive
from tidelog._outage import OutageBackoff, OutageLog, logger
from tidelog._receiver import Receiver
from tidelog._tasks import Task, run_concurrently
from tidelog.errors import AccessError, ClosedError, TidelogError, UnavailableError, UncertainError
from tidelog.message import Message
from tidelog.v1.groups_pb2 import ConsumeRequest

DEFAULT_MAX_PROCESSING_MS: Final = 600_000

_TICK_SECONDS: Final = 0.05
_DRAIN_TIMEOUT_SECONDS: Final = 2.0
# Late lease renewals reduce the number of active handlers, to no fewer than this.
_MIN_HANDLER_LIMIT: Final = 16
_HANDLER_LIMIT_DIVISOR: Final = 4
_PAUSE_SECONDS: Final = 0.5


@dataclass(frozen=True)
class SubscriptionOptions:
    """The arguments of `consume` and `run_worker` that the node does not need."""

    limit: int | None
    idle_timeout_ms: int | None
    max_processing_ms: int
    timeout: float | None
    batch_size: int | None = None
    prefetch: bool = True
    concurrency: int = 1

    def __post_init__(self) -> None:
        require_positive("max_processing_ms", self.max_processing_ms)
        require_positive("concurrency", self.concurrency)
        if self.idle_timeout_ms:
            require_positive("idle_timeout_ms", self.idle_timeout_ms)


class Subscription:
    """The messages of one consumer, for `options.concurrency` handlers.

    It makes one call for each of `starts`, once `prepare` has succeeded.
    """

    def __init__(
        self,
        mode: Mode,
        starts: list[ConsumeRequest.Start],
        options: SubscriptionOptions,
        *,
        is_prioritized: bool = False,
        prepare: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        if mode.get_direct_mode() is not mode:
            raise TypeError("a consumer cannot be part of a pipeline")
        mode.engine.resolve_timeout(options.timeout)
        #: The message that each handler is processing.
        self.running: list[Message[Any] | None] = [None] * options.concurrency
        #: A handler with this index or a higher one pauses before its next message.
        self.handler_limit = options.concurrency
        #: Polled in the background. When it returns True, the subscription stops.
        self.should_stop: Callable[[], bool] = lambda: False
        self._engine = mode.engine
        self._options = options
        self._sizer = BatchSizer(options.batch_size)
        self._buffer = MessageBuffer(self._sizer, options.limit)
        self._outage_log = OutageLog(describe_consumer(starts[0], starts[0].stream))
        self._receivers = [
            Receiver(
                mode,
                start,
                self._buffer,
                options.timeout,
                self._handle_change,
                self._outage_log,
                has_idle_timeout=bool(options.idle_timeout_ms),
            )
            for start in starts
        ]
        self._trackers = [
            tracker for receiver in self._receivers for tracker in receiver.trackers.values()
        ]
        self._credit_scheduler = CreditScheduler(self._receivers, is_prioritized)
        self._prepare = prepare
        has_claim = starts[0].HasField("claim_idle_ms")
        self._claim_idle_ms = starts[0].claim_idle_ms if has_claim else None
        self._lock = self._buffer.lock
        self._wakeups = self._engine.transport.create_semaphore()
        self._waiting_count = 0
        self._paused_indexes: set[int] = set()
        # The releases of `_wakeups` that no handler has acquired yet.
        self._pending_wakeup_count = 0
        self._wait_start_time = 0.0
        # The one waiting handler that wakes by itself to repeat the request for entries.
        self._polling_index: int | None = None
        self._tasks: list[Task] = []
        self._receiver_tasks: dict[Receiver, Task] = {}
        self._error: Exception | None = None
        self._is_stopped = False
        self._is_closed = False

    def get_accepted_count(self) -> int:
        return self._buffer.accepted_count

    async def take_batch(self, handler_index: int) -> Iterator[Message[Any]] | None:
        """Wait for messages, and return an iterator that takes them. Return None at the end."""
        self.running[handler_index] = None
        self._start_tasks()
        if handler_index >= self.handler_limit:
            await self._pause_handler(handler_index)
        with self._lock:
            self._waiting_count += 1
            self._wait_start_time = time.monotonic()
        try:
            while True:
                with self._lock:
                    if self._is_stopped:
                        return None
                    if self._buffer.current.messages or self._advance_batch():
                        # One more handler than is needed wakes, and takes over the requests.
                        messages = self._buffer.current.messages
                        self._wake_handlers(min(len(messages), self._waiting_count - 1))
                        return self._pop_messages(messages, handler_index)
                    if self._error is not None:
                        raise self._error
                    if self._buffer.get_remaining_count() <= 0:
                        self._wake_handlers(1)
                        return None
                    poll_seconds = self._request_entries(self._waiting_count)
                    if (wait_seconds := self._advance_idle_timer()) <= 0:
                        self.stop()
                        continue
                    if poll_seconds < math.inf and self._polling_index is None:
                        self._polling_index = handler_index
                        wait_seconds = min(wait_seconds, poll_seconds)
                await self._wait_for_wakeup(handler_index, wait_seconds)
        finally:
            with self._lock:
                self._waiting_count -= 1

    async def _pause_handler(self, handler_index: int) -> None:
        self._paused_indexes.add(handler_index)
        try:
            while handler_index >= self.handler_limit and not self._is_stopped:
                if self._buffer.get_remaining_count() <= 0:
                    return
                await self._engine.transport.sleep(_PAUSE_SECONDS)
        finally:
            self._paused_indexes.remove(handler_index)

    async def _wait_for_wakeup(self, handler_index: int, wait_seconds: float) -> None:
        is_woken = False
        try:
            is_woken = await self._wakeups.acquire(
                None if wait_seconds == math.inf else wait_seconds
            )
        finally:
            with self._lock:
                self._pending_wakeup_count -= is_woken
                if self._polling_index == handler_index:
                    self._polling_index = None

    def _pop_messages(
        self, messages: deque[Message[Any]], handler_index: int
    ) -> Iterator[Message[Any]]:
        # Other threads may empty `messages` at any time.
        running, pop = self.running, messages.popleft
        while True:
            try:
                running[handler_index] = message = pop()
            except IndexError:
                return
            yield message

    def _advance_batch(self) -> bool:
        """Make the next queued batch current. Return False if there is none."""
        buffer = self._buffer
        self._sizer.finish_batch()
        while buffer.queued and not buffer.current.messages:
            buffer.current = buffer.queued.popleft()
            if buffer.current.has_duplicates:
                self._remove_acknowledged()
        if not buffer.current.messages:
            return False
        self._sizer.start_batch(buffer.current)
        has_capacity = len(buffer.current.messages) < 2 * self._sizer.batch_size
        if has_capacity and not buffer.queued and self._should_prefetch():
            self._request_entries(0)
        return True

    def _should_prefetch(self) -> bool:
        return self._options.prefetch and self._sizer.is_fast and self._error is None

    def _remove_acknowledged(self) -> None:
        """Drop the redelivered entries whose earlier delivery has been acknowledged."""
        acked_ids = {tracker: set(tracker.get_uncommitted_ids()) for tracker in self._trackers}

        def is_acknowledged(message: Message[Any]) -> bool:
            tracker = get_tracker(message)
            return not tracker.is_outstanding(message) or message.id in acked_ids[tracker]

        self._buffer.remove_messages(is_acknowledged)
        self._handle_change()

    def _request_entries(self, min_count: int) -> float:
        """Request one batch, or `min_count` entries if that is more. Return the time to wait.

        Prefetching holds at most two batches, so with an empty buffer both may be in flight.
        """
        remaining_count, batch_size = self._buffer.get_remaining_count(), self._sizer.batch_size
        buffered_count = len(self._buffer.current.messages)
        max_count = int(min(max(2 * batch_size - buffered_count, 0), remaining_count))
        return self._credit_scheduler.request_entries(
            min(batch_size, max_count),
            int(min(min_count, remaining_count)),
            max_count if not buffered_count and self._should_prefetch() else 0,
        )

    def _advance_idle_timer(self) -> float:
        """Return the seconds after which to call this again, or 0 once the idle timeout is over.

        Time counts as idle only while all handlers wait and all calls have reported an empty read.
        """
        if not self._options.idle_timeout_ms:
            return math.inf
        timeout_seconds = self._options.idle_timeout_ms / 1000
        idle_count = self._waiting_count + len(self._paused_indexes)
        start_time = self._credit_scheduler.get_idle_start_time()
        if start_time is None or idle_count < self._options.concurrency:
            return timeout_seconds
        expiry_time = max(start_time, self._wait_start_time) + timeout_seconds
        if any(receiver.was_interrupted for receiver in self._receivers):
            # The abandoned call may have taken entries, which `LeaseKeeper` has yet to release.
            expiry_time = max(expiry_time, start_time + MAX_RECOVERY_SECONDS)
        if (remaining_seconds := expiry_time - time.monotonic()) > 0:
            return remaining_seconds
        # A node that has stalled or lost its leader since its report is also silent.
        results = [item.call and item.call.confirm_empty(expiry_time) for item in self._receivers]
        return 0 if all(results) else timeout_seconds

    def _handle_change(self) -> None:
        # That handler wakes as many others as there are messages.
        self._wake_handlers(1)

    def _wake_handlers(self, count: int) -> None:
        """Count the wakeups that are pending, or each batch would cause quadratically many."""
        for _ in range(min(count, self._waiting_count) - self._pending_wakeup_count):
            self._pending_wakeup_count += 1
            self._wakeups.release()

    def _start_tasks(self) -> None:
        with self._lock:
            if not self._tasks and not self._is_stopped:
                transport = self._engine.transport
                transport.check_open()
                self._engine.close_callbacks.add(self.close)
                for receiver in self._receivers:
                    maintenance = self._run_maintenance(receiver)
                    self._tasks.append(transport.start_task(maintenance, "tidelog-leases"))
                if self._prepare is None:
                    self._start_receivers()
                else:
                    preparation = self._run_preparation(self._prepare)
                    self._tasks.append(transport.start_task(preparation, "tidelog-consumer"))

    def _start_receivers(self) -> None:
        with self._lock:
            for receiver in () if self._is_stopped else self._receivers:
                self._receiver_tasks[receiver] = self._engine.transport.start_task(
                    self._run_receiver(receiver), "tidelog-consumer"
                )

    async def _run_preparation(self, prepare: Callable[[], Awaitable[None]]) -> None:
        backoff = OutageBackoff(self._engine, self._outage_log, self._options.timeout)
        with self._report_error():
            while not self._is_stopped:
                try:
                    await prepare()
                except (UnavailableError, UncertainError) as error:
                    if not await backoff.wait_for_retry(error):
                        raise
                else:
                    backoff.record_success()
                    self._start_receivers()
                    return

    async def _run_receiver(self, receiver: Receiver) -> None:
        with self._report_error():
            await receiver.run()

    @contextlib.contextmanager
    def _report_error(self) -> Iterator[None]:
        """Pass a background task's error to the handlers, which first empty the buffer."""
        try:
            yield
        except Exception as error:
            with self._lock:
                self._error = self._error or error
                self._wake_handlers(self._waiting_count)

    async def _run_maintenance(self, receiver: Receiver) -> None:
        leases = LeaseKeeper(receiver, self._claim_idle_ms, self._options.max_processing_ms)
        sleep_seconds = _TICK_SECONDS
        while True:
            await self._engine.transport.sleep(sleep_seconds)
            if self._is_closed:
                return
            if self.should_stop():
                self.stop()
            receiver.record_progress()
            sleep_seconds = _TICK_SECONDS
            # The receiver reports and waits out an outage.
            if receiver.call is None:
                continue
            try:
                if receiver.has_leases:
                    await self._maintain_leases(receiver, leases)
                    sleep_seconds = min(leases.due_time - time.monotonic(), _TICK_SECONDS)
                    sleep_seconds = max(sleep_seconds, 0.001)
                else:
                    await receiver.check_upgrade()
            except AccessError as error:
                receiver.disable_leases(error)
            except TidelogError as error:
                logger.debug("%s: cannot extend leases: %s", receiver.description, error)

    async def _maintain_leases(self, receiver: Receiver, leases: LeaseKeeper) -> None:
        with self._lock:
            if self._buffer.is_stalled() and self._list_buffered(receiver):
                self._sizer.record_stall()
                receiver.recall_messages()
            if time.monotonic() < leases.due_time:
                return
            buffered = self._list_buffered(receiver)
        running = [
            item for item in self.running if item is not None and receiver.has_received(item)
        ]
        await leases.renew_leases(buffered, running)
        self._adjust_handler_limit(leases.is_late)

    def _adjust_handler_limit(self, is_late: bool) -> None:
        """Too many handlers delay the renewals, until healthy jobs become dead letters."""
        limit, concurrency = self.handler_limit, self._options.concurrency
        if is_late:
            limit = max(limit // _HANDLER_LIMIT_DIVISOR, _MIN_HANDLER_LIMIT)
            if limit < self.handler_limit:
                logger.warning(
                    "%s: leases are renewed late, so %d of concurrency=%d handlers run for now",
                    self._receivers[0].description,
                    limit,
                    concurrency,
                )
        else:
            limit += 1 + limit // 8
        self.handler_limit = min(limit, concurrency)

    def _list_buffered(self, receiver: Receiver) -> list[Message[Any]]:
        return list(filter(receiver.has_received, self._buffer.list_messages()))

    def stop(self) -> None:
        """Hand over no more messages, and release the buffered ones. Running ones stay leased."""
        with self._lock:
            if not self._is_stopped:
                self._is_stopped = True
                for tracker in self._trackers:
                    tracker.is_stopping = True
                for receiver in self._receivers:
                    receiver.recall_messages()
                # A KeyboardInterrupt may have left this too high.
                self._pending_wakeup_count = 0
                self._wake_handlers(self._waiting_count)

    async def close(self) -> None:
        """Stop, commit the acks, and release what was never handed over."""
        with self._lock:
            self._is_closed = True
            draining_receivers = [
                receiver for receiver in self._receivers if receiver.begin_close()
            ]
            self.stop()
        try:
            deadline = Deadline(_DRAIN_TIMEOUT_SECONDS)
            for receiver in draining_receivers:
                await self._receiver_tasks[receiver].wait(deadline.get_remaining_seconds())
        finally:
            for task in (*self._tasks, *self._receiver_tasks.values()):
                task.cancel()
        try:
            # If the client is already closed, it has committed the acks or raised the error.
            with contextlib.suppress(ClosedError):
                await run_concurrently(
                    self._engine.transport.start_task,
                    [receiver.finish_close for receiver in self._receivers],
                )
        except TidelogError:
            self._engine.close_callbacks.discard(self.close)
            raise
        # Not reached on cancellation, so that closing the client retries the commit.
        self._engine.close_callbacks.discard(self.close)
