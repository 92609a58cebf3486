"""Stall scenarios for consumer groups."""

import socket
from functools import partial

from tests.bench.stalls import Scenario, send_commands
from tests.support.cluster import wait_until

CONSUMER_COUNT = 100_000
GROUP_COUNT = 5000
PENDING_COUNT = 2_000_000

# The sockets of the blocked readers, from a scenario's `prepare` to its `run`.
_blocked_readers = []


def add_entries(client, entry_count=PENDING_COUNT):
    """No two IDs are consecutive, which is the worst case for a pending list."""
    client.xgroup_create("s", "g", "0", mkstream=True)
    send_commands(client, (("XADD", "s", f"{ms}-0", "f", "v") for ms in range(1, entry_count + 1)))


def add_pending_entries(client, entry_count=PENDING_COUNT):
    add_entries(client, entry_count)
    for _ in range(0, entry_count, 10_000):
        client.xreadgroup("g", "c", {"s": ">"}, count=10_000)


def add_consumers(client):
    add_entries(client, CONSUMER_COUNT)
    send_commands(
        client,
        (
            ("XREADGROUP", "GROUP", "g", f"c{index}", "COUNT", 1, "STREAMS", "s", ">")
            for index in range(CONSUMER_COUNT)
        ),
    )


def describe_stream(client):
    [group] = client.xinfo_stream("s", full=True)["groups"]
    assert group


def read_histories(client):
    send_commands(
        client,
        (
            ("XREADGROUP", "GROUP", "g", f"c{index}", "STREAMS", "s", "0")
            for index in range(0, CONSUMER_COUNT, 100)
        ),
    )


def block_group_readers(client):
    names = [f"g{index}" for index in range(GROUP_COUNT)]
    send_commands(client, (("XGROUP", "CREATE", "s", name, "0", "MKSTREAM") for name in names))
    options = client.get_connection_kwargs()
    for name in names:
        reader = socket.create_connection((options["host"], options["port"]))
        reader.sendall(f"XREADGROUP GROUP {name} c BLOCK 0 STREAMS s >\r\n".encode())
        _blocked_readers.append(reader)
    wait_until(lambda: client.info("clients")["blocked_clients"] == GROUP_COUNT)


def wake_group_readers(client):
    client.xadd("s", {"f": "v"})
    while _blocked_readers:
        with _blocked_readers.pop() as reader:
            assert reader.recv(1024).startswith(b"*1")


def append_with_acked_trim(client):
    for _ in range(20):
        client.execute_command("XADD", "s", "ACKED", "MAXLEN", "~", 1000, "*", "f", "v")


def list_pending(client):
    assert len(client.xpending_range("s", "g", "-", "+", PENDING_COUNT)) == PENDING_COUNT


def trim_stream(client, references, expected_count):
    assert client.execute_command("XTRIM", "s", "MAXLEN", 0, references) == expected_count


def read_group(client, start_id, count):
    assert client.xreadgroup("g", "c", {"s": start_id}, count=count)


def auto_claim(client):
    claimed_ids = client.xautoclaim("s", "g", "d", 0, count=PENDING_COUNT, justid=True)
    assert len(claimed_ids) == PENDING_COUNT


def delete_consumer(client):
    assert client.xgroup_delconsumer("s", "g", "c") == PENDING_COUNT


SCENARIOS = [
    Scenario("xinfo-full-consumers", add_consumers, describe_stream),
    Scenario("history-many-consumers", add_consumers, read_histories),
    Scenario("xadd-blocked-groups", block_group_readers, wake_group_readers),
    Scenario(
        "xadd-acked", partial(add_pending_entries, entry_count=100_000), append_with_acked_trim
    ),
    Scenario("xpending-all", add_pending_entries, list_pending),
    Scenario(
        "xtrim-delref",
        add_pending_entries,
        partial(trim_stream, references="DELREF", expected_count=PENDING_COUNT),
    ),
    Scenario(
        "xtrim-acked",
        add_pending_entries,
        partial(trim_stream, references="ACKED", expected_count=0),
    ),
    Scenario(
        "xreadgroup-count", add_entries, partial(read_group, start_id=">", count=PENDING_COUNT)
    ),
    Scenario("xreadgroup-no-count", add_entries, partial(read_group, start_id=">", count=None)),
    Scenario(
        "xreadgroup-history", add_pending_entries, partial(read_group, start_id="0", count=None)
    ),
    Scenario("xautoclaim-all", add_pending_entries, auto_claim),
    Scenario("xgroup-delconsumer", add_pending_entries, delete_consumer),
]
