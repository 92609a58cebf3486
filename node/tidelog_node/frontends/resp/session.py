"""Per-connection state that commands set: the user, the database and the open transaction."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Final

from mypy_extensions import i64

from tidelog_node.acl.user import User
from tidelog_node.commands.request import CommandSpec, Request
from tidelog_node.frontends.auth.controller import AccessController
from tidelog_node.frontends.auth.credentials import Credentials
from tidelog_node.frontends.resp.parser import ARGUMENT_BYTES
from tidelog_node.frontends.resp.watches import WatchSet

LOGIN_TIMEOUT_SECONDS: Final = 10.0
# The estimated memory overhead of a queued command or a subscription.
ITEM_BYTES: Final = 256


class UnconfirmedLogin:
    """A login that was decided by possibly stale ACL users, and must be verified again."""

    def __init__(self, credentials: Credentials | None) -> None:
        # None for an anonymous client.
        self.credentials = credentials


class TransactionQueue:
    """The commands queued between MULTI and EXEC."""

    def __init__(self, db: int, start_offset: i64) -> None:
        # The database of the next step. A queued SELECT changes it.
        self.db = db
        self.start_offset = start_offset
        self.steps: list[Request] = []
        self.command_count = 0
        self.argument_count: i64 = 0
        # The local commands, each with the index of its reply in the reply to EXEC.
        self.local_steps: list[tuple[int, CommandSpec, list[bytes]]] = []
        # In a sharded cluster: the slots of the commands' keys. Two are enough to reject it.
        self.slots: list[int] = []
        # True if a command was rejected, which makes EXEC fail.
        self.is_aborted = False

    def add_slot(self, slot: int) -> None:
        if len(self.slots) < 2 and slot not in self.slots and not self.is_aborted:
            self.slots.append(slot)


class ConnectionSession:
    """The login, settings, watches and open transaction of one client."""

    def __init__(
        self, access_controller: AccessController, on_login_timeout: Callable[[], None]
    ) -> None:
        self.db = 0
        self.name = b""
        self.library_name = b""
        self.library_version = b""
        # CLIENT NO-EVICT and NO-TOUCH, which are only reported.
        self.is_no_evict = False
        self.is_no_touch = False
        # Set by READONLY: reads use this node's committed state, with no barrier.
        self.allows_stale_reads = False
        self.last_command = "NULL"
        self.opened_at = monotonic()
        self.transaction: TransactionQueue | None = None
        self.is_in_exec = False
        self.watches: WatchSet | None = None
        # The count of all kinds, and of shard channels alone.
        self.subscription_count = 0
        self.shard_channel_count = 0
        self.subscription_bytes: i64 = 0
        self.user: User | None = None
        # Set if `user` was determined from ACL users that may have been stale.
        self.unconfirmed_login: UnconfirmedLogin | None = None
        self._access_controller = access_controller
        self._on_login_timeout = on_login_timeout
        self._login_timer: asyncio.TimerHandle | None = None

    @property
    def is_unrestricted(self) -> bool:
        return self.user is not None and self.user.is_unrestricted

    def count_watched_keys(self) -> int:
        return 0 if self.watches is None else len(self.watches.versions)

    def get_memory_bytes(self, input_offset: i64) -> i64:
        """Return the session's memory. `input_offset` is the number of bytes parsed so far."""
        size_bytes: i64 = len(self.name) + len(self.library_name) + len(self.library_version)
        size_bytes += self.subscription_bytes
        if self.watches is not None:
            size_bytes += self.watches.size_bytes
        transaction = self.transaction
        if transaction is not None and not transaction.is_aborted:
            size_bytes += input_offset - transaction.start_offset
            size_bytes += (
                len(transaction.steps) * ITEM_BYTES + transaction.argument_count * ARGUMENT_BYTES
            )
        return size_bytes

    def clear(self) -> None:
        """Free the memory of a closed connection's session."""
        self.transaction = None
        self.watches = None
        self.name = self.library_name = self.library_version = b""

    def log_in(self, user: User | None, unconfirmed_login: UnconfirmedLogin | None) -> None:
        """Set the user. If it is None, the client has `LOGIN_TIMEOUT_SECONDS` to log in."""
        self.cancel_login_timer()
        self.user = user
        self.unconfirmed_login = unconfirmed_login
        if user is None:
            loop = asyncio.get_running_loop()
            self._login_timer = loop.call_later(LOGIN_TIMEOUT_SECONDS, self._on_login_timeout)

    def log_out(self, acl_is_current: bool) -> None:
        unconfirmed_login = None if acl_is_current else UnconfirmedLogin(None)
        self.log_in(self._access_controller.users.get_anonymous_user(), unconfirmed_login)

    async def confirm_login(self) -> None:
        """Verify an unconfirmed login again. Call it once this node's ACL users are up to date."""
        if self.unconfirmed_login is None:
            return
        credentials = self.unconfirmed_login.credentials
        if credentials is None:
            self.log_out(acl_is_current=True)
        else:
            authenticator = self._access_controller.authenticator
            self.log_in(await authenticator.verify_credentials(credentials, None), None)

    def cancel_login_timer(self) -> None:
        if self._login_timer is not None:
            self._login_timer.cancel()
            self._login_timer = None
