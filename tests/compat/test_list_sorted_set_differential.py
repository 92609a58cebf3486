"""Random list and sorted set commands get the same replies from a cluster as from Redis."""

import random

import pytest

from tests.compat.differential import DifferentialHarness, find_first_difference
from tests.compat.family_differential import assert_replies_match
from tests.support.redis_command_generator import encode_args
from tests.support.resp_client import split_command

LIST_TEMPLATES = [
    "LPUSH|RPUSH|LPUSHX|RPUSHX key element [element element]",
    "LPUSH|RPUSH key elements",
    "LPOP|RPOP key [count]",
    "LLEN|TYPE key",
    "LINDEX key index",
    "LRANGE key index index",
    "LTRIM key low high",
    "LSET key index element",
    "LINSERT key BEFORE|AFTER element element",
    "LREM key index element",
    "LPOS key element [RANK index] [COUNT count] [MAXLEN count]",
    "LMOVE key key LEFT|RIGHT LEFT|RIGHT",
    "RPOPLPUSH key key",
    "LMPOP 1|2 key [key] LEFT|RIGHT [COUNT count]",
    "SET other text",
]
SORTED_SET_TEMPLATES = [
    "ZADD key [NX|XX] [GT|LT] [CH] [INCR] score member [score member]",
    "ZADD key members",
    "ZINCRBY key score member",
    "ZREM|ZMSCORE key member [member]",
    "ZCARD|TYPE key",
    "ZSCORE key member",
    "ZRANK|ZREVRANK key member [WITHSCORE]",
    "ZRANGE key index index [REV] [WITHSCORES]",
    "ZRANGE key bound bound BYSCORE [REV] [LIMIT count count] [WITHSCORES]",
    "ZREVRANGE key index index [WITHSCORES]",
    "ZRANGEBYSCORE|ZREVRANGEBYSCORE key bound bound [WITHSCORES] [LIMIT count count]",
    "ZRANGESTORE key key bound bound [BYSCORE] [REV] [LIMIT count count]",
    "ZCOUNT|ZREMRANGEBYSCORE key bound bound",
    "ZREMRANGEBYRANK key index index",
    "ZPOPMIN|ZPOPMAX key [count]",
    "ZMPOP 1|2 key [key] MIN|MAX [COUNT count]",
    "ZUNION|ZINTER 2 operand operand [WEIGHTS score score] [AGGREGATE aggregate] [WITHSCORES]",
    "ZUNIONSTORE|ZINTERSTORE key 2 operand operand [WEIGHTS score score] [AGGREGATE aggregate]",
    "ZDIFF 2 operand operand [WITHSCORES]",
    "ZDIFFSTORE key 2|3 operand operand [operand]",
    "ZINTERCARD 1|2 operand [operand] [LIMIT count]",
    "SADD set member member",
    "SET other text",
]
# A range of members is defined only while all scores are equal.
LEX_TEMPLATES = [
    "ZADD key equal-members",
    "ZRANGEBYLEX|ZREVRANGEBYLEX key lex lex [LIMIT count count]",
    "ZRANGE key lex lex BYLEX [REV] [LIMIT count count] [WITHSCORES]",
    "ZLEXCOUNT|ZLEXCOUNT|ZREMRANGEBYLEX key lex lex",
    "ZRANK|ZREM key member",
]
LONG_PREFIX = "p" * 200
MEMBERS = ["", "a", "b", "m7", "\xff", LONG_PREFIX, *(LONG_PREFIX + end for end in "\x00abc")]
VALUES = {
    "key": [*["a", "b"] * 10, "other"],
    "operand": [*["a", "b", "set"] * 5, "missing", "other"],
    "element": ["", "x", "x", "y", "7", "l" * 512, "l" * 513, "k" * 513],
    "elements": [[f"{n % 90:050}" for n in range(300)], ["x", "y"] * 100],
    "member": MEMBERS,
    "members": [[[n % 50 - 9, f"m{n}"] for n in range(size)] for size in (20, 400)],
    "equal-members": [[[0, member] for member in MEMBERS], [[0, f"m{n}"] for n in range(300)]],
    "lex": ["-", "+", "a", *(bracket + member for member in MEMBERS for bracket in "[(")],
    "index": [0, 0, 1, 2, 5, -1, -1, -2, -7, 127, 128, -200, 300, 2**31, -(2**31)],
    "low": [0, 0, 1, 130, -500],
    "high": [-1, -2, -130, 1000, 3],
    "count": [0, 1, 2, 3, 150, -1],
    "score": [0, "-0", 1, 2, -3, 7, "1.5", "-2.25", "1e3", "inf", "-inf", "0x10", "nan", "1e400"],
    "bound": ["-inf", "+inf", "(-inf", 0, "(0", 1, "(1", 7, 38, "(30", -3, "1.5", "", "1e400"],
    "aggregate": ["SUM", "MIN", "MAX", "COUNT"],
}


@pytest.mark.parametrize("templates", [LIST_TEMPLATES, SORTED_SET_TEMPLATES, LEX_TEMPLATES])
def test_replies_match_redis(oracle, ports, templates):
    assert_replies_match(oracle.port, ports, templates, VALUES, seed=0, command_count=2000)


@pytest.mark.parametrize("protocol", [2, 3])
def test_score_syntax_matches_redis(oracle, ports, protocol):
    texts = ["1.", ".5", ".", "1.2.3", "1_0", "+inf", "1700000000.25", "1700000000.1234567"]
    texts += ["0x1p99999", "-0x1p99999", "9" * 32, "0." + "0" * 29 + "1"]
    lines = [
        line for text in texts for line in (f"ZADD z INCR {text} {text}", f"ZCOUNT z {text} 2")
    ]
    with DifferentialHarness(oracle.port, ports) as harness:
        rows = harness.run_commands((ports[0], protocol), list(map(split_command, lines)))
    assert find_first_difference(rows) is None


def test_deep_trees_match_redis(oracle, ports):
    """Long items give both trees three levels, and each removal detaches subtrees."""
    rng, count = random.Random(0), 4000
    commands = [
        ["RPUSH", "list", *(f"{n % 700:0500}" for n in range(count))],
        ["ZADD", "zset", *(part for n in range(count) for part in (n // 3, f"{n:0200}"))],
    ]
    for _ in range(6):
        first = rng.randrange(count // 2)
        members = [f"{n:0200}" for n in rng.sample(range(count), 20)]
        commands += [
            ["LTRIM", "list", rng.choice([3, 300]), rng.choice([-3, -300])],
            ["LREM", "list", rng.choice([-2, 0, 2]), f"{first % 700:0500}"],
            ["LRANGE", "list", first // 4, first // 4 + 20],
            ["ZREMRANGEBYRANK", "zset", first, first + 400],
            ["ZMSCORE", "zset", *members],
            ["ZADD", "zset", "CH", *(part for member in members for part in (first // 3, member))],
            ["ZRANK", "zset", members[0]],
            ["ZINTERCARD", 2, "zset", "zset"],
        ]
    commands += [["LRANGE", "list", 0, -1], ["ZRANGE", "zset", 0, -1, "WITHSCORES"]]
    with DifferentialHarness(oracle.port, ports) as harness:
        rows = harness.run_commands((ports[0], 2), list(map(encode_args, commands)))
    assert find_first_difference(rows) is None


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize("in_transaction", [False, True])
def test_blocking_forms_match_redis(oracle, ports, protocol, in_transaction):
    templates = [
        "BLPOP missing {list} {timeout}",
        "BRPOP {list} {timeout}",
        "BLMPOP {timeout} 2 missing {list} RIGHT COUNT 2",
        "BLMOVE {list} target LEFT RIGHT {timeout}",
        "BRPOPLPUSH {list} zset {timeout}",
        "BZPOPMIN missing {zset} {timeout}",
        "BZPOPMAX {zset} {timeout}",
        "BZMPOP {timeout} 1 {zset} MAX COUNT 2",
    ]
    cases = [
        *[("list", "zset", timeout) for timeout in (0, -1, "1e30", "soon")],
        ("zset", "list", 1),
        # Redis checks timeouts ten times a second, so each of these takes that long.
        *[("missing", "missing", "0.001")] * (in_transaction or protocol == 2),
    ]
    lines = [
        template.format(list=list_key, zset=zset_key, timeout=timeout)
        for list_key, zset_key, timeout in cases
        for template in templates
    ]
    setup = ["RPUSH list a b c d e f", "ZADD zset 1 a 2 b 3 c 4 d 5.5 e"]
    lines = [*setup, *(["MULTI", *lines, "EXEC"] if in_transaction else lines)]
    with DifferentialHarness(oracle.port, ports) as harness:
        rows = harness.run_commands((ports[1], protocol), list(map(split_command, lines)))
    assert find_first_difference(rows) is None
