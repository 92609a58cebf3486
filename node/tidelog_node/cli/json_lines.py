"""Entries as JSON Lines: what `export` writes and `add` reads.

A line is an object of fields, or `{"id": "1-0", "fields": ...}`. The second form can represent any
entry: bytes that are not UTF-8 are `{"base64": "..."}`, and fields that do not fit an object, such
as repeated names, are a list of pairs.
"""

import binascii
import codecs
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from io import BufferedIOBase
from typing import Any, Final, NamedTuple, NoReturn

from tidelog_node.limits import MAX_ENTRY_BYTES, MIB

# JSON escapes a control character as six bytes.
MAX_LINE_BYTES: Final = 7 * MAX_ENTRY_BYTES
_READ_BYTES: Final = MIB
_ID_PATTERN: Final = re.compile(r"([0-9]{1,20})-([0-9]{1,20})")


IdPair = tuple[int, int]


class ParsedLine(NamedTuple):
    """One entry of the input, with its 1-based line number."""

    number: int
    entry_id: IdPair | None
    fields: list[tuple[bytes, bytes]]


class InvalidLineError(Exception):
    """A line of the input is not a valid entry."""

    def __init__(self, number: int, reason: str) -> None:
        super().__init__(f"line {number}: {reason}")


def convert_bytes_to_json(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": b64encode(value).decode()}


def convert_fields_to_json(fields: Iterable[tuple[bytes, bytes]]) -> object:
    pairs = [(convert_bytes_to_json(name), convert_bytes_to_json(value)) for name, value in fields]
    by_name = {name: value for name, value in pairs if isinstance(name, str)}
    return by_name if len(by_name) == len(pairs) else pairs


def read_batches(
    source: BufferedIOBase, last_id: IdPair | None = (0, 0)
) -> Iterator[list[ParsedLine]]:
    """Yield the available lines in batches, as they arrive.

    The lines before an invalid one are yielded before InvalidLineError is raised. Entry IDs must be
    increasing and greater than `last_id`. If `last_id` is None, they are discarded.
    """
    line_number = 0
    for chunk in _read_complete_lines(source):
        batch: list[ParsedLine] = []
        for text in chunk.splitlines():
            line_number += 1
            try:
                if len(text) > MAX_LINE_BYTES:
                    raise ValueError("the line is longer than any valid entry")
                if stripped := text.removeprefix(codecs.BOM_UTF8).strip():
                    entry_id, fields = _parse_line(stripped)
                    if entry_id and last_id:
                        _check_order(last_id, entry_id)
                        last_id = entry_id
                    batch.append(ParsedLine(line_number, last_id and entry_id, fields))
            except (ValueError, RecursionError) as error:
                yield batch
                raise InvalidLineError(line_number, _describe_error(error, text)) from None
        yield batch


def _check_order(last_id: IdPair, entry_id: IdPair) -> None:
    if entry_id <= last_id:
        reason = "the ID {}-{} is not greater than {}-{}".format(*entry_id, *last_id)
        raise ValueError(f"{reason}; use --new-ids to generate IDs")


def _read_complete_lines(source: BufferedIOBase) -> Iterator[bytes]:
    partial_line = bytearray()
    while len(partial_line) <= MAX_LINE_BYTES and (data := source.read1(_READ_BYTES)):
        # A carriage return at the very end may be half of a CRLF.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if end:
            yield bytes(partial_line + data[:end])
            partial_line.clear()
        partial_line += data[end:]
    yield bytes(partial_line)


class _NumberLiteral(str):
    """A JSON number's original text. Conversion to float would alter 1.10 and 1e400."""


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON; put it in quotes")


# An object becomes a tuple of pairs, which keeps repeated names. An array stays a list.
_decode_json: Final = json.JSONDecoder(
    object_pairs_hook=tuple,
    parse_int=_NumberLiteral,
    parse_float=_NumberLiteral,
    parse_constant=_reject_constant,
).decode


def _parse_line(text: bytes) -> tuple[IdPair | None, list[tuple[bytes, bytes]]]:
    if text.startswith(b"["):
        raise ValueError("this is an array, and each line must be one JSON object; try jq -c '.[]'")
    pairs = _decode_json(text.decode())
    if type(pairs) is not tuple:
        raise ValueError('each line must be one JSON object, such as {"item": "rope"}')
    if entry_id := _parse_exported_id(dict(pairs)) if len(pairs) == 2 else None:
        fields = _parse_exported_fields(dict(pairs)["fields"])
    else:
        fields = [(name.encode(), _encode_field_value(value)) for name, value in pairs]
    if not fields:
        raise ValueError("an entry needs at least one field")
    if (
        len(text) > MAX_ENTRY_BYTES
        and sum(len(name) + len(value) for name, value in fields) > MAX_ENTRY_BYTES
    ):
        raise ValueError(f"an entry may hold at most {MAX_ENTRY_BYTES // MIB} MiB")
    return entry_id, fields


def _parse_exported_id(record: dict[str, Any]) -> IdPair | None:
    text = record.get("id")
    match = _ID_PATTERN.fullmatch(text) if "fields" in record and type(text) is str else None
    if match is None:
        return None
    ms, seq = int(match[1]), int(match[2])
    if (ms | seq) >> 64:
        raise ValueError(f"each half of the ID {text} must fit into 64 bits")
    return ms, seq


def _parse_exported_fields(pairs: object) -> list[tuple[bytes, bytes]]:
    is_list = type(pairs) is list and all(type(pair) is list and len(pair) == 2 for pair in pairs)
    if not (isinstance(pairs, tuple) or (is_list and isinstance(pairs, list))):
        raise ValueError('"fields" must be an object, or a list of [name, value] pairs')
    return [(_parse_exported_value(name), _parse_exported_value(value)) for name, value in pairs]


def _parse_exported_value(value: Any) -> bytes:
    if type(value) is tuple and len(value) == 1 and value[0][0] == "base64":
        try:
            return b64decode(value[0][1], validate=True)
        except (binascii.Error, TypeError, ValueError):
            raise ValueError('a "base64" value is not valid base64') from None
    return _encode_field_value(value)


def _encode_field_value(value: object) -> bytes:
    """Encode a string as its text, and any other value as JSON."""
    return (value if isinstance(value, str) else _encode_json(value)).encode()


def _encode_json(value: object) -> str:
    if isinstance(value, tuple):
        return (
            "{"
            + ",".join(f"{_encode_json(name)}:{_encode_json(item)}" for name, item in value)
            + "}"
        )
    if isinstance(value, list):
        return "[" + ",".join(map(_encode_json, value)) + "]"
    return value if isinstance(value, _NumberLiteral) else json.dumps(value, ensure_ascii=False)


def _describe_error(error: Exception, text: bytes) -> str:
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in text[:2]:
        return "this looks like UTF-16; save the file as UTF-8"
    if isinstance(error, UnicodeDecodeError):
        return f"the byte 0x{error.object[error.start]:02x} is not UTF-8; save the file as UTF-8"
    if isinstance(error, UnicodeEncodeError):
        return f"\\u{ord(error.object[error.start]):04x} is an unpaired surrogate"
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    if isinstance(error, json.JSONDecodeError):
        reason = error.msg.removesuffix(" at").lower()
        excerpt = error.doc[error.pos : error.pos + 20]
        location = f"column {error.colno}: {excerpt!r}" if excerpt else "the end of the line"
        return f"not JSON ({reason} at {location}); each line must be one complete object"
    return str(error)
