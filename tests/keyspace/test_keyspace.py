"""Keys, expiry, watch versions, scans, timers and digests."""

import gc
import weakref
from itertools import pairwise

import pytest

from tests.support.machine import LocalMachine
from tidelog_node.keyspace.layout import KEYS
from tidelog_node.keyspace.timers import TimerHandler
from tidelog_node.limits import MIB
from tidelog_node.storage.overlay import Overlay

TEST_TIMER = 250


def test_keyspace_distinguishes_keys_of_any_length(machine):
    keys = [b"", b"\xff", b"k" * 200, b"k" * 201, b"k" * 5000, b"k" * 5000 + b"2"]
    for index, key in enumerate(keys):
        machine("XADD", key, "1-1", "n", index)
    machine.reopen()
    for index, key in enumerate(keys):
        assert machine("XRANGE", key, "-", "+") == [["1-1", ["n", str(index)]]]
    assert sorted(machine.state.keyspace.iterate_keys(0)) == sorted(keys)
    assert sorted(machine.state.keyspace.iterate_keys(0, b"k" * 300)) == keys[4:]


def test_flushdb_empties_only_its_database(machine):
    for db in (0, 1):
        machine("XADD s 5-5 f v", db=db)
        machine("EXPIRE s 100", db=db)
    machine("FLUSHDB")
    assert machine("XADD s 1-1 f v") == "1-1"
    machine.reopen()
    keyspace = machine.state.keyspace
    counts = [(keyspace.get_key_count(db), keyspace.get_expiring_count(db)) for db in (0, 1)]
    assert counts == [(1, 0), (1, 1)]
    machine.advance_time(200_000)
    assert [machine("XLEN s", db=db) for db in (0, 1)] == [1, 0]


def test_expiry_hides_key_on_time_despite_timer_backlog(machine):
    for index in range(1500):
        machine("SET", index, "v", "PX", 10)
    machine.now_ms += 10
    assert machine("SET other v") == "OK"
    assert machine("GET 1499") == "v"
    machine.now_ms += 1
    machine.begin_entry()
    assert 1 < machine.state.keyspace.get_key_count(0) < 1500
    assert machine("GET 1499") is None
    assert machine("XADD 1499 1-1 f v") == "1-1"
    machine.advance_time(0)
    assert list(machine.state.keyspace.iterate_keys(0)) == [b"1499", b"other"]
    assert machine.state.timers.get_next_due_ms() == 0


def test_rename_preserves_expiry(machine):
    machine("XADD a * f v")
    machine("PEXPIRE a 10")
    machine("SET b v PX 5")
    machine("RENAME a b")
    machine.reopen()
    machine.advance_time(7)
    assert machine("XLEN b") == 1
    machine.advance_time(7)
    assert machine.state.keyspace.get_key_count(0) == 0


def test_scan_lists_each_surviving_key_once(machine):
    surviving_keys = [b"%d" % index for index in range(40)]
    for key in surviving_keys:
        machine("XADD", key, "*", "f", "v")
    cursor, listed_keys = 0, []
    for step in range(100):
        cursor, key_infos = machine.state.keyspace.scan(0, cursor, 3)
        listed_keys += [key_info.key for key_info in key_infos]
        if cursor == 0:
            break
        machine("SET new v")
        machine("RENAME", "new", surviving_keys[step * 7 % 40])
        machine("SET", f"extra{step}", "v")
        machine.reopen()
    assert sorted(listed_keys) == sorted(surviving_keys)


@pytest.mark.parametrize("count", [1, 10, 11, 12, 13, 24, 47, 48, 49, 1000])
def test_scan_returns_full_pages_for_any_count(machine, count):
    keys = [f"key{index}" for index in range(48)]
    for index, key in enumerate(keys):
        machine("SET", key, "v")
        if index == 30:
            machine.reopen()
    cursor, pages = "0", []
    while not pages or cursor != "0":
        cursor, page = machine("SCAN", cursor, "COUNT", count)
        pages.append(page)
    assert pages == [keys[::-1][start : start + count] for start in range(0, len(keys), count)]


def test_scan_reads_the_record_of_a_key_only_for_its_type_or_expiry(machine, monkeypatch):
    machine("MSET a 1 b 2")
    machine("RPUSH c 3")
    machine.reopen()
    record_keys, get_record = [], Overlay.get
    monkeypatch.setattr(
        Overlay, "get", lambda records, key: record_keys.append(key) or get_record(records, key)
    )
    assert machine("SCAN 0") == ["0", ["c", "b", "a"]]
    assert not [key for key in record_keys if key.startswith(KEYS)]
    assert machine("SCAN 0 TYPE list") == ["0", ["c"]]
    assert len([key for key in record_keys if key.startswith(KEYS)]) == 3


SOURCE_COMMANDS = {
    "string": "SET string v",
    "chunked": "SETRANGE chunked 300000 v",
    "hash": "HSET hash f v",
    "list": "RPUSH list a",
    "set": "SADD set a",
    "zset": "ZADD zset 1 a",
    "stream": "XADD stream * f v",
}


@pytest.mark.parametrize(
    "command",
    [
        *(f"COPY {source} k REPLACE" for source in SOURCE_COMMANDS),
        *("BITOP OR k string", "BITOP OR k chunked", "SUNIONSTORE k set", "SET k v"),
        *("ZUNIONSTORE k 1 zset", "ZRANGESTORE k zset 0 -1"),
    ],
)
def test_scan_lists_a_key_that_is_overwritten(machine, command):
    for source_command in SOURCE_COMMANDS.values():
        machine(source_command)
    machine(command.replace(" k ", " expected "))
    for old_type in SOURCE_COMMANDS:
        machine("DEL k newest")
        machine(f"COPY {old_type} k")
        machine("EXPIRE k 100")
        machine("SET newest v")
        cursor, _ = machine("SCAN 0 COUNT 1")
        machine(command)
        machine.reopen()
        assert machine(f"SCAN {cursor} COUNT 100")[1].count("k") == 1
        assert (machine("DUMP k"), machine("TTL k")) == (machine("DUMP expected"), -1)


@pytest.mark.parametrize("cluster_version", [1, 2])
def test_watch_version_changes_only_with_its_key(tmp_path, cluster_version):
    with LocalMachine(tmp_path / "versioned", cluster_version=cluster_version) as machine:

        def watch_key():
            return 0, b"k", machine.state.keyspace.get_watch_version(0, b"k")

        def has_changed(watch):
            return machine.state.keyspace.has_any_changed([watch])

        watches = [watch_key()]
        machine("SET other v")
        machine("FLUSHDB")
        assert not has_changed(watches[0])
        changes = ["XADD k 1 f v", "XDEL k 1", "DEL k", "SET k v", "RENAME k j", "SET k v"]
        for command in [*changes, "FLUSHDB"]:
            machine(command)
            assert all(map(has_changed, watches)), command
            watches.append(watch_key())
            for unrelated_command in ("SET other v", "DEL other", "XTRIM k MAXLEN 9"):
                machine(unrelated_command)
            machine.reopen()
            assert not has_changed(watches[-1])


def test_cache_counts_value_once_however_often_it_is_saved(machine):
    sizes = set()
    for _ in range(3):
        machine("INCR k")
        machine.state.save()
        sizes.add(machine.state.cache.cached_bytes)
    assert len(sizes) == 1


def test_cache_evicts_its_oldest_values_and_saves_the_dirty_ones(machine):
    cache = machine.state.cache
    cache.max_bytes = 100_000
    for index in range(1000):
        machine(f"SET k{index} {index}", db=index % 2)
        assert cache.cached_bytes < 101_000
    assert cache.cached_bytes > 90_000
    for db in (0, 1):
        cached_values = machine.state.keyspace.get_database(db).cached_values
        assert b"k%d" % (990 + db) in cached_values
        assert b"k%d" % db not in cached_values
    assert all(machine(f"GET k{index}", db=index % 2) == str(index) for index in range(1000))


def test_cache_counts_long_names(machine):
    machine.state.cache.max_bytes = 3 * MIB
    for index in range(8):
        machine("SET", b"%d" % index * MIB, "v")
    machine.begin_entry()
    assert len(machine.state.keyspace.get_database(0).cached_values) == 2
    assert machine("GET", b"0" * MIB) == "v"


@pytest.mark.parametrize("deletion", ["DEL k", "FLUSHDB", "PEXPIREAT k 1"])
@pytest.mark.parametrize("creation", ["SET k v", "HSET k f v", "RPUSH k v", "XADD k * f v"])
def test_deleted_value_leaves_the_cache(machine, creation, deletion):
    machine(creation.replace(" k ", " old "))
    machine("RENAME old k")
    machine(deletion)
    assert machine.state.cache.cached_bytes == 0


@pytest.mark.parametrize(
    "creation", ["SET k v", "HSET k f v", "SADD k m", "RPUSH k v", "ZADD k 1 m"]
)
def test_flush_frees_values_without_the_cycle_collector(machine, creation):
    gc.disable()
    try:
        machine(creation)
        value_reference = weakref.ref(machine.state.keyspace.get(0, b"k"))
        machine("FLUSHDB")
        machine.state.save()
        assert value_reference() is None
    finally:
        gc.enable()


def test_flush_can_be_suspended_while_it_frees_values(machine):
    for index in range(1000):
        machine("HSET", index, "f", "v")
    cached_values, value_counts = machine.state.keyspace.get_database(0).cached_values, []
    machine.state.preemption.set_check(lambda: value_counts.append(len(cached_values)), 100)
    machine("EXISTS", *range(1000))  # Reaches the next check, from which the new interval applies.
    machine("FLUSHDB")
    assert max(before - after for before, after in pairwise([1000, *value_counts, 0])) <= 100


def test_dirty_list_does_not_retain_deleted_values(machine):
    for index in range(20):
        machine("SET", b"%d" % (index % 10) * MIB, "v")
        machine("DEL", b"%d" % (index % 10) * MIB)
    assert len(machine.state.cache.dirty_values) <= 4


def test_checkpoint_is_prepared_in_steps_that_lose_no_change(machine):
    machine("MSET", *[part for index in range(5000) for part in (f"k{index}", "old")])
    assert not machine.machine.prepare_checkpoint()
    machine("MSET k0 new k4999 new")
    assert machine.machine.prepare_checkpoint()
    machine.reopen()
    assert machine("MGET k0 k1 k4998 k4999") == ["new", "old", "old", "new"]


def test_expiry_that_is_replaced_before_a_checkpoint_leaves_no_record(machine):
    machine("SET k v EX 100")
    change_count = len(machine.state.records.changes)
    for seconds in range(101, 110):
        machine(f"EXPIRE k {seconds}")
    assert len(machine.state.records.changes) == change_count


def test_timers_fire_once_in_order_across_restart(machine):
    fired_payloads = []
    handler = TimerHandler(fired_payloads.append, 1)
    timers, now_ms = machine.state.timers, machine.now_ms
    timers.handlers[TEST_TIMER] = handler
    for delay_ms, payload in [(30, b"c"), (10, b"b"), (10, b"a"), (10, b"a"), (5, b"cancelled")]:
        timers.add(now_ms + delay_ms, TEST_TIMER, payload)
    machine.write_checkpoint()
    timers.cancel(now_ms + 5, TEST_TIMER, b"cancelled")
    assert timers.get_next_due_ms() == now_ms + 10
    machine.advance_time(29)
    assert fired_payloads == [b"a", b"b"]
    machine.reopen()
    machine.state.timers.handlers[TEST_TIMER] = handler
    machine.advance_time(1)
    assert fired_payloads == [b"a", b"b", b"c"]
    assert machine.state.timers.get_next_due_ms() == 0


def test_checkpoint_allows_commands_while_it_is_written(machine):
    machine("XADD s 1 f v")
    checkpoint = machine.machine.begin_checkpoint(b"members")
    machine("XADD s 2 f v")
    checkpoint.write()
    assert machine("XLEN s") == 2
    digest = machine.compute_digest()
    machine.machine.end_checkpoint(checkpoint)
    assert (machine.store.applied_index, machine.store.cluster_state) == (1, b"members")
    assert machine.compute_digest() == digest


def test_digest_covers_state_at_time_of_preparation(machine):
    machine("XADD s 1 f v")
    expected_digest, compute_pinned_digest = (
        machine.compute_digest(),
        machine.machine.prepare_digest(),
    )
    machine("DEL s")
    machine.collect_garbage()
    assert compute_pinned_digest() == expected_digest != machine.compute_digest()


@pytest.mark.parametrize("other_command", ["XADD s 5 f w", "XADD s 6 f v", "XADD t 5 f v"])
def test_digest_differs_between_different_states(machine, tmp_path, other_command):
    with LocalMachine(tmp_path / "other") as other_machine:
        for replica, command in ((machine, "XADD s 5 f v"), (other_machine, other_command)):
            replica(command)
            replica("XADD s 9 f v")
        assert machine.compute_digest() != other_machine.compute_digest()
