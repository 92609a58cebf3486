"""Concatenates small fields and large buffers, and copies each large buffer only once."""

from typing import Final, TypeAlias, final

from librt.strings import BytesWriter
from mypy_extensions import i64

Chunk: TypeAlias = bytes | memoryview

# Copying a smaller buffer costs less than keeping a reference to it.
_MIN_REFERENCED_BYTES: Final = 4096


@final
class GatherWriter:
    """A `BytesWriter` would copy a large buffer on writing, on growing and in `getvalue`."""

    def __init__(self) -> None:
        # The end of the content. Small fields are written to it directly.
        self.buffer = BytesWriter()
        self._chunks: list[Chunk] = []
        self._chunk_bytes: i64 = 0

    def get_size_bytes(self) -> i64:
        return self._chunk_bytes + len(self.buffer)

    def write(self, data: bytes) -> None:
        if len(data) < _MIN_REFERENCED_BYTES:
            self.buffer.write(data)
        else:
            self._add_chunk(data, len(data))

    def write_slice(self, data: bytes, start: i64, end: i64) -> None:
        """Write `data[start:end]`. This may keep all of `data` in memory until `clear`."""
        if end - start < _MIN_REFERENCED_BYTES:
            self.buffer.write(data[start:end])
        else:
            self._add_chunk(memoryview(data)[start:end], end - start)

    def join(self, prefix: bytes = b"") -> bytes:
        """Return `prefix` and the content."""
        if self._chunks:
            return b"".join([prefix, *self._chunks, self.buffer.getvalue()])
        return prefix + self.buffer.getvalue() if prefix else self.buffer.getvalue()

    def clear(self) -> None:
        self.buffer.truncate(0)
        if self._chunks:
            self._chunks = []
            self._chunk_bytes = 0

    def _add_chunk(self, chunk: Chunk, size_bytes: i64) -> None:
        self._chunk_bytes += len(self.buffer) + size_bytes
        if len(self.buffer):
            self._chunks.append(self.buffer.getvalue())
            self.buffer.truncate(0)
        self._chunks.append(chunk)
