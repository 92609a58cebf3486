"""Random commands for every type and stream feature, each within one hash tag."""

from tests.support.machine import START_MS

STREAM_NAMES = ["s1", "s2", "s3", "s" * 300]
VALUE_NAMES = ["string", "hash", "set", "list", "zset", "spare", "v" * 300]
KEY_NAMES = [*STREAM_NAMES, *VALUE_NAMES, "s1-dead", "s2-dead"]
GROUPS = ["g", "ordered"]
FIELDS = ["f1", "f2", "f3", "f" * 300]


def list_policy_commands(tag):
    return [
        f"XPOLICY SET {tag}s1 MAXAGE 9000 MAXLEN 600",
        f"XPOLICY SET {tag}s2 ACKED",
        f"XPOLICY SET {tag}s1 GROUP g REDELIVER 300 MAXDELIVERIES 2 DEADLETTER {tag}s1-dead",
        f"XPOLICY SET {tag}s2 GROUP g REDELIVER 900 MAXDELIVERIES 1 DEADLETTER {tag}s2-dead",
        f"XPOLICY SET {tag}s3 GROUP g CONSUMERTTL 2000",
        f"XPOLICY SET {tag}s* GROUP ordered ORDERBY k REDELIVER 1500",
    ]


class SlotWorkload:
    """`model` is a machine with the current data, from which it picks entry IDs."""

    def __init__(self, random, model):
        self._random = random
        self._model = model

    def generate_commands(self, tag):
        generate = self._random.choice(
            [
                *[self._generate_stream_write, self._generate_group_command] * 3,
                *[self._generate_schedule_command, self._generate_key_command],
                *[self._generate_string_write, self._generate_hash_write],
                self._generate_collection_write,
            ]
        )
        return generate(tag)

    def _choose(self, *choices):
        return self._random.choice(choices)

    def _choose_ms(self):
        return self._choose(1, 40, 700, 3000, 20_000)

    def _choose_data(self):
        return self._choose("x", "y") * self._choose(1, 1, 30, 600, 2500)

    def _choose_members(self):
        start = self._random.randrange(700)
        return [f"m{index}" for index in range(start, start + self._choose(1, 3, 40, 600))]

    def _choose_ids(self, rows):
        """Return some of the IDs that start `rows`, which may be an error reply."""
        ids = [row[0] for row in rows] if isinstance(rows, list) else []
        return self._random.sample(ids, min(len(ids), self._choose(1, 3, 30))) or ["1-1"]

    def _generate_stream_write(self, tag):
        key = tag + self._choose(*STREAM_NAMES)
        fields = ["k", self._random.randrange(4), "data", self._choose_data()]
        request = ["IDMP", self._choose("p1", "p2"), self._random.randrange(4)]
        ids = self._choose_ids(self._model("XRANGE", key, "-", "+", "COUNT", 60))
        return self._choose(
            *[[["XADD", key, "*", *fields]] * self._choose(1, 2, 12)] * 3,
            [["XADD", key, *request, "*", *fields]],
            [["XADD", key, *request, "IDMPTTL", self._choose_ms(), "*", *fields]],
            [["XCFGSET", key, "IDMP-DURATION", self._choose(1, 5), "IDMP-MAXSIZE", 3]],
            [["XDEL", key, *ids]],
            [["XTRIM", key, "MAXLEN", self._choose(0, 4, 20)]],
            [["XTRIM", key, "MAXLEN", 0], ["XSETID", key, "5-5"]],
            [["XIMPORT", "MARK", key, "origin"]],
        )

    def _generate_group_command(self, tag):
        key, group = tag + self._choose(*STREAM_NAMES), self._choose(*GROUPS)
        consumer = self._choose("c1", "c2", "c3")
        ids = self._choose_ids(self._model("XPENDING", key, group, "-", "+", 60))
        create = ["XGROUP", "CREATE", key, group, 0, "MKSTREAM"]
        count = self._choose(1, 5, 50)
        read = ["XREADGROUP", "GROUP", group, consumer, "COUNT", count, "STREAMS", key, ">"]
        nack = ["XNACK", key, group, self._choose("FAIL", "SILENT"), "IDS", len(ids), *ids]
        return self._choose(
            *[[create, read]] * 5,
            *[[["XACK", key, group, *ids]]] * 2,
            [["XCLAIM", key, group, consumer, 0, *ids]],
            [[*nack, "DELAY", self._choose_ms(), "REASON", "failed"]],
            [["XREDRIVE", f"{tag}s1-dead", f"{tag}s1", "g"]],
            [self._choose(["XGROUP", "DESTROY", key, group], ["XGROUP", "SETID", key, group, 0])],
            [["XGROUP", "DELCONSUMER", key, group, consumer]],
        )

    def _generate_schedule_command(self, tag):
        key, name = tag + self._choose(*STREAM_NAMES, "spare"), self._choose("r1", "r2")
        delay = ["DELAY", self._choose_ms(), "k", 1, "data", self._choose_data()]
        request = ["IDMP", "p", self._random.randrange(4), "IDMPTTL", self._choose_ms()]
        every = ["EVERY", self._choose(2000, 7000), "START", START_MS + self._choose(3, 507)]
        return self._choose(
            [["XSCHEDULE", key, *delay]],
            [["XSCHEDULE", key, *request, *delay]],
            [["XUNSCHEDULE", key]],
            [["XRECUR", "SET", key, name, *every, "FIELDS", "k", 2]],
            [["XRECUR", "DEL", key, name]],
        )

    def _generate_key_command(self, tag):
        names = self._choose(STREAM_NAMES, VALUE_NAMES)
        key, other_key, spare_key = tag + self._choose(*names), tag + names[-1], f"{tag}spare"
        return self._choose(
            [["DEL", key]],
            [["RENAME", key, other_key]],
            [
                ["RENAME", key, spare_key],
                ["RENAME", other_key, key],
                ["RENAME", spare_key, other_key],
            ],
            [["COPY", key, other_key, "REPLACE"]],
            [["PEXPIRE", key, self._choose_ms()]],
            [["PEXPIREAT", key, self._model.now_ms + 20_000]],
            [["PERSIST", key]],
            *[[["XIMPORT", "MARKVALUE", tag + self._choose(*VALUE_NAMES), "origin"]]] * 2,
        )

    def _generate_string_write(self, tag):
        key = tag + self._choose("string", "string", "spare", VALUE_NAMES[-1])
        return self._choose(
            [["SET", key, self._choose_data()]],
            [["SET", key, self._choose_data(), "PX", self._choose_ms()]],
            [["SETRANGE", key, self._random.randrange(5000), self._choose_data()]],
        )

    def _generate_hash_write(self, tag):
        key, field = f"{tag}hash", self._choose(*FIELDS)
        members = self._choose_members()
        return self._choose(
            [["HSET", key, field, self._choose_data()]],
            [["HSETEX", key, "PX", self._choose_ms(), "FIELDS", 1, field, self._choose_data()]],
            [["HSET", key, *[part for member in members for part in (member, "v")]]],
            [["HPEXPIRE", key, self._choose_ms(), "FIELDS", len(members[:80]), *members[:80]]],
            [["HDEL", key, field, *members]],
        )

    def _generate_collection_write(self, tag):
        members = self._choose_members()
        scored_members = [part for member in members for part in (member[-1], member)]
        return self._choose(
            [["SADD", f"{tag}set", *members, FIELDS[-1]]],
            [["SREM", f"{tag}set", *members]],
            [["RPUSH", f"{tag}list", *members, self._choose_data()]],
            [["LTRIM", f"{tag}list", self._choose(1, 400), -1]],
            [["LPOP", f"{tag}list", self._choose(1, 2000)]],
            [["ZADD", f"{tag}zset", *scored_members]],
            [["ZREMRANGEBYRANK", f"{tag}zset", 1, self._choose(3, 400)]],
        )
