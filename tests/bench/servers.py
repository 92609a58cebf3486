"""Starts the systems under test."""

import shlex
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tests.bench.nats import start_nats
from tests.bench.system import SystemUnderTest
from tests.support.certificates import CertificateFiles
from tests.support.cluster import HOST, Cluster, allocate_ports, wait_until
from tests.support.redis import RedisServer, require_program

TITLES = {
    "tidelog": "Tidelog",
    "redis": "Redis with `WAIT`",
    "redis-nowait": "Redis without `WAIT`",
    "kvrocks": "Kvrocks with `WAIT`",
    "redis-plain": "Plain Redis",
    "nats": "NATS",
}


@dataclass(frozen=True)
class SystemSetup:
    """The configuration with which a benchmark needs all systems to be started."""

    tls: bool = False
    sync_delay_ms: int = 0
    tidelog_node_count: int = 3


class TidelogSystem(SystemUnderTest):
    name = "tidelog"
    # An idle node checkpoints after five seconds, and only then frees what FLUSHALL has deleted.
    background_delay_seconds = 5.2

    def __init__(self, cluster, tls):
        self.cluster = cluster
        self.tls = tls
        if "uncompiled" in cluster.nodes[0].read_log():
            print("Tidelog is uncompiled: point TIDELOG_TEST_PYTHON at a build.", file=sys.stderr)
        self.find_leader()

    def find_leader(self):
        self.leader = self.cluster.get_leader()
        self.address = (HOST, self.leader.resp_port)
        self.replica_address = (HOST, [*self.cluster.get_followers(), self.leader][0].resp_port)

    def get_pids(self):
        return [node.process.pid for node in self.cluster.nodes]

    def clear(self):
        self.find_leader()
        super().clear()


class RedisSystem(SystemUnderTest):
    def __init__(self, name, servers, ports, tls=None):
        self.name = name
        self.tls = tls
        self.address = (HOST, ports[0])
        self.replica_address = (HOST, ports[-1])
        self.wait_commands = [[b"WAIT", b"1", b"0"]] if name in ("redis", "kvrocks") else []
        self._servers = servers

    def get_pids(self):
        return [server.process.pid for server in self._servers]

    def clear(self):
        with self.connect() as connection:
            connection.call("FLUSHALL")
            connection.call("WAIT", len(self._servers) - 1, 30_000)


@contextmanager
def start_systems(path, names, setup=SystemSetup()):
    """Start the named systems, and yield them by name."""
    path.mkdir(parents=True)
    certificates = CertificateFiles(path) if setup.tls else None
    launcher = _build_slow_sync_launcher(setup.sync_delay_ms) if setup.sync_delay_ms else []
    with ExitStack() as stack:
        systems = []
        if "tidelog" in names:
            node_count = setup.tidelog_node_count
            systems.append(
                _start_tidelog(stack, path / "tidelog", certificates, launcher, node_count)
            )
        if {"redis", "redis-nowait"} & set(names):
            systems += _start_replicated_redis(stack, path / "redis", certificates, launcher)
        if "redis-plain" in names:
            server = stack.enter_context(RedisServer(path / "plain"))
            systems.append(RedisSystem("redis-plain", [server], [server.port]))
        if "kvrocks" in names:
            systems.append(_start_kvrocks(stack, path / "kvrocks"))
        if "nats" in names:
            systems.append(stack.enter_context(start_nats(path / "nats")))
        yield {system.name: system for system in systems if system.name in names}


def _build_slow_sync_launcher(delay_ms):
    """Return a command prefix that delays each sync. Other system calls are not affected."""
    return [
        *(
            require_program("strace"),
            "--daemonize",
            "--follow-forks",
            "--seccomp-bpf",
            "--quiet=all",
        ),
        *("--output=/dev/null", "--trace=fsync,fdatasync", "--signal=none"),
        f"--inject=fsync,fdatasync:delay_exit={delay_ms}ms",
    ]


def _start_tidelog(stack, path, certificates, launcher, node_count):
    cluster_options = {}
    if certificates:
        cluster_options = {
            "options": certificates.build_options(),
            "client": {"ssl": True, "ssl_ca_certs": certificates.ca_path},
            "http_tls": certificates.create_client_context(),
        }
    cluster = Cluster(path, node_count, **cluster_options)
    for node in cluster.nodes:
        node.launcher = launcher
    return TidelogSystem(stack.enter_context(cluster), cluster_options.get("http_tls"))


def _wait_for_replicas(primary):
    with primary.connect_redis(protocol=2) as client:
        client.set("replicated", 1)
        wait_until(lambda: client.wait(2, 500) == 2)


def _start_kvrocks(stack, path):
    """Start a primary and two replicas that sync each write, as `appendfsync always` does."""
    servers = []
    for index in range(3):
        options = ["--rocksdb.write_options.sync", "yes", "--resp3-enabled", "yes"]
        if servers:
            options += ["--slaveof", f"{HOST} {servers[0].port}"]
        servers.append(stack.enter_context(RedisServer(path / str(index), "kvrocks", options)))
    _wait_for_replicas(servers[0])
    return RedisSystem("kvrocks", servers, [server.port for server in servers])


def _start_replicated_redis(stack, path, certificates, launcher):
    path.mkdir()
    program = path / "launch"
    program.write_text(
        f'#!/bin/sh\nexec {shlex.join([*launcher, require_program("redis-server")])} "$@"\n'
    )
    program.chmod(0o700)
    servers, ports = [], []
    for index, tls_port in enumerate(allocate_ports(3)):
        options = ["--appendonly", "yes", "--appendfsync", "always"]
        # Never disconnect a lagging replica, because its full resync would slow the primary.
        options += ["--client-output-buffer-limit", "replica 0 0 0"]
        options += ["--repl-diskless-sync-delay", 0]
        if certificates:
            options += ["--tls-port", tls_port, "--tls-replication", "yes"]
            options += [
                "--tls-cert-file",
                certificates.cert_path,
                "--tls-key-file",
                certificates.key_path,
            ]
            options += ["--tls-ca-cert-file", certificates.ca_path, "--tls-auth-clients", "no"]
        if ports:
            options += ["--replicaof", HOST, ports[0]]
        servers.append(stack.enter_context(RedisServer(path / str(index), program, options)))
        ports.append(tls_port if certificates else servers[-1].port)
    _wait_for_replicas(servers[0])
    tls = certificates and certificates.create_client_context()
    return [RedisSystem(name, servers, ports, tls) for name in ("redis", "redis-nowait")]
