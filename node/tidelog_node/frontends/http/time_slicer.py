"""Divides long work on the event loop into time slices, so that clients are served in between."""

import asyncio
import time
from typing import Final

_SLICE_SECONDS: Final = 0.002


class TimeSlicer:
    """Measures the time that one task has been busy, and pauses it after each slice."""

    def __init__(self) -> None:
        # The total busy time, excluding pauses.
        self.busy_seconds = 0.0
        self._slice_seconds = 0.0
        self._resumed_at = time.monotonic()

    async def yield_if_due(self) -> None:
        """Pause if the slice is used up. References into the node's state are stale afterwards."""
        elapsed_seconds = time.monotonic() - self._resumed_at
        self.busy_seconds += elapsed_seconds
        self._slice_seconds += elapsed_seconds
        if self._slice_seconds >= _SLICE_SECONDS:
            self._slice_seconds = 0.0
            # Long enough for several iterations of the event loop, which a commit needs.
            await asyncio.sleep(_SLICE_SECONDS / 2)
        self._resumed_at = time.monotonic()
