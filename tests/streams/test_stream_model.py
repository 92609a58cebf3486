"""Compares two replicas with different segment sizes to a model, under random commands."""

import random
from itertools import pairwise

import pytest

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.protocol.entry_body import encode_body
from tidelog_node.protocol.entry_id import MAX_ID, format_id
from tidelog_node.state_machine import command_table
from tidelog_node.streams.stream import Stream

KEYS = ["a", "b"]


def format_id_text(entry_id):
    return format_id(entry_id).decode()


class StreamModel:
    """A stream as a dict from entry ID to fields."""

    def __init__(self):
        self.entries = {}
        self.last_id = 0
        self.max_deleted_id = 0

    def append(self, now_ms, fields):
        self.last_id = max(now_ms << 64, self.last_id + 1)
        self.entries[self.last_id] = fields
        return format_id_text(self.last_id)

    def get_ids_between(self, first_id, last_id):
        return [entry_id for entry_id in self.entries if first_id <= entry_id <= last_id]

    def remove(self, entry_ids):
        for entry_id in entry_ids:
            del self.entries[entry_id]
        return len(entry_ids)

    def get_rows(self, entry_ids):
        return [[format_id_text(entry_id), self.entries[entry_id]] for entry_id in entry_ids]

    def get_body_sizes(self):
        return [len(encode_body(build_args(*fields))) for fields in self.entries.values()]


class ModelRun:
    """Applies random actions to a leader, a follower and the models of their streams."""

    def __init__(self, seed, leader, follower):
        self.random = random.Random(seed)
        self.leader = leader
        self.follower = follower
        self.models = {}

    def submit_request(self, request):
        self.follower.now_ms = self.leader.now_ms
        self.follower.apply_as_follower(request)
        return to_plain(self.leader.submit(request))

    def execute_command(self, *args):
        return self.submit_request(command_table.parse_request(0, build_args(*args)))

    def choose_id(self, model):
        if not model.entries or self.random.random() < 0.1:
            return self.random.choice([1, model.last_id, model.last_id + 1, MAX_ID])
        return self.random.choice(list(model.entries)) + self.random.choice([0, 0, 0, 1, -1])

    def choose_range(self, model):
        return sorted([self.choose_id(model), self.choose_id(model)])

    def generate_fields(self):
        return ["f", "v" * self.random.choice([0, 1, 5, 40, 700])]

    def append(self, key, model):
        fields = self.generate_fields()
        expected = model.append(self.leader.now_ms, fields)
        assert self.execute_command("XADD", key, "*", *fields) == expected

    def append_batch(self, key, model):
        batch, expected = AppendBatch(0, []), []
        for _ in range(self.random.choice([2, 30, 300])):
            if self.random.random() < 0.05:
                key = self.random.choice(KEYS)
            fields = self.generate_fields()
            batch.add_entry(key.encode(), encode_body(build_args(*fields)))
            expected.append(
                self.models.setdefault(key, StreamModel()).append(self.leader.now_ms, fields)
            )
        assert self.submit_request(batch) == expected

    def delete_entries(self, key, model):
        entry_ids = list(model.entries)
        start = self.random.randrange(len(entry_ids) + 1)
        selected_ids = self.random.choice(
            [entry_ids[start : start + 80], entry_ids[-3:], entry_ids[start::2]]
        )
        selected_ids.append(self.choose_id(model))
        existing_ids = set(selected_ids) & set(entry_ids)
        model.max_deleted_id = max([model.max_deleted_id, *existing_ids])
        assert self.execute_command(
            "XDEL", key, *map(format_id_text, selected_ids)
        ) == model.remove(existing_ids)

    def remove_range(self, key, model):
        first_id, last_id = self.choose_range(model)
        limit = self.random.choice([0, 0, 7])
        removed = model.remove(model.get_ids_between(first_id, last_id)[: limit or None])
        for machine in (self.leader, self.follower):
            assert (
                machine.state.keyspace.get_typed(0, key.encode(), Stream).remove_range(
                    first_id, last_id, limit
                )
                == removed
            )

    def trim_exactly(self, key, model):
        max_length = self.random.choice([0, 5, 200, max(0, len(model.entries) - 2)])
        excess = list(model.entries)[: max(0, len(model.entries) - max_length)]
        assert self.execute_command("XTRIM", key, "MAXLEN", max_length) == model.remove(excess)

    def trim_approximately(self, key, model):
        min_id = self.choose_id(model)
        excess = model.get_ids_between(0, min_id - 1)
        removed = self.execute_command("XTRIM", key, "MINID", "~", format_id_text(min_id))
        assert len(excess) - 100 < removed <= len(excess)
        model.remove(excess[:removed])

    def set_last_id(self, key, model):
        last_id = max(model.entries, default=1)
        assert (
            self.execute_command("XSETID", key, format_id_text(MAX_ID), "MAXDELETEDID", "0-1")
            == "OK"
        )
        assert self.execute_command("XSETID", key, format_id_text(last_id)) == "OK"
        model.last_id, model.max_deleted_id = last_id, 1

    def delete_key(self, key, model):
        assert self.execute_command("DEL", key) == 1
        del self.models[key]

    def check_reads(self, key, model):
        first_id, last_id = self.choose_range(model)
        count = self.random.choice([1, 10, 10_000])
        expected_ids = model.get_ids_between(first_id, last_id)
        for machine in (self.leader, self.follower):
            forward = machine(
                "XRANGE", key, format_id_text(first_id), format_id_text(last_id), "COUNT", count
            )
            assert forward == model.get_rows(expected_ids[:count])
            backward = machine(
                "XREVRANGE", key, format_id_text(last_id), format_id_text(first_id), "COUNT", count
            )
            assert backward == model.get_rows(expected_ids[::-1][:count])

    def check_accessors(self, key, model):
        first_id, last_id = self.choose_range(model)
        sizes = model.get_body_sizes()
        max_bytes = self.random.randrange(sum(sizes) + 2)
        excess, remaining_bytes = 0, sum(sizes)
        while remaining_bytes > max_bytes:
            remaining_bytes, excess = remaining_bytes - sizes[excess], excess + 1
        for machine in (self.leader, self.follower):
            stream = machine.state.keyspace.get_typed(0, key.encode(), Stream)
            assert (stream.length, stream.get_size_bytes()) == (len(sizes), sum(sizes))
            assert stream.get_first_id() == min(model.entries, default=0)
            assert stream.get_last_entry_id() == max(model.entries, default=0)
            assert stream.max_deleted_id == model.max_deleted_id
            assert stream.count_range(first_id, last_id) == len(
                model.get_ids_between(first_id, last_id)
            )
            id_ranges = stream.get_id_ranges(first_id, last_id)
            expanded_ids = [
                entry_id for low, high in id_ranges for entry_id in range(low, high + 1)
            ]
            assert expanded_ids == model.get_ids_between(first_id, last_id)
            assert all(
                previous[1] + 1 < following[0] for previous, following in pairwise(id_ranges)
            )
            assert stream.find_next_id(first_id) == min(
                model.get_ids_between(first_id, MAX_ID), default=-1
            )
            assert stream.contains(first_id) == (first_id in model.entries)
            assert stream.entries.count_excess_entries(max_bytes) == excess

    def advance_time(self, key, model):
        self.leader.now_ms += self.random.choice([1, 1000])

    def checkpoint_or_restart(self, key, model):
        machine = self.random.choice([self.leader, self.leader, self.follower])
        other = self.follower if machine is self.leader else self.leader
        self.random.choice(
            [machine.write_checkpoint] * 6 + [machine.reopen, lambda: machine.restore_from(other)]
        )()

    def compare_digests(self, key, model):
        assert self.leader.compute_digest() == self.follower.compute_digest()

    def run_step(self):
        key = self.random.choice(KEYS)
        actions = {
            self.append: 10,
            self.append_batch: 8,
            self.delete_entries: 6,
            self.remove_range: 2,
            self.trim_exactly: 2,
            self.trim_approximately: 1,
            self.set_last_id: 2,
            self.delete_key: 0.3,
            self.check_reads: 8,
            self.check_accessors: 6,
            self.advance_time: 3,
            self.checkpoint_or_restart: 4,
            self.compare_digests: 1,
        }
        (action,) = self.random.choices(list(actions), list(actions.values()))
        if key not in self.models:
            self.models[key], action = StreamModel(), self.append
        action(key, self.models[key])


@pytest.mark.parametrize("seed", range(6))
def test_stream_replicas_match_model(tmp_path, seed):
    sizes = [(1, 4096), (300, 65536), (2000, 100)][seed % 3]
    with (
        LocalMachine(tmp_path / "leader", sizes[0]) as leader,
        LocalMachine(tmp_path / "follower", sizes[1]) as follower,
    ):
        model_run = ModelRun(seed, leader, follower)
        for _ in range(400):
            model_run.run_step()
        for key, model in model_run.models.items():
            assert leader("XRANGE", key, "-", "+") == model.get_rows(model.entries)
        assert leader.compute_digest() == follower.compute_digest()
