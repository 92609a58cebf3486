"""Keeps framed connections to one node, and opens them in the background.

They only make calls cheaper. A call that finds no idle connection uses gRPC, so a proxy that
forwards only HTTP/2, a slow name lookup or a node that refuses the connection delays no request.
"""

import contextlib
import logging
import os
import select
import socket
import ssl
import threading
import time
from typing import Final, NamedTuple
from weakref import WeakKeyDictionary

from tidelog import _tasks as tasks
from tidelog._calls import collect_responses
from tidelog._framed_call import FramedCall, shut_down_socket
from tidelog.v1.cluster_pb2 import StatusResponse
from tidelog.v1.framed_pb2 import CallHeader
from tidelog.v1.framing import CALL_FRAME, MESSAGE_FRAME, PREFACE, encode_frame

_MAX_CONNECTIONS: Final = 8
_CONNECT_TIMEOUT_SECONDS: Final = 5.0
_INITIAL_RETRY_DELAY_SECONDS: Final = 1.0
_MAX_RETRY_DELAY_SECONDS: Final = 300.0

logger = logging.getLogger("tidelog")


class NodeIdentity(NamedTuple):
    """Behind a load balancer, two connections to one address can reach different nodes."""

    cluster_id: str
    node_id: int


class _ThreadScheduler:
    start_task = tasks.ThreadTask
    wait_for_socket = staticmethod(tasks.poll_socket)


class FramedPool:
    """The connections for the calls of one method, to the node that gRPC reaches at `address`."""

    def __init__(
        self,
        address: str,
        method: str,
        metadata: dict[str, str],
        tls_context: ssl.SSLContext | None,
    ) -> None:
        #: The first frame of each call.
        self.call_frame = _encode_call_frame(method, metadata)
        self.is_connecting = False
        self._address = address
        self._metadata = metadata
        self._tls_context = tls_context
        self._process_id = os.getpid()
        self._lock = threading.RLock()
        self._identity: NodeIdentity | None = None
        # The node that each open connection reaches, whether it is idle or in use. The keys are
        # weak, because a KeyboardInterrupt can prevent a connection's release.
        self._identities: WeakKeyDictionary[socket.socket, NodeIdentity] = WeakKeyDictionary()
        self._idle_sockets: list[socket.socket] = []
        self._retry_delay_seconds = _INITIAL_RETRY_DELAY_SECONDS
        self._next_connect_time = 0.0
        self._is_closed = False

    def __del__(self) -> None:
        # Otherwise each socket of a client that was not closed issues a ResourceWarning.
        for connection in self._idle_sockets:
            connection.close()

    def set_identity(self, identity: NodeIdentity | None) -> None:
        """Use only connections to the node `identity`, or with None, use none."""
        with self._lock:
            if identity != self._identity and not self._is_closed:
                self._identity = identity
                self.close_idle()

    def acquire(self) -> socket.socket | None:
        """Return an idle connection. If there is none, start to open one for a later call."""
        # A forked process would read its parent's responses.
        if os.getpid() != self._process_id:
            return None
        with self._lock:
            while self._idle_sockets:
                connection = self._idle_sockets.pop()
                if _is_open(connection):
                    return connection
                self._close_socket(connection)
            self.start_connecting()
        return None

    def release(self, connection: socket.socket, is_reusable: bool) -> None:
        with self._lock:
            if is_reusable and self._identities[connection] == self._identity:
                self._idle_sockets.append(connection)
            else:
                self._close_socket(connection)

    def start_connecting(self) -> None:
        """Open one connection in the background, unless one is idle or a limit prevents it."""
        with self._lock:
            if (
                self._identity is None
                or self._idle_sockets
                or self.is_connecting
                or len(self._identities) >= _MAX_CONNECTIONS
                or time.monotonic() < self._next_connect_time
            ):
                return
            # No thread can start during the interpreter's shutdown.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._connect, name="tidelog-connect", daemon=True).start()
                self.is_connecting = True

    def close_idle(self) -> None:
        with self._lock:
            while self._idle_sockets:
                self._close_socket(self._idle_sockets.pop())

    def close(self) -> None:
        """Close the idle connections, and interrupt the calls on the others."""
        if os.getpid() != self._process_id:
            return
        with self._lock:
            self.set_identity(None)
            self._is_closed = True
            for connection in list(self._identities):
                shut_down_socket(connection)

    def _close_socket(self, connection: socket.socket) -> None:
        del self._identities[connection]
        connection.close()

    def _connect(self) -> None:
        try:
            connection, identity = self._open_connection()
        except Exception as error:
            logger.debug("cannot open a framed connection to %s: %s", self._address, error)
            is_usable = False
        else:
            with self._lock:
                is_usable = identity == self._identity
                self._identities[connection] = identity
                self.release(connection, is_usable)
        with self._lock:
            if is_usable:
                self._retry_delay_seconds = _INITIAL_RETRY_DELAY_SECONDS
            else:
                delay_seconds = self._retry_delay_seconds
                self._next_connect_time = time.monotonic() + delay_seconds
                self._retry_delay_seconds = min(2 * delay_seconds, _MAX_RETRY_DELAY_SECONDS)
            self.is_connecting = False

    def _open_connection(self) -> tuple[socket.socket, NodeIdentity]:
        """Connect, and call Status, which also authenticates the connection."""
        host, _, port = self._address.rpartition(":")
        host = host.strip("[]")
        connection = socket.create_connection((host, int(port)), _CONNECT_TIMEOUT_SECONDS)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls_context is not None:
                connection = self._tls_context.wrap_socket(connection, server_hostname=host)
            connection.setblocking(False)
            call = FramedCall(
                connection,
                lambda *_: None,
                _ThreadScheduler(),
                StatusResponse,
                _CONNECT_TIMEOUT_SECONDS,
            )
            call_frame = _encode_call_frame("Cluster/Status", self._metadata)
            call.send_frames(PREFACE + call_frame + encode_frame(MESSAGE_FRAME))
            (status,) = tasks.run_blocking(collect_responses(call))
        except BaseException:
            connection.close()
            raise
        return connection, NodeIdentity(status.cluster_id, status.node_id)


def _encode_call_frame(method: str, metadata: dict[str, str]) -> bytes:
    header = CallHeader(method=method, metadata=metadata)
    return encode_frame(CALL_FRAME, header.SerializeToString(deterministic=True))


def _is_open(connection: socket.socket) -> bool:
    """An idle connection is readable only if it was closed. A write could then be uncertain."""
    poller = select.poll()
    poller.register(connection.fileno(), select.POLLIN)
    return not poller.poll(0)
