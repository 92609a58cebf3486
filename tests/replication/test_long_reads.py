"""A group read of a whole backlog is one atomic log entry."""

import uuid

import pytest

import tidelog
from tests.support.cluster import wait_until
from tests.support.resp_client import RespClient

# No two IDs are consecutive, so each is a separate pending range.
IDS = [f"{number}-0" for number in range(1, 30_001)]


def fill_stream(node, key):
    with node.connect_redis() as client:
        pipeline = client.pipeline(transaction=False)
        for entry_id in IDS:
            pipeline.xadd(key, {"id": entry_id}, id=entry_id)
        pipeline.execute()


@pytest.fixture(scope="module")
def key(shared_cluster):
    key = f"backlog-{uuid.uuid4().hex}"
    fill_stream(shared_cluster.nodes[0], key)
    return key


@pytest.fixture
def reader_node(shared_cluster):
    return shared_cluster.get_followers()[0]


@pytest.fixture
def reader(reader_node, key):
    with RespClient(reader_node.resp_port) as connection:
        assert connection.call(f"XGROUP CREATE {key} g 0") == "+OK"
        yield connection
        connection.call(f"XGROUP DESTROY {key} g")


def assert_all_entries(reply):
    [[_, entries]] = reply
    assert entries == [[entry_id.encode(), [b"id", entry_id.encode()]] for entry_id in IDS]


def test_xreadgroup_returns_whole_backlog_and_history(shared_cluster, reader, key):
    start_index = shared_cluster.get_leader().get_raft_info()["raft_commit_index"]
    assert_all_entries(reader.call(f"XREADGROUP GROUP g c STREAMS {key} >"))
    assert shared_cluster.get_leader().get_raft_info()["raft_commit_index"] < start_index + 10
    assert_all_entries(reader.call(f"XREADGROUP GROUP g c STREAMS {key} 0"))


@pytest.mark.parametrize("options", ["", " BLOCK 0"])
def test_xreadgroup_is_atomic_for_next_pipelined_command(reader, key, options):
    reader.send(f"XREADGROUP GROUP g c{options} STREAMS {key} >", f"XPENDING {key} g")
    assert_all_entries(reader.read())
    assert reader.read()[0] == len(IDS)


def test_xreadgroup_is_atomic_for_concurrent_command(shared_cluster, reader, key):
    reader.send(f"XREADGROUP GROUP g c STREAMS {key} >")
    with RespClient(shared_cluster.get_leader().resp_port) as other:
        wait_until(lambda: other.call(f"XPENDING {key} g")[0], interval=0)
    reader.send(f"XPENDING {key} g")
    assert_all_entries(reader.read())
    assert reader.read()[0] == len(IDS)


def test_xreadgroup_completes_when_leader_dies_after_commit(cluster):
    leader, follower = cluster.get_leader(), cluster.get_followers()[0]
    fill_stream(leader, "s")
    with RespClient(follower.resp_port) as reader, RespClient(leader.resp_port) as other:
        assert reader.call("XGROUP CREATE s g 0") == "+OK"
        reader.send("XREADGROUP GROUP g c STREAMS s >")
        wait_until(lambda: other.call("XPENDING s g")[0], interval=0)
        leader.kill()
        assert_all_entries(reader.read())
        rows = reader.call("XPENDING s g - + 99999")
    assert [(row[0].decode(), row[3]) for row in rows] == [(entry_id, 1) for entry_id in IDS]


def test_xreadgroup_without_count_leaves_nothing_for_other_consumer(shared_cluster, reader, key):
    reader.send(f"XREADGROUP GROUP g c STREAMS {key} >")
    with RespClient(shared_cluster.get_leader().resp_port) as other_reader:
        assert wait_until(lambda: other_reader.call(f"XPENDING {key} g")[0], interval=0) == len(IDS)
        assert not isinstance(
            other_reader.call(f"XREADGROUP GROUP g d COUNT 1 STREAMS {key} >"), list
        )
    assert_all_entries(reader.read())


def test_xreadgroup_returns_whole_backlog_when_woken(reader_node, reader, key):
    reader.call(f"XGROUP SETID {key} g $")
    reader.send(f"XREADGROUP GROUP g c BLOCK 0 STREAMS {key} >")
    with reader_node.connect_redis() as client:
        wait_until(lambda: client.info("clients")["blocked_clients"])
        client.xgroup_setid(key, "g", "0")
    assert_all_entries(reader.read())


def test_grpc_read_returns_whole_backlog(shared_cluster, reader, key):
    with tidelog.connect(shared_cluster.nodes[0].grpc_address) as client:
        messages = client.stream(key).group("g").read("c", block_ms=1000)
    assert [str(message.id) for message in messages] == IDS
