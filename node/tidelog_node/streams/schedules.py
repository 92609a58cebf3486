"""Entries that XSCHEDULE will append later. Each has a timer and a record.

The records are:

    database                              ->  its generation, which a flush increments
    database generation key-hash handle   ->  key length | key | body

Under SCHEDULE_STATE, a database and a generation prefix the idempotency keys of these entries, and
the recurring schedules.
"""

from hashlib import sha256
from typing import Final

from librt.strings import read_u32_le

from tidelog_node.format_constants import APPEND_RETRY_MS
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import RETAINED_KEYS, SCHEDULE_STATE, SCHEDULES, pack_u8, pack_u64
from tidelog_node.keyspace.timers import SCHEDULE_KEYS_TIMER, SCHEDULE_TIMER
from tidelog_node.limits import MIB
from tidelog_node.protocol.entry_id import ID_BYTES, MAX_ID, create_id, pack_id, unpack_id
from tidelog_node.storage.overlay import get_prefix_end
from tidelog_node.streams.appender import StreamAppender
from tidelog_node.streams.retained_keys import KeyExpiryTimer, RetainedKeyTable
from tidelog_node.streams.stream import Stream
from tidelog_node.versions import VERSION_2

# The size of a timer's owner: the database, the generation and the key's hash.
OWNER_BYTES: Final = 25

_MAX_PAGE_BYTES: Final = 64 * MIB


class ScheduledEntries:
    """The scheduled entries of one database.

    Each is identified by a handle in the form of an entry ID: its Unix due time and an object ID.
    """

    def __init__(self, keyspace: Keyspace, appender: StreamAppender, db: int) -> None:
        self._keyspace = keyspace
        self._execution = keyspace.execution
        self._records = keyspace.records
        self._clock = keyspace.clock
        self._timers = keyspace.timers
        self._appender = appender
        self._db = db
        self._generation_key = SCHEDULES + pack_u8(db)
        # The database and its generation, with which all record keys and timer payloads start.
        self.scope = pack_u8(db) + (keyspace.records.get(self._generation_key) or pack_u64(0))

    def add(self, key: bytes, due_ms: int, body: bytes, is_absolute: bool) -> int:
        """Schedule `body` for the log time `due_ms`, and return its handle."""
        handle = create_id(self._clock.to_unix_ms(due_ms), self._execution.allocate_id())
        payload = self._get_queue_prefix(key) + pack_id(handle)
        self._records.put(SCHEDULES + payload, len(key).to_bytes(4, "little") + key + body)
        self._timers.add(due_ms, SCHEDULE_TIMER, payload, is_absolute)
        return handle

    def cancel(self, key: bytes, handles: list[int]) -> int:
        """Cancel `handles`, and return how many of them were scheduled."""
        queue_prefix = self._get_queue_prefix(key)
        cancelled_count = 0
        for handle in handles:
            payload = queue_prefix + pack_id(handle)
            if self._records.get(SCHEDULES + payload) is not None:
                cancelled_count += 1
                # This misses a timer that a retry or clock correction moved; it fires harmlessly.
                self._timers.cancel(self._clock.to_log_ms(handle >> 64), SCHEDULE_TIMER, payload)
                # The record goes last, because a slot export finds the timer's key in it.
                self._records.delete(SCHEDULES + payload)
        return cancelled_count

    def list_scheduled(self, key: bytes, after_handle: int, count: int) -> list[tuple[int, bytes]]:
        """Return up to `count` (handle, body) in order of due time, until `_MAX_PAGE_BYTES`."""
        records = self._records
        prefix = SCHEDULES + self._get_queue_prefix(key)
        rows: list[tuple[int, bytes]] = []
        page_bytes = 0
        for record_key in records.scan_keys(
            prefix + pack_id(after_handle) + b"\0", get_prefix_end(prefix), count
        ):
            record = records.get(record_key)
            assert record is not None
            records.preemption.add_work(len(record) // 1024)
            rows.append(
                (unpack_id(record_key, len(record_key) - ID_BYTES), _decode_record(record)[1])
            )
            page_bytes += len(record)
            if page_bytes >= _MAX_PAGE_BYTES:
                break
        return rows

    def find_handle(self, idempotency_key: bytes) -> int:
        """Return the handle that was recorded for `idempotency_key`, or -1."""
        return self._load_key_table().find_entry_id(idempotency_key, self._execution.now_ms)

    def record_handle(self, idempotency_key: bytes, handle: int, expiry_ms: int) -> None:
        table = self._load_key_table()
        table.put(idempotency_key, handle, expiry_ms, self._get_key_timer())
        self._save_key_table(table)

    def delete_handle(self, idempotency_key: bytes) -> None:
        table = self._load_key_table()
        table.delete(idempotency_key, self._get_key_timer())
        self._save_key_table(table)

    def get_idempotency_key_count(self) -> int:
        return self._load_key_table().key_count

    def is_empty(self) -> bool:
        prefix = SCHEDULES + self.scope
        return not self._records.scan_keys(prefix, get_prefix_end(prefix), 1)

    def clear(self) -> None:
        """Delete all scheduled entries, their idempotency keys and all recurring schedules."""
        records = self._records
        prefixes = [
            prefix
            for prefix in (SCHEDULES + self.scope, self.get_state_prefix())
            if records.scan_keys(prefix, get_prefix_end(prefix), 1)
        ]
        if not prefixes:
            return
        self._load_key_table().cancel_timer(self._get_key_timer())
        for prefix in prefixes:
            records.drop_prefix(prefix)
        generation = pack_u64(int.from_bytes(self.scope[1:], "big") + 1)
        records.put(self._generation_key, generation)
        self.scope = pack_u8(self._db) + generation

    def fire_timer(self, payload: bytes) -> None:
        record = self._records.get(SCHEDULES + payload) if payload.startswith(self.scope) else None
        if record is None:
            return
        key, body = _decode_record(record)
        if self._execution.cluster_version >= VERSION_2:
            # This also charges for the key, and for an append that fails.
            self._timers.charge_bytes(len(record))
        if self.try_append(key, body):
            self._records.delete(SCHEDULES + payload)
            if self._execution.cluster_version < VERSION_2:
                self._timers.charge_bytes(len(body))
        else:
            self.retry_timer(payload)

    def fire_keys_timer(self) -> None:
        table = self._load_key_table()
        table.expire_keys(self._execution.now_ms, self._get_key_timer())
        self._save_key_table(table)

    def try_append(self, key: bytes, body: bytes) -> bool:
        """Append to `key`, creating the stream if necessary. Return False if that is impossible."""
        target = self._keyspace.get(self._db, key)
        if target is None and self._appender.find_creation_error(self._db, key) is None:
            target = self._appender.create_stream(self._db, key)
        if not isinstance(target, Stream) or target.last_id == MAX_ID:
            return False
        self._appender.append_entry(target, body)
        return True

    def retry_timer(self, payload: bytes) -> None:
        # Retries are aligned to whole seconds, so the entries of one key stay in order.
        due_ms = (self._execution.now_ms // APPEND_RETRY_MS + 1) * APPEND_RETRY_MS
        self._timers.add(due_ms, SCHEDULE_TIMER, payload)

    def get_state_prefix(self) -> bytes:
        return SCHEDULE_STATE + self.scope

    def _get_queue_prefix(self, key: bytes) -> bytes:
        return self.scope + get_owner_hash(key)

    def _load_key_table(self) -> RetainedKeyTable:
        prefix = self.get_state_prefix() + RETAINED_KEYS
        return RetainedKeyTable(self._records, prefix, self._records.get(prefix) or b"")

    def _save_key_table(self, table: RetainedKeyTable) -> None:
        self._records.put(self.get_state_prefix() + RETAINED_KEYS, table.encode_header())

    def _get_key_timer(self) -> KeyExpiryTimer:
        return KeyExpiryTimer(self._timers, SCHEDULE_KEYS_TIMER, pack_u8(self._db))


def get_owner_hash(key: bytes) -> bytes:
    return sha256(key).digest()[:16]


def get_scheduled_key(record: bytes) -> bytes:
    return record[4 : 4 + int(read_u32_le(record, 0))]


def _decode_record(record: bytes) -> tuple[bytes, bytes]:
    key = get_scheduled_key(record)
    return key, record[4 + len(key) :]
