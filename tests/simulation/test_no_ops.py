"""A poll that finds nothing costs no log entry, and stays linearizable and in pipeline order."""

import pytest

from tests.simulation import operations
from tests.simulation.cluster import SimulatedConnection
from tests.simulation.model import Model
from tests.simulation.node_schedule import NodeSchedule
from tests.simulation.operations import Operation
from tidelog_node.versions import MAX_CLUSTER_VERSION


@pytest.fixture(params=range(4))
def schedule(request):
    schedule = NodeSchedule(seed=request.param)
    schedule.node_count = 3
    with schedule.start_cluster(MAX_CLUSTER_VERSION) as cluster:
        cluster.wait_until_ready()
        create_group = Operation("XGROUP CREATE jobs g 0 MKSTREAM", Model.set_up)
        cluster.execute(cluster.get_leader(), [create_group])
        cluster.wait_until_quiescent()
        cluster.execute(cluster.get_leader(), [poll_jobs(schedule), poll_jobs(schedule)])
        yield schedule


def poll_jobs(schedule):
    return schedule.workload.poll_group("jobs")


def add_job(schedule):
    value = schedule.workload.generate_unique_name("v")
    return Operation(f"XADD jobs * f {value}", Model.add, "jobs", value)


def get_follower(cluster):
    return next(server for server in cluster.get_members() if server is not cluster.get_leader())


def test_empty_polls_are_not_logged(schedule):
    cluster = schedule.cluster
    polls = []
    for server in cluster.get_members():
        # The node's prediction needs the entry of the first polls.
        cluster.execute(server, [operations.read_counter()])
        polls += [poll_jobs(schedule), poll_jobs(schedule)]
        assert cluster.execute(server, polls[-2:]) == [None, None]
    assert not any(poll.executions for poll in polls)


def test_poll_on_stale_follower_receives_acknowledged_entry(schedule):
    cluster = schedule.cluster
    for server in cluster.get_members():
        cluster.execute(server, [poll_jobs(schedule), poll_jobs(schedule)])
        [entry_id] = cluster.execute(cluster.get_leader(), [add_job(schedule)])
        [[(delivered_id, _)]] = cluster.execute(server, [poll_jobs(schedule)])
        assert delivered_id == entry_id


def test_write_does_not_overtake_poll_that_awaits_its_barrier(schedule):
    cluster = schedule.cluster
    follower = get_follower(cluster)
    cluster.execute(follower, [operations.read_counter()])
    connection = SimulatedConnection(cluster, follower)
    first_poll, add, second_poll = poll_jobs(schedule), add_job(schedule), poll_jobs(schedule)
    for operation in (first_poll, add, second_poll):
        connection.send([operation])
        schedule.simulator.run_for(0.01)
    schedule.simulator.run_until(connection.is_idle, 10_000, "the pipeline is never answered")
    assert first_poll.reply is None
    assert [entry_id for entry_id, _ in second_poll.reply] == [add.reply]
