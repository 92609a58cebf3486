"""A command that runs for seconds causes no election, and delays only dependent requests."""

import pytest

from tests.simulation import operations
from tests.simulation.cluster import SimulatedConnection
from tests.simulation.node_schedule import NodeSchedule
from tests.simulation.operations import UNANSWERED, LongRead

# Each slice takes 0.2 ms of simulated time, so this is longer than every timeout of the cluster.
SLICE_COUNT = 25_000


class SlowRead(LongRead):
    def __init__(self, request, uses_snapshot):
        super().__init__(request)
        self._uses_snapshot = uses_snapshot

    def needs_snapshot(self, context):
        return self._uses_snapshot

    def execute(self, context):
        for _ in range(SLICE_COUNT):
            context.preemption.add_work(1000)
        return super().execute(context)


@pytest.fixture
def schedule():
    schedule = NodeSchedule(seed=1)
    schedule.node_count = 3
    schedule.simulator.time_slices_us = (300,)
    with schedule.start_cluster() as cluster:
        cluster.wait_until_ready()
        yield schedule


def start_slow_read(schedule, server, uses_snapshot):
    operation = operations.read_counter()
    operation.request = SlowRead(operation.request, uses_snapshot)
    connection = SimulatedConnection(schedule.cluster, server)
    connection.send([operation])
    schedule.simulator.run_for(200)
    return connection, operation


def test_leader_in_long_command_keeps_its_term_and_commits_for_other_nodes(schedule):
    cluster = schedule.cluster
    leader = cluster.get_leader()
    term = leader.replica.raft.term
    follower = next(server for server in cluster.get_members() if server is not leader)
    connection, slow_read = start_slow_read(schedule, leader, uses_snapshot=False)
    queued_write = schedule.workload.add()
    SimulatedConnection(cluster, leader).send([queued_write])

    entry_id, counter = cluster.execute(
        follower, [schedule.workload.add(), operations.read_counter()]
    )
    assert isinstance(entry_id, tuple) and counter is None
    assert slow_read.reply == queued_write.reply == UNANSWERED

    schedule.simulator.run_until(connection.is_idle, 20_000, "the slow read never ends")
    schedule.simulator.run_for(200)
    assert slow_read.reply is None and isinstance(queued_write.reply, tuple)
    assert {server.replica.raft.term for server in cluster.get_members()} == {term}
    assert all(server.replica.availability.is_available for server in cluster.get_members())


def test_follower_in_long_command_votes_when_leader_crashes(schedule):
    cluster = schedule.cluster
    leader = cluster.get_leader()
    suspended, other = (server for server in cluster.get_members() if server is not leader)
    _, slow_read = start_slow_read(schedule, suspended, uses_snapshot=False)
    leader.crash()
    [entry_id] = cluster.execute(other, [schedule.workload.add()])
    assert isinstance(entry_id, tuple) and slow_read.reply == UNANSWERED


def test_long_read_sees_its_snapshot_while_other_clients_write(schedule):
    cluster = schedule.cluster
    leader = cluster.get_leader()
    connection, slow_read = start_slow_read(schedule, leader, uses_snapshot=True)
    later_read = operations.read_counter()
    connection.send([later_read])
    schedule.simulator.run_for(200)

    assert cluster.execute(leader, [operations.increment_counter(5)]) == [5]
    assert slow_read.reply == later_read.reply == UNANSWERED
    schedule.simulator.run_until(connection.is_idle, 20_000, "the slow read never ends")
    assert slow_read.reply is None and later_read.reply is None


def test_long_read_does_not_keep_its_node_unready_after_an_election(schedule):
    cluster = schedule.cluster
    leader = cluster.get_leader()
    follower = next(server for server in cluster.get_members() if server is not leader)
    _, slow_read = start_slow_read(schedule, follower, uses_snapshot=True)
    leader.crash()
    schedule.simulator.run_for(2000)
    assert cluster.get_leader() is not None and slow_read.reply == UNANSWERED
    assert follower.replica.is_ready()
