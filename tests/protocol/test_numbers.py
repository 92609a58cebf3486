"""The fast paths that parse and format numbers, against Python's own conversions."""

import random
import re
import struct

from tidelog_node.datatypes.sorted_set import decode_score, encode_score
from tidelog_node.protocol.arguments import MAX_INT, MIN_INT, parse_int
from tidelog_node.protocol.digits import format_int
from tidelog_node.protocol.double import parse_double
from tidelog_node.protocol.replies import CommandError


def parse_or_none(parse, text):
    try:
        return parse(text)
    except CommandError:
        return None


def generate_texts():
    rng = random.Random(1)
    for _ in range(20_000):
        alphabet = rng.choice([b"0123456789", b"0123456789.", b"09.-/:"])
        yield bytes(rng.choices(alphabet, k=rng.randrange(22)))


def test_integer_is_parsed_only_in_canonical_form():
    for text in generate_texts():
        is_valid = re.fullmatch(rb"0|-?[1-9]\d*", text) and MIN_INT <= int(text) <= MAX_INT
        assert parse_or_none(parse_int, text) == (int(text) if is_valid else None), text
        if is_valid:
            assert format_int(int(text)) == text


def test_decimal_is_rounded_as_python_rounds_it():
    for text in generate_texts():
        is_valid = re.fullmatch(rb"-?(\d+\.?\d*|\.\d+)", text)
        assert parse_or_none(parse_double, text) == (float(text) if is_valid else None), text


def test_encoded_scores_sort_numerically():
    rng = random.Random(1)
    scores = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(2000)]
    scores = [score for score in scores if score == score] + [0.0, float("inf"), float("-inf")]
    assert [decode_score(item) for item in sorted(map(encode_score, scores))] == sorted(scores)
    assert encode_score(-0.0) == encode_score(0.0)
