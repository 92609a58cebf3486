"""The items of the types other than streams.

string  part...
hash    (field, value, expiry as a Unix time or 0)...
list    element...
set     member...
zset    (score, member)...
"""

from tidelog_node.commands.context import Context
from tidelog_node.commands.dump.items import BAD_DATA, ItemWriter, ValueImage, read_int_between
from tidelog_node.datatypes.hash import ExportedField, HashValue, create_hash
from tidelog_node.datatypes.list_value import ListValue, create_list
from tidelog_node.datatypes.set import SetValue, create_set
from tidelog_node.datatypes.sorted_set import (
    SortedSetValue,
    create_sorted_set,
    decode_score,
    encode_score,
)
from tidelog_node.datatypes.string import SLICE_BYTES, StringValue, get_string_type, set_string
from tidelog_node.datatypes.tree_value import TreeValue
from tidelog_node.format_constants import MAX_FIELD_EXPIRY_MS
from tidelog_node.keyspace.values import Value
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.double import format_double, parse_double
from tidelog_node.protocol.replies import CommandError


def write_string(writer: ItemWriter, value: StringValue) -> None:
    for part in value.iterate_slices(0, value.size):
        writer.add(part)


def write_hash(writer: ItemWriter, value: HashValue) -> None:
    cursor = 0
    while True:
        cursor, fields = value.export_batch(cursor)
        for field, data, unix_ms in fields:
            writer.add(field)
            writer.add(data)
            writer.add_int(unix_ms)
        if cursor == 0:
            return


def write_set(writer: ItemWriter, value: SetValue) -> None:
    cursor = 0
    while True:
        cursor, members = value.export_batch(cursor)
        for member in members:
            writer.add(member)
        if cursor == 0:
            return


def write_tree(writer: ItemWriter, value: TreeValue) -> None:
    rank = 0
    while rank < value.tree.count:
        for item in value.tree.read_run(rank, value.tree.count):
            rank += 1
            if isinstance(value, ListValue):
                writer.add(value.load_element(item))
            elif isinstance(value, SortedSetValue):
                writer.add(format_double(decode_score(item)))
                writer.add(value.load_member(item))


class StringImage(ValueImage):
    """A string, in parts."""

    def __init__(self, args: Arguments) -> None:
        self._parts: list[tuple[int, bytes]] = []
        size = 0
        while args.has_more():
            part = args.read_bytes()
            self._parts.append((size, part))
            size += len(part)
            # Only a long string has several parts, so many short ones would waste time.
            if args.has_more() and len(part) < SLICE_BYTES:
                raise CommandError(BAD_DATA)

    def create_value(self, context: Context, db: int, key: bytes) -> Value:
        if len(self._parts) > 1:
            return get_string_type(context.keyspace).create_from_parts(db, key, self._parts)
        return set_string(context.keyspace, db, key, self._parts[0][1] if self._parts else b"")


class HashImage(ValueImage):
    """A hash. Its fields may have expired since it was dumped."""

    def __init__(self, args: Arguments) -> None:
        self._fields: list[ExportedField] = []
        while args.has_more() or not self._fields:
            field, data = args.read_bytes(), args.read_bytes()
            self._fields.append((field, data, read_int_between(args, 0, MAX_FIELD_EXPIRY_MS)))

    def create_value(self, context: Context, db: int, key: bytes) -> Value:
        value = create_hash(context.keyspace, db, key)
        now_ms = context.keyspace.get_unix_ms()
        for field in self._fields:
            context.preemption.add_work()
            if not 0 < field[2] < now_ms:
                value.import_batch([field])
        value.delete_if_empty()
        return value


class ListImage(ValueImage):
    """A list."""

    def __init__(self, args: Arguments) -> None:
        args.peek()
        self._elements = args.read_remaining()

    def create_value(self, context: Context, db: int, key: bytes) -> Value:
        value = create_list(context.keyspace, db, key)
        for element in self._elements:
            value.insert_element(value.tree.count, element)
        return value


class SetImage(ValueImage):
    """A set."""

    def __init__(self, args: Arguments) -> None:
        args.peek()
        self._members = args.read_remaining()

    def create_value(self, context: Context, db: int, key: bytes) -> Value:
        value = create_set(context.keyspace, db, key)
        value.import_batch(self._members)
        return value


class SortedSetImage(ValueImage):
    """A sorted set."""

    def __init__(self, args: Arguments) -> None:
        self._scores: dict[bytes, bytes] = {}
        while args.has_more() or not self._scores:
            score = encode_score(parse_double(args.read_bytes()))
            self._scores[args.read_bytes()] = score

    def create_value(self, context: Context, db: int, key: bytes) -> Value:
        value = create_sorted_set(context.keyspace, db, key)
        for member, score in self._scores.items():
            value.add_member(member, score)
        return value
