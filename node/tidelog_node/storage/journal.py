"""The journal: changes that a checkpoint has committed, but has yet to merge into the records.

It is a sequence of chunks under `JOURNAL_PREFIX`. Each holds whole changes:

    length of the key (2) | length of the value plus one, or 0 for a deletion (4) | key | value
"""

from collections.abc import Iterator
from typing import Final

from librt.strings import BytesWriter, read_u16_le, read_u32_le, write_u16_le, write_u32_le
from mypy_extensions import i64, u16, u32

from tidelog_node.storage.change_batches import KeyRange
from tidelog_node.storage.overlay import CLUSTER_VERSION_KEY, SHARD_KEY, Overlay

# A digest excludes keys that start with a zero byte.
JOURNAL_PREFIX: Final = b"\0journal"
# A backup reads these records without loading the journal, so it never holds them.
UNJOURNALED_KEYS: Final = (CLUSTER_VERSION_KEY, SHARD_KEY)

_HEADER_BYTES: Final = 6
# A chunk fits one page, because LMDB would grow the file if it found no adjacent free pages.
_MAX_CHUNK_BYTES: Final = 4064
# A larger value costs more to write twice than the leaf that it changes.
_MAX_VALUE_BYTES: Final = 8192


def split_for_journal(key_ranges: list[KeyRange]) -> tuple[KeyRange, list[KeyRange]]:
    """Return the changes that must be merged at once, and the ranges of all others."""
    direct_range = KeyRange()
    journal_ranges: list[KeyRange] = []
    for key_range in key_ranges:
        journal_range = KeyRange()
        journal_ranges.append(journal_range)
        for index, key in enumerate(key_range.keys):
            value = key_range.values[index]
            is_direct = key in UNJOURNALED_KEYS or len(value or b"") > _MAX_VALUE_BYTES
            (direct_range if is_direct else journal_range).add_change(key, value)
    return direct_range, journal_ranges


def encode_journal(key_ranges: list[KeyRange]) -> Iterator[tuple[bytes, bytes]]:
    """Yield the key and the value of each chunk."""
    writer = BytesWriter()
    chunk_count = 0
    for key_range in key_ranges:
        for index, key in enumerate(key_range.keys):
            value = key_range.values[index]
            data = value or b""
            if 0 < len(writer) > _MAX_CHUNK_BYTES - _HEADER_BYTES - len(key) - len(data):
                yield _get_chunk_key(chunk_count), writer.getvalue()
                writer.truncate(0)
                chunk_count += 1
            write_u16_le(writer, u16(len(key)))
            write_u32_le(writer, u32(0 if value is None else len(data) + 1))
            writer.write(key)
            writer.write(data)
    if len(writer):
        yield _get_chunk_key(chunk_count), writer.getvalue()


def load_journal(records: Overlay) -> bool:
    """Copy the journal of the parent of `records` into it. Return False if there is none."""
    chunks = records.parent.scan_prefix(JOURNAL_PREFIX)
    for _, chunk in chunks:
        offset: i64 = 0
        while offset < len(chunk):
            value_start = offset + _HEADER_BYTES + i64(read_u16_le(chunk, offset))
            key = chunk[offset + _HEADER_BYTES : value_start]
            value_bytes = i64(read_u32_le(chunk, offset + 2)) - 1
            offset = value_start + max(value_bytes, 0)
            if value_bytes < 0:
                records.delete(key)
            else:
                records.put(key, chunk[value_start:offset])
    return bool(chunks)


def _get_chunk_key(index: int) -> bytes:
    return JOURNAL_PREFIX + index.to_bytes(4, "big")
