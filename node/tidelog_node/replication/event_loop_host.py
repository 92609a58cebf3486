"""The production `Host`: the event loop, worker threads, the clocks and the disk."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from random import Random
from threading import Thread
from typing import Final

from librt.time import time

from tidelog_node.cluster.host import Host, Result, TimerHandle
from tidelog_node.monotonic_clock import read_monotonic_seconds
from tidelog_node.settings import Settings
from tidelog_node.transport.link_handler import LinkHandler
from tidelog_node.transport.peer_transport import PeerTransport
from tidelog_node.wal.disk import LocalDisk

# Passing a sync to a thread costs more than a fast disk's sync. So syncs run on the event loop
# while they average less than this, and one slow sync is enough to move them to a thread.
_INLINE_SYNC_SECONDS: Final = 0.001


class EventLoopHost(Host):
    """Runs a replica's callbacks and jobs. An exception stops them and resolves `failure`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(LocalDisk(settings.data_directory), Random())
        self.on_sync: Callable[[float], None] | None = None
        self._loop = asyncio.get_running_loop()
        # Bound once, as compiled code would look both up by name for each pass.
        self._call_soon = self._loop.call_soon
        self._callback_runner = self._run_callback
        self.failure: asyncio.Future[BaseException] = self._loop.create_future()
        # Set once the replica exists, as the transport delivers to it.
        self.transport: PeerTransport | None = None
        self._workers = ThreadPoolExecutor(8, "worker")
        # Each job and its callback, or None to end the thread. An executor's futures and locks
        # would cost more CPU time than a fast sync.
        self._sync_queue: SimpleQueue[tuple[Callable[[], None], Callable[[], None]] | None]
        self._sync_queue = SimpleQueue()
        self._sync_thread = Thread(target=self._run_syncs, name="log", daemon=True)
        self._sync_thread.start()
        self._running_job_count = 0
        self._mean_sync_seconds = _INLINE_SYNC_SECONDS
        self._is_stopped = False

    def fail(self, error: BaseException) -> None:
        """Stop all callbacks and close all links: after `error`, the state cannot be trusted."""
        self._halt_io()
        if not self.failure.done():
            self.failure.set_result(error)

    async def close(self) -> None:
        self._halt_io()
        await asyncio.to_thread(self._workers.shutdown)
        self._sync_queue.put(None)
        await asyncio.to_thread(self._sync_thread.join)

    def _halt_io(self) -> None:
        self._is_stopped = True
        if self.transport is not None:
            self.transport.close()

    def read_wall_ms(self) -> int:
        return int(time() * 1000.0)

    def read_monotonic_ms(self) -> int:
        return int(read_monotonic_seconds() * 1000.0)

    def call_soon(self, callback: Callable[[], None]) -> None:
        self._call_soon(self._callback_runner, callback)

    def call_later(self, delay_ms: int, callback: Callable[[], None]) -> TimerHandle:
        return self._loop.call_later(delay_ms / 1000, self._run_callback, callback)

    def _run_callback(self, callback: Callable[[], None]) -> None:
        if not self._is_stopped:
            try:
                callback()
            except Exception as error:
                self.fail(error)

    def run_job(self, job: Callable[[], Result], on_done: Callable[[Result], None]) -> None:
        def finish_job(result: Result) -> None:
            self._running_job_count -= 1
            on_done(result)

        self._running_job_count += 1
        self._submit_job(job, finish_job)

    def sync_log(self, job: Callable[[], None], on_done: Callable[[], None]) -> None:
        # A running job may be writing much data to the same disk, which makes any sync slow.
        if self._mean_sync_seconds < _INLINE_SYNC_SECONDS and not self._running_job_count:
            self._finish_sync(on_done, _measure_seconds(job))
        else:
            self._sync_queue.put((job, on_done))

    def _run_syncs(self) -> None:
        while (item := self._sync_queue.get()) is not None:
            callback: Callable[[], None]
            try:
                callback = partial(self._finish_sync, item[1], _measure_seconds(item[0]))
            except Exception as error:
                callback = partial(self.fail, error)
            self._loop.call_soon_threadsafe(self._run_callback, callback)

    def _finish_sync(self, on_done: Callable[[], None], seconds: float) -> None:
        self._mean_sync_seconds += (seconds - self._mean_sync_seconds) / 16
        if self.on_sync is not None:
            self.on_sync(seconds)
        on_done()

    def _submit_job(self, job: Callable[[], Result], on_done: Callable[[Result], None]) -> None:
        def report_result(future: Future[Result]) -> None:
            self._loop.call_soon_threadsafe(self._run_callback, lambda: on_done(future.result()))

        self._workers.submit(job).add_done_callback(report_result)

    def dial(self, address: str, handler: LinkHandler | None = None) -> None:
        assert self.transport is not None
        self.transport.dial(address, handler)


def _measure_seconds(job: Callable[[], None]) -> float:
    start_time = read_monotonic_seconds()
    job()
    return read_monotonic_seconds() - start_time
