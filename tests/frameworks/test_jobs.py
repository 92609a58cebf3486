"""Each job framework runs jobs, a retry and a delayed job, with its real worker."""

import shutil
from contextlib import ExitStack

import pytest

from tests.frameworks.runner import FrameworkRun, build_commands
from tests.support.cluster import HOST

FRAMEWORKS = [
    *("celery", "rq", "bullmq", "dramatiq", "huey", "arq", "saq", "streaq", "pydocket"),
    *("taskiq", "faststream", "messenger", "sidekiq"),
]
JOB_COUNT = 10
# Some frameworks round a due time down to the second.
MIN_DELAY_SECONDS = 0.99


@pytest.fixture(scope="module")
def runs(module_cluster, tmp_path_factory):
    """Start all frameworks at once, each in its own database, so that their delays overlap."""
    directory = tmp_path_factory.mktemp("frameworks")
    with ExitStack() as stack:
        runs = {}
        for db, framework in enumerate(FRAMEWORKS):
            if shutil.which(build_commands(framework)[0][0]):
                url = f"redis://{HOST}:{module_cluster.nodes[db % 3].resp_port}/{db}"
                run = FrameworkRun(framework, directory, JOB_COUNT, url)
                runs[framework] = stack.enter_context(run)
        yield runs


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_framework_runs_jobs_retry_and_delayed_job(runs, framework):
    run = runs.get(framework) or pytest.skip(f"{build_commands(framework)[0][0]} is not installed")
    names = [*run.job_names, "failed", "flaky", "scheduled", "delayed"]
    names += ["left+right"] * (framework == "celery")
    events = run.wait_for_events(names)
    assert {name: len(events[name]) for name in names} == dict.fromkeys(names, 1)
    assert events["flaky"][0] > events["failed"][0]
    assert events["delayed"][0] - events["scheduled"][0] > MIN_DELAY_SECONDS
