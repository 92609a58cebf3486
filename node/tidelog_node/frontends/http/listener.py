"""Accepts HTTP connections, and limits the time and memory that they can use."""

import asyncio
import logging
import time
from typing import Final, cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tidelog_node.errors import StartError
from tidelog_node.settings import Settings
from tidelog_node.transport.listener import Listener, ListenerOptions
from tidelog_node.transport.tls import TlsHolder

AUTH_TIMEOUT_SECONDS: Final = 5.0
# At this limit the oldest is closed, so that idle connections cannot lock out a health check.
MAX_UNAUTHENTICATED_CONNECTIONS: Final = 128
_MAX_CONNECTIONS: Final = 512
# Each stalled connection buffers a whole response that its client is not reading.
_MAX_STALLED_CONNECTIONS: Final = 32
# The input allowed since the last authenticated request. Without this limit, aiohttp would queue
# megabytes of pipelined headers.
_MAX_INPUT_BYTES: Final = 64 * 1024
_LINGER_SECONDS: Final = 1.0
_MAX_HEADERS: Final = 48
_KEEPALIVE_SECONDS: Final = 120.0

_log = logging.getLogger(__name__)
# A malformed request gets status 400. Logging it would let unauthenticated clients flood the log.
_log.addFilter(lambda record: not isinstance((record.exc_info or [0, 0])[1], HttpProcessingError))


class HttpListener:
    """Serves an aiohttp application on the HTTP port, within the connection limits."""

    def __init__(self, settings: Settings, tls: TlsHolder, app: web.Application) -> None:
        self._tls = tls
        self._settings = settings
        self._runner = web.AppRunner(
            app,
            logger=_log,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=0.5,
            keepalive_timeout=_KEEPALIVE_SECONDS,
            max_headers=_MAX_HEADERS,
            # No route accepts a body, so none is read or decompressed.
            lingering_time=0,
            auto_decompress=False,
        )
        self._connections: dict[web.RequestHandler, _HttpConnection] = {}

    async def start(self) -> None:
        await self._runner.setup()
        address = self._settings.http
        options = ListenerOptions(
            "HTTP",
            self._create_connection,
            _HttpConnection.is_authenticated,
            self._tls,
            max_unauthenticated=MAX_UNAUTHENTICATED_CONNECTIONS,
            max_connections=_MAX_CONNECTIONS,
        )
        try:
            self._server = Listener(address, options)
        except OSError as error:
            raise StartError(f"cannot listen for HTTP on {address}: {error.strerror}") from None

    async def stop(self) -> None:
        self._server.close()
        await self._runner.cleanup()

    def mark_authenticated(self, handler: web.RequestHandler) -> None:
        """Record that a request on this connection has authenticated."""
        if connection := self._connections.get(handler):
            connection.mark_authenticated()

    def _create_connection(self) -> "_HttpConnection":
        assert self._runner.server is not None
        return _HttpConnection(self._runner.server(), self._connections)


class _HttpConnection(asyncio.Protocol):
    """Passes a connection's events to aiohttp, and closes it if it exceeds a limit."""

    def __init__(
        self, handler: web.RequestHandler, connections: "dict[web.RequestHandler, _HttpConnection]"
    ) -> None:
        self._handler = handler
        self._connections = connections
        self._is_authenticated = False
        self._input_bytes = 0
        self._is_over_limit = False
        self._stalled_at: float | None = None

    def is_authenticated(self) -> bool:
        return self._is_authenticated

    def mark_authenticated(self) -> None:
        self._is_authenticated = True
        self._input_bytes = 0
        self._auth_timer.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        loop = asyncio.get_running_loop()
        self._auth_timer = loop.call_later(AUTH_TIMEOUT_SECONDS, self._transport.abort)
        self._connections[self._handler] = self
        self._handler.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if self._is_over_limit:
            return
        allowed_data = data[: _MAX_INPUT_BYTES - self._input_bytes]
        self._input_bytes += len(allowed_data)
        self._handler.data_received(allowed_data)
        if len(allowed_data) < len(data):
            self._is_over_limit = True
            # The delay lets aiohttp respond to the request that it has already received.
            self._transport.pause_reading()
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._transport.abort)

    def eof_received(self) -> None:
        self._handler.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        self._auth_timer.cancel()
        del self._connections[self._handler]
        self._handler.connection_lost(error)

    def pause_writing(self) -> None:
        self._handler.pause_writing()
        self._stalled_at = time.monotonic()
        stalled = {
            connection: connection._stalled_at
            for connection in self._connections.values()
            if connection._stalled_at
        }
        if len(stalled) > _MAX_STALLED_CONNECTIONS:
            oldest = min(stalled, key=stalled.__getitem__)
            oldest._stalled_at = None
            oldest._transport.abort()

    def resume_writing(self) -> None:
        self._stalled_at = None
        self._handler.resume_writing()
