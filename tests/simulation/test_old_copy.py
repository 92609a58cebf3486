"""An old copy of a data directory stops before it can help to elect a leader that lacks writes."""

import copy
import shutil

import pytest

from tests.simulation.node_schedule import NodeSchedule
from tidelog_node.errors import CorruptionError


@pytest.mark.parametrize("is_running_when_copied", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_old_copy_stops_and_no_acknowledged_write_is_lost(seed, is_running_when_copied):
    schedule = NodeSchedule(seed)
    schedule.node_count = 3
    simulator = schedule.simulator
    with schedule.start_cluster() as cluster:
        schedule.start_clients()
        simulator.run_for(300)
        lagging, copied, current = schedule.random.sample(list(cluster.servers.values()), 3)
        lagging.crash()
        if not is_running_when_copied:
            copied.crash()
        old_disk, old_path = copy.deepcopy(copied.disk), copied.path.with_name("copy")
        shutil.copytree(copied.path, old_path)
        copied.start()
        simulator.run_for(3000)

        copied.crash()
        current.crash()
        shutil.rmtree(copied.path)
        old_path.rename(copied.path)
        copied.disk = old_disk
        for server in cluster.servers.values():
            server.start()
        with pytest.raises(
            CorruptionError, match=f"old copy .* node {current.node_id} has seen it"
        ):
            simulator.run_for(1000)
        copied.crash()
        with pytest.raises(CorruptionError, match="old copy"):
            copied.start()
        copied.crash()

        simulator.run_for(4000)
        schedule.check_agreement()
