"""Loads, caches and saves keys. It does not interpret their expiry."""

from collections.abc import Callable
from itertools import islice
from math import ceil
from struct import Struct
from typing import Final, final

from mypy_extensions import i64

from tidelog_node.keyspace.key_records import (
    LISTED,
    UNLISTED,
    Database,
    encode_key_header,
    get_record_name,
    get_record_object_id,
    get_record_payload,
    restore_key_header,
)
from tidelog_node.keyspace.value_hints import ValueHints
from tidelog_node.keyspace.value_types import TypeRegistry
from tidelog_node.keyspace.values import Value, ValueCache
from tidelog_node.limits import DATABASE_COUNT, MIB

# Only a single command can change this much before a checkpoint starts.
_MAX_DIRTY_BYTES: Final = 64 * MIB
_MAX_DROPPED_DIRTY_BYTES: Final = 4 * MIB
# Object ID, key count and expiring key count.
_DATABASE_STATS: Final = Struct("<QQQ")


@final
class KeyStore:
    """A write-back cache of values over the key records of all databases."""

    def __init__(self, cache: ValueCache, types: TypeRegistry, saved_stats: bytes) -> None:
        self._cache = cache
        self._records = cache.records
        self._types = types
        # The memory of the values that have left the cache, but that the dirty list still holds.
        self._dropped_dirty_bytes: i64 = 0
        self.databases = [Database(db, db) for db in range(DATABASE_COUNT)]
        for db, stats in enumerate(_DATABASE_STATS.iter_unpack(saved_stats)):
            database = self.databases[db] = Database(db, stats[0])
            database.key_count, database.expiring_count = stats[1:]

    def load(self, db: int, key: bytes) -> Value | None:
        database = self.databases[db]
        value = database.hints.get(key)
        if value is not None:
            return value
        value = database.cached_values.get(key)
        if value is not None:
            database.hints.add(value)
        elif key != database.missing_key:
            record = self._records.get(database.get_record_key(key))
            if record is None:
                database.missing_key = key
            else:
                value = database.cached_values[key] = self._decode_value(database, key, record)
                database.hints.add(value)
                self._account_cached_value(value, len(record))
                self._cache.preemption.add_work(3)
        return value

    def load_by_id(self, db: int, object_id: int) -> Value | None:
        record = self._records.get(self.databases[db].get_id_index_key(object_id))
        value = None if record is None else self.load(db, record[1:])
        return value if value is not None and value.object_id == object_id else None

    def decode(self, database: Database, record: bytes) -> Value:
        return self._decode_value(database, get_record_name(record), record)

    def link(self, value: Value) -> None:
        """Store `value` under its key, which must be free."""
        database = self.databases[value.db]
        if value.scan_position != value.object_id:
            self._records.insert(database.get_id_index_key(value.object_id), UNLISTED + value.key)
        self._records.insert(database.get_id_index_key(value.scan_position), LISTED + value.key)
        # The header is enough for scans. The full record replaces it when the value is saved.
        header = encode_key_header(value)
        self._records.insert(database.get_record_key(value.key), header)
        self._account_cached_value(value, max(len(header), value.record_bytes))
        database.cached_values[value.key] = value
        database.hints.add(value)
        database.missing_key = None
        database.key_count += 1

    def unlink(self, value: Value) -> None:
        """Remove the key of `value`, but not the records that `value` owns."""
        database = self.databases[value.db]
        self._records.delete(database.get_record_key(value.key))
        self._records.delete(database.get_id_index_key(value.object_id))
        if value.scan_position != value.object_id:
            self._records.delete(database.get_id_index_key(value.scan_position))
        self.unload(database, value.key)
        database.key_count -= 1

    def unload(self, database: Database, key: bytes) -> Value | None:
        """Remove the value of `key` from the cache without saving it, and return it."""
        value = database.cached_values.get(key)
        if value is not None:
            del database.cached_values[key]
            database.hints.remove(value)
            self._release_value(value)
        return value

    def replace_database(self, db: int, object_id: int) -> None:
        """Replace `db` with an empty database. Later checkpoints free the old one's records."""
        database = self.databases[db]
        # Some values refer to their database. Only a rare full collection would free that cycle.
        database.hints = ValueHints()
        while database.cached_values:
            self._cache.preemption.add_work()
            _, value = database.cached_values.popitem()
            value.is_deleted = True
            self._release_value(value)
        for prefix in (database.key_prefix, database.id_index_prefix, database.value_data_prefix):
            self._records.drop_prefix(prefix)
        self.databases[db] = Database(db, object_id)

    def encode_stats(self) -> bytes:
        return b"".join(
            [
                _DATABASE_STATS.pack(
                    database.object_id, database.key_count, database.expiring_count
                )
                for database in self.databases
            ]
        )

    def evict_values(self) -> None:
        """Evict the values that were loaded first, if the cache is over its limit."""
        cache = self._cache
        if cache.dirty_bytes > _MAX_DIRTY_BYTES:
            self.save_values()
        if cache.cached_bytes + cache.lazily_loaded_bytes > cache.max_bytes:
            self._evict_oldest_values()
        if self._dropped_dirty_bytes > _MAX_DROPPED_DIRTY_BYTES:
            self._prune_dirty_list()

    def save_values(self) -> None:
        self.save_oldest_values(len(self._cache.dirty_values))
        self._cache.dirty_bytes = self._dropped_dirty_bytes = 0

    def save_oldest_values(self, count: int) -> None:
        dirty_values = self._cache.dirty_values
        for value in dirty_values[:count]:
            self._save_value(value)
        del dirty_values[:count]

    def save_matching_values(self, matches_key: Callable[[bytes], bool], limit: int) -> int:
        """Save up to `limit` dirty values whose keys match, and return how many others match."""
        match_count = 0
        for value in self._cache.dirty_values:
            if value.is_dirty and not value.is_deleted and matches_key(value.key):
                match_count += 1
                if match_count <= limit:
                    self._save_value(value)
        self._prune_dirty_list()
        return max(match_count - limit, 0)

    def _evict_oldest_values(self) -> None:
        """Evict an equal share of each database, until a sixteenth of the cache is free."""
        cache = self._cache
        kept_bytes = cache.max_bytes - cache.max_bytes // 16 - cache.lazily_loaded_bytes
        if 2 * cache.lazily_loaded_bytes > cache.max_bytes:
            # No value accounts for those bytes, so only an empty cache is known to be rid of them.
            kept_bytes = cache.lazily_loaded_bytes = 0
        evicted_share = 1 - float(kept_bytes) / float(max(cache.cached_bytes, 1))
        for database in self.databases:
            count = ceil(evicted_share * len(database.cached_values))
            for value in list(islice(database.cached_values.values(), count)):
                cache.preemption.add_work()
                if value.is_dirty:
                    self._dropped_dirty_bytes += value.cached_bytes
                    self._save_value(value)
                self.unload(database, value.key)
            database.hints.resize(len(database.cached_values))

    def _prune_dirty_list(self) -> None:
        """Remove the values that have been saved or deleted."""
        cache = self._cache
        cache.preemption.add_work(len(cache.dirty_values) // 16)
        unsaved_values: list[Value] = []
        for value in cache.dirty_values:
            if value.is_deleted:
                self._save_value(value)
            elif value.is_dirty:
                unsaved_values.append(value)
        cache.dirty_values = unsaved_values
        self._dropped_dirty_bytes = 0

    def _decode_value(self, database: Database, key: bytes, record: bytes) -> Value:
        tag, payload = record[0], get_record_payload(record)
        value_type = self._types.get_by_tag(tag)
        value = value_type.decode(database, key, get_record_object_id(record), tag, payload)
        restore_key_header(value, record)
        return value

    def _save_value(self, value: Value) -> None:
        if not value.is_dirty:
            return
        cache = self._cache
        cache.preemption.add_work(3)
        value.is_dirty = False
        cache.dirty_bytes -= value.get_dirty_record_bytes()
        if not value.is_deleted:
            record_key = self.databases[value.db].get_record_key(value.key)
            record = encode_key_header(value) + value.save()
            self._records.put(record_key, record)
            value.handle_saved(record_key)
            self._account_cached_value(value, len(record))

    def _release_value(self, value: Value) -> None:
        if value.is_dirty:
            self._dropped_dirty_bytes += value.cached_bytes
        self._cache.cached_bytes -= value.cached_bytes
        value.cached_bytes = 0

    def _account_cached_value(self, value: Value, record_bytes: i64) -> None:
        value.record_bytes = record_bytes
        cached_bytes: i64 = value.estimate_cached_bytes()
        self._cache.cached_bytes += cached_bytes - value.cached_bytes
        value.cached_bytes = cached_bytes
