"""Runs Lua on another thread, so that the node serves its peers even during one slow instruction.

lupa releases the GIL while Lua runs. The command that started the job waits for it, and reports
work meanwhile, so no other command runs.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any, Final, TypeVar, final

from tidelog_node.preemption import Preemption

_ResultT = TypeVar("_ResultT")

_POLL_INTERVAL_US: Final = 2000
_HANDOFF_US: Final = 50


@final
class LuaWorker:
    """Runs one job at a time. A job can call back to the thread that waits for it."""

    def __init__(self, preemption: Preemption) -> None:
        # Set if the waiting command was abandoned. The job should then return soon.
        self.is_cancelled = False
        self._preemption = preemption
        # The job's calls to the waiting thread, and None once it has finished.
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._results: SimpleQueue[object] = SimpleQueue()

    def run_job(self, job: Callable[[], _ResultT]) -> _ResultT:
        executor = ThreadPoolExecutor(1, "lua")
        future = executor.submit(job)
        future.add_done_callback(self._report_completion)
        executor.shutdown(wait=False)
        try:
            self._serve_calls()
        except BaseException:
            self.is_cancelled = True
            self._results.put(None)
            raise
        try:
            return future.result()
        finally:
            # The traceback of the job's exception refers to this frame, and `future` to it.
            del future

    def call_waiting_thread(self, function: Callable[[], object]) -> object:
        """Return the result of `function`, which must not raise, or None once cancelled."""
        if self.is_cancelled:
            return None
        self._calls.put(function)
        return self._results.get()

    def _serve_calls(self) -> None:
        while True:
            try:
                function = self._calls.get(timeout=_POLL_INTERVAL_US / 1e6)
            except Empty:
                self._preemption.add_work(_POLL_INTERVAL_US)
                continue
            if function is None:
                return
            self._results.put(function())
            self._preemption.add_work(_HANDOFF_US)

    def _report_completion(self, future: Future[Any]) -> None:
        self._calls.put(None)
