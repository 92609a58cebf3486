"""`tidelog up --shards`."""

import json
import re
import shlex
import shutil
import subprocess

import redis

from tests.support.certificates import CertificateFiles
from tests.support.cluster import HOST, run_cli
from tests.support.load import assert_failure, assert_success
from tests.support.local_cluster import find_free_port_range, run_up
from tests.support.redis import require_program

KEYS = [f"key:{index}" for index in range(100)]


def list_shards(port):
    output = assert_success(run_cli("shards", "list", "--json", "-a", f"{HOST}:{port + 1000}"))
    return [json.loads(line) for line in output.splitlines()]


def get_slot_counts(port):
    return sorted(shard["slot_count"] for shard in list_shards(port))


def assert_has_keys(port):
    with redis.RedisCluster(HOST, port) as client:
        assert client.mget_nonatomic(KEYS) == [key.encode() for key in KEYS]


def stop_up(up):
    up.terminate()
    assert up.wait(30) == 0


def test_up_starts_three_shards_of_three_nodes_on_consecutive_ports(tmp_path):
    port = find_free_port_range(9)
    with run_up(tmp_path, port, "--shards", 3) as (_, banner, nodes):
        assert len(nodes) == 9
        shards = list_shards(port)
        assert sorted(shard["slot_count"] for shard in shards) == [5461, 5461, 5462]
        for index, shard in enumerate(shards):
            assert {node["endpoints"]["resp"] for node in shard["nodes"]} == {
                f"{HOST}:{port + 3 * index + offset}" for offset in range(3)
            }
        program, *arguments = shlex.split(re.search(r"Try: +(.*)", banner)[1])
        subprocess.run([require_program(program), *arguments], check=True)
        with redis.RedisCluster(HOST, port + 8) as client:
            assert client.xlen("orders") == 1


def test_up_adds_shards_with_password_and_tls_from_environment(tmp_path):
    files, port = CertificateFiles(tmp_path), find_free_port_range()
    env = {
        "TIDELOG_PASSWORD": "secret",
        "TIDELOG_TLS_CA": files.ca_path,
        "TIDELOG_TLS_CERT": files.cert_path,
        "TIDELOG_TLS_KEY": files.key_path,
        "TIDELOG_TLS_CLIENT_CERTS": "1",
    }
    with run_up(tmp_path / "data", port, "--shards", 2, "--nodes", 1, env=env):
        result = run_cli("backup", tmp_path / "file", "-a", f"{HOST}:{port + 1001}", env=env)
        assert "with shards 1, 2" in assert_success(result)


def test_up_converts_grows_restarts_and_shrinks_existing_cluster(tmp_path):
    port = find_free_port_range()
    with run_up(tmp_path, port, "--nodes", 1) as (up, _, _):
        redis.Redis(HOST, port).mset({key: key for key in KEYS})
        redis.Redis(HOST, port, db=1).set("other", 1)
        address = f"{HOST}:{port + 1000}"
        for command in (["list"], ["add", 2]):
            assert "has no shards" in assert_failure(run_cli("shards", *command, "-a", address))
        stop_up(up)

    result = run_cli("up", "--data", tmp_path, "--port", port, "--shards", 2)
    assert "database 1 has keys" in assert_failure(result)
    with run_up(tmp_path, port) as (up, _, nodes):
        assert len(nodes) == 1
        assert redis.Redis(HOST, port, db=1).delete("other") == 1
        stop_up(up)

    for shard_count, slot_counts in [(1, [16384]), (3, [5461, 5461, 5462])]:
        with run_up(tmp_path, port, "--shards", shard_count) as (up, _, _):
            assert get_slot_counts(port) == slot_counts
            assert_has_keys(port)
            stop_up(up)
    assert "omit --shards" in assert_failure(run_cli("up", "--data", tmp_path, "--shards", 2))

    port = find_free_port_range()  # The shards find each other at new addresses too.
    with run_up(tmp_path, port) as (up, _, nodes):
        assert len(nodes) == 3
        assert_has_keys(port)
        assert_success(run_cli("shards", "remove", 2, "-a", f"{HOST}:{port + 1000}"))
        stop_up(up)

    shutil.rmtree(tmp_path / "shard2")
    with run_up(tmp_path, port) as (_, _, nodes):
        assert len(nodes) == 2
        assert_has_keys(port)
