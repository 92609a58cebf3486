"""Random numbers that are equal on every platform and Python version."""

from typing import final

from mypy_extensions import u64

from tidelog_node.hashing import compute_xxh3
from tidelog_node.keyspace.layout import pack_u64


@final
class RandomSource:
    """A generator that hashes its seed and a counter. It is not cryptographically secure."""

    def __init__(self, seed: bytes) -> None:
        self._seed = seed
        self._counter = 0

    def draw_below(self, bound: int) -> int:
        """Return an integer from 0 to `bound - 1`. `bound` must be far below 2**64."""
        self._counter += 1
        return int(compute_xxh3(self._seed + pack_u64(self._counter)) % u64(bound))

    def draw_distinct(self, bound: int, count: int) -> list[int]:
        """Return `count` distinct integers below `bound`, in random order and O(`count`) time."""
        # A Fisher-Yates shuffle of range(bound) that stores only the swapped items.
        swapped: dict[int, int] = {}
        numbers: list[int] = []
        for index in range(count):
            other_index = index + self.draw_below(bound - index)
            numbers.append(swapped.get(other_index, other_index))
            swapped[other_index] = swapped.get(index, index)
        return numbers
