"""XSCHEDULE, XSCHEDULED and XUNSCHEDULE, for entries that are appended at a later time."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import DENY_OOM, FAST, READ, WRITE, WRITE_ACCESS
from tidelog_node.commands.request import CommandSpec, TypedRequest, require_cluster_version
from tidelog_node.commands.stream.idempotency import IdempotencyKey, read_idempotency_key
from tidelog_node.commands.stream.options import read_named_options
from tidelog_node.commands.stream.results import ScheduledEntry, restore_entry_id
from tidelog_node.format_constants import DEFAULT_KEY_TTL_MS
from tidelog_node.keyspace.slots import SLOT_BYTES, pack_key_slot
from tidelog_node.protocol.arguments import (
    Arguments,
    create_arity_error,
    format_argument,
    parse_int_at_least,
)
from tidelog_node.protocol.entry_body import check_entry_size, encode_body
from tidelog_node.protocol.entry_id import (
    EntryIdReply,
    parse_id,
)
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.streams.groups.work_budget import MAX_LISTED_SCHEDULES
from tidelog_node.streams.policies.rules import MAX_DURATION_MS
from tidelog_node.streams.stream import Stream
from tidelog_node.versions import VERSION_2

# An XSCHEDULED with a greater COUNT runs on a snapshot.
_LONG_READ_COUNT: Final = 5000


class ScheduleRequest(TypedRequest):
    """A parsed XSCHEDULE."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.key = args.read_bytes()
        self.idempotency_key: IdempotencyKey | None = None
        if args.accept_option(b"IDMP", 2):
            self.idempotency_key = read_idempotency_key(args, is_automatic=False)
        keyword = args.read_keyword()
        if keyword not in (b"DELAY", b"AT"):
            raise CommandError(b"ERR syntax error, expected DELAY ms or AT unix-ms after the key")
        self.is_delay = keyword == b"DELAY"
        self.time_ms = args.read_int_at_least(
            0, b"ERR %b takes milliseconds, as an integer of at least 0" % keyword
        )
        if args.count_remaining() % 2:
            raise create_arity_error(args.command_name)
        self.first_field_index = args.index
        check_entry_size(args.values, args.index)

    def check_proposal(self, cluster_version: int) -> None:
        super().check_proposal(cluster_version)
        if self.idempotency_key is not None:
            require_cluster_version(cluster_version, VERSION_2, "XSCHEDULE IDMP")

    def restore_reply(self, cached_reply: Reply) -> Reply:
        return restore_entry_id(cached_reply)


@command(
    "XSCHEDULE key [IDMP producer request [IDMPTTL ms|DEFAULT]] (DELAY ms | AT unix-ms) "
    "field value [field value ...]",
    "Store an entry, to be appended once it is due.",
    "stream",
    WRITE | FAST | DENY_OOM,
    access=WRITE_ACCESS,
    arity=-6,
    parse=ScheduleRequest,
)
def execute_xschedule(context: Context, request: ScheduleRequest) -> EntryIdReply:
    # Raises WRONGTYPE for a key of another type.
    context.keyspace.get_typed(context.db, request.key, Stream)
    delay_ms = request.time_ms
    if not request.is_delay:
        delay_ms = max(request.time_ms - context.keyspace.get_unix_ms(), 0)
    if delay_ms > MAX_DURATION_MS:
        raise CommandError(b"ERR an entry can be scheduled at most 100 years ahead")
    schedules = context.streams.schedules[context.db]
    idempotency_key = request.idempotency_key
    key_hash = b""
    if idempotency_key is not None:
        # All streams share one table, so the slot replaces the start of the hash.
        key_hash = (
            pack_key_slot(request.key) + idempotency_key.compute_hash(request.key)[SLOT_BYTES:]
        )
        if (original_handle := schedules.find_handle(key_hash)) >= 0:
            return EntryIdReply(original_handle)
    body = encode_body(request.args, request.first_field_index)
    due_ms = context.now_ms + delay_ms
    handle = schedules.add(request.key, due_ms, body, delay_ms > 0 and not request.is_delay)
    if idempotency_key is not None:
        # The TTL starts at the due time, so a key is retained while its entry is scheduled.
        ttl_ms = idempotency_key.ttl_ms if idempotency_key.ttl_ms > 0 else DEFAULT_KEY_TTL_MS
        schedules.record_handle(key_hash, handle, due_ms + ttl_ms)
    return EntryIdReply(handle)


class ListScheduledRequest(TypedRequest):
    """A parsed XSCHEDULED."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.key = args.read_bytes()
        options = read_named_options(args, [b"COUNT", b"AFTER"])
        count = parse_int_at_least(options.get(b"COUNT", b"100"), 1, b"ERR COUNT must be > 0")
        self.count = min(count, MAX_LISTED_SCHEDULES)
        self.after_handle = _parse_handle(options.get(b"AFTER", b"0-0"))

    def needs_snapshot(self, context: Context) -> bool:
        return self.count > _LONG_READ_COUNT


@command(
    "XSCHEDULED key [COUNT n] [AFTER handle]",
    "List a stream's scheduled entries, in order of due time.",
    "stream",
    READ,
    parse=ListScheduledRequest,
)
def execute_xscheduled(context: Context, request: ListScheduledRequest) -> list[ScheduledEntry]:
    schedules = context.streams.schedules[context.db]
    rows = schedules.list_scheduled(request.key, request.after_handle, request.count)
    return [ScheduledEntry(handle, body) for handle, body in rows]


class UnscheduleRequest(TypedRequest):
    """A parsed XUNSCHEDULE."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.key = args.read_bytes()
        self.handles: list[int] = []
        while args.has_more():
            self.handles.append(_parse_handle(args.read_bytes()))


@command(
    "XUNSCHEDULE key handle [handle ...]",
    "Cancel scheduled entries.",
    "stream",
    WRITE | FAST,
    access=WRITE_ACCESS,
    parse=UnscheduleRequest,
)
def execute_xunschedule(context: Context, request: UnscheduleRequest) -> int:
    return context.streams.schedules[context.db].cancel(request.key, request.handles)


def _parse_handle(argument: bytes) -> int:
    try:
        return parse_id(argument)
    except CommandError:
        raise CommandError(
            b"ERR '%b' is not a handle from XSCHEDULE" % format_argument(argument)
        ) from None


SPECS: Final[list[CommandSpec]] = [execute_xschedule, execute_xscheduled, execute_xunschedule]
