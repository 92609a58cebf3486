"""What all ports share: the budget of descriptors, keepalive, name lookups and the event loop."""

import asyncio
import os
import resource
import socket
import time
from contextlib import ExitStack

import psutil
import pytest
import uvloop

import tidelog
from tests.support.cluster import HOST, Cluster, allocate_ports, wait_until
from tidelog_node.replication.event_loop_host import EventLoopHost
from tidelog_node.settings import Address, Settings
from tidelog_node.transport.listener import Listener, ListenerOptions
from tidelog_node.transport.tls import TlsHolder

DESCRIPTOR_LIMIT = 1024
FLOOD_SIZE = 1100
PASSWORD = "password"
HTTP2_OPENING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


@pytest.fixture(scope="module")
def limited_node(tmp_path_factory):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 4096), hard_limit))
    path, env = tmp_path_factory.mktemp("descriptors"), {"TIDELOG_PASSWORD": PASSWORD}
    with Cluster(path, size=1, env=env, start=False) as cluster:
        (node,) = cluster.nodes
        node.launcher = ["sh", "-c", f'ulimit -n {DESCRIPTOR_LIMIT} && exec "$@"', "sh"]
        node.start(wait=True)
        yield node


def open_connections(stack, port, opening):
    connections = []
    for _ in range(FLOOD_SIZE):
        connections.append(stack.enter_context(socket.create_connection((HOST, port), 30)))
        connections[-1].sendall(opening)
    return connections


def assert_serves_grpc_and_http(node):
    with tidelog.connect(node.grpc_address, password=PASSWORD) as client:
        assert client.stream("s").append({"f": "v"})
    assert node.is_ready()
    assert psutil.Process(node.process.pid).num_fds() < DESCRIPTOR_LIMIT - 100
    assert "Too many open files" not in node.read_log()


@pytest.mark.parametrize("port_name", ["grpc", "resp", "sentinel", "http", "peer"])
def test_listener_accepts_clients_despite_idle_connections(limited_node, port_name):
    opening = HTTP2_OPENING if port_name == "grpc" else b""
    with ExitStack() as stack:
        open_connections(stack, getattr(limited_node, f"{port_name}_port"), opening)
        with limited_node.connect_redis() as client:
            assert client.xadd("s", {"f": "v"})
        assert_serves_grpc_and_http(limited_node)


def test_listener_with_authenticated_clients_leaves_descriptors_for_other_ports(limited_node):
    replies = []
    with ExitStack() as stack:
        for _ in range(FLOOD_SIZE):
            connection = socket.create_connection((HOST, limited_node.resp_port), 30)
            stack.enter_context(connection).sendall(f"AUTH {PASSWORD}\r\n".encode())
            replies.append(connection.recv(100))
        assert set(replies) == {b"+OK\r\n", b"-ERR max number of clients reached\r\n"}
        assert_serves_grpc_and_http(limited_node)


def test_listener_enables_keepalive():
    async def get_keepalive_option():
        option = asyncio.get_running_loop().create_future()

        class Probe(asyncio.Protocol):
            def connection_made(self, transport):
                accepted = transport.get_extra_info("socket")
                option.set_result(accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
                transport.close()

        address = Address(HOST, *allocate_ports(1))
        port = Listener(address, ListenerOptions("test", Probe, bool, TlsHolder()))
        with socket.create_connection(address):
            await option
        port.close()
        return option.result()

    assert uvloop.run(get_keepalive_option())


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs dual-stack IPv6 sockets")
def test_listener_on_ipv6_wildcard_accepts_ipv4():
    async def connect_over_ipv4():
        [port] = allocate_ports(1)
        options = ListenerOptions("test", asyncio.Protocol, bool, TlsHolder(), is_dual_stack=True)
        listener = Listener(Address("::", port), options)
        with socket.socket() as client:
            error_number = client.connect_ex((HOST, port))
        listener.close()
        return error_number

    assert asyncio.run(connect_over_ipv4()) == 0


RESOLVER_MOCK = """
import socket, time

def getaddrinfo(host, *args, resolve=socket.getaddrinfo, **options):
    with open({log_path!r}, "a") as log:
        print(host, file=log)
    if host == "dead.invalid":
        time.sleep(3600)
    return resolve("127.0.0.1", *args, **options)

socket.getaddrinfo = getaddrinfo
"""


def test_dns_lookup_of_dead_peer_does_not_delay_other_peers(tmp_path):
    log_path = tmp_path / "lookups"
    log_path.touch()
    (tmp_path / "sitecustomize.py").write_text(RESOLVER_MOCK.format(log_path=str(log_path)))
    python_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with Cluster(tmp_path / "cluster", env={"PYTHONPATH": python_path}) as cluster:
        cluster.kill()
        first, second, dead = cluster.nodes
        # Only the first node can dial the second, so a quorum depends on its lookups.
        for node, hosts in [(first, (HOST, "live.invalid")), (second, ("dead.invalid", HOST))]:
            peers = zip(cluster.nodes, [*hosts, "dead.invalid"], strict=True)
            node.options = ["--peers", ",".join(f"{n.id}={h}:{n.peer_port}" for n, h in peers)]
        first.start()
        wait_until(lambda: log_path.read_text().count("live.invalid") >= 15)
        assert log_path.read_text().count("dead.invalid") == 1
        second.start(wait=True)
        assert first.connect_redis().xadd("s", {"f": "v"})
        assert not dead.is_running


def test_call_soon_serves_sockets_and_timers_between_callbacks(tmp_path):
    """A suspended command resumes through `call_soon`, and heartbeats must pass meanwhile."""

    async def record_events():
        loop, host = asyncio.get_running_loop(), EventLoopHost(Settings(tmp_path))
        events, finished = [], loop.create_future()
        reader, writer = socket.socketpair()

        def run_slice():
            events.append("slice")
            if events.count("slice") == 1:
                writer.send(b"x")
                host.call_later(1, lambda: events.append("timer"))
            if events.count("slice") == 3:
                finished.set_result(None)
            else:
                host.call_soon(run_slice)
                time.sleep(0.005)

        with reader, writer:
            loop.add_reader(reader, lambda: events.append(reader.recv(1)))
            host.call_soon(run_slice)
            await finished
            loop.remove_reader(reader)
        return events

    events = uvloop.run(record_events())
    assert events[0] == "slice"
    assert set(events[1:3]) == {b"x", "timer"}
