"""Commitment, flow control, snapshots and membership changes, in small scripted scenarios."""

import pytest
from librt.strings import BytesWriter

from tests.support.raft_group import RaftGroup, get_entry_fields
from tidelog_node.raft.codec import decode_message, encode_message
from tidelog_node.raft.config import CHECK_QUORUM_TIMEOUT_TICKS, ELECTION_TIMEOUT_TICKS, RaftConfig
from tidelog_node.raft.entries import COMMAND, Entry, SnapshotMetadata
from tidelog_node.raft.membership import Membership
from tidelog_node.raft.messages import AppendEntries, AppendRejected


@pytest.fixture
def group():
    group = RaftGroup(
        config=RaftConfig(max_append_bytes=1, max_inflight_bytes=1000, max_tail_bytes=2000)
    )
    group.elect(1)
    return group


def record_deliveries(group):
    delivered, deliver = [], group.deliver_message
    group.deliver_message = lambda message: (delivered.append(message), deliver(message))
    return delivered


@pytest.mark.parametrize(
    ("size", "stalled", "should_commit"),
    [(1, [1], False), (3, [1], True), (3, [3], True), (3, [1, 2], False), (3, [2, 3], False)],
)
def test_commit_requires_sync_on_a_quorum(size, stalled, should_commit):
    group = RaftGroup(size)
    group.elect(1)
    index = group.propose(1)
    group.run_ticks(5, stalled)
    assert (group[1].commit_index == index) == should_commit


def test_commit_takes_three_messages_per_follower_for_any_entry_count():
    group = RaftGroup()
    group.elect(1)
    delivered = record_deliveries(group)
    for _ in range(50):
        group[1].propose(b"x")
    group.run_until_idle()
    type_names = [
        type(message).__name__ for message in delivered if 2 in (message.sender, message.recipient)
    ]
    assert type_names == ["AppendEntries", "LeaderSynced", "AppendAccepted"]
    assert group.members[2].applied.index == 51


def test_checkpoint_may_be_ahead_of_leaders_synced_log(group):
    index = group.propose(1)
    group.run_until_idle(stalled=[1])
    group.write_checkpoint(1)
    group.restart(1)
    assert (group[1].last_index, group.members[1].storage.entries) == (index, [])
    group.elect(1)
    assert group[1].commit_index == index + 1


def test_commit_does_not_count_replicas_of_earlier_term_entry(group):
    group.isolate(1)
    old_term_index = group.propose(1)
    group.run_until_idle()
    group.restart(1)
    group.blocked_links = set()
    leader = group.elect(1, should_commit=False)
    group.blocked_links = {(1, 3)}
    while leader.followers[2].match_index < old_term_index:
        group.complete_write(1)
        group.complete_write(2)
        group.deliver_message(group.network.pop(0))
    assert leader.followers[2].match_index == old_term_index
    assert leader.commit_index < old_term_index


def test_flow_control_bounds_memory_with_slow_follower(group):
    for _ in range(200):
        group.propose(1, bytes(100))
        group.run_until_idle(stalled=[3])
    assert group[3].log.tail_bytes < 1000 + 2 * 164
    assert group[1].log.tail_bytes < 2000 + 164
    group.run_until_idle()
    assert group.members[3].applied.index == 201


def test_entry_larger_than_every_limit_is_replicated(group):
    index = group.propose(1, bytes(10_000))
    group.run_until_idle()
    assert [group.members[member_id].applied.index for member_id in (1, 2, 3)] == [index] * 3


def test_leader_resends_lost_append_entries_without_new_proposal(group):
    index = group.propose(1)
    group.network.clear()
    group.run_ticks(4)
    assert group[3].commit_index == index


def test_follower_learns_commit_index_after_restart_in_idle_group(group):
    group.restart(3)
    group.run_ticks(2)
    assert group.members[3].applied.index == 1


def test_follower_receives_discarded_last_batch_again(group):
    index = group.propose(1)
    group.run_until_idle()
    group.members[3].storage.entries.pop()
    group.restart(3)
    group.run_ticks(2)
    assert group.members[3].applied.index == index


def test_append_rejection_skips_whole_conflicting_term(group):
    group.isolate(1)
    for _ in range(100):
        group.propose(1, b"lost")
    group.elect(2)
    for _ in range(100):
        group.propose(2, b"kept")
    group.run_until_idle()
    group.crash(2)
    group.restart(1)
    group.blocked_links = set()
    delivered = record_deliveries(group)
    group.elect(3)
    assert sum(isinstance(message, AppendRejected) for message in delivered) == 1
    assert list(map(get_entry_fields, group.members[1].storage.entries)) == list(
        map(get_entry_fields, group.committed)
    )


def compact_past_member(group, member_id):
    group.crash(member_id)
    for _ in range(20):
        group.propose(1, bytes(100))
    group.run_ticks(CHECK_QUORUM_TIMEOUT_TICKS)
    group.write_checkpoint(1)
    group.run_until_idle()


def test_snapshot_is_sent_only_to_active_member_and_retried_after_backoff(group):
    compact_past_member(group, 3)
    assert not group.snapshots
    group.start(3)
    while not group.snapshots:
        group.tick(1)
        group.run_until_idle(until=lambda: group.snapshots)
    group.deliver_snapshot(group.snapshots[0], is_lost=True)
    group.run_ticks(ELECTION_TIMEOUT_TICKS - 1)
    assert group.restore_count == 0
    group.run_ticks(2)
    assert group.restore_count == 1
    assert group[1].followers[3].match_index == group[1].last_index


def test_snapshot_of_restored_snapshot_preserves_membership(group):
    group.add_member(4)
    group.crash(4)
    group.change_membership(1, [1, 2, 3], [4])
    compact_past_member(group, 3)
    group.start(3)
    group.run_ticks(4)
    group.crash(1)
    group.elect(3)
    group.start(4)
    group.run_ticks(6)
    assert group.restore_count == 2
    assert group[4].membership == Membership.create([1, 2, 3], [4])


def test_snapshot_received_late_preserves_acknowledged_entries(group):
    snapshot = group.members[1].applied
    index = group.propose(1)
    group.run_until_idle()
    assert not group[2].needs_snapshot(snapshot.index, snapshot.term)
    group[2].restore_snapshot(snapshot)
    assert group[2].last_index == index


def test_member_added_later_learns_initial_membership_and_never_campaigns(group):
    group.add_member(4)
    group.run_ticks(3 * CHECK_QUORUM_TIMEOUT_TICKS)
    assert (group[4].role, group[4].term) == ("learner", 0)
    group.change_membership(1, [1, 2, 3], [4])
    group.run_until_idle(until=lambda: group[4].last_index == 1)
    assert group[4].membership == Membership.create([1, 2, 3])


def test_learner_does_not_count_towards_quorum(group):
    group.add_member(4)
    group.change_membership(1, [1, 2, 3], [4])
    group.run_until_idle()
    group.isolate(1, 4)
    index = group.propose(1)
    group.run_ticks(3 * CHECK_QUORUM_TIMEOUT_TICKS)
    assert group[4].last_index == index
    assert len(group.committed) < index or group.committed[index - 1].term > 1
    assert group.get_leader_ids() in ([2], [3])


@pytest.mark.parametrize("voters", [[1], [1, 2, 4], [1, 2, 3, 4, 5]])
def test_membership_change_rejects_more_than_one_voter_change(group, voters):
    with pytest.raises(ValueError, match="one at a time"):
        group.change_membership(1, voters)


def test_membership_change_waits_for_previous_change_and_commit_in_term(group):
    group.crash(1)
    group.elect(2, should_commit=False)
    assert group.change_membership(2, [2, 3]) == 0
    group.run_until_idle()
    assert group.change_membership(2, [2, 3])
    assert group.change_membership(2, [2]) == 0
    group.run_until_idle()
    assert group.change_membership(2, [2])


def test_log_truncation_reverts_membership_change(group):
    group.isolate(1)
    group.change_membership(1, [1, 2])
    group.elect(2)
    group.blocked_links = set()
    group.run_ticks(5)
    assert group[1].membership.voters == (1, 2, 3)


def test_leader_commits_own_removal_and_transfers_leadership(group):
    index = group.change_membership(1, [2, 3])
    group.run_until_idle()
    assert group.get_leader_ids() in ([2], [3])
    assert group[1].commit_index == index


def test_member_applies_own_removal(group):
    index = group.change_membership(1, [1, 2])
    group.run_until_idle()
    assert group.members[3].applied.index == index
    assert list(group[1].followers) == [2]


def test_voter_with_uncommitted_removal_can_be_elected():
    group = RaftGroup(size=2)
    group.elect(1)
    group.isolate(1)
    group.change_membership(1, [2])
    group.run_until_idle()
    group.restart(1)
    group.blocked_links = set()
    group.run_ticks(4 * CHECK_QUORUM_TIMEOUT_TICKS)
    assert (group.get_leader_ids(), group[2].membership.voters) == ([2], (2,))


def test_voter_added_with_uncommitted_removal_can_be_elected_after_restart():
    group = RaftGroup(size=1)
    group.add_member(2)
    group.elect(1)
    group.change_membership(1, [1, 2])
    group.run_until_idle()
    group.change_membership(1, [1])
    group.run_until_idle(stalled=[1])
    group.restart(1)
    group.restart(2)
    assert group[2].last_index > group[1].last_index
    group.run_ticks(4 * CHECK_QUORUM_TIMEOUT_TICKS)
    assert (group.get_leader_ids(), group[1].membership.voters) == ([1], (1,))


def test_snapshot_metadata_round_trips():
    snapshot = SnapshotMetadata(7, 3, 2**41, Membership.create([2**62 - 1, 5], [9], b"\0context"))
    assert SnapshotMetadata.decode(snapshot.encode()) == snapshot


def test_decode_message_rejects_every_truncation():
    entries = [Entry(8, 2, 100, COMMAND, b"data"), Entry(9, 3, 101, COMMAND, b"")]
    out = BytesWriter()
    encode_message(AppendEntries(1, 2, 3, 7, 2, 6, entries), out)
    data = out.getvalue()
    assert list(map(get_entry_fields, decode_message(data, 0, 1, 2).entries)) == list(
        map(get_entry_fields, entries)
    )
    for length in range(len(data)):
        with pytest.raises(ValueError, match="Raft message"):
            decode_message(data[:length], 0, 1, 2)
