"""The servers that the import tests read and write."""

import os
from contextlib import closing

import pytest

from tests.migration.harness import ImportHarness, start_source_server
from tests.support.cluster import Cluster

# Small segments and frequent checkpoints, so that even a short import crosses their boundaries.
SMALL_LIMITS = ["--segment-bytes", 256, "--checkpoint-bytes", 16384]


@pytest.fixture(scope="session")
def target_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("target"), options=SMALL_LIMITS) as cluster:
        yield cluster


@pytest.fixture
def target_node(target_cluster):
    """A node of the target cluster, with all keys deleted."""
    node = target_cluster.nodes[0]
    with node.connect_redis() as client:
        assert client.flushall()
    return node


@pytest.fixture(scope="module")
def redis_server(tmp_path_factory):
    program = os.environ.get("TIDELOG_IMPORT_SOURCE", "redis-server")
    with start_source_server(tmp_path_factory.mktemp("source"), program) as server:
        yield server


@pytest.fixture
def harness(redis_server, target_node):
    with closing(ImportHarness(redis_server.port, target_node.resp_port)) as harness:
        yield harness
