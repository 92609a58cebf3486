"""Runs one of the repository's Compose files with a unique project name and free ports."""

import json
import re
import secrets
import shlex
import shutil
import subprocess
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.cluster import HOST, allocate_ports, build_environment, wait_until

ROOT = Path(__file__).parents[2]
IMAGE = "tidelog:test"
COMPILED_MODULES = ["tidelog_node/raft/*.py"]
NODES = ("node1", "node2", "node3")


def run_command(*args, env=None, timeout=120):
    result = subprocess.run(args, env=env, capture_output=True, text=True, timeout=timeout)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout.strip()


def is_successful(*args):
    return shutil.which(args[0]) and subprocess.run(args, capture_output=True).returncode == 0


def find_compose():
    for args in (("docker", "compose"), ("docker-compose",)):
        if is_successful(*args, "version"):
            return args
    return None


def _copy_build_context(directory):
    """Copy what the Dockerfile reads, with a short list of modules to compile.

    That exercises the image's toolchain in seconds. `make test` has already compiled the full list.
    """
    for name in ("Dockerfile", ".dockerignore", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    for name in ("client", "node"):
        shutil.copytree(ROOT / name, directory / name)
    (directory / "node/compiled-modules.txt").write_text("\n".join(COMPILED_MODULES))


class ComposeProject:
    def __init__(self, path, compose, base_image, file_name="compose.yaml", nodes=NODES):
        self.nodes = nodes
        self.name = f"tidelog-test-{secrets.token_hex(4)}"
        self.network = f"{self.name}_default"
        self.env = {"TIDELOG_IMAGE": IMAGE, "BASE_IMAGE": base_image}
        text = (ROOT / file_name).read_text()
        published = sorted({int(port) for port in re.findall(r"127\.0\.0\.1:(\d+)", text)})
        self._ports = dict(zip(published, allocate_ports(len(published)), strict=True))
        compose_path = path / file_name
        compose_path.parent.mkdir(exist_ok=True)
        compose_path.write_text(
            re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda match: str(self._ports[int(match[0])]), text)
        )
        _copy_build_context(path)
        self.compose_command = compose
        self._compose = [*compose, "-p", self.name, "-f", compose_path]

    def run_compose(self, *args, timeout=120):
        return run_command(*self._compose, *args, env=build_environment(self.env), timeout=timeout)

    def run_shell(self, script, directory):
        """Run documented commands in `directory`, with `docker compose` meaning this project."""
        script = script.replace("docker compose", shlex.join(map(str, self._compose)))
        script = f"cd {shlex.quote(str(directory))}\n{script}"
        return run_command("sh", "-ec", script, env=build_environment(self.env))

    def up(self):
        self.run_compose("up", "--detach", timeout=1200)
        self.containers = {node: self.run_compose("ps", "-q", node) for node in self.nodes}
        self.password = self.run_compose("exec", "-T", self.nodes[0], "tidelog", "password")
        self.wait_ready(*self.nodes)

    def remove(self):
        print(self.run_compose("logs", "--no-color", "--tail", "40"))
        self.run_compose("down", "--volumes", "--timeout", "1")

    def get_port(self, node, first_port):
        """Return the published port of `node`. `first_port` is the first node's, in the file."""
        return self._ports[first_port + self.nodes.index(node)]

    def inspect_container(self, node):
        return json.loads(run_command("docker", "inspect", self.containers[node]))[0]

    def get_ip_address(self, node):
        return self.inspect_container(node)["NetworkSettings"]["Networks"][self.network][
            "IPAddress"
        ]

    def connect_redis(self, node, **options):
        defaults = {"password": self.password, "retry": Retry(NoBackoff(), 0), "socket_timeout": 10}
        return redis.Redis(HOST, self.get_port(node, 6379), **defaults | options)

    def wait_ready(self, *nodes):
        """Wait until each of `nodes` serves a read, which requires a quorum."""

        def is_responding(node):
            try:
                return self.connect_redis(node).dbsize() >= 0
            except redis.RedisError:
                return False

        wait_until(lambda: all(map(is_responding, nodes)), timeout=60, interval=0.1)

    def get_leader(self):
        leader_id = wait_until(lambda: self.connect_redis("node1").info("raft")["raft_leader_id"])
        return f"node{leader_id}"

    def run_in_network(self, program):
        """Run Python `program` in a new container on the nodes' network. Return its output."""
        args = ["docker", "run", "--rm", "--network", self.network, "--entrypoint", "python"]
        return run_command(*args, "--env", f"PASSWORD={self.password}", IMAGE, "-c", program)
