"""Long strings that are modified in parts: their cost, their storage and the copy budget."""

import pytest

from tests.support.machine import build_args
from tidelog_node.keyspace.layout import VALUE_DATA
from tidelog_node.limits import MIB
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.state_machine.transaction import build_transaction

LAST_BIT = 2**32 - 1


def run_transaction(machine, *commands):
    return machine.submit(build_transaction(0, [parse_request(0, build_args(c)) for c in commands]))


@pytest.mark.parametrize(
    "command", ["SETBIT k 77 1", "APPEND k x", "SETRANGE k 5000 x", "BITFIELD k INCRBY u8 9 1"]
)
def test_partial_write_does_not_rewrite_long_string(machine, command):
    machine("SET", "k", b"v" * MIB)
    machine("APPEND k x")
    machine.reopen()
    machine(command)
    assert machine.state.records.changed_bytes < 4096


def test_sparse_bitmap_stores_only_set_bits_and_survives_reopen(machine):
    machine(f"SETBIT k {LAST_BIT} 1")
    machine("EXPIRE k 100")
    machine("SETBIT k 3 1")
    machine.reopen()
    assert len(machine.state.records.scan_prefix(VALUE_DATA)) == 2
    assert machine("STRLEN k") == 512 * MIB
    assert machine("BITPOS k 1 -1000") == LAST_BIT
    assert machine("BITCOUNT k 0 1000") == 1
    assert machine("TTL k") == 100
    assert "request fewer" in machine("GET k")


@pytest.mark.parametrize("command", ["DEL k", "SET k short", "BITOP AND k missing"])
def test_replacing_chunked_string_frees_its_records(machine, command):
    machine("SETRANGE", "k", 0, b"v" * 10_000)
    machine(command)
    machine.write_checkpoint()
    machine.write_checkpoint()
    assert machine.state.records.scan_prefix(VALUE_DATA) == []


def test_bitop_beyond_copy_budget_changes_nothing(machine):
    machine(f"SETBIT k {LAST_BIT} 1")
    machine("SET result old")
    assert "the limit is 268435456" in machine("BITOP NOT result k")
    assert machine("GET result") == "old"


def test_copy_budget_covers_one_log_entry(machine):
    machine.state.keyspace.copy_budget.max_bytes = 25_000
    machine("SET", "k", b"v" * 10_000)
    replies = run_transaction(machine, "BITOP NOT a k", "BITOP NOT b k", "BITOP NOT c k")
    assert replies[:2] == [10_000, 10_000]
    assert isinstance(replies[2], CommandError) and replies[2].text.startswith(b"TRYAGAIN")
    assert machine("EXISTS c") == 0
    assert machine("BITOP NOT c k") == 10_000


def test_copy_budget_counts_rewritten_chunk_once(machine):
    machine.state.keyspace.copy_budget.max_bytes = 25_000
    machine("SETBIT k 80000 1")
    assert run_transaction(machine, *[f"SETBIT k {bit} 1" for bit in range(100)]) == [0] * 100
