"""Generates random valid and invalid commands whose replies do not depend on the clock.

Entry IDs are far in the future, so `*` always increments the stream's last ID. Durations are
multiples of `TIME_BUCKET_MS`, so a threshold is always far from the current time.
"""

import re

from redis.lock import Lock

from tests.support.redis_argument_generator import FUTURE_MS, RedisArgumentGenerator
from tests.support.reply_normalization import TIME_BUCKET_MS

LAST_ID = f"{2**64 - 1}-{2**64 - 1}"
POLICIES = ["KEEPREF", "DELREF", "ACKED"]
LOCK_SCRIPTS = [Lock.LUA_RELEASE_SCRIPT, Lock.LUA_EXTEND_SCRIPT, Lock.LUA_REACQUIRE_SCRIPT]
APPEND_SCRIPT = "return {redis.pcall('append', KEYS[1], ARGV[1]), redis.pcall('get', KEYS[1])}"
GLOBS = ["*", "s*", "?", "s[12]", "[^s]*", "*[a-z]", "s\\1", "[", "*1*", "s[2-1]", "??*"]
FUZZ_ARGUMENTS = [
    *["", "x", "0", "-1", "1", "2", "007", "+1", " 1", "1.5", "-", "+", "$", ">", "*", "="],
    *["0-0", "0-1", "1-", "-1-1", "1-1-1", "(", "(-", "(0-0", "1-*", "*-1", "a\r\nb", "\xff\x00"],
    *[2**63 - 1, 2**63, -(2**63), 2**64, LAST_ID, f"({LAST_ID}"],
    *["COUNT", "STREAMS", "GROUP", "NOACK", "MAXLEN", "MINID", "LIMIT", "IDS", "FORCE", "IDLE"],
    *["JUSTID", "FULL", "MKSTREAM", "ENTRIESREAD", "NX", "XX", "GET", "ACKED", "s1", "g1"],
]
# The options that a duration follows, and the index of the duration in commands that take one.
DURATION_OPTIONS = {b"EX", b"PX", b"IDLE", b"CLAIM"}
DURATION_POSITIONS = {b"EXPIRE": 2, b"PEXPIRE": 2, b"SETEX": 2, b"XCLAIM": 4, b"XAUTOCLAIM": 4}


class ApproximateTrimCommand(list):
    """A command whose integer reply may differ, because `~` trims at other points than in Redis."""


def encode_args(parts):
    args = []
    for part in parts:
        if isinstance(part, list | tuple):
            args += encode_args(part)
        else:
            args.append(part if isinstance(part, bytes) else str(part).encode("latin-1"))
    return args


def depends_on_clock(args):
    """Return True if a mutated command is timing-dependent, as with a short duration or BLOCK."""
    name = args[0].upper()
    if name in (b"XADD", b"XSETID") and LAST_ID.encode() in args:
        # IDMP on a stream at the maximum ID leaves an empty producer in Redis until its next
        # cleanup.
        return True
    for position, argument in enumerate(args[1:], 1):
        if not argument.isdigit():
            continue
        option = args[position - 1].upper()
        if option == b"BLOCK" and argument != b"1":
            return True
        is_duration = option in DURATION_OPTIONS or DURATION_POSITIONS.get(name) == position
        if is_duration and 0 < int(argument) < TIME_BUCKET_MS // 1000:
            return True
    return False


class RedisCommandGenerator(RedisArgumentGenerator):
    """A seeded source of commands, which adapts to the replies that it observes."""

    def __init__(self, seed):
        super().__init__(seed)
        self.needs_repair = False
        # Weights vary by seed, so that some seeds build long streams and pending lists.
        self.command_factories = list(WEIGHTS)
        self.weights = [weight * self.choose(0.2, 1, 1, 3) for weight in WEIGHTS.values()]
        self.mutation_probability = self.choose(0.05, 0.15, 0.5)
        self.stream_keys = ["s1", "s2", "s" * 600, ""][: self.choose(1, 1, 2, 2, 4)]

    def generate_round(self):
        """Return the commands of one pipeline."""
        if self.needs_repair and self.draw_bool(0.3):
            return self.generate_repair_commands()
        commands = [
            args for _ in range(self.choose(1, 1, 1, 2, 6)) for args in self.generate_commands()
        ]
        if self.draw_bool(0.1):
            # A command rejected while queueing aborts the transaction but leaves it open.
            return [[b"MULTI"], *commands, [self.choose(*[b"EXEC"] * 9, b"DISCARD")]]
        return commands

    def observe_reply(self, args, reply):
        """Record IDs from the oracle's reply, so that most commands refer to existing entries."""
        name = args[0]
        ids = re.findall(r"\b4\d{12}-\d+", str(reply))
        if name == b"XADD" and ids:
            self.appended_ids[args[1]] = [*self.appended_ids.get(args[1], []), *ids][-25:]
        elif name == b"XREADGROUP":
            self.delivered_ids = [*self.delivered_ids, *ids][-12:]
        if name[:1] == b"X" and str(reply).startswith(("-NOGROUP", "-WRONGTYPE")):
            self.needs_repair = True

    def generate_repair_commands(self):
        self.needs_repair = False
        key = self.choose(*self.stream_keys)
        groups = [["XGROUP", "CREATE", key, group, 0, "MKSTREAM"] for group in ("g1", "g2")]
        return [encode_args(command) for command in [["GETDEL", key], *groups]]

    def generate_commands(self):
        [factory] = self.random.choices(self.command_factories, self.weights)
        self.current_key = self.choose_key()
        args = encode_args(factory(self))
        if b"~" in args:
            commands = [
                ApproximateTrimCommand(args),
                ApproximateTrimCommand([b"XTRIM", args[1], *self.exact_trim]),
            ]
        else:
            commands = [
                self.mutate_command(args) if self.draw_bool(self.mutation_probability) else args
            ]
        first = commands[0]
        if first[0].upper() == b"XADD" and b"*" in first[2:]:
            commands.insert(0, encode_args(["XADD", first[1], f"{FUTURE_MS}-0", "first", "entry"]))
        return commands

    def mutate_command(self, original):
        args = list(original)
        # Cursors are implementation-specific, and only the oracle can run a mutated Lua script.
        if args[0] in (b"SCAN", b"SCRIPT", b"EVAL"):
            return args[:1]
        for _ in range(self.choose(1, 1, 2)):
            index = self.random.randint(1, len(args))
            fuzz_args = encode_args([self.choose(*FUZZ_ARGUMENTS)])
            args = self.choose(
                args[:index],
                args[:index] + args[index + 1 :],
                args[:index] + fuzz_args + args[index:],
                args[:index] + fuzz_args + args[index + 1 :],
                args[:index] + fuzz_args + args[index + 1 :],
                args[:index] + args[index : index + 2] + args[index:],
                [argument.lower() if argument.isalpha() else argument for argument in args],
            )
        return original if depends_on_clock(args) else args

    def generate_id_block(self):
        ids = self.generate_list(self.choose_entry_id)
        return ["IDS", len(ids), ids]

    def choose_reference_policy(self):
        return self.choose_optional(0.5, self.choose(*POLICIES))

    def generate_trim_options(self):
        strategy, threshold = self.choose(
            ("MAXLEN", self.choose_max_length()), ("MINID", self.choose_entry_id())
        )
        policy = self.choose_reference_policy()
        self.exact_trim = encode_args([strategy, threshold, policy])
        if self.draw_bool(0.2):
            return [
                strategy,
                "~",
                threshold,
                self.choose_optional(0.4, "LIMIT", self.choose_count()),
                policy,
            ]
        return self.shuffle_options([strategy, self.choose_optional(0.3, "="), threshold], policy)

    def generate_xadd(self):
        fields = self.generate_list(
            lambda: [self.choose("f", "g", "f", ""), self.choose_value()], 3
        )
        if self.draw_bool(0.15):
            producer = self.choose("p1", "p2")
            idmp = self.choose(["IDMP", producer, self.choose_count()], ["IDMPAUTO", producer])
            return ["XADD", self.current_key, idmp, "*", fields]
        if self.draw_bool(0.1):
            trimming = self.generate_trim_options()
            # The exact trim that follows `~` assumes that the append succeeded, so use `*`.
            return [
                "XADD",
                self.current_key,
                trimming,
                "*" if "~" in trimming else self.choose_new_id(),
                fields,
            ]
        return [
            "XADD",
            self.current_key,
            self.choose_optional(0.1, "NOMKSTREAM"),
            self.choose_new_id(),
            fields,
        ]

    def generate_xtrim(self):
        return ["XTRIM", self.current_key, self.generate_trim_options()]

    def generate_xdel(self):
        return self.choose(
            ["XDEL", self.current_key, self.generate_list(self.choose_entry_id)],
            [
                "XDELEX",
                self.current_key,
                self.shuffle_options(self.choose_reference_policy(), self.generate_id_block()),
            ],
            [
                "XACKDEL",
                self.current_key,
                self.choose_group(),
                self.shuffle_options(self.choose_reference_policy(), self.generate_id_block()),
            ],
        )

    def generate_xrange(self):
        start, end, count = (
            self.choose_range_bound("-"),
            self.choose_range_bound("+"),
            self.choose_optional(0.6, "COUNT", self.choose_count()),
        )
        return self.choose(
            ["XRANGE", self.current_key, start, end, count],
            ["XREVRANGE", self.current_key, end, start, count],
            ["XLEN", self.current_key],
        )

    def generate_xsetid(self):
        added = self.choose_optional(0.4, "ENTRIESADDED", self.choose(0, 5, 50, 500))
        deleted = self.choose_optional(
            0.4, "MAXDELETEDID", self.choose("0-0", self.choose_known_id())
        )
        last = self.choose(self.choose_known_id(), f"{FUTURE_MS + self.max_id_offset_ms + 1}-0")
        return ["XSETID", self.current_key, last, self.shuffle_options(added, deleted)]

    def generate_idempotence_command(self):
        size = self.choose_optional(0.7, "IDMP-MAXSIZE", self.choose(1, 2, 5, 100, 0))
        duration = self.choose_optional(0.4, "IDMP-DURATION", self.choose(100, 500, 0))
        return self.choose(
            ["XCFGSET", self.current_key, self.shuffle_options(size, duration)],
            [
                "XIDMPRECORD",
                self.current_key,
                self.choose("p1", "p2"),
                self.choose_count(),
                self.choose_known_id(),
            ],
        )

    def generate_read_options(self):
        return [
            self.choose_optional(0.7, "COUNT", self.choose_count()),
            self.choose_optional(0.05, "BLOCK", 1),
        ]

    def choose_read_keys(self):
        return [self.current_key, *self.choose_optional(0.25, self.choose_key())]

    def generate_xread(self):
        keys = self.choose_read_keys()
        ids = [
            self.choose("$", "+", "0", self.choose_entry_id(), self.choose_entry_id()) for _ in keys
        ]
        return ["XREAD", self.shuffle_options(*self.generate_read_options()), "STREAMS", keys, ids]

    def generate_xreadgroup(self):
        keys = self.choose_read_keys()
        ids = [self.choose(">", ">", ">", ">", "0", self.choose_entry_id()) for _ in keys]
        options = self.shuffle_options(
            ["GROUP", self.choose_group(), self.choose_consumer()],
            *self.generate_read_options(),
            self.choose_optional(0.1, "NOACK"),
            self.choose_optional(0.25, "CLAIM", self.choose_min_idle_ms()),
        )
        return ["XREADGROUP", options, "STREAMS", keys, ids]

    def generate_xgroup(self):
        target = [self.current_key, self.choose_group()]
        position = self.choose("0", "0", "$", self.choose_entry_id())
        read = self.choose_optional(0.25, "ENTRIESREAD", self.choose(-1, 0, 3, 1000))
        create = [
            "CREATE",
            target,
            position,
            self.shuffle_options(self.choose_optional(0.5, "MKSTREAM"), read),
        ]
        return [
            "XGROUP",
            self.choose(
                *[create] * 6,
                *[["SETID", target, position, read]] * 2,
                ["DESTROY", target],
                ["CREATECONSUMER", target, self.choose_consumer()],
                ["DELCONSUMER", target, self.choose_consumer()],
            ),
        ]

    def generate_xack(self):
        return [
            "XACK",
            self.current_key,
            self.choose_group(),
            self.generate_list(self.choose_entry_id),
        ]

    def generate_xnack(self):
        options = self.shuffle_options(
            self.generate_id_block(),
            self.choose_optional(0.2, "RETRYCOUNT", self.choose_count()),
            self.choose_optional(0.3, "FORCE"),
        )
        return [
            "XNACK",
            self.current_key,
            self.choose_group(),
            self.choose("SILENT", "FAIL", "FATAL"),
            options,
        ]

    def generate_xpending(self):
        idle = self.choose_optional(0.3, "IDLE", self.choose_min_idle_ms())
        page = [
            idle,
            self.choose_range_bound("-"),
            self.choose_range_bound("+"),
            self.choose_count(),
        ]
        details = self.choose_optional(0.7, page, self.choose_optional(0.4, self.choose_consumer()))
        return ["XPENDING", self.current_key, self.choose_group(), details]

    def generate_xclaim(self):
        options = self.shuffle_options(
            self.choose_optional(
                0.3,
                self.choose(
                    ["IDLE", 10 * TIME_BUCKET_MS], ["TIME", 10 * TIME_BUCKET_MS], ["IDLE", -1]
                ),
            ),
            self.choose_optional(0.2, "RETRYCOUNT", self.choose_count()),
            self.choose_optional(0.3, "FORCE"),
            self.choose_optional(0.3, "JUSTID"),
            self.choose_optional(0.1, "LASTID", self.choose_entry_id()),
        )
        claim_args = [
            self.current_key,
            self.choose_group(),
            self.choose_consumer(),
            self.choose_min_idle_ms(),
        ]
        return ["XCLAIM", claim_args, self.generate_list(self.choose_entry_id), options]

    def generate_xautoclaim(self):
        options = self.shuffle_options(
            self.choose_optional(0.7, "COUNT", self.choose_count()),
            self.choose_optional(0.3, "JUSTID"),
        )
        claim_args = [
            self.current_key,
            self.choose_group(),
            self.choose_consumer(),
            self.choose_min_idle_ms(),
        ]
        return ["XAUTOCLAIM", claim_args, self.choose_range_bound("0"), options]

    def generate_xinfo(self):
        return self.choose(
            ["XINFO", "STREAM", self.current_key],
            [
                "XINFO",
                "STREAM",
                self.current_key,
                "FULL",
                self.choose_optional(0.6, "COUNT", self.choose_count()),
            ],
            ["XINFO", "GROUPS", self.current_key],
            ["XINFO", "CONSUMERS", self.current_key, self.choose_group()],
        )

    def generate_delete_command(self):
        return self.choose(
            [self.choose("DEL", "UNLINK"), self.generate_list(self.choose_any_key, 2)],
            ["RENAME", self.choose_any_key(), self.choose_any_key()],
            ["RENAME", self.current_key, self.choose_key()],
            [
                self.choose("FLUSHDB", "FLUSHALL"),
                self.choose_optional(0.5, self.choose("SYNC", "ASYNC")),
            ],
        )

    def generate_lookup_command(self):
        match = self.choose_optional(0.5, "MATCH", self.choose(*GLOBS))
        kind = self.choose_optional(0.4, "TYPE", self.choose("stream", "STRING", "hash"))
        return self.choose(
            ["EXISTS", self.generate_list(self.choose_any_key)],
            [
                self.choose("TYPE", "TTL", "PTTL", "EXPIRETIME", "PEXPIRETIME"),
                self.choose_any_key(),
            ],
            [self.choose("TTL", "PTTL", "PERSIST"), self.choose_any_key()],
            ["KEYS", self.choose(*GLOBS)],
            ["SCAN", 0, self.shuffle_options(match, kind, ["COUNT", 1000])],
            ["DBSIZE"],
            [
                "MEMORY",
                "USAGE",
                self.choose_any_key(),
                self.choose_optional(0.3, "SAMPLES", self.choose_count()),
            ],
        )

    def choose_ttl_ms(self):
        """TTLs rarely repeat. With equal TTLs, GT and LT would depend on timing."""
        return self.choose(*[self.random.randint(1, 9999) * TIME_BUCKET_MS] * 12, 0, -1)

    def generate_expire_command(self):
        conditions = self.choose_optional(
            0.5, self.generate_list(lambda: self.choose("NX", "XX", "GT", "LT"), 2)
        )
        name, time = self.choose(
            ("EXPIRE", self.choose_ttl_ms() // 1000),
            ("PEXPIRE", self.choose_ttl_ms()),
            ("EXPIREAT", (FUTURE_MS + self.choose_ttl_ms()) // 1000),
            ("PEXPIREAT", self.choose(FUTURE_MS, FUTURE_MS, FUTURE_MS + TIME_BUCKET_MS, 1)),
        )
        return [name, self.choose_any_key(), time, conditions]

    def generate_string_command(self):
        key = self.choose_string_key()
        value = self.choose(self.choose_value(), "a", "a", 2**63 - 2)
        expiry_option = self.choose(
            ["EX", self.choose_ttl_ms() // 1000],
            ["PX", self.choose_ttl_ms()],
            ["EXAT", FUTURE_MS // 1000],
            ["PXAT", self.choose(1, FUTURE_MS)],
            "KEEPTTL",
        )
        condition = self.choose_optional(0.4, self.choose("NX", "XX"))
        options = self.shuffle_options(
            condition, self.choose_optional(0.3, "GET"), self.choose_optional(0.5, expiry_option)
        )
        return self.choose(
            *[["SET", key, value, options]] * 3,
            ["SETEX", key, self.choose_ttl_ms() // 1000, value],
            ["SETNX", key, value],
            [self.choose("GET", "GETDEL", "INCR"), key],
            ["INCRBY", key, self.choose(5, -20, 2**63 - 1, -(2**63))],
            ["MGET", self.generate_list(self.choose_any_key)],
        )

    def generate_script_command(self):
        script = self.choose(*LOCK_SCRIPTS, APPEND_SCRIPT)
        arguments = [
            1,
            self.choose_string_key(),
            self.choose(*"aaab"),
            self.choose_ttl_ms(),
            self.choose(0, 1),
        ]
        return self.choose(
            *[["EVAL", script, arguments]] * 4,
            ["SCRIPT", "LOAD", script],
            ["SCRIPT", "EXISTS", "0" * 40],
            ["EVALSHA", "0" * 40, arguments],
        )

    def generate_connection_command(self):
        return self.choose(
            *[["WATCH", self.generate_list(self.choose_any_key, 2)]] * 6,
            ["UNWATCH"],
            ["SELECT", self.choose(0, 0, 0, 0, 15, 16)],
            [self.choose("PING", "ECHO"), self.choose_optional(0.7, self.choose_value())],
            [self.choose("EXEC", "DISCARD", "NOSUCHCOMMAND")],
        )


WEIGHTS = {
    RedisCommandGenerator.generate_xadd: 30,
    RedisCommandGenerator.generate_xtrim: 2,
    RedisCommandGenerator.generate_xdel: 4,
    RedisCommandGenerator.generate_xrange: 5,
    RedisCommandGenerator.generate_xsetid: 1,
    RedisCommandGenerator.generate_idempotence_command: 1.5,
    RedisCommandGenerator.generate_xread: 3,
    RedisCommandGenerator.generate_xreadgroup: 10,
    RedisCommandGenerator.generate_xgroup: 6,
    RedisCommandGenerator.generate_xack: 3,
    RedisCommandGenerator.generate_xnack: 3,
    RedisCommandGenerator.generate_xpending: 5,
    RedisCommandGenerator.generate_xclaim: 4,
    RedisCommandGenerator.generate_xautoclaim: 3,
    RedisCommandGenerator.generate_xinfo: 8,
    RedisCommandGenerator.generate_delete_command: 0.6,
    RedisCommandGenerator.generate_lookup_command: 3,
    RedisCommandGenerator.generate_expire_command: 1.5,
    RedisCommandGenerator.generate_string_command: 4,
    RedisCommandGenerator.generate_script_command: 2,
    RedisCommandGenerator.generate_connection_command: 3,
}
