"""XTRIM, XDEL and XSETID."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import FAST, WRITE, WRITE_ACCESS
from tidelog_node.commands.request import CommandSpec, TypedRequest
from tidelog_node.commands.stream.stream_lookup import require_stream
from tidelog_node.commands.stream.trim_options import accept_trim_option, finish_trim_options
from tidelog_node.preemptible_sort import iterate_sorted
from tidelog_node.protocol.arguments import SYNTAX_ERROR, Arguments
from tidelog_node.protocol.replies import OK, CommandError, Status
from tidelog_node.streams.stream import Stream
from tidelog_node.streams.trimming import TrimOptions


class TrimRequest(TypedRequest):
    """A parsed XTRIM."""

    def __init__(self, key: bytes) -> None:
        super().__init__()
        self.key = key
        self.trim = TrimOptions()


def parse_xtrim(args: Arguments) -> TrimRequest:
    request = TrimRequest(args.read_bytes())
    while args.has_more():
        if not accept_trim_option(args, request.trim):
            raise CommandError(SYNTAX_ERROR)
    finish_trim_options(request.trim, requires_strategy=True)
    return request


@command(
    "XTRIM key MAXLEN|MINID [=|~] threshold [LIMIT count] [KEEPREF|DELREF|ACKED]",
    "Remove the oldest entries of a stream, down to a length or an ID.",
    "stream",
    WRITE,
    access=WRITE_ACCESS,
    arity=-4,
    parse=parse_xtrim,
)
def execute_xtrim(context: Context, request: TrimRequest) -> int:
    stream = context.keyspace.get_typed(context.db, request.key, Stream)
    return 0 if stream is None else request.trim.apply(context.streams.groups, stream)


@command(
    "XDEL key id [id ...]", "Delete entries by ID.", "stream", WRITE | FAST, access=WRITE_ACCESS
)
def execute_xdel(context: Context, args: Arguments) -> int:
    stream = context.keyspace.get_typed(context.db, args.read_bytes(), Stream)
    if stream is None:
        return 0  # Redis does not validate the IDs if the key is missing.
    entry_ids: list[int] = []
    while args.has_more():
        entry_ids.append(args.read_id())
    deleted_count = 0
    # Deleting in ascending order loads each segment only once.
    for entry_id in iterate_sorted(entry_ids, context.preemption):
        context.preemption.add_work()
        if stream.delete_entry(entry_id):
            deleted_count += 1
    return deleted_count


class SetIdRequest(TypedRequest):
    """A parsed XSETID."""

    def __init__(self, key: bytes, last_id: int) -> None:
        super().__init__()
        self.key = key
        self.last_id = last_id
        self.entries_added: int | None = None
        # As in Redis, 0-0 leaves the stream's value unchanged.
        self.max_deleted_id = 0


def parse_xsetid(args: Arguments) -> SetIdRequest:
    key = args.read_bytes()
    request = SetIdRequest(key, args.read_id())
    while args.has_more():
        if args.accept_option(b"ENTRIESADDED", 1):
            entries_added = args.read_int()
            if entries_added < 0:
                raise CommandError(b"ERR entries_added must be positive")
            request.entries_added = entries_added
        elif args.accept_option(b"MAXDELETEDID", 1):
            request.max_deleted_id = args.read_id()
            if request.last_id < request.max_deleted_id:
                raise _create_id_too_small_error(b"the provided max_deleted_entry_id")
        else:
            raise CommandError(SYNTAX_ERROR)
    return request


@command(
    "XSETID key last-id [ENTRIESADDED count] [MAXDELETEDID id]",
    "Set a stream's last ID and its counters, for example after copying it from another server.",
    "stream",
    WRITE | FAST,
    access=WRITE_ACCESS,
    parse=parse_xsetid,
)
def execute_xsetid(context: Context, request: SetIdRequest) -> Status:
    stream = require_stream(context, request.key)
    if request.last_id < stream.max_deleted_id:
        raise _create_id_too_small_error(b"current max_deleted_entry_id")
    if request.last_id < stream.get_last_entry_id():
        raise _create_id_too_small_error(b"the target stream top item")
    entries_added = request.entries_added
    if entries_added is not None and entries_added < stream.length:
        raise CommandError(
            b"ERR The entries_added specified in XSETID is smaller than the target stream length"
        )
    stream.set_last_id(request.last_id)
    if entries_added is not None:
        stream.entries_added = entries_added
    if request.max_deleted_id:
        stream.max_deleted_id = request.max_deleted_id
    context.streams.appender.notify_appended(stream)
    return OK


def _create_id_too_small_error(lower_bound: bytes) -> CommandError:
    return CommandError(b"ERR The ID specified in XSETID is smaller than " + lower_bound)


SPECS: Final[list[CommandSpec]] = [execute_xtrim, execute_xdel, execute_xsetid]
