"""`tidelog import` of strings, hashes, lists, sets and sorted sets."""

import json
import random
from contextlib import closing

import pytest

from tests.migration.harness import ImportHarness
from tests.support.cluster import wait_until
from tests.support.redis import RedisServer
from tidelog_node.limits import MAX_ENTRY_BYTES, MIB
from tidelog_node.migration.connection import RedisConnection, ServerError
from tidelog_node.migration.key_reader import LENGTH_COMMANDS
from tidelog_node.migration.key_writer import ValueWriter
from tidelog_node.migration.results import ImportOutcome

HOUR_MS = 3_600_000
# Above the limits of the compact encodings of both servers.
LARGE_COUNT = 600
SMALL_VALUES = ["SET string v", "HSET hash f v", "RPUSH list a", "SADD set a", "ZADD zset 1 a"]
SMALL_KEYS = [command.split()[1] for command in SMALL_VALUES]


@pytest.fixture
def harness(harness):
    harness.type_names = list(LENGTH_COMMANDS)
    return harness


def read_value(client, key):
    """Return the type, content and expiry of `key`, with each TTL rounded to hours."""

    def round_ttl(ttl_ms):
        return ttl_ms if ttl_ms < 0 else round(ttl_ms / HOUR_MS)

    type_name = client.call([b"TYPE", key])
    if type_name == "+hash":
        fields = sorted(client.call([b"HKEYS", key]))
        ttls = client.call([b"HPTTL", key, b"FIELDS", b"%d" % len(fields), *fields])
        content = (fields, client.call([b"HMGET", key, *fields]), list(map(round_ttl, ttls)))
    elif type_name == "+zset":
        rows = client.call([b"ZRANGE", key, b"0", b"-1", b"WITHSCORES"])
        content = (rows[::2], list(map(float, rows[1::2])))
    elif type_name == "+set":
        content = sorted(client.call([b"SMEMBERS", key]))
    elif type_name == "+list":
        content = client.call([b"LRANGE", key, b"0", b"-1"])
    else:
        content = client.call([b"XLEN" if type_name == "+stream" else b"GET", key])
    return type_name, content, round_ttl(client.call([b"PTTL", key]))


def assert_import_is_identical(harness, **options):
    """Import, and compare every key. Return the number of copied elements by key."""
    results = harness.run_import(**options)
    keys = sorted(harness.source.call("KEYS *"))
    assert {key: (result.outcome, result.reason) for key, result in results.items()} == {
        key.decode(): (ImportOutcome.IDENTICAL, "") for key in keys
    }
    assert sorted(harness.target.call("KEYS *")) == keys
    for key in keys:
        assert read_value(harness.target, key) == read_value(harness.source, key), key
    return {key: result.stats.entries_copied for key, result in results.items()}


def write_large_values(harness):
    members = [f"m{index}" for index in range(LARGE_COUNT)]
    harness.write(
        f"HSET hash {' '.join(f'{member} v' for member in members)}",
        f"RPUSH list {' '.join(members)}",
        f"SADD set {' '.join(members)}",
        f"ZADD zset {' '.join(f'{index / 7} {member}' for index, member in enumerate(members))}",
    )


def test_import_copies_every_type_with_expiry(harness):
    binary = b"\xff\0\r\n" * 500
    harness.write(
        *SMALL_VALUES,
        "SET empty ''",
        "XADD stream 1-1 f v",
        [b"HSET", b"hash", b"", binary, binary, b""],
        [b"RPUSH", b"list", b"", binary, b"a"],
        [b"SADD", b"set", b"", binary],
        "SADD integers 1 -2 3",
        "ZADD zset inf high -inf low -0 zero 0.1 tenth 1e100 huge 5e-324 tiny",
        f"HPEXPIRE hash {3 * HOUR_MS} FIELDS 1 f",
        *(f"PEXPIRE {key} {5 * HOUR_MS}" for key in SMALL_KEYS),
    )
    result = harness.run_import_cli("--type", "all")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "Entries copied: 1. Pending entries: 0. Elements of other types: 22.",
        "8 keys verified as identical.",
    ]
    applied_index = harness.read_applied_index()
    assert set(assert_import_is_identical(harness).values()) == {0}
    assert harness.read_applied_index() == applied_index


def test_import_copies_only_selected_types(harness):
    harness.write(*SMALL_VALUES)
    result = harness.run_import_cli("--type", "set", "--type", "list", "--match", "*t", "--json")
    records = map(json.loads, result.stdout.splitlines())
    assert [(record["stream"], record["type"], record["outcome"]) for record in records] == [
        ("zset", "zset", "skipped"),
        ("list", "list", "identical"),
        ("set", "set", "identical"),
    ]
    assert sorted(harness.target.call("KEYS *")) == [b"list", b"set"]


def test_import_rerun_writes_only_differences(harness):
    write_large_values(harness)
    harness.write(f"HPEXPIRE hash {HOUR_MS} FIELDS 2 m3 m4", f"PEXPIRE set {HOUR_MS}")
    assert set(assert_import_is_identical(harness).values()) == {LARGE_COUNT}
    # No change alters a length.
    harness.write("HDEL hash m0", "HSET hash new v m1 changed", "HPERSIST hash FIELDS 1 m3")
    harness.write(f"HPEXPIRE hash {2 * HOUR_MS} FIELDS 2 m4 m5", "LSET list -10 changed")
    harness.write("SREM set m0", "SADD set new", "PERSIST set", f"PEXPIRE zset {HOUR_MS}")
    harness.write("ZREM zset m0", "ZADD zset 1 new -1 m1")
    copied_counts = assert_import_is_identical(harness, quick=True)
    assert copied_counts == {"hash": 5, "list": 10, "set": 1, "zset": 2}


def test_import_follows_random_changes_of_content_and_type(harness):
    generator = random.Random(1)
    templates = ["SET {} {}", "RPUSH {} {}", "SADD {} {}", "ZADD {} 1 {}", "HSET {} {} v"]
    templates.append("XADD {} * f {}")
    for _ in range(3):
        for key in range(30):
            # Half of the keys keep their type.
            template = templates[key % 5] if key % 2 else generator.choice(templates)
            members = generator.choices(["a", "b", "ab"], k=generator.randint(1, 3))
            harness.write(f"DEL {key}", *(template.format(key, member) for member in members))
            if generator.random() < 0.5:
                harness.write(f"PEXPIRE {key} {generator.randint(1, 2) * HOUR_MS}")
        assert_import_is_identical(harness)


def test_import_copies_long_string_in_pages(harness):
    harness.write([b"SET", b"s", random.Random(1).randbytes(MIB + 5000)])
    assert_import_is_identical(harness)
    harness.write(f"SETRANGE s {MIB + 1} changed", "APPEND s suffix")
    assert_import_is_identical(harness)
    harness.write([b"SET", b"s", b"v" * (MIB + 1)])
    assert_import_is_identical(harness)
    harness.target.call("PEXPIRE s 1")
    wait_until(lambda: harness.target.call("XIMPORT ORIGIN s") == "$-1")


def test_import_resumes_values_after_interruption(harness):
    def interrupt(completed_count):
        if completed_count > 100:
            raise InterruptedError

    write_large_values(harness)
    with pytest.raises(InterruptedError):
        harness.run_import(on_progress=interrupt)
    keys = ["hash", "list", "set", "zset"]
    lengths = {key: harness.target.call(f"{LENGTH_COMMANDS[key]} {key}") for key in keys}
    assert 100 < sum(lengths.values()) < len(keys) * LARGE_COUNT
    assert assert_import_is_identical(harness) == {key: LARGE_COUNT - lengths[key] for key in keys}


def test_import_reports_behind_if_value_changes(harness):
    def change_source(completed_count):
        member = next(members)
        harness.write(f"SET string {member}", f"HSET hash f {member}", f"LSET list 0 {member}")
        harness.write("SPOP set", f"SADD set {member}", f"ZADD zset {member} a")

    members = iter(range(1000, 2000))
    harness.write(*SMALL_VALUES)
    outcomes = harness.import_outcomes(on_progress=change_source)
    assert outcomes == dict.fromkeys(SMALL_KEYS, ImportOutcome.BEHIND)
    assert_import_is_identical(harness)


def test_import_does_not_verify_value_whose_write_was_lost(harness, monkeypatch):
    async def discard_write(*_):
        pass

    harness.write(*SMALL_VALUES)
    harness.run_import()
    harness.write("APPEND string b", "HSET hash g v", "RPUSH list b", "SADD set b", "ZADD zset 2 a")
    monkeypatch.setattr(ValueWriter, "write", discard_write)
    monkeypatch.setattr(ValueWriter, "write_fields", discard_write)
    assert harness.import_outcomes() == dict.fromkeys(SMALL_KEYS, ImportOutcome.BEHIND)


def test_import_verifies_hash_whose_fields_keep_expiring(harness):
    fields = [f"f{index}" for index in range(LARGE_COUNT)]
    harness.write(f"HSET hash persistent v {' v '.join(fields)} v")
    harness.write(
        *(f"HPEXPIRE hash {index * 15} FIELDS 1 {field}" for index, field in enumerate(fields))
    )
    assert harness.import_outcomes() == {"hash": ImportOutcome.IDENTICAL}
    wait_until(lambda: harness.target.call("HLEN hash") < LARGE_COUNT)
    assert harness.import_outcomes() == {"hash": ImportOutcome.IDENTICAL}


def test_import_keeps_used_and_consumed_values(harness):
    harness.write(*SMALL_VALUES)
    harness.run_import()
    for command in ("SET string own", "HSET hash f own", "LPOP list", "SADD set b", "SET own 1"):
        harness.target.call(command)
    harness.write("SET own 2", "DEL set zset")
    results = harness.run_import(prune=True)
    assert results.pop("zset").outcome is ImportOutcome.PRUNED
    assert {key: result.reason for key, result in results.items()} == {
        "own": "Tidelog has a key of this name that was not imported",
        **dict.fromkeys(
            ["string", "hash", "list"], "its copy has been used in Tidelog since the last import"
        ),
    }
    assert sorted(harness.target.call("KEYS *")) == [b"hash", b"own", b"set", b"string"]
    assert harness.target.call("MGET string own") == [b"own", b"1"]
    harness.target.call("DEL hash list own set string")
    assert_import_is_identical(harness)


def test_import_rejects_values_that_are_modified_during_the_copy(harness):
    def modify_copies(completed_count):
        if not replies and harness.target.call("EXISTS hash list") == 2:
            replies.extend(map(harness.target.call, ["HSET hash own v", "RPUSH list own"]))

    replies = []
    write_large_values(harness)
    results = harness.run_import(on_progress=modify_copies)
    assert {key for key in results if "has been used" in results[key].reason} == {"hash", "list"}
    assert harness.target.call("HGET hash own") == b"v"
    assert harness.target.call("LINDEX list -1") == b"own"


def test_import_rejects_only_value_with_oversized_element(harness):
    element = b"v" * (MAX_ENTRY_BYTES + 1)
    harness.write([b"RPUSH", b"list", element], [b"HSET", b"hash", b"f", element], "SET s v")
    results = harness.run_import()
    assert results.pop("s").outcome is ImportOutcome.IDENTICAL
    assert {result.reason for result in results.values()} == {
        "it has an element of 16,777,217 bytes, which is over Tidelog's limit of 16 MiB"
    }


def test_import_of_values_needs_cluster_version_2(harness, monkeypatch):
    def read_info(connection, *sections, read_real_info=RedisConnection.read_info):
        return read_real_info(connection, *sections) | {"cluster_version": "1"}

    monkeypatch.setattr(RedisConnection, "read_info", read_info)
    with pytest.raises(ServerError, match="is at cluster version 1"):
        harness.run_import()


def test_import_copies_hash_from_server_without_field_expiry(tmp_path, target_node):
    with (
        RedisServer(tmp_path, options=["--rename-command", "HPTTL", "RENAMED"]) as server,
        closing(ImportHarness(server.port, target_node.resp_port)) as harness,
    ):
        harness.source_url, harness.type_names = server.url, ["hash"]
        harness.write("HSET hash f v")
        assert harness.import_outcomes() == {"hash": ImportOutcome.IDENTICAL}
        assert harness.target.call("HGETALL hash") == [b"f", b"v"]
