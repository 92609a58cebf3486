"""A cluster of the released build is upgraded one node at a time, and stays available."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import tidelog
from tests.support.cluster import Cluster, run_cli, wait_until
from tests.support.load import BackgroundProducer, assert_failure, assert_success
from tests.upgrade.mixed_cluster import (
    assert_digests_match,
    call_admin,
    get_cluster_version,
    restart_node,
    run_workload,
    transfer_leadership,
    wait_for_cluster_version,
)

CHECKPOINT_BYTES = 256 * 1024
# Commands cross segment boundaries, and checkpoints are frequent.
SMALL_LIMITS = ["--segment-bytes", 256, "--checkpoint-bytes", CHECKPOINT_BYTES]
HOLD_VERSION_1 = ["--max-cluster-version", 1]


@contextmanager
def start_cluster(path, pythons, options=()):
    with Cluster(path, options=[*SMALL_LIMITS, *options], start=False) as cluster:
        for node, python in zip(cluster.nodes, pythons, strict=True):
            node.python = python
        cluster.start()
        yield cluster


@contextmanager
def append_with_failover(cluster):
    """Append through the Python client during the block. No call may fail or be lost."""
    stop_event = threading.Event()

    def append_entries(stream):
        ids = []
        while not stop_event.wait(0.02):
            ids.append(stream.append({"n": len(ids)}))
        return ids

    with (
        tidelog.connect(cluster.grpc_addresses, timeout=30) as client,
        ThreadPoolExecutor() as pool,
    ):
        stream = client.stream("failover-load")
        future = pool.submit(append_entries, stream)
        try:
            yield
        finally:
            stop_event.set()
        expected = [(entry_id, index) for index, entry_id in enumerate(future.result())]
        assert expected
        assert [(entry.id, int(entry["n"])) for entry in stream.range()] == expected


def check_each_leader(cluster, leaders, seed):
    for leader in leaders:
        transfer_leadership(cluster, leader)
        run_workload(cluster, 10 * seed + leader.id)
        assert_digests_match(cluster)


def test_rolling_upgrade_and_rollback_cause_no_client_error(released, tmp_path):
    with start_cluster(tmp_path, [released.python] * 3) as cluster, append_with_failover(cluster):
        first, second, third = cluster.nodes
        with BackgroundProducer(third, "before", depth=2) as released_producer:
            check_each_leader(cluster, [first], seed=1)
            restart_node(first, None)
            check_each_leader(cluster, [second, first], seed=2)
            restart_node(second, None)
            check_each_leader(cluster, [third, second], seed=3)
            assert get_cluster_version(second) == 1

            # The rollback replays log entries that the current build wrote.
            first.kill()
            restart_node(first, released.python)
            check_each_leader(cluster, [first], seed=4)
            restart_node(first, None)
        with BackgroundProducer(first, "after", depth=2) as upgraded_producer:
            transfer_leadership(cluster, third)
            restart_node(third, None)
            wait_for_cluster_version(cluster, 2)
            check_each_leader(cluster, [third], seed=5)
        released_producer.assert_stored_on(*cluster.nodes)
        upgraded_producer.assert_stored_on(*cluster.nodes)


def test_snapshots_transfer_between_builds_in_both_directions(released, tmp_path):
    # The third node keeps the cluster at version 1 while the first is being replaced.
    pythons = [released.python, None, released.python]
    with start_cluster(tmp_path, pythons, ["--log-keep-bytes", 0]) as cluster:
        old_node, new_node, _ = cluster.nodes
        for sender, receiver in [(old_node, new_node), (new_node, old_node)]:
            transfer_leadership(cluster, sender)
            receiver.kill()
            run_workload(cluster, seed=sender.id)
            sender.connect_redis().xadd("large", {"body": bytes(2 * CHECKPOINT_BYTES)})
            # A backup waits for a checkpoint, after which the sender compacts its log.
            assert_success(run_cli("backup", tmp_path / "backup", "--address", sender.grpc_address))
            receiver.wipe()
            call_admin(sender, "ReplaceMember", node_id=receiver.id)
            transfer_leadership(cluster, sender)  # The workload may have caused an election.
            log_offset = len(receiver.read_log())
            receiver.start(wait=True)
            wait_until_voter(sender, receiver)
            wait_until(lambda: "snapshot" in receiver.read_log()[log_offset:].lower())  # noqa: B023
            assert cluster.get_leader() is sender
            run_workload(cluster, seed=10 + sender.id, pipeline_count=2)
            assert_digests_match(cluster)


def wait_until_voter(leader, node):
    with tidelog.connect(leader.grpc_address) as client:
        wait_until(
            lambda: (
                {member.node_id: member.role for member in client.status().members}[node.id]
                == "follower"
            )
        )


def assert_version_stays_1(cluster):
    """Every upgraded node leads once, and so has the opportunity to raise the version."""
    for node in cluster.get_live_nodes():
        transfer_leadership(cluster, node)
        assert_digests_match(cluster)
        assert get_cluster_version(node) == 1


def test_cluster_version_rises_only_when_every_member_supports_it(released, tmp_path):
    with start_cluster(tmp_path, [released.python, None, None]) as cluster:
        node = cluster.nodes[0]
        assert node.stop() == 0
        assert_version_stays_1(cluster)
        restart_node(node, None, HOLD_VERSION_1)
        assert_version_stays_1(cluster)
        restart_node(node, released.python)
        assert_digests_match(cluster)
        restart_node(node, None)
        wait_for_cluster_version(cluster, 2)
        assert_digests_match(cluster)


def test_released_build_is_rejected_at_version_2(released, tmp_path):
    with Cluster(tmp_path) as cluster:
        wait_for_cluster_version(cluster, 2)
        leader, node = cluster.get_leader(), cluster.get_followers()[0]
        with BackgroundProducer(leader, "orders") as producer:
            backup_path = tmp_path / "backup"
            assert_success(cluster.run_cli("backup", backup_path))
            result = released.run_cli("restore", backup_path, "--data", tmp_path / "restored")
            assert "version 2" in assert_failure(result)

            node.kill()
            node.python = released.python
            node.start()
            assert node.wait_exit() == 1
            assert "version 2" in node.read_log().splitlines()[-1]
            restart_node(node, None)
            assert_digests_match(cluster)

            node.kill()
            node.wipe()
            call_admin(leader, "ReplaceMember", node_id=node.id)
            node.python = released.python
            log_offset = len(node.read_log())
            node.start()
            wait_until(lambda: "protocol 2" in node.read_log()[log_offset:])
            assert not node.is_ready()
            restart_node(node, None)
        producer.assert_stored_on(*cluster.nodes)
