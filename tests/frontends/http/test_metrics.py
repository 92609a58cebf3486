"""The values and the cardinality of `/metrics`."""

import time
from collections import Counter

import redis

from tests.frontends.http.http_client import (
    REFRESH_TIMEOUT_SECONDS,
    MetricsScrape,
    fetch_json,
    send_request,
)
from tests.support.cluster import Cluster, wait_until
from tests.support.resp_client import RespClient
from tidelog_node.frontends.http.group_stats import MAX_GROUPS


def wait_for_metric(node, name, value, **labels):
    """Return the first scrape with this value. New groups appear after the next keyspace scan."""

    def scrape_if_present():
        scrape = MetricsScrape(node)
        return scrape.get_value(name, **labels) == value and scrape

    return wait_until(scrape_if_present, REFRESH_TIMEOUT_SECONDS, interval=0.1)


def test_metrics_count_commands_syncs_and_disk_usage(node):
    client = node.connect_redis()
    client.xadd("s", {"n": 0})
    before = MetricsScrape(node)
    for index in range(7):
        client.xadd("s", {"n": index})
    after = MetricsScrape(node)

    def get_increase(name, **labels):
        return after.get_value(name, **labels) - before.get_value(name, **labels)

    assert get_increase("commands_total", command="xadd") == 7
    assert get_increase("command_duration_seconds_bucket", command="xadd", le="+Inf") == 7
    assert get_increase("command_duration_seconds_sum", command="xadd") > 0
    assert get_increase("sync_duration_seconds_count") >= 7
    assert get_increase("raft_applied_index") >= 7
    assert after.get_value("disk_used_bytes", part="state") > 0
    assert after.get_value("disk_free_bytes") > 0
    assert after.get_value("disk_full") == 0


def test_group_lag_is_reported_when_redis_reports_null(node):
    client = node.connect_redis()
    ids = [client.xadd("orders", {"n": index}) for index in range(10)]
    client.xgroup_create("orders", "billing", "0")
    started_at = time.time()
    client.xreadgroup("billing", "worker", {"orders": ">"}, count=3)
    client.xdel("orders", ids[5])
    assert client.xinfo_groups("orders")[0]["lag"] is None

    labels = {"stream": "orders", "group": "billing"}
    wait_for_metric(node, "group_lag", 6, **labels)
    assert MetricsScrape(node).get_value("group_pending", **labels) == 3
    age = wait_until(
        lambda: MetricsScrape(node).get_value("group_oldest_pending_age_seconds", **labels)
    )
    assert age < time.time() - started_at + 0.01

    client.xack("orders", "billing", *ids[:3])
    scrape = MetricsScrape(node)
    assert scrape.get_value("group_pending", **labels) == 0
    assert scrape.get_value("group_oldest_pending_age_seconds", **labels) == 0


def test_group_labels_are_distinct_for_arbitrary_names(node):
    keys = [b'a"} 1\nevil{\\', b"\xff", b"\\xff", b"", b"x" * 5000 + b"1", b"x" * 5000 + b"2"]
    for key in keys:
        node.connect_redis().xgroup_create(key, "g", "0", mkstream=True)
    node.connect_redis(db=3).xgroup_create(keys[0], "g", "0", mkstream=True)

    scrape = wait_for_metric(node, "groups", 7)
    labels = [tuple(sample.labels.items()) for sample in scrape.get_series("group_lag")]
    assert len(set(labels)) == len(labels) == 7
    assert max(len(dict(label_pairs)["stream"]) for label_pairs in labels) < 250
    assert scrape.get_value("group_lag", stream=keys[0].decode(), group="g") == 0
    assert scrape.get_value("group_lag", stream=keys[0].decode(), group="g", db="3") == 0


def test_group_series_are_limited_to_largest_backlogs(node):
    group_count = 2 * MAX_GROUPS + 100
    pipeline = node.connect_redis().pipeline(transaction=False)
    # The entries come first, so that a scan that sees every group also sees its backlog.
    for key in ("s0", f"s{group_count // 2}", f"s{group_count - 1}"):
        pipeline.xadd(key, {"n": 1})
    for index in range(group_count):
        pipeline.xgroup_create(f"s{index}", "g", "0", mkstream=True)
    pipeline.execute()

    scrape = wait_for_metric(node, "groups", group_count)
    assert len(scrape.get_series("group_lag")) == MAX_GROUPS
    assert (
        sum(sample.value for sample in scrape.get_series("group_lag"))
        == scrape.get_value("lag")
        == 3
    )


def test_groups_with_many_pending_entries_do_not_displace_lagging_or_stuck_groups(node):
    client = node.connect_redis()
    for key in ("lagging", "stuck"):
        client.xadd(key, {"n": 1})
        client.xgroup_create(key, "g", "0")
    [[_, [(stuck_id, _)]]] = client.xreadgroup("g", "worker", {"stuck": ">"})
    client.xclaim("stuck", "g", "worker", 0, [stuck_id], idle=3_600_000)
    pipeline = client.pipeline(transaction=False)
    for index in range(MAX_GROUPS + 10):
        key = f"busy{index // 50}"
        pipeline.xgroup_create(key, f"g{index}", "0", mkstream=True)
        for _ in range(3 if index % 50 == 0 else 0):
            pipeline.xadd(key, {"n": 1})
        pipeline.xreadgroup(f"g{index}", "worker", {key: ">"})
    pipeline.execute()

    scrape = wait_for_metric(node, "groups", MAX_GROUPS + 12)
    assert scrape.get_value("group_lag", stream="lagging", group="g") == 1
    assert scrape.get_value("group_oldest_pending_age_seconds", stream="stuck", group="g") >= 3600


def test_event_counters_start_at_zero_and_do_not_count_replayed_entries(tmp_path):
    names = ["elections_total", "dead_letters_total", "redeliveries_total", "failed_logins_total"]

    def get_counters():
        scrape = MetricsScrape(node, None)
        errors = {
            sample.labels["kind"]: sample.value for sample in scrape.get_series("errors_total")
        }
        assert {"ERR", "NOQUORUM", "OTHER"} <= errors.keys()
        return [scrape.get_value(name) for name in names], +Counter(errors)

    with Cluster(tmp_path, size=1) as cluster:
        [node] = cluster.nodes
        assert get_counters() == ([0, 0, 0, 0], {})
        assert MetricsScrape(node, None).get_value("connected_clients", port="grpc") == 0
        with redis.Redis(node.host, node.resp_port, protocol=2, driver_info=None) as client:
            client.execute_command("XPOLICY SET s GROUP g MAXDELIVERIES 3 DEADLETTER dead")
            ids = [client.xadd("s", {"n": index}) for index in range(2)]
            client.xgroup_create("s", "g", "0")
            client.xreadgroup("g", "worker", {"s": ">"})
            client.xreadgroup("g", "worker", {"s": "0"})
            client.xclaim("s", "g", "other", 0, ids, justid=True)
            for _ in range(2):
                client.xclaim("s", "g", "other", 0, ids[:1])
            assert client.xlen("dead") == 1
            pipeline = client.pipeline(transaction=False)
            pipeline.set("text", 1).xadd("text", {"n": 1}).xadd("text", {"n": 2})
            pipeline.eval("return redis.error_reply('CUSTOM failure')", 0)
            pipeline.execute(raise_on_error=False)
            with RespClient(node.resp_port) as other_client:
                other_client.call("AUTH nobody wrong")
            assert get_counters() == ([0, 1, 3, 1], {"WRONGTYPE": 2, "OTHER": 1, "WRONGPASS": 1})
            assert MetricsScrape(node, None).get_value("connected_clients", port="resp") >= 1

        node.kill()
        node.start()
        cluster.get_leader()
        assert node.connect_redis().xlen("dead") == 1
        assert get_counters()[0] == [0, 0, 0, 0]


def test_metrics_report_replica_lag_and_quorum_loss(cluster):
    leader, (stopped, other) = cluster.get_leader(), cluster.get_followers()
    assert MetricsScrape(leader, None).get_value("raft_role", role="leader") == 1
    assert MetricsScrape(other, None).get_value("raft_leader_id") == leader.id

    stopped.kill()
    for index in range(20):
        leader.connect_redis().xadd("s", {"n": index})
    assert MetricsScrape(leader, None).get_value("replica_lag_entries", node=str(stopped.id)) >= 20
    wait_until(
        lambda: MetricsScrape(leader, None).get_value("replica_up", node=str(stopped.id)) == 0
    )

    other.kill()
    wait_until(lambda: send_request(leader, "/readyz").status == 503)
    assert send_request(leader, "/healthz").status == 200
    assert MetricsScrape(leader, None).get_value("ready") == 0
    assert [stream["length"] for stream in fetch_json(leader, "keys", None)["keys"]] == [20]
