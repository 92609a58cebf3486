"""Intervals of entry IDs in machine words, for code that compares or splits many of them.

An ID as an `int` exceeds a machine word, so creating one allocates, and comparing two calls into
the interpreter.
"""

from typing import Final

from mypy_extensions import u64

from tidelog_node.protocol.entry_id import MAX_ID, MAX_PART_U64, create_id, split_id

_NOT_COMPUTED: Final = -1


def is_id_less(ms: u64, seq: u64, other_ms: u64, other_seq: u64) -> bool:
    return ms < other_ms or (ms == other_ms and seq < other_seq)


class IdInterval:
    """The IDs from `first_ms-first_seq` to `last_ms-last_seq`, inclusive. Immutable."""

    def __init__(self, first_ms: u64, first_seq: u64, last_ms: u64, last_seq: u64) -> None:
        self.first_ms = first_ms
        self.first_seq = first_seq
        self.last_ms = last_ms
        self.last_seq = last_seq
        self._first_id = _NOT_COMPUTED
        self._last_id = _NOT_COMPUTED

    @property
    def first_id(self) -> int:
        if self._first_id == _NOT_COMPUTED:
            self._first_id = create_id(int(self.first_ms), int(self.first_seq))
        return self._first_id

    @property
    def last_id(self) -> int:
        if self.is_single_id():
            return self.first_id
        if self._last_id == _NOT_COMPUTED:
            self._last_id = create_id(int(self.last_ms), int(self.last_seq))
        return self._last_id

    def is_single_id(self) -> bool:
        return self.first_seq == self.last_seq and self.first_ms == self.last_ms

    def get_entry_count(self) -> int:
        if self.first_ms == self.last_ms:
            return int(self.last_seq) - int(self.first_seq) + 1
        return self.last_id - self.first_id + 1

    def starts_before(self, other: "IdInterval") -> bool:
        return is_id_less(self.first_ms, self.first_seq, other.first_ms, other.first_seq)

    def ends_after(self, other: "IdInterval") -> bool:
        return is_id_less(other.last_ms, other.last_seq, self.last_ms, self.last_seq)

    def precedes(self, other: "IdInterval") -> bool:
        """Return True if every ID of this interval is below every ID of `other`."""
        return is_id_less(self.last_ms, self.last_seq, other.first_ms, other.first_seq)


def create_interval(first_id: int, last_id: int) -> IdInterval:
    """`last_id` may exceed MAX_ID."""
    first_ms, first_seq = split_id(first_id)
    if last_id == first_id:
        interval = IdInterval(first_ms, first_seq, first_ms, first_seq)
    else:
        last_id = min(last_id, MAX_ID)
        last_ms, last_seq = split_id(last_id)
        interval = IdInterval(first_ms, first_seq, last_ms, last_seq)
    interval._first_id, interval._last_id = first_id, last_id
    return interval


def get_next_id(ms: u64, seq: u64) -> tuple[u64, u64]:
    return (ms + 1, u64(0)) if seq == MAX_PART_U64 else (ms, seq + 1)


def get_previous_id(ms: u64, seq: u64) -> tuple[u64, u64]:
    return (ms - 1, MAX_PART_U64) if seq == 0 else (ms, seq - 1)
