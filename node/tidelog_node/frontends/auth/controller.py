"""The entry point for authentication and authorization, shared by RESP, gRPC and HTTP.

Users are replicated, so this node's replica of them can be stale or missing. Stale users may
authorize a request that the node answers locally, because that data is equally stale. Any request
that reaches the cluster must call `wait_until_caught_up` first.
"""

import asyncio
from typing import Final

from tidelog_node.acl.user import User
from tidelog_node.commands.admin import ADMIN_CALLS
from tidelog_node.commands.request import CommandSpec, Request
from tidelog_node.frontends.auth.acl_log import AclLog
from tidelog_node.frontends.auth.authenticator import Authenticator
from tidelog_node.frontends.auth.catch_up import CatchUpWaiter, wait_for_read_barrier
from tidelog_node.frontends.auth.client_address import ClientAddress
from tidelog_node.frontends.auth.credentials import parse_authorization
from tidelog_node.frontends.auth.password_hashing import PasswordHasher
from tidelog_node.frontends.auth.permissions import check_command, check_request
from tidelog_node.frontends.auth.user_cache import UserCache
from tidelog_node.frontends.auth.user_changes import UserChangeProposer
from tidelog_node.frontends.auth.user_maintenance import UserMaintainer
from tidelog_node.frontends.node import Node
from tidelog_node.protocol.replies import CommandError

NO_AUTH_ERROR: Final = b"NOAUTH Authentication required."


class AccessController:
    """Determines which user made a request, and whether that user may run it."""

    def __init__(self, node: Node) -> None:
        hasher = PasswordHasher()
        self.users = UserCache(node, hasher)
        self.acl_log = AclLog()
        self.authenticator = Authenticator(node, self.users, hasher, self.acl_log)
        self.user_changes = UserChangeProposer(node, hasher)
        self._node = node
        self._catch_up_waiter = CatchUpWaiter(node)
        maintainer = UserMaintainer(node, self.user_changes)
        self._maintenance_task = asyncio.create_task(maintainer.run_forever())

    async def authenticate(
        self, authorization: str | None, client: ClientAddress, *, local: bool = False
    ) -> User:
        """Return the user of a gRPC or HTTP call. Raises NOAUTH, WRONGPASS or NOQUORUM.

        `local` is True if this node answers the call without the cluster. Stale users may then
        accept the call, but a rejection is still confirmed after a read barrier.
        """
        if not local:
            await self.wait_until_caught_up()
        if authorization:
            credentials = parse_authorization(authorization, client)
            return await self.authenticator.log_in(credentials, retry_after_barrier=True)
        if self.users.get_anonymous_user() is None:
            await wait_for_read_barrier(self._node)
        return self._require_anonymous_user()

    async def authenticate_without_quorum(
        self, authorization: str | None, client: ClientAddress
    ) -> User:
        """Like `authenticate` with `local`, except that stale users may also reject the call."""
        if not authorization:
            return self._require_anonymous_user()
        credentials = parse_authorization(authorization, client)
        return await self.authenticator.log_in(credentials, retry_after_barrier=False)

    async def wait_until_caught_up(self) -> None:
        """Wait until this node's ACL users are up to date. Raises NOQUORUM."""
        await self._catch_up_waiter.wait_until_ready()

    def check_request(self, user: User, request: Request) -> None:
        """Raise NOPERM unless `user` may run every step of `request` and access all its keys."""
        if not user.is_unrestricted:
            check_request(user, request)

    def check_command(self, user: User, spec: CommandSpec, args: list[bytes]) -> None:
        """Like `check_request`, for an unparsed command. Empty `args` check only its name."""
        if not user.is_unrestricted:
            check_command(user, spec, args)

    def check_admin_call(self, user: User, name: str) -> None:
        """Like `check_command`, for "members", "failover", "digest" and "backup"."""
        self.check_command(user, ADMIN_CALLS[name.lower()], [])

    def _require_anonymous_user(self) -> User:
        user = self.users.get_anonymous_user()
        if user is None:
            raise CommandError(NO_AUTH_ERROR)
        return user
