"""Parses and formats the scores of sorted sets, as Redis does."""

import re
from math import isinf
from typing import Final

from msgspec import json
from mypy_extensions import i64

from tidelog_node.protocol.digits import ZERO, format_int
from tidelog_node.protocol.long_double import MAX_FLOAT_TEXT_BYTES, NOT_A_FLOAT
from tidelog_node.protocol.replies import CommandError

_DECIMAL: Final = re.compile(rb"[+-]?(\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?")
_HEXADECIMAL: Final = re.compile(rb"(?i)[+-]?0x([\da-f]+(?:\.[\da-f]*)?|\.[\da-f]+)(?:p[+-]?\d+)?")
_INFINITE: Final = re.compile(rb"(?i)[+-]?inf(?:inity)?")
_COMMON_INFINITIES: Final = (b"-inf", b"+inf", b"inf")
# A number of this length without an exponent is never out of range.
_MAX_PLAIN_BYTES: Final = 32
_MAX_SHORT_DECIMAL_BYTES: Final = 18
_MAX_EXACT_INTEGER: Final = 1 << 53
_POINT: Final = 46
_MAX_INTEGRAL: Final = 2.0**62
_JSON_ENCODER: Final = json.Encoder()


def parse_double(text: bytes, error: bytes = NOT_A_FLOAT, allows_overflow: bool = False) -> float:
    """Raise `error` for NaN, and unless `allows_overflow`, for a number that is out of range."""
    number = _parse_short_decimal(text)
    if number >= 0:
        return number
    if len(text) <= _MAX_PLAIN_BYTES and (
        text in _COMMON_INFINITIES or text.replace(b".", b"", 1).isdigit()
    ):
        return float(text)
    if len(text) > MAX_FLOAT_TEXT_BYTES:
        raise CommandError(error)
    if match := _DECIMAL.fullmatch(text):
        number = float(text)
    elif _INFINITE.fullmatch(text):
        return float(text)
    elif match := _HEXADECIMAL.fullmatch(text):
        try:
            number = float.fromhex(text.decode())
        except OverflowError:
            number = float("-inf" if text.startswith(b"-") else "inf")
    else:
        raise CommandError(error)
    is_out_of_range = isinf(number) or (number == 0 and match[1].strip(b"0.") != b"")
    if is_out_of_range and not allows_overflow:
        raise CommandError(error)
    return number


def _parse_short_decimal(text: bytes) -> float:
    """Return -1 unless `text` is digits with an optional point, and they fit a double exactly.

    One division of two exact numbers is rounded correctly, so the result is that of `float`.
    """
    size: i64 = len(text)
    if size > _MAX_SHORT_DECIMAL_BYTES:
        return -1.0
    digits: i64 = 0
    divisor: i64 = 1
    has_point = False
    for offset in range(size):
        digit = i64(text[offset]) - ZERO
        if 0 <= digit <= 9:
            digits = digits * 10 + digit
            divisor *= 10 if has_point else 1
        elif text[offset] == _POINT and not has_point:
            has_point = True
        else:
            return -1.0
    if size == int(has_point) or digits > _MAX_EXACT_INTEGER:
        return -1.0
    return float(digits) / float(divisor)


def _format_large_fraction(number: float) -> bytes:
    """The fast path for timestamps. `number` is at least 10,000, and is not an integer."""
    # It produces the same digits as `repr`, several times faster.
    text = _JSON_ENCODER.encode(number)
    point_index = text.index(b".")
    if len(text) - point_index <= 7:
        return text
    return b"%b.%b%be+%d" % (
        text[:1],
        text[1:point_index],
        text[point_index + 1 :],
        point_index - 1,
    )


def format_double(number: float) -> bytes:
    """Return the shortest text that parses to `number`, in Redis's choice of notation."""
    if -_MAX_INTEGRAL <= number <= _MAX_INTEGRAL and float(int(number)) == number:
        return format_int(int(number))
    if 1e4 <= number <= _MAX_INTEGRAL:
        return _format_large_fraction(number)
    text = repr(number)
    if 0.001 <= abs(number) < 1e4 or isinf(number):
        return text.encode()
    mantissa, _, exponent_text = text.removeprefix("-").partition("e")
    whole, _, fraction = mantissa.partition(".")
    digits = (whole + fraction).lstrip("0")
    # The number is `digits` times ten to the power of `scale`.
    scale = int(exponent_text or "0") - len(fraction)
    exponent = scale + len(digits) - 1
    if 0 <= scale < 8:
        text = digits + "0" * scale
    elif scale < 0 and (scale > -7 or abs(exponent) < 4):
        digits = digits.rjust(1 - scale, "0")
        text = f"{digits[:scale]}.{digits[scale:]}"
    else:
        text = f"{digits[0]}.{digits[1:]}".removesuffix(".") + f"e{exponent:+d}"
    return (b"-" if number < 0 else b"") + text.encode()
