"""Random string and bit commands get the same replies from a cluster as from Redis."""

import pytest

from tests.compat.family_differential import assert_replies_match
from tests.support.reply_normalization import TIME_BUCKET_MS

EXPIRY = "[PX ttl] [PXAT past]"
STRING_TEMPLATES = [
    f"SET key text [NX|XX] [IFEQ|IFNE text] [GET] {EXPIRY} [KEEPTTL]",
    "SET key text [IFDEQ|IFDNE digest]",
    "DELEX key [IFEQ|IFNE text] [IFDEQ|IFDNE digest]",
    "GETSET|APPEND|SETNX key text",
    "GET|STRLEN|DIGEST|PTTL|GETDEL key",
    f"GETEX key {EXPIRY} [PERSIST]",
    "MSET|MSETNX key text [key text]",
    f"MSETEX 1|2 key text [key text] [NX|XX] {EXPIRY} [KEEPTTL]",
    "PSETEX key ttl text",
    "GETRANGE|SUBSTR key index index",
    "SETRANGE key index text",
    "COPY key key [DB 0|16] [REPLACE]",
    "RENAMENX|TOUCH key key",
    "RESTORE key 0|-1 text [REPLACE] [ABSTTL] [IDLETIME 1]",
    "XADD stream 1-1 f v",
]
BIT_TEMPLATES = [
    "SET|APPEND key text",
    "GET|DEL key",
    "SETBIT key offset 0|1",
    "GETBIT key offset",
    "BITCOUNT key [index index [BIT|BYTE]]",
    "BITPOS key 0|1 [index [index [BIT|BYTE]]]",
    "BITOP AND|OR|XOR|NOT|DIFF|DIFF1|ANDOR|ONE key key [key] [key]",
    "BITFIELD key [OVERFLOW WRAP|SAT|FAIL] SET|INCRBY type offset operand [GET type offset] "
    "[OVERFLOW WRAP|SAT|FAIL INCRBY type offset integer]",
    "BITFIELD_RO key [GET type offset]",
    "XADD stream 1-1 f v",
]
COUNTER_TEMPLATES = [
    "SET key integer|float",
    "GET|DEL|PTTL|INCR|DECR key",
    "INCRBY|DECRBY key integer",
    "INCRBYFLOAT key float|integer",
    f"INCREX key [BYINT integer] [SATURATE] [LBOUND integer] [UBOUND integer] {EXPIRY} [ENX]",
    "INCREX key BYFLOAT float [SATURATE] [LBOUND float] [UBOUND float] [PERSIST]",
]
VALUES = {
    "key": [*["a", "b", "c"] * 5, "stream"],
    "text": ["", "abc", "abc", "\xff\xff", "\x00", "\xff" * 1024, "long text\x00" * 300],
    "digest": ["78af5f94892f3950", "78AF5F94892F3950", "0" * 16, "short"],
    "ttl": [TIME_BUCKET_MS, 2 * TIME_BUCKET_MS, 0],
    "past": [1, -1],
    "index": [0, 0, 1, 2, 9, -1, -1, -2, -20, 1023, 1024, 2047, 5000, -5000, 300_000],
    "offset": [0, 1, 7, 8, 13, 8185, 8191, 8192, 20_000, 2_100_000, -1, 2**32, "#1", "#130"],
    "type": ["u1", "u8", "i8", "i5", "u31", "u63", "i64", "i1", "u64"],
    "integer": [0, 1, -1, 5, 127, 128, -129, 300, 2**62, 2**63 - 1, -(2**63)],
    # Redis saturates SET of a number near -2**63 to the maximum, as its own check overflows.
    "operand": [0, 1, -1, 127, 128, -129, 2**63 - 1, -(2**62)],
    "float": [
        *["0.1", "-0.3", "1.5e3", "3.", ".25", "1e-18", "1e30", "0x1.8p1", "123456789.123456789"],
        *["inf", "-inf", "nan", "1e5000", "1e-4940", " 1", "1e", ""],
    ],
}


@pytest.mark.parametrize("templates", [STRING_TEMPLATES, BIT_TEMPLATES, COUNTER_TEMPLATES])
def test_replies_match_redis(oracle, ports, templates):
    assert_replies_match(oracle.port, ports, templates, VALUES, seed=0, command_count=3000)
