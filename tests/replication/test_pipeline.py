"""The size of log entries, and the requests of connections that close."""

import socket
import struct
from unittest.mock import Mock

import pytest

from tests.bench.resp import BlockingConnection, encode_command
from tests.support.cluster import Cluster, wait_until
from tidelog_node.keyspace.events import EventBus
from tidelog_node.limits import MIB
from tidelog_node.replication.pipeline import Pipeline
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.versions import VERSION_2

PUSH = encode_command("RPUSH", "list", *[""] * 4200)
TRANSACTION = encode_command("MULTI") + PUSH + encode_command("EXEC")
RESET_ON_CLOSE = struct.pack("ii", 1, 0)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("pipeline"), size=1) as cluster:
        yield cluster.get_leader()


@pytest.mark.parametrize(
    ("request_bytes", "reply_count"), [(PUSH, 1), (TRANSACTION, 3)], ids=["command", "transaction"]
)
def test_requests_with_many_elements_do_not_share_log_entry(node, request_bytes, reply_count):
    initial_index = node.get_raft_info()["raft_commit_index"]
    with BlockingConnection((node.host, node.resp_port)) as connection:
        connection.socket.sendall(request_bytes * 10)
        for _ in range(10 * reply_count):
            connection.receive()
    assert node.get_raft_info()["raft_commit_index"] >= initial_index + 10


def test_disconnect_from_a_deep_pipeline_leaves_the_heap_intact(tmp_path):
    """Closing a connection frees its pending requests, which are a long linked list."""
    commands = encode_command("INCR", "count") * 20_000
    # Python's debug allocator aborts the node if it frees a block whose header was overwritten.
    with Cluster(tmp_path, size=1, env={"PYTHONMALLOC": "debug"}) as cluster:
        [node] = cluster.nodes
        for _ in range(10):
            with BlockingConnection((node.host, node.resp_port)) as connection:
                connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
                connection.socket.sendall(commands)
                connection.receive()
        client = node.connect_redis()
        wait_until(lambda: client.info("clients")["connected_clients"] == 1)
        assert client.incr("count") > 10


def create_pipeline():
    directory, forwarder = Mock(), Mock()
    directory.identity = Mock(cluster_version=VERSION_2, incarnation=1, replica_id=1)
    return Pipeline(directory, forwarder, Mock(), EventBus(), Mock(), 10_000), forwarder


@pytest.mark.parametrize(
    "args",
    [
        [b"SCRIPT", b"LOAD", bytes(MIB // 2)],
        [b"XREADGROUP", b"GROUP", b"g", b"c", b"STREAMS", bytes(MIB // 2), b">"],
    ],
    ids=["script", "poll"],
)
def test_possible_no_ops_count_towards_the_size_limits(args):
    pipeline, forwarder = create_pipeline()
    for _ in range(40):
        request = parse_request(0, args)
        assert request.may_be_no_op
        pipeline.submit(Mock(), request)
    assert pipeline.backpressure.is_active
    pipeline.submit(Mock(), parse_request(0, [b"SET", b"k", b"v"]))
    pipeline.dispatch()
    sizes = [len(call.args[0]) for call in forwarder.propose.call_args_list]
    assert sum(sizes) > 20 * MIB and max(sizes) < 2 * MIB


@pytest.mark.parametrize(("message_bytes", "count"), [(MIB, 1), (1, 100)])
def test_write_limit_delays_messages_that_may_be_logged(message_bytes, count):
    pipeline, forwarder = create_pipeline()
    pipeline.throttle = Mock()
    for _ in range(count):
        pipeline.submit(Mock(), parse_request(0, [b"PUBLISH", b"news", bytes(message_bytes)]))
    if pipeline.is_open_batch_speculative():
        pipeline.predict_no_ops(Mock(), 0)
    for is_exhausted in (True, False):
        pipeline.throttle.is_exhausted.return_value = is_exhausted
        pipeline.dispatch()
        assert forwarder.request_barrier.called != is_exhausted
