"""Simulates the failure of a client's node at an exact request or reply."""

import asyncio
import re
import threading
from contextlib import suppress
from functools import partial

from tests.support.cluster import HOST, allocate_ports


class FailingProxy:
    """A context manager for a proxy of `node`'s RESP port, which its Sentinel reports as master.

    At the first `lost_message` ("request" or "reply") that matches `pattern`, the proxy drops the
    message and closes its connections and its port. Its Sentinel then reports the leader.
    """

    def __init__(self, node, lost_message, pattern):
        self.has_failed = False
        self.sentinel_port, self._resp_port = allocate_ports(2)
        self._node = node
        self._lost_message = lost_message
        self._pattern = re.compile(pattern)
        self._resp_writers = []

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(started)])
        self._thread.start()
        assert started.wait(30)
        return self

    def __exit__(self, *exc_info):
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join()

    async def _serve(self, started):
        self._loop, self._stopped = asyncio.get_running_loop(), asyncio.Event()
        self._resp_server = await asyncio.start_server(self._relay_resp, HOST, self._resp_port)
        sentinel_server = await asyncio.start_server(self._relay_sentinel, HOST, self.sentinel_port)
        started.set()
        await self._stopped.wait()
        self._resp_server.close()
        sentinel_server.close()

    async def _relay_resp(self, reader, writer):
        self._resp_writers.append(writer)
        filters = [partial(self._filter_message, kind) for kind in ("request", "reply")]
        await relay_connection(reader, writer, self._node.resp_port, *filters)

    async def _relay_sentinel(self, reader, writer):
        port = self._node.sentinel_port
        await relay_connection(reader, writer, port, bytes, self._replace_master_port)

    def _filter_message(self, kind, data):
        if kind == self._lost_message and self._pattern.search(data):
            self.has_failed = True
        if not self.has_failed:
            return data
        self._resp_server.close()
        for writer in self._resp_writers:
            writer.close()
        return b""

    def _replace_master_port(self, data):
        if self.has_failed:
            return data
        # Any node may have become the leader. All allocated ports have five digits, so the length
        # prefix stays valid.
        for node in self._node.cluster.nodes:
            data = data.replace(b"\n%d\r" % node.resp_port, b"\n%d\r" % self._resp_port)
        return data


async def relay_connection(reader, writer, port, transform_request, transform_reply):
    # Python 3.11 logs an error for a connection handler that ends by cancellation.
    with suppress(asyncio.CancelledError):
        node_reader, node_writer = await asyncio.open_connection(HOST, port)
        await asyncio.gather(
            copy_stream(reader, node_writer, transform_request),
            copy_stream(node_reader, writer, transform_reply),
        )


async def copy_stream(reader, writer, transform):
    try:
        with suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                writer.write(transform(data))
    finally:
        writer.close()
