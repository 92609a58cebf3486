"""The limit on the string values and key names that one command or transaction returns.

Stream entries are not counted, since replies load them as the client reads.
"""

from mypy_extensions import i64

from tidelog_node.format_constants import MAX_REPLY_STRING_BYTES
from tidelog_node.protocol.replies import CommandError


class ReplyLimit:
    """Counts the string bytes of one reply, and raises CommandError beyond `max_bytes`."""

    def __init__(self) -> None:
        self.max_bytes: i64 = MAX_REPLY_STRING_BYTES
        # Reads run on one node only, so they must not affect whether a write fails.
        self._read_bytes: i64 = 0
        self._write_bytes: i64 = 0
        self.was_exceeded = False

    def reset(self) -> None:
        self._read_bytes = self._write_bytes = 0
        self.was_exceeded = False

    def get_counts(self) -> tuple[i64, i64]:
        return self._read_bytes, self._write_bytes

    def restore_counts(self, counts: tuple[i64, i64]) -> None:
        self._read_bytes, self._write_bytes = counts

    def charge_read(self, size_bytes: i64) -> None:
        self._check_total_bytes(self._read_bytes + size_bytes)
        self._read_bytes += size_bytes

    def charge_write(self, size_bytes: i64) -> None:
        """Call it on every replica, before the write changes anything."""
        self._check_total_bytes(self._write_bytes + size_bytes)
        self._write_bytes += size_bytes

    def _check_total_bytes(self, total_bytes: i64) -> None:
        if total_bytes > self.max_bytes:
            self.was_exceeded = True
            raise CommandError(
                b"ERR the reply would hold more than %d bytes of strings; request fewer at a time"
                % self.max_bytes
            )
