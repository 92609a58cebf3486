"""The stored form of values.

    value or zstd frame | is compressed (1) | hash of the key (4) | checksum (8)

The checksum covers the key, the content and the flag. The separate hash of the key lets a search
verify a key without reading its value, which may be large.

A function that takes `data` and `end` reads the trailer that ends at that offset, without a copy.
"""

from typing import Final

from librt.strings import (
    BytesWriter,
    read_u32_le,
    read_u64_le,
    write_u32_le,
    write_u64_le,
)
from mypy_extensions import i64, u32, u64

from tidelog_node.hashing import compute_xxh3

TRAILER_BYTES: Final = 13

# The distances of fields from the trailer's end.
_KEY_HASH_DISTANCE: Final = 12
_CHECKSUM_DISTANCE: Final = 8
_KEY_HASH_MASK: Final = 0xFFFF_FFFF
# Copying a smaller value costs less than creating a `memoryview` of it.
_MIN_VIEWED_BYTES: Final = 4096


def describe_invalid_record(key: bytes) -> str:
    return f"the checksum of the record with key {key.hex()} does not match"


def append_trailer(key: bytes, content: bytes, is_compressed: bool) -> bytes:
    key_hash = compute_xxh3(key)
    trailer = BytesWriter()
    trailer.append(1 if is_compressed else 0)
    write_u32_le(trailer, u32(key_hash & _KEY_HASH_MASK))
    write_u64_le(trailer, compute_xxh3(content, key_hash ^ u64(is_compressed)))
    return content + trailer.getvalue()


def get_compression_flag(data: bytes, end: i64) -> u64:
    return u64(data[end - TRAILER_BYTES])


def get_checksum(data: bytes, end: i64) -> u64:
    return read_u64_le(data, end - _CHECKSUM_DISTANCE)


def matches_key(key: bytes, data: bytes, end: i64) -> bool:
    """Return whether the trailer has the hash of `key`."""
    return _has_key_hash(data, end, compute_xxh3(key))


def matches_record(key: bytes, content: bytes | memoryview, data: bytes, end: i64) -> bool:
    """Return whether the trailer has the hash of `key`, and the checksum of `key` and `content`."""
    key_hash = compute_xxh3(key)
    checksum = compute_xxh3(content, key_hash ^ get_compression_flag(data, end))
    return _has_key_hash(data, end, key_hash) and get_checksum(data, end) == checksum


def has_valid_checksum(key: bytes, stored: bytes) -> bool:
    end: i64 = len(stored)
    if end < TRAILER_BYTES:
        return False
    content_bytes = end - TRAILER_BYTES
    if end < _MIN_VIEWED_BYTES:
        return matches_record(key, stored[:content_bytes], stored, end)
    return matches_record(key, memoryview(stored)[:content_bytes], stored, end)


def _has_key_hash(data: bytes, end: i64, key_hash: u64) -> bool:
    return u64(read_u32_le(data, end - _KEY_HASH_DISTANCE)) == key_hash & _KEY_HASH_MASK
