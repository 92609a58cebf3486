"""Celery, with its result backend and a chord."""

import sys

import scenario
from celery import Celery, chord

from tidelog.frameworks.celery import enable_atomic_receive

url = ";".join(f"sentinel://{host}:{port}" for host, port in scenario.SENTINELS) or scenario.URL
app = Celery("celery_jobs", broker=url, backend=url)
if scenario.SENTINELS:
    enable_atomic_receive()
    app.conf.update(
        task_acks_late=True,
        result_backend_always_retry=True,
        result_backend_transport_options={"master_name": "tidelog"},
        broker_transport_options={
            "master_name": "tidelog",
            "visibility_timeout": 2,
            "unacked_restore_interval": 1,
            "unacked_restore_throttle": 1,
            "unacked_mutex_expire": 2,
        },
    )


@app.task(name="run", autoretry_for=(RuntimeError,), default_retry_delay=0.1)
def run_job(name):
    return scenario.run_job(name)


@app.task(name="join")
def join_names(names):
    return "+".join(names)


if sys.argv[1] == "work":
    app.worker_main(["worker", "--pool=threads", "--concurrency=4", "--without-mingle"])
else:
    scenario.enqueue_jobs(lambda name: run_job.apply_async([name], task_id=name))
    if not scenario.SENTINELS:
        run_job.delay("flaky")
        scenario.record_event("scheduled")
        run_job.apply_async(["delayed"], countdown=scenario.DELAY_SECONDS)
        result = chord([run_job.s("left"), run_job.s("right")])(join_names.s())
        scenario.record_event(result.get(timeout=120))
