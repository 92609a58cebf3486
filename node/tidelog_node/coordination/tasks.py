"""Runs coroutines on a `Host` instead of on asyncio, so that the simulation can run them too."""

from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any, Generic, TypeVar

from tidelog_node.cluster.host import Host

_ResultT = TypeVar("_ResultT")


class CallbackResult(Generic[_ResultT]):
    """Awaiting it calls `start` with a callback, and returns what that callback receives."""

    def __init__(self, start: Callable[[Callable[[_ResultT], None]], object]) -> None:
        self._start = start

    def __await__(self) -> Generator[Any, _ResultT, _ResultT]:
        return (yield self._start)


def start_task(
    host: Host,
    coroutine: Coroutine[Any, Any, _ResultT],
    on_done: Callable[[_ResultT], None] | None = None,
) -> None:
    """Run `coroutine`, which awaits only `CallbackResult`. An exception from it stops the node."""

    def run_step(value: object) -> None:
        try:
            start = coroutine.send(value)
        except StopIteration as stop:
            if on_done is not None:
                on_done(stop.value)
        else:
            # A callback may run during a command, so the task resumes afterwards.
            start(lambda result: host.call_soon(partial(run_step, result)))

    run_step(None)


async def sleep(host: Host, delay_ms: int) -> None:
    await CallbackResult[None](lambda resume: host.call_later(delay_ms, partial(resume, None)))
