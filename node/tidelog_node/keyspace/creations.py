"""A log of recent key creations, for WATCH on a missing key.

CREATIONS h         the number of creations so far, then the hashes of the last, partial chunk
CREATIONS r slot    a full chunk of hashes, in a ring
CREATIONS bucket    only at cluster version 1: the version of the bucket's last creation
"""

from typing import Final

from librt.strings import BytesWriter, read_u64_be
from mypy_extensions import u64

from tidelog_node.format_constants import (
    CREATION_CHUNK_HASH_COUNT,
    CREATION_RING_CHUNK_COUNT,
    V1_CREATION_BUCKET_COUNT,
)
from tidelog_node.hashing import compute_xxh3, compute_xxh3_digest
from tidelog_node.keyspace.layout import CREATIONS, pack_u64
from tidelog_node.storage.overlay import Overlay

_HASH_BYTES: Final = 8
_HEAD_KEY: Final = CREATIONS + b"h"


def get_bucket_key(db: int, key: bytes) -> bytes:
    return CREATIONS + pack_u64(int(compute_xxh3(key, u64(db))) % V1_CREATION_BUCKET_COUNT)


class CreationLog:
    """The hashes of the last 4,194,304 keys created since cluster version 2."""

    def __init__(self, records: Overlay) -> None:
        self._records = records
        head = records.get(_HEAD_KEY) or pack_u64(0)
        # The position of the next creation.
        self.next_position: int = int(read_u64_be(head, 0))
        self._saved_position = self.next_position
        self._last_chunk = BytesWriter()
        self._last_chunk.write(head[8:])

    def append(self, db: int, key: bytes) -> None:
        self._last_chunk.write(compute_xxh3_digest(key, u64(db)))
        self.next_position += 1
        if self.next_position % CREATION_CHUNK_HASH_COUNT == 0:
            chunk_key = _get_chunk_key(self.next_position // CREATION_CHUNK_HASH_COUNT - 1)
            self._records.put(chunk_key, self._last_chunk.getvalue())
            self._last_chunk.truncate(0)

    def contains_any(self, queries: list[tuple[int, bytes, int]]) -> bool:
        """Return whether, for any (db, key, position), the key was created at or after it.

        Also return True if the ring has overwritten a position, because the answer is unknown.
        """
        positions_by_hash: dict[bytes, int] = {}
        start_position = self.next_position
        for db, key, position in queries:
            self._records.preemption.add_work()
            key_hash = compute_xxh3_digest(key, u64(db))
            positions_by_hash[key_hash] = min(position, positions_by_hash.get(key_hash, position))
            start_position = min(start_position, position)
        last_index = self.next_position // CREATION_CHUNK_HASH_COUNT
        if start_position // CREATION_CHUNK_HASH_COUNT < last_index - CREATION_RING_CHUNK_COUNT:
            return True
        for index in range(start_position // CREATION_CHUNK_HASH_COUNT, last_index + 1):
            chunk = self._last_chunk.getvalue() if index == last_index else self._load_chunk(index)
            self._records.preemption.add_work(10)
            for offset in range(0, len(chunk), _HASH_BYTES):
                min_position = positions_by_hash.get(chunk[offset : offset + _HASH_BYTES])
                if (
                    min_position is not None
                    and min_position <= index * CREATION_CHUNK_HASH_COUNT + offset // _HASH_BYTES
                ):
                    return True
        return False

    def save(self) -> None:
        if self.next_position != self._saved_position:
            self._saved_position = self.next_position
            self._records.put(_HEAD_KEY, pack_u64(self.next_position) + self._last_chunk.getvalue())

    def _load_chunk(self, index: int) -> bytes:
        chunk = self._records.get(_get_chunk_key(index))
        if chunk is None:
            raise self._records.build_corruption_error(
                f"chunk {index} of the log of key creations is missing"
            )
        return chunk


def _get_chunk_key(index: int) -> bytes:
    return CREATIONS + b"r" + pack_u64(index % CREATION_RING_CHUNK_COUNT)
