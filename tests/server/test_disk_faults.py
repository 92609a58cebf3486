"""Failed syncs, full disks and interrupted snapshots, on real nodes."""

import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import sync_faults
from tests.support.cluster import Cluster, wait_until
from tests.support.disk_space import is_out_of_space
from tests.support.load import BackgroundProducer, assert_success
from tidelog_node.limits import MIB

SMALL_LOG = ["--checkpoint-bytes=64KiB", "--log-keep-bytes=0"]


@pytest.fixture(scope="module")
def faulty_cluster(tmp_path_factory):
    if reason := sync_faults.get_unavailable_reason():
        pytest.skip(reason)
    with Cluster(tmp_path_factory.mktemp("sync-faults"), options=SMALL_LOG) as cluster:
        yield cluster


def list_files(node, prefix):
    """Return the node's files that start with `prefix`, including its next log segments."""
    paths = sorted(node.data_directory.glob(f"{prefix}*"))
    stem, _, number = paths[-1].name.rpartition("-")
    if stem == "log":
        paths += [
            node.data_directory / f"log-{int(number) + n:0{len(number)}}" for n in range(1, 20)
        ]
    return paths


def fill_stream(node, key, megabytes):
    rng = random.Random(key)
    with node.connect_redis() as client:
        return [client.xadd(key, {"body": rng.randbytes(MIB // 8)}) for _ in range(8 * megabytes)]


@pytest.mark.parametrize("file", ["log-0", "state/data.mdb"])
def test_sync_error_stops_only_that_node(faulty_cluster, file):
    faulty_cluster.start()
    faulty_node, healthy_node = faulty_cluster.get_leader(), faulty_cluster.get_followers()[0]
    with (
        BackgroundProducer(healthy_node, f"beside-{file}") as producer,
        sync_faults.inject_sync_error(faulty_node, list_files(faulty_node, file)),
    ):
        fill_stream(healthy_node, "ballast", 1)
        assert faulty_node.wait_exit() == 1
    last_line = faulty_node.read_log().splitlines()[-1]
    assert "Input/output error" in last_line
    assert str(faulty_node.data_directory / file) in last_line
    faulty_node.start(wait=True)
    producer.assert_stored_on(faulty_node)


def test_snapshot_transfer_survives_crashes_of_receiver(faulty_cluster):
    faulty_cluster.start()
    leader, lagging_node = faulty_cluster.get_leader(), faulty_cluster.get_followers()[0]
    lagging_node.kill()
    old_segments = set(leader.data_directory.glob("log-0*"))
    ids = fill_stream(leader, "bulk", 4)
    wait_until(lambda: not any(path.exists() for path in old_segments))
    term = leader.get_raft_info()["raft_term"]

    # Crash before the snapshot is synced, and then while it is being installed.
    for crash_point in ("state.incoming/data.mdb", "state/stamp"):
        sync_faults.start_with_kill_at_sync(lagging_node, lagging_node.data_directory / crash_point)
        assert lagging_node.wait_exit() == -signal.SIGKILL

    lagging_node.start(wait=True)
    assert lagging_node.read_log().count("receiving a snapshot") >= 2
    assert [entry_id for entry_id, _ in lagging_node.connect_redis().xrange("bulk")] == ids
    assert not (lagging_node.data_directory / "state.incoming").exists()
    assert leader.get_raft_info()["raft_term"] == term
    assert_success(faulty_cluster.run_cli("digest"))


def test_killed_shrink_keeps_the_data(faulty_cluster):
    faulty_cluster.start()
    node = faulty_cluster.get_followers()[0]
    ids = fill_stream(node, "kept", 1)
    node.stop()
    directory = node.data_directory
    for crash_point in ("state.incoming/data.mdb", "state/stamp"):
        code = sync_faults.run_cli_with_kill_at_sync(directory / crash_point, "shrink", directory)
        assert code == -signal.SIGKILL
    node.start(wait=True)
    assert [entry_id for entry_id, _ in node.connect_redis().xrange("kept")] == ids


def build_small_disk_launcher(directory):
    """Return a launcher that mounts a private 48 MiB tmpfs at `directory`, or None."""
    directory.mkdir()
    script = 'mount -t tmpfs -o size=48m tmpfs "$0" && exec "$@"'
    launcher = ["unshare", "--mount", "sh", "-c", script, str(directory)]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"]).returncode:
        return None
    return launcher


def test_xadd_is_rejected_on_all_nodes_while_disk_is_full(tmp_path):
    with Cluster(tmp_path, options=["--disk-reserve-bytes=16MiB"], start=False) as cluster:
        full_node = cluster.nodes[2]
        full_node.launcher = build_small_disk_launcher(full_node.data_directory) or []
        cluster.start()
        client = cluster.nodes[0].connect_redis()
        ids = [client.xadd("orders", {"n": n}) for n in range(10)]
        client.xgroup_create("orders", "billing", "0")
        client.xadd("scrap", {"n": 0})

        if full_node.launcher:
            inside = Path(f"/proc/{full_node.process.pid}/root{full_node.data_directory}")
            with (inside / "ballast").open("wb") as ballast:
                os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(inside).free - 4 * MIB)
        else:  # Without permission to mount, reserve more space than any disk has.
            full_node.stop()
            full_node.options = ["--disk-reserve-bytes=1000T"]
            full_node.start(wait=True)
        wait_until(lambda: is_out_of_space(client))

        assert all(is_out_of_space(node.connect_redis()) for node in cluster.nodes)
        full_node.wait_for_log("nearly full")
        [(_, entries)] = client.xreadgroup("billing", "ann", {"orders": ">"}, count=3)
        assert [entry_id for entry_id, _ in entries] == ids[:3]
        assert client.xack("orders", "billing", *ids[:3]) == 3
        assert client.xtrim("orders", maxlen=5, approximate=False) == 5
        assert client.xdel("orders", ids[-1]) == 1
        assert client.delete("scrap") == 1
        assert [entry_id for entry_id, _ in full_node.connect_redis().xrange("orders")] == ids[5:9]

        if full_node.launcher:
            (inside / "ballast").unlink()
        else:
            full_node.stop()
            full_node.options = []
            full_node.start(wait=True)
        wait_until(lambda: not is_out_of_space(client))
        assert_success(cluster.run_cli("digest"))
