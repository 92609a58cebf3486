"""The fragmentation and reassembly of peer frames."""

from random import Random

import pytest

from tidelog_node.transport.framing import (
    FRAGMENT_BYTES,
    FrameReader,
    PeerProtocolError,
    encode_whole_frame,
    split_frame,
)


@pytest.mark.parametrize("seed", range(5))
def test_frame_reader_reassembles_any_split_of_stream(seed):
    random = Random(seed)
    sizes = [
        1,
        13,
        FRAGMENT_BYTES,
        FRAGMENT_BYTES + 1,
        3 * FRAGMENT_BYTES,
        random.randrange(1, 5000),
    ]
    frames = [random.randbytes(size) for size in random.sample(sizes, len(sizes))]
    stream = b"".join(b"".join(fragment) for frame in frames for fragment in split_frame(frame))
    reader, received, offset = FrameReader(), [], 0
    while offset < len(stream):
        step = random.choice([1, 7, 13, 4096, 300_000])
        received += reader.feed(stream[offset : offset + step])
        offset += step
    assert received == frames


def test_frame_reader_accepts_urgent_frame_between_fragments():
    large = bytes(FRAGMENT_BYTES + 5)
    first, second = map(b"".join, split_frame(large))
    assert FrameReader().feed(first + encode_whole_frame(b"beat") + second) == [b"beat", large]


def test_frame_reader_rejects_flipped_bit():
    fragment = bytearray(encode_whole_frame(b"entries"))
    fragment[-1] ^= 1
    with pytest.raises(PeerProtocolError, match="checksum"):
        FrameReader().feed(bytes(fragment))


def test_frame_reader_rejects_oversized_fragment_by_header():
    with pytest.raises(PeerProtocolError, match="too long"):
        FrameReader().feed((FRAGMENT_BYTES + 1).to_bytes(4, "little") + bytes(9))
