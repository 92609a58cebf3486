"""Compiles a script or a library, and parses the `#!lua` line that may start it."""

import re
from typing import Final, final

from tidelog_node.preemption import Preemption
from tidelog_node.protocol.arguments import format_argument
from tidelog_node.protocol.replies import CommandError
from tidelog_node.scripting.compiler import LuaCompileError, compile_script

NO_WRITES: Final = b"no-writes"
ALLOW_OOM: Final = b"allow-oom"
# In the order in which FUNCTION LIST shows them.
SCRIPT_FLAGS: Final = [
    NO_WRITES,
    ALLOW_OOM,
    b"allow-stale",
    b"no-cluster",
    b"allow-cross-slot-keys",
]

_LIBRARY_KEY_PREFIX: Final = b"library:"
_MAX_SHEBANG_BYTES: Final = 4096
_MAX_NAME_BYTES: Final = 256
_LIBRARY_NAME: Final = re.compile(rb"[A-Za-z0-9_]+")


@final
class LuaProgram:
    """Instrumented bytecode. `key` identifies its source, and is a script's SHA-1."""

    def __init__(self, key: bytes, bytecode: bytes, flags: list[bytes] | None) -> None:
        self.key = key
        self.bytecode = bytecode
        # None for a library, and for a script without a `#!lua` line.
        self.flags = flags


def compile_eval_script(digest: bytes, source: bytes, preemption: Preemption) -> LuaProgram:
    flags: list[bytes] | None = None
    if source.startswith(b"#!"):
        options, source = _split_shebang(source, b"ERR Invalid script shebang")
        flags = _parse_script_flags(options)
    try:
        return LuaProgram(digest, compile_script(source, b"@user_script", preemption), flags)
    except LuaCompileError as error:
        raise CommandError(b"ERR Error compiling script (new function): " + error.text) from None


def get_library_key(digest: bytes) -> bytes:
    return _LIBRARY_KEY_PREFIX + digest


def compile_library(digest: bytes, source: bytes, preemption: Preemption) -> LuaProgram:
    try:
        bytecode = compile_script(source[source.index(b"\n") :], b"@user_function", preemption)
    except LuaCompileError as error:
        raise CommandError(b"ERR Error compiling function: " + error.text) from None
    return LuaProgram(get_library_key(digest), bytecode, None)


def parse_library_name(source: bytes) -> bytes:
    if not source.startswith(b"#!"):
        raise CommandError(b"ERR Missing library metadata")
    options = _split_shebang(source, b"ERR Invalid library metadata")[0]
    name: bytes | None = None
    for option in options[1:]:
        if not option.lower().startswith(b"name="):
            raise CommandError(b"ERR Invalid metadata value given: " + format_argument(option))
        if name is not None:
            raise CommandError(
                b"ERR Invalid metadata value, name argument was given multiple times"
            )
        name = option[len(b"name=") :]
    if name is None:
        raise CommandError(b"ERR Library name was not given")
    if _LIBRARY_NAME.fullmatch(name) is None:
        raise CommandError(
            b"ERR Library names can only contain letters, numbers, or underscores(_) and must be "
            b"at least one character long"
        )
    if len(name) > _MAX_NAME_BYTES:
        raise CommandError(b"ERR a library name can be at most %d bytes" % _MAX_NAME_BYTES)
    if options[0].lower() != b"#!lua":
        raise CommandError(b"ERR Engine '%b' not found" % format_argument(options[0][2:]))
    return name


def _split_shebang(source: bytes, error: bytes) -> tuple[list[bytes], bytes]:
    """Return the options on the first line, and the rest, whose line numbers are unchanged."""
    line_end = source.find(b"\n", 0, _MAX_SHEBANG_BYTES)
    if line_end < 0:
        raise CommandError(error)
    return source[:line_end].split(), source[line_end:]


def _parse_script_flags(options: list[bytes]) -> list[bytes]:
    if options[0] != b"#!lua":
        raise CommandError(b"ERR Unexpected engine in script shebang: " + options[0])
    flags: list[bytes] = []
    for option in options[1:]:
        if not option.startswith(b"flags="):
            raise CommandError(b"ERR Unknown lua shebang option: " + option)
        if option != b"flags=":
            flags += option[len(b"flags=") :].split(b",")
    for flag in flags:
        if flag not in SCRIPT_FLAGS:
            raise CommandError(b"ERR Unexpected flag in script shebang: " + flag)
    return flags
