"""Limits on the entry bodies that one command copies: dead letters and redriven entries."""

from typing import Final, final

from mypy_extensions import mypyc_attr

from tidelog_node.format_constants import MAX_COMMAND_COPIED_BYTES, MAX_COMMAND_DEAD_LETTERS

# The maximum number of scheduled entries in one reply.
MAX_LISTED_SCHEDULES: Final = 100_000


@final
@mypyc_attr(free_list_len=1)
class WorkBudget:
    """The dead letters and bytes that one command may still copy. Equal on all replicas."""

    def __init__(self) -> None:
        self.remaining_dead_letter_count = MAX_COMMAND_DEAD_LETTERS
        self._copied_bytes = 0

    def charge_copy(self, size_bytes: int) -> None:
        """Count the body of a dead letter or of a redriven entry."""
        self._copied_bytes += size_bytes

    def can_copy(self) -> bool:
        return self._copied_bytes < MAX_COMMAND_COPIED_BYTES
