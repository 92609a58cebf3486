"""Encodes requests for the log. Integers are little-endian.

    command:       0 | database (1) | name | arguments
    append batch:  1 | database (1) | options | keys | stops | ends | bodies  (see `AppendBatch`)
    waiter:        2 | action (1) | waiter ID (8)  (since cluster version 2)

A byte string is its length (4) and its bytes. A list is its item count (4) and its byte strings.
"""

from collections.abc import Iterator
from typing import Final

from librt.strings import BytesWriter, read_i64_le, read_u32_le, write_i64_le, write_u32_le
from mypy_extensions import i64, u32

from tidelog_node.commands.request import LOCAL_SPEC, CommandTable, Request
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.gather_writer import GatherWriter
from tidelog_node.preemption import Preemption
from tidelog_node.state_machine.waiter_control import WaiterControl
from tidelog_node.storage.byte_ranges import compare_range

_COMMAND: Final = 0
_APPEND_BATCH: Final = 1
_WAITER_CONTROL: Final = 2


def encode_request(request: Request, out: BytesWriter) -> None:
    _write_fields(request, out)
    if isinstance(request, AppendBatch):
        out.write(request.bodies)


def gather_request(request: Request, out: GatherWriter) -> None:
    """Like `encode_request`, without copying the bodies of an append batch."""
    _write_fields(request, out.buffer)
    if isinstance(request, AppendBatch):
        out.write(request.bodies)


def _write_fields(request: Request, out: BytesWriter) -> None:
    """Write all of `request` but the bodies of an append batch."""
    if isinstance(request, AppendBatch):
        out.append(_APPEND_BATCH)
        out.append(request.db)
        _write_list(out, request.options)
        request.finish_columns()
        _write_list(out, request.span_keys)
        _write_bytes(out, request.span_stops)
        _write_bytes(out, request.ends)
        write_u32_le(out, u32(len(request.bodies)))
    elif isinstance(request, WaiterControl):
        out.append(_WAITER_CONTROL)
        out.append(request.action)
        write_i64_le(out, request.waiter_id)
    else:
        out.append(_COMMAND)
        out.append(request.db)
        _write_bytes(out, request.spec.encoded_name)
        _write_list(out, request.args)


def read_requests(
    table: CommandTable, data: bytes, offset: int, preemption: Preemption | None
) -> Iterator[Request]:
    """Decode and parse the requests from `offset` to the end of `data`, one at a time."""
    reader = _RequestReader(data, offset, preemption)
    # Consecutive requests often have one command, and comparing its name is cheaper than hashing.
    spec = LOCAL_SPEC
    while reader.offset < len(data):
        kind = reader.read_byte()
        if kind == _WAITER_CONTROL:
            yield WaiterControl(reader.read_byte(), reader.read_integer())
            continue
        db = reader.read_byte()
        if kind == _APPEND_BATCH:
            batch = AppendBatch(db, reader.read_list())
            batch.set_columns(
                reader.read_list(), reader.read_bytes(), reader.read_bytes(), reader.read_bytes()
            )
            yield batch
        else:
            assert kind == _COMMAND, f"unknown request kind {kind}"
            if not reader.accept_bytes(spec.encoded_name):
                spec = table[reader.read_bytes()]
            yield spec.create_request(db, reader.read_list(), preemption)


def _write_bytes(out: BytesWriter, item: bytes) -> None:
    write_u32_le(out, u32(len(item)))
    out.write(item)


def _write_list(out: BytesWriter, items: list[bytes]) -> None:
    write_u32_le(out, u32(len(items)))
    for item in items:
        _write_bytes(out, item)


class _RequestReader:
    def __init__(self, data: bytes, offset: i64, preemption: Preemption | None) -> None:
        self._preemption = preemption
        self._data = data
        self.offset = offset

    def read_byte(self) -> int:
        self.offset += 1
        return self._data[self.offset - 1]

    def read_integer(self) -> int:
        self.offset += 8
        return read_i64_le(self._data, self.offset - 8)

    def read_bytes(self) -> bytes:
        start = self.offset + 4
        self.offset = start + i64(read_u32_le(self._data, self.offset))
        return self._data[start : self.offset]

    def accept_bytes(self, expected: bytes) -> bool:
        """Consume the next byte string if it equals `expected`."""
        start = self.offset + 4
        stop = start + i64(read_u32_le(self._data, self.offset))
        if compare_range(self._data, start, stop, expected) != 0:
            return False
        self.offset = stop
        return True

    def read_list(self) -> list[bytes]:
        count = i64(read_u32_le(self._data, self.offset))
        self.offset += 4
        items: list[bytes] = []
        for index in range(count):
            if index & 1023 == 1023 and self._preemption is not None:
                self._preemption.add_work(64)
            items.append(self.read_bytes())
        return items
