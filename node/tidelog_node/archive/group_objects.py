"""Reads and writes the objects of one Raft group."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from itertools import islice
from typing import Final, TypeVar

from tidelog_node.archive.errors import MissingObjectError
from tidelog_node.archive.object_store import ObjectStore
from tidelog_node.archive.objects import (
    HEADS,
    LOG,
    SNAPSHOTS,
    ArchiveHead,
    SegmentKey,
    SnapshotKey,
    SnapshotManifest,
    decode_object,
    encode_object,
    format_name,
    format_part_name,
    parse_name,
)
from tidelog_node.limits import MIB

_ContentT = TypeVar("_ContentT")

# A segment or a part ends once it has this size, before compression.
OBJECT_BYTES: Final = 4 * MIB
# The number of objects that one task transfers at a time. It bounds the memory of a transfer.
CONCURRENT_OBJECT_COUNT: Final = 4


class GroupObjects:
    """The directory of the group whose cluster ID is `cluster_id`."""

    def __init__(self, store: ObjectStore, cluster_id: str) -> None:
        self.store = store
        self.cluster_id = cluster_id
        self.url = f"{store.url}/{cluster_id}"
        self.uploaded_bytes = 0

    def format_name(self, directory: str, key: tuple[int, ...]) -> str:
        return format_name(self.cluster_id, directory, key)

    async def write_objects(self, contents: dict[str, object]) -> None:
        """Upload `contents`, by name, concurrently. Raise the first error once all have ended."""
        uploads = [self._write_object(name, content) for name, content in contents.items()]
        for result in await asyncio.gather(*uploads, return_exceptions=True):
            if result is not None:
                raise result

    async def list_keys(
        self, directory: str, field_count: int, after: tuple[int, ...] = ()
    ) -> list[tuple[list[int], int]]:
        """Return the key and the modification time of each object in `directory`, in order."""
        objects = await self.store.list_objects(
            f"{self.cluster_id}/{directory}", self.format_name(directory, after) if after else None
        )
        return [
            (key, item.modified_ms)
            for item in objects
            if (key := parse_name(item.name, field_count))
        ]

    async def list_heads(self) -> dict[int, int]:
        """Return the modification time of each term's head."""
        return {key[0]: modified_ms for key, modified_ms in await self.list_keys(HEADS, 1)}

    async def list_snapshots(self) -> dict[SnapshotKey, int]:
        """Return the modification time of each complete snapshot, oldest first."""
        keys = await self.list_keys(SNAPSHOTS, len(SnapshotKey._fields))
        return {SnapshotKey(*key): modified_ms for key, modified_ms in keys}

    async def list_segments(self, after_index: int = 0) -> list[SegmentKey]:
        """Return the segments that have an entry after `after_index`."""
        keys = await self.list_keys(LOG, len(SegmentKey._fields), (after_index + 1,))
        return [SegmentKey(*key) for key, _ in keys]

    async def read_head(self) -> ArchiveHead | None:
        """Return the head of the highest term, if there is any."""
        with suppress(MissingObjectError):  # A new leader has just replaced it.
            return await self._read_last_head()
        return await self._read_last_head()

    async def read_manifest(self, snapshot: SnapshotKey) -> SnapshotManifest:
        return await self._read_object(self.format_name(SNAPSHOTS, snapshot), SnapshotManifest)

    async def read_snapshot(self, snapshot: SnapshotKey) -> AsyncGenerator[list[bytes]]:
        """Yield the chunks of each part."""
        part_indexes = range((await self.read_manifest(snapshot)).part_count)
        names = (format_part_name(self.cluster_id, snapshot, index) for index in part_indexes)
        async for chunks in self._read_ahead(names):
            yield chunks

    def read_segments(self, segments: Iterable[SegmentKey]) -> AsyncGenerator[list[bytes]]:
        """Yield the messages of each segment."""
        return self._read_ahead(self.format_name(LOG, segment) for segment in segments)

    async def _read_last_head(self) -> ArchiveHead | None:
        terms = await self.list_heads()
        if not terms:
            return None
        return await self._read_object(self.format_name(HEADS, (max(terms),)), ArchiveHead)

    async def _read_ahead(self, names: Iterable[str]) -> AsyncGenerator[list[bytes]]:
        reads = (asyncio.create_task(self._read_object(name, list[bytes])) for name in names)
        pending_reads = deque(islice(reads, CONCURRENT_OBJECT_COUNT))
        try:
            while pending_reads:
                pending_reads.extend(islice(reads, 1))
                yield await pending_reads.popleft()
        finally:
            for read in pending_reads:
                read.cancel()

    async def _read_object(self, name: str, content_type: type[_ContentT]) -> _ContentT:
        return decode_object(self.store.url, name, await self.store.get(name), content_type)

    async def _write_object(self, name: str, content: object) -> None:
        data = await asyncio.to_thread(encode_object, name, content)
        await self.store.put(name, data)
        self.uploaded_bytes += len(data)
