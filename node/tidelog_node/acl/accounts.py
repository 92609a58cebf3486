"""The replicated form of a user, and the ACL rule language that modifies it.

A record's key is USERS and the user's name. Its value is a list: a header, then the rules that
rebuild the account. The header is "1" if the account accepts the node's password, and otherwise
"0". From cluster version 2, a colon and the account's revision follow.
"""

import re
from hashlib import sha256
from typing import Final, Protocol

from tidelog_node.keyspace.execution import ExecutionState
from tidelog_node.keyspace.layout import USERS
from tidelog_node.protocol.arguments import format_argument
from tidelog_node.protocol.entry_body import decode_body, encode_body
from tidelog_node.protocol.replies import CommandError
from tidelog_node.storage.overlay import Overlay
from tidelog_node.versions import MAX_CLUSTER_VERSION, VERSION_1, VERSION_2

DEFAULT_USER: Final = b"default"
MAX_NAME_BYTES: Final = 256
READ: Final = 1
WRITE: Final = 2

_KEY_RULE_PREFIXES: Final = {READ | WRITE: b"~", READ: b"%R~", WRITE: b"%W~"}
_HASH_DIGITS: Final = 64
# Argon2id of a password's SHA-256, in the PHC string format. The cost is fixed, so that no rule can
# make a login expensive.
_SALTED_HASH: Final = re.compile(  # Part of the log format.
    rb"\$argon2id\$v=19\$m=19456,t=2,p=1\$[A-Za-z0-9+/]{21}[AQgw]\$[A-Za-z0-9+/]{43}"
)
# In version 1 `digest` was the permission to compare replicas. In Redis it is a string command.
_RENAMED_RULES: Final = {b"+digest": b"+replica-digest", b"-digest": b"-replica-digest"}
_ALIASES: Final = {
    b"allkeys": b"~*",
    b"allchannels": b"&*",
    b"allcommands": b"+@all",
    b"nocommands": b"-@all",
}
# Redis's ACL LIST prints these, so they are accepted. They have no effect.
_IGNORED_RULES: Final = (b"sanitize-payload", b"skip-sanitize-payload", b"clearselectors")
_INITIAL_DEFAULT_RECORD: Final = encode_body([b"1", b"on", b"nopass", b"~*", b"&*", b"+@all"])

_SYNTAX_ERROR: Final = b"Syntax error"
_INVALID_HASH: Final = (
    b"The password hash must be exactly 64 characters and contain only lowercase hexadecimal "
    b"characters"
)
_NO_SUCH_PASSWORD: Final = b"The password you are trying to remove from the user does not exist"
_PATTERN_AFTER_WILDCARD: Final = (
    b"Adding a pattern after the * pattern (or the 'all%b' flag) is not valid and does not have "
    b"any effect. Try 'reset%b' to start with an empty list of %b"
)


def hash_password(password: bytes) -> bytes:
    return sha256(password).hexdigest().encode()


def is_unsalted_hash(text: bytes) -> bool:
    return len(text) == _HASH_DIGITS and not text.strip(b"0123456789abcdef")


def is_salted_hash(text: bytes) -> bool:
    return _SALTED_HASH.fullmatch(text) is not None


def create_rule_error(rule: bytes, reason: bytes) -> CommandError:
    return CommandError(
        b"ERR Error in ACL SETUSER modifier '%b': %b" % (format_argument(rule), reason)
    )


class AccountState(Protocol):
    """The storage of accounts: a command's context, or the state that a front end reads."""

    @property
    def records(self) -> Overlay: ...

    @property
    def execution(self) -> ExecutionState: ...


class Account:
    """One user's passwords and permissions."""

    def __init__(self, name: bytes, version: int = MAX_CLUSTER_VERSION) -> None:
        self.name = name
        # The cluster version in whose syntax the rules are written.
        self.version = version
        # Changes with every update. It is 0 until the account is saved at version 2.
        self.revision = 0
        self.is_enabled = False
        self.needs_password = True
        # Whether the password that a node was started with, if any, authenticates this user.
        self.accepts_node_password = False
        self.password_hashes: list[bytes] = []
        # The access that each pattern grants: READ, WRITE or both.
        self.key_patterns: dict[bytes, int] = {}
        self.channel_patterns: list[bytes] = []
        # The first is +@all or -@all. The last rule that covers a command takes precedence.
        self.command_rules: list[bytes] = [b"-@all"]

    def apply_rule(self, rule: bytes) -> None:
        """Apply one rule. Passwords must already be hashed."""
        keyword = rule.lower()
        keyword = _ALIASES.get(keyword, keyword)
        prefix = keyword[:1]
        if not keyword or keyword in _IGNORED_RULES:
            return
        if keyword in (b"on", b"off"):
            self.is_enabled = keyword == b"on"
        elif keyword in (b"nopass", b"resetpass"):
            self.needs_password = keyword == b"resetpass"
            self.accepts_node_password = False
            self.password_hashes = []
        elif keyword == b"resetkeys":
            self.key_patterns = {}
        elif keyword == b"resetchannels":
            self.channel_patterns = []
        elif keyword == b"reset":
            for step in (b"resetpass", b"resetkeys", b"resetchannels", b"off", b"-@all"):
                self.apply_rule(step)
        elif prefix in (b"#", b"!"):
            self._change_password(rule)
        elif prefix in (b"~", b"%"):
            self._add_key_pattern(rule, keyword if keyword == b"~*" else rule)
        elif prefix == b"&":
            self._add_channel_pattern(rule, b"*" if keyword == b"&*" else rule[1:])
        elif prefix in (b"+", b"-"):
            self._add_command_rule(keyword)
        elif prefix == b"(":
            raise create_rule_error(rule, b"Tidelog has no selectors")
        else:
            raise create_rule_error(rule, _SYNTAX_ERROR)

    def upgrade_rules(self) -> None:
        """Translate the rules to the syntax of version 2, keeping the same permissions."""
        if self.version == VERSION_1:
            self.version = VERSION_2
            self.command_rules = [_RENAMED_RULES.get(rule, rule) for rule in self.command_rules]

    def allows_command(self, subjects: frozenset[bytes]) -> bool:
        """Whether the last command rule that names one of `subjects` is a grant."""
        for rule in reversed(self.command_rules):
            if rule[1:] in subjects:
                return rule.startswith(b"+")
        return False

    def has_unsalted_hash(self) -> bool:
        return any(len(stored_hash) == _HASH_DIGITS for stored_hash in self.password_hashes)

    def get_key_rules(self) -> list[bytes]:
        return [
            _KEY_RULE_PREFIXES[access] + pattern for pattern, access in self.key_patterns.items()
        ]

    def get_channel_rules(self) -> list[bytes]:
        return [b"&" + pattern for pattern in self.channel_patterns]

    def get_flags(self) -> list[bytes]:
        return [b"on" if self.is_enabled else b"off"] + ([] if self.needs_password else [b"nopass"])

    def get_rules(self) -> list[bytes]:
        """Return the rules that turn a new account into a copy of this one."""
        reset = [] if self.channel_patterns == [b"*"] else [b"resetchannels"]
        hashes = [b"#" + password_hash for password_hash in self.password_hashes]
        return (
            self.get_flags()
            + hashes
            + self.get_key_rules()
            + reset
            + self.get_channel_rules()
            + self.command_rules
        )

    def _change_password(self, rule: bytes) -> None:
        password_hash = rule[1:]
        if not (
            is_unsalted_hash(password_hash)
            or (self.version >= VERSION_2 and is_salted_hash(password_hash))
        ):
            raise create_rule_error(rule, _INVALID_HASH)
        if rule.startswith(b"#"):
            self.needs_password = True
            if password_hash not in self.password_hashes:
                self.password_hashes.append(password_hash)
        elif password_hash in self.password_hashes:
            self.password_hashes.remove(password_hash)
        else:
            raise create_rule_error(rule, _NO_SUCH_PASSWORD)

    def _add_key_pattern(self, rule: bytes, canonical_rule: bytes) -> None:
        if canonical_rule == b"~*":
            self.key_patterns = {b"*": READ | WRITE}
            return
        if self.key_patterns.get(b"*") == READ | WRITE:
            raise create_rule_error(rule, _PATTERN_AFTER_WILDCARD % (b"keys", b"keys", b"patterns"))
        letters, _, pattern = canonical_rule.partition(b"~")
        letters = letters.upper()
        if letters not in (b"", b"%R", b"%W", b"%RW", b"%WR") or has_whitespace(pattern):
            raise create_rule_error(rule, _SYNTAX_ERROR)
        access = READ if letters == b"%R" else WRITE if letters == b"%W" else READ | WRITE
        access |= self.key_patterns.get(pattern, 0)
        if pattern == b"*" and access == READ | WRITE:
            self.key_patterns = {}
        self.key_patterns[pattern] = access

    def _add_channel_pattern(self, rule: bytes, pattern: bytes) -> None:
        if pattern == b"*":
            self.channel_patterns = [pattern]
        elif self.channel_patterns == [b"*"]:
            raise create_rule_error(
                rule, _PATTERN_AFTER_WILDCARD % (b"channels", b"channels", b"channels")
            )
        elif has_whitespace(pattern):
            raise create_rule_error(rule, _SYNTAX_ERROR)
        elif pattern not in self.channel_patterns:
            self.channel_patterns.append(pattern)

    def _add_command_rule(self, rule: bytes) -> None:
        subject = rule[1:]
        if subject == b"@all":
            self.command_rules = []
        self.command_rules = [
            earlier_rule
            for earlier_rule in self.command_rules
            if earlier_rule[1:] != subject and not earlier_rule.startswith(subject + b"|", 1)
        ]
        self.command_rules.append(rule)


def has_whitespace(text: bytes) -> bool:
    return len(text.translate(None, b" \t\n\r\v\f\0")) != len(text)


def load_account(state: AccountState, name: bytes) -> Account | None:
    record = state.records.get(USERS + name) if len(name) <= MAX_NAME_BYTES else None
    if record is None and name != DEFAULT_USER:
        return None
    account = decode_account(
        name, record or _INITIAL_DEFAULT_RECORD, state.execution.cluster_version
    )
    state.records.preemption.add_work(
        len(account.command_rules) + len(account.key_patterns) + len(account.channel_patterns)
    )
    return account


def decode_account(name: bytes, record: bytes, cluster_version: int) -> Account:
    fields = decode_body(record)
    node_password_flag, _, revision = fields[0].partition(b":")
    account = Account(name, VERSION_2 if revision else VERSION_1)
    account.command_rules = []
    # Stored rules have no duplicates, so the lists are rebuilt without searching them.
    for rule in fields[1:]:
        prefix = rule[:1]
        if prefix in (b"+", b"-"):
            account.command_rules.append(rule)
        elif prefix == b"#":
            account.password_hashes.append(rule[1:])
        elif prefix == b"&":
            account.channel_patterns.append(rule[1:])
        else:
            account.apply_rule(rule)
    account.accepts_node_password = node_password_flag == b"1"
    account.revision = int(revision or b"0")
    if cluster_version >= VERSION_2:
        account.upgrade_rules()
    return account


def save_account(state: AccountState, account: Account) -> None:
    header = b"1" if account.accepts_node_password else b"0"
    if state.execution.cluster_version >= VERSION_2:
        header += b":%d" % state.execution.allocate_id()
    state.records.put(USERS + account.name, encode_body([header, *account.get_rules()]))


def delete_account(state: AccountState, name: bytes) -> None:
    state.records.delete(USERS + name)


def read_account_records(state: AccountState) -> dict[bytes, bytes]:
    """Return every user's record, by name."""
    records = {DEFAULT_USER: _INITIAL_DEFAULT_RECORD}
    for key, record in state.records.scan_prefix(USERS):
        records[key[len(USERS) :]] = record
    return records
