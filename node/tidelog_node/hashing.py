"""XXH3-64, for the code that hashes each record, frame or key.

Compiled code looks up an imported function by name at each call, and treats its result as `Any`,
which makes the operations on that result generic too. These functions avoid both.
"""

from typing import Final

from librt.strings import read_u64_be
from mypy_extensions import u64
from xxhash import xxh3_64_digest

_XXH3_64_DIGEST: Final = xxh3_64_digest


def compute_xxh3_digest(data: bytes | memoryview, seed: u64 = 0) -> bytes:
    """Return the hash as 8 big-endian bytes."""
    return _XXH3_64_DIGEST(data, seed) if seed else _XXH3_64_DIGEST(data)


def compute_xxh3(data: bytes | memoryview, seed: u64 = 0) -> u64:
    """Compiled code reads a digest faster than it converts a large `int`."""
    return read_u64_be(compute_xxh3_digest(data, seed), 0)
