"""Reads and verifies the log at startup, without modifying it.

An invalid record is corruption if the manifest, the sync marker or a later batch proves that it was
synced. Otherwise it is a torn write in a batch that was never acknowledged, and the log ends there.
"""

from collections.abc import Iterator
from typing import final

from tidelog_node.errors import CorruptionError
from tidelog_node.limits import MIB
from tidelog_node.raft.entries import Entry, SnapshotMetadata
from tidelog_node.raft.storage import LogMetadata
from tidelog_node.wal.disk import Disk
from tidelog_node.wal.manifest import MANIFEST_FILE, read_manifest, read_marker
from tidelog_node.wal.records import open_required_file
from tidelog_node.wal.segment import (
    SEGMENT_HEADER_BYTES,
    LogSegment,
    SegmentExtent,
    decode_record,
    has_later_batch,
)


@final
class LogScanner:
    """A read-only view of the log of a stopped node whose state is at `checkpoint`."""

    def __init__(self, disk: Disk, checkpoint: SnapshotMetadata) -> None:
        self.manifest = read_manifest(disk)
        self.segments: list[LogSegment] = []
        self.metadata = LogMetadata(checkpoint)
        self._disk = disk
        self._checkpoint = checkpoint
        marked_number, marked_length = read_marker(disk)
        last_extent = self.manifest.extents[-1]
        if marked_number > last_extent.number:
            raise CorruptionError(
                disk.get_path(MANIFEST_FILE),
                f"it is older than the log: it ends at segment {last_extent.number}, "
                f"but segment {marked_number} was synced",
            )
        if self.manifest.extents[0].prev_index > checkpoint.index:
            raise CorruptionError(
                disk.get_path(MANIFEST_FILE),
                f"the log begins after entry {self.manifest.extents[0].prev_index}, "
                f"but the state is at index {checkpoint.index}",
            )
        # The length of the last segment that is known to have been synced.
        self.synced_length = max(
            last_extent.length, marked_length if marked_number == last_extent.number else 0
        )

    def scan(self, history_bytes: int) -> None:
        """Verify the log after the checkpoint, and about `history_bytes` of it before."""
        extents = self.manifest.extents
        first_scanned = len(extents) - 1
        while first_scanned > 0:
            if extents[first_scanned].prev_index <= self._checkpoint.index:
                history_bytes -= extents[first_scanned - 1].length
                if history_bytes < 0:
                    break
            first_scanned -= 1
        checkpoint, first_extent = self._checkpoint, extents[first_scanned]
        self.metadata = LogMetadata(
            SnapshotMetadata(
                first_extent.prev_index, first_extent.prev_term, 0, checkpoint.membership
            )
        )
        try:
            for extent in extents[first_scanned:]:
                self._scan_segment(extent, extent is extents[-1])
        except BaseException:
            self.close()
            raise
        self.metadata.last_time_ms = max(self.metadata.last_time_ms, checkpoint.time_ms)

    def scan_all(self) -> None:
        self.scan(sum(extent.length for extent in self.manifest.extents))

    def read_entries(self, first_index: int) -> Iterator[Entry]:
        """Yield the scanned entries from `first_index` on, or nothing if the log lacks that index.

        A log that lacks the checkpoint's entry also yields nothing, because startup would discard
        it.
        """
        if not self.metadata.has_entry(self._checkpoint.index, self._checkpoint.term):
            return
        index = first_index
        for segment in self.segments:
            extent = segment.extent
            while extent.prev_index < index <= extent.last_index:
                entries = segment.read_entries(index, extent.last_index, MIB)
                index += len(entries)
                yield from entries

    def describe_range(self) -> str:
        first_index, last_index = self.metadata.base_index + 1, self.metadata.last_index
        return (
            f"entries {first_index} to {last_index}"
            if first_index <= last_index
            else f"no entries after {last_index}"
        )

    def close(self) -> None:
        while self.segments:
            self.segments.pop().file.close()

    def _scan_segment(self, manifest_extent: SegmentExtent, is_last: bool) -> None:
        extent = SegmentExtent(
            manifest_extent.number,
            manifest_extent.salt,
            manifest_extent.prev_index,
            manifest_extent.prev_term,
        )
        name = extent.get_file_name()
        segment = LogSegment(
            extent, open_required_file(self._disk, name), self._disk.get_path(name)
        )
        self.segments.append(segment)
        block = segment.file.read(0, segment.file.get_size() if is_last else manifest_extent.length)
        if block[:SEGMENT_HEADER_BYTES] != extent.encode_header():
            raise CorruptionError(segment.path, "its header is corrupt or missing")
        while True:
            entry = decode_record(block, extent.length, extent.salt)
            if entry is None or entry.index != extent.last_index + 1:
                break
            segment.register_entry(entry)
            if is_last or entry.index <= manifest_extent.last_index:
                self.metadata.record_entry(entry)
        if extent.length < (self.synced_length if is_last else manifest_extent.length):
            raise segment.build_corruption_error(extent.length)
        if not is_last:
            extent.last_index = manifest_extent.last_index
        elif has_later_batch(block, extent.length, extent.salt):
            raise segment.build_corruption_error(extent.length)


def verify_log(disk: Disk, checkpoint: SnapshotMetadata) -> str:
    """Verify every file of a stopped node's log and return a summary, or raise CorruptionError."""
    scanner = LogScanner(disk, checkpoint)
    scanner.scan_all()
    scanner.close()
    return f"term {scanner.manifest.term}, {scanner.describe_range()}"
