"""RQ, with its scheduler."""

import sys
from datetime import timedelta

import redis
import scenario
from redis.backoff import ConstantBackoff
from rq import Queue, Retry, SimpleWorker, Worker
from rq.intermediate_queue import IntermediateQueue

from tidelog.frameworks.sentinel import FailoverConnection

if scenario.SENTINELS:
    retry = redis.retry.Retry(ConstantBackoff(0.5), 20)
    sentinel = redis.Sentinel(scenario.SENTINELS)
    connection = sentinel.master_for("tidelog", connection_class=FailoverConnection, retry=retry)
else:
    connection = redis.Redis.from_url(scenario.URL)
queue = Queue(connection=connection)


def enqueue_job(name):
    queue.enqueue(scenario.run_job, name, job_id=name, retry=Retry(max=3))


if sys.argv[1] == "enqueue":
    scenario.enqueue_jobs(enqueue_job)
    if not scenario.SENTINELS:
        enqueue_job("flaky")
        scenario.record_event("scheduled")
        queue.enqueue_in(timedelta(seconds=scenario.DELAY_SECONDS), scenario.run_job, "delayed")
elif scenario.SENTINELS:
    # RQ waits a fixed minute before it retries a job whose BLMOVE reply was lost.
    IntermediateQueue.should_be_cleaned_up = lambda self, job_id: True
    worker = SimpleWorker([queue], connection=connection, worker_ttl=16, maintenance_interval=1)
    worker.work(logging_level="WARNING")
else:
    Worker([queue], connection=connection).work(with_scheduler=True, logging_level="WARNING")
