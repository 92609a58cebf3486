"""What must hold some time after the faults and the operator's changes have ended."""

from tests.simulation.cluster import RECOVERY_TIMEOUT_MS
from tidelog_node.format_constants import MAX_SHARD_CLOCK_DIFFERENCE_MS
from tidelog_node.keyspace import layout
from tidelog_node.keyspace.slots import SERVED, SLOT_COUNT
from tidelog_node.sharding.planner import find_outgoing_slots
from tidelog_node.sharding.records import DRAINING
from tidelog_node.storage.overlay import GARBAGE_PREFIX

# Longer than the 30 s after which a target aborts an import whose source is silent.
_SETTLE_TIMEOUT_MS = 3 * RECOVERY_TIMEOUT_MS
# Records that stay on a shard, and may name the key of any slot.
_SHARD_RECORD_PREFIXES = (layout.POLICIES, layout.SESSIONS)


def wait_until_settled(cluster):
    """Wait until the plan is complete, and stop the shards that have left."""

    def is_settled():
        for shard in list(cluster.shards):
            if cluster.has_left(shard):
                cluster.stop_shard(shard)
        return not _find_unfinished_work(cluster)

    def wait():
        deadline_ms = cluster.simulator.now_ms + _SETTLE_TIMEOUT_MS
        while not is_settled():
            assert cluster.simulator.now_ms < deadline_ms, _find_unfinished_work(cluster)
            cluster.simulator.run_for(50)

    wait()
    for shard in list(cluster.shards):
        if shard in cluster.shards:
            shard.faults.wait_for_recovery()
    # A membership change, or an operator's command that was delayed, changes the map again.
    wait()


def check_convergence(cluster):
    slot_tables = [
        shard.checker.replayer.machine.state.shards.slots.states for shard in cluster.shards
    ]
    served_count = sum(slot_states.count(SERVED) for slot_states in slot_tables)
    assert served_count == SLOT_COUNT, f"{SLOT_COUNT - served_count} slots have no owner"
    commands = [["XPOLICY", "LIST"], ["FUNCTION", "LIST", "WITHCODE"], ["sharddigests"]]
    definitions = cluster.execute(cluster.first_shard, commands)
    for shard in cluster.shards:
        assert cluster.execute(shard, commands) == definitions, (
            f"shard {shard.shard_id} has other definitions than shard 1"
        )
        _check_keys_are_purged(cluster, shard)
        shard.compare_digests()
        digest = shard.checker.replayer.machine.prepare_digest()()
        shard.checker.compare_digest(shard.checker.committed.index, digest.hex())


def _find_unfinished_work(cluster):
    """Return a description of it, or None."""
    first_state = cluster.first_shard.state
    shard_map = first_state.shard_map
    for shard in cluster.shards:
        state, name = shard.state, f"shard {shard.shard_id}"
        if state is None or state.shard_map != shard_map:
            return f"{name} never gets the map of shard 1"
        if state.definitions_revision != first_state.definitions_revision:
            return f"{name} never gets the definitions of shard 1"
        if state.slot_export or state.slot_import or state.purged_ranges:
            return f"{name} never ends a move"
        if shard.shard_id not in shard_map.shards:
            return f"{name} never registers"
        target_ids = find_outgoing_slots(shard_map, shard.shard_id)
        if any(_do_clocks_agree(shard, cluster.find_shard(other_id)) for other_id in target_ids):
            return f"{name} never gives away its slots"
        if shard_map.shards[shard.shard_id].state == DRAINING and not target_ids:
            return f"{name} never retires"
    return None


def _do_clocks_agree(shard, other):
    """A move between shards whose clocks differ is refused, as documented."""
    replicas = [leader.replica for leader in (shard.get_leader(), other.get_leader()) if leader]
    times_ms = [replica.raft.clock_ms for replica in replicas] or [0]
    offsets_ms = [replica.applier.machine.get_clock_offset_ms() for replica in replicas] or [0]
    difference_ms = max(max(times_ms) - min(times_ms), max(offsets_ms) - min(offsets_ms))
    return difference_ms <= MAX_SHARD_CLOCK_DIFFERENCE_MS


def _check_keys_are_purged(cluster, shard):
    state = shard.checker.replayer.machine.state
    state.save()
    hash_tags = [
        history.name.encode()
        for history in cluster.ownership.histories
        if history not in shard.checker.histories
    ]
    garbage_ranges = state.records.scan_prefix(GARBAGE_PREFIX)
    for key, value in state.records.scan(layout.COUNTERS, GARBAGE_PREFIX, 10**6):
        if key.startswith(_SHARD_RECORD_PREFIXES) or not any(
            tag in key + value for tag in hash_tags
        ):
            continue
        is_garbage = any(
            marker[len(GARBAGE_PREFIX) :] <= key < stop for marker, stop in garbage_ranges
        )
        assert is_garbage, f"shard {shard.shard_id} keeps the record {key} of a moved slot"
