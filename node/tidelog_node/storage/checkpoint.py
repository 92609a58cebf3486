"""Checkpoints: each writes an overlay's changes to LMDB and deletes some garbage records.

LMDB holds a copy of each changed page on the heap until the commit, and scattered changes to a
large tree change a page each. So a checkpoint whose copies reach a limit commits its remaining
changes as a journal, and merges them in further transactions. Each commit is a whole state.
"""

from typing import Final

import lmdb

from tidelog_node.limits import MIB
from tidelog_node.storage.change_batches import KeyRange, distribute_changes, iterate_batches
from tidelog_node.storage.checksum import TotalsDelta
from tidelog_node.storage.journal import JOURNAL_PREFIX, encode_journal, split_for_journal
from tidelog_node.storage.overlay import CLUSTER_VERSION_KEY, GARBAGE_PREFIX
from tidelog_node.storage.pages import PageVerifier
from tidelog_node.storage.store import Store
from tidelog_node.storage.value_format import (
    append_trailer,
)
from tidelog_node.storage.write_cursor import WriteCursor

# A checkpoint may delete this many garbage records plus two for each change that it writes, so
# garbage collection keeps up with any write load.
_BASE_FREE_BUDGET: Final = 8192


class Checkpoint:
    """Brings the store to `applied_index`. `changes` must include any journal that it has."""

    def __init__(
        self,
        store: Store,
        changes: dict[bytes, bytes | None],
        applied_index: int,
        cluster_state: bytes,
        pinned_ranges: list[tuple[bytes, bytes]],
    ) -> None:
        self._store = store
        self._changes = changes
        self.applied_index = applied_index
        self._cluster_state = cluster_state
        # Key ranges that a reader still needs, and that must not be deleted.
        self._pinned_ranges = pinned_ranges
        self._free_budget = 0
        # A build that supports only cluster version 1 would ignore a journal.
        self._may_write_journal = store.view.get(CLUSTER_VERSION_KEY) is not None
        # The changes that the committed journal holds, and that are not merged yet.
        self._unmerged_ranges: list[KeyRange] | None = None

        self.is_written = False
        self.written_bytes = 0
        # Whether the budget ran out before all deletable garbage was deleted.
        self.has_remaining_garbage = False
        # The indexes in `pinned_ranges` of the pins that prevented a deletion.
        self.blocking_pins: set[int] = set()

    def write(self, max_copied_bytes: int = 32 * MIB) -> None:
        """Commit the checkpoint. This may run on a worker thread while the store is being read.

        After a StoreFullError, the call may be retried.
        """
        while not self.is_written:
            self._write_transaction(max_copied_bytes)

    def _write_transaction(self, max_copied_bytes: int) -> None:
        is_first = self._unmerged_ranges is None
        key_ranges = (self._unmerged_ranges or distribute_changes(self._changes))[::-1]
        with self._store.begin_transaction(self.applied_index, self._cluster_state) as (txn, delta):
            verifier = self._store.create_page_verifier(txn.id() - 1)
            written_bytes = 0
            while key_ranges:
                written_bytes += _merge_changes(txn, verifier, delta, key_ranges.pop())
                if self._may_write_journal and verifier.visited_bytes >= max_copied_bytes:
                    break
            key_ranges.reverse()
            if is_first or not key_ranges:
                _delete_journal(txn, verifier, delta)
            if not key_ranges:
                # Not earlier, as a journal may hold changes within a garbage range.
                self._free_garbage(txn, verifier, delta)
            elif is_first:
                direct_range, key_ranges = split_for_journal(key_ranges)
                written_bytes += _merge_changes(txn, verifier, delta, direct_range)
                _write_journal(txn, delta, key_ranges)
        self.written_bytes += written_bytes
        self._unmerged_ranges = key_ranges
        self.is_written = not key_ranges

    def _free_garbage(
        self, txn: lmdb.Transaction, verifier: PageVerifier, delta: TotalsDelta
    ) -> None:
        self._free_budget = _BASE_FREE_BUDGET + 2 * len(self._changes)
        cursor = WriteCursor(txn.cursor(), verifier, delta)
        marker_key = cursor.seek_range(GARBAGE_PREFIX)
        while marker_key.startswith(GARBAGE_PREFIX):
            stop = cursor.read_marker_value()
            unpinned_end = self._find_unpinned_end(marker_key[1:], stop)
            key = cursor.seek_range(marker_key[1:])
            # The marker sorts after every garbage range, so the cursor cannot reach the end.
            while self._free_budget > 0 and key < unpinned_end:
                key = cursor.delete_record()
                self._free_budget -= 1
            if self._free_budget <= 0:
                self.has_remaining_garbage = True
                return
            if unpinned_end == stop:
                cursor.seek_range(marker_key)
                cursor.delete_record()
                self._free_budget -= 1
            marker_key = cursor.seek_range(marker_key + b"\0")

    def _find_unpinned_end(self, start: bytes, stop: bytes) -> bytes:
        """Return the key up to which the range is unpinned, and record the blocking pins."""
        unpinned_end = stop
        for index, (pin_start, pin_stop) in enumerate(self._pinned_ranges):
            if pin_start < stop and start < pin_stop:
                self.blocking_pins.add(index)
                unpinned_end = min(unpinned_end, pin_start)
        return unpinned_end


def _merge_changes(
    txn: lmdb.Transaction, verifier: PageVerifier, delta: TotalsDelta, key_range: KeyRange
) -> int:
    """Return the size of the records that were put."""
    written_bytes = 0
    for batch in iterate_batches(key_range, verifier, delta):
        for key in batch.deleted_keys:
            txn.delete(key)
        txn.cursor().putmulti(batch.records)
        written_bytes += batch.size_bytes
    return written_bytes


def _write_journal(txn: lmdb.Transaction, delta: TotalsDelta, key_ranges: list[KeyRange]) -> None:
    """Call `_delete_journal` first, which also verifies the page that this changes."""
    for key, chunk in encode_journal(key_ranges):
        stored = append_trailer(key, chunk, False)
        delta.get_totals(key).add_record(stored)
        txn.put(key, stored)


def _delete_journal(txn: lmdb.Transaction, verifier: PageVerifier, delta: TotalsDelta) -> None:
    cursor = WriteCursor(txn.cursor(), verifier, delta)
    key = cursor.seek_range(JOURNAL_PREFIX)
    while key.startswith(JOURNAL_PREFIX):
        key = cursor.delete_record()
