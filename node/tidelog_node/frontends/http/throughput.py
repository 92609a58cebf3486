"""Records recent throughput, so that the dashboard's plot has data as soon as it opens."""

import asyncio
import time
from collections import deque
from typing import Final

from tidelog_node.frontends.command_metrics import CommandMetrics
from tidelog_node.frontends.node import Node

HISTORY_SECONDS: Final = 300


class ThroughputSampler:
    """Samples the write and command rates once a second."""

    def __init__(self, node: Node, command_metrics: CommandMetrics) -> None:
        self._node = node
        self._command_metrics = command_metrics
        # (Unix time, the cluster's writes per second, this node's commands per second).
        self.history: deque[tuple[float, int, int]] = deque(maxlen=HISTORY_SECONDS)

    async def sample_forever(self) -> None:
        while True:
            started_at, write_count, command_count = (
                time.monotonic(),
                self._get_write_count(),
                self._command_metrics.total_count,
            )
            await asyncio.sleep(1)
            elapsed_seconds = time.monotonic() - started_at
            # The write count resets when a snapshot is installed.
            write_count, command_count = (
                max(0, self._get_write_count() - write_count),
                self._command_metrics.total_count - command_count,
            )
            self.history.append(
                (
                    time.time(),
                    round(write_count / elapsed_seconds),
                    round(command_count / elapsed_seconds),
                )
            )

    def _get_write_count(self) -> int:
        return self._node.state.applied_write_count
