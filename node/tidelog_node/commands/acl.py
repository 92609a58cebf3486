"""The ACL commands. Those that change users are logged, without any plaintext password.

Applying one depends on neither the command table nor a slow hash: the proposer validates command
names and salts passwords (see `frontends.auth.user_changes`).
"""

from typing import Final

from tidelog_node.acl.accounts import (
    DEFAULT_USER,
    MAX_NAME_BYTES,
    Account,
    AccountState,
    delete_account,
    has_whitespace,
    hash_password,
    is_salted_hash,
    is_unsalted_hash,
    load_account,
    save_account,
)
from tidelog_node.acl.administrators import get_administrator_level, require_other_administrator
from tidelog_node.acl.rule_subjects import check_version_1_rule, find_rule_version, is_command_rule
from tidelog_node.commands.admin import ADMIN_CALLS
from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command, declare_help, declare_local
from tidelog_node.commands.flags import (
    ADMIN,
    CHANGES_USERS,
    GLOBAL,
    INTERNAL,
    LOGGED,
    NO_KEY_ACCESS,
)
from tidelog_node.commands.request import (
    CommandSpec,
    CommandTable,
    Request,
    TypedRequest,
    require_cluster_version,
)
from tidelog_node.format_constants import MAX_USER_PASSWORDS, MAX_USER_RULE_BYTES, MAX_USER_RULES
from tidelog_node.protocol.arguments import Arguments, format_argument
from tidelog_node.protocol.glob import check_pattern
from tidelog_node.protocol.replies import OK, CommandError, Status
from tidelog_node.versions import VERSION_1, VERSION_2

# The event for a changed or deleted user. Its detail is the user's name.
USER_CHANGED: Final = "user"

_MAX_DELETED_USERS: Final = 10_000
_TOO_MANY_RULES: Final = b"ERR a user can have at most %d rules" % MAX_USER_RULES
_RULES_TOO_LONG: Final = b"ERR a user's rules can take at most %d bytes" % MAX_USER_RULE_BYTES
_TOO_MANY_PASSWORDS: Final = b"ERR a user can have at most %d passwords" % MAX_USER_PASSWORDS
_VERSION_CHANGED: Final = (
    b"TRYAGAIN the cluster version changed before this command's passwords were salted"
)


def is_password_rule(rule: bytes) -> bool:
    return rule[:1] in (b"#", b"!")


def has_unsalted_hash(rule: bytes) -> bool:
    return is_password_rule(rule) and is_unsalted_hash(rule[1:])


class UserChangeRequest(TypedRequest):
    """A command that changes or deletes users."""

    def find_demoted_administrators(self, state: AccountState) -> list[bytes]:
        """Return the administrators that this command would demote, without modifying `state`."""
        raise NotImplementedError


class SetUserRequest(UserChangeRequest):
    """ACL SETUSER. The passwords in `rules` are already hashed."""

    def __init__(self, name: bytes, rules: list[bytes]) -> None:
        super().__init__()
        self.name = name
        self.rules = rules

    def replace_rules(self, rules: list[bytes]) -> "SetUserRequest":
        """Return a copy of this request that has `rules`."""
        request = SetUserRequest(self.name, rules)
        self.spec.bind_request(request, self.db, self.args[:3] + rules)
        return request

    def check_rules(self, cluster_version: int) -> None:
        """Run the proposal checks that also hold before the passwords are salted."""
        if _count_bytes(self.rules) > MAX_USER_RULE_BYTES:
            raise CommandError(_RULES_TOO_LONG)
        for prefix in (b"#", b"!"):
            if sum(rule.startswith(prefix) for rule in self.rules) > MAX_USER_PASSWORDS:
                raise CommandError(_TOO_MANY_PASSWORDS)
        command_versions = _get_command_versions(self.spec.table)
        for rule in self.rules:
            if is_command_rule(rule):
                version = find_rule_version(rule, cluster_version, command_versions)
                if version > cluster_version:
                    require_cluster_version(
                        cluster_version, version, format_argument(rule).decode()
                    )
            elif is_password_rule(rule) and is_salted_hash(rule[1:]):
                require_cluster_version(cluster_version, VERSION_2, "a salted password hash")

    def check_proposal(self, cluster_version: int) -> None:
        self.check_rules(cluster_version)
        if cluster_version >= VERSION_2 and any(has_unsalted_hash(rule) for rule in self.rules):
            raise CommandError(_VERSION_CHANGED)

    def find_demoted_administrators(self, state: AccountState) -> list[bytes]:
        account = _load_or_create_account(state, self.name)
        old_level = get_administrator_level(account)
        _apply_rules(state, account, self.rules)
        return [self.name] if get_administrator_level(account) < old_level else []


def parse_acl_setuser(args: Arguments) -> SetUserRequest:
    name = args.read_bytes()
    if has_whitespace(name):
        raise CommandError(b"ERR Usernames can't contain spaces or null characters")
    if len(name) > MAX_NAME_BYTES:
        raise CommandError(b"ERR Usernames can't be longer than %d bytes" % MAX_NAME_BYTES)
    if args.count_remaining() > MAX_USER_RULES:
        raise CommandError(_TOO_MANY_RULES)
    rules = [check_pattern(_hash_plaintext_password(rule)) for rule in args.read_remaining()]
    request = SetUserRequest(name, rules)
    # The log must not contain plaintext passwords.
    request.args = args.values[:3] + rules
    return request


@command(
    "ACL SETUSER username [rule ...]",
    "Create or change a user, on every node.",
    "",
    LOGGED | ADMIN | CHANGES_USERS | GLOBAL,
    access=NO_KEY_ACCESS,
    parse=parse_acl_setuser,
)
def execute_acl_setuser(context: Context, request: SetUserRequest) -> Status:
    account = _load_or_create_account(context, request.name)
    old_level = get_administrator_level(account)
    # A user from version 1 may exceed the limits. It must not grow, but it can be turned off.
    max_rule_bytes = max(MAX_USER_RULE_BYTES, _count_bytes(account.get_rules()) + len(b"off"))
    max_password_count = max(MAX_USER_PASSWORDS, len(account.password_hashes))
    _apply_rules(context, account, request.rules)
    if context.cluster_version >= VERSION_2:
        if _count_bytes(account.get_rules()) > max_rule_bytes:
            raise CommandError(_RULES_TOO_LONG)
        if len(account.password_hashes) > max_password_count:
            raise CommandError(_TOO_MANY_PASSWORDS)
        if get_administrator_level(account) < old_level:
            require_other_administrator(context, [request.name])
    save_account(context, account)
    context.events.emit(USER_CHANGED, [request.name])
    return OK


def _hash_plaintext_password(rule: bytes) -> bytes:
    if rule.startswith(b">"):
        return b"#" + hash_password(rule[1:])
    if rule.startswith(b"<"):
        return b"!" + hash_password(rule[1:])
    return rule


def _count_bytes(rules: list[bytes]) -> int:
    return sum(len(rule) for rule in rules)


def _get_command_versions(table: CommandTable) -> dict[bytes, int]:
    """Return the first cluster version of each command and container that a rule may name."""
    versions: dict[bytes, int] = {}
    for spec in [*table.values(), *ADMIN_CALLS.values()]:
        if not spec.is_internal:
            name = spec.name.encode()
            container = name.partition(b"|")[0]
            versions[container] = min(spec.since, versions.get(container, spec.since))
            versions.setdefault(name, spec.since)
    return versions


def _load_or_create_account(state: AccountState, name: bytes) -> Account:
    return load_account(state, name) or Account(name, state.execution.cluster_version)


def _apply_rules(state: AccountState, account: Account, rules: list[bytes]) -> None:
    for rule in rules:
        state.records.preemption.add_work(1 + len(account.command_rules) // 8)
        if state.execution.cluster_version == VERSION_1:
            check_version_1_rule(rule)
        account.apply_rule(rule)
    if len(account.get_rules()) > MAX_USER_RULES:
        raise CommandError(_TOO_MANY_RULES)


class DeleteUsersRequest(UserChangeRequest):
    """ACL DELUSER."""

    def __init__(self, names: list[bytes]) -> None:
        super().__init__()
        self.names = names

    def check_proposal(self, cluster_version: int) -> None:
        if len(self.names) > _MAX_DELETED_USERS:
            raise CommandError(b"ERR ACL DELUSER takes at most %d names" % _MAX_DELETED_USERS)

    def find_demoted_administrators(self, state: AccountState) -> list[bytes]:
        if DEFAULT_USER in self.names:
            raise CommandError(b"ERR The 'default' user cannot be removed")
        demoted_names: list[bytes] = []
        for name in dict.fromkeys(self.names):
            account = load_account(state, name)
            if account is not None and get_administrator_level(account) > 0:
                demoted_names.append(name)
        return demoted_names


def parse_acl_deluser(args: Arguments) -> DeleteUsersRequest:
    return DeleteUsersRequest(args.read_remaining())


@command(
    "ACL DELUSER username [username ...]",
    "Delete users and close their connections, on every node.",
    "",
    LOGGED | ADMIN | CHANGES_USERS | GLOBAL,
    access=NO_KEY_ACCESS,
    parse=parse_acl_deluser,
)
def execute_acl_deluser(context: Context, request: DeleteUsersRequest) -> int:
    demoted_names = request.find_demoted_administrators(context)
    if demoted_names and context.cluster_version >= VERSION_2:
        require_other_administrator(context, demoted_names)
    deleted_count = 0
    for name in request.names:
        if load_account(context, name) is not None:
            delete_account(context, name)
            context.events.emit(USER_CHANGED, [name])
            deleted_count += 1
    return deleted_count


@command(
    "SALTPASSWORDS username revision hash [hash ...]",
    "Replace the unsalted password hashes of a user from version 1.",
    "",
    LOGGED | INTERNAL | GLOBAL,
    since=VERSION_2,
)
def execute_saltpasswords(context: Context, args: Arguments) -> int:
    account = load_account(context, args.read_bytes())
    # The revision detects a concurrent change without logging the unsalted hashes again.
    if account is None or account.revision != args.read_int():
        return 0
    account.password_hashes = args.read_remaining()
    save_account(context, account)
    context.events.emit(USER_CHANGED, [account.name])
    return 1


def build_salt_passwords(account: Account, salted_hashes: list[bytes]) -> Request:
    args = [b"saltpasswords", account.name, b"%d" % account.revision, *salted_hashes]
    return execute_saltpasswords.create_request(0, args)


SPECS: Final[list[CommandSpec]] = [
    execute_acl_setuser,
    execute_acl_deluser,
    execute_saltpasswords,
    declare_local("ACL GETUSER username", "Describe a user.", flags=ADMIN),
    declare_local("ACL LIST", "List the rules of every user.", flags=ADMIN),
    declare_local("ACL USERS", "List the names of all users.", flags=ADMIN),
    declare_local("ACL WHOAMI", "Return the name of this connection's user."),
    declare_local("ACL CAT [category]", "List the categories, or the commands in one."),
    declare_local(
        "ACL LOG [count | RESET]",
        "Return or clear this node's denied commands and failed logins.",
        flags=ADMIN,
    ),
    declare_local(
        "ACL DRYRUN username command [arg ...]",
        "Check whether a user may run a command, without running it.",
        flags=ADMIN,
    ),
    declare_local("ACL GENPASS [bits]", "Return a random password."),
    declare_help("ACL"),
]
