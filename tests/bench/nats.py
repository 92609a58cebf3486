"""NATS JetStream with three replicas and file storage, and its versions of the workloads.

It runs with its defaults, under which it acknowledges a message before any copy is synced.
"""

import functools
import json
import re
import subprocess
import time
from contextlib import contextmanager

from tests.bench.load import Sample, Step, build_request_pool, repeat_steps, run_load
from tests.bench.payloads import generate_payload
from tests.bench.resp import BenchError, check_equal, open_socket
from tests.bench.system import SystemUnderTest
from tests.support.cluster import HOST, allocate_ports, wait_until
from tests.support.redis import require_program

# A delivered message and an acknowledgement each have a line of header and one of body.
MESSAGE_LINES = 2


def encode_publish(subject, inbox, body):
    return b"PUB %b %b %d\r\n%b\r\n" % (subject, inbox, len(body), body)


class NatsConnection:
    """A blocking connection that subscribes to its own inbox."""

    def __init__(self, address, inbox):
        self.socket = open_socket(address)
        self.inbox = inbox
        self._lines = self.socket.makefile("rb")
        self.socket.sendall(b'CONNECT {"verbose":false}\r\nSUB %b 1\r\nPING\r\n' % inbox)
        while self._lines.readline() not in (b"PONG\r\n", b""):
            pass

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._lines.close()
        self.socket.close()

    def detach(self):
        """Return the raw socket after the server's one PING, which would break line counting."""
        while self._lines.readline() not in (b"PING\r\n", b""):
            pass
        self.socket.sendall(b"PONG\r\n")
        self._lines.close()
        return self.socket

    def receive(self):
        while (header := self._lines.readline()) == b"PING\r\n":
            self.socket.sendall(b"PONG\r\n")
        if not header.startswith(b"MSG "):
            raise BenchError(f"NATS replied {header!r}")
        return self._lines.read(int(header.split()[-1]) + 2)[:-2]

    def call_api(self, subject, **body):
        request = json.dumps(body).encode() if body else b""
        self.socket.sendall(encode_publish(b"$JS.API." + subject.encode(), self.inbox, request))
        reply = json.loads(self.receive())
        if "error" in reply:
            raise BenchError(f"NATS replied {reply['error']}")
        return reply


class NatsSystem(SystemUnderTest):
    name = "nats"

    def __init__(self, processes, ports):
        self._processes = processes
        self._addresses = {f"n{index}": (HOST, port) for index, port in enumerate(ports)}
        self._sessions = []
        self.address = self._addresses["n0"]

    def get_pids(self):
        return [process.pid for process in self._processes]

    def connect(self, address=None, inbox=b"admin"):
        return NatsConnection(address or self.address, inbox)

    def open_socket(self):
        return self._sessions.pop(0).detach()

    def create_stream(self, connection_count, max_length=-1, **consumer):
        """Create the stream "s", optionally its consumer "g", and connections to its leader.

        The Nth socket that `open_socket` then returns has the inbox "iN".
        """
        with self.connect() as session:
            settings = {"subjects": ["s"], "storage": "file", "max_msgs": max_length}
            created = session.call_api("STREAM.CREATE.s", name="s", num_replicas=3, **settings)
            if consumer:
                config = {"durable_name": "g", **consumer}
                session.call_api("CONSUMER.CREATE.s.g", stream_name="s", config=config)
        self.address = self._addresses[created["cluster"]["leader"]]
        self.replica_address = min(set(self._addresses.values()) - {self.address})
        self._sessions = [self.connect(inbox=b"i%d" % index) for index in range(connection_count)]

    def check_entries_added(self, total):
        with self.connect() as session:
            stored = session.call_api("STREAM.INFO.s")["state"]["last_seq"]
        check_equal("the number of entries stored", stored, total)

    def clear(self):
        with self.connect() as session:
            for name in session.call_api("STREAM.NAMES")["streams"] or ():
                session.call_api(f"STREAM.DELETE.{name}")

    def is_ready(self):
        # A stream requested too early may never respond, so each attempt uses a new name.
        name = f"probe{time.monotonic_ns()}"
        try:
            with self.connect() as session:
                session.socket.settimeout(1)
                session.call_api(f"STREAM.CREATE.{name}", name=name, num_replicas=3)
        except (OSError, BenchError):
            return False
        return True


@contextmanager
def start_nats(path):
    path.mkdir()
    ports, routes = allocate_ports(3), [f"nats://{HOST}:{port}" for port in allocate_ports(3)]
    processes = []
    try:
        for index, (port, route) in enumerate(zip(ports, routes, strict=True)):
            args = [
                require_program("nats-server"),
                "--jetstream",
                "--store_dir",
                path / str(index),
            ]
            args += ["--addr", HOST, "--port", port, "--name", f"n{index}"]
            args += ["--cluster_name", "bench", "--cluster", route, "--routes", ",".join(routes)]
            args += ["--log", path / f"{index}.log"]
            processes.append(subprocess.Popen([str(arg) for arg in args]))
        system = NatsSystem(processes, ports)
        wait_until(system.is_ready, interval=0.2)
        system.clear()
        yield system
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _build_publish_steps(connection_count, depth, size, entries):
    """Return, for each connection, the steps that publish `depth` messages."""

    def build_request(index):
        return b"".join(
            encode_publish(b"s", b"i%d" % index, generate_payload(size)) for _ in range(depth)
        )

    return [
        [
            Step(request, MESSAGE_LINES * depth, endings=(b"}\r\n",), entries=entries)
            for request in connection_requests
        ]
        for connection_requests in build_request_pool(build_request, connection_count)
    ]


def create_append_workload(connection_count, depth, size=100, max_length=-1):
    steps = functools.cache(
        lambda: _build_publish_steps(connection_count, depth, size, entries=depth)
    )

    def run_workload(system, seconds):
        scripts = [repeat_steps(connection_requests) for connection_requests in steps()]
        system.create_stream(connection_count, max_length)
        sample = run_load(system, scripts, seconds)
        system.check_entries_added(sample.total)
        return sample

    return run_workload


def create_queue_workload(connection_count, batch):
    """Return a workload with one pull consumer, whose acknowledgements are confirmed."""
    steps = functools.cache(lambda: _build_publish_steps(connection_count, batch, 100, entries=0))
    find_subjects = re.compile(rb"(?s) (\$JS\.ACK\S+) 100\r\n.{100}").findall

    def generate_steps(inbox, adds):
        pull = encode_publish(b"$JS.API.CONSUMER.MSG.NEXT.s.g", inbox, b"%d" % batch)
        pull = Step(pull, MESSAGE_LINES * batch)
        ending = b" %b 0\r\n\r\n" % inbox
        for add in repeat_steps(adds):
            yield add
            acks = b"PUB " + (ending + b"PUB ").join(find_subjects((yield pull))) + ending
            yield Step(acks, MESSAGE_LINES * batch, entries=batch)

    def run_workload(system, seconds):
        scripts = [generate_steps(b"i%d" % index, adds) for index, adds in enumerate(steps())]
        system.create_stream(connection_count, ack_policy="explicit", max_ack_pending=-1)
        sample = run_load(system, scripts, seconds)
        system.check_entries_added(sample.total)
        return sample

    return run_workload


def run_wake_workload(system, seconds):
    system.create_stream(0, ack_policy="none", deliver_subject="woken")
    with system.connect() as writer, system.connect(system.replica_address, b"woken") as reader:

        def measure_latency():
            body = generate_payload(100)
            time.sleep(0.004)
            started_at = time.perf_counter()
            writer.socket.sendall(encode_publish(b"s", writer.inbox, body))
            check_equal("the message that woke the reader", reader.receive(), body)
            latency = time.perf_counter() - started_at
            writer.receive()
            return latency

        return Sample.measure_calls(system, measure_latency, seconds)
