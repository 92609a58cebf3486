"""The client's calls on framed connections, and its fallback to gRPC."""

import asyncio
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

import tidelog
from tests.support.certificates import CertificateFiles
from tests.support.cluster import HOST, Cluster, wait_until
from tests.support.numbered_entries import generate_entries, get_numbers
from tidelog import _framed_call
from tidelog._framed_call import _HEARTBEAT_TIMEOUT_SECONDS, FramedCall
from tidelog._framed_pool import FramedPool
from tidelog.v1.framing import PREFACE
from tidelog_node.limits import MIB

BATCH, CONSUME = "Streams/Batch", "Streams/Consume"


@pytest.fixture
def cluster(recovered_cluster):
    return recovered_cluster


@pytest.fixture(autouse=True)
def disable_failure_detection(monkeypatch):
    """On a busy machine, a late probe or heartbeat would move a client to another connection."""
    monkeypatch.setattr(_framed_call, "_HEARTBEAT_TIMEOUT_SECONDS", 3600)
    for name in ("_DISCOVERY_INTERVAL_SECONDS", "_INCOMPLETE_DISCOVERY_INTERVAL_SECONDS"):
        monkeypatch.setattr(f"tidelog._failover.{name}", 3600)


@pytest.fixture
def framed_calls(monkeypatch):
    """The method of each call that has started on a framed connection."""
    methods, acquire = [], FramedPool.acquire

    def acquire_and_record(pool):
        if (connection := acquire(pool)) is not None:
            methods.append(BATCH if BATCH.encode() in pool.call_frame else CONSUME)
        return connection

    monkeypatch.setattr(FramedPool, "acquire", acquire_and_record)
    return methods


def get_pool(client, method=BATCH):
    return client._mode.engine.transport._pools[client.address, method]


def get_current_node(cluster, client):
    return next(node for node in cluster.nodes if node.grpc_address == client.address)


def wait_for_connection(client, method=BATCH):
    """Return once the next call of `method` will be framed. The client must have a node."""
    pool = get_pool(client, method)
    wait_until(lambda: pool.start_connecting() or pool._idle_sockets, timeout=60)


def connect_framed(preferred_node, key, **options):
    """Return a client that has a session and a framed connection. `key` gets the entry 0."""
    addresses = [node.grpc_address for node in (preferred_node, *preferred_node.cluster.nodes)]
    client = tidelog.connect(addresses, timeout=60, **options)
    client.stream(key).append({"n": 0})
    wait_for_connection(client)
    return client


@pytest.mark.parametrize("role", ["leader", "follower"])
def test_append_is_stored_once_if_its_node_dies_before_the_reply_is_read(
    cluster, key, monkeypatch, role
):
    node = cluster.get_leader() if role == "leader" else cluster.get_followers()[0]
    with connect_framed(node, key) as client:
        node, read_socket = get_current_node(cluster, client), FramedCall._read_socket

        async def kill_and_discard_reply(call):
            monkeypatch.setattr(FramedCall, "_read_socket", read_socket)
            with tidelog.connect(cluster.grpc_addresses, timeout=60) as observer:
                wait_until(lambda: observer.stream(key).length() == 2)
            node.kill()
            while True:
                await read_socket(call)

        wait_until(lambda: not get_pool(client).is_connecting)
        monkeypatch.setattr(FramedCall, "_read_socket", kill_and_discard_reply)
        entry_id = client.stream(key).append({"n": 1})
        assert not node.is_running
        entries = list(client.stream(key).range())
        assert (get_numbers(entries), entries[1].id) == ([0, 1], entry_id)


@pytest.mark.parametrize("exit_method", ["kill", "stop"])
def test_concurrent_appends_are_stored_once_when_the_leader_exits(
    cluster, key, framed_calls, exit_method
):
    leader, has_exited = cluster.get_leader(), threading.Event()

    def append_until_exit(_):
        ids = []
        while not has_exited.is_set():
            ids.append(client.stream(key).append({"n": 1}))
        return ids

    with connect_framed(leader, key) as client, ThreadPoolExecutor() as executor:
        id_lists = executor.map(append_until_exit, range(4))
        try:
            wait_until(lambda: len(framed_calls) > 20)
            getattr(leader, exit_method)()
            call_count = len(framed_calls)
            wait_until(lambda: len(framed_calls) > call_count + 20, timeout=60)
        finally:
            has_exited.set()
        ids = sorted(entry_id for id_list in id_lists for entry_id in id_list)
        assert [entry.id for entry in client.stream(key).range()][1:] == ids


def test_append_and_consumer_fail_over_from_frozen_node(cluster, key, framed_calls, monkeypatch):
    monkeypatch.setattr(_framed_call, "_HEARTBEAT_TIMEOUT_SECONDS", _HEARTBEAT_TIMEOUT_SECONDS)
    with connect_framed(cluster.get_followers()[0], key) as client:
        stream = client.stream(key)
        group = stream.group("g", create=True)
        wait_for_connection(client, CONSUME)
        with group.consume("c") as consumer:
            messages = iter(consumer)
            assert next(messages)["n"] == b"0"
            assert CONSUME in framed_calls
            frozen = get_current_node(cluster, client)
            frozen.pause()
            stream.append({"n": 1})
            assert next(messages)["n"] == b"1"
        assert client.address != frozen.grpc_address
        frozen.resume()
        frozen.wait_ready()
        assert stream.length() == 2


def test_timeout_ends_large_write_to_frozen_node(cluster, key, framed_calls):
    with connect_framed(cluster.get_followers()[0], key) as client:
        framed_calls.clear()
        get_current_node(cluster, client).pause()
        with pytest.raises(tidelog.UncertainError):
            client.stream(key).append({"n": 1, "data": bytes(15 * MIB)}, timeout=3)
        assert framed_calls == [BATCH]
        client.stream(key).append({"n": 2})
        assert get_numbers(client.stream(key).range()) == [0, 2]


def test_connection_that_its_node_closed_is_replaced(tmp_path, key):
    with Cluster(tmp_path, size=1) as cluster, connect_framed(cluster.nodes[0], key) as client:
        pool = get_pool(client)
        cluster.nodes[0].kill()
        assert pool.acquire() is None
        cluster.start()
        client.stream(key).append({"n": 1})
        wait_for_connection(client)
        assert get_numbers(client.stream(key).range()) == [0, 1]


def test_large_messages_pass_and_oversized_request_is_rejected(shared_node, key, framed_calls):
    value = bytes(range(256)) * (15 * MIB // 256)
    with connect_framed(shared_node, key) as client:
        stream, pipeline = client.stream(key), client.pipeline()
        framed_calls.clear()
        stream.append({"data": value})
        assert list(stream.range())[1]["data"] == value
        for _ in range(5):
            pipeline.stream(key).append({"data": value})
        with pytest.raises(tidelog.CommandError, match="the limit is"):
            pipeline.execute()
        assert len(framed_calls) >= 3
        assert stream.length() == 2
        stream.delete()


def test_acl_changes_apply_to_open_tls_connections(tmp_path, framed_calls):
    files = CertificateFiles(tmp_path)
    tls = tidelog.Tls(files.ca_path, files.cert_path, files.key_path)
    redis_options = {"ssl_ca_certs": files.ca_path, "ssl_certfile": files.cert_path}
    with Cluster(
        tmp_path / "cluster",
        size=1,
        options=[*files.build_options(), "--tls-client-certs"],
        client={"ssl": True, "ssl_keyfile": files.key_path, **redis_options},
        http_tls=files.create_client_context(with_certificate=True),
    ) as cluster:
        (node,) = cluster.nodes
        run_command = node.connect_redis().execute_command
        run_command("ACL SETUSER app on >pw ~* +@all")
        with connect_framed(node, "s", user="app", password="pw", tls=tls) as client:
            stream, value = client.stream("s"), bytes(5 * MIB)
            framed_calls.clear()
            stream.append({"data": value})
            assert list(stream.range())[1]["data"] == value
            for command, error_kind in [
                ("ACL SETUSER app -xadd", "NOPERM"),
                ("ACL SETUSER app +xadd resetpass >other", "WRONGPASS"),
                ("ACL SETUSER app >pw off", "WRONGPASS"),
                ("ACL DELUSER app", "WRONGPASS"),
            ]:
                run_command(command)
                with pytest.raises(tidelog.AccessError, match=error_kind):
                    stream.append({"n": 1})
            assert len(framed_calls) >= 6
        assert run_command("XLEN s") == 2


def test_close_interrupts_blocked_read_of_another_thread(tmp_path, key, framed_calls):
    with Cluster(tmp_path, size=1) as cluster, ThreadPoolExecutor() as executor:
        admin = cluster.nodes[0].connect_redis()
        with connect_framed(cluster.nodes[0], key) as client:
            framed_calls.clear()
            read = executor.submit(client.read, {key: "new"}, block_ms=0)
            wait_until(lambda: admin.info("clients")["blocked_clients"])
        assert framed_calls == [BATCH]
        assert isinstance(read.exception(60), tidelog.ClosedError)
        wait_until(lambda: not admin.info("clients")["blocked_clients"])


def test_calls_beyond_the_connection_limit_use_grpc(shared_node, key, monkeypatch):
    monkeypatch.setattr("tidelog._framed_pool._MAX_CONNECTIONS", 2)

    async def read_concurrently():
        async with tidelog.connect_async(shared_node.grpc_address, timeout=60) as client:
            entry_id = await client.stream(key).append({"n": 0})
            reads = []
            for _ in range(5):
                await client._mode.engine.transport.prepare_connection(client.address, BATCH)
                reads.append(asyncio.create_task(client.read({key: entry_id}, block_ms=0)))
                await asyncio.sleep(0)
            await client.stream(key).append({"n": 1})
            assert list(map(get_numbers, await asyncio.gather(*reads))) == [[1]] * 5
            assert len(get_pool(client)._identities) <= 2

    asyncio.run(read_concurrently())


@contextmanager
def start_proxy(grpc_node, framed_node):
    """Yield an address that forwards by protocol. Without `framed_node`, it rejects that one."""
    framed_peers = []

    def forward(source, target):
        with suppress(OSError):
            while data := source.recv(MIB):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            node = grpc_node
            if self.request.recv(1, socket.MSG_PEEK) == PREFACE[:1]:
                node = framed_node
                framed_peers.append(self.client_address)
            if node is not None:
                with socket.create_connection((node.host, node.grpc_port)) as upstream:
                    args = (upstream, self.request)
                    threading.Thread(target=forward, args=args, daemon=True).start()
                    forward(self.request, upstream)

    with socketserver.ThreadingTCPServer((HOST, 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"{HOST}:{server.server_address[1]}", framed_peers
        finally:
            server.shutdown()


@pytest.mark.parametrize("reaches_other_node", [False, True])
def test_client_uses_grpc_unless_framed_connection_reaches_the_same_node(
    shared_node, cluster, key, reaches_other_node
):
    other_node = cluster.nodes[0] if reaches_other_node else None
    with (
        start_proxy(shared_node, other_node) as (address, framed_peers),
        tidelog.connect(address, timeout=60) as client,
    ):
        stream = client.stream(key)
        stream.append({"n": 0})
        pool = client._mode.engine.transport._pools[address, BATCH]
        wait_until(lambda: pool.start_connecting() or framed_peers)
        wait_until(lambda: not pool.is_connecting)
        assert not pool._identities
        stream.append_many(list(generate_entries(3))[1:])
        assert get_numbers(stream.group("g", create=True).consume("c", limit=3)) == [0, 1, 2]
    assert not cluster.nodes[0].connect_redis().exists(key)
