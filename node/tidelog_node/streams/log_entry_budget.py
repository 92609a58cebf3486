"""Bounds the deferrable work of a whole log entry.

A limit for each command would not suffice, because a transaction or pipeline may repeat a command
thousands of times in one log entry.
"""

from tidelog_node.keyspace.execution import ExecutionState
from tidelog_node.versions import VERSION_2


class LogEntryBudget:
    """Allows `limit` units of work for each log entry. It is unlimited at cluster version 1."""

    def __init__(self, execution: ExecutionState, limit: int) -> None:
        self._execution = execution
        self._limit = limit
        self._entry_index = 0
        self._used_units = 0

    def is_exhausted(self) -> bool:
        execution = self._execution
        return (
            self._used_units >= self._limit
            and self._entry_index == execution.index
            and execution.cluster_version >= VERSION_2
        )

    def can_charge(self, units: int) -> bool:
        """Return whether `units` more would stay within the limit of the current log entry."""
        return units <= self.get_remaining_units() or self._execution.cluster_version < VERSION_2

    def get_remaining_units(self) -> int:
        return self._limit - (self._used_units if self._entry_index == self._execution.index else 0)

    def charge(self, units: int) -> None:
        if self._entry_index != self._execution.index:
            self._entry_index = self._execution.index
            self._used_units = 0
        self._used_units += units
