"""When a node of a shard is first ready, and how often it computes its routes."""

import pytest
from structlog.testing import capture_logs

from tests.simulation.shards.checker import SlotHistory
from tests.simulation.shards.cluster import ShardedCluster
from tests.simulation.simulator import Simulator
from tidelog_node.coordination import coordinator
from tidelog_node.coordination.coordinator import DISCOVERY_TIMEOUT_MS
from tidelog_node.keyspace.slots import SLOT_COUNT


@pytest.fixture
def cluster(tmp_path):
    """Two shards with half of the slots each."""
    with capture_logs():
        cluster = ShardedCluster(Simulator(1), tmp_path, [SlotHistory(False, "{tag}")])
        try:
            for shard_id in (1, 2):
                cluster.start_shard(shard_id).wait_until_ready()
            run_until(cluster, lambda: list_slot_counts(cluster, 2) == [SLOT_COUNT, 0])
            assert cluster.execute(cluster.first_shard, [("shardplan", "add", 2)]) == ["OK"]
            halves = [SLOT_COUNT // 2] * 2
            run_until(cluster, lambda: all(list_slot_counts(cluster, n) == halves for n in (1, 2)))
            cluster.simulator.run_for(1000)
            yield cluster
        finally:
            cluster.close()


def run_until(cluster, condition):
    cluster.simulator.run_until(condition, 30_000, "the condition is still false")


def get_coordinator(cluster, shard_id):
    return cluster.find_shard(shard_id).get_members()[0].coordinator


def list_slot_counts(cluster, shard_id):
    view = get_coordinator(cluster, shard_id).get_view()
    return view and [shard.slot_count for shard in view.shards]


def start_shard(cluster, shard_id):
    for server in cluster.find_shard(shard_id).servers.values():
        server.start()
    cluster.find_shard(shard_id).wait_until_ready()


def crash_shard(cluster, shard_id):
    for server in cluster.find_shard(shard_id).servers.values():
        server.crash()


def restart_only_shard(cluster, shard_id):
    """Crash both shards, start `shard_id` again, and return the coordinator of one of its nodes."""
    crash_shard(cluster, 1)
    crash_shard(cluster, 2)
    start_shard(cluster, shard_id)
    return get_coordinator(cluster, shard_id)


@pytest.mark.parametrize(("shard_id", "other_id"), [(1, 2), (2, 1)])
def test_discovery_ends_once_every_shard_is_reachable(cluster, shard_id, other_id):
    node = restart_only_shard(cluster, shard_id)
    assert not node.poll_discovery()
    start_shard(cluster, other_id)
    cluster.simulator.run_for(1000)
    assert node.poll_discovery()

    crash_shard(cluster, other_id)
    run_until(cluster, lambda: not node.get_view().shards[other_id - 1].nodes[0].is_available)
    assert node.poll_discovery()


def test_discovery_times_out_while_other_shard_is_down(cluster):
    node = restart_only_shard(cluster, 2)
    assert not node.poll_discovery()
    cluster.simulator.run_for(DISCOVERY_TIMEOUT_MS - 500)
    assert not node.poll_discovery()
    cluster.simulator.run_for(1000)
    assert node.poll_discovery()


def test_routes_are_computed_once_for_each_state(cluster, monkeypatch):
    node, states = get_coordinator(cluster, 1), []
    get_routed_owners = coordinator.get_routed_owners

    def record_computation(state):
        states.append(state)
        return get_routed_owners(state)

    def redirect_last_slots():
        node.get_view()
        errors = [node.build_redirect(slot) for slot in range(SLOT_COUNT - 100, SLOT_COUNT)]
        return {error.text.split()[-1][:1] for error in errors}

    assert redirect_last_slots() == {b"2"}
    monkeypatch.setattr(coordinator, "get_routed_owners", record_computation)
    assert cluster.execute(cluster.first_shard, [("shardplan", "remove", 2)]) == ["OK"]
    run_until(cluster, lambda: cluster.has_left(cluster.find_shard(2)))
    cluster.simulator.run_for(1000)
    assert redirect_last_slots() == {b"1"}
    assert states == [node.state]
