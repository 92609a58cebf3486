"""Stock cluster clients keep a consumer-group queue and blocked reads running through changes."""

import threading
from concurrent.futures import Future
from contextlib import closing

from redis.cluster import RedisCluster

from tests.sharding.cluster_clients import (
    GROUP,
    GlideClient,
    QueueWorker,
    RedisCliClient,
    RedisPyClient,
)
from tests.support.cluster import HOST, wait_until
from tests.support.sharded_cluster import ShardedCluster

KEYS = [f"jobs:{index}" for index in range(8)]
CLIENT_CLASSES = (RedisPyClient, GlideClient, RedisCliClient)


def connect_cluster(cluster):
    node = cluster.shards[1].get_live_nodes()[0]
    return RedisCluster(HOST, node.resp_port, decode_responses=True)


def list_served_keys(cluster, shard_id):
    ports = [node.resp_port for node in cluster.shards[shard_id].nodes]
    with connect_cluster(cluster) as client:
        return [key for key in KEYS if client.get_node_from_key(key).port in ports]


def start_blocked_read(client_class, ports, key):
    """Return a future for the IDs that one group read without a timeout receives."""
    future = Future()

    def read_entry():
        try:
            with closing(client_class(ports)) as client:
                options = ("COUNT", "1", "BLOCK", "0")
                future.set_result(client.read_group(client_class.__name__, key, ">", options))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=read_entry, daemon=True).start()
    return future


def test_queue_loses_nothing_while_leader_is_killed_and_shards_are_added_and_removed(tmp_path):
    with ShardedCluster(tmp_path, 1) as cluster:
        cluster.start_shard(2, wait=False, size=1)
        cluster.start_shard(3, wait=False, size=1)
        cluster.plan("add", 2)
        cluster.wait_until_balanced()
        idle_key = f"{{{list_served_keys(cluster, 2)[0]}}}:idle"
        with connect_cluster(cluster) as client:
            for key in [*KEYS, idle_key]:
                client.xgroup_create(key, GROUP, mkstream=True)
        ports = [node.resp_port for node in cluster.shards[1].nodes]
        workers = [QueueWorker(client_class, ports, KEYS) for client_class in CLIENT_CLASSES]
        blocked_reads = [
            start_blocked_read(client_class, ports, idle_key) for client_class in CLIENT_CLASSES
        ]
        with cluster.shards[2].nodes[0].connect_redis() as client:
            wait_until(lambda: client.info("clients")["blocked_clients"] == len(blocked_reads))

        def wait_for_progress():
            for worker in workers:
                worker.wait_for_progress()

        try:
            for worker in workers:
                worker.start()
            wait_for_progress()
            assert list_served_keys(cluster, 1)
            cluster.shards[1].get_leader().kill()
            wait_for_progress()

            cluster.plan("add", 3)
            cluster.wait_until_balanced()
            assert list_served_keys(cluster, 3) and list_served_keys(cluster, 2)
            wait_for_progress()

            cluster.plan("remove", 2)
            cluster.wait_until_balanced()
            cluster.shards[2].kill()
            wait_for_progress()
        finally:
            for worker in workers:
                worker.request_stop()
        for worker in workers:
            worker.wait_until_stopped()

        with connect_cluster(cluster) as client:
            idle_ids = [[client.xadd(idle_key, {"job": "last"})] for _ in blocked_reads]
            assert sorted(future.result(30) for future in blocked_reads) == sorted(idle_ids)
            stored_jobs, unread_jobs = {}, set()
            for key in KEYS:
                stored_jobs |= {(key, row[0]): row[1]["job"] for row in client.xrange(key)}
                assert client.xpending(key, GROUP)["pending"] == 0
                last_id = client.xinfo_groups(key)[0]["last-delivered-id"]
                unread_jobs |= {(key, row[0]) for row in client.xrange(key, f"({last_id}")}
    for worker in workers:
        assert worker.appended_jobs.items() <= stored_jobs.items()
    received_jobs = [job for worker in workers for job in worker.received_jobs]
    assert sorted([*received_jobs, *unread_jobs]) == sorted(stored_jobs)
