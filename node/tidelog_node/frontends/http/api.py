"""What the handlers of the dashboard's JSON API share: a request's arguments, and the response."""

import time
from collections.abc import Awaitable, Callable
from typing import Final

import msgspec
from aiohttp import web

from tidelog_node.acl.user import User
from tidelog_node.frontends.auth.controller import AccessController
from tidelog_node.frontends.http.permissions import check_permission
from tidelog_node.frontends.node import Node
from tidelog_node.keyspace.values import Value
from tidelog_node.limits import DATABASE_COUNT
from tidelog_node.protocol.entry_id import parse_id
from tidelog_node.protocol.replies import Reply
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.stream import Stream

# The number of rows in a table. A page of keys may have up to twice as many.
PAGE_ROW_COUNT: Final = 50


class ApiCall:
    """One authenticated request. It names keys and groups by ID, as a name may not fit in a URL.

    A value or a group that it finds is valid only until the next `await`.
    """

    def __init__(
        self, node: Node, access_controller: AccessController, request: web.Request, user: User
    ) -> None:
        self.node = node
        self.access_controller = access_controller
        self.request = request
        self.user = user
        self.db = self.get_integer("db", DATABASE_COUNT)

    def get_integer(self, name: str, limit: int = 2**63) -> int:
        text = self.request.query.get(name, "0")
        if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) < limit):
            raise web.HTTPBadRequest(text=f"{name} must be a number below {limit}\n")
        return int(text)

    def get_bytes(self, name: str) -> bytes:
        return self.request.query.get(name, "").encode(errors="replace")

    def get_entry_id(self) -> int:
        return parse_id(self.get_bytes("entry"))

    def check_permission(self, *command: bytes) -> None:
        check_permission(self.access_controller, self.user, *command)

    async def find_value(self, name: str = "key") -> Value:
        """Return the value whose object ID is in the parameter `name`."""
        state = await self.node.get_idle_state()
        state.release_memory()
        value = state.keyspace.get_by_id(self.db, self.get_integer(name))
        if value is None:
            raise web.HTTPNotFound(text=f"This {name} no longer exists.\n")
        if not state.keyspace.slots.serves_key(value.key):
            raise web.HTTPNotFound(text=f"Another shard serves this {name}.\n")
        return value

    async def find_stream(self) -> Stream:
        value = await self.find_value("stream")
        if not isinstance(value, Stream):
            raise web.HTTPNotFound(text="This stream no longer exists.\n")
        return value

    def find_group(self, stream: Stream) -> ConsumerGroup:
        group = self.node.state.streams.get_groups(stream).get_by_id(self.get_integer("group"))
        if group is None:
            raise web.HTTPNotFound(text="This group no longer exists.\n")
        return group

    async def execute(self, *args: bytes) -> Reply:
        """Execute a command as the user. Unlike reading the local state, this needs a quorum."""
        request = parse_request(self.db, list(args))
        self.access_controller.check_request(self.user, request)
        return await self.node.execute(request)


ApiHandler = Callable[[ApiCall], Awaitable[web.Response]]


def build_json_response(**fields: object) -> web.Response:
    body = msgspec.json.encode(fields | {"now": time.time()})
    return web.Response(body=body, content_type="application/json")
