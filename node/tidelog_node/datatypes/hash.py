"""The hash type: an `ElementMap` whose payloads hold each field's value and expiry.

A long value has its own record, so no command on another field loads or rewrites it. Each field
that expires has a timer, whose payload is the database, the object ID and the field's member ID.
A hash's timers form one queue, which also serves to count its expired fields.
"""

from typing import Final, TypeAlias, final

from librt.strings import read_u64_be

from tidelog_node.datatypes.element_map import ElementMap
from tidelog_node.datatypes.element_table import (
    MAX_PAGE_BYTES,
    PAGE_ELEMENT_COUNT,
    Element,
    get_literal_member,
    get_member_id,
)
from tidelog_node.datatypes.hash_payload import (
    encode_payload,
    get_expires_ms,
    get_external_size,
    get_inline_data,
    replace_expiry,
)
from tidelog_node.format_constants import CANCELLED_FIELD_TIMERS_PER_STEP, MAX_FIELD_EXPIRY_MS
from tidelog_node.keyspace.key_records import Database
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.keyspace.timers import FIELD_CLEANUP_TIMER, FIELD_EXPIRY_TIMER
from tidelog_node.keyspace.value_types import ValueType
from tidelog_node.keyspace.values import Value

# A field, its value, and its expiry in Unix milliseconds or 0.
ExportedField: TypeAlias = tuple[bytes, bytes, int]

KEEP_EXPIRY: Final = -1

_TYPE_NAME: Final = b"hash"
_TYPE_TAG: Final = 10
_TIMER_OWNER_BYTES: Final = 9
_DELETED_RECORDS_PER_TIMER_UNIT: Final = 16


@final
class HashValue(ElementMap):
    """A hash. An expired field is invisible even if its timer has yet to fire."""

    def __init__(self, keyspace: Keyspace, database: Database, key: bytes, object_id: int) -> None:
        super().__init__(keyspace, database, key, object_id)
        self.expiring_count = 0
        # By record key. The replies that repeat a long value share one copy.
        self._cached_external_data: dict[bytes, bytes] | None = None

    def find_payload(self, field: bytes) -> bytes | None:
        """Return None if `field` is missing or has expired."""
        payload = self.get_payload(field)
        return None if payload is None or self._is_expired(payload) else payload

    def has_member(self, member: bytes) -> bool:
        return self.find_payload(member) is not None

    def read_data(self, field: bytes, payload: bytes) -> bytes:
        """Return the value of `field`, whose payload is `payload`."""
        if not get_external_size(payload):
            return get_inline_data(payload)
        record_key = self._get_data_key(field)
        if self._cached_external_data is None:
            self._cached_external_data = {}
        data = self.cache.read_cached_record(self._cached_external_data, record_key)
        if data is None:
            raise self.cache.records.build_corruption_error(
                f"the value of a hash field is missing (record key {record_key.hex()})"
            )
        return data

    def set_field(
        self, field: bytes, data: bytes, expires_ms: int = 0, is_absolute: bool = False
    ) -> bool:
        """Return whether `field` is new. `expires_ms` is a log time, 0 for none or KEEP_EXPIRY."""
        old_payload = self.get_payload(field)
        if old_payload is not None and self._is_expired(old_payload):
            self.delete_field(field)
            old_payload = None
        old_expires_ms = 0 if old_payload is None else get_expires_ms(old_payload)
        if expires_ms == KEEP_EXPIRY:
            expires_ms = old_expires_ms
        else:
            self._replace_timer(field, old_expires_ms, expires_ms, is_absolute)
        payload = encode_payload(data, expires_ms)
        if old_payload is not None:
            self._delete_external_data(field, old_payload)
        if get_external_size(payload):
            self.cache.records.insert(self._get_data_key(field), data)
            self.external_bytes += len(data)
        if old_payload is None:
            self.insert_element(field, payload)
        else:
            self.update_element(field, old_payload, payload)
        return old_payload is None

    def set_field_expiry(
        self, field: bytes, payload: bytes, expires_ms: int, is_absolute: bool = False
    ) -> None:
        """Like `Keyspace.set_expiry`, for the `field` whose payload is `payload`."""
        self._replace_timer(field, get_expires_ms(payload), expires_ms, is_absolute)
        self.update_element(field, payload, replace_expiry(payload, expires_ms))

    def delete_field(self, field: bytes) -> bool:
        """Return whether `field` was visible. An expired one is deleted, so it cannot return."""
        payload = self.get_payload(field)
        if payload is None:
            return False
        was_visible = not self._is_expired(payload)
        self._replace_timer(field, get_expires_ms(payload), 0, False)
        self._delete_external_data(field, payload)
        self.delete_element(field, payload)
        return was_visible

    def get_length(self) -> int:
        return self.count - self.count_expired(self.expiring_count)

    def count_expired(self, limit: int) -> int:
        """Count up to `limit` of the fields whose timers are overdue."""
        if not self.expiring_count:
            return 0
        queue = self.keyspace.timers.get_owner_queue(FIELD_EXPIRY_TIMER, self.get_timer_payload())
        return queue.count_due(self.keyspace.execution.now_ms, limit)

    def read_page(self, cursor: int, count: int = PAGE_ELEMENT_COUNT) -> tuple[int, list[Element]]:
        """Long values end a page early, although they are not loaded."""
        next_cursor, elements = super().read_page(cursor, count)
        if self.external_bytes > MAX_PAGE_BYTES:
            fitting_count = _count_fitting_elements(elements)
            if fitting_count < len(elements):
                next_cursor, elements = super().read_page(cursor, fitting_count)
        if self.expiring_count:
            elements = [element for element in elements if not self._is_expired(element[1])]
        return next_cursor, elements

    def export_batch(self, cursor: int) -> tuple[int, list[ExportedField]]:
        """Return the next cursor and a bounded batch of fields. Cursor 0 starts and ends."""
        cursor, elements = self.read_page(cursor)
        fields: list[ExportedField] = []
        for field, payload in elements:
            expires_ms = get_expires_ms(payload)
            unix_ms = self.keyspace.clock.to_unix_ms(expires_ms) if expires_ms else 0
            fields.append((field, self.read_data(field, payload), unix_ms))
        return cursor, fields

    def import_batch(self, fields: list[ExportedField]) -> None:
        for field, data, unix_ms in fields:
            self.cache.preemption.add_work()
            log_ms = self.keyspace.clock.to_log_ms(min(unix_ms, MAX_FIELD_EXPIRY_MS))
            self.set_field(field, data, log_ms if unix_ms > 0 else 0, True)

    def finish_import_change(self, origin: bytes) -> None:
        """Renew the import marker. An empty hash is deleted instead, and leaves no tombstone."""
        if self.count:
            self.keyspace.import_markers.write_marker(self, origin)
        else:
            self.keyspace.import_markers.delete_marker(self, leaves_tombstone=False)
            self.keyspace.destroy_value(self)

    def find_field(self, member_id: bytes) -> bytes | None:
        """Return the field with `member_id`. The result may be None if the hash lacks it."""
        field = get_literal_member(member_id)
        if field is not None:
            return field
        if self.table is not None:
            return self.table.find_long_member(member_id)
        for field in self.list_inline_members():
            if get_member_id(field) == member_id:
                return field
        return None

    def free_records(self) -> None:
        """Free the records and timers of this hash, which is being deleted, in bounded time."""
        timers = self.keyspace.timers
        if self.expiring_count:
            timers.add(
                self.keyspace.execution.now_ms, FIELD_CLEANUP_TIMER, self.get_timer_payload()
            )
        if self.table is not None:
            self.cache.records.drop_prefix(self.get_prefix())
        elif self.external_bytes:
            timers.charge_budget(self.count // _DELETED_RECORDS_PER_TIMER_UNIT)
            for field, payload in self.list_inline_elements():
                self._delete_external_data(field, payload)

    def get_type_tag(self) -> int:
        return _TYPE_TAG

    def get_type_name(self) -> bytes:
        return _TYPE_NAME

    def save(self) -> bytes:
        return pack_u64(self.expiring_count) + self.encode_elements()

    def _is_expired(self, payload: bytes) -> bool:
        return self.expiring_count > 0 and self.keyspace.execution.is_expired(
            get_expires_ms(payload)
        )

    def _get_data_key(self, field: bytes) -> bytes:
        return self.get_prefix() + b"v" + get_member_id(field)

    def _delete_external_data(self, field: bytes, payload: bytes) -> None:
        size_bytes = get_external_size(payload)
        if size_bytes:
            record_key = self._get_data_key(field)
            self.cache.records.delete(record_key)
            if self._cached_external_data is not None:
                self._cached_external_data.pop(record_key, None)
            self.external_bytes -= size_bytes

    def _replace_timer(
        self, field: bytes, old_expires_ms: int, expires_ms: int, is_absolute: bool
    ) -> None:
        if not old_expires_ms and not expires_ms:
            return
        timers = self.keyspace.timers
        timer_payload = self.get_timer_payload() + get_member_id(field)
        if old_expires_ms and expires_ms:
            timers.move_deadline(
                old_expires_ms + 1, expires_ms + 1, FIELD_EXPIRY_TIMER, timer_payload, is_absolute
            )
        elif old_expires_ms:
            self.expiring_count -= 1
            has_siblings = self.expiring_count > 0
            timers.cancel(old_expires_ms + 1, FIELD_EXPIRY_TIMER, timer_payload, has_siblings)
        else:
            timers.add(expires_ms + 1, FIELD_EXPIRY_TIMER, timer_payload, is_absolute)
            self.expiring_count += 1


class HashType(ValueType):
    """Decodes hashes, and handles the timers of their fields."""

    def __init__(self, keyspace: Keyspace) -> None:
        super().__init__(_TYPE_NAME, [_TYPE_TAG])
        self._keyspace = keyspace

    def decode(
        self, database: Database, key: bytes, object_id: int, tag: int, payload: bytes
    ) -> Value:
        value = HashValue(self._keyspace, database, key, object_id)
        value.expiring_count = int(read_u64_be(payload, 0))
        value.decode_elements(payload, 8)
        return value

    def handle_delete(self, value: Value) -> None:
        assert isinstance(value, HashValue)
        value.free_records()

    def fire_expiry_timer(self, timer_payload: bytes) -> None:
        target = self._find_timer_target(timer_payload)
        if target is not None:
            value, field, _ = target
            origin, is_unchanged = self._keyspace.import_markers.read_marker(value)
            value.delete_field(field)
            if origin is not None and is_unchanged:
                # The field also expires in the import's source, so the copy is still unused.
                value.finish_import_change(origin)
            else:
                value.delete_if_empty()

    def move_expiry(self, timer_payload: bytes, due_ms: int) -> None:
        """Update a field's expiry, even one that has passed, to match its corrected timer."""
        target = self._find_timer_target(timer_payload)
        if target is not None:
            value, field, payload = target
            value.update_element(field, payload, replace_expiry(payload, due_ms - 1))

    def fire_cleanup_timer(self, owner: bytes) -> None:
        """Cancel some field timers of a deleted hash, and set a timer for the others."""
        timers = self._keyspace.timers
        queue = timers.get_owner_queue(FIELD_EXPIRY_TIMER, owner)
        batch = queue.list_first(CANCELLED_FIELD_TIMERS_PER_STEP)
        # Cancelling a queue's first timer costs a scan, so that one comes last.
        for due_ms, timer_payload in reversed(batch):
            timers.cancel(due_ms, FIELD_EXPIRY_TIMER, timer_payload)
        timers.charge_budget(len(batch))
        if len(batch) == CANCELLED_FIELD_TIMERS_PER_STEP:
            timers.add(self._keyspace.execution.now_ms, FIELD_CLEANUP_TIMER, owner)

    def _find_timer_target(self, timer_payload: bytes) -> tuple[HashValue, bytes, bytes] | None:
        """Return the hash, the field and its payload, or None if the hash has been deleted."""
        object_id = int(read_u64_be(timer_payload, 1))
        value = self._keyspace.store.load_by_id(timer_payload[0], object_id)
        if not isinstance(value, HashValue):
            return None
        field = value.find_field(timer_payload[_TIMER_OWNER_BYTES:])
        payload = None if field is None else value.get_payload(field)
        if field is None or payload is None:
            raise self._keyspace.records.build_corruption_error(
                f"the hash field of a timer is missing (timer payload {timer_payload.hex()})"
            )
        self._keyspace.timers.charge_bytes(len(field))
        return value, field, payload


def create_hash(keyspace: Keyspace, db: int, key: bytes) -> HashValue:
    """Replace any value of `key` with an empty hash, to which the caller must add a field."""
    value = HashValue(keyspace, keyspace.get_database(db), key, keyspace.execution.allocate_id())
    keyspace.insert(value)
    return value


def _count_fitting_elements(elements: list[Element]) -> int:
    """Return how many of the first `elements` make up a page, which has at least one."""
    size_bytes = 0
    for index, (_, payload) in enumerate(elements):
        size_bytes += get_external_size(payload)
        if size_bytes > MAX_PAGE_BYTES:
            return max(index, 1)
    return len(elements)
