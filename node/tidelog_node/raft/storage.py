"""The interface between the Raft core and the storage of its log."""

from bisect import bisect_right
from typing import Protocol, final

from tidelog_node.raft.entries import MEMBERSHIP, Entry, SnapshotMetadata
from tidelog_node.raft.membership import Membership


class EntryReader(Protocol):
    """Reads entries that are no longer in memory."""

    def read_entries(self, first_index: int, last_index: int, max_bytes: int) -> list[Entry]:
        """Return synced entries in the inclusive range, until their size reaches `max_bytes`."""


@final
class WriteBatch:
    """Changes to make durable, in the order of these fields."""

    def __init__(
        self,
        term: int,
        voted_for: int,
        reset_snapshot: SnapshotMetadata | None,
        compact_index: int,
        entries: list[Entry],
    ) -> None:
        self.term = term
        self.voted_for = voted_for
        # If set, discard the whole log and continue after this snapshot.
        self.reset_snapshot = reset_snapshot
        # Entries up to this index will not be read again.
        self.compact_index = compact_index
        # These replace all stored entries from the first one's index on.
        self.entries = entries


@final
class LogMetadata:
    """The bounds, terms and memberships of the whole log, so that Raft needs no read for them."""

    def __init__(self, snapshot: SnapshotMetadata) -> None:
        # The index before the first entry of the log.
        self.base_index = snapshot.index
        self.last_index = snapshot.index
        self.last_term = snapshot.term
        self.last_time_ms = snapshot.time_ms
        # §4.1: the latest membership takes effect even before it is committed.
        self.membership = snapshot.membership
        self.membership_index = snapshot.index
        self._earlier_memberships: list[tuple[int, Membership]] = []
        # Parallel lists with one item for each term in the log.
        self._term_start_indexes = [snapshot.index]
        self._terms = [snapshot.term]

    def record_entry(self, entry: Entry) -> None:
        assert entry.index == self.last_index + 1 and entry.term >= self.last_term
        if entry.term != self.last_term:
            self._term_start_indexes.append(entry.index)
            self._terms.append(entry.term)
            self.last_term = entry.term
        self.last_index = entry.index
        self.last_time_ms = entry.time_ms
        if entry.kind == MEMBERSHIP:
            self._earlier_memberships.append((self.membership_index, self.membership))
            self.membership = Membership.decode(entry.data)
            self.membership_index = entry.index

    def truncate_from(self, index: int) -> None:
        """Remove `index` and all later entries. The caller must then record a replacement."""
        assert self.base_index < index <= self.last_index
        while self._term_start_indexes[-1] >= index:
            self._term_start_indexes.pop()
            self._terms.pop()
        while self.membership_index >= index:
            self.membership_index, self.membership = self._earlier_memberships.pop()
        self.last_index = index - 1
        self.last_term = self._terms[-1]

    def compact(self, index: int) -> None:
        assert self.base_index <= index <= self.last_index
        self.base_index = index
        term_offset = bisect_right(self._term_start_indexes, index) - 1
        del self._term_start_indexes[:term_offset]
        del self._terms[:term_offset]
        while len(self._earlier_memberships) > 1 and self._earlier_memberships[1][0] <= index:
            del self._earlier_memberships[0]

    def get_term(self, index: int) -> int:
        assert self.base_index <= index <= self.last_index
        if index >= self._term_start_indexes[-1]:
            return self.last_term
        return self._terms[bisect_right(self._term_start_indexes, index) - 1]

    def has_entry(self, index: int, term: int) -> bool:
        return self.base_index <= index <= self.last_index and self.get_term(index) == term

    def find_last_possible_match(self, index: int, term: int) -> int:
        """Return the highest index at which this log could match one with `term` at `index`."""
        later_term_offset = bisect_right(self._terms, term)
        end_index = (
            self._term_start_indexes[later_term_offset] - 1
            if later_term_offset < len(self._terms)
            else self.last_index
        )
        return min(index, end_index)

    def get_membership(self, index: int) -> Membership:
        if index < self.membership_index:
            for start_index, membership in reversed(self._earlier_memberships):
                if start_index <= index:
                    return membership
        return self.membership


@final
class PersistentState:
    """The state that a member reads from disk at startup."""

    def __init__(
        self, term: int, voted_for: int, log_metadata: LogMetadata, applied_index: int
    ) -> None:
        assert log_metadata.base_index <= applied_index <= log_metadata.last_index
        self.term = term
        self.voted_for = voted_for
        self.log_metadata = log_metadata
        self.applied_index = applied_index
