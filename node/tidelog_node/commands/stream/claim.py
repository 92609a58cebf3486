"""XCLAIM and XAUTOCLAIM, which transfer pending entries to a consumer."""

from typing import Final, final

from mypy_extensions import mypyc_attr

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import (
    FAST,
    READ_WRITE_ACCESS,
    WRITE,
)
from tidelog_node.commands.request import (
    CommandSpec,
    TypedRequest,
    require_cluster_version,
)
from tidelog_node.commands.stream.group_lookup import (
    require_stream_and_group,
)
from tidelog_node.commands.stream.options import (
    format_full_argument,
)
from tidelog_node.commands.stream.repeat_limits import create_repeat_error, find_repeated_argument
from tidelog_node.commands.stream.results import (
    AutoClaimResult,
    ClaimResult,
    restore_auto_claim_result,
    restore_claim_result,
)
from tidelog_node.format_constants import (
    AUTOCLAIM_ATTEMPTS_PER_ENTRY,
    V1_AUTOCLAIM_MAX_ENTRIES,
    V1_AUTOCLAIM_MAX_RANGES,
)
from tidelog_node.protocol.arguments import (
    MAX_INT,
    SYNTAX_ERROR,
    Arguments,
)
from tidelog_node.protocol.entry_id import (
    MAX_ID,
    EntryIdReply,
    format_id,
    parse_id,
    parse_range_start,
)
from tidelog_node.protocol.replies import CommandError, Entries, Reply
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.pending_reply import PendingReplyBuilder
from tidelog_node.streams.groups.work_budget import WorkBudget
from tidelog_node.streams.pending_range import NO_OWNER, RELEASED, PendingRange
from tidelog_node.streams.stream import Stream
from tidelog_node.versions import VERSION_2

_DEFAULT_COUNT: Final = 100
_MAX_COUNT: Final = 2**59 - 1
_INVALID_COUNT: Final = b"ERR COUNT must be > 0"


class _BaseClaimRequest(TypedRequest):
    """The arguments that XCLAIM and XAUTOCLAIM share."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.key = args.read_bytes()
        self.group_name = args.read_bytes()
        self.consumer_name = args.read_bytes()
        self.min_idle_ms = 0
        self.is_just_id = False
        self.with_deliveries = False

    def check_proposal(self, cluster_version: int) -> None:
        super().check_proposal(cluster_version)
        self.check_options(cluster_version)

    def check_options(self, cluster_version: int) -> None:
        """Execution checks this too, as a released node logs an XCLAIM with unknown options."""
        if self.with_deliveries:
            require_cluster_version(cluster_version, VERSION_2, "WITHDELIVERIES")


@final
@mypyc_attr(free_list_len=1)
class _Claimer:
    """Claims entries for one consumer during one command, and builds the result."""

    def __init__(
        self, context: Context, request: _BaseClaimRequest, stream: Stream, group: ConsumerGroup
    ) -> None:
        self._streams = context.streams
        self._dead_letters = context.streams.dead_letters
        self._stream = stream
        self._group = group
        self._consumer = group.get_or_create_consumer(request.consumer_name)
        self._max_delivery_time_ms: int = context.now_ms - max(request.min_idle_ms, 0)
        self._is_just_id = request.is_just_id
        self.work_budget = WorkBudget()
        self.reply_builder = PendingReplyBuilder(
            stream, group, self.work_budget, request.with_deliveries
        )
        self._claimed_ids: list[EntryIdReply] = []

    def can_claim(self, pending_range: PendingRange) -> bool:
        if pending_range.owner == NO_OWNER:
            return pending_range.time_ms <= self._group.execution.now_ms
        return pending_range.time_ms <= self._max_delivery_time_ms

    def claim_range(
        self, pending_range: PendingRange, time_ms: int, retry_count: int | None
    ) -> None:
        """Claim `pending_range`, or dead-letter it if it has had its last delivery."""
        group = self._group
        if retry_count is not None:
            delivery_count = retry_count
        elif self._is_just_id:
            delivery_count = int(pending_range.delivery_count)
        elif self._dead_letters.dead_letter_if_exhausted(
            self._stream, group, pending_range, self.work_budget
        ):
            return
        else:
            delivery_count = int(pending_range.get_next_delivery_count())
        if self._is_just_id:
            _append_ids(group, self._claimed_ids, pending_range)
        else:
            self.reply_builder.add_range(pending_range, True)
            self._streams.record_redelivery(pending_range)
        group.update_pending(pending_range, self._consumer.consumer_id, time_ms, delivery_count)
        self._consumer.active_ms = group.execution.now_ms

    def build_result(self) -> ClaimResult:
        if self._is_just_id:
            return ClaimResult(Entries(0, False, []), self._claimed_ids)
        return ClaimResult(self.reply_builder.build(), None)


def _append_ids(group: ConsumerGroup, ids: list[EntryIdReply], pending_range: PendingRange) -> None:
    if not group.execution.needs_reply:
        return
    for offset in range(pending_range.get_entry_count()):
        group.preemption.add_work()
        ids.append(EntryIdReply(pending_range.first_id + offset))


class ClaimRequest(_BaseClaimRequest):
    """A parsed XCLAIM."""

    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        self.entry_ids: list[int] = []
        self.is_forced = False
        # The delivery time to store: an offset from now if `is_time_relative`, else a Unix time.
        self.time_ms = 0
        self.is_time_relative = True
        self.retry_count: int | None = None
        self.last_id = 0
        # The first ID that occurs more than MAX_ARGUMENT_REPEATS times.
        self.repeated_id: int | None = None

    def check_proposal(self, cluster_version: int) -> None:
        super().check_proposal(cluster_version)
        # Each repetition of an ID would add the entry's whole body to the reply.
        if self.repeated_id is not None:
            raise create_repeat_error(b"XCLAIM", format_id(self.repeated_id))

    def restore_reply(self, cached_reply: Reply) -> Reply:
        return restore_claim_result(cached_reply)


def parse_xclaim(args: Arguments) -> ClaimRequest:
    request = ClaimRequest(args)
    try:
        request.min_idle_ms = args.read_int(b"ERR Invalid min-idle-time argument for XCLAIM")
        request.entry_ids = _read_leading_ids(args)
        while args.has_more():
            _read_claim_option(args, request)
    except CommandError as error:
        request.deferred_error = error.text
        return request
    if not request.is_just_id:
        request.repeated_id = find_repeated_argument(request.entry_ids, args)
    return request


def _read_leading_ids(args: Arguments) -> list[int]:
    """Read arguments up to the first one that is not an ID."""
    entry_ids: list[int] = []
    while args.has_more():
        try:
            entry_ids.append(parse_id(args.peek()))
        except CommandError:
            break
        args.read_bytes()
    return entry_ids


def _read_claim_option(args: Arguments, request: ClaimRequest) -> None:
    if args.accept_option(b"FORCE"):
        request.is_forced = True
    elif args.accept_option(b"JUSTID"):
        request.is_just_id = True
    elif args.accept_option(b"WITHDELIVERIES"):
        request.with_deliveries = True
    elif args.accept_option(b"IDLE", 1):
        request.time_ms = -args.read_int(b"ERR Invalid IDLE option argument for XCLAIM")
        request.is_time_relative = True
    elif args.accept_option(b"TIME", 1):
        request.time_ms = args.read_int(b"ERR Invalid TIME option argument for XCLAIM")
        request.is_time_relative = False
    elif args.accept_option(b"RETRYCOUNT", 1):
        retry_count = args.read_int(b"ERR Invalid RETRYCOUNT option argument for XCLAIM")
        request.retry_count = None if retry_count < 0 else retry_count
    elif args.accept_option(b"LASTID", 1):
        request.last_id = args.read_id()
    else:
        raise CommandError(
            b"ERR Unrecognized XCLAIM option '%b'" % format_full_argument(args.peek())
        )


@command(
    "XCLAIM key group consumer min-idle-ms id [id ...] [IDLE ms] [TIME unix-ms] "
    "[RETRYCOUNT n] [FORCE] [JUSTID] [LASTID id] [WITHDELIVERIES]",
    "Transfer the given pending entries to a consumer, if they have been idle long enough.",
    "stream",
    WRITE | FAST,
    access=READ_WRITE_ACCESS,
    parse=parse_xclaim,
)
def execute_xclaim(context: Context, request: ClaimRequest) -> ClaimResult:
    stream, group = require_stream_and_group(context, request.key, request.group_name)
    request.raise_deferred_error()
    request.check_options(context.cluster_version)
    if request.last_id > group.last_id:
        group.set_position(request.last_id, group.entries_read)
    now_ms = context.now_ms
    time_ms = request.time_ms + (now_ms if request.is_time_relative else context.clock.offset_ms)
    if not 0 <= time_ms <= now_ms:
        time_ms = now_ms
    claimer = _Claimer(context, request, stream, group)
    # A lookup may load a segment, so a repeated ID reuses the result.
    is_live_by_id: dict[int, bool] = {}
    for entry_id in request.entry_ids:
        context.preemption.add_work()
        if entry_id not in is_live_by_id:
            is_live_by_id[entry_id] = stream.contains(entry_id)
        entry = group.pending.find_first(entry_id, entry_id)
        if not (entry is not None and entry.has_stored_body) and not is_live_by_id[entry_id]:
            group.discard_pending(entry_id, entry_id)
            continue
        if entry is None and request.is_forced:
            entry = group.add_pending(entry_id, entry_id, NO_OWNER, RELEASED, 1, False)
        if entry is not None and claimer.can_claim(entry):
            claimer.claim_range(entry, time_ms, request.retry_count)
    return claimer.build_result()


class AutoClaimRequest(_BaseClaimRequest):
    """A parsed XAUTOCLAIM."""

    def __init__(self, args: Arguments) -> None:
        super().__init__(args)
        self.start_id = 0
        self.count = _DEFAULT_COUNT

    def restore_reply(self, cached_reply: Reply) -> Reply:
        return restore_auto_claim_result(cached_reply)


def parse_xautoclaim(args: Arguments) -> AutoClaimRequest:
    request = AutoClaimRequest(args)
    request.min_idle_ms = args.read_int(b"ERR Invalid min-idle-time argument for XAUTOCLAIM")
    request.start_id = parse_range_start(args.read_bytes())
    while args.has_more():
        if args.accept_option(b"COUNT", 1):
            request.count = args.read_int_at_least(1, _INVALID_COUNT)
            if request.count > _MAX_COUNT:
                raise CommandError(_INVALID_COUNT)
        elif args.accept_option(b"JUSTID"):
            request.is_just_id = True
        elif args.accept_option(b"WITHDELIVERIES"):
            request.with_deliveries = True
        else:
            raise CommandError(SYNTAX_ERROR)
    return request


@command(
    "XAUTOCLAIM key group consumer min-idle-ms start [COUNT n] [JUSTID] [WITHDELIVERIES]",
    "Scan the pending list from a cursor, and transfer its idle entries to a consumer.",
    "stream",
    WRITE | FAST,
    access=READ_WRITE_ACCESS,
    parse=parse_xautoclaim,
)
def execute_xautoclaim(context: Context, request: AutoClaimRequest) -> AutoClaimResult:
    stream, group = require_stream_and_group(context, request.key, request.group_name)
    claimer = _Claimer(context, request, stream, group)
    live_cursor = claimer.reply_builder.live_cursor
    deleted_ids: list[EntryIdReply] = []
    remaining_count, remaining_ranges = request.count, MAX_INT
    if context.cluster_version < VERSION_2:
        remaining_count = min(remaining_count, V1_AUTOCLAIM_MAX_ENTRIES)
        remaining_ranges = V1_AUTOCLAIM_MAX_RANGES
    remaining_attempts = remaining_count * AUTOCLAIM_ATTEMPTS_PER_ENTRY
    pending_range = group.pending.find_first(request.start_id, MAX_ID)
    while (
        pending_range is not None
        and remaining_count
        and remaining_attempts
        and remaining_ranges
        and claimer.work_budget.can_copy()
    ):
        remaining_ranges -= 1
        can_claim = claimer.can_claim(pending_range)
        max_count = min(remaining_count, remaining_attempts) if can_claim else remaining_attempts
        pending_range, is_live = live_cursor.split_by_liveness(pending_range.take_first(max_count))
        if not is_live:
            pending_range = pending_range.take_first(remaining_count)
            remaining_count -= group.discard_pending(pending_range.first_id, pending_range.last_id)
            _append_ids(group, deleted_ids, pending_range)
        elif can_claim:
            claimer.claim_range(pending_range, context.now_ms, None)
            remaining_count -= pending_range.get_entry_count()
        remaining_attempts -= pending_range.get_entry_count()
        pending_range = group.pending.find_first(pending_range.last_id + 1, MAX_ID)
    cursor = 0 if pending_range is None else pending_range.first_id
    return AutoClaimResult(cursor, claimer.build_result(), deleted_ids)


SPECS: Final[list[CommandSpec]] = [execute_xclaim, execute_xautoclaim]
