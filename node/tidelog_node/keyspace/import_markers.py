"""The import markers of values other than streams, whose own marker also covers their groups.

A marker is the version of the value when `tidelog import` last wrote it, followed by its origin.
A marked value that a command empties or replaces leaves a tombstone under its key. Without it, a
later import would refill a list whose jobs have been consumed.
"""

from hashlib import sha256
from typing import Final, final

from tidelog_node.keyspace.key_store import KeyStore
from tidelog_node.keyspace.layout import IMPORTED, pack_u64
from tidelog_node.keyspace.slots import pack_key_slot
from tidelog_node.keyspace.value_types import TypeRegistry
from tidelog_node.keyspace.values import Value
from tidelog_node.storage.overlay import Overlay, get_prefix_end

_VERSION_BYTES: Final = 8
# No value has this object ID. Tombstones are under its prefix, so that a flush frees them.
_TOMBSTONE_OBJECT_ID: Final = 0


@final
class ImportMarkers:
    """The markers and tombstones of all databases."""

    def __init__(self, records: Overlay, store: KeyStore, types: TypeRegistry) -> None:
        self._records = records
        self._store = store
        self._types = types

    def read_marker(self, value: Value) -> tuple[bytes | None, bool]:
        """Return the origin of `value` or None, and whether it is unchanged since it was marked."""
        if not value.has_import_marker:
            return None, False
        record_key = self._get_marker_key(value)
        marker = self._records.get(record_key)
        if marker is None:
            raise self._records.build_corruption_error(
                f"the import marker of a key is missing (record key {record_key.hex()})"
            )
        return marker[_VERSION_BYTES:], marker.startswith(pack_u64(int(value.version)))

    def write_marker(self, value: Value, origin: bytes) -> None:
        if not value.has_import_marker:
            self._types.get_by_value(value).prepare_rewrite(value)
            value.mark_dirty()
            value.has_import_marker = True
        self._records.put(self._get_marker_key(value), pack_u64(int(value.version)) + origin)

    def delete_marker(self, value: Value, leaves_tombstone: bool) -> None:
        origin = self.read_marker(value)[0]
        if origin is None:
            return
        self._records.delete(self._get_marker_key(value))
        value.has_import_marker = False
        if leaves_tombstone:
            self._records.put(self._get_tombstone_key(value.db, value.key), origin)
            self._store.databases[value.db].may_have_tombstones = True

    def get_tombstone_prefix(self, db: int) -> bytes:
        return self._store.databases[db].get_value_prefix(_TOMBSTONE_OBJECT_ID) + IMPORTED

    def has_tombstones(self, db: int) -> bool:
        prefix = self.get_tombstone_prefix(db)
        return len(self._records.scan_keys(prefix, get_prefix_end(prefix), 1)) > 0

    def read_tombstone(self, db: int, key: bytes) -> bytes | None:
        """Return the origin of the copy that `key` held."""
        database = self._store.databases[db]
        if database.may_have_tombstones is None:
            database.may_have_tombstones = self.has_tombstones(db)
        if not database.may_have_tombstones:
            return None
        return self._records.get(self._get_tombstone_key(db, key))

    def delete_tombstone(self, db: int, key: bytes) -> None:
        if self.read_tombstone(db, key) is not None:
            self._records.delete(self._get_tombstone_key(db, key))

    def _get_marker_key(self, value: Value) -> bytes:
        return self._store.databases[value.db].get_value_prefix(value.object_id) + IMPORTED

    def _get_tombstone_key(self, db: int, key: bytes) -> bytes:
        return self.get_tombstone_prefix(db) + pack_key_slot(key) + sha256(key).digest()
