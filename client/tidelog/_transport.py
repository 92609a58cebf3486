"""Calls, timers and tasks: the code that differs between the blocking and asyncio clients.

Both transports have the same `async` methods. The blocking transport never suspends, so a coroutine
that uses it runs to completion without an event loop.
"""

import asyncio
import os
import queue
import select
import ssl
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Final

import grpc
from google.protobuf.message import Message

from tidelog import _tasks as tasks
from tidelog._calls import (
    MAX_RESPONSE_BYTES,
    BidiStream,
    InterruptedCallError,
    ResponseStream,
    translate_status,
)
from tidelog._framed_call import FramedCall
from tidelog._framed_pool import FramedPool, NodeIdentity
from tidelog.errors import ClosedError
from tidelog.v1.cluster_pb2 import StatusResponse
from tidelog.v1.framing import FRAMED_PROTOCOL_VERSION, MESSAGE_FRAME, encode_frame

_CHANNEL_OPTIONS: Final = [
    # Detect a frozen or partitioned node, even during a blocking read.
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 2500),
    ("grpc.http2.ping_timeout_ms", 2500),
    ("grpc.http2.max_pings_without_data", 0),
    # The client does its own failover. Reconnect quickly, so that a restarted node is usable soon.
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", 3000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    # Otherwise every blocking call starts a thread.
    ("SingleThreadedUnaryStream", 1),
    ("grpc.max_receive_message_length", MAX_RESPONSE_BYTES),
]
_CLOSE_TIMEOUT_SECONDS: Final = 1.0
# Each has its own pool, so that consumers leave connections for batches. Windows lacks `poll`.
_FRAMED_METHODS: Final = ("Streams/Batch", "Streams/Consume") if hasattr(select, "poll") else ()
_MAX_CONNECT_WAIT_SECONDS: Final = 0.25
_CONNECT_POLL_SECONDS: Final = 0.001


@dataclass(frozen=True)
class Tls:
    """The paths of PEM files for TLS. Without `authority`, the public root CAs are trusted."""

    authority: str | PathLike[str] | None = None
    #: For nodes that require a client certificate.
    certificate: str | PathLike[str] | None = None
    key: str | PathLike[str] | None = None

    def create_credentials(self) -> grpc.ChannelCredentials:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("certificate and key must be given together")
        files = (self.authority, self.key, self.certificate)
        return grpc.ssl_channel_credentials(
            *(None if path is None else Path(path).read_bytes() for path in files)
        )

    def create_context(self) -> ssl.SSLContext:
        """Return the equivalent of `create_credentials` for framed connections."""
        authority = self.authority or os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")
        context = ssl.create_default_context(cafile=authority)
        if self.certificate is not None:
            # Without `password`, OpenSSL would prompt for that of an encrypted key.
            context.load_cert_chain(self.certificate, self.key, password="")
        return context


class Transport(ABC):
    """Starts calls: on an idle framed connection, or else on the address's gRPC channel."""

    start_task: Callable[[Coroutine[Any, Any, None], str], tasks.Task]
    create_semaphore: Callable[[], tasks.Semaphore]
    wait_for_socket: Callable[[int, bool, float], Coroutine[Any, Any, None]]

    def __init__(self, grpc_module: Any, metadata: list[tuple[str, str]], tls: Tls | None) -> None:
        self.is_closed = False
        self._grpc_module = grpc_module
        self._metadata = tuple(metadata)
        self._credentials = None if tls is None else tls.create_credentials()
        self._channels: dict[str, Any] = {}
        self._methods: dict[tuple[str, str, str], Any] = {}
        self._channels_lock = threading.RLock()
        self._framed_methods = _FRAMED_METHODS
        # By address and method.
        self._pools: dict[tuple[str, str], FramedPool] = {}
        try:
            self._tls_context = None if tls is None else tls.create_context()
        except OSError:
            # gRPC reports an invalid file when it connects.
            self._framed_methods = ()

    def call(
        self, address: str, method: str, request: Message, response_type: Any, timeout: float | None
    ) -> ResponseStream:
        return self._start_framed_call(
            address, method, request, response_type, timeout
        ) or self._start_grpc_call(address, method, request, response_type, timeout)

    def open_stream(
        self, address: str, method: str, response_type: Any, timeout: float | None = None
    ) -> BidiStream:
        return self._start_framed_call(
            address, method, None, response_type, timeout
        ) or self._open_grpc_stream(address, method, response_type, timeout)

    def register_node(self, address: str, status: StatusResponse) -> None:
        """Record which node gRPC reaches at `address`, and whether it accepts framed calls."""
        identity = None
        if status.framed_protocol_version >= FRAMED_PROTOCOL_VERSION:
            identity = NodeIdentity(status.cluster_id, status.node_id)
        with self._channels_lock:
            for method in () if self.is_closed else self._framed_methods:
                if (address, method) not in self._pools:
                    self._pools[address, method] = FramedPool(
                        address, method, dict(self._metadata), self._tls_context
                    )
                self._pools[address, method].set_identity(identity)

    def close_idle_connections(self, address: str) -> None:
        """After a node has failed, each would cost a later call a timeout."""
        for method in self._framed_methods:
            if pool := self._pools.get((address, method)):
                pool.close_idle()

    async def prepare_connection(self, address: str, method: str) -> None:
        """Wait briefly for a framed connection, because a long-lived call cannot switch later."""
        if pool := self._pools.get((address, method)):
            pool.start_connecting()
            deadline = time.monotonic() + _MAX_CONNECT_WAIT_SECONDS
            while pool.is_connecting and time.monotonic() < deadline:
                await self.sleep(_CONNECT_POLL_SECONDS)

    async def close(self) -> None:
        with self._channels_lock:
            self.is_closed = True
        for pool in self._pools.values():
            pool.close()
        for channel in list(self._channels.values()):
            await self._close_channel(channel)

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def flush_requests(self) -> None:
        """Let the calls that have just started send their requests, before long work."""

    @abstractmethod
    def start_timer(self, seconds: float, callback: Callable[[], float | None]) -> None:
        """Call `callback` after `seconds`, and again after each delay that it returns."""

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedError("the client is closed")

    @abstractmethod
    def _start_grpc_call(
        self, address: str, method: str, request: Message, response_type: Any, timeout: float | None
    ) -> ResponseStream: ...

    @abstractmethod
    def _open_grpc_stream(
        self, address: str, method: str, response_type: Any, timeout: float | None
    ) -> BidiStream: ...

    @abstractmethod
    async def _close_channel(self, channel: Any) -> None: ...

    def _start_framed_call(
        self,
        address: str,
        method: str,
        request: Message | None,
        response_type: Any,
        timeout: float | None,
    ) -> FramedCall | None:
        """Return None if no framed connection is idle."""
        pool = self._pools.get((address, method))
        if pool is None or (connection := pool.acquire()) is None:
            return None
        call = FramedCall(connection, pool.release, self, response_type, timeout)
        frames = pool.call_frame
        if request is not None:
            frames += encode_frame(MESSAGE_FRAME, request.SerializeToString())
        call.send_frames(frames)
        return call

    def _start_call(
        self,
        call_type: str,
        address: str,
        method: str,
        response_type: Any,
        request: Any,
        timeout: float | None,
    ) -> Any:
        self.check_open()
        key = (call_type, address, method)
        if key not in self._methods:
            self._methods[key] = getattr(self._get_channel(address), call_type)(
                f"/tidelog.v1.{method}", _serialize_message, response_type.FromString
            )
        return self._methods[key](request, timeout=timeout, metadata=self._metadata)

    def _get_channel(self, address: str) -> Any:
        with self._channels_lock:
            if address not in self._channels:
                target = f"dns:///{address}"
                self._channels[address] = (
                    self._grpc_module.insecure_channel(target, _CHANNEL_OPTIONS)
                    if self._credentials is None
                    else self._grpc_module.secure_channel(
                        target, self._credentials, _CHANNEL_OPTIONS
                    )
                )
            return self._channels[address]


def _serialize_message(message: Message) -> bytes:
    return message.SerializeToString()


def _translate_error(error: Any) -> Exception:
    return translate_status(error.code(), error.details())


class BlockingTransport(Transport):
    """The transport of `Client`, which blocks the calling thread."""

    start_task = tasks.ThreadTask
    create_semaphore = tasks.ThreadSemaphore
    wait_for_socket = staticmethod(tasks.poll_socket)

    def __init__(self, metadata: list[tuple[str, str]], tls: Tls | None) -> None:
        super().__init__(grpc, metadata, tls)

    def _start_grpc_call(
        self, address: str, method: str, request: Message, response_type: Any, timeout: float | None
    ) -> ResponseStream:
        call = self._start_call("unary_stream", address, method, response_type, request, timeout)
        return _BlockingResponseStream(call)

    def _open_grpc_stream(
        self, address: str, method: str, response_type: Any, timeout: float | None
    ) -> BidiStream:
        request_queue: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        call = self._start_call(
            "stream_stream", address, method, response_type, iter(request_queue.get, None), timeout
        )
        return _BlockingBidiStream(call, request_queue)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def flush_requests(self) -> None:
        pass

    def start_timer(self, seconds: float, callback: Callable[[], float | None]) -> None:
        def run_timer(delay_seconds: float | None) -> None:
            while delay_seconds is not None:
                time.sleep(delay_seconds)
                delay_seconds = callback()

        threading.Thread(target=run_timer, args=[seconds], name="tidelog-timer").start()

    async def _close_channel(self, channel: Any) -> None:
        # `close` can block forever if a KeyboardInterrupt arrived while a call was starting.
        close_thread = threading.Thread(target=channel.close, name="tidelog-close", daemon=True)
        close_thread.start()
        close_thread.join(_CLOSE_TIMEOUT_SECONDS)


class _BlockingResponseStream:
    def __init__(self, call: Any) -> None:
        self._call = call

    async def receive(self) -> Any:
        try:
            return next(self._call, None)
        except grpc.RpcError as error:
            raise _translate_error(error) from None

    def cancel(self) -> None:
        self._call.cancel()


class _BlockingBidiStream(_BlockingResponseStream):
    def __init__(self, call: Any, request_queue: "queue.SimpleQueue[Message | None]") -> None:
        super().__init__(call)
        self._request_queue = request_queue

    def send(self, message: Message | None) -> None:
        self._request_queue.put(message)

    def cancel(self) -> None:
        super().cancel()
        self.send(None)


class AsyncioTransport(Transport):
    """The transport of `AsyncClient`, on `grpc.aio`."""

    start_task = tasks.AsyncioTask
    create_semaphore = tasks.AsyncioSemaphore
    wait_for_socket = staticmethod(tasks.watch_socket)

    def __init__(self, metadata: list[tuple[str, str]], tls: Tls | None) -> None:
        super().__init__(grpc.aio, metadata, tls)

    def _start_grpc_call(
        self, address: str, method: str, request: Message, response_type: Any, timeout: float | None
    ) -> ResponseStream:
        call = self._start_call("unary_stream", address, method, response_type, request, timeout)
        return _AsyncioResponseStream(call)

    def _open_grpc_stream(
        self, address: str, method: str, response_type: Any, timeout: float | None
    ) -> BidiStream:
        request_queue: asyncio.Queue[Message | None] = asyncio.Queue()

        async def iterate_requests() -> AsyncIterator[Message]:
            while (message := await request_queue.get()) is not None:
                yield message

        call = self._start_call(
            "stream_stream", address, method, response_type, iterate_requests(), timeout
        )
        return _AsyncioBidiStream(call, request_queue)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def flush_requests(self) -> None:
        await asyncio.sleep(0)

    def start_timer(self, seconds: float, callback: Callable[[], float | None]) -> None:
        def handle_expiry() -> None:
            if (delay_seconds := callback()) is not None:
                self.start_timer(delay_seconds, callback)

        asyncio.get_running_loop().call_later(seconds, handle_expiry)

    async def _close_channel(self, channel: Any) -> None:
        await channel.close()


class _AsyncioResponseStream:
    def __init__(self, call: Any) -> None:
        self._call = call

    async def receive(self) -> Any:
        task = asyncio.current_task()
        assert task is not None
        cancel_count = task.cancelling()
        try:
            message = await self._call.read()
        except grpc.RpcError as error:
            raise _translate_error(error) from None
        except asyncio.CancelledError:
            # gRPC also raises CancelledError when another task cancels the call.
            raise InterruptedCallError("the call was cancelled") from None
        finally:
            # gRPC suppresses a cancellation of this task while a bidirectional call starts.
            if task.cancelling() > cancel_count:
                raise asyncio.CancelledError from None
        return message if isinstance(message, Message) else None

    def cancel(self) -> None:
        self._call.cancel()


class _AsyncioBidiStream(_AsyncioResponseStream):
    def __init__(self, call: Any, request_queue: "asyncio.Queue[Message | None]") -> None:
        super().__init__(call)
        self._request_queue = request_queue

    def send(self, message: Message | None) -> None:
        self._request_queue.put_nowait(message)

    def cancel(self) -> None:
        super().cancel()
        self.send(None)
