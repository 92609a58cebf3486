"""XACK, which acknowledges pending entries."""

from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64, u64

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import (
    FAST,
    WRITE,
    WRITE_ACCESS,
)
from tidelog_node.commands.request import (
    CommandSpec,
    TypedRequest,
)
from tidelog_node.protocol.arguments import (
    Arguments,
)
from tidelog_node.protocol.entry_id import (
    parse_id,
    parse_plain_id,
)
from tidelog_node.protocol.entry_interval import IdInterval, create_interval
from tidelog_node.protocol.replies import CommandError
from tidelog_node.streams.groups.packing import RecordReader, write_varint
from tidelog_node.streams.stream import Stream

# Replaces XACK's name in the log if its last argument holds encoded ID ranges. No client can send
# an empty name.
_PACKED_MARKER: Final = b""


class AckRequest(TypedRequest):
    """A parsed XACK."""

    def __init__(self, key: bytes, group_name: bytes) -> None:
        super().__init__()
        self.key = key
        self.group_name = group_name
        # Inclusive ranges of consecutive IDs, in the order of the arguments.
        self.id_ranges: list[IdInterval] = []


def parse_xack(args: Arguments) -> AckRequest:
    request = AckRequest(args.read_bytes(), args.read_bytes())
    if args.values[0] == _PACKED_MARKER:
        request.id_ranges = _read_packed_id_ranges(args)
        return request
    id_count = args.count_remaining()
    try:
        request.id_ranges = read_id_ranges(args)
    except CommandError as error:
        request.deferred_error = error.text
        return request
    if id_count > 1:
        # Logging the ranges saves the other replicas from copying and parsing each ID.
        packed_ranges = _pack_id_ranges(request.id_ranges, args)
        request.args = [_PACKED_MARKER, request.key, request.group_name, packed_ranges]
    return request


def read_id_ranges(args: Arguments) -> list[IdInterval]:
    """Read the remaining IDs, and join the consecutive ones."""
    id_ranges: list[IdInterval] = []
    range_ms: i64 = 0
    range_seq: i64 = 0
    range_length: i64 = 0
    while args.has_more():
        argument = args.read_bytes()
        ms, seq = parse_plain_id(argument)
        if range_length and ms == range_ms and seq == range_seq + range_length:
            range_length += 1
            continue
        if range_length:
            id_ranges.append(_create_id_range(range_ms, range_seq, range_length))
        range_ms, range_seq, range_length = ms, seq, 1
        if ms < 0:
            entry_id = parse_id(argument)
            id_ranges.append(create_interval(entry_id, entry_id))
            range_length = 0
    if range_length:
        id_ranges.append(_create_id_range(range_ms, range_seq, range_length))
    return id_ranges


def _create_id_range(ms: i64, seq: i64, length: i64) -> IdInterval:
    return IdInterval(u64(ms), u64(seq), u64(ms), u64(seq + length - 1))


def _pack_id_ranges(id_ranges: list[IdInterval], args: Arguments) -> bytes:
    writer = BytesWriter()
    write_varint(writer, len(id_ranges))
    for ids in id_ranges:
        args.add_work(1)
        write_varint(writer, int(ids.first_ms))
        write_varint(writer, int(ids.first_seq))
        write_varint(writer, int(ids.last_ms))
        write_varint(writer, int(ids.last_seq))
    return writer.getvalue()


def _read_packed_id_ranges(args: Arguments) -> list[IdInterval]:
    reader = RecordReader(args.read_bytes())
    id_ranges: list[IdInterval] = []
    for _ in range(reader.read_varint()):
        args.add_work(1)
        first_ms, first_seq = u64(reader.read_varint()), u64(reader.read_varint())
        last_ms, last_seq = u64(reader.read_varint()), u64(reader.read_varint())
        id_ranges.append(IdInterval(first_ms, first_seq, last_ms, last_seq))
    return id_ranges


@command(
    "XACK key group id [id ...]",
    "Remove processed entries from a group's pending list.",
    "stream",
    WRITE | FAST,
    access=WRITE_ACCESS,
    parse=parse_xack,
)
def execute_xack(context: Context, request: AckRequest) -> int:
    stream = context.keyspace.get_typed(context.db, request.key, Stream)
    group = context.streams.get_group(stream, request.group_name)
    if group is None:
        return 0
    request.raise_deferred_error()
    acked_count = 0
    for ids in request.id_ranges:
        context.preemption.add_work()
        acked_count += group.discard_interval(ids)
    return acked_count


SPECS: Final[list[CommandSpec]] = [execute_xack]
