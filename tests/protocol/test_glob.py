"""Glob patterns, against a plain model of Redis's rules."""

import random
import re

import pytest

from tests.support.machine import LocalMachine
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.glob import MAX_PATTERN_BYTES, Glob


@pytest.mark.parametrize(
    ("pattern", "matching", "non_matching"),
    [
        (b"", [b""], [b"a"]),
        (b"*", [b"", b"a\n\0"], []),
        (b"a?c", [b"abc", b"a\xffc"], [b"ac", b"abbc"]),
        (b"a*a", [b"aa", b"aba"], [b"a", b"aab"]),
        (b"*ab*ab*", [b"abab", b"xabyabz"], [b"aab", b"aba"]),
        (b"[a-c][c-a]", [b"ac", b"bb"], [b"ad"]),
        (b"[^a-c]", [b"d", b"^"], [b"b", b""]),
        (b"[\\]x]", [b"]", b"x"], [b"\\"]),
        (b"[a-]x]", [b"]", b"^", b"x"], [b"-"]),
        (b"[]a", [], [b"a", b"]a", b"[]a"]),
        (b"[ab", [b"a"], [b"[ab"]),
        (b"\\*\\a", [b"*a"], [b"xa"]),
        (b"a\\", [b"a\\"], [b"a"]),
    ],
)
def test_glob_follows_redis_syntax(pattern, matching, non_matching):
    assert [text for text in matching + non_matching if Glob(pattern).matches(text)] == matching


def test_glob_agrees_with_regular_expression_on_random_patterns():
    regex_by_token = {
        b"*": b".*",
        b"?": b".",
        b"a": b"a",
        b"b": b"b",
        b"[^a]": b"[^a]",
        b"\\*": b"[*]",
    }
    rng = random.Random(0)
    for _ in range(3000):
        tokens = rng.choices(list(regex_by_token), k=rng.randint(0, 6))
        text = bytes(rng.choices(b"aab*", k=rng.randint(0, 7)))
        glob = Glob(b"".join(tokens))
        expected = (
            re.fullmatch(b"".join(regex_by_token[subpattern] for subpattern in tokens), text)
            is not None
        )
        assert glob.matches(text) == expected, (tokens, text)
        assert text.startswith(glob.get_prefix()) or not expected


def test_glob_with_many_stars_does_not_backtrack():
    assert not Glob(b"a*" * 1000 + b"b*").matches(b"a" * 100_000)


def test_glob_can_ignore_case():
    assert Glob(b"MAX[A-Z]*", ignore_case=True).matches(b"maxMemory")
    assert not Glob(b"MAX*").matches(b"maxmemory")


def test_glob_reports_prefix_literals_and_wildcard_count():
    glob = Glob(b"a\\*b**[cd]?e")
    assert (glob.get_prefix(), glob.get_literals(), glob.count_wildcards()) == (b"a*b", b"a*be", 3)


def test_check_pattern_rejects_oversized_pattern(tmp_path):
    longest = "*" * MAX_PATTERN_BYTES
    with LocalMachine(tmp_path / "state") as machine:
        machine("SET key value")
        assert machine("KEYS", longest) == ["key"]
        assert "at most" in machine("KEYS", longest + "*")
        assert "at most" in machine("SCAN", 0, "MATCH", longest + "*")


@pytest.mark.parametrize("seed", range(10))
def test_glob_bit_parallel_search_agrees_with_regular_expression(seed):
    rng = random.Random(seed)
    subpattern = b"a" + b"".join(rng.choices([b"a", b"b", b"?", b"[bc]", b"[^b]"], k=28))
    text = bytes(rng.choices(b"abc", k=3000))
    match = re.sub(rb"\[\^b\]|\?", b"a", subpattern).replace(b"[bc]", b"c")
    glob, expression = Glob(b"*%b*z*" % subpattern), b".*%b.*z.*" % subpattern.replace(b"?", b".")
    for candidate in (text + match + b"z", text + b"z" + match, text + match[:-1] + b"z"):
        assert glob.matches(candidate) == bool(re.fullmatch(expression, candidate))


def test_glob_with_long_subpattern_takes_linear_work():
    preemption = Preemption()
    assert not Glob(b"*" + b"a?" * 1000 + b"b*").matches(b"a" * 50_000, preemption)
    assert 40_000 < preemption.work_units < 100_000
