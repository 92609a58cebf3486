"""Users, policies and functions are set once, and hold on every shard of real processes."""

import pytest
import redis

from tests.support.cluster import Cluster, wait_until
from tests.support.sharded_cluster import ShardedCluster

LIBRARY = "#!lua name=answers\nredis.register_function('answer', function() return 42 end)"


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """The only node of each of three shards."""
    with ShardedCluster(tmp_path_factory.mktemp("definitions"), 3, size=1) as cluster:
        yield [shard.nodes[0] for shard in cluster.shards.values()]


def list_patterns(node):
    return [row[b"pattern"] for row in node.connect_redis().execute_command("XPOLICY", "LIST")]


def test_change_on_any_shard_holds_everywhere_once_it_is_acknowledged(nodes):
    client = nodes[1].connect_redis()
    client.execute_command("ACL SETUSER", "ann", "on", ">secret", "~*", "+@all")
    client.execute_command("XPOLICY", "SET", "events:*", "MAXLEN", "2")
    client.function_load(LIBRARY)
    sessions = [node.connect_redis(username="ann", password="secret") for node in nodes]
    for node, session in zip(nodes, sessions, strict=True):
        assert session.fcall("answer", 0) == 42
        assert list_patterns(node) == [b"events:*"]

    nodes[2].connect_redis().acl_deluser("ann")
    for session in sessions:
        with pytest.raises(redis.AuthenticationError):
            session.dbsize()


def test_cluster_client_may_repeat_function_commands_for_each_shard(nodes):
    with redis.RedisCluster(nodes[0].host, nodes[0].resp_port) as client:
        library = LIBRARY.replace("answer", "other")
        assert set(client.function_load(library).values()) == {b"others"}
        with pytest.raises(redis.ResponseError, match="already exists"):
            client.function_load(library.replace("42", "43"))
        client.function_delete("others")
        with pytest.raises(redis.ResponseError, match="Function not found"):
            client.fcall("other", 1, "key")


def test_shard_that_was_down_gets_the_change_later(nodes):
    nodes[2].kill()
    nodes[1].connect_redis().execute_command("XPOLICY", "SET", "later", "MAXLEN", "2")
    nodes[2].start(wait=True)
    wait_until(lambda: b"later" in list_patterns(nodes[2]))


def test_other_shards_serve_and_restart_while_shard_1_is_down(nodes):
    nodes[0].kill()
    nodes[1].kill()
    nodes[1].start(wait=True)
    client = nodes[1].connect_redis()
    rows = client.execute_command("CLUSTER", "SLOTS")
    own_slots = {
        slot for row in rows if row[2][1] == nodes[1].resp_port for slot in range(row[0], row[1])
    }
    key = next(key for key in map(str, range(100)) if redis.crc.key_slot(key.encode()) in own_slots)
    assert client.incr(key) == 1
    with pytest.raises(redis.exceptions.ClusterDownError, match="shard 1 is unreachable"):
        client.execute_command("XPOLICY", "SET", "never", "MAXLEN", "2")
    nodes[0].start(wait=True)


def test_shard_that_has_not_copied_users_forwards_no_change(tmp_path):
    with Cluster(tmp_path / "first", size=1, start=False) as first_shard:
        options = ["--shard", 2, "--join", first_shard.nodes[0].peer_address]
        with Cluster(tmp_path / "second", size=1, options=options) as second_shard:
            client = second_shard.nodes[0].connect_redis()
            with pytest.raises(redis.ResponseError, match="shard 2 has not joined shard 1"):
                client.execute_command("ACL SETUSER", "intruder", "on", "nopass", "+@all")
