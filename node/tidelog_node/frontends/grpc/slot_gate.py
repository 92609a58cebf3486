"""Holds or rejects the requests that a shard's node cannot execute yet."""

import asyncio
from contextlib import suppress
from typing import Final

from tidelog_node.commands.request import Request
from tidelog_node.frontends.node import Node
from tidelog_node.keyspace.slots import INCOMING, get_slot
from tidelog_node.protocol.replies import CommandError
from tidelog_node.sharding.store import SLOTS_CHANGED

_MAX_HOLD_SECONDS: Final = 1.0
_NOT_INITIALIZED: Final = (
    b"TRYAGAIN this node is configured with --shard, but is not a shard yet; see its log"
)
_DATABASE_NOT_ZERO: Final = b"ERR a cluster with shards has only database 0, not %d"


class SlotGate:
    """The state machine checks the slots of every request. This only avoids needless MOVEDs."""

    def __init__(self, node: Node) -> None:
        self._shards = node.shards
        self._slots_changed = asyncio.Event()
        node.events.add_listener(SLOTS_CHANGED, self._handle_slot_change)

    async def admit_request(self, request: Request, db: int) -> None:
        """Raise `CommandError`, or wait briefly while a slot of `request` is about to arrive."""
        if db != 0:
            raise CommandError(_DATABASE_NOT_ZERO % db)
        if not self._shards.slots.is_sharded:
            raise CommandError(_NOT_INITIALIZED)
        if INCOMING not in self._shards.slots.states:
            return
        slots = set(map(get_slot, set(request.get_keys())))
        with suppress(TimeoutError):
            async with asyncio.timeout(_MAX_HOLD_SECONDS):
                while INCOMING in map(self._shards.slots.states.__getitem__, slots):
                    await self._slots_changed.wait()

    def _handle_slot_change(self, details: list[bytes]) -> None:
        self._slots_changed.set()
        self._slots_changed = asyncio.Event()
