"""The IDMP state of a stream: the entry ID of each recent request of each producer.

Each request gets its producer's next sequence number. Requests are hashed into buckets of about
128 rows, so that a lookup reads one small record:

    prefix producer         ->  the window: oldest tracked sequence number | next sequence number
    prefix producer bucket  ->  rows of request hash | entry ID | sequence number, oldest first

Rows outside the window are dropped when their bucket is next written.

A request that is retained for a time, with no limit on the count, is in a `RetainedKeyTable`.
"""

from struct import Struct
from typing import Final

from librt.strings import BytesWriter, read_u64_be
from mypy_extensions import i64
from xxhash import xxh3_128_digest

from tidelog_node.format_constants import DEFAULT_KEY_TTL_MS, REDIS_MAX_IDMP_SIZE
from tidelog_node.keyspace.layout import PRODUCERS, RETAINED_KEYS, pack_u8, pack_u64
from tidelog_node.protocol.entry_id import pack_id, unpack_id
from tidelog_node.storage.overlay import Overlay
from tidelog_node.streams.retained_keys import RetainedKeyTable

DEFAULT_DURATION_S: Final = 100
DEFAULT_MAX_SIZE: Final = 100

_HEADER: Final = Struct("<IIQQQQQ")
_ROW_BYTES: Final = 40
_BUCKET_ROWS: Final = 128


def hash_name(name: bytes) -> bytes:
    """Return the 128-bit hash that identifies a producer or request, so rows have one size."""
    return xxh3_128_digest(name)


class ProducerTable:
    """Deduplicates the IDMP appends of one stream. Producers and requests are given as hashes."""

    def __init__(self, records: Overlay, stream_prefix: bytes, saved_header: bytes) -> None:
        self._records = records
        self._stream_prefix = stream_prefix
        header = (
            _HEADER.unpack_from(saved_header)
            if saved_header
            else (DEFAULT_DURATION_S, DEFAULT_MAX_SIZE, 0, 0, 0, 0, 0)
        )
        self.duration_s: int = header[0]
        self.max_size: int = header[1]
        # Part of the record keys. It is incremented when all requests are discarded.
        self.epoch: int = header[2]
        self.producer_count: int = header[3]
        self.tracked_request_count: int = header[4]
        self.added_request_count: int = header[5]
        self.duplicate_count: int = header[6]
        # The header has the following only once they are used, so never at cluster version 1.
        extension = saved_header[_HEADER.size :]
        # Whether XCFGSET has set the duration, even if to its default value.
        self.is_duration_set = extension.startswith(b"\1")
        self.retained_keys = RetainedKeyTable(records, stream_prefix + RETAINED_KEYS, extension[1:])

    def get_default_ttl_ms(self) -> int:
        """Return the time that `IDMPTTL DEFAULT` stands for."""
        if self.is_duration_set or self.duration_s != DEFAULT_DURATION_S:
            return self.duration_s * 1000
        return DEFAULT_KEY_TTL_MS

    def has_count_limit(self) -> bool:
        return self.max_size <= REDIS_MAX_IDMP_SIZE

    def find_entry_id(self, producer: bytes, request: bytes) -> int:
        """Return the ID of the entry that `request` appended; -1 if it is not in its window."""
        if not self.tracked_request_count:
            return -1
        key = self._get_prefix() + producer
        rows = self._records.get(self._get_bucket_key(key, request)) or b""
        offset = _find_request_row(rows, request)
        if offset < 0 or _read_sequence(rows, offset) < self._read_window(key)[0]:
            return -1
        return unpack_id(rows, offset + 16)

    def record_request(self, producer: bytes, request: bytes, entry_id: int) -> bool:
        """Track a new `request`, and return whether `producer` is new too."""
        key = self._get_prefix() + producer
        oldest_sequence, sequence = self._read_window(key)
        if sequence - oldest_sequence == self.max_size:
            oldest_sequence += 1
        else:
            self.tracked_request_count += 1
        self._records.put(key, pack_u64(oldest_sequence) + pack_u64(sequence + 1))
        bucket_key = self._get_bucket_key(key, request)
        rows = self._records.get(bucket_key) or b""
        row = request + pack_id(entry_id) + pack_u64(sequence)
        self._records.put(bucket_key, rows[_find_first_row(rows, oldest_sequence) :] + row)
        self.added_request_count += 1
        if sequence == 0:
            self.producer_count += 1
        return sequence == 0

    def expire_requests(self, producer: bytes, now_ms: int) -> int | None:
        """Discard the requests of `producer` that have expired at the Unix time `now_ms`.

        Return the Unix time at which the next one expires; None if none is left.
        """
        key = self._get_prefix() + producer
        oldest_sequence, next_sequence = self._read_window(key)
        window_start = next_sequence
        next_expiry_ms: int | None = None
        bucket_keys = [key + pack_u8(bucket) for bucket in range(self._get_bucket_count())]
        for bucket_key in bucket_keys:
            rows = self._records.get(bucket_key) or b""
            for offset in range(_find_first_row(rows, oldest_sequence), len(rows), _ROW_BYTES):
                due_ms = self.get_expiry_ms(unpack_id(rows, offset + 16))
                if due_ms > now_ms:
                    if _read_sequence(rows, offset) < window_start:
                        window_start, next_expiry_ms = _read_sequence(rows, offset), due_ms
                    break
        self.tracked_request_count -= int(window_start - oldest_sequence)
        if next_expiry_ms is not None:
            self._records.put(key, pack_u64(window_start) + pack_u64(next_sequence))
        else:
            for record_key in [key, *bucket_keys]:
                self._records.delete(record_key)
            self.producer_count -= 1
        return next_expiry_ms

    def get_expiry_ms(self, entry_id: int) -> int:
        return (entry_id >> 64) + self.duration_s * 1000

    def configure(self, duration_s: int, max_size: int) -> None:
        """Change the settings, and discard all windows. Retained keys keep their expiry times."""
        self.duration_s = duration_s
        self.max_size = max_size
        self._records.drop_prefix(self._get_prefix())
        self.epoch += 1
        self.producer_count = 0
        self.tracked_request_count = 0

    def encode_header(self) -> bytes:
        header = _HEADER.pack(
            self.duration_s,
            self.max_size,
            self.epoch,
            self.producer_count,
            self.tracked_request_count,
            self.added_request_count,
            self.duplicate_count,
        )
        if self.is_duration_set or self.retained_keys.has_timer():
            header += pack_u8(int(self.is_duration_set)) + self.retained_keys.encode_header()
        return header

    def _get_prefix(self) -> bytes:
        return self._stream_prefix + PRODUCERS + pack_u64(self.epoch)

    def _get_bucket_count(self) -> int:
        return (self.max_size + _BUCKET_ROWS - 1) // _BUCKET_ROWS

    def _get_bucket_key(self, key: bytes, request: bytes) -> bytes:
        writer = BytesWriter()
        writer.write(key)
        writer.append((request[0] * 256 + request[1]) % self._get_bucket_count())
        return writer.getvalue()

    def _read_window(self, key: bytes) -> tuple[i64, i64]:
        window = self._records.get(key)
        if window is None:
            return 0, 0
        return i64(read_u64_be(window, 0)), i64(read_u64_be(window, 8))


def _read_sequence(rows: bytes, offset: i64) -> i64:
    return i64(read_u64_be(rows, offset + 32))


def _find_request_row(rows: bytes, request: bytes) -> i64:
    """Return the offset of the first row of `request`, or -1."""
    high_word, low_word = read_u64_be(request, 0), read_u64_be(request, 8)
    offset: i64 = 0
    while offset < len(rows):
        if read_u64_be(rows, offset) == high_word and read_u64_be(rows, offset + 8) == low_word:
            return offset
        offset += _ROW_BYTES
    return -1


def _find_first_row(rows: bytes, oldest_sequence: i64) -> i64:
    """Return the offset of the first row whose sequence number is at least `oldest_sequence`."""
    offset: i64 = 0
    while offset < len(rows) and _read_sequence(rows, offset) < oldest_sequence:
        offset += _ROW_BYTES
    return offset
