"""A connection in the framed protocol, which carries one call at a time.

A frame is parsed only once the call has read the message before it. So the input stays in one
buffer, and the call learns each message's size before that message is buffered.
"""

import asyncio
from collections.abc import Callable
from typing import Any, Final

from tidelog.v1.framing import (
    CALL_FRAME,
    END_FRAME,
    FRAME_HEADER,
    FRAME_HEADER_BYTES,
    HEARTBEAT_FRAME,
    MESSAGE_FRAME,
    encode_frame,
)
from tidelog_node.frontends.grpc.connections import (
    CALL_OVERHEAD_BYTES,
    ClientConnection,
    ConnectionRegistry,
)
from tidelog_node.frontends.grpc.inbound import InboundStream, MessageHeader

MAX_METADATA_BYTES: Final = 16 * 1024
TICK_SECONDS: Final = 1.0

# Reading pauses above this, and a call's writes wait above it.
_MAX_BUFFERED_BYTES: Final = 64 * 1024
# How long a connection may send nothing: during a call or before its first login, and when idle.
_HEARTBEAT_TIMEOUT_TICKS: Final = 20
_IDLE_TIMEOUT_TICKS: Final = 300


def _ignore_held_bytes(byte_count: int) -> None:
    """The connection counts its own buffer, which holds the input of its call."""


class FramedConnection(ClientConnection):
    """The protocol of a connection, and the `CallContext` of its call.

    `start_call` takes the connection, the call's input and its encoded `CallHeader`. It returns a
    task that ends with `end_call`, and that is cancelled if the connection closes.
    """

    def __init__(
        self,
        registry: ConnectionRegistry,
        start_call: Callable[["FramedConnection", InboundStream, bytes], asyncio.Task[None]],
    ) -> None:
        super().__init__(registry)
        self._start_call = start_call
        self._input = b""
        self._offset = 0
        self._stream: InboundStream | None = None
        self._task: asyncio.Task[None] | None = None
        # True from a message's header until the call has read it. Without a call, it is discarded.
        self._has_message = False
        self._remaining_message_bytes = 0
        self._message_parts: list[bytes] = []
        self._message_waiter: asyncio.Future[bytes] | None = None
        self._drain_waiter: asyncio.Future[None] | None = None
        self._is_reading_paused = False
        self._is_writing_paused = False
        # True if a response has been sent since the last request was read.
        self._has_responded = False
        self._is_last_call = False
        self._silent_tick_count = 0

    async def read(self) -> bytes:
        """Return the message whose header the call has received."""
        self._has_responded = False
        stop = self._offset + self._remaining_message_bytes
        if stop <= len(self._input):
            message = self._input[self._offset : stop]
            self._offset, self._has_message = stop, False
            self._process_input()
            return message
        waiter: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._message_waiter = waiter
        self._process_input()
        return await waiter

    async def write(self, message: bytes) -> None:
        """Send `message`, and wait while the output buffer is full."""
        self._write_frame(MESSAGE_FRAME, message)
        is_long_response = self._has_responded or len(message) > _MAX_BUFFERED_BYTES
        self._has_responded = True
        if self._is_writing_paused:
            self._drain_waiter = asyncio.get_running_loop().create_future()
            await self._drain_waiter
        elif is_long_response:
            # Otherwise a fast reader would keep the event loop for all pages of its response.
            await asyncio.sleep(0)

    def end_call(self, encoded_status: bytes) -> None:
        self._write_frame(END_FRAME, encoded_status)
        self._release_call()
        if self._is_last_call:
            self.close_after_output()
        else:
            self._process_input()

    def close_when_idle(self) -> None:
        self._is_last_call = True
        if self._stream is None:
            self.close_after_output()

    def handle_tick(self) -> None:
        """Send a heartbeat, or close the connection if its client has been silent for too long."""
        # While only the node delays the input, the client's heartbeats cannot arrive.
        if self._is_writing_paused or not self._is_reading_paused:
            self._silent_tick_count += 1
        if self._stream is None and self.is_authenticated():
            if self._silent_tick_count > _IDLE_TIMEOUT_TICKS:
                self.close_after_output()
        elif self._silent_tick_count > _HEARTBEAT_TIMEOUT_TICKS:
            self.abort(f"it sent nothing for {_HEARTBEAT_TIMEOUT_TICKS * TICK_SECONDS:g} s")
        elif self._stream is not None and not self._is_writing_paused:
            self._write_frame(HEARTBEAT_FRAME, b"")

    # Callbacks from the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.transport.set_write_buffer_limits(_MAX_BUFFERED_BYTES)

    def data_received(self, data: bytes) -> None:
        if not self._is_closed:
            self._silent_tick_count = 0
            self._input, self._offset = self._input[self._offset :] + data, 0
            self._process_input()
            self._group.enforce_limit()

    def pause_writing(self) -> None:
        self._is_writing_paused = True

    def resume_writing(self) -> None:
        self._is_writing_paused = False
        _resolve_future(self._drain_waiter, None)
        self._resume_soon()

    def _write_frame(self, frame_type: int, payload: bytes) -> None:
        if not self._is_closed and not self.transport.is_closing():
            self.transport.write(encode_frame(frame_type, payload))

    def _process_input(self) -> None:
        while not self._is_closed and (
            self._consume_message() if self._has_message else self._consume_frame()
        ):
            pass
        if self._is_closed or self.transport.is_closing():
            return
        if self._offset == len(self._input):
            self._input, self._offset = b"", 0
        overhead_bytes = 0 if self._stream is None else CALL_OVERHEAD_BYTES
        self._add_held_bytes(len(self._input) + overhead_bytes - self.held_bytes)
        is_full = len(self._input) - self._offset > _MAX_BUFFERED_BYTES
        if is_full != self._is_reading_paused:
            self._is_reading_paused = is_full
            if is_full:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()

    def _consume_message(self) -> bool:
        """Collect or discard the buffered part of the message. Return True if it is complete."""
        waiter = self._message_waiter
        if waiter is None and self._stream is not None:
            return False
        stop = min(self._offset + self._remaining_message_bytes, len(self._input))
        if waiter is not None:
            self._add_message_part(self._input[self._offset : stop])
        self._remaining_message_bytes -= stop - self._offset
        self._offset = stop
        if self._remaining_message_bytes:
            return False
        _resolve_future(waiter, b"".join(self._message_parts))
        self._message_parts.clear()
        self._message_waiter, self._has_message = None, False
        return True

    def _add_message_part(self, part: bytes) -> None:
        # Tiny parts would otherwise take many times the memory that is reserved for the message.
        if self._message_parts and len(self._message_parts[-1]) < 1024:
            self._message_parts[-1] += part
        else:
            self._message_parts.append(part)

    def _consume_frame(self) -> bool:
        """Handle the next frame, or only the header of a message. Return False if it must wait."""
        start = self._offset + FRAME_HEADER_BYTES
        if start > len(self._input):
            return False
        header: tuple[int, int] = FRAME_HEADER.unpack_from(self._input, self._offset)
        frame_type, length = header
        stream = self._stream
        if frame_type == MESSAGE_FRAME:
            self._has_message, self._remaining_message_bytes = True, length
            if stream is not None:
                stream.add_header(MessageHeader(False, length))
        elif frame_type == CALL_FRAME and length <= MAX_METADATA_BYTES:
            # Otherwise the statuses for a client that does not read would accumulate.
            if stream is not None or self._is_writing_paused or start + length > len(self._input):
                return False
            self._stream = stream = InboundStream(_ignore_held_bytes)
            self._task = self._start_call(self, stream, self._input[start : start + length])
            start += length
        elif frame_type == END_FRAME and length == 0:
            if stream is not None:
                stream.end()
        elif frame_type != HEARTBEAT_FRAME or length != 0:
            self.abort(f"it sent a frame of type {frame_type} and {length} bytes")
            return False
        self._offset = start
        return True

    def _release_call(self) -> None:
        self._stream = self._task = self._message_waiter = self._drain_waiter = None
        self._message_parts.clear()

    def _release_resources(self) -> None:
        super()._release_resources()
        if self._task is not None:
            self._task.cancel()
        self._release_call()
        self._input, self._offset = b"", 0
        self._add_held_bytes(-self.held_bytes)


def _resolve_future(future: asyncio.Future[Any] | None, result: object) -> None:
    if future is not None and not future.done():
        future.set_result(result)
