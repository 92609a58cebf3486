"""Recovers the entries of a blocking group read whose reply was lost."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any, Final

from tidelog import _wire as wire
from tidelog._acks import DirectAcknowledger, Fence
from tidelog._engine import Engine
from tidelog._message_pages import decode_messages
from tidelog.errors import AccessError
from tidelog.v1.entries_pb2 import Page

# Allows for the difference between the client's clock and the clocks of successive leaders.
_CLOCK_MARGIN_SECONDS: Final = 1.0


class LostReadRecovery:
    """Releases what the cluster delivered to the consumer during a read, and no reply returned.

    The retry of the read, or another consumer, then receives these entries.
    """

    def __init__(self, engine: Engine, acknowledgers: Mapping[bytes, DirectAcknowledger]) -> None:
        self._recent_reads = engine.recent_reads
        self._acknowledgers = acknowledgers
        self._start_time = time.monotonic()
        self._earlier_reads = self._recent_reads.copy()

    def decode_reply(self, pages: list[Page]) -> Any:
        """Return the messages of a reply, and record their IDs as received."""
        now, recent_reads = time.monotonic(), self._recent_reads
        with contextlib.suppress(IndexError):
            while recent_reads[0][0] < now - 2 * _CLOCK_MARGIN_SECONDS:
                recent_reads.popleft()
        recent_reads.extend((now, page.stream, page.packed.ids) for page in pages)
        return decode_messages(pages, self._acknowledgers)

    async def release_entries(self) -> None:
        reads = [*self._earlier_reads, *self._recent_reads.copy()]
        for stream, acknowledger in self._acknowledgers.items():
            received_ids = set(
                wire.unpack_ids(b"".join(ids for _, key, ids in reads if key == stream))
            )
            with contextlib.suppress(AccessError):
                rows = await acknowledger.list_pending()
                max_idle_seconds = time.monotonic() - self._start_time + _CLOCK_MARGIN_SECONDS
                await acknowledger.release(
                    (row.id, Fence(row.deliveries))
                    for row in rows
                    if (row.idle_ms or 0) <= max_idle_seconds * 1000 and row.id not in received_ids
                )
