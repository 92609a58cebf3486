"""The format of the payload that a hash stores for each field.

    flags (1) | expiry (8), if the field has one | the value, or its size (8) if it is external

An external value has a record of its own. The expiry is the last log time at which the field
exists.
"""

from typing import Final

from librt.strings import read_u64_be

from tidelog_node.format_constants import MAX_INLINE_STRING_BYTES
from tidelog_node.keyspace.layout import pack_u8, pack_u64

_HAS_EXPIRY: Final = 1
_IS_EXTERNAL: Final = 2


def encode_payload(data: bytes, expires_ms: int) -> bytes:
    """`expires_ms` is 0 for no expiry."""
    if len(data) > MAX_INLINE_STRING_BYTES:
        return _encode_header(_IS_EXTERNAL, expires_ms) + pack_u64(len(data))
    return _encode_header(0, expires_ms) + data if expires_ms else b"\0" + data


def replace_expiry(payload: bytes, expires_ms: int) -> bytes:
    return _encode_header(payload[0] & _IS_EXTERNAL, expires_ms) + get_inline_data(payload)


def get_expires_ms(payload: bytes) -> int:
    return int(read_u64_be(payload, 1)) if payload[0] & _HAS_EXPIRY else 0


def get_external_size(payload: bytes) -> int:
    """Return 0 if the value is inline."""
    return int(read_u64_be(payload, len(payload) - 8)) if payload[0] & _IS_EXTERNAL else 0


def get_data_size(payload: bytes) -> int:
    return get_external_size(payload) or len(payload) - _get_header_size(payload)


def get_inline_data(payload: bytes) -> bytes:
    return payload[_get_header_size(payload) :]


def _get_header_size(payload: bytes) -> int:
    return 9 if payload[0] & _HAS_EXPIRY else 1


def _encode_header(flags: int, expires_ms: int) -> bytes:
    return pack_u8(flags | _HAS_EXPIRY) + pack_u64(expires_ms) if expires_ms else pack_u8(flags)
