"""Relays each HTTP/2 connection to the gRPC library, which listens on a private Unix socket.

The library cannot close a single connection, share a file descriptor limit, or report a message's
size before buffering it. The node therefore accepts connections itself, and parses the HTTP/2 frame
headers as it forwards them. It adds a header with a token to each call, which the handler uses to
find the call's `InboundStream`.
"""

import asyncio
import secrets
import socket
from itertools import count
from struct import Struct
from typing import Any, Final, cast

from tidelog_node.frontends.grpc.connections import (
    CALL_OVERHEAD_BYTES,
    ClientConnection,
    ConnectionRegistry,
)
from tidelog_node.frontends.grpc.inbound import InboundStream
from tidelog_node.limits import MIB

STREAM_HEADER: Final = "tidelog-relay-stream"
MAX_FRAME_BYTES: Final = 64 * 1024

# RFC 9113. A frame header is: length << 8 | type, flags, stream ID.
_FRAME_HEADER: Final = Struct(">IBI")
_FRAME_HEADER_BYTES: Final = _FRAME_HEADER.size
_PREFACE: Final = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA: Final = 0
_HEADERS: Final = 1
_RST_STREAM: Final = 3
_CONTINUATION: Final = 9
_END_STREAM: Final = 1
_END_HEADERS: Final = 4
_PADDED: Final = 8
_STREAM_ID_MASK: Final = 0x7FFFFFFF
# RFC 7541, 6.2.2: a literal without indexing leaves the client's compression table unchanged.
_LITERAL_NAME: Final = bytes([0, len(STREAM_HEADER)]) + STREAM_HEADER.encode()

# Above this, a connection is not read until it authenticates or its calls end.
_MAX_UNAUTHENTICATED_CONNECTION_BYTES: Final = MIB
# Above this unauthenticated total, a connection is not read while one of its calls awaits
# authentication. Clients that reconnect together are then paused instead of closed.
_LOGIN_BACKPRESSURE_BYTES: Final = 4 * MIB


class RelayRegistry:
    """The state that all relays share."""

    def __init__(self, socket_path: str) -> None:
        self.socket_path = socket_path
        self.streams_by_token: dict[str, tuple[Relay, InboundStream]] = {}
        # The prefix is random, so a process that connects to the private socket cannot guess a
        # token.
        self._token_prefix = secrets.token_hex(8)
        self._token_numbers = count()

    def create_token(self) -> str:
        return f"{self._token_prefix}{next(self._token_numbers)}"


class Relay(ClientConnection):
    """The client side of one HTTP/2 connection."""

    def __init__(self, registry: ConnectionRegistry, relays: RelayRegistry) -> None:
        super().__init__(registry)
        self._relays = relays
        self._streams: dict[int, tuple[str, InboundStream]] = {}
        self._last_stream_id = 0
        # The open calls that may still authenticate this connection.
        self._pending_logins: set[InboundStream] = set()
        # The token for the header block in progress, if that block opens a stream.
        self._unsent_token = ""
        self._unparsed = b""
        self._has_preface = False
        self._upstream: asyncio.Transport | None = None
        self._is_upstream_full = False

    def discard_pending_login(self, stream: InboundStream) -> None:
        self._pending_logins.discard(stream)
        if not self._pending_logins and not self.is_authenticated():
            self._resume_soon()

    # Callbacks from the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._connect_task = asyncio.create_task(self._connect_upstream())

    def data_received(self, data: bytes) -> None:
        self._unparsed += data
        self._process_input()

    def pause_writing(self) -> None:
        if self._upstream is not None:
            self._upstream.pause_reading()

    def resume_writing(self) -> None:
        if self._upstream is not None:
            self._upstream.resume_reading()

    # Callbacks from `_Upstream`.

    def set_upstream_full(self, is_full: bool) -> None:
        self._is_upstream_full = is_full
        if not is_full:
            self._resume_soon()

    def close_stream(self, stream_id: int) -> None:
        if stream_id in self._streams:
            token, stream = self._streams.pop(stream_id)
            del self._relays.streams_by_token[token]
            stream.close()
            self.discard_pending_login(stream)

    async def _connect_upstream(self) -> None:
        try:
            # uvloop cannot connect to an abstract address. Connecting to a Unix socket never
            # blocks.
            with socket.socket(socket.AF_UNIX) as connection:
                connection.setblocking(False)
                connection.connect(self._relays.socket_path)
                connected = socket.socket(fileno=connection.detach())
            upstream, _ = await asyncio.get_running_loop().create_unix_connection(
                lambda: cast(Any, _Upstream(self)), sock=connected
            )
        except OSError as error:
            self.abort(f"the gRPC server did not accept it: {error}")
            return
        if self._is_closed:
            upstream.abort()
        else:
            self._upstream = upstream
            self._process_input()

    def _release_resources(self) -> None:
        super()._release_resources()
        self._unparsed = b""
        for stream_id in list(self._streams):
            self.close_stream(stream_id)
        if self._upstream is not None:
            self._upstream.abort()
            self._upstream = None

    def _add_held_bytes(self, byte_count: int) -> None:
        was_throttled = self._is_throttled()
        super()._add_held_bytes(byte_count)
        if was_throttled and not self._is_throttled():
            self._resume_soon()

    def _is_throttled(self) -> bool:
        if self.is_authenticated():
            return False
        return self.held_bytes > _MAX_UNAUTHENTICATED_CONNECTION_BYTES or (
            bool(self._pending_logins) and self._group.held_bytes > _LOGIN_BACKPRESSURE_BYTES
        )

    def _process_input(self) -> None:
        if (
            self._upstream is not None
            and (output := self._consume_frames())
            and not self._is_closed
        ):
            self._upstream.write(output)
            self._group.enforce_limit()
        if self._is_closed or self.transport.is_closing():
            return
        if self._upstream is None or self._is_upstream_full or self._is_throttled():
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    def _consume_frames(self) -> bytes:
        """Remove the complete frames from the client's input, and return what to forward."""
        data, offset = self._unparsed, 0
        if not self._has_preface:
            if not _PREFACE.startswith(data[: len(_PREFACE)]):
                # Not HTTP/2. The library responds and closes, so the client learns the protocol.
                self._unparsed = b""
                return data[: len(_PREFACE)]
            if len(data) < len(_PREFACE):
                return b""
            self._has_preface, offset = True, len(_PREFACE)
        parts: list[bytes] = []
        copied_offset = 0
        while offset + _FRAME_HEADER_BYTES <= len(data) and not self._is_throttled():
            length_and_type, flags, stream_id = _FRAME_HEADER.unpack_from(data, offset)
            length, frame_type = length_and_type >> 8, length_and_type & 0xFF
            if length > MAX_FRAME_BYTES:
                self.abort(f"it sent a frame of {length} bytes")
                return b""
            start = offset + _FRAME_HEADER_BYTES
            stop = start + length
            if stop > len(data):
                break
            stream_id &= _STREAM_ID_MASK
            self._track_frame(frame_type, flags, stream_id, data, start, stop)
            if self._unsent_token and flags & _END_HEADERS:
                header = _FRAME_HEADER.pack(length_and_type, flags & ~_END_HEADERS, stream_id)
                continuation = _encode_token_frame(stream_id, self._unsent_token)
                parts += (data[copied_offset:offset], header, data[start:stop], continuation)
                copied_offset, self._unsent_token = stop, ""
                if stream_id in self._streams and not self.is_authenticated():
                    self._pending_logins.add(self._streams[stream_id][1])
            offset = stop
        parts.append(data[copied_offset:offset])
        self._unparsed = data[offset:]
        return b"".join(parts)

    def _track_frame(
        self, frame_type: int, flags: int, stream_id: int, data: bytes, start: int, stop: int
    ) -> None:
        if frame_type == _HEADERS and stream_id > self._last_stream_id:
            self._open_stream(stream_id)
        if stream_id not in self._streams:
            return
        _, stream = self._streams[stream_id]
        if frame_type == _DATA:
            if flags & _PADDED and start < stop:
                start, stop = start + 1, max(start + 1, stop - data[start])
            stream.feed(data, start, stop)
        elif frame_type in (_HEADERS, _CONTINUATION):
            stream.add_held_bytes(stop - start)
        elif frame_type == _RST_STREAM:
            self.close_stream(stream_id)
        if frame_type in (_DATA, _HEADERS) and flags & _END_STREAM:
            stream.end()

    def _open_stream(self, stream_id: int) -> None:
        token, stream = self._relays.create_token(), InboundStream(self._add_held_bytes)
        self._last_stream_id, self._unsent_token = stream_id, token
        self._streams[stream_id] = (token, stream)
        self._relays.streams_by_token[token] = (self, stream)
        stream.add_held_bytes(CALL_OVERHEAD_BYTES)


def _encode_token_frame(stream_id: int, token: str) -> bytes:
    field = _LITERAL_NAME + bytes([len(token)]) + token.encode()
    return _FRAME_HEADER.pack(len(field) << 8 | _CONTINUATION, _END_HEADERS, stream_id) + field


class _Upstream:
    """The gRPC library's side of one connection. Its output is forwarded unchanged."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._partial_header = b""
        self._remaining_payload_bytes = 0

    def connection_made(self, transport: object) -> None:
        pass

    def eof_received(self) -> None:
        pass

    def data_received(self, data: bytes) -> None:
        if self._relay.transport.is_closing():
            return
        self._relay.transport.write(data)
        data = self._partial_header + data
        offset = self._remaining_payload_bytes
        while offset + _FRAME_HEADER_BYTES <= len(data):
            length_and_type, flags, stream_id = _FRAME_HEADER.unpack_from(data, offset)
            frame_type = length_and_type & 0xFF
            if frame_type == _RST_STREAM or (frame_type == _HEADERS and flags & _END_STREAM):
                self._relay.close_stream(stream_id)
            offset += _FRAME_HEADER_BYTES + (length_and_type >> 8)
        self._partial_header = data[offset:]
        self._remaining_payload_bytes = max(0, offset - len(data))

    def connection_lost(self, error: Exception | None) -> None:
        self._relay.close_after_output()

    def pause_writing(self) -> None:
        self._relay.set_upstream_full(True)

    def resume_writing(self) -> None:
        self._relay.set_upstream_full(False)
