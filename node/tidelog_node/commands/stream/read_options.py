"""Parses the arguments that XREAD and XREADGROUP share."""

from typing import Final, final

from tidelog_node.commands.request import NEVER_BLOCKS
from tidelog_node.protocol.arguments import SYNTAX_ERROR, Arguments, parse_timeout_ms
from tidelog_node.protocol.replies import CommandError
from tidelog_node.streams.read_budget import ReadBudget

NO_CLAIM: Final = -1
_UNSET_ARGS: Final[list[bytes]] = []


@final
class ReadOptions:
    """The arguments of XREAD or XREADGROUP."""

    def __init__(self) -> None:
        # COUNT, MAXCOUNT and MAXSIZE. 0 means no limit.
        self.count = 0
        self.max_count = 0
        self.max_bytes = 0
        self.block_ms = NEVER_BLOCKS
        self.keys = _UNSET_ARGS
        # Unparsed, because Redis reports an invalid ID only after it has checked that ID's key.
        self.id_args = _UNSET_ARGS
        # The remaining options are XREADGROUP's.
        self.group_name = b""
        self.consumer_name = b""
        self.is_no_ack = False
        self.claim_idle_ms = NO_CLAIM
        self.with_deliveries = False

    def create_budget(self) -> ReadBudget:
        return ReadBudget(self.count, self.max_count, self.max_bytes)


def parse_read_options(args: Arguments, is_group_read: bool) -> ReadOptions:
    options = ReadOptions()
    has_group = False
    while not args.accept_option(b"STREAMS", 1):
        if args.accept_option(b"GROUP", 2):
            _require_group_read(is_group_read, b"GROUP")
            has_group = True
            options.group_name = args.read_bytes()
            options.consumer_name = args.read_bytes()
        elif args.accept_option(b"COUNT", 1):
            options.count = max(0, args.read_int())
        elif args.accept_option(b"BLOCK", 1):
            options.block_ms = parse_timeout_ms(args.read_bytes())
        elif args.accept_option(b"MAXCOUNT", 1):
            options.max_count = args.read_int_at_least(
                1, b"ERR MAXCOUNT must be a positive integer"
            )
        elif args.accept_option(b"MAXSIZE", 1):
            options.max_bytes = args.read_int_at_least(1, b"ERR MAXSIZE must be a positive integer")
        elif args.accept_option(b"NOACK"):
            _require_group_read(is_group_read, b"NOACK")
            options.is_no_ack = True
        elif is_group_read and args.accept_option(b"WITHDELIVERIES"):
            options.with_deliveries = True
        elif args.accept_option(b"CLAIM", 1):
            _require_group_read(is_group_read, b"CLAIM")
            options.claim_idle_ms = args.read_int(
                b"ERR min-idle-time is not an integer or out of range"
            )
            if options.claim_idle_ms < 0:
                raise CommandError(b"ERR min-idle-time must be a positive integer")
        else:
            raise CommandError(SYNTAX_ERROR)
    if args.count_remaining() % 2:
        raise CommandError(
            b"ERR Unbalanced '%b' list of streams: for each stream key an ID%b must be specified."
            % ((b"xreadgroup", b" or '>'") if is_group_read else (b"xread", b", '+', or '$'"))
        )
    if is_group_read and not has_group:
        raise CommandError(b"ERR Missing GROUP option for XREADGROUP")
    if 0 < options.max_count < options.count:
        raise CommandError(b"ERR MAXCOUNT must be greater than or equal to COUNT")
    options.keys = args.read_list(args.count_remaining() // 2)
    options.id_args = args.read_remaining()
    return options


def _require_group_read(is_group_read: bool, option: bytes) -> None:
    if not is_group_read:
        raise CommandError(
            b"ERR The %b option is only supported by XREADGROUP. You called XREAD instead." % option
        )
