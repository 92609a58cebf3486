"""Parameter types for the stream commands: IDs, durations, timestamps and fields."""

import os
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Final

import click

from tidelog_node.cli.server_parameters import ParsedType
from tidelog_node.text import escape_unprintable

_UNITS_MS: Final = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_DURATION_PART: Final = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) *(ms|min|[smhd]) *"


def _parse_duration(text: str) -> int:
    text = text.strip().lower()
    if text != "0" and not re.fullmatch(f"(?:{_DURATION_PART}){{1,5}}", text):
        raise ValueError(f"{text!r} is not a duration with a unit, such as 500ms, 30s or 1h30m")
    parts = re.findall(_DURATION_PART, text)
    total_ms = sum(float(count) * _UNITS_MS[unit.removesuffix("in")] for count, unit in parts)
    if total_ms > timedelta.max.days * _UNITS_MS["d"]:
        raise ValueError(f"the duration {text!r} is too long")
    return round(total_ms)


def format_duration(duration_ms: int) -> str:
    """Format `duration_ms` as text such as 1h30m."""
    parts = []
    for unit, unit_ms in _UNITS_MS.items():
        count, duration_ms = divmod(duration_ms, unit_ms)
        parts.append(f"{count}{unit}" if count else "")
    return "".join(parts) or "0"


def _parse_timestamp(text: str) -> int:
    if re.fullmatch("[0-9]{13}", text):
        return int(text)
    try:
        # Reject other digit strings: they would parse as a date, but are probably Unix seconds.
        timestamp_ms = (
            0 if text.isdigit() else round(1000 * datetime.fromisoformat(text).timestamp())
        )
    except ValueError:
        timestamp_ms = 0
    if not 0 < timestamp_ms < 10**13:
        raise ValueError(
            f"{text!r} is neither a time such as 2030-01-31T09:00Z nor Unix milliseconds"
        )
    return timestamp_ms


def format_timestamp(unix_ms: int) -> str:
    """Format `unix_ms` as a local ISO 8601 time, in whole seconds."""
    return datetime.fromtimestamp(unix_ms // 1000).astimezone().isoformat()


def to_datetime(unix_ms: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=unix_ms)


def to_timedelta(duration_ms: int | None) -> timedelta | None:
    return None if duration_ms is None else timedelta(milliseconds=duration_ms)


def _parse_bound(text: str) -> str | timedelta:
    """Return an ID or an ISO 8601 time as its text, and a duration as a timedelta."""
    from tidelog.times import is_time, to_unix_ms

    if is_time(text):
        to_unix_ms(text)
        return text
    try:
        return _check_id(text)
    except ValueError:
        if re.fullmatch(f"(?:{_DURATION_PART})+", text):
            return timedelta(milliseconds=_parse_duration(text))
        raise ValueError(
            f"{text!r} is not an entry ID, a time such as 2030-01-31T09:00Z or an age such as 2h"
        ) from None


def _parse_count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise ValueError(f"{text!r} is not a count")
    return int(text)


def _check_id(text: str) -> str:
    from tidelog import EntryId

    EntryId.parse(text)
    return text


def parse_fields(args: Sequence[str]) -> list[tuple[bytes, bytes]]:
    """Parse `args` as NAME=VALUE if all have that form, or else as alternating names and values."""
    encoded_args = [os.fsencode(argument) for argument in args]
    if all(b"=" in argument for argument in encoded_args):
        return [argument.partition(b"=")[::2] for argument in encoded_args]
    if len(encoded_args) % 2:
        hint = "; to read that file, give --file" if os.path.isfile(args[-1]) else ""
        raise click.UsageError(
            f"the field '{escape_unprintable(encoded_args[-1])}' has no value{hint}"
        )
    return list(zip(encoded_args[::2], encoded_args[1::2], strict=True))


DURATION: Final = ParsedType("duration", _parse_duration)
TIMESTAMP: Final = ParsedType("time", _parse_timestamp)
ENTRY_ID: Final = ParsedType("id", _check_id)
BOUND: Final = ParsedType("id|time|age", _parse_bound)
COUNT: Final = ParsedType("count", _parse_count)


def add_idempotency_options(command: Any) -> Any:
    """Add the options whose values `build_idempotency_arguments` takes."""
    for option in (
        click.option("--producer", help="The namespace of --idempotency-key."),
        click.option("--idempotency-ttl", type=DURATION, help="How long the key is retained."),
        click.option("--idempotency-key", help="Store nothing if this key was given before."),
    ):
        command = option(command)
    return command


def build_idempotency_arguments(
    idempotency_key: str | None, idempotency_ttl: int | None, producer: str | None
) -> dict[str, Any]:
    """Return the keyword arguments of `Stream.append` and `Stream.schedule`."""
    if idempotency_key is None and (idempotency_ttl is not None or producer is not None):
        raise click.UsageError("--idempotency-ttl and --producer need --idempotency-key")
    if "" in (idempotency_key, producer) or idempotency_ttl == 0:
        raise click.UsageError(
            "--idempotency-key, --idempotency-ttl and --producer cannot be empty"
        )
    return {
        "idempotency_key": idempotency_key,
        "idempotency_ttl": to_timedelta(idempotency_ttl),
        "producer": producer,
    }
