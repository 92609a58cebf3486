"""Redis Cluster's routing: whether this shard serves a command, and where the client goes if not.

The state machine checks every request again, and only its answer is authoritative. Checking first
keeps redirected commands out of the log, and lets a shard without a quorum redirect them.
"""

import asyncio
from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from tidelog_node.commands.flags import GLOBAL
from tidelog_node.commands.request import CommandSpec, Request
from tidelog_node.frontends.node import Node
from tidelog_node.frontends.preemptible_call import LARGE_REQUEST_ARGUMENT_COUNT
from tidelog_node.keyspace.slots import (
    INCOMING,
    MOVED_PREFIX,
    SERVED,
    SLOT_COUNT,
    get_common_slot,
    get_slot,
)
from tidelog_node.protocol.replies import AppendBatchReply, CommandError, Reply
from tidelog_node.replication.quorum_errors import NOT_EXECUTED
from tidelog_node.sharding.store import SLOTS_CHANGED
from tidelog_node.state_machine.transaction import Transaction

# Cluster clients retry CLUSTERDOWN, and none retries NOQUORUM. Both mean that nothing ran.
SHARD_DOWN: Final = (
    b"CLUSTERDOWN this node cannot reach a majority of its shard; the command was not executed"
)
NOT_INITIALIZED: Final = b"CLUSTERDOWN this node's cluster has not become a shard yet"
_SLOT_INCOMING: Final = b"CLUSTERDOWN slot %d is being moved; the command was not executed"

# The slot of a command that has no keys.
NO_SLOT: Final = -1

_HOLD_TIMEOUT_SECONDS: Final = 3.0
_MAX_BARE_REDIRECT_BYTES: Final = len(b"MOVED %d" % SLOT_COUNT)


@final
class SlotRouter:
    """A copy of this node's slot table. Without shards, callers only read `is_enabled`."""

    def __init__(self, node: Node, is_sentinel: bool) -> None:
        self.is_enabled = False
        self.states = bytes([SERVED]) * SLOT_COUNT
        # Called with the new `states`, during a command, when this shard stops serving any slot.
        self.loss_listeners: list[Callable[[bytes], None]] = []
        self._node = node
        self._is_initialized = False
        self._changed = asyncio.Event()
        if not is_sentinel:
            self._refresh([])
            node.events.add_listener(SLOTS_CHANGED, self._refresh)
            node.events.add_listener("restored", self._refresh)

    def serves_keys(self, keys: list[bytes]) -> bool:
        return all(self.states[get_slot(key)] == SERVED for key in keys)

    def must_hold(self, slot: i64) -> bool:
        """Whether this shard is about to serve `slot`, so that a redirection would come back."""
        return not self._is_initialized or (slot != NO_SLOT and self.states[slot] == INCOMING)

    async def wait_while_held(self, slot: i64) -> bool:
        """Return False if `must_hold` is still true after `_HOLD_TIMEOUT_SECONDS`."""
        try:
            async with asyncio.timeout(_HOLD_TIMEOUT_SECONDS):
                while self.must_hold(slot):
                    await self._changed.wait()
        except TimeoutError:
            return False
        return True

    def check_slot(self, slot: i64) -> None:
        """Raise MOVED or CLUSTERDOWN unless this shard serves `slot`."""
        if self.must_hold(slot):
            raise CommandError(_SLOT_INCOMING % slot if self._is_initialized else NOT_INITIALIZED)
        if slot != NO_SLOT and self.states[slot] != SERVED:
            raise self._node.shards.build_redirect(slot)

    def translate_error(self, error: CommandError) -> CommandError:
        """Add the address to the state machine's MOVED, and replace NOQUORUM."""
        if not self.is_enabled:
            return error
        if error.text == NOT_EXECUTED.text:
            return CommandError(SHARD_DOWN)
        slot = _parse_bare_redirect(error)
        return error if slot == NO_SLOT else self._node.shards.build_redirect(slot)

    def translate_reply(self, request: Request, reply: Reply) -> Reply:
        """Apply `translate_error` to `reply`, or to the replies of the commands in `request`."""
        if isinstance(reply, CommandError):
            return self.translate_error(reply)
        if isinstance(reply, AppendBatchReply):
            self._translate_items(reply.parts)
        elif isinstance(request, Transaction) and isinstance(reply, list):
            # The state machine redirects each read on its own, as other replicas do not run it.
            redirect = self._translate_items(reply)
            if redirect is not None and not request.is_write:
                return redirect
        return reply

    def _translate_items(self, items: list[Reply]) -> CommandError | None:
        """Complete the redirections in `items`, and return the last."""
        redirect: CommandError | None = None
        redirect_slot: i64 = NO_SLOT
        for index, item in enumerate(items):
            slot: i64 = _parse_bare_redirect(item) if isinstance(item, CommandError) else NO_SLOT
            if slot != NO_SLOT:
                if slot != redirect_slot:
                    redirect, redirect_slot = self._node.shards.build_redirect(slot), slot
                items[index] = redirect
        return redirect

    def _refresh(self, event_args: list[bytes]) -> None:
        shards = self._node.shards
        old_states, slots = self.states, shards.slots
        self.is_enabled, self._is_initialized = shards.is_enabled, slots.is_sharded
        is_waiting = self.is_enabled and not self._is_initialized
        self.states = bytes([INCOMING]) * SLOT_COUNT if is_waiting else slots.states
        self._changed.set()
        self._changed = asyncio.Event()
        if any(old == SERVED != new for old, new in zip(old_states, self.states, strict=True)):
            for listener in self.loss_listeners:
                listener(self.states)


def find_command_slot(spec: CommandSpec, args: list[bytes]) -> i64:
    """Return the slot of a command's keys or shard channels, or NO_SLOT. Raises CROSSSLOT.

    A very large command would block the event loop, so its check is left to the state machine.
    """
    if spec.name == "spublish":
        return get_slot(args[1])
    if spec.name == "ssubscribe":
        return get_common_slot(args[1:LARGE_REQUEST_ARGUMENT_COUNT])
    if spec.has_flag(GLOBAL):
        return NO_SLOT
    if len(args) > LARGE_REQUEST_ARGUMENT_COUNT:
        return get_common_slot(spec.get_fixed_keys(args[:LARGE_REQUEST_ARGUMENT_COUNT]))
    try:
        keys = spec.get_keys(args)
    except CommandError:  # The command's parser reports this syntax error.
        return NO_SLOT
    return get_common_slot(keys)


def _parse_bare_redirect(error: CommandError) -> i64:
    """Return the slot of a MOVED that has no address, or NO_SLOT. A script can raise any text."""
    text = error.text
    if len(text) > _MAX_BARE_REDIRECT_BYTES or not text.startswith(MOVED_PREFIX):
        return NO_SLOT
    digits = text[len(MOVED_PREFIX) :]
    return int(digits) if digits.isdigit() and int(digits) < SLOT_COUNT else NO_SLOT
