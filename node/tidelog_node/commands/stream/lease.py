"""XEXTEND and XCOMMIT, which act on an entry only while one delivery still owns it."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import DENY_OOM, FAST, WRITE, WRITE_ACCESS
from tidelog_node.commands.request import CommandSpec, TypedRequest
from tidelog_node.commands.stream.ack import read_id_ranges
from tidelog_node.commands.stream.delivery_owner import DeliveryOwner
from tidelog_node.commands.stream.group_lookup import require_stream_and_group
from tidelog_node.commands.stream.results import (
    ExtendResult,
    restore_entry_ids,
    restore_extend_result,
)
from tidelog_node.protocol.arguments import SYNTAX_ERROR, Arguments, format_argument
from tidelog_node.protocol.entry_body import check_entry_size, encode_body
from tidelog_node.protocol.entry_id import MAX_ID, EntryIdReply, format_id
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.streams.policies.rules import UNSET
from tidelog_node.streams.stream import ID_EXHAUSTED_ERROR, Stream
from tidelog_node.versions import VERSION_2


class ExtendRequest(TypedRequest):
    """A parsed XEXTEND."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.key = args.read_bytes()
        self.group_name = args.read_bytes()
        self.owner = DeliveryOwner(args)
        self.id_ranges = read_id_ranges(args)

    def restore_reply(self, cached_reply: Reply) -> Reply:
        return restore_extend_result(cached_reply)


@command(
    "XEXTEND key group consumer deliveries [id [id ...]]",
    "Restart the timeout of the entries that a delivery still owns. Return REDELIVER and the rest.",
    "stream",
    WRITE | FAST,
    access=WRITE_ACCESS,
    parse=ExtendRequest,
    since=VERSION_2,
)
def execute_xextend(context: Context, request: ExtendRequest) -> ExtendResult:
    _, group = require_stream_and_group(context, request.key, request.group_name)
    consumer_id = request.owner.find_consumer_id(group)
    lost_ids: list[EntryIdReply] = []
    for ids in request.id_ranges:
        entry_id, last_id = ids.first_id, ids.last_id
        while entry_id <= last_id:
            context.preemption.add_work()
            entry = group.pending.find_first(entry_id, last_id)
            if (
                entry
                and entry.first_id == entry_id
                and request.owner.owns_range(group, consumer_id, entry)
            ):
                group.extend_lease(entry)
                entry_id = entry.last_id + 1
            else:
                lost_ids.append(EntryIdReply(entry_id))
                entry_id += 1
    policy = group.get_rules().policy
    has_timeout = policy is not None and policy.redeliver_ms != UNSET
    return ExtendResult(policy.redeliver_ms if policy and has_timeout else None, lost_ids)


class CommitRequest(TypedRequest):
    """A parsed XCOMMIT. `appends` holds the key and the encoded body of each new entry."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.key = args.read_bytes()
        self.group_name = args.read_bytes()
        self.owner = DeliveryOwner(args)
        self.entry_id = args.read_id()
        self.appends: list[tuple[bytes, bytes]] = []
        while args.has_more():
            if not args.accept_option(b"APPEND", 2):
                raise CommandError(SYNTAX_ERROR)
            key = args.read_bytes()
            field_count = args.read_int_at_least(1, b"ERR numfields must be a positive integer")
            fields = args.read_list(
                2 * field_count, b"ERR number of fields doesn't match numfields"
            )
            check_entry_size(fields)
            self.appends.append((key, encode_body(fields)))

    def get_keys(self) -> list[bytes]:
        return [self.key, *[key for key, _ in self.appends]]

    def restore_reply(self, cached_reply: Reply) -> Reply:
        return restore_entry_ids(cached_reply)


def find_xcommit_keys(args: list[bytes]) -> list[bytes]:
    return CommitRequest(Arguments(args, 1)).get_keys()


@command(
    "XCOMMIT key group consumer deliveries id [APPEND key numfields field value [field value ...]]",
    "If a delivery still owns its entry, acknowledge it and append entries. APPEND may repeat.",
    "stream",
    WRITE | DENY_OOM | FAST,
    access=WRITE_ACCESS,
    keys=find_xcommit_keys,
    parse=CommitRequest,
    since=VERSION_2,
)
def execute_xcommit(context: Context, request: CommitRequest) -> list[EntryIdReply]:
    _, group = require_stream_and_group(context, request.key, request.group_name)
    owner, entry_id = request.owner, request.entry_id
    entry = group.pending.find_first(entry_id, entry_id)
    if entry is None or not owner.owns_range(group, owner.find_consumer_id(group), entry):
        raise CommandError(
            b"NOTOWNER delivery %b of entry %b is no longer pending for consumer '%b'"
            % (owner.format_delivery(), format_id(entry_id), format_argument(owner.consumer_name))
        )
    for key, _ in request.appends:
        _check_target(context, key, len(request.appends))
    _, group = require_stream_and_group(context, request.key, request.group_name)
    group.discard_pending(entry_id, entry_id)
    appender = context.streams.appender
    new_ids: list[EntryIdReply] = []
    for key, body in request.appends:
        context.preemption.add_work(3)
        context.keyspace.evict_values()
        stream = context.keyspace.get_typed(context.db, key, Stream)
        stream = stream or appender.create_stream(context.db, key)
        appender.append_entry(stream, body)
        new_ids.append(EntryIdReply(stream.last_id))
    return new_ids


def _check_target(context: Context, key: bytes, entry_count: int) -> None:
    """Raise the error that appending to `key` would, as there is no rollback."""
    context.preemption.add_work()
    context.keyspace.evict_values()
    stream = context.keyspace.get_typed(context.db, key, Stream)
    if stream is None:
        error = context.streams.appender.find_creation_error(context.db, key)
        if error is not None:
            raise error
    elif stream.last_id > MAX_ID - entry_count:
        raise CommandError(ID_EXHAUSTED_ERROR)


SPECS: Final[list[CommandSpec]] = [execute_xextend, execute_xcommit]
