"""A work queue on three real nodes, while they are killed, paused and restarted."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from tests.support.cluster import run_cli, wait_until
from tests.support.load import BackgroundProducer, assert_success


@pytest.fixture
def cluster(recovered_cluster):
    return recovered_cluster


def wait_until_blocked(node):
    wait_until(lambda: node.connect_redis().info("clients")["blocked_clients"] == 1)


def test_cluster_adds_reads_and_claims_entry_on_different_nodes(cluster):
    first, second, third = (node.connect_redis() for node in cluster.nodes)
    first.xgroup_create("jobs", "workers", "$", mkstream=True)
    with ThreadPoolExecutor() as pool:
        read = pool.submit(second.xreadgroup, "workers", "slow", {"jobs": ">"}, block=20_000)
        wait_until_blocked(cluster.nodes[1])
        entry = (first.xadd("jobs", {"job": "resize"}), {b"job": b"resize"})
        assert read.result() == [[b"jobs", [entry]]]
    assert third.xclaim("jobs", "workers", "quick", 0, [entry[0]]) == [entry]
    assert third.xack("jobs", "workers", entry[0]) == 1
    assert first.xpending("jobs", "workers")["pending"] == 0


def test_leader_crash_causes_no_error_on_other_nodes(cluster):
    leader, (one, other) = cluster.get_leader(), cluster.get_followers()
    with (
        BackgroundProducer(one, "left") as left,
        BackgroundProducer(other, "right", depth=1) as right,
    ):
        leader.kill()
    leader.start(wait=True)
    left.assert_stored_on(*cluster.nodes)
    right.assert_stored_on(*cluster.nodes)


def test_leader_serves_no_stale_read_after_it_is_replaced(cluster):
    leader, follower = cluster.get_leader(), cluster.get_followers()[0]
    connection = leader.connect_redis().connection_pool.get_connection()
    leader.pause()
    follower.connect_redis().xadd("fresh", {"n": 1})
    connection.send_command("XLEN", "fresh")
    leader.resume()
    assert connection.read_response() == 1


def test_cluster_crash_keeps_entries_and_group_state(cluster):
    client = cluster.nodes[0].connect_redis()
    with BackgroundProducer(cluster.nodes[1], "orders") as producer:
        client.xgroup_create("orders", "billing", "0")
        client.xreadgroup("billing", "ann", {"orders": ">"}, count=5)
        client.xack("orders", "billing", *producer.ids[:2])
    cluster.kill()
    cluster.start()

    producer.assert_stored_on(*cluster.nodes)
    for node in cluster.nodes:
        pending = node.connect_redis().xpending_range("orders", "billing", "-", "+", 10)
        assert [(row["message_id"], row["consumer"]) for row in pending] == [
            (entry_id, b"ann") for entry_id in producer.ids[2:5]
        ]
    [(_, [(next_id, _)])] = (
        cluster.nodes[2].connect_redis().xreadgroup("billing", "bo", {"orders": ">"}, 1)
    )
    assert next_id == producer.ids[5]


def test_rolling_restart_causes_no_error_on_other_nodes(cluster):
    leader = cluster.get_leader()
    for node in [leader, *cluster.get_followers()]:
        other_node = next(other for other in cluster.nodes if other is not node)
        with BackgroundProducer(other_node, f"rolling-{node.id}") as producer:
            assert node.stop() == 0
            if node is leader:
                # It transferred leadership, so no node waited for an election timeout.
                assert "leader" in [
                    other.get_raft_info()["raft_role"] for other in cluster.get_live_nodes()
                ]
            node.start(wait=True)
        producer.assert_stored_on(node)
    assert_success(cluster.run_cli("digest"))


def test_follower_needs_no_snapshot_after_short_outage(cluster, tmp_path):
    leader, absent = cluster.get_leader(), cluster.get_followers()[0]
    absent.kill()
    log_offset = len(absent.read_log())
    leader.connect_redis().xadd("meanwhile", {"n": 1})
    assert_success(
        run_cli("backup", tmp_path / "forces-a-checkpoint", "--address", leader.grpc_address)
    )
    absent.start(wait=True)
    assert absent.connect_redis().xlen("meanwhile") == 1
    assert "snapshot" not in absent.read_log()[log_offset:]


def test_quorum_loss_errors_report_whether_command_ran(cluster):
    survivor, followers = cluster.get_leader(), cluster.get_followers()

    def get_error(*command):
        with pytest.raises(redis.ResponseError) as raised:
            survivor.connect_redis().execute_command(*command)
        return str(raised.value)

    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(survivor.connect_redis().xread, {"later": "$"}, block=25_000)
        wait_until_blocked(survivor)
        for follower in followers:
            follower.pause()
        early = pool.submit(get_error, "XADD", "early", "*", "n", 1)
        wait_until(lambda: survivor.get_http_status("/readyz") == 503)
        late = pool.submit(get_error, "XADD", "late", "*", "n", 1)

        assert survivor.connect_redis().ping()
        assert survivor.get_raft_info()["raft_leader_id"] == 0
        assert survivor.get_http_status("/healthz") == 200
        assert get_error("XLEN", "late").startswith("NOQUORUM")
        assert late.result().startswith("NOQUORUM")
        assert "not executed" in late.result()
        assert early.result().startswith(("UNCERTAIN", "NOQUORUM"))
        # An unavailable node closes its blocked connections, so that clients move to another.
        with pytest.raises(redis.ConnectionError):
            blocked.result()

        for follower in followers:
            follower.resume()
        cluster.wait_ready()
        blocked = pool.submit(survivor.connect_redis().xread, {"later": "$"}, block=25_000)
        wait_until_blocked(survivor)
        client = followers[0].connect_redis()
        entry_id = client.xadd("later", {"n": 1})
        assert blocked.result() == [[b"later", [(entry_id, {b"n": b"1"})]]]
    assert client.xlen("late") == 0
    assert client.xlen("early") <= early.result().startswith("UNCERTAIN")
