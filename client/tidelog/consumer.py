"""The iterator over a consumer's messages."""

from collections.abc import AsyncIterator, Iterator
from typing import Self

from tidelog._modes import Async, Handle, M, Sync, procedure
from tidelog._subscription import Subscription
from tidelog.message import Message


class Consumer(Handle[M]):
    """The iterator that `group.consume(...)` returns, for `for` or `async for`.

    It is closed on leaving a `for` loop or a `with` block, or on closing the client. After a
    `break` from `async for` it closes with a delay, so use `async with`.
    """

    def __init__(self, mode: M, subscription: Subscription) -> None:
        super().__init__(mode)
        self._subscription = subscription

    def __iter__(self: "Consumer[Sync]") -> Iterator[Message[Sync]]:
        run, subscription = self._mode.run, self._subscription
        try:
            while (messages := run(subscription.take_batch(0))) is not None:
                yield from messages
        finally:
            run(subscription.close())

    async def __aiter__(self: "Consumer[Async]") -> AsyncIterator[Message[Async]]:
        subscription = self._subscription
        try:
            while (messages := await subscription.take_batch(0)) is not None:
                for message in messages:
                    yield message
        finally:
            await subscription.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self: "Consumer[Sync]", *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self: "Consumer[Async]", *exc_info: object) -> None:
        await self.close()

    @procedure
    async def close(self) -> None:
        """Commit the acks and end the iteration. Another thread or task may call this.

        Entries that were fetched and never yielded return to the group, uncounted. Those that were
        yielded and not acknowledged stay pending for this consumer.
        """
        await self._subscription.close()
