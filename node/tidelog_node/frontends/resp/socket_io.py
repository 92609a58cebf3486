"""Flow control for a client's socket: when to read, when to write, and how to close."""

import asyncio
from collections.abc import Callable
from typing import Final

from mypy_extensions import i64

from tidelog_node.frontends.resp.context import RespContext
from tidelog_node.frontends.resp.encoder import Encoder
from tidelog_node.frontends.resp.memory_budget import SMALL_USAGE_BYTES, MemoryAccount, MemoryBudget
from tidelog_node.frontends.resp.parser import RespParser
from tidelog_node.limits import MIB

# Limits for a client that is not reading. Commands run until `MAX_OUTPUT_BYTES` are unsent, and
# then up to `_MAX_READ_AHEAD_BYTES` of input are buffered. Both are large because clients write a
# whole pipeline before they read.
MAX_OUTPUT_BYTES: Final = 32 * MIB
_MAX_READ_AHEAD_BYTES: Final = 128 * MIB
DEADLOCK_TIMEOUT_SECONDS: Final = 10.0
# The limit on buffered input, and on unsent output, for all other clients.
_DEFAULT_BUFFER_LIMIT_BYTES: Final = 256 * 1024
# Reduced to one chunk while `_CONTENDED_CONNECTION_COUNT` connections hold large buffers.
_CHUNKS_PER_SEND: Final = 4
_CONTENDED_CONNECTION_COUNT: Final = 32
# How long a closing connection may take to read its last replies.
_LINGER_TIMEOUT_SECONDS: Final = 5.0


class ClientSocket:
    """Moves bytes between a transport and a connection's buffers, within the memory budget."""

    def __init__(
        self,
        transport: asyncio.Transport,
        context: RespContext,
        parser: RespParser,
        encoder: Encoder,
        schedule_flush: Callable[[], None],
        schedule_abort: Callable[[], None],
    ) -> None:
        self.transport = transport
        self._schedule_abort = schedule_abort
        self._context = context
        self._parser = parser
        self._encoder = encoder
        self._write = transport.write
        self._is_reading = True
        self._budget: MemoryBudget = context.budget
        self.account = MemoryAccount(schedule_flush, self.drop_client)
        self._budget.open_account(self.account)
        self._timer: asyncio.TimerHandle | None = None

    def get_address(self, socket_info_name: str) -> bytes:
        """Return the "peername" or "sockname" address, formatted as Redis does."""
        host, port = (self.transport.get_extra_info(socket_info_name) or ("?", 0))[:2]
        return (f"[{host}]:{port}" if ":" in host else f"{host}:{port}").encode()

    def send_output(self) -> bool:
        """Write a few chunks. Return True if more output remains and can be written now."""
        encoder = self._encoder
        budget = self._budget
        remaining_chunk_count = (
            _CHUNKS_PER_SEND if len(budget.large_accounts) < _CONTENDED_CONNECTION_COUNT else 1
        )
        while (
            encoder.get_pending_bytes() > 0
            and not encoder.is_write_paused
            and not self.transport.is_closing()
        ):
            if remaining_chunk_count == 0:
                return True
            # Only the first segment needs more memory: each later one replaces its predecessor.
            needs_memory = encoder.has_lazy_parts() and len(encoder.loaded_buffer) == 0
            if needs_memory and not budget.try_acquire(self.account, budget.load_threshold_bytes):
                break
            data = encoder.take_chunk()
            self._context.sent_bytes += len(data)
            self.account.transferred_bytes += len(data)
            self._write(data)
            remaining_chunk_count -= 1
        return False

    def is_output_full(self) -> bool:
        """Return True if so much output is unsent that no more commands should start."""
        pending_bytes = self._encoder.get_pending_bytes()
        if pending_bytes < _DEFAULT_BUFFER_LIMIT_BYTES:
            return False
        if (
            not self._encoder.is_write_paused
            or not self._parser.is_authenticated
            or pending_bytes >= MAX_OUTPUT_BYTES
        ):
            return True
        return not self._budget.can_grow(self.account, self._budget.input_threshold_bytes)

    def update_usage(self, request_bytes: i64) -> None:
        """Report the buffers and `request_bytes` to the budget, which may evict this connection."""
        other_bytes = request_bytes + self._parser.get_memory_bytes()
        if self._encoder.is_write_paused:
            other_bytes += self.transport.get_write_buffer_size()
        self._budget.update_usage(
            self.account,
            other_bytes + self._encoder.get_pending_bytes(),
            other_bytes + self._encoder.get_private_bytes(),
        )

    def update_flow_control(self, needs_input: bool, is_blocked: bool) -> None:
        """Pause or resume reading, depending on how much input is buffered.

        Reading ahead prevents a deadlock with a client that writes without reading, and detects the
        disconnect of a blocked client.
        """
        buffered_bytes = i64(0) if needs_input else self._parser.get_unparsed_bytes()
        is_write_paused = self._encoder.is_write_paused
        can_read_ahead = (is_write_paused or is_blocked) and self._parser.is_authenticated
        is_full = buffered_bytes > (
            _MAX_READ_AHEAD_BYTES if can_read_ahead else _DEFAULT_BUFFER_LIMIT_BYTES
        )
        should_read = not is_full and (
            self.account.usage_bytes <= SMALL_USAGE_BYTES
            or self._budget.try_acquire(self.account, self._budget.input_threshold_bytes)
        )
        if should_read != self._is_reading:
            self._is_reading = should_read
            if should_read:
                self.transport.resume_reading()
            else:
                self.transport.pause_reading()
        if not (is_full and is_write_paused):
            self.cancel_timer()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(
                DEADLOCK_TIMEOUT_SECONDS, self._on_deadlock_timeout
            )

    def cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def close(self, has_input_ended: bool) -> None:
        """Close the socket gracefully, so that the client receives all written output."""
        self.release_resources()
        if self.transport.is_closing():
            return
        self._timer = asyncio.get_running_loop().call_later(
            _LINGER_TIMEOUT_SECONDS, self.transport.abort
        )
        if has_input_ended or not self.transport.can_write_eof():
            self.transport.close()
        else:
            # Closing with unread input would send a TCP reset, which can discard the last reply.
            self.transport.write_eof()
            self.transport.resume_reading()

    def drop_client(self, reason: str) -> None:
        """Log `reason` and abort the connection."""
        host = self.get_address("peername").decode().rpartition(":")[0]
        self._context.logger.warn("RESP client dropped", host=host, reason=reason)
        self._schedule_abort()

    def release_resources(self) -> None:
        self.cancel_timer()
        self._budget.close_account(self.account)

    def _on_deadlock_timeout(self) -> None:
        self.drop_client(
            f"input buffer full and no output read for {DEADLOCK_TIMEOUT_SECONDS:.0f} s"
        )
