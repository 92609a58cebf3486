"""A follower that the quorum does not need receives its entries once per tick."""

import pytest

from tests.support.raft_group import RaftGroup
from tidelog_node.raft.config import RaftConfig


def create_deferring_group(size=3):
    group = RaftGroup(size, config=RaftConfig(max_deferred_bytes=1000))
    group.elect(1)
    group[1].deferred_follower_ids = set(range(2, size + 1))
    return group


def get_members_with_entry(group, index):
    return [
        member_id for member_id in group.get_running_ids() if group[member_id].last_index >= index
    ]


@pytest.mark.parametrize(("size", "quorum_size"), [(2, 2), (3, 2), (4, 3), (5, 3)])
def test_deferred_replication_commits_at_once_and_reaches_all_at_next_tick(size, quorum_size):
    group = create_deferring_group(size)
    for _ in range(5):
        index = group.propose(1)
        group.run_until_idle()
        assert group[1].commit_index == index
    assert len(get_members_with_entry(group, index)) == quorum_size
    group.run_ticks(1)
    assert len(get_members_with_entry(group, index)) == size


def test_read_index_contacts_only_a_quorum():
    group = create_deferring_group()
    group.request_read(1)
    assert [message.recipient for message in group.network] == [2]
    group.run_until_idle()
    assert group.served_read_count == 1


def test_follower_with_clients_is_never_deferred():
    group = create_deferring_group()
    group[1].deferred_follower_ids = {2}
    index = group.propose(1)
    group.run_until_idle()
    assert group.members[3].applied.index == index


@pytest.mark.parametrize("client_member_id", [2, 3])
def test_follower_with_clients_completes_the_quorum(client_member_id):
    group = create_deferring_group()
    group[1].deferred_follower_ids = {2, 3} - {client_member_id}
    index = group.propose(1)
    group.run_until_idle()
    assert group[1].commit_index == index
    assert get_members_with_entry(group, index) == [1, client_member_id]


def test_deferred_replication_ends_at_max_deferred_bytes():
    group = create_deferring_group()
    index = group.propose(1, bytes(1000))
    group.run_until_idle()
    assert get_members_with_entry(group, index) == [1, 2, 3]


def test_follower_stall_delays_only_one_commit_by_one_tick():
    group = create_deferring_group()
    index = group.propose(1)
    group.run_until_idle(stalled=[2])
    assert group[1].commit_index < index
    group.run_ticks(1, stalled=[2])
    assert group[1].commit_index == index
    index = group.propose(1)
    group.run_until_idle(stalled=[2])
    assert group[1].commit_index == index


def test_follower_crash_delays_only_one_read_by_one_tick():
    group = create_deferring_group()
    group.crash(2)
    group.request_read(1)
    group.run_ticks(1)
    assert group.served_read_count == 1
    group.request_read(1)
    group.run_until_idle()
    assert group.served_read_count == 2


def test_deferred_follower_does_not_delay_election():
    group = create_deferring_group()
    group.propose(1)
    group.run_ticks(1, stalled=[2])
    index = group.propose(1)
    group.run_until_idle(stalled=[2])
    assert get_members_with_entry(group, index) == [1, 3]
    group.crash(1)
    group[2].report_unreachable(1)
    group[3].report_unreachable(1)
    group.run_ticks(2)
    assert group.get_leader_ids() == [3]
