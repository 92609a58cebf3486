"""Remembers which records of the exported slots have changed since the exporter copied them."""

from typing import Final, final

from librt.strings import read_u64_be

from tidelog_node.keyspace.key_records import get_record_name, get_record_object_id
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import TIMERS, VALUE_PREFIX_BYTES
from tidelog_node.keyspace.timers import decode_timer
from tidelog_node.sharding.transfer.batch import encode_timer_key
from tidelog_node.sharding.transfer.resolver import (
    OBJECT_TIMER_KINDS,
    SlotResolver,
    get_timer_object_id,
)
from tidelog_node.sharding.transfer.steps import DB, SlotFilter
from tidelog_node.sharding.transfer.tables import RowTable
from tidelog_node.storage.overlay import GARBAGE_PREFIX, RecordObserver

_MAX_CACHED_OBJECTS: Final = 32768


def get_data_object_id(record_key: bytes) -> int:
    return int(read_u64_be(record_key, VALUE_PREFIX_BYTES - 8))


@final
class ChangeSet:
    """The keys of changes that have yet to be sent. Their values are read only then."""

    def __init__(self) -> None:
        # The approximate size of the values.
        self.size_bytes = 0
        self.sizes: dict[bytes, int] = {}

    def add(self, key: bytes, size_bytes: int) -> None:
        self.size_bytes += size_bytes - self.sizes.get(key, 0)
        self.sizes[key] = size_bytes

    def pop_key(self) -> bytes:
        key, size_bytes = self.sizes.popitem()
        self.size_bytes -= size_bytes
        return key


@final
class ChangeTracker(RecordObserver):
    """It ignores other slots, and the records that the exporter's scan has yet to reach."""

    def __init__(
        self, keyspace: Keyspace, slots: SlotFilter, resolver: SlotResolver, tables: list[RowTable]
    ) -> None:
        self._records = keyspace.records
        self._database = keyspace.get_database(DB)
        self._slots = slots
        self._resolver = resolver
        self._tables = tables
        self._is_exported_by_id: dict[int, bool] = {}
        # The export fails beyond this backlog, which takes about 64 MiB.
        self.max_backlog_count = 400_000
        # Why the export cannot continue; empty if it can.
        self.failure = b""

        # The scan has yet to reach the objects from `next_object_id` to `last_object_id`.
        self.next_object_id = 0
        self.last_object_id = keyspace.execution.last_object_id
        # Unless it is empty, the first record of the previous object that has not been copied.
        self.data_cursor = b""
        self.tracks_rows = False
        self.tracks_timers = False

        # By packed object ID, record key, table index and row ID, and `encode_timer_key`.
        self.objects = ChangeSet()
        self.data = ChangeSet()
        self.rows = ChangeSet()
        self.timers = ChangeSet()
        # The end of each dropped range by its start. A checkpoint may delete the marker itself.
        self.dropped_ranges: dict[bytes, bytes] = {}

    def get_backlog_count(self) -> int:
        record_count = len(self.objects.sizes) + len(self.data.sizes) + len(self.rows.sizes)
        return record_count + len(self.timers.sizes) + len(self.dropped_ranges)

    def get_backlog_bytes(self) -> int:
        return self.objects.size_bytes + self.data.size_bytes + self.rows.size_bytes

    def is_exported(self, object_id: int, default: bool) -> bool:
        """Return whether an object is in the slots, or `default` if it has no key."""
        is_exported = self._is_exported_by_id.get(object_id)
        if is_exported is None:
            key = self._resolver.find_object_key(object_id)
            if key is None:
                return default
            is_exported = self._cache_object(object_id, key)
        return is_exported

    def handle_put(self, key: bytes, value: bytes) -> None:
        if key.startswith(self._database.key_prefix):
            self._track_key_record(value)
        elif key.startswith(GARBAGE_PREFIX):
            start = key[len(GARBAGE_PREFIX) :]
            if self._is_value_record(start) and self._is_tracked(get_data_object_id(start), True):
                self.dropped_ranges[start] = value
        else:
            # A command may store an object's records before its key, so the default is True.
            self._track_record(key, len(value), True)
        self._check_backlog()

    def handle_delete(self, key: bytes) -> None:
        if key.startswith(self._database.id_index_prefix):
            if self._is_tracked(int(read_u64_be(key, len(key) - 8)), False):
                self.objects.add(key[-8:], 0)
        else:
            self._track_record(key, 0, False)
        self._check_backlog()

    def _track_key_record(self, record: bytes) -> None:
        object_id = get_record_object_id(record)
        if self.next_object_id <= object_id <= self.last_object_id:
            return
        was_exported = self._is_exported_by_id.get(object_id)
        is_exported = self._cache_object(object_id, get_record_name(record))
        if was_exported is not None and was_exported != is_exported:
            self._fail(b"a key was renamed to another slot")
        elif is_exported:
            self.objects.add(object_id.to_bytes(8, "big"), len(record))

    def _track_record(self, key: bytes, size_bytes: int, default: bool) -> None:
        if self._is_value_record(key):
            object_id = get_data_object_id(key)
            is_ahead = object_id == self.next_object_id - 1 and b"" < self.data_cursor <= key
            if not is_ahead and self._is_tracked(object_id, default):
                self.data.add(key, size_bytes)
        elif key.startswith(TIMERS):
            if self.tracks_timers:
                self._track_timer(key, default)
        elif self.tracks_rows:
            for index, table in enumerate(self._tables):
                row_id = table.find_row_id(key)
                if row_id is not None and self._slots.has_slot(table.find_slot(row_id)):
                    self.rows.add(bytes([index]) + row_id, size_bytes)

    def _track_timer(self, key: bytes, default: bool) -> None:
        timer = decode_timer(key, b"")
        # An inert timer is only being parked. Copying each again would prolong the slots' pause.
        if timer is None or self._resolver.is_timer_inert(timer.kind, timer.payload):
            return
        if timer.kind in OBJECT_TIMER_KINDS:
            is_exported = self.is_exported(get_timer_object_id(timer.payload), default)
        else:
            slot = self._resolver.find_timer_slot(timer.kind, timer.payload)
            is_exported = self._slots.has_slot(slot)
        if is_exported:
            self.timers.add(encode_timer_key(timer), 0)

    def _is_value_record(self, key: bytes) -> bool:
        """Object 0 is no value. Its records are the rows of a table."""
        return (
            key.startswith(self._database.value_data_prefix)
            and len(key) >= VALUE_PREFIX_BYTES
            and get_data_object_id(key) != 0
        )

    def _is_tracked(self, object_id: int, default: bool) -> bool:
        if self.next_object_id <= object_id <= self.last_object_id:
            return False
        return self.is_exported(object_id, default)

    def _cache_object(self, object_id: int, key: bytes) -> bool:
        if len(self._is_exported_by_id) >= _MAX_CACHED_OBJECTS:
            self._is_exported_by_id.clear()
        is_exported = self._is_exported_by_id[object_id] = self._slots.has_key(key)
        return is_exported

    def _check_backlog(self) -> None:
        if self.get_backlog_count() > self.max_backlog_count:
            self._fail(b"over %d changed records are waiting to be copied" % self.max_backlog_count)

    def _fail(self, reason: bytes) -> None:
        self.failure = reason
        self._records.observer = None
