"""Each node chooses its own salt for a new user, so one password can be stored more than once."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.cluster import Cluster
from tests.support.resp_client import RespClient


def call_node(node, command):
    with RespClient(node.resp_port) as connection:
        return connection.call(command)


def test_acl_setuser_removes_password_that_several_nodes_added_concurrently(tmp_path):
    with Cluster(tmp_path, size=3) as cluster, ThreadPoolExecutor(3) as executor:
        nodes = cluster.nodes
        replies = executor.map(call_node, nodes, ["acl setuser app on >old +@all"] * 3)
        assert list(replies) == ["+OK"] * 3
        assert call_node(nodes[0], "acl setuser app >new <old") == "+OK"
        assert call_node(nodes[0], "auth app new") == "+OK"
        assert "WRONGPASS" in call_node(nodes[0], "auth app old")
