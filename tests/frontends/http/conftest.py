import pytest

from tests.frontends.http.http_client import PASSWORD
from tests.support.cluster import Cluster


@pytest.fixture(scope="session")
def _password_cluster(tmp_path_factory):
    settings = {"TIDELOG_PASSWORD": PASSWORD, "TIDELOG_HTTP_HOST": "Queue.Example"}
    with Cluster(tmp_path_factory.mktemp("web"), size=1, env=settings) as cluster:
        yield cluster


@pytest.fixture
def node(_password_cluster):
    """A single node that has a password and no keys."""
    [node] = _password_cluster.nodes
    node.connect_redis().flushall()
    return node
