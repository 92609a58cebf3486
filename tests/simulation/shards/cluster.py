"""Simulated shards in one network. Each node runs the production coordinator beside its replica."""

from functools import partial

from tests.simulation.cluster import SimulatedCluster
from tests.simulation.faults import MAX_NODE_ID, FaultInjector
from tests.simulation.network import Network
from tests.simulation.server import SimulatedServer, get_address
from tests.simulation.shards.checker import ShardChecker, SlotOwnership
from tests.simulation.shards.replayer import LogReplayer
from tests.support.machine import build_args, to_plain
from tidelog_node.coordination.coordinator import ShardCoordinator
from tidelog_node.settings import Address
from tidelog_node.sharding.records import FIRST_SHARD_ID, NO_SHARD_ID
from tidelog_node.versions import MAX_CLUSTER_VERSION

_RESP_PORT = 6379


class ShardServer(SimulatedServer):
    def __init__(self, shard, *arguments):
        super().__init__(*arguments)
        self.shard = shard
        self.skew_ms = shard.skew_ms
        self.coordinator = None

    def get_extra_settings(self):
        first_prefix = self.shard.cluster.first_shard.name_prefix
        node_ids = range(1, MAX_NODE_ID + 1) if self.shard.shard_id != FIRST_SHARD_ID else ()
        return {
            "shard_id": self.shard.shard_id,
            "join_addresses": [get_address(node_id, first_prefix) for node_id in node_ids],
            "advertised_addresses": {"resp": Address(self.name, _RESP_PORT)},
        }

    def start_services(self, settings):
        choose, cluster = self.simulator.random.choice, self.shard.cluster
        self.coordinator = ShardCoordinator(settings, self.host, self.replica)
        self.coordinator.mover.max_slots_per_move = choose(cluster.move_slot_counts)
        self.coordinator.mover.batch_bytes = choose(cluster.batch_sizes)
        super().start_services(settings)
        self.coordinator.start()

    def call(self, shard_id, args, on_reply):
        """Execute a command that the model ignores on any shard, through this node."""
        start_call = partial(self.coordinator.call, shard_id, build_args(*args), on_reply)
        self.simulator.call_later(0, start_call, self.host)


class Shard(SimulatedCluster):
    """One Raft group. Once it has left the cluster, another group can take its `shard_id`."""

    def __init__(self, cluster, directory, shard_id, name_prefix, histories):
        replayer = LogReplayer(directory / f"{name_prefix}replayer")
        checker = ShardChecker(cluster.ownership, histories, replayer, self._handle_step)
        super().__init__(cluster.network, directory, checker, name_prefix)
        self.cluster = cluster
        self.shard_id = shard_id
        # The machines of a shard agree on the time, but those of another shard may not.
        self.skew_ms = self.simulator.random.choice((0, 0, 30, -30, 800, -800))
        self.faults = None

    @property
    def state(self):
        return self.checker.state

    def create_server(self, *arguments):
        return ShardServer(self, *arguments)

    def choose_server(self):
        """Return a running member, or None."""
        return self.simulator.random.choice(self.get_members() or [None])

    def close(self):
        super().close()
        self.checker.replayer.close()

    def _handle_step(self, request, old_state):
        step = request.spec.name
        self.simulator.trace(f"shard {self.name_prefix[:-1]} commits {step}")
        move = self.state.slot_export or old_state.slot_export
        other_id = move.target_id if move else FIRST_SHARD_ID
        move = self.state.slot_import or old_state.slot_import
        if move and not step.startswith(("slotexport", "slotrelease")):
            other_id = move.source_id
        for listener in self.cluster.step_listeners:
            self.simulator.call_later(0, partial(listener, step, self, other_id))


class ShardedCluster:
    def __init__(self, simulator, directory, histories):
        self.simulator = simulator
        self.network = Network(simulator)
        self.ownership = SlotOwnership(histories)
        # The running groups, including those that have left the cluster.
        self.shards = []
        # Each receives a committed step's name, its shard, and the ID of the move's other shard.
        self.step_listeners = []
        self.are_faults_active = False
        # Each start of a node selects one of each.
        self.move_slot_counts = simulator.random.choice(((2000, 5000), (16384,)))
        self.batch_sizes = simulator.random.choice(((1000, 4000), (4000, 256 * 1024)))
        self._fault_interval_ms = simulator.random.choice((500, 1500, 5000))
        self._directory = directory
        self._all_shards = []

    @property
    def first_shard(self):
        return self.shards[0]

    def start_shard(self, shard_id, cluster_version=MAX_CLUSTER_VERSION):
        histories = self.ownership.histories
        generation = sum(shard.shard_id == shard_id for shard in self._all_shards)
        name_prefix = f"{shard_id}{chr(ord('a') + generation)}."
        shard = Shard(
            self, self._directory, shard_id, name_prefix, [] if self.shards else histories
        )
        self.shards.append(shard)
        self._all_shards.append(shard)
        shard.start_servers(self.simulator.random.choice((1, 1, 3)), cluster_version)
        # The model does not specify when dead-lettering is retried on a full disk.
        shard.faults = FaultInjector(shard, fills_disks=not histories[0].model.has_dead_letters)
        shard.faults.kinds.append(shard.faults.partition_shards)
        shard.faults.mean_interval_ms = self._fault_interval_ms
        if self.are_faults_active:
            shard.faults.start()
        return shard

    def stop_shard(self, shard):
        if shard in self.shards:
            self.shards.remove(shard)
            shard.faults.is_active = False
            for server in shard.servers.values():
                server.crash()

    def start_faults(self):
        self.are_faults_active = True
        for shard in self.shards:
            shard.faults.start()

    def stop_faults(self):
        self.are_faults_active = False
        for shard in self.shards:
            shard.faults.stop()

    def find_shard(self, shard_id):
        """Return the newest running group with `shard_id`, or None."""
        return next((shard for shard in self.shards[::-1] if shard.shard_id == shard_id), None)

    def find_owner(self, history):
        return next((shard for shard in self.shards if history in shard.checker.histories), None)

    def find_redirect_target(self, server, slot):
        """Return the running shard to which `server` redirects `slot`, or None."""
        address = server.coordinator.build_redirect(slot).text.decode().split()[-1]
        return next((shard for shard in self.shards if address.startswith(shard.name_prefix)), None)

    def has_left(self, shard):
        removed_tokens = self.first_shard.state.shard_map.removed_tokens
        return shard.state is not None and shard.state.token in removed_tokens

    def execute(self, shard, commands):
        """Execute commands that the model ignores, and wait for their replies."""
        server, replies = shard.get_members()[0], []
        for args in commands:
            server.call(NO_SHARD_ID, args, lambda reply: replies.append(to_plain(reply)))
        self.simulator.run_until(
            lambda: len(replies) == len(commands), 10_000, f"node {server.name} never answers"
        )
        return replies

    def close(self):
        for shard in self._all_shards:
            shard.close()
