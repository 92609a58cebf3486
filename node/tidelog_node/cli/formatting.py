"""Formats the client's records and entries as text or JSON."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any, Final

import click

from tidelog_node.cli.json_lines import convert_bytes_to_json, convert_fields_to_json
from tidelog_node.cli.output import format_json_line, print_json, print_table
from tidelog_node.cli.stream_parameters import COUNT, format_duration
from tidelog_node.text import escape_unprintable

if TYPE_CHECKING:
    from tidelog import Entry

Record = Mapping[str, Any]
# Maps each column heading to a record key, or to a function of the record.
Columns = Mapping[str, str | Callable[[Record], object]]

_DEFAULT_TABLE_ROWS: Final = 1000
_NEEDS_QUOTES: Final = re.compile(rb'^$|[ ="]')

limit_option = click.option(
    "--limit",
    "-n",
    type=COUNT,
    help=f"The maximum number of rows; {_DEFAULT_TABLE_ROWS} by default for a table.",
)


def print_records(
    records: Iterable[Record], columns: Columns, as_json: bool, limit: int | None = None
) -> None:
    """Print `records` as JSON Lines or as a table.

    A table is buffered in memory to align its columns, so its row count is limited by default.
    """
    if as_json:
        print_json(map(to_json_value, islice(records, limit)))
        return
    remaining_records = iter(records)
    print_table(
        list(columns),
        (
            [record[cell] if isinstance(cell, str) else cell(record) for cell in columns.values()]
            for record in islice(remaining_records, _DEFAULT_TABLE_ROWS if limit is None else limit)
        ),
    )
    if limit is None and next(remaining_records, None):
        click.echo(f"Showing {_DEFAULT_TABLE_ROWS} rows. Use --limit or --json for more.", err=True)


def create_duration_column(key: str) -> Callable[[Record], object]:
    """Return a formatter for the duration at `key`, in whole seconds unless it is under one."""

    def format_cell(record: Record) -> str | None:
        idle_ms = record[key]
        return None if idle_ms is None else format_duration(idle_ms // 1000 * 1000 or idle_ms)

    return format_cell


def to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types. A name that is not UTF-8 is encoded as in `json_lines`."""
    if isinstance(value, Mapping):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    return convert_bytes_to_json(str(value).encode(errors="surrogateescape"))


def format_entry_line(entry: "Entry", as_json: bool) -> bytes:
    if as_json:
        fields = None if entry.deleted else convert_fields_to_json(entry.fields)
        return format_json_line({"id": str(entry.id), "fields": fields}).encode() + b"\n"
    text = "(deleted)" if entry.deleted else format_fields(entry.fields)
    return f"{entry.id}  {text}\n".encode()


def format_fields(fields: Iterable[tuple[bytes, bytes]]) -> str:
    return " ".join(f"{_quote_string(name)}={_quote_string(value)}" for name, value in fields)


def _quote_string(value: bytes) -> str:
    text = escape_unprintable(value.replace(b"\\", b"\\\\").replace(b'"', b'\\"'))
    return f'"{text}"' if _NEEDS_QUOTES.search(value) else text
