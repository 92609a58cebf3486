"""Group readers and pops that are blocked on different real nodes form one queue."""

import time
from collections import Counter

import pytest

from tests.support.cluster import wait_until
from tests.support.resp_client import RespClient


@pytest.fixture
def cluster(recovered_cluster):
    recovered_cluster.nodes[0].connect_redis().flushall()
    recovered_cluster.nodes[0].connect_redis().xgroup_create("s", "g", mkstream=True)
    # An earlier test's readers would distort the counts of blocked clients and of log entries.
    for node in recovered_cluster.nodes:
        client = node.connect_redis()
        wait_until(lambda client=client: client.info("clients")["blocked_clients"] == 0)
        client.exists("s")  # Its reply follows the node's earlier proposals.
    return recovered_cluster


@pytest.fixture
def start_blocked(cluster):
    """Send a command to a node, and return its connection once it has blocked."""
    connections = []
    observers = {node: node.connect_redis() for node in cluster.nodes}

    def start_blocked(node, command):
        observer = observers[node]
        blocked_count = observer.info("clients")["blocked_clients"]
        connections.append(RespClient(node.resp_port))
        connections[-1].send(command)
        wait_until(
            lambda: observer.info("clients")["blocked_clients"] > blocked_count, interval=0.002
        )
        return connections[-1]

    yield start_blocked
    for connection in connections:
        connection.close()


def build_group_read(consumer, options="BLOCK 0"):
    return f"XREADGROUP GROUP g {consumer} COUNT 1 {options} STREAMS s >"


def read_entry_id(reader):
    [[_, [[entry_id, _]]]] = reader.read()
    return entry_id


@pytest.mark.parametrize("options", ["BLOCK 0", "BLOCK 0 NOACK"])
def test_xadds_are_shared_equally_between_nodes(cluster, start_blocked, options):
    writer = cluster.get_leader().connect_redis()
    command = build_group_read("c", options)
    queue = [(node, start_blocked(node, command)) for node in cluster.nodes]
    entry_counts = Counter()
    for _ in range(30):
        entry_id = writer.xadd("s", {"f": "v"})
        node, reader = queue.pop(0)
        assert read_entry_id(reader) == entry_id
        entry_counts[node.id] += 1
        queue.append((node, start_blocked(node, command)))
    assert list(entry_counts.values()) == [10, 10, 10]


def test_xadd_delivers_to_another_node_in_one_log_entry(cluster, start_blocked):
    leader, follower = cluster.get_leader(), cluster.get_followers()[0]
    reader = start_blocked(follower, build_group_read("c"))
    writer = leader.connect_redis()
    writer.exists("s")
    start_index = leader.get_raft_info()["raft_applied_index"]
    entry_id = writer.xadd("s", {"f": "v"})
    assert read_entry_id(reader) == entry_id
    assert writer.xpending("s", "g")["pending"] == 1
    assert leader.get_raft_info()["raft_applied_index"] == start_index + 1


@pytest.mark.parametrize("is_leader", [False, True])
def test_reader_on_killed_node_receives_nothing(cluster, start_blocked, is_leader):
    survivor, follower = cluster.get_followers()
    victim = cluster.get_leader() if is_leader else follower
    start_blocked(victim, build_group_read("dead"))
    reader = start_blocked(survivor, build_group_read("alive"))
    victim.kill()
    # Otherwise a slow leader could receive the XADD before it handles the closed link.
    for node in cluster.get_live_nodes():
        node.connect_redis().ping()
    entry_id = survivor.connect_redis().xadd("s", {"f": "v"})
    assert read_entry_id(reader) == entry_id


def test_noack_reader_on_paused_node_loses_nothing_and_blocks_again(cluster, start_blocked):
    leader, follower = cluster.get_leader(), cluster.get_followers()[0]
    command = build_group_read("c", "BLOCK 0 NOACK")
    paused_reader, reader = start_blocked(follower, command), start_blocked(leader, command)
    follower.pause()
    writer = leader.connect_redis()
    entry_id = writer.xadd("s", {"f": "v"})
    assert read_entry_id(reader) == entry_id
    follower.resume()
    entry_id = writer.xadd("s", {"f": "v"})
    assert read_entry_id(paused_reader) == entry_id


def test_timeout_does_not_hide_entry_that_was_delivered_first(cluster, start_blocked):
    leader, follower = cluster.get_leader(), cluster.get_followers()[0]
    reader = start_blocked(follower, build_group_read("c", "BLOCK 3000"))
    follower.pause()
    writer = leader.connect_redis()
    entry_id = writer.xadd("s", {"f": "v"})
    time.sleep(3)
    follower.resume()
    assert read_entry_id(reader) == entry_id
    assert writer.xpending("s", "g")["pending"] == 1


def test_pops_receive_elements_in_order_of_arrival(cluster, start_blocked):
    clients = [start_blocked(node, "BLPOP list 0") for node in cluster.nodes * 2]
    cluster.nodes[1].connect_redis().rpush("list", *range(7))
    assert [client.read()[1] for client in clients] == [b"%d" % index for index in range(6)]
