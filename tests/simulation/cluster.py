"""Simulated servers and their clients. A checker observes all that they do."""

from collections import Counter, deque
from functools import partial

from tests.simulation.operations import UNANSWERED, ConsumingOperation
from tests.simulation.server import SimulatedServer
from tidelog_node.cluster.config import ClusterConfig
from tidelog_node.replication.outbox import ReplyHandler

RECOVERY_TIMEOUT_MS = 20_000


class SimulatedConnection(ReplyHandler):
    def __init__(self, cluster, server):
        super().__init__()
        self.cluster = cluster
        self.server = server
        self.host = server.host
        self.pending_operations = deque()
        # The position that it has reached in each history.
        self.positions = Counter()
        cluster.connections.append(self)

    def is_idle(self):
        return not self.pending_operations or not self.host.is_alive

    def send(self, operations):
        """Send `operations` as a pipeline. Only the last may block."""
        for operation in operations:
            operation.history = operation.history or self.cluster.checker.histories[0]
            self.cluster.checker.record_request(operation)
        self.pending_operations.extend(operations)

        def arrive():
            for operation in operations:
                self.server.trace(f"gets {operation.text}")
                operation.proposer_version = self.server.get_cluster_version()
                self.host.replica.pipeline.submit(self, operation.request)

        self.cluster.simulator.call_later(0, arrive, self.host)

    def on_reply(self, request, reply):
        operation = self.pending_operations.popleft()
        assert request is operation.request, "replies are out of order"
        operation.set_reply(reply)
        self.server.trace(f"answers {operation.text} with {operation.reply}")
        self.cluster.unchecked_replies.append((self, operation))

    def check_reply(self, operation):
        """The checker must have seen the entries that this connection's node has applied."""
        history = operation.history
        self.positions[history] = self.cluster.checker.check_reply(
            operation, self.positions[history]
        )


class SimulatedCluster:
    """One Raft group. `name_prefix` distinguishes its servers from the others in `network`."""

    def __init__(self, network, directory, checker, name_prefix=""):
        self.simulator = network.simulator
        self.network = network
        self.checker = checker
        self.name_prefix = name_prefix
        self.servers = {}
        self.connections = []
        self.unchecked_replies = deque()
        self.after_next_write = None
        self._checked_indexes = {}
        self._checked_version = self.checker.cluster_version
        self._directory = directory

    def start_servers(self, node_count, cluster_version):
        node_ids = list(range(1, node_count + 1))
        for node_id in node_ids:
            server = self.add_server(node_id, node_ids)
            server.max_cluster_version = cluster_version
            server.start()

    def add_server(self, node_id, peer_ids):
        server = self.servers[node_id] = self.create_server(
            self.network, self._directory, node_id, peer_ids, self._observe, self.name_prefix
        )
        return server

    def create_server(self, *arguments):
        return SimulatedServer(*arguments)

    def get_running_servers(self):
        return [server for server in self.servers.values() if server.host]

    def get_members(self):
        """Return the running servers that are in the committed membership."""
        members = ClusterConfig.decode(self.checker.membership.context).members
        return [server for server in self.get_running_servers() if server.node_id in members]

    def get_leader(self):
        return next(
            (server for server in self.get_running_servers() if server.replica.raft.is_leader), None
        )

    def send_to_leader(self, server, request):
        replica = server.replica
        self.simulator.call_later(0, lambda: replica.send_to_leader(request), server.host)

    def execute(self, server, operations):
        connection = SimulatedConnection(self, server)
        connection.send(operations)
        self.simulator.run_until(connection.is_idle, 10_000, f"node {server.name} never answers")
        return [operation.reply for operation in operations]

    def wait_until_ready(self):
        def is_ready():
            members = self.get_members()
            return (
                members
                and all(server.replica.is_ready() for server in members)
                # A node that missed the close of its links seems ready until they time out.
                and all(link.remote_link.is_open for s in members for link in s.host.links)
                and self.get_leader() in members
                and not self.checker.is_out_of_space
            )

        self.simulator.run_until(
            is_ready, RECOVERY_TIMEOUT_MS, "a member of a healthy cluster is never ready"
        )

    def wait_until_quiescent(self):
        """Wait until every waiting client is blocked with nothing to read."""

        def is_quiescent(connection):
            if connection.is_idle():
                return True
            operation = connection.pending_operations[0]
            if operation.request.block_ms != 0:
                return False
            if connection.server not in self.get_members():
                return True
            if operation.history not in self.checker.histories:
                return False
            if isinstance(operation, ConsumingOperation):
                return not operation.count_deliverable()
            return not operation.run_on(operation.history.model)

        self.simulator.run_until(
            lambda: all(map(is_quiescent, self.connections)),
            RECOVERY_TIMEOUT_MS,
            "a client is left waiting",
        )

    def compare_digests(self):
        members, checker = self.get_members(), self.checker

        def are_replicas_caught_up():
            return all(
                server.replica.applier.applied_state.index == checker.committed.index
                and not server.replica.pipeline.executor.apply_task.is_suspended
                for server in members
            )

        self.simulator.run_until(
            are_replicas_caught_up, RECOVERY_TIMEOUT_MS, "a replica stays behind"
        )
        for server in members:
            digest = server.replica.applier.machine.prepare_digest()()
            checker.compare_digest(checker.committed.index, digest.hex())

    def check_waiters(self):
        """Assert that the waiters become exactly those of the clients that are still blocked."""

        def are_waiters_current():
            members = self.get_members()
            blocked_operations = {
                connection.pending_operations[0]
                for connection in self.connections
                if not connection.is_idle()
                and connection.server in members
                and connection.pending_operations[0].request.is_write
            }
            waiters = self.checker.waiters.waiters.values()
            return {waiter.operation for waiter in waiters} == blocked_operations

        self.simulator.run_until(
            are_waiters_current, RECOVERY_TIMEOUT_MS, "the waiters are not the blocked clients"
        )

    def close(self):
        for server in self.servers.values():
            server.release_files()

    def _observe(self, host):
        self.checker.observe(host.replica)
        while self.unchecked_replies:
            connection, operation = self.unchecked_replies.popleft()
            connection.check_reply(operation)
            if self.after_next_write and operation.is_linearized and operation.request.is_write:
                self.simulator.call_later(0, self.after_next_write)
                self.after_next_write = None
        if self.checker.cluster_version != self._checked_version:
            self._check_cluster_version()
        index = host.replica.applier.applied_state.index
        if (
            self._checked_indexes.get(host) != index
            and not host.replica.pipeline.executor.apply_task.is_suspended
        ):
            self._checked_indexes[host] = index
            self._check_blocked_readers(host, index)

    def _check_cluster_version(self):
        self._checked_version = self.checker.cluster_version
        for node_id in ClusterConfig.decode(self.checker.membership.context).members:
            supported_version = self.servers[node_id].max_cluster_version
            assert supported_version >= self._checked_version, (
                f"the cluster version was raised above what node {node_id} supports"
            )

    def _check_blocked_readers(self, host, index):
        """Assert that a blocked reader is served in the pass after its node applies an entry for
        it.
        """
        for connection in host.replica.pipeline.executor.blocked_clients.by_handler:
            if connection.pending_replies is not None:
                continue  # A long read of the same connection comes first.
            operation = connection.pending_operations[0]
            if not operation.request.is_write and self.checker.is_read_ready(operation, index):
                self.simulator.call_later(1, partial(_assert_answered, operation), host)


def _assert_answered(operation):
    assert operation.reply != UNANSWERED, f"{operation.text} was not woken"
