"""Simulated time, and the host on which one run of a real replica executes."""

import heapq
from random import Random

from tidelog_node.cluster.host import Host

EPOCH_MS = 1_800_000_000_000
MAX_EVENTS = 400_000


class Event:
    __slots__ = ("callback", "host")

    def __init__(self, host, callback):
        self.host = host
        self.callback = callback

    def cancel(self):
        self.callback = None


class Simulator:
    """Runs callbacks in order of time. All randomness comes from one seed."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.now_ms = 0.0
        self.trace_lines = []
        # Each start of a node selects one. Simulated time is constant within a callback, so only a
        # slice under 1 ms ever ends.
        self.time_slices_us = (10_000, 10_000, 300)
        self.log_keep_sizes = (0, 0, 100_000)
        self._queue = []
        self._event_count = 0

    def trace(self, text):
        self.trace_lines.append(f"{self.now_ms:9.1f} ms  {text}")

    def call_later(self, delay_ms, callback, host=None):
        event = Event(host, callback)
        self.enqueue(self.now_ms + delay_ms, event)
        return event

    def enqueue(self, at_ms, event):
        self._event_count += 1
        assert self._event_count < MAX_EVENTS, "a node is spinning"
        heapq.heappush(self._queue, (at_ms, self._event_count, event))

    def run_for(self, duration_ms):
        end_ms, queue = self.now_ms + duration_ms, self._queue
        while queue and queue[0][0] <= end_ms:
            self.now_ms, _, event = heapq.heappop(queue)
            if event.callback is None:
                continue
            if event.host is None:
                event.callback()
            else:
                event.host.handle_event(event)
        self.now_ms = end_ms

    def run_until(self, condition, limit_ms, failure):
        deadline_ms = self.now_ms + limit_ms
        while not condition():
            assert self.now_ms < deadline_ms, failure
            self.run_for(50)


class FakeHost(Host):
    """The host of one process. No callback runs after the process has crashed."""

    def __init__(self, server):
        super().__init__(server.disk, server.simulator.random)
        self.server = server
        self.simulator = server.simulator
        self.replica = None
        self.is_alive = True
        self.links = []
        self.busy_until_ms = 0
        # The events that became due while the process was paused. None while it runs.
        self.backlog = None
        self._booted_ms = self.simulator.now_ms

    def handle_event(self, event):
        if self.backlog is not None:
            self.backlog.append(event)
        elif self.is_alive:
            self.server.run_guarded(event.callback)

    def pause(self):
        self.backlog = self.backlog or []

    def resume(self):
        backlog, self.backlog = self.backlog or [], None
        for event in backlog:
            self.simulator.enqueue(self.simulator.now_ms, event)

    def read_wall_ms(self):
        return EPOCH_MS + int(self.simulator.now_ms) + self.server.skew_ms

    def read_monotonic_ms(self):
        return int(self.simulator.now_ms - self._booted_ms)

    def call_soon(self, callback):
        # A short delay, so that several frames or requests can share a pass.
        self.simulator.call_later(0.2, callback, self)

    def call_later(self, delay_ms, callback):
        return self.simulator.call_later(delay_ms, callback, self)

    def run_job(self, job, on_done):
        self._simulate_job(job, on_done, self.random.choice((2, 2, 30, 300)))

    def sync_log(self, job, on_done):
        if self.server.sync_ms:
            self._simulate_job(job, lambda _: on_done(), self.server.sync_ms)
        else:
            job()
            on_done()

    def dial(self, address, handler=None):
        self.server.network.dial(self, address, handler)

    def _simulate_job(self, job, on_done, mean_ms):
        """Delay both `job` and `on_done`, so that a crash can occur between them."""

        work_ms, report_ms = (self.random.expovariate(rate / mean_ms) for rate in (1, 4))
        self.busy_until_ms = max(self.busy_until_ms, self.simulator.now_ms + work_ms + report_ms)

        def run():
            result = job()
            self.simulator.call_later(report_ms, lambda: on_done(result), self)

        self.simulator.call_later(work_ms, run, self)
