"""Lists keys without decoding their values, for SCAN and KEYS."""

from collections.abc import Iterator
from typing import Final, final

from librt.strings import read_u64_be

from tidelog_node.keyspace.execution import ExecutionState
from tidelog_node.keyspace.key_records import (
    LISTED,
    MAX_LITERAL_KEY_BYTES,
    Database,
    get_record_expires_ms,
    get_record_name,
)
from tidelog_node.keyspace.random_source import RandomSource
from tidelog_node.keyspace.slots import SlotTable
from tidelog_node.keyspace.value_types import TypeRegistry
from tidelog_node.limits import MIB
from tidelog_node.storage.overlay import Overlay, get_prefix_end

_KEY_BATCH_SIZE: Final = 1024
# It is small, because a record of the ID index holds a whole key.
_INDEX_BATCH_SIZE: Final = 12
# A lookup is cheaper than a scan, but finds a key only if few scan positions are unused.
_EXACT_DRAW_COUNT: Final = 3
# Otherwise a random key is one of this many neighbours, which evens out the gaps between positions.
_SAMPLE_WINDOW: Final = 16


@final
class KeyInfo:
    """A key that a scan found, and the name of its type if the scan needs that."""

    def __init__(self, key: bytes, type_name: bytes) -> None:
        self.key = key
        self.type_name = type_name


class KeyScanner:
    """Reads the key records of a database in order, and omits expired and inert keys."""

    def __init__(
        self, records: Overlay, execution: ExecutionState, types: TypeRegistry, slots: SlotTable
    ) -> None:
        self._slots = slots
        self._records = records
        self._execution = execution
        self._types = types

    def scan(
        self, database: Database, cursor: int, count: int, max_name_bytes: int, needs_types: bool
    ) -> tuple[int, list[KeyInfo]]:
        prefix = database.id_index_prefix
        stop = database.get_id_index_key(cursor) if cursor else get_prefix_end(prefix)
        key_infos: list[KeyInfo] = []
        name_bytes = 0
        while True:
            batch_size = min(count + 1, _INDEX_BATCH_SIZE)
            rows = self._records.scan(prefix, stop, batch_size, True)
            for index_key, record in rows:
                if count == 0 or 0 < max_name_bytes < name_bytes:
                    return int(read_u64_be(stop, len(prefix))), key_infos
                stop = index_key
                count -= 1
                name_bytes += len(record)
                key_info = self._get_listed_key(database, record, needs_types)
                if key_info is not None:
                    key_infos.append(key_info)
            if len(rows) < batch_size:
                return 0, key_infos

    def pick_key(self, database: Database, random: RandomSource) -> bytes | None:
        """Return a key at or near a random scan position, or None if no key is visible."""
        for _ in range(_EXACT_DRAW_COUNT):
            # All of a database's keys are newer than the database.
            offset = random.draw_below(self._execution.last_object_id + 1 - database.object_id)
            record = self._records.get(database.get_id_index_key(database.object_id + offset))
            key_info = None if record is None else self._get_listed_key(database, record)
            if key_info is not None:
                return key_info.key
        return self._pick_nearby_key(database, random)

    def iterate_keys(self, database: Database, prefix: bytes) -> Iterator[bytes]:
        start = database.key_prefix + prefix[:MAX_LITERAL_KEY_BYTES]
        stop = get_prefix_end(start)
        while record_keys := self._records.scan_keys(start, stop, _KEY_BATCH_SIZE):
            for record_key in record_keys:
                key = record_key[len(database.key_prefix) :]
                # The record is read only for an expiry, or for the rest of a long key.
                if database.expiring_count or len(key) > MAX_LITERAL_KEY_BYTES:
                    key_info = self._get_key_info(database, record_key)
                    if key_info is None:
                        continue
                    key = key_info.key
                if key.startswith(prefix) and not self._slots.is_key_inert(key):
                    yield key
            start = record_keys[-1] + b"\0"

    def has_more_keys_than(self, database: Database, prefix: bytes, count: int) -> bool:
        # `key_count` excludes the keys that are being imported.
        if (database.key_count <= count or not prefix) and not self._slots.has_inert_slots:
            return database.key_count > count
        start = database.key_prefix + prefix[:MAX_LITERAL_KEY_BYTES]
        return len(self._records.scan_keys(start, get_prefix_end(start), count + 1)) > count

    def _pick_nearby_key(self, database: Database, random: RandomSource) -> bytes | None:
        prefix = database.id_index_prefix
        first_keys = self._records.scan_keys(prefix, get_prefix_end(prefix), 1)
        if not first_keys:
            return None
        first_position = int(read_u64_be(first_keys[0], len(prefix)))
        position_count = self._execution.last_object_id + 1 - first_position
        cursor = first_position + 1 + random.draw_below(position_count)
        if database.key_count <= _SAMPLE_WINDOW:
            cursor = 0
        stop = database.get_id_index_key(cursor) if cursor else get_prefix_end(prefix)
        index_keys = self._records.scan_keys(prefix, stop, 2 * _SAMPLE_WINDOW, True)
        if index_keys:
            record = self._require_record(index_keys[random.draw_below(len(index_keys))])
            key_info = self._get_listed_key(database, record)
            if key_info is not None:
                return key_info.key
        # The first draw was not visible, so draw among the visible keys only.
        has_wrapped = cursor == 0
        while True:
            cursor, key_infos = self.scan(database, cursor, 2 * _SAMPLE_WINDOW, MIB, False)
            if key_infos:
                return key_infos[random.draw_below(len(key_infos))].key
            if cursor == 0 and has_wrapped:
                return None
            has_wrapped = has_wrapped or cursor == 0

    def _get_listed_key(
        self, database: Database, index_record: bytes, needs_type: bool = False
    ) -> KeyInfo | None:
        """Return the key of a record in the ID index, if SCAN lists it there and it is visible."""
        key = index_record[1:]
        if not index_record.startswith(LISTED) or self._slots.is_key_inert(key):
            return None
        # In a large store, the record of each key is on another page.
        if not (needs_type or database.expiring_count):
            return KeyInfo(key, b"")
        value = database.cached_values.get(key)
        if value is None:
            return self._get_key_info(database, database.get_record_key(key))
        is_expired = self._execution.is_expired(value.expires_ms)
        return None if is_expired else KeyInfo(key, value.get_type_name())

    def _get_key_info(self, database: Database, record_key: bytes) -> KeyInfo | None:
        """Return None if the key has expired."""
        record = self._require_record(record_key)
        tag, key, expires_ms = record[0], get_record_name(record), get_record_expires_ms(record)
        value = database.cached_values.get(key)
        if self._execution.is_expired(expires_ms if value is None else value.expires_ms):
            return None
        return KeyInfo(key, self._types.get_by_tag(tag).name)

    def _require_record(self, record_key: bytes) -> bytes:
        record = self._records.get(record_key)
        if record is None:
            raise self._records.build_corruption_error(
                f"the record of a key is missing (record key {record_key.hex()})"
            )
        return record
