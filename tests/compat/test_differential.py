"""Random commands get the same replies from a cluster as from Redis.

TIDELOG_DIFFERENTIAL_SEEDS=100:200 runs that range of seeds instead of the default.
"""

import os

import pytest

from tests.compat.differential import find_difference

START_SEED, STOP_SEED = map(int, os.environ.get("TIDELOG_DIFFERENTIAL_SEEDS", "0:3").split(":"))
ROUND_COUNT = 500


@pytest.mark.parametrize("seed", range(START_SEED, STOP_SEED))
def test_replies_to_random_commands_match_redis(oracle, small_limits_cluster, seed):
    nodes = {node.resp_port: node for node in small_limits_cluster.nodes}

    def restart_node(port):
        nodes[port].kill()
        small_limits_cluster.start()

    if difference := find_difference(oracle.port, list(nodes), seed, ROUND_COUNT, restart_node):
        pytest.fail(difference, pytrace=False)
