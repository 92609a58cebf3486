"""A seeded run of whole nodes: clients under faults, then checks of agreement and progress."""

from contextlib import contextmanager

from structlog.testing import capture_logs

from tests.simulation import operations
from tests.simulation.checker import FAILURE_REPLIES, LinearizabilityChecker
from tests.simulation.cluster import SimulatedCluster, SimulatedConnection
from tests.simulation.faults import FaultInjector
from tests.simulation.history import History
from tests.simulation.network import Network
from tests.simulation.server import create_directory
from tests.simulation.simulator import EPOCH_MS, Simulator
from tests.simulation.workload import Workload
from tidelog_node.versions import MAX_CLUSTER_VERSION, VERSION_1

CLIENT_COUNT = 6


class NodeSchedule:
    def __init__(self, seed):
        self.simulator = Simulator(seed)
        self.random = self.simulator.random
        self.node_count = self.random.choice((1, 3, 3, 3, 3, 3, 5))
        self.logs = []
        self._are_clients_running = False
        self._leaders_only_read = False

    def run(self):
        with self.start_cluster() as cluster:
            faults = self.faults
            if self.random.random() < 0.2:  # Inject faults during bootstrap too.
                faults.start()
                self.simulator.run_for(500)
                self._recover()
            self.start_clients()
            faults.start()
            self.simulator.run_for(self.random.choice((1500, 3000, 5000)))
            self._recover()
            self.check_agreement()
            if cluster.checker.cluster_version > VERSION_1:
                cluster.check_waiters()
            self._check_clock()
            self._check_progress_without_a_minority()
        return cluster.checker

    @contextmanager
    def start_cluster(self, cluster_version=None):
        with create_directory() as directory, capture_logs() as self.logs:
            # The model does not specify when dead-lettering is retried on a full disk.
            self.has_dead_letters = self.random.random() < 0.7
            version = self.random.choice((VERSION_1, MAX_CLUSTER_VERSION, MAX_CLUSTER_VERSION))
            history = History(self.has_dead_letters)
            checker = LinearizabilityChecker([history])
            self.cluster = SimulatedCluster(Network(self.simulator), directory, checker)
            self.cluster.start_servers(self.node_count, cluster_version or version)
            self.faults = FaultInjector(self.cluster, fills_disks=not self.has_dead_letters)
            self.workload = Workload(self.random, history)
            try:
                yield self.cluster
            finally:
                self.cluster.close()

    def start_clients(self):
        self.cluster.wait_until_ready()
        replies = self.cluster.execute(
            self.cluster.get_members()[0], operations.build_setup_operations(self.has_dead_letters)
        )
        assert set(replies) == {"OK"}, f"a healthy cluster answers {replies}"
        self._are_clients_running = True
        # A node answers in order, so a write that is stuck would hide a stale read behind it.
        self._leaders_only_read = self.node_count > 1 and self.random.random() < 0.4
        for _ in range(CLIENT_COUNT):
            self._run_client(None, 0)

    def check_agreement(self):
        cluster = self.cluster
        self._are_clients_running = False
        cluster.wait_until_quiescent()
        for server in cluster.get_members():
            replies = cluster.execute(server, self.workload.read_everything())
            assert not any(reply in FAILURE_REPLIES for reply in replies), (
                f"node {server.node_id} fails"
            )
        cluster.compare_digests()

    def _run_client(self, connection, waited_ms):
        """Run one step of a client. It abandons a slow connection, whose reply is still checked."""
        if not self._are_clients_running:
            return
        if connection is None or not connection.host.is_alive or waited_ms > 500:
            servers = self.cluster.get_members()
            connection = (
                SimulatedConnection(self.cluster, self.random.choice(servers)) if servers else None
            )
            waited_ms = 0
        if connection and connection.is_idle():
            reads_only = self._leaders_only_read and connection.host.replica.raft.is_leader
            batch = [self.workload.generate_operation(reads_only)]
            while not batch[-1].is_blocking and self.random.random() < 0.4:
                batch.append(self.workload.generate_operation(reads_only))
            connection.send(batch)
            waited_ms = 0
        pause_ms = self.random.expovariate(1 / 100)
        self.simulator.call_later(
            pause_ms, lambda: self._run_client(connection, waited_ms + pause_ms)
        )

    def _recover(self):
        self._are_clients_running = False
        self.faults.stop()
        self.faults.wait_for_recovery()

    def _check_clock(self):
        if self.node_count >= 3 and not self.faults.operator.has_changed_membership:
            ahead_ms = self.cluster.checker.committed.time_ms - EPOCH_MS - self.simulator.now_ms
            assert ahead_ms < 2000, "one wrong clock moved the cluster's time"

    def _check_progress_without_a_minority(self):
        cluster = self.cluster
        members = sorted(
            cluster.get_members(), key=lambda server: server is not cluster.get_leader()
        )
        for server in members[: (len(members) - 1) // 2]:
            server.crash(power_cut=self.random.random() < 0.5)
        [reply] = cluster.execute(members[-1], [self.workload.add()])
        assert isinstance(reply, tuple), f"a healthy majority answers {reply}"
