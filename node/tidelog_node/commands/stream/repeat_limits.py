"""Limits on repeated arguments, which would make a command's cost quadratic."""

from typing import TypeVar

from tidelog_node.format_constants import MAX_ARGUMENT_REPEATS
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.replies import CommandError

_Argument = TypeVar("_Argument")


def find_repeated_argument(
    values: list[_Argument], args: Arguments | None = None
) -> _Argument | None:
    """Return the first of `values` to occur more than MAX_ARGUMENT_REPEATS times, or None.

    The work is reported to `args`, so that the calling parser can be suspended.
    """
    if len(values) <= MAX_ARGUMENT_REPEATS:
        return None
    counts: dict[_Argument, int] = {}
    for argument in values:
        if args is not None:
            args.add_work(1)
        count = counts[argument] = counts.get(argument, 0) + 1
        if count > MAX_ARGUMENT_REPEATS:
            return argument
    return None


def create_repeat_error(command_name: bytes, argument: bytes) -> CommandError:
    return CommandError(
        b"ERR %b names '%b' more than %d times" % (command_name, argument, MAX_ARGUMENT_REPEATS)
    )
