"""Reply order, limits, backpressure and disconnects, over real sockets."""

import socket
import uuid
from contextlib import closing

import psutil
import pytest
import redis

from tests.support.cluster import Cluster, wait_until
from tests.support.resp_client import RespClient
from tidelog_node.frontends.resp.handlers import HANDLERS
from tidelog_node.limits import MAX_ENTRY_BYTES, MIB
from tidelog_node.state_machine.command_table import SPECS


@pytest.fixture
def key():
    return uuid.uuid4().hex


@pytest.fixture
def node(shared_cluster):
    return shared_cluster.get_followers()[0]


def open_socket(node):
    return socket.create_connection((node.host, node.resp_port), timeout=30)


def send_and_read_all(node, data, half_close=True):
    """Send `data`, and return all output until the node closes the connection."""
    with open_socket(node) as client, client.makefile("rb") as replies:
        client.sendall(data)
        if half_close:
            client.shutdown(socket.SHUT_WR)
        try:
            return replies.read()
        except ConnectionResetError:
            return b""


def find_client_info(node, name):
    return next((row for row in node.connect_redis().client_list() if row["name"] == name), None)


def test_handlers_cover_every_local_command():
    assert set(HANDLERS) == {
        spec.name for spec in SPECS if spec.is_local() and not spec.is_internal
    }


def test_pipeline_replies_keep_order_and_protocol_version(node, key):
    with RespClient(node.resp_port) as client:
        xadd = f"xadd {key} * f v"
        client.send(xadd, xadd, "ping", "nope", f"get {key}x", "hello 3", f"get {key}x", xadd)
        client.send("multi", xadd, "echo e", xadd, "exec", f"xrange {key} - +", "quit", xadd)
        replies = [client.read() for _ in range(15)]
        with pytest.raises(ConnectionError):
            client.read()
    assert replies[2:5] == ["+PONG", "-ERR unknown command 'nope'", "$-1"]
    assert (replies[6], replies[8:12], replies[14]) == ("_", ["+OK", *["+QUEUED"] * 3], "+OK")
    third, echoed, fourth = replies[12]
    assert echoed == b"e"
    assert [entry[0] for entry in replies[13]] == [*replies[:2], replies[7], third, fourth]
    assert node.connect_redis().xlen(key) == 5


def test_commands_sent_before_half_close_get_replies(node, key):
    data = f"set {key} 1\nwatch {key}\nincr {key}\r\nping\n".encode()
    assert send_and_read_all(node, data) == b"+OK\r\n+OK\r\n:2\r\n+PONG\r\n"


def test_protocol_error_follows_earlier_replies(node, key):
    data = f"incr {key}\n*1\r\n:1\r\nincr {key}\n".encode()
    expected = b":1\r\n-ERR Protocol error: expected '$', got ':'\r\n"
    assert send_and_read_all(node, data, half_close=False) == expected
    assert node.connect_redis().get(key) == b"1"


@pytest.mark.parametrize("method", ["POST", "GET", "PUT"])
def test_http_request_closes_connection_without_running_commands(node, key, method):
    data = f"{method} / HTTP/1.1\r\nHost: a\r\n\r\nset {key} 1\r\n".encode()
    assert send_and_read_all(node, data) == b""
    assert not node.connect_redis().exists(key)


def test_xadd_accepts_largest_entry_and_rejects_larger(shared_node, key):
    client = shared_node.connect_redis()
    value = bytes(MAX_ENTRY_BYTES - 1)
    client.xadd(key, {"f": value})
    assert client.xrange(key)[0][1] == {b"f": value}
    with pytest.raises(redis.ResponseError, match="too large"):
        client.xadd(key, {"ff": value})
    client.delete(key)
    with pytest.raises(redis.ResponseError, match="the limit is 16777216 bytes"):
        client.xadd(key, {"f": value * 2})


def test_pipeline_can_be_written_completely_before_reading(shared_node):
    pipeline = shared_node.connect_redis().pipeline(transaction=False)
    payloads = [b"%08d" % n * 2500 for n in range(2000)]
    for payload in payloads:
        pipeline.echo(payload)
    assert pipeline.execute() == payloads


def test_connection_applies_backpressure_to_client_that_never_reads(shared_node):
    command = b"echo " + b"x" * 60_000 + b"\n"
    sent_bytes = 0
    with open_socket(shared_node) as client:
        client.settimeout(1)
        with pytest.raises(TimeoutError):
            while sent_bytes < 200 * MIB:
                client.sendall(command)
                sent_bytes += len(command)
        assert shared_node.connect_redis().ping()


def test_xrange_unread_replies_use_little_memory(shared_node, key):
    control = shared_node.connect_redis()
    for _ in range(50):
        control.xadd(key, {"f": bytes(200_000)})
    process = psutil.Process(shared_node.process.pid)
    before = process.memory_info().rss
    with RespClient(shared_node.resp_port) as client:
        client.send(f"client setname {key}", *[f"xrange {key} - +"] * 40)
        wait_until(lambda: (find_client_info(shared_node, key) or {}).get("events") == "rw")
        assert process.memory_info().rss - before < 100 * MIB
        control.delete(key)
        assert client.read() == "+OK"
        assert [len(client.read()) for _ in range(3)] == [50] * 3


@pytest.mark.parametrize("pipelined_bytes", [0, 2 * MIB])
def test_xreadgroup_disconnected_blocked_reader_consumes_nothing(node, key, pipelined_bytes):
    control = node.connect_redis()
    control.xgroup_create(key, "g", mkstream=True)
    with RespClient(node.resp_port) as client:
        client.call(f"client setname {key}")
        client.send(
            f"xreadgroup group g c block 0 streams {key} >", [b"echo", bytes(pipelined_bytes)]
        )
        wait_until(lambda: find_client_info(node, key)["flags"] == "b")
    wait_until(lambda: find_client_info(node, key) is None)
    control.xadd(key, {"f": "v"})
    assert len(control.xreadgroup("g", "other", {key: ">"})) == 1


def test_client_unblock_ends_read_and_client_kill_closes_connection(node, key):
    control = node.connect_redis()
    with RespClient(node.resp_port) as client:
        client_id = client.call("client id")
        for error, expected in [(False, "*-1"), (True, "-UNBLOCKED")]:
            client.send(f"xread block 0 streams {key} $", "ping")
            wait_until(lambda error=error: control.client_unblock(client_id, error=error))
            assert client.read().startswith(expected)
            assert client.read() == "+PONG"
        assert control.client_kill_filter(_id=client_id) == 1
        with pytest.raises(ConnectionError):
            client.read()


def test_wait_returns_number_of_synced_replicas(node, shared_node, key):
    client = node.connect_redis()
    client.set(key, 1)
    assert client.wait(1, 0) >= 1
    assert client.wait(2, 0) == 2
    assert client.wait(3, 500) in (1, 2)
    assert client.waitaof(1, 2, 0) == [1, 2]
    assert shared_node.connect_redis().wait(1, 10) == 0


def test_info_reports_actual_node_state(shared_cluster, node, key):
    client = node.connect_redis(db=9)
    client.set(key, 1, ex=100)
    info = client.info()
    assert (info["role"], info["raft_role"]) == ("master", "follower")
    assert info["raft_leader_id"] == shared_cluster.get_leader().id
    assert (info["process_id"], info["tcp_port"]) == (node.process.pid, node.resp_port)
    assert info["db9"]["keys"] == client.dbsize()
    assert 0 < info["used_memory"] <= info["used_memory_rss"]
    assert info["connected_clients"] >= 1
    assert client.command()["xadd"]["first_key_pos"] == 1


def test_connection_over_max_clients_gets_error(tmp_path):
    with Cluster(tmp_path, size=1, options=["--max-clients", 2]) as cluster:
        [node] = cluster.nodes
        with RespClient(node.resp_port, 3), RespClient(node.resp_port, 3):
            with closing(RespClient(node.resp_port)) as third:
                assert third.read() == "-ERR max number of clients reached"
            with pytest.raises(redis.ConnectionError, match="max number of clients"):
                node.connect_redis().ping()
        wait_until(lambda: send_and_read_all(node, b"ping\n") == b"+PONG\r\n")


def test_commandstats_count_transaction_steps(shared_node, key):
    client = shared_node.connect_redis()
    client.xadd(key, {"f": "v"})
    before = client.info("commandstats")["cmdstat_xadd"]["calls"]
    client.pipeline().xadd(key, {"f": "v"}).xadd(key, {"f": "v"}).execute()
    assert client.info("commandstats")["cmdstat_xadd"]["calls"] == before + 2


@pytest.mark.parametrize(
    "command_prefix",
    [
        "psubscribe a",
        "pubsub channels",
        "config get",
        "command list filterby pattern",
        "acl setuser u",
    ],
)
def test_commands_reject_oversized_pattern(shared_node, command_prefix):
    with RespClient(shared_node.resp_port) as client:
        reply = client.call([*command_prefix.encode().split(), b"~" + b"a*" * 40_000])
        assert reply.startswith("-ERR") and "pattern" in reply
        assert client.call("ping") == "+PONG"
