"""SAQ."""

import asyncio
import time

import scenario
from saq import Queue, Worker


async def run_job(context, *, name):
    return scenario.run_job(name)


async def main():
    queue = Queue.from_url(scenario.URL)
    await queue.connect()
    # A sweep retries a job that a worker has just dequeued. Only one runs in a minute.
    await queue.sweep()
    for name in [*scenario.JOB_NAMES, "flaky"]:
        await queue.enqueue("run_job", name=name, retries=2)
    scenario.record_event("scheduled")
    await queue.enqueue("run_job", name="delayed", scheduled=time.time() + scenario.DELAY_SECONDS)
    await Worker(queue, functions=[run_job]).start()


asyncio.run(main())
