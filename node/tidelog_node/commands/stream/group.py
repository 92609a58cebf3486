"""XGROUP, which creates and deletes consumer groups and consumers."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command, declare_help
from tidelog_node.commands.flags import (
    DENY_OOM,
    WRITE,
    WRITE_ACCESS,
)
from tidelog_node.commands.request import (
    CommandSpec,
    TypedRequest,
)
from tidelog_node.commands.stream.group_lookup import (
    require_group_in_stream,
)
from tidelog_node.commands.stream.options import (
    create_subcommand_error,
)
from tidelog_node.commands.stream.stream_lookup import require_stream
from tidelog_node.protocol.arguments import (
    Arguments,
)
from tidelog_node.protocol.entry_id import (
    parse_bound,
    parse_id,
)
from tidelog_node.protocol.replies import OK, CommandError, Reply
from tidelog_node.streams.groups.group import UNKNOWN_ENTRIES_READ
from tidelog_node.streams.groups.outstanding import truncate_deferred
from tidelog_node.streams.stream import Stream

_KEY_REQUIRED: Final = (
    b"ERR The XGROUP subcommand requires the key to exist. Note that for CREATE you may want to "
    b"use the MKSTREAM option to create an empty stream automatically."
)
_MAX_CREATE_ARGUMENT_COUNT: Final = 8


class GroupPositionRequest(TypedRequest):
    """A parsed XGROUP CREATE or XGROUP SETID."""

    def __init__(self, key: bytes, group_name: bytes, id_argument: bytes) -> None:
        super().__init__()
        self.key = key
        self.group_name = group_name
        # Redis validates the ID only after it has checked the key.
        self.id_argument = id_argument
        self.can_create_stream = False
        self.entries_read = UNKNOWN_ENTRIES_READ


def parse_group_position(args: Arguments) -> GroupPositionRequest:
    request = GroupPositionRequest(args.read_bytes(), args.read_bytes(), args.read_bytes())
    while args.has_more():
        if args.command_name == "xgroup|create" and args.accept_option(b"MKSTREAM"):
            request.can_create_stream = True
        elif args.accept_option(b"ENTRIESREAD", 1):
            request.entries_read = args.read_int()
            if request.entries_read < UNKNOWN_ENTRIES_READ:
                raise CommandError(b"ERR value for ENTRIESREAD must be positive or -1")
        else:
            raise create_subcommand_error(args.values)
    return request


@command(
    "XGROUP CREATE key group id|$ [MKSTREAM] [ENTRIESREAD n]",
    "Create a group that reads the entries after an ID.",
    "stream",
    WRITE | DENY_OOM,
    access=WRITE_ACCESS,
    parse=parse_group_position,
)
def execute_xgroup_create(context: Context, request: GroupPositionRequest) -> Reply:
    stream = context.keyspace.get_typed(context.db, request.key, Stream)
    if stream is None and not request.can_create_stream:
        raise CommandError(_KEY_REQUIRED)
    if len(request.args) > _MAX_CREATE_ARGUMENT_COUNT:
        raise create_subcommand_error(request.args)
    explicit_id = None if request.id_argument == b"$" else parse_id(request.id_argument)
    if stream is None:
        stream = context.streams.appender.create_stream(context.db, request.key)
    if context.streams.get_group(stream, request.group_name) is not None:
        raise CommandError(b"BUSYGROUP Consumer Group name already exists")
    last_id = stream.last_id if explicit_id is None else explicit_id
    entries_read = min(request.entries_read, stream.entries_added)
    context.streams.create_group(stream, request.group_name, last_id, entries_read)
    return OK


@command(
    "XGROUP SETID key group id|$ [ENTRIESREAD n]",
    "Set a group's last delivered ID.",
    "stream",
    WRITE,
    access=WRITE_ACCESS,
    parse=parse_group_position,
)
def execute_xgroup_setid(context: Context, request: GroupPositionRequest) -> Reply:
    stream = require_stream(context, request.key, _KEY_REQUIRED)
    group = require_group_in_stream(context, stream, request.group_name)
    if len(request.args) not in (5, 7):
        raise create_subcommand_error(request.args)
    last_id = stream.last_id if request.id_argument == b"$" else parse_bound(request.id_argument)
    # Deferred entries are unread. A move forward skips them, and a rewind must not lose them.
    is_skip = request.id_argument == b"$" or last_id > group.last_id
    truncate_deferred(group, 0 if is_skip else last_id)
    group.set_position(last_id, min(request.entries_read, stream.entries_added))
    return OK


@command(
    "XGROUP DESTROY key group",
    "Delete a group with its consumers and its pending list.",
    "stream",
    WRITE,
    access=WRITE_ACCESS,
)
def execute_xgroup_destroy(context: Context, args: Arguments) -> int:
    stream = require_stream(context, args.read_bytes(), _KEY_REQUIRED)
    group = context.streams.get_group(stream, args.read_bytes())
    if group is None:
        return 0
    context.streams.destroy_group(stream, group)
    return 1


@command(
    "XGROUP CREATECONSUMER key group consumer",
    "Add a consumer to a group.",
    "stream",
    WRITE | DENY_OOM,
    access=WRITE_ACCESS,
)
def execute_xgroup_createconsumer(context: Context, args: Arguments) -> int:
    stream = require_stream(context, args.read_bytes(), _KEY_REQUIRED)
    group = require_group_in_stream(context, stream, args.read_bytes())
    name = args.read_bytes()
    if group.consumers.get_by_name(name) is not None:
        return 0
    group.get_or_create_consumer(name)
    return 1


@command(
    "XGROUP DELCONSUMER key group consumer",
    "Delete a consumer, and remove its entries from the pending list.",
    "stream",
    WRITE,
    access=WRITE_ACCESS,
)
def execute_xgroup_delconsumer(context: Context, args: Arguments) -> int:
    stream = require_stream(context, args.read_bytes(), _KEY_REQUIRED)
    group = require_group_in_stream(context, stream, args.read_bytes())
    consumer = group.consumers.get_by_name(args.read_bytes())
    if consumer is None:
        return 0
    pending_count = consumer.pending_count
    group.remove_consumer(consumer)
    return pending_count


SPECS: Final[list[CommandSpec]] = [
    execute_xgroup_create,
    execute_xgroup_setid,
    execute_xgroup_destroy,
    execute_xgroup_createconsumer,
    execute_xgroup_delconsumer,
    declare_help("XGROUP", "stream"),
]
