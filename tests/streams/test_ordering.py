"""ORDERBY: the order of deliveries against a model, its edge cases, and its cost."""

import random
import tracemalloc
from unittest import mock

import pytest

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.limits import MIB
from tidelog_node.protocol.entry_body import encode_body
from tidelog_node.protocol.entry_id import create_id, format_id
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.streams import ordered_reader
from tidelog_node.streams.groups import key_locks
from tidelog_node.streams.log_entry_budget import LogEntryBudget


@pytest.fixture
def ordered(machine):
    machine("XGROUP CREATE s g 0 MKSTREAM")
    assert machine("XPOLICY SET s GROUP * ORDERBY k DEADLETTER dead") == "OK"
    return machine


def append_keys(machine, keys):
    """Append one entry for each key, with the IDs 1-0, 2-0 and so on."""
    for key in keys:
        machine("XADD", "s", f"{machine('XINFO STREAM s')['entries-added'] + 1}-0", "k", key)


def append_many(machine, keys):
    batch = AppendBatch(0, [])
    for key in keys:
        batch.add_entry(b"s", encode_body([b"k", key]))
    machine.submit(batch)


def parse_numbers(reply):
    return [int(entry[0].split("-")[0]) for entry in reply[0][1]] if reply else []


def read_numbers(machine, options="", consumer="c"):
    return parse_numbers(machine(f"XREADGROUP GROUP g {consumer} {options} STREAMS s >"))


def get_group_info(machine):
    return machine("XINFO GROUPS s")[0]


class OrderingModel:
    """Derives what is eligible from the rule alone: no earlier entry of the key is unfinished."""

    def __init__(self):
        # The key of each entry that is not acknowledged, in order.
        self.keys_by_number = {}
        self.owners_by_number = {}
        self.nacked_numbers = []
        self.deleted_numbers = set()

    def read_entries(self, consumer, count):
        numbers, self.nacked_numbers = self.nacked_numbers[:count], self.nacked_numbers[count:]
        locked_keys = set()
        for number, key in self.keys_by_number.items():
            is_pending = number in self.owners_by_number
            if not is_pending and number in self.deleted_numbers:
                continue
            if not is_pending and key not in locked_keys and len(numbers) < count:
                numbers.append(number)
            locked_keys |= {key} - {None}
        self.owners_by_number |= dict.fromkeys(numbers, consumer)
        return numbers

    def finish_entry(self, number):
        del self.keys_by_number[number], self.owners_by_number[number]


@pytest.mark.parametrize("seed", range(4))
def test_deliveries_match_model_and_replicas_have_equal_digests(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(key_locks, "_MAX_CACHED_ITEMS", 3 if seed % 2 else 1000)
    rng, model = random.Random(seed), OrderingModel()
    keys = [None, "", "a", "a", "a", "a", "b", "c", "x" * 600, "x" * 601, *"defg"[: 2 * seed]]
    with LocalMachine(tmp_path / "a", 200) as leader, LocalMachine(tmp_path / "b") as follower:

        def run_command(*parts):
            follower.apply_as_follower(parse_request(0, build_args(*parts)))
            return to_plain(leader.submit(parse_request(0, build_args(*parts))))

        run_command("XGROUP CREATE s g 0 MKSTREAM")
        run_command("XPOLICY SET s GROUP * ORDERBY k DEADLETTER dead")
        run_command("XPOLICY SET s ACKED")
        last_number = delivered_count = 0
        for step in range(1500):
            action, consumer = rng.random(), rng.choice("pqr")
            owned = [n for n, owner in model.owners_by_number.items() if owner == consumer]
            if action < 0.1 and step < 1000:
                for key in rng.choices(keys, k=rng.choice([1, 3, 15])):
                    last_number += 1
                    model.keys_by_number[last_number] = key
                    fields = ["other", "k"] + ([] if key is None else ["k", key])
                    run_command("XADD", "s", f"{last_number}-0", *fields)
            elif action < 0.45:
                count = rng.choice([1, 2, 50])
                reply = run_command(f"XREADGROUP GROUP g {consumer} COUNT {count} STREAMS s >")
                assert parse_numbers(reply) == model.read_entries(consumer, count), step
                delivered_count += len(parse_numbers(reply))
            elif action < 0.85 and owned:
                number = rng.choice(owned)
                run_command(rng.choice(["XACK s g", "XNACK s g FATAL IDS 1"]) + f" {number}")
                model.finish_entry(number)
            elif action < 0.9 and owned:
                run_command(f"XNACK s g FAIL IDS 1 {owned[0]}")
                model.owners_by_number[owned[0]] = None
                model.nacked_numbers.append(owned[0])
            elif action < 0.91 and owned:
                assert run_command(f"XGROUP DELCONSUMER s g {consumer}") == len(owned)
                for number in owned:
                    model.finish_entry(number)
            elif 0.91 <= action < 0.93 and model.keys_by_number:
                number = rng.choice(list(model.keys_by_number))
                if number not in model.owners_by_number:
                    run_command(f"XDEL s {number}")
                    model.deleted_numbers.add(number)
            elif action > 0.99:
                leader.reopen()
            elif action > 0.97:
                leader.advance_time(60)
                follower.advance_time(60)
        assert delivered_count > 300
        leader.advance_time(100)
        follower.advance_time(100)
        remaining = parse_numbers([["s", leader("XRANGE s - +")]])
        assert remaining == sorted(model.keys_by_number.keys() - model.deleted_numbers)
        assert leader.compute_digest() == follower.compute_digest()


def test_deferred_entries_count_in_lag_and_locks_but_not_in_pending(ordered):
    append_keys(ordered, "aaab")
    assert read_numbers(ordered) == [1, 4]
    info = get_group_info(ordered)
    assert (info["lag"], info["pending"], info["deferred"], info["locked-keys"]) == (2, 2, 2, 2)
    assert ordered("XINFO LOCKS s g") == [
        {"key": "a", "id": "1-0", "consumer": "c", "deferred": 2},
        {"key": "b", "id": "4-0", "consumer": "c", "deferred": 0},
    ]
    assert [row["key"] for row in ordered("XINFO LOCKS s g AFTER a")] == ["b"]


def test_lock_survives_trimming_of_its_entry(ordered):
    append_keys(ordered, "aa")
    read_numbers(ordered)
    ordered("XDEL s 1")
    ordered.reopen()
    assert read_numbers(ordered) == []
    ordered("XACK s g 1")
    assert read_numbers(ordered) == [2]


def test_delayed_retry_stays_ahead_of_its_successor(ordered):
    append_keys(ordered, "aa")
    read_numbers(ordered)
    ordered("XNACK s g FAIL IDS 1 1 DELAY 100")
    assert read_numbers(ordered) == []
    ordered.advance_time(100)
    assert read_numbers(ordered) == [1]


def test_entries_pending_before_policy_lock_their_keys(machine):
    machine("XGROUP CREATE s g 0 MKSTREAM")
    append_keys(machine, "aaab")
    assert read_numbers(machine, "COUNT 2") == [1, 2]
    machine("XPOLICY SET s GROUP g ORDERBY k")
    assert read_numbers(machine) == [4]
    machine("XACK s g 2")
    assert read_numbers(machine) == []
    machine("XACK s g 1")
    assert read_numbers(machine) == [3]


def test_deferred_entries_drain_after_policy_is_deleted(ordered):
    append_keys(ordered, "aaa")
    read_numbers(ordered)
    ordered("XPOLICY DEL s GROUP *")
    for number in (1, 2):
        ordered(f"XACK s g {number}")
        assert read_numbers(ordered) == [number + 1]
    assert "deferred" not in get_group_info(ordered)


def test_redriven_entries_wait_for_their_key(ordered):
    append_keys(ordered, "aaa")
    for number in (1, 2):
        assert read_numbers(ordered) == [number]
        ordered(f"XNACK s g FATAL IDS 1 {number} REASON broken")
    ordered("XDEL s 1 2")
    assert read_numbers(ordered) == [3]
    assert ordered("XREDRIVE dead s g") == ["0-0", 2, 0]
    assert read_numbers(ordered) == []
    for finished, expected in ((3, 1), (1, 2)):
        ordered(f"XACK s g {finished}")
        reply = ordered("XREADGROUP GROUP g c STREAMS s >")
        assert reply == [["s", [[f"{expected}-0", ["k", "a"]]]]]


def test_setid_replays_in_order(ordered):
    append_keys(ordered, "aab")
    assert read_numbers(ordered) == [1, 3]
    ordered("XGROUP SETID s g 0")
    assert read_numbers(ordered) == [1, 3]
    ordered("XGROUP SETID s g $")
    ordered("XACK s g 1")
    assert read_numbers(ordered) == []
    assert get_group_info(ordered)["deferred"] == 0


def drain_numbers(machine):
    numbers = []
    while batch := read_numbers(machine):
        machine("XACK", "s", "g", *batch)
        numbers += batch
    return numbers


@pytest.mark.parametrize(
    ("position", "expected"),
    [
        ("6", [2, 5, 3, 6]),
        ("4", [2, 5, 3, 6]),
        ("2", [2, 4, 3, 5, 6]),
        ("$", []),
        ("7", []),
    ],
)
def test_setid_skips_deferred_entries_only_if_it_moves_forward(ordered, position, expected):
    append_keys(ordered, "aaabbb")
    assert read_numbers(ordered) == [1, 4]
    ordered(f"XGROUP SETID s g {position}")
    ordered.reopen()
    ordered("XACK s g 1 4")
    assert drain_numbers(ordered) == expected
    assert get_group_info(ordered)["deferred"] == get_group_info(ordered)["locked-keys"] == 0


def test_rewind_keeps_deferred_entry_behind_its_pending_predecessor(ordered):
    append_keys(ordered, "aaa")
    read_numbers(ordered)
    ordered("XGROUP SETID s g 2")
    assert read_numbers(ordered) == []
    ordered("XACK s g 1")
    assert drain_numbers(ordered) == [2, 3]


def test_read_delivers_entry_that_its_own_scan_made_ready(ordered):
    append_keys(ordered, "aa")
    read_numbers(ordered)
    ordered("XACK s g 1")
    assert read_numbers(ordered) == [2]
    ordered("XGROUP SETID s g 0")
    assert read_numbers(ordered) == [1]


@pytest.mark.parametrize("position", ["0", "$"])
def test_setid_keeps_redriven_entries(ordered, position):
    append_keys(ordered, "aa")
    for number in (1, 2):
        read_numbers(ordered)
        ordered(f"XNACK s g FATAL IDS 1 {number}")
    ordered("XREDRIVE dead s g")
    ordered("XDEL s 1 2")
    assert read_numbers(ordered) == [1]
    ordered(f"XGROUP SETID s g {position}")
    assert read_numbers(ordered) == []
    ordered("XACK s g 1")
    assert ordered("XREADGROUP GROUP g c STREAMS s >") == [["s", [["2-0", ["k", "a"]]]]]


def test_redriven_entry_waits_for_entry_that_was_pending_before_policy(machine):
    machine("XGROUP CREATE s g 0 MKSTREAM")
    machine("XPOLICY SET s GROUP * DEADLETTER dead")
    append_keys(machine, "aa")
    read_numbers(machine)
    machine("XNACK s g FATAL IDS 1 1")
    machine("XPOLICY SET s GROUP * ORDERBY k DEADLETTER dead")
    assert machine("XREDRIVE dead s g") == ["0-0", 1, 0]
    assert read_numbers(machine) == []
    machine("XACK s g 2")
    assert read_numbers(machine) == [1]


def test_entry_redriven_while_policy_was_absent_locks_its_key(ordered):
    append_keys(ordered, "a")
    read_numbers(ordered)
    ordered("XNACK s g FATAL IDS 1 1")
    ordered("XPOLICY DEL s GROUP *")
    ordered("XREDRIVE dead s g")
    ordered("XPOLICY SET s GROUP * ORDERBY k")
    append_keys(ordered, "a")
    assert read_numbers(ordered) == [1]


def test_unordered_read_of_deferred_entries_does_not_make_them_pending_twice(ordered):
    for seq in (1, 2, 3):
        ordered(f"XADD s 1-{seq} k a")
        read_numbers(ordered)
        ordered(f"XNACK s g FATAL IDS 1 1-{seq}")
    ordered("XREDRIVE dead s g")
    ordered("XGROUP SETID s g 0")
    ordered("XPOLICY DEL s GROUP *")
    read_numbers(ordered)
    ordered("XACK s g 1-1")
    assert read_numbers(ordered) == []
    assert ordered("XPENDING s g") == [2, "1-2", "1-3", [["c", "2"]]]
    assert ordered("XACK s g 1-2 1-3") == 2
    assert read_numbers(ordered) == []


@pytest.mark.parametrize("is_ready", [False, True])
def test_forced_claim_of_deferred_entry_is_not_delivered_again(ordered, is_ready):
    append_keys(ordered, "aaa")
    read_numbers(ordered)
    commands = ["XCLAIM s g d 0 2 FORCE", "XACK s g 1"]
    for command in reversed(commands) if is_ready else commands:
        ordered(command)
    assert read_numbers(ordered) == []
    ordered("XACK s g 2")
    assert read_numbers(ordered) == [3]


@pytest.mark.parametrize(
    "command", ["XTRIM s MAXLEN 0 ACKED", "XDELEX s ACKED IDS 3 1 2 3", "XPOLICY SET s ACKED"]
)
def test_acked_deletion_keeps_deferred_entries(ordered, command):
    append_keys(ordered, "aab")
    read_numbers(ordered)
    ordered("XACK s g 3")
    ordered(command)
    ordered.advance_time(100)
    assert [entry[0] for entry in ordered("XRANGE s - +")] == ["1-0", "2-0"]


@pytest.fixture
def backlog(ordered, monkeypatch):
    """A group whose read has stopped in the backlog of a locked key, before another key's entry."""
    monkeypatch.setattr(ordered_reader, "TIMER_DEFERRAL_UNITS", 1000)
    monkeypatch.setattr(ordered_reader, "DEFERRAL_UNITS_PER_TIMER_UNIT", 1)
    ordered.state.streams.ordering_budget.deferral = LogEntryBudget(ordered.state.execution, 2000)
    append_many(ordered, [b"hot"] * 5000 + [b"cold", b"hot"])
    assert len(read_numbers(ordered, "COUNT 1")) == 1
    assert read_numbers(ordered) == []
    assert 1900 < get_group_info(ordered)["deferred"] <= 2000
    return ordered


def test_timer_defers_backlog_in_steps_and_stops_before_eligible_entry(backlog):
    backlog.reopen()
    backlog.begin_entry()
    assert 2900 < get_group_info(backlog)["deferred"] <= 3000
    backlog.advance_time(0)
    info = get_group_info(backlog)
    assert (info["deferred"], info["pending"], info["lag"]) == (4999, 1, 5001)
    assert backlog.machine.get_next_due_ms() == 0
    assert backlog("XREADGROUP GROUP g c STREAMS s >")[0][1][0][1] == ["k", "cold"]


@pytest.mark.parametrize(
    "command", ["DEL s", "XGROUP DESTROY s g", "XGROUP SETID s g 0", "XPOLICY DEL s GROUP *"]
)
def test_deferral_timer_stops_once_it_is_obsolete(backlog, command):
    backlog(command)
    backlog.advance_time(0)
    assert backlog.machine.get_next_due_ms() == 0
    if "XGROUP DESTROY" not in command and backlog("EXISTS s"):
        assert get_group_info(backlog)["deferred"] <= 3000


def test_backlog_does_not_stop_other_group_in_same_log_entry(backlog):
    backlog("XGROUP CREATE t g 0 MKSTREAM")
    backlog("XPOLICY SET t GROUP g ORDERBY k")
    for number, key in enumerate("aaab", 1):
        backlog("XADD", "t", number, "k", key)
    append_many(backlog, [b"hot"] * 5000)
    reply = backlog("XREADGROUP GROUP g c STREAMS s t > >")
    assert parse_numbers(reply[-1:]) == [1, 4]


@pytest.mark.parametrize(
    "first_id", [(5, 1_000_001), (2**42 - 1, 2**64 - 2), (7, 2**64 - 2), (2**63, 0)]
)
@pytest.mark.parametrize("is_saved", [False, True])
def test_locks_of_consecutive_ids_with_large_parts_are_released(ordered, first_id, is_saved):
    ids = [format_id(create_id(*first_id) + offset).decode() for offset in range(8)]
    for entry_id, key in zip(ids, "abcdabcd", strict=True):
        ordered("XADD", "s", entry_id, "k", key)
    for expected_ids in (ids[:4], ids[4:]):
        reply = ordered("XREADGROUP GROUP g c STREAMS s >")
        assert [entry[0] for entry in reply[0][1]] == expected_ids
        if is_saved:
            assert [row["id"] for row in ordered("XINFO LOCKS s g")] == expected_ids
        assert ordered("XACK", "s", "g", *expected_ids) == 4
    assert ordered("XINFO LOCKS s g") == []


def test_trimmed_backlog_is_discarded_in_steps_and_delays_no_other_key(ordered):
    append_many(ordered, [b"hot"] * 10_000)
    holder_id = ordered("XREADGROUP GROUP g c STREAMS s >")[0][1][0][0]
    ordered("XTRIM s MAXLEN 0")
    ordered("XACK", "s", "g", holder_id)
    append_many(ordered, [b"hot", b"cold"])
    replies = [ordered("XREADGROUP GROUP g c STREAMS s >") for _ in range(3)]
    keys = [[fields[1] for _, fields in reply[0][1]] if reply else [] for reply in replies]
    assert keys == [["cold"], [], ["hot"]]


def test_backlog_of_locked_key_is_passed_over_once_and_stays_on_disk(tmp_path):
    with LocalMachine(tmp_path, segment_bytes=65536) as machine:
        machine("XGROUP CREATE s g 0 MKSTREAM")
        machine("XPOLICY SET s GROUP g ORDERBY k")
        append_many(machine, [b"hot"] * 20_000 + [b"cold"])
        machine.reopen()
        read_numbers(machine, "COUNT 1")
        tracemalloc.start()
        reply = machine("XREADGROUP GROUP g c COUNT 1 STREAMS s >")
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert reply[0][1][0][1] == ["k", "cold"]
        assert peak_bytes < 2 * MIB
        append_many(machine, [b"new"])
        initial_units = machine.state.preemption.work_units
        assert len(read_numbers(machine)) == 1
        assert machine.state.preemption.work_units - initial_units < 200


def test_stored_lock_does_not_cost_each_new_key_a_lookup(ordered):
    append_many(ordered, [b"stuck"])
    read_numbers(ordered)
    ordered.reopen()
    append_many(ordered, [b"%d" % index for index in range(100)] + [b"stuck"])
    records = ordered.state.records
    with mock.patch.object(records, "get", wraps=records.get) as get_record:
        assert len(read_numbers(ordered)) == 100
    assert get_record.call_count < 10


def test_released_keys_leave_no_records(ordered):
    append_many(ordered, [b"%d" % (index % 3) for index in range(300)])
    while reply := ordered("XREADGROUP GROUP g c STREAMS s >"):
        ordered.state.save()
        ordered("XACK", "s", "g", *[entry[0] for entry in reply[0][1]])
    ordered.reopen()
    stream = ordered.state.keyspace.get(0, b"s")
    assert ordered.state.streams.get_group(stream, b"g").records.get_all(b"q") == []
