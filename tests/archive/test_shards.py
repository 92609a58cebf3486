"""Restoring shards to the moments of a move, with their clocks in and out of agreement."""

import shutil
from types import SimpleNamespace

import pytest

from tests.archive.helpers import (
    build_options,
    edit_head,
    invoke_cli,
    query_directory,
    read_object,
    wait_until_archived,
)
from tests.support.cluster import wait_until
from tests.support.sharded_cluster import ShardedCluster
from tidelog_node.archive.objects import ArchiveHead
from tidelog_node.archive.timeline import ClockCorrection
from tidelog_node.keyspace.slots import get_slot
from tidelog_node.raft.codec import decode_message

KEYS = [f"key:{index}" for index in range(100)]


def find_head_paths(directory):
    """Return the path of each shard's head, by shard ID."""
    return {read_object(path, ArchiveHead).shard_id: path for path in directory.glob("*/heads/0*")}


def find_first_times_ms(directory, commands):
    """Return the time at which each of `commands` was first logged by any shard, or None."""
    entries = [
        entry
        for path in directory.glob("*/log/0*")
        for message in read_object(path, list[bytes])
        for entry in decode_message(message, 0, 0, 0).entries
    ]
    return {
        command: min(
            (entry.time_ms for entry in entries if command.encode() in entry.data), default=None
        )
        for command in commands
    }


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    path = tmp_path_factory.mktemp("shards")
    history = SimpleNamespace(directory=path / "archive")
    options = build_options(f"file://{history.directory}")
    with ShardedCluster(path, shard_count=1, size=1, options=options) as cluster:
        nodes = [*cluster.shards[1].nodes, *cluster.start_shard(2).nodes]
        client = nodes[0].connect_redis()
        for key in KEYS:
            client.set(key, key)
        for node in nodes:
            wait_until_archived(node)
        history.unmoved_ms = wait_until_archived(nodes[0])
        cluster.plan("add", 2)
        cluster.wait_until_balanced()
        # The source purges the slots in the background, after the maps show the move.
        wait_until(lambda: find_first_times_ms(history.directory, ["slotpurge"])["slotpurge"])
        for node in nodes:
            wait_until_archived(node)
    steps = ("slotimportbegin", "slotrelease", "slotadopt", "slotexportend", "slotpurge")
    history.times_ms = find_first_times_ms(history.directory, steps)
    return history


def count_owned_keys(data):
    """Assert that each key is served by exactly one restored shard. Return each shard's count."""
    commands = [f"GET {key}" for key in KEYS]
    replies = [query_directory(path.parent, *commands) for path in sorted(data.rglob("identity"))]
    for key, key_replies in zip(KEYS, zip(*replies, strict=True), strict=True):
        expected = [key] + [f"MOVED {get_slot(key.encode())}"] * (len(replies) - 1)
        assert sorted(key_replies) == sorted(expected)
    return [len(set(shard_replies) & set(KEYS)) for shard_replies in replies]


@pytest.mark.parametrize(
    ("first_step", "second_step", "has_moved"),
    [
        ("slotimportbegin", "slotimportbegin", False),
        ("slotrelease", "slotimportbegin", False),
        ("slotrelease", "slotadopt", True),
        ("slotpurge", "slotimportbegin", True),
        ("slotimportbegin", "slotadopt", True),
        (None, "slotadopt", False),
    ],
)
def test_each_slot_has_one_owner(history, tmp_path, first_step, second_step, has_moved):
    """At the restored moment, shard 1 has reached `first_step`, and shard 2 `second_step`."""
    directory = shutil.copytree(history.directory, tmp_path / "archive")
    times_ms = [history.times_ms.get(first_step, history.unmoved_ms), history.times_ms[second_step]]
    for shard_id, time_ms in enumerate(times_ms, 1):
        correction = ClockCorrection(1, time_ms - min(times_ms))
        edit_head(find_head_paths(directory)[shard_id], corrections=[correction])
    data = tmp_path / "data"
    invoke_cli("restore", f"file://{directory}", "--until", min(times_ms), "--data", data)
    assert (count_owned_keys(data)[0] < len(KEYS)) == has_moved


def test_missing_shard_is_reported(history, tmp_path):
    directory = shutil.copytree(history.directory, tmp_path / "archive")
    shutil.rmtree(find_head_paths(directory)[2].parents[1])
    for args in (("check",), ("restore", "--data", tmp_path / "data")):
        assert "shard 2 is not in" in invoke_cli(*args, f"file://{directory}", exit_code=1)


def test_latest_state_has_all_moves(history, tmp_path):
    invoke_cli("restore", f"file://{history.directory}", "--data", tmp_path)
    assert all(count_owned_keys(tmp_path))


def test_separately_restored_shards_finish_the_interrupted_plan(history, tmp_path):
    def restore_node(node):
        shard_id = node.cluster.options[node.cluster.options.index("--shard") + 1]
        options = ("--until", history.times_ms["slotrelease"], "--shard", shard_id)
        invoke_cli(
            "restore", f"file://{history.directory}", *options, "--data", node.data_directory
        )

    with ShardedCluster(tmp_path, shard_count=2, size=1, prepare_node=restore_node) as cluster:
        clients = [shard.nodes[0].connect_redis() for shard in cluster.shards.values()]
        wait_until(lambda: sum(len(client.keys()) for client in clients) == len(KEYS))
        keys = [client.keys() for client in clients]
        assert all(keys) and sorted(keys[0] + keys[1]) == sorted(key.encode() for key in KEYS)
