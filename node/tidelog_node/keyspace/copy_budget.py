"""The limit on the data that one log entry derives from stored data.

A log entry's changes stay in memory until it has been applied, and a short command such as COPY or
BITOP can write far more than its arguments.
"""

from typing import final

from tidelog_node.format_constants import MAX_LOG_ENTRY_DERIVED_BYTES
from tidelog_node.keyspace.execution import ExecutionState
from tidelog_node.protocol.replies import CommandError


@final
class CopyBudget:
    """Counts the bytes that the commands of the current log entry have derived."""

    def __init__(self, execution: ExecutionState) -> None:
        self.max_bytes = MAX_LOG_ENTRY_DERIVED_BYTES
        self._execution = execution
        self._index = 0
        self._used_bytes = 0
        self._charged_record_keys: set[bytes] = set()

    def charge(self, size_bytes: int) -> None:
        """Call it before the first change. Raise CommandError if `size_bytes` do not fit."""
        self._reset_if_stale()
        if size_bytes > self.max_bytes:
            raise CommandError(
                b"ERR the command would write %d bytes, and the limit is %d"
                % (size_bytes, self.max_bytes)
            )
        if self._used_bytes + size_bytes > self.max_bytes:
            raise CommandError(
                b"TRYAGAIN the commands just before this one copied %d bytes of stored data; "
                b"this command was not executed" % self._used_bytes
            )
        self._used_bytes += size_bytes

    def charge_records(self, record_keys: list[bytes], record_bytes: int) -> None:
        """Like `charge`, but a record counts once however often the log entry rewrites it."""
        self._reset_if_stale()
        new_keys = set(record_keys) - self._charged_record_keys
        self.charge(len(new_keys) * record_bytes)
        self._charged_record_keys.update(new_keys)

    def _reset_if_stale(self) -> None:
        if self._index != self._execution.index:
            self._index = self._execution.index
            self._used_bytes = 0
            self._charged_record_keys.clear()
