"""Option parsing and syntax errors that the group, policy and schedule commands share."""

from tidelog_node.protocol.arguments import SYNTAX_ERROR, Arguments, format_argument
from tidelog_node.protocol.replies import CommandError


def read_named_options(args: Arguments, names: list[bytes]) -> dict[bytes, bytes]:
    """Read the remaining arguments as options that each take one value and occur at most once."""
    values: dict[bytes, bytes] = {}
    while args.has_more():
        name = args.read_keyword()
        if name not in names or name in values:
            raise CommandError(SYNTAX_ERROR)
        values[name] = args.read_bytes()
    return values


def format_full_argument(argument: bytes) -> bytes:
    """Format `argument` for an error in which Redis does not truncate it."""
    return format_argument(argument, len(argument))


def create_subcommand_error(args: list[bytes]) -> CommandError:
    return CommandError(
        b"ERR unknown subcommand or wrong number of arguments for '%b'. Try %b HELP."
        % (format_argument(args[1]), args[0].upper())
    )
