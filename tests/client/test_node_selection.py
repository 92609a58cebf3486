"""Concurrent requests share the probes that select a node."""

import asyncio
import time

import pytest

from tidelog._failover import NodeSelector
from tidelog.errors import UnavailableError
from tidelog.v1.cluster_pb2 import StatusResponse

ADDRESS = "node:7379"


class FakeTransport:
    """Counts probes, and responds to each after other tasks have run."""

    sleep = staticmethod(asyncio.sleep)

    def __init__(self, is_ready):
        self.is_ready = is_ready
        self.probe_count = 0

    def call(self, *arguments):
        self.probe_count += 1
        return FakeResponseStream(StatusResponse(cluster_id="c", ready=self.is_ready))

    def register_node(self, address, status):
        pass

    def close_idle_connections(self, address):
        pass


class FakeResponseStream:
    """A call with one response."""

    def __init__(self, response):
        self.responses = [None, response]

    async def receive(self):
        await asyncio.sleep(0)
        return self.responses.pop()

    def cancel(self):
        pass


def select_address(selector, timeout=60, needs_quorum=True):
    return selector.select_address(time.monotonic() + timeout, needs_quorum)


def test_concurrent_requests_send_one_probe():
    transport = FakeTransport(is_ready=True)
    selector = NodeSelector(transport, [ADDRESS])

    async def select_concurrently():
        return await asyncio.gather(*(select_address(selector) for _ in range(100)))

    assert asyncio.run(select_concurrently()) == [ADDRESS] * 100
    assert transport.probe_count == 1


def test_probing_request_does_not_block_other_requests():
    transport = FakeTransport(is_ready=False)
    selector = NodeSelector(transport, [ADDRESS])

    async def select_during_outage():
        probing_task = asyncio.create_task(select_address(selector))
        while transport.probe_count < 2:
            await asyncio.sleep(0.01)
        with pytest.raises(UnavailableError, match="has no quorum"):
            await select_address(selector, timeout=0.01)
        assert await select_address(selector, needs_quorum=False) == ADDRESS
        probing_task.cancel()
        transport.is_ready = True
        assert await select_address(selector) == ADDRESS

    asyncio.run(select_during_outage())
