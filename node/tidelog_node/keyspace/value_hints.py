"""Loads the values that the next commands need into the CPU's cache, all at once.

Finding a random key among many is a chain of cache misses, which takes as long as the rest of a
small command. Short loops over many keys let the CPU overlap those misses. A dictionary lookup is
too long for that, so these loops use a direct-mapped table in front of the dictionary. That table
also spares most lookups the dictionary's SipHash.
"""

from typing import Final, final

from librt.strings import read_u64_le
from librt.vecs import vec
from mypy_extensions import i64, u64

from tidelog_node.keyspace.values import Value

# Fewer values than this stay in the CPU's cache anyway.
_MIN_VALUE_COUNT: Final = 4096
_MIN_SLOT_COUNT: Final = 256
# A value loses its slot to another about one time in ten.
_SLOTS_PER_VALUE: Final = 4
_MAX_SLOT_COUNT: Final = 1 << 21
_MAX_HASHED_BYTES: Final = 64
_HASH_MULTIPLIER: Final[u64] = 0x2545_F491_4F6C_DD1D
_HASH_MASK: Final[u64] = 0xFFFF_FFFF_FFFF_FFFF


@final
class ValueHints:
    """Some of one database's cached values. A value must be removed when it leaves the cache."""

    def __init__(self) -> None:
        # Its length is a power of two, or 0 until the first `resize`.
        self._slots = vec[Value | None]()
        # A command often looks its key up twice, and a queue's commands repeat one key.
        self._last_value: Value | None = None
        # The sum of what `prefetch` has read, so that the C compiler cannot omit those reads.
        self._read_sum: i64 = 0

    def get(self, key: bytes) -> Value | None:
        value = self._last_value
        if value is not None and value.key == key:
            return value
        value = self._slots[self._find_slot(key)] if len(self._slots) else None
        if value is None or value.key != key:
            return None
        self._last_value = value
        return value

    def add(self, value: Value) -> None:
        self._last_value = value
        if len(self._slots):
            self._slots[self._find_slot(value.key)] = value

    def remove(self, value: Value) -> None:
        self._last_value = None
        if len(self._slots):
            slot = self._find_slot(value.key)
            if self._slots[slot] is value:
                self._slots[slot] = None

    def resize(self, value_count: i64) -> bool:
        """Fit the table to `value_count` cached values. Return whether prefetching pays."""
        min_slot_count: i64 = min(
            max(_SLOTS_PER_VALUE * value_count, _MIN_SLOT_COUNT), _MAX_SLOT_COUNT
        )
        if not min_slot_count <= len(self._slots) <= 4 * min_slot_count:
            slot_count = 1 << int(min_slot_count - 1).bit_length()
            self._slots = vec[Value | None]([None] * slot_count)
        return value_count >= _MIN_VALUE_COUNT

    def prefetch(self, keys: list[bytes]) -> None:
        """Each loop follows one pointer for every key. Call `resize` first."""
        indexes = vec[i64]([self._find_slot(key) for key in keys])
        values = vec[Value | None]([self._slots[index] for index in indexes])
        read_sum: i64 = 0
        for value in values:
            if value is not None:
                read_sum += value.prefetch()
        self._read_sum = read_sum

    def _find_slot(self, key: bytes) -> i64:
        """The hash is weak, because a collision only costs a dictionary lookup."""
        size: i64 = len(key)
        key_hash = u64(size)
        if size < 8:
            for index in range(size):
                key_hash = key_hash << 8 | u64(key[index])
        else:
            for offset in range(max(size - _MAX_HASHED_BYTES, 0), size - 8, 8):
                key_hash = _mix_bits(key_hash ^ read_u64_le(key, offset))
            key_hash ^= read_u64_le(key, size - 8)
        return i64(_mix_bits(_mix_bits(key_hash)) & u64(len(self._slots) - 1))


def _mix_bits(number: u64) -> u64:
    product = number * _HASH_MULTIPLIER & _HASH_MASK
    return product ^ product >> 32
