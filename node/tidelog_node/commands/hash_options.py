"""Parses the hash commands that have a FIELDS block, with Redis's errors in Redis's order."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.expiration import SECOND_MS, create_expire_time_error
from tidelog_node.commands.string_options import EXPIRY_OPTIONS
from tidelog_node.format_constants import MAX_FIELD_EXPIRY_MS
from tidelog_node.protocol.arguments import (
    Arguments,
    create_arity_error,
    format_argument,
    parse_int_at_least,
)
from tidelog_node.protocol.replies import CommandError

_MAX_FIELD_COUNT: Final = 2**31 - 1
_MISSING_FIELDS: Final = b"ERR missing FIELDS argument"


class FieldOptions:
    """The arguments that follow the key."""

    def __init__(self) -> None:
        # For HSETEX, each field is followed by its value.
        self.fields: list[bytes] = []
        self.condition: bytes | None = None
        # One of `EXPIRY_OPTIONS`, KEEPTTL or PERSIST.
        self.expiry_option: bytes | None = None
        # A log time, if `has_deadline`.
        self.expires_ms = 0
        self.has_deadline = False
        self.is_absolute = False

    def read_deadline(self, context: Context, args: Arguments, option: bytes) -> None:
        """Read the amount of `option`, which is one of `EXPIRY_OPTIONS`."""
        amount = args.read_int()
        if amount < 0:
            raise CommandError(b"ERR invalid expire time, must be >= 0")
        self.has_deadline = True
        self.is_absolute = option.endswith(b"AT")
        unix_ms = amount * SECOND_MS if option.startswith(b"E") else amount
        if not self.is_absolute:
            unix_ms += context.keyspace.get_unix_ms()
        if unix_ms > MAX_FIELD_EXPIRY_MS:
            raise create_expire_time_error(args.command_name)
        self.expires_ms = context.clock.to_log_ms(unix_ms)

    def is_deadline_past(self, context: Context) -> bool:
        return self.has_deadline and self.expires_ms <= context.now_ms

    def read_fields(self, args: Arguments, arguments_per_field: int, count_error: bytes) -> None:
        count = parse_int_at_least(args.read_bytes(), 1, count_error)
        if count > _MAX_FIELD_COUNT:
            raise CommandError(count_error)
        self.fields = args.read_list(count * arguments_per_field, b"ERR wrong number of arguments")

    def accept_fields_keyword(self, args: Arguments) -> bool:
        if not args.accept_option(b"FIELDS"):
            return False
        if self.fields:
            raise CommandError(b"ERR FIELDS keyword specified multiple times")
        return True


def parse_fields(args: Arguments) -> list[bytes]:
    """Parse `FIELDS numfields field [field ...]`, which must be all remaining arguments."""
    if not args.accept_option(b"FIELDS"):
        raise CommandError(b"ERR Mandatory argument FIELDS is missing or not at the right position")
    count = args.read_int_at_least(1, b"ERR Number of fields must be a positive integer")
    if count != int(args.count_remaining()):
        raise CommandError(b"ERR The `numfields` parameter must match the number of arguments")
    return args.read_remaining()


def parse_expire_options(context: Context, args: Arguments, unit_option: bytes) -> FieldOptions:
    """Parse HEXPIRE or a variant, whose time has the unit of `unit_option`."""
    options = FieldOptions()
    options.read_deadline(context, args, unit_option)
    has_conflict = False
    while args.has_more():
        if options.accept_fields_keyword(args):
            if args.count_remaining() < 2:
                raise CommandError(b"ERR FIELDS requires at least numfields and one field argument")
            options.read_fields(args, 1, b"ERR Parameter `numFields` should be greater than 0")
        elif args.peek().upper() in (b"NX", b"XX", b"GT", b"LT"):
            condition = args.read_keyword()
            has_conflict = has_conflict or options.condition not in (None, condition)
            options.condition = condition
        else:
            raise _create_unknown_argument_error(args.peek())
    if not options.fields:
        raise CommandError(_MISSING_FIELDS)
    if has_conflict:
        raise CommandError(b"ERR Multiple condition flags specified")
    return options


def parse_access_options(context: Context, args: Arguments, has_values: bool) -> FieldOptions:
    """Parse HSETEX if `has_values`, and otherwise HGETEX."""
    options = FieldOptions()
    plain_expiry_option = b"KEEPTTL" if has_values else b"PERSIST"
    while args.has_more():
        if options.accept_fields_keyword(args):
            if not args.has_more():
                raise create_arity_error(args.command_name)
            options.read_fields(args, 2 if has_values else 1, b"ERR invalid number of fields")
            continue
        argument = args.read_bytes()
        option = argument.upper()
        if option in EXPIRY_OPTIONS or option == plain_expiry_option:
            if options.expiry_option is not None:
                raise CommandError(
                    b"ERR Only one of EX, PX, EXAT, PXAT or %b arguments can be specified"
                    % plain_expiry_option
                )
            options.expiry_option = option
            if option in EXPIRY_OPTIONS:
                if not args.has_more():
                    raise CommandError(b"ERR missing expire time")
                options.read_deadline(context, args, option)
        elif has_values and option in (b"FNX", b"FXX"):
            if options.condition is not None:
                raise CommandError(b"ERR Only one of FXX or FNX arguments can be specified")
            options.condition = option
        else:
            raise _create_unknown_argument_error(argument)
    if not options.fields:
        raise CommandError(_MISSING_FIELDS)
    return options


def _create_unknown_argument_error(argument: bytes) -> CommandError:
    return CommandError(b"ERR unknown argument: " + format_argument(argument, len(argument)))
