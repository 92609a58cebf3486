"""Prefetching must change no reply and no state."""

from random import Random

import pytest

from tests.support.machine import LocalMachine, build_args
from tidelog_node.keyspace import value_hints
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.state_machine.transaction import build_transaction

TEMPLATES = [
    *("SET {0} {2}", "GET {0}", "HSET {0} a {2}", "HGET {0} a", "RPUSH {0} {2}", "LPOP {0}"),
    *("ZADD {0} {2} a", "SADD {0} {2}", "XADD {0} * a {2}", "XLEN {0}", "TYPE {0}", "DEL {0}"),
    *("RENAME {0} {1}", "COPY {0} {1} REPLACE", "PEXPIRE {0} {2}", "BITOP OR {0} {1}"),
    *("MGET {0} {1}", "MSET {0} a {1} b", "SCARD {0}", "SINTERCARD 2 {0} {1}", "ZUNION 2 {0} {1}"),
]


def generate_command(random):
    if random.random() < 0.001:
        return "FLUSHDB"
    # Some keys are too short for the hash, and others differ only before the part that it reads.
    keys = [random.choice(["{}", "key:{}", "{}" + "x" * 70]) for _ in range(2)]
    keys = [key.format(random.randrange(20)) for key in keys]
    return random.choice(TEMPLATES).format(*keys, random.randrange(1, 50))


@pytest.mark.parametrize("cache_bytes", [10_000, 1_000_000])
def test_prefetching_changes_no_reply_or_digest(tmp_path, monkeypatch, cache_bytes):
    monkeypatch.setattr(value_hints, "_MIN_VALUE_COUNT", 4)
    random, hint_count = Random(cache_bytes), 0
    with LocalMachine(tmp_path / "a") as actual, LocalMachine(tmp_path / "b") as expected:
        actual.state.cache.max_bytes = cache_bytes
        for _ in range(400):
            db, commands = random.randrange(2), [generate_command(random) for _ in range(20)]
            actual.machine.prefetch([parse_request(db, build_args(line)) for line in commands], 0)
            for command in commands:
                assert actual(command, db=db) == expected(command, db=db), command
            database = actual.state.keyspace.get_database(db)
            hint_count += sum(database.hints.get(key) is not None for key in database.cached_values)
            for machine in (actual, expected):
                machine.advance_time(5)
        assert actual.compute_digest() == expected.compute_digest()
    assert hint_count > 1000


@pytest.mark.parametrize(
    ("command", "expected_keys"),
    [
        ("PUBLISH a b", ""),
        ("GET a", "a"),
        ("MSET a 1 b 2", "a b"),
        ("DEL a b c d e", "a b c d"),
        ("BLPOP a b 0", "a b"),
        ("LMOVE a b LEFT LEFT", "a b"),
        ("SINTERCARD 2 a b LIMIT 1", "a b"),
        ("ZUNION 2 a b WITHSCORES", "a b"),
        ("EVAL return 2 a b c", "a b"),
    ],
)
def test_first_keys_of_a_command_are_prefetched(command, expected_keys):
    keys = []
    parse_request(0, build_args(command)).collect_prefetch_keys(keys)
    assert keys == expected_keys.encode().split()


@pytest.mark.parametrize(("value_bytes", "expected_keys"), [(1, [b"a", b"b"]), (5000, [])])
def test_replica_decodes_only_a_small_transaction_to_prefetch_for_it(value_bytes, expected_keys):
    steps = [parse_request(0, [b"SET", key, b"x" * value_bytes]) for key in (b"a", b"b")]
    transaction = build_transaction(0, steps)
    replica_transaction, keys = transaction.spec.create_request(0, transaction.args), []
    replica_transaction.collect_prefetch_keys(keys)
    assert keys == expected_keys
    assert [step.args[1:] for step in replica_transaction.iterate_steps()] == [
        step.args[1:] for step in steps
    ]


def test_prefetching_leaves_a_syntax_error_in_a_transaction_to_its_execution():
    step = parse_request(0, build_args("SET a 1 EX 5"))
    step.args[-2] = b"UNKNOWN"
    transaction = build_transaction(0, [step])
    replica_transaction = transaction.spec.create_request(0, transaction.args)
    replica_transaction.collect_prefetch_keys([])
    with pytest.raises(CommandError, match="syntax"):
        list(replica_transaction.iterate_steps())


def test_most_values_of_a_large_database_have_a_hint(machine):
    keys = [b"bull:orders:%d:lock" % number for number in range(5000)]
    for key in keys:
        machine("SET", key, 1)
    machine.machine.prefetch([parse_request(0, [b"GET", key]) for key in keys[:2]], 0)
    assert machine("EXISTS", *keys) == len(keys)
    hints = machine.state.keyspace.get_database(0).hints
    assert sum(hints.get(key) is not None for key in keys) > 0.85 * len(keys)
