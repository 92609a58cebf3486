"""Accepts the connections of every port, within one budget of file descriptors.

The budget reserves descriptors for the log, the store and outgoing peer connections. Each port has
a few reserved descriptors and shares the rest. When none is free, the oldest unauthenticated
connection is closed. If all are authenticated, the new connection is rejected.
"""

import asyncio
import errno
import resource
import socket
import ssl
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Final

import structlog

from tidelog_node.settings import Address
from tidelog_node.transport.tls import TLS_HANDSHAKE_RECORD, TlsHolder

# For files and outgoing connections, and for connections that are being closed.
RESERVED_DESCRIPTORS: Final = 256

_PORT_COUNT: Final = 5
_GUARANTEED_DESCRIPTORS_PER_PORT: Final = 24
_MAX_CLOSING_CONNECTIONS: Final = 8
_BACKLOG: Final = 4096
_ACCEPT_BATCH_SIZE: Final = 16
_ACCEPT_RETRY_SECONDS: Final = 0.1
_TLS_HANDSHAKE_TIMEOUT_SECONDS: Final = 10.0
_WARNING_INTERVAL_SECONDS: Final = 10.0
# An unreachable host is detected after 60 + 3 * 10 seconds.
_KEEPALIVE_OPTIONS: Final = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (
        socket.IPPROTO_TCP,
        getattr(socket, "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE"),
        60,
    ),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
)

log = structlog.get_logger()


def enable_keepalive(connection: socket.socket) -> None:
    for level, option, value in _KEEPALIVE_OPTIONS:
        connection.setsockopt(level, option, value)


class DescriptorBudget:
    """Divides the process's file descriptors among its listeners."""

    def __init__(self, descriptor_limit: int) -> None:
        capacity = max(descriptor_limit - RESERVED_DESCRIPTORS, descriptor_limit // 2)
        self.guaranteed_count = min(_GUARANTEED_DESCRIPTORS_PER_PORT, capacity // (2 * _PORT_COUNT))
        self.shared_count = capacity - _PORT_COUNT * self.guaranteed_count
        self.listeners: list[Listener] = []
        # Evicted connections, whose descriptors the event loop has yet to close.
        self.closing_count = 0

    def has_capacity(self, port: "Listener") -> bool:
        """Return True if `port` can take one more connection."""
        required_count = port.descriptor_count + port.options.descriptors_per_connection
        used_count = sum(
            max(
                0,
                (required_count if other is port else other.descriptor_count)
                - self.guaranteed_count,
            )
            for other in self.listeners
        )
        return used_count <= self.shared_count

    def evict_for(self, port: "Listener") -> bool:
        """Close an unauthenticated connection whose descriptors `port` can use, if there is one."""
        candidates = [
            connection
            for other in self.listeners
            if other is port or other.descriptor_count > self.guaranteed_count
            if (connection := other.find_oldest_unauthenticated())
        ]
        if candidates:
            min(candidates, key=lambda connection: connection.accepted_at).evict()
        return bool(candidates)


@cache
def get_descriptor_budget() -> DescriptorBudget:
    """Return the budget of this process, as the limit on descriptors belongs to the process."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return DescriptorBudget(sys.maxsize if limit == resource.RLIM_INFINITY else limit)


@dataclass(frozen=True)
class ListenerOptions:
    """The protocol and the connection limits of one port."""

    name: str
    create_protocol: Callable[[], Any]
    # Takes a result of `create_protocol`.
    is_authenticated: Callable[[Any], bool]
    tls: TlsHolder
    max_unauthenticated: int = sys.maxsize
    max_connections: int = sys.maxsize
    # True if the protocol itself rejects the connections above `max_connections`.
    protocol_rejects: bool = False
    descriptors_per_connection: int = 1
    # Sent to a rejected client, unless the port uses TLS.
    rejection: bytes = b""
    # True if a listener on the IPv6 wildcard address also accepts IPv4 connections.
    is_dual_stack: bool = False
    is_grpc: bool = False


class Listener:
    """Listens on `address` until `close`. The constructor raises OSError if it cannot."""

    def __init__(self, address: Address, options: ListenerOptions) -> None:
        self.options = options
        self._loop = asyncio.get_running_loop()
        self._budget = get_descriptor_budget()
        self._connections: set[_AcceptedSocket] = set()
        # In order of arrival. A connection that has logged in is removed when next examined.
        self._unauthenticated: dict[_AcceptedSocket, None] = {}
        self._next_warning_at = 0.0
        self._listeners = _bind_sockets(address, options.is_dual_stack)
        self._budget.listeners.append(self)
        self._resume_accepting()

    @property
    def connection_count(self) -> int:
        return len(self._connections)

    @property
    def descriptor_count(self) -> int:
        return self.connection_count * self.options.descriptors_per_connection

    def close(self) -> None:
        """Stop listening. Accepted connections stay open."""
        while self._listeners:
            listener = self._listeners.pop()
            self._loop.remove_reader(listener.fileno())
            listener.close()

    def close_plaintext_connections(self) -> None:
        for connection in list(self._connections):
            if connection.is_plaintext:
                connection.evict()

    def find_oldest_unauthenticated(self) -> "_AcceptedSocket | None":
        while connection := next(iter(self._unauthenticated), None):
            if not connection.is_authenticated():
                return connection
            del self._unauthenticated[connection]
        return None

    def release(self, connection: "_AcceptedSocket") -> None:
        self._connections.discard(connection)
        self._unauthenticated.pop(connection, None)

    def _resume_accepting(self) -> None:
        for listener in self._listeners:
            self._loop.add_reader(listener.fileno(), self._accept_batch, listener)

    def _accept_batch(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPT_BATCH_SIZE):
            if self._budget.closing_count >= _MAX_CLOSING_CONNECTIONS:
                return
            try:
                accepted, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._log_warning("cannot accept a connection", error=error.strerror)
                self._loop.remove_reader(listener.fileno())
                self._loop.call_later(_ACCEPT_RETRY_SECONDS, self._resume_accepting)
                return
            if self._free_capacity():
                connection = _AcceptedSocket(accepted, self)
                self._connections.add(connection)
                self._unauthenticated[connection] = None
            else:
                self._reject_connection(accepted)

    def _free_capacity(self) -> bool:
        """Evict connections until one more fits. Return False if that is impossible."""
        options = self.options
        if len(self._unauthenticated) >= options.max_unauthenticated:
            self._unauthenticated = {
                other: None for other in self._unauthenticated if not other.is_authenticated()
            }
        if (
            len(self._unauthenticated) >= options.max_unauthenticated
            or len(self._connections) >= options.max_connections
        ):
            if oldest := self.find_oldest_unauthenticated():
                oldest.evict()
            elif not options.protocol_rejects:
                return False
        while not self._budget.has_capacity(self):
            if not self._budget.evict_for(self):
                return False
        return True

    def _reject_connection(self, accepted: socket.socket) -> None:
        self._log_warning("rejected a connection: the limit on clients or open files is reached")
        with accepted, suppress(OSError):
            if self.options.tls.contexts is None:
                accepted.send(self.options.rejection, socket.MSG_DONTWAIT)

    def _log_warning(self, event: str, **fields: object) -> None:
        if (now := time.monotonic()) >= self._next_warning_at:
            self._next_warning_at = now + _WARNING_INTERVAL_SECONDS
            log.warning(event, port=self.options.name, connections=len(self._connections), **fields)


class _AcceptedSocket(socket.socket):
    """Counts against the budget from `accept`, through any TLS handshake, until it is closed."""

    def __init__(self, accepted: socket.socket, port: Listener) -> None:
        super().__init__(accepted.family, accepted.type, accepted.proto, accepted.detach())
        self.accepted_at = time.monotonic()
        self.is_plaintext = False
        self._port = port
        self._is_evicted = False
        self._protocol: object = None
        self._transport: asyncio.Transport | None = None
        self._startup = asyncio.create_task(self._start_protocol())

    def is_authenticated(self) -> bool:
        return self._protocol is not None and self._port.options.is_authenticated(self._protocol)

    def evict(self) -> None:
        self._is_evicted = True
        get_descriptor_budget().closing_count += 1
        self._port.release(self)
        if self._transport is not None:
            self._transport.abort()
        else:
            # This makes a TLS handshake fail.
            with suppress(OSError):
                self.shutdown(socket.SHUT_RDWR)

    # asyncio ends a connection with `close`. uvloop closes the descriptor and calls `detach`.

    def close(self) -> None:
        self._release_descriptor()
        super().close()

    def detach(self) -> int:
        self._release_descriptor()
        return super().detach()

    def _release_descriptor(self) -> None:
        get_descriptor_budget().closing_count -= self._is_evicted
        self._is_evicted = False
        self._protocol = self._transport = None
        self._port.release(self)

    async def _choose_tls_context(self) -> ssl.SSLContext | None:
        options = self._port.options
        is_tls = False
        if options.tls.contexts is not None and options.tls.contexts.is_optional:
            is_tls = await self._peek_first_byte() == TLS_HANDSHAKE_RECORD
        contexts = options.tls.contexts  # A reload may have replaced them meanwhile.
        if contexts is None or (contexts.is_optional and not is_tls):
            return None
        return contexts.grpc_server if options.is_grpc else contexts.server

    async def _peek_first_byte(self) -> bytes:
        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.fileno(), is_readable.set)
        try:
            await is_readable.wait()
        finally:
            loop.remove_reader(self.fileno())
        return self.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)

    async def _start_protocol(self) -> None:
        try:
            enable_keepalive(self)
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            tls = await self._choose_tls_context()
            self.is_plaintext = tls is None
            # Only now, so that a connection that waited through a reload gets the new secrets.
            protocol = self._port.options.create_protocol()
            transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol,
                self,
                ssl=tls,
                ssl_handshake_timeout=_TLS_HANDSHAKE_TIMEOUT_SECONDS if tls else None,
            )
        except OSError:
            self.close()
            return
        if self._is_evicted:
            transport.abort()
        elif self.fileno() >= 0:
            self._transport, self._protocol = transport, protocol


def _bind_sockets(address: Address, is_dual_stack: bool) -> list[socket.socket]:
    """Listen on every address of the host name that this machine has."""
    listeners: list[socket.socket] = []
    endpoints = socket.getaddrinfo(*address, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    last_error = OSError()
    for family, _, _, _, endpoint in dict.fromkeys(endpoints):
        try:
            accepts_ipv4 = is_dual_stack and endpoint[0] == "::" and socket.has_dualstack_ipv6()
            listeners.append(
                socket.create_server(
                    endpoint, family=family, backlog=_BACKLOG, dualstack_ipv6=accepts_ipv4
                )
            )
        except OSError as error:
            last_error = error
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                for listener in listeners:
                    listener.close()
                raise
    if not listeners:
        raise last_error
    for listener in listeners:
        listener.setblocking(False)
    return listeners
