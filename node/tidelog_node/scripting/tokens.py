"""Converts between replies and the tokens that cross into Lua, where `lua/tokens.lua` reads them.

Only strings, numbers and booleans cross, so that no script can reach a Python object. A string or a
number is itself, and False is RESP2's null. Any other value is True, its kind and a payload. The
payload of an array, a map or a set is the number of items or pairs that follow.
"""

from math import isnan
from typing import Final, TypeAlias, final

from tidelog_node.format_constants import MAX_SCRIPT_MEMORY_BYTES
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.arguments import MIN_INT
from tidelog_node.protocol.double import format_double
from tidelog_node.protocol.entry_body import decode_body
from tidelog_node.protocol.entry_id import ID_BYTES, format_id, unpack_id
from tidelog_node.protocol.replies import (
    NULL_ARRAY,
    WOULD_BLOCK,
    CommandError,
    Double,
    Entries,
    EntriesByStream,
    EntryFields,
    IdRows,
    Map,
    Pairs,
    Reply,
    SetReply,
    Status,
    StructuredReply,
    format_delivery_token,
)
from tidelog_node.protocol.resp3_replies import (
    create_big_number,
    create_boolean,
    create_verbatim_string,
)

# Bytes, an int, a float or a bool. A union would cost compiled code a type check for each token.
Token: TypeAlias = object

# The approximate memory of a token, excluding its data.
TOKEN_BYTES: Final = 32
# The number of tokens before the items of an array.
HEADER_LENGTH: Final = 3
# The largest double below 2**63. Whether lupa makes 2**63 an int depends on the processor.
_MAX_EXACT_INTEGER: Final = (1 << 63) - 1024


class ScriptMemoryError(Exception):
    """A script, or a reply to one of its calls, exceeds the memory limit."""


@final
class TokenWriter:
    """Flattens the reply to a script's call, in the shape that its RESP version gives it."""

    def __init__(self, is_resp3: bool, preemption: Preemption) -> None:
        self.tokens: list[Token] = []
        self.size_bytes = 0
        self._is_resp3 = is_resp3
        self._preemption = preemption

    def write_reply(self, reply: Reply) -> None:
        self._preemption.add_work()
        self.size_bytes += TOKEN_BYTES
        if isinstance(reply, bytes):
            self.size_bytes += len(reply)
            self.tokens.append(reply)
        elif isinstance(reply, int):
            self.tokens.append(float(reply))
        elif isinstance(reply, list):
            self._write_items(b"array", len(reply), reply)
        elif reply is None or reply is NULL_ARRAY or reply is WOULD_BLOCK:
            if self._is_resp3:
                self._write_header(b"null", 0)
            else:
                self.tokens.append(False)
        elif isinstance(reply, Status):
            self._write_header(b"ok", reply.text)
        elif isinstance(reply, CommandError):
            self._write_header(b"err", reply.text)
        else:
            self._write_object(reply)
        if self.size_bytes > MAX_SCRIPT_MEMORY_BYTES:
            raise ScriptMemoryError

    def is_flat_array(self, max_count: int) -> bool:
        """Return whether the reply is an array of at most `max_count` items, all of one token."""
        tokens = self.tokens
        count = len(tokens) - HEADER_LENGTH
        return 0 <= count <= max_count and tokens[1] == b"array" and tokens[2] == count

    def _write_object(self, reply: Reply) -> None:
        is_resp3 = self._is_resp3
        if isinstance(reply, StructuredReply):
            self.write_reply(reply.to_generic())
        elif isinstance(reply, Double):
            if is_resp3:
                self._write_header(b"double", reply.text)
            else:
                self.write_reply(reply.text)
        elif isinstance(reply, Map) and is_resp3:
            self._write_items(b"map", len(reply.items) // 2, reply.items)
        elif isinstance(reply, SetReply) and is_resp3:
            self._write_items(b"set", len(reply.items), reply.items)
        elif isinstance(reply, Pairs) and is_resp3:
            self._write_header(b"array", len(reply.items) // 2)
            for index in range(0, len(reply.items), 2):
                self.write_reply(reply.items[index : index + 2])
        elif isinstance(reply, (Map, SetReply, Pairs)):
            self.write_reply(reply.items)
        else:
            self._write_stream_reply(reply)

    def _write_stream_reply(self, reply: Reply) -> None:
        if isinstance(reply, Entries):
            self._write_entries(reply)
        elif isinstance(reply, EntryFields):
            self.write_reply(decode_body(reply.body))
        elif isinstance(reply, EntriesByStream):
            self._write_header(b"map" if self._is_resp3 else b"array", len(reply.streams))
            for key, entries in reply.streams:
                if not self._is_resp3:
                    self._write_header(b"array", 2)
                self.write_reply(key)
                self.write_reply(entries)
        elif isinstance(reply, IdRows):
            self._write_header(b"array", reply.count)
            for entry_id, details in reply.iterate_rows():
                self.write_reply([format_id(entry_id), *details])
        else:
            raise TypeError(f"{type(reply).__name__} is not a reply that a script can receive")

    def _write_entries(self, entries: Entries) -> None:
        self._write_header(b"array", entries.count)
        history = entries.claim_history
        row_index = 0
        while (block := entries.read_block()) is not None:
            for step in range(int(block.stop - block.start)):
                index = (
                    int(block.stop) - 1 - step if entries.is_reversed else int(block.start) + step
                )
                start = _read_body_end(block.ends, index - 1)
                is_deleted = start == _read_body_end(block.ends, index)
                row: list[Reply] = [
                    format_id(unpack_id(block.ids, index * ID_BYTES)),
                    None if is_deleted else decode_body(block.bodies, start),
                ]
                if history is not None:
                    row.extend(history[row_index] if row_index < len(history) else (0, 0))
                if entries.delivery_token:
                    row.append(format_delivery_token(entries.delivery_token))
                self.write_reply(row)
                row_index += 1

    def _write_items(self, kind: bytes, count: int, items: list[Reply]) -> None:
        self._write_header(kind, count)
        for item in items:
            self.write_reply(item)

    def _write_header(self, kind: bytes, payload: Token) -> None:
        tokens = self.tokens
        tokens.append(True)
        tokens.append(kind)
        tokens.append(payload)


@final
class TokenReader:
    """Builds the reply of a script from the tokens of its result."""

    def __init__(self, tokens: list[Token], preemption: Preemption) -> None:
        self.size_bytes = 0
        self._tokens = tokens
        self._index = 0
        self._preemption = preemption

    def read_reply(self) -> Reply:
        self._preemption.add_work()
        token = self._read_token()
        if token is not True:
            return decode_scalar(token)
        kind, payload = self._read_token(), self._read_token()
        assert isinstance(kind, bytes)
        if kind == b"double":
            assert isinstance(payload, (int, float))
            return Double(format_number(payload))
        if isinstance(payload, bytes):
            return self._read_text_reply(kind, payload)
        if isinstance(payload, bool):
            return create_boolean(payload)
        assert isinstance(payload, int)
        items = [self.read_reply() for _ in range(2 * payload if kind == b"map" else payload)]
        return Map(items) if kind == b"map" else SetReply(items) if kind == b"set" else items

    def _read_text_reply(self, kind: bytes, text: bytes) -> Reply:
        if kind == b"verbatim_string":
            content = self._read_token()
            assert isinstance(content, bytes)
            return create_verbatim_string(text, content)
        line = format_line(text)
        if kind == b"ok":
            return Status(line)
        return CommandError(line) if kind == b"err" else create_big_number(line)

    def _read_token(self) -> Token:
        token = self._tokens[self._index]
        self._index += 1
        self.size_bytes += get_token_bytes(token)
        return token


def get_token_bytes(token: Token) -> int:
    return len(token) if isinstance(token, bytes) else TOKEN_BYTES


def decode_scalar(token: Token) -> Reply:
    """Return the reply for a string, a number or False."""
    if isinstance(token, bytes):
        return token
    if token is False:
        return None
    if isinstance(token, int):
        return token if MIN_INT <= token <= _MAX_EXACT_INTEGER else MIN_INT
    assert isinstance(token, float)
    return int(token) if MIN_INT <= token <= _MAX_EXACT_INTEGER else MIN_INT


def format_number(number: int | float) -> bytes:
    """Format a Lua number as Redis does for a command's argument."""
    double = float(number)
    return b"nan" if isnan(double) else format_double(double)


def format_line(text: bytes) -> bytes:
    """Return `text` as a C string that fits a RESP simple string."""
    return text.partition(b"\0")[0].replace(b"\r", b" ").replace(b"\n", b" ")


def _read_body_end(ends: bytes, index: int) -> int:
    return int.from_bytes(ends[4 * index : 4 * index + 4], "little") if index >= 0 else 0
