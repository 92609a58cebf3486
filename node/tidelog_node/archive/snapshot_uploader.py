"""Uploads a snapshot in parts, so that its size does not affect memory."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Final, NamedTuple

import structlog

from tidelog_node.archive.errors import LowDiskSpaceError, ObjectStoreError
from tidelog_node.archive.group_objects import CONCURRENT_OBJECT_COUNT, OBJECT_BYTES, GroupObjects
from tidelog_node.archive.objects import (
    SNAPSHOTS,
    ArchiveHead,
    SnapshotKey,
    SnapshotManifest,
    format_part_name,
)
from tidelog_node.archive.source import ArchiveSource
from tidelog_node.cluster.applied_state import decode_applied_state
from tidelog_node.storage.snapshot import SnapshotReader

# An open snapshot prevents the reuse of freed space, so it does not wait for a store that is down.
_MAX_ATTEMPT_COUNT: Final = 2
_DISK_POLL_SECONDS: Final = 0.1


class UploadedParts(NamedTuple):
    """A snapshot that lacks only its manifest. `size_bytes` is its size before compression."""

    key: SnapshotKey
    manifest: SnapshotManifest
    size_bytes: int


async def upload_parts(
    source: ArchiveSource, group: GroupObjects, head: ArchiveHead
) -> UploadedParts:
    """Upload the current state. Raise LowDiskSpaceError if that is about to fill the disk."""
    file_bytes = source.get_data_file_bytes()
    upload = asyncio.create_task(_upload_parts(source, group, head))
    try:
        while not upload.done():
            if source.is_disk_nearly_low() and source.get_data_file_bytes() > file_bytes:
                raise LowDiskSpaceError
            await asyncio.wait([upload], timeout=_DISK_POLL_SECONDS)
        return upload.result()
    finally:
        upload.cancel()


async def upload_manifest(group: GroupObjects, parts: UploadedParts) -> None:
    await _write_with_retries(group, {group.format_name(SNAPSHOTS, parts.key): parts.manifest})
    structlog.get_logger().info(
        "archived a snapshot", index=parts.key.log_index, part_count=parts.manifest.part_count
    )


async def _upload_parts(
    source: ArchiveSource, group: GroupObjects, head: ArchiveHead
) -> UploadedParts:
    log_ms = source.replica.raft.clock_ms
    reader = await source.export_snapshot()
    # One thread, so that the reader is closed only after a cancelled read has ended.
    executor = ThreadPoolExecutor(1, "archive-snapshot")
    try:
        structlog.get_logger().info("archiving a snapshot", index=reader.applied_index)
        log_ms = max(log_ms, decode_applied_state(reader.cluster_state).time_ms)
        key = SnapshotKey(reader.applied_index, log_ms, head.term)
        part_count = 0
        while parts := await asyncio.wrap_future(executor.submit(_read_parts, reader)):
            contents: dict[str, object] = {
                format_part_name(group.cluster_id, key, part_count + offset): chunks
                for offset, chunks in enumerate(parts)
            }
            await _write_with_retries(group, contents)
            part_count += len(parts)
    finally:
        executor.submit(reader.close)
        executor.shutdown(wait=False)
    return UploadedParts(key, SnapshotManifest(part_count, head), reader.total_bytes)


def _read_parts(reader: SnapshotReader) -> list[list[bytes]]:
    parts: list[list[bytes]] = []
    for _ in range(CONCURRENT_OBJECT_COUNT):
        chunks: list[bytes] = []
        while sum(map(len, chunks)) < OBJECT_BYTES and (chunk := reader.read_chunk()):
            chunks.append(chunk)
        if chunks:
            parts.append(chunks)
    return parts


async def _write_with_retries(group: GroupObjects, contents: dict[str, object]) -> None:
    for remaining_count in reversed(range(_MAX_ATTEMPT_COUNT)):
        try:
            return await group.write_objects(contents)
        except ObjectStoreError:
            if not remaining_count:
                raise
