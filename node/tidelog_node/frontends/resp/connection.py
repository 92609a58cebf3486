"""A client connection as commands see it: it submits requests and sends replies in command order.

`RespProtocol` extends it with the event loop's callbacks and the loop that dispatches commands.
Requests to the cluster need no asyncio task. Only a local command that must wait, such as AUTH,
runs in one.
"""

import asyncio
from collections.abc import Callable
from typing import Final

import structlog
from mypy_extensions import i64

from tidelog_node.commands.request import Request
from tidelog_node.errors import CorruptionError
from tidelog_node.frontends.resp.context import RespContext
from tidelog_node.frontends.resp.encoder import Encoder
from tidelog_node.frontends.resp.lazy_encoding import CHUNK_BYTES
from tidelog_node.frontends.resp.parser import ARGUMENT_BYTES, RespParser
from tidelog_node.frontends.resp.pending_requests import PendingRequest, PendingRequestQueue
from tidelog_node.frontends.resp.replies import DeferredReply, ReplySequence
from tidelog_node.frontends.resp.routing import SHARD_DOWN
from tidelog_node.frontends.resp.session import ConnectionSession
from tidelog_node.frontends.resp.socket_io import MAX_OUTPUT_BYTES, ClientSocket
from tidelog_node.frontends.resp.subscribers import PushBuffer, Subscriber
from tidelog_node.frontends.resp.tracking import TrackingClient
from tidelog_node.frontends.resp.unsubscriptions import Subscription, Unsubscription
from tidelog_node.monotonic_clock import read_monotonic_seconds
from tidelog_node.protocol.replies import CommandError, Reply, ReplyExpiredError
from tidelog_node.pubsub.subscriptions import PATTERN
from tidelog_node.replication.quorum_errors import NOT_EXECUTED, OUTCOME_UNKNOWN

# Unsent output of this size is reported to the memory budget without waiting for `flush`.
_USAGE_REPORT_THRESHOLD_BYTES: Final = 16 * 1024
# How long a client of an unavailable node has to read its error replies.
_UNAVAILABLE_TIMEOUT_SECONDS: Final = 10.0
_QUORUM_ERROR_TEXTS: Final = (NOT_EXECUTED.text, OUTCOME_UNKNOWN.text, SHARD_DOWN)

log = structlog.get_logger()


class Handler:
    """A local command: one that the connection executes, rather than the state machine.

    `execute` returns a reply, a `DeferredReply`, or a `Request` to submit to the cluster.
    """

    def __init__(
        self,
        execute: "Callable[[Connection, list[bytes]], Reply | Request]",
        *,
        can_overlap: bool = False,
        needs_current_acl: bool = False,
    ) -> None:
        self.execute = execute
        # True if it may run while earlier requests of the connection are pending.
        self.can_overlap = can_overlap
        # True if possibly stale ACL users must not authorize it.
        self.needs_current_acl = needs_current_acl


class Connection(Subscriber):
    """The state of one RESP client, and the operations that commands perform on it."""

    def __init__(
        self,
        context: RespContext,
        handlers: dict[str, Handler],
        port_connections: "dict[int, Connection]",
    ) -> None:
        super().__init__(ConnectionSession(context.access_controller, self.abort))
        self.context = context
        self.handlers = handlers
        # The open connections of this port by ID, including this one.
        self.port_connections = port_connections
        self.id = 0
        self.parser = RespParser()
        self.encoder = Encoder(context.budget.shared_buffers)
        self.socket: ClientSocket
        self.last_active_at = self.session.opened_at
        self.blocking_request: Request | None = None
        # A parsed command that is dispatched again once no request is pending.
        self.postponed_args: list[bytes] | None = None
        # Commands before this input offset bypass the XADD fast path.
        self.slow_path_end_offset: i64 = 0
        # Commands up to this input offset get NOQUORUM instead of waiting for the node to catch up.
        self.no_quorum_end_offset: i64 = 0
        # Commands up to this input offset get CLUSTERDOWN instead of waiting for their slot.
        self.no_hold_end_offset: i64 = 0
        # Commands up to this input offset arrived before the latest subscription barrier.
        self.barrier_end_offset: i64 = 0
        # True once the client has shut down its side of the socket.
        self.has_input_ended = False
        self.tracking: TrackingClient | None = None
        # CLIENT REPLY: OFF, SKIP, and whether either applies to the current command.
        self.are_replies_off = False
        self.skips_next_reply = False
        self.is_muted = False
        # True while the pending requests are those of `submit_subscription_barrier`.
        self.is_confirming_subscriptions = False
        self._pending_requests = PendingRequestQueue()
        self._last_reply_at = 0.0
        self._push_buffer = PushBuffer()
        # The sum of `push_bytes` over the pending requests.
        self._queued_push_bytes: i64 = 0
        self._blocking_request_bytes: i64 = 0
        # Runs the current `DeferredReply`.
        self._task: asyncio.Task[Reply] | None = None
        # Set once the node is unavailable. Further input is then ignored.
        self._close_timer: asyncio.TimerHandle | None = None
        # True from a PUBLISH until its reply is encoded.
        self._is_publishing = False
        self._is_backpressured = False
        self._is_closing = False
        self._is_unregistered = False

    @property
    def pending_count(self) -> i64:
        return self._pending_requests.count

    def is_waiting_for_replicas(self) -> bool:
        return self._task is not None and self.session.last_command in ("wait", "waitaof")

    def needs_quorum(self) -> bool:
        """False for a READONLY connection, unless it waits for something that the log delivers."""
        return (
            not self.session.allows_stale_reads
            or self.session.subscription_count > 0
            or self.blocking_request is not None
            or self.is_waiting_for_replicas()
        )

    def schedule_flush(self) -> None:
        """Call `flush` in the next iteration of the event loop."""
        raise NotImplementedError

    # Requests and replies.

    def begin_command(self) -> None:
        """Apply the modes that an earlier command has set for the next one."""
        self.is_muted = self.are_replies_off or self.skips_next_reply
        self.skips_next_reply = False
        tracking = self.tracking
        if tracking is not None and self.session.transaction is None:
            # As in Redis, another CLIENT subcommand does not use up CLIENT CACHING.
            is_kept = tracking.is_caching_toggled and self.session.last_command.startswith("client")
            tracking.is_caching_toggled = tracking.toggles_next_command or is_kept
            tracking.toggles_next_command = False

    def submit_request(self, request: Request) -> None:
        if request.block_ms >= 0:
            if self.has_input_ended:
                self.close_when_done()
                return
            self.blocking_request = request
            self._blocking_request_bytes = sum(ARGUMENT_BYTES + len(arg) for arg in request.args)
        input_offset = self.parser.get_parsed_bytes()
        is_in_window = request.may_have_large_reply()
        has_modes = self.is_muted or self.session.allows_stale_reads or self.tracking is not None
        if not has_modes and self._pending_requests.extend_newest(
            self.last_active_at, input_offset, is_in_window
        ):
            self.context.replica.pipeline.submit(self, request)
            return
        pending_request = PendingRequest(self.last_active_at, input_offset, is_in_window)
        pending_request.is_muted = self.is_muted
        if self.session.allows_stale_reads:
            pending_request.is_local = self.prepare_stale_read(request)
        self._pending_requests.append(pending_request)
        if self.tracking is not None:
            self.track_request(request, pending_request)
        if pending_request.is_local:
            self.context.node.submit_local_read(self, request)
        else:
            self.context.replica.pipeline.submit(self, request)

    def submit_subscription_barrier(self, unsubscription: Unsubscription | None = None) -> None:
        """Delay later replies and messages until the node's subscriber counts are committed.

        By then, the node has also delivered every message that was acknowledged before this call.
        """
        self.barrier_end_offset = self.parser.received_bytes
        if self.context.subscriptions.request_barrier(self):
            barrier = PendingRequest(self.last_active_at, self.parser.get_parsed_bytes(), False)
            barrier.is_muted = self.is_confirming_subscriptions = True
            self._pending_requests.append(barrier)
        newest = self._pending_requests.newest
        if unsubscription is not None and newest is not None:
            newest.unsubscribe_number = self.unsubscriptions.started_count
            newest.queue_reply(unsubscription.messages)

    def prepare_stale_read(self, request: Request) -> bool:
        """Apply READONLY to `request`. Return True if it can bypass the node's pipeline.

        A read behind a pending write stays in the pipeline, which keeps it in order.
        """
        request.allows_stale_state = self.session.allows_stale_reads and not request.is_write
        newest = self._pending_requests.newest
        return request.allows_stale_state and (newest is None or newest.is_local)

    def track_request(self, request: Request, pending_request: PendingRequest | None) -> None:
        """Track the keys of `request`. Without `pending_request`, a task awaits its reply."""
        if self.tracking is not None:
            self.context.tracking.track_request(self.tracking, request, pending_request)

    def stop_tracking(self) -> None:
        tracking, self.tracking = self.tracking, None
        if tracking is not None:
            self.context.tracking.remove_client(tracking)

    def on_reply(self, request: Request, reply: Reply) -> None:
        pending_request = self._pending_requests.pop_oldest()
        if self.is_confirming_subscriptions:
            self._finish_subscription_barrier(pending_request, reply)
        if self._pending_requests.count == 0:
            self.blocking_request = None
            self.is_confirming_subscriptions = False
        command_count = request.get_command_count()
        self.record_latency(request, pending_request.started_at)
        if self.context.router.is_enabled:
            reply = self.context.router.translate_reply(request, reply)
        if isinstance(reply, CommandError):
            self._close_after_quorum_error(reply)
            if command_count > 1:
                reply = ReplySequence([reply] * command_count)
        try:
            reply_bytes = i64(0) if pending_request.is_muted else self._encode_reply(reply)
            if pending_request.is_in_window:
                self._pending_requests.window.add_reply(reply_bytes)
            if self._is_publishing and not self.pending_replies:
                self._is_publishing = False
                if self._push_buffer.size_bytes:
                    self.encoder.add_reply(self._take_held_pushes())
            if pending_request.queued_replies is not None and pending_request.is_finished():
                self._queued_push_bytes -= pending_request.push_bytes
                self.encoder.add_reply(ReplySequence(pending_request.queued_replies))
        except (CorruptionError, ReplyExpiredError) as error:
            self._abort_with_error(error)
        if self.encoder.get_pending_bytes() >= _USAGE_REPORT_THRESHOLD_BYTES:
            self._update_usage()

    def _finish_subscription_barrier(self, barrier: PendingRequest, reply: Reply) -> None:
        self.context.subscriptions.finish_unsubscriptions(self, barrier.unsubscribe_number)
        if isinstance(reply, CommandError):
            self.close_after_missed_messages()
        if self.may_have_missed_messages and barrier.queued_replies is not None:
            barrier.queued_replies.clear()

    def record_latency(self, request: Request, started_at: float) -> None:
        now: float = read_monotonic_seconds()
        self.context.record_latency(request, now - started_at)
        # Waiting for the previous reply does not make a command slow. Otherwise one slow command
        # would fill the slow log with the rest of its pipeline.
        duration_seconds = now - max(started_at, self._last_reply_at)
        self._last_reply_at = now
        slow_log = self.context.slow_log
        if duration_seconds >= slow_log.threshold_seconds:
            address = self.socket.get_address("peername")
            slow_log.record_request(request, duration_seconds, address, self.session.name)

    def add_reply(self, reply: Reply) -> None:
        """Reply to the latest command. A `DeferredReply` suspends dispatch until it completes."""
        if isinstance(reply, CommandError):
            self._close_after_quorum_error(reply)
            reply = self.context.router.translate_error(reply)
        if isinstance(reply, DeferredReply):
            self._task = asyncio.create_task(reply.coroutine)
            self._task.add_done_callback(self._on_task_done)
        elif not self.is_muted:
            self._send_in_order(reply)

    def _send_in_order(self, reply: Reply) -> None:
        newest = self._pending_requests.newest
        if newest is None:
            self._encode_reply(reply)
        else:
            newest.queue_reply(reply)

    def unblock_request(self, reply: Reply) -> None:
        """End the blocking read with `reply`, or make it time out if it has not blocked yet."""
        if self.blocking_request is not None and not self.context.node.unblock(self, reply):
            self.blocking_request.block_ms = 1

    def _encode_reply(self, reply: Reply) -> i64:
        """Return the bytes of memory that `reply` holds until it is sent."""
        encoder = self.encoder
        budget = self.context.budget
        pending_bytes = encoder.get_pending_bytes()
        used_bytes = encoder.get_private_bytes() + budget.shared_buffers.total_bytes
        encoder.add_reply(reply)
        added_bytes = encoder.get_private_bytes() + budget.shared_buffers.total_bytes - used_bytes
        budget.exempt_reply(self.socket.account, added_bytes)
        return encoder.get_pending_bytes() - pending_bytes

    def _on_task_done(self, task: "asyncio.Task[Reply]") -> None:
        self._task = None
        if task.cancelled():
            self.flush()
            return
        task_error = task.exception()
        try:
            self.add_reply(task_error if isinstance(task_error, CommandError) else task.result())
            self._send_in_order(self._take_held_pushes())
        except Exception as error:
            self._abort_with_error(error)
        self.flush()

    def _update_usage(self) -> None:
        """Report this connection's memory to the budget, which may evict it."""
        size_bytes = self.session.get_memory_bytes(self.parser.get_parsed_bytes())
        size_bytes += self._get_held_push_bytes()
        if self.blocking_request is not None:
            size_bytes += self._blocking_request_bytes
        self.socket.account.is_waiting_for_cluster = self._is_backpressured or (
            self._pending_requests.count > 0 and self.blocking_request is None
        )
        self.socket.update_usage(size_bytes)

    # Pub/sub messages.

    def uses_resp3(self) -> bool:
        return self.encoder.is_resp3

    def push_message(
        self, message: Reply, size_bytes: i64, subscription: Subscription | None = None
    ) -> None:
        if self.is_disconnected:
            return
        encoder = self.encoder
        barrier = self._pending_requests.newest if self.is_confirming_subscriptions else None
        if encoder.get_pending_bytes() + self._get_held_push_bytes() > MAX_OUTPUT_BYTES:
            self.socket.drop_client(f"unsent pub/sub messages exceed {MAX_OUTPUT_BYTES} bytes")
        elif subscription is not None and not self._is_permitted(subscription):
            self.close_after_missed_messages()
        elif subscription is not None and self.unsubscriptions.add_message(
            subscription, message, size_bytes
        ):
            return
        elif self._is_publishing or self._must_follow_task(subscription):
            # The reply to SUBSCRIBE or PUBLISH must precede the message.
            self._push_buffer.add_message(message, size_bytes)
        elif barrier is not None:
            barrier.queue_reply(message)
            barrier.push_bytes += size_bytes
            self._queued_push_bytes += size_bytes
        else:
            encoder.add_reply(message)
            self.schedule_flush()
            # One log entry can publish a megabyte of messages, which each subscriber copies, so
            # write early. Lazy parts must wait: loading one could preempt the running command.
            if encoder.get_private_bytes() >= CHUNK_BYTES and not encoder.has_lazy_parts():
                self.socket.send_output()
            if encoder.get_pending_bytes() >= _USAGE_REPORT_THRESHOLD_BYTES:
                self._update_usage()

    def hold_pushes(self) -> None:
        """Buffer messages until the running command, or its transaction, has its reply."""
        self._is_publishing = True

    def _is_permitted(self, subscription: Subscription) -> bool:
        """The server enforces changed rules only after the log entries that it is applying."""
        user = self.session.user
        if self.session.is_unrestricted or self.context.is_sentinel:
            return True
        if user is not None and subscription.kind == PATTERN:
            return user.can_access_channel_pattern(subscription.name)
        return user is not None and user.can_access_channel(subscription.name)

    def _must_follow_task(self, subscription: Subscription | None) -> bool:
        """EXEC calls `hold_pushes` before its local commands, so earlier messages precede it."""
        is_exempt = subscription is not None and self.session.last_command == "exec"
        return self._task is not None and not is_exempt

    def _get_held_push_bytes(self) -> i64:
        size_bytes = self._push_buffer.size_bytes + self._queued_push_bytes
        return size_bytes + self.unsubscriptions.size_bytes

    def _take_held_pushes(self) -> ReplySequence:
        self._is_publishing = False
        return self._push_buffer.take_messages()

    # Closing.

    def close_when_done(self) -> None:
        self._is_closing = True
        self.postponed_args = None
        self.schedule_flush()

    def close_as_unavailable(self) -> None:
        """Reply to the commands received so far without waiting for a quorum, and then close."""
        if self.is_disconnected or self._close_timer is not None:
            return
        loop = asyncio.get_running_loop()
        self._close_timer = loop.call_later(_UNAVAILABLE_TIMEOUT_SECONDS, self.abort)
        self.no_quorum_end_offset = self.parser.received_bytes
        if self.context.node.is_blocked(self):
            # Send no reply: client libraries retry after a disconnect, but raise on an error reply.
            self.close_when_done()
            self.unblock_request(ReplySequence([]))
        elif self._task is not None and self.is_waiting_for_replicas():
            self._task.cancel()
            self.close_when_done()
        self.schedule_flush()

    def abort(self) -> None:
        """Close immediately, discarding unsent replies."""
        self._unregister_connection()
        self.socket.transport.abort()

    def schedule_abort(self) -> None:
        """Free the buffers now and abort later. Safe to call while replies are being delivered."""
        self.is_disconnected = self._is_closing = True
        self._free_buffers()
        asyncio.get_running_loop().call_soon(self.abort)

    def _close_after_quorum_error(self, error: CommandError) -> None:
        if error.text in _QUORUM_ERROR_TEXTS and not self.context.node.is_available:
            self.close_as_unavailable()

    def _abort_with_error(self, error: Exception) -> None:
        if isinstance(error, CorruptionError):
            self.context.node.fail(error)
        elif isinstance(error, ReplyExpiredError):
            self.socket.drop_client("the entries of a long reply expired before they were read")
        else:
            log.error("unexpected exception in a RESP command", exc_info=error)
        self.abort()

    def _unregister_connection(self) -> None:
        """Remove this connection from the node and the port, and cancel its task and timers."""
        if self._is_unregistered:
            return
        self._is_unregistered = self._is_closing = True
        self.context.node.disconnect(self)
        self.port_connections.pop(self.id, None)
        self.context.subscriptions.unsubscribe_all(self)
        self.context.monitor_feed.remove_receiver(self.id)
        self.stop_tracking()
        self.session.cancel_login_timer()
        if self._task is not None:
            self._task.cancel()
        if self._close_timer is not None:
            self._close_timer.cancel()
        self._free_buffers()

    def _free_buffers(self) -> None:
        """A connection is in a reference cycle, so it may be collected long after it closes."""
        self.parser.clear()
        self.encoder.clear()
        self.session.clear()
        self.postponed_args = self.blocking_request = None
        self._pending_requests.clear()
        self._take_held_pushes()
        self.socket.release_resources()
