"""Reads one commit of LMDB, verifying each record that it returns and each lookup that misses."""

from collections.abc import Callable, Iterator
from typing import final

from tidelog_node.storage.overlay import CHANGE_OVERHEAD_BYTES, RecordView
from tidelog_node.storage.pages import PageVerifier
from tidelog_node.storage.record_cursor import RecordCursor


@final
class LmdbView(RecordView):
    """A read transaction, for one thread at a time. LMDB reuses none of its pages until `close`."""

    def __init__(
        self,
        verifier: PageVerifier,
        abort_transaction: Callable[[], None],
        change_overhead_bytes: int = CHANGE_OVERHEAD_BYTES,
    ) -> None:
        self._verifier = verifier
        self._abort_transaction = abort_transaction
        self._change_overhead_bytes = change_overhead_bytes
        self._cursor = RecordCursor(verifier)

    @property
    def is_open(self) -> bool:
        return not self._verifier.is_closed

    def close(self) -> None:
        self._verifier.close()
        self._abort_transaction()

    def build_corruption_error(self, problem: str) -> Exception:
        return self._verifier.build_corruption_error(problem)

    def get_change_overhead_bytes(self) -> int:
        return self._change_overhead_bytes

    def get(self, key: bytes) -> bytes | None:
        cursor = self._cursor
        return cursor.read_value(key) if cursor.seek(key) else None

    def select_range(
        self, start: bytes, stop: bytes, limit: int, reverse: bool, needs_values: bool
    ) -> list[tuple[bytes, bytes]]:
        rows: list[tuple[bytes, bytes]] = []
        if start >= stop:
            return rows
        cursor = self._cursor
        key = cursor.seek_range(stop if reverse else start, reverse)
        while key is not None and (key >= start if reverse else key < stop):
            rows.append((key, cursor.read_value(key) if needs_values else b""))
            if len(rows) == limit:
                break
            key = cursor.advance(key, reverse)
        return rows

    def iterate_stored(self, start: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Verify each record from `start` on, and yield its stored form."""
        cursor = RecordCursor(self._verifier)
        key = cursor.seek_range(start, False)
        while key is not None:
            yield key, cursor.read_stored(key)
            key = cursor.advance(key, False)
