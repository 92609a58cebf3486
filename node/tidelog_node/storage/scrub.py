"""Verifies a store while it is in use, in short steps that each read the latest commit.

No read transaction outlives a step, so LMDB can keep reusing pages. Instead, each write transaction
reports its changes to the records that were already scrubbed. The totals at the end of a pass are
therefore those of the latest commit.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Final

from tidelog_node.limits import MIB
from tidelog_node.storage.checksum import RecordTotals, TotalsDelta
from tidelog_node.storage.commit_record import add_to_totals, check_totals
from tidelog_node.storage.lmdb_view import LmdbView

_STEP_RECORDS: Final = 512
_STEP_BYTES: Final = MIB


class ScrubState:
    """The expected checksum of all records, and the progress of the pass that verifies it."""

    def __init__(self, checksum: int | None) -> None:
        # Whether a pass has finished since the store was opened.
        self.is_verified = False
        # Makes write transactions and scrub steps mutually exclusive.
        self._lock = threading.Lock()
        self._is_writer_waiting = False
        # None after a build of cluster version 1 has written the store, until a pass computes it.
        self._checksum = self._saved_checksum = checksum
        # `_totals` covers the records before `_next_key`.
        self._next_key = b""
        self._totals = RecordTotals()

    def has_dirty_checksum(self) -> bool:
        return self._saved_checksum is None and self._checksum is not None

    def restart_pass(self) -> None:
        self._next_key = b""
        self._totals = RecordTotals()

    def run_step(self, open_view: Callable[[], LmdbView]) -> bool:
        """Verify the next records, and return True if the pass ended. May raise CorruptionError."""
        with self._lock, closing(open_view()) as view:
            step_bytes = 0
            for record_count, (key, stored) in enumerate(view.iterate_stored(self._next_key), 1):
                add_to_totals(self._totals, key, stored)
                self._next_key = key + b"\0"
                step_bytes += len(stored)
                is_step_full = record_count >= _STEP_RECORDS or step_bytes >= _STEP_BYTES
                if is_step_full or self._is_writer_waiting:
                    return False
            check_totals(view, self._totals, self._checksum)
            self._checksum = self._totals.checksum
            self.restart_pass()
            self.is_verified = True
            return True

    @contextmanager
    def track_transaction(self) -> Iterator[TotalsDelta]:
        """Pause the scrub for a write transaction, and apply the delta if the block succeeds."""
        self._is_writer_waiting = True
        with self._lock:
            self._is_writer_waiting = False
            delta = TotalsDelta(self._next_key)
            yield delta
            self._checksum = self._saved_checksum = self.compute_checksum(delta)
            self._totals.add_totals(delta.scrubbed)

    def compute_checksum(self, delta: TotalsDelta) -> int | None:
        """Return the checksum of all records after `delta`, or None if it is unknown."""
        return None if self._checksum is None else delta.apply_to(self._checksum)
