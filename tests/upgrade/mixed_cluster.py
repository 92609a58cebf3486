"""Operations on a cluster whose nodes run different builds."""

import tidelog
from tests.support.cluster import wait_until
from tests.support.resp_client import RespClient
from tests.upgrade.workload import UpgradeGenerator
from tidelog.v1 import admin_pb2

# The workload has a database of its own, so that it cannot delete other test data.
WORKLOAD_DB = 1
_EXCLUDED_COMMANDS = (b"SELECT", b"FLUSHALL")
_ROUNDS_PER_PIPELINE = 15
_CLUSTER_ERRORS = ("-UNCERTAIN", "-NOQUORUM")


def call_admin(node, method, **fields):
    request = getattr(admin_pb2, f"{method}Request")(**fields)
    with tidelog.connect(node.grpc_address, timeout=30) as client:
        return client.call(f"Admin/{method}", request, getattr(admin_pb2, f"{method}Response"))


def transfer_leadership(cluster, node):
    if cluster.get_leader() is not node:
        assert call_admin(node, "TransferLeader", node_id=node.id).leader_id == node.id


def assert_digests_match(cluster):
    digests = dict(call_admin(cluster.get_leader(), "Digest").digests)
    assert digests.keys() == {node.id for node in cluster.get_live_nodes()}
    assert len(set(digests.values())) == 1, digests


def restart_node(node, python, options=()):
    """Restart `node` with the installation of `python`, or the current build if that is None."""
    if node.is_running:
        assert node.stop() == 0
    node.python, node.options = python, list(options)
    node.start(wait=True)


def get_cluster_version(node):
    """Return the version that `node` has applied, after a linearizable read."""
    with node.connect_redis() as client:
        client.exists("any-key")
        return client.info("raft")["cluster_version"]


def wait_for_cluster_version(cluster, version):
    wait_until(
        lambda: all(get_cluster_version(node) == version for node in cluster.get_live_nodes())
    )


def run_workload(cluster, seed, pipeline_count=6):
    """Send random RESP commands and Python client calls through every live node."""
    generator = UpgradeGenerator(seed)
    for node in cluster.get_live_nodes():
        with RespClient(node.resp_port) as connection:
            assert connection.call(f"SELECT {WORKLOAD_DB}") == "+OK"
            for _ in range(pipeline_count):
                _run_pipeline(connection, generator)
        _run_client_workload(node)


def _run_pipeline(connection, generator):
    commands = [
        args
        for _ in range(_ROUNDS_PER_PIPELINE)
        for args in generator.generate_round()
        if args[0].upper() not in _EXCLUDED_COMMANDS
    ]
    connection.send(*commands)
    for args in commands:
        reply = connection.read()
        assert not str(reply).startswith(_CLUSTER_ERRORS), (args, reply)
        generator.observe_reply(args, reply)


def _run_client_workload(node):
    with tidelog.connect(node.grpc_address, db=WORKLOAD_DB + 1) as client:
        policy = tidelog.Policy("jobs", "*", max_deliveries=5, dead_letter_stream="dead")
        client.set_policy(policy)
        jobs = client.stream("jobs")
        group = jobs.group("workers", create=True)
        ids = jobs.append_many({"n": index} for index in range(20))
        first, second, *others = group.read(f"consumer-{node.id}", count=len(ids))
        assert [message.id for message in (first, second, *others)] == list(ids)
        group.nack([first.id], "fatal")
        assert client.stream("dead").length() > 0
        pipeline = client.pipeline()
        acknowledged_count = pipeline.stream("jobs").group("workers").ack(second)
        pipeline.stream("results").append({"n": second["n"]})
        pipeline.execute()
        assert acknowledged_count.result() == 1
        client.stream("reminders").schedule({"n": 1}, delay_ms=20)
