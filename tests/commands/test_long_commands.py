"""Commands on many keys, IDs or steps: their work, their limits, and which are long reads."""

import random

import pytest

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.commands.flags import LOGGED
from tidelog_node.commands.request import CommandSpec, Request
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.limits import MIB
from tidelog_node.preemptible_sort import iterate_sorted
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.entry_body import encode_body
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine import command_table
from tidelog_node.state_machine.sessions import build_idempotent_batch, build_open_session
from tidelog_node.state_machine.transaction import build_transaction


@pytest.fixture
def machine(tmp_path):
    with LocalMachine(tmp_path / "state", segment_bytes=65536) as machine:
        yield machine


def parse_command(*parts):
    return command_table.parse_request(0, build_args(*parts))


def append_entries(machine, keys, value=b"v"):
    batch = AppendBatch(0, [])
    for key in keys:
        batch.add_entry(key, encode_body([b"f", value]))
    machine.submit(batch)


def test_keys_over_many_keys_is_a_long_read_alone_or_in_a_transaction(machine):
    keys = [b"key:%05d" % index for index in range(10_001)]
    append_entries(machine, keys)
    request = build_transaction(0, [parse_command("XLEN key:00000"), parse_command("KEYS *")])
    for long_read in (parse_command("KEYS *"), parse_command("KEYS key:*"), request):
        assert machine.machine.needs_snapshot(long_read)
    lazy_request = build_transaction(
        0, [parse_command("KEYS *"), parse_command("XRANGE key:00000 - +")]
    )
    write_request = build_transaction(0, [parse_command("KEYS *"), parse_command("SET a v")])
    for other in (parse_command("KEYS key:0000*"), lazy_request, write_request):
        assert not machine.machine.needs_snapshot(other)
    snapshot = machine.machine.open_snapshot(machine.now_ms)
    machine("FLUSHALL")
    assert snapshot.read(request) == [1, keys]
    snapshot.close()


def test_append_batch_to_many_new_streams_holds_a_bounded_number_of_them(machine):
    machine.state.cache.max_bytes = MIB
    append_entries(machine, [b"%d" % index for index in range(5000)] + [b"0"])
    assert len(machine.state.cache.dirty_values) < 2500
    assert [machine("XLEN", key) for key in (0, 1, 4999)] == [2, 1, 1]


def test_scan_ends_a_step_early_after_long_names(machine):
    keys = [str(index) * (3 * MIB) for index in range(5)]
    for key in keys:
        machine("SET", key, "v")
    cursor, steps = "0", []
    while not steps or cursor != "0":
        cursor, names = machine("SCAN", cursor, "COUNT", 100)
        steps.append([name[0] for name in names])
    assert steps == [["4", "3"], ["2", "1"], ["0"]]


def test_xdel_of_shuffled_ids_loads_each_segment_once(machine):
    entry_count, entry_bytes = 640, 64 * 1024 // 4 * 3
    append_entries(machine, [b"s"] * entry_count, bytes(entry_bytes))
    machine.reopen()
    entry_ids = [f"{machine.now_ms}-{seq}" for seq in range(1, entry_count, 2)] * 4
    random.Random(0).shuffle(entry_ids)
    view, load_count = machine.state.records.parent, 0
    select = view.select_range

    def count_loads(start, stop, limit, reverse, values):
        nonlocal load_count
        load_count += values
        return select(start, stop, limit, reverse, values)

    view.select_range = count_loads
    assert machine("XDEL", "s", *entry_ids) == entry_count // 2
    # A segment holds two entries. The other load is of the bitmap of deleted entries.
    assert load_count <= entry_count // 2 + 1


@pytest.mark.parametrize(
    "items",
    [
        random.Random(0).choices(range(30_000), k=40_000),
        random.Random(0).choices(range(3), k=40_000),
        list(range(40_000, 0, -1)),
    ],
    ids=["random", "repeated", "descending"],
)
def test_iterate_sorted_merges_several_runs(machine, items):
    assert list(iterate_sorted(items, machine.state.preemption)) == sorted(items)


def test_xread_with_maxsize_limits_the_entries_of_repeated_keys(machine):
    append_entries(machine, [b"s"] * 1000)
    reply = machine.submit(parse_command("XREAD MAXSIZE 100000000 STREAMS s s 0 0"))
    assert [entries.count for _, entries in reply.streams] == [1000] * 2
    error = machine("XREAD", "MAXSIZE", 2**62, "STREAMS", *["s"] * 5000, *[0] * 5000)
    assert error.startswith("ERR with MAXSIZE, repeated keys")
    append_entries(machine, [b"large"], bytes(MIB))
    error = machine("XREAD", "MAXSIZE", 2**62, "STREAMS", *["large"] * 200, *[0] * 200)
    assert error.startswith("ERR with MAXSIZE, repeated keys")


def test_transaction_stops_reading_at_its_budget_and_still_writes(machine):
    append_entries(machine, [b"%d" % index for index in range(500)])
    machine.machine.context.max_batch_reply_units = 5000
    steps = [*[parse_command("KEYS *")] * 100, parse_command("INCR counter")]
    replies = to_plain(machine.submit(build_transaction(0, steps)))
    assert len(replies[0]) == 500
    assert all(reply.startswith("ERR this read was not executed") for reply in replies[10:100])
    assert replies[100] == 1


def test_transaction_of_many_short_reads_has_no_budget(machine):
    machine("SET a v")
    machine.machine.context.max_batch_reply_units = 0
    replies = to_plain(
        machine.submit(
            build_transaction(0, [parse_command("GET a"), parse_command("MGET a a")] * 1000)
        )
    )
    assert replies == ["v", ["v", "v"]] * 1000


def test_check_proposal_of_a_batch_checks_its_writes():
    spec = CommandSpec("NEW", "", arity=1, categories="fast", flags=LOGGED, since=2)
    steps = [parse_command("SET a v"), Request(spec, 0, [b"NEW"])]
    for batch in (build_transaction(0, steps), build_idempotent_batch(0, bytes(16), 1, 0, steps)):
        batch.check_proposal(2)
        with pytest.raises(CommandError, match="'new' needs cluster version 2"):
            batch.check_proposal(1)


def test_idempotent_batch_caches_short_replies_after_many_oversized_ones(machine):
    append_entries(machine, [b"s"], bytes(2 * MIB))
    machine("XGROUP CREATE s g 0")
    machine("XREADGROUP GROUP g c STREAMS s >")
    steps = [
        *[parse_command("XREADGROUP GROUP g c STREAMS s 0")] * 10,
        parse_command("XADD t 1-1 f v"),
    ]
    batch = build_idempotent_batch(0, machine.submit(build_open_session()), 1, 0, steps)
    machine.apply_as_follower(batch)
    *errors, entry_id = to_plain(machine.submit(batch))
    assert {error.split()[0] for error in errors} == {"UNCERTAIN"}
    assert entry_id == "1-1"


@pytest.mark.parametrize(
    ("prefix", "repeated_args"),
    [
        ("XADD s", "NOMKSTREAM"),
        ("XTRIM s MAXLEN ~ 1", "LIMIT 1"),
        ("XSETID s 1", "ENTRIESADDED 1"),
        ("XRANGE s - +", "COUNT 1"),
        ("XIMPORT PENDING s g", "1 c 0 1"),
        ("XIMPORT CONSUMERS s g", "c 0 0"),
    ],
)
def test_parse_request_reports_work_for_each_argument(prefix, repeated_args):
    suffix = build_args("* f v") if prefix.startswith("XADD") else []
    args = build_args(prefix) + build_args(repeated_args) * 1000 + suffix
    preemption = Preemption()
    command_table.parse_request(0, args, preemption)
    assert preemption.work_units >= 1000


def test_xreadgroup_parser_reports_work_for_the_repeated_key_check():
    keys = [b"%d" % index for index in range(5000)]
    args = build_args("XREADGROUP GROUP g c STREAMS") + keys + [b"0"] * len(keys)
    preemption = Preemption()
    command_table.parse_request(0, args, preemption)
    assert preemption.work_units >= 2 * len(keys)
