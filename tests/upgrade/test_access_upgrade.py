"""A released cluster with a password, users and no peer secret upgrades one node at a time."""

import pytest
import redis

from tests.support.cluster import Cluster, wait_until
from tests.support.peer_handshake import is_accepted


def test_upgrade_keeps_users_and_closes_peer_port(released, tmp_path):
    with Cluster(tmp_path, env={"TIDELOG_PASSWORD": "node-password"}, start=False) as cluster:
        for node in cluster.nodes:
            node.python = released.python
        cluster.start()
        first = cluster.nodes[0]
        first.connect_redis().execute_command(
            "ACL SETUSER app on >released ~* +@all -@admin +digest"
        )
        assert is_accepted(first, "")

        for node in cluster.nodes:
            node.stop()
            node.python = None
            node.start(wait=True)
            assert node.connect_redis(username="app", password="released").xadd("s", {"f": "v"})
            if node is first:
                node.connect_redis().execute_command("ACL SETUSER app >mixed")
                assert (
                    cluster.nodes[1].connect_redis(username="app", password="mixed").xlen("s") == 1
                )
                with pytest.raises(redis.ResponseError, match="needs cluster version 2"):
                    node.connect_redis().execute_command("ACL SETUSER app -debug")

        def get_user():
            return first.connect_redis().acl_getuser("app")

        wait_until(lambda: [text[:10] for text in get_user()["passwords"]] == ["$argon2id$"] * 2)
        assert get_user()["commands"] == ["+replica-digest"]
        for node, password in zip(cluster.nodes, ["released", "mixed", "released"], strict=True):
            assert node.connect_redis(username="app", password=password).xlen("s") == 3
            assert not is_accepted(node, "", as_version_1_build=True)
