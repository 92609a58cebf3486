"""Serves the framed protocol: passes each call to the handler that serves it over gRPC."""

import asyncio
from collections.abc import Callable, Mapping
from hmac import compare_digest
from typing import Any

from google.protobuf.message import DecodeError

from tidelog.v1.framed_pb2 import CallHeader
from tidelog_node.frontends.grpc.connections import ConnectionRegistry
from tidelog_node.frontends.grpc.dispatcher import MethodHandler
from tidelog_node.frontends.grpc.errors import CallAbortedError, encode_framed_status
from tidelog_node.frontends.grpc.framed_connection import TICK_SECONDS, FramedConnection
from tidelog_node.frontends.grpc.inbound import InboundStream


class FramedServer:
    """Owns the framed connections. `is_crowded` is True while the port is short of connections.

    Framed connections are then refused or closed, because their clients can use gRPC instead.
    """

    def __init__(
        self,
        registry: ConnectionRegistry,
        handlers: Mapping[str, MethodHandler],
        is_crowded: Callable[[], bool],
    ) -> None:
        self._registry = registry
        self._handlers = handlers
        self._is_crowded = is_crowded
        self._is_stopping = False
        # Consecutive calls usually have the same header. It may hold another client's password.
        self._encoded_header = b""
        self._handler: MethodHandler | None = None
        self._metadata: dict[str, Any] = {}
        self._tick_task = asyncio.create_task(self._run_ticks())

    def create_connection(self) -> FramedConnection | None:
        """Return the protocol for a new connection, or None to refuse it."""
        if self._is_stopping or self._is_crowded():
            return None
        return FramedConnection(self._registry, self._start_call)

    def begin_shutdown(self) -> None:
        """Accept no more calls, and close each connection once its call has ended."""
        self._is_stopping = True
        for connection in self._list_connections():
            connection.close_when_idle()

    def close(self) -> None:
        """Cancel the remaining calls."""
        self._tick_task.cancel()
        for connection in self._list_connections():
            connection.close_after_output()

    def _list_connections(self) -> list[FramedConnection]:
        return [
            connection
            for group in (self._registry.authenticated, self._registry.unauthenticated)
            for connection in group.connections
            if isinstance(connection, FramedConnection)
        ]

    async def _run_ticks(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            is_crowded = self._is_crowded()
            for connection in self._list_connections():
                connection.handle_tick()
                if is_crowded:
                    connection.close_when_idle()

    def _start_call(
        self, connection: FramedConnection, stream: InboundStream, encoded_header: bytes
    ) -> asyncio.Task[None]:
        return asyncio.create_task(self._serve_call(connection, stream, encoded_header))

    async def _serve_call(
        self, connection: FramedConnection, stream: InboundStream, encoded_header: bytes
    ) -> None:
        encoded_status = b""
        try:
            if not compare_digest(encoded_header, self._encoded_header):
                self._decode_header(encoded_header)
            if self._handler is None:
                raise CallAbortedError("UNIMPLEMENTED", "the call's header names no known method")
            await self._handler.serve(connection, self._metadata, connection, stream)
        except Exception as error:
            encoded_status = encode_framed_status(error)
        connection.end_call(encoded_status)

    def _decode_header(self, encoded_header: bytes) -> None:
        try:
            header = CallHeader.FromString(encoded_header)
        except DecodeError:
            header = CallHeader()
        self._encoded_header = encoded_header
        self._handler, self._metadata = self._handlers.get(header.method), dict(header.metadata)
