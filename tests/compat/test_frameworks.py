"""FastStream, taskiq and walrus, unmodified."""

import asyncio
import contextlib
import datetime

import redis
import walrus
from faststream.redis import RedisBroker, StreamSub
from taskiq.api import run_receiver_task
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from tests.support.cluster import wait_until


def build_url(port):
    return f"redis://127.0.0.1:{port}"


def run_with_timeout(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


async def receive_messages(ports, subscription, count, messages=()):
    """Return `count` messages received on one node while `messages` are published on another."""
    received = asyncio.Queue()
    consumer = RedisBroker(build_url(ports[0]), logger=None)

    @consumer.subscriber(stream=subscription)
    async def handle_message(body):
        received.put_nowait(body)

    async with RedisBroker(build_url(ports[1]), logger=None) as producer, consumer:
        await consumer.start()
        for message in messages:
            await producer.publish(message, stream=subscription.name)
        return [await received.get() for _ in range(count)]


def get_pending_count(port, stream, group):
    with redis.Redis(port=port) as client:
        return client.xpending(stream, group)["pending"]


def test_faststream_group_subscriber_receives_and_acknowledges(any_ports):
    orders = [{"n": n} for n in range(5)]
    subscription = StreamSub("orders", group="billing", consumer="one")
    assert run_with_timeout(receive_messages(any_ports, subscription, 5, orders)) == orders
    wait_until(lambda: get_pending_count(any_ports[2], "orders", "billing") == 0)


def test_faststream_batch_subscriber_receives_batches(any_ports):
    with redis.Redis(port=any_ports[2]) as client:
        for n in range(6):
            client.xadd("orders", {"n": n})
    subscription = StreamSub("orders", batch=True, max_records=3, last_id="0")
    batches = run_with_timeout(receive_messages(any_ports, subscription, 2))
    assert [[int(order["n"]) for order in batch] for batch in batches] == [[0, 1, 2], [3, 4, 5]]


def test_faststream_subscriber_claims_idle_entry(any_ports):
    with redis.Redis(port=any_ports[2]) as client:
        client.xadd("orders", {"item": "rope"})
        client.xgroup_create("orders", "billing", "0")
        client.xreadgroup("billing", "crashed", {"orders": ">"})
    subscription = StreamSub("orders", group="billing", consumer="rescuer", min_idle_time=1)
    assert run_with_timeout(receive_messages(any_ports, subscription, 1)) == [{"item": "rope"}]
    wait_until(lambda: get_pending_count(any_ports[2], "orders", "billing") == 0)


def test_faststream_request_receives_response(any_ports):
    async def send_request():
        server = RedisBroker(build_url(any_ports[0]), logger=None)

        @server.subscriber(stream=StreamSub("questions", group="answering", consumer="one"))
        async def double(number: int):
            return number * 2

        async with RedisBroker(build_url(any_ports[1]), logger=None) as client, server:
            await server.start()
            return await (await client.request(21, stream="questions")).decode()

    assert run_with_timeout(send_request()) == 42


def test_taskiq_runs_tasks_and_keeps_their_results(any_ports):
    async def run_tasks():
        results = RedisAsyncResultBackend(
            build_url(any_ports[1]), result_ex_time=600, keep_results=False
        )
        # With a socket_timeout, redis-py sends through asyncio.wait_for, which on Python 3.11
        # discards a cancellation that arrives as the send completes. taskiq cancels its read loop
        # once and then awaits it in a shielded scope, so the worker would never stop.
        broker = RedisStreamBroker(
            build_url(any_ports[0]), maxlen=1000, socket_timeout=None
        ).with_result_backend(results)

        @broker.task(task_name="add")
        async def add(left, right):
            return left + right

        await broker.startup()
        worker = asyncio.create_task(run_receiver_task(broker))
        sums = []
        # Send tasks one at a time, so that the broker claims idle tasks under its lock between
        # reads.
        for n in range(3):
            task = await add.kiq(n, 10)
            sums.append((await task.wait_result(check_interval=0.01)).return_value)
        worker.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await worker
        await broker.shutdown()
        return sums

    assert run_with_timeout(run_tasks()) == [10, 11, 12]


def test_walrus_streams_groups_and_time_series(any_ports):
    with walrus.Database(port=any_ports[0]) as writer, walrus.Database(port=any_ports[1]) as reader:
        stream = writer.Stream("events")
        ids = [stream.add({"n": n}) for n in range(4)]
        del stream[ids[0]]
        assert (len(stream), stream.get(ids[1])) == (3, (ids[1], {b"n": b"1"}))

        group = reader.consumer_group("readers", ["events", "empty"])
        group.create()
        assert [entry_id for entry_id, _ in group.events.read(count=2)] == ids[1:3]
        assert group.events.ack(ids[1]) == 1
        assert group.consumer("second").events.claim(ids[2]) == [(ids[2], {b"n": b"2"})]
        assert [row["consumer"] for row in group.events.pending()] == [b"second"]
        assert stream.trim(1, approximate=False) == 2

        series = writer.time_series("charts", ["readings"])
        series.create()
        noon = datetime.datetime(2020, 1, 1, 12)
        series.readings.add({"degrees": "21"}, id=noon)
        assert [(point.timestamp, point.data) for point in series.read()] == [
            (noon, {"degrees": "21"})
        ]
