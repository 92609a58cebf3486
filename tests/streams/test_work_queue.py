"""Policies on a three-node cluster, with workers that use only standard Redis commands."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.cluster import Cluster, wait_until

GUIDE = (Path(__file__).parents[2] / "docs" / "work-queues.md").read_text()


class WorkerCrashError(Exception):
    pass


@pytest.fixture(scope="module")
def module_cluster(tmp_path_factory):
    options = ["--checkpoint-bytes=256KiB"]
    with Cluster(tmp_path_factory.mktemp("work-queue"), options=options) as cluster:
        yield cluster


@pytest.fixture
def cluster(module_cluster):
    module_cluster.start()
    module_cluster.get_leader().connect_redis().flushall()
    return module_cluster


def get_guide_code_blocks(language):
    return [
        code
        for block_language, code in re.findall(r"```(\w*)\n(.*?)```", GUIDE, re.S)
        if block_language == language
    ]


def run_worker_until_crash(client, name, handle_task):
    """Run the worker of the guide."""
    namespace = {}
    (code,) = [code for code in get_guide_code_blocks("python") if "def work(" in code]
    exec(code, namespace)
    with pytest.raises(WorkerCrashError):
        namespace["work"](client, name, handle_task)


def test_guide_commands_succeed(cluster):
    client = cluster.nodes[0].connect_redis()
    client.response_callbacks.clear()
    for line in "".join(get_guide_code_blocks("")).splitlines():
        client.execute_command(*line.split())
    assert client.xlen("jobs") == 2
    [(handle, _, _)] = client.execute_command("XSCHEDULED", "jobs")
    assert client.execute_command("XUNSCHEDULE", "jobs", handle) == 1


def test_policy_dead_letters_poison_entry_exactly_once_across_failover(cluster):
    leader = cluster.get_leader()
    clients = [node.connect_redis() for node in cluster.get_followers()]
    client = clients[0]
    client.xgroup_create("jobs", "workers", "0", mkstream=True)
    policy = "REDELIVER 200 BACKOFF 2 9000 MAXDELIVERIES 4 DEADLETTER jobs:dead"
    client.execute_command(*f"XPOLICY SET jobs GROUP workers {policy}".split())
    ids = [client.xadd("jobs", {"task": task}) for task in ["valid", "poison"]]
    completed_tasks, delivered_ms = [], []

    def handle_task(fields):
        if fields[b"task"] == b"poison":
            raise WorkerCrashError
        completed_tasks.append(fields[b"task"])

    for attempt in range(4):
        run_worker_until_crash(clients[attempt % 2], f"worker-{attempt}", handle_task)
        group = client.xinfo_stream("jobs", full=True)["groups"][0]
        [(entry_id, owner, time_ms, delivery_count)] = [
            row for row in group["pending"] if row[0] == ids[1]
        ]
        assert (entry_id, owner, delivery_count) == (ids[1], b"worker-%d" % attempt, attempt + 1)
        delivered_ms.append(time_ms)
        if attempt == 1:
            leader.kill()

    delays_ms = [later - earlier for earlier, later in pairwise(delivered_ms)]
    assert all(
        delay_ms >= min_delay_ms
        for delay_ms, min_delay_ms in zip(delays_ms, [200, 400, 800], strict=True)
    )
    [(_, [(_, dead_letter)])] = client.xread({"jobs:dead": "0"}, block=20_000)
    assert dead_letter == {
        b"task": b"poison",
        b"tidelog-stream": b"jobs",
        b"tidelog-id": ids[1],
        b"tidelog-group": b"workers",
        b"tidelog-deliveries": b"4",
    }
    assert completed_tasks == [b"valid"]
    leader.start(wait=True)
    for node in cluster.nodes:
        assert node.connect_redis().xlen("jobs:dead") == 1
        assert node.connect_redis().xpending("jobs", "workers")["pending"] == 0

    assert client.execute_command("XREDRIVE", "jobs:dead", "jobs", "workers") == [b"0-0", 1, 0]
    redelivered = leader.connect_redis().xreadgroup("workers", "fixed-worker", {"jobs": ">"})
    assert redelivered == [[b"jobs", [(ids[1], {b"task": b"poison"})]]]


def test_xschedule_appends_once_across_cluster_restart(cluster):
    client = cluster.nodes[0].connect_redis()
    due_ms = int(time.time() * 1000) + 500
    client.execute_command("XSCHEDULE", "later", "AT", due_ms, "n", "1")
    cluster.kill()
    cluster.start()
    [(_, [(entry_id, _)])] = cluster.nodes[1].connect_redis().xread({"later": "0"}, block=20_000)
    assert int(entry_id.split(b"-")[0]) >= due_ms
    assert [node.connect_redis().xlen("later") for node in cluster.nodes] == [1, 1, 1]


def test_consumerttl_expiry_leaves_reader_blocked_and_log_idle(cluster):
    node = cluster.get_followers()[0]
    client = cluster.get_leader().connect_redis()
    client.xgroup_create("idle", "g", "0", mkstream=True)
    policy = "XPOLICY SET idle GROUP g REDELIVER 60000 CONSUMERTTL 50"
    client.execute_command(*policy.split())
    with ThreadPoolExecutor() as pool:
        blocked_read = pool.submit(
            node.connect_redis().xreadgroup, "g", "blocked", {"idle": ">"}, block=20_000
        )
        wait_until(lambda: node.connect_redis().info("clients")["blocked_clients"] == 1)
        wait_until(lambda: not client.xinfo_consumers("idle", "g"))
        # A read that found the timer due has proposed an empty entry. The next read waits for it.
        assert not client.xinfo_consumers("idle", "g")
        commit_index = cluster.get_leader().get_raft_info()["raft_commit_index"]
        assert client.xread({"idle": "$"}, block=300) == []
        assert cluster.get_leader().get_raft_info()["raft_commit_index"] == commit_index
        entry_id = client.xadd("idle", {"n": "1"})
        assert blocked_read.result() == [[b"idle", [(entry_id, {b"n": b"1"})]]]


def test_xpolicy_acked_bounds_disk_usage_of_steady_queue(cluster):
    node = cluster.get_leader()
    client = node.connect_redis()
    client.execute_command("XPOLICY", "SET", "steady", "ACKED")
    client.xgroup_create("steady", "g", "0", mkstream=True)
    # One entry is never acknowledged, which must not prevent trimming the others.
    client.xadd("steady", {"data": "stuck"})
    client.xreadgroup("g", "crashed", {"steady": ">"})
    sizes = []
    for _ in range(24):
        pipeline = client.pipeline(transaction=False)
        for _ in range(64):
            pipeline.xadd("steady", {"data": os.urandom(16_384)})
        ids = pipeline.execute()
        client.xreadgroup("g", "c", {"steady": ">"})
        assert client.xack("steady", "g", *ids) == 64
        wait_until(lambda: client.xlen("steady") == 1)
        sizes.append(
            sum(file.stat().st_blocks * 512 for file in node.data_directory.rglob("*.mdb"))
        )
    # The second half put 12 MiB through the queue.
    assert sizes[-1] > 0
    assert sizes[-1] - sizes[11] < 3 * 2**20
