"""Reads and validates command arguments, with Redis's error texts."""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from tidelog_node.limits import DATABASE_COUNT
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.digits import DASH, MAX_FAST_INT, ZERO
from tidelog_node.protocol.entry_id import parse_id
from tidelog_node.protocol.replies import CommandError

MAX_INT: Final = 0x7FFF_FFFF_FFFF_FFFF
MIN_INT: Final = -0x8000_0000_0000_0000

SYNTAX_ERROR: Final = b"ERR syntax error"
NOT_AN_INTEGER: Final = b"ERR value is not an integer or out of range"
NO_SUCH_KEY: Final = b"ERR no such key"
WRONG_TYPE: Final = b"WRONGTYPE Operation against a key holding the wrong kind of value"

_MAX_INT_DIGITS: Final = 19
_LOWERCASE_BIT: Final = 0x20
_COPIED_ARGUMENTS_PER_UNIT: Final = 64
# A deadline must fit in 64 bits. Parsers have no clock, so this allows for any current time.
MAX_TIMEOUT_MS: Final = MAX_INT - (1 << 44)


@final
@mypyc_attr(free_list_len=1)
class Arguments:
    """A cursor over a command's arguments, which starts after its name.

    Reading past the end raises Redis's syntax error. Each read reports a unit of work, so a loop
    over a million arguments can be suspended without explicit preemption checks.
    """

    def __init__(
        self,
        values: list[bytes],
        index: i64 = 0,
        command_name: str = "",
        preemption: Preemption | None = None,
    ) -> None:
        # All arguments, including the name.
        self.values = values
        # The index in `values` of the next argument.
        self.index = index
        # The name in error messages: "set", or "xgroup|create".
        self.command_name = command_name
        self._preemption = preemption

    def has_more(self) -> bool:
        return self.index < len(self.values)

    def count_remaining(self) -> i64:
        return len(self.values) - self.index

    def require_end(self) -> None:
        if self.has_more():
            raise CommandError(SYNTAX_ERROR)

    def peek(self) -> bytes:
        """Return the next argument without consuming it."""
        if not self.has_more():
            raise CommandError(SYNTAX_ERROR)
        return self.values[self.index]

    def accept_option(self, keyword: bytes, value_count: i64 = 0) -> bool:
        """Consume the next argument if it is `keyword` and at least `value_count` follow it.

        `keyword` is in upper case, and matches in any case. The caller reads the option's values.
        """
        if self.count_remaining() <= value_count:
            return False
        argument = self.values[self.index]
        if len(argument) != len(keyword) or (argument[0] ^ keyword[0]) & ~_LOWERCASE_BIT:
            return False
        if argument != keyword and argument.upper() != keyword:
            return False
        self.read_bytes()
        return True

    def read_bytes(self) -> bytes:
        argument = self.peek()
        self.index += 1
        self.add_work(1)
        return argument

    def read_keyword(self) -> bytes:
        """Read an argument, and convert it to upper case."""
        return self.read_bytes().upper()

    def read_int(self, error: bytes = NOT_AN_INTEGER) -> int:
        return parse_int(self.read_bytes(), error)

    def read_int_at_least(self, minimum: int, error: bytes) -> int:
        return parse_int_at_least(self.read_bytes(), minimum, error)

    def read_id(self) -> int:
        return parse_id(self.read_bytes())

    def read_list(self, count: int, error: bytes = SYNTAX_ERROR) -> list[bytes]:
        """Read `count` arguments, or raise `error` if fewer remain."""
        if count > int(self.count_remaining()):
            raise CommandError(error)
        start = self.index
        self.index += count
        self.add_work(count // _COPIED_ARGUMENTS_PER_UNIT)
        return self.values[start : self.index]

    def read_remaining(self) -> list[bytes]:
        return self.read_list(self.count_remaining())

    def add_work(self, units: i64) -> None:
        """Report work that a parser does in addition to reading. It may be suspended here."""
        if self._preemption is not None:
            self._preemption.add_work(units)


def parse_int(text: bytes, error: bytes = NOT_AN_INTEGER) -> int:
    """Parse a signed 64-bit integer in canonical form: no whitespace, plus or leading zeros."""
    is_negative = len(text) > 0 and text[0] == DASH
    digits = text[1:] if is_negative else text
    number = _parse_short_int(digits)
    if number > 0 or (number == 0 and not is_negative):
        return int(-number if is_negative else number)
    if len(digits) > _MAX_INT_DIGITS or not digits.isdigit():
        raise CommandError(error)
    if digits.startswith(b"0") and text != b"0":
        raise CommandError(error)
    value = int(text)
    if not is_int64(value):
        raise CommandError(error)
    return value


def is_int64(number: int) -> bool:
    return -MAX_FAST_INT <= number <= MAX_FAST_INT or MIN_INT <= number <= MAX_INT


def _parse_short_int(text: bytes) -> i64:
    """The fast path of `parse_int`. Return -1 unless `text` is a short, non-negative integer."""
    size: i64 = len(text)
    if size == 0 or size >= _MAX_INT_DIGITS or (size > 1 and text[0] == ZERO):
        return -1
    number: i64 = 0
    for offset in range(size):
        digit = i64(text[offset]) - ZERO
        if digit < 0 or digit > 9:
            return -1
        number = number * 10 + digit
    return number


def parse_int_at_least(text: bytes, minimum: int, error: bytes) -> int:
    """Raise `error` if `text` is not an integer, or is less than `minimum`."""
    value = parse_int(text, error)
    if value < minimum:
        raise CommandError(error)
    return value


def parse_database(text: bytes) -> int:
    db = parse_int(text)
    if not -(2**31) <= db < 2**31:
        raise CommandError(
            b"ERR value is out of range, value must between -2147483648 and 2147483647"
        )
    if not 0 <= db < DATABASE_COUNT:
        raise CommandError(b"ERR DB index is out of range")
    return db


def parse_timeout_ms(text: bytes) -> int:
    timeout_ms = parse_int(text, b"ERR timeout is not an integer or out of range")
    if timeout_ms < 0:
        raise CommandError(b"ERR timeout is negative")
    if timeout_ms > MAX_TIMEOUT_MS:
        raise CommandError(b"ERR timeout is out of range")
    return timeout_ms


def create_arity_error(name: str) -> CommandError:
    return CommandError(b"ERR wrong number of arguments for '%b' command" % name.encode())


def format_argument(text: bytes, limit: int = 128) -> bytes:
    """Format an argument for an error: on one line, truncated at `limit` or at a zero byte."""
    return text[:limit].partition(b"\0")[0].replace(b"\r", b" ").replace(b"\n", b" ")
