"""Compiles Lua source to instrumented bytecode."""

import re
from functools import cache, partial
from importlib.resources import files
from typing import Final

from lupa.lua51 import LuaRuntime

from tidelog_node.format_constants import MAX_SCRIPT_SOURCE_BYTES
from tidelog_node.preemption import Preemption
from tidelog_node.scripting.bytecode import LuaPrototype, decode_chunk, encode_chunk
from tidelog_node.scripting.instrumentation import (
    POWER_IDENTITY,
    ScriptTooComplexError,
    instrument_library,
    instrument_script,
)
from tidelog_node.scripting.worker import LuaWorker

# Lua's parser is quadratic on some inputs, so a longer source is parsed on a thread.
_MAX_INLINE_SOURCE_BYTES: Final = 8 * 1024
# Matches a long string or comment, a short comment, a quoted string, or else an operator. Each
# also ends at the end of the source, so that matching is linear.
_OPERATOR_OR_LITERAL: Final = re.compile(
    rb"""(?:--)?\[(=*+)\[.*?(?:\]\1\]|\Z)|--[^\r\n]*+"""
    rb"""|"(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?|(?P<operator>[%^])""",
    re.DOTALL,
)


class LuaCompileError(Exception):
    """The source is not a valid script. `text` is Lua's message."""

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self.text = text


def compile_script(source: bytes, chunk_name: bytes, preemption: Preemption) -> bytes:
    """Return the bytecode of a client's `source`, or raise LuaCompileError."""
    if len(source) > MAX_SCRIPT_SOURCE_BYTES:
        raise LuaCompileError(b"a script can be at most %d bytes" % MAX_SCRIPT_SOURCE_BYTES)
    preemption.add_work(200)
    if len(source) <= _MAX_INLINE_SOURCE_BYTES:
        prototype = _parse_script(source, chunk_name)
    else:
        prototype = LuaWorker(preemption).run_job(partial(_parse_script, source, chunk_name))
    try:
        instrument_script(prototype, preemption)
    except ScriptTooComplexError as error:
        raise LuaCompileError(str(error).encode()) from None
    return encode_chunk(prototype)


@cache
def compile_module(name: str, is_metered: bool) -> bytes:
    """Return the bytecode of the sandbox's module `lua/<name>.lua`."""
    prototype = _parse_source(read_module(name), b"=sandbox")
    if is_metered:
        instrument_library(prototype)
    _remove_lines(prototype)
    return encode_chunk(prototype)


def _remove_lines(prototype: LuaPrototype) -> None:
    """A script can store an error message, so it must not vary with the layout of our code."""
    prototype.lines = []
    for child in prototype.children:
        _remove_lines(child)


@cache
def read_module(name: str) -> bytes:
    return files("tidelog_node.scripting").joinpath("lua", f"{name}.lua").read_bytes()


def _parse_script(source: bytes, chunk_name: bytes) -> LuaPrototype:
    if source.startswith(b"\x1b"):
        # Lua would load it as bytecode, which can corrupt memory.
        raise LuaCompileError(b"%b:1: unexpected symbol near 'char(27)'" % chunk_name[1:])
    # The first pass reports errors in terms of the client's text.
    prototype = _parse_source(source, chunk_name)
    rewritten_source = _OPERATOR_OR_LITERAL.sub(_prevent_folding, source)
    return prototype if rewritten_source == source else _parse_source(rewritten_source, chunk_name)


def _prevent_folding(match: re.Match[bytes]) -> bytes:
    """The parser would compute `%` and `^` of literals in C, whose results vary by machine."""
    return match[0] + b'"%b"^' % POWER_IDENTITY if match["operator"] else match[0]


def _parse_source(source: bytes, chunk_name: bytes) -> LuaPrototype:
    dump, message = LuaRuntime(encoding=None).execute(read_module("parse"), source, chunk_name)
    if dump is None:
        raise LuaCompileError(message)
    return decode_chunk(dump)
