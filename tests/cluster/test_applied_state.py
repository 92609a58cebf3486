"""Comparing the histories of two replicas by the first entries of their terms."""

import pytest

from tidelog_node.cluster.applied_state import AppliedState, TermStart, decode_applied_state
from tidelog_node.raft.entries import SnapshotMetadata
from tidelog_node.raft.membership import EMPTY_MEMBERSHIP

FIRST, SECOND, THIRD = TermStart(1, 1, 100), TermStart(2, 10, 200), TermStart(3, 20, 300)


@pytest.mark.parametrize(
    ("other_starts", "other_index", "expected_index"),
    [
        ([FIRST, SECOND], 15, None),
        ([FIRST], 9, None),
        ([FIRST, SECOND, THIRD], 30, None),
        ([SECOND, THIRD], 30, None),
        ([], 30, None),
        ([FIRST], 10, 10),
        ([FIRST, SECOND._replace(time_ms=201)], 10, 10),
        ([FIRST, TermStart(3, 5, 300)], 6, 5),
    ],
)
def test_find_divergence_compares_only_what_both_applied(other_starts, other_index, expected_index):
    applied_state = AppliedState(SnapshotMetadata(15, 2, 250, EMPTY_MEMBERSHIP))
    applied_state.record_term_start(FIRST)
    applied_state.record_term_start(SECOND)
    decoded_state = decode_applied_state(applied_state.encode())
    assert decoded_state.find_divergence(other_starts, other_index) == expected_index
