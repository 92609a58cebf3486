"""The operator's commands and metrics, on shards of one node each."""

import json
import re
import signal
import subprocess

import pytest
import redis

import tidelog
from tests.frontends.http.http_client import MetricsScrape, fetch_json, send_request
from tests.support.cluster import TIDELOG_COMMAND, build_environment, run_cli, wait_until
from tests.support.load import assert_failure, assert_success
from tests.support.sharded_cluster import ShardedCluster
from tidelog.v1.admin_pb2 import PlanSlotsRequest, PlanSlotsResponse

KEYS = {f"orders:{index}" for index in range(40)}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Each test leaves shards 1 and 2 with half of the slots each."""
    with ShardedCluster(tmp_path_factory.mktemp("shards"), 2, size=1) as cluster:
        node = get_node(cluster, 1)
        with redis.RedisCluster(node.host, node.resp_port) as client:
            for key in KEYS:
                client.xadd(key, {"item": "rope"})
        yield cluster


def get_node(cluster, shard_id):
    return cluster.shards[shard_id].nodes[0]


def parse_slot_counts(output):
    rows = re.findall(r"^ +(\d+) +(?:active|standby|draining) +([\d,]+) ", output, re.MULTILINE)
    return {int(shard_id): int(count.replace(",", "")) for shard_id, count in rows}


def read_json(result):
    return [json.loads(line) for line in assert_success(result).splitlines()]


def list_dashboard_streams(node):
    return {stream["name"]: stream for stream in fetch_json(node, "keys", None)["keys"]}


def test_add_and_remove_move_slots_from_any_address(cluster):
    first, second = cluster.shards[1], cluster.shards[2]
    listed_before = list_dashboard_streams(first.nodes[0])
    third = cluster.start_shard(3, wait=False)
    slot_counts = parse_slot_counts(assert_success(second.run_cli("shards", "add", 3)))
    assert sorted(slot_counts.values()) == [5461, 5461, 5462]

    listings = [list_dashboard_streams(get_node(cluster, shard_id)) for shard_id in (1, 2, 3)]
    assert sorted(name for listing in listings for name in listing) == sorted(KEYS)
    moved_stream = listed_before[min(listed_before.keys() - listings[0].keys())]
    assert (
        send_request(first.nodes[0], f"/api/entries?stream={moved_stream['number']}").status == 404
    )

    output = assert_success(third.run_cli("shards", "remove", 3))
    assert parse_slot_counts(output) == {1: 8192, 2: 8192}
    assert "Removed shard 3. Stop its nodes" in output
    third.kill()
    assert sum(get_node(cluster, shard_id).connect_redis().dbsize() for shard_id in (1, 2)) == 40


def test_stuck_move_is_reported_and_continues_after_ctrl_c(cluster):
    first, fourth = cluster.shards[1], cluster.start_shard(4)

    def get_slot_counts():
        return parse_slot_counts(assert_success(first.run_cli("shards", "list")))

    wait_until(lambda: get_slot_counts() == {1: 8192, 2: 8192, 4: 0})
    fourth.kill()
    command = [*TIDELOG_COMMAND, "shards", "rebalance", "--address", first.grpc_addresses]
    with subprocess.Popen(
        command, env=build_environment(), stderr=subprocess.PIPE, text=True
    ) as watcher:
        try:
            assert "Shard 4 is stuck: it has no quorum" in watcher.stderr.readline()
        finally:
            watcher.send_signal(signal.SIGINT)
        assert "The slots keep moving" in watcher.stderr.read()
        assert watcher.wait() == 130

    wait_until(lambda: MetricsScrape(first.nodes[0], None).get_value("shard_move_stuck", shard="1"))
    scrape = MetricsScrape(first.nodes[0], None)
    assert scrape.get_value("shard_slots_to_move", shard="2") in (2730, 2731)
    assert scrape.get_value("shard_up", shard="4") == 0
    assert re.search(
        "Shard 1 is stuck: .*shard 4 is unreachable",
        assert_success(first.run_cli("shards", "list")),
    )

    for action, state in [("remove", "draining"), ("add", "active")]:
        output = assert_success(first.run_cli("shards", action, 4, "--no-wait"))
        assert re.search(f" 4 +{state} ", output)

    fourth.start()
    wait_until(lambda: get_slot_counts()[4] == 5461)
    assert_success(first.run_cli("shards", "remove", 4, "--no-wait"))
    wait_until(lambda: get_slot_counts() == {1: 8192, 2: 8192})
    fourth.kill()


def test_shards_commands_reject_invalid_plans(cluster):
    shard = cluster.shards[2]
    message = assert_failure(shard.run_cli("shards", "add", 9, "--timeout", 3), 7)
    assert "--shard 9 and --join" in message
    assert "it must stay" in assert_failure(shard.run_cli("shards", "remove", 1))
    with tidelog.connect(shard.grpc_addresses) as client:
        for fields in ({}, {"action": "ACTION_REMOVE"}, {"action": 3, "shard_ids": [2]}):
            with pytest.raises(tidelog.CommandError, match=r"ERR (unknown action|shard_ids)"):
                client.call("Admin/PlanSlots", PlanSlotsRequest(**fields), PlanSlotsResponse)


def test_plan_requires_shards_permission(cluster):
    shard = cluster.shards[2]
    credentials = ["--user", "operator", "--password", "secret"]
    client = shard.nodes[0].connect_redis()
    client.execute_command("ACL SETUSER operator on >secret +@all -@admin")
    assert "NOPERM" in assert_failure(shard.run_cli("shards", "rebalance", *credentials), 6)
    client.execute_command("ACL SETUSER operator +shards")
    assert_success(shard.run_cli("shards", "rebalance", *credentials))


def test_member_commands_select_shard(cluster):
    first, second = cluster.shards[1], cluster.shards[2]
    assert "select one with --shard" in assert_failure(first.run_cli("members", "remove", 1), 2)
    assert_failure(first.run_cli("members", "list", "--shard", 9), 7)

    node = second.create_node()
    node.start()
    assert_success(first.run_cli("members", "add", f"2={node.peer_address}", "--shard", 2))
    assert "Node 2 leads" in assert_success(first.run_cli("transfer-leader", "--shard", 2))
    assert second.get_leader() is node
    digests = read_json(first.run_cli("digest", "--json"))
    assert [(row["shard"], row["id"]) for row in digests] == [(1, 1), (2, 1), (2, 2)]

    assert_success(first.run_cli("members", "remove", 2, "--shard", 2))
    node.kill()
    second.nodes.remove(node)
    members = read_json(first.run_cli("members", "list", "--shard", 2, "--json"))
    assert [member["address"] for member in members] == [second.nodes[0].peer_address]


def test_status_and_metrics_show_every_shard(cluster, tmp_path):
    first, second = get_node(cluster, 1), get_node(cluster, 2)
    wait_until(lambda: "Healthy" in first.cluster.run_cli("status").stdout)
    output = assert_success(first.cluster.run_cli("status"))
    assert parse_slot_counts(output) == {1: 8192, 2: 8192}
    assert second.grpc_address in output
    assert "node 1 of shard 2" in assert_success(first.cluster.run_cli("status", "--shard", 2))

    scrapes = [MetricsScrape(node, None) for node in (first, second)]
    assert [scrape.get_value("shard_id") for scrape in scrapes] == [1, 2]
    assert sum(scrape.get_value("streams") for scrape in scrapes) == len(KEYS)
    assert scrapes[0].get_value("shard_slots", shard="2") == 8192
    assert scrapes[0].get_value("shard_up", shard="2") == 1

    second.kill()
    wait_until(lambda: MetricsScrape(first, None).get_value("shard_up", shard="2") == 0)
    result = first.cluster.run_cli("status")
    assert "shard 2 cannot serve its slots" in assert_failure(result, 4)
    backup = run_cli("backup", tmp_path / "file", "-a", first.grpc_address, "--timeout", 3)
    assert "Shard 2 was not backed up" in assert_failure(backup, 4)
    assert list(tmp_path.iterdir()) == []
    second.start(wait=True)
