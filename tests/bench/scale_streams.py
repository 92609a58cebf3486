"""Scale checks of large streams, many streams, many readers and failover."""

import random
import resource
import select
import time
from contextlib import ExitStack
from statistics import median

from tests.bench.resp import check_equal, encode_command
from tests.bench.scale_harness import (
    ORDER_LINES,
    PIPELINE_DEPTH,
    create_pending_entries,
    cycle_order_requests,
    generate_order,
)
from tests.bench.servers import start_systems
from tests.support.cluster import NodeProcess, wait_until


def check_entries(check):
    count, pending = check.scale_count(50_000_000), check.scale_count(5_000_000)
    description = f"{count:,} entries, {pending:,} pending"
    with check.monitor_nodes(description):
        check.send_load(cycle_order_requests("XADD", "s", "*"), count)
        create_pending_entries(check, "s", pending)
        check.record_append_speed(description, min_value=80)
    check.measure_restart(description, "s")


def check_streams(check):
    count = check.scale_count(1_000_000)
    description = f"{count:,} streams"

    def generate_xadd_per_stream():
        template = encode_command("XADD", "order:0000000", "*", *generate_order()).replace(
            b":0000000", b":%07d"
        )
        for first in range(0, count, PIPELINE_DEPTH):
            yield template * PIPELINE_DEPTH % tuple(range(first, first + PIPELINE_DEPTH))

    with check.monitor_nodes(description):
        check.record_result(
            f"{description}: creation rate",
            check.send_load(generate_xadd_per_stream(), count).rate,
            "per second",
        )
        check.record_result(
            f"{description}: one more entry each",
            check.send_load(generate_xadd_per_stream(), count).rate,
            "per second",
        )
        check_equal("the number of streams", check.call("DBSIZE"), count)
        check.record_append_speed(description, min_value=80)
    check.measure_restart(description, "order:0000000")


def check_disk(check):
    count, orders = check.scale_count(20_000_000), cycle_order_requests("XADD", "s", "*")
    with start_systems(check.path / "redis", ["redis-plain"]) as systems:
        [redis], sampled = systems.values(), min(count, 1_000_000)
        check.send_load(orders, sampled, redis)
        with redis.connect() as connection:
            redis_bytes_per_entry = connection.call("MEMORY", "USAGE", "s", "SAMPLES", 0) / sampled
    check.send_load(orders, count)
    check.system.wait_until_idle()
    first = check.get_disk_bytes()
    check.record_result(
        f"{count:,} order events: disk per entry",
        first / count,
        "bytes",
        max_value=redis_bytes_per_entry,
    )
    check.call("XTRIM", "s", "MAXLEN", 0)
    check.system.wait_until_idle()
    check.send_load(orders, count)
    check.system.wait_until_idle()
    check.record_result(
        "trimmed and filled again: disk", 100 * check.get_disk_bytes() / first, "%", max_value=125
    )


def check_blocked(check):
    count = check.scale_count(10_000, unit=10)
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max_open_files, count + 1000), max_open_files))

    def measure_idle_cpu():
        check.system.wait_until_idle()
        before = check.system.get_cpu_seconds()
        time.sleep(3)
        return 100 * (check.system.get_cpu_seconds() - before) / 3

    baseline_cpu = measure_idle_cpu()
    with ExitStack() as stack, select.epoll() as poll:
        readers = []
        for index in range(count):
            readers.append(stack.enter_context(check.system.open_socket()))
            readers[-1].sendall(encode_command("XREAD", "BLOCK", 0, "STREAMS", f"s:{index}", "$"))
            poll.register(readers[-1], select.EPOLLIN)
        with check.system.leader.connect_redis() as client:
            wait_until(lambda: client.info("clients")["blocked_clients"] == count)
        description = f"{count:,} blocked readers"
        check.record_result(
            f"{description}: added idle CPU",
            measure_idle_cpu() - baseline_cpu,
            "% of a core",
            max_value=1.5,
        )
        writer, latencies = stack.enter_context(check.system.connect()), []
        for index in random.sample(range(count), min(count, 200)):
            started_at = time.perf_counter()
            writer.call("XADD", f"s:{index}", "*", "n", 1)
            woken = [descriptor for descriptor, _ in poll.poll(10)]
            latencies.append(time.perf_counter() - started_at)
            check_equal("the list of woken readers", woken, [readers[index].fileno()])
            readers[index].recv(4096)
        check.record_result(
            f"{description}: XADD that wakes one, p50", 1000 * median(latencies), "ms", max_value=5
        )


def check_stalls(check):
    count = check.scale_count(10_000_000)
    check.send_load(cycle_order_requests("XADD", "s", "*"), count)
    check.call("XGROUP", "CREATE", "s", "g", 0)
    check.system.wait_until_idle()
    with check.monitor_nodes(f"XRANGE of {count:,}", measure_stalls=True):
        check.discard_reply(encode_command("XRANGE", "s", "-", "+"), 1 + ORDER_LINES * count)
    with check.monitor_nodes(f"XREADGROUP of {count:,}", measure_stalls=True):
        read = encode_command("XREADGROUP", "GROUP", "g", "c", "STREAMS", "s", ">")
        check.discard_reply(read, 5 + ORDER_LINES * count)
    with check.monitor_nodes(f"DEL of {count:,}, all pending", measure_stalls=True):
        check_equal("the reply to DEL", check.call("DEL", "s"), 1)
        time.sleep(min(5, count / 1e6))  # Its space is freed in the background.


def check_scattered(check):
    """No two IDs are consecutive, as in a stream that gets less than an entry a millisecond."""
    count = check.scale_count(2_000_000)
    template = encode_command("XADD", "s", "00000000-0", *generate_order()).replace(
        b"00000000-0", b"%08d-0"
    )
    with check.system.connect() as connection:
        for first in range(1, count, 1000):
            connection.run_pipeline([template % ms for ms in range(first, first + 1000)])
    check.call("XGROUP", "CREATE", "s", "g", 0)
    check.system.wait_until_idle()
    for description, start in (("new", ">"), ("pending", 0)):
        with check.monitor_nodes(
            f"XREADGROUP of {count:,} scattered, {description}", measure_stalls=True
        ):
            read = encode_command("XREADGROUP", "GROUP", "g", "c", "STREAMS", "s", start)
            check.discard_reply(read, 5 + ORDER_LINES * count)


def check_failover(check):
    """Measure the longest pause for a follower's client when the leader is killed or stopped."""
    for fault, inject_fault, recover in (
        ("kill -9", NodeProcess.kill, lambda node: node.start(wait=True)),
        ("SIGSTOP", NodeProcess.pause, NodeProcess.resume),
    ):
        pauses = []
        for _ in range(check.scale_count(10, unit=1)):
            check.system.find_leader()
            leader = check.system.leader
            with check.system.connect(check.system.replica_address) as connection:
                connection.call("XADD", "s", "*", "n", 1)
                started_at = time.perf_counter()
                inject_fault(leader)
                connection.call("XADD", "s", "*", "n", 2)
                pauses.append(1000 * (time.perf_counter() - started_at))
            recover(leader)
            check.system.wait_until_idle()
        check.record_result(
            f"{fault} of the leader: longest pause", max(pauses), "ms", max_value=1000
        )
