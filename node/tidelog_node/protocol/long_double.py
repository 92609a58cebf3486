"""The arithmetic of INCRBYFLOAT and similar commands, which Redis does in x86's `long double`.

A number is an integer times a power of two, so sums are exact. It is rounded to a 64-bit
significand after every step, so the results are Redis's on every platform.
"""

import re
from typing import Final, TypeAlias

from tidelog_node.protocol.replies import CommandError

NOT_A_FLOAT: Final = b"ERR value is not a valid float"
NOT_FINITE: Final = b"ERR increment would produce NaN or Infinity"
# Redis rejects longer text.
MAX_FLOAT_TEXT_BYTES: Final = 5119

# A signed significand, and the power of two by which it is multiplied.
LongDouble: TypeAlias = tuple[int, int]

_SIGNIFICAND_BITS: Final = 64
# The exponents of the smallest positive number, and of the first power of two that overflows.
_MIN_EXPONENT: Final = -16445
_OVERFLOW_EXPONENT: Final = 16384
ZERO_LONG_DOUBLE: Final[LongDouble] = (0, 0)
MAX_LONG_DOUBLE: Final[LongDouble] = (
    (1 << _SIGNIFICAND_BITS) - 1,
    _OVERFLOW_EXPONENT - _SIGNIFICAND_BITS,
)
_FRACTION_DIGITS: Final = 17
_POWERS_OF_TEN: Final[list[int]] = [10**exponent for exponent in range(_FRACTION_DIGITS + 1)]
# No number of MAX_FLOAT_TEXT_BYTES with a larger exponent is in range, in base 10 or 2.
_MAX_EXPONENT_DIGITS: Final = 5
# No number is in range beyond this power of two, or below its reciprocal.
_MAX_MAGNITUDE_BITS: Final = 17_000
# Python refuses to convert longer integers from and to decimal text.
_DIGITS_PER_CONVERSION: Final = 4000

# Possessive quantifiers keep a failed match linear. An exponent is captured without leading zeros.
_DECIMAL: Final = re.compile(rb"([+-]?)(?=\.?\d)(\d*+)\.?(\d*+)(?:e([+-]?)(?=\d)0*+(\d*+))?")
_HEXADECIMAL: Final = re.compile(
    rb"([+-]?)0x(?=\.?[\da-f])([\da-f]*+)\.?([\da-f]*+)(?:p([+-]?)(?=\d)0*+(\d*+))?"
)
_INFINITE: Final = re.compile(rb"([+-]?)inf(?:inity)?")


def parse_long_double(text: bytes, error: bytes = NOT_A_FLOAT) -> LongDouble:
    """Parse `text` as C's `strtold` does. Raise `error` for NaN, overflow and underflow."""
    whole, _, fraction = text.partition(b".")
    if len(whole) <= _FRACTION_DIGITS and len(fraction) <= _FRACTION_DIGITS:
        digits = whole + fraction
        if digits.isdigit():
            return _round_quotient(int(digits), _POWERS_OF_TEN[len(fraction)])
    return _parse_any_notation(text, error)


def _parse_any_notation(text: bytes, error: bytes) -> LongDouble:
    if len(text) > MAX_FLOAT_TEXT_BYTES:
        raise CommandError(error)
    text = text.lower()
    if infinite := _INFINITE.fullmatch(text):
        return -1 if infinite[1] == b"-" else 1, _OVERFLOW_EXPONENT
    decimal = _DECIMAL.fullmatch(text)
    match = decimal or _HEXADECIMAL.fullmatch(text)
    if match is None:
        raise CommandError(error)
    sign, whole, fraction, exponent_sign, exponent_digits = match.groups(b"")
    digits = _parse_decimal(whole + fraction) if decimal else int(whole + fraction, 16)
    if digits == 0:
        return ZERO_LONG_DOUBLE
    if len(exponent_digits) > _MAX_EXPONENT_DIGITS:
        raise CommandError(error)
    exponent = int(exponent_sign + (exponent_digits or b"0"))
    exponent -= len(fraction) if decimal else 4 * len(fraction)
    # Exact arithmetic on a number that is far out of range would take a fraction of a second.
    scale_bits = exponent * 3322 // 1000 if decimal else exponent
    if abs(digits.bit_length() + scale_bits) > _MAX_MAGNITUDE_BITS:
        raise CommandError(error)
    scale = int((10 if decimal else 2) ** abs(exponent))
    number = _round_quotient(digits * scale, 1) if exponent >= 0 else _round_quotient(digits, scale)
    if number[0] == 0 or is_infinite(number):
        raise CommandError(error)
    return -number[0] if sign == b"-" else number[0], number[1]


def round_to_long_double(significand: int, exponent: int) -> LongDouble:
    """Round to the nearest `long double`, with ties to even. Overflow gives an infinity."""
    excess_bits = max(significand.bit_length() - _SIGNIFICAND_BITS, _MIN_EXPONENT - exponent)
    if excess_bits > 0:
        magnitude = _shift_and_round(abs(significand), excess_bits)
        significand = -magnitude if significand < 0 else magnitude
        exponent += excess_bits
    if is_infinite((significand, exponent)):
        return -1 if significand < 0 else 1, _OVERFLOW_EXPONENT
    return significand, exponent


def is_infinite(number: LongDouble) -> bool:
    return number[0].bit_length() + number[1] > _OVERFLOW_EXPONENT


def add_long_doubles(left: LongDouble, right: LongDouble) -> LongDouble:
    """Return the rounded sum. Raise CommandError unless the operands and the sum are finite."""
    exponent = min(left[1], right[1])
    significand = (left[0] << (left[1] - exponent)) + (right[0] << (right[1] - exponent))
    total = round_to_long_double(significand, exponent)
    if is_infinite(left) or is_infinite(right) or is_infinite(total):
        raise CommandError(NOT_FINITE)
    return total


def convert_to_units(number: LongDouble) -> int:
    """Return `number` as a multiple of the smallest one, which adds and compares as integers do."""
    return number[0] << (number[1] - _MIN_EXPONENT)


def convert_from_units(unit_count: int) -> LongDouble:
    """The inverse of `convert_to_units`. It rounds."""
    return round_to_long_double(unit_count, _MIN_EXPONENT)


def format_long_double(number: LongDouble) -> bytes:
    """Format with up to 17 digits after the point, and no exponent."""
    significand, exponent = number
    scaled = abs(significand) * _POWERS_OF_TEN[_FRACTION_DIGITS]
    scaled = scaled << exponent if exponent >= 0 else _shift_and_round(scaled, -exponent)
    digits = _format_decimal(scaled).rjust(_FRACTION_DIGITS + 1, b"0")
    whole, fraction = digits[:-_FRACTION_DIGITS], digits[-_FRACTION_DIGITS:].rstrip(b"0")
    text = whole + b"." + fraction if fraction else whole
    return b"-" + text if significand < 0 and scaled else text


def _round_quotient(dividend: int, divisor: int) -> LongDouble:
    """Return the `long double` that is nearest to the quotient. Neither number is negative."""
    if divisor == 1:
        return round_to_long_double(dividend, 0)
    # The quotient gets a few bits beyond the significand, and any remainder sets the last of them.
    shift = max(_SIGNIFICAND_BITS + divisor.bit_length() - dividend.bit_length() + 2, 0)
    quotient, remainder = divmod(dividend << shift, divisor)
    return round_to_long_double(quotient | 1 if remainder else quotient, -shift)


def _shift_and_round(magnitude: int, bit_count: int) -> int:
    """Shift right by a positive `bit_count`, and round to nearest, with ties to even."""
    halves = magnitude >> (bit_count - 1)
    is_rounded_up = halves & 1 and (halves & 2 or halves << (bit_count - 1) != magnitude)
    return (halves >> 1) + (1 if is_rounded_up else 0)


def _parse_decimal(digits: bytes) -> int:
    if len(digits) <= _DIGITS_PER_CONVERSION:
        return int(digits)
    high, low = digits[:-_DIGITS_PER_CONVERSION], digits[-_DIGITS_PER_CONVERSION:]
    return int(high) * int(10 ** len(low)) + int(low)


def _format_decimal(number: int) -> bytes:
    if number.bit_length() <= 3 * _DIGITS_PER_CONVERSION:
        return str(number).encode()
    high, low = divmod(number, int(10**_DIGITS_PER_CONVERSION))
    return (b"%d%0*d" % (high, _DIGITS_PER_CONVERSION, low)).lstrip(b"0")
