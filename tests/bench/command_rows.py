"""The rows of the per-command benchmark, and the reason for each command that has none.

A row is written as commands separated by `;`, in which the names in `TOKENS` stand for arguments.
Rows that only read come first in a family, because the faster system's values grow more.
"""

import hashlib
from dataclasses import dataclass

from tests.bench.payloads import generate_payload, generate_payload_template

_SCRIPT = "redis.call('HINCRBY', KEYS[1], 'n', 1) return redis.call('HGET', KEYS[1], ARGV[1])"
_READ_SCRIPT = "return redis.call('HGET', KEYS[1], ARGV[1])"
_LIBRARY = f"""#!lua name=bench
redis.register_function('write', function(KEYS, ARGV) {_SCRIPT} end)
redis.register_function{{function_name='read', flags={{'no-writes'}},
  callback=function(KEYS, ARGV) {_READ_SCRIPT} end}}"""
TOKENS = {
    # An existing key: any, or the same one throughout a sequence and its `before`.
    "K": "k:__rand_int__",
    "K1": "k:__rand_1st__",
    "OUT": "out:__rand_int__",
    # A key, and a field, member or group, that no other request names.
    "NEW": "new:__rand_1st__:__rand_2nd__:__rand_3rd__",
    "NEW_DEAD": "{new:__rand_1st__:__rand_2nd__:__rand_3rd__}:dead",
    "NEW2": "other:__rand_1st__:__rand_2nd__:__rand_3rd__",
    "M": "m:__rand_2nd__:__rand_3rd__",
    "[M": "[m:__rand_2nd__:__rand_3rd__",
    "SCORE": "10.__rand_2nd__",
    "DESTINATION": "destination:__rand_1st__",
    # An entry of the stream "s", and the ID just before one. No two entries' IDs are consecutive.
    "ENTRY_ID": "__rand_int__-1",
    "PREVIOUS_ID": "__rand_int__-0",
    # A JSON value that differs in every request, and a constant one.
    "V": generate_payload_template().decode(),
    "DOC": generate_payload().decode(),
    "SCRIPT_BODY": _SCRIPT,
    "READ_SCRIPT_BODY": _READ_SCRIPT,
    "SHA": hashlib.sha1(_SCRIPT.encode()).hexdigest(),
    "READ_SHA": hashlib.sha1(_READ_SCRIPT.encode()).hexdigest(),
    "LIBRARY": _LIBRARY,
}
# The default of `Row.expected`: any reply that shows that something was found or changed.
NON_EMPTY = object()


def parse_sequence(text):
    commands = [command.split() for command in text.split(";") if command.strip()]
    return [[TOKENS.get(token, token).encode() for token in command] for command in commands]


@dataclass(frozen=True)
class Row:
    name: str
    sequence: str
    # See `Load` for these two.
    before: str = ""
    reset: str = ""
    # A command whose reply is appended to `sequence` as its last argument.
    last_argument: str = ""
    # The reply to the last command of `sequence`.
    expected: object = NON_EMPTY
    is_in_redis: bool = True


@dataclass(frozen=True)
class Family:
    """Rows that share their data."""

    # Runs for each index below the key count, which is in `__rand_1st__`.
    fill: str
    rows: list[Row]
    # Runs once, after `fill`.
    setup: str = ""
    # Runs on a connection that stays open and discards its messages.
    subscriptions: str = ""
    max_key_count: int = 10**9


def define_rows(*sequences, name=None, **options):
    """Return a row for each sequence. `A|B args` is two sequences, and `A+B` is a subcommand."""
    rows = []
    for sequence in sequences:
        names, _, args = sequence.partition(" ")
        for command in names.replace("+", " ").split("|"):
            rows.append(Row(name or command.rstrip(";"), f"{command} {args}", **options))
    return rows


_STRING_ROWS = [
    *define_rows(
        *("GET|STRLEN|DIGEST|EXISTS|TYPE|TOUCH|DUMP|MEMORY+USAGE K", "GETRANGE|SUBSTR K 5 20"),
        *("MGET K K", "RANDOMKEY|DBSIZE", "SCAN 0", "GETBIT K 1", "BITCOUNT K", "BITPOS K 1"),
        *("BITFIELD_RO K GET u8 8", "SET|GETSET K V", "MSET K V K V", "COPY K OUT REPLACE"),
        *("BITOP OR OUT K K", "SETRANGE K 7 __rand_int__", "APPEND K V"),
        "BITFIELD K OVERFLOW SAT INCRBY u32 8 1",
    ),
    *define_rows("SETBIT NEW 9 1", before="SET NEW DOC", expected=0),
    *define_rows(
        *("DEL|UNLINK|GETDEL NEW", "DELEX NEW IFEQ DOC", "RENAME|RENAMENX NEW NEW2"),
        before="SET NEW DOC",
    ),
    *define_rows("SETNX NEW V", "MSETNX NEW V NEW2 V"),
    *define_rows("RESTORE NEW 0", last_argument="DUMP k:000000000000"),
]
_EXPIRY_ROWS = [
    *define_rows("TTL|PTTL|EXPIRETIME|PEXPIRETIME K"),
    *define_rows("SET K V EX 9000", name="SET with EX"),
    *define_rows(
        *("SETEX|PSETEX K 9000000 V", "GETEX K EX 9000", "MSETEX 1 K V EX 9000"),
        *("EXPIRE|PEXPIRE K 9000000", "EXPIREAT|PEXPIREAT K 9__rand_int__"),
    ),
    *define_rows("PERSIST NEW", before="SET NEW DOC EX 9000"),
]
_COUNTER_ROWS = [
    *define_rows("INCR|DECR|INCREX K", "INCRBY|DECRBY K 3"),
    *define_rows("MULTI; INCR K; INCR K; EXEC", name="MULTI, two INCRs, EXEC"),
    *define_rows("MULTI; INCR K; DISCARD", name="MULTI, INCR, DISCARD"),
    *define_rows("WATCH K; UNWATCH", name="WATCH, UNWATCH"),
    *define_rows("INCRBYFLOAT K 0.5"),
]
_HASH_FILL = "HSET K1 a V b V c V n 1"
_HASH_ROWS = [
    *define_rows(
        *("HGET|HEXISTS|HSTRLEN K a", "HMGET K a b", "HGETALL|HKEYS|HVALS|HLEN|HRANDFIELD K"),
        *("HSCAN K 0", "HMSET K a V", "HINCRBY K n 1", "HINCRBYFLOAT K n 0.5"),
    ),
    *define_rows("HSET K a V", expected=0),
    *define_rows("HDEL K1 M", "HGETDEL K1 FIELDS 1 M", before="HSET K1 M DOC"),
    *define_rows("HSETNX K1 M V"),
]
_FIELD_EXPIRY_ROWS = [
    *define_rows(
        *("HTTL|HPTTL|HEXPIRETIME|HPEXPIRETIME K FIELDS 1 a", "HGETEX K EX 9000 FIELDS 1 a"),
        *("HEXPIRE|HPEXPIRE K 9000000 FIELDS 1 a", "HSETEX K EX 9000 FIELDS 1 a V"),
        *("HEXPIREAT K 9000000000 FIELDS 1 a", "HPEXPIREAT K 9__rand_int__ FIELDS 1 a"),
    ),
    *define_rows("HPERSIST K1 FIELDS 1 M", before="HSETEX K1 EX 9000 FIELDS 1 M DOC"),
]
_LIST_ROWS = [
    *define_rows("LLEN K", "LINDEX K 3", "LRANGE K 0 -1", "LPOS K c", "LSET K 0 V"),
    *define_rows("LREM K1 1 M", before="RPUSH K1 M"),
    *define_rows("LTRIM K1 0 -2", before="RPUSH K1 DOC"),
    *define_rows("LPOP K1", "BLPOP K1 1", "LMPOP 1 K1 LEFT", before="LPUSH K1 DOC"),
    *define_rows(
        *("RPOP K1", "BRPOP K1 1", "BLMPOP 1 1 K1 RIGHT", "RPOPLPUSH K1 DESTINATION"),
        *("BRPOPLPUSH K1 DESTINATION 1", "LMOVE K1 DESTINATION RIGHT LEFT"),
        "BLMOVE K1 DESTINATION RIGHT LEFT 1",
        before="RPUSH K1 DOC",
    ),
    *define_rows("LINSERT K AFTER c V", "LPUSH|RPUSH|LPUSHX|RPUSHX K V"),
]
_SET_ROWS = [
    *define_rows(
        *("SCARD|SMEMBERS|SRANDMEMBER K", "SISMEMBER K a", "SMISMEMBER K a z", "SSCAN K 0"),
        *("SINTER|SUNION K K", "SDIFF K vowels", "SINTERCARD 2 K K"),
        *("SINTERSTORE|SUNIONSTORE OUT K K", "SDIFFSTORE OUT K vowels"),
    ),
    *define_rows("SREM K1 M", "SMOVE K1 DESTINATION M", before="SADD K1 M"),
    *define_rows("SPOP NEW", before="SADD NEW a b c"),
    *define_rows("SADD K1 M"),
]
_SORTED_SET_ROWS = [
    *define_rows(
        *("ZCARD|ZRANDMEMBER K", "ZSCORE|ZRANK|ZREVRANK K c", "ZMSCORE K a b", "ZSCAN K 0"),
        *("ZRANGE|ZREVRANGE K 0 4 WITHSCORES", "ZCOUNT|ZRANGEBYSCORE K 2 5"),
        *("ZREVRANGEBYSCORE K 5 2", "ZLEXCOUNT|ZRANGEBYLEX K [b [e", "ZREVRANGEBYLEX K [e [b"),
        *("ZUNION|ZINTER|ZINTERCARD 2 K K", "ZDIFF 2 K vowels", "ZRANGESTORE OUT K 0 4"),
        *("ZUNIONSTORE|ZINTERSTORE OUT 2 K K", "ZDIFFSTORE OUT 2 K vowels"),
    ),
    *define_rows("ZREM K1 M", "ZREMRANGEBYLEX K1 [M [M", before="ZADD K1 10 M"),
    *define_rows("ZREMRANGEBYSCORE K1 SCORE SCORE", before="ZADD K1 SCORE SCORE"),
    *define_rows(
        *("ZPOPMIN|ZPOPMAX NEW", "BZPOPMIN|BZPOPMAX NEW 1", "ZMPOP 1 NEW MIN"),
        *("BZMPOP 1 1 NEW MIN", "ZREMRANGEBYRANK NEW 1 1"),
        before="ZADD NEW 1 a 2 b 3 c",
    ),
    *define_rows("ZINCRBY K 1 a", "ZADD K1 __rand_int__ M"),
]
_SCRIPT_ROWS = define_rows(
    *("EVAL_RO READ_SCRIPT_BODY 1 K a", "EVALSHA_RO READ_SHA 1 K a", "FCALL_RO read 1 K a"),
    *("EVAL SCRIPT_BODY 1 K a", "EVALSHA SHA 1 K a", "FCALL write 1 K a"),
    *("SCRIPT+LOAD SCRIPT_BODY", "SCRIPT+EXISTS SHA", "FUNCTION+LIST|FUNCTION+STATS"),
)
_DELIVER_ALL = "XGROUP CREATE s g 0; XREADGROUP GROUP g c STREAMS s >"
_RESET_PENDING = f"XGROUP DESTROY s g; {_DELIVER_ALL}"
_ONE_STREAM_ROWS = [
    *define_rows(
        *(
            "XLEN|XINFO+STREAM|XINFO+GROUPS s",
            "XINFO+CONSUMERS s g",
            "XRANGE s ENTRY_ID + COUNT 10",
        ),
        *("XREVRANGE s ENTRY_ID - COUNT 10", "XREAD COUNT 10 STREAMS s PREVIOUS_ID"),
    ),
    *define_rows("XPENDING s g", name="XPENDING summary"),
    *define_rows("XPENDING s g ENTRY_ID + 10", name="XPENDING range"),
    *define_rows("XREADGROUP GROUP g c STREAMS s >", name="XREADGROUP empty", expected=None),
    *define_rows("XEXTEND s g c 1 ENTRY_ID", expected=[None, []], is_in_redis=False),
    *define_rows("XACK s g ENTRY_ID", "XNACK s g FAIL IDS 1 ENTRY_ID", reset=_RESET_PENDING),
    *define_rows(
        *("XDEL s ENTRY_ID", "XDELEX s IDS 1 ENTRY_ID", "XACKDEL s g IDS 1 ENTRY_ID"),
        reset=f"COPY original s REPLACE; {_DELIVER_ALL}",
    ),
    *define_rows("XREADGROUP GROUP g c COUNT 1 STREAMS s PREVIOUS_ID", name="XREADGROUP history"),
    *define_rows("XCLAIM s g c2 0 ENTRY_ID", "XAUTOCLAIM s g c2 0 ENTRY_ID COUNT 1"),
    *define_rows("XIDMPRECORD s producer M ENTRY_ID", "XGROUP+SETID s g ENTRY_ID"),
]
_CREATE_GROUP = "XGROUP CREATE K1 M 0"
_STREAMS_ROWS = [
    *define_rows("XADD K * data V", name="XADD to many streams"),
    *define_rows("XCFGSET K IDMP-DURATION 200", "XGROUP+CREATE K1 M $"),
    *define_rows("XGROUP+DESTROY K1 M", "XGROUP+CREATECONSUMER K1 M c", before=_CREATE_GROUP),
    *define_rows(
        "XGROUP+DELCONSUMER K1 M c",
        before=f"{_CREATE_GROUP}; XREADGROUP GROUP M c COUNT 1 STREAMS K1 >",
    ),
    *define_rows(
        *("XTRIM NEW MAXLEN 1", "XSETID NEW 9-0"),
        before="XADD NEW 1-1 data DOC; XADD NEW 2-1 data DOC",
    ),
]
_QUEUE_ROWS = [
    *define_rows("XREADGROUP GROUP g c COUNT 1 STREAMS jobs >", before="XADD jobs * data DOC"),
    *define_rows("XADD s * data V"),
    *define_rows("XADD s IDMP producer M * data V", name="XADD with IDMP"),
]
_DELIVER_NEW = (
    "XGROUP CREATE NEW g 0 MKSTREAM; XADD NEW 1-1 data DOC; XREADGROUP GROUP g c STREAMS NEW >"
)
_POLICY_ROWS = [
    *define_rows(
        *("XPOLICY+GET K GROUP g", "XPOLICY+LIST", "XINFO+LOCKS K g", "XSCHEDULED|XRECUR+LIST K"),
        *("XSCHEDULE K DELAY 9000000 data V", "XRECUR+SET K1 M EVERY 3600000 FIELDS data V"),
        is_in_redis=False,
    ),
    *define_rows(
        "XRECUR+DEL K1 M",
        before="XRECUR SET K1 M EVERY 3600000 FIELDS data DOC",
        is_in_redis=False,
    ),
    *define_rows(
        "XREDRIVE NEW_DEAD NEW g",
        before=f"{_DELIVER_NEW}; XNACK NEW g FATAL IDS 1 1-1",
        is_in_redis=False,
    ),
    *define_rows(
        "XCOMMIT NEW g c 1 1-1 APPEND out 1 data DOC", before=_DELIVER_NEW, is_in_redis=False
    ),
    *define_rows(
        "XPOLICY SET NEW MAXLEN 10; XPOLICY DEL NEW", name="XPOLICY SET, DEL", is_in_redis=False
    ),
]
_PUBSUB_ROWS = [
    *define_rows("PUBLISH news V", name="PUBLISH to a subscriber"),
    *define_rows(
        *("PUBSUB+NUMSUB|PUBSUB+SHARDNUMSUB news", "PUBSUB+CHANNELS|PUBSUB+SHARDCHANNELS"),
        *("PUBSUB+NUMPAT", "SPUBLISH news V"),
    ),
    *define_rows("SUBSCRIBE K1; UNSUBSCRIBE K1", name="SUBSCRIBE, UNSUBSCRIBE"),
    *define_rows("PSUBSCRIBE K1; PUNSUBSCRIBE K1", name="PSUBSCRIBE, PUNSUBSCRIBE"),
    *define_rows("SSUBSCRIBE K1; SUNSUBSCRIBE K1", name="SSUBSCRIBE, SUNSUBSCRIBE"),
]
_CONNECTION_ROWS = [
    *define_rows("PUBLISH K V", expected=0),
    *define_rows(
        *("PING|TIME|ROLE|INFO|RESET|CLIENT+ID", "ECHO V", "SELECT 0", "HELLO 2"),
        *("CLIENT+SETNAME worker", "CLIENT+SETINFO LIB-NAME bench"),
    ),
]

FAMILIES = {
    "stream": Family(
        "XADD s __rand_1st__-1 data V", _ONE_STREAM_ROWS, setup=f"COPY s original; {_DELIVER_ALL}"
    ),
    "streams": Family("XADD K1 * data V", _STREAMS_ROWS),
    "queue": Family("", _QUEUE_ROWS, setup="XGROUP CREATE jobs g 0 MKSTREAM"),
    "policy": Family(
        "XPOLICY SET k:* GROUP g ORDERBY customer; XGROUP CREATE K1 g 0 MKSTREAM; "
        "XADD K1 * customer M data V; XREADGROUP GROUP g c STREAMS K1 >; "
        "XSCHEDULE K1 DELAY 9000000 data V; XRECUR SET K1 hourly EVERY 3600000 FIELDS data V",
        _POLICY_ROWS,
        setup="XPOLICY SET new:* GROUP g MAXDELIVERIES 1 DEADLETTERSUFFIX :dead",
        max_key_count=10_000,
    ),
    "string": Family("SET K1 V", _STRING_ROWS),
    "expiry": Family("SET K1 V EX 9000", _EXPIRY_ROWS),
    "counter": Family("SET K1 1000000000", _COUNTER_ROWS),
    # KEYS visits every key.
    "few-keys": Family("SET K1 V", define_rows("KEYS K"), max_key_count=100),
    "hash": Family(_HASH_FILL, _HASH_ROWS),
    "field-expiry": Family("HSETEX K1 EX 9000 FIELDS 2 a V b V", _FIELD_EXPIRY_ROWS),
    "list": Family("RPUSH K1 a b c d e f g h V V", _LIST_ROWS),
    "set": Family("SADD K1 a b c d e", _SET_ROWS, setup="SADD vowels a e i"),
    "sorted-set": Family(
        "ZADD K1 1 a 2 b 3 c 4 d 5 e 6 f 7 g 8 h 9 i",
        _SORTED_SET_ROWS,
        setup="ZADD vowels 1 a 5 e 9 i",
    ),
    "scripting": Family(
        _HASH_FILL,
        _SCRIPT_ROWS,
        setup="FUNCTION LOAD REPLACE LIBRARY; SCRIPT LOAD SCRIPT_BODY; "
        "SCRIPT LOAD READ_SCRIPT_BODY",
    ),
    "pubsub": Family(
        "", _PUBSUB_ROWS, subscriptions="SUBSCRIBE news; SSUBSCRIBE news; PSUBSCRIBE alerts:*"
    ),
    "connection": Family("", _CONNECTION_ROWS),
}
# The commands that workers and job frameworks depend on most, which run in under two minutes.
SHORT_SET = (
    *("XACK", "XCLAIM", "XREADGROUP empty", "SET with EX", "GET", "PUBLISH", "XINFO GROUPS"),
    *("XLEN", "XPENDING summary", "XADD to many streams", "XADD with IDMP"),
)
# For each reason to have no row, the names in the command table, or globs of them.
REASONS_FOR_NO_ROW = {
    "It returns constant text.": "*|help",
    "It deletes all data, so only its first call would do any work.": (
        "flushdb flushall script|flush function|flush"
    ),
    "Its argument is a handle from an earlier reply, which the tool cannot send.": "xunschedule",
    "It ends the connection, or changes which replies the connection gets.": (
        "quit monitor client|reply client|tracking client|caching"
    ),
    "It needs another client that is blocked, or that it disconnects.": (
        "script|kill function|kill client|kill client|unblock"
    ),
    "Tidelog has no unreplicated write for it to wait for.": "wait waitaof",
    "Only `tidelog import` sends it.": "ximport|*",
    "Redis accepts it only in cluster mode.": "cluster|* asking readonly readwrite",
    "It hashes a password, once for each connection.": "auth",
    "It is for administration or diagnosis, and no application sends it for each request.": (
        "acl|* command command|* config|get slowlog|* latency|* function|load function|delete "
        "function|dump function|restore client|getname client|info client|list client|getredir "
        "client|trackinginfo client|no-evict client|no-touch"
    ),
}
