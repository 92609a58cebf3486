"""The backup file: a snapshot's chunks, framed so that corruption and truncation are detected.

    "TIDELOG BACKUP\\n"  u32 format version
    frame ...            u32 length, u64 checksum, payload

The first frame is the description, as JSON, and an empty frame ends the file. Each checksum is
seeded with the previous one, so a missing, duplicated or reordered frame is also detected.

The format version is the cluster version of the records, so an older build rejects the file.

A backup of several shards interleaves their chunks, so that all are copied at the same time. Its
description lists those of the shards, and each payload starts with a u32 index into that list.
"""

import struct
from collections.abc import Iterator
from itertools import zip_longest
from typing import BinaryIO, Final

import msgspec
import xxhash

from tidelog_node.errors import CorruptionError, StartError
from tidelog_node.limits import MIB
from tidelog_node.storage.overlay import CLUSTER_VERSION_KEY
from tidelog_node.storage.snapshot import SnapshotReader
from tidelog_node.versions import MAX_CLUSTER_VERSION, VERSION_1

MAGIC: Final = b"TIDELOG BACKUP\n"

_VERSION: Final = struct.Struct("<I")
_SHARD_INDEX: Final = struct.Struct("<I")
_FRAME: Final = struct.Struct("<IQ")
# Much larger than any chunk. The limit prevents a huge allocation for a corrupt length.
_MAX_FRAME_BYTES: Final = 256 * MIB


class BackupDescription(msgspec.Struct, frozen=True, omit_defaults=True):
    """The metadata in a backup's first frame."""

    cluster_id: str
    # The last log index that the backup includes.
    index: int
    taken_at_ms: int
    # The snapshot's encoded `ShardState`, if it is that of a shard.
    shard_record: bytes = b""
    # In a backup of several shards, whose own `index` is 0.
    shards: "list[BackupDescription]" = []

    def list_snapshots(self) -> "list[BackupDescription]":
        return self.shards or [self]


class BackupEncoder:
    """Encodes a backup file: the header, one frame for each chunk, then an empty frame."""

    def __init__(self) -> None:
        self._checksum = 0

    def encode_header(self, description: BackupDescription, version: int = VERSION_1) -> bytes:
        self._checksum = _get_first_seed(version)
        return MAGIC + _VERSION.pack(version) + self.encode_frame(msgspec.json.encode(description))

    def encode_frame(self, payload: bytes) -> bytes:
        self._checksum = xxhash.xxh3_64_intdigest(payload, self._checksum)
        return _FRAME.pack(len(payload), self._checksum) + payload


def encode_backup(reader: SnapshotReader, description: BackupDescription) -> Iterator[bytes]:
    """Yield the parts of the backup file that holds the snapshot of `reader`."""
    stored_version = reader.get_record(CLUSTER_VERSION_KEY)
    encoder = BackupEncoder()
    yield encoder.encode_header(description, stored_version[0] if stored_version else VERSION_1)
    while chunk := reader.read_chunk():
        yield encoder.encode_frame(chunk)
    yield encoder.encode_frame(b"")


def _get_first_seed(version: int) -> int:
    """Return the seed of the first checksum, which makes that checksum cover `version` too."""
    return version - VERSION_1


class BackupReader:
    """Reads a backup file, and verifies each frame before returning it."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self._offset = len(MAGIC)
        if file.read(len(MAGIC)) != MAGIC:
            raise StartError(f"{name} is not a Tidelog backup (if it is compressed, unpack it)")
        [version] = _VERSION.unpack(self._read_exactly(_VERSION.size))
        if not VERSION_1 <= version <= MAX_CLUSTER_VERSION:
            raise StartError(
                f"{name} has backup format version {version}, "
                f"and this build reads versions {VERSION_1} to {MAX_CLUSTER_VERSION}"
            )
        self.version: int = version
        self._checksum = _get_first_seed(version)
        self.description = msgspec.json.decode(self._read_frame(), type=BackupDescription)

    def read_chunks(self) -> Iterator[bytes]:
        while chunk := self._read_frame():
            yield chunk
        if self._file.read(1):
            raise CorruptionError(
                self._name, f"it has trailing data after its last frame, at byte {self._offset}"
            )

    def read_indexed_chunks(self) -> Iterator[tuple[int, bytes]]:
        """Yield each chunk with the index of its snapshot in `description.list_snapshots()`."""
        for payload in self.read_chunks():
            if self.description.shards:
                yield _SHARD_INDEX.unpack_from(payload)[0], payload[_SHARD_INDEX.size :]
            else:
                yield 0, payload

    def _read_frame(self) -> bytes:
        start = self._offset
        length, checksum = _FRAME.unpack(self._read_exactly(_FRAME.size))
        if length <= _MAX_FRAME_BYTES:
            payload = self._read_exactly(length)
            if xxhash.xxh3_64_intdigest(payload, self._checksum) == checksum:
                self._checksum = checksum
                return payload
        raise CorruptionError(self._name, f"the frame at byte {start} has an invalid checksum")

    def _read_exactly(self, byte_count: int) -> bytes:
        data = self._file.read(byte_count)
        self._offset += len(data)
        if len(data) < byte_count:
            raise CorruptionError(self._name, f"it is cut short at byte {self._offset}")
        return data


def merge_backups(readers: list[BackupReader], cluster_id: str) -> Iterator[bytes]:
    """Yield the parts of one backup file that holds the shards' backups in `readers`."""
    shards = [reader.description for reader in readers]
    description = BackupDescription(
        cluster_id, 0, min(shard.taken_at_ms for shard in shards), shards=shards
    )
    encoder = BackupEncoder()
    yield encoder.encode_header(description, max(reader.version for reader in readers))
    for chunks in zip_longest(*(reader.read_chunks() for reader in readers)):
        for index, chunk in enumerate(chunks):
            if chunk is not None:
                yield encoder.encode_frame(_SHARD_INDEX.pack(index) + chunk)
    yield encoder.encode_frame(b"")
