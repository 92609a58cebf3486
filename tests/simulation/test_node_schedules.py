"""Whole nodes stay linearizable, agree and make progress under seeded schedules of faults."""

import os

import pytest

from tests.simulation.mutations import MUTATIONS, run_until_failure
from tests.simulation.node_schedule import NodeSchedule

SEED_COUNT = int(os.environ.get("TIDELOG_SIMULATION_SEEDS", 60))
MAX_EXTRA_SEED_COUNT = 120
PART_COUNT = 3

# Uncompiled, these take a minute of CPU time, which they share with the other test processes.
pytestmark = pytest.mark.timeout(1200)


@pytest.mark.parametrize("part", range(PART_COUNT))
def test_node_schedule_is_linearizable(part):
    answered_count = failed_count = snapshot_count = 0
    # Any change to the source changes what a seed does, so more run if an event is still missing.
    for seed in range(part, SEED_COUNT + MAX_EXTRA_SEED_COUNT, PART_COUNT):
        if seed >= SEED_COUNT and failed_count and snapshot_count:
            break
        schedule = NodeSchedule(seed)
        try:
            checker = schedule.run()
        except Exception as failure:
            failure.add_note(f"Replay: python -m tests.simulation replay {seed}")
            raise
        answered_count += checker.answered_count
        failed_count += checker.failed_count
        snapshot_count += sum("installed a snapshot" in line["event"] for line in schedule.logs)
    # The schedules must exercise both failures and snapshots.
    assert answered_count > 10 * failed_count > 0 and snapshot_count > 0


@pytest.mark.parametrize("power_cut", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_leader_crash_causes_no_error_on_other_nodes(seed, power_cut):
    schedule = NodeSchedule(seed)
    schedule.node_count = 3
    # A node that catches up from a snapshot reports the proposals in it as UNCERTAIN.
    schedule.simulator.log_keep_sizes = (2**30,)
    with schedule.start_cluster() as cluster:
        schedule.start_clients()
        schedule.simulator.run_for(300)
        cluster.get_leader().crash(power_cut)
        schedule.simulator.run_for(1500)
        schedule.check_agreement()
    assert cluster.checker.failed_count == 0


def test_node_schedule_is_deterministic():
    first, second = NodeSchedule(1), NodeSchedule(1)
    first.run()
    second.run()
    assert first.simulator.trace_lines == second.simulator.trace_lines


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.name)
def test_mutation_applies_to_source(mutation):
    compile(mutation.mutate_source(), mutation.file, "exec")


def test_mutation_is_detected():
    [mutation] = [mutation for mutation in MUTATIONS if mutation.name == "read-without-barrier"]
    assert "stale or wrong read" in run_until_failure(mutation, 50)
