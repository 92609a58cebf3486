"""XRECUR, for named schedules that append an entry at an interval or by a cron expression."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command, declare_help
from tidelog_node.commands.flags import (
    DENY_OOM,
    FAST,
    LARGE_REPLY,
    READ,
    SLOW_PARSER,
    WRITE,
    WRITE_ACCESS,
)
from tidelog_node.commands.request import CommandSpec, TypedRequest
from tidelog_node.commands.stream.cron import resolve_cron
from tidelog_node.commands.stream.options import read_named_options
from tidelog_node.commands.stream.results import build_map
from tidelog_node.format_constants import (
    DEFAULT_CATCH_UP_MS,
    MAX_RECURRING_BODY_BYTES,
    MAX_RECURRING_NAME_BYTES,
    MIN_RECURRING_INTERVAL_MS,
)
from tidelog_node.protocol.arguments import (
    SYNTAX_ERROR,
    Arguments,
    create_arity_error,
    parse_int,
    parse_int_at_least,
)
from tidelog_node.protocol.entry_body import encode_body
from tidelog_node.protocol.replies import CommandError, EntryFields, Reply, StructuredReply
from tidelog_node.streams.policies.rules import MAX_DURATION_MS
from tidelog_node.streams.recurring import RecurringSchedule, SchedulePosition
from tidelog_node.streams.stream import Stream
from tidelog_node.versions import VERSION_2

_MAX_LISTED_COUNT: Final = 100
# The start of the year 2200.
_MAX_START_MS: Final = 7_258_118_400_000
# The framing of a field's name or value in an entry body, at least.
_STRING_OVERHEAD_BYTES: Final = 6
# The option that carries the `CronTable` in the log. Clients cannot send it.
_RESOLVED: Final = b"RESOLVED"
_SET_OPTIONS: Final = [b"EVERY", b"CRON", b"TZ", b"START", b"CATCHUP", _RESOLVED]


class SetRecurringRequest(TypedRequest):
    """A parsed XRECUR SET. The proposing node resolves a cron rule, and logs the result."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        key = args.read_bytes()
        schedule = self.schedule = RecurringSchedule(key, _read_name(args))
        options_index = args.index
        options = _read_options(args)
        schedule.fields = _read_fields(args)
        schedule.start_ms = _parse_ms(options, b"START", 0, 0, _MAX_START_MS)
        schedule.catch_up_ms = _parse_ms(
            options, b"CATCHUP", DEFAULT_CATCH_UP_MS, 0, MAX_DURATION_MS
        )
        schedule.interval_ms = _parse_ms(
            options, b"EVERY", 0, MIN_RECURRING_INTERVAL_MS, MAX_DURATION_MS
        )
        self._has_resolved_option = _RESOLVED in options
        if b"CRON" not in options:
            return
        schedule.cron, schedule.time_zone = options[b"CRON"], options.get(b"TZ", b"UTC")
        if self._has_resolved_option:
            schedule.cron_table = options[_RESOLVED]
        else:
            schedule.cron_table = resolve_cron(schedule.cron, schedule.time_zone, args)
            self.args = args.values.copy()
            self.args[options_index:options_index] = [_RESOLVED, schedule.cron_table]

    def check_proposal(self, cluster_version: int) -> None:
        super().check_proposal(cluster_version)
        if self._has_resolved_option:
            raise CommandError(SYNTAX_ERROR)


def _read_name(args: Arguments) -> bytes:
    name = args.read_bytes()
    if not 0 < len(name) <= MAX_RECURRING_NAME_BYTES:
        raise CommandError(b"ERR a schedule's name holds 1 to %d bytes" % MAX_RECURRING_NAME_BYTES)
    return name


def _read_options(args: Arguments) -> dict[bytes, bytes]:
    options: dict[bytes, bytes] = {}
    while not args.accept_option(b"FIELDS"):
        name = args.read_keyword()
        if name not in _SET_OPTIONS or name in options:
            raise CommandError(b"ERR syntax error, expected an option once, or FIELDS")
        options[name] = args.read_bytes()
    if (b"EVERY" in options) == (b"CRON" in options):
        raise CommandError(b"ERR a schedule needs either EVERY or CRON")
    if b"TZ" in options and b"CRON" not in options:
        raise CommandError(b"ERR TZ applies only to CRON")
    return options


def _read_fields(args: Arguments) -> list[bytes]:
    fields = args.read_remaining()
    if not fields or len(fields) % 2:
        raise create_arity_error(args.command_name)
    size_bytes = 0
    for string in fields:
        size_bytes += len(string) + _STRING_OVERHEAD_BYTES
        if size_bytes > MAX_RECURRING_BODY_BYTES:
            raise CommandError(
                b"ERR a recurring entry holds at most %d bytes" % MAX_RECURRING_BODY_BYTES
            )
    return fields


def _parse_ms(
    options: dict[bytes, bytes], name: bytes, default: int, minimum: int, maximum: int
) -> int:
    if name not in options:
        return default
    error = b"ERR %b takes milliseconds, from %d to %d" % (name, minimum, maximum)
    value = parse_int(options[name], error)
    if not minimum <= value <= maximum:
        raise CommandError(error)
    return value


@command(
    "XRECUR SET key name (EVERY ms | CRON expression [TZ zone]) [START unix-ms] [CATCHUP ms] "
    "FIELDS field value [field value ...]",
    "Create or replace a schedule that appends an entry at each occurrence.",
    "stream",
    WRITE | DENY_OOM | SLOW_PARSER,
    access=WRITE_ACCESS,
    since=VERSION_2,
    arity=-9,
    parse=SetRecurringRequest,
)
def execute_xrecur_set(context: Context, request: SetRecurringRequest) -> int:
    # Raises WRONGTYPE for a key of another type.
    context.keyspace.get_typed(context.db, request.schedule.key, Stream)
    return int(context.streams.recurring[context.db].put(request.schedule))


class RecurringScheduleInfo(StructuredReply):
    """One row of XRECUR LIST."""

    def __init__(self, schedule: RecurringSchedule, position: SchedulePosition) -> None:
        self.schedule = schedule
        self.position = position
        self._body = encode_body(schedule.fields)

    def to_generic(self) -> Reply:
        schedule = self.schedule
        return build_map(
            {
                b"name": schedule.name,
                b"every": schedule.interval_ms or None,
                b"cron": schedule.cron or None,
                b"tz": schedule.time_zone or None,
                b"start": schedule.start_ms or None,
                b"catchup": schedule.catch_up_ms,
                b"next-time": self.position.next_ms or None,
                b"last-time": self.position.last_ms or None,
                b"fields": EntryFields(self._body),
            }
        )


class ListRecurringRequest(TypedRequest):
    """A parsed XRECUR LIST."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.key = args.read_bytes()
        options = read_named_options(args, [b"COUNT", b"AFTER"])
        self.count = _MAX_LISTED_COUNT
        if b"COUNT" in options:
            count = parse_int_at_least(options[b"COUNT"], 1, b"ERR COUNT must be > 0")
            self.count = min(count, _MAX_LISTED_COUNT)
        self.after_name = options.get(b"AFTER", b"")[:MAX_RECURRING_NAME_BYTES]


@command(
    "XRECUR LIST key [COUNT n] [AFTER name]",
    "List a stream's recurring schedules, in order of name.",
    "stream",
    READ | LARGE_REPLY,
    since=VERSION_2,
    parse=ListRecurringRequest,
)
def execute_xrecur_list(
    context: Context, request: ListRecurringRequest
) -> list[RecurringScheduleInfo]:
    schedules = context.streams.recurring[context.db]
    rows = schedules.list_schedules(request.key, request.after_name, request.count)
    return [RecurringScheduleInfo(schedule, position) for schedule, position in rows]


@command(
    "XRECUR DEL key name",
    "Delete a recurring schedule.",
    "stream",
    WRITE | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_xrecur_del(context: Context, args: Arguments) -> int:
    key = args.read_bytes()
    return int(context.streams.recurring[context.db].delete(key, _read_name(args)))


SPECS: Final[list[CommandSpec]] = [
    execute_xrecur_set,
    execute_xrecur_list,
    execute_xrecur_del,
    declare_help("XRECUR", "stream"),
]
