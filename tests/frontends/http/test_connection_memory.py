"""HTTP clients cannot make a node's resident memory grow without limit."""

import socket
from contextlib import ExitStack, suppress

from tests.support.cluster import HOST, Cluster
from tests.support.memory_growth import assert_memory_growth_below
from tidelog_node.limits import MIB


def test_http_does_not_queue_unauthenticated_pipelined_requests(tmp_path):
    headers = b"".join(b"X-%d: %b\r\n" % (index, b"x" * 8000) for index in range(40))
    # A wrong password is answered after a delay, during which more requests arrive.
    request_prefix = b"GET /metrics HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Basic eDp5\r\n"
    requests = request_prefix + b"\r\n" + (request_prefix + headers + b"\r\n") * 6
    with Cluster(tmp_path, size=1, env={"TIDELOG_PASSWORD": "password"}) as cluster:
        (node,) = cluster.nodes
        assert node.connect_redis().ping()
        with ExitStack() as stack, assert_memory_growth_below(node, 32 * MIB):
            address = (HOST, node.http_port)
            connections = [
                stack.enter_context(socket.create_connection(address)) for _ in range(100)
            ]
            for connection in connections:
                connection.send(requests, socket.MSG_DONTWAIT)
            for connection in connections:
                with suppress(ConnectionResetError):
                    assert b" 200 " not in connection.recv(100)
        assert node.is_ready()
