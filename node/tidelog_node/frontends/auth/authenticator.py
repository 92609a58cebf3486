"""Password verification, with a delay and a log event for each failed login."""

import asyncio
from hmac import compare_digest
from typing import Final

from tidelog_node.acl.user import User
from tidelog_node.frontends.auth.acl_log import AclLog
from tidelog_node.frontends.auth.catch_up import wait_for_read_barrier
from tidelog_node.frontends.auth.credentials import Credentials
from tidelog_node.frontends.auth.failed_logins import FailedLoginTracker
from tidelog_node.frontends.auth.password_hashing import PasswordHasher, get_salt
from tidelog_node.frontends.auth.user_cache import UserCache
from tidelog_node.frontends.node import Node
from tidelog_node.protocol.replies import CommandError

# Measured from the start of the login, so that timing does not reveal whether the user exists.
FAILED_LOGIN_DELAY_SECONDS: Final = 0.5

# Bounds the hasher's queue, in which an HTTP request remains after its client disconnects.
_HASH_TIMEOUT_SECONDS: Final = 5.0
_WRONG_PASSWORD_ERROR: Final = b"WRONGPASS invalid username-password pair or user is disabled."
_TOO_MANY_LOGINS_ERROR: Final = (
    b"TRYAGAIN too many logins are waiting for their password to be checked"
)


class Authenticator:
    """Verifies credentials against this node's replica of the ACL users."""

    def __init__(
        self, node: Node, users: UserCache, hasher: PasswordHasher, acl_log: AclLog
    ) -> None:
        self._acl_log = acl_log
        self._node = node
        self._users = users
        self._hasher = hasher
        self.failed_logins = FailedLoginTracker()

    async def log_in(self, credentials: Credentials, retry_after_barrier: bool) -> User:
        """Return the user, or log the failure and raise WRONGPASS after a delay.

        With `retry_after_barrier`, rejected credentials are verified again after a read barrier,
        which may raise NOQUORUM.
        """
        loop = asyncio.get_running_loop()
        started_at = loop.time()
        user: User | None = None
        try:
            user = await self.verify_credentials(credentials, _HASH_TIMEOUT_SECONDS)
            if user is None and retry_after_barrier:
                # The user may have just been created through another node.
                await wait_for_read_barrier(self._node)
                user = await self.verify_credentials(credentials, _HASH_TIMEOUT_SECONDS)
        finally:
            # A timeout or a client disconnect also counts as a failed login.
            if user is None:
                self.failed_logins.record_failure(credentials.client, credentials.user_name)
                self._acl_log.record_failed_login(credentials.user_name, credentials.client)
        if user is None:
            await asyncio.sleep(started_at + FAILED_LOGIN_DELAY_SECONDS - loop.time())
            raise CommandError(_WRONG_PASSWORD_ERROR)
        return user

    async def verify_credentials(
        self, credentials: Credentials, timeout_seconds: float | None
    ) -> User | None:
        """Return the user if it is enabled and the password matches.

        Argon2id runs only for stored hashes that no login on this node has matched yet. Raises
        TRYAGAIN if one such hash takes longer than `timeout_seconds`, queueing included.
        """
        user_name, sha256, client = credentials
        if sha256 is None:
            return None
        mismatched_hashes: set[bytes] = set()
        # The user may change while a hash is computed, so each iteration looks it up again.
        while (user := self._users.find_user(user_name)) is not None and user.account.is_enabled:
            if user.accepts_known_password(sha256):
                return user
            unverified_hashes = (
                set(user.account.password_hashes) - user.known_sha256.keys() - mismatched_hashes
            )
            if not unverified_hashes:
                break
            stored_hash = unverified_hashes.pop()
            # Connections with a failed login use a separate queue, so they cannot starve others.
            queue_id = (user_name, self.failed_logins.has_failed(client))
            salt = get_salt(stored_hash)
            try:
                async with asyncio.timeout(timeout_seconds):
                    new_hash = await self._hasher.compute_hash(sha256, salt, client.host, queue_id)
            except TimeoutError:
                raise CommandError(_TOO_MANY_LOGINS_ERROR) from None
            is_match = compare_digest(new_hash, stored_hash)
            if is_match and stored_hash in user.account.password_hashes:
                user.known_sha256[stored_hash] = sha256
            else:
                mismatched_hashes.add(stored_hash)
        return None
