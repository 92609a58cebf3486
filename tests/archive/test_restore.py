"""Restoring and checking a file:// archive, intact and damaged. One node writes it."""

import os
import shutil
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from tests.archive.helpers import (
    build_options,
    edit_head,
    invoke_cli,
    mark_time,
    query_directory,
    read_metric,
    wait_until_archived,
)
from tests.support.cluster import Cluster, run_cli, wait_until
from tidelog_node.cluster.data_directory import read_identity
from tidelog_node.wal.disk import LocalDisk


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A node at cluster version 1, whose volume for the archive is absent at first."""
    path = tmp_path_factory.mktemp("history")
    history = SimpleNamespace(directory=path / "volume/archive", times_ms=[])
    options = build_options(f"file://{history.directory}", "--max-cluster-version", 1)
    with Cluster(path / "cluster", size=1, options=options) as cluster:
        [node] = cluster.nodes
        client = node.connect_redis()
        client.set("count", 0)
        wait_until(lambda: read_metric(node, "errors_total"))
        node.wait_for_log("archiving failed")
        history.outage_log = node.read_log()
        history.directory.parent.mkdir()
        history.times_ms.append(wait_until_archived(node))
        for count in (1, 2):
            client.set("count", count)
            history.times_ms.append(wait_until_archived(node))
        _, expiry_ms = client.pipeline().set("lease", "held", px=300).pexpiretime("lease").execute()
        history.lease_ms = expiry_ms - 150
        wait_until(lambda: client.dbsize() == 1)
        # A read that finds the timer due logs an entry too. A write commits after any such entry.
        client.set("count", 2)
        commit_index = node.get_raft_info()["raft_commit_index"]
        time.sleep(0.1)
        history.idle_ms = wait_until_archived(node)
        assert node.get_raft_info()["raft_commit_index"] == commit_index
        history.backup = cluster.run_cli("backup", "-", text=False)
        client.set("count", "last")
        assert node.stop() == 0
    history.data_directory = node.data_directory
    return history


@pytest.fixture
def archive(history, tmp_path):
    """A copy of the archive. `restore` writes to `data`."""
    directory = shutil.copytree(history.directory, tmp_path / "archive")
    [group] = directory.iterdir()
    archive = SimpleNamespace(url=f"file://{directory}", group=group, data=tmp_path / "data")
    archive.restore = lambda *args, **options: invoke_cli(
        "restore", archive.url, "--data", archive.data, *args, **options
    )
    return archive


def test_absent_store_is_logged(history):
    assert "archiving failed" in history.outage_log
    assert "No such file or directory" in history.outage_log


@pytest.mark.parametrize("count", range(3))
def test_until_selects_the_state_of_that_moment(history, archive, count):
    until = datetime.fromtimestamp(history.times_ms[count] / 1000, UTC).isoformat()
    archive.restore("--until", until)
    assert query_directory(archive.data, "GET count") == [str(count)]
    assert read_identity(LocalDisk(archive.data)).cluster_version == 1


def test_latest_includes_the_last_write_before_a_clean_stop(archive):
    assert "The archive ends there" in archive.restore()
    assert query_directory(archive.data, "GET count") == ["last"]
    assert "holds a node's data already" in archive.restore(exit_code=1)


def test_key_that_expired_later_is_restored(history, archive):
    archive.restore("--until", history.lease_ms)
    assert query_directory(archive.data, "GET lease") == ["held"]


def test_idle_time_is_restorable_and_time_outside_the_archive_is_not(history, archive):
    assert "after the end of the archive" in archive.restore("--until", mark_time(), exit_code=1)
    early_ms = history.times_ms[0] - 3_600_000
    assert "before the first snapshot" in archive.restore("--until", early_ms, exit_code=1)
    archive.restore("--until", history.idle_ms)
    assert query_directory(archive.data, "MGET count lease") == [["2", None]]


def test_objects_are_private(history):
    paths = [history.directory, *history.directory.rglob("*")]
    assert {path.stat().st_mode & 0o077 for path in paths} == {0}


def flip_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path: os.truncate(path, 0),
    "modified": flip_byte,
    "deleted": lambda path: path.unlink(),
    "replaced": lambda path: shutil.copy(min(path.parent.with_name("log").iterdir()), path),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("directory", "index"), [("log", 1), ("log", -1), ("parts", 0)])
def test_damaged_object_fails_check_and_restore(archive, directory, index, damage):
    DAMAGES[damage](sorted((archive.group / directory).iterdir())[index])
    assert "is damaged" in invoke_cli("check", archive.url, exit_code=3)
    assert "is damaged" in archive.restore(exit_code=3)
    assert list(archive.data.iterdir()) == []


@pytest.mark.parametrize("damage", ["modified", "deleted"])
def test_damaged_head_allows_only_an_explicit_time(history, archive, damage):
    DAMAGES[damage](max((archive.group / "heads").iterdir()))
    invoke_cli("check", archive.url, exit_code=3)
    assert "the end of the archive is unknown" in archive.restore(exit_code=1)
    assert "Warning" in archive.restore("--until", history.times_ms[1])
    assert query_directory(archive.data, "GET count") == ["1"]


def test_restored_cluster_archives_beside_the_original(history, archive, tmp_path):
    with Cluster(tmp_path, size=1, options=build_options(archive.url), start=False) as cluster:
        [node] = cluster.nodes
        node.data_directory = archive.data
        archive.restore("--until", history.lease_ms)
        cluster.start()
        assert node.connect_redis().get("lease") is None  # Its time has passed meanwhile.
        node.connect_redis().set("count", "new")
        new_ms = wait_until_archived(node)
    archive.data = tmp_path / "unused"
    assert "select one with --cluster" in archive.restore(exit_code=1)
    selections = {
        "last": ("--cluster", archive.group.name),
        "1": ("--until", history.times_ms[1]),
        "new": ("--until", new_ms),
    }
    for expected, args in selections.items():
        archive.data = tmp_path / expected
        archive.restore(*args)
        assert query_directory(archive.data, "GET count") == [expected]


def test_copy_of_a_data_directory_does_not_write_to_the_archive(history, archive, tmp_path):
    with Cluster(tmp_path, size=1, options=build_options(archive.url), start=False) as cluster:
        [node] = cluster.nodes
        shutil.copytree(history.data_directory, node.data_directory)
        cluster.start()
        node.connect_redis().set("count", "original")
        wait_until_archived(node)
        node.kill()
        node.wipe()
        shutil.copytree(history.data_directory, node.data_directory)
        cluster.start()
        node.connect_redis().set("count", "copy")
        wait_until(lambda: "another cluster with the same ID" in node.read_log())
    archive.restore()
    assert query_directory(archive.data, "GET count") == ["original"]


def test_head_from_a_clock_that_was_ahead_does_not_extend_the_archive(history, archive, tmp_path):
    future_ms = mark_time() + 3_600_000
    edit_head(max((archive.group / "heads").iterdir()), log_ms=future_ms)
    with Cluster(tmp_path, size=1, options=build_options(archive.url), start=False) as cluster:
        shutil.copytree(history.data_directory, cluster.nodes[0].data_directory)
        cluster.start()
        wait_until_archived(cluster.nodes[0])
    assert "after the end" in archive.restore("--until", future_ms - 1, exit_code=1)


def test_backup_and_restore_use_pipes(history, tmp_path):
    assert (history.backup.returncode, history.backup.stderr) == (0, b"")
    data = history.backup.stdout
    assert b"standard input is valid" in run_cli("check", "-", input=data, text=False).stdout
    restore = ("restore", "-", "--data", tmp_path)
    result = run_cli(*restore, input=data[:-1], text=False)
    assert result.returncode == 3 and b"standard input is damaged" in result.stderr
    assert run_cli(*restore, input=data, text=False).returncode == 0
    assert query_directory(tmp_path, "GET count") == ["2"]
