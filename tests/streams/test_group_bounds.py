"""Group commands on large pending lists: bounded memory and copying, with no entry lost."""

import tracemalloc

import pytest

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.format_constants import OWNER_MASK_BITS
from tidelog_node.limits import MIB
from tidelog_node.state_machine import command_table
from tidelog_node.streams.stream import Stream

READ_NEW = "XREADGROUP GROUP g c STREAMS s >"
# More than the limit of one XAUTOCLAIM at cluster version 1.
LARGE_ENTRY_COUNT = 100_010


class ReplicaPair:
    """Two replicas. Only the first builds replies."""

    def __init__(self, leader, follower):
        self.leader = leader
        self.follower = follower
        self("XGROUP CREATE s g 0 MKSTREAM")

    def __call__(self, *args):
        request = command_table.parse_request(0, build_args(*args))
        reply = to_plain(self.leader.submit(request))
        if request.is_write:
            self.follower.apply_as_follower(request)
        return reply

    def append_entries(self, count, has_id_gaps):
        ids = [(index, 0) if has_id_gaps else (1, index) for index in range(1, count + 1)]
        for machine in (self.leader, self.follower):
            stream = machine.state.keyspace.get_typed(0, b"s", Stream)
            for ms, seq in ids:
                stream.append(ms << 64 | seq, b"*2\r\n$1\r\nf\r\n$1\r\nv\r\n")
        return [f"{ms}-{seq}" for ms, seq in ids]

    def read_ids(self, command=READ_NEW):
        return [entry[0] for _, entries in self(command) or [] for entry in entries]

    def advance_time(self, ms):
        self.leader.advance_time(ms)
        self.follower.advance_time(ms)


@pytest.fixture
def replicas(tmp_path):
    with (
        LocalMachine(tmp_path / "a", 4096) as leader,
        LocalMachine(tmp_path / "b", 65536) as follower,
    ):
        yield ReplicaPair(leader, follower)
        assert leader.compute_digest() == follower.compute_digest()


def test_xreadgroup_without_count_delivers_all_entries(replicas):
    ids = replicas.append_entries(LARGE_ENTRY_COUNT, has_id_gaps=True)
    assert replicas.read_ids() == ids
    assert [row[0] for row in replicas("XPENDING s g - + 99999999")] == ids
    assert replicas("XGROUP DELCONSUMER s g c") == LARGE_ENTRY_COUNT
    assert replicas("XPENDING s g - + 9") == []


def test_xreadgroup_noack_reads_any_number_of_nonconsecutive_ids(replicas):
    ids = replicas.append_entries(LARGE_ENTRY_COUNT, has_id_gaps=True)
    assert replicas.read_ids("XREADGROUP GROUP g c NOACK STREAMS s >") == ids
    assert replicas("XINFO GROUPS s")[0]["entries-read"] == LARGE_ENTRY_COUNT


def test_xautoclaim_visits_any_number_of_ranges(replicas):
    ids = replicas.append_entries(25_010, has_id_gaps=True)
    replicas.read_ids()
    assert replicas("XAUTOCLAIM s g d 0 0 COUNT 99999999 JUSTID") == ["0-0", ids, []]
    assert replicas.read_ids("XREADGROUP GROUP g d STREAMS s 0") == ids
    assert replicas.read_ids("XREADGROUP GROUP g d CLAIM 0 STREAMS s >") == ids


def test_xautoclaim_claims_any_number_of_entries(replicas):
    ids = replicas.append_entries(LARGE_ENTRY_COUNT, has_id_gaps=False)
    replicas.read_ids()
    assert replicas("XAUTOCLAIM s g c 0 0 COUNT 99999999 JUSTID") == ["0-0", ids, []]


def test_xreadgroup_history_of_deleted_entries_uses_constant_memory(replicas):
    ids = replicas.append_entries(LARGE_ENTRY_COUNT, has_id_gaps=False)
    replicas.read_ids()
    replicas("XTRIM s MAXLEN 0")
    request = command_table.parse_request(0, build_args("XREADGROUP GROUP g c STREAMS s 0"))
    tracemalloc.start()
    reply = replicas.leader.submit(request)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    replicas.follower.apply_as_follower(request)
    assert to_plain(reply) == [["s", [[entry_id, None] for entry_id in ids]]]
    assert peak_bytes < MIB


def test_xreadgroup_claim_skips_trimmed_entries_without_loading_them(replicas):
    ids = replicas.append_entries(6000, has_id_gaps=True)
    replicas("XPOLICY SET s GROUP g DEADLETTER dead")
    replicas.read_ids()
    replicas(f"XNACK s g FATAL IDS 1 {ids[3000]}")
    replicas("XREDRIVE dead s g")
    replicas("XTRIM s MAXLEN 1")
    replicas.leader.reopen()
    assert replicas.read_ids("XREADGROUP GROUP g d CLAIM 0 STREAMS s >") == [ids[3000], ids[-1]]
    assert replicas.leader.state.streams.group_cache.weight < 600
    replicas.leader.reopen()
    assert replicas.read_ids("XREADGROUP GROUP g d CLAIM 0 STREAMS s >") == [ids[3000], ids[-1]]
    assert replicas.leader.state.streams.group_cache.weight < 600
    assert replicas("XPENDING s g")[0] == 6000


@pytest.mark.parametrize("batch_size", [1, 50, 5000])
def test_xgroup_delconsumer_removes_only_entries_of_that_consumer(replicas, batch_size):
    replicas.append_entries(10_000 if batch_size > 1 else 300, has_id_gaps=True)
    other_consumer_ids = []
    while replicas.read_ids(f"XREADGROUP GROUP g c COUNT {batch_size} STREAMS s >"):
        other_consumer_ids += replicas.read_ids(
            f"XREADGROUP GROUP g d COUNT {batch_size} STREAMS s >"
        )
    replicas.leader.reopen()
    assert replicas("XGROUP DELCONSUMER s g c") == len(other_consumer_ids)
    assert replicas.leader.state.streams.group_cache.weight < 600
    replicas.leader.reopen()
    assert [row[0] for row in replicas("XPENDING s g - + 99999")] == other_consumer_ids
    assert replicas("XGROUP DELCONSUMER s g d") == len(other_consumer_ids)
    replicas("XADD s 99999-0 f v")
    assert replicas.read_ids() == ["99999-0"]
    assert replicas("XPENDING s g") == [1, "99999-0", "99999-0", [["c", "1"]]]


def test_xgroup_delconsumer_preserves_consumer_with_same_owner_bit(replicas):
    ids = replicas.append_entries(200, has_id_gaps=True)
    replicas("XREADGROUP GROUP g c COUNT 100 STREAMS s >")
    for index in range(OWNER_MASK_BITS - 1):
        replicas(f"XGROUP CREATECONSUMER s g {index}")
    replicas("XREADGROUP GROUP g same-bit STREAMS s >")
    assert replicas("XGROUP DELCONSUMER s g c") == 100
    assert [row[0] for row in replicas("XPENDING s g - + 999")] == ids[100:]


def test_xgroup_delconsumer_deletes_stored_bodies(replicas):
    replicas.append_entries(200, has_id_gaps=True)
    replicas("XPOLICY SET s GROUP g DEADLETTER dead")
    replicas.read_ids()
    replicas("XNACK s g FATAL IDS 1 100-0")
    replicas("XREDRIVE dead s g")
    assert replicas.read_ids() == ["100-0"]
    assert replicas("XGROUP DELCONSUMER s g c") == 200
    state = replicas.leader.state
    assert not state.streams.get_group(
        state.keyspace.get_typed(0, b"s", Stream), b"g"
    ).has_stored_body(0, 2**127)


@pytest.mark.parametrize(
    "command",
    [
        "XREADGROUP GROUP g c STREAMS s 0",
        "XREADGROUP GROUP g c CLAIM 0 STREAMS s >",
        "XAUTOCLAIM s g c 0 0 COUNT 9999",
    ],
)
def test_dead_letter_timer_moves_exhausted_entries_beyond_command_budget(replicas, command):
    ids = replicas.append_entries(2000, has_id_gaps=False)
    replicas("XPOLICY SET s GROUP g MAXDELIVERIES 1 DEADLETTER dead")
    replicas.read_ids()
    assert replicas(command) in ([["s", []]], None, ["0-0", [], []])
    assert 0 < replicas("XLEN dead") <= 500
    replicas.advance_time(1)
    dead_letters = [fields for _, fields in replicas("XRANGE dead - +")]
    assert [(fields[5], fields[9]) for fields in dead_letters] == [
        (entry_id, "1") for entry_id in ids
    ]
    assert replicas("XPENDING s g")[0] == 0


def test_xredrive_and_xreadgroup_limit_copied_bytes_per_command(replicas):
    replicas("XPOLICY SET s GROUP g DEADLETTER dead")
    for index in range(1, 5):
        replicas("XADD", "s", f"1-{index}", "f", "x" * 7 * MIB)
    replicas.read_ids()
    replicas("XNACK s g FATAL IDS 4 1-1 1-2 1-3 1-4")
    cursor, redriven_count, _ = replicas("XREDRIVE dead s g")
    assert redriven_count == 3
    assert replicas(f"XREDRIVE dead s g START {cursor}") == ["0-0", 1, 0]
    assert replicas.read_ids() == ["1-1", "1-2"]
    assert replicas.read_ids() == ["1-3", "1-4"]


def test_xclaim_copies_repeated_redriven_body_once(replicas):
    replicas("XPOLICY SET s GROUP g DEADLETTER dead")
    replicas("XADD", "s", "1-1", "f", "x" * MIB)
    replicas.read_ids()
    replicas("XNACK s g FATAL IDS 1 1-1")
    replicas("XREDRIVE dead s g")
    replicas.leader.reopen()
    request = command_table.parse_request(0, build_args("XCLAIM s g c 0" + " 1-1" * 16))
    tracemalloc.start()
    reply = replicas.leader.submit(request)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    replicas.follower.apply_as_follower(request)
    assert reply.entries.count == 16
    assert peak_bytes < 8 * MIB


def test_group_cache_stays_nearly_full_and_evicts_without_losing_changes(machine):
    cache, weights = machine.state.streams.group_cache, []
    cache.max_weight = 4000
    for index in range(400):
        machine(f"XGROUP CREATE s{index} g 0 MKSTREAM")
        machine(f"XADD s{index} 1-1 f v")
        machine(f"XREADGROUP GROUP g c STREAMS s{index} >")
        weights.append(cache.weight)
    assert 0.9 * cache.max_weight < min(weights[200:]) <= max(weights) < 1.05 * cache.max_weight
    for index in range(400):
        assert machine(f"XPENDING s{index} g")[0] == 1
    machine("DEL", *[f"s{index}" for index in range(400)])
    assert cache.weight == 0
