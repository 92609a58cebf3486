"""Commits a message's ack together with appends, if its delivery still owns the entry."""

from collections.abc import Awaitable, Callable
from typing import Self

from tidelog import _wire as wire
from tidelog._append import create_single_entry_batch
from tidelog._modes import Async, Handle, M, Sync
from tidelog.entries import Fields, Name, NewEntry
from tidelog.ids import EntryId
from tidelog.v1.groups_pb2 import CommitRequest


class Transaction(Handle[M]):
    """The context manager that `message.transaction()` returns, for `with` or `async with`.

    Leaving the block commits the ack and the appends atomically. If the delivery no longer owns
    its entry, that raises `NotOwnerError` and changes nothing. If the block raises, nothing is
    sent.
    """

    def __init__(
        self, mode: M, commit: Callable[[list[CommitRequest.Append]], Awaitable[list[EntryId]]]
    ) -> None:
        super().__init__(mode)
        #: After the commit, the IDs of the appended entries, in order.
        self.ids: list[EntryId] = []
        self._commit = commit
        # None outside the block.
        self._appends: list[CommitRequest.Append] | None = None

    def stream(self, name: Name) -> "TransactionStream":
        return TransactionStream(wire.encode_name(name), self._add_append)

    def __enter__(self: "Transaction[Sync]") -> "Transaction[Sync]":
        if not isinstance(self._mode, Sync):
            raise TypeError("use `async with` for a transaction of an asyncio client")
        self._appends = []
        return self

    def __exit__(self: "Transaction[Sync]", error_type: object, *exc_info: object) -> None:
        self._mode.run(self._finish_block(should_commit=error_type is None))

    async def __aenter__(self) -> Self:
        self._appends = []
        return self

    async def __aexit__(self: "Transaction[Async]", error_type: object, *exc_info: object) -> None:
        await self._finish_block(should_commit=error_type is None)

    def _add_append(self, append: CommitRequest.Append) -> None:
        if self._appends is None:
            raise RuntimeError("a transaction accepts appends only inside its `with` block")
        self._appends.append(append)

    async def _finish_block(self, should_commit: bool) -> None:
        appends, self._appends = self._appends or [], None
        if should_commit:
            self.ids = await self._commit(appends)


class TransactionStream:
    """A stream that a transaction appends to. Get one from `transaction.stream(name)`."""

    def __init__(self, key: bytes, add_append: Callable[[CommitRequest.Append], None]) -> None:
        self._key = key
        self._add_append = add_append

    def append(self, fields: Fields) -> None:
        """Queue an entry for the commit. Under asyncio, this is not awaited."""
        if isinstance(fields, NewEntry):
            raise TypeError("an entry in a transaction cannot have an ID or an idempotency key")
        encoded_fields = create_single_entry_batch(fields).build_fields()
        self._add_append(CommitRequest.Append(stream=self._key, fields=encoded_fields))
