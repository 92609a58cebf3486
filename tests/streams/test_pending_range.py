"""A pending range splits exactly, also where its IDs cross into the next millisecond."""

from itertools import combinations_with_replacement

import pytest

from tidelog_node.protocol.entry_id import MAX_ID, create_id
from tidelog_node.protocol.entry_interval import create_interval
from tidelog_node.streams.groups.pending_tree_nodes import PendingNode
from tidelog_node.streams.pending_range import PendingRange


def create_range(first_id, last_id):
    return PendingRange(create_interval(first_id, last_id), 1, 2, 3, 4, False)


def list_ids(pending_range):
    ids = list(range(pending_range.first_id, pending_range.last_id + 1))
    assert len(ids) == pending_range.get_entry_count()
    return ids


@pytest.mark.parametrize("first_id", [0, create_id(7, 0) - 2, create_id(2**63, 2**63), MAX_ID - 3])
def test_parts_of_range_partition_it_and_survive_encoding(first_id):
    ids = list(range(first_id, first_id + 4))
    whole_range = create_range(ids[0], ids[-1])
    for low_id, high_id in combinations_with_replacement(ids, 2):
        bounds = create_interval(low_id, high_id)
        leaf = PendingNode(1, 0, False)
        if whole_range.starts_before(bounds):
            leaf.ranges.append(whole_range.get_part_before(bounds))
        leaf.ranges.append(whole_range.intersect(bounds))
        assert list_ids(leaf.ranges[-1]) == list(range(low_id, high_id + 1))
        if whole_range.ends_after(bounds):
            leaf.ranges.append(whole_range.get_part_after(bounds))
        decoded_leaf = PendingNode(1, 0, True)
        decoded_leaf.decode(leaf.encode())
        assert [entry_id for part in decoded_leaf.ranges for entry_id in list_ids(part)] == ids
