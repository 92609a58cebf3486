"""A node that lost its quorum or was removed closes its clients, and Sentinel omits it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import redis
from redis.backoff import ConstantBackoff, NoBackoff
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError, Sentinel

from tests.support.cluster import wait_until
from tests.support.resp_client import RespClient


def create_sentinel(nodes):
    return Sentinel(
        [(node.host, node.sentinel_port) for node in nodes],
        sentinel_kwargs={"socket_timeout": 5, "retry": Retry(NoBackoff(), 0)},
    )


def create_master_client(nodes):
    return create_sentinel(nodes).master_for("tidelog", retry=Retry(ConstantBackoff(0.1), 100))


def retry_after_noquorum(call):
    """redis-py retries a call at the same address, and queries Sentinel only for the next call."""
    for _ in range(2):
        try:
            return call()
        except redis.ResponseError as error:
            assert str(error).startswith("NOQUORUM")
    return call()


def get_node_id(client):
    return client.info("raft")["raft_node_id"]


def assert_closed(connection):
    with pytest.raises(ConnectionError, match="closed the connection after b''"):
        connection.read()


def assert_unavailable(node):
    with RespClient(node.resp_port) as client:
        assert client.call("ping") == "+PONG"
        assert client.call("role") == [b"slave", b"?", 0, b"connect", -1]
        assert b"role:slave\r\n" in client.call("info replication")
        assert b"master" not in client.call("hello 2")
        client.send("get key", "ping", "set key 1")
        assert [client.read()[:9] for _ in range(3)] == ["-NOQUORUM", "+PONG", "-NOQUORUM"]
        assert_closed(client)
    with RespClient(node.sentinel_port) as client:
        assert client.call("sentinel get-master-addr-by-name tidelog") == "*-1"
        assert client.call("sentinel replicas tidelog") == []
    with pytest.raises(MasterNotFoundError):
        create_sentinel([node]).discover_master("tidelog")


def test_leader_in_minority_partition_closes_clients_and_sentinel_client_moves(cluster):
    old_leader, followers = cluster.get_leader(), cluster.get_followers()
    client = create_master_client([old_leader, *followers])
    first_id = client.xadd("s", {"n": 1})
    assert get_node_id(client) == old_leader.id
    old_leader.connect_redis().xgroup_create("s", "g")
    with ExitStack() as stack:
        idle, writer, reader, group_reader, waiter, subscriber = (
            stack.enter_context(RespClient(old_leader.resp_port)) for _ in range(6)
        )
        sentinel_subscriber = stack.enter_context(RespClient(old_leader.sentinel_port))
        sentinel_subscriber.call("subscribe +switch-master")
        subscriber.call("subscribe channel")
        reader.send("xread block 0 streams s $")
        group_reader.send("xreadgroup group g c block 0 streams s >")
        waiter.send("wait 3 0")
        wait_until(lambda: old_leader.connect_redis().info("clients")["blocked_clients"] == 2)

        for node in followers:
            node.pause()
        assert writer.call("set key 1").startswith(("-UNCERTAIN", "-NOQUORUM"))
        for connection in (idle, writer, reader, group_reader, waiter, subscriber):
            assert_closed(connection)
        assert_closed(sentinel_subscriber)
    assert_unavailable(old_leader)

    # Simulate the other side of the partition: the majority runs and cannot reach the old leader.
    old_leader.pause()
    for node in followers:
        node.resume()
    new_leader = cluster.get_leader()
    second_id = client.xadd("s", {"n": 2})
    assert get_node_id(client) == new_leader.id
    assert [entry_id for entry_id, _ in client.xrange("s")] == [first_id, second_id]

    old_leader.resume()
    old_leader.wait_ready()
    wait_until(lambda: old_leader.connect_redis().role()[0] == b"master")
    assert old_leader.connect_redis().xlen("s") == 2


def test_leader_removal_closes_clients_and_sentinel_announces_switch(cluster):
    old_leader, followers = cluster.get_leader(), cluster.get_followers()
    client = create_master_client([old_leader, *followers])
    worker = create_master_client([old_leader, *followers])
    assert get_node_id(client) == old_leader.id
    pool = ThreadPoolExecutor(1)
    read_future = pool.submit(retry_after_noquorum, lambda: worker.xread({"s": 0}, block=30_000))
    pool.shutdown(wait=False)
    wait_until(lambda: client.info("clients")["blocked_clients"] == 1)

    with RespClient(followers[0].sentinel_port) as subscriber:
        subscriber.call("subscribe +switch-master")
        result = cluster.run_cli("members", "remove", old_leader.id)
        assert result.returncode == 0, result.stderr
        _, _, old_port, _, new_port = subscriber.read()[2].split()
    assert int(old_port) == old_leader.resp_port
    assert int(new_port) in [node.resp_port for node in followers]

    wait_until(lambda: "closing client connections" in old_leader.read_log())
    entry_id = retry_after_noquorum(lambda: client.xadd("s", {"n": 1}))
    assert get_node_id(client) != old_leader.id
    assert read_future.result(30) == [[b"s", [(entry_id, {b"n": b"1"})]]]
    assert_unavailable(old_leader)
    replicas = create_sentinel(followers).discover_slaves("tidelog")
    assert len(replicas) == 1
    assert (old_leader.host, old_leader.resp_port) not in replicas
