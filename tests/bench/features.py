"""The benchmarks beyond the headline ones. None may be three times slower than Redis."""

import copy
import functools
import itertools
import re
import time

from tests.bench import tool
from tests.bench.load import build_request_pool, run_load
from tests.bench.payloads import generate_payload
from tests.bench.resp import check_equal, encode_bulk_strings, encode_command
from tests.bench.servers import SystemSetup
from tests.bench.workloads import (
    ENTRY_LINES,
    FRAMED_ID,
    ID_LINES,
    RANDOM_ID,
    Benchmark,
    build_command,
    build_xadd,
    check_entries_added,
    create_append_workload,
    create_queue_workload,
    create_range_workload,
    create_write_workload,
    encode_xadd,
    fill_stream,
)

# A placeholder in a pre-encoded request, replaced by a number that increases on every send.
SERIAL = b"#serial#####"
SLOW_DISK = SystemSetup(sync_delay_ms=2)
_MIN_RATIO = 1 / 3


def _build_many_field_xadd():
    fields = [arg for index in range(50) for arg in (f"field-{index}", "__rand_int__")]
    return build_command("XADD", "s", "*", *fields)


def _build_transaction():
    return [[b"MULTI"], *(build_xadd() for _ in range(10)), [b"EXEC"]]


def _build_mixed_commands():
    last_entry = build_command("XREVRANGE", "s", "+", "-", "COUNT", 1)
    return [build_xadd(), build_command("XLEN", "s"), last_entry]


def _concatenate_sequences(build_sequence, count):
    return [command for _ in range(count) for command in build_sequence()]


def _encode_explicit_id_xadd(connection, pipeline_index):
    return encode_command(
        "XADD", f"s:{connection}", SERIAL + b"-%d" % pipeline_index, "data", generate_payload(100)
    )


def _encode_huge_xadd(connection, pipeline_index):
    return encode_xadd(f"s:{connection}", size=1 << 20)


def create_encoded_append_workload(encode_append, connection_count, depth):
    """Return a workload with one stream per connection, which valkey-benchmark cannot send.

    It has no counter for each connection, and Linux limits each of its arguments to 128 KiB.
    """
    requests = functools.cache(
        lambda: build_request_pool(
            lambda connection_index: b"".join(
                encode_append(connection_index, index) for index in range(depth)
            ),
            connection_count,
        )
    )

    def generate_steps(system, connection_requests):
        for serial, request in enumerate(
            itertools.cycle(connection_requests), start=10 ** (len(SERIAL) - 1)
        ):
            yield system.build_write_step(
                request.replace(SERIAL, b"%d" % serial), ID_LINES * depth, depth
            )

    def run_workload(system, seconds):
        sample = run_load(
            system,
            [generate_steps(system, connection_requests) for connection_requests in requests()],
            seconds,
        )
        check_entries_added(
            system, sample.total, [f"s:{index}" for index in range(connection_count)]
        )
        return sample

    return run_workload


def create_pending_workload(count, command, **load_options):
    """Return a workload on `count` pending entries: "few" owns the last 100, "many" the rest."""
    load = tool.Load([build_command(*command.split())], 4, key_count=count - 100, **load_options)

    def run_workload(system, seconds):
        fill_stream(system, count)
        with system.connect() as connection:
            connection.call("XGROUP", "CREATE", "s", "g", 0)
            for consumer in ["many"] * (count // 100 - 1) + ["few"]:
                connection.call(
                    "XREADGROUP", "GROUP", "g", consumer, "COUNT", 100, "STREAMS", "s", ">"
                )
            check_equal("the number pending", connection.call("XPENDING", "s", "g")[0], count)
        system.wait_until_idle()
        return tool.measure_peak(system, load, seconds)

    return run_workload


def run_fan_out_workload(system, seconds, groups=100, batch=10, connection_count=4):
    """Each connection adds to its own stream, then reads and acknowledges for every group."""
    names = [f"g{index}" for index in range(groups)]
    find_ids = re.compile(FRAMED_ID).findall

    def generate_steps(key):
        read = ("COUNT", batch, "STREAMS", key, ">")
        reads = b"".join(encode_command("XREADGROUP", "GROUP", name, "c", *read) for name in names)
        reads = system.build_write_step(reads, groups * (5 + ENTRY_LINES * batch))
        acks = [
            b"*%d\r\n%b" % (3 + batch, encode_bulk_strings("XACK", key, name)) for name in names
        ]
        while True:
            add = b"".join(encode_xadd(key) for _ in range(batch))
            ids = b"".join(find_ids((yield system.build_write_step(add, ID_LINES * batch))))
            yield reads
            acknowledged = b":%d\r\n" % batch * groups
            yield system.build_write_step(
                ids.join(acks) + ids, groups, groups * batch, acknowledged
            )

    keys = [f"s:{index}" for index in range(connection_count)]
    with system.connect() as connection:
        connection.run_pipeline(
            [
                encode_command("XGROUP", "CREATE", key, name, 0, "MKSTREAM")
                for key in keys
                for name in names
            ]
        )
    sample = run_load(system, map(generate_steps, keys), seconds)
    check_entries_added(system, sample.total // groups, keys)
    return sample


def route_to_follower(workload):
    """Run `workload` on a Tidelog follower. Redis replicas reject writes, so it is unchanged."""

    def run_on_follower(system, seconds):
        if system.name == "tidelog":
            system = copy.copy(system)
            system.address = system.replica_address
        return workload(system, seconds)

    return run_on_follower


def require_sync_delay(workload):
    def run_and_check(system, seconds):
        sample = workload(system, seconds)
        with system.connect() as connection:
            started_at = time.perf_counter()
            connection.call("SET", "probe", 1)
            latency_ms = 1000 * (time.perf_counter() - started_at)
        check_equal(
            "whether a write waited for a sync", latency_ms >= SLOW_DISK.sync_delay_ms, True
        )
        return sample

    return run_and_check


def _create_benchmark(name, title, workload, **options):
    return Benchmark(name, title, workload, {"redis": _MIN_RATIO}, **options)


def _create_pending_benchmarks(name, title, command, **load_options):
    """Return benchmarks at two pending list lengths, which show how the cost scales."""
    return [
        _create_benchmark(
            f"{name}-{count // 1000}k",
            f"{title}, {count:,} pending",
            create_pending_workload(count, command, **load_options),
        )
        for count in (30_000, 300_000)
    ]


def _create_setting_benchmarks(name, title, wrap_workload=lambda workload: workload, **options):
    """Return the main workloads, as `wrap_workload` and `options` change them."""
    workloads = {
        "xadd": ("`XADD`, 128 deep", create_append_workload(8, 128)),
        "connections": ("`XADD`, 64 connections", create_append_workload(64, 1)),
        "one": ("`XADD`, one connection", create_append_workload(1, 1)),
        "queue": ("add, group read and ack", create_queue_workload(8, 100)),
    }
    return [
        _create_benchmark(
            f"{name}-{suffix}", f"{title}: {text}", wrap_workload(workload), **options
        )
        for suffix, (text, workload) in workloads.items()
    ]


BENCHMARKS = [
    _create_benchmark(
        "fields",
        "`XADD` of 50 fields",
        create_write_workload([_build_many_field_xadd()] * 32, 8, 32),
    ),
    _create_benchmark(
        "huge",
        "`XADD` of 1 MiB, 4 connections",
        create_encoded_append_workload(_encode_huge_xadd, 4, 1),
    ),
    _create_benchmark(
        "explicit",
        "`XADD` with explicit IDs",
        create_encoded_append_workload(_encode_explicit_id_xadd, 8, 128),
    ),
    _create_benchmark(
        "multi",
        "`MULTI` of 10 `XADD`s",
        create_write_workload(_concatenate_sequences(_build_transaction, 8), 8, 80),
    ),
    _create_benchmark(
        "exact-trim",
        "`XADD` with `MAXLEN = 10000`",
        create_append_workload(8, 128, options=("MAXLEN", 10_000)),
    ),
    _create_benchmark(
        "mixed",
        "pipelines of `XADD`, `XLEN` and `XREVRANGE`",
        create_write_workload(_concatenate_sequences(_build_mixed_commands, 32), 8, 32),
    ),
    _create_benchmark("groups", "100 groups read and ack each entry", run_fan_out_workload),
    *_create_pending_benchmarks(
        *("autoclaim", "`XAUTOCLAIM`", f"XAUTOCLAIM s g other 0 {RANDOM_ID}"),
        entries=100,
        is_write=True,
    ),
    *_create_pending_benchmarks(
        "pending", "`XPENDING` pages", f"XPENDING s g {RANDOM_ID} + 100", entries=100
    ),
    *_create_pending_benchmarks(
        "pending-own", "`XPENDING` of one consumer", "XPENDING s g - + 100 few", entries=100
    ),
    *_create_pending_benchmarks(
        "pending-idle", "`XPENDING IDLE` that finds none", "XPENDING s g IDLE 3600000 - + 100"
    ),
    *_create_pending_benchmarks("pending-sum", "`XPENDING` summary", "XPENDING s g"),
    *_create_setting_benchmarks("follower", "on a follower", route_to_follower),
    _create_benchmark(
        "follower-xrange",
        "on a follower: `XRANGE COUNT 100`",
        route_to_follower(create_range_workload(8, 100, 30_000)),
    ),
    *_create_setting_benchmarks("tls", "TLS", setup=SystemSetup(tls=True)),
    *_create_setting_benchmarks("sync", "2 ms sync", require_sync_delay, setup=SLOW_DISK),
]
