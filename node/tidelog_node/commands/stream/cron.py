"""Resolves a cron expression and a time zone into a `CronTable`. Only the proposing node does."""

import calendar
from datetime import date, datetime
from importlib.resources import files
from typing import Final
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from tidelog_node.protocol.arguments import Arguments, format_argument
from tidelog_node.protocol.replies import CommandError
from tidelog_node.streams.recurrence import CALENDAR, MONTH_TYPE_COUNT, TRANSITION, get_month_type

_MAX_EXPRESSION_BYTES: Final = 256
_ALIASES: Final = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
# Offsets are resolved for the years 2020 to 2129. The first and the last one apply beyond them.
_FIRST_PROBE_S: Final = 1_577_836_800
_LAST_PROBE_S: Final = 5_049_129_600
# Less than the shortest time for which any zone keeps an offset.
_PROBE_INTERVAL_S: Final = 6 * 86_400

# The encoded transitions of each zone that has been resolved.
_transitions_by_zone: Final[dict[bytes, bytes]] = {}


def resolve_cron(expression: bytes, zone_name: bytes, args: Arguments) -> bytes:
    """Return the encoded `CronTable`. `args` receives the work."""
    return _resolve_expression(expression, args) + _resolve_zone(zone_name, args)


def _resolve_expression(expression: bytes, args: Arguments) -> bytes:
    if len(expression) > _MAX_EXPRESSION_BYTES:
        raise CommandError(b"ERR a cron expression holds at most %d bytes" % _MAX_EXPRESSION_BYTES)
    text = expression.decode("ascii", "replace")
    try:
        cron = CronSim(_ALIASES.get(text, text), datetime(2000, 1, 1))
    except CronSimError as error:
        raise CommandError(
            b"ERR invalid cron expression '%b': %b"
            % (format_argument(expression), str(error).lower().encode())
        ) from None
    day_masks = [0] * MONTH_TYPE_COUNT
    # These 28 years contain every type of month.
    for year in range(2000, 2028):
        for month in (1, 2, 4):
            first_weekday, day_count = calendar.monthrange(year, month)
            month_type = get_month_type(day_count, int(first_weekday))
            if not day_masks[month_type]:
                args.add_work(day_count)
                days = {
                    day for day in range(1, day_count + 1) if cron.match_day(date(year, month, day))
                }
                day_masks[month_type] = _build_mask(days)
    is_time_fixed = not cron.parts[1].startswith("*") and not cron.parts[2].startswith("*")
    masks = [_build_mask(field) for field in (cron.seconds, cron.minutes, cron.hours, cron.months)]
    return CALENDAR.pack(is_time_fixed, *masks, *day_masks)


def _build_mask(bit_indexes: set[int]) -> int:
    return sum([1 << index for index in bit_indexes])


def _resolve_zone(name: bytes, args: Arguments) -> bytes:
    transitions = _transitions_by_zone.get(name)
    if transitions is None:
        transitions = _transitions_by_zone[name] = _find_transitions(_load_zone(name), args)
    return transitions


def _load_zone(name: bytes) -> ZoneInfo:
    """Use only the tzdata package: a system's database also has names such as "localtime"."""
    package = files("tzdata")
    if name not in package.joinpath("zones").read_bytes().split():
        raise CommandError(
            b"ERR unknown time zone '%b'; use an IANA name such as Europe/Paris"
            % format_argument(name)
        )
    with package.joinpath("zoneinfo/" + name.decode()).open("rb") as file:
        return ZoneInfo.from_file(file)


def _find_transitions(zone: ZoneInfo, args: Arguments) -> bytes:
    """`ZoneInfo` does not list its transitions, so sample its offset and bisect each change."""
    offset_s = _get_offset_s(zone, _FIRST_PROBE_S)
    transitions = [TRANSITION.pack(0, offset_s)]
    for probe_s in range(_FIRST_PROBE_S, _LAST_PROBE_S, _PROBE_INTERVAL_S):
        args.add_work(2)
        if _get_offset_s(zone, probe_s) == offset_s:
            continue
        low_s, high_s = probe_s - _PROBE_INTERVAL_S, probe_s
        while high_s - low_s > 1:
            middle_s = (low_s + high_s) // 2
            if _get_offset_s(zone, middle_s) == offset_s:
                low_s = middle_s
            else:
                high_s = middle_s
        offset_s = _get_offset_s(zone, high_s)
        transitions.append(TRANSITION.pack(high_s, offset_s))
    return b"".join(transitions)


def _get_offset_s(zone: ZoneInfo, unix_s: int) -> int:
    offset = datetime.fromtimestamp(unix_s, zone).utcoffset()
    assert offset is not None
    return int(offset.total_seconds())
