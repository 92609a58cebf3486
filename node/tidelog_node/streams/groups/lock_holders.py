"""An in-memory map from entry IDs to the keys that they lock.

It is on the path of every entry of an ordered group. So it avoids 128-bit integers, which are
allocated, and consecutive IDs share one dictionary item.
"""

from collections.abc import Iterator
from typing import Final, final

from mypy_extensions import i64

from tidelog_node.protocol.entry_id import MAX_ID_PART, create_id

# An ID below both of these has a compact form under 2**62. The second is odd, so that IDs that
# differ only in `ms` differ in the low bits, by which a dict selects a slot.
_COMPACT_MS_LIMIT: Final = 1 << 42
_COMPACT_SEQ_LIMIT: Final = 1_000_003
_BLOCK_BITS: Final = 4
_BLOCK_SIZE: Final = 1 << _BLOCK_BITS


def create_compact_id(ms: int, seq: int) -> int:
    """Return a unique integer for an ID, usually a small one. `seq` may carry into `ms`."""
    if ms < _COMPACT_MS_LIMIT and seq < _COMPACT_SEQ_LIMIT:
        return int(i64(ms) * _COMPACT_SEQ_LIMIT + i64(seq))
    if seq > MAX_ID_PART:
        return create_compact_id(ms + 1, seq - MAX_ID_PART - 1)
    return -create_id(ms, seq)


def to_compact_id(entry_id: int) -> int:
    return create_compact_id(entry_id >> 64, entry_id & MAX_ID_PART)


def to_entry_id(compact_id: int) -> int:
    if compact_id < 0:
        return -compact_id
    return create_id(compact_id // _COMPACT_SEQ_LIMIT, compact_id % _COMPACT_SEQ_LIMIT)


@final
class _Block:
    """The keys of the compact IDs that have the same `index` in their high bits."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.keys: list[bytes | None] = [None] * _BLOCK_SIZE
        self.key_count: i64 = 0


@final
class HolderMap:
    """Maps compact IDs to keys."""

    def __init__(self) -> None:
        self.count = 0
        self._blocks: dict[int, _Block] = {}
        self._last_block: _Block | None = None

    def get_block_count(self) -> int:
        return len(self._blocks)

    def get(self, compact_id: int) -> bytes | None:
        block = self._find_block(compact_id >> _BLOCK_BITS)
        return None if block is None else block.keys[compact_id & (_BLOCK_SIZE - 1)]

    def add(self, compact_id: int, key: bytes) -> None:
        """`compact_id` must be missing."""
        block_index = compact_id >> _BLOCK_BITS
        block = self._find_block(block_index)
        if block is None:
            block = self._last_block = self._blocks[block_index] = _Block(block_index)
        block.keys[compact_id & (_BLOCK_SIZE - 1)] = key
        block.key_count += 1
        self.count += 1

    def pop(self, compact_id: int) -> bytes | None:
        block = self._find_block(compact_id >> _BLOCK_BITS)
        if block is None:
            return None
        key = block.keys[compact_id & (_BLOCK_SIZE - 1)]
        if key is not None:
            block.keys[compact_id & (_BLOCK_SIZE - 1)] = None
            block.key_count -= 1
            self.count -= 1
            if block.key_count == 0:
                del self._blocks[block.index]
                self._last_block = None
        return key

    def iterate_items(self) -> Iterator[tuple[int, bytes]]:
        """Yield each entry ID, in its usual form, with its key."""
        for block in self._blocks.values():
            for offset, key in enumerate(block.keys):
                if key is not None:
                    yield to_entry_id(block.index * _BLOCK_SIZE + offset), key

    def _find_block(self, index: int) -> _Block | None:
        block = self._last_block
        if block is None or block.index != index:
            block = self._last_block = self._blocks.get(index)
        return block
