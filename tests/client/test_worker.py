"""`run_worker`, with threads and under asyncio."""

import asyncio
import subprocess
import sys
import threading
import time

import pytest

import tidelog
from tests.support.cluster import wait_until
from tests.support.numbered_entries import generate_entries, get_numbers
from tidelog import Policy
from tidelog._abandoned import generate_consumer_name

# Each handler prints a line, and finishes only after the main thread has handled SIGTERM.
DRAINING_PROGRAM = """
import asyncio, os, signal, sys, time, tidelog
from tidelog._worker import _sigterm_listener
mode, address, key = sys.argv[1:]

def handle(message):
    os.write(1, b"started\\n")
    while not _sigterm_listener.signal_count:
        time.sleep(0.001)

async def run_async():
    async with tidelog.connect_async(address) as client:
        await client.stream(key).group("g").run_worker(
            lambda message: asyncio.to_thread(handle, message), concurrency=2
        )

if mode == "threads":
    tidelog.connect(address).stream(key).group("g").run_worker(handle, concurrency=2)
else:
    asyncio.run(run_async())
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
"""


@pytest.fixture
def group(stream):
    return stream.group("g", create=True)


@pytest.fixture(params=["threads", "asyncio"])
def run_worker(request, shared_cluster, group):
    """Run a worker with a blocking `handler`, through either client."""

    async def run_async(handler, **options):
        async with tidelog.connect_async(shared_cluster.grpc_addresses) as client:
            async_group = client.stream(group.stream).group("g")
            await async_group.run_worker(lambda item: asyncio.to_thread(handler, item), **options)

    if request.param == "threads":
        return group.run_worker
    return lambda handler, **options: asyncio.run(run_async(handler, **options))


def test_worker_acks_on_return_and_nacks_with_exception_text(run_worker, client, stream, group):
    dead_letters = client.stream(f"{stream.name}:dead")
    client.set_policy(
        Policy(stream.name, "g", max_deliveries=2, dead_letter_stream=dead_letters.name)
    )
    stream.append_many(generate_entries(20))
    received = []

    def handle(message):
        received.append(message)
        if message["n"] == b"7":
            raise ValueError("no such image")

    run_worker(handle, concurrency=3, limit=21)
    assert sorted(get_numbers(received)) == sorted([*range(20), 7])
    assert [item.text("tidelog-error") for item in dead_letters.range()] == [
        "ValueError: no such image"
    ]
    assert group.pending_summary().count == 0


def test_worker_runs_exactly_concurrency_handlers_at_once(run_worker, stream, group):
    stream.append_many(generate_entries(12))
    barrier, running, running_counts = threading.Barrier(4, timeout=10), set(), []

    def handle(message):
        running.add(message.id)
        barrier.wait()
        running_counts.append(len(running))
        barrier.wait()
        running.remove(message.id)

    run_worker(handle, concurrency=4, limit=12)
    assert (running_counts, group.pending_summary().count) == ([4] * 12, 0)


def test_worker_reads_streams_by_priority(run_worker, client, stream, group):
    low_stream = client.stream(f"{stream.name}:low")
    low_group = low_stream.group("g", create=True)
    low_stream.append_many(generate_entries(30))
    stream.append_many(generate_entries(30))
    received = []
    run_worker(received.append, lower_priority_streams=[low_stream.name], limit=60)
    assert [message.stream for message in received] == [stream.name] * 30 + [low_stream.name] * 30
    assert group.pending_summary().count == low_group.pending_summary().count == 0


def test_worker_backs_off_after_failures_without_policy(stream, group):
    stream.append({"n": 0})
    retry_times = []

    def handle(message):
        retry_times.append(time.monotonic())
        raise ConnectionError

    group.run_worker(handle, limit=3)
    # Only lower bounds, which load cannot break. The cluster's clock has a resolution of 1 ms.
    first, second, third = retry_times
    assert second - first > 0.09
    assert third - second > 0.19


def test_worker_requeues_only_entries_of_dead_workers(monkeypatch, stream, group):
    monkeypatch.setattr("tidelog._leases._ABANDONED_IDLE_MS", 1000)
    stream.append_many(generate_entries(2))
    group.read("named", count=1)
    abandoned_id = group.read(generate_consumer_name(), count=1)[0].id
    deliveries = []
    group.run_worker(lambda item: deliveries.append((item.id, item.delivery_count)), limit=1)
    assert deliveries == [(abandoned_id, 2)]
    assert group.pending_summary().consumers == {"named": 1}


def test_worker_does_not_ack_message_that_handler_nacked(stream, group):
    stream.append({"n": 0})
    group.run_worker(lambda message: message.nack(delay_ms=60_000), limit=1)
    assert [(row.consumer, row.deliveries) for row in group.pending()] == [(None, 1)]


def test_concurrent_worker_keeps_order_by_key(client, stream, group):
    client.set_policy(Policy(stream.name, "g", order_by="customer"))
    stream.append_many({"n": n, "customer": n % 3} for n in range(30))
    received = []
    group.run_worker(received.append, concurrency=4, limit=30)
    received.sort(key=lambda message: message["customer"])
    assert get_numbers(received) == [n for start in range(3) for n in range(start, 30, 3)]


def test_worker_stops_on_stop_event(run_worker, stream, group):
    stream.append_many(generate_entries(10))
    stop_event, received = threading.Event(), []

    def handle(message):
        received.append(message)
        if len(received) == 3:
            stop_event.set()

    run_worker(handle, stop_event=stop_event)
    assert get_numbers(received + group.read("other")) == [*range(10)]


def test_cancelled_worker_releases_running_messages_uncounted(shared_cluster, stream, group):
    stream.append_many(generate_entries(2))

    async def run_scenario():
        barrier = asyncio.Barrier(3)

        async def handle(message):
            await barrier.wait()
            await asyncio.Event().wait()

        async with tidelog.connect_async(shared_cluster.grpc_addresses) as client:
            async_group = client.stream(stream.name).group("g")
            worker = asyncio.create_task(async_group.run_worker(handle, concurrency=2))
            await barrier.wait()
            worker.cancel()
            with pytest.raises(asyncio.CancelledError):
                await worker

    asyncio.run(run_scenario())
    assert [(row.consumer, row.deliveries) for row in group.pending()] == [(None, 0)] * 2


def test_late_lease_renewal_pauses_handlers_temporarily(
    shared_cluster, client, stream, group, caplog
):
    client.set_policy(Policy(stream.name, "g", redeliver_ms=1000))
    stream.append_many(generate_entries(200))
    running_counts = [0, 0]

    async def wait_until_async(condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.01)

    async def run_scenario():
        events, stop_event = [asyncio.Event(), asyncio.Event()], asyncio.Event()

        async def handle(message):
            phase = int(events[0].is_set())
            running_counts[phase] += 1
            await events[phase].wait()

        async with tidelog.connect_async(shared_cluster.grpc_addresses) as async_client:
            async_group = async_client.stream(stream.name).group("g")
            worker = asyncio.create_task(
                async_group.run_worker(handle, concurrency=64, stop_event=stop_event)
            )
            await wait_until_async(lambda: running_counts[0] == 64)
            caplog.clear()
            async with asyncio.timeout(60):
                while "16 of concurrency=64 handlers" not in caplog.text:
                    await asyncio.sleep(0.5)
                    time.sleep(0.6)
                    await asyncio.sleep(0.1)
            events[0].set()
            await wait_until_async(lambda: running_counts[1] >= 16)
            assert running_counts[1] < 64
            await wait_until_async(lambda: running_counts[1] == 64)
            events[1].set()
            await asyncio.to_thread(
                wait_until, lambda: [(row.lag, row.pending) for row in stream.groups()] == [(0, 0)]
            )
            stop_event.set()
            await worker

    asyncio.run(run_scenario())
    assert list(group.pending()) == []


@pytest.mark.parametrize("mode", ["threads", "asyncio"])
def test_sigterm_drains_worker(mode, shared_cluster, stream, group):
    stream.append_many(generate_entries(10))
    address = shared_cluster.nodes[0].grpc_address
    command = [sys.executable, "-c", DRAINING_PROGRAM, mode, address, stream.name]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert [process.stdout.readline() for _ in range(2)] == [b"started\n"] * 2
            process.terminate()
            wait_until(lambda: process.poll() is not None)
        finally:
            process.kill()
        assert (process.returncode, process.stdout.read()) == (0, b"")
    assert group.pending_summary().consumers == {}
    assert get_numbers(group.read("other")) == [*range(2, 10)]


def test_worker_rejects_invalid_arguments(stream, group):
    async def handle_async(message):
        pass

    def generate_results(message):
        yield message

    async def generate_results_async(message):
        yield message

    with pytest.raises(TypeError, match="connect_async"):
        group.run_worker(handle_async)
    for handler in (generate_results, generate_results_async):
        with pytest.raises(TypeError, match="generator function"):
            group.run_worker(handler, idle_timeout_ms=1)
    with pytest.raises(ValueError, match="concurrency must be at least 1"):
        group.run_worker(print, concurrency=0)
    with pytest.raises(ValueError, match="must not repeat"):
        group.run_worker(print, lower_priority_streams=[stream.name])
    with pytest.raises(tidelog.NotFoundError):
        group.run_worker(print, concurrency=2, lower_priority_streams=[f"{stream.name}:missing"])
