"""Inline commands: one line of arguments, with the quoting rules of redis-cli."""

import re
from typing import Final

_ARGUMENT_PATTERN: Final = re.compile(
    rb"""\s*+([^ \t\r\n"']*+)"""
    rb"""(?:"((?:\\.|[^"\\])*+)"(?!\S)|'((?:\\'|[^'])*+)'(?!\S)|(?![^ \t\r\n]))""",
    re.DOTALL,
)
_ESCAPE_PATTERN: Final = re.compile(rb"\\(?:x([0-9a-fA-F]{2})|(.))", re.DOTALL)
_CONTROL_CHARACTERS: Final = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"b": b"\b", b"a": b"\a"}


def split_inline_command(line: bytes) -> list[bytes] | None:
    """Return the arguments in `line`, or None if its quotes are unbalanced."""
    args: list[bytes] = []
    end = len(line.rstrip())
    offset = 0
    while offset < end:
        match = _ARGUMENT_PATTERN.match(line, offset)
        if match is None:
            return None
        argument = match[1]
        if match[2]:
            argument += _ESCAPE_PATTERN.sub(_decode_escape, match[2])
        elif match[3]:
            argument += match[3].replace(b"\\'", b"'")
        args.append(argument)
        offset = match.end()
    return args


def _decode_escape(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 16)]) if match[1] else _CONTROL_CHARACTERS.get(match[2], match[2])
