"""Command output: tables, JSON Lines and progress indicators.

Names and entries are untrusted bytes, so text for a terminal is escaped by `escape_unprintable`.
"""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import click

from tidelog_node.text import escape_unprintable

if TYPE_CHECKING:
    from rich.progress import Progress

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")


_encode_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def format_json_line(record: object) -> str:
    """Return `record` as one line of JSON, with any unprintable characters escaped."""
    line = _encode_json(record)
    return line if line.isprintable() else json.dumps(record)


def print_json(records: Iterable[Mapping[str, object]]) -> None:
    for record in records:
        sys.stdout.buffer.write(format_json_line(record).encode() + b"\n")
    sys.stdout.flush()


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table without truncation. Numbers are right-aligned, and None is a dash."""
    from rich.cells import cell_len

    table = list(rows)
    is_numeric_column = [any(type(row[i]) is int for row in table) for i in range(len(headers))]
    lines = [[header.upper() for header in headers], *([*map(_format_cell, row)] for row in table)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line_index, line in enumerate(lines):
        cells = []
        for text, width, is_numeric in zip(line, widths, is_numeric_column, strict=True):
            padding = " " * (width - cell_len(text))
            cells.append(padding + text if is_numeric else text + padding)
        text = "  ".join(cells).rstrip()
        print_line(
            click.style(text, bold=True) if line_index == 0 and sys.stdout.isatty() else text
        )
    sys.stdout.flush()


def print_line(text: str) -> None:
    """Print `text`, escaping the characters that the terminal's encoding lacks."""
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace") + b"\n")


def _format_cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return escape_unprintable(value if isinstance(value, bytes) else str(value))


def create_progress_bar(counts_bytes: bool = False) -> "Progress":
    """Return a transient progress bar on standard error, shown only on a terminal."""
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True)
        if counts_bytes
        else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        redirect_stdout=False,
    )


def show_spinner(activity: str) -> AbstractContextManager[object]:
    """Show a spinner on standard error, if it is a terminal, for work of unknown duration."""
    from rich.console import Console

    return Console(stderr=True).status(activity)
