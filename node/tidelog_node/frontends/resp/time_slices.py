"""Time slicing, which keeps a long local command from blocking the event loop."""

import asyncio
from collections.abc import Callable, Generator
from typing import Final, TypeAlias

from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.frontends.resp.replies import DeferredReply
from tidelog_node.monotonic_clock import read_monotonic_seconds
from tidelog_node.protocol.replies import Reply

# A generator that yields wherever it may be suspended, and returns a reply or a `DeferredReply`.
SlicedCommand: TypeAlias = Generator[None, None, Reply]

_SLICE_SECONDS: Final = 0.005


def create_sliced_handler(
    start_command: Callable[[Connection, list[bytes]], SlicedCommand],
    needs_current_acl: bool = False,
) -> Handler:
    """Wrap a generator function. A command that finishes in its first slice needs no task."""

    def execute(connection: Connection, args: list[bytes]) -> Reply:
        command = start_command(connection, args)
        is_done, reply = _run_slice(command)
        return reply if is_done else DeferredReply(_run_remaining_slices(command))

    return Handler(execute, needs_current_acl=needs_current_acl)


def _run_slice(command: SlicedCommand) -> tuple[bool, Reply]:
    """Run `command` for one time slice. Return whether it finished, and if so its reply."""
    deadline = read_monotonic_seconds() + _SLICE_SECONDS
    try:
        while read_monotonic_seconds() < deadline:
            next(command)
    except StopIteration as stop:
        return True, stop.value
    return False, None


async def _run_remaining_slices(command: SlicedCommand) -> Reply:
    while True:
        await asyncio.sleep(0)
        is_done, reply = _run_slice(command)
        if is_done:
            return await reply.coroutine if isinstance(reply, DeferredReply) else reply
