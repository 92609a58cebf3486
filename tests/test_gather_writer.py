"""A `GatherWriter` holds what was written, whether it copies or references each part."""

from random import Random

import pytest

from tidelog_node.gather_writer import GatherWriter


@pytest.mark.parametrize("seed", range(5))
def test_join_returns_all_writes_in_order(seed):
    random = Random(seed)
    writer, expected = GatherWriter(), b""
    for _ in range(100):
        data = random.randbytes(random.choice((0, 5, 4095, 4096, 20_000)))
        start = random.randint(0, len(data) // 2)
        action = random.random()
        if action < 0.1:
            writer.clear()
            expected = b""
        elif action < 0.4:
            writer.write(data)
            expected += data
        elif action < 0.7:
            writer.write_slice(data, start, len(data))
            expected += data[start:]
        else:
            writer.buffer.write(data)
            expected += data
        assert writer.get_size_bytes() == len(expected)
        assert writer.join() == expected
        assert writer.join(b"prefix") == b"prefix" + expected
