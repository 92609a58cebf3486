"""The work of a group command is linear in its request plus the data that it touches."""

from contextlib import contextmanager

import pytest

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.format_constants import OWNER_MASK_BITS
from tidelog_node.limits import MIB
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine import command_table
from tidelog_node.streams.groups import pending_tree_nodes
from tidelog_node.streams.stream import Stream
from tidelog_node.versions import VERSION_1, VERSION_2

ENTRY_COUNT = 20_000
CONSUMER_COUNT = 3 * OWNER_MASK_BITS
READ_NEW = "XREADGROUP GROUP g c STREAMS s >"


@pytest.fixture
def machine(tmp_path):
    with LocalMachine(tmp_path, 65536) as machine:
        yield machine


@pytest.fixture(scope="module")
def machine_with_consumers(tmp_path_factory):
    """Consumer `cN` owns the entry `N-0`, and shares its owner bit with two other consumers."""
    with LocalMachine(tmp_path_factory.mktemp("consumers"), 65536) as machine:
        add_entries(machine, CONSUMER_COUNT)
        for ms in range(1, CONSUMER_COUNT + 1):
            machine(f"XREADGROUP GROUP g c{ms} COUNT 1 STREAMS s >")
        yield machine


@pytest.fixture
def decoded_nodes(monkeypatch):
    """The ID of each tree node that is decoded."""
    node_ids = []
    decode = pending_tree_nodes.PendingNode.decode

    def record_decode(node, record):
        node_ids.append(node.node_id)
        decode(node, record)

    monkeypatch.setattr(pending_tree_nodes.PendingNode, "decode", record_decode)
    return node_ids


@contextmanager
def assert_work(machine, max_units, min_units=0):
    preemption = machine.state.preemption
    start_units = preemption.work_units
    yield
    assert min_units <= preemption.work_units - start_units <= max_units


def add_entries(machine, count, value=b"v"):
    machine("XGROUP CREATE s g 0 MKSTREAM")
    stream = machine.state.keyspace.get_typed(0, b"s", Stream)
    for ms in range(1, count + 1):
        stream.append(ms << 64, b"*2\r\n$1\r\nf\r\n$%d\r\n%b\r\n" % (len(value), value))


def parse_command(command):
    return command_table.parse_request(0, build_args(command))


def make_repeated_read(count, entry_id="0", options=""):
    return f"XREADGROUP GROUP g c {options} STREAMS {'s ' * count} {f'{entry_id} ' * count}"


@pytest.mark.parametrize(("entry_id", "options"), [("0", ""), (">", "CLAIM 0")])
def test_xreadgroup_rejects_repeated_key_before_any_change(machine, entry_id, options):
    add_entries(machine, 10)
    machine(READ_NEW)
    assert len(machine(make_repeated_read(16, entry_id, options))) == 16
    digest = machine.compute_digest()
    command = make_repeated_read(17, entry_id, options)
    assert machine(command) == "ERR XREADGROUP names 's' more than 16 times"
    assert machine.compute_digest() == digest
    with pytest.raises(CommandError, match="more than 16 times"):
        parse_command(command).check_proposal(VERSION_1)


def test_xreadgroup_accepts_any_repeats_of_new_entries(machine):
    add_entries(machine, 1000)
    with assert_work(machine, 50 * 5000):
        assert len(machine(make_repeated_read(5000, ">", "COUNT 1"))) == 1000


def test_xreadgroup_rejects_long_consumer_name_over_many_keys(machine):
    keys = [f"s{index}" for index in range(64)]
    reply = machine("XREADGROUP", "GROUP", "g", "c" * MIB, "STREAMS", *keys, *">" * 64)
    assert reply.endswith("take 67108928 bytes over its 64 keys, and the limit is 67108864")


def test_xreadgroup_repeated_key_in_version_1_log_replays_in_linear_work(tmp_path):
    with LocalMachine(tmp_path, 65536, VERSION_1) as machine:
        add_entries(machine, ENTRY_COUNT)
        machine(READ_NEW)
        with assert_work(machine, 20 * (ENTRY_COUNT + 50_000)):
            machine.apply_as_follower(parse_command(make_repeated_read(50_000)))
        assert {row[3] for row in machine("XPENDING s g - + 99999")} == {50_001}


def test_xclaim_rejects_repeated_id_only_if_reply_has_bodies():
    parse_command("XCLAIM s g c 0" + " 1-1" * 16).check_proposal(VERSION_2)
    parse_command("XCLAIM s g c 0" + " 1-1" * 17 + " JUSTID").check_proposal(VERSION_2)
    with pytest.raises(CommandError, match="XCLAIM names '1-1' more than 16 times"):
        parse_command("XCLAIM s g c 0" + " 1-1" * 17).check_proposal(VERSION_2)


@pytest.mark.parametrize(
    "command",
    [
        "XREADGROUP GROUP g c STREAMS s 0",
        "XREADGROUP GROUP g d CLAIM 0 STREAMS s >",
        "XREADGROUP GROUP h c STREAMS s >",
        "XREADGROUP GROUP h c MAXSIZE 999999999 STREAMS s >",
        "XAUTOCLAIM s g d 0 0 COUNT 999999",
        "XPENDING s g - + 999999",
        "XINFO STREAM s FULL COUNT 0",
    ],
)
def test_long_command_reports_work_for_each_entry(machine, command):
    add_entries(machine, 5000)
    machine("XGROUP CREATE s h 0")
    machine(READ_NEW)
    machine.reopen()
    with assert_work(machine, 20 * 5000, min_units=5000):
        machine.submit(parse_command(command))


def test_xadd_acked_does_not_decode_fully_pending_leaves(machine, decoded_nodes):
    add_entries(machine, ENTRY_COUNT)
    machine(READ_NEW)
    machine("XACK s g 15000-0")
    machine.reopen()
    decoded_nodes.clear()
    with assert_work(machine, ENTRY_COUNT // 2):
        machine("XADD s ACKED MAXLEN ~ 1000 * f v")
    assert len(decoded_nodes) <= 8
    assert machine("XLEN s") == ENTRY_COUNT
    assert machine("XRANGE s 15000 15000") == []


def test_xtrim_acked_work_is_not_groups_times_gaps(machine):
    add_entries(machine, 2000)
    machine(READ_NEW)
    machine("XACK", "s", "g", *[f"{ms}-0" for ms in range(1, 2000, 2)])
    for index in range(500):
        machine(f"XGROUP CREATE s g{index} 1999")
        machine(f"XREADGROUP GROUP g{index} c STREAMS s >")
    with assert_work(machine, 30 * (2000 + 500)):
        assert machine("XTRIM s MAXLEN 0 ACKED") == 1000


def test_xtrim_delref_removes_leaves_without_decoding_them(machine, decoded_nodes):
    add_entries(machine, ENTRY_COUNT)
    machine(READ_NEW)
    machine.reopen()
    assert machine("XTRIM s MAXLEN 100 DELREF") == ENTRY_COUNT - 100
    assert len(decoded_nodes) <= 8
    assert machine("XPENDING s g") == [100, "19901-0", "20000-0", [["c", "100"]]]


def test_xadd_delref_skips_pending_entries_that_were_trimmed_before(machine):
    add_entries(machine, ENTRY_COUNT)
    machine(READ_NEW)
    machine("XTRIM s MAXLEN 10")
    with assert_work(machine, 500):
        machine("XADD s DELREF MAXLEN 10 * f v")
    assert machine("XPENDING s g")[0] == ENTRY_COUNT - 1


def test_xinfo_stream_full_decodes_each_node_once(machine_with_consumers, decoded_nodes):
    machine_with_consumers.reopen()
    with assert_work(machine_with_consumers, 15 * CONSUMER_COUNT):
        [group] = machine_with_consumers("XINFO STREAM s FULL")["groups"]
    assert len(decoded_nodes) == len(set(decoded_nodes))
    assert [
        (consumer["name"], [row[0] for row in consumer["pending"]])
        for consumer in group["consumers"]
    ] == [
        (name, [f"{name[1:]}-0"])
        for name in sorted(f"c{ms}" for ms in range(1, CONSUMER_COUNT + 1))
    ]


def test_xinfo_stream_full_skips_nodes_of_consumers_already_listed(machine, decoded_nodes):
    add_entries(machine, ENTRY_COUNT)
    machine(f"XREADGROUP GROUP g c COUNT {ENTRY_COUNT - 1} STREAMS s >")
    machine("XREADGROUP GROUP g d STREAMS s >")
    machine.reopen()
    [group] = machine("XINFO STREAM s FULL")["groups"]
    assert [len(consumer["pending"]) for consumer in group["consumers"]] == [10, 1]
    assert len(decoded_nodes) <= 5


def test_xreadgroup_history_decodes_one_leaf_among_shared_bits(
    machine_with_consumers, decoded_nodes
):
    machine_with_consumers.reopen()
    machine_with_consumers("XREADGROUP GROUP g c12000 STREAMS s 0")
    decoded_nodes.clear()
    [[_, entries]] = machine_with_consumers("XREADGROUP GROUP g c11000 STREAMS s 0")
    assert entries == [["11000-0", ["f", "v"]]]
    assert len(decoded_nodes) == 1


@pytest.mark.parametrize(
    ("command", "needs_snapshot"),
    [
        ("XINFO STREAM s FULL", True),
        ("XINFO CONSUMERS s g", True),
        ("XPENDING s g", True),
        ("XPENDING s g IDLE 1 - + 9999", True),
        ("XPENDING s g - + 100", False),
        ("XINFO STREAM s", False),
        ("XINFO GROUPS s", False),
        ("XPENDING text g", False),
        ("XINFO STREAM text FULL", False),
    ],
)
def test_needs_snapshot_depends_on_reply_size(machine_with_consumers, command, needs_snapshot):
    machine_with_consumers("SET text value")
    assert machine_with_consumers.machine.needs_snapshot(parse_command(command)) == needs_snapshot


def test_xinfo_stream_full_reply_outlives_its_snapshot(machine):
    add_entries(machine, 25_000, b"v" * 100)
    machine(READ_NEW)
    machine.reopen()
    request = parse_command("XINFO STREAM s FULL COUNT 0")
    assert machine.machine.needs_snapshot(request)
    snapshot = machine.machine.open_snapshot(machine.now_ms)
    reply = snapshot.read(request)
    snapshot.close()
    assert len(to_plain(reply)["entries"]) == 25_000


def test_memory_usage_counts_groups_consumers_and_pending_entries(machine):
    add_entries(machine, 1000)
    sizes = [machine("MEMORY USAGE s")]
    for command in ("XGROUP CREATE s h 0", f"XGROUP CREATECONSUMER s g {'c' * 999}", READ_NEW):
        machine(command)
        sizes.append(machine("MEMORY USAGE s"))
    assert sizes[1] - sizes[0] > 100
    assert sizes[2] - sizes[1] > 999
    assert sizes[3] - sizes[2] > 16 * 1000
    machine("XTRIM s MAXLEN 0")
    assert machine("MEMORY USAGE s") > 16 * 1000
