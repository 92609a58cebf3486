"""A user's permissions, indexed for fast checks."""

from hmac import compare_digest
from typing import Final

from tidelog_node.acl.accounts import READ, WRITE, Account
from tidelog_node.protocol.glob import Glob
from tidelog_node.protocol.replies import CommandError

_WILDCARDS: Final = b"*?[\\"
# Checks run on the event loop and cannot be suspended. A unit is roughly 0.1 microseconds.
_BASE_MATCH_UNITS: Final = 1_000_000
_MATCH_UNITS_PER_NAME: Final = 16
_MATCH_TOO_EXPENSIVE: Final = (
    b"NOPERM matching this command's keys or channels against the user's patterns takes too long; "
    b"name fewer or shorter ones, or simplify the patterns"
)


class _AccessPattern:
    def __init__(self, text: bytes, access: int) -> None:
        self.glob = Glob(text)
        self.access = access
        self._single_byte_wildcard_count = text.count(b"?") + text.count(b"[")
        self._base_units = 1 + text.count(b"*") + self._single_byte_wildcard_count + len(text) // 64
        # A subpattern between two stars needs a search, at worst from every offset of the name.
        self._is_searched = text.count(b"*") > 1

    def estimate_units(self, name: bytes) -> int:
        if not self._is_searched:
            return self._base_units
        return self._base_units + len(name) * (1 + 16 * self._single_byte_wildcard_count) // 32


class _PatternSet:
    """Patterns indexed by their literal prefix, so that a name is tested against few of them."""

    def __init__(self, access_by_pattern: dict[bytes, int]) -> None:
        self._by_prefix: dict[bytes, list[_AccessPattern]] = {}
        for text, access in access_by_pattern.items():
            self._by_prefix.setdefault(_get_literal_prefix(text), []).append(
                _AccessPattern(text, access)
            )
        self._prefix_lengths = sorted({len(prefix) for prefix in self._by_prefix})

    def find_denied(self, names: list[bytes], required_access: int) -> bytes | None:
        """Return the first name that no pattern allows.

        Raise CommandError if the work would be out of proportion to the size of `names`.
        """
        remaining_units = _BASE_MATCH_UNITS
        for name in dict.fromkeys(names) if len(names) > 1 else names:
            remaining_units += _MATCH_UNITS_PER_NAME + len(name) // 16
            remaining_units = self._match_name(name, required_access, remaining_units)
            if remaining_units < 0:
                return name
        return None

    def _match_name(self, name: bytes, required_access: int, remaining_units: int) -> int:
        """Return the units that remain once a pattern matches `name`, or -1 if none does."""
        for length in self._prefix_lengths:
            if length > len(name):
                break
            remaining_units -= 1 + length // 64
            patterns = self._by_prefix.get(name[:length])
            if patterns is None:
                continue
            for pattern in patterns:
                remaining_units -= pattern.estimate_units(name)
                if remaining_units < 0:
                    raise CommandError(_MATCH_TOO_EXPENSIVE)
                if pattern.access & required_access == required_access and pattern.glob.matches(
                    name
                ):
                    return remaining_units
        return -1


class User:
    """A user on this node. All its connections share the object, and so see every change."""

    def __init__(self, account: Account) -> None:
        self.name = account.name
        self.is_deleted = False
        self.account = account
        # Every command, key and channel is allowed, so checks can be skipped.
        self.is_unrestricted = False
        # The password's SHA-256 by stored hash, if known to this node. It is never persisted.
        self.known_sha256: dict[bytes, bytes] = {}
        self._keys = self._channels = _PatternSet({})
        self._channel_patterns: set[bytes] = set()
        self._is_allowed_by_command: dict[str, bool] = {}
        self.set_account(account)

    def set_account(self, account: Account) -> None:
        self.account = account
        self.known_sha256 = {
            stored_hash: self.known_sha256.get(stored_hash, stored_hash)
            for stored_hash in account.password_hashes
            if stored_hash in self.known_sha256 or not stored_hash.startswith(b"$")
        }
        self._keys = _PatternSet(account.key_patterns)
        self._channels = _PatternSet(dict.fromkeys(account.channel_patterns, READ))
        self._channel_patterns = set(account.channel_patterns)
        self._is_allowed_by_command = {}
        self.is_unrestricted = (
            account.command_rules == [b"+@all"]
            and account.channel_patterns == [b"*"]
            and account.key_patterns.get(b"*") == READ | WRITE
        )

    def accepts_known_password(self, sha256: bytes) -> bool:
        """Whether the password is known to be valid, without computing a slow hash."""
        matches = [compare_digest(sha256, known) for known in self.known_sha256.values()]
        return self.account.is_enabled and (any(matches) or not self.account.needs_password)

    def can_run(self, command_name: str, categories: list[str]) -> bool:
        is_allowed = self._is_allowed_by_command.get(command_name)
        if is_allowed is None:
            subjects = ["@all", command_name, command_name.partition("|")[0]]
            subjects += ["@" + category for category in categories]
            is_allowed = self.account.allows_command(
                frozenset([name.encode() for name in subjects])
            )
            self._is_allowed_by_command[command_name] = is_allowed
        return is_allowed

    def can_access_keys(self, keys: list[bytes], required_access: int) -> bool:
        return self.find_denied_key(keys, required_access) is None

    def find_denied_key(self, keys: list[bytes], required_access: int) -> bytes | None:
        return self._keys.find_denied(keys, required_access)

    def can_access_key_pattern(self, pattern: bytes, required_access: int) -> bool:
        """Whether every key that `pattern` can match is certain to be allowed."""
        prefix = _get_literal_prefix(pattern)
        if prefix == pattern:
            return self.can_access_keys([pattern], required_access)
        for allowed, access in self.account.key_patterns.items():
            allowed_prefix = _get_literal_prefix(allowed)
            is_covered = allowed == pattern or (
                allowed == allowed_prefix + b"*" and prefix.startswith(allowed_prefix)
            )
            if is_covered and access & required_access == required_access:
                return True
        return False

    def find_denied_channel(self, channels: list[bytes]) -> bytes | None:
        return self._channels.find_denied(channels, READ)

    def can_access_channel(self, channel: bytes) -> bool:
        try:
            return self.find_denied_channel([channel]) is None
        except CommandError:
            return False

    def can_access_channel_pattern(self, pattern: bytes) -> bool:
        """As in Redis, a pattern is allowed only by an identical pattern or by `*`."""
        return b"*" in self._channel_patterns or pattern in self._channel_patterns


def _get_literal_prefix(pattern: bytes) -> bytes:
    for wildcard in _WILDCARDS:
        position = pattern.find(wildcard)
        if position >= 0:
            pattern = pattern[:position]
    return pattern
