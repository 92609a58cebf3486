"""A seeded run of several shards: slots move under faults, and then the cluster must converge."""

from functools import partial

from structlog.testing import capture_logs

from tests.simulation.checker import FAILURE_REPLIES
from tests.simulation.cluster import RECOVERY_TIMEOUT_MS
from tests.simulation.server import create_directory
from tests.simulation.shards.checker import SlotHistory
from tests.simulation.shards.clients import PipeliningClient, SessionClient
from tests.simulation.shards.cluster import ShardedCluster
from tests.simulation.shards.convergence import check_convergence, wait_until_settled
from tests.simulation.shards.faults import MoveFaultInjector
from tests.simulation.shards.shard_operator import ShardOperator
from tests.simulation.shards.workload import SlotWorkload
from tests.simulation.simulator import Simulator
from tidelog_node.commands.flags import GLOBAL
from tidelog_node.keyspace.slots import SLOT_COUNT
from tidelog_node.sharding.records import FIRST_SHARD_ID
from tidelog_node.versions import MAX_CLUSTER_VERSION, VERSION_1

_PIPELINING_CLIENT_COUNT = 4
# The faults end at the first of these limits.
_MAX_FAULT_DURATION_MS = 10_000
_MAX_RELEASE_COUNT = 7


class ShardSchedule:
    def __init__(self, seed):
        self.simulator = Simulator(seed)
        self.random = self.simulator.random
        self.shard_count = self.random.choice((2, 2, 3, 3, 4))
        self.workloads = [SlotWorkload(self.random, history) for history in self._choose_slots()]
        self.cluster = None
        self._clients = []
        self._release_count = 0

    def run(self):
        histories = [workload.history for workload in self.workloads]
        with create_directory() as directory, capture_logs():
            cluster = self.cluster = ShardedCluster(self.simulator, directory, histories)
            try:
                self._start_first_shard()
                self._move_slots_under_faults()
                wait_until_settled(cluster)
                self._check_keys()
                check_convergence(cluster)
            finally:
                cluster.close()
        return cluster

    def _choose_slots(self):
        has_dead_letters, histories = self.random.random() < 0.7, {}
        while len(histories) < 3:
            history = SlotHistory(has_dead_letters, f"{{tag{self.random.randrange(10_000)}}}")
            # Shard 1 gives away its highest slots, so only one slot may be among the others.
            if not histories or history.slot >= SLOT_COUNT // 2:
                histories[history.slot] = history
        return list(histories.values())

    def _start_first_shard(self):
        """Some seeds start with the data and the clients of a cluster of version 1."""
        cluster, simulator = self.cluster, self.simulator
        version = VERSION_1 if self.random.random() < 0.2 else MAX_CLUSTER_VERSION
        shard = cluster.start_shard(FIRST_SHARD_ID, version)
        shard.wait_until_ready()
        if version == VERSION_1:
            self._set_up_keys(shard)
            self._start_clients()
            simulator.run_for(1000)
            for server in shard.servers.values():
                shard.faults.upgrade(server)
        simulator.run_until(
            lambda: all(server.coordinator.state for server in shard.servers.values()),
            RECOVERY_TIMEOUT_MS,
            "the cluster never becomes shard 1",
        )
        if version != VERSION_1:
            self._set_up_keys(shard)
            self._start_clients()

    def _set_up_keys(self, shard):
        commands = []
        for workload in self.workloads:
            operations = workload.build_setup_commands()
            key_operations = [op for op in operations if not op.request.spec.has_flag(GLOBAL)]
            assert set(shard.execute(shard.get_members()[0], key_operations)) == {"OK"}
            commands += [op.request.args for op in operations if op not in key_operations]
            if shard.state is not None and self.random.random() < 0.4:
                commands.append(workload.build_order_policy_args())
                workload.history.model.set_order_policy()
        assert set(self.cluster.execute(shard, commands)) == {"OK"}

    def _start_clients(self):
        self._clients = [
            PipeliningClient(self.cluster, self.workloads) for _ in range(_PIPELINING_CLIENT_COUNT)
        ]
        for client in self._clients:
            client.run_step()

    def _move_slots_under_faults(self):
        cluster, simulator = self.cluster, self.simulator
        session_client = SessionClient(cluster, self.workloads)
        session_client.run_step()
        operator = ShardOperator(cluster, self.shard_count)
        operator.run_step()
        MoveFaultInjector(cluster)
        cluster.step_listeners += [self._send_operations_during_step, self._count_release]
        cluster.start_faults()
        deadline_ms = simulator.now_ms + _MAX_FAULT_DURATION_MS
        while simulator.now_ms < deadline_ms and self._release_count < _MAX_RELEASE_COUNT:
            simulator.run_for(300)
        cluster.stop_faults()
        for actor in (operator, session_client, *self._clients):
            actor.is_running = False
        simulator.run_until(
            session_client.is_idle, 3 * RECOVERY_TIMEOUT_MS, "a batch is never resolved"
        )

    def _count_release(self, step, *_):
        self._release_count += step == "slotrelease"

    def _send_operations_during_step(self, step, shard, _):
        """Few operations would otherwise arrive in the milliseconds around a handover."""
        move = shard.state.slot_export or shard.state.slot_import
        if move is None or step not in ("slotimportbegin", "slotprepare", "slotrelease"):
            return
        for workload in self.workloads:
            if any(span.start <= workload.history.slot < span.stop for span in move.spans):
                send = partial(self.random.choice(self._clients).send_pipeline, workload)
                for latency_count in (0, 1, 4):
                    delay_ms = latency_count * self.cluster.network.sample_delay_ms()
                    self.simulator.call_later(delay_ms, send)

    def _check_keys(self):
        """Every member of a slot's owner returns its keys, and the other shards redirect to it."""
        cluster = self.cluster
        for shard in cluster.shards:
            shard.wait_until_quiescent()
            shard.check_waiters()
        for workload in self.workloads:
            owner = cluster.find_owner(workload.history)
            for shard in cluster.shards:
                for server in shard.get_members():
                    reads = workload.read_everything()
                    replies = shard.execute(server, reads if shard is owner else reads[:1])
                    assert not any(reply in FAILURE_REPLIES for reply in replies), (
                        f"node {server.name} fails"
                    )
                    assert ("MOVED" in replies) == (shard is not owner)
                    assert cluster.find_redirect_target(server, workload.history.slot) is owner
