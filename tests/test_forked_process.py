"""Forked nodes must behave like nodes in new interpreters."""

import signal

from tests.support.cluster import Cluster, build_environment
from tests.support.forked_process import ForkServers


def test_restarted_node_has_new_run_id_and_reports_its_exit_code(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        [node] = cluster.nodes
        run_ids = set()
        for _ in range(4):  # More starts than there are fork servers.
            cluster.start()
            run_ids.add(node.connect_redis().info("server")["run_id"])
            node.process.kill()
            assert node.wait_exit() == -signal.SIGKILL
        assert len(run_ids) == 4


def test_variable_that_the_interpreter_reads_prevents_forking():
    servers = ForkServers("python", build_environment())
    assert servers.supports_environment(build_environment({"TIDELOG_PASSWORD": "password"}))
    assert not servers.supports_environment(build_environment({"LD_PRELOAD": "library.so"}))
