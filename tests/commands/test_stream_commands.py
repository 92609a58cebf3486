"""Behaviour of the entry commands that a comparison with Redis cannot test."""

import pytest

from tests.support.machine import START_MS, LocalMachine, build_args, to_plain
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.limits import MAX_ENTRY_BYTES
from tidelog_node.protocol.entry_body import encode_body
from tidelog_node.protocol.entry_id import parse_id
from tidelog_node.protocol.replies import WOULD_BLOCK, CommandError
from tidelog_node.state_machine import command_table
from tidelog_node.streams.producers import hash_name

MAX_U64 = 2**64 - 1


def build_append_batch(keys, options=""):
    batch = AppendBatch(0, build_args(options))
    for key in keys:
        batch.add_entry(key.encode(), encode_body([b"f", b"v"]))
    return batch


def count_entries(reply):
    return {key: len(entries) for key, entries in reply}


def test_xadd_ids_do_not_decrease_when_clock_goes_back(machine):
    assert machine("XADD s * f v") == f"{START_MS}-0"
    machine("DEL s")
    machine.reopen()
    machine.now_ms -= 5000
    assert machine("XADD s * f v") == f"{START_MS}-0"
    assert machine("XADD s * f v") == f"{START_MS}-1"


def test_append_batch_replies_to_each_command(machine):
    machine("SET t v")
    machine("XADD a 1 f v")
    replies = to_plain(machine.submit(build_append_batch("aatnna", "NOMKSTREAM MAXLEN 2")))
    assert replies[2].startswith("WRONGTYPE")
    assert replies[:2] + replies[3:] == [
        f"{START_MS}-0",
        f"{START_MS}-1",
        None,
        None,
        f"{START_MS}-2",
    ]
    assert (machine("XLEN a"), machine("EXISTS n")) == (2, 0)


def test_append_batch_within_one_millisecond_returns_one_id_range(machine):
    machine.submit(build_append_batch("aa"))
    (part,) = machine.submit(build_append_batch("aaa")).parts
    assert (part.ms, part.seq, part.count) == (START_MS, 2, 3)


def test_append_batch_handles_sequence_overflow_and_id_exhaustion(machine):
    machine("XADD", "a", f"{MAX_U64 - 1}-{MAX_U64 - 1}", "f", "v")
    assert to_plain(machine.submit(build_append_batch("aa"))) == [
        f"{MAX_U64 - 1}-{MAX_U64}",
        f"{MAX_U64}-0",
    ]
    machine("XSETID", "a", f"{MAX_U64}-{MAX_U64 - 1}")
    last, error = to_plain(machine.submit(build_append_batch("aa")))
    assert last == f"{MAX_U64}-{MAX_U64}"
    assert "exhausted" in error


@pytest.mark.parametrize("segment_bytes", [1, 4096])
def test_xrange_finds_maximum_id(tmp_path, segment_bytes):
    with LocalMachine(tmp_path / "state", segment_bytes) as machine:
        for seq in (MAX_U64 - 1, MAX_U64):
            machine("XADD", "s", f"{MAX_U64}-{seq}", "f", "v")
        machine.reopen()
        assert machine("XRANGE s + +") == [[f"{MAX_U64}-{MAX_U64}", ["f", "v"]]]


@pytest.mark.parametrize("options", ["IDMP p r", "MAXLEN", "MAXLEN x", "5-5", "* f", "LIMIT 5"])
def test_append_batch_rejects_unsupported_options(options):
    with pytest.raises(CommandError):
        AppendBatch(0, build_args(options))


def test_xadd_is_rejected_and_xtrim_is_allowed_on_full_disk(machine):
    machine("XADD s 1 f v")
    machine.is_disk_full = True
    assert machine("XADD s 2 f v").startswith("NOSPACE")
    assert to_plain(machine.submit(build_append_batch("ss"))).startswith("NOSPACE")
    assert machine("XTRIM s MAXLEN 0") == 1


def test_xadd_enforces_entry_size_limit(machine):
    assert machine("XADD", "s", "1", "f", bytes(MAX_ENTRY_BYTES - 1)) == "1-0"
    assert "too large" in machine("XADD", "s", "2", "f", bytes(MAX_ENTRY_BYTES))


def test_xtrim_approximate_removes_multiples_of_100(machine):
    machine.submit(build_append_batch("s" * 550))
    assert machine("XTRIM s MAXLEN ~ 451") == 0
    assert machine("XTRIM s MAXLEN ~ 0 LIMIT 99") == 0
    assert machine("XTRIM s MAXLEN ~ 0 LIMIT 250") == 200
    assert machine("XTRIM s MAXLEN ~ 10") == 300
    assert machine("XTRIM s MAXLEN ~ 0") == 50


def test_xread_maxcount_limits_whole_reply(machine):
    machine.submit(build_append_batch("aaabbbccc"))
    assert count_entries(machine("XREAD MAXCOUNT 4 STREAMS a b c 0 0 0")) == {"a": 3, "b": 1}
    reply = machine("XREAD COUNT 2 MAXCOUNT 5 STREAMS a b c 0 0 0")
    assert count_entries(reply) == {"a": 2, "b": 2, "c": 1}
    assert "greater than or equal to COUNT" in machine("XREAD COUNT 2 MAXCOUNT 1 STREAMS a 0")
    assert "positive integer" in machine("XREAD MAXCOUNT 0 STREAMS a 0")


def test_xread_maxsize_includes_entry_that_exceeds_it(machine):
    for key in "ab":
        for number in (1, 2):
            machine("XADD", key, number, "f", "v")
    first = len(b"$1\r\na\r\n*2\r\n$3\r\n1-0\r\n*2\r\n$1\r\nf\r\n$1\r\nv\r\n")
    for size, expected in [(1, {"a": 1}), (first, {"a": 1}), (first + 1, {"a": 2})]:
        assert count_entries(machine(f"XREAD MAXSIZE {size} STREAMS a b 0 0")) == expected
    assert count_entries(machine(f"XREAD MAXSIZE {2 * first} STREAMS a b 0 0")) == {"a": 2, "b": 1}
    assert "positive integer" in machine("XREAD MAXSIZE -1 STREAMS a 0")


def test_xread_blocked_keeps_its_start_id(machine):
    machine("XADD s 1 f v")
    read = command_table.parse_request(0, build_args("XREAD BLOCK 0 STREAMS s $"))
    assert machine.submit(read) is WOULD_BLOCK
    machine("SET s text")
    assert machine.submit(read) is WOULD_BLOCK
    machine("DEL s")
    for number in (1, 2, 3):
        machine("XADD", "s", number, "f", "v")
    assert count_entries(to_plain(machine.submit(read))) == {"s": 2}


def test_xadd_idmp_deduplicates_until_request_expires(machine):
    original = machine("XADD s IDMP p r * f v")
    machine.reopen()
    machine.advance_time(99_000)
    assert machine("XADD s IDMP p r * other fields") == original
    assert machine("XADD s IDMP q r * f v") != original
    machine.advance_time(1000)
    assert machine("XADD s IDMP p r * f v") != original
    machine.advance_time(100_000)
    producers = machine.state.keyspace.get(0, b"s").producers
    assert (producers.producer_count, producers.tracked_request_count) == (0, 0)
    assert (producers.added_request_count, producers.duplicate_count) == (3, 1)
    assert machine.machine.get_next_due_ms() == 0


def test_xadd_idmpauto_ignores_field_order_but_not_content(machine):
    original = machine("XADD s IDMPAUTO p * a 1 b 2")
    assert machine("XADD s IDMPAUTO p * b 2 a 1") == original
    assert machine("XADD s IDMPAUTO p * a 2 b 1") != original


def test_xadd_idmp_tracks_newest_requests_until_xcfgset_changes_limits(machine):
    machine("XADD s 1 f v")
    machine("XCFGSET s IDMP-MAXSIZE 2")
    ids = [machine(f"XADD s IDMP p {request} * f v") for request in range(3)]
    machine("XCFGSET s IDMP-MAXSIZE 2")
    machine.reopen()
    assert machine("XADD s IDMP p 1 * f v") == ids[1]
    assert machine("XADD s IDMP p 0 * f v") not in ids
    machine("XCFGSET s IDMP-DURATION 5")
    assert machine("XADD s IDMP p 2 * f v") not in ids


def test_xadd_idmp_evicts_requests_by_count_and_age(machine):
    machine("XADD s 1 f v")
    machine("XCFGSET s IDMP-MAXSIZE 500 IDMP-DURATION 10")
    ids = []
    for request in range(700):
        machine.advance_time(10)
        ids.append(machine(f"XADD s IDMP p {request} * f v"))
    machine.reopen()
    for wait_ms, oldest in [(0, 200), (6000, 300)]:
        machine.advance_time(wait_ms)
        producers = machine.state.keyspace.get(0, b"s").producers
        found_ids = [
            producers.find_entry_id(hash_name(b"p"), hash_name(b"%d" % n)) for n in range(700)
        ]
        assert found_ids == [-1] * oldest + [parse_id(text.encode()) for text in ids[oldest:]]
        assert producers.tracked_request_count == 700 - oldest


def test_xtrim_acked_skips_entries_that_groups_need(machine):
    for number in range(1, 7):
        machine("XADD", "s", number, "f", "v")
    machine("XGROUP CREATE s g 0")
    machine("XREADGROUP GROUP g c COUNT 5 STREAMS s >")
    machine("XACK s g 1 3 4")
    assert machine("XTRIM s MAXLEN 4 ACKED") == 2
    assert machine("XTRIM s MINID 9 ACKED") == 1
    assert [entry_id for entry_id, _ in machine("XRANGE s - +")] == ["2-0", "5-0", "6-0"]
    assert machine("XTRIM s MAXLEN 2 DELREF") == 1
    assert machine("XPENDING s g")[:3] == [1, "5-0", "5-0"]
