"""XNACK, which releases pending entries for a retry, or moves them to a dead-letter stream."""

from typing import Final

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
    require_cluster_version,
)
from tidelog_node.commands.stream.delivery_owner import DeliveryOwner
from tidelog_node.commands.stream.group_lookup import (
    require_stream_and_group,
)
from tidelog_node.commands.stream.options import (
    format_full_argument,
)
from tidelog_node.format_constants import MAX_NACK_REASON_BYTES
from tidelog_node.protocol.arguments import (
    Arguments,
)
from tidelog_node.protocol.entry_id import (
    parse_id,
)
from tidelog_node.protocol.entry_interval import create_interval
from tidelog_node.protocol.replies import CommandError
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.pending_range import FATAL, NO_OWNER, RELEASED, RETURNED, PendingRange
from tidelog_node.streams.policies.rules import MAX_DURATION_MS
from tidelog_node.streams.stream import Stream
from tidelog_node.versions import VERSION_2

_MAX_NACK_ID_COUNT: Final = 2**31 - 1
_MAX_VERSION_1_REPEATS: Final = 8
_INVALID_ID_COUNT: Final = b"ERR numids must be a positive integer"
_INVALID_DELAY: Final = b"ERR DELAY takes an integer from 0 to %d" % MAX_DURATION_MS
_RECORD_OVERHEAD_BYTES: Final = 256


class NackRequest(TypedRequest):
    """A parsed XNACK."""

    def __init__(self, key: bytes, group_name: bytes, mode: bytes) -> None:
        super().__init__()
        self.key = key
        self.group_name = group_name
        self.is_silent = mode == b"SILENT"
        self.is_fatal = mode == b"FATAL"
        self.is_forced = False
        self.retry_count: int | None = None
        self.delay_ms: int | None = None
        self.reason: bytes | None = None
        self.owner: DeliveryOwner | None = None
        self.entry_ids: list[int] = []
        # The number of IDs that repeat an earlier one, if each could create a dead letter.
        self.forced_repeat_count = 0

    def check_proposal(self, cluster_version: int) -> None:
        super().check_proposal(cluster_version)
        self.check_options(cluster_version)
        # At version 1, each repetition can create another dead letter.
        if self.forced_repeat_count > _MAX_VERSION_1_REPEATS:
            require_cluster_version(cluster_version, VERSION_2, "XNACK FORCE of repeated IDs")

    def check_options(self, cluster_version: int) -> None:
        """Execution checks this too, as a released node logs an XNACK with unknown options."""
        if self.delay_ms is not None or self.reason is not None or self.owner is not None:
            require_cluster_version(cluster_version, VERSION_2, "XNACK DELAY, REASON or OWNER")

    def find_entry(self, group: ConsumerGroup, entry_id: int) -> PendingRange | None:
        """Return the pending entry `entry_id`, unless OWNER names another delivery."""
        entry = group.pending.find_first(entry_id, entry_id)
        owner = self.owner
        if entry is None or owner is None:
            return entry
        return entry if owner.owns_range(group, owner.find_consumer_id(group), entry) else None

    def get_due_ms(self, group: ConsumerGroup, delivery_count: int) -> int:
        """Return the time until which an entry is delayed, or RELEASED."""
        if self.is_exhausted(group, delivery_count):
            return RELEASED
        if self.is_silent and self.delay_ms == 0:
            return RETURNED
        if self.delay_ms is not None:
            return group.execution.now_ms + self.delay_ms
        policy = group.get_rules().policy
        if policy is None or self.is_silent or group.execution.cluster_version < VERSION_2:
            return RELEASED
        delay_ms = policy.get_retry_delay_ms(self.get_new_delivery_count(delivery_count))
        return group.execution.now_ms + delay_ms if delay_ms else RELEASED

    def get_new_delivery_count(self, delivery_count: int) -> int:
        if self.retry_count is not None:
            return self.retry_count
        if self.is_silent:
            return max(delivery_count - 1, 0)
        return FATAL if self.is_fatal else delivery_count

    def is_exhausted(self, group: ConsumerGroup, delivery_count: int) -> bool:
        """Whether releasing an entry with `delivery_count` ends its last delivery."""
        max_delivery_count = int(group.get_rules().max_delivery_count)
        return self.is_fatal or self.get_new_delivery_count(delivery_count) >= max_delivery_count


def parse_xnack(args: Arguments) -> NackRequest:
    key, group_name, mode = args.read_bytes(), args.read_bytes(), args.read_keyword()
    request = NackRequest(key, group_name, mode)
    try:
        if mode not in (b"SILENT", b"FAIL", b"FATAL"):
            raise CommandError(b"ERR mode must be SILENT, FAIL, or FATAL")
        _read_nack_options(args, request)
    except CommandError as error:
        request.deferred_error = error.text
    if request.is_forced and (request.is_fatal or request.retry_count is not None):
        distinct_ids: set[int] = set()
        for entry_id in request.entry_ids:
            args.add_work(1)
            distinct_ids.add(entry_id)
        request.forced_repeat_count = len(request.entry_ids) - len(distinct_ids)
    return request


def _read_nack_options(args: Arguments, request: NackRequest) -> None:
    id_arguments: list[bytes] = []
    while args.has_more():
        if args.accept_option(b"IDS", 1):
            id_count = args.read_int_at_least(1, _INVALID_ID_COUNT)
            if id_count > _MAX_NACK_ID_COUNT:
                raise CommandError(_INVALID_ID_COUNT)
            id_arguments = args.read_list(id_count, b"ERR number of IDs doesn't match numids")
        elif args.accept_option(b"RETRYCOUNT", 1):
            request.retry_count = args.read_int()
            if request.retry_count < 0:
                raise CommandError(b"ERR Invalid RETRYCOUNT value, must be >= 0")
        elif args.accept_option(b"DELAY", 1):
            request.delay_ms = args.read_int(_INVALID_DELAY)
            if not 0 <= request.delay_ms <= MAX_DURATION_MS:
                raise CommandError(_INVALID_DELAY)
        elif args.accept_option(b"REASON", 1):
            # A worker that reports a long error must not lose its nack.
            request.reason = args.read_bytes()[:MAX_NACK_REASON_BYTES]
        elif args.accept_option(b"OWNER", 2):
            request.owner = DeliveryOwner(args)
        elif args.accept_option(b"FORCE"):
            request.is_forced = True
        else:
            raise CommandError(
                b"ERR Unrecognized XNACK option '%b'" % format_full_argument(args.peek())
            )
    if not id_arguments:
        raise CommandError(b"ERR syntax error, expected IDS keyword")
    if request.is_forced and request.owner is not None:
        raise CommandError(b"ERR FORCE and OWNER cannot be combined")
    entry_ids: list[int] = []
    for argument in id_arguments:
        args.add_work(1)
        entry_ids.append(parse_id(argument))
    request.entry_ids = entry_ids


@command(
    "XNACK key group SILENT|FAIL|FATAL IDS numids id [id ...] [RETRYCOUNT n] [FORCE] "
    "[DELAY ms] [REASON text] [OWNER consumer deliveries]",
    "Release pending entries, so that any consumer can claim them, at once or after a delay.",
    "stream",
    WRITE | FAST,
    access=WRITE_ACCESS,
    parse=parse_xnack,
)
def execute_xnack(context: Context, request: NackRequest) -> int:
    stream, group = require_stream_and_group(context, request.key, request.group_name)
    request.raise_deferred_error()
    request.check_options(context.cluster_version)
    reason = request.reason
    if reason is not None:
        record_bytes = len(reason) + _RECORD_OVERHEAD_BYTES
        context.keyspace.copy_budget.charge(record_bytes * len(request.entry_ids))
    dead_letters = context.streams.dead_letters
    is_version_2 = context.cluster_version >= VERSION_2
    if is_version_2 and dead_letters.has_target(stream, group):
        exhausted_entries = _find_exhausted_entries(context, request, stream, group)
        dead_letters.reserve_for_nack(stream, group, exhausted_entries)
    released_count = 0
    dead_lettered_ids: set[int] = set()
    for entry_id in request.entry_ids:
        context.preemption.add_work(3)
        if entry_id in dead_lettered_ids:
            released_count += int(request.is_forced and stream.contains(entry_id))
            continue
        entry = request.find_entry(group, entry_id)
        if entry is None and request.is_forced and stream.contains(entry_id):
            entry = group.add_pending(entry_id, entry_id, NO_OWNER, RELEASED, 0, False)
        if entry is None:
            continue
        released_count += 1
        if reason is not None:
            group.nack_reasons.put(entry_id, reason)
        if (
            not request.is_exhausted(group, entry.delivery_count)
            or dead_letters.move_to_dead_letter(stream, group, entry) is None
        ):
            delivery_count = request.get_new_delivery_count(entry.delivery_count)
            due_ms = request.get_due_ms(group, entry.delivery_count)
            group.update_pending(entry, NO_OWNER, due_ms, delivery_count)
        elif is_version_2:
            dead_lettered_ids.add(entry_id)
    return released_count


def _find_exhausted_entries(
    context: Context, request: NackRequest, stream: Stream, group: ConsumerGroup
) -> list[PendingRange]:
    """Return a one-entry range for each dead letter that `request` will create."""
    entries_by_id: dict[int, PendingRange] = {}
    for entry_id in request.entry_ids:
        context.preemption.add_work(3)
        entry = request.find_entry(group, entry_id)
        if entry is None and request.is_forced and stream.contains(entry_id):
            ids = create_interval(entry_id, entry_id)
            entry = PendingRange(ids, NO_OWNER, RELEASED, 0, 0, False)
        if entry is not None and request.is_exhausted(group, entry.delivery_count):
            entries_by_id[entry_id] = entry
    return list(entries_by_id.values())


SPECS: Final[list[CommandSpec]] = [execute_xnack]
