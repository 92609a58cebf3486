"""Concurrent writes share batches, and each keeps its own outcome."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import tidelog
from tests.support.cluster import Cluster
from tidelog._tasks import AsyncioSemaphore


def record_calls(monkeypatch, client):
    """Return a list that receives the method of each later call that is not a stream."""
    transport, methods = client._mode.engine.transport, []
    start_call = transport.call

    def start_recorded_call(address, method, *args):
        methods.append(method)
        return start_call(address, method, *args)

    monkeypatch.setattr(transport, "call", start_recorded_call)
    return methods


def test_concurrent_appends_of_tasks_share_calls(monkeypatch, shared_cluster, stream):
    async def append_concurrently():
        async with tidelog.connect_async(shared_cluster.grpc_addresses) as client:
            methods = record_calls(monkeypatch, client)
            await client.stream(stream.name).length()
            appends = (client.stream(stream.name).append({"n": n}) for n in range(1500))
            return await asyncio.gather(*appends), methods

    ids, methods = asyncio.run(append_concurrently())
    assert {entry.id: int(entry["n"]) for entry in stream.range()} == dict(
        zip(ids, range(1500), strict=True)
    )
    assert methods.count("Streams/OpenSession") == 2
    # The length, the two appends that did not queue, and two batches.
    assert methods.count("Streams/Batch") == 5


def test_concurrent_transactions_of_threads_share_sessions(client, stream):
    def commit_result(message):
        barrier.wait(60)
        with message.transaction() as transaction:
            transaction.stream(f"{stream.name}:results").append({"n": message["n"]})
        return transaction.ids[0]

    stream.append_many({"n": n} for n in range(50))
    group = stream.group("g", create=True)
    messages, barrier = group.read("c"), threading.Barrier(50)
    group.claim("other", messages[25], min_idle_ms=0)
    with ThreadPoolExecutor(50) as executor:
        futures = [executor.submit(commit_result, message) for message in messages]
    assert isinstance(futures[25].exception(), tidelog.NotOwnerError)
    results = {
        entry.id: int(entry["n"]) for entry in client.stream(f"{stream.name}:results").range()
    }
    assert results == {future.result(): n for n, future in enumerate(futures) if n != 25}
    assert len(client._mode.engine.router.seed_shard.idle_sessions) <= 2


def test_worker_with_many_tasks_has_few_spurious_wakeups(monkeypatch, shared_cluster, stream):
    async def count_wakeups(semaphore, timeout):
        counts["wakeups"] += 1
        return await acquire(semaphore, timeout)

    async def commit_result(message):
        async with message.transaction() as transaction:
            transaction.stream(f"{stream.name}:results").append({"n": message["n"]})

    async def run_worker():
        async with tidelog.connect_async(shared_cluster.grpc_addresses) as client:
            group = client.stream(stream.name).group("g", create=True)
            await group.run_worker(commit_result, concurrency=300, limit=900)
            return await client.stream(f"{stream.name}:results").length()

    stream.append_many({"n": n} for n in range(900))
    counts, acquire = Counter(), AsyncioSemaphore.acquire
    monkeypatch.setattr(AsyncioSemaphore, "acquire", count_wakeups)
    assert asyncio.run(run_worker()) == 900
    # A job waits for its message and for its commit. Spurious wakeups would starve the event loop.
    assert counts["wakeups"] < 4 * 900


def test_rejection_and_cancellation_affect_only_their_own_write(shared_cluster, stream):
    async def append_concurrently():
        async with tidelog.connect_async(shared_cluster.grpc_addresses) as client:
            target = client.stream(stream.name)
            await target.length()
            # The node rejects a whole batch that has the ID 0-0.
            appends = [target.append({"n": n}, id="0-0" if n == 5 else None) for n in range(10)]
            tasks = list(map(asyncio.create_task, appends))
            await asyncio.sleep(0)
            tasks[7].cancel()
            return await asyncio.gather(*tasks, return_exceptions=True)

    outcomes = asyncio.run(append_concurrently())
    assert isinstance(outcomes[5], tidelog.CommandError)
    assert isinstance(outcomes[7], asyncio.CancelledError)
    assert sorted(int(entry["n"]) for entry in stream.range()) == [0, 1, 2, 3, 4, 6, 8, 9]


def test_queued_writes_time_out_unsent_or_outlast_an_outage(tmp_path):
    async def append_during_outage(cluster):
        async with tidelog.connect_async(cluster.grpc_addresses, timeout=60) as client:
            stream = client.stream("s")
            await stream.append({"n": -1})
            cluster.kill()
            with pytest.raises(tidelog.UnavailableError):
                await stream.length(timeout=0.2)
            tasks = [asyncio.create_task(stream.append({"n": n})) for n in range(10)]
            await asyncio.sleep(0)
            with pytest.raises(tidelog.UnavailableError, match=r"not sent in 0\.1 s"):
                await stream.append({"n": 99}, timeout=0.1)
            await asyncio.to_thread(cluster.start)
            await asyncio.gather(*tasks)
            return sorted([int(entry["n"]) async for entry in stream.range()])

    with Cluster(tmp_path, size=1) as cluster:
        assert asyncio.run(append_during_outage(cluster)) == list(range(-1, 10))
