"""BullMQ's Python library, which runs the same Lua scripts as its Node.js one."""

import asyncio
import sys

import scenario
from bullmq import Queue, Worker
from redis.asyncio import Sentinel
from redis.asyncio.retry import Retry
from redis.backoff import ConstantBackoff

from tidelog.frameworks.sentinel import AsyncFailoverConnection


def connect():
    if not scenario.SENTINELS:
        return scenario.URL
    return Sentinel(scenario.SENTINELS).master_for(
        "tidelog",
        connection_class=AsyncFailoverConnection,
        retry=Retry(ConstantBackoff(0.5), 20),
        decode_responses=True,
    )


async def process_job(job, token):
    return scenario.run_job(job.name)


async def run_worker():
    options = {"concurrency": 4, "lockDuration": 3000, "stalledInterval": 1000, "autorun": False}
    await Worker("jobs", process_job, {"connection": connect(), **options}).run()


if sys.argv[1] == "work":
    asyncio.run(run_worker())
else:
    with asyncio.Runner() as runner:
        queue = Queue("jobs", {"connection": connect()})
        scenario.enqueue_jobs(lambda name: runner.run(queue.add(name, {}, {"jobId": name})))
        if not scenario.SENTINELS:
            runner.run(queue.add("flaky", {}, {"attempts": 2, "backoff": 100}))
            scenario.record_event("scheduled")
            runner.run(queue.add("delayed", {}, {"delay": scenario.DELAY_SECONDS * 1000}))
