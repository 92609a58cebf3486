"""The framing of a peer connection. Large frames are fragmented, so urgent frames are not delayed.

fragment = length (u32) | kind (u8) | xxh3 of the payload (u64) | payload
"""

from typing import Final

from librt.strings import BytesWriter, read_u32_le, read_u64_be, write_u32_le
from mypy_extensions import i64

from tidelog_node.gather_writer import Chunk, GatherWriter
from tidelog_node.hashing import compute_xxh3, compute_xxh3_digest
from tidelog_node.limits import MAX_REQUEST_BYTES, MIB

FRAGMENT_BYTES: Final = MIB
_MAX_FRAME_BYTES: Final = 4 * MAX_REQUEST_BYTES
_HEADER_BYTES: Final = 13

_WHOLE_FRAME: Final = 0
_FRAGMENT: Final = 1
_LAST_FRAGMENT: Final = 2


class PeerProtocolError(Exception):
    """The peer violated the protocol or failed to authenticate."""


def encode_whole_frame(frame: bytes) -> bytes:
    return _encode_header(_WHOLE_FRAME, frame) + frame


def split_frame(frame: bytes) -> list[list[Chunk]]:
    """Return the header and the payload of each fragment. No payload is copied."""
    if len(frame) <= FRAGMENT_BYTES:
        return [[_encode_header(_WHOLE_FRAME, frame), frame]]
    fragments: list[list[Chunk]] = []
    for start in range(0, len(frame), FRAGMENT_BYTES):
        kind = _FRAGMENT if start + FRAGMENT_BYTES < len(frame) else _LAST_FRAGMENT
        payload = memoryview(frame)[start : start + FRAGMENT_BYTES]
        fragments.append([_encode_header(kind, payload), payload])
    return fragments


def _encode_header(kind: int, payload: Chunk) -> bytes:
    header = BytesWriter()
    write_u32_le(header, len(payload))
    header.append(kind)
    header.write(compute_xxh3_digest(payload))
    return header.getvalue()


class FrameReader:
    """Verifies and reassembles the fragments of one connection."""

    def __init__(self) -> None:
        # The part of an incomplete fragment that has arrived.
        self._header = b""
        self._payload = GatherWriter()
        self._fragments: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        """Return the frames that `data` completes."""
        frames: list[bytes] = []
        start: i64 = 0
        while start < len(data):
            header = self._header
            if len(header) < _HEADER_BYTES:
                header_end = start + _HEADER_BYTES - len(header)
                header = self._header = header + data[start:header_end]
                if header_end > len(data):
                    break
                start = header_end
            length = i64(read_u32_le(header, 0))
            if length > FRAGMENT_BYTES:
                raise PeerProtocolError(f"a fragment of {length} bytes is too long")
            buffered_bytes = self._payload.get_size_bytes()
            end = start + length - buffered_bytes
            if end > len(data):
                self._payload.write_slice(data, start, len(data))
                break
            if buffered_bytes:
                self._payload.write_slice(data, start, end)
                payload = self._payload.join()
                self._payload = GatherWriter()
            else:
                payload = data[start:end]
            if compute_xxh3(payload) != read_u64_be(header, 5):
                raise PeerProtocolError(f"wrong checksum in a fragment of {len(payload)} bytes")
            self._header = b""
            self._add_fragment(header[4], payload, frames)
            start = end
        return frames

    def _add_fragment(self, kind: int, payload: bytes, frames: list[bytes]) -> None:
        if kind == _WHOLE_FRAME:
            frames.append(payload)
            return
        self._fragments.append(payload)
        if len(self._fragments) * FRAGMENT_BYTES > _MAX_FRAME_BYTES:
            raise PeerProtocolError(f"a frame of over {_MAX_FRAME_BYTES} bytes is too long")
        if kind == _LAST_FRAGMENT:
            frames.append(b"".join(self._fragments))
            self._fragments = []
