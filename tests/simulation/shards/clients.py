"""Clients that cache the owner of each slot, and follow redirections."""

import re
from collections import Counter, deque
from functools import partial
from itertools import takewhile

from tests.simulation.cluster import SimulatedConnection
from tests.simulation.shards.checker import ModelSession
from tests.simulation.shards.workload import build_slot_request, copy_operation
from tidelog_node.protocol.replies import CommandError
from tidelog_node.replication.outbox import ReplyHandler
from tidelog_node.sharding.records import NO_SHARD_ID
from tidelog_node.state_machine.sessions import build_idempotent_batch

_MAX_REDIRECT_COUNT = 6
_ABANDON_TIMEOUT_MS = 500
_RETRY_INTERVAL_MS = 300
_MAX_UNRESOLVED_BATCH_COUNT = 3
_MAX_QUEUE_LENGTH = 12
# The last one is from a new member that has not yet applied the cluster version.
_RETRIED_ERROR = re.compile(rb"NOQUORUM|UNCERTAIN|OUTOFORDER|ERR .* needs cluster version")


class _RoutingClient:
    def __init__(self, cluster, workloads):
        self.is_running = True
        self._cluster = cluster
        self._simulator = cluster.simulator
        self._random = cluster.simulator.random
        self._workloads = workloads
        self._routes = {workload.history: cluster.first_shard for workload in workloads}

    def _get_route(self, history):
        if self._routes[history] not in self._cluster.shards:
            self._routes[history] = self._cluster.first_shard
        return self._routes[history]

    def _update_route(self, history, server):
        self._routes[history] = self._cluster.find_redirect_target(server, history.slot)


class _RedirectedConnection(SimulatedConnection):
    def __init__(self, server, on_redirect):
        super().__init__(server.shard, server)
        self._on_redirect = on_redirect

    def check_reply(self, operation):
        super().check_reply(operation)
        if operation.reply == "MOVED":
            self._on_redirect(operation, self.server)


class PipeliningClient(_RoutingClient):
    """Like a Redis Cluster client, it sends a command again only after a MOVED reply."""

    def run_step(self, connection=None, waited_ms=0):
        if not self.is_running:
            return
        if connection is None or connection.is_idle() or waited_ms > _ABANDON_TIMEOUT_MS:
            connection, waited_ms = self.send_pipeline(self._random.choice(self._workloads)), 0
        pause_ms = self._random.expovariate(1 / 100)
        self._simulator.call_later(
            pause_ms, partial(self.run_step, connection, waited_ms + pause_ms)
        )

    def send_pipeline(self, workload):
        """Send an operation of `workload`, and maybe others on any slots of the same shard."""
        if not self.is_running:
            return None
        shard = self._get_route(workload.history)
        workloads = [other for other in self._workloads if self._get_route(other.history) is shard]
        operations = [workload.generate_operation()]
        while not operations[-1].is_blocking and self._random.random() < 0.5:
            operations.append(self._random.choice(workloads).generate_operation())
        return self._send_operations(operations, 0)

    def _send_operations(self, operations, redirect_count):
        server = self._get_route(operations[0].history).choose_server()
        if server is None or not self.is_running:
            return None
        connection = _RedirectedConnection(server, partial(self._follow_redirect, redirect_count))
        connection.send(operations)
        return connection

    def _follow_redirect(self, redirect_count, operation, server):
        self._update_route(operation.history, server)
        if redirect_count < _MAX_REDIRECT_COUNT:
            operations = [copy_operation(operation, operation.history)]
            self._simulator.call_later(
                3**redirect_count, partial(self._send_operations, operations, redirect_count + 1)
            )


class _SentBatch:
    def __init__(self, sequence, operations):
        self.sequence = sequence
        self.operations = operations
        # The server whose reply the operations hold, or None.
        self.replying_server = None


class _BatchAttempt(ReplyHandler):
    def __init__(self, batch, server, on_resolved):
        super().__init__()
        self._batch = batch
        self._server = server
        self._on_resolved = on_resolved

    def on_reply(self, request, reply):
        batch = self._batch
        if batch.replying_server is not None:
            return
        if isinstance(reply, CommandError):
            assert _RETRIED_ERROR.match(reply.text), f"a batch gave {reply.text}"
            return
        batch.replying_server = self._server
        for operation, step_reply in zip(batch.operations, reply, strict=True):
            operation.set_reply(step_reply)
            self._server.trace(f"answers {operation.text} with {operation.reply}, in a batch")
        # The checker first has to see the entry that is being applied.
        self._server.simulator.call_later(0, self._on_resolved)


class SessionClient(_RoutingClient):
    """Executes its writes exactly once and in order, as idempotent batches that may span slots.

    It retries a batch on any node of the same shard until it has the replies. Only then does it
    send redirected operations elsewhere.
    """

    def __init__(self, cluster, workloads):
        super().__init__(cluster, workloads)
        self._queue = deque()
        # The shard of the unresolved batches, and the operations that it has rejected.
        self._shard = None
        self._batches = deque()
        self._rejected_operations = []
        self._session_ids = {}
        self._positions = Counter()

    def is_idle(self):
        return not (self._queue or self._batches or self._rejected_operations)

    def run_step(self):
        if self.is_running and len(self._queue) < _MAX_QUEUE_LENGTH:
            for _ in range(self._random.choice((1, 2, 4))):
                self._queue.append(self._random.choice(self._workloads).generate_batch_step())
        if self._shard not in self._cluster.shards:
            # The operator has stopped a removed shard, so the outcome stays unknown.
            self._batches.clear()
        self._send_batches()
        if self.is_running or not self.is_idle():
            self._simulator.call_later(self._random.expovariate(1 / 80), self.run_step)

    def _send_batches(self):
        if not self._batches:
            self._queue.extendleft(reversed(self._rejected_operations))
            self._rejected_operations = []
            self._shard = self._get_route(self._queue[0].history) if self._queue else None
        if self._shard is None or self._rejected_operations:
            return
        if self._shard not in self._session_ids:
            self._open_session(self._shard)
            return
        session = self._shard.checker.sessions[self._session_ids[self._shard]]
        while len(self._batches) < _MAX_UNRESOLVED_BATCH_COUNT:
            routed = takewhile(
                lambda step: self._get_route(step.history) is self._shard, self._queue
            )
            step_count = min(len(list(routed)), self._random.choice((1, 2, 3)))
            if not step_count:
                return
            operations = [self._queue.popleft() for _ in range(step_count)]
            for operation in operations:
                operation.history.record_request(operation)
                operation.proposer_version = self._shard.checker.cluster_version
            batch = _SentBatch(len(session.batches) + 1, operations)
            session.batches[batch.sequence] = operations
            self._batches.append(batch)
            self._send_attempt(batch)

    def _open_session(self, shard):
        def register_session(reply):
            if isinstance(reply, bytes):
                shard.checker.sessions[reply] = ModelSession()
                self._session_ids.setdefault(shard, reply)

        if server := shard.choose_server():
            server.call(NO_SHARD_ID, ["opensession", self._random.randbytes(8)], register_session)

    def _send_attempt(self, batch):
        if batch not in self._batches or batch.replying_server is not None:
            return
        # Some retries overlap the first attempt.
        delay_ms = self._random.uniform(0, _RETRY_INTERVAL_MS)
        self._simulator.call_later(delay_ms, partial(self._send_attempt, batch))
        server = self._shard.choose_server()
        if server is None:
            return
        steps = [build_slot_request(step, step.history) for step in batch.operations]
        request = build_idempotent_batch(
            0, self._session_ids[self._shard], batch.sequence, self._batches[0].sequence - 1, steps
        )
        attempt = _BatchAttempt(batch, server, self._check_replies)
        submit = partial(server.replica.pipeline.submit, attempt, request)
        self._simulator.call_later(0, submit, server.host)

    def _check_replies(self):
        while self._batches and self._batches[0].replying_server is not None:
            batch, old_positions = self._batches.popleft(), self._positions.copy()
            for operation in batch.operations:
                history = operation.history
                self._positions[history] = self._shard.checker.check_reply(
                    operation, old_positions[history]
                )
                if operation.reply == "MOVED":
                    self._update_route(history, batch.replying_server)
                if operation.reply in ("MOVED", "TRYAGAIN"):
                    self._rejected_operations.append(copy_operation(operation, history))
