"""Runs a handler for each message: a return acks it, and an exception nacks it."""

import asyncio
import contextlib
import inspect
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from tidelog._deliveries import get_tracker
from tidelog._modes import Async, Mode
from tidelog._outage import logger
from tidelog._subscription import Subscription
from tidelog.entries import NackMode
from tidelog.errors import TidelogError
from tidelog.message import Message


class StopEvent(Protocol):
    """A `threading.Event` or an `asyncio.Event`."""

    def is_set(self) -> bool: ...


class _SigtermListener:
    """One SIGTERM handler for all workers, installed while the main thread runs a worker."""

    def __init__(self) -> None:
        self.signal_count = 0
        self._worker_count = 0
        self._previous_handler: Any = None

    @contextlib.contextmanager
    def listen(self) -> Iterator[None]:
        # Python allows signal handlers only in the main thread.
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        if self._worker_count == 0:
            self._previous_handler = signal.signal(signal.SIGTERM, self._handle_signal)
        self._worker_count += 1
        try:
            yield
        finally:
            self._worker_count -= 1
            if self._worker_count == 0:
                signal.signal(signal.SIGTERM, self._previous_handler or signal.SIG_DFL)

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        self.signal_count += 1


_sigterm_listener = _SigtermListener()


class Worker:
    """One call of `run_worker`."""

    def __init__(
        self,
        mode: Mode,
        subscription: Subscription,
        handler: Callable[[Message[Any]], Any],
        stop_event: StopEvent | None,
    ) -> None:
        if not callable(handler):
            raise TypeError(f"handler must be callable, not {type(handler).__name__}")
        # Calling a generator function runs none of its body, so every message would be acked.
        if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
            raise TypeError("handler must not be a generator function")
        self._is_async = isinstance(mode, Async)
        if inspect.iscoroutinefunction(handler) and not self._is_async:
            raise TypeError("an async handler needs a client from connect_async")
        self._transport = mode.engine.transport
        self._subscription = subscription
        self._handler = handler
        self._stop_event = stop_event
        self._initial_signal_count = _sigterm_listener.signal_count
        self._errors: list[BaseException] = []
        subscription.should_stop = self._should_stop

    def _should_stop(self) -> bool:
        return _sigterm_listener.signal_count != self._initial_signal_count or (
            self._stop_event is not None and self._stop_event.is_set()
        )

    async def run(self) -> None:
        subscription = self._subscription
        with _sigterm_listener.listen():
            tasks = [
                self._transport.start_task(self._run_handlers(index), f"tidelog-worker-{index}")
                for index in range(1, len(subscription.running))
            ]
            try:
                await self._run_handlers(0)
                for task in tasks:
                    await task.wait(None)
            except BaseException:
                subscription.stop()
                for task in tasks:
                    task.cancel()
                for task in tasks:
                    await task.wait(None)
                raise
            finally:
                await subscription.close()
        if self._errors:
            raise self._errors[0]

    async def _run_handlers(self, index: int) -> None:
        """Process messages one at a time. An error stops the worker, and `run` raises it."""
        subscription = self._subscription
        try:
            while (messages := await subscription.take_batch(index)) is not None:
                for message in messages:
                    await self._process_message(message)
                    if self._should_stop():
                        subscription.stop()
                    if index >= subscription.handler_limit:
                        break
        except (Exception, SystemExit) as error:
            self._errors.append(error)
            subscription.stop()

    async def _process_message(self, message: Message[Any]) -> None:
        tracker = get_tracker(message)
        try:
            # A deleted entry has no fields to process.
            result = None if message.deleted else self._handler(message)
            if result is not None and inspect.isawaitable(result):
                if not self._is_async:
                    raise TypeError("an async handler needs a client from connect_async")
                await result
        except BaseException as error:
            if not self._is_job_failure(error):
                self._subscription.stop()
                await self._nack_message(message, "silent", None)
                raise
            logger.exception(
                "%s: delivery %d of entry %s failed",
                tracker.description,
                message.delivery_count,
                message.id,
            )
            reason = "".join(traceback.format_exception_only(error)).strip()
            await self._nack_message(message, "fail", reason)
        else:
            # The handler may have nacked or committed the message itself.
            if tracker.is_outstanding(message):
                result = message.ack()
                if self._is_async:
                    await result

    def _is_job_failure(self, error: BaseException) -> bool:
        """Return False for KeyboardInterrupt, SystemExit and the cancellation of this task."""
        if self._is_async and isinstance(error, asyncio.CancelledError):
            task = asyncio.current_task()
            return task is not None and not task.cancelling()
        return isinstance(error, Exception)

    async def _nack_message(
        self, message: Message[Any], mode: NackMode, reason: str | None
    ) -> None:
        tracker = get_tracker(message)
        try:
            if tracker.is_outstanding(message):
                await tracker.send_nack(message, mode, None, reason)
        except TidelogError as error:
            logger.warning("%s: cannot nack entry %s: %s", tracker.description, message.id, error)
