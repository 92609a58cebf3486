"""The latency spikes that LATENCY reports."""

import time
from collections import deque
from typing import Final

COMMAND_EVENT: Final = b"command"
# Redis's name for a sync of its log.
SYNC_EVENT: Final = b"aof-fsync-always"
_MAX_SAMPLE_COUNT: Final = 160


class LatencyEvent:
    """The recent spikes of one kind of event."""

    def __init__(self) -> None:
        # (Unix seconds, milliseconds): the worst spike of each second that had one, oldest first.
        self.samples: deque[tuple[int, int]] = deque(maxlen=_MAX_SAMPLE_COUNT)
        self.max_ms = 0


class LatencyEvents:
    """Records the durations that reach `threshold_seconds`."""

    def __init__(self, threshold_seconds: float) -> None:
        self.threshold_seconds = threshold_seconds
        self.by_name: dict[bytes, LatencyEvent] = {}

    def record_duration(self, name: bytes, duration_seconds: float) -> None:
        if duration_seconds < self.threshold_seconds:
            return
        event = self.by_name.get(name)
        if event is None:
            event = self.by_name[name] = LatencyEvent()
        unix_seconds, duration_ms = int(time.time()), int(duration_seconds * 1000)
        if event.samples and event.samples[-1][0] == unix_seconds:
            duration_ms = max(duration_ms, event.samples.pop()[1])
        event.samples.append((unix_seconds, duration_ms))
        event.max_ms = max(event.max_ms, duration_ms)
