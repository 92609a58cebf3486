"""The format of the records that describe keys.

    KEYS database-ID key          ->  header, key, any postponement, the value's payload
    ID_INDEX database-ID number   ->  whether SCAN lists the key here, key

`number` is a value's object ID or its scan position, which are usually equal.
"""

from hashlib import sha256
from typing import Final, final

from librt.strings import BytesWriter, read_u32_le, read_u64_le, write_u32_le, write_u64_le
from mypy_extensions import i64, u32, u64

from tidelog_node.keyspace.layout import ID_INDEX, KEYS, VALUE_DATA, pack_u64
from tidelog_node.keyspace.log_clock import LogClock
from tidelog_node.keyspace.postponement import (
    POSTPONEMENT_BYTES,
    encode_postponement,
    get_postponed_origin,
    get_timer_due_ms,
)
from tidelog_node.keyspace.value_hints import ValueHints
from tidelog_node.keyspace.values import Value

# A record key contains this many bytes of a key, followed by a hash if the key is longer.
MAX_LITERAL_KEY_BYTES: Final = 200
# Type tag (1), object ID, scan position, version, expiry and key length (4), little-endian.
KEY_HEADER_BYTES: Final = 37
_OBJECT_ID_OFFSET: Final = 1
_SCAN_POSITION_OFFSET: Final = 9
_VERSION_OFFSET: Final = 17
_EXPIRY_OFFSET: Final = 25
_KEY_SIZE_OFFSET: Final = 33
# From cluster version 2 on, the two highest bits of the key length are flags.
_IMPORT_MARKER_FLAG: Final = 0x8000_0000
_POSTPONEMENT_FLAG: Final = 0x4000_0000
_KEY_SIZE_MASK: Final = 0x3FFF_FFFF
# The first byte of a record in the ID index.
LISTED: Final = b"\1"
UNLISTED: Final = b"\0"


@final
class Database:
    """The record prefixes, counters and cached values of one database."""

    def __init__(self, index: int, object_id: int) -> None:
        self.index = index
        # Part of every record key. A flush allocates a new one, so it takes constant time.
        self.object_id = object_id
        self.key_prefix = KEYS + pack_u64(object_id)
        self.id_index_prefix = ID_INDEX + pack_u64(object_id)
        self.value_data_prefix = VALUE_DATA + pack_u64(object_id)
        self.key_count = 0
        self.expiring_count = 0
        self.cached_values: dict[bytes, Value] = {}
        self.hints = ValueHints()
        # The last key that a lookup missed. Creating that key next needs no second disk search.
        self.missing_key: bytes | None = None
        # False saves each DEL the lookup of an import's tombstone. None until the first DEL.
        self.may_have_tombstones: bool | None = None

    def get_record_key(self, key: bytes) -> bytes:
        if len(key) <= MAX_LITERAL_KEY_BYTES:
            return self.key_prefix + key
        return self.key_prefix + key[:MAX_LITERAL_KEY_BYTES] + sha256(key).digest()

    def get_id_index_key(self, number: int) -> bytes:
        return self.id_index_prefix + pack_u64(number)

    def get_value_prefix(self, object_id: int) -> bytes:
        """Return the prefix of the records that the value with `object_id` owns."""
        return self.value_data_prefix + pack_u64(object_id)


def get_record_object_id(record: bytes) -> int:
    return int(read_u64_le(record, _OBJECT_ID_OFFSET))


def get_record_expires_ms(record: bytes) -> int:
    return int(read_u64_le(record, _EXPIRY_OFFSET))


def get_record_name(record: bytes) -> bytes:
    """Return the key that a KEYS record describes."""
    return record[KEY_HEADER_BYTES : _get_name_end(record)]


def get_record_payload(record: bytes) -> bytes:
    return record[_get_payload_offset(record) :]


def restore_key_header(value: Value, record: bytes) -> None:
    """Set the fields of `value` that its constructor does not take."""
    value.scan_position = int(read_u64_le(record, _SCAN_POSITION_OFFSET))
    value.version = i64(read_u64_le(record, _VERSION_OFFSET))
    value.expires_ms = get_record_expires_ms(record)
    value.has_import_marker = _has_flag(record, _IMPORT_MARKER_FLAG)
    if _has_flag(record, _POSTPONEMENT_FLAG):
        value.postponement = record[_get_name_end(record) : _get_payload_offset(record)]


def replace_record_object_id(record: bytes, object_id: int) -> bytes:
    """Return a KEYS record with `object_id` as both its object ID and its scan position."""
    return (
        record[:_OBJECT_ID_OFFSET] + object_id.to_bytes(8, "little") * 2 + record[_VERSION_OFFSET:]
    )


def rebase_record_postponement(record: bytes, clock: LogClock) -> bytes:
    """Return another shard's KEYS record, with the origin of any postponement on `clock`."""
    if not _has_flag(record, _POSTPONEMENT_FLAG):
        return record
    start, stop = _get_name_end(record), _get_payload_offset(record)
    postponement = record[start:stop]
    origin = clock.rebase_origin(get_postponed_origin(postponement), 0)
    postponement = encode_postponement(get_timer_due_ms(postponement), origin)
    return record[:start] + postponement + record[stop:]


def encode_key_header(value: Value) -> bytes:
    """Return the part of a key's record that precedes the value's payload."""
    writer = BytesWriter()
    writer.append(value.get_type_tag())
    write_u64_le(writer, u64(value.object_id))
    write_u64_le(writer, u64(value.scan_position))
    write_u64_le(writer, u64(value.version))
    write_u64_le(writer, u64(value.expires_ms))
    flags: i64 = _IMPORT_MARKER_FLAG if value.has_import_marker else 0
    if len(value.postponement):
        flags |= _POSTPONEMENT_FLAG
    write_u32_le(writer, u32(len(value.key) | flags))
    writer.write(value.key)
    writer.write(value.postponement)
    return writer.getvalue()


def _has_flag(record: bytes, flag: i64) -> bool:
    return i64(read_u32_le(record, _KEY_SIZE_OFFSET)) & flag != 0


def _get_name_end(record: bytes) -> i64:
    return KEY_HEADER_BYTES + (i64(read_u32_le(record, _KEY_SIZE_OFFSET)) & _KEY_SIZE_MASK)


def _get_payload_offset(record: bytes) -> i64:
    name_end = _get_name_end(record)
    return name_end + POSTPONEMENT_BYTES if _has_flag(record, _POSTPONEMENT_FLAG) else name_end
