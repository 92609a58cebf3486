"""Makes untrusted bytes safe to display in a terminal, a log or a web page."""

import re

_SHORT_ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}
_NON_PRINTABLE_ASCII = re.compile(r"[^\x20-\x7e]")


def escape_unprintable(value: bytes | str) -> str:
    """Return `value` as text, with control characters and invalid UTF-8 escaped."""
    text = value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value
    return text if text.isprintable() else _NON_PRINTABLE_ASCII.sub(_escape_character, text)


def _escape_character(match: re.Match[str]) -> str:
    character = match[0]
    code = ord(character)
    if character.isprintable():
        return character
    if code < 0x80 or 0xDC80 <= code <= 0xDCFF:
        return _SHORT_ESCAPES.get(character, f"\\x{code & 0xFF:02x}")
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
