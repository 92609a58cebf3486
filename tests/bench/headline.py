"""The headline benchmarks, with the project's targets for their ratios to Redis."""

from functools import partial

from tests.bench import nats
from tests.bench.workloads import (
    Benchmark,
    create_append_workload,
    create_queue_workload,
    create_range_workload,
    run_wake_workload,
)


def _create_benchmark(name, title, targets, workload, nats_workload=None, has_kvrocks=True):
    """`targets` are the minimum ratios to Redis with WAIT and without it."""
    targets = dict(zip(("redis", "redis-nowait"), targets, strict=True))
    references = ("kvrocks", "redis-plain") if has_kvrocks else ("redis-plain",)
    return Benchmark(name, title, workload, targets, references, nats_workload, has_fixed_rate=True)


BENCHMARKS = [
    _create_benchmark(
        *("xadd", "`XADD`, 8 connections, 128 deep", (3, 2)),
        create_append_workload(8, 128),
        nats.create_append_workload(8, 128),
    ),
    _create_benchmark(
        *("maxlen", "the same with `MAXLEN ~ 10000`", (4, 2)),
        create_append_workload(8, 128, options=("MAXLEN", "~", 10_000)),
        nats.create_append_workload(8, 128, max_length=10_000),
        has_kvrocks=False,  # It rejects `MAXLEN ~`.
    ),
    _create_benchmark(
        *("streams", "the same over 1,500 streams", (2, 1.5)),
        create_append_workload(8, 128, stream_count=1500),
    ),
    _create_benchmark(
        *("connections", "`XADD`, 64 connections, no pipeline", (2.5, 1.25)),
        create_append_workload(64, 1),
        nats.create_append_workload(64, 1),
    ),
    _create_benchmark(
        *("one", "`XADD`, one connection, no pipeline", (1.5, None)),
        create_append_workload(1, 1),
        nats.create_append_workload(1, 1),
    ),
    _create_benchmark(
        *("large", "`XADD` of 12 KB, 8 connections, 16 deep", (2.5, 1.5)),
        create_append_workload(8, 16, size=12_000),
        nats.create_append_workload(8, 16, size=12_000),
    ),
    _create_benchmark(
        *("queue", "add, group read and ack; 8 connections, 100 at a time", (4, 2)),
        create_queue_workload(8, 100),
        nats.create_queue_workload(8, 100),
    ),
    _create_benchmark(
        *("queue-one", "the same, 32 connections, one at a time", (2, 1.25)),
        create_queue_workload(32, 1),
        nats.create_queue_workload(32, 1),
    ),
    _create_benchmark(
        *("xrange", "`XRANGE COUNT 100` through history, 8 connections", (1.5, 1.5)),
        create_range_workload(8, 100, history_length=300_000),
    ),
    Benchmark(
        *("wake", "`XADD` to a blocked `XREAD` on another node"),
        *(run_wake_workload, {"redis": 1}),
        nats_workload=nats.run_wake_workload,
        by_latency=True,
    ),
    Benchmark(
        *("wake-group", "`XADD` to a blocked `XREADGROUP` on another node"),
        *(partial(run_wake_workload, has_group=True), {"redis": 1}),
        by_latency=True,
    ),
]
