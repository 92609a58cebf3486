"""The wire format of the framed protocol, which the client and the node share."""

from struct import Struct
from typing import Final

FRAMED_PROTOCOL_VERSION: Final = 1
#: The first bytes that a client sends. HTTP/2's preface starts with a different byte.
PREFACE: Final = b"tidelog-framed-1"
#: The frame type, and the length of the payload.
FRAME_HEADER: Final = Struct(">BI")
FRAME_HEADER_BYTES: Final = 5

#: A request or response message.
MESSAGE_FRAME: Final = 0
#: Starts a call. The payload is a `CallHeader`.
CALL_FRAME: Final = 1
#: From a client, an empty frame that half-closes the call. From a node, the `CallStatus`.
END_FRAME: Final = 2
#: An empty frame that a node sends each second during a call. The client replies with the same.
HEARTBEAT_FRAME: Final = 3


def encode_frame(frame_type: int, payload: bytes = b"") -> bytes:
    return FRAME_HEADER.pack(frame_type, len(payload)) + payload
