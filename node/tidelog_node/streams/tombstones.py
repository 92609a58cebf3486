"""The positions of a stream's deleted entries, as bitmaps."""

from typing import Final

from librt.strings import read_u64_be
from mypy_extensions import i64

from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.storage.overlay import Overlay

_CHUNK_SHIFT: Final = 12
_CHUNK_BITS: Final = 4096
_FULL_CHUNK: Final = (1 << _CHUNK_BITS) - 1


class TombstoneBitmap:
    """A sparse bitmap of deleted positions, in chunks of 4096 bits that are stored separately.

    A span includes `start` and excludes `stop`. A full chunk is stored as an empty record.
    """

    def __init__(self, chunks: dict[int, int]) -> None:
        # A set bit is a deleted entry. Chunks without a set bit are omitted.
        self._chunks = chunks
        self._dirty_chunks: set[int] = set()
        self._copy: TombstoneBitmap | None = None

    @staticmethod
    def load(records: Overlay, prefix: bytes) -> "TombstoneBitmap":
        chunks: dict[int, int] = {}
        for key, bits in records.scan_prefix(prefix):
            chunks[int(read_u64_be(key, len(prefix)))] = (
                int.from_bytes(bits, "little") if bits else _FULL_CHUNK
            )
        return TombstoneBitmap(chunks)

    def save(self, records: Overlay, prefix: bytes) -> None:
        for chunk in self._dirty_chunks:
            bits = self._chunks.get(chunk, 0)
            key = prefix + pack_u64(chunk)
            if bits == 0:
                records.delete(key)
            else:
                size_bytes = 0 if bits == _FULL_CHUNK else (bits.bit_length() + 7) // 8
                records.put(key, bits.to_bytes(size_bytes, "little") if size_bytes else b"")
        self._dirty_chunks.clear()

    def copy(self) -> "TombstoneBitmap":
        """Return a read-only copy, which all callers share until the next change."""
        if self._copy is None:
            self._copy = TombstoneBitmap(self._chunks.copy())
        return self._copy

    def estimate_work(self, start: i64, stop: i64) -> i64:
        """Return the work units of one pass over the span."""
        return (stop - start) >> _CHUNK_SHIFT if self._chunks else i64(0)

    def get_memory_bytes(self) -> int:
        return len(self._chunks) * _CHUNK_BITS // 8

    def is_deleted(self, position: i64) -> bool:
        if not self._chunks:
            return False
        bits = self._chunks.get(position >> _CHUNK_SHIFT, 0)
        return bool(bits >> int(position & (_CHUNK_BITS - 1)) & 1)

    def add(self, start: i64, stop: i64) -> None:
        for chunk in range(start >> _CHUNK_SHIFT, (stop + _CHUNK_BITS - 1) >> _CHUNK_SHIFT):
            self._set_chunk(chunk, self._chunks.get(chunk, 0) | _get_span_mask(chunk, start, stop))

    def clear(self, start: i64, stop: i64) -> None:
        for chunk in range(start >> _CHUNK_SHIFT, (stop + _CHUNK_BITS - 1) >> _CHUNK_SHIFT):
            if chunk in self._chunks:
                self._set_chunk(chunk, self._chunks[chunk] & ~_get_span_mask(chunk, start, stop))

    def count_live(self, start: i64, stop: i64) -> i64:
        live_count = stop - start
        if self._chunks:
            for chunk in range(start >> _CHUNK_SHIFT, (stop + _CHUNK_BITS - 1) >> _CHUNK_SHIFT):
                if chunk in self._chunks:
                    live_count -= (
                        self._chunks[chunk] & _get_span_mask(chunk, start, stop)
                    ).bit_count()
        return live_count

    def find_next_live(self, start: i64, stop: i64) -> i64:
        """Return the first live position of the span; `stop` if there is none."""
        return self._find_next(start, stop, False) if self._chunks else start

    def find_next_deleted(self, start: i64, stop: i64) -> i64:
        return self._find_next(start, stop, True) if self._chunks else stop

    def find_previous_live(self, start: i64, stop: i64) -> i64:
        """Return the last live position of the span; `start - 1` if there is none."""
        return (self._find_previous(start, stop, False) if self._chunks else stop) - 1

    def find_previous_deleted(self, start: i64, stop: i64) -> i64:
        return (self._find_previous(start, stop, True) if self._chunks else start) - 1

    def get_live_spans(self, start: i64, stop: i64) -> list[tuple[i64, i64]]:
        """Return the maximal spans of live entries between `start` and `stop`."""
        spans: list[tuple[i64, i64]] = []
        while (span_start := self.find_next_live(start, stop)) < stop:
            start = self.find_next_deleted(span_start, stop)
            spans.append((span_start, start))
        return spans

    def skip_forward(self, start: i64, stop: i64, count: i64) -> i64:
        """Return the position after `count` live entries from `start`, but at most `stop`."""
        while count > 0 and start < stop:
            start = self.find_next_live(start, stop)
            boundary = start + min(count, stop - start)
            count -= self.count_live(start, boundary)
            start = boundary
        return start

    def skip_backward(self, start: i64, stop: i64, count: i64) -> i64:
        """Return the position of the `count`th live entry before `stop`, but at least `start`."""
        while count > 0 and start < stop:
            stop = self.find_previous_live(start, stop) + 1
            boundary = stop - min(count, stop - start)
            count -= self.count_live(boundary, stop)
            stop = boundary
        return stop

    def _get_bits(self, chunk: i64, is_deleted: bool) -> int:
        bits = self._chunks.get(chunk, 0)
        if is_deleted:
            return bits
        return bits ^ _FULL_CHUNK

    def _find_next(self, start: i64, stop: i64, is_deleted: bool) -> i64:
        """Return the first position whose bit equals `is_deleted`; `stop` if there is none."""
        while start < stop:
            bits = self._get_bits(start >> _CHUNK_SHIFT, is_deleted) >> int(
                start & (_CHUNK_BITS - 1)
            )
            if bits:
                return min(stop, start + i64((bits & -bits).bit_length()) - 1)
            start = (start | (_CHUNK_BITS - 1)) + 1
        return stop

    def _find_previous(self, start: i64, stop: i64, is_deleted: bool) -> i64:
        """Return 1 + the last position whose bit equals `is_deleted`; `start` if there is none."""
        while start < stop:
            chunk = (stop - 1) >> _CHUNK_SHIFT
            bits = self._get_bits(chunk, is_deleted) & _get_span_mask(chunk, start, stop)
            stop = chunk << _CHUNK_SHIFT
            if bits:
                return stop + i64(bits.bit_length())
        return start

    def _set_chunk(self, chunk: int, bits: int) -> None:
        self._dirty_chunks.add(chunk)
        self._copy = None
        if bits == 0:
            self._chunks.pop(chunk, None)
        else:
            self._chunks[chunk] = _FULL_CHUNK if bits == _FULL_CHUNK else bits


def _get_span_mask(chunk: i64, start: i64, stop: i64) -> int:
    """Return a mask of the bits of `chunk` that lie in the span."""
    low = int(max(start - (chunk << _CHUNK_SHIFT), 0))
    high = int(min(stop - (chunk << _CHUNK_SHIFT), _CHUNK_BITS))
    return _FULL_CHUNK if high - low == _CHUNK_BITS else (1 << high) - (1 << low)
