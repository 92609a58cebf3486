"""The invariant that some user can still log in and change users."""

from typing import Final

from tidelog_node.acl.accounts import Account, AccountState, decode_account, read_account_records
from tidelog_node.protocol.replies import CommandError

# The rule subjects that cover ACL SETUSER, with which a user can grant itself anything else.
_SETUSER_SUBJECTS: Final = frozenset(  # Part of the log format.
    (b"@all", b"@admin", b"@slow", b"@dangerous", b"acl", b"acl|setuser")
)

_NO_ADMINISTRATOR: Final = 0
# The account accepts only a node's password. That is not replicated, so it may be unset.
_POSSIBLE_ADMINISTRATOR: Final = 1
_ADMINISTRATOR: Final = 2


def get_administrator_level(account: Account) -> int:
    if not account.is_enabled or not account.allows_command(_SETUSER_SUBJECTS):
        return _NO_ADMINISTRATOR
    if account.password_hashes or not account.needs_password:
        return _ADMINISTRATOR
    return _POSSIBLE_ADMINISTRATOR if account.accepts_node_password else _NO_ADMINISTRATOR


def require_other_administrator(state: AccountState, demoted_names: list[bytes]) -> None:
    """Raise CommandError unless there is an administrator outside `demoted_names`."""
    excluded_names = set(demoted_names)
    for name, record in read_account_records(state).items():
        state.records.preemption.add_work(5 + len(record) // 16)
        if name not in excluded_names:
            account = decode_account(name, record, state.execution.cluster_version)
            if get_administrator_level(account) == _ADMINISTRATOR:
                return
    raise CommandError(
        b"ERR this change to user '%b' would leave no administrator; first create another user "
        b"that is on, has a password and may run ACL SETUSER" % demoted_names[0]
    )
