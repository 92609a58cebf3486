"""Real nodes whose wall clock libfaketime steps. Their monotonic clock stays real."""

import time
from pathlib import Path

import pytest

from tests.support.cluster import Cluster, run_cli, wait_until

HOUR_MS = 3_600_000
YEAR_SECONDS = 365 * 86_400


class FakeClock:
    """The wall clock of every process that is started with `env`."""

    def __init__(self, directory):
        libraries = list(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
        assert libraries, "install Debian's faketime package"
        self._path = directory / "faketime"
        self.set_skew(0)
        self.env = {
            "LD_PRELOAD": libraries[0],
            "FAKETIME_TIMESTAMP_FILE": self._path,
            "FAKETIME_NO_CACHE": 1,
            "FAKETIME_DONT_FAKE_MONOTONIC": 1,
            "FAKETIME_FORCE_MONOTONIC_FIX": 0,
            "NO_FAKE_STAT": 1,
        }

    def set_skew(self, seconds):
        temporary_path = self._path.with_suffix(".new")
        temporary_path.write_text(f"{seconds:+d}\n")
        temporary_path.replace(self._path)


@pytest.fixture
def clock(tmp_path):
    return FakeClock(tmp_path)


def get_id_skew_seconds(client):
    client.delete("probe")
    return int(client.xadd("probe", {"f": "v"}).split(b"-")[0]) / 1000 - time.time()


def add_expiring_data(client):
    client.execute_command("XPOLICY", "SET", "s", "MAXAGE", HOUR_MS)
    client.xadd("s", {"f": "v"})
    client.set("k", "v", px=HOUR_MS)


def assert_timers_run(client):
    client.delete("later")
    client.execute_command("XSCHEDULE", "later", "DELAY", 50, "f", "v")
    wait_until(lambda: client.xlen("later"), timeout=10)


def assert_data_is_intact(client):
    assert abs(get_id_skew_seconds(client)) < 60
    assert client.xlen("s") == 1
    assert 0 < client.pttl("k") <= HOUR_MS
    assert_timers_run(client)


@pytest.mark.parametrize("size", [1, 3])
def test_clock_short_step_on_every_node_deletes_nothing(tmp_path, clock, size):
    with Cluster(tmp_path / "cluster", size, env=clock.env) as cluster:
        client = cluster.nodes[0].connect_redis()
        add_expiring_data(client)
        clock.set_skew(YEAR_SECONDS)
        wait_until(
            lambda: all("the wall clock stepped" in node.read_log() for node in cluster.nodes)
        )
        time.sleep(0.5)  # For the nodes to exchange their times.
        assert_data_is_intact(client)
        clock.set_skew(0)
        wait_until(lambda: "a step of the wall clock ended" in cluster.nodes[0].read_log())
        assert_data_is_intact(client)


def test_clock_start_during_short_step_deletes_nothing(tmp_path, clock):
    with Cluster(tmp_path / "cluster", 1, env=clock.env) as cluster:
        [node] = cluster.nodes
        add_expiring_data(node.connect_redis())
        node.kill()
        clock.set_skew(YEAR_SECONDS)
        node.start(wait=True)
        clock.set_skew(0)
        wait_until(lambda: "corrected the cluster's clock" in node.read_log())
        assert_data_is_intact(node.connect_redis())
        node.kill()
        node.start(wait=True)
        assert_data_is_intact(node.connect_redis())


def test_clock_is_corrected_in_restored_version_1_backup(tmp_path, clock):
    backup_path = tmp_path / "backup"
    clock.set_skew(YEAR_SECONDS)
    with Cluster(tmp_path / "source", 1, ["--max-cluster-version", 1], clock.env) as source:
        [node] = source.nodes
        add_expiring_data(node.connect_redis())
        assert get_id_skew_seconds(node.connect_redis()) > YEAR_SECONDS - 60
        run_cli("backup", backup_path, "--address", node.grpc_address).check_returncode()
    with Cluster(tmp_path / "restored", 1, start=False) as restored:
        [node] = restored.nodes
        run_cli("restore", backup_path, "--data", node.data_directory).check_returncode()
        node.start(wait=True)
        assert_timers_run(node.connect_redis())
        wait_until(
            lambda: "corrected the cluster's clock" in node.read_log(), timeout=60, interval=0.2
        )
        assert_data_is_intact(node.connect_redis())
