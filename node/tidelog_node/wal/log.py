"""The write-ahead log: a sequence of append-only segments, of which only the last grows.

An append costs one sync. Every other change (a vote, a new segment, truncation, compaction, a reset
after a snapshot) takes effect atomically when the manifest is replaced. A live record is never
overwritten: truncation ends the segment at that entry and begins a new one, as does every startup.
"""

import secrets
from functools import partial
from typing import Final, final

from tidelog_node.limits import MIB
from tidelog_node.raft.entries import Entry, SnapshotMetadata
from tidelog_node.raft.membership import NO_NODE_ID
from tidelog_node.raft.storage import LogMetadata, PersistentState, WriteBatch
from tidelog_node.wal.disk import Disk
from tidelog_node.wal.manifest import MARKER_FILE, LogManifest, encode_marker, write_manifest
from tidelog_node.wal.recovery import LogScanner
from tidelog_node.wal.segment import SEGMENT_PREFIX, LogSegment, SegmentExtent, encode_records
from tidelog_node.wal.space import SpaceManager, retry_with_space, write_with_space

SEGMENT_BYTES: Final = 16 * MIB
RESERVE_BYTES: Final = 32 * MIB

# Startup retains this much of the log before the checkpoint, for followers that are behind.
_HISTORY_BYTES: Final = 64 * MIB
# A batch of up to this size that grows the file also writes zero padding. Later batches overwrite
# the padding, and syncing an overwrite is faster than syncing an append.
_SMALL_BATCH_BYTES: Final = 32 * 1024
# The padding is the segment size divided by this.
_PADDING_DIVISOR: Final = 64


@final
class WriteAheadLog:
    """An open log. Use `open_log` to create an instance.

    `write` and `run_maintenance` may run on any thread, one call at a time, while another thread
    reads.
    """

    def __init__(
        self, disk: Disk, scanner: LogScanner, segment_bytes: int, reserve_bytes: int
    ) -> None:
        self._disk = disk
        self._segment_bytes = segment_bytes
        self._space = SpaceManager(disk, reserve_bytes)
        self._term = scanner.manifest.term
        self._voted_for = scanner.manifest.voted_for
        # Copy-on-write, because another thread may be iterating over the list.
        self._segments = scanner.segments
        self._last_term = scanner.metadata.last_term
        self._file_bytes = 0
        self._marker = disk.open(MARKER_FILE)
        self._is_marker_synced = True
        self._failure: BaseException | None = None

    @property
    def needs_maintenance(self) -> bool:
        return not (self._is_marker_synced and self._space.has_reserve)

    def read_entries(self, first_index: int, last_index: int, max_bytes: int) -> list[Entry]:
        """Implement `EntryReader`. The result ends early at the end of a segment."""
        for segment in reversed(self._segments):
            if segment.extent.prev_index < first_index:
                return segment.read_entries(first_index, last_index, max_bytes)
        raise AssertionError(f"entry {first_index} was compacted")

    def write(self, batch: WriteBatch) -> None:
        """Make `batch` durable. After one failure, every later call raises the same error."""
        self._raise_if_failed()
        try:
            self._write_batch(batch)
        except BaseException as failure:
            self._failure = failure
            raise

    def run_maintenance(self) -> None:
        """Sync the marker and restore released reserves, which `write` omits to stay fast."""
        self._raise_if_failed()
        try:
            if not self._is_marker_synced:
                self._marker.sync()
                self._is_marker_synced = True
        except BaseException as failure:
            self._failure = failure
            raise
        self._space.restore_reserves()

    def get_size_bytes(self) -> int:
        return sum(segment.extent.length for segment in self._segments)

    def get_bytes_between(self, low_index: int, high_index: int) -> int:
        """Estimate the size of the stored entries after `low_index`, up to `high_index`."""
        total_bytes = 0
        for segment in reversed(self._segments):
            if segment.extent.last_index <= low_index:
                break
            start_offset = segment.estimate_end_offset(low_index)
            total_bytes += segment.estimate_end_offset(high_index) - start_offset
        return max(0, total_bytes)

    def find_compaction_index(self, max_bytes: int) -> int:
        """Return the lowest compaction index that shrinks the log to about `max_bytes`."""
        segments = self._segments
        index = segments[-1].extent.prev_index
        for segment in reversed(segments):
            max_bytes -= segment.extent.length
            if max_bytes < 0:
                break
            index = segment.extent.prev_index
        return index

    def close(self) -> None:
        self._marker.close()
        for segment in self._segments:
            segment.file.close()

    def resume(self, synced_length: int, reset_snapshot: SnapshotMetadata | None) -> None:
        """Sync the recovered entries, delete unused segments, and begin a new segment.

        If `reset_snapshot` is set, discard all entries and continue after that snapshot.
        """
        self._disk.sync_directory()
        last_segment = self._segments[-1]
        file, unsynced_bytes = last_segment.file, last_segment.extent.length - synced_length
        if unsynced_bytes > 0:
            # After a failed sync, the page cache can mark data as clean that is not on disk.
            # Writing it again forces it to the disk.
            unsynced_data = file.read(synced_length, unsynced_bytes)
            write_with_space(self._disk, file, synced_length, unsynced_data)
            file.sync()
        live_names = [segment.extent.get_file_name() for segment in self._segments]
        for name in self._disk.list_names():
            if name.startswith(SEGMENT_PREFIX) and name not in live_names:
                self._disk.remove(name)
        if reset_snapshot is None:
            self._begin_segment(self._segments, last_segment.extent.last_index, self._last_term)
        else:
            self._begin_segment([], reset_snapshot.index, reset_snapshot.term)
        self.run_maintenance()

    def _raise_if_failed(self) -> None:
        # A failed sync may have dropped its dirty pages, so a retry could falsely report success.
        if self._failure is not None:
            raise self._failure

    def _write_batch(self, batch: WriteBatch) -> None:
        has_vote_changed = batch.term != self._term or batch.voted_for != self._voted_for
        self._term = batch.term
        self._voted_for = batch.voted_for
        segments = self._segments
        can_compact = len(segments) > 1 and segments[0].extent.last_index <= batch.compact_index
        if batch.reset_snapshot is not None:
            self._begin_segment([], batch.reset_snapshot.index, batch.reset_snapshot.term)
        elif has_vote_changed or can_compact:
            retained_segments = [
                segment
                for segment in segments[:-1]
                if segment.extent.last_index > batch.compact_index
            ]
            self._commit_manifest([*retained_segments, segments[-1]])
        if batch.entries:
            self._append_entries(batch.entries)

    def _append_entries(self, entries: list[Entry]) -> None:
        prev_index = entries[0].index - 1
        extent = self._segments[-1].extent
        assert prev_index <= extent.last_index
        if prev_index < extent.last_index:
            self._truncate_after(prev_index)
        elif extent.length >= self._segment_bytes:
            self._begin_segment(self._segments, prev_index, self._last_term)
        segment = self._segments[-1]
        extent = segment.extent
        buffers = encode_records(entries, extent.salt)
        is_small = len(buffers) == 1 and len(buffers[0]) <= _SMALL_BATCH_BYTES
        offset = extent.length
        if is_small and offset + len(buffers[0]) > self._file_bytes and self._space.has_reserve:
            buffers[0] += bytes(self._segment_bytes // _PADDING_DIVISOR)
        for buffer in buffers:
            write_with_space(self._disk, segment.file, offset, buffer)
            offset += len(buffer)
        self._file_bytes = max(self._file_bytes, offset)
        segment.file.sync()
        for entry in entries:
            segment.register_entry(entry)
        self._last_term = entries[-1].term
        # The marker is written after the sync, so it never overstates the synced length. It needs
        # no sync of its own to survive a process crash, because it is in the page cache.
        write_with_space(self._disk, self._marker, 0, encode_marker(extent))
        self._is_marker_synced = False

    def _truncate_after(self, index: int) -> None:
        retained_segments = [
            segment for segment in self._segments if segment.extent.prev_index < index
        ]
        if retained_segments:
            term = retained_segments[-1].read_entries(index, index, 1)[0].term
            retained_segments[-1].extent.last_index = index
        else:
            term = self._segments[0].extent.prev_term
        self._begin_segment(retained_segments, index, term)

    def _begin_segment(
        self, retained_segments: list[LogSegment], prev_index: int, prev_term: int
    ) -> None:
        extent = _create_extent(self._segments[-1].extent.number + 1, prev_index, prev_term)
        retained_segments = [
            segment
            for segment in retained_segments
            if segment.extent.last_index > segment.extent.prev_index
        ]
        retry_with_space(self._disk, partial(self._add_segment, retained_segments, extent))
        self._commit_manifest(retained_segments)
        self._last_term = prev_term

    def _add_segment(self, segments: list[LogSegment], extent: SegmentExtent) -> None:
        segment = _create_segment(self._disk, self._space, extent)
        self._file_bytes = segment.file.get_size()
        segments.append(segment)

    def _commit_manifest(self, segments: list[LogSegment]) -> None:
        extents = [segment.extent for segment in segments]
        write_manifest(self._disk, LogManifest(self._term, self._voted_for, extents))
        removed_segments = [segment for segment in self._segments if segment not in segments]
        self._segments = segments
        for segment in removed_segments:
            is_reusable = self._segment_bytes <= segment.file.get_size() <= 2 * self._segment_bytes
            segment.file.close()
            self._space.recycle_file(segment.extent.get_file_name(), is_reusable)


def create_log(disk: Disk, checkpoint: SnapshotMetadata) -> None:
    """Create an empty log that continues after `checkpoint`, replacing any existing log."""
    for name in disk.list_names():
        if name.startswith("log-"):
            disk.remove(name)
    extent = _create_extent(1, checkpoint.index, checkpoint.term)
    _create_segment(disk, SpaceManager(disk, 0), extent).file.close()
    marker = disk.create(MARKER_FILE)
    try:
        marker.write(0, encode_marker(extent))
        marker.sync()
    finally:
        marker.close()
    write_manifest(disk, LogManifest(checkpoint.term, NO_NODE_ID, [extent]))


def open_log(
    disk: Disk,
    checkpoint: SnapshotMetadata,
    segment_bytes: int = SEGMENT_BYTES,
    reserve_bytes: int = RESERVE_BYTES,
) -> tuple[WriteAheadLog, PersistentState]:
    """Open the log of a node whose state is at `checkpoint`. May raise CorruptionError."""
    scanner = LogScanner(disk, checkpoint)
    scanner.scan(_HISTORY_BYTES)
    # A node applies committed entries and installs snapshots without waiting for this log. If the
    # log lacks the checkpoint's entry, each of its entries is covered by the checkpoint or was
    # never committed, so all can be discarded.
    has_checkpoint_entry = scanner.metadata.has_entry(checkpoint.index, checkpoint.term)
    log = WriteAheadLog(disk, scanner, segment_bytes, reserve_bytes)
    try:
        log.resume(scanner.synced_length, None if has_checkpoint_entry else checkpoint)
    except BaseException:
        log.close()
        raise
    metadata = scanner.metadata if has_checkpoint_entry else LogMetadata(checkpoint)
    manifest = scanner.manifest
    return log, PersistentState(manifest.term, manifest.voted_for, metadata, checkpoint.index)


def _create_extent(number: int, prev_index: int, prev_term: int) -> SegmentExtent:
    # The salt is never zero, so zero padding cannot be read as a record.
    return SegmentExtent(number, 1 + secrets.randbelow(2**32 - 1), prev_index, prev_term)


def _create_segment(disk: Disk, space: SpaceManager, extent: SegmentExtent) -> LogSegment:
    """Create the segment's file durably, so that the manifest can refer to it."""
    file = space.acquire_file(extent.get_file_name())
    try:
        file.write(0, extent.encode_header())
        file.sync()
        disk.sync_directory()
    except BaseException:
        file.close()
        raise
    return LogSegment(extent, file, disk.get_path(extent.get_file_name()))
