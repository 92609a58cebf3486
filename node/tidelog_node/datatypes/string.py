"""The string type.

A string is inline (its data ends its key's record) or external (its data has its own record). From
cluster version 2, long strings are external, so a command on the key does not copy the data. A long
string becomes chunked once a command modifies a part of it.
"""

from collections import deque
from collections.abc import Iterator
from typing import Final, final

from librt.strings import read_u64_be
from mypy_extensions import i64

from tidelog_node.datatypes.string_chunks import StringChunks, replace_range
from tidelog_node.format_constants import (
    MAX_CONVERTED_STRING_BYTES,
    MAX_INLINE_STRING_BYTES,
    STRING_CHUNK_BYTES,
)
from tidelog_node.keyspace.key_records import Database
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.keyspace.value_types import ValueType
from tidelog_node.keyspace.values import VALUE_OVERHEAD_BYTES, Value, ValueCache
from tidelog_node.limits import MIB
from tidelog_node.protocol.replies import CommandError
from tidelog_node.storage.byte_ranges import prefetch_bytes
from tidelog_node.storage.overlay import BYTES_PER_WORK_UNIT
from tidelog_node.versions import VERSION_2

_TYPE_NAME: Final = b"string"
INLINE_TAG: Final = 0
_EXTERNAL_TAG: Final = 2
_CHUNKED_TAG: Final = 3
_MAX_CACHED_DATA_BYTES: Final = 24 * MIB
SLICE_BYTES: Final = 256 * 1024


class _DataCache:
    """A FIFO cache that bounds the loaded data of long strings."""

    def __init__(self) -> None:
        # Each string with its size when it was added.
        self._strings: deque[tuple[StringValue, int]] = deque()
        self._size_bytes = 0

    def add(self, string: "StringValue") -> None:
        self._strings.append((string, string.size))
        self._size_bytes += string.size
        while self._size_bytes > _MAX_CACHED_DATA_BYTES:
            evicted_string, size = self._strings.popleft()
            self._size_bytes -= size
            evicted_string.release_data()


@final
class StringValue(Value):
    """A string. The data of a long one is loaded on demand, and evicted separately from its key."""

    def __init__(
        self, cache: ValueCache, data_cache: _DataCache, db: int, key: bytes, object_id: int
    ) -> None:
        super().__init__(cache, db, key, object_id)
        self.size = 0
        # It is also True for a chunked string.
        self.is_external = False
        self.chunks: StringChunks | None = None
        self._data_cache = data_cache
        self._data: bytes | None = b""
        # The key of the record that ends with the data; empty if the data must stay in memory.
        self._source_key = b""

    def get_data(self) -> bytes:
        data = self._data
        if data is None:
            if self.chunks is not None:
                return b"".join(self.iterate_slices(0, self.size))
            record = self.cache.records.get(self._source_key)
            if record is None:
                raise self.cache.records.build_corruption_error(
                    f"the data of a string is missing (record key {self._source_key.hex()})"
                )
            data = self._data = record[len(record) - self.size :]
            self._data_cache.add(self)
        return data

    def read_range(self, start: int, stop: int) -> bytes:
        """Return the bytes from `start` to before `stop`, or to the end if that comes first."""
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        self.cache.preemption.add_work(1 + 4 * (stop - start) // BYTES_PER_WORK_UNIT)
        chunks = self.chunks
        return self.get_data()[start:stop] if chunks is None else chunks.read_range(start, stop)

    def iterate_slices(self, start: int, stop: int) -> Iterator[bytes]:
        """Like `read_range`, in parts of `SLICE_BYTES`."""
        for offset in range(start, min(stop, self.size), SLICE_BYTES):
            yield self.read_range(offset, min(offset + SLICE_BYTES, stop))

    def set_data(self, data: bytes) -> None:
        """Keep `data` in memory until `set_source` names a record that contains it."""
        self._data = data
        self.size = len(data)
        self._source_key = b""

    def set_source(self, record_key: bytes) -> None:
        if self.size > MAX_INLINE_STRING_BYTES:
            self._source_key = record_key
            if self._data is not None:
                self._data_cache.add(self)

    def attach_record(self, record_key: bytes, size: int) -> None:
        """Make this an external string whose `size` bytes are stored under `record_key`."""
        self.is_external = True
        self.size = size
        self._data = None
        self._source_key = record_key

    def attach_chunks(self, chunks: StringChunks, size: int) -> None:
        self.attach_record(b"", size)
        self.chunks = chunks

    def release_data(self) -> None:
        if self._source_key:
            self._data = None

    def mark_dirty(self) -> None:
        if self.size > MAX_INLINE_STRING_BYTES and not self.is_dirty and not self.is_external:
            # The key's record is about to be replaced, so the data must stay in memory.
            self.set_data(self.get_data())
            self.cache.dirty_bytes += self.size
        super().mark_dirty()

    def prefetch(self) -> i64:
        data = self._data
        return super().prefetch() + (i64(0) if data is None else prefetch_bytes(data))

    def get_type_tag(self) -> int:
        if self.chunks is not None:
            return _CHUNKED_TAG
        return _EXTERNAL_TAG if self.is_external else INLINE_TAG

    def get_type_name(self) -> bytes:
        return _TYPE_NAME

    def get_size_bytes(self) -> int:
        return self.size

    def save(self) -> bytes:
        return pack_u64(self.size) if self.is_external else self.get_data()

    def handle_saved(self, record_key: bytes) -> None:
        if not self.is_external:
            self.set_source(record_key)

    def estimate_cached_bytes(self) -> i64:
        # `_DataCache` accounts for long data.
        data_bytes = self.size if self.size <= MAX_INLINE_STRING_BYTES else 0
        return VALUE_OVERHEAD_BYTES + len(self.key) + data_bytes


@final
class StringType(ValueType):
    """Decodes strings, and chooses between inline and external storage."""

    def __init__(self, keyspace: Keyspace) -> None:
        super().__init__(_TYPE_NAME, [INLINE_TAG, _EXTERNAL_TAG, _CHUNKED_TAG])
        self._keyspace = keyspace
        self._data_cache = _DataCache()
        # The index of the last log entry that converted inline strings, and their total size.
        self._conversion_index = 0
        self._converted_bytes = 0

    def decode(
        self, database: Database, key: bytes, object_id: int, tag: int, payload: bytes
    ) -> Value:
        string = StringValue(self._keyspace.cache, self._data_cache, database.index, key, object_id)
        if tag == _EXTERNAL_TAG:
            string.attach_record(_get_data_key(database, object_id), int(read_u64_be(payload, 0)))
        elif tag == _CHUNKED_TAG:
            string.attach_chunks(self._open_chunks(string), int(read_u64_be(payload, 0)))
        else:
            string.set_data(payload)
            if len(payload) > MAX_INLINE_STRING_BYTES:
                string.set_source(database.get_record_key(key))
        return string

    def set_string(self, db: int, key: bytes, data: bytes, keep_expiry: bool) -> StringValue:
        keyspace = self._keyspace
        old_value = keyspace.get(db, key)
        expires_ms = old_value.expires_ms if old_value is not None and keep_expiry else 0
        # Dropped chunks must never be accessed again, so their replacement gets a new object ID.
        if isinstance(old_value, StringValue) and old_value.chunks is None:
            string = old_value
            self._store_data(string, data)
            string.mark_modified()
        else:
            object_id = keyspace.execution.allocate_id()
            string = StringValue(keyspace.cache, self._data_cache, db, key, object_id)
            self._store_data(string, data)
            keyspace.insert(string)
        if string.expires_ms != expires_ms:
            keyspace.set_expiry(string, expires_ms)
        return string

    def write_parts(self, db: int, key: bytes, parts: list[tuple[int, bytes]]) -> StringValue:
        """Write each (offset, data) to the string at `key`. It is created, and grows with zeros."""
        string = self._keyspace.get_typed(db, key, StringValue)
        if _compute_size(string, parts) > MAX_INLINE_STRING_BYTES:
            self._charge_parts(string, parts)
        return self._apply_parts(db, key, string, parts)

    def create_from_parts(self, db: int, key: bytes, parts: list[tuple[int, bytes]]) -> StringValue:
        """Like `write_parts`, but replace any value. The caller has charged the copy budget."""
        return self._apply_parts(db, key, None, parts)

    def _apply_parts(
        self, db: int, key: bytes, string: StringValue | None, parts: list[tuple[int, bytes]]
    ) -> StringValue:
        size = _compute_size(string, parts)
        if size <= MAX_INLINE_STRING_BYTES:
            data = b"" if string is None else string.get_data()
            for offset, part in parts:
                data = replace_range(data, offset, part)
            return self.set_string(db, key, data, keep_expiry=string is not None)
        if string is None:
            string = self.set_string(db, key, b"", keep_expiry=False)
        chunks = self._convert_to_chunks(string)
        for offset, part in parts:
            chunks.write_range(offset, part)
        string.size = size
        string.mark_modified()
        return string

    def _convert_to_chunks(self, string: StringValue) -> StringChunks:
        chunks = string.chunks
        if chunks is None:
            chunks = self._open_chunks(string)
            chunks.write_range(0, string.get_data())
            self.handle_delete(string)
            string.attach_chunks(chunks, string.size)
        return chunks

    def prepare_rewrite(self, value: Value) -> None:
        """Make a long inline string of cluster version 1 external, so it is copied only once."""
        assert isinstance(value, StringValue)
        if value.is_external or not self._should_be_external(value.size):
            return
        index = self._keyspace.execution.index
        if self._conversion_index != index:
            self._conversion_index = index
            self._converted_bytes = 0
        if self._converted_bytes >= MAX_CONVERTED_STRING_BYTES:
            raise CommandError(
                b"TRYAGAIN the commands just before this one converted %d bytes of strings "
                b"from cluster version 1; this command was not executed" % self._converted_bytes
            )
        self._converted_bytes += value.size
        self._store_data(value, value.get_data())

    def handle_delete(self, value: Value) -> None:
        assert isinstance(value, StringValue)
        if value.chunks is not None:
            value.chunks.drop()
        elif value.is_external:
            database = self._keyspace.get_database(value.db)
            self._keyspace.records.delete(_get_data_key(database, value.object_id))

    def _open_chunks(self, string: StringValue) -> StringChunks:
        database = self._keyspace.get_database(string.db)
        return StringChunks(self._keyspace.records, database.get_value_prefix(string.object_id))

    def _charge_parts(self, string: StringValue | None, parts: list[tuple[int, bytes]]) -> None:
        budget = self._keyspace.copy_budget
        chunks = None if string is None else string.chunks
        if chunks is None:
            budget.charge((0 if string is None else string.size) + len(parts) * STRING_CHUNK_BYTES)
            return
        record_keys: list[bytes] = []
        for offset, part in parts:
            self._keyspace.preemption.add_work()
            record_keys += chunks.list_record_keys(offset, offset + len(part))
        budget.charge_records(record_keys, STRING_CHUNK_BYTES)

    def _should_be_external(self, size: int) -> bool:
        return (
            size > MAX_INLINE_STRING_BYTES and self._keyspace.execution.cluster_version >= VERSION_2
        )

    def _store_data(self, string: StringValue, data: bytes) -> None:
        keyspace = self._keyspace
        is_external = self._should_be_external(len(data))
        if not is_external:
            old_size = 0 if string.is_external else string.size
            keyspace.cache.dirty_bytes += max(len(data) - old_size, 0)
        string.set_data(data)
        if is_external or string.is_external:
            data_key = _get_data_key(keyspace.get_database(string.db), string.object_id)
            if is_external:
                keyspace.records.put(data_key, data)
                string.set_source(data_key)
            else:
                keyspace.records.delete(data_key)
        string.is_external = is_external


def set_string(
    keyspace: Keyspace, db: int, key: bytes, data: bytes, keep_expiry: bool = False
) -> StringValue:
    """Store `data` under `key`, replacing a value of any type."""
    return get_string_type(keyspace).set_string(db, key, data, keep_expiry)


def get_string_type(keyspace: Keyspace) -> StringType:
    string_type = keyspace.types.get_by_tag(INLINE_TAG)
    assert isinstance(string_type, StringType)
    return string_type


def _compute_size(string: StringValue | None, parts: list[tuple[int, bytes]]) -> int:
    size = 0 if string is None else string.size
    for offset, part in parts:
        size = max(size, offset + len(part))
    return size


def _get_data_key(database: Database, object_id: int) -> bytes:
    """Return the key of the record that holds an external string's data."""
    return database.get_value_prefix(object_id) + b"s"
