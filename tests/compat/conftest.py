"""The servers that the compatibility tests share. Any test may flush them."""

import pytest

from tests.support.cluster import Cluster
from tests.support.redis import ORACLE, RedisServer
from tests.support.resp_client import RespClient

# Small enough that most commands cross a segment boundary and checkpoints run continuously.
SMALL_LIMIT_OPTIONS = ["--segment-bytes", 256, "--checkpoint-bytes", 16384]


@pytest.fixture(scope="session")
def small_limits_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("small-limits"), options=SMALL_LIMIT_OPTIONS) as server:
        yield server


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("oracle"), ORACLE) as server:
        yield server


def _flush_databases(ports):
    with RespClient(ports[0]) as connection:
        assert connection.call("FLUSHALL") == "+OK"
    return ports


@pytest.fixture
def ports(small_limits_cluster):
    """Return the RESP ports of three nodes with empty databases."""
    return _flush_databases([node.resp_port for node in small_limits_cluster.nodes])


@pytest.fixture(params=["tidelog", "redis"])
def any_ports(request):
    """Run the test against `ports`, and then against the oracle to validate its expectations."""
    if request.param == "tidelog":
        return request.getfixturevalue("ports")
    return _flush_databases([request.getfixturevalue("oracle").port] * 3)
