"""The storage of a long string that is modified in parts, such as a bitmap.

Each chunk is a record, without its trailing zeros. A chunk of only zeros has no record.
"""

from typing import Final, final

from librt.strings import read_u64_be

from tidelog_node.format_constants import STRING_CHUNK_BYTES
from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.storage.overlay import Overlay

_SCAN_BATCH_SIZE: Final = 1024


@final
class StringChunks:
    """The chunks of one string. All bytes that were never written read as zero."""

    def __init__(self, records: Overlay, value_prefix: bytes) -> None:
        self._records = records
        self._prefix = value_prefix + b"c"

    def read_range(self, start: int, stop: int) -> bytes:
        first_index, stop_index = _get_index_range(start, stop)
        base = first_index * STRING_CHUNK_BYTES
        if stop_index - first_index == 1:
            chunk = self._records.get(self._get_key(first_index)) or b""
            return chunk.ljust(STRING_CHUNK_BYTES, b"\0")[start - base : stop - base]
        buffer = bytearray(stop_index * STRING_CHUNK_BYTES - base)
        start_key, stop_key = self._get_key(first_index), self._get_key(stop_index)
        while rows := self._records.scan(start_key, stop_key, _SCAN_BATCH_SIZE):
            for key, chunk in rows:
                offset = int(read_u64_be(key, len(self._prefix))) * STRING_CHUNK_BYTES - base
                buffer[offset : offset + len(chunk)] = chunk
            start_key = rows[-1][0] + b"\0"
        return bytes(memoryview(buffer)[start - base : stop - base])

    def write_range(self, start: int, data: bytes) -> None:
        stop = start + len(data)
        first_index, stop_index = _get_index_range(start, stop)
        for index in range(first_index, stop_index):
            base, key = index * STRING_CHUNK_BYTES, self._get_key(index)
            old_chunk = self._records.get(key) or b""
            part = data[max(base - start, 0) : base + STRING_CHUNK_BYTES - start]
            chunk = replace_range(old_chunk, max(start - base, 0), part).rstrip(b"\0")
            if chunk:
                self._records.put(key, chunk)
            elif old_chunk:
                self._records.delete(key)

    def list_record_keys(self, start: int, stop: int) -> list[bytes]:
        first_index, stop_index = _get_index_range(start, stop)
        return [self._get_key(index) for index in range(first_index, stop_index)]

    def drop(self) -> None:
        self._records.drop_prefix(self._prefix)

    def _get_key(self, index: int) -> bytes:
        return self._prefix + pack_u64(index)


def replace_range(data: bytes, start: int, part: bytes) -> bytes:
    """Return `data` with `part` written at `start`, after zeros if `data` is shorter."""
    return data[:start].ljust(start, b"\0") + part + data[start + len(part) :]


def _get_index_range(start: int, stop: int) -> tuple[int, int]:
    return start // STRING_CHUNK_BYTES, -(-stop // STRING_CHUNK_BYTES)
