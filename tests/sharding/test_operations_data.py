"""Backup, restore and import, while slots move."""

import io
import itertools
import random
from contextlib import closing, contextmanager

import pytest
import redis

import tidelog
from tests.migration.harness import ImportHarness, start_source_server
from tests.support.cluster import HOST, run_cli, wait_until
from tests.support.load import assert_failure, assert_success
from tests.support.local_cluster import find_free_port_range, run_up
from tests.support.sharded_cluster import ShardedCluster
from tidelog.v1.admin_pb2 import BackupRequest, BackupResponse
from tidelog_node.cli.backup_download import download_backup
from tidelog_node.cli.local_layout import LocalLayout, resolve_layout
from tidelog_node.migration.results import ImportOutcome
from tidelog_node.sharding.records import ShardState, decode_record
from tidelog_node.storage.backup_file import BackupReader, merge_backups

# Large enough that a move takes several batches.
VALUES = {f"key:{index}": random.Random(index).randbytes(50_000) for index in range(200)}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ShardedCluster(tmp_path_factory.mktemp("shards"), 2, size=1) as cluster:
        with connect_cluster(cluster.shards[1].nodes[0].resp_port) as client:
            client.mset_nonatomic(VALUES)
        yield cluster


def connect_cluster(port):
    return redis.RedisCluster(HOST, port)


@contextmanager
def add_third_shard(cluster):
    """Start to move slots to a new shard 3. On exit, finish that, and remove the shard again."""
    third = cluster.start_shard(3)
    cluster.plan("add", 3)
    yield
    cluster.wait_until_balanced()
    cluster.plan("remove", 3)
    cluster.wait_until_balanced()
    third.kill()
    third.nodes[0].wipe()
    del cluster.shards[3]


def download_during_move(cluster):
    """Return a backup in which a shard has imported a part of a move, or None if none had."""
    with tidelog.connect(cluster.shards[1].grpc_addresses) as client, add_third_shard(cluster):
        while client.status().is_moving:
            download_backup(client, buffer := io.BytesIO())
            imports = [state.slot_import for state in read_shard_states(buffer.getvalue())]
            if any(slot_import and slot_import.batch_count for slot_import in imports):
                return buffer.getvalue()
    return None


def download_shard(client, shard_id):
    responses = client.call_stream(
        "Admin/Backup", BackupRequest(), BackupResponse, shard_id=shard_id
    )
    return b"".join(response.data for response in responses)


def read_shard_states(backup):
    shards = BackupReader(io.BytesIO(backup), "backup").description.shards
    return [decode_record(shard.shard_record, ShardState) for shard in shards]


def assert_has_values(port):
    with connect_cluster(port) as client:
        assert client.mget_nonatomic(list(VALUES)) == list(VALUES.values())
        # No shard keeps a second copy.
        wait_until(lambda: client.dbsize(target_nodes=client.PRIMARIES) == len(VALUES))


def test_restored_shards_form_new_cluster_beside_old_one(cluster, tmp_path):
    file = tmp_path / "cluster.backup"
    output = assert_success(cluster.shards[2].run_cli("backup", file))
    assert "with shards 1, 2" in output
    assert "captured at different moments" in output
    assert "with shards 1, 2" in assert_success(run_cli("check", file))

    message = assert_failure(run_cli("restore", file, "--shard", 3, "--data", tmp_path / "data"))
    assert "which has shards 1, 2" in message
    path = tmp_path / "restored"
    for shard_id in (1, 2):
        directory = path / f"shard{shard_id}" / "node1"
        assert_success(run_cli("restore", file, "--shard", shard_id, "--data", directory))
    with ShardedCluster(path, 2, size=2) as restored:
        port = restored.shards[2].nodes[1].resp_port
        assert_has_values(port)
        assert_success(restored.shards[1].run_cli("digest"))
        statuses = []
        for shard in (cluster.shards[1], restored.shards[1]):
            with tidelog.connect(shard.grpc_addresses) as client:
                statuses.append(client.status())
        assert statuses[0].sharded_cluster_id != statuses[1].sharded_cluster_id
        for status, owner in zip(statuses, (cluster, restored), strict=True):
            assert {node.peer_address for node in status.shards[1].nodes} == {
                node.peer_address for node in owner.shards[2].nodes
            }


def test_restore_discards_unfinished_move_and_finishes_plan(cluster, tmp_path):
    (tmp_path / "file").write_bytes(wait_until(lambda: download_during_move(cluster), timeout=120))
    data, port = tmp_path / "data", find_free_port_range()
    assert "tidelog up" in assert_success(run_cli("restore", tmp_path / "file", "--data", data))
    assert resolve_layout(data, None, None, port) == LocalLayout(data, [1, 2, 3], 3, port - 6379)
    with run_up(data, port, "--nodes", 1), tidelog.connect(f"{HOST}:{port + 1000}") as client:
        wait_until(lambda: sorted(s.slot_count for s in client.shards()) == [5461, 5461, 5462])
        assert_has_values(port)


def test_recovered_shard_rejoins_cluster(cluster):
    [node] = cluster.shards[2].nodes
    node.kill()
    assert_success(run_cli("recover", node.data_directory, "--yes"))
    node.start(wait=True)
    with add_third_shard(cluster):
        cluster.wait_until_balanced()
        assert_has_values(node.resp_port)


def test_check_and_restore_reject_snapshots_that_a_move_separates(cluster, tmp_path):
    with tidelog.connect(cluster.shards[1].grpc_addresses) as client:
        before = [download_shard(client, shard_id) for shard_id in (1, 2)]
        with add_third_shard(cluster):
            cluster.wait_until_balanced()
            after = [download_shard(client, shard_id) for shard_id in (1, 2, 3)]

    file = tmp_path / "file"
    for snapshots, expected in [
        ([before[0], after[1]], "is in 0 snapshots"),
        ([after[0], before[1], after[2]], "is in 2 snapshots"),
        ([before[0], *after[1:]], "shard 3 is not in shard 1's map"),
        (after[:2], "it lacks shard 3"),
    ]:
        readers = [BackupReader(io.BytesIO(data), "snapshot") for data in snapshots]
        file.write_bytes(b"".join(merge_backups(readers, "cluster")))
        assert expected in assert_failure(run_cli("check", file))
    file.write_bytes(after[1])
    assert "it lacks shard 1" in assert_failure(run_cli("restore", file, "--data", tmp_path / "d"))
    assert not (tmp_path / "d").exists()


def test_import_writes_each_key_to_its_owner_while_slots_move(cluster, tmp_path):
    port = cluster.shards[2].nodes[0].resp_port
    with (
        start_source_server(tmp_path, "redis-server") as server,
        closing(ImportHarness(server.port, port)) as harness,
        connect_cluster(port) as target,
    ):
        target.flushall()
        source = server.connect_redis()
        for index in range(60):
            harness.write(
                *(f"XADD stream:{index} {n}-1 n {n}" for n in range(1, 4)),
                f"XGROUP CREATE stream:{index} g 0",
                f"XREADGROUP GROUP g c COUNT 2 STREAMS stream:{index} >",
                f"HSET hash:{index} a 1 b 2",
            )
        report_counter, added_shards = itertools.count(1), []

        def move_between_pages(completed_count):
            """All workers wait for this, in the middle of their keys."""
            if next(report_counter) == 30:
                added_shards.append(cluster.start_shard(4))
                cluster.plan("add", 4)
                cluster.wait_until_balanced()

        harness.type_names = ["stream", "hash"]
        results = harness.run_import(on_progress=move_between_pages)
        assert [result.outcome for result in results.values()] == [ImportOutcome.IDENTICAL] * 120
        assert added_shards[0].nodes[0].connect_redis().dbsize() > 0
        for index in range(60):
            assert target.xrange(f"stream:{index}") == source.xrange(f"stream:{index}")
            assert target.xpending(f"stream:{index}", "g")["pending"] == 2
            assert target.hgetall(f"hash:{index}") == {b"a": b"1", b"b": b"2"}

        source.delete(*(f"hash:{index}" for index in range(20)))
        server.connect_redis(db=1).xadd("other", {"n": 1})
        result = harness.run_import_cli("--type", "all", "--prune")
        assert "other (db 1): a sharded Tidelog has only db 0" in assert_failure(result)
        assert "100 keys verified as identical" in result.stdout
        assert "20 keys no longer in the source, and deleted" in result.stdout
