"""A node that starts on an old copy of its data directory is refused."""

import shutil

from tests.support.cluster import run_cli, wait_until
from tests.support.load import assert_success


def create_old_copy(cluster, copy_directory):
    """Copy the second node's data directory, then commit entries while the third is stopped."""
    current, copied, lagging = cluster.nodes
    lagging.stop()
    copied.stop()
    shutil.copytree(copied.data_directory, copy_directory)
    copied.start(wait=True)
    for number in range(100):
        current.connect_redis().xadd("orders", {"number": number})


def test_old_copy_is_refused_and_can_be_replaced(cluster, tmp_path):
    current, copied, lagging = cluster.nodes
    current.connect_redis().set("before", "1")
    create_old_copy(cluster, tmp_path / "copy")
    cluster.kill()
    copied.wipe()
    shutil.copytree(tmp_path / "copy", copied.data_directory)

    current.start()
    wait_until(current.get_raft_info)
    copied.start()
    assert copied.wait_exit() == 3
    assert (
        "it is an old copy of this node's data directory, as node 1 has seen it"
        in copied.read_log()
    )
    # Any earlier, it and the old copy could elect a leader while `current` is stalled.
    lagging.start()
    cluster.wait_ready()
    assert lagging.connect_redis().xlen("orders") == 100

    copied.wipe()
    copied.start()
    assert_success(cluster.run_cli("members", "replace", copied.id))
    copied.wait_ready()
    assert copied.connect_redis().xlen("orders") == 100


def test_old_copy_stays_refused_when_no_peer_is_reachable(cluster, tmp_path):
    copied = cluster.nodes[0]
    copied.stop()
    shutil.copytree(copied.data_directory, tmp_path / "copy")
    copied.start(wait=True)
    copied.connect_redis().xadd("orders", {"item": "rope"})
    copied.kill()
    copied.wipe()
    shutil.copytree(tmp_path / "copy", copied.data_directory)
    copied.start()
    assert copied.wait_exit() == 3

    cluster.kill()
    copied.start()
    assert copied.wait_exit() == 3
    assert copied.read_log().count("it is an old copy") == 2


def test_old_copy_that_voted_stops_the_diverged_node_and_recover_keeps_its_writes(
    cluster, tmp_path
):
    current, copied, lagging = cluster.nodes
    assert_success(cluster.run_cli("transfer-leader", current.id))
    create_old_copy(cluster, tmp_path / "copy")
    # A backup forces a checkpoint, so the node knows after a restart that it applied them.
    assert_success(run_cli("backup", tmp_path / "backup", "--address", current.grpc_address))
    cluster.kill()
    copied.wipe()
    shutil.copytree(tmp_path / "copy", copied.data_directory)

    copied.start()
    lagging.start(wait=True)
    assert_success(cluster.run_cli("transfer-leader", lagging.id))
    assert lagging.connect_redis().xlen("orders") == 0
    for _ in range(2):
        current.start()
        assert current.wait_exit() == 3
    assert current.read_log().count("has diverged from the cluster") == 2

    cluster.kill()
    assert_success(run_cli("recover", current.data_directory, "--yes"))
    copied.wipe()
    lagging.wipe()
    cluster.start()
    assert lagging.connect_redis().xlen("orders") == 100
