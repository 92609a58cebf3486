"""A running Python consumer works with the released build, and gains leases after the upgrade."""

import pytest

import tidelog
from tests.support.cluster import Cluster, wait_until
from tests.support.numbered_entries import generate_entries, get_numbers
from tests.upgrade.mixed_cluster import restart_node


@pytest.fixture
def node(released, tmp_path):
    """A single node that runs the released build."""
    with Cluster(tmp_path / "cluster", size=1, start=False) as cluster:
        (node,) = cluster.nodes
        node.python = released.python
        cluster.start()
        yield node


def test_consumer_runs_from_released_build_through_cluster_version_2(node):
    with tidelog.connect(node.grpc_address) as client:
        stream = client.stream("jobs")
        group, received = stream.group("g", create=True), []

        def check_version_1(message):
            with pytest.raises(tidelog.CommandError), message.transaction():
                pass
            message.nack(delay_ms=60_000, reason="ignored")
            (claimed,) = group.claim("other", message, min_idle_ms=0)
            claimed.ack()

        stream.append_many(generate_entries(300))
        for message in group.consume("c", limit=300):
            received.append(message)
            if len(received) == 50:
                check_version_1(message)
                restart_node(node, None, ["--max-cluster-version", 1])
            elif len(received) == 100:
                check_version_1(message)
                restart_node(node, None)
            elif len(received) == 101:
                # Only a consumer with leases releases a stalled buffer.
                message.ack()
                wait_until(lambda: group.pending_summary().consumers == {})
            else:
                message.ack()
        assert get_numbers(received) == [*range(300)]
        assert received[-1].earlier_deliveries is not None
        assert group.pending_summary().count == 0


def test_idle_timeout_ends_consumer_of_released_node(node):
    with tidelog.connect(node.grpc_address) as client:
        group = client.stream("jobs").group("g", create=True)
        assert list(group.consume("c", idle_timeout_ms=50)) == []
