"""Sends the commands that this node receives to the clients of MONITOR."""

import time
from collections.abc import Callable
from typing import Final

from tidelog_node.commands.flags import ADMIN
from tidelog_node.commands.request import CommandSpec, Request
from tidelog_node.frontends.diagnosis.arguments import ArgumentFormatter
from tidelog_node.protocol.replies import Status
from tidelog_node.state_machine.transaction import CommandBatch

# Lines are formatted on the event loop, so these limits bound how long one request can block it.
_FORMATTER: Final = ArgumentFormatter(128, 1024)
_MAX_BYTES_PER_REQUEST: Final = 256 * 1024

_ESCAPES: Final[dict[int, str]] = {
    code: f"\\x{code:02x}" for code in range(256) if not 32 <= code < 127
} | {7: "\\a", 8: "\\b", 9: "\\t", 10: "\\n", 13: "\\r", 34: '\\"', 92: "\\\\"}


class MonitorFeed:
    """Callers test `is_active` first, so that an unused feed costs them nothing else."""

    def __init__(self) -> None:
        self.is_active = False
        # By connection ID. Each receives a line and its size in bytes.
        self._receivers: dict[int, Callable[[Status, int], None]] = {}

    def add_receiver(self, connection_id: int, receiver: Callable[[Status, int], None]) -> None:
        self._receivers[connection_id] = receiver
        self.is_active = True

    def remove_receiver(self, connection_id: int) -> None:
        self._receivers.pop(connection_id, None)
        self.is_active = bool(self._receivers)

    def has_receiver(self, connection_id: int) -> bool:
        return connection_id in self._receivers

    def publish_command(
        self, spec: CommandSpec, db: int, args: list[bytes], address: bytes
    ) -> None:
        if _is_visible(spec):
            self._publish_line(db, _FORMATTER.format_command(spec, args), address)

    def publish_request(self, request: Request, address: bytes) -> None:
        """Publish the commands that a gRPC request stands for."""
        remaining_bytes, omitted_count = _MAX_BYTES_PER_REQUEST, 0
        for step in request.steps if isinstance(request, CommandBatch) else [request]:
            command_count = step.get_command_count() if _is_visible(step.spec) else 0
            command_index = 0
            while command_index < command_count and remaining_bytes > 0:
                args = _FORMATTER.format_request(step, command_index)
                remaining_bytes -= self._publish_line(step.db, args, address)
                command_index += 1
            omitted_count += command_count - command_index
        if omitted_count:
            self._publish_line(request.db, [b"... (%d more commands)" % omitted_count], address)

    def _publish_line(self, db: int, args: list[bytes], address: bytes) -> int:
        """Return the size of the line in bytes."""
        seconds, microseconds = divmod(time.time_ns() // 1000, 1_000_000)
        quoted_args = '" "'.join([arg.decode("latin-1").translate(_ESCAPES) for arg in args])
        text = f'{seconds}.{microseconds:06d} [{db} {address.decode()}] "{quoted_args}"'.encode()
        line = Status(text)
        for receiver in list(self._receivers.values()):
            receiver(line, len(text))
        return len(text)


def _is_visible(spec: CommandSpec) -> bool:
    """As in Redis, administrative commands are not shown."""
    return not spec.is_internal and not spec.has_flag(ADMIN)
