"""COPY, DUMP and RESTORE reproduce a value of any type, and no payload can do harm."""

import random

import pytest

from tests.support.machine import ErrorText, LocalMachine
from tidelog_node.commands.dump.items import decode_payload, encode_payload
from tidelog_node.limits import MIB
from tidelog_node.preemption import Preemption

STREAM_COMMANDS = [
    "XPOLICY SET * GROUP g ORDERBY key DEADLETTER dead",
    "XGROUP CREATE k g 0 MKSTREAM",
    "XGROUP CREATE k unordered $",
    *(f"XADD k {number}-0 key {key}" for number, key in enumerate("abcdaabd", 1)),
    "XREADGROUP GROUP g alice STREAMS k >",
    "XGROUP CREATECONSUMER k g idle",
    "XNACK k g FAIL IDS 1 2 DELAY 500 REASON busy",
    "XNACK k g FATAL IDS 1 4",
    "XDEL k 3 4",
    "XREDRIVE dead k g",
]
# The commands that build the key `k`, and those that show all of it.
CASES = {
    "empty string": ([("SET", "k", "")], ["GET {}"]),
    "bitmap": (["SETBIT k 5000000 1", "SETBIT k 3 1"], ["STRLEN {}", "DIGEST {}"]),
    "hash": (
        [("HSET", "k", *range(1200), "big", "v" * 9000), "HPEXPIRE k 5000 FIELDS 1 2"],
        ["HGETALL {}", "HPTTL {} FIELDS 2 0 2"],
    ),
    "list": ([("RPUSH", "k", *range(300), "v" * 9000)], ["LRANGE {} 0 -1"]),
    "set": (["SADD k 3 1 2"], ["SSCAN {} 0"]),
    "zset": (
        [("ZADD", "k", "-inf", "m" * 300, 0.1, "a", 1e300, "b")],
        ["ZRANK {} a", "ZSCAN {} 0"],
    ),
    "stream": (STREAM_COMMANDS, ["XINFO STREAM {} FULL COUNT 0", "XINFO GROUPS {}"]),
}


def run_commands(machine, commands):
    for command in commands:
        reply = machine(command) if isinstance(command, str) else machine(*command)
        assert not isinstance(reply, ErrorText), reply


def dump_key(machine, key):
    return machine("DUMP", key).encode("latin-1")


@pytest.mark.parametrize("uses_copy", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_new_key_equals_original(machine, name, uses_copy):
    commands, queries = CASES[name]
    run_commands(machine, [*commands, "PEXPIRE k 9000", "SET new old"])
    machine.advance_time(10)
    if uses_copy:
        assert (machine("COPY k new"), machine("COPY k new REPLACE")) == (0, 1)
    else:
        assert machine("RESTORE", "new", 8990, dump_key(machine, "k")).startswith("BUSYKEY")
        assert machine("RESTORE", "new", 8990, dump_key(machine, "k"), "REPLACE") == "OK"
    expected = [machine(query.format("k")) for query in [*queries, "PTTL {}", "TYPE {}"]]
    machine("DEL k")
    machine.reopen()
    assert [machine(query.format("new")) for query in [*queries, "PTTL {}", "TYPE {}"]] == expected


@pytest.mark.parametrize("key", ["k", "new"])
def test_copy_of_ordered_group_delivers_in_same_order(machine, key):
    run_commands(machine, [*STREAM_COMMANDS, "COPY k new"])
    machine.advance_time(500)
    machine("XACK", key, "g", 1)
    deliveries = []
    while reply := machine(f"XREADGROUP GROUP g bob STREAMS {key} >"):
        deliveries.append([f"{entry_id}:{fields[1]}" for entry_id, fields in reply[0][1]])
        machine("XACK", key, "g", *[entry_id for entry_id, _ in reply[0][1]])
    # The redriven entry 4 joined the end of its key's queue.
    assert deliveries == [["2-0:b", "5-0:a", "8-0:d"], ["4-0:d", "6-0:a", "7-0:b"]]


def test_copy_keeps_queues_after_orderby_is_removed(machine):
    append_commands = [f"XADD k {number}-0 key {'ab'[number % 2]}" for number in range(1, 81)]
    read_command = "XREADGROUP GROUP g c STREAMS {} >"
    run_commands(machine, [*STREAM_COMMANDS[:2], *append_commands, read_command.format("k")])
    run_commands(machine, ["XPOLICY DEL * GROUP g", "COPY k first", "COPY first new"])
    assert machine(read_command.format("new")) is None
    for number in range(1, 79):
        machine("XACK", "new", "g", number)
        assert machine(read_command.format("new"))[0][1][0][0] == f"{number + 2}-0"


@pytest.mark.parametrize("name", ["hash", "zset", "stream"])
def test_mutated_payload_is_rejected_or_gives_usable_value(tmp_path, name):
    rng, (commands, queries) = random.Random(name), CASES[name]
    replacements = [
        b"",
        b"+",
        b"-2",
        b"-1",
        b"0",
        b"1",
        b"2",
        b"1-0",
        b"5-0",
        b"x" * 600,
        b"9" * 18,
    ]
    outcomes = set()
    with LocalMachine(tmp_path) as machine:
        run_commands(machine, ["HSETEX k PX 99 FIELDS 2 a b c d"] if name == "hash" else commands)
        items = decode_payload(dump_key(machine, "k"), Preemption())
        for _ in range(400):
            mutated = list(items)
            index = rng.randrange(len(items))
            mutated[index : index + 1] = rng.choices(replacements, k=rng.choice([0, 1, 1, 1, 2]))
            machine("SET new old")
            reply = machine("RESTORE", "new", 0, encode_payload(mutated, Preemption()), "REPLACE")
            outcomes.add(reply)
            if reply != "OK":
                assert machine("GET new") == "old"
                continue
            for query in [*queries, "XREADGROUP GROUP g c STREAMS {} >", "XACK {} g 1 2 5 7 8"]:
                machine(query.format("new"))
            machine.state.save()
    assert outcomes == {"OK", "ERR Bad data format"}


def test_damaged_payload_is_rejected(machine):
    machine("SET k value")
    payload = dump_key(machine, "k").replace(b"value", b"VALUE")
    assert machine("RESTORE", "new", 0, payload) == "ERR DUMP payload version or checksum are wrong"


def test_value_beyond_limits_is_neither_dumped_nor_copied(machine):
    machine("SETRANGE", "k", 16 * MIB, "x")
    machine.state.keyspace.copy_budget.max_bytes = MIB
    assert "the most that RESTORE accepts" in machine("DUMP k")
    assert "more than the limit" in machine("COPY k new")
    assert machine("EXISTS new") == 0


@pytest.mark.parametrize("key_count", [0, 3, 60])
def test_randomkey_returns_every_key_and_no_other(machine, key_count):
    run_commands(machine, [f"SET {number} v" for number in range(200)])
    machine("DEL", *range(key_count, 200))
    keys = {machine("RANDOMKEY") for _ in range(30 * key_count + 1)}
    assert keys == ({str(number) for number in range(key_count)} or {None})
