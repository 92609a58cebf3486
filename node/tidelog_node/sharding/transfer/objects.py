"""Stores and deletes inert keys as records. Their values may be incomplete, so none is decoded."""

from typing import final

from tidelog_node.datatypes.string import INLINE_TAG
from tidelog_node.keyspace.key_records import (
    LISTED,
    get_record_expires_ms,
    get_record_name,
    get_record_object_id,
    get_record_payload,
    rebase_record_postponement,
    replace_record_object_id,
)
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.sharding.transfer.steps import DB
from tidelog_node.storage.overlay import get_prefix_end
from tidelog_node.streams.registry import StreamRegistry


@final
class InertObjects:
    """It wakes no reader, and leaves it to its caller to update the database's counts.

    A key's record always has the entry of its object in the ID index. An entry may lack the record,
    if another object has taken its key and the import has yet to rename or delete it.
    """

    def __init__(self, keyspace: Keyspace, streams: StreamRegistry) -> None:
        self.added_key_count = 0
        self.added_expiring_count = 0
        # The size of the deleted inline strings, which cluster version 1 did not limit.
        self.deleted_string_bytes = 0
        self._records = keyspace.records
        self._database = keyspace.get_database(DB)
        self._store = keyspace.store
        self._clock = keyspace.clock
        self._groups = streams.groups

    def put_key(self, object_id: int, record: bytes, is_new: bool) -> None:
        """Store another shard's KEYS record. It may rename the object, or replace another."""
        records, database = self._records, self._database
        key = get_record_name(record)
        index_key = database.get_id_index_key(object_id)
        old_entry = None if is_new else records.get(index_key)
        if old_entry is None or old_entry[1:] != key:
            if old_entry is not None:
                self._delete_key(old_entry[1:], object_id)
            records.put(index_key, LISTED + key)
        record_key = database.get_record_key(key)
        old_record = records.get(record_key)
        if old_record is not None:
            self._adjust_counts(get_record_expires_ms(old_record), -1)
        self._adjust_counts(get_record_expires_ms(record), 1)
        record = rebase_record_postponement(record, self._clock)
        records.put(record_key, replace_record_object_id(record, object_id))
        database.missing_key = None

    def delete_object(self, object_id: int, key: bytes) -> None:
        """Delete an entry of the ID index, and all records of its object other than timers."""
        records = self._records
        records.delete(self._database.get_id_index_key(object_id))
        self._delete_key(key, object_id)
        self._groups.unload_groups(object_id)
        prefix = self._database.get_value_prefix(object_id)
        if records.scan_keys(prefix, get_prefix_end(prefix), 1):
            records.drop_prefix(prefix)

    def _delete_key(self, key: bytes, object_id: int) -> None:
        record_key = self._database.get_record_key(key)
        record = self._records.get(record_key)
        if record is None or get_record_object_id(record) != object_id:
            return
        self._records.delete(record_key)
        # A loaded value may be newer than its record, and replicas differ in what they have saved.
        value = self._store.unload(self._database, key)
        if value is None:
            self._adjust_counts(get_record_expires_ms(record), -1)
            if record[0] == INLINE_TAG:
                self.deleted_string_bytes += len(get_record_payload(record))
        else:
            value.is_deleted = True
            self._adjust_counts(value.expires_ms, -1)
            if value.get_type_tag() == INLINE_TAG:
                self.deleted_string_bytes += value.get_size_bytes()

    def _adjust_counts(self, expires_ms: int, amount: int) -> None:
        self.added_key_count += amount
        if expires_ms:
            self.added_expiring_count += amount
