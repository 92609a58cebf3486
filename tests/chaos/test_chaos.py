"""A short chaos run, and tests that the history checker detects each violation."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.history import AppendRecord, FinalState, History, find_violations
from tests.chaos.network import get_unavailable_reason


def test_chaos_run_preserves_invariants():
    if reason := get_unavailable_reason():
        pytest.skip(reason)
    result = subprocess.run(
        [sys.executable, "-m", "tests.chaos", "--seconds", "8"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    counts = re.search(r"Checked (\d+) acknowledged entries, (\d+) reads and (\d+)", result.stdout)
    assert all(int(count) > 20 for count in counts.groups())


A, B, C = (1, 0), (2, 0), (3, 0)


def build_valid_run():
    entries = [(A, (1, 0)), (B, (1, 1)), (C, (2, 0))]
    history = History(
        appends=[
            AppendRecord((1, 0), (0, 0), A),
            AppendRecord((1, 1), (0, 0), B),
            AppendRecord((2, 0), B),
            AppendRecord((2, 1), B),
            AppendRecord((2, 2), B, is_rejected=True),
        ],
        reads=[(A, B)],
        deliveries=[A, B],
        acks_sent={A},
        acks_confirmed={A},
        tails=[entries[:2]],
    )
    return history, FinalState(entries, pending={B}, last_delivered=B)


def swap_tokens(history, final_state):
    final_state.entries[:2] = [(A, (1, 1)), (B, (1, 0))]
    history.appends[0].id, history.appends[1].id = B, A


MUTATIONS = {
    "acknowledged entries were lost": lambda h, o: o.entries.pop(0),
    "entries were stored twice": lambda h, o: o.entries.append(((4, 0), (2, 0))),
    "entries that no client sent were stored": lambda h, o: o.entries.append(((4, 0), (9, 9))),
    "rejected entries were stored": lambda h, o: o.entries.append(((4, 0), (2, 2))),
    "IDs decreased": lambda h, o: setattr(h.appends[0], "min_id", B),
    "a producer's entries changed order": swap_tokens,
    "reads were stale": lambda h, o: h.reads.append((B, A)),
    "reads returned entries that were later lost": lambda h, o: h.reads.append((A, (9, 0))),
    "blocking readers missed entries or received extra ones": lambda h, o: h.tails[0].pop(0),
    "entries were delivered twice as new": lambda h, o: h.deliveries.append(B),
    "the group's position decreased": lambda h, o: setattr(o, "last_delivered", A),
    "acks were lost": lambda h, o: o.pending.add(A),
    "entries left the pending list without an ack": lambda h, o: o.pending.clear(),
}


@pytest.mark.parametrize("invariant", MUTATIONS)
def test_find_violations_detects_each_violation(invariant):
    history, final_state = build_valid_run()
    assert find_violations(history, final_state) == {}
    MUTATIONS[invariant](history, final_state)
    assert invariant in find_violations(history, final_state)
