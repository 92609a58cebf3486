"""Random group commands against a reference model, on two replicas with different cache limits."""

import random

import pytest

from tests.support.group_model import PolicyModel, StreamModel, format_model_id
from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.state_machine import command_table

GROUPS = ["g", "h"]
CONSUMERS = ["ann", "bob", "cy"]


def set_cache_limits(machine, max_weight):
    """Set `max_weight`, and a small node width so that a short list has a deep tree."""
    cache = machine.state.streams.group_cache
    cache.node_width, cache.max_weight = 4, max_weight


class ModelRun:
    """Applies seeded random commands to both replicas, and checks replies against the model."""

    def __init__(self, seed, leader, follower, policy):
        self.random = random.Random(seed)
        self.leader = leader
        self.follower = follower
        self.model = StreamModel(GROUPS, policy)
        self.ids = [(1, 0)]
        self.advance_time(0)
        for name in GROUPS:
            self.assert_reply("OK", f"XGROUP CREATE s {name} 0 MKSTREAM")

    def assert_reply(self, expected_reply, command):
        request = command_table.parse_request(0, build_args(command))
        assert to_plain(self.leader.submit(request)) == expected_reply, command
        if request.is_write:
            self.follower.apply_as_follower(request)

    def advance_time(self, ms):
        self.leader.advance_time(ms)
        self.follower.advance_time(ms)
        self.model.advance_time(self.leader.now_ms)

    def choose_ids(self, group):
        candidate_ids = sorted(self.model.groups[group].pending_entries) or self.ids
        start = self.random.randrange(len(candidate_ids))
        ids = candidate_ids[start : start + self.random.choice([1, 1, 3, 12])]
        return ids + self.random.sample(self.ids, self.random.randrange(2))

    def add_entries(self, group, consumer, count):
        for _ in range(count * 2):
            ms, seq = self.ids[-1]
            entry_id = (ms, seq + 1) if self.random.random() < 0.7 else (ms + 1, 0)
            self.ids.append(entry_id)
            self.model.entries[entry_id] = ["n", str(len(self.ids))]
            self.assert_reply(
                format_model_id(entry_id), f"XADD s {format_model_id(entry_id)} n {len(self.ids)}"
            )

    def read_new(self, group, consumer, count):
        no_ack = self.random.random() < 0.1
        options = f"COUNT {count}" + " NOACK" * no_ack
        expected_reply = self.model.read_new(group, consumer, count, no_ack)
        self.assert_reply(
            expected_reply, f"XREADGROUP GROUP {group} {consumer} {options} STREAMS s >"
        )

    def read_with_claim(self, group, consumer, count):
        if self.model.policy is None:
            idle_ms = self.random.choice([0, 20, 200])
            options = f"COUNT {count} CLAIM {idle_ms}"
            expected_reply = self.model.read_new(group, consumer, count, claim_ms=idle_ms)
            self.assert_reply(
                expected_reply, f"XREADGROUP GROUP {group} {consumer} {options} STREAMS s >"
            )

    def read_history(self, group, consumer, count):
        after_id = self.random.choice([(0, 0), self.random.choice(self.ids)])
        expected_reply = self.model.read_history(group, consumer, after_id, count)
        source = f"STREAMS s {format_model_id(after_id)}"
        self.assert_reply(
            expected_reply, f"XREADGROUP GROUP {group} {consumer} COUNT {count} {source}"
        )

    def acknowledge_entries(self, group, consumer, count):
        ids = self.choose_ids(group)
        self.assert_reply(
            self.model.acknowledge_entries(group, ids), f"XACK s {group} {format_ids(ids)}"
        )

    def release_entries(self, group, consumer, count):
        ids, mode = self.choose_ids(group), self.random.choice(["SILENT", "FAIL", "FAIL", "FATAL"])
        expected_reply = self.model.release_entries(group, mode, ids)
        self.assert_reply(
            expected_reply, f"XNACK s {group} {mode} IDS {len(ids)} {format_ids(ids)}"
        )

    def claim_entries(self, group, consumer, count):
        ids, idle_ms = self.choose_ids(group), self.random.choice([0, 0, 150])
        expected_reply = self.model.claim_ids(group, consumer, 10, ids, idle_ms)
        self.assert_reply(
            expected_reply,
            f"XCLAIM s {group} {consumer} 10 {format_ids(ids)} IDLE {idle_ms} JUSTID",
        )

    def auto_claim(self, group, consumer, count):
        start, idle_ms = self.random.choice(self.ids), self.random.choice([0, 50, 400])
        expected_reply = self.model.auto_claim(group, consumer, idle_ms, start, count)
        options = f"{idle_ms} {format_model_id(start)} COUNT {count}"
        self.assert_reply(expected_reply, f"XAUTOCLAIM s {group} {consumer} {options}")

    def delete_entry(self, group, consumer, count):
        entry_id = self.choose_ids(group)[0]
        existed = self.model.entries.pop(entry_id, None) is not None
        self.assert_reply(int(existed), f"XDEL s {format_model_id(entry_id)}")

    def list_pending(self, group, consumer, count):
        start, idle_ms = self.random.choice(self.ids), self.random.choice([0, 100])
        owner = self.random.choice([None, consumer])
        expected_reply = self.model.list_pending(group, idle_ms, start, count, owner)
        options = f"IDLE {idle_ms} {format_model_id(start)} + {count} {owner or ''}"
        self.assert_reply(expected_reply, f"XPENDING s {group} {options}")
        self.assert_reply(self.model.summarize_pending(group), f"XPENDING s {group}")

    def set_group_position(self, group, consumer, count):
        entry_id = self.model.groups[group].last_delivered_id = self.random.choice(self.ids[-30:])
        self.assert_reply("OK", f"XGROUP SETID s {group} {format_model_id(entry_id)}")

    def delete_consumer(self, group, consumer, count):
        expected_reply = self.model.delete_consumer(group, consumer)
        self.assert_reply(expected_reply, f"XGROUP DELCONSUMER s {group} {consumer}")

    def trim_stream(self, group, consumer, count):
        min_id = self.ids[self.random.randrange(len(self.ids)) // 3]
        self.assert_reply(
            self.model.trim_with_references(min_id),
            f"XTRIM s MINID {format_model_id(min_id)} DELREF",
        )

    def checkpoint_or_reopen(self, group, consumer, count):
        self.random.choice([self.leader.write_checkpoint, self.leader.reopen])()
        set_cache_limits(self.leader, 60)

    def run_random_action(self):
        weights = {
            self.add_entries: 10,
            self.read_new: 30,
            self.read_with_claim: 5,
            self.read_history: 5,
            self.acknowledge_entries: 12,
            self.release_entries: 5,
            self.claim_entries: 6,
            self.auto_claim: 6,
            self.delete_entry: 3,
            self.list_pending: 10,
            self.set_group_position: 1,
            self.delete_consumer: 0.5,
            self.trim_stream: 0.5,
            self.checkpoint_or_reopen: 3,
        }
        (action,) = self.random.choices(list(weights), list(weights.values()))
        self.advance_time(self.random.choice([0, 0, 0, 1, 30]))
        count = self.random.choice([1, 2, 5, 9, 80 if self.random.random() < 0.2 else 3])
        action(self.random.choice(GROUPS), self.random.choice(CONSUMERS), count)


def format_ids(ids):
    return " ".join(map(format_model_id, ids))


@pytest.mark.parametrize("has_policy", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_group_commands_match_model_and_replicas_have_equal_digests(tmp_path, seed, has_policy):
    with (
        LocalMachine(tmp_path / "a", 200) as leader,
        LocalMachine(tmp_path / "b", 9000) as follower,
    ):
        set_cache_limits(leader, 60)
        set_cache_limits(follower, 10**9)
        model_run = ModelRun(
            seed, leader, follower, PolicyModel(200, 2, 500, 3) if has_policy else None
        )
        if has_policy:
            options = "REDELIVER 200 BACKOFF 2 500 MAXDELIVERIES 3 DEADLETTER dead"
            model_run.assert_reply("OK", f"XPOLICY SET s GROUP * {options}")
        for _ in range(700):
            model_run.run_random_action()
        model_run.advance_time(0)

        for group in GROUPS:
            rows = model_run.model.list_pending(group, 0, (0, 0), 10**6)
            model_run.assert_reply(rows, f"XPENDING s {group} - + 1000000")
        dead_letters = [fields for _, fields in leader("XRANGE dead - +")]
        assert sorted(dead_letters) == sorted(model_run.model.dead_letters)
        assert bool(dead_letters) == has_policy
        assert leader.compute_digest() == follower.compute_digest()
