"""The conditions and expiry options that SET and related commands share."""

from typing import Final

from xxhash import xxh3_64

from tidelog_node.commands.context import Context
from tidelog_node.commands.expiration import SECOND_MS, Expiration, create_expire_time_error
from tidelog_node.datatypes.string import StringValue
from tidelog_node.protocol.arguments import SYNTAX_ERROR, Arguments, parse_int
from tidelog_node.protocol.replies import CommandError

EXPIRY_OPTIONS: Final = frozenset([b"EX", b"PX", b"EXAT", b"PXAT"])
EXISTENCE_CONDITIONS: Final = frozenset([b"NX", b"XX"])
VALUE_CONDITIONS: Final = frozenset([b"IFEQ", b"IFNE", b"IFDEQ", b"IFDNE"])

_DIGEST_LENGTH: Final = 16


class StringOptions:
    """At most one condition and one expiry option. Each may be repeated, and the last counts."""

    def __init__(self) -> None:
        self.condition: bytes | None = None
        # The string or digest of a value condition.
        self.operand = b""
        self.has_get = False
        # One of `EXPIRY_OPTIONS`, KEEPTTL or PERSIST.
        self.expiry_option: bytes | None = None
        # It is parsed separately, because Redis reports other errors before an invalid number.
        self.expiry_amount = b""

    def parse_expiration(self, command_name: str) -> Expiration | None:
        option = self.expiry_option
        if option is None or option not in EXPIRY_OPTIONS:
            return None
        return parse_expiration(option, self.expiry_amount, command_name)


def parse_string_options(args: Arguments, allowed_options: frozenset[bytes]) -> StringOptions:
    options = StringOptions()
    while args.has_more():
        option = args.read_keyword()
        if option not in allowed_options:
            raise CommandError(SYNTAX_ERROR)
        if option == b"GET":
            options.has_get = True
        elif option in EXISTENCE_CONDITIONS or option in VALUE_CONDITIONS:
            if options.condition not in (None, option):
                raise CommandError(SYNTAX_ERROR)
            options.condition = option
            if option in VALUE_CONDITIONS:
                options.operand = args.read_bytes()
        elif options.expiry_option in (None, option):
            options.expiry_option = option
            if option in EXPIRY_OPTIONS:
                options.expiry_amount = args.read_bytes()
        else:
            raise CommandError(SYNTAX_ERROR)
    return options


def parse_expiration(option: bytes, text: bytes, command_name: str) -> Expiration:
    """Parse the positive amount `text` of one of `EXPIRY_OPTIONS`."""
    amount = parse_int(text)
    if amount <= 0:
        raise create_expire_time_error(command_name)
    unit_ms = SECOND_MS if option.startswith(b"E") else 1
    return Expiration(amount * unit_ms, option.endswith(b"AT"), command_name)


def is_condition_met(context: Context, key: bytes, condition: bytes, operand: bytes) -> bool:
    if condition in EXISTENCE_CONDITIONS:
        return (context.keyspace.get(context.db, key) is not None) == (condition == b"XX")
    expects_equal = condition.endswith(b"EQ")
    value = context.keyspace.get_typed(context.db, key, StringValue)
    if value is None:
        return not expects_equal
    if not condition.startswith(b"IFD"):
        return (value.size == len(operand) and value.get_data() == operand) == expects_equal
    if len(operand) != _DIGEST_LENGTH:
        raise CommandError(b"ERR must be exactly 16 hexadecimal characters")
    return (compute_string_digest(value) == operand.lower()) == expects_equal


def compute_string_digest(value: StringValue) -> bytes:
    hasher = xxh3_64()
    for data in value.iterate_slices(0, value.size):
        hasher.update(data)
    return hasher.hexdigest().encode()
