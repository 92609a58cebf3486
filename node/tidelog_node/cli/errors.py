"""The exit codes of the `tidelog` command, and the exception that selects one."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path

import click

from tidelog_node.errors import CorruptionError, StartError
from tidelog_node.text import escape_unprintable


class ExitCode(IntEnum):
    """The reason for a failure. click itself exits with 2 on a usage error."""

    REJECTED = 1
    CORRUPTED = 3
    UNAVAILABLE = 4
    UNCERTAIN = 5
    DENIED = 6
    NOT_FOUND = 7
    INTERRUPTED = 130


class CliError(click.ClickException):
    """Ends a command with `code`, and prints `message` as one line on standard error."""

    def __init__(self, message: str, code: ExitCode = ExitCode.REJECTED) -> None:
        super().__init__(escape_unprintable(message))
        self.exit_code = code  # type: ignore[misc]


@contextmanager
def translate_file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except CorruptionError as error:
        raise CliError(str(error), ExitCode.CORRUPTED) from None
    except StartError as error:
        raise CliError(str(error)) from None
    except OSError as error:
        raise CliError(f"cannot use {path}: {error.strerror or error}") from None
