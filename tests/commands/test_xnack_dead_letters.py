"""A successful XNACK has created its dead letters, whatever deletes the entries next."""

import pytest

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.limits import MIB
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.versions import VERSION_1, VERSION_2


def add_pending_entries(machine, entry_count, value_bytes):
    machine("XPOLICY SET s GROUP g MAXDELIVERIES 1 DEADLETTER dead")
    machine("XGROUP CREATE s g 0 MKSTREAM")
    entry_ids = [machine("XADD", "s", "*", "f", bytes(value_bytes)) for _ in range(entry_count)]
    machine("XREADGROUP GROUP g c STREAMS s >")
    return entry_ids


def build_xnack(entry_ids, mode="FATAL"):
    return f"XNACK s g {mode} IDS {len(entry_ids)} {' '.join(entry_ids)}"


def apply_in_one_log_entry(machine, commands):
    machine.begin_entry()
    requests = [parse_request(0, build_args(command)) for command in commands]
    return [to_plain(machine.machine.execute(request, True)) for request in requests]


@pytest.mark.parametrize("mode", ["FATAL", "FAIL"])
def test_xnack_then_xtrim_loses_no_dead_letter(tmp_path, mode):
    with LocalMachine(tmp_path / "store", 65536) as machine:
        entry_ids = add_pending_entries(machine, 150, 200_000)
        commands = [build_xnack(entry_ids, mode), "XTRIM s MAXLEN 0"]
        assert apply_in_one_log_entry(machine, commands) == [150, 150]
        assert machine("XLEN dead") == 150


def test_xnack_over_128_mib_is_rejected_before_any_change(tmp_path):
    with LocalMachine(tmp_path / "store", cluster_version=VERSION_2) as machine:
        entry_ids = add_pending_entries(machine, 9, 15 * MIB)
        commands = [
            build_xnack(entry_ids),
            build_xnack(entry_ids[:7]),
            build_xnack(entry_ids[7:]),
            build_xnack(entry_ids[7:8] * 20),
        ]
        too_large, first_count, over_total, last_count = apply_in_one_log_entry(machine, commands)
        assert too_large.startswith("ERR the 9 dead letters of this XNACK exceed 128 MiB")
        assert over_total.startswith("TRYAGAIN ")
        assert (first_count, last_count, machine("XLEN dead")) == (7, 1, 8)
        assert [row[:2] for row in machine("XPENDING s g - + 10")] == [[entry_ids[8], "c"]]
        assert machine(build_xnack(entry_ids[8:])) == 1
        assert machine("XLEN dead") == 9


def test_xnack_has_no_limit_at_version_1(tmp_path):
    with LocalMachine(tmp_path / "store", cluster_version=VERSION_1) as machine:
        entry_ids = add_pending_entries(machine, 9, 15 * MIB)
        assert machine(build_xnack(entry_ids)) == 9
        assert machine("XLEN dead") == 9
