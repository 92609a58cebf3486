"""Turns an overlay's changes into batches of LMDB operations, in key order.

The changes are first distributed into small ranges of keys. A range is then sorted, looked up and
encoded while it is in the CPU's cache. Compiled code keeps the GIL, so small steps also let the
event loop run.
"""

import time
from collections.abc import Iterator
from random import Random
from typing import Final, final

from mypy_extensions import i64

from tidelog_node.limits import MIB
from tidelog_node.storage.byte_ranges import bisect_keys
from tidelog_node.storage.checksum import TotalsDelta
from tidelog_node.storage.pages import PageVerifier
from tidelog_node.storage.record_cursor import RecordCursor
from tidelog_node.storage.value_encoder import MIN_COMPRESSED_BYTES, encode_values
from tidelog_node.storage.value_format import append_trailer

_KEYS_PER_RANGE: Final = 512
_SAMPLES_PER_RANGE: Final = 4
_KEYS_PER_GIL_RELEASE: Final = 8192
_MAX_BATCH_BYTES: Final = 4 * MIB


@final
class ChangeBatch:
    """Keys to delete, and records to put, in their stored form."""

    def __init__(self) -> None:
        self.deleted_keys: list[bytes] = []
        self.records: list[tuple[bytes, bytes]] = []
        # The size of the records' keys and values, before compression.
        self.size_bytes: i64 = 0
        self._large_records: list[tuple[bytes, bytes]] = []

    def add_record(self, key: bytes, value: bytes, delta: TotalsDelta) -> None:
        self.size_bytes += len(key) + len(value)
        if len(value) >= MIN_COMPRESSED_BYTES:
            self._large_records.append((key, value))
        else:
            self._add_stored(key, append_trailer(key, value, False), delta)

    def encode_large_records(self, delta: TotalsDelta) -> None:
        for key, stored in encode_values(self._large_records):
            self._add_stored(key, stored, delta)

    def _add_stored(self, key: bytes, stored: bytes, delta: TotalsDelta) -> None:
        delta.get_totals(key).add_record(stored)
        self.records.append((key, stored))


@final
class KeyRange:
    """Changes in no particular order. A value of None is a deletion."""

    def __init__(self) -> None:
        self.keys: list[bytes] = []
        self.values: list[bytes | None] = []

    def add_change(self, key: bytes, value: bytes | None) -> None:
        self.keys.append(key)
        self.values.append(value)


def iterate_batches(
    key_range: KeyRange, verifier: PageVerifier, delta: TotalsDelta
) -> Iterator[ChangeBatch]:
    """Verify every page that a batch can change, and report the batch's changes to `delta`."""
    cursor = RecordCursor(verifier)
    values = dict(zip(key_range.keys, key_range.values, strict=True))
    keys = iter(sorted(key_range.keys))
    while batch := _build_batch(keys, values, cursor, verifier, delta):
        yield batch


def _build_batch(
    keys: Iterator[bytes],
    values: dict[bytes, bytes | None],
    cursor: RecordCursor,
    verifier: PageVerifier,
    delta: TotalsDelta,
) -> ChangeBatch | None:
    """Return None if the remaining `keys` need no operation."""
    batch = ChangeBatch()
    for key in keys:
        value = values[key]
        if cursor.seek(key):
            delta.get_totals(key).subtract_record(cursor.read_checksum())
            if value is None:
                verifier.check_for_delete(key)
                batch.deleted_keys.append(key)
        if value is not None:
            batch.add_record(key, value, delta)
            if batch.size_bytes >= _MAX_BATCH_BYTES:
                break
    batch.encode_large_records(delta)
    return batch if batch.records or batch.deleted_keys else None


def distribute_changes(changes: dict[bytes, bytes | None]) -> list[KeyRange]:
    """Return ranges in ascending order, whose boundaries come from a random sample of the keys."""
    sample_count = len(changes) // _KEYS_PER_RANGE * _SAMPLES_PER_RANGE
    samples = sorted(Random(0).choices(list(changes), k=sample_count))
    boundaries = samples[_SAMPLES_PER_RANGE // 2 :: _SAMPLES_PER_RANGE]
    key_ranges = [KeyRange() for _ in range(len(boundaries) + 1)]
    key_count = 0
    for key, value in changes.items():
        key_ranges[bisect_keys(boundaries, key, True)].add_change(key, value)
        key_count += 1  # noqa: SIM113 (mypyc has no fast `enumerate` over items)
        if key_count % _KEYS_PER_GIL_RELEASE == 0:
            time.sleep(0)
    return key_ranges
