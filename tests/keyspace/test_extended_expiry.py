"""An extended expiry leaves its timer where it is, and behaves as if it had moved it."""

import random

import pytest

from tests.support.clock_steps import correct_clock, restart_after_jump
from tests.support.machine import LocalMachine
from tidelog_node.keyspace.layout import TIMERS
from tidelog_node.keyspace.timers import decode_timer

HOUR_MS = 3_600_000


def list_due_times(machine):
    return [decode_timer(*row).due_ms for row in machine.state.records.scan_prefix(TIMERS)]


@pytest.mark.parametrize("command", ["PEXPIRE k 5000", "SET k v PX 5000", "PSETEX k 5000 v"])
def test_timer_moves_only_when_it_is_due(machine, command):
    start_ms = machine.now_ms
    machine("SET k v PX 1000")
    machine(command)
    machine.reopen()
    assert list_due_times(machine) == [start_ms + 1001]
    version = machine.state.keyspace.get_watch_version(0, b"k")

    machine.advance_time(1001)
    assert list_due_times(machine) == [start_ms + 5001]
    assert machine.state.keyspace.get_watch_version(0, b"k") == version
    machine.reopen()
    machine.advance_time(3999)
    assert machine("GET k") == "v"
    machine.advance_time(1)
    assert (machine("DBSIZE"), list_due_times(machine)) == (0, [])


@pytest.mark.parametrize("seed", range(5))
def test_each_expiring_key_has_one_timer_and_expires_on_time(machine, tmp_path, seed):
    rng = random.Random(seed)
    expiries = {}
    with LocalMachine(tmp_path / "replica") as replica:
        for _ in range(400):
            key, other_key, ttl_ms = rng.choice("abcd"), rng.choice("abcd"), rng.randint(1, 60)
            name = rng.choice(["SET", "PEXPIRE", "PEXPIRE", "PERSIST", "DEL", "RENAME", "HSET"])
            args = {
                "SET": f"v PX {ttl_ms}",
                "PEXPIRE": ttl_ms,
                "RENAME": other_key,
                "HSET": "field v",
            }.get(name, "")
            assert machine(f"{name} {key} {args}") == replica(f"{name} {key} {args}")
            if name == "SET" or (name == "PEXPIRE" and key in expiries):
                expiries[key] = machine.now_ms + ttl_ms
            elif name == "HSET":
                expiries.setdefault(key, -1)
            elif key in expiries:
                expires_ms = expiries.pop(key)
                if name != "DEL":
                    expiries.update({key: -1} if name == "PERSIST" else {other_key: expires_ms})
            step_ms = rng.randrange(6)
            machine.advance_time(step_ms)
            replica.advance_time(step_ms)
            if rng.random() < 0.1:
                machine.reopen()
            expiries = {key: ms for key, ms in expiries.items() if not 0 < ms < machine.now_ms}
            assert {key: machine("PEXPIRETIME", key) for key in expiries} == expiries
            assert machine("DBSIZE") == len(expiries)
            assert len(list_due_times(machine)) == sum(ms > 0 for ms in expiries.values())
        assert machine.compute_digest() == replica.compute_digest()


@pytest.mark.parametrize("is_absolute", [False, True])
@pytest.mark.parametrize("is_extended_before_jump", [False, True])
def test_clock_correction_treats_extended_expiry_like_new_one(
    machine, is_absolute, is_extended_before_jump
):
    jump_ms = 100 * HOUR_MS

    def set_expiries():
        for key in ("extended", "new"):
            if is_absolute:
                assert machine("PEXPIREAT", key, machine.now_ms + 2 * HOUR_MS) == 1
            else:
                assert machine("PEXPIRE", key, 2 * HOUR_MS) == 1

    if not is_extended_before_jump:
        restart_after_jump(machine, jump_ms)
    machine(f"SET extended v PX {HOUR_MS}")
    machine("SET new v")
    set_expiries()
    if is_extended_before_jump:
        restart_after_jump(machine, jump_ms)
    correct_clock(machine, jump_ms)

    ttl_ms = machine("PTTL new")
    assert machine("PTTL extended") == ttl_ms > HOUR_MS
    machine.advance_time(ttl_ms)
    assert machine("DBSIZE") == 2
    machine.advance_time(1)
    assert (machine("DBSIZE"), list_due_times(machine)) == (0, [])
