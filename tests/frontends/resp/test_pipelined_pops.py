"""A pipeline of blocking pops shares a commit, and behaves as if each pop had been sent alone."""

import pytest

from tests.support.cluster import wait_until
from tests.support.resp_client import RespClient


@pytest.fixture
def node(module_cluster):
    follower = module_cluster.get_followers()[0]
    follower.connect_redis().flushall()
    return follower


@pytest.fixture
def client(node):
    with RespClient(node.resp_port) as client:
        yield client


def wait_until_blocked(observer):
    wait_until(lambda: observer.info("clients")["blocked_clients"] == 1)


def test_pops_that_find_elements_share_log_entries(node, client):
    elements = [b"%d" % number for number in range(1000)]
    node.connect_redis().rpush("list", *elements)
    initial_index = int(node.get_raft_info()["raft_applied_index"])
    client.send(*["BLPOP list 0"] * len(elements), "LLEN list")
    assert [client.read() for _ in elements] == [[b"list", element] for element in elements]
    assert client.read() == 0
    assert int(node.get_raft_info()["raft_applied_index"]) - initial_index < len(elements) // 10


@pytest.mark.parametrize("leading_count", [0, 2])
def test_later_pops_wait_for_a_blocked_one(node, client, leading_count):
    observer = node.connect_redis()
    observer.rpush("list", *range(4))
    client.send(*["BLPOP list 0"] * leading_count, "BZPOPMIN zset 0", "BRPOP list 0", "PING")
    for number in range(leading_count):
        assert client.read() == [b"list", b"%d" % number]
    wait_until_blocked(observer)
    assert observer.llen("list") == 4 - leading_count
    observer.zadd("zset", {"member": 1})
    assert client.read() == [b"zset", b"member", b"1"]
    assert client.read() == [b"list", b"3"]
    assert client.read() == "+PONG"


def test_other_commands_and_errors_keep_their_order(client):
    client.send(
        *("RPUSH list a b c d", "SET text x", "BLPOP list 0", "BLPOP text 0", "BLPOP list 0"),
        *("BLPOP list -1", "BLMOVE list other LEFT LEFT 0", "BLPOP empty 0.01", "BLPOP other 0"),
        *("SELECT 1", "BLPOP list 0.01"),
    )
    replies = [client.read() for _ in range(11)]
    assert replies.pop(5) == "-ERR timeout is negative"
    assert replies.pop(3).startswith("-WRONGTYPE")
    assert replies[:4] == [4, "+OK", [b"list", b"a"], [b"list", b"b"]]
    assert replies[4:] == [b"c", "*-1", [b"other", b"c"], "+OK", "*-1"]


def test_each_pop_needs_permission(node, client):
    admin = node.connect_redis()
    admin.execute_command("ACL SETUSER worker reset on nopass ~list +blpop")
    admin.rpush("list", "a", "b", "c")
    admin.rpush("secret", "x")
    assert client.call("AUTH worker any") == "+OK"
    client.send("BLPOP list 0", "BLPOP list 0", "BLPOP secret 0", "BLPOP list 0", "BRPOP list 0")
    replies = [client.read() for _ in range(5)]
    assert [replies[index][1] for index in (0, 1, 3)] == [b"a", b"b", b"c"]
    assert all(replies[index].startswith("-NOPERM") for index in (2, 4))
    assert admin.llen("secret") == 1
