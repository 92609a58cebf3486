"""One call in the framed protocol, on a non-blocking socket that it has to itself.

The calling thread or task does the I/O, so a round trip wakes no other thread in the client.
"""

import contextlib
import math
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Final, Protocol

import grpc
from google.protobuf.message import Message

from tidelog._calls import MAX_RESPONSE_BYTES, InterruptedCallError, translate_status
from tidelog._tasks import Task
from tidelog.v1.framed_pb2 import CallStatus
from tidelog.v1.framing import (
    END_FRAME,
    FRAME_HEADER,
    FRAME_HEADER_BYTES,
    HEARTBEAT_FRAME,
    MESSAGE_FRAME,
    encode_frame,
)

# A node sends a heartbeat each second, so a longer silence means that it is frozen or partitioned.
_HEARTBEAT_TIMEOUT_SECONDS: Final = 3.5
# More than a TLS record, so no decrypted input remains that polling the socket would miss.
_READ_BYTES: Final = 64 * 1024
_NOT_READY_ERRORS: Final = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_STATUS_CODES: Final = {code.value[0]: code for code in grpc.StatusCode}


class Scheduler(Protocol):
    """The ways to wait that differ between threads and asyncio."""

    def start_task(self, coroutine: Coroutine[Any, Any, None], name: str, /) -> Task: ...

    async def wait_for_socket(self, descriptor: int, is_write: bool, timeout: float, /) -> None: ...


class FramedCall:
    """A `BidiStream`. One thread receives, and any thread may send or cancel.

    Once the call no longer uses the socket, it calls `release` with the socket and whether another
    call can use it.
    """

    def __init__(
        self,
        connection: socket.socket,
        release: Callable[[socket.socket, bool], None],
        scheduler: Scheduler,
        response_type: Any,
        timeout: float | None,
    ) -> None:
        self._socket = connection
        self._release: Callable[[socket.socket, bool], None] | None = release
        self._scheduler = scheduler
        self._response_type = response_type
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        # Never held while waiting. OpenSSL forbids a concurrent read and write on one connection.
        self._lock = threading.RLock()
        self._input = b""
        self._offset = 0
        self._output: deque[bytes | memoryview] = deque()
        # The event loop keeps only a weak reference to a task.
        self._flush_task: Task | None = None
        # The descriptor stays open while it is polled, or its number could be reused meanwhile.
        self._waiter_count = 0
        self._has_ended = False

    def send(self, message: Message | None) -> None:
        if message is None:
            self.send_frames(encode_frame(END_FRAME))
        else:
            self.send_frames(encode_frame(MESSAGE_FRAME, message.SerializeToString()))

    def send_frames(self, data: bytes) -> None:
        """Write what the socket accepts now, and the rest in the background."""
        with self._lock:
            if self._has_ended:
                return
            try:
                self._output.append(data)
                if len(self._output) == 1 and not self._write_output():
                    self._flush_task = self._scheduler.start_task(self._flush(), "tidelog-send")
            except BaseException:
                # After a KeyboardInterrupt, it is unknown how much was written.
                self.cancel()
                raise

    async def receive(self) -> Any:
        while True:
            frame_type, payload = self._take_frame() or await self._receive_frame()
            if frame_type == MESSAGE_FRAME:
                return self._response_type.FromString(payload)
            if frame_type != HEARTBEAT_FRAME:
                break
            self.send_frames(encode_frame(HEARTBEAT_FRAME))
        with self._lock:
            if self._output or self._waiter_count or self._offset < len(self._input):
                self.cancel()
            self._has_ended = True
            self._release_socket(is_reusable=True)
        if payload:
            status = CallStatus.FromString(payload)
            code = _STATUS_CODES.get(status.code, grpc.StatusCode.UNKNOWN)
            raise translate_status(code, status.message)
        return None

    def cancel(self) -> None:
        """Close the connection, which makes the node cancel the call."""
        with self._lock:
            if self._release is not None:
                self._has_ended = True
                self._output.clear()
                shut_down_socket(self._socket)
                self._release_socket(is_reusable=False)

    def _release_socket(self, is_reusable: bool) -> None:
        if self._release is not None and not self._waiter_count:
            release, self._release = self._release, None
            release(self._socket, is_reusable)

    def _fail(self, reason: str, is_timeout: bool = False) -> InterruptedCallError:
        self.cancel()
        return InterruptedCallError(reason, is_timeout)

    def _write_output(self) -> bool:
        """Return False if output remains."""
        output = self._output
        try:
            while output:
                sent_count = self._socket.send(output[0])
                if sent_count == len(output[0]):
                    output.popleft()
                else:
                    output[0] = memoryview(output[0])[sent_count:]
        except _NOT_READY_ERRORS:
            return False
        except OSError:
            # `receive` reports the failure, after the responses that have already arrived.
            output.clear()
        return True

    async def _flush(self) -> None:
        while True:
            await self._wait_for_socket(True, _HEARTBEAT_TIMEOUT_SECONDS)
            with self._lock:
                if self._write_output():
                    return

    async def _wait_for_socket(self, is_write: bool, timeout: float) -> None:
        with self._lock:
            if self._has_ended:
                return
            self._waiter_count += 1
        try:
            await self._scheduler.wait_for_socket(self._socket.fileno(), is_write, timeout)
        finally:
            with self._lock:
                self._waiter_count -= 1
                if self._has_ended:
                    self._release_socket(is_reusable=False)

    def _take_frame(self) -> tuple[int, bytes] | None:
        """Return the type and payload of the next frame, if all of it has been read."""
        data, start = self._input, self._offset + FRAME_HEADER_BYTES
        if start > len(data):
            return None
        frame_type, length = FRAME_HEADER.unpack_from(data, self._offset)
        if start + length > len(data):
            return None
        self._offset = start + length
        return frame_type, data[start : start + length]

    async def _receive_frame(self) -> tuple[int, bytes]:
        data = self._input[self._offset :]
        while len(data) < FRAME_HEADER_BYTES:
            data += await self._read_socket()
        frame_type, length = FRAME_HEADER.unpack_from(data)
        if frame_type not in (MESSAGE_FRAME, END_FRAME, HEARTBEAT_FRAME):
            raise self._fail(f"received a frame of unknown type {frame_type}")
        if length > MAX_RESPONSE_BYTES:
            self.cancel()
            details = f"a response has {length} bytes, and the limit is {MAX_RESPONSE_BYTES}"
            raise translate_status(grpc.StatusCode.RESOURCE_EXHAUSTED, details)
        stop = FRAME_HEADER_BYTES + length
        if len(data) < stop:
            buffer = bytearray(data)
            while len(buffer) < stop:
                buffer += await self._read_socket()
            data = bytes(buffer)
        self._input, self._offset = data, stop
        return frame_type, data[FRAME_HEADER_BYTES:stop]

    async def _read_socket(self) -> bytes:
        """A timeout counts only after a read, so a stall of this process cannot cause one."""
        now = time.monotonic()
        expiry_time = min(self._deadline, now + _HEARTBEAT_TIMEOUT_SECONDS)
        while True:
            await self._wait_for_socket(False, max(expiry_time - now, 0.0))
            now = time.monotonic()
            with self._lock:
                if self._has_ended:
                    raise InterruptedCallError("the call was cancelled")
                try:
                    if data := self._socket.recv(_READ_BYTES):
                        return data
                    raise self._fail("the connection was closed")
                except _NOT_READY_ERRORS:
                    pass
                except OSError as error:
                    raise self._fail(error.strerror or repr(error)) from None
            if now >= self._deadline:
                raise self._fail("Deadline Exceeded", is_timeout=True)
            if now >= expiry_time:
                raise self._fail(f"no heartbeat in {_HEARTBEAT_TIMEOUT_SECONDS:g} s")


def shut_down_socket(connection: socket.socket) -> None:
    """Wake the threads that poll `connection`. `SSLSocket.shutdown` would also disable its TLS."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
