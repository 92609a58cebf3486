"""The shard map and the steps of a move, on state machines that the test connects by hand."""

from contextlib import ExitStack
from random import Random

import pytest
from redis.crc import key_slot

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.keyspace.slots import SLOT_COUNT, append_in_slot, count_slots, get_slot
from tidelog_node.protocol.entry_body import encode_body
from tidelog_node.protocol.replies import CommandError
from tidelog_node.sharding.planner import plan_targets
from tidelog_node.sharding.records import (
    ShardEntry,
    ShardMap,
    ShardReport,
    SlotExport,
    SlotSpan,
    decode_record,
    encode_record,
)
from tidelog_node.sharding.spans import expand_spans, get_shard_ranges, get_slot_ranges
from tidelog_node.sharding.transfer.exporter import SlotExporter
from tidelog_node.state_machine.command_table import COMMAND_TABLE, parse_request
from tidelog_node.state_machine.sessions import build_idempotent_batch, build_open_session
from tidelog_node.state_machine.transaction import build_transaction

# Shard 2 gets the upper half of the slots, which has the key "a" and not "b".
MOVED_KEY = "a"
MOVED = f"MOVED {key_slot(b'a')}"


def call(machine, *parts):
    """Execute an internal command, and return its raw reply, or the text of its error."""
    args = build_args(*parts)
    reply = machine.submit(COMMAND_TABLE[args[0]].create_request(0, args))
    return to_plain(reply) if isinstance(reply, CommandError) else reply


def get_state(machine):
    return machine.state.shards.state


def send_report(first, other):
    state = get_state(other)
    shard_map = state.shard_map
    report = ShardReport(
        shard_map.cluster_id, state.shard_id, state.token, [], shard_map.owners, state.is_retired
    )
    return to_plain(call(first, "shardreport", encode_record(report)))


def copy_map(first, other):
    original = encode_record(get_state(first).shard_map)
    return call(other, "shardcopymap", get_state(other).sync_count, original)


def copy_definitions(first, other):
    update = call(first, "sharddiff", call(other, "sharddigests"))
    assert call(other, "shardcopydefinitions", get_state(other).sync_count, update) == 1


class Move:
    """One attempt to move all the slots that the plan assigns from `source` to `target`."""

    def __init__(self, source, target):
        self.source, self.target = source, target
        record = call(source, "slotexportbegin", get_state(target).shard_id, SLOT_COUNT)
        self.record = record
        slot_export = decode_record(record, SlotExport)
        self.attempt = slot_export.attempt
        self.ids = (get_state(source).shard_id, self.attempt)
        self.batch_count = 0
        slot_ranges = get_slot_ranges(slot_export.spans)
        self.exporter = SlotExporter(source.state.keyspace, source.state.streams, slot_ranges)

    def get_clock_args(self):
        return self.source.state.execution.log_ms, self.source.state.clock.offset_ms

    def begin_import(self):
        args = (self.ids[0], self.record, *self.get_clock_args())
        return to_plain(call(self.target, "slotimportbegin", *args))

    def copy_and_release(self):
        assert self.begin_import() == "OK"
        call(self.source, "slotrelease", self.attempt)
        while not self.exporter.is_caught_up:
            batch = self.exporter.read_batch(1 << 20)
            call(self.target, "slotimportbatch", *self.ids, self.batch_count, batch)
            self.batch_count += 1
        self.exporter.close()

    def adopt(self):
        return to_plain(call(self.target, "slotadopt", *self.ids, *self.get_clock_args()))

    def end(self):
        outcome = call(self.target, "slotimportend", *self.ids)
        assert to_plain(call(self.source, "slotexportend", self.attempt, outcome)) == "OK"
        for machine in (self.source, self.target):
            while get_state(machine).purged_ranges:
                call(machine, "slotpurge")
        return outcome

    def run(self):
        self.copy_and_release()
        assert self.adopt() == "OK"
        assert self.end() == b"adopted"


@pytest.fixture
def create_shard(tmp_path):
    with ExitStack() as stack:

        def create_shard(shard_id, token):
            machine = stack.enter_context(LocalMachine(tmp_path / token))
            assert to_plain(call(machine, "shardinit", shard_id, token)) == "OK"
            return machine

        yield create_shard


@pytest.fixture
def shards(create_shard):
    """Shard 1 with every slot, and a plan to give half of them to shard 2."""
    first, second = create_shard(1, "first"), create_shard(2, "second")
    assert send_report(first, second) == "OK"
    call(first, "shardplan add 2")
    copy_map(first, second)
    return first, second


def test_slots_match_redis_py_and_derived_names_keep_them():
    random = Random(1)
    keys = [bytes(random.choices(b"{}ab\xff", k=random.randrange(7))) for _ in range(3000)]
    for key in keys:
        assert get_slot(key) == key_slot(key)
        for suffix in (b":dead", b"}", b"{x}"):
            assert key_slot(append_in_slot(key, suffix)) == key_slot(key)
    assert len({append_in_slot(key, b":dead") for key in keys if b"{" not in key}) == len(
        {key for key in keys if b"{" not in key}
    )


def test_plan_is_even_and_moves_the_fewest_slots():
    random = Random(2)
    shard_map = ShardMap(owners=[SlotSpan(0, SLOT_COUNT, 1)])
    for _ in range(25):
        shard_ids = [1, *random.sample(range(2, 12), random.randrange(10))]
        entries = {shard_id: ShardEntry("", "active", []) for shard_id in shard_ids}
        owners = shard_map.owners
        targets = plan_targets(ShardMap(shards=entries, owners=owners))
        old, new = (
            [count_slots(get_shard_ranges(spans, shard_id)) for shard_id in shard_ids]
            for spans in (owners, targets)
        )
        assert sum(new) == SLOT_COUNT and max(new) - min(new) <= 1
        pairs = zip(expand_spans(owners), expand_spans(targets), strict=True)
        kept_count = sum(owner[0] == target[0] for owner, target in pairs)
        assert kept_count == sum(map(min, old, new))
        shard_map = ShardMap(owners=targets)


@pytest.mark.parametrize(
    ("shard_id", "setup", "db", "error"),
    [
        (1, "SET k v", 3, "ERR database 3 has keys"),
        (1, "XSCHEDULE s DELAY 100000 f v", 3, "ERR database 3 has keys"),
        (1, "XPOLICY SET * MAXLEN 5", 3, "ERR database 3 has keys"),
        (1, "XPOLICY SET s* GROUP * DEADLETTER dead", 0, "CROSSSLOT the dead-letter stream 'dead'"),
        (2, "SET k v", 0, "ERR database 0 has keys"),
    ],
)
def test_cluster_whose_data_would_be_unreachable_does_not_become_a_shard(
    machine, shard_id, setup, db, error
):
    assert not str(machine(setup, db=db)).startswith("ERR")
    assert call(machine, "shardinit", shard_id, "token").startswith(error)
    assert get_state(machine) is None


def test_released_slot_is_redirected_by_every_kind_of_request(shards):
    first, second = shards
    Move(first, second).copy_and_release()
    assert first("GET a") == first("SET a 1") == second("GET a") == MOVED
    assert first("MSET a 1 b 2").startswith("CROSSSLOT")
    assert first("GET b", db=1).startswith("ERR a cluster with shards has only database 0")
    script = "return redis.call('set', 'a', 1)"
    assert "non local key" in first("EVAL", script, 0)

    batch = AppendBatch(0, [])
    for key in (b"a", b"b", b"a"):
        batch.add_entry(key, encode_body([b"f", b"v"]))
    assert to_plain(first.submit(batch)) == [MOVED, f"{first.now_ms}-0", MOVED]

    steps = [parse_request(0, build_args(text)) for text in ("XADD b * f v", "SET a 1")]
    assert to_plain(first.submit(build_transaction(0, steps))) == MOVED
    assert to_plain(first.submit(build_transaction(0, steps[:1], [(0, b"a", 0)]))) == MOVED
    assert first("XLEN b") == 1


def test_session_is_exactly_once_and_in_order_across_a_rollback(shards):
    first, second = shards
    session_id = first.submit(build_open_session())

    def send_batch(sequence, confirmed_sequence):
        steps = [parse_request(0, build_args("RPUSH", MOVED_KEY, sequence))]
        batch = build_idempotent_batch(0, session_id, sequence, confirmed_sequence, steps)
        replies = first.submit(batch)
        try:
            batch.check_redirection(replies)
        except CommandError as error:
            return to_plain(error)
        return int(replies[0])

    assert send_batch(1, 0) == 1
    move = Move(first, second)
    move.copy_and_release()
    assert send_batch(1, 0) == 1
    assert send_batch(2, 0) == MOVED
    assert move.end() == b"aborted"
    first.reopen()
    assert send_batch(2, 0) == MOVED
    assert send_batch(3, 1).startswith("TRYAGAIN")
    assert send_batch(4, 2).startswith("TRYAGAIN")
    assert send_batch(5, 4) == 2
    assert first("LRANGE a 0 -1") == ["1", "5"]


def test_aborted_attempt_can_neither_be_adopted_nor_begin_again(shards):
    first, second = shards
    first("SET a 1")
    move = Move(first, second)
    move.copy_and_release()
    assert call(first, "slotexportend", move.attempt, "unknown").startswith("CLUSTERDOWN")
    assert move.end() == b"aborted"
    assert move.adopt() == move.begin_import() == "ERR this attempt to move slots has ended"
    assert (first("INCR a"), second("GET a"), second("DBSIZE")) == (2, MOVED, 0)
    Move(first, second).run()
    assert (first("GET a"), first("DBSIZE"), second("GET a")) == (MOVED, 0, "2")


def test_flush_of_the_target_aborts_its_import(shards):
    first, second = shards
    first("SET a 1")
    move = Move(first, second)
    move.copy_and_release()
    second("FLUSHALL")
    assert move.adopt().startswith("ERR")
    assert move.end() == b"aborted"
    assert first("GET a") == "1"


def test_source_learns_of_an_adoption_from_the_map(shards):
    first, second = shards
    move = Move(first, second)
    move.copy_and_release()
    move.adopt()
    send_report(first, second)
    assert to_plain(call(first, "slotexportend", move.attempt, "aborted")) == "OK"
    assert first("GET a") == MOVED


def test_stale_map_neither_takes_nor_returns_a_slot(shards):
    first, second = shards
    stale_map = encode_record(get_state(first).shard_map)
    Move(first, second).run()
    assert call(second, "shardcopymap", 0, stale_map) == 0
    assert call(second, "shardcopymap", get_state(second).sync_count, stale_map) == 1
    assert second("SET a 1") == "OK"


def test_second_shard_with_the_same_id_serves_nothing(shards, create_shard):
    first, second = shards
    Move(first, second).run()
    duplicate = create_shard(2, "duplicate")
    error = "ERR the cluster has another shard 2"
    assert send_report(first, duplicate).startswith(error)
    assert copy_map(first, duplicate).startswith(error)
    assert duplicate("GET a") == MOVED


def test_removed_shard_stays_removed_and_its_id_can_be_reused(shards, create_shard):
    first, second = shards
    first("SET a 1")
    Move(first, second).run()
    assert call(first, "shardplan remove 1").startswith("ERR shard 1")
    call(first, "shardplan remove 2")
    copy_map(first, second)
    call(second, "shardretire")
    assert not get_state(second).is_retired
    Move(second, first).run()
    call(second, "shardretire")
    for _ in range(2):
        assert send_report(first, second) == "OK"
        assert list(get_state(first).shard_map.shards) == [1]

    replacement = create_shard(2, "replacement")
    send_report(first, replacement)
    call(first, "shardplan rebalance")
    copy_map(first, replacement)
    Move(first, replacement).run()
    assert replacement("GET a") == "1"


def test_move_needs_similar_clocks_and_an_empty_target_takes_over_a_correction(shards):
    first, second = shards
    first.advance_time(60_000)
    first("SET a 1 PX 100000")
    move = Move(first, second)
    assert move.begin_import().startswith("ERR the clocks of the two shards differ by 60000 ms")
    assert move.end() == b"aborted"

    first.machine.correct_clock(60_000)
    first.advance_time(1)
    ttl_ms = first("PTTL a")
    Move(first, second).run()
    assert second.state.clock.offset_ms == 60_000
    assert second("PTTL a") == ttl_ms


def test_shard_with_slots_rejects_slots_of_a_shard_with_a_clock_correction(shards):
    first, second = shards
    Move(first, second).run()
    first.advance_time(60_000)
    first.machine.correct_clock(60_000)
    first.advance_time(1)
    call(first, "shardplan remove 2")
    copy_map(first, second)
    assert "clock corrections of the two shards differ" in Move(second, first).begin_import()


def test_delayed_adoption_succeeds(shards):
    first, second = shards
    move = Move(first, second)
    move.copy_and_release()
    second.advance_time(5000)
    assert move.adopt() == "OK"


def test_definitions_are_copied_changed_and_deleted(shards):
    first, second = shards
    library = "#!lua name=%s\nredis.register_function('%s', function() return %d end)"

    def read_definitions(machine):
        users = machine.state.records.scan_prefix(b"U")
        return users, machine("XPOLICY LIST"), machine("FUNCTION LIST WITHCODE")

    for commands in (
        [
            ("ACL SETUSER ann on nopass +get",),
            ("XPOLICY SET * MAXLEN 5",),
            ("XPOLICY SET * GROUP g REDELIVER 5",),
            ("FUNCTION", "LOAD", library % ("one", "f", 1)),
        ],
        [
            ("ACL SETUSER ann off",),
            ("XPOLICY DEL *",),
            ("FUNCTION", "LOAD", "REPLACE", library % ("one", "g", 2)),
            ("FUNCTION", "LOAD", library % ("another", "f", 3)),
        ],
        [("ACL DELUSER ann",), ("XPOLICY DEL * GROUP g",), ("FUNCTION DELETE one",)],
    ):
        for parts in commands:
            first(*parts)
        assert read_definitions(second) != read_definitions(first)
        copy_definitions(first, second)
        assert read_definitions(second) == read_definitions(first)
        assert get_state(second).definitions_revision == get_state(first).definitions_revision
    assert second("FCALL f 0") == 3
    assert second("XPOLICY SET * MAXLEN 1").startswith("ERR in a transaction, batch or script")


@pytest.mark.parametrize(
    ("pattern", "target", "is_accepted"),
    [
        ("jobs", "{jobs}:dead", True),
        ("{jobs}:*", "{jobs}:dead", True),
        ("jobs", "jobs:dead", False),
        ("jobs*", "{jobs}:dead", False),
        ("*{jobs}", "{jobs}:dead", False),
        ("{job?}", "{job?}:dead", False),
    ],
)
def test_dead_letter_stream_must_share_the_slot(shards, pattern, target, is_accepted):
    reply = shards[0]("XPOLICY", "SET", pattern, "GROUP", "*", "DEADLETTER", target)
    assert reply == "OK" if is_accepted else reply.startswith("CROSSSLOT")


@pytest.mark.parametrize(
    ("key", "dead_letter_key"), [("jobs:mail", "{jobs:mail}:dead"), ("{a}:jobs", "{a}:jobs:dead")]
)
def test_suffix_derives_the_dead_letter_stream(machine, key, dead_letter_key):
    machine("XPOLICY SET * GROUP * REDELIVER 10 MAXDELIVERIES 1 DEADLETTERSUFFIX :dead")
    for stream in (key, dead_letter_key):
        machine("XGROUP", "CREATE", stream, "g", "0", "MKSTREAM")
    machine("XADD", key, "1-1", "f", "v")
    for stream in (key, dead_letter_key):
        assert machine("XREADGROUP", "GROUP", "g", "c", "STREAMS", stream, ">") is not None
        machine.advance_time(100)
    assert machine("XLEN", dead_letter_key) == 1
    assert machine("DBSIZE") == 2
    assert machine("XPOLICY", "GET", key, "GROUP", "g")["deadletter"] == dead_letter_key
