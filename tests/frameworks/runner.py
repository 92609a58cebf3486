"""Starts the programs of programs/, and reads the events that they record."""

import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from tests.support.cluster import build_environment, wait_until

PROGRAMS_DIRECTORY = Path(__file__).with_name("programs")
# arq and SAQ need an older redis-py. `make test` creates this environment.
OLD_REDIS_PYTHON = Path(__file__).parents[2] / "build/old-redis/bin/python"


def build_commands(framework):
    """Return the command line of each process that `framework` needs."""
    if framework == "sidekiq":
        return [["sidekiq", "--concurrency", "2", "--require", "./sidekiq_jobs.rb"]]
    if framework == "messenger":
        return [["php", "messenger_jobs.php"]]
    python = OLD_REDIS_PYTHON if framework in ("arq", "saq") else sys.executable
    command = [str(python), f"{framework}_jobs.py"]
    if framework in ("celery", "rq", "bullmq"):
        return [[*command, "work"], [*command, "enqueue"]]
    return [command]


def has_succeeded(framework, client, job_id):
    if framework == "celery":
        return b'"status": "SUCCESS"' in (client.get(f"celery-task-meta-{job_id}") or b"")
    if framework == "rq":
        return client.hget(f"rq:job:{job_id}", "status") == b"finished"
    return client.zscore("bull:jobs:completed", job_id) is not None


class FrameworkRun:
    """A context manager for the processes of one framework.

    With `sentinel_ports`, they use the failover settings of docs/frameworks.md instead of `url`.
    With `last_job_trigger`, the last job is enqueued only after `record_event` of that name.
    """

    def __init__(
        self, framework, directory, job_count, url="", sentinel_ports=(), last_job_trigger=""
    ):
        self._framework = framework
        self.job_names = [f"job-{number}" for number in range(job_count)]
        self._event_path = directory / f"{framework}.events"
        self._log_path = directory / f"{framework}.log"
        self._event_path.touch()
        self._env = build_environment(
            {
                "SERVER_URL": url,
                "SENTINEL_PORTS": " ".join(map(str, sentinel_ports)),
                "JOB_COUNT": job_count,
                "EVENT_FILE": self._event_path,
                "LAST_JOB_TRIGGER": last_job_trigger,
                "C_FORCE_ROOT": 1,
            }
        )
        self._commands = build_commands(framework)
        self._processes = []

    def __enter__(self):
        with self._log_path.open("ab") as log:
            options = {"cwd": PROGRAMS_DIRECTORY, "env": self._env, "stdout": log, "stderr": log}
            for command in self._commands:
                self._processes.append(subprocess.Popen(command, process_group=0, **options))
        return self

    def __exit__(self, *exc_info):
        for process in self._processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def record_event(self, name):
        with self._event_path.open("a") as file:
            file.write(f"{name} {time.time()}\n")

    def read_events(self):
        """Return the times of each event, by name."""
        times_by_name = defaultdict(list)
        for line in self._event_path.read_text().split("\n")[:-1]:
            name, timestamp = line.split()
            times_by_name[name].append(float(timestamp))
        return times_by_name

    def wait_for_events(self, names, timeout=120):
        def has_finished():
            has_failed = any(process.poll() for process in self._processes)
            return has_failed or self.read_events().keys() >= set(names)

        try:
            wait_until(has_finished, timeout=timeout, interval=0.1)
        finally:
            print(self._log_path.read_text()[-6000:])
            events = self.read_events()
            assert sorted(set(names) - events.keys()) == []
        return events

    def wait_for_successes(self, client, timeout=120):
        """Wait until every job has run, and the framework has stored its success."""
        self.wait_for_events(self.job_names, timeout)
        for name in self.job_names:
            wait_until(lambda name=name: has_succeeded(self._framework, client, name))
