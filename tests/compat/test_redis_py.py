"""redis-py, unmodified: sync and asyncio, pipelines and locks."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import redis.asyncio
from redis.exceptions import LockNotOwnedError

from tests.support.cluster import wait_until


@pytest.fixture(params=[2, 3], ids=["resp2", "resp3"])
def clients(request, any_ports):
    clients = [redis.Redis(port=port, protocol=request.param) for port in any_ports]
    yield clients
    for client in clients:
        client.close()


def test_consumer_group_works_across_nodes(clients):
    producer, worker, claimer = clients
    producer.xgroup_create("jobs", "workers", mkstream=True)
    ids = [producer.xadd("jobs", {"n": n}, maxlen=1000) for n in range(5)]
    assert worker.xreadgroup("workers", "first", {"jobs": ">"}, count=3, block=100)
    assert worker.xack("jobs", "workers", ids[0]) == 1
    _, claimed, _ = claimer.xautoclaim("jobs", "workers", "second", 0)
    assert claimed == [(ids[1], {b"n": b"1"}), (ids[2], {b"n": b"2"})]
    pending = producer.xpending_range("jobs", "workers", "-", "+", 10)
    assert [(row["consumer"], row["times_delivered"]) for row in pending] == [(b"second", 2)] * 2
    assert [group["lag"] for group in producer.xinfo_groups("jobs")] == [2]
    assert producer.xinfo_stream("jobs", full=True)["length"] == 5


@pytest.mark.parametrize("transaction", [True, False])
def test_pipeline_keeps_order_and_continues_after_error(clients, transaction):
    pipeline = clients[0].pipeline(transaction)
    for n in range(300):
        pipeline.xadd("s", {"n": n})
    pipeline.xlen("s").xadd("s", {"n": "late"}, id="1-1").xtrim("s", 1, approximate=False)
    *ids, length, error, trimmed = pipeline.execute(raise_on_error=False)
    assert len(set(ids)) == length == 300
    assert isinstance(error, redis.ResponseError)
    assert trimmed == 299
    assert clients[1].xrange("s") == [(ids[-1], {b"n": b"299"})]


def test_watch_prevents_lost_updates_across_nodes(clients):
    def increment_counter(pipeline):
        value = int(pipeline.get("counter") or 0)
        pipeline.multi()
        pipeline.set("counter", value + 1)

    def run_increments(client):
        for _ in range(15):
            client.transaction(increment_counter, "counter")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_increments, clients))
    assert clients[0].get("counter") == b"45"


def test_lock_can_be_acquired_extended_and_released(clients):
    lock = clients[0].lock("lock", timeout=100)
    with lock:
        assert not clients[1].lock("lock").acquire(blocking=False)
        lock.extend(1000)
        assert 1000 < clients[2].ttl("lock") <= 1100
        lock.reacquire()
        assert 0 < clients[2].ttl("lock") <= 100
    assert not clients[1].exists("lock")


def test_lock_release_fails_after_expiry(clients):
    lock = clients[0].lock("lock", timeout=0.02)
    assert lock.acquire()
    assert clients[1].lock("lock").acquire(blocking_timeout=30)
    with pytest.raises(LockNotOwnedError):
        lock.release()


def test_pexpire_removes_stream_on_every_node(clients):
    clients[0].pipeline().xadd("reply", {"f": "v"}).pexpire("reply", 20).execute()
    wait_until(lambda: not clients[1].exists("reply"))
    assert clients[2].xlen("reply") == 0
    assert clients[0].keys() == []


def test_scan_cursor_is_valid_on_every_node(clients):
    pipeline = clients[0].pipeline()
    for n in range(100):
        pipeline.xadd(f"stream:{n}", {"f": "v"}).set(f"stream:{n}:offset", 0)
    pipeline.execute()
    cursor, found_keys, call_count = 0, [], 0
    while cursor or not call_count:
        cursor, keys = clients[call_count % 3].scan(cursor, "stream:1*", 30, _type="stream")
        assert cursor < 2**53
        found_keys += keys
        call_count += 1
    assert call_count > 3
    assert set(found_keys) == {b"stream:1", *(b"stream:%d" % n for n in range(10, 20))}


def test_asyncio_client_supports_blocking_reads_locks_and_pipelines(any_ports):
    async def run_clients():
        async with (
            redis.asyncio.Redis(port=any_ports[0]) as reader,
            redis.asyncio.Redis(port=any_ports[1]) as writer,
        ):
            read = asyncio.create_task(reader.xread({"s": "0"}, block=0))
            async with writer.lock("lock", timeout=100), writer.pipeline() as pipeline:
                entry_id, count = await pipeline.xadd("s", {"f": "v"}).incr("count").execute()
            assert await read == [[b"s", [(entry_id, {b"f": b"v"})]]]
            assert (count, await reader.exists("lock")) == (1, 0)

    asyncio.run(run_clients())
