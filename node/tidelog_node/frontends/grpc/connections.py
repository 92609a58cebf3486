"""What the gRPC port's connections have in common, whichever protocol they use."""

import asyncio
import time
from typing import Final, cast

import structlog

from tidelog_node.frontends.auth.client_address import ClientAddress
from tidelog_node.frontends.grpc.inbound import InboundStream
from tidelog_node.limits import MIB

# Held bytes are this estimate for each open call, plus the input that no call has requested yet.
CALL_OVERHEAD_BYTES: Final = 16 * 1024

# Above these totals, the connection with the most held bytes is closed.
_MAX_UNAUTHENTICATED_BYTES: Final = 16 * MIB
_MAX_AUTHENTICATED_INPUT_BYTES: Final = 128 * MIB
_LINGER_SECONDS: Final = 5.0
_WARNING_INTERVAL_SECONDS: Final = 10.0


class ConnectionGroup:
    """Connections that share a limit on held bytes."""

    def __init__(self, max_held_bytes: int) -> None:
        self.connections: set[ClientConnection] = set()
        self.held_bytes = 0
        self._max_held_bytes = max_held_bytes

    def enforce_limit(self) -> None:
        while self.held_bytes > self._max_held_bytes:
            largest = max(self.connections, key=lambda connection: connection.held_bytes)
            largest.abort("it has too many open calls or too much unread input")


class ConnectionRegistry:
    """The state that all connections to the gRPC port share."""

    def __init__(self, max_clients: int) -> None:
        self.unauthenticated = ConnectionGroup(_MAX_UNAUTHENTICATED_BYTES)
        self.authenticated = ConnectionGroup(
            _MAX_AUTHENTICATED_INPUT_BYTES + max_clients * CALL_OVERHEAD_BYTES
        )
        self._next_warning_at = 0.0

    def has_connections(self) -> bool:
        return bool(self.authenticated.connections or self.unauthenticated.connections)

    def warn_closed(self, host: str, reason: str) -> None:
        if (now := time.monotonic()) >= self._next_warning_at:
            self._next_warning_at = now + _WARNING_INTERVAL_SECONDS
            structlog.get_logger().warning("closed a gRPC connection", client=host, reason=reason)


class ClientConnection:
    """An asyncio protocol whose buffered input counts against the limit of its group."""

    def __init__(self, registry: ConnectionRegistry) -> None:
        self.address = ClientAddress("grpc", "")
        self.held_bytes = 0
        self._registry = registry
        self._group = registry.unauthenticated
        self._is_closed = False
        self.transport: asyncio.Transport

    def is_authenticated(self) -> bool:
        return self._group is self._registry.authenticated

    def mark_authenticated(self) -> None:
        if not self.is_authenticated() and not self._is_closed:
            self._group.connections.remove(self)
            self._group.held_bytes -= self.held_bytes
            self._group = self._registry.authenticated
            self._group.connections.add(self)
            self._group.held_bytes += self.held_bytes
            self._resume_soon()

    def discard_pending_login(self, stream: InboundStream) -> None:
        """Record that the call on `stream` has ended, or needs no authentication."""

    def abort(self, reason: str) -> None:
        self._registry.warn_closed(self.address.host, reason)
        self._release_resources()
        self.transport.abort()

    def evict_stalled(self) -> None:
        # Failing only the call would free nothing, as its status queues behind the unsent message.
        self.abort("it stalled while other calls waited for its memory")

    def close_after_output(self) -> None:
        if not self._is_closed:
            self._release_resources()
            self.transport.close()
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.transport.abort)

    # Callbacks from the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.address = ClientAddress.from_socket("grpc", transport.get_extra_info("peername"))
        self._group.connections.add(self)

    def data_received(self, data: bytes) -> None:
        raise NotImplementedError

    def eof_received(self) -> None:
        pass

    def connection_lost(self, error: Exception | None) -> None:
        self._release_resources()

    def _process_input(self) -> None:
        """Handle the buffered input, and pause or resume reading."""
        raise NotImplementedError

    def _resume_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self._process_input)

    def _add_held_bytes(self, byte_count: int) -> None:
        self.held_bytes += byte_count
        self._group.held_bytes += byte_count

    def _release_resources(self) -> None:
        self._is_closed = True
        self._group.connections.discard(self)
