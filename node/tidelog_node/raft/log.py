"""The core's view of the log: a tail of recent entries in memory, and older entries on disk.

    base_index             tail start                         last_index
        |---- on disk only ----|------------- in memory ------------|
                                     ^ synced_index    ^ _written_index

The commit index can exceed `synced_index`, because a quorum of other members may sync first.
"""

from typing import final

from tidelog_node.raft.entries import Entry, SnapshotMetadata
from tidelog_node.raft.storage import EntryReader, LogMetadata, PersistentState, WriteBatch


@final
class RaftLog:
    """Tracks which entries are written, synced, committed and applied."""

    def __init__(self, state: PersistentState, reader: EntryReader) -> None:
        self.metadata = state.log_metadata
        self.commit_index = state.applied_index
        # The last entry that the driver has taken to apply.
        self.applied_index = state.applied_index
        self.synced_index = state.log_metadata.last_index
        self.tail_bytes = 0
        # The total size of all entries appended since startup.
        self.appended_bytes = 0
        self._reader = reader
        self._tail: list[Entry] = []
        # The last entry that the driver has taken to write.
        self._written_index = self.synced_index
        self._pending_reset: SnapshotMetadata | None = None
        self._written_base_index = state.log_metadata.base_index

    def append(self, entry: Entry) -> None:
        self.metadata.record_entry(entry)
        self._tail.append(entry)
        self.tail_bytes += entry.get_size_bytes()
        self.appended_bytes += entry.get_size_bytes()

    def merge_entries(self, entries: list[Entry]) -> None:
        """Append `entries`, replacing any that conflict. The entry before them must match."""
        for entry in entries:
            if entry.index <= self.metadata.last_index:
                if self.metadata.get_term(entry.index) == entry.term:
                    continue
                self._truncate_from(entry.index)
            self.append(entry)

    def read_entries(self, first_index: int, last_index: int, max_bytes: int) -> list[Entry]:
        """Return at least one entry from `first_index` on, until their size reaches `max_bytes`."""
        assert self.metadata.base_index < first_index <= last_index <= self.metadata.last_index
        tail_start = self._get_tail_start_index()
        if first_index < tail_start:
            return self._reader.read_entries(
                first_index, min(last_index, tail_start - 1), max_bytes
            )
        start = first_index - tail_start
        end = start
        while end <= last_index - tail_start and max_bytes > 0:
            max_bytes -= self._tail[end].get_size_bytes()
            end += 1
        return self._tail[start:end]

    def evict_entries(self, needed_index: int, max_bytes: int) -> None:
        """Evict synced entries before `needed_index`, and more if the tail exceeds `max_bytes`."""
        evicted_count = 0
        for entry in self._tail:
            if entry.index > self.synced_index:
                break
            if entry.index >= needed_index and self.tail_bytes <= max_bytes:
                break
            self.tail_bytes -= entry.get_size_bytes()
            evicted_count += 1
        del self._tail[:evicted_count]

    def compact(self, index: int) -> None:
        assert index <= self.applied_index
        # The log on disk must stay contiguous, so unsynced entries cannot be compacted.
        index = min(index, self.synced_index)
        if index > self.metadata.base_index:
            self.metadata.compact(index)

    def reset(self, snapshot: SnapshotMetadata) -> None:
        """Discard the whole log and continue after `snapshot`, which must already be durable."""
        self.metadata = LogMetadata(snapshot)
        self._tail = []
        self.tail_bytes = 0
        self._pending_reset = snapshot
        self.commit_index = self.applied_index = snapshot.index
        self.synced_index = self._written_index = snapshot.index

    def has_unwritten_changes(self) -> bool:
        metadata = self.metadata
        return (
            self._written_index < metadata.last_index
            or self._written_base_index < metadata.base_index
        )

    def begin_write(self, term: int, voted_for: int) -> WriteBatch:
        entries = self._tail[self._written_index + 1 - self._get_tail_start_index() :]
        batch = WriteBatch(term, voted_for, self._pending_reset, self.metadata.base_index, entries)
        self._pending_reset = None
        self._written_index = self.metadata.last_index
        self._written_base_index = self.metadata.base_index
        return batch

    def end_write(self) -> None:
        # This can be below the batch's last index, if the log was truncated during the write.
        self.synced_index = self._written_index

    def _get_tail_start_index(self) -> int:
        return self.metadata.last_index + 1 - len(self._tail)

    def _truncate_from(self, index: int) -> None:
        assert index > self.commit_index, f"the leader conflicts with committed entry {index}"
        while self._tail and self._tail[-1].index >= index:
            self.tail_bytes -= self._tail.pop().get_size_bytes()
        self.metadata.truncate_from(index)
        self._written_index = min(self._written_index, index - 1)
        self.synced_index = min(self.synced_index, index - 1)
