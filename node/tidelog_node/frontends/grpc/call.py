"""An authenticated gRPC call, and the state that all calls on a node share."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeAlias

from google.protobuf.message import Message

from tidelog_node.acl.user import User
from tidelog_node.commands.flags import GLOBAL
from tidelog_node.commands.request import NEVER_BLOCKS, Request
from tidelog_node.frontends.auth.controller import AccessController
from tidelog_node.frontends.command_metrics import CommandMetrics
from tidelog_node.frontends.grpc.inbound import InboundStream
from tidelog_node.frontends.grpc.messages import MessageChannel
from tidelog_node.frontends.grpc.slot_gate import SlotGate
from tidelog_node.frontends.node import Node
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.replication.outbox import ReplyHandler
from tidelog_node.replication.quorum_errors import NOT_EXECUTED
from tidelog_node.state_machine.transaction import CommandBatch


class RpcContext:
    """The state that all calls share. It fails waiting calls when the node becomes unavailable."""

    def __init__(
        self, node: Node, access_controller: AccessController, command_metrics: CommandMetrics
    ) -> None:
        self.node = node
        self.access_controller = access_controller
        self.command_metrics = command_metrics
        self.slot_gate = SlotGate(node)
        # The calls that are executing a blocking read.
        self.blocked_calls: set[Call] = set()
        # The input of each running call that needs a quorum.
        self.inbound_streams: set[InboundStream] = set()
        node.events.add_listener("availability", self._on_availability_change)

    def fail_waiting_calls(self) -> None:
        """Fail with NOQUORUM each call that is waiting for entries or for a client message."""
        for call in list(self.blocked_calls):
            call.unblock(NOT_EXECUTED)
        for stream in self.inbound_streams:
            stream.fail(CommandError(NOT_EXECUTED.text))

    def check_available(self) -> None:
        if not self.node.is_available:
            raise CommandError(NOT_EXECUTED.text)

    def _on_availability_change(self, details: list[bytes]) -> None:
        if not self.node.is_available:
            asyncio.get_running_loop().call_soon(self.fail_waiting_calls)


class Call:
    """One call by an authenticated user. Its handler rejects it by raising `CommandError`."""

    def __init__(
        self, rpc_context: RpcContext, channel: MessageChannel, user: User, db: int
    ) -> None:
        self.node = rpc_context.node
        self.access_controller = rpc_context.access_controller
        self.user = user
        self.db = db
        self._rpc_context = rpc_context
        self._channel = channel
        self._blocked_handlers: set[ReplyHandler] = set()

    async def receive(self) -> Any:
        """Return the client's next message, or None once the client has half-closed."""
        return await self._channel.receive()

    async def receive_first(self) -> Any:
        return await self._channel.receive_first()

    async def send(self, message: Message) -> None:
        await self._channel.send(message)

    async def reserve_response(self) -> None:
        await self._channel.reserve_response()

    def release_response(self) -> None:
        self._channel.release_response()

    def is_blocked(self) -> bool:
        """Return True if this call's read has found nothing, and is waiting for entries."""
        return any(self.node.is_blocked(handler) for handler in self._blocked_handlers)

    def unblock(self, reply: Reply) -> None:
        """End this call's blocked read, if any, with `reply`."""
        for handler in list(self._blocked_handlers):
            self.node.unblock(handler, reply)

    async def wait_for_input(self) -> None:
        """Return once the client sends more or half-closes, or this node becomes unavailable."""
        with suppress(CommandError):
            await self._channel.stream.wait_for_message()

    def get_request_bytes(self) -> int:
        return self._channel.request_bytes

    async def execute(self, request: Request) -> Reply:
        """Check that the user may run `request`, then execute it."""
        self.access_controller.check_request(self.user, request)
        return await self.execute_unchecked(request)

    async def execute_unchecked(self, request: Request) -> Reply:
        """Execute `request` without an ACL check, and record its latency."""
        is_sharded = self.node.shards.is_enabled
        if is_sharded:
            await self._rpc_context.slot_gate.admit_request(request, self.db)
        metrics = self._rpc_context.command_metrics
        if metrics.monitor_feed.is_active:
            metrics.monitor_feed.publish_request(request, self._get_client_address())
        if request.block_ms != NEVER_BLOCKS:
            metrics.record_latency(request.spec.name, 1, 0.0)
            return await self._execute_blocking(request)
        started_at = time.monotonic()
        steps = request.steps if isinstance(request, CommandBatch) else [request]
        is_global = is_sharded and any(s.spec.has_flag(GLOBAL) for s in steps)
        reply = await (self.node.execute_global if is_global else self.node.execute)(request)
        elapsed_seconds = time.monotonic() - started_at
        for step in steps:
            if not step.spec.is_internal:
                metrics.record_latency(step.spec.name, step.get_command_count(), elapsed_seconds)
        if elapsed_seconds >= metrics.slow_log.threshold_seconds:
            address = self._get_client_address()
            metrics.slow_log.record_request(request, elapsed_seconds, address, b"grpc")
        return reply

    def _get_client_address(self) -> bytes:
        return self._channel.connection.address.address.encode()

    async def _execute_blocking(self, request: Request) -> Reply:
        self._rpc_context.check_available()
        self._rpc_context.blocked_calls.add(self)
        try:
            with self._channel.retain_request():
                reply = await self.node.execute(request, self._blocked_handlers)
        finally:
            self._rpc_context.blocked_calls.discard(self)
        # The user's permissions may have changed while the request was blocked.
        self.access_controller.check_request(self.user, request)
        return reply


CallHandler: TypeAlias = Callable[[Call], Awaitable[None]]
