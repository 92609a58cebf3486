"""The slow commands that SLOWLOG reports."""

import time
from collections import deque
from typing import Final

from tidelog_node.commands.request import NEVER_BLOCKS, Request
from tidelog_node.frontends.diagnosis.arguments import ArgumentFormatter
from tidelog_node.frontends.diagnosis.latency_events import COMMAND_EVENT, LatencyEvents
from tidelog_node.protocol.replies import Reply
from tidelog_node.state_machine.transaction import CommandBatch

MAX_ENTRY_COUNT: Final = 128
_MAX_CLIENT_NAME_BYTES: Final = 128
_MAX_LISTED_STEP_COUNT: Final = 32
_FORMATTER: Final = ArgumentFormatter(32, 128)


class SlowLog:
    """The latest requests whose reply took at least `threshold_seconds`."""

    def __init__(self, latency_events: LatencyEvents) -> None:
        self.threshold_seconds = latency_events.threshold_seconds
        # As SLOWLOG GET returns them, newest first.
        self.entries: deque[list[Reply]] = deque(maxlen=MAX_ENTRY_COUNT)
        self._latency_events = latency_events
        self._next_entry_id = 0

    def record_request(
        self, request: Request, duration_seconds: float, address: bytes, client_name: bytes
    ) -> None:
        """Add a request that reached the threshold, unless it may have waited on purpose."""
        args = _describe_request(request) if request.block_ms == NEVER_BLOCKS else []
        if not args:
            return
        self._latency_events.record_duration(COMMAND_EVENT, duration_seconds)
        entry: list[Reply] = [self._next_entry_id, int(time.time()), int(duration_seconds * 1e6)]
        entry += [args, address, client_name[:_MAX_CLIENT_NAME_BYTES]]
        self.entries.appendleft(entry)
        self._next_entry_id += 1


def _describe_request(request: Request) -> list[bytes]:
    """Return the arguments to show, or none if `request` has no command of a client."""
    if not isinstance(request, CommandBatch):
        return [] if request.spec.is_internal else _FORMATTER.format_request(request, 0)
    steps = [step for step in request.steps[:_MAX_LISTED_STEP_COUNT] if not step.spec.is_internal]
    if len(steps) == 1:
        return _describe_request(steps[0])
    return [b"EXEC", *[step.spec.name.encode() for step in steps]] if steps else []
