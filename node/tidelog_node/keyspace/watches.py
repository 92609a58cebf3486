"""The key versions that WATCH records and EXEC compares."""

from typing import Final

from tidelog_node.keyspace.creations import CreationLog, get_bucket_key
from tidelog_node.keyspace.execution import ExecutionState
from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.keyspace.slots import SlotRanges, SlotTable, get_slot, list_slots
from tidelog_node.keyspace.values import ValueCache
from tidelog_node.limits import DATABASE_COUNT
from tidelog_node.versions import VERSION_2

# The creation log lists an adopted slot as a key of this database, which does not exist.
_ADOPTIONS_DB: Final = DATABASE_COUNT


class MissingKeyVersions:
    """Versions for missing keys, so that EXEC detects a key that was created and deleted again.

    From cluster version 2, such a version is negative and encodes a position in the creation log.
    At cluster version 1, it is the version of the last creation in the key's hash bucket.
    """

    def __init__(self, cache: ValueCache, execution: ExecutionState, slots: SlotTable) -> None:
        self._slots = slots
        self._cache = cache
        self._records = cache.records
        self._execution = execution
        self._creations = CreationLog(cache.records)

    def record_creation(self, db: int, key: bytes) -> None:
        self._cache.last_version += 1
        if self._execution.cluster_version >= VERSION_2:
            self._creations.append(db, key)
        else:
            self._records.put(get_bucket_key(db, key), pack_u64(self._cache.last_version))

    def record_adoption(self, slot_ranges: SlotRanges) -> None:
        """Any key of these slots may have been created, and deleted again, on another shard."""
        for slot in list_slots(slot_ranges):
            self._creations.append(_ADOPTIONS_DB, pack_u64(slot))

    def get_version(self, db: int, key: bytes) -> int:
        if self._execution.cluster_version >= VERSION_2:
            return -1 - self._creations.next_position
        return self._get_bucket_version(db, key)

    def has_any_changed(self, watches: list[tuple[int, bytes, int]]) -> bool:
        """Return whether any (db, key, version), whose key is missing now, is out of date."""
        queries: list[tuple[int, bytes, int]] = []
        for db, key, version in watches:
            if version < 0:
                queries.append((db, key, -1 - version))
            elif self._get_bucket_version(db, key) == version:
                # It was watched at cluster version 1, before the creation log began.
                queries.append((db, key, 0))
            else:
                return True
        if self._slots.is_sharded:
            queries += [
                (_ADOPTIONS_DB, pack_u64(get_slot(key)), start) for _, key, start in queries
            ]
        return bool(queries) and self._creations.contains_any(queries)

    def save(self) -> None:
        self._creations.save()

    def _get_bucket_version(self, db: int, key: bytes) -> int:
        return int.from_bytes(self._records.get(get_bucket_key(db, key)) or b"", "big")
