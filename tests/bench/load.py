"""The load generator for what valkey-benchmark cannot do. It sends pre-encoded bytes.

That is requests that depend on earlier replies, the NATS protocol, and latency at a fixed rate.

Each connection runs a script: a generator that yields `Step`s and receives their replies. Replies
are not parsed. A reply is complete when it has the expected number of lines. An error reply is
shorter, so it is detected by a timeout. Workloads also compare the stored totals with the
acknowledged ones.
"""

import heapq
import re
import select
import ssl
from dataclasses import dataclass
from time import perf_counter, process_time

from tests.bench.resp import TIMEOUT_SECONDS, BenchError

# An error in RESP or from JetStream.
_ERROR_PATTERN = re.compile(rb'^-[A-Z]{3,12} [ -~]+\r$|^\{"error".*$', re.MULTILINE)
_WOULD_BLOCK_ERRORS = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
# After this long without input, partial replies are searched for an error.
_ERROR_CHECK_DELAY_SECONDS = 1
# This much distinct data is sent before any repeats, which exceeds every compressor's window.
_POOL_BYTES = 8 << 20


@dataclass(slots=True)
class Step:
    """One request, and how to recognize its complete reply."""

    request: bytes
    # The number of lines in the reply. No payload contains a line feed.
    lines: int
    # The reply must end in one of these.
    endings: tuple[bytes, ...] = (b"\r\n",)
    # The entries that this step completes. Latency is measured from the last step that completed
    # any.
    entries: int = 0


@dataclass
class Sample:
    """One measurement. CPU times are in microseconds per entry."""

    rate: float
    p50_ms: float | None
    p99_ms: float | None
    # The entry count including warm-up, which the server must have stored.
    total: int
    load_cpu_us: float | None
    server_cpu_us: float

    @classmethod
    def from_latencies(cls, rate, latencies, total, load_cpu_seconds, server_cpu_seconds):
        latencies = sorted(latencies)
        p50, p99 = (1000 * latencies[int(len(latencies) * quantile)] for quantile in (0.5, 0.99))
        return cls(
            rate, p50, p99, total, 1e6 * load_cpu_seconds / total, 1e6 * server_cpu_seconds / total
        )

    @classmethod
    def measure_calls(cls, system, call, seconds, entries=1):
        """Repeat `call` for `seconds`. It processes `entries` entries and returns its latency."""
        load_cpu, server_cpu = process_time(), system.get_cpu_seconds()
        stop = perf_counter() + seconds
        latencies = [call()]
        while perf_counter() < stop:
            latencies.append(call())
        total = entries * len(latencies)
        load_cpu, server_cpu = process_time() - load_cpu, system.get_cpu_seconds() - server_cpu
        return cls.from_latencies(total / sum(latencies), latencies, total, load_cpu, server_cpu)


class _LoadConnection:
    """One connection, and its position in its script."""

    __slots__ = (
        "buffer",
        "interval_fraction",
        "lines",
        "received_bytes",
        "script",
        "socket",
        "started_at",
        "step",
        "unsent",
        "view",
    )

    def __init__(self, socket, script):
        socket.setblocking(False)
        self.socket = socket
        self.script = script
        self.step = next(script)
        self.buffer = bytearray(1 << 20)
        self.view = memoryview(self.buffer)
        self.received_bytes = self.lines = 0
        self.unsent = b""
        self.started_at = 0.0

    def send(self, data, poll):
        try:
            sent = self.socket.send(data)
        except _WOULD_BLOCK_ERRORS:
            sent = 0
        if sent < len(data):
            self.unsent = memoryview(data)[sent:]
            poll.modify(self.socket, select.EPOLLIN | select.EPOLLOUT)
        elif self.unsent:
            self.unsent = b""
            poll.modify(self.socket, select.EPOLLIN)

    def build_error(self, message):
        return BenchError(f"{message}: ...{bytes(self.view[: self.received_bytes][-200:])!r}")


def run_load(system, scripts, seconds, warm_up_seconds=None, rate=None):
    """Run each script on its own connection, for `seconds` or until the scripts end.

    With a `rate` in entries per second, requests follow a schedule. Latency then counts from the
    scheduled time, so a stall also delays the requests that it kept from being sent.
    """
    if warm_up_seconds is None:
        warm_up_seconds = min(0.3, seconds / 5)
    connections = [_LoadConnection(system.open_socket(), script) for script in scripts]
    try:
        with select.epoll() as poll:
            load_cpu, server_cpu = process_time(), system.get_cpu_seconds()
            start = perf_counter() + warm_up_seconds
            total, measured_count, latencies, ended_at = _run_event_loop(
                connections, poll, start, start + seconds, rate
            )
            load_cpu, server_cpu = process_time() - load_cpu, system.get_cpu_seconds() - server_cpu
    finally:
        for connection in connections:
            connection.socket.close()
    return Sample.from_latencies(
        measured_count / (ended_at - start), latencies, total, load_cpu, server_cpu
    )


def _run_event_loop(connections, poll, start, stop, rate):
    running = {connection.socket.fileno(): connection for connection in connections}
    # A heap of the time and the descriptor of each request that is not due yet.
    scheduled = []
    for index, connection in enumerate(connections):
        poll.register(connection.socket, select.EPOLLIN)
        connection.started_at = perf_counter()
        # The fraction of its interval after which the connection sends its second request.
        connection.interval_fraction = (index + 1) / len(connections)
        connection.send(connection.step.request, poll)
    total = measured_count = 0
    latencies = []
    while running:
        while scheduled and scheduled[0][0] <= perf_counter():
            connection = running[heapq.heappop(scheduled)[1]]
            connection.send(connection.step.request, poll)
        if scheduled:
            # epoll would round the timeout up to a millisecond.
            select.select([poll], [], [], max(0, scheduled[0][0] - perf_counter()))
            events = poll.poll(0)
        elif not (events := poll.poll(_ERROR_CHECK_DELAY_SECONDS)):
            _check_for_errors(running.values())
        for descriptor, event in events:
            connection = running[descriptor]
            if event & select.EPOLLOUT:
                connection.send(connection.unsent, poll)
            step, previous_bytes = connection.step, connection.received_bytes
            try:
                received = connection.socket.recv_into(
                    connection.view[previous_bytes:] if previous_bytes else connection.buffer
                )
            except _WOULD_BLOCK_ERRORS:
                continue
            if not received:
                raise connection.build_error("the connection closed, or the reply is far too long")
            received_bytes = connection.received_bytes = previous_bytes + received
            connection.lines += connection.buffer.count(10, previous_bytes, received_bytes)
            missing_count = step.lines - connection.lines
            if missing_count > 0:
                continue
            if missing_count or not connection.buffer.endswith(step.endings, 0, received_bytes):
                raise connection.build_error("an unexpected reply")
            connection.received_bytes = connection.lines = 0
            is_finished = is_early = False
            if step.entries:
                now = perf_counter()
                total += step.entries
                if now > start:
                    measured_count += step.entries
                    latencies.append(now - connection.started_at)
                if rate:
                    interval = step.entries * len(connections) / rate
                    connection.started_at += connection.interval_fraction * interval
                    connection.interval_fraction = 1
                else:
                    connection.started_at = now
                is_finished, is_early = now > stop, now < connection.started_at
            connection.step = step = (
                None
                if is_finished
                else _get_next_step(connection.script, connection.view[:received_bytes])
            )
            if step is None:
                poll.unregister(descriptor)
                del running[descriptor]
            elif is_early:
                heapq.heappush(scheduled, (connection.started_at, descriptor))
            else:
                connection.send(step.request, poll)
    return total, measured_count, latencies, perf_counter()


def _get_next_step(script, reply):
    try:
        return script.send(reply)
    except StopIteration:
        return None


def _check_for_errors(connections):
    for connection in connections:
        if match := _ERROR_PATTERN.search(connection.view[: connection.received_bytes]):
            raise BenchError(f"the server replied {match[0]!r}")
        if perf_counter() - connection.started_at > TIMEOUT_SECONDS:
            raise connection.build_error(f"no complete reply within {TIMEOUT_SECONDS} s")


def repeat_steps(steps):
    """Return a script that cycles through `steps`."""
    while True:
        for step in steps:  # noqa: UP028 (a list's iterator cannot be sent replies)
            yield step


def build_request_pool(build_request, connection_count):
    """Return distinct requests for each connection, about _POOL_BYTES in total."""
    count = max(2, _POOL_BYTES // connection_count // len(build_request(0)))
    return [[build_request(index) for _ in range(count)] for index in range(connection_count)]
