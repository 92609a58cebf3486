"""The background task that proposes user changes which no client requested."""

import asyncio
from typing import Final

import structlog

from tidelog_node.acl.accounts import load_account
from tidelog_node.commands.acl import USER_CHANGED
from tidelog_node.frontends.auth.admin_reset import execute_reset_request
from tidelog_node.frontends.auth.user_changes import UserChangeProposer
from tidelog_node.frontends.node import Node
from tidelog_node.protocol.replies import CommandError
from tidelog_node.text import escape_unprintable
from tidelog_node.versions import VERSION_2

_INTERVAL_SECONDS: Final = 0.5

log = structlog.get_logger()


class UserMaintainer:
    """Executes `reset-admin` requests, and salts password hashes stored at cluster version 1."""

    def __init__(self, node: Node, proposer: UserChangeProposer) -> None:
        self._node = node
        self._proposer = proposer
        self._may_have_unsalted_hashes = True
        self._last_error_message = ""
        node.events.add_listener(USER_CHANGED, self._on_user_changed)
        node.events.add_listener("restored", self._on_snapshot_restored)

    async def run_forever(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            if not self._node.is_ready:
                continue
            try:
                await self._propose_changes()
            except CommandError as command_error:
                self._may_have_unsalted_hashes = True
                self._log_retry(escape_unprintable(command_error.text))
            except OSError as os_error:
                self._log_retry(str(os_error))
            except Exception as error:
                self._node.fail(error)
                return

    async def _propose_changes(self) -> None:
        if (
            self._may_have_unsalted_hashes
            and self._node.state.execution.cluster_version >= VERSION_2
        ):
            self._may_have_unsalted_hashes = False
            await self._proposer.salt_all_stored_passwords()
        await execute_reset_request(self._node, self._proposer)

    def _log_retry(self, error_message: str) -> None:
        if error_message != self._last_error_message:
            self._last_error_message = error_message
            log.warning("cannot update users; retrying", error=error_message)

    def _on_user_changed(self, event_args: list[bytes]) -> None:
        # A change proposed at version 1, with an unsalted hash, can be applied at version 2.
        account = load_account(self._node.state, event_args[0])
        if account is not None and account.has_unsalted_hash():
            self._may_have_unsalted_hashes = True

    def _on_snapshot_restored(self, event_args: list[bytes]) -> None:
        self._may_have_unsalted_hashes = True
