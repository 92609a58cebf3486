"""The RESP server: startup, shutdown, and events that affect all open connections."""

import asyncio
from functools import partial
from typing import Final

from tidelog_node.acl.user import User
from tidelog_node.commands.diagnosis import MONITOR
from tidelog_node.errors import StartError
from tidelog_node.frontends.auth.controller import AccessController
from tidelog_node.frontends.command_metrics import CommandMetrics
from tidelog_node.frontends.node import Node
from tidelog_node.frontends.resp.client_protocol import TOO_MANY_CLIENTS_ERROR, RespProtocol
from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.frontends.resp.context import RespContext
from tidelog_node.frontends.resp.handlers import HANDLERS
from tidelog_node.protocol.replies import NULL_ARRAY, CommandError
from tidelog_node.pubsub.subscriptions import CHANNEL, PATTERN, SHARD_CHANNEL
from tidelog_node.settings import Address
from tidelog_node.state_machine.command_table import find_spec
from tidelog_node.transport.listener import Listener, ListenerOptions, get_descriptor_budget

_DRAIN_TIMEOUT_SECONDS: Final = 2.0
_DRAIN_POLL_SECONDS: Final = 0.005


class RespListener:
    """Accepts and tracks the connections of one port that uses RESP."""

    def __init__(
        self, context: RespContext, handlers: dict[str, Handler], address: Address, port_name: str
    ) -> None:
        self._context = context
        self._handlers = handlers
        self._connections: dict[int, Connection] = {}
        self._address = address
        self._port_name = port_name
        self._listener: Listener | None = None
        context.access_controller.users.add_listener(self._enforce_user_rules)
        context.node.events.add_listener("availability", self._on_availability_change)

    async def start(self) -> None:
        options = ListenerOptions(
            self._port_name,
            partial(RespProtocol, self._context, self._handlers, self._connections),
            lambda connection: connection.session.user is not None,
            self._context.node.tls,
            max_connections=self._context.max_connections,
            protocol_rejects=True,
            rejection=b"-%b\r\n" % TOO_MANY_CLIENTS_ERROR,
        )
        try:
            self._listener = Listener(self._address, options)
        except OSError as error:
            raise StartError(
                f"cannot listen for {self._port_name} on {self._address}: {error.strerror}"
            ) from None

    async def stop(self) -> None:
        """Reply to the commands in progress, so that clients know their outcome, then close."""
        if self._listener is not None:
            self._listener.close()
        connections = self._connections
        for connection in list(connections.values()):
            connection.close_when_done()
            connection.unblock_request(NULL_ARRAY)
        deadline = asyncio.get_running_loop().time() + _DRAIN_TIMEOUT_SECONDS
        while connections and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        for connection in list(connections.values()):
            connection.abort()

    def _on_availability_change(self, event_args: list[bytes]) -> None:
        asyncio.get_running_loop().call_soon(self._close_if_unavailable)

    def _close_if_unavailable(self) -> None:
        """Force clients to reconnect, which makes them query Sentinel for another node."""
        context = self._context
        if context.node.is_available:
            return
        for connection in list(self._connections.values()):
            # Sentinel queries remain correct, but a subscriber would miss `+switch-master`.
            is_sentinel_query = context.is_sentinel and not connection.session.subscription_count
            if connection.needs_quorum() and not is_sentinel_query:
                connection.close_as_unavailable()

    def _enforce_user_rules(self, user: User) -> None:
        """Apply a change of `user` to its open connections, subscriptions and blocked reads."""
        context = self._context
        for connection in list(self._connections.values()):
            if connection.session.user is not user:
                continue
            if user.is_deleted or not self._can_keep_subscriptions(connection, user):
                context.subscriptions.unsubscribe_all(connection)
                connection.close_when_done()
            if context.monitor_feed.has_receiver(connection.id) and not self._can_monitor(user):
                context.monitor_feed.remove_receiver(connection.id)
                connection.close_when_done()
            if connection.blocking_request is not None:
                try:
                    context.access_controller.check_request(user, connection.blocking_request)
                except CommandError as error:
                    connection.unblock_request(error)

    def _can_monitor(self, user: User) -> bool:
        try:
            self._context.access_controller.check_command(user, MONITOR, [])
        except CommandError:
            return False
        return not user.is_deleted

    def _can_keep_subscriptions(self, connection: Connection, user: User) -> bool:
        if self._context.is_sentinel:
            return True
        channels = self._context.subscriptions.get_names(connection, CHANNEL)
        channels += self._context.subscriptions.get_names(connection, SHARD_CHANNEL)
        patterns = self._context.subscriptions.get_names(connection, PATTERN)
        return all(map(user.can_access_channel, channels)) and all(
            map(user.can_access_channel_pattern, patterns)
        )


class RespServer(RespListener):
    """The port that serves Redis commands."""

    def __init__(
        self, node: Node, access_controller: AccessController, metrics: CommandMetrics
    ) -> None:
        max_connections = get_connection_limit(node)
        context = RespContext(
            node, access_controller, metrics, find_spec, max_connections, is_sentinel=False
        )
        super().__init__(context, HANDLERS, node.settings.resp, "RESP")


def get_connection_limit(node: Node) -> int:
    budget = get_descriptor_budget()
    return min(node.settings.max_clients, budget.shared_count + budget.guaranteed_count)
