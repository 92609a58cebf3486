"""A small map in one byte string, which is its form both in memory and on disk.

    element:  member size (2) | payload size (2) | member | payload

Elements are in insertion order, and a lookup scans them. Loading or saving a map is a copy, and it
takes a fraction of a dictionary's memory.
"""

from typing import Final

from librt.strings import BytesWriter, read_u16_le, write_u16_le
from mypy_extensions import i64, u16

from tidelog_node.datatypes.element_table import Element
from tidelog_node.storage.byte_ranges import is_range_equal

_HEADER_BYTES: Final = 4


def find_payload(data: bytes, member: bytes) -> bytes | None:
    offset = _find_element(data, member)
    if offset < 0:
        return None
    return data[offset + _HEADER_BYTES + len(member) : _get_element_end(data, offset)]


def append_element(data: bytes, member: bytes, payload: bytes) -> bytes:
    """`member` must be missing."""
    writer = BytesWriter()
    _write_element(writer, member, payload)
    return data + writer.getvalue()


def replace_element(data: bytes, member: bytes, payload: bytes | None) -> bytes:
    """`member` must exist. A `payload` of None removes it."""
    offset = _find_element(data, member)
    writer = BytesWriter()
    if payload is not None:
        _write_element(writer, member, payload)
    return data[:offset] + writer.getvalue() + data[_get_element_end(data, offset) :]


def pack_elements(elements: list[Element]) -> bytes:
    writer = BytesWriter()
    for member, payload in elements:
        _write_element(writer, member, payload)
    return writer.getvalue()


def unpack_elements(data: bytes) -> list[Element]:
    elements: list[Element] = []
    offset: i64 = 0
    while offset < len(data):
        payload_offset = offset + _HEADER_BYTES + i64(read_u16_le(data, offset))
        end = _get_element_end(data, offset)
        elements.append((data[offset + _HEADER_BYTES : payload_offset], data[payload_offset:end]))
        offset = end
    return elements


def unpack_members(data: bytes) -> list[bytes]:
    members: list[bytes] = []
    offset: i64 = 0
    while offset < len(data):
        start = offset + _HEADER_BYTES
        members.append(data[start : start + i64(read_u16_le(data, offset))])
        offset = _get_element_end(data, offset)
    return members


def _find_element(data: bytes, member: bytes) -> i64:
    """Return the offset of the element of `member`, or -1."""
    member_bytes: i64 = len(member)
    offset: i64 = 0
    while offset < len(data):
        start = offset + _HEADER_BYTES
        if i64(read_u16_le(data, offset)) == member_bytes and is_range_equal(data, start, member):
            return offset
        offset = _get_element_end(data, offset)
    return -1


def _get_element_end(data: bytes, offset: i64) -> i64:
    size_bytes = i64(read_u16_le(data, offset)) + i64(read_u16_le(data, offset + 2))
    return offset + _HEADER_BYTES + size_bytes


def _write_element(writer: BytesWriter, member: bytes, payload: bytes) -> None:
    write_u16_le(writer, u16(len(member)))
    write_u16_le(writer, u16(len(payload)))
    writer.write(member)
    writer.write(payload)
