"""A follower behind a slow link converges while writes go on. Sizes are scaled from MiB to KiB."""

from dataclasses import replace

import pytest
from structlog.testing import capture_logs

from tests.simulation import server as server_module
from tests.simulation.network import Network
from tests.simulation.server import SimulatedServer
from tests.simulation.simulator import FakeHost, Simulator
from tests.support.machine import build_args
from tidelog_node.raft.config import RaftConfig
from tidelog_node.replication import catch_up
from tidelog_node.replication.outbox import ReplyHandler
from tidelog_node.settings import Settings
from tidelog_node.state_machine import command_table
from tidelog_node.storage import snapshot

KIB = 1024
ENTRY_BYTES = 4 * KIB
WRITE_INTERVAL_MS = 20  # About 200 KiB a second.


class SlowNetwork(Network):
    """Bulk frames to node `slow_node_id` take time in proportion to their size."""

    slow_node_id = 0
    bytes_per_ms = 1

    def send_frame(self, link, frame, urgent):
        if not urgent and link.remote_link.host.server.node_id == self.slow_node_id:
            start_ms = max(self.simulator.now_ms, link.arrivals_ms[False])
            link.arrivals_ms[False] = start_ms + len(frame) / self.bytes_per_ms
        super().send_frame(link, frame, urgent)


class Writer(ReplyHandler):
    """Appends to a capped stream, one entry at a time."""

    def __init__(self, server):
        super().__init__()
        self.server = server
        self.reply_count = 0
        self.write_entry()

    def write_entry(self):
        body = self.server.simulator.random.randbytes(ENTRY_BYTES)
        request = command_table.parse_request(
            0, build_args("XADD", "s", "MAXLEN", 100, "*", "body", body)
        )
        self.server.replica.pipeline.submit(self, request)

    def on_reply(self, request, reply):
        assert not isinstance(reply, Exception), reply
        self.reply_count += 1
        self.server.simulator.call_later(WRITE_INTERVAL_MS, self.write_entry, self.server.host)


class Harness:
    """Three simulated nodes, of which `lagging_server` is stopped and needs a snapshot."""

    def __init__(self, path, logs):
        self.logs = logs
        self.simulator = Simulator(1)
        self.network = SlowNetwork(self.simulator)
        self.network.latency_ms = 0.2
        self.servers = [
            SimulatedServer(self.network, path, n, [1, 2, 3], lambda _: None) for n in (1, 2, 3)
        ]
        for server in self.servers:
            server.sync_ms = 0
            server.start()
        self.wait_until(lambda: all(server.replica.is_ready() for server in self.servers))
        self.servers.sort(key=lambda server: server.replica.raft.is_leader)
        self.lagging_server, self.follower, self.leader = self.servers
        self.lagging_server.crash()
        self.network.slow_node_id = self.lagging_server.node_id

    def start_lagging_server(self, writing_server, bytes_per_ms):
        self.writer = Writer(writing_server)
        self.simulator.run_for(3000)
        self.network.bytes_per_ms = bytes_per_ms
        self.lagging_server.start()

    def get_lag(self):
        return (
            self.leader.replica.applier.applied_state.index
            - self.lagging_server.replica.applier.applied_state.index
        )

    def count_logs(self, text):
        return sum(text in line["event"] for line in self.logs)

    def wait_until(self, condition):
        self.simulator.run_until(condition, 60_000, "the condition is still false")


@pytest.fixture
def harness(tmp_path, monkeypatch):
    def make_settings(**fields):
        sizes = {"segment_bytes": 8 * KIB, "checkpoint_bytes": 32 * KIB, "log_keep_bytes": 0}
        return replace(Settings(**fields), **sizes)

    monkeypatch.setattr(server_module, "Settings", make_settings)
    monkeypatch.setattr(
        server_module, "RaftConfig", lambda *_: RaftConfig(KIB, 16 * KIB, 16 * KIB, KIB)
    )
    monkeypatch.setattr(
        FakeHost, "run_job", lambda host, job, done: host._simulate_job(job, done, 2)
    )
    monkeypatch.setattr(snapshot, "_CHUNK_BYTES", 16 * KIB)
    for name in ("_CAUGHT_UP_BYTES", "_MIN_FAR_BEHIND_BYTES", "_MIN_WRITE_LIMIT"):
        monkeypatch.setattr(catch_up, name, getattr(catch_up, name) // KIB)
    with capture_logs() as logs:
        harness = Harness(tmp_path, logs)
        yield harness
    for server in harness.servers:
        server.release_files()


@pytest.mark.parametrize("writing_server", ["leader", "follower"])
def test_catch_up_takes_one_snapshot_on_a_link_slower_than_the_writer(harness, writing_server):
    harness.start_lagging_server(getattr(harness, writing_server), bytes_per_ms=100)
    reply_count = harness.writer.reply_count
    harness.wait_until(lambda: harness.get_lag() <= 4)
    assert harness.count_logs("installed a snapshot") == 1
    assert harness.writer.reply_count > reply_count + 50

    harness.network.bytes_per_ms = 10_000
    harness.simulator.run_for(1000)
    assert harness.count_logs("limiting writes") == harness.count_logs("no longer limited") > 0
    assert harness.leader.replica.wal.get_size_bytes() < 200 * KIB


def test_catch_up_releases_log_and_writers_when_the_follower_stops(harness):
    harness.start_lagging_server(harness.leader, bytes_per_ms=100)
    harness.wait_until(lambda: harness.count_logs("limiting writes"))
    harness.lagging_server.crash()
    harness.simulator.run_for(500)
    assert harness.count_logs("no longer limited") == 1
    harness.wait_until(lambda: harness.leader.replica.wal.get_size_bytes() > 400 * KIB)
    harness.wait_until(lambda: harness.leader.replica.wal.get_size_bytes() < 200 * KIB)


def test_catch_up_limits_writes_so_that_the_log_fits_a_small_disk(harness):
    harness.leader.disk.capacity_bytes = 600 * KIB
    harness.start_lagging_server(harness.leader, bytes_per_ms=100)
    harness.wait_until(lambda: harness.get_lag() <= 4)
    assert harness.count_logs("installed a snapshot") == 1
    assert not harness.count_logs("nearly full")


class TimedClient(ReplyHandler):
    """Sends commands one at a time, obeys backpressure, and records the latency of each."""

    def __init__(self, server, *command):
        super().__init__()
        self.server = server
        self.command = command
        self.latencies_ms = []
        self.send_command()

    def send_command(self):
        pipeline = self.server.replica.pipeline
        if pipeline.backpressure.is_active:
            pipeline.backpressure.on_drain(self.send_command)
        else:
            self.submitted_ms = self.server.simulator.now_ms
            pipeline.submit(self, command_table.parse_request(0, build_args(*self.command)))
            pipeline.dispatch()

    def on_reply(self, request, reply):
        assert not isinstance(reply, Exception), reply
        self.latencies_ms.append(self.server.simulator.now_ms - self.submitted_ms)
        self.server.simulator.call_later(1, self.send_command, self.server.host)


@pytest.fixture
def limited_harness(harness, monkeypatch):
    """The leader and the follower enforce the minimum write limit, 4 KiB a second."""
    monkeypatch.setattr(
        catch_up.CatchUpController,
        "_announce_write_limit",
        lambda controller, _: controller._apply_write_limit(4 * KIB, 0),
    )
    harness.simulator.run_for(500)
    return harness


def start_writers(server, count, size_bytes):
    command = ("XADD", "s", "MAXLEN", 1, "*", "body", bytes(size_bytes))
    return [TimedClient(server, *command) for _ in range(count)]


@pytest.mark.parametrize(("writer_count", "size_bytes"), [(1, 64 * KIB), (16, KIB)])
def test_write_limit_delays_accepted_command_by_at_most_one_second(
    limited_harness, writer_count, size_bytes
):
    clients = []
    for server in (limited_harness.leader, limited_harness.follower):
        clients += [
            TimedClient(server, "XLEN", "s"),
            *start_writers(server, writer_count, size_bytes),
        ]
    limited_harness.simulator.run_for(20_000)
    assert all(client.latencies_ms and max(client.latencies_ms) < 1100 for client in clients)


def test_write_limit_does_not_delay_reads_on_other_node(limited_harness):
    start_writers(limited_harness.leader, 1, 64 * KIB)
    reader = TimedClient(limited_harness.follower, "XLEN", "s")
    limited_harness.simulator.run_for(3000)
    assert len(reader.latencies_ms) > 100 and max(reader.latencies_ms) < 100


def test_write_limit_bounds_throughput_of_all_nodes(limited_harness):
    servers = (limited_harness.leader, limited_harness.follower)
    writers = [writer for server in servers for writer in start_writers(server, 16, KIB)]
    limited_harness.simulator.run_for(20_000)
    write_count = sum(len(writer.latencies_ms) for writer in writers)
    assert 3 * 20 <= write_count <= 5 * 20
