"""The start of `tidelog serve`: the errors that prevent it, and what it logs."""

import json
import socket

import pytest

from tests.support.cluster import HOST, Cluster, allocate_ports, run_cli, wait_until
from tests.support.load import assert_failure


def get_start_error(node, *options):
    """Return the one line that `node` logs when `options` keep it from starting."""
    [line] = assert_failure(run_cli(*node.build_arguments(), *options)).splitlines()
    return line


@pytest.fixture
def new_node(tmp_path):
    with Cluster(tmp_path, size=1, start=False) as cluster:
        yield cluster.nodes[0]


def test_serve_reports_port_in_use_before_creating_data_directory(new_node):
    with socket.create_server((HOST, new_node.grpc_port)):
        assert f"{new_node.grpc_address} (--grpc): the port is in use" in get_start_error(new_node)
    assert not new_node.data_directory.exists()


def test_serve_requires_password_beyond_loopback(new_node):
    assert "TIDELOG_PASSWORD" in get_start_error(
        new_node, "--resp", f"0.0.0.0:{new_node.resp_port}"
    )


def test_serve_rejects_data_directory_in_use(new_node, shared_node):
    line = get_start_error(new_node, "--data", shared_node.data_directory)
    assert str(shared_node.data_directory) in line
    assert "in use" in line
    assert shared_node.connect_redis().ping()


def test_serve_single_node_is_durable_logs_json_and_rejects_other_node_id(new_node):
    new_node.options = ["--log-format", "json"]
    new_node.start(wait=True)
    entry_id = new_node.connect_redis().xadd("orders", {"item": "rope"})
    new_node.kill()

    line = get_start_error(new_node, "--id", 2, "--peers", f"2={HOST}:{allocate_ports(1)[0]}")
    assert "node 1" in json.loads(line)["event"]

    new_node.start(wait=True)
    assert new_node.connect_redis().xrange("orders") == [(entry_id, {b"item": b"rope"})]
    wait_until(lambda: '"ready"' in new_node.read_log())
    new_node.process.stdin.close()
    assert new_node.wait_exit() == 0
    events = [json.loads(line) for line in new_node.read_log().splitlines()]
    assert {"started", "ready", "stopping"} <= {event["event"] for event in events}
    assert {event["node"] for event in events} == {1}
