"""Clusters of real `tidelog serve` processes on free loopback ports."""

import fcntl
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.forked_process import ForkServers

HOST = "127.0.0.1"
# Absolute, because tests may change their working directory.
PYTHON = os.path.abspath(shutil.which(os.environ.get("TIDELOG_TEST_PYTHON", sys.executable)))
TIDELOG_COMMAND = [PYTHON, "-m", "tidelog_node"]

# Above the product's default ports, and below the operating system's ephemeral ports.
PORT_RANGE = range(10_000, 26_000)
# A test run claims port N by locking byte N of this file until the run ends.
_port_locks = os.open(
    Path(tempfile.gettempdir(), f"tidelog-test-ports-{os.getuid()}"), os.O_RDWR | os.O_CREAT
)
_claimed_ports = set()

# The clusters that are currently open, so that a failing test can show their logs.
open_clusters = []
# The logs of the clusters that were closed by an exception during the current test.
logs_of_failed_clusters = []
# Set under pytest. Benchmarks start their processes as users do.
fork_servers: ForkServers | None = None


def claim_port(port):
    """Reserve `port` against this and all other test runs. Return False if it is in use."""
    if port in _claimed_ports:
        return False
    try:
        fcntl.lockf(_port_locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
        with socket.socket() as probe:
            probe.bind((HOST, port))
    except OSError:
        return False
    _claimed_ports.add(port)
    return True


def allocate_ports(count):
    """Return `count` unused ports that no other test will be given."""
    ports = []
    generator = random.SystemRandom()
    while len(ports) < count:
        if claim_port(port := generator.choice(PORT_RANGE)):
            ports.append(port)
    return ports


def wait_until(condition, timeout=30.0, interval=0.02):
    """Return the first truthy result of `condition()`. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            code = getattr(condition, "__code__", None)
            location = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(condition)
            raise AssertionError(f"condition is still false after {timeout} s: {location}")
        time.sleep(interval)
    return value


def read_files(directory):
    """Yield up to 64 MiB of each file under `directory`, in which a node may be renaming files."""
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
            yield file.read(2**26)


def build_environment(extra=None):
    """Return this process's environment without TIDELOG_* variables, plus `extra`."""
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith("TIDELOG_")
    }
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Otherwise every start recompiles the source.
    variables.pop("GRPC_VERBOSITY", None)  # A command that a test runs in process sets it.
    return variables | {name: str(value) for name, value in (extra or {}).items()}


def _can_fork(env):
    return fork_servers is not None and fork_servers.supports_environment(env)


def run_cli(*args, env=None, input=None, timeout=60, text=True, cwd=None):
    """Run `tidelog ARGS`, and return the CompletedProcess regardless of its exit code."""
    args, env = list(map(str, args)), build_environment(env)
    if _can_fork(env):
        return fork_servers.run(args, env, input, timeout, text, cwd)
    return subprocess.run(
        [*TIDELOG_COMMAND, *args],
        env=env,
        input=input,
        stdin=subprocess.DEVNULL if input is None else None,
        capture_output=True,
        text=text,
        timeout=timeout,
        cwd=cwd,
    )


class NodeProcess:
    """The process of one member. It can be killed and restarted with the same ports and data."""

    def __init__(self, cluster, node_id):
        self.cluster = cluster
        self.id = node_id
        self.data_directory = cluster.path / f"node{node_id}"
        self.log_path = cluster.path / f"node{node_id}.log"
        self.host = HOST
        ports = allocate_ports(5)
        self.resp_port, self.grpc_port, self.http_port, self.sentinel_port, self.peer_port = ports
        self.options = []  # Appended to the cluster's options.
        self.python = None  # The interpreter of another installation, to run a different build.
        self.launcher = []  # A command prefix, such as strace.
        self.process = None
        self.is_paused = False

    def __repr__(self):
        return f"<node {self.id}>"

    @property
    def grpc_address(self):
        return f"{self.host}:{self.grpc_port}"

    @property
    def peer_address(self):
        return f"{self.host}:{self.peer_port}"

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def build_arguments(self):
        """Return the arguments that follow `tidelog` on this node's command line."""
        options = {
            "--id": self.id,
            "--data": self.data_directory,
            "--resp": f"{self.host}:{self.resp_port}",
            "--grpc": self.grpc_address,
            "--http": f"{self.host}:{self.http_port}",
            "--sentinel": f"{self.host}:{self.sentinel_port}",
            "--peers": ",".join(f"{node.id}={node.peer_address}" for node in self.cluster.nodes),
        }
        arguments = [argument for option in options.items() for argument in option]
        return [
            str(argument)
            for argument in ["serve", *arguments, *self.cluster.options, *self.options]
        ]

    def start(self, wait=False):
        """Start the process. With `wait`, return only once the node is ready."""
        assert not self.is_running, f"{self} is running already"
        self._reap_process()
        command, env = TIDELOG_COMMAND, build_environment(self.cluster.env)
        if self.python is not None:
            command = [self.python, *TIDELOG_COMMAND[1:]]
            env.pop("PYTHONPATH", None)
        # The node stops when its stdin closes, so it cannot outlive a killed test run.
        args = [*self.build_arguments(), "--stop-with-stdin"]
        with self.log_path.open("ab") as log:
            if self.python is None and not self.launcher and _can_fork(env):
                self.process = fork_servers.start(args, env, log, log)
            else:
                self.process = subprocess.Popen(
                    [*self.launcher, *command, *args],
                    env=env,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    process_group=0,
                )
        if wait:
            self.wait_ready()

    def kill(self):
        """Send SIGKILL, and wait for the process to exit."""
        if self.process is not None:
            self.process.kill()
            self._reap_process()

    def stop(self):
        """Send SIGTERM, and return the exit code."""
        self.process.terminate()
        self.resume()
        return self.wait_exit()

    def wait_exit(self, timeout=30):
        """Wait for the process to exit, and return the exit code."""
        exit_code = self.process.wait(timeout)
        self._reap_process()
        return exit_code

    def _reap_process(self):
        if self.process is not None:
            self.process.wait()
            self.process.stdin.close()
        self.process = None
        self.is_paused = False

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        self.is_paused = True

    def resume(self):
        self.process.send_signal(signal.SIGCONT)
        self.is_paused = False

    def wipe(self):
        assert not self.is_running
        shutil.rmtree(self.data_directory)

    def read_log(self):
        """Return the node's output, from all of its starts."""
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def wait_for_log(self, text, start_offset=0):
        """Wait until the output has `text`. A line can appear after the reply that it describes."""
        wait_until(lambda: text in self.read_log()[start_offset:])

    def connect_redis(self, **options):
        """Return a redis-py client that never retries, so that no error is hidden."""
        defaults = {"retry": Retry(NoBackoff(), 0), "socket_timeout": 30}
        return redis.Redis(
            self.host, self.resp_port, **defaults | self.cluster.client_options | options
        )

    def get_raft_info(self):
        """Return INFO raft as a dict, which is empty if the node does not respond."""
        if not self.is_running or self.is_paused:
            return {}
        try:
            with self.connect_redis(socket_timeout=5) as client:
                return client.info("raft")
        except (redis.ConnectionError, redis.TimeoutError):
            return {}

    def get_http_status(self, path):
        """Return the status code of `GET path`, or None if the node does not respond."""
        context = self.cluster.http_tls
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        url = f"{'https' if context else 'http'}://{self.host}:{self.http_port}{path}"
        try:
            with opener.open(url, timeout=5) as response:
                return response.status
        except urllib.error.HTTPError as error:
            with error:
                return error.code
        except OSError:
            return None

    def is_ready(self):
        assert self.is_running, f"{self} is not running:\n{self.read_log()}"
        return self.get_http_status("/readyz") == 200

    def wait_ready(self, timeout=60):
        wait_until(self.is_ready, timeout, interval=0.05)


class Cluster:
    """A context manager that starts the nodes, waits until all are ready, and kills them on exit.

    `options` and `env` are passed to every `tidelog serve`. `client` holds the default arguments of
    `NodeProcess.connect_redis`; the password defaults to the one in `env`. `http_tls` is the
    SSLContext for the readiness checks of nodes that use TLS. With `start=False`, no node is
    started on entry.
    """

    def __init__(self, path, size=3, options=(), env=None, client=None, http_tls=None, start=True):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self.options = list(options)
        self.env = dict(env or {})
        self.client_options = {"password": self.env.get("TIDELOG_PASSWORD")} | (client or {})
        self.http_tls = http_tls
        self.nodes = [NodeProcess(self, node_id) for node_id in range(1, size + 1)]
        self._start_on_entry = start

    def __enter__(self):
        open_clusters.append(self)
        try:
            if self._start_on_entry:
                self.start()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, error_type, error, traceback):
        self.kill()
        open_clusters.remove(self)
        if error is not None:
            logs_of_failed_clusters.extend(self.read_log_tails())

    @property
    def grpc_addresses(self):
        """The comma-separated addresses, as `tidelog.connect` and `--address` accept them."""
        return ",".join(node.grpc_address for node in self.nodes)

    def start(self):
        """Start every node that is not running, and wait until all are ready."""
        for node in self.nodes:
            if not node.is_running:
                node.start()
        self.wait_ready()

    def kill(self):
        """Send SIGKILL to all nodes before waiting for any of them."""
        for node in self.nodes:
            if node.is_running:
                node.process.kill()
        for node in self.nodes:
            node.kill()

    def create_node(self):
        """Return a new node, which is neither started nor a member yet."""
        self.nodes.append(NodeProcess(self, max(node.id for node in self.nodes) + 1))
        return self.nodes[-1]

    def get_live_nodes(self):
        """Return the nodes that the test has started, and has not stopped or paused."""
        return [node for node in self.nodes if node.process is not None and not node.is_paused]

    def wait_ready(self, timeout=60):
        nodes = self.get_live_nodes()
        # A list checks every node, so a node that failed to start is reported at once.
        wait_until(lambda: all([node.is_ready() for node in nodes]), timeout, interval=0.05)  # noqa: C419

    def get_leader(self, timeout=30):
        """Wait for a live node that is the leader in the highest term of any live node."""

        def find_leader():
            info_by_node = {
                node: info for node in self.get_live_nodes() if (info := node.get_raft_info())
            }
            term = max((info["raft_term"] for info in info_by_node.values()), default=0)
            for node, info in info_by_node.items():
                if info["raft_role"] == "leader" and info["raft_term"] == term:
                    return node
            return None

        return wait_until(find_leader, timeout)

    def get_followers(self):
        leader = self.get_leader()
        return [node for node in self.get_live_nodes() if node is not leader]

    def run_cli(self, *args, **options):
        """Run a `tidelog` command against this cluster's live nodes."""
        addresses = ",".join(node.grpc_address for node in self.get_live_nodes())
        return run_cli(*args, "--address", addresses, env=self.env, **options)

    def read_log_tails(self, line_count=60):
        """Return (log path, its last `line_count` lines) for each node."""
        return [
            (str(node.log_path), "\n".join(node.read_log().splitlines()[-line_count:]))
            for node in self.nodes
        ]
