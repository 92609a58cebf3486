"""Client failover when nodes crash, freeze or lose quorum."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import tidelog
from tests.support.cluster import HOST, Cluster, wait_until
from tests.support.numbered_entries import generate_entries, get_numbers
from tidelog.v1.service_pb2_grpc import StreamsStub
from tidelog.v1.streams_pb2 import Position, ReadRequest


@pytest.fixture
def cluster(recovered_cluster):
    return recovered_cluster


def get_current_node(cluster, client):
    return next(node for node in cluster.nodes if node.grpc_address == client.address)


def test_append_many_stores_each_entry_once_across_two_node_kills(cluster):
    killed_nodes = []

    def generate_and_kill():
        for n in range(1_000_000):
            # Kill just after a batch is sent, and again while a batch is half built.
            if n in (300_000, 701_000):
                cluster.start()
                killed_nodes.append(get_current_node(cluster, client))
                killed_nodes[-1].kill()
            yield {"n": n}

    # One address: the others must be discovered.
    with tidelog.connect(cluster.get_leader().grpc_address, timeout=60) as client:
        stream = client.stream("million")
        ids = stream.append_many(generate_and_kill())
        assert len(set(killed_nodes)) == 2
        assert stream.length() == len(ids) == 1_000_000
        for n, entry in enumerate(stream.range(page_size=20_000)):
            assert entry.id == ids[n] and entry["n"] == b"%d" % n
        stream.delete()


def test_append_many_does_not_duplicate_batch_whose_reply_is_lost(cluster, key):
    async def run_scenario():
        async with tidelog.connect_async(cluster.grpc_addresses, timeout=60) as client:

            def generate_and_kill():
                yield from generate_entries(3)
                # The event loop is blocked, so the client cannot have read the reply.
                node = get_current_node(cluster, client)
                wait_until(lambda: node.connect_redis().xlen(key) == 3)
                node.kill()
                yield {"n": 3}

            ids = await client.stream(key).append_many(generate_and_kill(), batch_size=3)
            assert [entry.id async for entry in client.stream(key).range()] == ids
            assert len(ids) == 4

    asyncio.run(run_scenario())


def test_consume_yields_each_entry_once_across_failover(cluster, key):
    with tidelog.connect(cluster.get_leader().grpc_address, timeout=60) as client:
        stream = client.stream(key)
        stream.append_many(generate_entries(3000))
        group, received = stream.group("g", create=True), []
        for message in group.consume("c", limit=3000):
            received.append(message)
            if len(received) == 1050:
                get_current_node(cluster, client).kill()
            if len(received) % 500:
                message.ack()
        assert get_numbers(received) == [*range(3000)]
        assert [row.id for row in group.pending()] == [message.id for message in received[499::500]]


def test_async_consume_yields_each_entry_once_across_failover(cluster, key):
    async def run_scenario():
        async with tidelog.connect_async(cluster.grpc_addresses, timeout=60) as client:
            group, received = client.stream(key).group("g", create=True), []
            await client.stream(key).append_many(generate_entries(1000))
            async for message in group.consume("c", batch_size=50, limit=1000):
                received.append(message)
                await message.ack()
                if len(received) == 420:
                    get_current_node(cluster, client).kill()
            assert get_numbers(received) == [*range(1000)]
            assert (await group.pending_summary()).count == 0

    asyncio.run(run_scenario())


def test_tail_fails_over_from_frozen_node(cluster, key):
    frozen, other = cluster.get_followers()
    with tidelog.connect(frozen.grpc_address, timeout=60) as client:
        client.stream(key).append({"n": 0})
        tail = client.stream(key).tail("beginning")
        assert next(tail)["n"] == b"0"
        frozen.pause()
        other.connect_redis().xadd(key, {"n": 1})
        assert next(tail)["n"] == b"1"
        assert client.address != frozen.grpc_address


def test_client_distinguishes_uncertain_from_unavailable_without_quorum(cluster, key):
    leader, followers = cluster.get_leader(), cluster.get_followers()
    with (
        tidelog.connect(leader.grpc_address, timeout=1) as client,
        tidelog.connect(leader.grpc_address, timeout=1) as reader,
        grpc.insecure_channel(leader.grpc_address) as channel,
        ThreadPoolExecutor() as pool,
    ):
        stream = client.stream(key)
        stream.append({"n": 0}, timeout=30)
        position = Position(stream=key.encode(), only_new=True)
        generated_reader = StreamsStub(channel).Read(ReadRequest(streams=[position], block_ms=0))
        blocked_read = pool.submit(reader.read, {key: "new"}, block_ms=0)
        wait_until(lambda: leader.connect_redis().info("clients")["blocked_clients"] == 2)
        for node in followers:
            node.kill()
        with pytest.raises(tidelog.BulkAppendError) as raised:
            stream.append_many(generate_entries(5), batch_size=2)
        assert (raised.value.confirmed, raised.value.uncertain) == ([], 2)
        # A node without quorum ends its blocking reads, so that clients fail over.
        assert isinstance(blocked_read.exception(), tidelog.UnavailableError)
        assert generated_reader.code() is grpc.StatusCode.UNAVAILABLE
        with pytest.raises(tidelog.UnavailableError, match="has no quorum"):
            stream.append({"n": -1})
        assert not client.status(timeout=30).ready
        cluster.start()
        stream.append({"n": 9}, timeout=30)
        assert get_numbers(stream.range(timeout=30)) in ([0, 9], [0, 0, 1, 9])


def test_client_skips_unreachable_and_foreign_advertised_addresses(tmp_path, shared_node, key):
    with socket.create_server((HOST, 0)) as unresponsive_socket:
        wrong_addresses = [
            f"{HOST}:{unresponsive_socket.getsockname()[1]}",
            shared_node.grpc_address,
        ]
        with Cluster(tmp_path, start=False) as cluster:
            for node, address in zip(cluster.nodes, wrong_addresses, strict=False):
                node.options = ["--advertise", f"grpc={address}"]
            cluster.start()
            # A client learns the endpoints when it connects, so they must be complete by then.
            with tidelog.connect(cluster.nodes[0].grpc_address, timeout=60) as observer:
                wait_until(lambda: all(member.endpoints for member in observer.status().members))
            with tidelog.connect(cluster.nodes[0].grpc_address, timeout=60) as client:
                client.stream(key).append({"n": 0})
                cluster.nodes[0].kill()
                client.stream(key).append({"n": 1})
                assert client.address == cluster.nodes[2].grpc_address
                assert client.stream(key).length() == 2
    assert not shared_node.connect_redis().exists(key)
