"""A real node's heap does not grow with the data that it has checkpointed."""

import os

import psutil

from tests.support.cluster import Cluster
from tidelog_node.limits import MIB


def test_checkpoint_releases_the_values_that_it_wrote(tmp_path):
    with Cluster(tmp_path, size=1, options=["--checkpoint-bytes=4MiB"]) as cluster:
        [node] = cluster.nodes
        client, value = node.connect_redis(), os.urandom(MIB)
        for _ in range(300):
            client.xadd("large", {"value": value})
        memory = psutil.Process(node.process.pid).memory_info()
    assert memory.rss - memory.shared < 200 * MIB
