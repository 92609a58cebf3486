"""Lets one definition of each method serve blocking code, asyncio and pipelines.

A method returns a description of its work. The mode of its handle determines the caller's result:

    decorator   method returns     Sync          Async              Queued
    operation   Op[T]              T             Coroutine[T]       Later[T]
    paged       Pages[T]           Iterator[T]   AsyncIterator[T]   Later[list[T]]
    procedure   Coroutine[T]       T             Coroutine[T]       (not allowed)
"""

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from tidelog._engine import Engine
from tidelog._op import Op
from tidelog._tasks import run_blocking

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
P = ParamSpec("P")

AnyCoroutine: TypeAlias = Coroutine[Any, Any, T]


def require_positive(name: str, value: int) -> int:
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value!r}")
    return value


@dataclass
class Pages(Generic[T]):
    """A paginated listing.

    `fetch(cursor, count)` builds an operation that returns one page and the next cursor, or None
    for the cursor after the last page.
    """

    fetch: Callable[[Any, int], Op[tuple[list[T], Any]]]
    cursor: Any
    limit: int | None
    page_size: int

    def __post_init__(self) -> None:
        require_positive("page_size", self.page_size)
        if self.limit is not None and self.limit < 0:
            raise ValueError(f"limit must not be negative, not {self.limit}")

    async def fetch_next_page(self, engine: Engine) -> list[T] | None:
        if self.cursor is None or self.limit == 0:
            return None
        count = min(self.page_size, self.limit or self.page_size)
        items, self.cursor = await self._fetch_items(engine, count)
        if self.limit is not None:
            items = items[: self.limit]
            self.limit -= len(items)
        return items

    async def _fetch_items(self, engine: Engine, count: int) -> tuple[list[T], Any]:
        return await engine.perform(self.fetch(self.cursor, count))


class Later(Generic[T]):
    """The result of an operation in a pipeline."""

    def __init__(self, op: Op[T]) -> None:
        self.op = op
        self.outcomes: list[T | Exception] = []

    def result(self) -> T:
        """Return the operation's result, or raise its error."""
        if not self.outcomes:
            raise RuntimeError("the pipeline has not been executed")
        if isinstance(self.outcomes[0], Exception):
            raise self.outcomes[0]
        return self.outcomes[0]


class _CompletedAwaitable:
    """An awaitable that completes immediately."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class Mode:
    """Determines how a handle's methods run: blocking, as coroutines, or queued in a pipeline."""

    #: The return value of a method that has no result and has already completed.
    completed_result: Any = None

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def run(self, coroutine: AnyCoroutine[Any]) -> Any:
        raise NotImplementedError

    def iterate_pages(self, pages: Pages[Any]) -> Any:
        raise NotImplementedError

    def perform(self, op: Op[Any]) -> Any:
        return self.run(self.engine.perform(op))

    def add_setup_operation(self, op: Op[Any]) -> None:
        """Run `op` before any later operation. For methods that are not awaited."""
        self.engine.setup_operations.append(op)

    def get_direct_mode(self) -> "Mode":
        """Return the mode for objects that outlive a pipeline, such as the messages it read."""
        return self


class Sync(Mode):
    """The blocking mode: methods return their result."""

    def run(self, coroutine: AnyCoroutine[T]) -> T:
        return run_blocking(coroutine)

    def iterate_pages(self, pages: Pages[T]) -> Iterator[T]:
        while (items := self.run(pages.fetch_next_page(self.engine))) is not None:
            yield from items

    def add_setup_operation(self, op: Op[Any]) -> None:
        self.perform(op)


class Async(Mode):
    """The asyncio mode: methods are awaited, and listings are iterated with `async for`."""

    completed_result = _CompletedAwaitable()

    def run(self, coroutine: AnyCoroutine[T]) -> AnyCoroutine[T]:
        return coroutine

    async def iterate_pages(self, pages: Pages[T]) -> AsyncIterator[T]:
        while (items := await pages.fetch_next_page(self.engine)) is not None:
            for item in items:
                yield item


class Queued(Mode):
    """The pipeline mode: methods queue their operation and return a `Later`."""

    def __init__(self, parent: Mode) -> None:
        super().__init__(parent.engine)
        self.queued: list[Later[Any]] = []
        self._parent = parent

    def run(self, coroutine: AnyCoroutine[Any]) -> Any:
        coroutine.close()
        raise TypeError("this method sends several requests, so it cannot be part of a pipeline")

    def iterate_pages(self, pages: Pages[T]) -> Later[list[T]]:
        if not pages.limit:
            raise ValueError("a listing in a pipeline is a single page, so it needs a limit")
        op = pages.fetch(pages.cursor, pages.limit)
        decode: Any = lambda responses: op.decode(responses)[0]  # noqa: E731
        first_page: Op[Any] = replace(op, decode=decode)
        return self.perform(first_page)

    def perform(self, op: Op[T]) -> Later[T]:
        if op.block_ms is not None:
            raise ValueError("a read in a pipeline cannot block")
        self.queued.append(Later(op))
        return self.queued[-1]

    def get_direct_mode(self) -> Mode:
        return self._parent


M = TypeVar("M", bound=Mode, covariant=True)


class Handle(Generic[M]):
    """The base class of clients, streams, groups and consumers. It holds their mode."""

    def __init__(self, mode: M) -> None:
        self._mode = mode


H = TypeVar("H", bound=Handle[Any])


class _Procedure(Protocol[P, T_co]):
    @overload
    def __get__(self, handle: Handle[Sync], owner: Any) -> Callable[P, T_co]: ...
    @overload
    def __get__(self, handle: Handle[Async], owner: Any) -> Callable[P, AnyCoroutine[T_co]]: ...


class _Operation(Protocol[P, T]):
    @overload
    def __get__(self, handle: Handle[Sync], owner: Any) -> Callable[P, T]: ...
    @overload
    def __get__(self, handle: Handle[Async], owner: Any) -> Callable[P, AnyCoroutine[T]]: ...
    @overload
    def __get__(self, handle: Handle[Queued], owner: Any) -> Callable[P, Later[T]]: ...


class _Paged(Protocol[P, T]):
    @overload
    def __get__(self, handle: Handle[Sync], owner: Any) -> Callable[P, Iterator[T]]: ...
    @overload
    def __get__(self, handle: Handle[Async], owner: Any) -> Callable[P, AsyncIterator[T]]: ...
    @overload
    def __get__(self, handle: Handle[Queued], owner: Any) -> Callable[P, Later[list[T]]]: ...


def _wrap_method(mode_method_name: str, describe: Callable[..., Any]) -> Any:
    @functools.wraps(describe)
    def call_method(self: Handle[Mode], *args: Any, **kwargs: Any) -> Any:
        return getattr(self._mode, mode_method_name)(describe(self, *args, **kwargs))

    return call_method


def operation(describe: Callable[Concatenate[H, P], Op[T]]) -> _Operation[P, T]:
    method: _Operation[P, T] = _wrap_method("perform", describe)
    return method


def paged(describe: Callable[Concatenate[H, P], Pages[T]]) -> _Paged[P, T]:
    method: _Paged[P, T] = _wrap_method("iterate_pages", describe)
    return method


def procedure(describe: Callable[Concatenate[H, P], AnyCoroutine[T]]) -> _Procedure[P, T]:
    method: _Procedure[P, T] = _wrap_method("run", describe)
    return method
