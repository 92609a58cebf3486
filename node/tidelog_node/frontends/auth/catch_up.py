"""Waits that make this node's replica of the ACL users up to date."""

import asyncio
from typing import Final

from tidelog_node.frontends.node import Node
from tidelog_node.protocol.replies import CommandError
from tidelog_node.replication.quorum_errors import NOT_EXECUTED
from tidelog_node.state_machine.transaction import PrecomputedReply

_CATCH_UP_TIMEOUT_SECONDS: Final = 3.0
_POLL_INTERVAL_SECONDS: Final = 0.005


async def wait_for_read_barrier(node: Node) -> None:
    """Wait until `node` has applied every write acknowledged so far. Raises NOQUORUM."""
    (reply,) = await node.execute_many([PrecomputedReply(None)])
    if isinstance(reply, CommandError):
        raise CommandError(reply.text)


class CatchUpWaiter:
    """Waits for the node to become ready, with one polling task for any number of callers."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._poll_task: asyncio.Task[None] | None = None

    async def wait_until_ready(self) -> None:
        """Raises NOQUORUM if the node is not ready within `_CATCH_UP_TIMEOUT_SECONDS`."""
        if self._node.is_ready:
            return
        if self._poll_task is None or self._poll_task.done():
            self._poll_task = asyncio.create_task(self._poll_until_ready())
        await asyncio.wait([self._poll_task], timeout=_CATCH_UP_TIMEOUT_SECONDS)
        if not self._node.is_ready:
            raise CommandError(NOT_EXECUTED.text)

    async def _poll_until_ready(self) -> None:
        while not self._node.is_ready:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
