"""Clients in other languages: real programs if Debian packages them, else replayed handshakes."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.redis import require_program
from tests.support.resp_client import Resp3Map, RespClient

PROGRAMS_DIRECTORY = Path(__file__).parent / "programs"
# Debian installs node-redis here, which a Node.js from another source does not search.
ENVIRONMENT = os.environ | {"NODE_PATH": "/usr/share/nodejs"}


def run_program(program, *args, input=None):
    command = [require_program(program), *map(str, args)]
    return subprocess.run(
        command, input=input, capture_output=True, text=True, timeout=60, env=ENVIRONMENT
    )


@pytest.mark.parametrize(
    ("interpreter", "library", "source"),
    [("node", "node-redis", "work_queue.js"), ("ruby", "ruby-redis", "work_queue.rb")],
)
def test_client_library_runs_work_queue(any_ports, interpreter, library, source):
    if run_program(interpreter, "-e", "require('redis')").returncode:
        pytest.skip(f"{library} is not installed")
    result = run_program(interpreter, PROGRAMS_DIRECTORY / source, *any_ports[:2])
    assert result.returncode == 0, result.stderr
    expected = {"read": ["a", "b"], "acked": 1, "claimed": ["b"], "pending": 1, "length": 2}
    assert json.loads(result.stdout) == expected


def test_redis_cli_runs_commands_pipe_and_scan_modes(any_ports):
    def run_redis_cli(node_index, *args, **options):
        result = run_program("redis-cli", "-p", any_ports[node_index], *args, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    assert run_redis_cli(0, "XADD", "s", "1-1", "item", "rope") == ["1-1"]
    assert run_redis_cli(1, "-3", "XRANGE", "s", "-", "+") == ["1-1", "item", "rope"]
    assert run_redis_cli(2, input="MULTI\nXLEN s\nEXEC\n") == ["OK", "QUEUED", "1"]
    piped = run_redis_cli(0, "--pipe", input="XADD s * f v\r\n" * 1000)
    assert piped[-4:] == ["errors:", "0,", "replies:", "1000"]
    assert run_redis_cli(1, "--scan") == ["s"]
    assert "1001 entries" in " ".join(run_redis_cli(2, "--bigkeys"))


def get_info(connection, *section):
    lines = connection.call([b"INFO", *section]).decode().splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


@pytest.mark.parametrize("protocol", [2, 3])
def test_stackexchange_redis_handshake_succeeds(any_ports, protocol):
    token = bytes(range(240, 256))
    with RespClient(any_ports[0], protocol) as connection:
        connection.send(
            "CLIENT SETNAME host(SE.Redis)",
            "CLIENT SETINFO lib-name SE.Redis",
            "CLIENT SETINFO lib-ver 3.0.0",
            "CLIENT ID",
            "CONFIG GET replica-read-only",
            "CONFIG GET databases",
            "CONFIG GET timeout",
            "SENTINEL MASTERS",
            "CLUSTER NODES",
            "GET __Booksleeve_TieBreak",
            [b"ECHO", token],
        )
        assert [connection.read() for _ in range(3)] == ["+OK"] * 3
        assert connection.read() > 0
        assert connection.read()[0] == b"replica-read-only"
        databases = connection.read()
        assert databases == [b"databases", b"16"]
        assert isinstance(databases, Resp3Map) == (protocol == 3)
        assert connection.read() == [b"timeout", b"0"]
        assert [connection.read()[:4] for _ in range(2)] == ["-ERR"] * 2
        assert connection.read() == ("_" if protocol == 3 else "$-1")
        assert connection.read() == token
        assert get_info(connection, b"replication")["role"] == "master"
        server = get_info(connection, b"server")
        assert (server["redis_version"], server["redis_mode"]) == ("8.8.0", "standalone")
        channel = b"__Booksleeve_MasterChanged"
        assert connection.call([b"SUBSCRIBE", channel]) == [b"subscribe", channel, 1]
        assert connection.call("PING") == ("+PONG" if protocol == 3 else [b"pong", b""])


def test_servicestack_redis_handshake_succeeds(any_ports):
    for port in any_ports:
        with RespClient(port) as connection:
            assert connection.call("SELECT 1") == "+OK"
            assert connection.call("CLIENT SETNAME servicestack") == "+OK"
            assert get_info(connection)["redis_version"] == "8.8.0"
            assert connection.call("ROLE")[0] == b"master"


def test_redis_benchmark_runs_its_default_tests(cluster):
    port = cluster.get_followers()[0].resp_port
    result = run_program("redis-benchmark", "-h", "127.0.0.1", "-p", port, "-n", 600, "--csv")
    assert (result.returncode, result.stderr) == (0, "")
    test_names = {line.split(",")[0].strip('"') for line in result.stdout.splitlines()}
    assert {"PING_INLINE", "SET", "SPOP", "ZPOPMIN", "MSET (10 keys)"} <= test_names
