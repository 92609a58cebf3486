"""Converts between an archive's log time and the Unix time that an operator names."""

from bisect import bisect_right
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import accumulate
from typing import NamedTuple


class ClockCorrection(NamedTuple):
    """From the log time `log_ms` on, log time is Unix time plus `offset_ms`."""

    log_ms: int
    offset_ms: int


class Timeline:
    """Trusts the later of two readings of the clock, as that one is the correction.

    An offset that was later reduced belongs to a clock that lagged, so the reduced one replaces
    it. After a clock that was ahead, some Unix times occur twice, and the second occurrence counts.
    """

    def __init__(self, corrections: Sequence[ClockCorrection]) -> None:
        self._starts_ms = [0, *(correction.log_ms for correction in corrections)]
        offsets_ms = [0, *(correction.offset_ms for correction in corrections)]
        self._offsets_ms = list(accumulate(reversed(offsets_ms), min))[::-1]

    def to_unix_ms(self, log_ms: int) -> int:
        return log_ms - self._offsets_ms[bisect_right(self._starts_ms, log_ms) - 1]

    def to_log_ms(self, unix_ms: int) -> int:
        return max(
            unix_ms + offset_ms
            for start_ms, offset_ms in zip(self._starts_ms, self._offsets_ms, strict=True)
            if start_ms <= unix_ms + offset_ms
        )


def format_time(unix_ms: int) -> str:
    """Return the exact time, as `--until` accepts it."""
    time = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=unix_ms)
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
