"""Logs persistent conditions, which are detected many times a second, once a minute."""

from collections.abc import Callable
from typing import Final

import structlog

_REPEAT_INTERVAL_MS: Final = 60_000
_MAX_TRACKED_EVENTS: Final = 256


class RateLimitedLogger:
    """Drops a warning if one with the same event and fields was logged in the last minute."""

    def __init__(self, read_monotonic_ms: Callable[[], int]) -> None:
        self._read_monotonic_ms = read_monotonic_ms
        self._logged_at_ms: dict[str, int] = {}
        self._log = structlog.get_logger()

    def warn(self, event: str, **fields: object) -> None:
        key = f"{event} {fields}"
        now_ms = self._read_monotonic_ms()
        logged_at_ms = self._logged_at_ms.get(key)
        if logged_at_ms is not None and now_ms - logged_at_ms < _REPEAT_INTERVAL_MS:
            return
        if len(self._logged_at_ms) == _MAX_TRACKED_EVENTS:
            self._logged_at_ms.clear()
        self._logged_at_ms[key] = now_ms
        self._log.warning(event, **fields)
