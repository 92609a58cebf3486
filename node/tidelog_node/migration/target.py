"""The Tidelog that an import writes: one Raft group, or the shard that serves each key."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from redis.exceptions import MovedError

from tidelog_node.keyspace.slots import get_slot
from tidelog_node.migration.connection import (
    BatchedConnection,
    Endpoint,
    RedisCommand,
    RedisConnection,
    SlotMovedError,
    UnreachableError,
)
from tidelog_node.migration.slot_map import read_slot_map

_T = TypeVar("_T")

# Nodes may redirect to each other until both have the latest slot map.
_MAX_REDIRECTS = 500
_REDIRECT_DELAY_SECONDS = 0.02


class Target:
    """The connections of one thread to the target.

    A slot's first command goes to the seed node, whose MOVED reply names the owner. So a slot that
    moves during the import is found in the same way.
    """

    def __init__(self, seed_connection: RedisConnection, is_sharded: bool) -> None:
        self.seed_connection = seed_connection
        self.is_sharded = seed_connection.is_cluster_node = is_sharded
        # Shared with all clones.
        self._owners_by_slot: dict[int, Endpoint] = {}
        self._connections: dict[Endpoint, RedisConnection] = {}

    def clone(self) -> "Target":
        clone = Target(self.seed_connection.clone(), self.is_sharded)
        clone._owners_by_slot = self._owners_by_slot
        return clone

    def close(self) -> None:
        for connection in (self.seed_connection, *self._connections.values()):
            connection.close()

    def select(self, db: int) -> None:
        self.seed_connection.select(db)

    def list_shards(self) -> list[RedisConnection]:
        """Return a connection to each shard that serves slots."""
        if not self.is_sharded:
            return [self.seed_connection]
        slot_map = read_slot_map(self.seed_connection)
        return [
            self._get_connection(slot_map.endpoints[node_id])
            for node_id in slot_map.get_primary_ids()
        ]

    def bind_key(self, key: bytes) -> BatchedConnection:
        """Return the connection for the commands of `key`."""
        return _SlotConnection(self, get_slot(key)) if self.is_sharded else self.seed_connection

    def split_by_slot(self, items: list[_T], get_key: Callable[[_T], bytes]) -> Iterable[list[_T]]:
        """Split `items` into groups whose keys may share a transaction."""
        if not self.is_sharded:
            return [items]
        groups: dict[int, list[_T]] = {}
        for item in items:
            groups.setdefault(get_slot(get_key(item)), []).append(item)
        return groups.values()

    def run_on_owner(self, key: bytes, operation: Callable[[RedisConnection], _T]) -> _T:
        """Run `operation` on the owner of `key`, and again after each redirection."""
        redirect_count = 0
        while True:
            connection = self.get_owner(get_slot(key))
            try:
                return operation(connection)
            except SlotMovedError as error:
                connection.call("UNWATCH")
                redirect_count += 1
                self.follow_redirect(error.redirect, redirect_count)

    def get_owner(self, slot: int) -> RedisConnection:
        endpoint = self._owners_by_slot.get(slot)
        return self.seed_connection if endpoint is None else self._get_connection(endpoint)

    def follow_redirect(self, redirect: MovedError, redirect_count: int) -> None:
        """Record the owner in `redirect`, which is a request's `redirect_count`th."""
        if redirect_count > _MAX_REDIRECTS:
            raise UnreachableError(
                f"no shard of the target serves slot {redirect.slot_id}; see `tidelog shards list`"
            )
        if redirect_count > 2:
            time.sleep(_REDIRECT_DELAY_SECONDS)
        self._owners_by_slot[redirect.slot_id] = Endpoint(redirect.host, redirect.port)

    def _get_connection(self, endpoint: Endpoint) -> RedisConnection:
        if endpoint not in self._connections:
            connection = self.seed_connection.create_peer_connection("target's shard", endpoint)
            connection.is_cluster_node = True
            self._connections[endpoint] = connection
        return self._connections[endpoint]


class _SlotConnection:
    """Sends batched commands to the owner of `slot`. A command that gets MOVED has not run."""

    def __init__(self, target: Target, slot: int) -> None:
        self._target = target
        self._slot = slot

    async def call_batched(self, *command: bytes | str | int) -> Any:
        redirect_count = 0
        while True:
            reply = await self._target.get_owner(self._slot).call_batched(*command)
            if not isinstance(reply, MovedError):
                return reply
            redirect_count += 1
            self._target.follow_redirect(reply, redirect_count)

    async def call_batched_atomically(self, commands: Sequence[RedisCommand]) -> list[Any]:
        redirect_count = 0
        while True:
            replies = await self._target.get_owner(self._slot).call_batched_atomically(commands)
            if not isinstance(replies[0], MovedError):
                return replies
            redirect_count += 1
            self._target.follow_redirect(replies[0], redirect_count)

    def check_reply(self, reply: Any) -> Any:
        return self._target.get_owner(self._slot).check_reply(reply)
