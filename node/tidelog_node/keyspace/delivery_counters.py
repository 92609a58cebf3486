"""Counters for monitoring. They belong to the process, and are not replicated state."""

from typing import final


@final
class DeliveryCounters:
    """The dead letters and redeliveries of the log entries that this node has applied."""

    def __init__(self) -> None:
        self.dead_letter_count = 0
        self.redelivery_count = 0
        # Entries up to this index are replayed after a restart, and must not look like new work.
        self.last_replayed_index = 0

    def record_dead_letter(self, log_index: int) -> None:
        if log_index > self.last_replayed_index:
            self.dead_letter_count += 1

    def record_redeliveries(self, log_index: int, entry_count: int) -> None:
        if log_index > self.last_replayed_index:
            self.redelivery_count += entry_count
