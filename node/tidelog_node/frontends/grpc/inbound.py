"""Tracks the messages that a client has begun to send in one call."""

import asyncio
from collections import deque
from collections.abc import Callable
from struct import Struct
from typing import Final, NamedTuple

from tidelog_node.limits import MAX_REQUEST_BYTES

# gRPC's message prefix: the compression flag, and the length.
_MESSAGE_PREFIX: Final = Struct(">?I")
_MAX_DEFLATE_RATIO: Final = 1032


class MessageHeader(NamedTuple):
    """The decoded prefix of one gRPC message."""

    is_compressed: bool
    wire_bytes: int

    @property
    def max_decoded_bytes(self) -> int:
        """An upper bound on the decompressed size. gRPC stops at MAX_REQUEST_BYTES."""
        ratio = _MAX_DEFLATE_RATIO if self.is_compressed else 1
        return min(self.wire_bytes * ratio, MAX_REQUEST_BYTES)


class InboundStream:
    """The client's side of one call. It reports each message's size before the call reads it."""

    def __init__(self, on_held_bytes_change: Callable[[int], None]) -> None:
        # The bytes that gRPC buffers for this stream and the call has not yet requested.
        self._held_bytes = 0
        self._on_held_bytes_change = on_held_bytes_change
        self._headers: deque[MessageHeader] = deque()
        self._partial_prefix = b""
        self._remaining_body_bytes = 0
        self._has_ended = False
        self._is_closed = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    def add_held_bytes(self, byte_count: int) -> None:
        if not self._is_closed:
            self._held_bytes += byte_count
            self._on_held_bytes_change(byte_count)

    def feed(self, data: bytes, start: int, stop: int) -> None:
        """Scan `data[start:stop]`, which is the payload of a DATA frame."""
        self.add_held_bytes(stop - start)
        offset = start + self._remaining_body_bytes
        while offset < stop:
            prefix_stop = min(stop, offset + _MESSAGE_PREFIX.size - len(self._partial_prefix))
            self._partial_prefix += data[offset:prefix_stop]
            offset = prefix_stop
            if len(self._partial_prefix) == _MESSAGE_PREFIX.size:
                header = MessageHeader(*_MESSAGE_PREFIX.unpack(self._partial_prefix))
                self._partial_prefix = b""
                self.add_header(header)
                offset += header.wire_bytes
        self._remaining_body_bytes = offset - stop

    def add_header(self, header: MessageHeader) -> None:
        self._headers.append(header)
        self._wake_waiter()

    def end(self) -> None:
        """Record that the client has half-closed the stream."""
        self._has_ended = True
        self._wake_waiter()

    def close(self) -> None:
        self.add_held_bytes(-self._held_bytes)
        self._is_closed = True
        self._headers.clear()
        self.end()

    def fail(self, error: Exception) -> None:
        """Make `wait_for_message` raise `error`."""
        self._error = error
        self._wake_waiter()

    async def wait_for_message(self) -> MessageHeader | None:
        """Return the header of the next message, or None if there will be none."""
        while not (self._headers or self._has_ended or self._error):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._error is not None:
            raise self._error
        return self._headers.popleft() if self._headers else None

    def mark_requested(self, header: MessageHeader) -> None:
        """Record that the call is reading this message, and now accounts for its memory."""
        self.add_held_bytes(-_MESSAGE_PREFIX.size - header.wire_bytes)

    def _wake_waiter(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
