"""One TCP connection to a peer, as an asyncio protocol."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Final, cast

from tidelog_node.gather_writer import Chunk
from tidelog_node.rate_limited_logger import RateLimitedLogger
from tidelog_node.transport.framing import (
    FrameReader,
    PeerProtocolError,
    encode_whole_frame,
    split_frame,
)
from tidelog_node.transport.handshake import Handshake
from tidelog_node.transport.link import Link
from tidelog_node.transport.link_handler import LinkHandler

_HANDSHAKE_TIMEOUT_SECONDS: Final = 5.0
# A larger frame is written after its header, instead of being copied behind it.
_MAX_COPIED_FRAME_BYTES: Final = 16 * 1024


class TcpLink(Link):
    """Runs the handshake, then passes each received frame to the handler."""

    def __init__(
        self,
        handler: LinkHandler,
        secrets: tuple[str, str],
        open_links: "set[TcpLink]",
        log: RateLimitedLogger,
        on_failure: Callable[[BaseException], None],
        is_outbound: bool,
    ) -> None:
        super().__init__(is_outbound)
        self._handler = handler
        self._open_links = open_links
        self._log = log
        self._on_failure = on_failure
        self._handshake = Handshake(
            secrets[0],
            is_outbound,
            handler.get_cluster_version(),
            handler.accepts_empty_secret(),
            secrets[1],
        )
        self._is_authenticated = False
        # A copy, because `Handshake` is not compiled.
        self._uses_empty_secret = False
        self._reader = FrameReader()
        self._transport: asyncio.Transport | None = None
        # Bulk data waits here, not in the transport's buffer, so that urgent frames can pass it.
        self._queued_fragments: deque[list[Chunk]] = deque()
        self._is_paused = False
        self._is_closed = False

    def send(self, frame: bytes, is_urgent: bool) -> None:
        if is_urgent or not (self._is_paused or len(frame) > _MAX_COPIED_FRAME_BYTES):
            self._write_bytes(encode_whole_frame(frame))
        else:
            self._queued_fragments.extend(split_frame(frame))
            self._write_queued_fragments()

    def is_authenticated(self) -> bool:
        return self._is_authenticated

    def is_permitted(self, secrets: tuple[str, str], allows_plaintext: bool) -> bool:
        """Return False if the link relies on a secret or on plaintext that is no longer allowed."""
        assert self._transport is not None
        handshake = self._handshake
        has_secret = (
            self._handler.accepts_empty_secret()
            if handshake.uses_empty_secret
            else handshake.secret in secrets
        )
        is_encrypted = self._transport.get_extra_info("ssl_object") is not None
        return self._is_authenticated and has_secret and (is_encrypted or allows_plaintext)

    def is_send_buffer_full(self) -> bool:
        return self._is_paused

    def close(self) -> None:
        if self._transport is not None and not self._is_closed:
            self._is_closed = True
            self._transport.abort()

    def connection_made(self, transport: object) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._open_links.add(self)
        self._write_bytes(self._handshake.opening)
        asyncio.get_running_loop().call_later(
            _HANDSHAKE_TIMEOUT_SECONDS, self._close_unless_authenticated
        )

    def data_received(self, data: bytes) -> None:
        if self._is_closed:
            return
        try:
            if not self._is_authenticated:
                data = self._continue_handshake(data)
            if self._uses_empty_secret and not self._handler.accepts_empty_secret():
                raise PeerProtocolError("it has no peer secret; give it the secret of this node")
            for frame in self._reader.feed(data):
                self._handler.on_frame(self, frame)
        except PeerProtocolError as error:
            assert self._transport is not None
            peer = self._transport.get_extra_info("peername") or ("unknown",)
            self._log.warn("rejected a peer connection", host=peer[0], reason=str(error))
            self.close()
        except Exception as fault:
            self._on_failure(fault)

    def eof_received(self) -> None:
        self.close()

    def connection_lost(self, error: object) -> None:
        self._is_closed = True
        self._queued_fragments.clear()
        if self in self._open_links:
            self._open_links.remove(self)
            self._handler.on_link_closed(self)

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._write_queued_fragments()

    def _continue_handshake(self, data: bytes) -> bytes:
        self._write_bytes(self._handshake.feed(data))
        self._uses_empty_secret = self._handshake.uses_empty_secret
        if self._handshake.is_complete:
            self._is_authenticated = True
            self._handler.on_link_opened(self)
        return self._handshake.trailing_data

    def _close_unless_authenticated(self) -> None:
        if not self._is_authenticated:
            self.close()

    def _write_queued_fragments(self) -> None:
        transport = self._transport
        while self._queued_fragments and not self._is_paused:
            fragment = self._queued_fragments.popleft()
            if transport is not None and not transport.is_closing():
                transport.writelines(fragment)

    def _write_bytes(self, data: bytes) -> None:
        transport = self._transport
        if transport is not None and not transport.is_closing():
            transport.write(data)
