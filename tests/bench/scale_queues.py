"""Scale checks of work queues: timers, retention, ordered groups and idempotency keys."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor, wait

from tests.bench.resp import check_equal, encode_command
from tests.bench.scale_harness import (
    CONNECTION_COUNT,
    ORDER_LINES,
    STEP_TIMEOUT_SECONDS,
    create_pending_entries,
    cycle_order_requests,
    generate_order,
    generate_requests,
)
from tests.bench.workloads import create_queue_workload
from tests.support.cluster import wait_until

HOUR_MS = 3_600_000


def check_timers(check):
    count = check.scale_count(1_000_000)
    description = f"{count:,} scheduled and as many pending"
    check.call("XPOLICY", "SET", "jobs", "GROUP", "*", "REDELIVER", HOUR_MS)
    check.send_load(cycle_order_requests("XSCHEDULE", "later", "DELAY", HOUR_MS), count)
    check.send_load(cycle_order_requests("XADD", "jobs", "*"), count)
    create_pending_entries(check, "jobs", count)
    check.record_append_speed(description, min_value=90)
    delays = []
    with check.system.connect() as connection:
        for index in range(20):
            due_ms = int(1000 * time.time()) + 50
            connection.call("XSCHEDULE", f"soon:{index}", "AT", due_ms, "n", 1)
            connection.call("XREAD", "BLOCK", 0, "STREAMS", f"soon:{index}", 0)
            delays.append(1000 * time.time() - due_ms)
    check.record_result(
        f"{description}: latest arrival after due", max(delays), "ms", max_value=100
    )


def check_acked(check):
    """A steady queue, whose disk use is sampled while it runs."""
    check.call("XPOLICY", "SET", "s", "ACKED")
    seconds = check.scale_count(60, unit=2)
    with ThreadPoolExecutor() as executor:
        work = executor.submit(create_queue_workload(CONNECTION_COUNT, 100), check.system, seconds)
        sizes = []
        while not wait([work], timeout=0.1).done:
            sizes.append(check.get_disk_bytes())
    wait_until(lambda: check.call("XLEN", "s") == 0, timeout=1)
    growth = 100 * max(sizes) / max(sizes[: len(sizes) // 2])
    description = f"ACKED queue of {work.result().total:,}"
    check.record_result(
        f"{description}: peak disk use, relative to the first half", growth, "%", max_value=125
    )


def _create_ordered_group(check, key):
    check.call("XGROUP", "CREATE", key, "g", 0, "MKSTREAM")
    check.call("XPOLICY", "SET", key, "GROUP", "g", "ORDERBY", "k")


def check_locked_key(check):
    """An ordered group must pass over the backlog of one key to reach the entry of another."""
    count = check.scale_count(1_000_000)
    for key, read_options in (("blocking", ("BLOCK", 0)), ("polling", ())):
        description = f"{count:,} entries of a locked key, {key} reader"
        read = ("XREADGROUP", "GROUP", "g", "c", "COUNT", 1, *read_options, "STREAMS", key, ">")
        _create_ordered_group(check, key)
        check.send_load(cycle_order_requests("XADD", key, "*", "k", "locked"), count)
        other_id = check.call("XADD", key, "*", "k", "other")
        check.call(*read)
        check.system.wait_until_idle()
        with check.monitor_nodes(description, measure_stalls=True):
            started_at = time.perf_counter()
            reply = wait_until(functools.partial(check.call, *read), STEP_TIMEOUT_SECONDS, 0.1)
            seconds = time.perf_counter() - started_at
        check_equal("the ID of the delivered entry", reply[0][1][0][0], other_id)
        check.record_result(f"{description}: time to reach the other key", seconds, "s")


def check_distinct_keys(check):
    """Every entry of an ordered group has its own key, and stays pending."""
    count = check.scale_count(1_000_000)
    _create_ordered_group(check, "s")
    order = generate_order()[2:]
    check.send_load(generate_requests(lambda n: ("XADD", "s", "*", "k", n, *order), count), count)
    read = encode_command("XREADGROUP", "GROUP", "g", "c", "COUNT", 1000, "STREAMS", "s", ">")
    for stop in (count // 2000, count // 1000):
        with check.monitor_nodes(f"Locking up to {1000 * stop:,} keys", measure_stalls=True):
            while check.call("XPENDING", "s", "g")[0] < 1000 * stop:
                check.discard_reply(read, 5 + ORDER_LINES * 1000)


def check_idempotency(check):
    """Every entry has its own idempotency key, which is retained for a day."""
    count = check.scale_count(1_000_000)
    for step in range(1, 5):

        def build_xadd(number, producer=step):
            return ("XADD", "s", "IDMP", producer, number, "IDMPTTL", "DEFAULT", "*", "n", number)

        with check.monitor_nodes(f"Up to {step * count:,} idempotency keys"):
            check.send_load(generate_requests(build_xadd, count), count)
    check_equal("the length", check.call("XLEN", "s"), 4 * count)
