"""The base class of all values, and the memory accounting that loaded values share."""

from typing import Final, final

from librt.strings import BytesWriter, write_u64_be
from mypy_extensions import i64, u64

from tidelog_node.keyspace.events import EventBus
from tidelog_node.keyspace.pins import PinRegistry
from tidelog_node.keyspace.postponement import get_timer_due_ms
from tidelog_node.limits import DEFAULT_CACHE_BYTES, MIB
from tidelog_node.protocol.reply_limit import ReplyLimit
from tidelog_node.storage.overlay import CHANGE_OVERHEAD_BYTES, Overlay

# The approximate memory of a loaded value, excluding its key and its data.
VALUE_OVERHEAD_BYTES: Final = 352
# The approximate memory of a dictionary item and its two byte strings, excluding their data.
ITEM_OVERHEAD_BYTES: Final = 128
_MAX_LOOKUP_CACHE_BYTES: Final = 16 * MIB


@final
class LookupCaches:
    """Bounds the total size of the dictionaries in which large values cache their records."""

    def __init__(self) -> None:
        self._caches: list[dict[bytes, bytes]] = []
        self._size_bytes: i64 = 0

    def put(self, cache: dict[bytes, bytes], key: bytes, value: bytes) -> None:
        """Set `cache[key]`. It may clear every cache first."""
        if self._size_bytes > _MAX_LOOKUP_CACHE_BYTES:
            for full_cache in self._caches:
                full_cache.clear()
            self._caches.clear()
            self._size_bytes = 0
        if not cache:
            self._caches.append(cache)
            self._size_bytes += 2 * ITEM_OVERHEAD_BYTES
        old_value = cache.get(key)
        if old_value is None:
            self._size_bytes += ITEM_OVERHEAD_BYTES + len(key) + len(value)
        else:
            self._size_bytes += len(value) - len(old_value)
        cache[key] = value


@final
class ValueCache:
    """The dirty list and the memory counters of all loaded values."""

    def __init__(self, records: Overlay, events: EventBus, last_version: int) -> None:
        self.events = events
        self.records = records
        self.preemption = records.preemption
        self.pins = PinRegistry()
        self.lookup_caches = LookupCaches()
        # Incremented by every change to a key. It is the only replicated field.
        self.last_version: i64 = last_version
        # Oldest first.
        self.dirty_values: list[Value] = []
        # What the unsaved changes count towards the next checkpoint.
        self.dirty_bytes: i64 = 0
        # The sum of `Value.cached_bytes` over all loaded values, and its limit.
        self.cached_bytes: i64 = 0
        self.max_bytes: i64 = DEFAULT_CACHE_BYTES
        # What values have loaded on demand since the cache was last emptied.
        self.lazily_loaded_bytes: i64 = 0
        # The bytes that the replies of the current log entry or read have loaded.
        self.reply_bytes: i64 = 0
        self.reply_limit = ReplyLimit()
        # True if the next checkpoint will find records to free.
        self.has_garbage = False

    def read_cached_record(self, cache: dict[bytes, bytes], record_key: bytes) -> bytes | None:
        """Read a record through `cache`, from which the caller removes the records it changes."""
        record = cache.get(record_key)
        if record is None:
            record = self.records.get(record_key)
            if record is not None and len(record) <= _MAX_LOOKUP_CACHE_BYTES:
                self.lookup_caches.put(cache, record_key, record)
        return record


class Value:
    """A key and its value. The cache may evict it, so a command must not keep a reference."""

    def __init__(self, cache: ValueCache, db: int, key: bytes, object_id: int) -> None:
        self.cache = cache
        self.db = db
        self.key = key
        # Equal on all replicas, never reused, and preserved by a rename.
        self.object_id = object_id
        # The key's position in SCAN order. A value that replaces another inherits its position.
        self.scan_position = object_id
        # `ValueCache.last_version` at the last change that WATCH detects.
        self.version: i64 = 0
        # The last log time at which the key exists; 0 for no expiry.
        self.expires_ms = 0
        # Empty unless the expiry has been extended without moving its timer.
        self.postponement = b""
        self.has_import_marker = False
        self.is_dirty = False
        self.is_deleted = False
        # The size of the key's record, and `estimate_cached_bytes`, as of the last load or save.
        self.record_bytes: i64 = 0
        self.cached_bytes: i64 = 0

    def mark_dirty(self) -> None:
        """Schedule this value to be written by the next save."""
        if not self.is_dirty:
            self.is_dirty = True
            self.cache.dirty_values.append(self)
            self.cache.dirty_bytes += self.get_dirty_record_bytes()

    def get_dirty_record_bytes(self) -> i64:
        """Return what rewriting the key's record counts towards the next checkpoint.

        The record takes memory only while that checkpoint is written, so it counts half.
        """
        overhead_bytes: i64 = self.cache.records.change_overhead_bytes
        return overhead_bytes + (self.record_bytes - CHANGE_OVERHEAD_BYTES) // 2

    def mark_modified(self) -> None:
        """Mark this value dirty, and abort the transactions that watch its key."""
        self.cache.last_version += 1
        self.version = self.cache.last_version
        self.mark_dirty()
        self.invalidate_client_caches()

    def invalidate_client_caches(self) -> None:
        listener = self.cache.events.key_listener
        if listener is not None:
            listener.handle_key_changed(self.key)

    def get_timer_payload(self) -> bytes:
        """Return the database and the object ID, with which each of its timers' payloads starts."""
        writer = BytesWriter()
        writer.append(self.db)
        write_u64_be(writer, u64(self.object_id))
        return writer.getvalue()

    def get_expiry_due_ms(self) -> int:
        """Return the due time of the expiry timer. The key must have an expiry."""
        postponement = self.postponement
        return get_timer_due_ms(postponement) if len(postponement) else self.expires_ms + 1

    def prefetch(self) -> i64:
        """Read the memory that a command is likely to need, and return a sum of what was read."""
        return len(self.key) + self.cached_bytes

    def get_type_tag(self) -> int:
        """Return the stored tag that selects the `ValueType` which decodes this value."""
        raise NotImplementedError

    def get_type_name(self) -> bytes:
        """Return the reply of TYPE."""
        raise NotImplementedError

    def get_size_bytes(self) -> int:
        """Return the size of the data, which must be equal on all replicas."""
        raise NotImplementedError

    def save(self) -> bytes:
        """Write the records that this value owns, and return the payload of its key's record."""
        raise NotImplementedError

    def handle_saved(self, record_key: bytes) -> None:
        """Called once the result of `save` is stored at the end of the record `record_key`."""

    def estimate_cached_bytes(self) -> i64:
        """Return the memory that this value holds while it is loaded and clean."""
        return VALUE_OVERHEAD_BYTES + self.record_bytes

    def get_digest_content(self, record: bytes) -> bytes:
        """Return what the digest hashes in place of the key's `record`.

        Override it if replicas may store equal values differently.
        """
        return record
