"""The storage of hashes and sets: encodings, scans, sampling, costs and determinism."""

import random
from collections import Counter
from hashlib import blake2s

import pytest

from tests.support.machine import ErrorText, LocalMachine, build_args
from tidelog_node.datatypes.hash import create_hash
from tidelog_node.datatypes.set import create_set
from tidelog_node.format_constants import MAX_INLINE_MAP_COUNT
from tidelog_node.keyspace.layout import VALUE_DATA
from tidelog_node.limits import MIB
from tidelog_node.state_machine.command_table import parse_request

LARGE_COUNT = 2 * MAX_INLINE_MAP_COUNT


def create_members(count):
    return [f"m{index}" for index in range(count)]


def add_fields(machine, key, fields, data="v"):
    machine("HSET", key, *(item for field in fields for item in (field, data)))


def count_value_records(machine):
    machine.collect_garbage()
    return len(machine.state.records.scan_prefix(VALUE_DATA))


def measure_work(machine, *args):
    """Return the work of a command on cold caches, including saving its changes."""
    machine.reopen()
    start_units = machine.state.preemption.work_units
    assert not isinstance(machine(*args), ErrorText)
    machine.state.save()
    return machine.state.preemption.work_units - start_units


def generate_write(rng):
    hash_key, set_key = rng.choice(["h1", "h2"]), rng.choice(["s1", "s2"])
    members = rng.sample(range(700), rng.choice([1, 5, 600]))
    members += rng.choice([[], [], ["text"], ["long" * 100]])
    fields = ["FIELDS", len(members[-50:]), *members[-50:]]
    data = rng.choice(["v", "v" * 2000]) if len(members) < 10 else "v"
    return rng.choice(
        [
            ["HSET", hash_key, *(item for field in members for item in (field, data))],
            ["HDEL", hash_key, *members],
            ["HPEXPIRE", hash_key, rng.choice([5, 50]), *fields],
            ["HPERSIST", hash_key, *fields],
            ["SADD", set_key, *members],
            ["SADD", set_key, *members[:5]],
            ["SREM", set_key, *members],
            ["SPOP", set_key, rng.choice([1, 20, 400])],
            [rng.choice(["SUNIONSTORE", "SINTERSTORE", "SDIFFSTORE"]), set_key, "s1", "s2"],
            rng.choice([["DEL", hash_key, set_key], ["RENAME", "h1", "h2"]]),
        ]
    )


def test_digests_match_whatever_reads_and_restarts_each_replica_ran(machine, tmp_path):
    rng = random.Random(0)
    with LocalMachine(tmp_path / "follower") as follower:
        for step in range(150):
            args = build_args(*generate_write(rng))
            machine(*args)
            follower.apply_as_follower(parse_request(0, args))
            machine(rng.choice(["SRANDMEMBER s1 3", "SMEMBERS s2", "HRANDFIELD h1 -3"]))
            if rng.random() < 0.15:
                rng.choice([machine.reopen, follower.collect_garbage])()
            for replica in (machine, follower):
                replica.advance_time(2)
            if step % 30 == 29:
                assert machine.compute_digest() == follower.compute_digest()
    machine("DEL h1 h2 s1 s2")
    machine.advance_time(1)
    assert count_value_records(machine) == 0
    assert machine.machine.get_next_due_ms() == 0


def test_small_values_keep_their_order_in_one_record(machine):
    machine("HSET h b 1 a 2 c 3")
    machine("SADD integers 10 -1 2")
    machine("SADD mixed 10 2 x 1")
    machine("SREM mixed x")
    machine.reopen()
    machine("SADD integers 3")
    machine("SADD mixed 3")
    assert machine("HKEYS h") == ["b", "a", "c"]
    assert machine("SMEMBERS integers") == ["-1", "2", "3", "10"]
    assert machine("SMEMBERS mixed") == ["2", "10", "1", "3"]
    assert count_value_records(machine) == 0
    assert machine("SCAN 0 TYPE hash") == ["0", ["h"]]


def test_large_set_becomes_one_record_when_it_shrinks(machine):
    members = create_members(LARGE_COUNT)
    machine("SADD", "s", *members)
    assert count_value_records(machine) == LARGE_COUNT
    machine("SREM", "s", *members[10:])
    assert count_value_records(machine) == 0
    assert sorted(machine("SMEMBERS s")) == members[:10]


@pytest.mark.parametrize("field_count", [1, LARGE_COUNT])
def test_command_on_one_field_does_not_touch_long_neighbour(machine, field_count):
    add_fields(machine, "h", create_members(field_count))
    machine("HSET", "h", "payload", "p" * MIB)
    for command in ["HSET h m0 new", "HSTRLEN h payload", "HEXPIRE h 9 FIELDS 1 payload"]:
        assert measure_work(machine, command) < 150
        assert machine.machine.get_dirty_bytes() < 10_000
    assert machine("HGET h payload") == "p" * MIB


@pytest.mark.parametrize(
    "command", ["SADD s x", "SISMEMBER s m7", "SREM s m7", "SPOP s", "SSCAN s 0", "DEL s"]
)
def test_work_of_command_is_independent_of_set_size(machine, command):
    machine("SADD", "s", *create_members(5000))
    assert measure_work(machine, command) < 100


def test_sscan_lists_each_remaining_member_once_during_changes(machine):
    members = [*create_members(LARGE_COUNT), "long" * 100]
    machine("SADD", "s", *members)
    listed_members, cursor = [], None
    while cursor != "0":
        cursor, page = machine("SSCAN", "s", cursor or 0, "COUNT", 7)
        listed_members += page
        machine("SADD", "s", f"new{len(listed_members)}")
        machine("SREM", "s", page[0])
    assert sorted(name for name in listed_members if not name.startswith("new")) == sorted(members)


def test_members_with_equal_positions_share_a_page(machine):
    members = ["c1027333", "c1534499"]
    [position] = {blake2s(member.encode()).digest()[:5] for member in members}
    machine("SADD", "s", *members, *create_members(LARGE_COUNT))
    cursor = int.from_bytes(position, "big")
    assert sorted(machine("SSCAN", "s", cursor, "COUNT", 1)[1]) == sorted(members)
    machine("SREM", "s", members[0])
    assert machine("SMISMEMBER", "s", *members) == [0, 1]


def test_hscan_ends_page_early_for_long_values(machine):
    fields = create_members(9)
    add_fields(machine, "h", fields, "v" * MIB)
    pages, cursor = [], None
    while cursor != "0":
        cursor, items = machine("HSCAN", "h", cursor or 0, "COUNT", 1000)
        pages.append(items[::2])
    assert [len(page) for page in pages] == [4, 4, 1]
    assert sorted(field for page in pages for field in page) == fields


@pytest.mark.parametrize("member_count", [100, LARGE_COUNT])
@pytest.mark.parametrize("count", [1, 20, 90])
def test_spop_returns_each_member_once(machine, member_count, count):
    members = create_members(member_count)
    machine("SADD", "s", *members)
    popped_members = []
    while batch := machine("SPOP", "s", count):
        assert len(batch) == min(count, member_count - len(popped_members))
        popped_members += batch
    assert sorted(popped_members) == sorted(members)
    assert machine("EXISTS s") == 0


@pytest.mark.parametrize("member_count", [500, 600])
@pytest.mark.parametrize("count", [-30, 30, -300, 300])
def test_srandmember_is_nearly_uniform(machine, member_count, count):
    machine("SADD", "s", *create_members(member_count))
    frequencies = Counter()
    for _ in range(12_000 // abs(count)):
        members = machine("SRANDMEMBER", "s", count)
        assert len(members if count < 0 else set(members)) == abs(count)
        frequencies.update(members)
    assert len(frequencies) == member_count
    assert max(frequencies.values()) < 3 * 12_000 / member_count


@pytest.mark.parametrize("command", ["SRANDMEMBER s -10000000000", "HRANDFIELD h -10000000000"])
def test_huge_negative_count_is_rejected_at_once(machine, command):
    machine("SADD s m")
    machine("HSET h f v")
    start_units = machine.state.preemption.work_units
    assert machine(command).startswith("ERR the reply would hold more than")
    assert machine.state.preemption.work_units - start_units < 100


@pytest.mark.parametrize(
    "command", ["SUNIONSTORE small large", "SDIFFSTORE small large", "SPOP large 1000"]
)
def test_write_beyond_copy_budget_changes_nothing(machine, command):
    machine("SADD", "large", *create_members(LARGE_COUNT))
    machine("SADD small m")
    machine.state.keyspace.copy_budget.max_bytes = 100_000
    assert machine(command).startswith("ERR the command would write")
    assert [machine("SCARD large"), machine("SCARD small")] == [LARGE_COUNT, 1]


def test_only_long_reads_need_a_snapshot(machine):
    machine("SADD", "large", *range(11_000))
    machine("SADD small 1")
    add_fields(machine, "h", create_members(30), "v" * MIB)
    long_reads = ["SMEMBERS large", "SUNION small large", "SRANDMEMBER small -20000", "HVALS h"]
    short_reads = ["SMEMBERS small", "SINTER large small", "SDIFF small large", "SRANDMEMBER large"]
    for command in long_reads + short_reads:
        request = parse_request(0, build_args(command))
        assert machine.machine.needs_snapshot(request) == (command in long_reads), command


@pytest.mark.parametrize(("key", "create_value"), [(b"h", create_hash), (b"s", create_set)])
def test_exported_batches_rebuild_value(machine, key, create_value):
    members = [*create_members(LARGE_COUNT), "long" * 100]
    machine("SADD", "s", *members)
    add_fields(machine, "h", members)
    machine("HSETEX", "h", "EX", 100, "FIELDS", 1, "m1", "v" * 2000)
    keyspace = machine.state.keyspace
    copy, cursor = create_value(keyspace, 1, key), None
    while cursor != 0:
        cursor, batch = keyspace.get(0, key).export_batch(cursor or 0)
        assert len(batch) < LARGE_COUNT
        copy.import_batch(batch)
    machine.reopen()
    for command in ["HGETALL h", "HTTL h FIELDS 2 m0 m1"] if key == b"h" else ["SMEMBERS s"]:
        assert machine(command, db=1) == machine(command)
