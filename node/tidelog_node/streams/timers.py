"""Utilities for the timers of streams. A payload is a database index followed by 64-bit IDs."""

from librt.strings import read_u64_be

from tidelog_node.format_constants import TRIM_TIMER_GRID_MS
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.streams.pending_range import NEVER
from tidelog_node.streams.stream import Stream


def read_payload_id(payload: bytes, index: int) -> int:
    return int(read_u64_be(payload, 1 + 8 * index))


def find_timer_stream(keyspace: Keyspace, payload: bytes) -> Stream | None:
    """Return the stream that `payload` names, or None if it was deleted or has expired."""
    value = keyspace.get_by_id(payload[0], read_payload_id(payload, 0))
    return value if isinstance(value, Stream) else None


def round_up_to_trim_grid(time_ms: int) -> int:
    """Return the next time at which streams are trimmed, so that many share one log entry."""
    return time_ms - time_ms % TRIM_TIMER_GRID_MS + TRIM_TIMER_GRID_MS


def move_timer(keyspace: Keyspace, kind: int, payload: bytes, old_ms: int, new_ms: int) -> int:
    """Move a timer from `old_ms` (0: not set) to `new_ms` (NEVER: cancel it).

    Return the `old_ms` for the next call.
    """
    new_ms = 0 if new_ms >= NEVER else max(new_ms, keyspace.execution.now_ms, 1)
    if new_ms != old_ms:
        if old_ms:
            keyspace.timers.cancel(old_ms, kind, payload)
        if new_ms:
            keyspace.timers.add(new_ms, kind, payload)
    return new_ms
