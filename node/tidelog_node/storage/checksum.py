"""An order-independent checksum of all records: the sum of the checksums in their trailers.

A stale record has a valid checksum of its own, so only this sum can detect it.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from tidelog_node.storage.value_format import get_checksum

# Compiled arithmetic wraps around by itself, but interpreted arithmetic does not.
_MASK: Final[u64] = 0xFFFF_FFFF_FFFF_FFFF


@final
class RecordTotals:
    """The count and the checksum of a set of records, or the change in both."""

    def __init__(self) -> None:
        self.record_count: i64 = 0
        self.checksum: u64 = 0

    def add_record(self, stored: bytes) -> None:
        """`stored` may be just the trailer."""
        self.record_count += 1
        self.checksum = (self.checksum + get_checksum(stored, len(stored))) & _MASK

    def subtract_record(self, checksum: u64) -> None:
        self.record_count -= 1
        self.checksum = (self.checksum - checksum) & _MASK

    def add_totals(self, other: "RecordTotals") -> None:
        self.record_count += other.record_count
        self.checksum = (self.checksum + other.checksum) & _MASK


@final
class TotalsDelta:
    """One transaction's change to the totals, split at the key that the scrub has reached."""

    def __init__(self, scrub_key: bytes) -> None:
        self.scrubbed = RecordTotals()
        self._unscrubbed = RecordTotals()
        self._scrub_key = scrub_key

    def get_totals(self, key: bytes) -> RecordTotals:
        """Return the totals to which a change of `key` belongs."""
        return self.scrubbed if key < self._scrub_key else self._unscrubbed

    def apply_to(self, checksum: u64) -> u64:
        return (checksum + self.scrubbed.checksum + self._unscrubbed.checksum) & _MASK
