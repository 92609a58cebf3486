"""Corrupt files are detected and reported by name, never served, and repaired from the peers."""

import asyncio
import random
import shutil
from contextlib import closing
from urllib.request import urlopen

import pytest
import redis

from tests.support.cluster import Cluster, run_cli, wait_until
from tests.support.load import BackgroundProducer, assert_failure, assert_success
from tidelog_node.errors import CorruptionError
from tidelog_node.frontends.node import Node
from tidelog_node.keyspace.events import EventBus
from tidelog_node.server.offline import check_directory
from tidelog_node.settings import Settings
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.state_machine.machine import CommandStateMachine
from tidelog_node.storage.store import Store
from tidelog_node.versions import MAX_CLUSTER_VERSION
from tidelog_node.wal.records import encode_envelope

# Random, so that compression leaves them as they are and they can be offsets in the files.
CHECKPOINTED, LOGGED = (random.Random(seed).randbytes(6000) for seed in (1, 2))
SEGMENT = "the log segment"
FILES = ["identity", "log-manifest", "log-synced", SEGMENT, "state/stamp", "state/data.mdb"]


def find_checked_offset(content):
    """Return the offset of a checksummed byte: in one of the entries, or else in the middle."""
    offsets = [content.rfind(value[3000:3032]) for value in (LOGGED, CHECKPOINTED)]
    return next((offset for offset in offsets if offset >= 0), len(content) // 2)


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[find_checked_offset(content)] ^= 0x10
    path.write_bytes(content)


def truncate_file(path):
    content = path.read_bytes()
    path.write_bytes(content[: find_checked_offset(content)])


def empty_file(path):
    path.write_bytes(b"")


def zero_file(path):
    path.write_bytes(bytes(path.stat().st_size))


def remove_file(path):
    path.unlink()


def find_file(directory, name):
    if name != SEGMENT:
        return directory / name
    [segment] = [path for path in directory.glob("log-0*") if LOGGED in path.read_bytes()]
    return segment


def write_unlogged_command(directory, *command):
    with closing(Store.open(directory / "state")) as store:
        machine = CommandStateMachine(store, EventBus(), 4096)
        machine.begin_entry(store.applied_index, machine.state.execution.now_ms, False)
        machine.execute(parse_request(0, list(command)), False)
        machine.begin_checkpoint(store.cluster_state).write()


@pytest.fixture(scope="module")
def valid_directory(tmp_path_factory):
    """A stopped node's directory, with one entry in its checkpoint and a later one in its log."""
    path = tmp_path_factory.mktemp("intact")
    with Cluster(path, size=1, options=["--disk-reserve-bytes=1MiB"]) as cluster:
        [node] = cluster.nodes
        node.connect_redis().xadd("orders", {"body": CHECKPOINTED})
        assert_success(cluster.run_cli("backup", path / "forces-a-checkpoint"))
        node.connect_redis().xadd("orders", {"body": LOGGED})
        assert "in use" in assert_failure(run_cli("check", node.data_directory))
        assert node.stop() == 0
    return node.data_directory


@pytest.fixture
def directory(valid_directory, tmp_path):
    return shutil.copytree(valid_directory, tmp_path / "copy")


def test_corruption_cases_cover_every_data_file(directory):
    present = {path for path in directory.rglob("*") if path.is_file()}
    dataless_paths = {
        *directory.glob("log-reserve*"),
        directory / "peer-progress",
        directory / "state/lock.mdb",
        *directory.glob("log-0*"),
    }
    assert present - dataless_paths == {directory / name for name in FILES if name != SEGMENT}
    assert "is valid: node 1 of cluster" in assert_success(run_cli("check", directory))


@pytest.mark.parametrize("corrupt", [flip_bit, truncate_file, empty_file, zero_file, remove_file])
@pytest.mark.parametrize("name", FILES)
def test_corruption_is_reported_by_check_and_start(directory, name, corrupt):
    path = find_file(directory, name)
    corrupt(path)
    with pytest.raises(CorruptionError) as check_error:
        check_directory(directory)
    with pytest.raises(CorruptionError) as start_error:
        asyncio.run(Node.start(Settings(directory)))
    assert check_error.value.path == start_error.value.path == str(path)


def test_start_rejects_unknown_format_version(directory):
    (directory / "identity").write_bytes(
        encode_envelope(b"from a later build", version=MAX_CLUSTER_VERSION + 1)
    )
    [node] = Cluster(directory.parent, size=1).nodes
    [line] = assert_failure(run_cli(*node.build_arguments(), "--data", directory)).splitlines()
    assert f"{directory / 'identity'} has format version {MAX_CLUSTER_VERSION + 1}" in line


def test_corruption_under_running_node_is_not_served(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        [node] = cluster.nodes
        node.connect_redis().xadd("orders", {"body": CHECKPOINTED})
        assert_success(cluster.run_cli("backup", tmp_path / "intact"))
        node.kill()
        node.start(wait=True)
        with (node.data_directory / "state/data.mdb").open("r+b") as file:
            file.seek(find_checked_offset(file.read()))
            file.write(b"rot")
        with pytest.raises(redis.ConnectionError):
            node.connect_redis().xrange("orders")
        assert node.wait_exit() == 3
        assert f"{node.data_directory / 'state/data.mdb'} is damaged" in node.read_log()
        assert "tidelog restore" in node.read_log()


def test_corruption_stops_node_and_logged_steps_repair_it(cluster):
    faulty_node, healthy_node = cluster.get_leader(), cluster.get_followers()[0]
    faulty_node.connect_redis().xadd("marked", {"body": LOGGED})
    with BackgroundProducer(healthy_node, "orders") as producer:
        producer.wait_for_progress()
        faulty_node.kill()
        segment = find_file(faulty_node.data_directory, SEGMENT)
        flip_bit(segment)
        assert f"{segment} is damaged" in assert_failure(
            run_cli("check", faulty_node.data_directory), 3
        )

        [line] = assert_failure(run_cli(*faulty_node.build_arguments()), 3).splitlines()
        assert f"{segment} is damaged" in line
        assert f"move {faulty_node.data_directory} away, start this node again" in line
        assert f"`tidelog members replace {faulty_node.id}`" in line

        faulty_node.wipe()
        faulty_node.start()
        assert_success(cluster.run_cli("members", "replace", faulty_node.id))
    producer.assert_stored_on(faulty_node)
    assert faulty_node.connect_redis().xrange("marked")[0][1] == {b"body": LOGGED}
    assert_success(cluster.run_cli("digest"))

    # Only the digests detect a replica that has diverged with valid checksums.
    # Without a checkpoint, the restart would replay the previous digest on the diverged state.
    backup_path = cluster.path / "forces-a-checkpoint"
    assert_success(run_cli("backup", backup_path, "--address", faulty_node.grpc_address))
    faulty_node.stop()
    write_unlogged_command(faulty_node.data_directory, b"SET", b"stray", b"value")
    faulty_node.start(wait=True)
    assert "data differs" not in faulty_node.read_log()
    assert "the replicas differ" in assert_failure(cluster.run_cli("digest"), 3)
    other_ids = ",".join(str(node.id) for node in cluster.nodes if node is not faulty_node)
    wait_until(lambda: f"in the minority node_ids={other_ids}" in faulty_node.read_log())
    with urlopen(f"http://{faulty_node.host}:{faulty_node.http_port}/metrics") as response:
        assert b"tidelog_differing_replicas 2.0" in response.read()

    faulty_node.stop()
    assert f"no response from node {faulty_node.id}" in assert_failure(cluster.run_cli("digest"), 4)
