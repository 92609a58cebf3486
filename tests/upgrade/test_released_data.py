"""The current build opens the released build's data directories, unreplayed logs and backups."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.fixtures.password_hashes import mask_password_hashes
from tests.support.cluster import Cluster, run_cli
from tests.support.load import assert_success
from tests.support.sample_data import dump_state, populate_node
from tests.upgrade.mixed_cluster import restart_node, wait_for_cluster_version


@dataclass(frozen=True)
class ReleasedData:
    # Holds "killed" and "stopped", which are data directories, and the file "backup".
    directory: Path
    expected_replies: dict[str, str]


@pytest.fixture(scope="module")
def released_data(released, tmp_path_factory):
    directory = tmp_path_factory.mktemp("released-data")
    with Cluster(directory, size=1, start=False) as cluster:
        [node] = cluster.nodes
        restart_node(node, released.python)
        populate_node(node.connect_redis(db=0))
        # A backup forces a checkpoint, so only database 1 is left for the log to replay.
        backup_args = ["backup", directory / "backup", "--address", node.grpc_address]
        assert_success(released.run_cli(*backup_args))
        populate_node(node.connect_redis(db=1))
        expected_replies = dump_state(node)
        node.kill()
        shutil.copytree(node.data_directory, directory / "killed")
        node.start(wait=True)
        assert_success(released.run_cli(*backup_args))
        assert node.stop() == 0
        shutil.copytree(node.data_directory, directory / "stopped")
    return ReleasedData(directory, expected_replies)


def copy_stopped_directory(source_directory, node):
    shutil.copytree(source_directory / "stopped", node.data_directory)
    assert_success(run_cli("check", node.data_directory))


def copy_killed_directory(source_directory, node):
    shutil.copytree(source_directory / "killed", node.data_directory)


def recover_killed_directory(source_directory, node):
    copy_killed_directory(source_directory, node)
    assert_success(run_cli("recover", node.data_directory, "--yes"))


def restore_backup(source_directory, node):
    assert_success(run_cli("restore", source_directory / "backup", "--data", node.data_directory))


@pytest.mark.parametrize(
    "prepare_directory",
    [copy_stopped_directory, copy_killed_directory, recover_killed_directory, restore_backup],
)
def test_serve_opens_released_data_completely(released_data, tmp_path, prepare_directory):
    with Cluster(tmp_path, size=1, start=False) as cluster:
        [node] = cluster.nodes
        prepare_directory(released_data.directory, node)
        cluster.start()
        wait_for_cluster_version(cluster, 2)
        expected_replies = mask_password_hashes(released_data.expected_replies)
        assert mask_password_hashes(dump_state(node)) == expected_replies
        with node.connect_redis(username="app", password="fixture-password") as client:
            client.xadd("jobs:mail", {"to": "cy"})
            assert client.xlen("jobs:mail") == 2


def test_released_build_restores_backup_taken_at_version_1(released, released_data, tmp_path):
    with Cluster(tmp_path, size=1, start=False) as cluster:
        [node] = cluster.nodes
        copy_killed_directory(released_data.directory, node)
        restart_node(node, None, ["--max-cluster-version", 1])
        assert_success(cluster.run_cli("backup", tmp_path / "backup"))
        node.kill()
        node.wipe()
        assert_success(
            released.run_cli("restore", tmp_path / "backup", "--data", node.data_directory)
        )
        restart_node(node, released.python)
        assert dump_state(node) == released_data.expected_replies
