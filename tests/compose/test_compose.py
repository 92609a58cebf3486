"""The Compose files on a real Docker engine. The tests share a cluster, and leave it healthy."""

import os
import re
import urllib.request
from base64 import b64encode

import pytest
import redis

import tidelog
from tests.compose.base_image import build_base_image
from tests.compose.project import (
    IMAGE,
    NODES,
    ROOT,
    ComposeProject,
    find_compose,
    is_successful,
    run_command,
)
from tests.support.cluster import HOST, wait_until
from tests.support.host_network import lock_host_network

# The first test builds the image.
pytestmark = pytest.mark.timeout(1800)

NETWORK_CLIENT_PROGRAM = """
import os, redis, tidelog
password = os.environ["PASSWORD"]
redis.Redis("node2", password=password).xadd("inside", {"by": "resp"})
with tidelog.connect("node3:7379", password=password) as client:
    client.stream("inside").append({"by": "grpc"})
"""
SENTINEL_CLIENT_PROGRAM = """
import os, redis
login = {"password": os.environ["PASSWORD"]}
sentinel = redis.Sentinel([(f"node{n}", 26379) for n in (1, 2, 3)], sentinel_kwargs=login, **login)
print(sentinel.discover_master("tidelog")[0], sentinel.master_for("tidelog").ping())
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    if not is_successful("docker", "info"):
        pytest.skip("no Docker engine is running")
    compose = find_compose() or pytest.skip("Docker Compose is not installed")
    base = os.environ.get("BASE_IMAGE") or build_base_image()
    if base is None:
        pytest.skip("set BASE_IMAGE, or run as root with mmdebstrap installed to have one made")
    project = ComposeProject(tmp_path_factory.mktemp("compose"), compose, base)
    # Force `up` to build the image. Its cached layers remain.
    is_successful("docker", "image", "rm", "--no-prune", IMAGE)
    with lock_host_network():
        try:
            project.up()
            yield project
        finally:
            project.remove()


def read_entry_ids(project, node, key):
    return [entry_id for entry_id, _ in project.connect_redis(node).xrange(key)]


def test_nodes_are_healthy_compiled_unprivileged_and_published_on_loopback(project):
    for node in NODES:
        wait_until(
            lambda n=node: project.inspect_container(n)["State"]["Health"]["Status"] == "healthy"
        )
        settings = project.inspect_container(node)["HostConfig"]
        assert settings["RestartPolicy"]["Name"] == "unless-stopped"
        assert {
            binding["HostIp"]
            for bindings in settings["PortBindings"].values()
            for binding in bindings
        } == {HOST}
    assert project.run_compose("exec", "-T", "node1", "id", "-u") == "10001"
    log = project.run_compose("logs", "--no-color")
    assert "ready" in log
    program = "from tidelog_node.raft import core; print(core.__file__)"
    assert project.run_compose("exec", "-T", "node1", "python", "-c", program).endswith(".so")
    assert project.password not in log
    assert not is_successful("docker", "exec", project.containers["node1"], "gcc", "--version")


def test_compose_requires_generated_password(project):
    assert len(project.password) >= 32
    with pytest.raises(redis.AuthenticationError):
        project.connect_redis("node2", password=None).xlen("orders")
    assert "leader" in project.run_compose("exec", "-T", "node3", "tidelog", "status")


def test_clients_connect_from_host_and_from_network(project):
    project.run_in_network(NETWORK_CLIENT_PROGRAM)
    address = f"{HOST}:{project.get_port('node2', 7379)}"
    with tidelog.connect(address, password=project.password) as client:
        client.stream("inside").append({"by": "host"})
    entries = project.connect_redis("node1").xrange("inside")
    assert [fields[b"by"] for _, fields in entries] == [b"resp", b"grpc", b"host"]

    credentials = b64encode(f"default:{project.password}".encode()).decode()
    url = f"http://{HOST}:{project.get_port('node3', 8379)}/"
    request = urllib.request.Request(url, headers={"Authorization": f"Basic {credentials}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as page:
        assert b"<title>Tidelog</title>" in page.read()


def test_sentinel_client_survives_docker_kill_of_leader(project):
    credentials = {"password": project.password, "socket_timeout": 5}
    sentinels = [(HOST, project.get_port(node, 26379)) for node in NODES]
    client = redis.Sentinel(sentinels, sentinel_kwargs=credentials, **credentials).master_for(
        "tidelog"
    )
    ids, leader = [client.xadd("killed", {"n": 1})], project.get_leader()

    run_command("docker", "kill", project.containers[leader])
    project.wait_ready(*set(NODES) - {leader})
    ids.append(client.xadd("killed", {"n": 2}))

    run_command("docker", "start", project.containers[leader])
    project.wait_ready(leader)
    assert read_entry_ids(project, leader, "killed") == ids


def test_leader_rejoins_with_new_address_after_disconnect(project):
    leader = project.get_leader()
    others = sorted(set(NODES) - {leader})
    container, old_address = project.containers[leader], project.get_ip_address(leader)

    run_command("docker", "network", "disconnect", project.network, container)
    ids = [project.connect_redis(node).xadd("cut", {"n": 1}) for node in others]

    # Another container takes the released address.
    args = ["--detach", "--network", project.network, "--entrypoint", "sleep", IMAGE, "120"]
    other_container = run_command("docker", "run", *args)
    try:
        run_command("docker", "network", "connect", "--alias", leader, project.network, container)
        assert project.get_ip_address(leader) != old_address
        project.wait_ready(leader)
    finally:
        run_command("docker", "rm", "--force", "--volumes", other_container)
    ids.append(project.connect_redis(leader).xadd("cut", {"n": 2}))
    assert [read_entry_ids(project, node, "cut") for node in NODES] == [ids] * 3


def test_compose_down_and_up_preserve_data_and_password(project):
    client, password = project.connect_redis("node1"), project.password
    ids = [client.xadd("kept", {"n": n}) for n in range(20)]
    client.xgroup_create("kept", "g", "0")
    client.xreadgroup("g", "worker", {"kept": ">"}, count=5)

    project.run_compose("down")
    project.up()

    assert project.password == password
    assert read_entry_ids(project, "node3", "kept") == ids
    assert project.connect_redis("node2").xpending("kept", "g")["pending"] == 5


def test_documented_backup_and_restore(project, tmp_path):
    section = (ROOT / "docs/compose.md").read_text().partition("## Back up and restore")[2]
    backup_script, restore_script = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[:2]
    client = project.connect_redis("node1")
    entry_id = client.xadd("restored", {"n": 1})
    assert "is valid" in project.run_shell(backup_script, tmp_path)
    client.xadd("restored", {"n": 2})

    project.run_shell(restore_script, tmp_path)
    project.up()
    assert read_entry_ids(project, "node3", "restored") == [entry_id]


def test_compose_uses_custom_password_and_internal_sentinel_addresses(project, monkeypatch):
    generated_password = project.password
    with monkeypatch.context() as patch:
        patch.setitem(project.env, "TIDELOG_PASSWORD", "chosen by the user")
        patch.setitem(project.env, "TIDELOG_ADVERTISE", "")
        project.up()
        assert project.password == "chosen by the user"
        with pytest.raises(redis.AuthenticationError):
            project.connect_redis("node1", password=generated_password).ping()
        assert project.run_in_network(SENTINEL_CLIENT_PROGRAM) == f"{project.get_leader()} True"
    project.up()


def test_sharded_example_serves_cluster_clients_on_host(project, tmp_path):
    """`project` has built the image."""
    nodes = [f"shard{shard_id}-node{node_id}" for shard_id in (1, 2, 3) for node_id in (1, 2, 3)]
    sharded = ComposeProject(
        tmp_path,
        project.compose_command,
        project.env["BASE_IMAGE"],
        "deploy/compose.shards.yaml",
        nodes,
    )
    try:
        sharded.up()
        sharded.run_compose("exec", "-T", nodes[0], "tidelog", "shards", "add", "2", "3")
        port = sharded.get_port(nodes[-1], 6379)
        with redis.RedisCluster(HOST, port, password=sharded.password) as client:
            for index in range(30):
                client.xadd(f"orders:{index}", {"n": index})
        key_counts = [sharded.connect_redis(node).dbsize() for node in nodes[::3]]
        assert all(key_counts)
        assert sum(key_counts) == 30
        status = sharded.run_compose("exec", "-T", nodes[4], "tidelog", "status")
        assert all(f"{HOST}:{sharded.get_port(node, 7379)}" in status for node in nodes)
    finally:
        sharded.remove()
