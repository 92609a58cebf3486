"""Backups of a running cluster, restores from them, and recovery from a lost majority."""

import os
import random

import pytest

import tidelog
from tests.support.cluster import Cluster, run_cli
from tests.support.load import BackgroundProducer, assert_failure, assert_success
from tidelog.v1 import admin_pb2
from tidelog_node.frontends.grpc.admin import HANDLERS
from tidelog_node.limits import MIB
from tidelog_node.storage.backup_file import BackupReader
from tidelog_node.versions import MAX_CLUSTER_VERSION

# Larger than one gRPC message.
LARGE = random.Random(1).randbytes(5 * MIB)


@pytest.fixture(scope="module")
def source(module_cluster):
    return module_cluster


@pytest.fixture(scope="module")
def backup(source):
    """A backup taken under load, the producer, and its entry count when the backup started."""
    file = source.path / "orders.backup"
    client = source.nodes[0].connect_redis()
    client.xadd("large", {"body": LARGE})
    with BackgroundProducer(source.get_leader(), "orders") as producer:
        client.xgroup_create("orders", "billing", "0")
        client.xreadgroup("billing", "ann", {"orders": ">"}, count=3)
        min_entry_count = len(producer.ids)
        assert_success(run_cli("backup", file, "--address", source.get_followers()[0].grpc_address))
    return file, producer, min_entry_count


def test_restore_starts_new_cluster_from_backup(backup, tmp_path):
    file, producer, min_entry_count = backup
    assert file.stat().st_mode & 0o077 == 0
    with file.open("rb") as content:
        assert BackupReader(content, str(file)).version == MAX_CLUSTER_VERSION
    assert "is valid: a backup" in assert_success(run_cli("check", file))
    with Cluster(tmp_path, start=False) as cluster:
        restored_node = cluster.nodes[1]
        assert_success(run_cli("restore", file, "--data", restored_node.data_directory))
        assert "holds a node's data" in assert_failure(
            run_cli("restore", file, "--data", restored_node.data_directory)
        )
        cluster.start()
        assert_success(cluster.run_cli("digest"))
        restored_node.kill()

        client = cluster.nodes[0].connect_redis()
        ids = [entry_id for entry_id, _ in client.xrange("orders")]
        assert len(ids) >= min_entry_count
        assert ids == producer.ids[: len(ids)]
        assert client.xpending("orders", "billing")["pending"] == 3
        assert client.xrange("large")[0][1] == {b"body": LARGE}
        assert client.xadd("orders", {"n": "new"}) > ids[-1]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize("relative_path", [".", "cluster/node1"])
def test_restore_by_root_keeps_the_owner_of_the_directory(backup, tmp_path, relative_path):
    unrelated_path = tmp_path / "lost+found"
    unrelated_path.mkdir()
    os.chown(tmp_path, 1234, 5678)
    output = assert_success(run_cli("restore", backup[0], "--data", tmp_path / relative_path))
    owners = {path: (path.stat().st_uid, path.stat().st_gid) for path in tmp_path.rglob("*")}
    assert owners.pop(unrelated_path) == (0, 0)
    assert set(owners.values()) == {(1234, 5678)} and "chown" not in output


def test_restore_of_corrupt_backup_writes_nothing(backup, tmp_path):
    truncated = tmp_path / "truncated"
    truncated.write_bytes(backup[0].read_bytes()[:-1])
    for command in (["check", truncated], ["restore", truncated, "--data", tmp_path / "data"]):
        assert f"{truncated} is damaged: it is cut short" in assert_failure(run_cli(*command), 3)
    assert list((tmp_path / "data").iterdir()) == []


def test_backup_keeps_unrelated_file_and_previous_backup(source, backup, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("keep me")
    assert "is not a backup" in assert_failure(source.run_cli("backup", notes))
    assert "is not a Tidelog backup" in assert_failure(
        run_cli("restore", notes, "--data", tmp_path / "d")
    )
    assert notes.read_text() == "keep me"

    file, before = backup[0], backup[0].read_bytes()
    [stopped_node] = Cluster(tmp_path, size=1).nodes
    assert_failure(
        run_cli("backup", file, "--address", stopped_node.grpc_address, "--timeout", 0.2), 4
    )
    assert file.read_bytes() == before
    assert not list(file.parent.glob("*.partial"))


def test_admin_calls_require_permission(source):
    rules = ["on", ">secret", "allkeys", "+@all", "-@admin", "+replica-digest"]
    source.nodes[0].connect_redis().execute_command("ACL", "SETUSER", "auditor", *rules)
    with tidelog.connect(source.grpc_addresses, user="auditor", password="secret") as client:

        def call(name):
            request, response = (
                getattr(admin_pb2, name + kind) for kind in ("Request", "Response")
            )
            return client.call(f"Admin/{name}", request(), response)

        assert len(call("Digest").digests) == 3
        for name in HANDLERS.keys() - {"Digest"}:
            with pytest.raises(tidelog.AccessError, match="NOPERM"):
                call(name)


def test_recover_bootstraps_new_cluster_that_rejects_old_members(cluster):
    survivor, (lost, returning) = cluster.get_leader(), cluster.get_followers()
    with BackgroundProducer(survivor, "orders") as producer:
        lost.kill()  # Otherwise the followers can commit an entry that `survivor` has not written.
    cluster.kill()

    declined = run_cli("recover", survivor.data_directory, input="n\n")
    assert declined.returncode == 1
    assert "are lost" in declined.stdout
    assert f"node {survivor.id} of cluster" in assert_success(
        run_cli("check", survivor.data_directory)
    )

    assert_success(run_cli("recover", survivor.data_directory, "--yes"))
    lost.wipe()
    for node in cluster.nodes:
        node.start()
    assert returning.wait_exit() == 1
    assert "belongs to another cluster" in returning.read_log().splitlines()[-1]

    returning.wipe()
    cluster.start()
    producer.assert_stored_on(*cluster.nodes)
    assert_success(cluster.run_cli("digest"))
