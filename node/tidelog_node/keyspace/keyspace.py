"""The keys of all databases: lookup, insertion, deletion and expiry, for values of any type."""

from collections.abc import Iterator
from typing import TypeVar

from librt.strings import read_u64_be

from tidelog_node.keyspace.copy_budget import CopyBudget
from tidelog_node.keyspace.events import EventBus
from tidelog_node.keyspace.execution import ExecutionState
from tidelog_node.keyspace.import_markers import ImportMarkers
from tidelog_node.keyspace.key_records import Database
from tidelog_node.keyspace.key_store import KeyStore
from tidelog_node.keyspace.log_clock import LogClock
from tidelog_node.keyspace.postponement import encode_postponement, get_postponed_origin
from tidelog_node.keyspace.random_source import RandomSource
from tidelog_node.keyspace.scanning import KeyInfo, KeyScanner
from tidelog_node.keyspace.slots import SlotRanges, SlotTable
from tidelog_node.keyspace.timers import EXPIRY_TIMER, StoredTimer, Timers
from tidelog_node.keyspace.value_types import TypeRegistry
from tidelog_node.keyspace.values import Value, ValueCache
from tidelog_node.keyspace.watches import MissingKeyVersions
from tidelog_node.protocol.arguments import WRONG_TYPE
from tidelog_node.protocol.replies import CommandError
from tidelog_node.versions import VERSION_2

_ValueT = TypeVar("_ValueT", bound=Value)


class Keyspace:
    """The visible keys. It also gives data types the clock, timers, events and records."""

    def __init__(
        self,
        cache: ValueCache,
        execution: ExecutionState,
        clock: LogClock,
        timers: Timers,
        events: EventBus,
        saved_stats: bytes,
    ) -> None:
        self.cache = cache
        self.records = cache.records
        self.preemption = cache.preemption
        self.execution = execution
        self.clock = clock
        self.timers = timers
        self.events = events
        self.slots = SlotTable()
        self.copy_budget = CopyBudget(execution)
        self.types = TypeRegistry(cache.records)
        self.store = KeyStore(cache, self.types, saved_stats)
        self.import_markers = ImportMarkers(cache.records, self.store, self.types)
        self._scanner = KeyScanner(cache.records, execution, self.types, self.slots)
        self._missing_versions = MissingKeyVersions(cache, execution, self.slots)

    def get_unix_ms(self) -> int:
        """Return the current Unix time, which entry IDs and absolute times in commands use."""
        return self.execution.now_ms - self.clock.offset_ms

    def get_database(self, db: int) -> Database:
        return self.store.databases[db]

    def get_key_count(self, db: int) -> int:
        return self.store.databases[db].key_count

    def get_expiring_count(self, db: int) -> int:
        return self.store.databases[db].expiring_count

    def get(self, db: int, key: bytes) -> Value | None:
        """Return None if `key` is missing, has expired or is inert."""
        if self.slots.is_key_inert(key):
            return None
        value = self.store.load(db, key)
        return None if value is None or self.execution.is_expired(value.expires_ms) else value

    def get_typed(self, db: int, key: bytes, value_class: type[_ValueT]) -> _ValueT | None:
        """Like `get`, but raise WRONGTYPE if `key` holds a value of another class."""
        value = self.get(db, key)
        if value is None or isinstance(value, value_class):
            return value
        raise CommandError(WRONG_TYPE)

    def get_by_id(self, db: int, object_id: int) -> Value | None:
        value = self.store.load_by_id(db, object_id)
        return None if value is None or self.execution.is_expired(value.expires_ms) else value

    def get_hidden(self, db: int, key: bytes) -> Value | None:
        """Return the value of `key` if a jump of log time that may be wrong has expired it.

        Such a value stays on disk, and a clock correction makes it visible again.
        """
        log_ms = self.execution.log_ms
        if log_ms >= self.clock.deletion_resume_ms or self.slots.is_key_inert(key):
            return None
        value = self.store.load(db, key)
        if value is not None and 0 < value.expires_ms < min(log_ms, self.clock.get_jump_end_ms()):
            return value
        return None

    def insert(self, value: Value) -> None:
        """Store a new `value` under its key, and delete any value that the key holds."""
        old_value = self.store.load(value.db, value.key)
        if old_value is not None:
            self.destroy_value(old_value)
            value.scan_position = old_value.scan_position
        self.store.link(value)
        self._missing_versions.record_creation(value.db, value.key)
        value.mark_modified()
        self.events.notify_key_changed(value.db, value.key)

    def delete(self, db: int, key: bytes) -> bool:
        """Return whether `key` was visible. A hidden key is deleted too, so it cannot return."""
        visible_value = self.get(db, key)
        value = visible_value or self.get_hidden(db, key)
        if value is not None:
            self.destroy_value(value)
        self.import_markers.delete_tombstone(db, key)
        return visible_value is not None

    def prepare_overwrite(self, db: int, key: bytes, has_new_value: bool) -> None:
        """Delete `key`, unless it is visible and the caller is about to create its new value.

        `insert` replaces a visible value at its scan position, so a running SCAN still lists it.
        """
        if not has_new_value:
            self.delete(db, key)
            return
        # A hidden stream would make the creation of a new one fail.
        hidden_value = self.get_hidden(db, key)
        if hidden_value is not None:
            self.destroy_value(hidden_value)

    def destroy_value(self, value: Value) -> None:
        """Delete the key of `value`, even if it has expired."""
        if value.has_import_marker:
            is_expired = self.execution.is_expired(value.expires_ms)
            self.import_markers.delete_marker(value, leaves_tombstone=not is_expired)
        self.types.get_by_value(value).handle_delete(value)
        self._cancel_expiry(value)
        self._unlink_value(value)
        value.is_deleted = True

    def rename(self, value: Value, key: bytes) -> None:
        """Move `value` and its expiry to `key`, and delete any value that `key` holds."""
        if key == value.key:
            return
        self._prepare_rewrite(value)
        self._unlink_value(value)
        value.key = key
        value.scan_position = value.object_id
        self.insert(value)
        self.types.get_by_value(value).handle_rename(value)

    def flush(self, db: int) -> None:
        for value_type in self.types.value_types:
            value_type.handle_flush(db)
        if self.get_key_count(db) or self.import_markers.has_tombstones(db):
            self.store.replace_database(db, self.execution.allocate_id())
            self.events.notify_database_changed(db)
            if self.events.key_listener is not None:
                self.events.key_listener.handle_flush()

    def set_expiry(self, value: Value, expires_ms: int, is_absolute: bool = False) -> None:
        """Keep the key up to and including the log time `expires_ms`; 0 removes the expiry.

        With `is_absolute`, the expiry keeps its Unix time when the clock is corrected.
        """
        self._prepare_rewrite(value)
        due_ms = value.get_expiry_due_ms() if value.expires_ms else 0
        if self.execution.cluster_version < VERSION_2 or not 0 < due_ms <= expires_ms + 1:
            self._replace_expiry(value, expires_ms, is_absolute)
            return
        # Moving a timer changes two records, and most keys are extended again before it is due.
        origin = self.clock.encode_origin(self.execution.now_ms, is_absolute)
        value.postponement = encode_postponement(due_ms, origin)
        value.expires_ms = expires_ms
        value.mark_modified()

    def fire_expiry_timer(self, payload: bytes) -> None:
        value = self._load_expiring_value(payload)
        if value is None:
            return
        if len(value.postponement):
            self._move_postponed_timer(value)
        else:
            self.destroy_value(value)

    def update_expiry_timer(self, timer: StoredTimer) -> StoredTimer:
        """Return the timer at the key's current expiry, which replaces `timer` if they differ."""
        value = self._load_expiring_value(timer.payload)
        if value is None or not len(value.postponement):
            return timer
        return self._move_postponed_timer(value)

    def move_expiry(self, payload: bytes, due_ms: int) -> None:
        """Update a key's expiry, even one that has passed, to match its corrected timer."""
        value = self._load_expiring_value(payload)
        if value is not None:
            self._replace_expiry(value, due_ms - 1, False)

    def estimate_size_bytes(self, value: Value) -> int:
        """Return the size of the data of `value` and of all that its type stores beside it."""
        return value.get_size_bytes() + self.types.get_by_value(value).estimate_overhead_bytes(
            value
        )

    def get_watch_version(self, db: int, key: bytes) -> int:
        """Return the version to pass to `has_any_changed`. It is equal on all replicas."""
        value = self.get(db, key)
        return self._missing_versions.get_version(db, key) if value is None else value.version

    def has_any_changed(self, watches: list[tuple[int, bytes, int]]) -> bool:
        """Return whether any (db, key, version) has changed since it had that version."""
        missing_watches: list[tuple[int, bytes, int]] = []
        for db, key, version in watches:
            self.store.evict_values()
            value = self.get(db, key)
            if value is None:
                missing_watches.append((db, key, version))
            elif value.version != version:
                return True
        return self._missing_versions.has_any_changed(missing_watches)

    def invalidate_missing_keys(self, slot_ranges: SlotRanges) -> None:
        """Abort the transactions that watch a missing key of slots that another shard served."""
        self._missing_versions.record_adoption(slot_ranges)

    def scan(
        self, db: int, cursor: int, count: int, max_name_bytes: int = 0, needs_types: bool = True
    ) -> tuple[int, list[KeyInfo]]:
        """Return the next cursor and up to `count` keys, newest first. Cursor 0 starts and ends.

        A key that exists throughout a scan is listed exactly once. Unless `max_name_bytes` is 0,
        the step ends early once the total length of its keys exceeds it.
        """
        return self._scanner.scan(self.get_database(db), cursor, count, max_name_bytes, needs_types)

    def pick_key(self, db: int, random: RandomSource) -> bytes | None:
        return self._scanner.pick_key(self.get_database(db), random)

    def iterate_keys(self, db: int, prefix: bytes = b"") -> Iterator[bytes]:
        """Yield the keys that start with `prefix`, sorted by their first 200 bytes."""
        return self._scanner.iterate_keys(self.get_database(db), prefix)

    def has_more_keys_than(self, db: int, prefix: bytes, count: int) -> bool:
        """Return whether over `count` keys may start with `prefix`, in O(`count`) time."""
        return self._scanner.has_more_keys_than(self.get_database(db), prefix, count)

    def evict_values(self) -> None:
        """Bound all caches. The caller must hold no value, nor any part of one."""
        self.store.evict_values()
        for value_type in self.types.caching_types:
            value_type.evict_cached()

    def save(self) -> bytes:
        """Write all changes to the records, and return the constructor's `saved_stats`."""
        for value_type in self.types.value_types:
            value_type.save()
        self.store.save_values()
        self._missing_versions.save()
        return self.store.encode_stats()

    def _prepare_rewrite(self, value: Value) -> None:
        self.types.get_by_value(value).prepare_rewrite(value)
        value.mark_dirty()

    def _unlink_value(self, value: Value) -> None:
        self.store.unlink(value)
        value.invalidate_client_caches()
        self.events.notify_key_changed(value.db, value.key)

    def _replace_expiry(self, value: Value, expires_ms: int, is_absolute: bool) -> None:
        self._cancel_expiry(value)
        value.expires_ms = expires_ms
        if expires_ms:
            self.timers.add(expires_ms + 1, EXPIRY_TIMER, value.get_timer_payload(), is_absolute)
            self.get_database(value.db).expiring_count += 1
        value.mark_modified()

    def _move_postponed_timer(self, value: Value) -> StoredTimer:
        payload, origin = value.get_timer_payload(), get_postponed_origin(value.postponement)
        timer = StoredTimer(value.expires_ms + 1, EXPIRY_TIMER, payload, origin)
        self.timers.cancel(value.get_expiry_due_ms(), EXPIRY_TIMER, payload)
        self.timers.add_stored(timer)
        value.postponement = b""
        value.mark_dirty()
        return timer

    def _cancel_expiry(self, value: Value) -> None:
        if value.expires_ms:
            self.timers.cancel(value.get_expiry_due_ms(), EXPIRY_TIMER, value.get_timer_payload())
            value.postponement = b""
            self.get_database(value.db).expiring_count -= 1

    def _load_expiring_value(self, payload: bytes) -> Value | None:
        return self.store.load_by_id(payload[0], int(read_u64_be(payload, 1)))
