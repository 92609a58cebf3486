"""Fixtures for real clusters, and hooks that show the nodes' logs when a test fails."""

import gc
import os
import signal
import sys
import tempfile

import pytest

import tests.support.cluster
from tests.support.cluster import (
    PYTHON,
    Cluster,
    build_environment,
    logs_of_failed_clusters,
    open_clusters,
)
from tests.support.forked_process import ForkServers

pytest_plugins = [
    "tests.support.client_fixtures",
    "tests.support.machine_fixtures",
    "tests.support.stalls",
]

# These run first, in this order, so that no worker is left alone with a long file at the end. The
# first file of tests/upgrade builds the release, for which the others would wait.
SLOW_TEST_PREFIXES = (
    "tests/compose/",
    "tests/upgrade/test_rolling_upgrade.py",
    "tests/commands/test_command_bounds.py",
    "tests/simulation/",
    "tests/sharding/",
    "tests/frameworks/",
    "tests/upgrade/",
)


def pytest_configure(config):
    # A shell's background job ignores SIGINT, and so would every process that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Nodes without a configured peer secret generate one there.
    config_directory = tempfile.TemporaryDirectory(prefix="tidelog-test-config-")
    config.add_cleanup(config_directory.cleanup)
    os.environ["XDG_CONFIG_HOME"] = config_directory.name


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(name) for name in SLOW_TEST_PREFIXES])


def pytest_collection_finish(session):
    # As in a node, collect cycles rarely, and skip the objects that imports have created.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    # macOS's system libraries do not survive a fork.
    if sys.platform == "linux" and not os.environ.get("TIDELOG_TEST_NO_FORK"):
        tests.support.cluster.fork_servers = servers = ForkServers(PYTHON, build_environment())
        session.config.add_cleanup(servers.close)


@pytest.fixture
def cluster(tmp_path):
    """Three ready nodes for one test, which may kill them."""
    with Cluster(tmp_path / "cluster") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def module_cluster(tmp_path_factory):
    """Three nodes for one file's tests."""
    with Cluster(tmp_path_factory.mktemp("module-cluster")) as cluster:
        yield cluster


@pytest.fixture
def recovered_cluster(module_cluster):
    """The module's cluster, with the nodes that earlier tests killed or paused running again."""
    for node in module_cluster.nodes:
        if node.is_paused:
            node.resume()
    module_cluster.start()
    return module_cluster


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    """Three nodes for the whole run. Tests must use unique keys, and must not kill a node."""
    with Cluster(tmp_path_factory.mktemp("shared-cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_node(tmp_path_factory):
    """One node for the whole run. Tests must use unique keys, and must not kill it."""
    with Cluster(tmp_path_factory.mktemp("shared-node"), size=1) as cluster:
        yield cluster.nodes[0]


def _forbid_skip(report):
    """With TIDELOG_TEST_NO_SKIPS, turn a skip into a failure, so that CI reports a missing tool."""
    is_expected_failure = hasattr(report, "wasxfail")
    if report.skipped and not is_expected_failure and os.environ.get("TIDELOG_TEST_NO_SKIPS"):
        _, _, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"{reason} (TIDELOG_TEST_NO_SKIPS forbids skipping)"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = _forbid_skip((yield))
    if report.failed:
        logs = [log for cluster in open_clusters for log in cluster.read_log_tails()]
        report.sections.extend(log for log in [*logs, *logs_of_failed_clusters] if log[1])
    logs_of_failed_clusters.clear()
    return report
