"""With the documented settings, every job succeeds although the node of its worker fails.

TIDELOG_FAILOVER_JOBS sets the number of jobs that run while the leader is killed.
"""

import os

import pytest

from tests.frameworks.failing_proxy import FailingProxy
from tests.frameworks.runner import FrameworkRun

# RQ's worker runs one job at a time, and makes about 17 sequential round trips for each.
JOB_COUNTS = {
    framework: int(os.environ.get("TIDELOG_FAILOVER_JOBS", default_count))
    for framework, default_count in {"celery": 400, "rq": 60, "bullmq": 400}.items()
}


@pytest.mark.parametrize(
    ("framework", "lost_message", "pattern"),
    [
        pytest.param("celery", "reply", rb"argsrepr", id="celery-receive"),
        pytest.param("rq", "reply", rb"^\$5\r\njob-0\r\n$", id="rq-receive"),
        pytest.param("rq", "request", rb"\nWATCH\r\n", id="rq-result"),
        pytest.param("bullmq", "request", rb"\nreturnvalue\r\n", id="bullmq-result"),
    ],
)
def test_job_succeeds_after_message_is_lost(
    recovered_cluster, tmp_path, framework, lost_message, pattern
):
    leader = recovered_cluster.get_leader()
    client = leader.connect_redis()
    client.flushall()
    with (
        FailingProxy(leader, lost_message, pattern) as proxy,
        FrameworkRun(framework, tmp_path, 1, sentinel_ports=[proxy.sentinel_port]) as run,
    ):
        run.wait_for_successes(client)
        assert proxy.has_failed
        if lost_message == "request":  # A lost reply may be the producer's too, which resends.
            assert len(run.read_events()["job-0"]) == 1


@pytest.mark.timeout(600 + max(JOB_COUNTS.values()) // 10)
@pytest.mark.parametrize("framework", JOB_COUNTS)
def test_every_job_succeeds_after_leader_is_killed(recovered_cluster, tmp_path, framework):
    leader = recovered_cluster.get_leader()
    client = recovered_cluster.get_followers()[0].connect_redis()
    client.flushall()
    sentinel_ports = [node.sentinel_port for node in recovered_cluster.nodes]
    job_count = JOB_COUNTS[framework]
    timeout = 120 + job_count // 20
    with FrameworkRun(
        framework, tmp_path, job_count, sentinel_ports=sentinel_ports, last_job_trigger="killed"
    ) as run:
        run.wait_for_events([run.job_names[job_count // 10]], timeout)
        leader.kill()
        assert run.job_names[-1] not in run.read_events(), "the jobs ended before the kill"
        run.record_event("killed")
        run.wait_for_successes(client, timeout)
