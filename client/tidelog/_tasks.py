"""Background tasks, semaphores and socket waits, with one interface for threads and for asyncio."""

import asyncio
import contextlib
import queue
import select
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that uses the blocking transport, and so never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("the blocking transport never suspends")


class Task(Protocol):
    """A coroutine that runs in the background. It must handle its own exceptions."""

    async def wait(self, timeout: float | None) -> None:
        """Return when the task has ended, or after `timeout` seconds."""

    def cancel(self) -> None:
        """Cancel an asyncio task. A thread cannot be cancelled, so it must end by itself."""


async def run_concurrently(
    start_task: Callable[[Coroutine[Any, Any, None], str], Task],
    functions: Sequence[Callable[[], Awaitable[None]]],
) -> None:
    """Run each function to its end, even if another fails. Then raise the first error."""
    if len(functions) == 1:
        return await functions[0]()
    errors: list[Exception] = []

    async def run_function(function: Callable[[], Awaitable[None]]) -> None:
        try:
            await function()
        except Exception as error:
            errors.append(error)

    tasks = [start_task(run_function(function), "tidelog-call") for function in functions]
    try:
        for task in tasks:
            await task.wait(None)
    finally:
        for task in tasks:
            task.cancel()
    if errors:
        raise errors[0]
    return None


class Semaphore(Protocol):
    """A counting semaphore that starts at zero."""

    def release(self) -> None: ...

    async def acquire(self, timeout: float | None) -> bool:
        """Return True when the semaphore is acquired, or False after `timeout` seconds."""


class ThreadTask:
    """A `Task` on a daemon thread."""

    def __init__(self, coroutine: Coroutine[Any, Any, None], name: str) -> None:
        self._thread = threading.Thread(
            target=run_blocking, args=[coroutine], name=name, daemon=True
        )
        self._thread.start()

    async def wait(self, timeout: float | None) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def cancel(self) -> None:
        pass


class ThreadSemaphore:
    """A `Semaphore` for threads. SimpleQueue, unlike threading's, is safe in a signal handler."""

    def __init__(self) -> None:
        self._tokens: queue.SimpleQueue[None] = queue.SimpleQueue()

    def release(self) -> None:
        self._tokens.put(None)

    async def acquire(self, timeout: float | None) -> bool:
        try:
            self._tokens.get(timeout=timeout)
        except queue.Empty:
            return False
        return True


async def poll_socket(descriptor: int, is_write: bool, timeout: float) -> None:
    """Block until the socket is ready for a read or a write, or for `timeout` seconds."""
    poller = select.poll()
    poller.register(descriptor, select.POLLOUT if is_write else select.POLLIN)
    poller.poll(timeout * 1000)


async def watch_socket(descriptor: int, is_write: bool, timeout: float) -> None:
    """Like `poll_socket`, on the running event loop."""
    loop = asyncio.get_running_loop()
    ready = loop.create_future()

    def set_ready() -> None:
        if not ready.done():
            ready.set_result(None)

    (loop.add_writer if is_write else loop.add_reader)(descriptor, set_ready)
    timer = loop.call_later(timeout, set_ready)
    try:
        await ready
    finally:
        timer.cancel()
        (loop.remove_writer if is_write else loop.remove_reader)(descriptor)


class AsyncioTask:
    """A `Task` on the running event loop."""

    def __init__(self, coroutine: Coroutine[Any, Any, None], name: str) -> None:
        self._task = asyncio.create_task(coroutine, name=name)

    async def wait(self, timeout: float | None) -> None:
        await asyncio.wait([self._task], timeout=timeout)

    def cancel(self) -> None:
        self._task.cancel()


class AsyncioSemaphore:
    """A `Semaphore` for the tasks of one event loop."""

    def __init__(self) -> None:
        self._semaphore = asyncio.Semaphore(0)

    def release(self) -> None:
        self._semaphore.release()

    async def acquire(self, timeout: float | None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                return await self._semaphore.acquire()
        return False
