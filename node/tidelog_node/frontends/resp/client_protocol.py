"""The asyncio protocol of a RESP connection: socket events in, dispatched commands out.

Every event ends in `flush`, which dispatches the commands that can start and then writes their
replies together, so a pipeline costs few system calls.
"""

import asyncio
from typing import Final, cast, final

from mypy_extensions import i64

from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.frontends.resp.context import RespContext
from tidelog_node.frontends.resp.dispatch import dispatch_next_command
from tidelog_node.frontends.resp.parser import ForeignProtocolError, ProtocolError
from tidelog_node.frontends.resp.socket_io import ClientSocket
from tidelog_node.monotonic_clock import read_monotonic_seconds
from tidelog_node.protocol.replies import NULL_ARRAY, CommandError

TOO_MANY_CLIENTS_ERROR: Final = b"ERR max number of clients reached"

# A connection yields to the event loop after this many commands or append batches...
_MAX_DISPATCHES_PER_FLUSH: Final = 1024
# ...or after this much parsing. A work unit is one argument, or `_BYTES_PER_WORK_UNIT` of input.
_MAX_WORK_UNITS_PER_SLICE: Final = 32 * 1024
_BYTES_PER_WORK_UNIT: Final = 128
_MAX_DELAYED_OUTPUT_BYTES: Final = 16 * 1024
# How many sockets above the connection limit may stay open until their client reads the error.
_MAX_LINGERING_SOCKETS: Final = 32


@final
class RespProtocol(Connection):
    """Drives a `Connection` from the event loop, with fair scheduling and backpressure."""

    def __init__(
        self,
        context: RespContext,
        handlers: dict[str, Handler],
        port_connections: dict[int, Connection],
    ) -> None:
        super().__init__(context, handlers, port_connections)
        # The value of `_get_work_units()` when this connection last yielded to the event loop.
        self._slice_start_units: i64 = 0
        # True if the input holds no complete command.
        self._needs_input = False
        self._is_flush_scheduled = False
        self._was_held_by_window = False

    # The callbacks of `asyncio.Protocol`.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        context = self.context
        self.socket = ClientSocket(
            cast(asyncio.Transport, transport),
            context,
            self.parser,
            self.encoder,
            self.schedule_flush,
            self.schedule_abort,
        )
        context.open_socket_count += 1
        can_linger = context.open_socket_count <= context.max_connections + _MAX_LINGERING_SOCKETS
        if not can_linger or len(self.port_connections) >= context.max_connections:
            self._reject_client(can_linger)
            return
        context.accepted_count += 1
        self.id = context.accepted_count
        self.port_connections[self.id] = self
        self.session.log_out(context.node.is_ready)

    def data_received(self, data: bytes) -> None:
        if not self._is_closing and self._close_timer is None:
            self.context.received_bytes += len(data)
            self.socket.account.transferred_bytes += len(data)
            self.last_active_at = read_monotonic_seconds()
            self.parser.feed(data)
            self.flush()

    def eof_received(self) -> bool:
        """Reply to the commands already received, but end any that block."""
        self.has_input_ended = True
        if self.is_disconnected:
            return False
        if self.context.node.is_blocked(self) or self.is_waiting_for_replicas():
            self._unregister_connection()
            return False
        if self.blocking_request is not None:
            self.unblock_request(NULL_ARRAY)
            self._is_closing = True
        self.flush()
        return self.socket.transport.can_write_eof()

    def connection_lost(self, error: Exception | None) -> None:
        self.context.open_socket_count -= 1
        self._unregister_connection()
        self.socket.release_resources()

    def pause_writing(self) -> None:
        self.encoder.is_write_paused = True

    def resume_writing(self) -> None:
        self.encoder.is_write_paused = False
        if not self.is_disconnected:
            self.socket.cancel_timer()
            self.schedule_flush()

    # Scheduling.

    def flush(self) -> None:
        """Dispatch commands, write replies, and then close, reschedule or adjust flow control."""
        if self.is_disconnected:
            return
        try:
            self._process_input()
            has_more_output = not self._should_delay_output() and self.socket.send_output()
        except Exception as error:
            self._abort_with_error(error)
            return
        self.parser.release_input()
        self._update_usage()
        if self.is_disconnected:
            return
        has_pending_requests = self._pending_requests.count > 0
        if self._needs_input and not has_pending_requests:
            self._pending_requests.window.reset_estimate()
        is_idle = not has_pending_requests and self._task is None
        if self._is_closing and is_idle and self.encoder.get_pending_bytes() == 0:
            self._unregister_connection()
            self.socket.close(self.has_input_ended)
            return
        if has_more_output or self._can_dispatch():
            self.schedule_flush()
        if not self.has_input_ended:
            self.socket.update_flow_control(
                self._needs_input or self._is_closing, self.blocking_request is not None
            )

    def schedule_flush(self) -> None:
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            asyncio.get_running_loop().call_soon(self._run_scheduled_flush)

    def _run_scheduled_flush(self) -> None:
        self._is_flush_scheduled = False
        self._slice_start_units = self._get_work_units()
        self.flush()

    def _should_delay_output(self) -> bool:
        """Whether to send a pipeline's first replies with the rest, which saves a system call.

        The reply window holds back all but its first commands. They get one delay, and none if
        the rest may block.
        """
        was_held = self._was_held_by_window
        self._was_held_by_window = self._pending_requests.window.is_full()
        return (
            was_held
            and not self._was_held_by_window
            and self._pending_requests.count > 0
            and self.blocking_request is None
            and self.encoder.get_pending_bytes() < _MAX_DELAYED_OUTPUT_BYTES
        )

    def _process_input(self) -> None:
        self._needs_input = False
        try:
            self._dispatch_commands()
        except ProtocolError as error:
            self.add_reply(CommandError(error.text))
            self.close_when_done()
        except ForeignProtocolError as protocol_name:
            self.socket.drop_client(f"received {protocol_name} instead of RESP")

    def _dispatch_commands(self) -> None:
        parser = self.parser
        replica = self.context.replica
        has_checked_node = acl_is_current = False
        for _ in range(_MAX_DISPATCHES_PER_FLUSH):
            if not self._can_dispatch():
                return
            if self.postponed_args is None and not parser.has_input():
                self._needs_input = True
                self._is_closing = self.has_input_ended or self._close_timer is not None
                return
            if self._get_work_units() - self._slice_start_units >= _MAX_WORK_UNITS_PER_SLICE:
                return
            if not has_checked_node:
                has_checked_node = True
                acl_is_current = replica.is_ready()
                if acl_is_current and replica.pipeline.backpressure.is_active:
                    self._is_backpressured = True
                    replica.pipeline.backpressure.on_drain(self._on_drain)
                    return
            dispatch_next_command(self, acl_is_current)

    def _can_dispatch(self) -> bool:
        if self._needs_input or self._is_closing or self._is_backpressured:
            return False
        if self._task is not None or self.blocking_request is not None:
            return False
        if self._pending_requests.count > 0 and (
            self.postponed_args is not None
            or self._pending_requests.is_full(self.parser.get_parsed_bytes())
        ):
            return False
        return not self.socket.is_output_full()

    def _get_work_units(self) -> i64:
        return self.parser.argument_count + self.parser.get_parsed_bytes() // _BYTES_PER_WORK_UNIT

    def _on_drain(self) -> None:
        self._is_backpressured = False
        self.flush()

    def _reject_client(self, can_linger: bool) -> None:
        context = self.context
        context.rejected_count += 1
        context.logger.warn("connection limit reached", max_connections=context.max_connections)
        self.encoder.add_reply(CommandError(TOO_MANY_CLIENTS_ERROR))
        # Treating the input as ended closes the socket without waiting for the client's EOF.
        self.has_input_ended = not can_linger
        self._is_closing = True
        self.flush()
