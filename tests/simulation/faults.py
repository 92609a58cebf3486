"""Injects random faults, and changes the membership while they are active."""

from msgspec.structs import replace

from tests.simulation.cluster import RECOVERY_TIMEOUT_MS
from tests.simulation.server import DISK_RESERVE_BYTES, get_address
from tidelog_node.cluster.config import ClusterConfig, MemberConfig
from tidelog_node.cluster.messages import (
    ChangeMembershipRequest,
    DigestRequest,
    TransferLeadershipRequest,
)
from tidelog_node.errors import CorruptionError
from tidelog_node.versions import MAX_CLUSTER_VERSION, VERSION_1

YEAR_MS = 365 * 86_400_000
MAX_NODE_ID = 7


class FaultInjector:
    def __init__(self, cluster, fills_disks):
        self.cluster = cluster
        self.simulator = cluster.simulator
        self.network = cluster.network
        self.random = random = cluster.simulator.random
        self.operator = Operator(cluster)
        self.is_active = False
        self._fills_disks = fills_disks
        kinds = (
            *(self.kill, self.cut_power, self.cut_all_power, self.crash_during_write),
            *(
                self.stop_cleanly,
                self.pause,
                self.freeze,
                self.isolate,
                self.cut_routes,
                self.stall_routes,
            ),
            *(self.add_noise, self.break_link, self.jump_clock, self.slow_down_disk),
            *([self.fill_disk] * 2 if fills_disks else []),
            *(self.fail_sync, self.transfer_leadership, self.compare_digests),
            *(
                self.operator.add_member,
                self.operator.remove_member,
                self.operator.wipe_member,
                self.operator.corrupt_member,
            ),
        )
        # A few kinds of fault, injected often, reach more states than all kinds injected rarely.
        self.kinds = random.sample(kinds, random.choice((2, 4, 8, len(kinds))))
        if any(server.max_cluster_version == VERSION_1 for server in cluster.servers.values()):
            self.kinds += [self.upgrade] * (1 + len(self.kinds) // 2)
        self.mean_interval_ms = random.choice((100, 250, 500))
        self.skewed_server = random.choice(list(cluster.servers.values()))

    def start(self):
        self.is_active = True
        self._schedule_fault()
        self._restart_servers()

    def stop(self):
        self.is_active = False
        self.network.heal()
        self.simulator.trace("all faults end")
        for server in self.cluster.servers.values():
            server.sync_ms = server.normal_sync_ms
            server.disk.capacity_bytes, server.disk.operations_until_crash = 2**40, None
            server.disk.fail_next_sync = False
            if server.host:
                server.host.resume()
            server.start()

    def wait_for_recovery(self):
        """Call it after `stop`."""
        # Wait for the jobs that started while a disk was slow.
        busy_until_ms = max(
            server.host.busy_until_ms for server in self.cluster.get_running_servers()
        )
        self.simulator.run_for(max(0, busy_until_ms - self.simulator.now_ms))
        if self._fills_disks:
            self.simulator.run_for(1000)  # For the out-of-space flag to be set and cleared.
        self.simulator.run_until(
            self.operator.is_idle, RECOVERY_TIMEOUT_MS, "a change is never made"
        )
        self.cluster.wait_until_ready()

    def inject(self, server, kind):
        server.trace(f"gets the fault: {kind.__name__}")
        kind(server)

    def kill(self, server):
        server.crash()

    def cut_power(self, server):
        server.crash(power_cut=True)

    def cut_all_power(self, _):
        """Simulate a power failure on all servers immediately after a write is acknowledged."""

        def cut():
            for server in self.cluster.servers.values() if self.is_active else ():
                server.crash(power_cut=True)

        self.cluster.after_next_write = cut

    def crash_during_write(self, server):
        server.disk.operations_until_crash = self.random.randrange(20)

    def stop_cleanly(self, server):
        if server.host.backlog is None:
            server.run_guarded(server.replica.prepare_shutdown)
            self._schedule_undo(server.crash, 100)

    def upgrade(self, server):
        if server.max_cluster_version < MAX_CLUSTER_VERSION:
            server.crash()
            server.max_cluster_version = MAX_CLUSTER_VERSION
            server.start()

    def pause(self, server):
        server.host.pause()
        self._schedule_undo(server.host.resume)

    def isolate(self, server):
        self.network.cut_routes |= {
            route for route in self.network.list_routes() if server.name in route
        }
        if self.random.random() < 0.5:  # The peers see the links close, and this server does not.
            for link in server.host.links:
                link.remote_link.close()
        self._schedule_undo(self._heal_network)

    def freeze(self, server):
        """The server resumes partitioned, with none of its timeouts expired."""
        self.isolate(server)
        self.pause(server)

    def cut_routes(self, _):
        self.network.cut_routes = {
            route for route in self.network.list_routes() if self.random.random() < 0.35
        }
        self.simulator.trace(f"cut: {sorted(self.network.cut_routes)}")
        self._schedule_undo(self._heal_network)

    def stall_routes(self, server):
        side = self.random.randrange(2)
        self.network.stalled_routes |= {
            route for route in self.network.list_routes() if route[side] == server.name
        }
        self._schedule_undo(self._heal_network)

    def partition_shards(self, _):
        """Cut or stall the routes to the other Raft groups, or from them, or both."""
        names = {server.name for server in self.cluster.servers.values()}
        sides = self.random.choice(((0,), (1,), (0, 1)))
        routes = self.random.choice((self.network.cut_routes, self.network.stalled_routes))
        routes.update(
            route
            for route in self.network.list_routes()
            if any(route[side] in names and route[1 - side] not in names for side in sides)
        )
        self._schedule_undo(self._heal_network)

    def add_noise(self, _):
        self.network.fault_probability = self.random.choice((0.02, 0.1, 0.4))
        self._schedule_undo(self._heal_network)

    def break_link(self, server):
        if server.host.links:
            self.random.choice(server.host.links).close()

    def jump_clock(self, _):
        self.skewed_server.skew_ms = self.random.choice((0, 500, 5000, YEAR_MS))
        self.skewed_server.skew_ms *= self.random.choice((-1, 1))

    def slow_down_disk(self, server):
        server.sync_ms = self.random.choice((100, 1000))
        self._schedule_undo(lambda: setattr(server, "sync_ms", server.normal_sync_ms))

    def fill_disk(self, server):
        disk = server.disk
        disk.capacity_bytes = disk.get_used_bytes() + self.random.choice(
            (0, DISK_RESERVE_BYTES // 4)
        )
        self._schedule_undo(lambda: setattr(disk, "capacity_bytes", 2**40))

    def fail_sync(self, server):
        server.disk.fail_next_sync = True

    def transfer_leadership(self, server):
        raft = server.replica.raft
        transferee_id = self.random.choice((0, *raft.membership.voters))
        self.cluster.send_to_leader(server, TransferLeadershipRequest(raft.term, transferee_id))

    def compare_digests(self, server):
        self.cluster.send_to_leader(server, DigestRequest(self.random.randrange(1, 2**62)))

    def _schedule_fault(self):
        self.simulator.call_later(
            self.random.expovariate(1 / self.mean_interval_ms), self._inject_fault
        )

    def _inject_fault(self):
        if not self.is_active:
            return
        running = self.cluster.get_running_servers()
        leaders = [server for server in running if server.replica.raft.is_leader]
        if running:
            self.inject(self.random.choice(running + 2 * leaders), self.random.choice(self.kinds))
        self._schedule_fault()

    def _restart_servers(self):
        if self.is_active:
            for server in self.cluster.servers.values():
                if self.random.random() < 0.25:
                    server.start()
            self.simulator.call_later(50, self._restart_servers)

    def _schedule_undo(self, undo, delay_ms=None):
        delay_ms = delay_ms or self.random.uniform(0, self.random.choice((200, 1000, 1500, 5000)))
        self.simulator.call_later(delay_ms, lambda: self.is_active and undo())

    def _heal_network(self):
        self.simulator.trace("the network heals")
        self.network.heal()


class Operator:
    """Makes one change at a time, and repeats the request for it until it is committed."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.random = cluster.simulator.random
        self.has_changed_membership = False
        self._requested_config = None

    def is_idle(self):
        membership = self.cluster.checker.membership
        return (
            not self._requested_config
            and len(membership.voters) == len(self._get_config().members) > 0
        )

    def add_member(self, _):
        members, node_id = self._get_config().members, max(self.cluster.servers) + 1
        if self.is_idle() and node_id <= MAX_NODE_ID:
            self.cluster.add_server(node_id, [*members, node_id]).start()
            self._request_change(members | {node_id: self._build_member(node_id)})

    def remove_member(self, server):
        members = self._get_config().members
        if self.is_idle() and server.node_id in members and len(members) > 1:
            self._request_change(
                {n: member for n, member in members.items() if n != server.node_id}
            )

    def wipe_member(self, server):
        if self._can_lose(server):
            members = self._get_config().members
            server.wipe()
            server.peer_ids = list(members)
            self._request_change(members | {server.node_id: self._build_member(server.node_id)})

    def corrupt_member(self, server):
        """Flip a bit. It is harmless, as in a reserve file, or keeps the node from starting."""
        if not self._can_lose(server):
            return
        server.crash()
        name = self.random.choice(
            [name for name in server.disk.list_names() if server.disk.get_file_size(name)]
        )
        server.trace(f"gets a flipped bit in {name}")
        server.disk.flip_bit(name, self.random)
        try:
            server.start()
        except CorruptionError:
            self.wipe_member(server)
        else:
            # A start that crashed may not have read that file yet.
            if not server.host:
                self.wipe_member(server)

    def _can_lose(self, server):
        members = self._get_config().members
        return self.is_idle() and server.node_id in members and len(members) >= 3

    def _build_member(self, node_id):
        return MemberConfig(str(get_address(node_id, self.cluster.name_prefix)))

    def _get_config(self):
        return ClusterConfig.decode(self.cluster.checker.membership.context)

    def _request_change(self, members):
        config = self._get_config()
        self.cluster.simulator.trace(f"the operator asks for nodes {sorted(members)}")
        self._requested_config = replace(config, members=members, version=config.version + 1)
        self.has_changed_membership = True
        self._retry_until_committed()

    def _retry_until_committed(self):
        if self._get_config().version >= self._requested_config.version:
            self._requested_config = None
            return
        for server in self.cluster.get_running_servers():
            self.cluster.send_to_leader(server, ChangeMembershipRequest(self._requested_config))
        self.cluster.simulator.call_later(150, self._retry_until_committed)
