"""The ACL users that this node has loaded from the replicated state."""

import asyncio
from collections.abc import Callable

from tidelog_node.acl.accounts import DEFAULT_USER, Account, hash_password, load_account
from tidelog_node.acl.user import User
from tidelog_node.commands.acl import USER_CHANGED
from tidelog_node.frontends.auth.password_hashing import PasswordHasher
from tidelog_node.frontends.node import Node
from tidelog_node.versions import VERSION_2


class UserCache:
    """Holds one `User` per name and updates it in place, so open connections see rule changes."""

    def __init__(self, node: Node, hasher: PasswordHasher) -> None:
        self._node = node
        self._hasher = hasher
        self._users: dict[bytes, User] = {}
        self._node_password_sha256: bytes | None = None
        self.reload_node_password()
        self._listeners: list[Callable[[User], None]] = []
        node.events.add_listener(USER_CHANGED, self._on_user_changed)
        node.events.add_listener("restored", self._on_snapshot_restored)

    def reload_node_password(self) -> None:
        """Apply the password of the node's settings to later logins."""
        password = self._node.settings.password.encode(errors="surrogateescape")
        self._node_password_sha256 = hash_password(password) if password else None
        self._on_user_changed([DEFAULT_USER])

    def find_user(self, name: bytes) -> User | None:
        user = self._users.get(name)
        if user is None and (account := self._load_account(name)):
            user = self._users[name] = User(account)
        return user

    def get_anonymous_user(self) -> User | None:
        """Return the default user if a client may use it without logging in."""
        user = self.find_user(DEFAULT_USER)
        if user is None or not user.account.is_enabled or user.account.needs_password:
            return None
        return user

    def add_listener(self, listener: Callable[[User], None]) -> None:
        """Schedule a call to `listener` whenever a cached user is changed or deleted."""
        self._listeners.append(listener)

    async def add_node_password(self, account: Account) -> None:
        """Add the hash of the node's password to `account` if it applies, for display by ACL."""
        password_hash = self._node_password_sha256
        if account.accepts_node_password and password_hash is not None:
            if account.version >= VERSION_2:
                salt = self._hasher.choose_salt(account)
                password_hash = await self._hasher.compute_hash(password_hash, salt)
            account.apply_rule(b"#" + password_hash)

    def _load_account(self, name: bytes) -> Account | None:
        account = load_account(self._node.state, name)
        if account is not None:
            account.upgrade_rules()
            if account.accepts_node_password and self._node_password_sha256 is not None:
                account.apply_rule(b"#" + self._node_password_sha256)
        return account

    def _on_user_changed(self, event_args: list[bytes]) -> None:
        if user := self._users.get(event_args[0]):
            self._reload_user(user)

    def _on_snapshot_restored(self, event_args: list[bytes]) -> None:
        for user in list(self._users.values()):
            self._reload_user(user)

    def _reload_user(self, user: User) -> None:
        account = self._load_account(user.name)
        user.set_account(account or Account(user.name))
        if account is None:
            user.is_deleted = True
            del self._users[user.name]
        for listener in self._listeners:
            asyncio.get_running_loop().call_soon(listener, user)
