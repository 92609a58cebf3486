"""A single node in the test's own process, for tests that replace a part of it."""

import asyncio
from contextlib import asynccontextmanager
from functools import wraps

from tests.support.cluster import HOST, allocate_ports
from tidelog_node.frontends.node import Node
from tidelog_node.settings import Address, Settings


def run_in_event_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@asynccontextmanager
async def run_node(tmp_path, **options):
    peers = {1: Address(HOST, *allocate_ports(1))}
    node = await Node.start(Settings(tmp_path / "data", peers=peers, **options))
    try:
        async with asyncio.timeout(60):
            yield node
    finally:
        await node.stop()


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.01)
