"""`tidelog up`, run as a subprocess."""

import os
import re
import shlex
import signal
import socket

import psutil
import redis

from tests.support.cluster import (
    HOST,
    run_cli,
    wait_until,
)
from tests.support.load import assert_failure
from tests.support.local_cluster import find_free_port_range, run_up


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_up_survives_node_kill_keeps_data_and_leaves_no_orphans(tmp_path):
    port = find_free_port_range()
    with run_up(tmp_path, port) as (up, banner, nodes):
        assert len(nodes) == 3
        for offset in (0, 2, 1000, 2002, 20_001):
            assert f"{HOST}:{port + offset}" in banner
        suggestion = shlex.split(re.search(r"Try: +(.*)", banner)[1])
        assert suggestion[:3] == ["redis-cli", "-p", str(port)]
        redis.Redis(HOST, port).execute_command(*suggestion[3:])

        nodes[0].kill()
        assert "Node 1 was terminated by signal 9" in up.stdout.readline()
        assert " serve --id 1 " in up.stdout.readline()
        redis.Redis(HOST, port + 1).xadd("orders", {"item": "sail"})

        os.kill(up.pid, signal.SIGINT)
        assert up.wait(30) == 0
        assert all(map(has_exited, nodes))

    port = find_free_port_range()  # The members find each other at new addresses too.
    with run_up(tmp_path, port) as (up, _, nodes):
        assert redis.Redis(HOST, port).xlen("orders") == 2
        up.kill()
        wait_until(lambda: all(map(has_exited, nodes)))

    assert "pass --nodes 3" in assert_failure(run_cli("up", "--data", tmp_path, "--nodes", 1))
    assert "a data directory for each node" in assert_failure(run_cli("serve", "--data", tmp_path))
    assert "one node's data directory" in assert_failure(
        run_cli("up", "--data", tmp_path / "node1")
    )


def test_up_reports_port_in_use(tmp_path):
    port = find_free_port_range()
    with socket.create_server((HOST, port + 1)):
        message = assert_failure(run_cli("up", "--data", tmp_path, "--port", port))
    assert f"{HOST}:{port + 1} (--resp): the port is in use" in message
