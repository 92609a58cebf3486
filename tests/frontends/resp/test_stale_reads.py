"""After READONLY, a connection reads its node's committed state with no barrier."""

from tests.frontends.resp.test_availability import assert_closed
from tests.support.cluster import wait_until
from tests.support.resp_client import RespClient

LONG_READ = [b"EXISTS", b"order", *[b"missing"] * 10_000]


def call_pipeline(client, *commands):
    client.send(*commands)
    return [client.read() for _ in commands]


def test_stale_reads_keep_order_with_writes_of_their_connection(module_cluster):
    with RespClient(module_cluster.get_followers()[0].resp_port) as client:
        assert client.call("READONLY") == "+OK"
        assert b" flags=r " in client.call("CLIENT INFO")
        for count in range(0, 40, 2):
            commands = ["INCRBY order 0", "GET order", "INCR order", LONG_READ, "GET order"]
            replies = call_pipeline(client, "STRLEN other", *commands, "INCR order")
            assert replies == [
                0,
                count,
                b"%d" % count,
                count + 1,
                1,
                b"%d" % (count + 1),
                count + 2,
            ]
        assert client.call("RESET") == "+RESET"
        assert b" flags=N " in client.call("CLIENT INFO")


def test_stale_read_blocks_until_entry_is_applied(module_cluster):
    follower, other = module_cluster.get_followers()
    with RespClient(follower.resp_port) as reader, RespClient(other.resp_port) as writer:
        reader.call("READONLY")
        reader.send("XREAD BLOCK 0 STREAMS s 0")
        wait_until(lambda: follower.connect_redis().info("clients")["blocked_clients"] == 1)
        writer.call("XADD s 1-1 f v")
        assert reader.read() == [[b"s", [[b"1-1", [b"f", b"v"]]]]]


def test_node_without_quorum_serves_committed_state_only(module_cluster):
    leader, followers = module_cluster.get_leader(), module_cluster.get_followers()
    with RespClient(leader.resp_port) as reader, RespClient(leader.resp_port) as writer:
        assert call_pipeline(reader, "READONLY", "SET k 1", "SET brief 1 PX 2000") == ["+OK"] * 3
        writer.call("READONLY")
        for node in followers:
            node.pause()
        writer.send("GET k", "SET k 2", "GET k", "INCR k", "GET k")
        assert writer.read() == b"1"
        assert reader.call("GET k") == b"1"
        for _ in range(2):
            assert writer.read().startswith(("-UNCERTAIN", "-NOQUORUM"))
            assert writer.read() == b"1"

        wait_until(lambda: reader.call("ROLE")[0] == b"slave")
        assert call_pipeline(reader, "GET k", "GET brief") == [b"1", "$-1"]
        assert call_pipeline(reader, "MULTI", "GET k", "EXEC")[-1] == [b"1"]
        assert call_pipeline(reader, "MULTI", "GET k", "PING", "EXEC")[-1] == [b"1", "+PONG"]
        assert reader.call("""EVAL_RO "return redis.call('GET', 'k')" 1 k""") == b"1"
    with RespClient(leader.resp_port) as client:
        assert call_pipeline(client, "READONLY", "GET k", "READWRITE") == ["+OK", b"1", "+OK"]
        assert client.call("GET k").startswith("-NOQUORUM")
        assert_closed(client)
