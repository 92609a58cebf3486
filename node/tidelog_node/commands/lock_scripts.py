"""The scripts of redis-py's `Lock`, which are always loaded, as in cluster version 1.

Each takes the lock's key and its owner's token, and does nothing unless the key holds that token.
Version 1 has no Lua, and executes them here.
"""

from enum import Enum, auto
from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.expiration import Expiration, get_ttl_ms, set_expiry_or_delete
from tidelog_node.datatypes.string import StringValue
from tidelog_node.protocol.arguments import WRONG_TYPE, parse_int
from tidelog_node.protocol.replies import CommandError
from tidelog_node.scripting.compiler import read_module


class _LockAction(Enum):
    RELEASE = auto()
    EXTEND = auto()
    REACQUIRE = auto()


class _LockScript:
    def __init__(self, action: _LockAction, ignores_zero_ttl: bool = False) -> None:
        self.action = action
        # Whether a new TTL of zero or less leaves the lock unchanged instead of deleting it.
        self.ignores_zero_ttl = ignores_zero_ttl


_SCRIPTS: Final = {
    b"c3f8721cbb97f72bc19e972846bd7aaf91901658": _LockScript(_LockAction.RELEASE),
    # redis-py 3.5 to 7.1.
    b"a4e8783852e6b949f9ef3a97212805108459a890": _LockScript(_LockAction.EXTEND),
    b"1cac51482acf5858da00f6d685d68f886cd6b6b2": _LockScript(_LockAction.REACQUIRE),
    # redis-py 8.2.
    b"f335028e570b0f7f958d558097d9857b8dd9b09b": _LockScript(_LockAction.EXTEND, True),
    b"86adac77e1e4eac7090cbbe12386ad98a2b4124c": _LockScript(_LockAction.REACQUIRE, True),
}


def is_lock_script(digest: bytes) -> bool:
    return digest in _SCRIPTS


def build_lock_source(digest: bytes) -> bytes:
    """Return Lua that behaves as the lock script whose SHA-1 is `digest`."""
    script = _SCRIPTS[digest]
    return b'local action, ignores_zero_ttl = "%b", %b\n%b' % (
        script.action.name.encode(),
        b"true" if script.ignores_zero_ttl else b"false",
        read_module("lock"),
    )


def run_version_1_lock_script(
    context: Context, digest: bytes, keys: list[bytes], script_args: list[bytes]
) -> int:
    """The script's arguments are the token, the new TTL, and "0" to add it to the current TTL."""
    script = _SCRIPTS[digest]
    lock = context.keyspace.get(context.db, keys[0])
    if lock is None:
        return 0
    if not isinstance(lock, StringValue):
        raise CommandError(b"%b script: %b, on @user_script:2." % (WRONG_TYPE, digest))
    # Comparing sizes first avoids loading a large string.
    if not script_args or len(script_args[0]) != lock.size or script_args[0] != lock.get_data():
        return 0
    if script.action is _LockAction.RELEASE:
        context.keyspace.delete(context.db, lock.key)
        return 1
    if script.action is _LockAction.EXTEND and lock.expires_ms == 0:
        return 0
    ttl_ms = parse_int(script_args[1] if len(script_args) > 1 else b"")
    if script.action is _LockAction.EXTEND and script_args[2:3] == [b"0"]:
        ttl_ms += get_ttl_ms(context, lock)
    if ttl_ms > 0 or not script.ignores_zero_ttl:
        expiration = Expiration(ttl_ms, is_absolute=False, command_name="pexpire")
        set_expiry_or_delete(context, lock, expiration.to_log_ms(context))
    return 1
