"""Per-command counters and latency histograms, cheap enough for the hot path."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

from tidelog_node.frontends.diagnosis.latency_events import LatencyEvents
from tidelog_node.frontends.diagnosis.monitor_feed import MonitorFeed
from tidelog_node.frontends.diagnosis.slow_log import SlowLog

LATENCY_BOUNDS_SECONDS: Final = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0]


@final
class LatencyHistogram:
    """The latency distribution of one command."""

    def __init__(self) -> None:
        self.count = 0
        self.total_seconds = 0.0
        self._bounds = vec[float](LATENCY_BOUNDS_SECONDS)
        # Non-cumulative counts: one per bound, and a final one for latencies above all bounds.
        self._bucket_counts = vec[i64]([0] * (len(LATENCY_BOUNDS_SECONDS) + 1))

    def list_bucket_counts(self) -> list[int]:
        return [int(count) for count in self._bucket_counts]

    def record_latency(self, count: i64, latency_seconds: float) -> None:
        bucket_index: i64 = 0
        for bound in self._bounds:
            if latency_seconds <= bound:
                break
            bucket_index += 1
        self._bucket_counts[bucket_index] += count
        self.count += int(count)
        self.total_seconds += latency_seconds * float(count)


class CommandMetrics:
    """A latency histogram for each command name, the total count, and the records for diagnosis."""

    def __init__(self, slow_threshold_ms: int) -> None:
        self.latency_events = LatencyEvents(slow_threshold_ms / 1000)
        self.slow_log = SlowLog(self.latency_events)
        self.monitor_feed = MonitorFeed()
        self.histograms: dict[str, LatencyHistogram] = {}
        self.total_count = 0
        # A pipeline usually repeats a command, and then needs no lookup.
        self._last_name = ""
        self._last_histogram = LatencyHistogram()

    def record_latency(self, name: str, count: int, latency_seconds: float) -> None:
        """Record `count` executions of command `name`, each of which took `latency_seconds`."""
        if name is not self._last_name:
            histogram = self.histograms.get(name)
            if histogram is None:
                histogram = self.histograms[name] = LatencyHistogram()
            self._last_name, self._last_histogram = name, histogram
        self._last_histogram.record_latency(count, latency_seconds)
        self.total_count += count
