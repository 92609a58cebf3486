"""The logical form of a value: a flat list of byte strings, which starts with its type's name.

It is independent of how the value is stored, and is parsed like a command's arguments, so any
content is safe to restore. A DUMP payload is

    "TIDELOG" | format version (1) | for each item: length (4), item | XXH3 of all before it (8)
"""

from typing import Final, final

from librt.strings import BytesWriter, read_u32_le, write_u32_le
from mypy_extensions import i64, u32
from xxhash import xxh3_64_digest

from tidelog_node.commands.context import Context
from tidelog_node.keyspace.values import Value
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.replies import CommandError

BAD_DATA: Final = b"ERR Bad data format"
# What storing an item may take in addition to its length.
ITEM_BYTES: Final = 64
LENGTH_BYTES: Final = 4

_HEADER: Final = b"TIDELOG\1"
_CHECKSUM_BYTES: Final = 8
FRAMING_BYTES: Final = len(_HEADER) + _CHECKSUM_BYTES


@final
class ItemWriter:
    """Collects a value's items, and raises `error` once they exceed `max_bytes`."""

    def __init__(
        self, preemption: Preemption, max_bytes: int, overhead_bytes: int, error: bytes
    ) -> None:
        self.items: list[bytes] = []
        self.size_bytes = 0
        self._preemption = preemption
        self._max_bytes = max_bytes
        self._overhead_bytes = overhead_bytes
        self._error = error

    def add(self, item: bytes) -> None:
        self._preemption.add_work()
        self.size_bytes += self._overhead_bytes + len(item)
        if self.size_bytes > self._max_bytes:
            raise CommandError(self._error)
        self.items.append(item)

    def add_int(self, number: int) -> None:
        self.add(b"%d" % number)

    def add_optional(self, item: bytes | None) -> None:
        self.add(b"" if item is None else b"+" + item)


def read_optional(args: Arguments) -> bytes | None:
    item = args.read_bytes()
    return item[1:] if item else None


def read_int_between(args: Arguments, minimum: int, maximum: int) -> int:
    number = args.read_int()
    if not minimum <= number <= maximum:
        raise CommandError(BAD_DATA)
    return number


class ValueImage:
    """A value's items, parsed and validated, so that creating the value cannot fail."""

    def create_value(self, context: Context, db: int, key: bytes) -> Value:
        """Create the value at the missing `key`."""
        raise NotImplementedError


def encode_payload(items: list[bytes], preemption: Preemption) -> bytes:
    writer = BytesWriter()
    writer.write(_HEADER)
    for item in items:
        preemption.add_work()
        write_u32_le(writer, u32(len(item)))
        writer.write(item)
    data = writer.getvalue()
    return data + xxh3_64_digest(data)


def decode_payload(payload: bytes, preemption: Preemption) -> list[bytes]:
    data = payload[:-_CHECKSUM_BYTES]
    if not data.startswith(_HEADER) or xxh3_64_digest(data) != payload[-_CHECKSUM_BYTES:]:
        raise CommandError(b"ERR DUMP payload version or checksum are wrong")
    items: list[bytes] = []
    offset: i64 = len(_HEADER)
    while offset + LENGTH_BYTES <= len(data):
        preemption.add_work()
        start = offset + LENGTH_BYTES
        offset = start + i64(read_u32_le(data, offset))
        items.append(data[start:offset])
    if offset != len(data):
        raise CommandError(BAD_DATA)
    return items
