"""Converts datetimes, timedeltas and ISO 8601 text to the milliseconds that the cluster uses.

A time without a zone is local time, as it is for `datetime.timestamp`. A bare number is rejected,
because it could be seconds or milliseconds.
"""

import re
from datetime import UTC, datetime, timedelta
from typing import Final, TypeAlias

from tidelog.ids import MAX_PART, EntryId, IdLike, coerce_id

#: A datetime, or ISO 8601 text that starts with a date in the form 2030-01-31.
TimeLike: TypeAlias = datetime | str
#: An entry ID, a time, or a timedelta that means that long ago.
BoundLike: TypeAlias = IdLike | datetime | timedelta

_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND: Final = timedelta(milliseconds=1)
# An ID has at most one hyphen, so no text is both an ID and a time.
_ISO_DATE: Final = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


def is_time(value: object) -> bool:
    """Return whether `value` is a time or a timedelta, as opposed to an ID."""
    if isinstance(value, str):
        return _ISO_DATE.match(value) is not None
    return isinstance(value, datetime | timedelta)


def to_unix_ms(time: TimeLike, *, round_up: bool = False) -> int:
    """Return `time` in Unix milliseconds, or 0 if it is before 1970."""
    if isinstance(time, str):
        time = _parse_time(time)
    if not isinstance(time, datetime):
        raise TypeError(f"a time must be a datetime or ISO 8601 text, not {type(time).__name__}")
    if time.utcoffset() is None:
        try:
            time = time.astimezone()
        except (OverflowError, ValueError):  # The local offset is unknown in the years 1 and 9999.
            time = time.replace(tzinfo=UTC)
    elapsed = max(time - _EPOCH, timedelta(0))
    return _round_up_to_ms(elapsed) if round_up else elapsed // _MILLISECOND


def to_duration_ms(parameter_name: str, duration: timedelta | None) -> int | None:
    """Return `duration` in milliseconds, rounded up."""
    if duration is None:
        return None
    if not isinstance(duration, timedelta):
        raise TypeError(f"{parameter_name} must be a timedelta, not {type(duration).__name__}")
    if duration < timedelta(0):
        raise ValueError(f"{parameter_name} must not be negative, but is {duration!r}")
    return _round_up_to_ms(duration)


def resolve_bound(bound: BoundLike, missing_seq: int = 0) -> EntryId:
    """Return `bound` as an ID. A time has `missing_seq`, like an ID without a sequence number."""
    if isinstance(bound, timedelta):
        age_ms = to_duration_ms("a timedelta that bounds a range", bound) or 0
        return EntryId(max(to_unix_ms(datetime.now(UTC)) - age_ms, 0), missing_seq)
    if isinstance(bound, datetime) or (isinstance(bound, str) and is_time(bound)):
        return EntryId(to_unix_ms(bound), missing_seq)
    return coerce_id(bound, missing_seq)


def resolve_start(start: BoundLike) -> EntryId:
    """Return the ID after which a read starts. A read from a time includes that millisecond."""
    entry_id = resolve_bound(start)
    return EntryId(entry_id.ms - 1, MAX_PART) if is_time(start) and entry_id.ms else entry_id


def _round_up_to_ms(duration: timedelta) -> int:
    whole_ms, remainder = divmod(duration, _MILLISECOND)
    return whole_ms + bool(remainder)


def _parse_time(text: str) -> datetime:
    message = f"{text!r} is not an ISO 8601 time, such as '2030-01-31T09:00Z'"
    if not is_time(text):
        raise ValueError(message)
    try:
        return datetime.fromisoformat(text)
    except ValueError as error:
        raise ValueError(f"{message}: {error}") from None
