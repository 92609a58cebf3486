"""Unmodified clients discover the leader through the Sentinel ports, and follow a failover."""

import pytest
from redis.backoff import ConstantBackoff
from redis.retry import Retry
from redis.sentinel import Sentinel

from tests.frontends.http.http_client import MetricsScrape
from tests.support.cluster import Cluster, wait_until
from tests.support.resp_client import RespClient


def get_addresses(nodes, port_attribute):
    return sorted((node.host, getattr(node, port_attribute)) for node in nodes)


@pytest.mark.parametrize("protocol", [2, 3])
def test_sentinel_reports_master_and_replicas(shared_cluster, protocol):
    sentinel = Sentinel(
        get_addresses(shared_cluster.nodes, "sentinel_port"),
        min_other_sentinels=2,
        sentinel_kwargs={"protocol": protocol},
    )
    leader = shared_cluster.get_leader()
    assert sentinel.discover_master("tidelog") == (leader.host, leader.resp_port)
    followers = get_addresses(shared_cluster.get_followers(), "resp_port")
    assert sorted(sentinel.discover_slaves("tidelog")) == followers


def test_sentinel_port_identifies_itself_and_rejects_data_commands(shared_cluster):
    queried_node, *other_nodes = shared_cluster.nodes
    with RespClient(queried_node.sentinel_port) as client:
        assert client.call("role") == [b"sentinel", [b"tidelog"]]
        assert b"redis_mode:sentinel" in client.call("info server")
        ports = [
            int(row[row.index(b"port") + 1]) for row in client.call("sentinel sentinels tidelog")
        ]
        assert ports == [node.sentinel_port for node in other_nodes]
        assert client.call("sentinel get-master-addr-by-name other") == "*-1"
        assert client.call("sentinel master other") == "-ERR No such master with that name"
        for command in ("xadd s * f v", "publish +switch-master x", "multi"):
            assert client.call(command).startswith("-ERR unknown command")


def test_sentinel_client_follows_failover(tmp_path):
    with Cluster(tmp_path, env={"TIDELOG_PASSWORD": "pw"}) as cluster:
        sentinel = Sentinel(
            get_addresses(cluster.nodes, "sentinel_port"), sentinel_kwargs={"password": "pw"}
        )
        client = sentinel.master_for("tidelog", password="pw", retry=Retry(ConstantBackoff(0), 3))
        first_leader = cluster.get_leader()
        with RespClient(cluster.get_followers()[0].sentinel_port) as operator:
            operator.call("auth pw")
            assert operator.call("sentinel ckquorum tidelog").startswith("+OK 3 usable Sentinels.")
            assert operator.call("sentinel failover tidelog") == "+OK"
        assert cluster.get_leader() is not first_leader
        cluster.wait_ready()
        assert MetricsScrape(first_leader, ("default", "pw")).get_value("elections_total") >= 1

        ids = [client.xadd("s", {"n": 1})]
        old_leader = cluster.get_leader()
        with RespClient(cluster.get_followers()[0].sentinel_port) as subscriber:
            assert subscriber.call("sentinel masters").startswith("-NOAUTH")
            subscriber.call("auth pw")
            subscriber.call("subscribe +switch-master")
            old_leader.kill()
            ids.append(client.xadd("s", {"n": 2}))
            new_leader = cluster.get_leader()
            switch_message = f"tidelog {old_leader.host} {old_leader.resp_port} "
            switch_message += f"{new_leader.host} {new_leader.resp_port}"
            assert subscriber.read() == [b"message", b"+switch-master", switch_message.encode()]
        assert [entry_id for entry_id, _ in client.xrange("s")] == ids

        [survivor] = cluster.get_followers()
        with RespClient(survivor.sentinel_port) as operator:
            operator.call("auth pw")
            new_leader.kill()
            wait_until(
                lambda: operator.call("sentinel ckquorum tidelog").startswith("-NOQUORUM 1 ")
            )
