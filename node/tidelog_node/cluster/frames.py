"""The binary format of frequent peer frames, and of the cluster layer's log entries.

Each starts with its kind. Kinds below 64 are Raft messages. Fields are 8 bytes, little-endian.

    PROPOSAL         replica ID, incarnation, sequence, then the requests
    BARRIER_REQUEST  incarnation, batch number, term (which a version 1 build omits and ignores)
    BARRIER_REPLY    incarnation, batch number, index, time
    SPACE            1 while a voter's disk is nearly full, else 0
    DIGEST           nonce
    VERSION          the new cluster version
    CLOCK            the new offset of log time from Unix time (since cluster version 2)
    EVICT            the replica ID whose waiters are unregistered (since cluster version 2)
    SCRIPT_EFFECTS   entry index, size, then the effects; more of them or a Raft message may follow

A proposal enters the log exactly as it was forwarded. SPACE to EVICT are only log entries.
"""

from typing import Final

from librt.strings import BytesWriter, read_i64_le, write_i64_le

FIRST_CLUSTER_KIND: Final = 64
PROPOSAL: Final = 64
BARRIER_REQUEST: Final = 65
BARRIER_REPLY: Final = 66
MESSAGE: Final = 67
SPACE: Final = 68
DIGEST: Final = 69
VERSION: Final = 70
CLOCK: Final = 71
EVICT: Final = 72
# A message of `coordination/messages.py`, from a node of another shard.
SHARD_MESSAGE: Final = 73
SCRIPT_EFFECTS: Final = 74

PROPOSAL_HEADER_BYTES: Final = 25


def encode_frame(kind: int, fields: list[int]) -> bytes:
    writer = BytesWriter()
    writer.append(kind)
    for field in fields:
        write_i64_le(writer, field)
    return writer.getvalue()


def read_frame_field(frame: bytes, field_index: int) -> int:
    return read_i64_le(frame, 1 + 8 * field_index)


def read_optional_frame_field(frame: bytes, field_index: int) -> int:
    """Return 0 if `frame` ends before the field."""
    return read_frame_field(frame, field_index) if len(frame) > 1 + 8 * field_index else 0
