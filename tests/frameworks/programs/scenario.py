"""What the programs share. Each runs a framework's real worker, and enqueues the same scenario.

The environment gives SERVER_URL, SENTINEL_PORTS, JOB_COUNT and EVENT_FILE. Every event is a line
of that file: a name and the time.
"""

import os
import time
from pathlib import Path

URL = os.environ["SERVER_URL"]
SENTINELS = [("127.0.0.1", int(port)) for port in os.environ.get("SENTINEL_PORTS", "").split()]
JOB_NAMES = [f"job-{number}" for number in range(int(os.environ["JOB_COUNT"]))]
DELAY_SECONDS = 2

_EVENT_FILE = Path(os.environ["EVENT_FILE"])
# `enqueue_jobs` delays the last job until this event has been recorded.
_LAST_JOB_TRIGGER = os.environ.get("LAST_JOB_TRIGGER", "")


def record_event(name):
    with _EVENT_FILE.open("a") as file:
        file.write(f"{name} {time.time()}\n")


def run_job(name):
    """Record the job. The one named "flaky" raises on its first attempt."""
    if name == "flaky" and "failed " not in _EVENT_FILE.read_text():
        record_event("failed")
        raise RuntimeError("the first attempt fails")
    record_event(name)
    return name


def enqueue_jobs(enqueue):
    """Call `enqueue(name)` for each job until it is acknowledged, as an application would."""
    for name in JOB_NAMES:
        while name == JOB_NAMES[-1] and _LAST_JOB_TRIGGER not in _EVENT_FILE.read_text():
            time.sleep(0.1)
        while True:
            try:
                enqueue(name)
                break
            except Exception as error:
                print(f"enqueueing {name} failed: {error!r}")
                time.sleep(0.1)
        record_event(f"enqueued-{name}")
