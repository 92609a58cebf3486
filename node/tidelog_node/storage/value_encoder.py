"""Compresses values and appends the trailer that `value_format.py` describes."""

from typing import Final

import zstandard

from tidelog_node.storage.value_format import append_trailer

_COMPRESSION_LEVEL: Final = 1
MIN_COMPRESSED_BYTES: Final = 1800
# A smaller saving is not worth the time to compress now and to decompress on every read.
_MAX_COMPRESSION_RATIO: Final = 0.7
_SAMPLE_COUNT: Final = 4
_SAMPLE_BYTES: Final = 512


def encode_values(records: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Return `records` with each value in its stored form.

    A sample of each large value is compressed first, so incompressible data costs little time.
    Compressing in two batches releases and reacquires the GIL twice, not once for each value.
    """
    large_records = [record for record in records if len(record[1]) >= MIN_COMPRESSED_BYTES]
    samples = _compress_values([_sample_value(value) for _, value in large_records])
    candidates = [
        record for record, sample in zip(large_records, samples, strict=True) if sample is not None
    ]
    frames = _compress_values([value for _, value in candidates])
    frames_by_key = {key: frame for (key, _), frame in zip(candidates, frames, strict=True)}
    encoded_records = []
    for key, value in records:
        frame = frames_by_key.get(key)
        content = value if frame is None else frame
        encoded_records.append((key, append_trailer(key, content, frame is not None)))
    return encoded_records


def _sample_value(value: bytes) -> bytes:
    step = max(len(value) // _SAMPLE_COUNT, _SAMPLE_BYTES)
    offsets = range(0, _SAMPLE_COUNT * step, step)
    return b"".join([value[offset : offset + _SAMPLE_BYTES] for offset in offsets])


def _compress_values(values: list[bytes]) -> list[bytes | None]:
    """Return the zstd frame of each value, or None where compression saves too little."""
    if not values:
        return []
    compressor = zstandard.ZstdCompressor(level=_COMPRESSION_LEVEL)
    frames = compressor.multi_compress_to_buffer(list(values))
    return [
        frames[index].tobytes()
        if len(frames[index]) <= len(value) * _MAX_COMPRESSION_RATIO
        else None
        for index, value in enumerate(values)
    ]
