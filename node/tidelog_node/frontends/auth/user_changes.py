"""The work that precedes proposing a user change: validation and password hashing."""

import asyncio
from typing import Final

from tidelog_node.acl.accounts import Account, is_salted_hash, load_account, read_account_records
from tidelog_node.acl.administrators import require_other_administrator
from tidelog_node.commands.acl import (
    SetUserRequest,
    UserChangeRequest,
    build_salt_passwords,
    has_unsalted_hash,
)
from tidelog_node.commands.request import Request, require_cluster_version
from tidelog_node.frontends.auth.password_hashing import PasswordHasher, get_salt
from tidelog_node.frontends.node import Node
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine.transaction import PrecomputedReply
from tidelog_node.versions import VERSION_1, VERSION_2

# Each change may read every user, so this limit bounds the work of a transaction.
_MAX_CHANGES_PER_TRANSACTION: Final = 1000


class UserChangeProposer:
    """Builds the requests that change users, replacing passwords with salted hashes."""

    def __init__(self, node: Node, hasher: PasswordHasher) -> None:
        self._node = node
        self._hasher = hasher

    async def prepare_request(
        self, request: Request, earlier_steps: list[Request] | None
    ) -> Request:
        """Return the request to propose instead of `request`.

        If `request` is invalid, the result only carries its error reply. `earlier_steps` is None
        outside a transaction. Raises NOQUORUM, or ERR if the transaction has too many user changes.
        """
        if not isinstance(request, UserChangeRequest):
            return request
        change_count = sum(isinstance(step, UserChangeRequest) for step in earlier_steps or ())
        if change_count >= _MAX_CHANGES_PER_TRANSACTION:
            raise CommandError(
                b"ERR a transaction can change users at most %d times" % change_count
            )
        await self._node.execute(PrecomputedReply(None))
        state = await self._node.get_idle_state()
        try:
            if isinstance(request, SetUserRequest):
                request.check_rules(state.execution.cluster_version)
            else:
                request.check_proposal(state.execution.cluster_version)
            if state.execution.cluster_version == VERSION_1:
                self._check_administrator_remains(request, earlier_steps is not None)
                return request
        except CommandError as error:
            return PrecomputedReply(error.with_traceback(None))
        return await self._salt_rules(request) if isinstance(request, SetUserRequest) else request

    async def salt_all_stored_passwords(self) -> None:
        """Salt the password hashes stored at cluster version 1. Raises NOQUORUM or UNCERTAIN."""
        for name in read_account_records(self._node.state):
            await self._salt_stored_passwords(name)
            await asyncio.sleep(0)

    def _check_administrator_remains(
        self, request: UserChangeRequest, is_in_transaction: bool
    ) -> None:
        """Check before proposing, because version 1 cannot reject a change when applying it."""
        try:
            demoted_names = request.find_demoted_administrators(self._node.state)
        except CommandError:
            if is_in_transaction:  # An earlier step may make the rules valid.
                require_cluster_version(VERSION_1, VERSION_2, "this ACL change in a transaction")
            raise
        if demoted_names:
            if is_in_transaction:
                feature = "demoting an administrator in a transaction"
                require_cluster_version(VERSION_1, VERSION_2, feature)
            require_other_administrator(self._node.state, demoted_names)

    async def _salt_rules(self, request: SetUserRequest) -> SetUserRequest:
        if not any(map(has_unsalted_hash, request.rules)):
            return request
        account = await self._salt_stored_passwords(request.name)
        rules: list[bytes] = []
        for rule in request.rules:
            if has_unsalted_hash(rule):
                hashes = await self._find_salted_hashes(account, rule[1:])
                rules += [rule[:1] + salted_hash for salted_hash in hashes]
            else:
                rules.append(rule)
        return request.replace_rules(rules)

    async def _find_salted_hashes(self, account: Account, sha256: bytes) -> list[bytes]:
        """Return every hash of `sha256` stored in `account`, or a new hash if there is none.

        There can be several, because nodes that concurrently add a user's first password each
        choose their own salt.
        """
        hashes = [
            stored_hash
            for stored_hash in filter(is_salted_hash, account.password_hashes)
            if await self._hasher.compute_hash(sha256, get_salt(stored_hash)) == stored_hash
        ]
        salt = self._hasher.choose_salt(account)
        return hashes or [await self._hasher.compute_hash(sha256, salt)]

    async def _salt_stored_passwords(self, name: bytes) -> Account:
        """Salt the stored hashes of user `name` and return its account, or a new, empty one."""
        while True:
            account = load_account(self._node.state, name) or Account(name)
            if not account.has_unsalted_hash():
                return account
            hashes = [
                stored_hash
                if is_salted_hash(stored_hash)
                else (await self._find_salted_hashes(account, stored_hash))[0]
                for stored_hash in account.password_hashes
            ]
            await self._node.execute(build_salt_passwords(account, list(dict.fromkeys(hashes))))
