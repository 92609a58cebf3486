"""Stall scenarios for commands on keys and entries."""

import random

from tests.bench.stalls import Scenario, send_commands

ENTRY_COUNT = 1_000_000
KEY_COUNT = 1_000_000
STREAM_COUNT = 100_000


def add_entries(client):
    send_commands(client, (("XADD", "s", f"{ms}-0", "f", "v") for ms in range(1, ENTRY_COUNT + 1)))


def delete_random_entries(client):
    times_ms = random.Random(1).sample(range(1, ENTRY_COUNT + 1), 10_000)
    assert client.xdel("s", *[f"{ms}-0" for ms in times_ms]) == len(times_ms)


def create_streams_in_transaction(client):
    transaction = client.pipeline(transaction=True)
    for index in range(STREAM_COUNT):
        transaction.xadd(f"stream:{index}", {"f": "v"})
    assert len(transaction.execute()) == STREAM_COUNT


def delete_streams(client):
    assert client.delete(*[f"stream:{index}" for index in range(STREAM_COUNT)]) == STREAM_COUNT


def set_keys(client):
    send_commands(client, (("SET", f"key:{index}", "v") for index in range(KEY_COUNT)))


def list_keys(client):
    assert len(client.keys("*")) == KEY_COUNT


def list_keys_in_transaction(client):
    assert len(client.pipeline(transaction=True).keys("*").execute()[0]) == KEY_COUNT


SCENARIOS = [
    Scenario("xdel-random", add_entries, delete_random_entries),
    Scenario("multi-new-streams", lambda client: None, create_streams_in_transaction),
    Scenario("del-streams", create_streams_in_transaction, delete_streams),
    Scenario("keys", set_keys, list_keys),
    Scenario("keys-in-multi", set_keys, list_keys_in_transaction),
]
