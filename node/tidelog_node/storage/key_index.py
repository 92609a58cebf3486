"""A sorted index of an overlay's keys.

A kind of record is indexed only from its first scan on, so most writes cost nothing here. Keys are
sorted lazily and one at a time, so a scan can be preempted every few microseconds.
"""

from typing import Final, final

from mypy_extensions import i64

from tidelog_node.preemption import Preemption
from tidelog_node.storage.byte_ranges import bisect_keys

_MAX_CHUNK_KEYS: Final = 256
_CANDIDATES_PER_WORK_UNIT: Final = 8


@final
class _Partition:
    """The keys that share a first byte, as a list of sorted chunks."""

    def __init__(self, first_byte: int, changes: dict[bytes, bytes | None]) -> None:
        self._first_byte = first_byte
        self._changes = changes
        # The keys of any partition that `sort_keys` has yet to consider, oldest last.
        self._candidate_keys: list[bytes] = list(changes)
        self._candidate_keys.reverse()
        self._unsorted_keys: dict[bytes, None] = {}
        self._chunks: list[list[bytes]] = [[]]
        # A lower bound on each chunk except the first, which exceeds all earlier keys.
        self._boundaries: list[bytes] = []
        self._max_added_key = b""

    def is_built(self) -> bool:
        return not self._candidate_keys

    def add_key(self, key: bytes) -> None:
        if key > self._max_added_key:
            self._max_added_key = key
            self._chunks[-1].append(key)
            self._split_if_full(len(self._chunks) - 1)
        else:
            self._unsorted_keys[key] = None

    def sort_keys(self, preemption: Preemption) -> None:
        # A lazy reply may reenter this method during `add_work`, so no key may be held only in a
        # local variable at that point.
        candidate_keys = self._candidate_keys
        while candidate_keys:
            key = candidate_keys.pop()
            if key[0] == self._first_byte and self._changes[key] is not None:
                self.add_key(key)
            if len(candidate_keys) % _CANDIDATES_PER_WORK_UNIT == 0:
                preemption.add_work()
        while len(self._unsorted_keys):
            key = self._unsorted_keys.popitem()[0]
            index = bisect_keys(self._boundaries, key, True)
            chunk = self._chunks[index]
            chunk.insert(bisect_keys(chunk, key, False), key)
            self._split_if_full(index)
            preemption.add_work()

    def remove_key(self, key: bytes) -> None:
        if key in self._unsorted_keys:
            del self._unsorted_keys[key]
            return
        index = bisect_keys(self._boundaries, key, True)
        chunk = self._chunks[index]
        chunk.pop(bisect_keys(chunk, key, False))
        if not chunk and index > 0:
            self._chunks.pop(index)
            self._boundaries.pop(index - 1)

    def collect_keys(
        self, start: bytes, stop: bytes, limit: i64, reverse: bool, keys: list[bytes]
    ) -> None:
        """Append the sorted keys from `start` up to `stop` to `keys`, until it has `limit`."""
        first_chunk = bisect_keys(self._boundaries, start, True)
        last_chunk = bisect_keys(self._boundaries, stop, False)
        for step in range(last_chunk - first_chunk + 1):
            chunk = self._chunks[last_chunk - step if reverse else first_chunk + step]
            low, high = bisect_keys(chunk, start, False), bisect_keys(chunk, stop, False)
            for offset in range(high - low):
                keys.append(chunk[high - 1 - offset if reverse else low + offset])
                if len(keys) == limit:
                    return

    def _split_if_full(self, index: i64) -> None:
        chunk = self._chunks[index]
        if len(chunk) > _MAX_CHUNK_KEYS:
            middle = len(chunk) // 2
            self._boundaries.insert(index, chunk[middle])
            self._chunks.insert(index + 1, chunk[middle:])
            del chunk[middle:]


@final
class KeyIndex:
    """The keys that have a value in `changes`. A scan sorts only the partitions that it covers."""

    def __init__(self, changes: dict[bytes, bytes | None]) -> None:
        self._changes = changes
        # By first byte. A partition is None until it is scanned.
        self._partitions: list[_Partition | None] = [None] * 256
        self._has_had_keys = [False] * 256

    def add(self, key: bytes) -> None:
        """`key` must be neither empty nor in the index."""
        self._has_had_keys[key[0]] = True
        partition = self._find_built_partition(key)
        if partition is not None:
            partition.add_key(key)

    def remove(self, key: bytes) -> None:
        """`key` must be in the index."""
        partition = self._find_built_partition(key)
        if partition is not None:
            partition.remove_key(key)

    def select_keys(
        self, start: bytes, stop: bytes, limit: i64, reverse: bool, preemption: Preemption
    ) -> list[bytes]:
        """Return up to `limit` keys from `start` up to `stop`, which must be greater."""
        keys: list[bytes] = []
        first_byte: int = start[0] if len(start) else 0
        last_byte: int = stop[0] if len(stop) > 1 else stop[0] - 1
        for step in range(last_byte - first_byte + 1):
            byte = last_byte - step if reverse else first_byte + step
            if self._has_had_keys[byte] and len(keys) < limit:
                partition = self._get_partition(byte)
                partition.sort_keys(preemption)
                partition.collect_keys(start, stop, limit, reverse, keys)
        return keys

    def _find_built_partition(self, key: bytes) -> _Partition | None:
        partition = self._partitions[key[0]]
        assert partition is None or partition.is_built(), "a record changed during a scan"
        return partition

    def _get_partition(self, first_byte: int) -> _Partition:
        partition = self._partitions[first_byte]
        if partition is None:
            partition = self._partitions[first_byte] = _Partition(first_byte, self._changes)
        return partition
