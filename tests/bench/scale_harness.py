"""The cluster, load and measurements that the scale checks share."""

import functools
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from statistics import median

import click

from tests.bench.load import build_request_pool, repeat_steps, run_load
from tests.bench.resp import BenchError, check_equal, encode_command
from tests.bench.runner import alternate_order
from tests.bench.servers import start_systems
from tests.bench.system import get_heap_bytes
from tests.bench.workloads import ID_LINES, encode_xadd

CONNECTION_COUNT, PIPELINE_DEPTH = 8, 125
ORDER_LINES = 24
# No step of a check may take longer.
STEP_TIMEOUT_SECONDS = 3600


class ScaleCheck:
    """One new cluster, and the results measured on it."""

    def __init__(self, system, path, factor, results):
        self.system = system
        self.path = path
        self._factor = factor
        self._results = results

    def scale_count(self, count, unit=CONNECTION_COUNT * PIPELINE_DEPTH):
        return max(1, round(count * self._factor / unit)) * unit

    def record_result(self, description, value, unit, max_value=None, min_value=None):
        goal = (
            f"< {max_value:.4g}"
            if max_value is not None
            else f"> {min_value:.4g}"
            if min_value
            else ""
        )
        is_met = (max_value is None or value < max_value) and (
            min_value is None or value > min_value
        )
        self._results.append(
            {"what": description, "value": value, "unit": unit, "goal": goal, "met": is_met}
        )
        click.echo(f"{description}: {value:,.1f} {unit}", err=True)

    def call(self, *args):
        with self.system.connect() as connection:
            return connection.call(*args)

    def send_load(self, requests, count, system=None):
        """Send `count` commands that each reply with an ID, PIPELINE_DEPTH per request."""
        system = system or self.system
        steps = (
            system.build_write_step(request, ID_LINES * PIPELINE_DEPTH, PIPELINE_DEPTH)
            for request in requests
        )
        requests_per_connection = count // PIPELINE_DEPTH // CONNECTION_COUNT
        scripts = [
            (step for step in itertools.islice(steps, requests_per_connection))
            for _ in range(CONNECTION_COUNT)
        ]
        sample = run_load(system, scripts, STEP_TIMEOUT_SECONDS, warm_up_seconds=0)
        check_equal("the number sent in time", sample.total, count)
        return sample

    def record_append_speed(self, description, min_value):
        """Compare pipelined XADD speed with a new cluster's, alternating to cancel drift."""
        steps = [
            [
                self.system.build_write_step(add, ID_LINES * PIPELINE_DEPTH, PIPELINE_DEPTH)
                for add in connection_requests
            ]
            for connection_requests in _build_xadd_pool()
        ]
        seconds = min(1, max(0.1, 20 * self._factor))
        with start_systems(self.path / "empty", ["tidelog"]) as systems:
            pair = [self.system, systems["tidelog"]]
            rates = {system: [] for system in pair}
            for system in alternate_order(pair, 7):
                rates[system].append(run_load(system, map(repeat_steps, steps), seconds).rate)
                system.wait_until_idle()
        ratios = [loaded / empty for loaded, empty in zip(*rates.values(), strict=True)]
        self.record_result(
            f"{description}: append speed", 100 * median(ratios), "%", min_value=min_value
        )

    def get_disk_bytes(self):
        """Return the size of the largest data directory, including its log."""
        return max(_get_directory_bytes(node.data_directory) for node in self.system.cluster.nodes)

    def discard_reply(self, request, line_count):
        """Send `request`, and discard its reply of `line_count` lines."""
        buffer = bytearray(1 << 18)
        with self.system.open_socket() as connection:
            connection.sendall(request)
            while line_count > 0:
                received = connection.recv_into(buffer)
                if not received:
                    raise BenchError(f"the connection closed with {line_count} lines to go")
                line_count -= buffer.count(10, 0, received)
        check_equal("the number of excess lines", -line_count, 0)

    @contextmanager
    def monitor_nodes(self, description, measure_stalls=False):
        """Record the largest heap of any node, and optionally another client's highest latency."""
        heap_samples, latencies, done = [], [], threading.Event()

        def sample_nodes():
            with self.system.connect() as connection:
                while not heap_samples or not done.wait(0.005 if measure_stalls else 0.1):
                    heap_samples.append(max(map(get_heap_bytes, self.system.get_pids())))
                    if measure_stalls:
                        started_at = time.perf_counter()
                        connection.call("XADD", "bystander", "MAXLEN", 1, "*", "n", 1)
                        latencies.append(time.perf_counter() - started_at)

        with ThreadPoolExecutor() as executor:
            sampler = executor.submit(sample_nodes)
            try:
                yield
            finally:
                done.set()
        sampler.result()
        self.record_result(
            f"{description}: largest heap", max(heap_samples) / 1e6, "MB", max_value=256
        )
        if measure_stalls:
            self.record_result(
                f"{description}: longest wait of another client",
                1000 * max(latencies),
                "ms",
                max_value=100,
            )

    def measure_restart(self, description, key):
        cluster, length = self.system.cluster, self.call("XLEN", key)
        cluster.kill()
        started_at = time.perf_counter()
        cluster.start()
        self.system.find_leader()
        check_equal("the length after a restart", self.call("XLEN", key), length)
        self.record_result(
            f"{description}: serving after kill -9 of all",
            time.perf_counter() - started_at,
            "s",
            max_value=5,
        )


def _get_directory_bytes(directory):
    total = 0
    for file in directory.rglob("*"):
        with suppress(FileNotFoundError):  # Log compaction deletes files concurrently.
            total += 512 * file.stat().st_blocks
    return total


@functools.cache
def _build_xadd_pool():
    return build_request_pool(
        lambda _: b"".join(encode_xadd() for _ in range(PIPELINE_DEPTH)), CONNECTION_COUNT
    )


def generate_order():
    return (
        *("order_id", random.randrange(10**9), "customer_id", random.randrange(10**6)),
        *("sku", f"SKU-{random.randrange(10**5):05}", "quantity", random.randint(1, 9)),
        *("price", f"{random.uniform(1, 500):.2f}"),
    )


def cycle_order_requests(*args):
    """Return an endless iterator of `args` commands, each with a five-field order event."""
    [requests] = build_request_pool(
        lambda _: b"".join(encode_command(*args, *generate_order()) for _ in range(PIPELINE_DEPTH)),
        1,
    )
    return itertools.cycle(requests)


def create_pending_entries(check, key, count):
    check.call("XGROUP", "CREATE", key, "g", 0)
    for index in range(count // 1000):
        read = ("GROUP", "g", f"c{index % 10}", "COUNT", 1000, "STREAMS", key, ">")
        check.discard_reply(encode_command("XREADGROUP", *read), 5 + ORDER_LINES * 1000)
    check_equal("the number pending", check.call("XPENDING", key, "g")[0], count)


def generate_requests(build_args, count):
    """Yield requests with the commands `build_args(number)`, for each number below `count`."""
    for start in range(0, count, PIPELINE_DEPTH):
        numbers = range(start, start + PIPELINE_DEPTH)
        yield b"".join(encode_command(*build_args(number)) for number in numbers)
