"""Computes the occurrences of a recurring schedule.

Replicas may have different cron parsers and time zone databases. So the proposing node resolves an
expression and a zone into the tables below, and all replicas evaluate those with integers only.
"""

from bisect import bisect_right
from datetime import date
from struct import Struct
from typing import Final, final

from tidelog_node.preemption import Preemption

NO_OCCURRENCE: Final = 0
# A month's type is its length (28 to 31) and its first weekday. It determines the matching days.
MONTH_TYPE_COUNT: Final = 28

# Whether the time of day is fixed; masks of seconds, minutes, hours and months; masks of days.
CALENDAR: Final = Struct(f"<?QQIH{MONTH_TYPE_COUNT}I")
# A Unix time, and the zone's offset from UTC from then on, in seconds. The first time is 0.
TRANSITION: Final = Struct("<qi")

_DAY_S: Final = 86_400
_EPOCH_ORDINAL: Final = date(1970, 1, 1).toordinal()
_MONTH_LENGTHS: Final = [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]
# The longest interval between two matching days: a weekday recurs on 29 February within 40 years.
_MAX_SEARCHED_MONTHS: Final = 41 * 12
# The start of the year 9000. A search from before it stays within the range of `date`.
_MAX_UNIX_S: Final = 221_845_392_000


def get_month_type(day_count: int, first_weekday: int) -> int:
    """`first_weekday` is 0 for Monday."""
    return (day_count - 28) * 7 + first_weekday


@final
class CronTable:
    """A resolved cron expression: `CALENDAR`, followed by a `TRANSITION` for each UTC offset.

    Offset changes follow Debian's cron. A schedule with a fixed time of day occurs at the end of a
    gap that skips its time, and only in the first pass of a repeated hour. Other schedules occur
    whenever the local time matches.
    """

    def __init__(self, table: bytes, preemption: Preemption) -> None:
        self._preemption = preemption
        fields = CALENDAR.unpack_from(table)
        self._is_time_fixed: bool = fields[0]
        self._second_mask: int = fields[1]
        self._minute_mask: int = fields[2]
        self._hour_mask: int = fields[3]
        self._month_mask: int = fields[4]
        self._day_masks: list[int] = list(fields[5:])
        transitions = list(TRANSITION.iter_unpack(table[CALENDAR.size :]))
        self._starts_s: list[int] = [transition[0] for transition in transitions]
        self._offsets_s: list[int] = [transition[1] for transition in transitions]

    def find_occurrence_ms(self, earliest_ms: int) -> int:
        """Return the first occurrence at or after the Unix time `earliest_ms`, or NO_OCCURRENCE."""
        earliest_s = -(-earliest_ms // 1000)
        if earliest_s >= _MAX_UNIX_S:
            return NO_OCCURRENCE
        starts_s, offsets_s = self._starts_s, self._offsets_s
        index = bisect_right(starts_s, earliest_s) - 1
        while True:
            local_s = earliest_s + offsets_s[index]
            if self._is_time_fixed and index:
                # The local time at which the previous offset ended.
                previous_end_s = starts_s[index] + offsets_s[index - 1]
                if local_s < previous_end_s or earliest_s == starts_s[index]:
                    local_s = previous_end_s
            match_s = self._find_local_match(local_s)
            if match_s is None:
                return NO_OCCURRENCE
            occurrence_s = max(match_s - offsets_s[index], earliest_s)
            index += 1
            if index == len(starts_s) or occurrence_s < starts_s[index]:
                return occurrence_s * 1000
            if earliest_s == starts_s[index - 1]:
                # No repeated hour precedes this search. Skip the offsets that end before the match.
                index = max(index, bisect_right(starts_s, occurrence_s - 2 * _DAY_S) - 1)
            earliest_s = starts_s[index]

    def _find_local_match(self, local_s: int) -> int | None:
        """Return the first matching local time at or after `local_s`."""
        day_number = local_s // _DAY_S
        second = self._find_second_of_day(local_s % _DAY_S)
        matching_day = self._find_day(day_number if second >= 0 else day_number + 1)
        if matching_day is None:
            return None
        if matching_day != day_number:
            second = self._find_second_of_day(0)
        return matching_day * _DAY_S + second

    def _find_second_of_day(self, earliest: int) -> int:
        """Return -1 if no time from `earliest` to the end of the day matches."""
        hour, minute, second = earliest // 3600, earliest // 60 % 60, earliest % 60
        while True:
            next_hour = _find_bit(self._hour_mask, hour)
            if next_hour < 0:
                return -1
            if next_hour > hour:
                hour, minute, second = next_hour, 0, 0
            next_minute = _find_bit(self._minute_mask, minute)
            if next_minute < 0:
                hour, minute, second = hour + 1, 0, 0
                continue
            next_second = _find_bit(self._second_mask, second if next_minute == minute else 0)
            if next_second >= 0:
                return hour * 3600 + next_minute * 60 + next_second
            minute, second = next_minute + 1, 0

    def _find_day(self, day_number: int) -> int | None:
        """Return the first matching day at or after `day_number`. Day 0 is 1 January 1970."""
        start = date.fromordinal(_EPOCH_ORDINAL + day_number)
        year, month, earliest_day = start.year, start.month, start.day
        first_day_number = day_number - earliest_day + 1
        for _ in range(_MAX_SEARCHED_MONTHS):
            self._preemption.add_work()
            day_count = _MONTH_LENGTHS[month - 1]
            if month == 2 and year % 4 == 0 and (year % 100 != 0 or year % 400 == 0):
                day_count = 29
            if self._month_mask >> month & 1:
                # Day 0 was a Thursday.
                month_type = get_month_type(day_count, (first_day_number + 3) % 7)
                day = _find_bit(self._day_masks[month_type], earliest_day)
                if day >= 0:
                    return first_day_number + day - 1
            first_day_number += day_count
            year, month, earliest_day = year + month // 12, month % 12 + 1, 1
        return None


def _find_bit(mask: int, start: int) -> int:
    """Return the index of the lowest set bit at or above `start`; -1 if there is none."""
    remaining = mask >> start
    return start + (remaining & -remaining).bit_length() - 1 if remaining else -1
