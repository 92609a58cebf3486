"""One key's backlog of timers does not delay another key's timer, or a read."""

import random

import pytest

from tests.support.machine import LocalMachine
from tidelog_node.versions import VERSION_2

# One log entry fires at most 512 timers.
BACKLOG_SIZE = 4000


def schedule_entries(machine):
    for index in range(BACKLOG_SIZE):
        machine(f"XSCHEDULE big DELAY {1 + index // 10} n {index}")


def set_expiring_keys(machine):
    for index in range(BACKLOG_SIZE):
        machine(f"SET big:{index} v PX 100")


def create_idle_consumers(machine):
    machine("XPOLICY SET big GROUP g CONSUMERTTL 100")
    machine("XGROUP CREATE big g 0 MKSTREAM")
    for index in range(BACKLOG_SIZE):
        machine(f"XGROUP CREATECONSUMER big g c{index}")


def deliver_for_last_time(machine):
    machine("XPOLICY SET big GROUP g REDELIVER 100 MAXDELIVERIES 1 DEADLETTER dead")
    machine("XGROUP CREATE big g 0 MKSTREAM")
    for _ in range(BACKLOG_SIZE):
        machine("XADD big * f v")
    machine("XREADGROUP GROUP g c STREAMS big >")


@pytest.mark.parametrize(
    "create_backlog",
    [schedule_entries, set_expiring_keys, create_idle_consumers, deliver_for_last_time],
)
def test_timers_of_other_keys_fire_within_two_entries(machine, create_backlog):
    create_backlog(machine)
    machine("XSCHEDULE scheduled DELAY 900 f v")
    machine("XPOLICY SET aged MAXAGE 900")
    machine("XADD aged * f v")
    machine("XPOLICY SET idle GROUP g CONSUMERTTL 900")
    machine("XGROUP CREATE idle g 0 MKSTREAM")
    machine("XGROUP CREATECONSUMER idle g c")
    machine("SET expiring v PX 900")
    machine.reopen()
    machine.now_ms += 1000
    assert machine.state.timers.is_log_behind(machine.now_ms)
    machine.begin_entry()
    machine.begin_entry()
    assert 0 < machine.machine.get_next_due_ms() <= machine.now_ms
    assert not machine.state.timers.is_log_behind(machine.now_ms)
    assert (machine("XLEN scheduled"), machine("XLEN aged")) == (1, 0)
    assert machine("XINFO CONSUMERS idle g") == []
    assert machine("GET expiring") is None


@pytest.mark.parametrize("seed", range(3))
def test_xschedule_appends_each_entry_once_and_in_order_across_upgrade(tmp_path, seed):
    generator = random.Random(seed)
    scheduled_entries = {}
    expected = {key: [] for key in "abc"}
    with LocalMachine(tmp_path / "state", cluster_version=1) as machine:
        for step in range(600):
            if step == 100:
                machine.state.raise_cluster_version(VERSION_2)
            choice = generator.random()
            if choice < 0.6:
                key, delay_ms = generator.choice("abc"), generator.randint(1, 40)
                handle = machine(f"XSCHEDULE {key} DELAY {delay_ms} n {step}")
                scheduled_entries[machine.now_ms + delay_ms, step] = (key, handle)
            elif choice < 0.8 and scheduled_entries:
                key, handle = scheduled_entries.pop(generator.choice(sorted(scheduled_entries)))
                assert machine(f"XUNSCHEDULE {key} {handle} {handle}") == 1
            elif choice < 0.81:
                machine.reopen()
            else:
                machine.advance_time(1)
                for sort_key in sorted(
                    sort_key for sort_key in scheduled_entries if sort_key[0] <= machine.now_ms
                ):
                    expected[scheduled_entries.pop(sort_key)[0]].append(sort_key[1])
                for key, steps in expected.items():
                    assert [int(row[1][1]) for row in machine(f"XRANGE {key} - +")] == steps
        for key, handle in scheduled_entries.values():
            machine(f"XUNSCHEDULE {key} {handle}")
        assert machine.state.records.scan_prefix(b"T") == []
