"""The Raft core keeps its invariants, and makes progress, under seeded schedules of faults."""

import pytest

from tests.simulation.raft_schedule import RaftSchedule
from tests.support.raft_group import get_entry_fields


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_raft_invariants_hold_under_random_faults(first_seed):
    groups = []
    for seed in range(first_seed, first_seed + 100):
        try:
            groups.append(RaftSchedule(seed).run())
        except AssertionError as failure:
            failure.add_note(f"Replay: python -m tests.simulation replay --core {seed}")
            raise
    # Check that the schedules exercise commits, reads and snapshots.
    assert sum(len(group.committed) for group in groups) > 1000
    assert sum(group.served_read_count for group in groups) > 200
    assert sum(group.restore_count for group in groups) > 10


def test_raft_schedule_is_deterministic_for_a_seed():
    first, second = (list(map(get_entry_fields, RaftSchedule(3).run().committed)) for _ in range(2))
    assert first == second
