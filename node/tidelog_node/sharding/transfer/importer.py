"""Applies the batches of a `SlotExporter`. After SLOT_IMPORT, its records are:

    (nothing)                    the state of the import
    import-ID f index            a fragment of a value that is larger than a batch
    import-ID o source-ID        the ID of an object on this shard, then a byte once it is deleted

Objects get new IDs, because the source's may be in use here, or may have been dropped as garbage.
"""

from struct import Struct
from typing import Final, final

from librt.strings import read_u64_be

from tidelog_node.format_constants import DELETION_DELAY_MS
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import SLOT_IMPORT, pack_u64
from tidelog_node.keyspace.slots import SlotRanges
from tidelog_node.keyspace.timers import (
    CORRECTION_TIMER,
    FIELD_CLEANUP_TIMER,
    FIELD_EXPIRY_TIMER,
    SCHEDULE_TIMER,
)
from tidelog_node.protocol.replies import CommandError
from tidelog_node.sharding.transfer.batch import (
    DATA,
    FRAGMENT,
    KEY,
    ROW,
    TIMER,
    TransferBatch,
    decode_batch,
    decode_timer_key,
)
from tidelog_node.sharding.transfer.objects import InertObjects
from tidelog_node.sharding.transfer.resolver import LOCAL_PAYLOAD_BYTES, SlotResolver
from tidelog_node.sharding.transfer.steps import DB
from tidelog_node.sharding.transfer.tables import create_tables
from tidelog_node.storage.overlay import get_prefix_end
from tidelog_node.streams.registry import StreamRegistry

_STATE: Final = Struct("<QQ9sQQQQ16s")
_SLOT_RANGE: Final = Struct("<HH")
_FRAGMENTS: Final = b"f"
_OBJECT_IDS: Final = b"o"
_ID_BYTES: Final = 8


@final
class _ImportState:
    def __init__(self, record: bytes) -> None:
        fields = _STATE.unpack_from(record)
        self.import_id: int = fields[0]
        # These three are the shard's when the import began.
        self.database_id: int = fields[1]
        self.schedule_scope: bytes = fields[2]
        self.clock_offset_ms: int = fields[3]
        # The database counts the imported keys only when the import ends, so DBSIZE omits them.
        self.key_count: int = fields[4]
        self.expiring_count: int = fields[5]
        self.fragment_count: int = fields[6]
        # That of the last batch.
        self.policy_digest: bytes = fields[7]
        self.packed_slot_ranges = record[_STATE.size :]
        self.prefix = SLOT_IMPORT + pack_u64(self.import_id)

    def encode(self) -> bytes:
        header = _STATE.pack(
            self.import_id,
            self.database_id,
            self.schedule_scope,
            self.clock_offset_ms,
            self.key_count,
            self.expiring_count,
            self.fragment_count,
            self.policy_digest,
        )
        return header + self.packed_slot_ranges


@final
class SlotImporter:
    """The target's side of a transfer, of which a shard has one at a time. It is replicated."""

    def __init__(self, keyspace: Keyspace, streams: StreamRegistry) -> None:
        self._keyspace = keyspace
        self._streams = streams
        self._records = keyspace.records

    def begin(self, slot_ranges: SlotRanges) -> None:
        """The shard must store nothing of `slot_ranges`."""
        if self._records.get(SLOT_IMPORT) is not None:
            raise CommandError(b"ERR this shard is already importing slots")
        keyspace = self._keyspace
        state = _ImportState(bytes(_STATE.size))
        state.import_id = keyspace.execution.allocate_id()
        state.database_id = keyspace.get_database(DB).object_id
        state.schedule_scope = self._streams.schedules[DB].scope
        state.clock_offset_ms = keyspace.clock.offset_ms
        state.packed_slot_ranges = b"".join([_SLOT_RANGE.pack(*pair) for pair in slot_ranges])
        self._records.put(SLOT_IMPORT, state.encode())

    def apply_batch(self, data: bytes) -> None:
        """Apply each batch once, in order. Raise CommandError if the transfer must start again."""
        keyspace, state = self._keyspace, self._load_state()
        if (
            keyspace.get_database(DB).object_id != state.database_id
            or self._streams.schedules[DB].scope != state.schedule_scope
        ):
            raise CommandError(b"TRYAGAIN the database was flushed during the slot import")
        if keyspace.clock.offset_ms != state.clock_offset_ms:
            raise CommandError(b"TRYAGAIN the clock was corrected during the slot import")
        if data:
            _BatchApplier(keyspace, self._streams, state).apply(decode_batch(data))
            self._records.put(SLOT_IMPORT, state.encode())

    def adopt(self) -> None:
        """End the import. The slots must already be SERVED."""
        keyspace, state = self._keyspace, self._load_state()
        self._end_import(state)
        keyspace.invalidate_missing_keys(list(_SLOT_RANGE.iter_unpack(state.packed_slot_ranges)))
        keyspace.timers.unpark_batch(b"")
        if keyspace.clock.offset_ms != state.clock_offset_ms:
            keyspace.timers.add(keyspace.execution.now_ms, CORRECTION_TIMER, b"")
        if state.key_count and state.policy_digest != self._streams.policies[DB].compute_digest():
            self._streams.reconciler.schedule_reconciliation(DB)

    def discard(self) -> None:
        """End the import. A `SlotPurger` must then delete what it has stored."""
        self._end_import(self._load_state())

    def _load_state(self) -> _ImportState:
        record = self._records.get(SLOT_IMPORT)
        if record is None:
            raise CommandError(b"ERR this shard is not importing slots")
        return _ImportState(record)

    def _end_import(self, state: _ImportState) -> None:
        database = self._keyspace.get_database(DB)
        if database.object_id == state.database_id:
            database.key_count += state.key_count
            database.expiring_count += state.expiring_count
        self._records.drop_prefix(state.prefix)
        self._records.delete(SLOT_IMPORT)


@final
class _BatchApplier:
    def __init__(self, keyspace: Keyspace, streams: StreamRegistry, state: _ImportState) -> None:
        self._keyspace = keyspace
        self._records = keyspace.records
        self._state = state
        self._objects = InertObjects(keyspace, streams)
        self._resolver = SlotResolver(keyspace, streams)
        self._tables = create_tables(keyspace, streams, self._resolver.budget)
        # The records of the ID map that this batch has used, by source ID. Empty if there is none.
        self._mappings: dict[bytes, bytes] = {}

    def apply(self, batch: TransferBatch) -> None:
        keyspace, state = self._keyspace, self._state
        # Group IDs and schedule handles are object IDs, and WATCH compares versions.
        execution = keyspace.execution
        execution.last_object_id = max(execution.last_object_id, batch.last_object_id)
        keyspace.cache.last_version = max(int(keyspace.cache.last_version), batch.last_version)
        if batch.deletion_resume_ms > max(execution.log_ms, keyspace.clock.deletion_resume_ms):
            keyspace.timers.suspend_deletion(batch.deletion_resume_ms - DELETION_DELAY_MS)
        for kind, key, value in batch.changes:
            self._apply_change(kind, key, value)
        state.key_count += self._objects.added_key_count
        state.expiring_count += self._objects.added_expiring_count
        state.policy_digest = batch.policy_digest

    def _apply_change(self, kind: int, key: bytes, value: bytes | None) -> None:
        state = self._state
        if kind == FRAGMENT:
            self._records.insert(self._get_fragment_key(state.fragment_count), value or b"")
            state.fragment_count += 1
            return
        if state.fragment_count:
            value = self._join_fragments(value or b"")
        if kind == KEY:
            if value is None:
                self._delete_object(key)
            else:
                self._put_key(key, value)
        elif kind == ROW:
            if value is None:
                self._tables[key[0]].delete_row(key[1:])
            else:
                self._tables[key[0]].put_row(key[1:], value)
        elif kind == TIMER:
            self._apply_timer(key, value)
        else:
            self._apply_data(kind, key, value)

    def _join_fragments(self, last_part: bytes) -> bytes:
        parts: list[bytes] = []
        for index in range(self._state.fragment_count):
            parts.append(self._records.get(self._get_fragment_key(index)) or b"")
            self._records.delete(self._get_fragment_key(index))
        self._state.fragment_count = 0
        return b"".join([*parts, last_part])

    def _put_key(self, source_id: bytes, record: bytes) -> None:
        mapping = self._load_mapping(source_id)
        is_new = not mapping
        if is_new:
            mapping = pack_u64(self._keyspace.execution.allocate_id())
            self._store_mapping(source_id, mapping)
        self._objects.put_key(int(read_u64_be(mapping, 0)), record, is_new)

    def _delete_object(self, source_id: bytes) -> None:
        mapping = self._load_mapping(source_id)
        if len(mapping) != _ID_BYTES:
            return
        # The mapping stays, so that the source can still cancel the object's timers.
        self._store_mapping(source_id, mapping + b"\0")
        object_id = int(read_u64_be(mapping, 0))
        key = self._resolver.find_object_key(object_id)
        assert key is not None
        self._objects.delete_object(object_id, key)
        timers, owner = self._keyspace.timers, bytes([DB]) + mapping
        if timers.get_owner_queue(FIELD_EXPIRY_TIMER, owner).get_first_key():
            timers.add(self._keyspace.execution.now_ms, FIELD_CLEANUP_TIMER, owner)

    def _apply_data(self, kind: int, key: bytes, value: bytes | None) -> None:
        mapping = self._load_mapping(key[:_ID_BYTES])
        if len(mapping) != _ID_BYTES:
            return
        prefix = self._keyspace.get_database(DB).value_data_prefix + mapping
        record_key = prefix + key[_ID_BYTES:]
        if kind != DATA:
            self._records.drop_range(
                record_key, prefix + value if value else get_prefix_end(prefix)
            )
        elif value is None:
            self._records.delete(record_key)
        else:
            self._records.put(record_key, value)

    def _apply_timer(self, key: bytes, origin: bytes | None) -> None:
        timer = decode_timer_key(key)
        if timer.kind == SCHEDULE_TIMER:
            owner = self._state.schedule_scope
        else:
            mapping = self._load_mapping(timer.payload[1:LOCAL_PAYLOAD_BYTES])
            if not mapping or (origin is not None and len(mapping) != _ID_BYTES):
                return
            owner = bytes([DB]) + mapping[:_ID_BYTES]
        payload = owner + timer.payload[LOCAL_PAYLOAD_BYTES:]
        if origin is None:
            self._keyspace.timers.cancel(timer.due_ms, timer.kind, payload)
        else:
            self._keyspace.timers.add_imported(timer.due_ms, timer.kind, payload, origin)

    def _load_mapping(self, source_id: bytes) -> bytes:
        mapping = self._mappings.get(source_id)
        if mapping is None:
            mapping = self._records.get(self._state.prefix + _OBJECT_IDS + source_id) or b""
            self._mappings[source_id] = mapping
        return mapping

    def _store_mapping(self, source_id: bytes, mapping: bytes) -> None:
        self._mappings[source_id] = mapping
        self._records.put(self._state.prefix + _OBJECT_IDS + source_id, mapping)

    def _get_fragment_key(self, index: int) -> bytes:
        return self._state.prefix + _FRAGMENTS + pack_u64(index)
