"""Deletes records in a checkpoint's transaction, and verifies what each deletion relies on."""

from typing import TYPE_CHECKING, final

from tidelog_node.storage.checksum import TotalsDelta
from tidelog_node.storage.pages import PageVerifier
from tidelog_node.storage.record_cursor import RecordCursor
from tidelog_node.storage.value_format import (
    TRAILER_BYTES,
    describe_invalid_record,
    get_checksum,
    has_valid_checksum,
    matches_key,
)

if TYPE_CHECKING:
    import lmdb


@final
class WriteCursor:
    """Reads and deletes the records of a write transaction, which has changed the last commit."""

    def __init__(self, cursor: "lmdb.Cursor", verifier: PageVerifier, delta: TotalsDelta) -> None:
        self._cursor = cursor
        self._verifier = verifier
        self._delta = delta
        self._key = b""

    def seek_range(self, start: bytes) -> bytes:
        """Move to the first key from `start` on and return it, or b"" if there is none."""
        RecordCursor(self._verifier).seek(start)  # Verifies the pages that LMDB will search.
        self._cursor.set_range(start)
        return self._read_key()

    def read_marker_value(self) -> bytes:
        """A marker's value is a key, which is too short to be compressed."""
        stored = bytes(self._cursor.value())
        if not has_valid_checksum(self._key, stored):
            raise self._verifier.build_corruption_error(describe_invalid_record(self._key))
        return stored[:-TRAILER_BYTES]

    def delete_record(self) -> bytes:
        """Return the next key, like `seek_range`."""
        key, trailer = self._key, bytes(self._cursor.value()[-TRAILER_BYTES:])
        if len(trailer) < TRAILER_BYTES or not matches_key(key, trailer, TRAILER_BYTES):
            raise self._verifier.build_corruption_error(describe_invalid_record(key))
        self._verifier.check_for_delete(key)
        self._delta.get_totals(key).subtract_record(get_checksum(trailer, TRAILER_BYTES))
        self._cursor.delete()
        return self._read_key()

    def _read_key(self) -> bytes:
        self._key = bytes(self._cursor.key())
        return self._key
