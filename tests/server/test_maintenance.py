"""Shrinking a data file while the cluster serves, and the scheduled comparison of replicas."""

import os

import pytest

from tests.frontends.http.http_client import MetricsScrape
from tests.support.cluster import Cluster, run_cli, wait_until
from tests.support.load import BackgroundProducer, assert_failure, assert_success
from tidelog_node.errors import StartError
from tidelog_node.server.offline import recover_directory, shrink_directory

MIB = 2**20


def read_state_bytes(node):
    return (node.data_directory / "state/data.mdb").stat().st_size


def read_reusable_bytes(node):
    return MetricsScrape(node, None).get_value("disk_reusable_bytes")


def test_data_file_is_shrunk_while_the_cluster_serves_and_digests_are_compared(tmp_path):
    options = ["--checkpoint-bytes", "1MiB", "--digest-interval", "1s"]
    with Cluster(tmp_path, options=options) as cluster:
        serving_node, node = cluster.nodes[:2]
        client = serving_node.connect_redis()
        for _ in range(24):
            client.xadd("large", {"data": os.urandom(MIB)})
        wait_until(lambda: read_state_bytes(node) > 20 * MIB)
        client.delete("large")
        wait_until(lambda: read_reusable_bytes(node) > 20 * MIB)
        assert "in use" in assert_failure(run_cli("shrink", node.data_directory))

        def shrink_node():
            node.stop()
            assert "now takes" in assert_success(run_cli("shrink", node.data_directory))
            size_bytes = read_state_bytes(node)
            node.start(wait=True)
            return size_bytes < 4 * MIB

        with BackgroundProducer(serving_node, "s") as producer:
            wait_until(shrink_node, timeout=90, interval=6)  # The interval of checkpoints is 5 s.
        producer.assert_stored_on(node)

        def count_comparisons():
            return sum(node.read_log().count("replica_count=3") for node in cluster.nodes)

        comparison_count = count_comparisons()
        wait_until(lambda: count_comparisons() > comparison_count + 1)
        assert not any("data differs" in node.read_log() for node in cluster.nodes)


@pytest.mark.parametrize("rewrite_directory", [shrink_directory, recover_directory])
def test_root_does_not_rewrite_another_users_directory(rewrite_directory, tmp_path, monkeypatch):
    (tmp_path / "identity").touch()
    if os.geteuid() == 0:
        os.chown(tmp_path / "identity", 1234, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    with pytest.raises(StartError, match="sudo -u"):
        rewrite_directory(tmp_path)
