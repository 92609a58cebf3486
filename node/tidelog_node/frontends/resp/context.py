"""The state that all connections to one port share."""

from collections.abc import Callable
from time import monotonic
from typing import Final

from mypy_extensions import i64

from tidelog_node.commands.request import CommandSpec, Request
from tidelog_node.frontends.auth.controller import AccessController
from tidelog_node.frontends.command_metrics import CommandMetrics
from tidelog_node.frontends.node import Node
from tidelog_node.frontends.resp.append_scanner import AppendScanner
from tidelog_node.frontends.resp.memory_budget import MemoryBudget
from tidelog_node.frontends.resp.routing import SlotRouter
from tidelog_node.frontends.resp.subscribers import SubscriptionRegistry
from tidelog_node.frontends.resp.tracking import TrackingTable
from tidelog_node.limits import MIB
from tidelog_node.rate_limited_logger import RateLimitedLogger
from tidelog_node.replication.replica import Replica
from tidelog_node.state_machine.transaction import Transaction

# The memory limit for the requests and unsent replies of all connections to a port.
_RESP_BUDGET_BYTES: Final = 384 * MIB
_SENTINEL_BUDGET_BYTES: Final = 32 * MIB


class RespContext:
    """The dependencies, limits and counters of the RESP port or the Sentinel port."""

    def __init__(
        self,
        node: Node,
        access_controller: AccessController,
        metrics: CommandMetrics,
        find_spec: Callable[[list[bytes]], CommandSpec],
        max_connections: int,
        is_sentinel: bool,
    ) -> None:
        self.node = node
        # `Node` is not compiled, so each request would pay for a lookup and a generic call.
        self.replica: Replica = node.replica
        self.access_controller = access_controller
        self.metrics = metrics
        self.slow_log = metrics.slow_log
        self.monitor_feed = metrics.monitor_feed
        self.find_spec = find_spec
        self.max_connections = max_connections
        self.is_sentinel = is_sentinel
        self.append_scanner = AppendScanner()
        self.subscriptions = SubscriptionRegistry(None if is_sentinel else node)
        self.tracking = TrackingTable(node)
        self.router = SlotRouter(node, is_sentinel)
        self.router.loss_listeners += [
            self.tracking.invalidate_unserved_keys,
            self.subscriptions.remove_unserved_channels,
        ]
        self.budget = MemoryBudget(_SENTINEL_BUDGET_BYTES if is_sentinel else _RESP_BUDGET_BYTES)
        self.logger = RateLimitedLogger(lambda: int(monotonic() * 1000))
        # Includes closing and rejected connections, which still hold a file descriptor.
        self.open_socket_count = 0
        self.accepted_count = 0
        self.rejected_count = 0
        self.received_bytes: i64 = 0
        self.sent_bytes: i64 = 0

    def record_latency(self, request: Request, latency_seconds: float) -> None:
        """Record each client command in `request`, including the steps of a transaction."""
        if isinstance(request, Transaction):
            for step in request.steps:
                self.record_latency(step, latency_seconds)
        elif not request.spec.is_internal:
            command_count = request.get_command_count()
            self.metrics.record_latency(request.spec.name, command_count, latency_seconds)
