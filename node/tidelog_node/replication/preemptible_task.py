"""Runs state machine code so that it can be suspended while the event loop serves its sockets.

The code runs in a greenlet. Once it has used its time slice, the next `Preemption.add_work`
switches back to the caller, and the rest runs in later iterations of the event loop. Short jobs,
which are nearly all, pay two stack switches and nothing else.
"""

from collections import deque
from collections.abc import Callable

from greenlet import getcurrent, greenlet

from tidelog_node.cluster.host import Host
from tidelog_node.keyspace.events import EventBus
from tidelog_node.preemption import Preemption


class PreemptibleTask:
    """Runs one job at a time, in slices of about `time_slice_us`."""

    def __init__(self, host: Host, time_slice_us: int, events: EventBus | None = None) -> None:
        self.is_suspended = False
        # False during calls into front ends, which are not reentrant.
        self.is_preemptible = True
        self._events = events
        self._host = host
        self._time_slice_us = time_slice_us
        self._deadline_ms = 0
        self._greenlet: greenlet | None = None
        self._idle_callbacks: deque[Callable[[], None]] = deque()

    def attach(self, preemption: Preemption) -> None:
        """Let the commands that report to `preemption` suspend this task."""
        preemption.set_check(self._suspend_if_due, max(1, self._time_slice_us // 10))

    def run(self, job: Callable[[], None]) -> None:
        """Start `job`. It has finished on return, unless `is_suspended`."""
        assert not self.is_suspended
        if self._greenlet is None:
            self._greenlet = greenlet(_run_jobs)
        self._switch_to_greenlet(job)

    def call_when_idle(self, callback: Callable[[], None]) -> None:
        """Call `callback` now, or as soon as the suspended job has finished."""
        if self.is_suspended:
            self._idle_callbacks.append(callback)
        else:
            callback()

    def close(self) -> None:
        """Abandon any suspended job. The garbage collector cannot free a suspended greenlet."""
        if self._greenlet is not None:
            self._greenlet.throw()
            self._greenlet = None

    def _switch_to_greenlet(self, job: Callable[[], None] | None) -> None:
        assert self._greenlet is not None
        self._deadline_ms = self._host.read_monotonic_ms() + self._time_slice_us // 1000
        self._greenlet.switch(job)

    def _resume_job(self) -> None:
        self.is_suspended = False
        self._switch_to_greenlet(None)
        while self._idle_callbacks and not self.is_suspended:
            self._idle_callbacks.popleft()()

    def _suspend_if_due(self) -> None:
        # Lazy replies and ACL lookups also report work, from outside the greenlet.
        if (
            self.is_preemptible
            and not (self._events is not None and self._events.is_emitting)
            and getcurrent() is self._greenlet
            and self._host.read_monotonic_ms() >= self._deadline_ms
        ):
            self.is_suspended = True
            self._host.call_soon(self._resume_job)
            _switch_to_parent()


def _run_jobs(job: Callable[[], None]) -> None:
    """One greenlet serves all jobs, as creating one costs far more than switching to it."""
    while True:
        job()
        del job
        job = _switch_to_parent()


def _switch_to_parent() -> Callable[[], None]:
    parent = getcurrent().parent
    assert parent is not None
    next_job: Callable[[], None] = parent.switch()
    return next_job
