"""The slot transfer's edge cases and bounds. test_transfer_model.py covers the data types."""

import pytest

from tests.support.clock_steps import correct_clock, restart_after_jump
from tests.support.machine import START_MS
from tests.support.slot_transfer import MOVED_RANGES, LocalShard, Transfer
from tidelog_node.format_constants import DELETION_DELAY_MS
from tidelog_node.keyspace import layout, timers
from tidelog_node.keyspace.slots import FOREIGN, SERVED
from tidelog_node.protocol.replies import CommandError
from tidelog_node.sharding.transfer.importer import SlotImporter
from tidelog_node.sharding.transfer.resolver import OBJECT_TIMER_KINDS
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.versions import VERSION_1, VERSION_2

# These belong to no key, so they stay on their shard.
SHARD_TIMER_KINDS = {
    timers.CORRECTION_TIMER,
    timers.FIELD_CLEANUP_TIMER,
    timers.RECONCILE_KEYS_TIMER,
    timers.SCHEDULE_KEYS_TIMER,
    timers.SESSION_TIMER,
    timers.UNPARK_TIMER,
    timers.WAITER_TIMER,
}
# A step reports about a unit for each microsecond of a compiled build.
MAX_STEP_WORK_UNITS = 50_000


@pytest.fixture
def source(tmp_path):
    with LocalShard(tmp_path / "source", [256, 4096]) as shard:
        shard.set_slot_state(SERVED)
        yield shard


@pytest.fixture
def target(tmp_path):
    with LocalShard(tmp_path / "target", [65536, 700]) as shard:
        shard.set_slot_state(FOREIGN)
        yield shard


def advance_time(ms, *shards):
    for shard in shards:
        shard.advance_time(ms)


def set_keys(shard, tag, count, value="v"):
    shard("MSET", *[part for index in range(count) for part in (f"{tag}{index}", value)])


def write_every_record_kind(shard):
    shard("XADD", "{a}s", "IDMP", "p", "1", "*", "data", "x" * 3000)
    shard("XADD {a}s IDMP p 2 IDMPTTL 50000 * k v")
    shard("XGROUP CREATE {a}s g 0")
    shard("XREADGROUP GROUP g c STREAMS {a}s >")
    shard("SET {a}replaced v")
    shard("RPUSH", "{a}list", *range(1000))
    shard("RENAME {a}list {a}replaced")
    shard("SET {a}soon v PX 10")
    shard("HSETEX {a}hash PX 10 FIELDS 1 soon v")
    shard("HSETEX {a}hash PX 50000 FIELDS 1 later v")
    shard("XSCHEDULE {a}scheduled IDMP p 1 DELAY 10 k v")
    shard("XRECUR SET {a}recurring name EVERY 50000 FIELDS k v")
    shard("SET {a}imported v")
    shard("XIMPORT MARKVALUE {a}imported origin")
    shard("LPUSH {a}emptied job")
    shard("XIMPORT MARKVALUE {a}emptied origin")
    shard("LPOP {a}emptied")


def list_key_records(shard):
    """Return the keys of all records that belong to Redis keys or to an import."""
    shard.leader.collect_garbage()
    prefixes = [layout.KEYS, layout.ID_INDEX, layout.VALUE_DATA, layout.TIMERS, layout.SCHEDULES]
    prefixes += [layout.SCHEDULE_STATE, layout.SLOT_IMPORT, b"~"]
    records = shard.leader.state.records
    # A counter or header that is zero is equivalent to a missing one.
    return [
        key
        for prefix in prefixes
        for key, record in records.scan_prefix(prefix)
        if not (prefix == layout.SCHEDULE_STATE and record and not any(record))
    ]


def test_every_timer_kind_moves_with_its_slot_or_belongs_to_the_shard(source):
    kinds = [*OBJECT_TIMER_KINDS, timers.SCHEDULE_TIMER, *SHARD_TIMER_KINDS]
    assert sorted(kinds) == sorted(source.leader.state.timers.handlers)


def test_purge_leaves_no_record(source, target):
    write_every_record_kind(source)
    transfer = Transfer(source, target)
    transfer.release()
    source.advance_time(100)
    transfer.finish()
    assert list_key_records(source) == []
    assert source.leader.state.keyspace.get_expiring_count(0) == source("DBSIZE") == 0
    source.check_digests()


@pytest.mark.parametrize("batch_count", [1, 3, 8, 100])
def test_discard_and_purge_leave_no_record(source, target, batch_count):
    write_every_record_kind(source)
    transfer = Transfer(source, target)
    for _ in range(batch_count):
        transfer.copy_batch(1024)
    target.advance_time(100)
    assert target("DBSIZE") == 0
    transfer.discard()
    target.check_digests()
    target.purge()
    assert list_key_records(target) == []
    assert target.leader.state.keyspace.get_expiring_count(0) == target("DBSIZE") == 0


def test_group_that_is_only_in_memory_moves_and_is_purged(source, target):
    source("XGROUP CREATE {a}s g 0 MKSTREAM")
    Transfer(source, target).finish()
    assert target("XGROUP DESTROY {a}s g") == 1
    source.check_digests()


def test_field_timers_of_a_hash_deleted_during_the_copy_are_cancelled(source, target):
    source("HSETEX {a}hash PX 50000 FIELDS 1 field v")
    transfer = Transfer(source, target)
    transfer.catch_up()
    source("DEL {a}hash")
    transfer.finish()
    target.advance_time(0)
    assert list_key_records(target) == []


def test_imported_keys_are_invisible_and_wake_no_reader(source, target):
    write_every_record_kind(source)
    target("SET {b}own v")
    watch = target.leader.events.local_watch
    watch.keys[0].add(b"{a}s")
    Transfer(source, target).catch_up()
    assert watch.ready == {}
    assert target("KEYS *") == target("SCAN 0 COUNT 100")[1] == ["{b}own"]
    assert target("RANDOMKEY") == "{b}own"
    assert target.leader.machine.needs_snapshot(parse_request(0, [b"RANDOMKEY"]))
    assert target.leader.state.keyspace.get(0, b"{a}s") is None


def test_timers_that_fell_due_fire_once_after_adoption(source, target):
    for index in range(1100):
        source(f"SET {{a}}{index} v PX 10")
    source("XSCHEDULE {a}s DELAY 10 n 1")
    source("XSCHEDULE {a}s DELAY 11 n 2")
    transfer = Transfer(source, target)
    transfer.catch_up()
    target.advance_time(100)
    source("PERSIST {a}0")
    transfer.catch_up()
    transfer.release()
    source.advance_time(100)
    assert transfer.copy_batch() == b""
    assert transfer.exporter.is_caught_up
    assert source("DBSIZE") == 1100
    target.replicas[1].reopen()
    transfer.adopt()
    target.advance_time(0)
    assert sorted(target("KEYS *")) == ["{a}0", "{a}s"]
    assert target("DBSIZE") == 2
    assert [fields for _, fields in target("XRANGE {a}s - +")] == [["n", "1"], ["n", "2"]]
    assert target.leader.state.records.scan_prefix(layout.TIMERS) == []
    target.check_digests()


def test_version_1_records_and_timers_move(tmp_path, target):
    with LocalShard(tmp_path / "source", [256], cluster_version=VERSION_1) as source:
        source("SET", "{a}inline", "x" * 100_000, "PX", 5000)
        source("SET {a}expiring v PX 10")
        source("XSCHEDULE {a}s DELAY 10 n 1")
        entry_id = source("XADD {a}window IDMP p 1 * k v")
        source.leader.state.raise_cluster_version(VERSION_2)
        source.set_slot_state(SERVED)
        transfer = Transfer(source, target)
        transfer.release()
        transfer.catch_up(4096)
        advance_time(20, source, target)
        transfer.finish()
        assert list_key_records(source) == []
    target.advance_time(0)
    assert target("GET {a}inline") == "x" * 100_000
    assert target("XLEN {a}s") == 1
    assert target("XADD {a}window IDMP p 1 * k v") == entry_id
    target.advance_time(1_000_000)
    assert target("DBSIZE") == 2
    assert target("XADD {a}window IDMP p 1 * k v") != entry_id


def test_schedules_move_between_generations_with_their_handles(source, target):
    target("XSCHEDULE {b}s DELAY 10 k v")
    target("FLUSHDB")
    handle = source("XSCHEDULE {a}s IDMP p 1 DELAY 10 n 1")
    cancelled_handle = source("XSCHEDULE {a}s DELAY 10 n 2")
    Transfer(source, target).finish()
    assert target("XSCHEDULE {a}s IDMP p 1 DELAY 10 n 1") == handle
    assert target("XSCHEDULE {a}s DELAY 10 n 3") not in (handle, cancelled_handle)
    assert target("XUNSCHEDULE", "{a}s", cancelled_handle) == 1
    target.advance_time(10)
    assert [fields for _, fields in target("XRANGE {a}s - +")] == [["n", "1"], ["n", "3"]]


def test_keys_that_swap_names_between_batches_keep_their_values(source, target):
    source("SET", "{a}x", "x" * 900, "PX", 5000)
    source("SET", "{a}y", "y" * 900)
    transfer = Transfer(source, target)
    transfer.catch_up()
    for old_name, new_name in ["xz", "yx", "zy"]:
        source("RENAME", "{a}" + old_name, "{a}" + new_name)
    transfer.catch_up(1024)
    transfer.finish()
    assert target("MGET {a}x {a}y") == ["y" * 900, "x" * 900]
    assert sorted(target("SCAN 0")[1]) == ["{a}x", "{a}y"]
    assert (target("DBSIZE"), target("PTTL {a}x"), target("PTTL {a}y")) == (2, -1, 5000)


@pytest.mark.parametrize("batch_count", [0, 10])
def test_trimmed_segments_do_not_stay_on_the_target(source, target, batch_count):
    for _ in range(200):
        source("XADD", "{a}s", "*", "data", "x" * 200)
    source.leader.write_checkpoint()
    transfer = Transfer(source, target)
    for _ in range(batch_count):
        transfer.copy_batch(1024)
    source("XTRIM {a}s MAXLEN 2")
    source.leader.state.save()
    expected = source("XRANGE {a}s - +")
    transfer.finish()
    assert target("XRANGE {a}s - +") == expected
    assert len(list_key_records(target)) <= 2 + 2 * 2


def test_watch_detects_changes_made_on_another_shard(source, target):
    keyspace = source.leader.state.keyspace
    source("MSET {a}changed 1 {a}unchanged 1")
    keys = [b"{a}changed", b"{a}unchanged", b"{a}missing", b"{b}missing"]
    watches = [(0, key, keyspace.get_watch_version(0, key)) for key in keys]
    Transfer(source, target).finish()
    target("DEL {a}changed")
    target("MSET {a}changed 1 {a}missing 1")
    target("DEL {a}missing")
    Transfer(target, source).finish()
    assert [keyspace.has_any_changed([watch]) for watch in watches] == [True, False, True, False]


@pytest.mark.parametrize("ends_in_rollback", [False, True])
def test_policy_that_changed_while_keys_were_inert_is_applied(source, target, ends_in_rollback):
    for _ in range(5):
        source("XADD {a}s * k v")
    transfer = Transfer(source, target)
    transfer.release()
    for shard in (source, target):
        shard("XPOLICY SET {a}* MAXLEN 2")
    transfer.catch_up()
    if ends_in_rollback:
        transfer.reclaim()
    else:
        transfer.adopt()
    owner = source if ends_in_rollback else target
    owner.advance_time(1)
    assert owner("XLEN {a}s") == 2


def test_absolute_deadline_follows_a_correction_before_adoption(source, target):
    source(f"SET {{a}}absolute v PXAT {START_MS + 50_000}")
    source("SET {a}relative v PX 500000")
    transfer = Transfer(source, target)
    transfer.release()
    transfer.catch_up()
    target.run_on_replicas(lambda replica: correct_clock(replica, 700))
    transfer.adopt()
    target.advance_time(0)
    assert target("PEXPIRETIME {a}absolute") == START_MS + 50_000


@pytest.mark.parametrize("is_extended", [False, True])
def test_deadline_is_not_corrected_for_the_targets_earlier_correction(source, target, is_extended):
    target.run_on_replicas(lambda replica: correct_clock(replica, 700))
    source.advance_time(1000)
    if is_extended:
        source("SET {a}key v PX 1000")
    source(f"SET {{a}}key v PXAT {START_MS + 5000}")
    Transfer(source, target).finish()
    target.advance_time(4001)
    assert target("DBSIZE") == 0


def test_keys_hidden_by_a_clock_jump_stay_on_disk_after_a_move(source, target):
    source("SET {a}key v PX 1000")
    source.run_on_replicas(lambda replica: restart_after_jump(replica, 3_600_000))
    target.advance_time(3_600_000)
    Transfer(source, target).finish()
    target.advance_time(1000)
    assert target("DBSIZE") == 1
    target.advance_time(DELETION_DELAY_MS)
    assert target("DBSIZE") == 0


@pytest.mark.parametrize("side", ["source", "target"])
@pytest.mark.parametrize("reason", ["flushed", "corrected"])
def test_flush_or_clock_correction_ends_the_transfer(source, target, side, reason):
    source("SET {a}key v")
    target("SET {b}key v")
    transfer = Transfer(source, target)
    transfer.copy_batch()
    for replica in (source if side == "source" else target).replicas:
        if reason == "flushed":
            replica.state.keyspace.flush(0)
        else:
            correct_clock(replica, 700)
    with pytest.raises(CommandError) as error:
        transfer.copy_batch()
    assert reason.encode() in error.value.text
    transfer.discard()
    target.purge()
    assert target("DBSIZE") == len(target("KEYS *"))


def test_invalid_batch_changes_nothing(source, target):
    Transfer(source, target)
    digest = target.leader.compute_digest()
    with pytest.raises(CommandError) as error:
        target.apply(SlotImporter, "apply_batch", b"\x93\x01\x02\x03")
    assert error.value.text.startswith(b"ERR invalid slot transfer batch")
    with pytest.raises(CommandError):
        target.apply(SlotImporter, "begin", MOVED_RANGES)
    assert target.leader.compute_digest() == digest


def test_writes_to_other_slots_are_not_copied(source, target):
    transfer = Transfer(source, target)
    transfer.catch_up()
    source("SET", "{b}string", "x" * 5000, "PX", 100)
    source("HSETEX {b}hash PX 100 FIELDS 1 f v")
    source("XSCHEDULE {b}s IDMP p 1 DELAY 10 k v")
    source("XRECUR SET {b}s name EVERY 1000 FIELDS k v")
    source("DEL {b}hash")
    source.advance_time(2000)
    source.leader.write_checkpoint()
    assert transfer.copy_batch() == b""
    assert transfer.exporter.is_caught_up


def test_backlog_delays_the_release_and_is_limited(source, target):
    transfer = Transfer(source, target)
    transfer.catch_up()
    set_keys(source, "{a}", 100, "x" * 1000)
    transfer.copy_batch(4096)
    assert not transfer.exporter.is_nearly_caught_up
    transfer.exporter.tracker.max_backlog_count = 150
    set_keys(source, "{d}", 100)
    assert source.leader.state.records.observer is None
    with pytest.raises(CommandError) as error:
        transfer.copy_batch()
    assert b"over 150 changed records" in error.value.text


def test_work_of_each_step_is_bounded(tmp_path):
    with (
        LocalShard(tmp_path / "source", [4096]) as source,
        LocalShard(tmp_path / "target", [4096]) as target,
    ):
        source.set_slot_state(SERVED)
        set_keys(source, "{a}", 7000)
        set_keys(source, "{b}", 7000)
        fields = [part for index in range(7000) for part in (index, "v")]
        source("HSETEX", "{a}hash", "PX", 50_000, "FIELDS", 7000, *fields)
        source.leader.write_checkpoint()
        preemptions = [shard.leader.state.preemption for shard in (source, target)]

        def run_step(step):
            start_units = [preemption.work_units for preemption in preemptions]
            result = step()
            for preemption, units in zip(preemptions, start_units, strict=True):
                assert preemption.work_units - units < MAX_STEP_WORK_UNITS
            return result

        transfer = Transfer(source, target)
        while not transfer.exporter.is_caught_up:
            run_step(lambda: transfer.copy_batch(16 * 1024 * 1024))
        transfer.release()
        run_step(transfer.adopt)
        purge_steps = source.iterate_purge_steps()
        while run_step(lambda: next(purge_steps, "done")) != "done":
            pass
        assert (source("DBSIZE"), target("DBSIZE"), target("HLEN {a}hash")) == (7000, 7001, 7000)
