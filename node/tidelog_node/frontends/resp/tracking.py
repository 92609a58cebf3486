"""Client-side caching: which connections must be told when a key changes.

A key is registered when its read executes, so only later changes invalidate it. An invalidation
follows the reply to every read that has executed, even if a long read delays that reply. A
transaction or script that writes registers its keys before its first step, so its own changes can
cause a needless invalidation. A client never caches a value that no invalidation will follow.
"""

import asyncio
from collections import OrderedDict
from functools import partial
from typing import Final

from tidelog_node.acl.accounts import READ as READ_ACCESS
from tidelog_node.commands.flags import READ
from tidelog_node.commands.request import Request
from tidelog_node.frontends.node import Node
from tidelog_node.frontends.resp.pending_requests import PendingRequest
from tidelog_node.frontends.resp.replies import PushReply
from tidelog_node.frontends.resp.session import ITEM_BYTES
from tidelog_node.frontends.resp.subscribers import Subscriber
from tidelog_node.keyspace.events import KeyChangeListener
from tidelog_node.keyspace.slots import SERVED, get_slot
from tidelog_node.limits import MIB
from tidelog_node.protocol.replies import NULL_ARRAY, Reply
from tidelog_node.state_machine.transaction import Transaction

# Beyond this, the keys that were registered first are invalidated.
_MAX_TABLE_BYTES: Final = 64 * MIB
_CHANNEL: Final = b"__redis__:invalidate"


class TrackingClient:
    """The CLIENT TRACKING settings of one connection."""

    def __init__(self, connection: Subscriber) -> None:
        # None once tracking is off. The table forgets such a client lazily.
        self.connection: Subscriber | None = connection
        self.redirect_id = 0
        # The connection with `redirect_id`, or else `connection`.
        self.target: Subscriber | None = connection
        # BCAST, OPTIN, OPTOUT, or b"" to track every read.
        self.mode = b""
        self.ignores_own_writes = False
        self.prefixes: list[bytes] = []
        # Whether CLIENT CACHING applies to the current and to the next command.
        self.is_caching_toggled = False
        self.toggles_next_command = False
        # The tracked request that executed last.
        self.last_read: PendingRequest | None = None

    def send_invalidation(self, keys: list[bytes] | None) -> None:
        """Invalidate `keys`, or everything for None."""
        connection, target = self.connection, self.target
        if connection is None or target is None:
            return
        size_bytes = ITEM_BYTES + sum([len(key) for key in keys or []])
        payload: Reply = NULL_ARRAY if keys is None else keys
        if target.is_disconnected:
            if connection.uses_resp3():
                push = PushReply([b"tracking-redir-broken", self.redirect_id])
                connection.push_message(push, ITEM_BYTES)
        elif target.uses_resp3():
            push = PushReply([b"invalidate", payload])
            last_read = self.last_read
            if target is connection and last_read is not None and not last_read.is_finished():
                last_read.queue_reply(push)
            else:
                target.push_message(push, size_bytes)
        elif self.redirect_id and target.session.subscription_count:
            message = PushReply([b"message", _CHANNEL, None if keys is None else keys])
            target.push_message(message, size_bytes)


class TrackingTable(KeyChangeListener):
    """The tracked keys and prefixes of one port. As in Redis, it ignores databases."""

    def __init__(self, node: Node) -> None:
        self.max_bytes = _MAX_TABLE_BYTES
        self._events = node.events
        self._clients: dict[TrackingClient, None] = {}
        self._clients_by_key: OrderedDict[bytes, dict[TrackingClient, None]] = OrderedDict()
        self._size_bytes = 0
        # By the length of the prefix, and then by the prefix.
        self._broadcast_clients: dict[int, dict[bytes, dict[TrackingClient, None]]] = {}
        # The changed keys that each BCAST client has yet to be sent.
        self._unsent_keys: dict[TrackingClient, dict[bytes, None]] = {}
        self._events.add_listener("restored", self._handle_restore)

    def add_client(self, client: TrackingClient) -> None:
        self._clients[client] = None
        self._events.key_listener = self
        for prefix in client.prefixes:
            by_prefix = self._broadcast_clients.setdefault(len(prefix), {})
            by_prefix.setdefault(prefix, {})[client] = None

    def remove_client(self, client: TrackingClient) -> None:
        del self._clients[client]
        client.connection = client.target = client.last_read = None
        for prefix in client.prefixes:
            by_prefix = self._broadcast_clients[len(prefix)]
            del by_prefix[prefix][client]
            if not by_prefix[prefix]:
                del by_prefix[prefix]
            if not by_prefix:
                del self._broadcast_clients[len(prefix)]
        if not self._clients:
            self._events.key_listener = None
            self._clear_keys()

    def track_request(
        self, client: TrackingClient, request: Request, pending_request: PendingRequest | None
    ) -> None:
        """Register the keys that `request` reads once it executes, if the client's mode says so."""
        if client.mode != b"BCAST" and client.is_caching_toggled == (client.mode == b"OPTIN"):
            request.on_execute = partial(self._register_request, client, pending_request)

    def handle_key_changed(self, key: bytes) -> None:
        writer = self._events.current_handler
        if key in self._clients_by_key:
            self._invalidate_key(key, writer)
        for length, by_prefix in self._broadcast_clients.items():
            for client in by_prefix.get(key[:length], ()):
                if not (client.ignores_own_writes and client.connection is writer):
                    if not self._unsent_keys:
                        asyncio.get_running_loop().call_soon(self._send_broadcasts)
                    self._unsent_keys.setdefault(client, {})[key] = None

    def handle_flush(self) -> None:
        self._clear_keys()
        for client in list(self._clients):
            client.send_invalidation(None)

    def invalidate_unserved_keys(self, slot_states: bytes) -> None:
        """Call when slots leave this shard, which will not see the changes to their keys."""
        for key in [key for key in self._clients_by_key if slot_states[get_slot(key)] != SERVED]:
            self._invalidate_key(key, None)
        for client in list(self._clients):
            if client.mode == b"BCAST":
                client.send_invalidation(None)

    def _handle_restore(self, event_args: list[bytes]) -> None:
        """A snapshot can change any key."""
        self.handle_flush()

    def _register_request(
        self, client: TrackingClient, pending_request: PendingRequest | None, request: Request
    ) -> None:
        if client.connection is None:
            return
        for step in request.steps if isinstance(request, Transaction) else [request]:
            if step.spec.has_flag(READ) or "scripting" in step.spec.categories:
                for key in step.get_keys():
                    client.last_read = pending_request
                    self._register_key(client, key)
        while self._size_bytes > self.max_bytes:
            self._invalidate_key(next(iter(self._clients_by_key)), None)

    def _register_key(self, client: TrackingClient, key: bytes) -> None:
        clients = self._clients_by_key.get(key)
        if clients is None:
            clients = self._clients_by_key[key] = {}
            self._size_bytes += ITEM_BYTES + len(key)
        if client not in clients:
            clients[client] = None
            self._size_bytes += ITEM_BYTES // 4

    def _invalidate_key(self, key: bytes, writer: object) -> None:
        clients = self._clients_by_key.pop(key)
        self._size_bytes -= ITEM_BYTES + len(key) + len(clients) * (ITEM_BYTES // 4)
        for client in clients:
            if not (client.ignores_own_writes and client.connection is writer):
                client.send_invalidation([key])
            elif client.last_read is not None and not client.last_read.is_finished():
                # A read that follows the client's own write in a transaction must stay tracked.
                self._register_key(client, key)

    def _clear_keys(self) -> None:
        self._clients_by_key.clear()
        self._size_bytes = 0

    def _send_broadcasts(self) -> None:
        unsent_keys, self._unsent_keys = self._unsent_keys, {}
        for client, keys in unsent_keys.items():
            user = None if client.connection is None else client.connection.session.user
            if user is not None:
                visible_keys = [key for key in keys if user.can_access_keys([key], READ_ACCESS)]
                if visible_keys:
                    client.send_invalidation(visible_keys)
