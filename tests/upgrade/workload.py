"""Random commands for comparing two builds: the Redis workload, plus Tidelog's own commands.

Both builds follow one log clock, so unlike the Redis workload this one uses short durations.
"""

import re

from tests.support.redis_command_generator import RedisCommandGenerator, encode_args

PATTERNS = ["*", "s*", "s1", "s[12]", "s?", "dead", "many:*", "*:1*"]
ACL_RULES = [
    *["on", "off", "nopass", "resetpass", ">secret", "<secret", ">other", "#" + "a" * 64],
    *["~s*", "%R~k*", "%W~dead", "allkeys", "resetkeys", "&news", "allchannels", "reset"],
    *["+@all", "-@dangerous", "+@stream", "-xadd", "+xgroup|create", "+digest", "-@admin"],
]


class UpgradeGenerator(RedisCommandGenerator):
    """With `bulk_size`, some rounds have that many commands, which exhausts timer budgets."""

    def __init__(self, seed, bulk_size=0):
        super().__init__(seed)
        self.bulk_size = bulk_size
        self.schedule_handles = [b"1-1"]
        self.command_factories += list(WEIGHTS)
        self.weights += [weight * self.choose(0.3, 1, 2) for weight in WEIGHTS.values()]

    def generate_round(self):
        if self.bulk_size and self.draw_bool(0.004):
            return [encode_args(command) for command in self.generate_bulk_commands()]
        return super().generate_round()

    def observe_reply(self, args, reply):
        super().observe_reply(args, reply)
        if args[0] == b"XSCHEDULE":
            handles = re.findall(r"\d+-\d+", str(reply))
            self.schedule_handles = [*self.schedule_handles, *handles][-10:]

    def pick_duration_ms(self):
        return self.choose(1, 20, 50, 300, 1000, 5000, 60_000)

    def generate_retention_policy(self):
        rules = self.shuffle_options(
            self.choose_optional(0.4, "MAXAGE", self.pick_duration_ms()),
            self.choose_optional(0.4, "MAXLEN", self.choose_max_length()),
            self.choose_optional(0.2, "MAXBYTES", self.choose(100, 2000, 50_000)),
            self.choose_optional(0.3, "ACKED"),
        )
        return ["XPOLICY", "SET", self.choose(*PATTERNS), rules]

    def generate_group_policy(self):
        rules = self.shuffle_options(
            self.choose_optional(0.7, "REDELIVER", self.pick_duration_ms()),
            self.choose_optional(0.3, "BACKOFF", self.choose(1, 1.5, 2), 60_000),
            self.choose_optional(0.6, "MAXDELIVERIES", self.choose(1, 2, 3), "DEADLETTER", "dead"),
            self.choose_optional(0.2, "DEADLETTER", self.choose("dead", "s2", "k1")),
            self.choose_optional(0.3, "CONSUMERTTL", self.pick_duration_ms()),
        )
        return [
            "XPOLICY",
            "SET",
            self.choose(*PATTERNS),
            "GROUP",
            self.choose("*", "g1", "g?"),
            rules,
        ]

    def generate_policy_command(self):
        group = self.choose_optional(0.5, "GROUP", self.choose("*", "g1", "g?"))
        return self.choose(
            *[["XPOLICY", "DEL", self.choose(*PATTERNS), group]] * 3,
            ["XPOLICY", "GET", self.current_key, group],
            ["XPOLICY", "LIST"],
            [
                "XREDRIVE",
                "dead",
                self.current_key,
                self.choose_group(),
                self.choose_optional(0.5, "COUNT", 3),
            ],
            ["XREVRANGE", "dead", "+", "-", "COUNT", 5],
        )

    def generate_schedule_command(self):
        due = self.choose(*[["DELAY", self.pick_duration_ms()]] * 4, ["AT", 1])
        handles = self.generate_list(lambda: self.choose(*self.schedule_handles))
        return self.choose(
            *[["XSCHEDULE", self.current_key, due, "f", self.choose_value()]] * 3,
            ["XSCHEDULED", self.current_key, "COUNT", 10],
            ["XUNSCHEDULE", self.current_key, handles],
        )

    def generate_acl_command(self):
        user = self.choose("app", "worker")
        return self.choose(
            *[["ACL", "SETUSER", user, self.generate_list(lambda: self.choose(*ACL_RULES))]] * 4,
            ["ACL", "DELUSER", user],
        )

    def generate_timed_command(self):
        duration_ms = self.pick_duration_ms()
        claim_args = [self.current_key, self.choose_group(), self.choose_consumer(), duration_ms]
        read_args = ["GROUP", self.choose_group(), self.choose_consumer(), "CLAIM", duration_ms]
        return self.choose(
            ["PEXPIRE", self.choose_any_key(), duration_ms],
            ["SET", self.choose_string_key(), self.choose_value(), "PX", duration_ms],
            ["XCFGSET", self.current_key, "IDMP-DURATION", self.choose(1, 5)],
            ["XAUTOCLAIM", claim_args, 0],
            ["XCLAIM", claim_args, self.generate_list(self.choose_entry_id)],
            ["XREADGROUP", read_args, "STREAMS", self.current_key, ">"],
            # Unlike the other streams, this one takes its IDs from the log's clock.
            *[["XADD", "s3", "*", "f", self.choose_value()]] * 3,
        )

    def generate_repeated_arguments(self):
        repeat_count = self.choose(2, 3)
        keys, ids = [self.current_key] * repeat_count, [self.choose_known_id()] * repeat_count
        target = [self.current_key, self.choose_group()]
        positions = [self.choose(">", "0") for _ in keys]
        return self.choose(
            ["XNACK", target, self.choose("FAIL", "FATAL"), "IDS", repeat_count, ids, "FORCE"],
            ["XCLAIM", target, self.choose_consumer(), 0, ids, self.choose_optional(0.5, "FORCE")],
            ["XACKDEL", target, self.choose_reference_policy(), "IDS", repeat_count, ids],
            ["XDEL", self.current_key, ids],
            [
                "XREADGROUP",
                "GROUP",
                self.choose_group(),
                self.choose_consumer(),
                "STREAMS",
                keys,
                positions,
            ],
        )

    def generate_import_command(self):
        target = [self.current_key, self.choose_group()]
        return self.choose(
            ["XIMPORT", "MARK", self.current_key, "source:6379/0"],
            ["XIMPORT", "ORIGIN", self.current_key],
            [
                "XIMPORT",
                "PENDING",
                target,
                self.choose_known_id(),
                self.choose_consumer(),
                self.choose(-1, 9),
                2,
            ],
            ["XIMPORT", "CONSUMERS", target, self.choose_consumer(), 10, self.choose(-1, 20)],
        )

    def generate_bulk_commands(self):
        key, indexes = self.choose(*self.stream_keys), range(self.bulk_size)
        create_group = ["XGROUP", "CREATE", key, "g1", 0, "MKSTREAM"]
        read_all = ["XREADGROUP", "GROUP", "g1", "c1", "STREAMS", key, ">"]
        return self.choose(
            [create_group, *(["XADD", key, "*", "n", index] for index in indexes), read_all],
            [["XSCHEDULE", key, "DELAY", 300, "n", index] for index in indexes],
            [["SET", f"many:{index}", index, "PX", 1000] for index in indexes],
            [["XADD", f"many:{index}", "*", "n", index] for index in indexes],
            [["XGROUP", "CREATECONSUMER", key, "g1", f"c{index}"] for index in indexes],
        )


WEIGHTS = {
    UpgradeGenerator.generate_retention_policy: 1,
    UpgradeGenerator.generate_group_policy: 2,
    UpgradeGenerator.generate_policy_command: 4,
    UpgradeGenerator.generate_schedule_command: 4,
    UpgradeGenerator.generate_acl_command: 1,
    UpgradeGenerator.generate_timed_command: 6,
    UpgradeGenerator.generate_repeated_arguments: 3,
    UpgradeGenerator.generate_import_command: 1,
}
