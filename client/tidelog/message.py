"""An entry that a group has delivered, with its ack, nack and transaction methods."""

from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, Generic, Protocol, overload

from tidelog._modes import Async, M, Sync
from tidelog.entries import Entry, NackMode

if TYPE_CHECKING:
    from tidelog.transaction import Transaction


class Acknowledger(Protocol):
    """Sends acks and nacks. Under asyncio, the results of `ack` and `nack` are awaitable."""

    def ack(self, message: "Message[Any]") -> Any: ...
    def nack(
        self, message: "Message[Any]", mode: NackMode, delay_ms: int | None, reason: str | None
    ) -> Any: ...
    def create_transaction(self, message: "Message[Any]") -> "Transaction[Any]": ...


class Message(Entry, Generic[M], frozen=True, gc=False):
    """An entry that a group has delivered. It stays pending until it is acknowledged."""

    _acknowledger: Acknowledger
    #: The idle time and delivery count before this delivery. At cluster version 1, only reads with
    #: `claim_idle_ms` set them.
    idle_ms: int | None = None
    earlier_deliveries: int | None = None
    #: Identifies this delivery in a nack, a lease extension or a commit; 0 at cluster version 1.
    delivery_token: int = 0

    @property
    def delivery_count(self) -> int:
        """The number of deliveries, including this one. A deleted entry's read does not count."""
        return (self.earlier_deliveries or 0) + (not self.deleted)

    @overload
    def ack(self: "Message[Sync]") -> None: ...
    @overload
    def ack(self: "Message[Async]") -> Awaitable[None]: ...
    def ack(self) -> Any:
        """Acknowledge the entry. A running `consume` sends acks in batches, within 10 ms."""
        return self._acknowledger.ack(self)

    @overload
    def nack(
        self: "Message[Sync]",
        mode: NackMode = ...,
        *,
        delay_ms: int | None = ...,
        reason: str | None = ...,
    ) -> None: ...
    @overload
    def nack(
        self: "Message[Async]",
        mode: NackMode = ...,
        *,
        delay_ms: int | None = ...,
        reason: str | None = ...,
    ) -> Awaitable[None]: ...
    def nack(
        self, mode: NackMode = "fail", *, delay_ms: int | None = None, reason: str | None = None
    ) -> Any:
        """Release the entry for a retry, unless a later delivery owns it. See `Group.nack`."""
        return self._acknowledger.nack(self, mode, delay_ms, reason)

    def transaction(self) -> "Transaction[M]":
        """Return a context manager that commits this entry's ack together with appends."""
        return self._acknowledger.create_transaction(self)

    __repr__ = Entry.__repr__
