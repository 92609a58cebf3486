"""XADD, and the fast path that logs and executes consecutive XADDs as one batch."""

from typing import Final, final

from librt.strings import BytesWriter, read_u32_le, write_u32_le
from mypy_extensions import i64, u32, u64

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import DENY_OOM, FAST, WRITE, WRITE_ACCESS
from tidelog_node.commands.request import CommandSpec, Request, TypedRequest
from tidelog_node.commands.stream.idempotency import (
    IdempotencyKey,
    hash_fields,
    read_idempotency_key,
)
from tidelog_node.commands.stream.trim_options import accept_trim_option, finish_trim_options
from tidelog_node.keyspace.slots import SlotTable
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.arguments import WRONG_TYPE, Arguments, create_arity_error
from tidelog_node.protocol.entry_body import check_entry_size, encode_body
from tidelog_node.protocol.entry_id import MAX_ID, MAX_ID_PART, format_id, parse_id
from tidelog_node.protocol.replies import AppendBatchReply, CommandError, IdRange, Reply
from tidelog_node.streams.segment import get_body_offset
from tidelog_node.streams.stream import ID_EXHAUSTED_ERROR, Stream
from tidelog_node.streams.trimming import TrimOptions

_ID_TOO_SMALL: Final = (
    b"ERR The ID specified in XADD is equal or smaller than the target stream top item"
)
# Represents the ID `*`.
_AUTO_ID: Final = -1


class AppendOptions:
    """XADD's arguments between the key and the fields: the options and the ID."""

    def __init__(self) -> None:
        self.can_create_stream = True
        self.trim = TrimOptions()
        self.idempotency_key: IdempotencyKey | None = None
        self.entry_id = _AUTO_ID
        # Whether the ID was given as `ms-*`.
        self.has_auto_seq = False


class AppendRequest(TypedRequest):
    """One XADD. Its fields stay in `args`, from `fields_index` on, which saves copying them."""

    def __init__(self, options: AppendOptions, fields_index: i64) -> None:
        super().__init__()
        self.options = options
        self.fields_index = fields_index

    def check_proposal(self, cluster_version: int) -> None:
        idempotency_key = self.options.idempotency_key
        if idempotency_key is not None:
            idempotency_key.check_proposal(cluster_version)


def parse_xadd(args: Arguments) -> AppendRequest:
    args.read_bytes()  # The key.
    options = _read_options(args)
    argument_count = args.count_remaining()
    if argument_count < 2 or argument_count % 2:
        raise create_arity_error(args.command_name)
    if options.entry_id == 0 and not options.has_auto_seq:
        raise CommandError(b"ERR The ID specified in XADD must be greater than 0-0")
    check_entry_size(args.values, args.index)
    return AppendRequest(options, args.index)


def _read_options(args: Arguments) -> AppendOptions:
    """Read up to and including the ID, which is the first argument that is not an option."""
    options = AppendOptions()
    while args.has_more():
        if args.peek() == b"*":
            args.read_bytes()
            break
        if args.accept_option(b"NOMKSTREAM"):
            options.can_create_stream = False
        elif args.accept_option(b"IDMP", 2):
            _read_idempotency_option(args, options, is_automatic=False)
        elif args.accept_option(b"IDMPAUTO", 1):
            _read_idempotency_option(args, options, is_automatic=True)
        elif not accept_trim_option(args, options.trim):
            _read_explicit_id(args, options)
            break
    finish_trim_options(options.trim, requires_strategy=False)
    return options


def _read_idempotency_option(args: Arguments, options: AppendOptions, is_automatic: bool) -> None:
    if options.idempotency_key is not None:
        raise CommandError(b"ERR syntax error, IDMP/IDMPAUTO specified multiple times")
    options.idempotency_key = read_idempotency_key(args, is_automatic)


def _read_explicit_id(args: Arguments, options: AppendOptions) -> None:
    id_text = args.read_bytes()
    options.has_auto_seq = id_text.endswith(b"-*")
    options.entry_id = parse_id(id_text[:-1] + b"0" if options.has_auto_seq else id_text)
    if options.idempotency_key is not None:
        raise CommandError(
            b"ERR syntax error, IDMP/IDMPAUTO can be used only with auto-generated IDs"
        )


@command(
    "XADD key [NOMKSTREAM] [KEEPREF|DELREF|ACKED]"
    " [(IDMP producer request | IDMPAUTO producer) [IDMPTTL ms|DEFAULT]]"
    " [MAXLEN|MINID [=|~] threshold [LIMIT count]] *|id field value [field value ...]",
    "Append an entry to a stream, and create the stream if it is missing.",
    "stream",
    WRITE | DENY_OOM | FAST,
    access=WRITE_ACCESS,
    arity=-5,
    parse=parse_xadd,
)
def execute_xadd(context: Context, request: AppendRequest) -> bytes | None:
    """Return the ID as text: an `EntryIdReply` would cost every append one more allocation."""
    args, options = request.args, request.options
    idempotency_key = options.idempotency_key
    if idempotency_key is not None and not idempotency_key.request_hash:
        idempotency_key.request_hash = hash_fields(args, request.fields_index, context.preemption)
    stream = context.keyspace.get_typed(context.db, args[1], Stream)
    if stream is None:
        if not options.can_create_stream:
            return None
        stream = context.streams.appender.create_stream(context.db, args[1])
    if idempotency_key is not None:
        original_id = idempotency_key.find_entry_id(context, stream)
        if original_id >= 0:
            stream.get_or_create_producers().duplicate_count += 1
            return format_id(original_id)
    entry_id = _choose_entry_id(stream, options, context.keyspace.get_unix_ms())
    stream.append(entry_id, encode_body(args, request.fields_index))
    if idempotency_key is not None:
        idempotency_key.record_entry_id(context, stream, entry_id)
    if options.trim.is_requested:
        options.trim.apply(context.streams.groups, stream)
    context.streams.appender.notify_appended(stream)
    return format_id(entry_id) if context.needs_reply else None


def _choose_entry_id(stream: Stream, options: AppendOptions, unix_ms: int) -> int:
    entry_id = options.entry_id
    if entry_id == _AUTO_ID:
        return stream.generate_id(unix_ms)
    last_id = stream.last_id
    if last_id == MAX_ID:
        raise CommandError(ID_EXHAUSTED_ERROR)
    if options.has_auto_seq and entry_id <= last_id < entry_id | MAX_ID_PART:
        return last_id + 1
    if entry_id <= last_id:
        raise CommandError(_ID_TOO_SMALL)
    return entry_id


SPECS: Final[list[CommandSpec]] = [execute_xadd]

# Compiled code reads a `Final` name without a dictionary lookup.
_XADD_SPEC: Final = execute_xadd
_DEFAULT_OPTIONS: Final = AppendOptions()


def _parse_batch_options(option_args: list[bytes]) -> AppendOptions:
    args = Arguments([*option_args, b"*"])
    options = _read_options(args)
    if options.idempotency_key is not None or args.has_more():
        raise CommandError(b"ERR an append batch takes only NOMKSTREAM and trimming options")
    return options


@final
class AppendBatch(Request):
    """Consecutive `XADD key [options] * ...` commands with equal options, for any number of keys.

    The entries are stored as columns, so that no step from the socket to the stream's segment
    creates an object for each entry.

    `options` are the arguments between the key and the `*`. If they are invalid or include IDMP,
    the constructor raises CommandError, and the commands must be parsed individually. The caller
    validates each body: it is framed as in `EntryFields`, has at least one field, and is within
    `MAX_ENTRY_BYTES`.
    """

    def __init__(self, db: int, options: list[bytes]) -> None:
        super().__init__(_XADD_SPEC, db, [b"XADD"])
        self.options = options
        self._parsed_options = _parse_batch_options(options) if options else _DEFAULT_OPTIONS
        self.entry_count: i64 = 0
        # The columns, which are complete after `seal`. Numbers are 32 bits, little-endian.
        # A span is consecutive entries with one key. Its stop is the index after its last entry.
        self.span_keys: list[bytes] = []
        self.span_stops = b""
        # The offset in `bodies` at which each entry's body ends.
        self.ends = b""
        self.bodies = b""
        self._builder: _ColumnBuilder | None = None

    def add_entry(self, key: bytes, body: bytes) -> None:
        builder = self._builder
        if builder is None:
            assert self.entry_count == 0, "cannot add an entry to a sealed append batch"
            builder = self._builder = _ColumnBuilder(key)
            self.span_keys.append(key)
        elif key != builder.last_key:
            write_u32_le(builder.span_stops, u32(self.entry_count))
            builder.last_key = key
            self.span_keys.append(key)
        builder.bodies.write(body)
        write_u32_le(builder.ends, u32(len(builder.bodies)))
        self.entry_count += 1

    def get_size_bytes(self) -> i64:
        """Return the total size of the bodies."""
        return len(self.bodies) if self._builder is None else len(self._builder.bodies)

    def finish_columns(self) -> None:
        """Complete the columns. Encoding and executing the batch both call it."""
        builder = self._builder
        if builder is not None:
            self._builder = None
            write_u32_le(builder.span_stops, u32(self.entry_count))
            self.span_stops = builder.span_stops.getvalue()
            self.ends = builder.ends.getvalue()
            self.bodies = builder.bodies.getvalue()

    def set_columns(
        self, span_keys: list[bytes], span_stops: bytes, ends: bytes, bodies: bytes
    ) -> None:
        """Set all entries at once, from complete columns."""
        self.span_keys = span_keys
        self.span_stops = span_stops
        self.ends = ends
        self.bodies = bodies
        self.entry_count = len(ends) // 4

    def get_command_count(self) -> int:
        return self.entry_count

    def get_keys(self) -> list[bytes]:
        return list(dict.fromkeys(self.span_keys))

    def check_slots(self, slots: SlotTable, preemption: Preemption) -> None:
        """Each XADD is a command of its own, so `execute` redirects them separately."""

    def execute(self, context: Context) -> Reply:
        self.finish_columns()
        parts: list[Reply] = []
        keyspace, streams, slots = context.keyspace, context.streams, context.keyspace.slots
        unix_ms = u64(keyspace.get_unix_ms())
        trim = self._parsed_options.trim
        stop: i64 = 0
        for span_index in range(len(self.span_keys)):
            context.preemption.add_work()
            keyspace.evict_values()
            start = stop
            stop = i64(read_u32_le(self.span_stops, span_index * 4))
            key = self.span_keys[span_index]
            error = slots.find_key_error(self.db, key) if slots.is_sharded else None
            if error is not None:
                parts += [error] * int(stop - start)
                continue
            stream = keyspace.get(self.db, key)
            if stream is None and self._parsed_options.can_create_stream:
                error = streams.appender.find_creation_error(self.db, key)
                if error is not None:
                    parts += [error] * int(stop - start)
                    continue
                stream = streams.appender.create_stream(self.db, key)
            if not isinstance(stream, Stream):
                parts += [None if stream is None else CommandError(WRONG_TYPE)] * int(stop - start)
                continue
            if not stream.append_batch(unix_ms, self.bodies, self.ends, start, stop):
                self._append_individually(context, stream, start, stop, parts)
            elif context.needs_reply:
                first_seq = stream.last_seq - u64(stop - start - 1)
                parts.append(IdRange(int(stream.last_ms), int(first_seq), stop - start))
            if trim.is_requested:
                trim.apply_after_appends(streams.groups, stream, stop - start)
            streams.appender.notify_appended(stream)
        return AppendBatchReply(parts)

    def _append_individually(
        self, context: Context, stream: Stream, start: i64, stop: i64, parts: list[Reply]
    ) -> None:
        """The slow path, for a span in which the stream's sequence number would overflow."""
        for index in range(start, stop):
            context.preemption.add_work()
            if stream.last_id == MAX_ID:
                parts.append(CommandError(ID_EXHAUSTED_ERROR))
                continue
            entry_id = stream.generate_id(context.keyspace.get_unix_ms())
            body = self.bodies[
                get_body_offset(self.ends, index) : get_body_offset(self.ends, index + 1)
            ]
            stream.append(entry_id, body)
            parts.append(IdRange(entry_id >> 64, entry_id & MAX_ID_PART, 1))


class _ColumnBuilder:
    """The columns of an append batch while entries are being added."""

    def __init__(self, key: bytes) -> None:
        self.last_key = key
        self.span_stops = BytesWriter()
        self.ends = BytesWriter()
        self.bodies = BytesWriter()
