"""The disk and memory usage of streams, and the lifetime of lazy replies."""

import random

import pytest

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.keyspace.layout import VALUE_DATA
from tidelog_node.keyspace.pins import PIN_BUDGET_BYTES
from tidelog_node.protocol.entry_body import encode_body
from tidelog_node.protocol.entry_id import MAX_ID, format_id
from tidelog_node.protocol.replies import ReplyExpiredError
from tidelog_node.state_machine import command_table
from tidelog_node.streams.reading import PinnedEntries
from tidelog_node.streams.stream import Stream

KIB = 1024


@pytest.fixture
def machine(tmp_path):
    with LocalMachine(tmp_path / "state", segment_bytes=64 * KIB) as machine:
        yield machine


def append_entries(machine, count=2000, value_bytes=KIB, options=()):
    rng, batch = random.Random(count), AppendBatch(0, build_args(*options))
    for _ in range(count):
        batch.add_entry(b"s", encode_body([b"f", rng.randbytes(value_bytes)]))
    return to_plain(machine.submit(batch))


def measure_used_bytes(machine):
    machine.collect_garbage()
    return machine.store.get_file_bytes() - machine.store.get_reusable_bytes()


def start_lazy_read(machine, command="XRANGE s - +"):
    reply = machine.submit(command_table.parse_request(0, build_args(command)))
    assert isinstance(reply, PinnedEntries)
    return reply


@pytest.mark.parametrize("command", ["DEL s", "FLUSHDB", "XTRIM s MAXLEN 1", "PEXPIRE s 5"])
def test_entry_removal_frees_disk_space(machine, command):
    append_entries(machine)
    assert measure_used_bytes(machine) > 2000 * KIB
    machine(command)
    machine.advance_time(10)
    assert machine.machine.has_garbage()
    assert measure_used_bytes(machine) < 100 * KIB


@pytest.mark.parametrize("is_checkpointed", [True, False])
def test_xdel_frees_space_of_sparse_segments(machine, is_checkpointed):
    ids = append_entries(machine)
    if is_checkpointed:
        machine.write_checkpoint()
    remaining_entries = machine("XRANGE s - +")[::100]
    machine("XDEL", "s", *(entry_id for index, entry_id in enumerate(ids) if index % 100))
    assert measure_used_bytes(machine) < 400 * KIB
    assert machine("XRANGE s - +") == remaining_entries


def test_xadd_maxlen_bounds_file_size(machine):
    sizes = []
    for _ in range(16):
        append_entries(machine, 500, options=("MAXLEN", "~", 1000))
        machine.write_checkpoint()
        sizes.append(machine.store.get_file_bytes())
    assert sizes[-1] < sizes[7] * 1.2


def test_checkpoint_skips_trimmed_entries(machine):
    append_entries(machine, options=("MAXLEN", 10))
    machine.write_checkpoint()
    assert machine.store.get_file_bytes() < 200 * KIB


def test_segment_compresses_repeated_field_names(machine):
    rng, batch = random.Random(0), AppendBatch(0, [])
    for number in range(20_000):
        values = [
            number,
            rng.randrange(9999),
            f"sku-{rng.randrange(999)}",
            rng.randrange(9),
            "paid",
        ]
        names = ["order_id", "customer_id", "product", "quantity", "status"]
        pairs = zip(names, values, strict=True)
        batch.add_entry(
            b"s", encode_body(build_args(*(argument for pair in pairs for argument in pair)))
        )
    machine.submit(batch)
    assert measure_used_bytes(machine) < 25 * batch.entry_count


def test_stream_has_no_data_records_while_small(machine):
    machine("XADD s * f v")
    machine.write_checkpoint()
    assert machine.state.records.scan_prefix(VALUE_DATA) == []


@pytest.mark.parametrize("read", ["XRANGE s - +", "XREVRANGE s + -"])
@pytest.mark.parametrize("change", ["DEL s", "FLUSHALL", "XTRIM s MAXLEN 0", "XDEL s"])
def test_lazy_reply_is_isolated_from_later_changes(machine, read, change):
    ids = append_entries(machine)
    machine.write_checkpoint()
    ids += append_entries(machine, 1500)
    machine("XDEL", "s", *ids[5::700])
    expected = machine(read)
    reply = start_lazy_read(machine, read)
    machine(*change.split(), *(ids[1:] if change == "XDEL s" else ()))
    machine("XADD s * f later")
    machine.collect_garbage()
    assert to_plain(reply) == expected
    machine("XTRIM s MAXLEN 0")
    assert measure_used_bytes(machine) < 100 * KIB


def test_xread_of_many_streams_bounds_loaded_bytes(machine):
    keys = [f"s{number}" for number in range(60)]
    for key in keys:
        for _ in range(4):
            machine("XADD", key, "*", "f", bytes(100 * KIB))
    reply = machine.submit(
        command_table.parse_request(0, build_args("XREAD", "STREAMS", *keys, *"0" * len(keys)))
    )
    assert machine.state.cache.reply_bytes < 9 * KIB * KIB
    machine("FLUSHALL")
    machine.collect_garbage()
    assert [len(entries) for _, entries in to_plain(reply)] == [4] * len(keys)


def test_lazy_reply_releases_pin_when_discarded(machine):
    append_entries(machine)
    reply = start_lazy_read(machine)
    machine("DEL s")
    assert measure_used_bytes(machine) > 1000 * KIB
    del reply
    assert machine.machine.has_garbage()
    assert measure_used_bytes(machine) < 100 * KIB


def test_lazy_reply_expires_when_pin_exceeds_budget(machine):
    append_entries(machine)
    reply = start_lazy_read(machine)
    (pin,) = machine.state.cache.pins.get_active_pins()
    pin.charge(PIN_BUDGET_BYTES)
    machine.write_checkpoint()
    assert pin.is_active(), "a pin that blocks no garbage collection must not expire"
    machine("DEL s")
    assert measure_used_bytes(machine) < 100 * KIB
    with pytest.raises(ReplyExpiredError):
        to_plain(reply)


def test_lazy_reply_expires_when_snapshot_replaces_store(machine):
    append_entries(machine)
    reply = start_lazy_read(machine)
    machine.restore_from(machine)
    with pytest.raises(ReplyExpiredError):
        to_plain(reply)


def test_get_id_ranges_and_count_range_load_few_segments(machine):
    ids = []
    for _ in range(3):
        machine.advance_time(1)
        ids += append_entries(machine, 1000)
    machine("XDEL", "s", ids[1500])
    machine.reopen()
    records, stream = machine.state.records, machine.state.keyspace.get_typed(0, b"s", Stream)
    for key in records.scan_keys(stream.prefix, b"P", 30)[1:]:
        records.delete(key)
    id_ranges = [
        to_plain([format_id(end) for end in id_range])
        for id_range in stream.get_id_ranges(0, MAX_ID)
    ]
    index_ranges = [(0, 999), (1000, 1499), (1501, 1999), (2000, 2999)]
    assert id_ranges == [[ids[first], ids[last]] for first, last in index_ranges]
    assert stream.count_range(1, MAX_ID) == 2999
