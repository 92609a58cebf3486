"""Builds the encoder's input and expected output."""

import struct
from itertools import accumulate

from tidelog_node.protocol.replies import EntryBlock


def encode_bulk(text):
    return b"$%d\r\n%b\r\n" % (len(text), text)


def build_block(entries):
    """`entries` holds a (ms, seq, body) tuple for each entry."""
    ids = b"".join(struct.pack(">QQ", ms, seq) for ms, seq, _ in entries)
    bodies = [body for _, _, body in entries]
    ends = b"".join(struct.pack("<I", end) for end in accumulate(map(len, bodies)))
    return EntryBlock(ids, ends, b"".join(bodies), 0, len(entries))


def drain_encoder(encoder):
    chunks = []
    while encoder.get_pending_bytes():
        chunks.append(encoder.take_chunk())
    return chunks
