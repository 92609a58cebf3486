"""Idempotency keys that are retained for a time, however many there are.

    prefix k key          ->  expiry time | entry ID
    prefix x expiry key   ->  nothing: the index by expiry time

A key is a 128-bit hash. Expiry times are log times, so a clock correction does not change them.
Only the header is in memory, and one timer expires all keys of a table.
"""

from struct import Struct
from typing import Final, final

from librt.strings import read_u64_be

from tidelog_node.format_constants import (
    EXPIRED_KEYS_PER_TIMER,
    EXPIRED_KEYS_PER_UNIT,
    KEY_EXPIRY_GRID_MS,
)
from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.keyspace.timers import Timers
from tidelog_node.protocol.entry_id import pack_id, unpack_id
from tidelog_node.storage.overlay import Overlay, get_prefix_end

KEY_RECORDS: Final = b"k"

_HEADER: Final = Struct("<QQ24s")


@final
class RetainedKeyTable:
    """Maps idempotency keys to entry IDs. Its owner stores `encode_header` after each change."""

    def __init__(self, records: Overlay, prefix: bytes, saved_header: bytes) -> None:
        self._records = records
        self._key_prefix = prefix + KEY_RECORDS
        self._index_prefix = prefix + b"x"
        header = _HEADER.unpack(saved_header or bytes(_HEADER.size))
        self.key_count: int = header[0]
        # The due time of the timer; 0 if there is none.
        self._timer_ms: int = header[1]
        # The last index row that expired. Scans start here to skip the deletions before it.
        self._expired_row: bytes = header[2]

    def find_entry_id(self, key: bytes, now_ms: int) -> int:
        """Return -1 if `key` is missing or has expired."""
        record = self._records.get(self._key_prefix + key) if self.key_count else None
        if record is None or int(read_u64_be(record, 0)) <= now_ms:
            return -1
        return unpack_id(record, 8)

    def put(self, key: bytes, entry_id: int, expiry_ms: int, timer: "KeyExpiryTimer") -> None:
        """Retain `key` until the log time `expiry_ms`, which must be in the future."""
        records = self._records
        old_record = records.get(self._key_prefix + key)
        if old_record is None:
            self.key_count += 1
        else:
            records.delete(self._index_prefix + old_record[:8] + key)
        expiry = pack_u64(expiry_ms)
        records.put(self._key_prefix + key, expiry + pack_id(entry_id))
        records.put(self._index_prefix + expiry + key, b"")
        due_ms = _round_up_to_grid(expiry_ms)
        if self._timer_ms == 0 or due_ms < self._timer_ms:
            self.cancel_timer(timer)
            self._set_timer(timer, due_ms)

    def delete(self, key: bytes, timer: "KeyExpiryTimer") -> None:
        record = self._records.get(self._key_prefix + key)
        if record is not None:
            self._records.delete(self._key_prefix + key)
            self._records.delete(self._index_prefix + record[:8] + key)
            self.key_count -= 1
            if not self.key_count:
                self.cancel_timer(timer)
                self._expired_row = b""

    def expire_keys(self, now_ms: int, timer: "KeyExpiryTimer") -> None:
        """Handle the timer: delete a batch of expired keys, and set the timer for the next key."""
        records, prefix = self._records, self._index_prefix
        self._timer_ms = 0
        start, stop = prefix + self._expired_row, prefix + pack_u64(now_ms + 1)
        index_keys = records.scan_keys(start, stop, EXPIRED_KEYS_PER_TIMER)
        for index_key in index_keys:
            self._expired_row = index_key[len(prefix) :]
            records.delete(index_key)
            records.delete(self._key_prefix + self._expired_row[8:])
        self.key_count -= len(index_keys)
        timer.timers.charge_budget(len(index_keys) // EXPIRED_KEYS_PER_UNIT)
        if len(index_keys) == EXPIRED_KEYS_PER_TIMER:
            self._set_timer(timer, now_ms)
        elif self.key_count:
            next_key = records.scan_keys(stop, get_prefix_end(prefix), 1)[0]
            self._set_timer(timer, _round_up_to_grid(int(read_u64_be(next_key, len(prefix)))))
        else:
            # The header must equal that of a new table, which replaces one that is not stored.
            self._expired_row = b""

    def has_timer(self) -> bool:
        """A table without a timer is empty, so its header need not be stored."""
        return self._timer_ms != 0

    def cancel_timer(self, timer: "KeyExpiryTimer") -> None:
        if self._timer_ms:
            timer.timers.cancel(self._timer_ms, timer.kind, timer.payload)
            self._timer_ms = 0

    def encode_header(self) -> bytes:
        return _HEADER.pack(self.key_count, self._timer_ms, self._expired_row)

    def _set_timer(self, timer: "KeyExpiryTimer", due_ms: int) -> None:
        self._timer_ms = due_ms
        timer.timers.add(due_ms, timer.kind, timer.payload)


@final
class KeyExpiryTimer:
    """Identifies the timer of one `RetainedKeyTable`."""

    def __init__(self, timers: Timers, kind: int, payload: bytes) -> None:
        self.timers = timers
        self.kind = kind
        self.payload = payload


def _round_up_to_grid(time_ms: int) -> int:
    """Round up, so that the keys of many tables expire in one log entry."""
    return -(-time_ms // KEY_EXPIRY_GRID_MS) * KEY_EXPIRY_GRID_MS
