"""An operator who adds and removes shards, and changes users, policies and functions."""

from functools import partial

from tidelog_node.sharding.planner import find_outgoing_slots
from tidelog_node.sharding.records import ACTIVE, FIRST_SHARD_ID


class ShardOperator:
    """Sends each command once, through any node. A later decision makes up for one that fails."""

    def __init__(self, cluster, shard_count):
        self.is_running = True
        self._cluster = cluster
        self._simulator = cluster.simulator
        self._random = cluster.simulator.random
        self._shard_ids = range(FIRST_SHARD_ID + 1, FIRST_SHARD_ID + shard_count)
        # The probability of changing a plan that is still being carried out.
        self._replan_probability = self._random.choice((0, 0.05, 0.3))
        self._definition_count = 0

    def run_step(self):
        if not self.is_running:
            return
        self._replace_removed_shards()
        shard_map = self._cluster.first_shard.state.shard_map
        is_moving = any(find_outgoing_slots(shard_map, shard_id) for shard_id in shard_map.shards)
        if not is_moving or self._random.random() < self._replan_probability:
            self._change_plan(shard_map)
        if self._random.random() < 0.2:
            self._change_definition()
        self._simulator.call_later(self._random.uniform(50, 350), self.run_step)

    def _replace_removed_shards(self):
        cluster = self._cluster
        for shard_id in self._shard_ids:
            shard = cluster.find_shard(shard_id)
            if shard is None or cluster.has_left(shard):
                cluster.start_shard(shard_id)
            if shard is not None and cluster.has_left(shard):
                delay_ms = self._random.choice((0, 300, 2000))
                self._simulator.call_later(delay_ms, partial(cluster.stop_shard, shard))

    def _change_plan(self, shard_map):
        shard_ids = [shard_id for shard_id in self._shard_ids if shard_id in shard_map.shards]
        if not shard_ids:
            return
        shard_id = self._random.choice(shard_ids)
        is_active = shard_map.shards[shard_id].state == ACTIVE
        if self._random.random() < 0.15:
            self._send_command("shardplan", "rebalance")
        elif is_active or self._random.random() < 0.1:
            self._send_command("shardplan", "remove", shard_id)
        else:
            self._send_command("shardplan", "add", shard_id)

    def _change_definition(self):
        """No change affects the model, but one to `jobs` makes the shards reconcile its group."""
        self._definition_count += 1
        number, name = self._definition_count, f"name{self._random.randrange(3)}"
        jobs_key = f"{self._random.choice(self._cluster.ownership.histories).name}jobs"
        library = (
            f"#!lua name={name}\nredis.register_function('{name}', function() return {number} end)"
        )
        commands = (
            ("ACL", "SETUSER", name, "on", "resetkeys", f"~key{number}"),
            ("ACL", "DELUSER", name),
            ("XPOLICY", "SET", f"{name}:*", "MAXLEN", number),
            ("XPOLICY", "DEL", f"{name}:*"),
            ("XPOLICY", "SET", jobs_key, "GROUP", "g", "CONSUMERTTL", 2000 + number),
            ("FUNCTION", "LOAD", "REPLACE", library),
            ("FUNCTION", "DELETE", name),
        )
        self._send_command(*self._random.choice(commands), distributes=self._random.random() < 0.5)

    def _send_command(self, *args, distributes=False):
        server = self._random.choice(self._cluster.shards).choose_server()
        if server is None or server.coordinator.state is None:
            return
        coordinator = server.coordinator

        def handle_reply(_):
            if distributes:
                coordinator.distribute_definitions(lambda: None)

        server.trace(f"gets from the operator: {args}")
        server.call(FIRST_SHARD_ID, args, handle_reply)
