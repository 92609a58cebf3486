"""Hash fields expire at once, are freed with bounded work, and follow clock corrections."""

import random

import pytest

from tests.support.clock_steps import correct_clock, restart_after_jump
from tests.support.machine import START_MS
from tidelog_node.format_constants import DELETION_DELAY_MS, TIMER_BUDGET_UNITS
from tidelog_node.keyspace.layout import TIMERS, VALUE_DATA
from tidelog_node.keyspace.timer_queues import OwnerQueue

YEAR_MS = 365 * 24 * 3_600_000
FIELD_COUNT = 2000


def add_expiring_fields(machine, ttl_ms):
    items = (item for field in range(FIELD_COUNT) for item in (field, "v"))
    machine("HSETEX", "h", "PX", ttl_ms, "FIELDS", FIELD_COUNT, *items)


def count_records(machine, prefix):
    machine.collect_garbage()
    return len(machine.state.records.scan_prefix(prefix))


@pytest.mark.parametrize("field", ["f", "f" * 300, "f" * 10_000])
def test_key_is_deleted_with_its_last_field(machine, field):
    machine("HSETEX", "old", "PX", 100, "FIELDS", 1, field, "v" * 2000)
    machine("RENAME old h")
    machine.reopen()
    machine.advance_time(100)
    assert machine("HPTTL", "h", "FIELDS", 1, field) == [0]
    machine.advance_time(1)
    assert machine("DBSIZE") == 0
    assert count_records(machine, TIMERS) == count_records(machine, VALUE_DATA) == 0


def test_field_is_visible_and_copied_in_its_expiry_millisecond(machine):
    machine("HSETEX h PX 100 FIELDS 1 f v")
    machine.advance_time(100)
    assert machine("COPY h copy") == 1
    assert (machine("HGET h f"), machine("HGET copy f")) == ("v", "v")
    machine.advance_time(1)
    assert (machine("HGET h f"), machine("HGET copy f"), machine("DBSIZE")) == (None, None, 0)


def test_expired_fields_are_invisible_before_their_timers_fire(machine):
    add_expiring_fields(machine, 100)
    machine("HSET h kept 1")
    machine.now_ms += 101
    machine.begin_entry()
    stored_count = machine.state.keyspace.get(0, b"h").count
    assert FIELD_COUNT - TIMER_BUDGET_UNITS <= stored_count < FIELD_COUNT
    assert machine("HLEN h") == 1
    assert machine("HGETALL h") == {"kept": "1"}
    assert machine("HSCAN h 0 COUNT 5000") == ["0", ["kept", "1"]]
    assert machine("HMGET h 999 kept") == [None, "1"]
    assert machine("HRANDFIELD h 5") == ["kept"]
    assert machine("HRANDFIELD h -2") == ["kept", "kept"]
    assert machine("HINCRBY h 999 5") == 5
    assert machine("HDEL h 998") == 0
    machine.advance_time(0)
    assert machine("HGETALL h") == {"kept": "1", "999": "5"}
    assert count_records(machine, TIMERS) == 0


def test_del_frees_field_timers_in_the_background(machine):
    add_expiring_fields(machine, YEAR_MS)
    machine.reopen()
    start_units = machine.state.preemption.work_units
    assert machine("DEL h") == 1
    assert machine.state.preemption.work_units - start_units < 100
    machine("HSET h 0 new")
    machine.advance_time(1)
    assert count_records(machine, TIMERS) == 0
    assert machine("HGETALL h") == {"0": "new"}


def test_timer_of_flushed_hash_does_not_affect_its_successor(machine):
    machine("HSETEX h PX 100 FIELDS 1 f old")
    machine("FLUSHDB")
    machine("HSET h f new")
    machine.advance_time(200)
    assert machine("HGET h f") == "new"
    assert count_records(machine, TIMERS) == 0


def test_correction_reveals_fields_that_a_clock_jump_expired(machine):
    add_expiring_fields(machine, 3_600_000)
    restart_after_jump(machine, YEAR_MS)
    assert machine("HLEN h") == 0
    assert machine("HDEL h 0") == 0
    correct_clock(machine, YEAR_MS)
    machine.advance_time(DELETION_DELAY_MS)
    assert machine("HLEN h") == FIELD_COUNT - 1
    assert machine("HPEXPIRETIME h FIELDS 2 0 1") == [-2, START_MS + 3_600_000]
    machine.advance_time(3_600_000)
    assert machine("DBSIZE") == 0


def test_field_expiry_follows_correction_as_key_expiry_does(machine):
    correct_clock(machine, YEAR_MS)
    unix_ms = machine.state.keyspace.get_unix_ms() + 5_000_000
    for name, option in [("relative", "PX 5000000"), ("absolute", f"PXAT {unix_ms}")]:
        machine(f"SET {name} v {option}")
        machine(f"HSETEX h {option} FIELDS 1 {name} v")
    correct_clock(machine, YEAR_MS - 1_000_000)
    key_ttls = [machine("PTTL relative"), machine("PTTL absolute")]
    assert machine("HPTTL h FIELDS 2 relative absolute") == key_ttls == [4_999_000, 3_999_000]


@pytest.mark.parametrize("seed", range(5))
def test_changed_expiries_fire_on_time_and_leave_no_timers(machine, seed):
    """Extending the first timer of a hash leaves only a lower bound at the head of its queue."""
    rng, expiries_ms = random.Random(seed), {}
    for _ in range(300):
        field, ttl_ms = rng.choice("abcd"), rng.choice([5, 40, 300, YEAR_MS])
        action = rng.choice(["set", "set", "set", "delete", "wait", "wait", "reopen"])
        if action == "set":
            machine("HSETEX", "h", "PX", ttl_ms, "FIELDS", 1, field, "v")
            expiries_ms[field] = machine.now_ms + ttl_ms
        elif action == "delete":
            machine("HDEL", "h", field)
            expiries_ms.pop(field, None)
        elif action == "wait":
            machine.advance_time(rng.randrange(60))
            expiries_ms = {name: ms for name, ms in expiries_ms.items() if ms >= machine.now_ms}
        else:
            machine.reopen()
        value = machine.state.keyspace.get(0, b"h")
        assert machine("HLEN h") == (value.count if value else 0) == len(expiries_ms)
        assert bool(machine.state.records.scan_prefix(TIMERS)) == bool(expiries_ms)


@pytest.mark.parametrize("command", ["DEL h", "HPERSIST h FIELDS 1 f"])
def test_extended_field_leaves_no_timer_once_its_expiry_is_removed(machine, command):
    for ttl_ms in (YEAR_MS, 2 * YEAR_MS):
        machine("HSETEX", "h", "PX", ttl_ms, "FIELDS", 1, "f", "v")
    machine(command)
    machine.advance_time(1)
    assert count_records(machine, TIMERS) == 0


@pytest.mark.parametrize("command", ["DEL h", "HPERSIST h FIELDS 1 c", "HPEXPIRE h 1 FIELDS 1 c"])
def test_removing_the_first_expiries_needs_no_scan_and_leaves_no_timer(
    machine, monkeypatch, command
):
    for index, field in enumerate("abc"):
        machine("HSETEX", "h", "PX", YEAR_MS + index, "FIELDS", 1, field, "v")
    with monkeypatch.context() as patch:
        patch.delattr(OwnerQueue, "requeue")
        assert machine("HPERSIST h FIELDS 2 a b") == [1, 1]
    machine(command)
    machine.advance_time(2)
    assert count_records(machine, TIMERS) == 0


def test_one_entry_requeues_a_bounded_number_of_extended_hashes(machine):
    for key in range(2 * TIMER_BUDGET_UNITS):
        for ttl_ms in (100, YEAR_MS):
            machine("HSETEX", key, "PX", ttl_ms, "FIELDS", 1, "f", "v")
    machine.now_ms += 101
    machine.begin_entry()
    assert machine.state.timers.get_next_due_ms() <= machine.now_ms
    machine.advance_time(0)
    assert machine.state.timers.get_next_due_ms() == START_MS + YEAR_MS + 1
