"""Behaviour of the group commands that a comparison with Redis cannot test."""

import pytest

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.protocol.replies import WOULD_BLOCK
from tidelog_node.state_machine import command_table


@pytest.fixture
def machine(tmp_path):
    with LocalMachine(tmp_path / "state") as machine:
        for key in "st":
            machine(f"XGROUP CREATE {key} g 0 MKSTREAM")
            for number in range(1, 6):
                machine(f"XADD {key} 1-{number} f v")
        yield machine


def get_entry_ids(reply):
    return {key: [entry[0] for entry in entries] for key, entries in reply or []}


def test_xreadgroup_maxcount_spans_streams_and_leaves_rest_undelivered(machine):
    reply = machine("XREADGROUP GROUP g c COUNT 3 MAXCOUNT 4 STREAMS s t > >")
    assert get_entry_ids(reply) == {"s": ["1-1", "1-2", "1-3"], "t": ["1-1"]}
    assert get_entry_ids(machine("XREADGROUP GROUP g c COUNT 1 STREAMS t >")) == {"t": ["1-2"]}


def test_xreadgroup_creates_no_consumer_in_stream_beyond_maxcount(machine):
    machine("XREADGROUP GROUP g c MAXCOUNT 2 STREAMS s t > >")
    assert machine("XINFO CONSUMERS t g") == []


@pytest.mark.parametrize("source", ["STREAMS s >", "STREAMS s 0", "CLAIM 0 STREAMS s >"])
def test_xreadgroup_maxsize_includes_entry_that_exceeds_it(machine, source):
    was_read = source != "STREAMS s >"
    if was_read:
        machine("XREADGROUP GROUP g c STREAMS s >")
    assert get_entry_ids(machine(f"XREADGROUP GROUP g c MAXSIZE 50 {source}")) == {
        "s": ["1-1", "1-2"]
    }
    counts = [row[3] for row in machine("XPENDING s g - + 9")]
    assert counts == ([2, 2, 1, 1, 1] if was_read else [1, 1])


def test_xack_counts_repeated_or_noncanonical_id_once(machine):
    machine("XREADGROUP GROUP g c STREAMS s >")
    assert machine("XACK s g 1-1 1-2 1-2 1-3 00000000000000000001-4 1") == 4
    assert machine("XACK s g 1-5 1-x").startswith("ERR Invalid stream ID")
    assert machine("XPENDING s g")[:3] == [1, "1-5", "1-5"]


def test_xnack_rejects_numids_beyond_32_bits(machine):
    assert machine("XNACK s g FAIL IDS 2147483648 1-1") == "ERR numids must be a positive integer"
    assert machine("XNACK s g FAIL IDS 2147483647 1-1") == "ERR number of IDs doesn't match numids"


def test_xgroup_long_names_survive_restart(machine):
    group, consumer = "g" * 5000, "c" * 5000
    machine(f"XGROUP CREATE s {group} 0")
    machine(f"XREADGROUP GROUP {group} {consumer} COUNT 2 STREAMS s >")
    machine.reopen()
    assert machine(f"XPENDING s {group}") == [2, "1-1", "1-2", [[consumer, "2"]]]


def test_group_follows_rename_and_is_deleted_with_stream(machine):
    machine("XREADGROUP GROUP g c STREAMS s >")
    machine("RENAME s u")
    assert machine("XPENDING u g")[0] == 5
    machine("DEL u")
    machine("XGROUP CREATE u g 0 MKSTREAM")
    machine.reopen()
    assert machine("XPENDING u g")[0] == 0


def test_xgroup_destroy_leaves_no_records(machine):
    def list_records():
        machine.collect_garbage()
        return machine.state.records.scan_keys(b"O", b"P", 10**6)

    before = list_records()
    machine("XGROUP CREATE s h 0")
    machine("XREADGROUP GROUP h c STREAMS s >")
    assert len(list_records()) > len(before)
    machine("XGROUP DESTROY s h")
    assert list_records() == before


def test_xreadgroup_lazy_history_reply_is_unaffected_by_later_trim(machine):
    value = "x" * 4000
    for number in range(400):
        machine(f"XADD s 2-{number} f {value}")
    machine("XREADGROUP GROUP g c STREAMS s >")
    machine("XDEL s 2-200")
    reply = machine.submit(
        command_table.parse_request(0, build_args("XREADGROUP GROUP g c STREAMS s 1-5"))
    )
    machine("XTRIM s MAXLEN 0")
    machine.write_checkpoint()
    expected = [[f"2-{n}", None if n == 200 else ["f", value]] for n in range(400)]
    assert to_plain(reply) == [["s", expected]]


def test_pending_list_search_loads_few_pages(machine):
    for number in range(2, 6000):
        machine(f"XADD s {number}-0 f v")
    machine("XREADGROUP GROUP g c STREAMS s >")
    machine("XCLAIM s g rare 0 5000-0 IDLE 900 JUSTID")
    for command, expected_length in [
        ("XPENDING s g - + 10 rare", 1),
        ("XPENDING s g IDLE 500 - + 10", 1),
        ("XREADGROUP GROUP g d CLAIM 500 STREAMS s >", 1),
        ("XAUTOCLAIM s g e 0 3000-0 COUNT 5", 3),
    ]:
        machine.reopen()
        assert len(machine(command)) == expected_length
        assert machine.state.streams.group_cache.weight < 600, command


def test_xreadgroup_blocked_claim_computes_wake_time_without_deleted_entries(machine):
    start_ms = machine.now_ms
    machine("XREADGROUP GROUP g c COUNT 1 STREAMS s >")
    machine.advance_time(30)
    machine("XREADGROUP GROUP g c STREAMS s >")
    read = command_table.parse_request(
        0, build_args("XREADGROUP GROUP g d BLOCK 0 CLAIM 100 STREAMS s >")
    )
    assert machine.submit(read) is WOULD_BLOCK
    assert machine.machine.get_claim_due_ms(read, b"s") == start_ms + 100
    machine("XDEL s 1-1")
    assert machine.machine.get_claim_due_ms(read, b"s") == start_ms + 130
    machine.advance_time(99)
    assert machine.machine.count_deliverable(read, b"s", 9) == 0
    machine.advance_time(1)
    assert machine.machine.count_deliverable(read, b"s", 9) == 4


def test_group_health_reports_lag_where_xinfo_has_none(machine):
    machine("XREADGROUP GROUP g c COUNT 2 STREAMS s >")
    machine("XNACK s g FAIL IDS 1 1-1")
    machine("XDEL s 1-4")
    assert machine("XINFO GROUPS s")[0]["lag"] is None
    stream = machine.state.keyspace.get(0, b"s")
    (health,) = machine.state.streams.get_group_health(stream, machine.now_ms + 70)
    assert (health.lag, health.pending_count, health.oldest_pending_age_ms) == (2, 2, 70)
