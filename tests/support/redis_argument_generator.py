"""Random keys, names and entry IDs for `RedisCommandGenerator`."""

import random

from tests.support.reply_normalization import TIME_BUCKET_MS

FUTURE_MS = 4_000_000_000_000


class RedisArgumentGenerator:
    """A seeded source of arguments, most of which refer to existing keys and entries."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        # The offset of the newest explicit ID from `FUTURE_MS`.
        self.max_id_offset_ms = 1
        # Recently appended IDs by key, and recently delivered IDs.
        self.appended_ids = {}
        self.delivered_ids = []
        self.stream_keys = ["s1"]
        # The key of the command that is being generated.
        self.current_key = "s1"

    def draw_bool(self, probability):
        return self.random.random() < probability

    def choose(self, *choices):
        return self.random.choice(choices)

    def choose_optional(self, probability, *parts):
        return list(parts) if self.draw_bool(probability) else []

    def shuffle_options(self, *options):
        return self.random.sample(options, len(options))

    def generate_list(self, create_item, max_count=4):
        return [create_item() for _ in range(self.random.randint(1, max_count))]

    def choose_key(self):
        return self.choose("k1", "k2") if self.draw_bool(0.03) else self.choose(*self.stream_keys)

    def choose_string_key(self):
        return (
            self.choose(*self.stream_keys)
            if self.draw_bool(0.04)
            else self.choose("k1", "k2", "k3")
        )

    def choose_any_key(self):
        return self.choose(self.current_key, self.choose_string_key(), self.choose_string_key())

    def choose_group(self):
        return self.choose(*["g1"] * 10, *["g2"] * 4, "g" * 600, "")

    def choose_consumer(self):
        return self.choose("c1", "c1", "c2", "c2", self.choose("c" * 600, ""))

    def choose_value(self):
        return self.choose(
            "a", "b", "", "7", "-3", "\x00\xff\r\n", "v" * self.random.randint(1, 300)
        )

    def choose_count(self):
        return self.choose(0, 1, 1, 2, 3, 5, 10, 100)

    def choose_max_length(self):
        return self.choose(0, 1, 3, 10, 20, 40, 40, 100, 100)

    def choose_min_idle_ms(self):
        return self.choose(0, 0, 0, 5 * TIME_BUCKET_MS)

    def choose_known_id(self):
        if self.delivered_ids and self.draw_bool(0.45):
            return self.choose(*self.delivered_ids)
        appended_ids = self.appended_ids.get(self.current_key.encode())
        if appended_ids and self.draw_bool(0.85):
            return self.choose(*appended_ids)
        ms = FUTURE_MS + self.random.randint(0, self.max_id_offset_ms + 1)
        return f"{ms}-{self.choose(0, 0, 1, 2)}"

    def choose_entry_id(self):
        return (
            self.choose_known_id().partition("-")[0]
            if self.draw_bool(0.1)
            else self.choose_known_id()
        )

    def choose_range_bound(self, open_end):
        return self.choose(open_end, open_end, self.choose_entry_id(), "(" + self.choose_entry_id())

    def choose_new_id(self):
        self.max_id_offset_ms += self.choose(0, 1, 1, 2)
        ms = FUTURE_MS + self.max_id_offset_ms
        return self.choose(
            "*", "*", "*", f"{ms}-*", f"{ms}-{self.choose_count()}", ms, self.choose_known_id()
        )
