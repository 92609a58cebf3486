"""Slots that move under a random workload behave like those of a machine that has no shards."""

import os
from random import Random

import pytest

from tests.support.machine import ErrorText, LocalMachine
from tests.support.slot_transfer import LocalShard, Transfer, is_moved
from tests.support.slot_workload import GROUPS, KEY_NAMES, SlotWorkload, list_policy_commands
from tidelog_node.keyspace.key_records import get_record_name, get_record_object_id
from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.keyspace.slots import FOREIGN, SERVED
from tidelog_node.keyspace.timers import decode_timer
from tidelog_node.sharding.transfer.resolver import OBJECT_TIMER_KINDS

SEEDS = range(int(os.environ.get("TIDELOG_TRANSFER_SEEDS", 3)))
MOVED_TAGS = ["{a}", "{d}"]


def remove_object_ids(command, reply):
    """A schedule's handle ends with an object ID, which depends on the shard's other keys."""
    if command[0] == "XSCHEDULE" and not isinstance(reply, ErrorText):
        return reply.split("-")[0]
    if command[0] == "XSCHEDULED":
        return [[handle.split("-")[0], *details] for handle, *details in reply]
    return reply


def execute_command(machine, command):
    if command[0] == "XUNSCHEDULE":
        handles = [row[0] for row in machine("XSCHEDULED", command[1])]
        command = [*command, *handles[::2], "1-1"]
    return remove_object_ids(command, machine(*command))


def list_queries(key):
    names = ["TYPE", "DUMP", "PEXPIRETIME", "HLEN", "XSCHEDULED"]
    return [
        *[[name, key] for name in names],
        ["XRECUR", "LIST", key],
        ["XIMPORT", "ORIGIN", key],
        *[["XPENDING", key, group, "-", "+", 1000] for group in GROUPS],
        ["XINFO", "LOCKS", key, "ordered"],
    ]


def list_live_records(machine, prefix):
    records = machine.state.records
    dropped_ranges = [(key[1:], stop) for key, stop in records.scan_prefix(b"~")]
    return [
        (key[len(prefix) :], record)
        for key, record in records.scan_prefix(prefix)
        if not any(start <= key < stop for start, stop in dropped_ranges)
    ]


def describe_moved_objects(machine):
    """Return the records and timers of each moved key, without its object ID."""
    machine.state.save()
    database = machine.state.keyspace.get_database(0)
    timers = [decode_timer(*row) for row in machine.state.records.scan_prefix(b"T")]
    descriptions = {}
    for _, record in list_live_records(machine, database.key_prefix):
        object_id = get_record_object_id(record)
        if is_moved(get_record_name(record)):
            descriptions[get_record_name(record)] = (
                record[:1] + record[17:],
                list_live_records(machine, database.get_value_prefix(object_id)),
                sorted(
                    (timer.kind, timer.due_ms, timer.payload[9:], timer.origin)
                    for timer in filter(None, timers)
                    if timer.kind in OBJECT_TIMER_KINDS
                    and timer.payload[1:9] == pack_u64(object_id)
                ),
            )
    return descriptions


class Scenario:
    """Runs each command on its shard and on the model, and compares the replies."""

    def __init__(self, seed, model, first, second):
        self.random = Random(seed)
        self.model = model
        self.shards = [first, second]
        self.shards_by_tag = {"{b}": first, "{c}": second} | dict.fromkeys(MOVED_TAGS, first)
        self.workload = SlotWorkload(self.random, model)
        first.set_slot_state(SERVED)
        second.set_slot_state(FOREIGN)
        for tag in self.shards_by_tag:
            for command in list_policy_commands(tag):
                assert [machine(command) for machine in (model, first, second)] == ["OK"] * 3

    def run_command(self, tag, command):
        expected = execute_command(self.model, command)
        assert execute_command(self.shards_by_tag[tag], command) == expected, command
        assert not (isinstance(expected, ErrorText) and "syntax" in expected), command

    def run_workload(self, step_count, tags=("{a}", "{a}", "{a}", "{d}", "{b}", "{c}")):
        for _ in range(step_count):
            tag = self.random.choice(tags)
            for command in self.workload.generate_commands(tag):
                self.run_command(tag, command)
                self.advance_time(0)
            self.advance_time(self.random.choice([0, 1, 1, 10, 10, 200]))
            if self.random.random() < 0.04:
                self.disturb_replica()

    def advance_time(self, ms):
        for machine in (self.model, *self.shards):
            machine.advance_time(ms)

    def disturb_replica(self):
        replica = self.random.choice(self.random.choice(self.shards).replicas)
        is_exporting = replica.state.records.observer is not None
        if is_exporting or self.random.random() < 0.5:
            replica.collect_garbage()
        else:
            replica.reopen()

    def compare_state(self):
        for tag in self.shards_by_tag:
            for name in KEY_NAMES:
                for query in list_queries(tag + name):
                    self.run_command(tag, query)
        keys = sorted(self.model("KEYS *"))
        assert sorted(key for shard in self.shards for key in shard("KEYS *")) == keys
        scanned_keys = [key for shard in self.shards for key in shard("SCAN 0 COUNT 1000")[1]]
        assert sorted(scanned_keys) == keys
        self.check_digests()

    def compare_counts(self):
        def get_counts(machine):
            keyspace, streams = machine.state.keyspace, machine.state.streams
            return (
                keyspace.get_key_count(0),
                keyspace.get_expiring_count(0),
                streams.recurring[0].get_count(),
            )

        shard_counts = [get_counts(shard.leader) for shard in self.shards]
        assert tuple(map(sum, zip(*shard_counts, strict=True))) == get_counts(self.model)

    def check_digests(self):
        for shard in self.shards:
            shard.check_digests()

    def copy_under_load(self, batch_count):
        source = self.shards_by_tag["{a}"]
        transfer = Transfer(source, self.shards[source is self.shards[0]])
        for _ in range(batch_count):
            transfer.copy_batch(self.random.choice([1024, 4096, 32768, 65536]))
            self.run_workload(self.random.choice([0, 1, 2]))
        self.check_digests()
        # A digest saves all values, so these changes are the ones that are only in memory.
        self.run_workload(15)
        return transfer

    def pause_slots(self, transfer):
        """Release the slots, and let timers fall due. The model sees one step of time."""
        transfer.release()
        pause_ms = self.random.choice([0, 50, 900])
        for shard in self.shards:
            shard.advance_time(pause_ms)
        self.model.advance_time(pause_ms)

    def purge_under_load(self, shard):
        for _ in shard.iterate_purge_steps():
            self.run_workload(1)
        self.advance_time(0)
        assert describe_moved_objects(shard.leader) == {}

    def move_slots(self):
        transfer = self.copy_under_load(self.random.choice([20, 90]))
        self.pause_slots(transfer)
        transfer.catch_up(8192)
        expected = describe_moved_objects(transfer.source.leader)
        assert describe_moved_objects(transfer.target.leader) == expected
        transfer.adopt()
        self.shards_by_tag |= dict.fromkeys(MOVED_TAGS, transfer.target)
        self.advance_time(0)
        self.compare_state()
        self.purge_under_load(transfer.source)

    def roll_back_move(self):
        transfer = self.copy_under_load(self.random.choice([5, 40]))
        self.pause_slots(transfer)
        transfer.discard()
        transfer.reclaim()
        self.advance_time(0)
        self.compare_state()
        self.purge_under_load(transfer.target)


@pytest.mark.parametrize("seed", SEEDS)
def test_moved_slots_behave_like_slots_that_never_moved(tmp_path, seed):
    with (
        LocalMachine(tmp_path / "model") as model,
        LocalShard(tmp_path / "first", [256, 4096]) as first,
        LocalShard(tmp_path / "second", [65536, 700]) as second,
    ):
        scenario = Scenario(seed, model, first, second)
        for step in (scenario.move_slots, scenario.roll_back_move, scenario.move_slots):
            scenario.run_workload(100)
            step()
            scenario.compare_counts()
        scenario.run_workload(50)
        for ms in (1000, 5000, 30_000):
            scenario.advance_time(ms)
        scenario.compare_state()
