"""Long strings: commands on their keys do not copy them, and replies that hold them are limited."""

import tracemalloc

import pytest

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.keyspace.layout import VALUE_DATA
from tidelog_node.limits import MIB
from tidelog_node.state_machine import command_table
from tidelog_node.state_machine.transaction import build_transaction as transaction


def build_transaction(commands):
    return transaction(
        0, [command_table.parse_request(0, build_args(command)) for command in commands]
    )


def store_strings(machine, count, size):
    for index in range(count):
        machine("SET", index, bytes([index]) * size)
    machine.reopen()


def measure_peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "command",
    ["EXPIRE {} 100", "RENAME {0} new{0}", "DEL {}", "GETDEL {}", "SET {} v NX GET", "INCR {}"],
)
def test_transaction_on_long_strings_loads_none_on_a_follower(machine, command):
    store_strings(machine, 8, MIB)

    def apply_and_save():
        machine.apply_as_follower(build_transaction(command.format(index) for index in range(8)))
        machine.state.save()

    assert measure_peak_bytes(apply_and_save) < MIB


def test_exists_over_version_1_strings_loads_each_once_in_bounded_memory(tmp_path):
    with LocalMachine(tmp_path / "state", cluster_version=1) as machine:
        store_strings(machine, 64, MIB)
        replies = []
        peak_bytes = measure_peak_bytes(
            lambda: replies.append(machine("EXISTS", *[*range(64)] * 9))
        )
        assert replies == [64 * 9]
        assert peak_bytes < 32 * MIB
        assert machine.state.preemption.work_units < 2 * 64 * MIB // 2048


@pytest.mark.parametrize(("set_version", "run_version"), [(1, 1), (1, 2), (2, 2)])
def test_string_with_long_value_survives_eviction_and_key_changes(
    tmp_path, set_version, run_version
):
    data = "x" * 5000
    with (
        LocalMachine(tmp_path / "a", cluster_version=set_version) as cached,
        LocalMachine(tmp_path / "b", cluster_version=set_version) as evicting,
    ):
        for machine in (cached, evicting):
            machine("SET", "a", data)
            machine.state.raise_cluster_version(run_version)
        for command, key, expected in [
            ("EXPIRE a 100", "a", data),
            ("RENAME a b", "b", data),
            ("PERSIST b", "b", data),
            ("SET b short", "b", "short"),
            (f"SET b {data}", "b", data),
            ("DEL b", "b", None),
        ]:
            evicting.reopen()
            if value := evicting.state.keyspace.get(0, build_args(command)[1]):
                value.release_data()
            for machine in (cached, evicting):
                machine(command)
                assert machine("GET", key) == expected
            assert cached.compute_digest() == evicting.compute_digest()
        assert cached.state.records.scan_prefix(VALUE_DATA) == []


def test_expire_converts_a_bounded_size_of_version_1_strings_per_log_entry(tmp_path):
    with LocalMachine(tmp_path / "state", cluster_version=1) as machine:
        data = bytes(16 * MIB)
        for index in range(17):
            machine("SET", index, data)
        machine.state.raise_cluster_version(2)
        request = build_transaction(f"EXPIRE {index} 100" for index in range(17))
        *replies, error = to_plain(machine.submit(request))
        assert replies == [1] * 16
        assert error.startswith("TRYAGAIN ")
        assert machine("TTL 16") == -1
        assert machine("EXPIRE 16 100") == 1


def test_mget_of_a_repeated_key_is_rejected_over_the_reply_limit(machine):
    store_strings(machine, 1, MIB)
    assert (
        len(machine.submit(command_table.parse_request(0, build_args("MGET", *[0] * 256)))) == 256
    )
    assert machine("MGET", *[0] * 257).startswith("ERR the reply would hold more than 268435456")


def test_getdel_over_the_reply_limit_keeps_its_key_on_every_replica(tmp_path):
    with LocalMachine(tmp_path / "a") as proposer, LocalMachine(tmp_path / "b") as follower:
        for machine in (proposer, follower):
            store_strings(machine, 3, 2000)
            machine.state.cache.reply_limit.max_bytes = 4000
        request = build_transaction(["GET 0", "GET 1", "GETDEL 0", "GETDEL 1", "GETDEL 2"])
        *strings, error = to_plain(proposer.submit(request))
        follower.apply_as_follower(request)
        assert strings == ["\0" * 2000, "\1" * 2000] * 2
        assert error.startswith("ERR the reply would hold")
        assert follower("KEYS *") == ["2"]
        assert proposer.compute_digest() == follower.compute_digest()
