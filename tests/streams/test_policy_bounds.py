"""The work and memory of policies, dead letters and schedules, under extreme arguments."""

import random

import pytest

from tests.support.machine import build_args, to_plain
from tidelog_node.limits import MIB
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine import command_table
from tidelog_node.streams.policies.patterns import PatternIndex, PolicyPattern
from tidelog_node.versions import VERSION_1, VERSION_2

LARGE_ENTRY_COUNT = 40
MAX_DIRTY_BYTES = 18 * MIB


def add_large_entries(machine, count=LARGE_ENTRY_COUNT):
    machine("XPOLICY SET s GROUP g MAXDELIVERIES 1 DEADLETTER dead")
    machine("XGROUP CREATE s g 0 MKSTREAM")
    entry_ids = [f"1-{sequence}" for sequence in range(1, count + 1)]
    for entry_id in entry_ids:
        machine("XADD", "s", entry_id, "f", bytes(MIB))
    machine("XREADGROUP GROUP g c STREAMS s >")
    return entry_ids


def apply_entry(machine, commands):
    """Run `commands` as one log entry. Check its memory, and return the replies."""
    machine.write_checkpoint()
    machine.begin_entry()
    requests = [command_table.parse_request(0, build_args(command)) for command in commands]
    replies = [to_plain(machine.machine.execute(request, True)) for request in requests]
    assert machine.machine.get_dirty_bytes() < MAX_DIRTY_BYTES
    return replies


def drain_dead_letters(machine):
    while machine.machine.get_next_due_ms():
        apply_entry(machine, [])
    return [(fields[5], fields[9]) for _, fields in machine("XRANGE dead - +")]


def measure_work(machine, command):
    initial_work_units = machine.state.preemption.work_units
    reply = machine(command)
    return reply, machine.state.preemption.work_units - initial_work_units


def test_xnack_of_repeated_id_creates_one_dead_letter(machine):
    add_large_entries(machine, 1)
    assert apply_entry(machine, [f"XNACK s g FATAL IDS 5000 {'1-1 ' * 5000} FORCE"]) == [5000]
    assert drain_dead_letters(machine) == [("1-1", "1")]


def test_xnack_of_repeated_id_is_not_proposed_at_version_1():
    request = command_table.parse_request(
        0, build_args(f"XNACK s g FATAL IDS 50 {'1-1 ' * 50} FORCE")
    )
    request.check_proposal(VERSION_2)
    with pytest.raises(CommandError) as raised:
        request.check_proposal(VERSION_1)
    assert b"needs cluster version 2" in raised.value.text


def test_xclaim_commands_of_one_log_entry_share_dead_letter_limit(machine):
    entry_ids = add_large_entries(machine)
    apply_entry(machine, [f"XCLAIM s g other 0 {entry_id}" for entry_id in entry_ids])
    assert drain_dead_letters(machine) == [(entry_id, "1") for entry_id in entry_ids]


def test_xredrive_moves_large_entries_in_bounded_steps(machine):
    entry_ids = add_large_entries(machine)
    command = f"XNACK s g FATAL IDS {LARGE_ENTRY_COUNT} {' '.join(entry_ids)}"
    assert machine(command) == LARGE_ENTRY_COUNT
    assert drain_dead_letters(machine) == [(entry_id, "1") for entry_id in entry_ids]
    assert machine("XPENDING s g")[0] == 0
    replies = apply_entry(machine, ["XREDRIVE dead s g COUNT 4"] * 10)
    assert [redriven for _, redriven, _ in replies] == [4] * 4 + [0] * 6
    assert machine(f"XREDRIVE dead s g START {replies[-1][0]} COUNT 3")[1] == 3


def test_xscheduled_ends_page_at_64_mib(machine):
    for _ in range(6):
        machine("XSCHEDULE", "s", "DELAY", 1000, "f", bytes(15 * MIB))
    handles = [row[0] for row in machine("XSCHEDULED s COUNT 100000")]
    assert len(handles) == 5
    assert len(machine(f"XSCHEDULED s AFTER {handles[-1]}")) == 1


@pytest.mark.parametrize("command", ["XDELEX s ACKED", "XDELEX s DELREF", "XACKDEL s g0 ACKED"])
def test_xdelex_work_is_not_groups_times_ids(machine, command):
    machine("XADD s 1-1 f v")
    for index in range(200):
        machine(f"XGROUP CREATE s g{index} 0")
        machine(f"XREADGROUP GROUP g{index} c STREAMS s >")
    entry_ids = ["1-1"] * 1000 + [f"0-{sequence}" for sequence in range(1, 1001)]
    reply, work_units = measure_work(machine, f"{command} IDS 2000 {' '.join(entry_ids)}")
    assert reply[0] == (1 if "DELREF" in command else 2)
    assert work_units < 20_000


@pytest.mark.parametrize(
    "template",
    [
        "tenant:{}:* MAXLEN 1",
        "*:{}:* MAXLEN 1",
        "tenant:*:{} MAXLEN 1",
        "* GROUP g:{}:* DEADLETTER d",
    ],
)
def test_xpolicy_get_work_ignores_other_patterns(machine, template):
    for index in range(1000):
        machine(f"XPOLICY SET {template.format(index)}")
    group = "GROUP g:777:x" if "GROUP" in template else ""
    reply, work_units = measure_work(machine, f"XPOLICY GET tenant:777:777 {group}")
    assert "777" in reply["group" if group else "pattern"]
    assert work_units < 100


def test_xpolicy_set_repeated_in_one_entry_defers_reconciliation(machine):
    for index in range(128):
        machine(f"XADD s{index} * f v")
    initial_work_units = machine.state.preemption.work_units
    apply_entry(machine, ["XPOLICY SET other* MAXLEN 1"] * 500 + ["XPOLICY SET s* MAXBYTES 1"])
    assert machine.state.preemption.work_units - initial_work_units < 50_000
    machine.advance_time(1)
    assert machine("XLEN s0") == 0


@pytest.mark.parametrize(("group_count", "consumer_count"), [(2, 3000), (1500, 2)])
def test_xpolicy_set_reconciles_many_consumers_in_steps(machine, group_count, consumer_count):
    for group in range(group_count):
        machine(f"XGROUP CREATE s g{group} 0 MKSTREAM")
        for consumer in range(consumer_count):
            machine(f"XGROUP CREATECONSUMER s g{group} c{consumer}")
    machine("XGROUP DELCONSUMER s g0 c0")
    _, work_units = measure_work(machine, "XPOLICY SET s GROUP * CONSUMERTTL 1000")
    assert work_units < 10_000
    for _ in range(50):
        machine.advance_time(1)
    machine.advance_time(950)
    assert {group["consumers"] for group in machine("XINFO GROUPS s")} == {0}


def test_xpolicy_set_rejects_long_factor():
    request = command_table.parse_request(
        0, build_args(f"XPOLICY SET s GROUP g REDELIVER 1 BACKOFF 1.{'0' * 2000} 5")
    )
    with pytest.raises(CommandError) as raised:
        request.check_proposal(VERSION_2)
    assert raised.value.text == b"ERR an XPOLICY argument holds at most 1024 bytes"


@pytest.mark.parametrize("seed", range(3))
def test_pattern_index_matches_linear_search(seed):
    generator = random.Random(seed)
    tokens = [b"a", b"b", b"ab", b"abbaabba", b"*", b"*", b"?", b"[ab]", b"[^a]", b"\\a", b"?" * 17]
    index = PatternIndex(Preemption())
    patterns = {}
    for _ in range(400):
        text = b"".join(generator.choices(tokens, k=generator.randint(0, 4)))
        if text in patterns:
            index.remove(patterns.pop(text))
        else:
            patterns[text] = PolicyPattern(text)
            index.add(patterns[text])
        name = b"".join(generator.choices(tokens[:4], k=generator.randint(0, 6)))
        matches = [pattern for pattern in patterns.values() if pattern.get_glob().matches(name)]
        assert index.find_matches(name) == sorted(matches, key=lambda pattern: pattern.rank)
