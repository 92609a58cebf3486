"""A cancelled task ends, at whichever step of a call the cancellation arrives."""

import asyncio

import pytest

import tidelog
from tidelog._calls import collect_responses
from tidelog._transport import AsyncioTransport
from tidelog.v1.service_pb2 import BatchResponse


async def assert_cancellable(create_coroutine):
    """Cancel after each number of event loop iterations up to 20, and after a few delays."""
    for delays in [*([0] * count for count in range(20)), [0.001], [0.005], [0.05]]:
        task = asyncio.create_task(create_coroutine())
        for delay in delays:
            await asyncio.sleep(delay)
        assert task.cancel()
        await asyncio.wait([task], timeout=60)
        assert task.cancelled(), delays


@pytest.mark.parametrize("protocol", ["framed", "grpc"])
def test_operations_propagate_cancellation(shared_node, key, monkeypatch, protocol):
    if protocol == "grpc":
        monkeypatch.setattr("tidelog._transport._FRAMED_METHODS", ())

    async def run_scenario():
        async with tidelog.connect_async(shared_node.grpc_address, timeout=60) as client:
            stream = client.stream(key)
            group = stream.group("g", create=True)
            await stream.length()

            async def append_forever():
                while True:
                    await stream.append({"n": 1})

            async def consume_forever():
                async with group.consume("c") as consumer:
                    async for message in consumer:
                        await message.ack()

            async def handle_message(message):
                pass

            await assert_cancellable(append_forever)
            await assert_cancellable(lambda: client.read({f"{key}:empty": "new"}, block_ms=0))
            await assert_cancellable(consume_forever)
            await assert_cancellable(lambda: group.run_worker(handle_message, concurrency=2))
            assert await stream.append({"n": 2})

    asyncio.run(run_scenario())


def test_starting_grpc_stream_propagates_cancellation(shared_node):
    async def run_scenario():
        transport = AsyncioTransport([], None)

        async def wait_for_response():
            method = "Streams/ParallelRead"
            call = transport.open_stream(shared_node.grpc_address, method, BatchResponse)
            await collect_responses(call)

        await assert_cancellable(wait_for_response)
        await transport.close()

    asyncio.run(run_scenario())
