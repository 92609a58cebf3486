"""What the readers of all types share: the clock, page sizes and errors.

Readers send only read commands, so the import cannot modify the source.
"""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from tidelog_node.limits import MIB
from tidelog_node.migration.connection import BatchedConnection

PAGE_BYTES = 4 * MIB
PAGE_ROWS = 2000
# Rows may be large, so pages start short and grow.
FIRST_PAGE_ROWS = 16
_STRING_OVERHEAD_BYTES = 16
# Idle times and expiries are copied as durations, so network latency shifts them.
CLOCK_TOLERANCE_MS = 10_000

# By the reply of TYPE, for each type that can be imported.
LENGTH_COMMANDS = {
    "stream": "XLEN",
    "string": "STRLEN",
    "hash": "HLEN",
    "list": "LLEN",
    "set": "SCARD",
    "zset": "ZCARD",
}


class KeyChangedError(Exception):
    """The key or one of its groups was deleted or replaced while it was being read."""


def read_clock_ms() -> int:
    """Return the local monotonic time.

    All timestamps of the import use this clock, so the servers' clocks need not agree.
    """
    return time.monotonic_ns() // 1_000_000


def convert_ttl_to_expiry_ms(ttl_ms: int) -> int | None:
    return None if ttl_ms < 0 else read_clock_ms() + ttl_ms


def convert_expiry_to_ttl_ms(expiry_ms: int) -> int:
    return max(expiry_ms - read_clock_ms(), 1)


def is_same_expiry(expiry_ms: int | None, other_expiry_ms: int | None) -> bool:
    if expiry_ms is None or other_expiry_ms is None:
        return expiry_ms == other_expiry_ms
    return abs(expiry_ms - other_expiry_ms) < CLOCK_TOLERANCE_MS


def is_expiring_soon(expiry_ms: int | None) -> bool:
    """Return whether one of the servers may already have reached `expiry_ms`."""
    return expiry_ms is not None and expiry_ms - read_clock_ms() < CLOCK_TOLERANCE_MS


def estimate_size_bytes(strings: Sequence[bytes]) -> int:
    return sum(map(len, strings)) + _STRING_OVERHEAD_BYTES * len(strings)


def compute_next_page_rows(row_count: int, row_sizes: Iterable[int]) -> int:
    """Return the row count for the page after one of `row_count` rows with `row_sizes`."""
    largest_bytes = max(max(row_sizes, default=0), 1)
    return max(1, min(row_count * 4, PAGE_ROWS, PAGE_BYTES // largest_bytes))


class KeyReader:
    """Reads `key` through batched requests, from the source or from the target."""

    def __init__(self, connection: BatchedConnection, key: bytes) -> None:
        self._connection = connection
        self._key = key

    async def call_command(self, *command: bytes | str | int) -> Any:
        return self._check_reply(await self._connection.call_batched(*command))

    def _check_reply(self, reply: Any) -> Any:
        deleted_prefixes = ("no such key", "NOGROUP", "WRONGTYPE")
        if isinstance(reply, Exception) and str(reply).startswith(deleted_prefixes):
            raise KeyChangedError
        return self._connection.check_reply(reply)
