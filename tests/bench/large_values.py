"""`python -m tests.bench.large_values [TYPE...]`: one huge value against one of 1,000 elements.

Each value has a single-node cluster to itself, so that a node's heap and CPU time belong to it.
"""

import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import click
import psutil
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from tests.bench.resp import BenchError, BlockingConnection, check_equal, encode_command
from tests.bench.system import get_heap_bytes
from tests.support.cluster import HOST, Cluster

SMALL_COUNT = 1000
MAX_HEAP_MB = 256

_KEY = "value"
_FILL_BATCH_SIZE = 1000
_PIPELINE_DEPTH = 100
# The two nodes alternate this often, so that a drift in the machine's speed favours neither.
_LATENCY_ROUNDS = 10
# Long enough for the checkpoint of an idle node, and for the first garbage collection after DEL.
_SETTLE_SECONDS = 7


def get_member(number):
    """Return 16 bytes, in an order that is unrelated to `number`."""
    return xxh3_64_hexdigest(b"%d" % number)


def get_score(number):
    return xxh3_64_intdigest(b"score %d" % number) >> 24


class LargeValue:
    """A value on a node. It has `count` members, which are numbered from `first_number`."""

    def __init__(self, node, connection, count):
        self.connection = connection
        self.count = count
        self.first_number = 0
        self.process = psutil.Process(node.process.pid)
        self._random = random.Random(0)

    def get_cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])

    def choose_index(self):
        return self._random.randrange(self.count)

    def choose_member(self):
        return get_member(self.first_number + self.choose_index())

    def choose_increment(self):
        return self._random.randrange(-(1 << 39), 1 << 39)

    def replace_member(self):
        """Return the number of a new member, and that of the oldest one, which it replaces."""
        self.first_number += 1
        return self.first_number + self.count - 1, self.first_number - 1


@dataclass(frozen=True)
class DataType:
    """Each of `operations` returns commands that together leave the value's size unchanged."""

    add_command: str
    count_command: str
    build_element: Callable[[int], tuple]
    operations: list[Callable[[LargeValue], list[tuple]]]


def _push_and_pop(value):
    return [("RPUSH", get_member(value.replace_member()[0])), ("LPOP",)]


def _set_and_delete(value):
    new_number, old_number = value.replace_member()
    return [("HSET", get_member(new_number), new_number), ("HDEL", get_member(old_number))]


def _add_and_remove(value):
    new_number, old_number = value.replace_member()
    return [
        ("ZADD", get_score(new_number), get_member(new_number)),
        ("ZREM", get_member(old_number)),
    ]


def _add_last_and_pop(value):
    number = value.replace_member()[0]
    return [("ZADD", (1 << 50) + number, get_member(number)), ("ZPOPMIN",)]


DATA_TYPES = {
    "list": DataType(
        "RPUSH",
        "LLEN",
        lambda number: (get_member(number),),
        [lambda value: [("LINDEX", value.choose_index())], _push_and_pop],
    ),
    "hash": DataType(
        "HSET",
        "HLEN",
        lambda number: (get_member(number), number),
        [lambda value: [("HGET", value.choose_member())], _set_and_delete],
    ),
    "zset": DataType(
        "ZADD",
        "ZCARD",
        lambda number: (get_score(number), get_member(number)),
        [
            lambda value: [("ZSCORE", value.choose_member())],
            lambda value: [("ZRANK", value.choose_member())],
            lambda value: [("ZINCRBY", value.choose_increment(), value.choose_member())],
            _add_and_remove,
            # It must be last, because it removes members that `choose_member` may return.
            _add_last_and_pop,
        ],
    ),
}


@contextmanager
def start_value(path, count):
    with Cluster(path, size=1) as cluster:
        node = cluster.get_leader()
        if "uncompiled" in node.read_log():
            click.echo("Tidelog is uncompiled: point TIDELOG_TEST_PYTHON at a build.", err=True)
        with BlockingConnection((HOST, node.resp_port)) as connection:
            yield LargeValue(node, connection, count)


@contextmanager
def sample_heap(pid):
    """Yield a list that receives the process's heap size every 20 ms."""
    samples, done = [get_heap_bytes(pid)], threading.Event()

    def append_samples():
        while not done.wait(0.02):
            samples.append(get_heap_bytes(pid))

    with ThreadPoolExecutor() as executor:
        sampler = executor.submit(append_samples)
        try:
            yield samples
        finally:
            done.set()
    sampler.result()


def fill_value(value, data_type):
    for start in range(0, value.count, _FILL_BATCH_SIZE):
        numbers = range(start, min(start + _FILL_BATCH_SIZE, value.count))
        args = [argument for number in numbers for argument in data_type.build_element(number)]
        value.connection.call(data_type.add_command, _KEY, *args)


def _build_commands(value, operation, count):
    """Return the name and the encoding of at least `count` commands."""
    commands = []
    while len(commands) < count:
        commands += [(name, encode_command(name, _KEY, *args)) for name, *args in operation(value)]
    return commands


def _run_commands(value, commands, depth):
    replies = value.connection.run_pipeline([encoded for _, encoded in commands], depth)
    if None in replies or [] in replies:
        raise BenchError(f"{commands[0][0]} or the command after it found no element")


def measure_latency(values, operation, count):
    """Return, for each of `values`, the median microseconds of each command of `operation`."""
    samples = [{} for _ in values]
    for _ in range(_LATENCY_ROUNDS):
        for value, samples_by_name in zip(values, samples, strict=True):
            for command in _build_commands(value, operation, count / _LATENCY_ROUNDS):
                start = time.perf_counter()
                _run_commands(value, [command], 1)
                samples_by_name.setdefault(command[0], []).append(time.perf_counter() - start)
    return [{name: 1e6 * median(times) for name, times in row.items()} for row in samples]


def measure_cpu(value, operation, count):
    """Return the node's CPU microseconds for each pipelined command, checkpoints included."""
    # After this warm-up, as many changes await a checkpoint at the start as at the end.
    _run_commands(value, _build_commands(value, operation, count / 4), _PIPELINE_DEPTH)
    commands = _build_commands(value, operation, count)
    initial_seconds = value.get_cpu_seconds()
    _run_commands(value, commands, _PIPELINE_DEPTH)
    return 1e6 * (value.get_cpu_seconds() - initial_seconds) / len(commands)


def report_operation(values, operation, request_count):
    small_latencies, large_latencies = measure_latency(values, operation, request_count / 25)
    cpu_times = [measure_cpu(value, operation, request_count) for value in values]
    for name, latency in small_latencies.items():
        click.echo(f"  {name}, median latency: {_format_pair(latency, large_latencies[name])}")
    click.echo(f"  {' and '.join(small_latencies)}, CPU: {_format_pair(*cpu_times)}")


def _format_pair(small_us, large_us):
    ratio = f"{large_us / small_us:.1f}x" if small_us else "too few requests"
    return f"{small_us:.0f} and {large_us:.0f} µs ({ratio})"


def report_type(name, path, count, request_count):
    """Print the figures of one type. Return whether the heap stayed within its limit."""
    data_type = DATA_TYPES[name]
    click.echo(f"{name} of {SMALL_COUNT:,} and of {count:,} elements")
    with (
        start_value(path / "small", SMALL_COUNT) as small,
        start_value(path / "large", count) as large,
        sample_heap(large.process.pid) as heap_samples,
    ):
        fill_value(small, data_type)
        start, initial_seconds = time.perf_counter(), large.get_cpu_seconds()
        fill_value(large, data_type)
        click.echo(
            f"  fill: {time.perf_counter() - start:.0f} s, and "
            f"{1e6 * (large.get_cpu_seconds() - initial_seconds) / count:.1f} µs of CPU for each "
            f"element, with a heap of {max(heap_samples) / 1e6:.0f} MB"
        )
        time.sleep(_SETTLE_SECONDS)
        for operation in data_type.operations:
            report_operation([small, large], operation, request_count)
        for value in (small, large):
            size = value.connection.call(data_type.count_command, _KEY)
            check_equal(data_type.count_command, size, value.count)
        start = time.perf_counter()
        check_equal("the reply to DEL", large.connection.call("DEL", _KEY), 1)
        click.echo(f"  DEL: {1000 * (time.perf_counter() - start):.1f} ms")
        time.sleep(_SETTLE_SECONDS)
    click.echo(f"  largest heap: {max(heap_samples) / 1e6:.0f} MB")
    return max(heap_samples) < MAX_HEAP_MB * 1e6


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(DATA_TYPES)))
@click.option("--count", type=click.IntRange(1), default=10_000_000, help="Elements.")
@click.option("--requests", "request_count", type=click.IntRange(1), default=100_000)
@click.option("--data", type=click.Path(exists=True, file_okay=False), help="The disk to use.")
def main(names, count, request_count, data):
    """Fill a value of each type in NAMES, or of all, and time commands on its random elements.

    Nodes run in the Python that $TIDELOG_TEST_PYTHON names. Exits with status 1 if a node's heap
    reaches 256 MB.
    """
    results = []
    for name in names or DATA_TYPES:
        with tempfile.TemporaryDirectory(prefix="tidelog-large-", dir=data) as directory:
            try:
                results.append(report_type(name, Path(directory), count, request_count))
            except BenchError as error:
                sys.exit(f"Error: {error}")
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
