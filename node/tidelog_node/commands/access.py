"""ACL checks: a user needs permission for the command itself, its keys and its channels."""

from tidelog_node.acl.user import User
from tidelog_node.commands.flags import (
    READ_ACCESS,
    READS_ALL_KEYS,
    TAKES_CHANNEL,
    TAKES_CHANNEL_PATTERNS,
    TAKES_CHANNELS,
    TAKES_KEY_PATTERN,
)
from tidelog_node.commands.request import CommandSpec
from tidelog_node.protocol.arguments import format_argument
from tidelog_node.protocol.replies import CommandError


class AclDeniedError(CommandError):
    """A NOPERM error, with the details that ACL LOG and ACL DRYRUN show.

    `reason` is "command", "key" or "channel", and `subject` is the name of that object.
    """

    def __init__(self, user_name: bytes, reason: bytes, subject: bytes) -> None:
        text = b"NOPERM No permissions to access a " + reason
        if reason == b"command":
            text = b"NOPERM User %b has no permissions to run the '%b' command" % (
                format_argument(user_name, len(user_name)),
                subject,
            )
        super().__init__(text)
        self.user_name = user_name
        self.reason = reason
        self.subject = subject


def check_keys(user: User, keys: list[bytes], access: int) -> None:
    denied_key = user.find_denied_key(keys, access)
    if denied_key is not None:
        raise AclDeniedError(user.name, b"key", denied_key)


def check_access(user: User, spec: CommandSpec, args: list[bytes], keys: list[bytes]) -> None:
    if not user.can_run(spec.name, spec.categories):
        raise AclDeniedError(user.name, b"command", spec.name.encode())
    access = spec.get_key_access(args)
    if spec.has_flag(READS_ALL_KEYS) and not user.can_access_key_pattern(b"*", READ_ACCESS):
        raise AclDeniedError(user.name, b"key", b"*")
    has_key_pattern = spec.has_flag(TAKES_KEY_PATTERN) and len(args) > spec.name_length
    if has_key_pattern and not user.can_access_key_pattern(args[spec.name_length], access):
        raise AclDeniedError(user.name, b"key", args[spec.name_length])
    denied_channel = _find_denied_channel(user, spec, args)
    if denied_channel is not None:
        raise AclDeniedError(user.name, b"channel", denied_channel)
    check_keys(user, keys, access)


def _find_denied_channel(user: User, spec: CommandSpec, args: list[bytes]) -> bytes | None:
    start = spec.name_length
    if spec.has_flag(TAKES_CHANNEL):
        return user.find_denied_channel(args[start : start + 1])
    if spec.has_flag(TAKES_CHANNELS):
        return user.find_denied_channel(args[start:])
    if spec.has_flag(TAKES_CHANNEL_PATTERNS):
        for pattern in args[start:]:
            if not user.can_access_channel_pattern(pattern):
                return pattern
    return None
