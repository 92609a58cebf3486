"""Random hash and set commands get the same replies from a cluster as from Redis."""

import random

import pytest

from tests.compat.differential import DifferentialHarness, find_first_difference
from tests.compat.family_differential import assert_replies_match, expand_template
from tests.support.redis_command_generator import encode_args
from tests.support.reply_normalization import TIME_BUCKET_MS
from tests.support.resp_client import split_command
from tidelog_node.format_constants import MAX_INLINE_MAP_COUNT

FIELD_LISTS = ["FIELDS 1 field", "FIELDS 2 field field", "FIELDS 3 field field field"]
EXPIRY = "[PX ms] [EXAT past]"
HASH_TEMPLATES = [
    "HSET|HMSET key field text [field text]",
    "HSET key field integer|float",
    "HSETNX key field text",
    "HDEL|HMGET key field [field]",
    "HGET|HEXISTS|HSTRLEN key field",
    "HLEN|HGETALL|HKEYS|HVALS|TYPE key",
    "HINCRBY key field integer",
    "HINCRBYFLOAT key field float|integer",
    "SET string 1",
]
EXPIRY_TEMPLATES = [
    f"HSETEX key [FNX|FXX] {EXPIRY} [KEEPTTL] FIELDS 2 field text field text [FNX]",
    "HSETEX key EX seconds FIELDS 1 field text",
    *(
        template.replace("FIELDS", fields)
        for fields in FIELD_LISTS
        for template in [
            "HPEXPIRE key ms [NX|XX] FIELDS [XX]",
            "HEXPIRE key seconds FIELDS",
            "HPEXPIREAT|HEXPIREAT key future|past [NX|XX|GT|LT] FIELDS",
            "HTTL|HPTTL|HEXPIRETIME|HPEXPIRETIME|HPERSIST|HGETDEL key FIELDS",
            f"HGETEX key {EXPIRY} [PERSIST] FIELDS",
        ]
    ),
]
SET_TEMPLATES = [
    "SADD|SADD|SREM|SMISMEMBER key member [member] [member]",
    "SADD key integer [integer]",
    "SISMEMBER key member",
    "SCARD|SMEMBERS|TYPE key",
    "SMOVE key key member",
    "SINTER|SUNION|SDIFF key [key] [key]",
    "SINTERCARD 1|2|2|3 key key [LIMIT 0|1|2|-1]",
    "SET string 1",
]
STORE_TEMPLATES = ["SINTERSTORE|SUNIONSTORE|SDIFFSTORE key key [key] [key]"]
# Their replies are comparable only for small values.
SMALL_HASH_TEMPLATES = [
    "HSCAN key 0|7 [MATCH a*|?] [COUNT 0|5] [NOVALUES]",
    "DEL|EXISTS key",
]
SMALL_SET_TEMPLATES = [
    "SSCAN key 0|7 [MATCH a*|?] [COUNT 0|5] [NOVALUES]",
    "DEL|EXISTS key",
]
VALUES = {
    "key": [*["a", "b", "c"] * 6, "string"],
    "field": ["a", "ab", "b", "c", "", "1"],
    "member": ["a", "ab", "", "1", "-1", "01", "-0", 2**63],
    "text": ["", "abc", "\xff\x00", "1"],
    "integer": [0, 1, -1, 5, 300, 2**63 - 1, -(2**63)],
    "float": ["0.1", "-0.3", "1.5e3", "1e30", "inf", "nan", " 1"],
    "ms": [TIME_BUCKET_MS, 2 * TIME_BUCKET_MS, 0, 2**46],
    "seconds": [TIME_BUCKET_MS // 1000],
    "future": [5 * 10**12, 6 * 10**12, 6 * 10**10],
    "past": [0, 1, -1],
}
LARGE_VALUES = VALUES | {
    "field": [*range(0, 600, 100), "f" * 200, "f" * 201, "f" * 5000],
    "member": [*range(0, 600, 100), "m" * 200, "m" * 201, "m" * 5000],
    "text": ["abc", "v" * 1024, "v" * 1025, "w" * 9000],
}


@pytest.mark.parametrize(
    "templates", [HASH_TEMPLATES + SMALL_HASH_TEMPLATES, SET_TEMPLATES + SMALL_SET_TEMPLATES]
)
def test_small_values_match_redis_in_order(oracle, ports, templates):
    assert_replies_match(oracle.port, ports, templates, VALUES, seed=0, command_count=1200)


@pytest.mark.parametrize("protocol", [2, 3])
def test_random_commands_match_redis_where_they_have_one_result(oracle, ports, protocol):
    lines = ["HSET hash f v", "SET string 1"]
    for key in ["hash", "set", "string", "missing"]:
        for count in ["", 0, 1, 5, -3, -2500, "x", "1 x", 2**63 - 1, -(2**63)]:
            lines += ["SADD set m", f"SRANDMEMBER {key} {count}", f"SPOP {key} {count}"]
            lines += [f"HRANDFIELD {key} {count}", f"HRANDFIELD {key} {count} WITHVALUES"]
    with DifferentialHarness(oracle.port, ports) as harness:
        rows = harness.run_commands((ports[0], protocol), list(map(split_command, lines)))
    assert find_first_difference(rows) is None


def generate_bulk_command(generator, is_hash):
    """Add or remove enough elements to change the encoding."""
    key = generator.choice("abc")
    members = generator.sample(range(MAX_INLINE_MAP_COUNT + 100), MAX_INLINE_MAP_COUNT + 50)
    if generator.random() < 0.5:
        return encode_args(["HDEL" if is_hash else "SREM", key, *members])
    if is_hash:
        return encode_args(["HSET", key, *(item for field in members for item in (field, "v"))])
    return encode_args(["SADD", key, *members])


def sort_elements(args, reply):
    if isinstance(reply, list) and args[0] == b"HGETALL":
        return sorted(zip(reply[::2], reply[1::2], strict=True))
    is_unordered = isinstance(reply, list) and args[0] in (b"HKEYS", b"HVALS", b"SMEMBERS")
    return sorted(reply) if is_unordered else reply


@pytest.mark.parametrize(
    ("is_hash", "is_large", "round_count"),
    [(True, False, 60), (True, True, 12), (False, True, 12)],
)
def test_values_match_redis_in_any_order(oracle, ports, is_hash, is_large, round_count):
    """Redis orders neither large values nor the fields of a hash with expiry times by insertion."""
    generator = random.Random(0)
    templates = (
        HASH_TEMPLATES * 2 + EXPIRY_TEMPLATES if is_hash else SET_TEMPLATES + STORE_TEMPLATES
    )
    with DifferentialHarness(oracle.port, ports) as harness:
        for _ in range(round_count):
            commands = [generate_bulk_command(generator, is_hash)] if is_large else []
            commands += [
                expand_template(template, LARGE_VALUES if is_large else VALUES, generator)
                for template in generator.choices(templates, k=30)
            ]
            route = (generator.choice(ports), generator.choice([2, 3]))
            rows = [
                (args, sort_elements(args, expected), sort_elements(args, actual))
                for args, expected, actual in harness.run_commands(route, commands)
            ]
            assert find_first_difference(rows) is None
