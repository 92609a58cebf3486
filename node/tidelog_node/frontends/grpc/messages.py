"""Reads and writes the messages of one gRPC call, within the node's memory budgets."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Final, Protocol

from google.protobuf.message import DecodeError, Message

from tidelog_node.frontends.grpc.columns import PAGE_BYTES
from tidelog_node.frontends.grpc.connections import ClientConnection
from tidelog_node.frontends.grpc.errors import CallAbortedError
from tidelog_node.frontends.grpc.inbound import InboundStream
from tidelog_node.frontends.grpc.memory import Reservation, ReservationBudget
from tidelog_node.protocol.replies import CommandError

# A message up to this size is part of the overhead that is counted for each call.
_SMALL_MESSAGE_BYTES: Final = 4096


class CallContext(Protocol):
    """The part of the gRPC library's `ServicerContext` that the framed protocol also provides."""

    async def read(self) -> object: ...
    async def write(self, message: bytes) -> None: ...


class MessageLimits:
    """The size limits and memory budgets that apply to the calls of a service."""

    def __init__(
        self,
        max_request_bytes: int,
        max_inflated_bytes: int,
        request_budget: ReservationBudget,
        response_budget: ReservationBudget,
        blocked_request_budget: ReservationBudget,
    ) -> None:
        self.max_request_bytes = max_request_bytes
        # The limit on a compressed request's worst-case decompressed size.
        self.max_inflated_bytes = max_inflated_bytes
        self.request_budget = request_budget
        self.response_budget = response_budget
        # For the requests of blocked reads. Nothing waits for it, so its holders are never evicted.
        self.blocked_request_budget = blocked_request_budget


class MessageChannel:
    """Receives and sends the protobuf messages of one call, and reserves memory for them."""

    def __init__(
        self,
        context: CallContext,
        metadata: dict[str, Any],
        connection: ClientConnection,
        stream: InboundStream,
        request_type: Any,
        limits: MessageLimits,
    ) -> None:
        self.context = context
        self.metadata = metadata
        self.connection = connection
        self.stream = stream
        # The decompressed size of the last request received.
        self.request_bytes = 0
        # Held from reading a request until the next is read or the call ends.
        self._request_reservation = Reservation(connection)
        # Replaces `_request_reservation` once the request blocks.
        self._blocked_request_reservation = Reservation(connection)
        self._is_reading = False
        self._response_reservation = Reservation(connection)
        self._request_type = request_type
        self._limits = limits

    async def receive(self) -> Any:
        """Return the client's next message, or None once the client has half-closed."""
        limits, reservation = self._limits, self._request_reservation
        self._release_request()
        header = await self.stream.wait_for_message()
        if header is None:
            return None
        _check_size(header.wire_bytes, limits.max_request_bytes)
        _check_size(header.max_decoded_bytes, limits.max_inflated_bytes)
        self._is_reading = True
        if header.max_decoded_bytes > _SMALL_MESSAGE_BYTES:
            await limits.request_budget.acquire(reservation, header.max_decoded_bytes)
        self.stream.mark_requested(header)
        with reservation:
            data = await self.context.read()
        self._is_reading = False
        if not isinstance(data, bytes):
            return None
        if header.is_compressed:
            _check_size(len(data), limits.max_request_bytes)
            is_small = len(data) <= _SMALL_MESSAGE_BYTES
            limits.request_budget.resize(reservation, 0 if is_small else len(data))
        self.request_bytes = len(data)
        try:
            return self._request_type.FromString(data)
        except DecodeError:
            raise CommandError(
                f"ERR the request is not a valid {self._request_type.__name__} message".encode()
            ) from None

    async def receive_first(self) -> Any:
        """Return the client's first message. Raise `CommandError` if it sent none."""
        message = await self.receive()
        if message is None:
            raise CommandError(b"ERR the call has no request")
        return message

    async def send(self, message: Message) -> None:
        """Send `message`, subject to flow control. Only one task may send at a time."""
        data, reservation = message.SerializeToString(), self._response_reservation
        if reservation.byte_count and len(data) > reservation.byte_count:
            self._limits.response_budget.resize(reservation, len(data))
        with self._request_reservation, reservation:
            await self.context.write(data)

    async def reserve_response(self) -> None:
        """Reserve the memory to build and send large messages, one at a time.

        It is held until `release_response`, or until the call ends.
        """
        await self._limits.response_budget.acquire(self._response_reservation, PAGE_BYTES)

    def release_response(self) -> None:
        self._limits.response_budget.resize(self._response_reservation, 0)

    def retain_request(self) -> AbstractContextManager[None]:
        """Return the context in which to block, for as long as the client has requested.

        The request moves to the budget of blocked requests, so that it delays no other call. Only
        if that budget is full does the request count as stalled, and risk eviction.
        """
        limits, byte_count = self._limits, self._request_reservation.byte_count
        # A message still being read is a later message, as in Consume, and has its own timeout.
        if byte_count == 0 or self._is_reading:
            return nullcontext()
        if limits.blocked_request_budget.try_acquire(self._blocked_request_reservation, byte_count):
            limits.request_budget.resize(self._request_reservation, 0)
            return nullcontext()
        return self._request_reservation

    def close(self) -> None:
        self._release_request()
        self.release_response()

    def _release_request(self) -> None:
        self._limits.request_budget.resize(self._request_reservation, 0)
        if self._blocked_request_reservation.byte_count:
            self._limits.blocked_request_budget.resize(self._blocked_request_reservation, 0)


def _check_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        details = f"the message may take {byte_count} bytes, and the limit is {max_bytes}"
        raise CallAbortedError("RESOURCE_EXHAUSTED", details)
