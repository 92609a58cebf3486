"""Aims faults at the steps of a move, which are too short for random faults to hit often."""

from collections import deque
from functools import partial

from tidelog_node.cluster.frames import SHARD_MESSAGE
from tidelog_node.coordination.messages import ShardCall, decode_shard_message
from tidelog_node.sharding.records import NO_SHARD_ID

# Ownership changes between these steps, so every seed aims at them.
_HANDOVER_STEPS = ("slotrelease", "slotadopt")
_OTHER_STEPS = (
    *("slotexportbegin", "slotimportbegin", "slotimportbatch", "slotprepare", "slotimportend"),
    *("slotexportend", "slotpurge", "shardreport", "shardretire", "shardcopymap"),
    "shardcopydefinitions",
)


class MoveFaultInjector:
    """Injects a fault when a step commits, and delays or duplicates the call that carries one."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._simulator = cluster.simulator
        self._random = random = cluster.simulator.random
        self._probabilities = {
            **dict.fromkeys(random.sample(_OTHER_STEPS, 3), 0.1),
            **{step: random.choice((0.1, 0.4)) for step in _HANDOVER_STEPS},
        }
        self._duplicate_probability = random.choice((0, 0.5))
        # The last calls that were delayed, each with its receiver.
        self._delayed_calls = deque(maxlen=2)
        cluster.step_listeners.append(self._handle_step)
        cluster.network.intercept_frame = self._intercept_frame

    def _is_fault_due(self, step):
        probability = self._probabilities.get(step, 0)
        return self._cluster.are_faults_active and self._random.random() < probability

    def _handle_step(self, step, shard, other_id):
        if step == "slotimportend":
            self._repeat_delayed_calls(shard)
        if self._is_fault_due(step):
            victim = self._random.choice((shard, self._cluster.find_shard(other_id)))
            delay_ms = self._random.choice((0, 0, 2)) * self._cluster.network.sample_delay_ms()
            self._simulator.call_later(delay_ms, partial(self._fault_leader, victim))

    def _repeat_delayed_calls(self, shard):
        """A node may propose a call long after receiving it, here just after its move has ended."""
        for receiver, args in self._delayed_calls:
            if receiver.shard is shard and receiver.host and self._cluster.are_faults_active:
                receiver.call(NO_SHARD_ID, args, lambda _: None)

    def _fault_leader(self, shard):
        if shard not in self._cluster.shards or not shard.faults.is_active:
            return
        faults, leader = shard.faults, shard.get_leader()
        kinds = (
            *(faults.kill, faults.kill, faults.kill, faults.cut_power, faults.crash_during_write),
            *(faults.pause, faults.freeze, faults.transfer_leadership, faults.partition_shards),
        )
        if leader:
            faults.inject(leader, self._random.choice(kinds))

    def _intercept_frame(self, link, frame):
        if frame[0] != SHARD_MESSAGE or not self._cluster.are_faults_active:
            return False
        message = decode_shard_message(frame)
        if not isinstance(message, ShardCall):
            return False
        step, sender = message.args[0].decode(), link.host.server
        deliver = partial(link.remote_link.receive, frame)
        if self._is_fault_due(step):
            # The call arrives after its sender's successor may have ended the move.
            sender.trace(f"sends {step}, which is delayed")
            self._delayed_calls.append((link.remote_link.host.server, message.args))
            self._simulator.call_later(
                self._random.uniform(0, 1500), deliver, link.remote_link.host
            )
            self._simulator.call_later(0, partial(self._fault_leader, sender.shard))
            return True
        if step.startswith("slot") and self._random.random() < self._duplicate_probability:
            delay_ms = self._cluster.network.sample_delay_ms() * 2 ** self._random.uniform(0, 7)
            self._simulator.call_later(delay_ms, deliver, link.remote_link.host)
        return False
