"""Determines which pending entries are live, that is, not deleted from the stream."""

from typing import Final, final

from mypy_extensions import mypyc_attr

from tidelog_node.format_constants import MAX_LIVENESS_RANGE_LENGTH
from tidelog_node.protocol.entry_id import MAX_ID
from tidelog_node.streams.pending_range import PendingRange
from tidelog_node.streams.stream import Stream

_MAX_READ_AHEAD: Final = 512


@final
@mypyc_attr(free_list_len=1)
class LiveEntryCursor:
    """Looks up pending ranges in a stream, and reads ahead while lookups are sequential.

    The stream must not change while the cursor is in use.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        # The read-ahead buffer: `_id_ranges[_index:]` has the stream's IDs from `_low_id` to
        # `_high_id`.
        self._id_ranges: list[tuple[int, int]] = []
        self._index = 0
        self._low_id = 0
        self._high_id = -1
        self._read_ahead_count = 1
        self._lookup_count = 0
        # A command on one entry needs no buffer.
        self._is_unused = True

    def split_by_liveness(self, pending_range: PendingRange) -> tuple[PendingRange, bool]:
        """Return a prefix of `pending_range` that is all live or all deleted, and True if live."""
        if pending_range.has_stored_body:
            return pending_range, True
        first_id = pending_range.first_id
        if self._is_unused:
            self._is_unused = False
            if pending_range.is_single_id():
                return pending_range, self._stream.contains(first_id)
        if first_id < self._low_id or first_id > self._high_id:
            self._fetch_ranges(pending_range)
        self._low_id = first_id
        self._lookup_count += 1
        while self._index < len(self._id_ranges):
            low_id, high_id = self._id_ranges[self._index]
            if first_id < low_id:
                return pending_range.clip(first_id, low_id - 1), False
            if first_id > high_id:
                self._index += 1
            elif (
                high_id < pending_range.last_id
                and high_id == self._high_id
                and self._lookup_count > 1
            ):
                self._fetch_ranges(pending_range)  # The range may continue past the buffer.
                self._lookup_count = 1
            else:
                return pending_range.clip(first_id, high_id), True
        return pending_range, False

    def are_adjacent(self, earlier_id: int, later_id: int) -> bool:
        """Return True if `later_id` is the stream's next entry after `earlier_id`."""
        if later_id == earlier_id + 1:
            return True
        index = self._index
        if 0 < index < len(self._id_ranges) and self._id_ranges[index][0] == later_id:
            return self._id_ranges[index - 1][1] == earlier_id
        return later_id > earlier_id and self._stream.find_next_id(earlier_id + 1) == later_id

    def _fetch_ranges(self, pending_range: PendingRange) -> None:
        was_read_ahead_used = (
            pending_range.first_id > self._low_id and 2 * self._lookup_count >= len(self._id_ranges)
        )
        self._read_ahead_count = (
            min(self._read_ahead_count * 4, _MAX_READ_AHEAD) if was_read_ahead_used else 1
        )
        max_count = max(
            self._read_ahead_count, min(pending_range.get_entry_count(), MAX_LIVENESS_RANGE_LENGTH)
        )
        self._id_ranges = self._stream.get_id_ranges(pending_range.first_id, MAX_ID, max_count)
        self._stream.cache.preemption.add_work(2 + len(self._id_ranges))
        self._index = 0
        self._high_id = self._id_ranges[-1][1] if self._id_ranges else MAX_ID
        self._lookup_count = 0
