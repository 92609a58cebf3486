"""Runs a front end's long computation in time slices, so that it cannot delay Raft heartbeats."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Final, TypeVar, cast

from greenlet import greenlet

from tidelog_node.preemption import Preemption

# A request with more arguments than this can take over 5 ms to parse or encode.
LARGE_REQUEST_ARGUMENT_COUNT: Final = 10_000

_SLICE_SECONDS: Final = 0.005
_WORK_UNITS_PER_CHECK: Final = 500

_ResultT = TypeVar("_ResultT")


async def call_preemptibly(function: Callable[[Preemption], _ResultT]) -> _ResultT:
    """Return the result of `function`, suspending it wherever it reports work.

    The event loop runs meanwhile, so `function` must not access the state machine.
    """
    task = greenlet(function)
    deadline = monotonic() + _SLICE_SECONDS

    def suspend_if_due() -> None:
        if monotonic() >= deadline:
            assert task.parent is not None
            task.parent.switch()

    preemption = Preemption()
    preemption.set_check(suspend_if_due, _WORK_UNITS_PER_CHECK)
    try:
        result = task.switch(preemption)
        while not task.dead:
            await asyncio.sleep(0)
            deadline = monotonic() + _SLICE_SECONDS
            result = task.switch()
    finally:
        # After a cancellation: the garbage collector cannot free a suspended greenlet.
        if not task.dead:
            task.throw()
    return cast(_ResultT, result)
