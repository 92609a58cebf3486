"""Writes decimal numbers into a buffer, without the allocations of string formatting."""

from typing import Final

from librt.strings import BytesWriter, read_u32_le, write_u16_le, write_u32_le
from mypy_extensions import i64, u8, u32, u64

DOLLAR: Final = 36
STAR: Final = 42
DASH: Final = 45
ZERO: Final = 48
CRLF: Final = 0x0A0D
# Compiled code compares with a larger constant through a generic call.
MAX_FAST_INT: Final = 0x3FFF_FFFF_FFFF_FFFF
_FOUR_DIGITS: Final = b"".join([b"%04d" % number for number in range(10_000)])


def write_header(out: BytesWriter, type_byte: i64, number: i64) -> None:
    """Write a RESP header: `type_byte`, a non-negative `number`, and CRLF."""
    if number < 10:
        write_u32_le(out, u32(type_byte | (ZERO + number) << 8 | CRLF << 16))
        return
    out.append(u8(type_byte))
    write_decimal(out, u64(number))
    write_u16_le(out, CRLF)


def write_decimal(out: BytesWriter, number: u64) -> None:
    if number >= 10_000:
        high = number // 10_000
        write_decimal(out, high)
        write_u32_le(out, read_u32_le(_FOUR_DIGITS, i64(number - high * 10_000) * 4))
        return
    offset = i64(number) * 4
    if number >= 10:
        if number >= 100:
            if number >= 1000:
                out.append(_FOUR_DIGITS[offset])
            out.append(_FOUR_DIGITS[offset + 1])
        out.append(_FOUR_DIGITS[offset + 2])
    out.append(_FOUR_DIGITS[offset + 3])


def format_int(number: int) -> bytes:
    if not 0 <= number < MAX_FAST_INT:
        return b"%d" % number
    if number < 10_000:
        stop = 4 * i64(number) + 4
        return _FOUR_DIGITS[stop - count_digits(u64(number)) : stop]
    out = BytesWriter()
    write_decimal(out, u64(number))
    return out.getvalue()


def count_digits(number: u64) -> i64:
    digit_count: i64 = 1
    while number >= 10_000:
        number //= 10_000
        digit_count += 4
    if number >= 100:
        return digit_count + (3 if number >= 1000 else 2)
    return digit_count + (1 if number >= 10 else 0)
