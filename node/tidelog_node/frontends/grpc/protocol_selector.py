"""Chooses between HTTP/2 and the framed protocol, by the first bytes of a connection."""

import asyncio
from collections.abc import Callable
from typing import Final, cast

from tidelog.v1.framing import PREFACE
from tidelog_node.frontends.grpc.connections import ClientConnection

HANDSHAKE_TIMEOUT_MS: Final = 10_000


class ProtocolSelector(asyncio.Protocol):
    """Replaces itself as the protocol of its transport."""

    def __init__(
        self,
        create_relay: Callable[[], ClientConnection],
        create_framed_connection: Callable[[], ClientConnection | None],
    ) -> None:
        self._create_relay = create_relay
        self._create_framed_connection = create_framed_connection
        self._input = b""
        self._connection: ClientConnection | None = None

    def is_authenticated(self) -> bool:
        return self._connection is not None and self._connection.is_authenticated()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(HANDSHAKE_TIMEOUT_MS / 1000, self._transport.abort)

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        data, self._input = self._input + data, b""
        if data.startswith(PREFACE):
            connection, data = self._create_framed_connection(), data[len(PREFACE) :]
        elif PREFACE.startswith(data):
            self._input = data
            return
        else:
            connection = self._create_relay()
        if connection is None:
            self._transport.abort()
            return
        self._timer.cancel()
        self._connection = connection
        self._transport.set_protocol(cast(asyncio.BaseProtocol, connection))
        connection.connection_made(self._transport)
        connection.data_received(data)
