"""Reads and compares parts of byte strings without copying them, for searches in packed data."""

from typing import Final

from librt.strings import read_u64_be
from mypy_extensions import i64

_CACHE_LINE_BYTES: Final = 64
_MAX_PREFETCHED_BYTES: Final = 512


def compare_range(data: bytes, start: i64, stop: i64, other: bytes) -> i64:
    """Return a number that is negative, 0 or positive as `data[start:stop]` is to `other`."""
    return compare_ranges(data, start, stop, other, 0, len(other))


def compare_ranges(
    data: bytes, start: i64, stop: i64, other: bytes, other_start: i64, other_stop: i64
) -> i64:
    """Like `compare_range`, for `other[other_start:other_stop]`."""
    while start + 8 <= stop and other_start + 8 <= other_stop:
        word, other_word = read_u64_be(data, start), read_u64_be(other, other_start)
        if word != other_word:
            return -1 if word < other_word else 1
        start += 8
        other_start += 8
    while start < stop and other_start < other_stop:
        difference = i64(data[start]) - i64(other[other_start])
        if difference:
            return difference
        start += 1
        other_start += 1
    return (stop - start) - (other_stop - other_start)


def is_range_equal(data: bytes, start: i64, other: bytes) -> bool:
    """Return whether `other` is at `start` in `data`, which must be long enough."""
    size: i64 = len(other)
    # Names of equal length usually differ at their end, so most need no call.
    return size == 0 or (
        data[start + size - 1] == other[size - 1]
        and compare_ranges(data, start, start + size - 1, other, 0, size - 1) == 0
    )


def bisect_keys(keys: list[bytes], key: bytes, includes_equal: bool) -> i64:
    """Count the sorted `keys` that are less than `key`, or with `includes_equal` at most `key`."""
    start: i64 = 0
    stop: i64 = len(keys)
    while start < stop:
        middle = (start + stop) >> 1
        if keys[middle] <= key if includes_equal else keys[middle] < key:
            start = middle + 1
        else:
            stop = middle
    return start


def count_common_bytes(data: bytes, other: bytes) -> i64:
    """Return the length of the longest common prefix."""
    limit: i64 = min(len(data), len(other))
    size: i64 = 0
    while size + 8 <= limit and read_u64_be(data, size) == read_u64_be(other, size):
        size += 8
    while size < limit and data[size] == other[size]:
        size += 1
    return size


def prefetch_bytes(data: bytes) -> i64:
    """Read a byte from each of the first cache lines of `data`, and return their sum."""
    total: i64 = 0
    offset: i64 = min(len(data), _MAX_PREFETCHED_BYTES) - 1
    while offset >= 0:
        total += i64(data[offset])
        offset -= _CACHE_LINE_BYTES
    return total
