"""Elections, leadership transfer and ReadIndex, in small scripted scenarios."""

import pytest

from tests.support.raft_group import RaftGroup
from tidelog_node.raft.config import CHECK_QUORUM_TIMEOUT_TICKS, ELECTION_TIMEOUT_TICKS
from tidelog_node.raft.messages import AppendEntries, VotePurpose, VoteRequest, VoteResponse


@pytest.fixture
def group():
    group = RaftGroup()
    group.elect(1)
    return group


def test_election_of_sole_voter_completes_once_its_vote_is_synced():
    group = RaftGroup(size=1)
    group.run_until_idle(stalled=[1])
    assert group[1].role == "candidate"
    group.run_until_idle()
    assert group[1].is_leader


@pytest.mark.parametrize("seed", range(20))
def test_election_replaces_crashed_leader_within_two_timeouts(seed):
    group = RaftGroup(seed=seed)
    group.elect(1)
    group.crash(1)
    group.run_ticks(ELECTION_TIMEOUT_TICKS - 1)
    assert not group.get_leader_ids()
    group.run_ticks(ELECTION_TIMEOUT_TICKS)
    assert len(group.get_leader_ids()) == 1


def test_report_unreachable_starts_election_at_next_tick(group):
    group.crash(1)
    group[2].report_unreachable(1)
    group[3].report_unreachable(1)
    group.run_ticks(1)
    assert group.get_leader_ids() == [2]


def test_report_unreachable_does_not_replace_active_leader(group):
    group[2].report_unreachable(1)
    group.blocked_links = {(1, 2)}
    group.run_ticks(CHECK_QUORUM_TIMEOUT_TICKS)
    assert group.get_leader_ids() == [1]
    assert group[2].term == 1


@pytest.mark.parametrize(
    "blocked_links", [{(1, 3), (3, 1)}, {(1, 3), (2, 3)}, {(3, 1), (3, 2), (1, 3)}]
)
def test_pre_vote_prevents_election_by_partially_connected_member(group, blocked_links):
    group.blocked_links = blocked_links
    group.run_ticks(10 * CHECK_QUORUM_TIMEOUT_TICKS)
    group.blocked_links = set()
    group.run_ticks(CHECK_QUORUM_TIMEOUT_TICKS)
    assert [(group[member_id].term, group[member_id].leader_id) for member_id in (1, 2, 3)] == [
        (1, 1)
    ] * 3


def test_check_quorum_steps_down_leader_that_receives_nothing(group):
    group.blocked_links = {(2, 1), (3, 1)}
    group.run_ticks(3 * CHECK_QUORUM_TIMEOUT_TICKS)
    assert group.get_leader_ids() in ([2], [3])


def test_vote_is_sent_after_sync_and_survives_restart():
    group = RaftGroup()
    group.deliver_message(VoteRequest(1, 3, 5, VotePurpose.ELECTION, 0, 0))
    assert not group.network
    group.complete_write(3)
    assert group.network.pop().is_granted
    group.restart(3)
    group.deliver_message(VoteRequest(2, 3, 5, VotePurpose.ELECTION, 0, 0))
    [response] = group.network
    assert isinstance(response, VoteResponse) and not response.is_granted


def test_election_is_not_won_with_stale_log(group):
    group.isolate(3)
    group.propose(1)
    group.run_until_idle()
    group.crash(1)
    group.blocked_links = set()
    with pytest.raises(AssertionError, match="cannot win"):
        group.elect(3)


def test_heartbeats_continue_while_disks_are_stalled(group):
    index = group.propose(1)
    group.run_ticks(5 * CHECK_QUORUM_TIMEOUT_TICKS, stalled=[1, 2, 3])
    assert (group.get_leader_ids(), group[1].term, group[1].commit_index) == ([1], 1, index - 1)


def test_transfer_waits_for_transferee_to_catch_up(group):
    group.isolate(3)
    index = group.propose(1)
    group.run_until_idle()
    group.blocked_links = set()
    assert group[1].transfer_leadership(3) == 3
    assert group.propose(1) == 0
    group.run_ticks(4)
    assert group.get_leader_ids() == [3]
    assert group[3].commit_index == index + 1


def test_transfer_to_crashed_member_times_out(group):
    group.crash(3)
    group[1].transfer_leadership(3)
    group.run_ticks(CHECK_QUORUM_TIMEOUT_TICKS)
    assert group.propose(1)


def test_transfer_defaults_to_voter_with_highest_match_index(group):
    group.isolate(2)
    group.propose(1)
    group.run_until_idle()
    assert group[1].transfer_leadership() == 3


def test_read_index_batches_reads_in_one_round_without_disk_writes(group):
    rounds = {group[1].request_read_index() for _ in range(10)}
    group.collect_work(1)
    assert len(group.network) == 2
    group.run_until_idle(stalled=[1, 2, 3])
    assert rounds == {group[1].confirmed_read_round}


def test_read_index_is_not_confirmed_by_stale_leader(group):
    group.isolate(1)
    group.elect(2)
    assert group[1].is_leader
    group.request_read(1)
    group.run_until_idle()
    group.blocked_links = set()
    group.run_ticks(2)
    assert (group.served_read_count, group.get_leader_ids()) == (0, [2])


def test_read_index_waits_for_first_commit_of_term(group):
    group.crash(1)
    group.elect(2, should_commit=False)
    group.request_read(2)
    group.run_until_idle(stalled=[3])
    assert group.served_read_count == 0
    group.run_until_idle()
    assert group.served_read_count == 1


def test_entry_time_is_monotonic_across_leaders(group):
    group[1].clock_ms = 5000
    group.propose(1)
    group.run_until_idle()
    group.crash(1)
    group[2].clock_ms = 100
    group.elect(2)
    assert group.committed[-1].time_ms == 5000


def test_append_entries_of_earlier_term_is_ignored(group):
    group.crash(1)
    group.elect(2)
    group.deliver_message(AppendEntries(1, 3, 1, 1, 1, 9, []))
    assert (group[3].leader_id, group[3].commit_index, group.network) == (2, 2, [])
