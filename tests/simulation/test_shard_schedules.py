"""Slots have one owner and linearizable histories while they move under seeded faults."""

from collections import Counter

import pytest

from tests.simulation.shards.schedule import ShardSchedule
from tidelog_node.keyspace import value_hints

MIN_SEED_COUNT = 6
# Any change to the source changes what a seed does, so more run if an event is still missing.
MAX_SEED_COUNT = 30
REQUIRED_EVENTS = {
    "adoption",
    "adoption resolved by a new leader",
    "rollback after release",
    "retirement",
    "redirected waiter",
    "batch after a redirected one",
}

# Uncompiled, these take a minute of CPU time, which they share with the other test processes.
pytestmark = pytest.mark.timeout(1200)


def test_shard_schedule_is_linearizable_and_converges():
    event_counts = Counter()
    for seed in range(MAX_SEED_COUNT):
        try:
            cluster = ShardSchedule(seed).run()
        except Exception as failure:
            failure.add_note(f"Replay: python -m tests.simulation replay --shards {seed}")
            raise
        event_counts += cluster.ownership.event_counts
        if seed + 1 >= MIN_SEED_COUNT and set(event_counts) >= REQUIRED_EVENTS:
            break
    assert set(event_counts) >= REQUIRED_EVENTS


def test_shard_schedule_is_deterministic_and_independent_of_prefetching(monkeypatch):
    first, second = ShardSchedule(1), ShardSchedule(1)
    first.run()
    monkeypatch.setattr(value_hints, "_MIN_VALUE_COUNT", 1)
    second.run()
    assert first.simulator.trace_lines == second.simulator.trace_lines
