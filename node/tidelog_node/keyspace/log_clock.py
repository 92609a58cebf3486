"""Converts between log time, which never decreases, and Unix time, which may be corrected.

Timers, TTLs and idle times use log time, so a correction does not interrupt them. Entry IDs and
the absolute times in commands and replies use Unix time. The two are equal until the leader logs
a correction.
"""

from struct import Struct
from typing import Final

from librt.strings import BytesWriter, read_u64_le, write_u64_le
from mypy_extensions import u64

from tidelog_node.format_constants import DELETION_DELAY_MS, MAX_LAG_WINDOWS
from tidelog_node.keyspace.layout import COUNTERS
from tidelog_node.storage.overlay import Overlay

# The record is a header followed by any number of lag windows.
_RECORD_KEY: Final = COUNTERS + b"clock"
_HEADER: Final = Struct("<QQQQ")
_LAG_WINDOW: Final = Struct("<QQQ")
_MAX_DUE_MS: Final = 2**63


class _LagWindow:
    """The Unix times that the clock reported while it was behind, and its offset at that time."""

    def __init__(self, start_ms: int, stop_ms: int, offset_ms: int) -> None:
        self.start_ms = start_ms
        self.stop_ms = stop_ms
        self.offset_ms = offset_ms

    def merge(self, other: "_LagWindow") -> None:
        """Cover `other` too. The larger offset makes entries younger, so none expires early."""
        self.start_ms = min(self.start_ms, other.start_ms)
        self.stop_ms = max(self.stop_ms, other.stop_ms)
        self.offset_ms = max(self.offset_ms, other.offset_ms)


class LogClock:
    """The replicated offset of log time, and its history. Cluster version 1 stores no record."""

    def __init__(self, records: Overlay) -> None:
        self._records = records
        record = records.get(_RECORD_KEY) or bytes(_HEADER.size)
        header = _HEADER.unpack_from(record)
        # Log time minus Unix time. Never negative.
        self.offset_ms: int = header[0]
        # The log time of the last correction; 0 for none.
        self.corrected_at_ms: int = header[1]
        # The highest Unix time before any correction. Generated IDs may be as high as this.
        self.peak_unix_ms: int = header[2]
        # Until this log time, expired keys and entries older than MAXAGE stay on disk.
        self.deletion_resume_ms: int = header[3]
        # One for each forward correction, oldest first.
        self._lag_windows = [
            _LagWindow(fields[0], fields[1], fields[2])
            for fields in _LAG_WINDOW.iter_unpack(record[_HEADER.size :])
        ]

    def to_unix_ms(self, log_ms: int) -> int:
        return log_ms - self.offset_ms

    def to_log_ms(self, unix_ms: int) -> int:
        return unix_ms + self.offset_ms

    def get_id_log_ms(self, id_ms: int) -> int:
        """Return the latest log time at which an ID with time `id_ms` can have been generated."""
        offset_ms = self.offset_ms
        for window in self._lag_windows:
            if window.start_ms <= id_ms < window.stop_ms:
                offset_ms = max(offset_ms, window.offset_ms)
        return id_ms + offset_ms

    def get_id_cutoff_ms(self, first_id_ms: int, log_ms: int) -> int:
        """Return a time below which all IDs from `first_id_ms` on predate `log_ms`."""
        cutoff_ms = self.to_unix_ms(log_ms)
        for window in self._lag_windows:
            window_cutoff_ms = max(log_ms - window.offset_ms, window.start_ms)
            if max(first_id_ms, window_cutoff_ms) < window.stop_ms:
                cutoff_ms = min(cutoff_ms, window_cutoff_ms)
        return cutoff_ms

    def set_offset(self, offset_ms: int, log_ms: int) -> None:
        """Apply a correction that was logged at `log_ms`."""
        unix_ms = self.to_unix_ms(log_ms)
        if offset_ms < self.offset_ms:
            windows = self._lag_windows
            start_ms = self.to_unix_ms(self.corrected_at_ms)
            windows.append(_LagWindow(start_ms, unix_ms + 1, self.offset_ms))
            if len(windows) > MAX_LAG_WINDOWS:
                oldest_window = windows.pop(0)
                windows[0].merge(oldest_window)
        self.peak_unix_ms = max(self.peak_unix_ms, unix_ms)
        self.offset_ms = offset_ms
        self.corrected_at_ms = log_ms
        self._save_record()

    def suspend_deletion(self, jump_end_ms: int) -> None:
        self.deletion_resume_ms = jump_end_ms + DELETION_DELAY_MS
        self._save_record()

    def get_jump_end_ms(self) -> int:
        """Return the argument of the last `suspend_deletion`."""
        return self.deletion_resume_ms - DELETION_DELAY_MS

    def encode_origin(self, log_ms: int, is_absolute: bool) -> bytes:
        """Return the data that a deadline set at `log_ms` stores for later corrections.

        It is that log time (0 if the deadline is absolute), and the offset then.
        """
        writer = BytesWriter()
        write_u64_le(writer, u64(0 if is_absolute else log_ms))
        write_u64_le(writer, u64(self.offset_ms))
        return writer.getvalue()

    def rebase_origin(self, origin: bytes, log_ms: int) -> bytes:
        """Convert the origin of another shard's deadline, which needs no correction there."""
        return self.encode_origin(self._decode_origin(origin)[0] if origin else log_ms, False)

    def is_corrected_since(self, origin: bytes) -> bool:
        return self.corrected_at_ms != 0 and self._decode_origin(origin)[1] != self.offset_ms

    def should_keep_unix_time(self, due_ms: int, origin: bytes) -> bool:
        """Return True if a correction preserves a deadline's Unix time, False if its duration.

        A clock that stepped ahead shortened the deadlines set before the step, so those keep their
        Unix time. A deadline that may have been set after the step also keeps its Unix time, unless
        that would more than double its remaining duration.
        """
        set_ms, offset_ms = self._decode_origin(origin)
        step_ms = self.offset_ms - offset_ms
        if set_ms == 0 or step_ms < 0:
            return set_ms == 0
        return set_ms <= self.corrected_at_ms - step_ms or due_ms >= self.corrected_at_ms + step_ms

    def correct_due_ms(self, due_ms: int, origin: bytes) -> int:
        """Return `due_ms` adjusted so that it keeps the Unix time that it had at `origin`."""
        return max(2, min(due_ms + self.offset_ms - self._decode_origin(origin)[1], _MAX_DUE_MS))

    def _decode_origin(self, origin: bytes) -> tuple[int, int]:
        if not origin:  # Cluster version 1 did not store when a deadline was set.
            return self.corrected_at_ms, 0
        return int(read_u64_le(origin, 0)), int(read_u64_le(origin, 8))

    def _save_record(self) -> None:
        record = _HEADER.pack(
            self.offset_ms, self.corrected_at_ms, self.peak_unix_ms, self.deletion_resume_ms
        )
        for window in self._lag_windows:
            record += _LAG_WINDOW.pack(window.start_ms, window.stop_ms, window.offset_ms)
        self._records.put(_RECORD_KEY, record)
