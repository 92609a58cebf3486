"""Connects streams to the keyspace's type registry."""

from tidelog_node.keyspace.key_records import Database
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.value_types import ValueType
from tidelog_node.keyspace.values import Value
from tidelog_node.streams.groups.memory_usage import estimate_group_bytes
from tidelog_node.streams.pending_range import NEVER
from tidelog_node.streams.registry import StreamRegistry
from tidelog_node.streams.stream import STREAM_TYPE_NAME, STREAM_TYPE_TAG, Stream


class StreamType(ValueType):
    """Decodes streams, and keeps their groups, timers and schedules consistent with their keys."""

    def __init__(self, keyspace: Keyspace, streams: StreamRegistry) -> None:
        super().__init__(STREAM_TYPE_NAME, [STREAM_TYPE_TAG], has_cache=True)
        self._records = keyspace.records
        self._streams = streams

    def decode(
        self, database: Database, key: bytes, object_id: int, tag: int, payload: bytes
    ) -> Value:
        return Stream(self._streams.segment_cache, database, key, object_id, payload)

    def handle_delete(self, value: Value) -> None:
        assert isinstance(value, Stream)
        if value.retention_due_ms:
            self._streams.retention.set_max_age_timer(value, NEVER)
        self._streams.groups.handle_delete(value)
        self._streams.producer_expiry.handle_delete(value)
        self._records.drop_prefix(value.prefix)

    def handle_rename(self, value: Value) -> None:
        assert isinstance(value, Stream)
        self._streams.groups.handle_rename(value)
        self._streams.reconciler.reconcile_new_key(value)

    def handle_flush(self, db: int) -> None:
        self._streams.groups.handle_flush(db)
        self._streams.schedules[db].clear()

    def estimate_overhead_bytes(self, value: Value) -> int:
        assert isinstance(value, Stream)
        return estimate_group_bytes(self._streams.groups, value)

    def evict_cached(self) -> None:
        self._streams.groups.evict_groups()
        self._streams.segment_cache.return_borrowed_memory()

    def save(self) -> None:
        self._streams.groups.save()
