"""The limits on one reply of XREAD or XREADGROUP."""

from typing import final

from mypy_extensions import i64, mypyc_attr

from tidelog_node.preemption import Preemption
from tidelog_node.protocol.entry_id import format_id, unpack_id
from tidelog_node.protocol.replies import Entries
from tidelog_node.streams.segment import get_body_offset


@final
@mypyc_attr(free_list_len=1)
class ReadBudget:
    """Tracks how much of MAXCOUNT and MAXSIZE a reply has used.

    Sizes count the RESP encoding of keys and entries without the enclosing array headers, so they
    are equal in RESP2 and RESP3. The entry that reaches MAXSIZE is included, and is the last.
    """

    def __init__(self, stream_count_limit: int, max_count: int, max_bytes: int) -> None:
        # COUNT, MAXCOUNT and MAXSIZE; 0 is no limit.
        self._stream_count_limit = stream_count_limit
        self._max_count = max_count
        self._max_bytes = max_bytes
        self._entry_count = 0
        self._used_bytes = 0
        # The size of the current stream's key, which is charged with the stream's first entry.
        self._key_bytes = 0

    def is_exhausted(self) -> bool:
        return 0 < self._max_count <= self._entry_count or 0 < self._max_bytes <= self._used_bytes

    def begin_stream(self, key: bytes) -> int:
        """Return the maximum number of entries to read from the stream `key`; 0 for no limit."""
        if self._max_bytes:
            self._key_bytes = _get_bulk_string_bytes(len(key))
        if not self._max_count:
            return self._stream_count_limit
        remaining_count = self._max_count - self._entry_count
        return (
            min(remaining_count, self._stream_count_limit)
            if self._stream_count_limit
            else remaining_count
        )

    def has_size_limit(self) -> bool:
        return self._max_bytes > 0

    def charge_count(self, count: int) -> None:
        """Charge for `count` entries without their sizes, which suffices without MAXSIZE."""
        self._entry_count += count

    def charge_entry(self, entry_id: int, body_bytes: int) -> None:
        self._entry_count += 1
        if not self._max_bytes:
            return
        self._used_bytes += (
            self._key_bytes + 4 + _get_bulk_string_bytes(len(format_id(entry_id))) + body_bytes
        )
        self._key_bytes = 0

    def charge_fitting_entries(self, entries: Entries, preemption: Preemption | None = None) -> int:
        """Consume `entries` until the budget is exhausted, and return how many were charged."""
        charged_count = 0
        while not self.is_exhausted() and (block := entries.read_block()) is not None:
            if preemption is not None:
                preemption.add_work(block.stop - block.start)
            index: i64 = block.start
            while index < block.stop and not self.is_exhausted():
                body_bytes = get_body_offset(block.ends, index + 1) - get_body_offset(
                    block.ends, index
                )
                self.charge_entry(unpack_id(block.ids, index * 16), body_bytes)
                index += 1
                charged_count += 1
        return charged_count


def _get_bulk_string_bytes(data_bytes: int) -> int:
    """Return the encoded size of a RESP bulk string: `$`, the length, the data and two CRLFs."""
    return len(str(data_bytes)) + data_bytes + 5
