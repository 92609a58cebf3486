"""The arithmetic of `long double`. Parsing cannot be suspended, so no text may make it slow."""

import random
from fractions import Fraction

import pytest

from tidelog_node.protocol import long_double
from tidelog_node.protocol.long_double import (
    convert_from_units,
    convert_to_units,
    parse_long_double,
)
from tidelog_node.protocol.replies import CommandError

UNITS_PER_ONE = 2**16445


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"1e0", 1),
        (b"1.e+000", 1),
        (b"25e-" + b"0" * 5000 + b"2", Fraction(1, 4)),
        (b"1" + b"0" * 5000 + b"e-5000", 1),
        (b"." + b"0" * 5000 + b"1e5001", 1),
        (b"0x.8p001", 1),
        (b"0x1p16383", 2**16383),
        (b"0x1p-16445", Fraction(1, 2**16445)),
        (b"4e-4951", Fraction(1, 2**16445)),
        (b"0e99999", 0),
    ],
    ids=lambda value: repr(value[:12]) if isinstance(value, bytes) else "",
)
def test_valid_text_is_parsed(text, expected):
    assert convert_to_units(parse_long_double(text)) == expected * UNITS_PER_ONE


@pytest.mark.parametrize(
    "text",
    [
        *(b"1e", b"1e+", b"0x1p", b"1e99999", b"1e-99999", b"0x1p99999"),
        # A pattern that backtracks takes minutes to reject these.
        b"1" * 1700 + b"e" + b"0" * 3400 + b"x",
        b"0x" + b"1" * 1700 + b"p" + b"0" * 3400 + b"x",
    ],
    ids=lambda text: repr(text[:12]),
)
def test_invalid_text_is_rejected_without_exact_arithmetic(monkeypatch, text):
    monkeypatch.delattr(long_double, "_round_quotient")
    with pytest.raises(CommandError):
        parse_long_double(text)


def round_exactly(number):
    """Return a positive fraction in the smallest unit, rounded by the definition."""
    units = number * UNITS_PER_ONE
    step = 2 ** max(int(units).bit_length() - 64, 0)
    return round(units / step) * step


def test_parsing_and_addition_round_to_nearest_even():
    rng = random.Random(1)
    for _ in range(500):
        # Digits near a power of two, in base 16, make ties common.
        digits = rng.choice(
            [rng.getrandbits(90), 2**65 + rng.randrange(-9, 9), rng.randrange(1, 99)]
        )
        base, exponent = rng.choice([(10, rng.randrange(-30, 30)), (2, rng.randrange(-16440, 90))])
        text = b"%de%d" % (digits, exponent) if base == 10 else b"0x%xp%d" % (digits, exponent)
        number = convert_to_units(parse_long_double(text))
        assert number == round_exactly(digits * Fraction(base) ** exponent), text
        step = number >> rng.randrange(60, 70)
        total = long_double.add_long_doubles(convert_from_units(-number), convert_from_units(-step))
        expected = round_exactly(Fraction(number + step, UNITS_PER_ONE))
        assert -convert_to_units(total) == expected, text


def test_plain_decimals_round_to_nearest_even():
    rng = random.Random(1)
    for _ in range(2000):
        whole, fraction = (rng.randrange(10 ** rng.randrange(20)) for _ in range(2))
        text = f"{whole}.{fraction:0{rng.randrange(20)}d}"
        assert convert_to_units(parse_long_double(text.encode())) == round_exactly(Fraction(text))
