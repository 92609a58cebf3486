"""A follower that forms a quorum with the leader saves a round trip for commits and reads."""

import pytest

from tests.support.raft_group import RaftGroup
from tidelog_node.raft.config import CHECK_QUORUM_TIMEOUT_TICKS
from tidelog_node.raft.messages import Heartbeat, LeaderSynced


def create_group(size=3):
    """Member 1 leads, and only member 2 has clients."""
    group = RaftGroup(size)
    group.elect(1)
    group[1].deferred_follower_ids = set(range(3, size + 1))
    return group


def propose_without_acknowledgement(group, stalled=()):
    group.blocked_links = {(2, 1)}
    index = group.propose(1)
    group.run_until_idle(stalled)
    return index


@pytest.mark.parametrize("size", [2, 3])
def test_follower_applies_before_the_leader_receives_its_acknowledgement(size):
    group = create_group(size)
    index = propose_without_acknowledgement(group)
    assert group.members[2].applied.index == index > group[1].commit_index


@pytest.mark.parametrize("stalled_id", [1, 2])
def test_follower_commits_only_after_both_syncs(stalled_id):
    group = create_group()
    index = propose_without_acknowledgement(group, stalled=[stalled_id])
    assert group[2].commit_index < index
    group.run_until_idle()
    assert group[2].commit_index == index


@pytest.mark.parametrize("size", [4, 5])
def test_follower_does_not_commit_if_the_quorum_is_larger(size):
    group = create_group(size)
    index = propose_without_acknowledgement(group)
    assert group[2].commit_index < index


def test_learner_does_not_commit():
    group = create_group()
    group.change_membership(1, voters=[1, 3], learners=[2])
    group.run_ticks(1)
    index = group.propose(1)
    group.run_until_idle(stalled=[3])
    assert group[2].commit_index < index == group[2].log.synced_index


def test_read_waits_for_an_entry_that_only_a_follower_has_committed():
    group = create_group()
    index = propose_without_acknowledgement(group)
    group.request_read(1)
    group.run_ticks(1, stalled=[3])
    assert group.served_read_count == 0
    group.run_until_idle()
    assert (group.served_read_count, group[1].commit_index) == (1, index)


def test_announcement_replaces_the_heartbeat_for_the_commit_index():
    group = create_group()
    index = group.propose(1)
    group.complete_write(1)
    message_types = set()
    group.run_until_idle(until=lambda: message_types.update(map(type, group.network)))
    assert group[1].commit_index == group[2].commit_index == index
    assert LeaderSynced in message_types and Heartbeat not in message_types


def test_follower_with_a_stalled_disk_learns_of_the_commit_from_the_leader():
    group = create_group()
    group[1].deferred_follower_ids = set()
    index = group.propose(1)
    group.run_until_idle(stalled=[2])
    assert group[2].commit_index == index


@pytest.mark.parametrize(("size", "is_confirmed"), [(2, True), (3, True), (4, False), (5, False)])
def test_request_of_a_follower_confirms_its_read_if_they_form_a_quorum(size, is_confirmed):
    group = create_group(size)
    assert group.confirm_follower_read(1, group.begin_follower_read(2)) == is_confirmed


def test_deposed_leader_confirms_no_read():
    group = create_group()
    group.isolate(1)
    group.elect(3)
    assert group[1].is_leader
    assert not group.confirm_follower_read(1, group.begin_follower_read(2))


def test_read_needs_a_round_while_an_announced_entry_is_uncommitted():
    group = create_group()
    propose_without_acknowledgement(group)
    assert not group.confirm_follower_read(1, group.begin_follower_read(3))


def test_read_does_not_wait_for_a_disk_on_behalf_of_a_dead_follower():
    group = create_group()
    group.crash(2)
    group.run_ticks(CHECK_QUORUM_TIMEOUT_TICKS)
    group.propose(1)
    group.run_until_idle(stalled=[3])
    group.request_read(1)
    group.run_ticks(1, stalled=[3])
    assert group.served_read_count == 1
