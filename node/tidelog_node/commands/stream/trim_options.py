"""Parses the trimming options that XADD and XTRIM share."""

from tidelog_node.format_constants import APPROXIMATE_TRIM_LIMIT
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.replies import CommandError
from tidelog_node.streams.trimming import UNSET, TrimOptions


def accept_trim_option(args: Arguments, trim: TrimOptions) -> bool:
    """Read the next option into `trim`. Return False if it is not a trimming option."""
    if args.accept_option(b"MAXLEN", 1):
        _begin_strategy(args, trim)
        trim.max_length = _read_size(args, b"MAXLEN")
    elif args.accept_option(b"MINID", 1):
        _begin_strategy(args, trim)
        trim.min_id = args.read_id()
    elif args.accept_option(b"LIMIT", 1):
        trim.limit = _read_size(args, b"LIMIT")
    elif trim.reference_policy:
        return False  # As in Redis, a second reference policy is not recognized as an option.
    elif args.accept_option(b"KEEPREF"):
        trim.reference_policy = b"keepref"
    elif args.accept_option(b"DELREF"):
        trim.reference_policy = b"delref"
    elif args.accept_option(b"ACKED"):
        trim.reference_policy = b"acked"
    else:
        return False
    return True


def finish_trim_options(trim: TrimOptions, requires_strategy: bool) -> None:
    """Validate the combination of options, and set the default LIMIT."""
    if trim.limit > 0 and not trim.is_requested:
        raise CommandError(
            b"ERR syntax error, LIMIT cannot be used without specifying a trimming strategy"
        )
    if requires_strategy and not trim.is_requested:
        raise CommandError(b"ERR syntax error, XTRIM must be called with a trimming strategy")
    if trim.limit == UNSET:
        trim.limit = APPROXIMATE_TRIM_LIMIT if trim.is_approximate else 0
    elif not trim.is_approximate:
        raise CommandError(b"ERR syntax error, LIMIT cannot be used without the special ~ option")


def _begin_strategy(args: Arguments, trim: TrimOptions) -> None:
    """Record that MAXLEN or MINID was given, and read the `~` or `=` before its threshold."""
    if trim.is_requested:
        raise CommandError(
            b"ERR syntax error, MAXLEN and MINID options at the same time are not compatible"
        )
    trim.is_requested = True
    # Comparing directly saves the case conversion of `accept_option`, which allocates.
    operator = args.peek()
    if args.count_remaining() > 1 and (operator == b"~" or operator == b"="):
        trim.is_approximate = args.read_bytes() == b"~"


def _read_size(args: Arguments, option: bytes) -> int:
    size = args.read_int()
    if size < 0:
        raise CommandError(b"ERR The %b argument must be >= 0." % option)
    return size
