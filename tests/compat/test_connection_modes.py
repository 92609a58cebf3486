"""Client tracking, CLIENT REPLY and shard channels. Most tests also run against Redis."""

import threading

import pytest

from tests.compat.family_differential import assert_replies_match
from tests.support.cluster import wait_until
from tests.support.resp_client import RespClient

INVALIDATE_K = [b"invalidate", [b"k"]]


@pytest.fixture
def clients(any_ports):
    """A RESP3 connection to one node, and a RESP2 connection to another."""
    with RespClient(any_ports[0], 3) as reader, RespClient(any_ports[1]) as writer:
        yield reader, writer


def read_pushes(client):
    """Return the messages that precede the reply to a read, which sees all earlier writes."""
    pushes = []
    for _ in range(2):
        client.send("DBSIZE")
        while not isinstance(reply := client.read(), int):
            pushes.append(reply)
    return pushes


@pytest.mark.parametrize(
    ("setup", "read", "write"),
    [
        ("SET k 1", "GET k", "INCR k"),
        ("PING", "GET k", "SET k 1"),
        ("SET k 1", "GET k", "DEL k"),
        ("SET k 1", "GET k", "RENAME k other"),
        ("SET k 1", "TTL k", "EXPIRE k 100"),
        ("HSET k f 1", "HGET k f", "HSET k a 1 b 2"),
        ("RPUSH k a b", "LLEN k", "LPOP k"),
        ("ZADD k 1 a", "ZSCORE k a", "ZINCRBY k 1 a"),
        ("XADD k * f v", "XLEN k", "XADD k * f v"),
    ],
)
def test_change_on_another_node_invalidates_key_once(clients, setup, read, write):
    reader, writer = clients
    writer.call(setup)
    assert reader.call("CLIENT TRACKING ON") == "+OK"
    reader.call(read)
    writer.call("SET unrelated 1")
    assert read_pushes(reader) == []
    writer.call(write)
    writer.call("DEL k")
    assert read_pushes(reader) == [INVALIDATE_K]


def test_write_that_is_applied_between_dispatch_and_read_does_not_invalidate(clients):
    reader, writer = clients
    reader.call("CLIENT TRACKING ON")
    reader.send("SET k 1", "GET k")
    assert [reader.read(), reader.read()] == ["+OK", b"1"]
    assert read_pushes(reader) == []
    writer.call("SET k 2")
    assert read_pushes(reader) == [INVALIDATE_K]


@pytest.mark.parametrize(
    "commands",
    [
        ["MULTI", "GET k", "SET k 1", "EXEC"],
        ["MULTI", "GET k", "SET k 1", "PING", "EXEC"],
        ["""EVAL "redis.call('GET', 'k') redis.call('SET', 'k', 1)" 1 k"""],
    ],
)
def test_change_after_read_in_same_request_invalidates_after_reply(clients, commands):
    reader, _ = clients
    reader.call("CLIENT TRACKING ON")
    reader.send(*commands)
    assert INVALIDATE_K not in [reader.read() for _ in commands]
    assert read_pushes(reader) == [INVALIDATE_K]


@pytest.mark.parametrize("read_key", ["k", "other"])
def test_invalidation_follows_long_read_and_replies_behind_it(ports, read_key):
    long_read = [b"EXISTS", read_key.encode(), *[b"missing"] * 10_000]
    with RespClient(ports[0], 3) as reader:
        reader.call("CLIENT TRACKING ON")
        reader.send(long_read, "GET k", "SET k 1")
        assert [reader.read(), reader.read()] == [0, "_"]
        assert sorted([reader.read(), reader.read()], key=str) == ["+OK", INVALIDATE_K]
        assert read_pushes(reader) == []


def test_blocked_read_delays_no_invalidation_and_is_tracked_from_its_reply(ports):
    with RespClient(ports[0], 3) as reader, RespClient(ports[0]) as writer:
        reader.call("CLIENT TRACKING ON")
        reader.call("GET k")
        reader.send("XREAD BLOCK 0 STREAMS s $")
        wait_until(lambda: b"blocked_clients:1" in writer.call("INFO clients"))
        writer.call("SET k 1")
        assert reader.read() == INVALIDATE_K
        writer.call("XADD s 1-1 f v")
        assert reader.read() == [b"s", [[b"1-1", [b"f", b"v"]]]]
        assert read_pushes(reader) == []
        writer.call("XADD s 1-2 f v")
        assert read_pushes(reader) == [[b"invalidate", [b"s"]]]


def test_expiry_and_flush_invalidate(clients):
    reader, writer = clients
    writer.call("MSET k 1 other 1")
    reader.call("CLIENT TRACKING ON")
    writer.call("PEXPIRE k 300")
    if reader.call("GET k") == b"1":
        assert reader.read() == INVALIDATE_K
    writer.call("FLUSHDB")
    assert read_pushes(reader) == [[b"invalidate", "_"]]


def test_optin_tracks_only_the_transaction_after_caching_yes(clients):
    reader, writer = clients
    commands = ["CLIENT TRACKING ON OPTIN", "GET a", "CLIENT CACHING YES", "MULTI", "PTTL k"]
    reader.send(*commands, "GET k", "EXEC", "GET b")
    assert [reader.read() for _ in range(8)][-2:] == [[-2, "_"], "_"]
    writer.call("MSET a 1 b 1 k 1")
    assert read_pushes(reader) == [INVALIDATE_K]


def test_broadcast_reports_prefix_but_not_own_writes(clients):
    reader, writer = clients
    reader.call("CLIENT TRACKING ON BCAST PREFIX k NOLOOP")
    assert reader.call("SET k2 1") == "+OK"
    writer.call("MSET k 1 other 1")
    assert read_pushes(reader) == [INVALIDATE_K]


def test_invalidation_is_redirected_to_resp2_subscriber(any_ports):
    with RespClient(any_ports[0]) as subscriber, RespClient(any_ports[0]) as reader:
        subscriber_id = subscriber.call("CLIENT ID")
        subscriber.call("SUBSCRIBE __redis__:invalidate")
        for command in (f"CLIENT TRACKING ON REDIRECT {subscriber_id}", "GET k", "SET k 1"):
            reader.call(command)
        assert subscriber.read() == [b"message", b"__redis__:invalidate", [b"k"]]


def test_cache_ends_up_current_when_reads_race_with_writes(ports):
    def write_numbers():
        with RespClient(ports[1]) as writer:
            for _ in range(200):
                writer.call("INCR k")

    thread = threading.Thread(target=write_numbers)
    with RespClient(ports[0], 3) as reader:
        reader.call("CLIENT TRACKING ON")
        thread.start()
        cached = None
        while cached != b"200":
            reader.send("GET k")
            while (cached := reader.read()) == INVALIDATE_K:
                pass
            # A missed invalidation would leave this waiting until its timeout.
            assert cached == b"200" or reader.read() == INVALIDATE_K
    thread.join()


def test_broadcast_hides_keys_that_user_cannot_read(ports):
    with RespClient(ports[0], 3) as reader, RespClient(ports[0]) as admin:
        admin.call("ACL SETUSER cache on nopass ~k +@all")
        reader.call("AUTH cache any")
        reader.call("CLIENT TRACKING ON BCAST")
        admin.call("MSET secret 1 k 1")
        assert read_pushes(reader) == [INVALIDATE_K]
        admin.call("ACL DELUSER cache")


def test_client_reply_mutes_replies_but_commands_run(any_ports):
    with RespClient(any_ports[0]) as client:
        client.send(
            *("INCR n", "CLIENT REPLY SKIP", "XADD s * f v", "XLEN s", "CLIENT REPLY OFF"),
            *("INCR n", "XADD s * f v", "NOSUCHCOMMAND", "PING", "CLIENT REPLY ON", "GET n"),
        )
        assert [client.read() for _ in range(4)] == [1, 1, "+OK", b"2"]


def test_shard_channel_is_separate_from_channel_of_same_name(clients):
    subscriber, publisher = clients
    assert subscriber.call("SUBSCRIBE c") == [b"subscribe", b"c", 1]
    assert subscriber.call("SSUBSCRIBE c") == [b"ssubscribe", b"c", 1]
    assert publisher.call("SPUBLISH c hello") == 1
    assert publisher.call("PUBSUB SHARDNUMSUB c d") == [b"c", 1, b"d", 0]
    assert publisher.call("PUBSUB SHARDCHANNELS") == [b"c"]
    assert read_pushes(subscriber) == [[b"smessage", b"c", b"hello"]]
    assert subscriber.call("SUNSUBSCRIBE") == [b"sunsubscribe", b"c", 0]
    assert publisher.call("SPUBLISH c hello") == 0


@pytest.mark.parametrize("query", ["CLIENT CACHING YES|NO", "CLIENT TRACKINGINFO|GETREDIR"])
def test_replies_to_mode_commands_match_redis(oracle, ports, query):
    templates = [
        "CLIENT TRACKING ON|ON|OFF [BCAST [PREFIX a|b|ab] [PREFIX c|a]] [OPTIN|OPTOUT] [NOLOOP]",
        "CLIENT TRACKING ON [OPTIN] [OPTOUT] [PREFIX a] [REDIRECT 999999]",
        query,
        "CLIENT NO-EVICT|NO-TOUCH ON|OFF",
    ]
    assert_replies_match(oracle.port, ports, templates, {}, seed=0, command_count=600)
