"""streaQ, which uses FUNCTION and FCALL."""

import asyncio
from datetime import timedelta

import scenario
from streaq import StreaqRetry, Worker

worker = Worker(scenario.URL, handle_signals=False)


@worker.task
async def run_job(name: str) -> str:
    try:
        return scenario.run_job(name)
    except RuntimeError as error:
        raise StreaqRetry(delay=timedelta(seconds=0.1)) from error


async def enqueue_jobs():
    async with worker:
        for name in [*scenario.JOB_NAMES, "flaky"]:
            await run_job.enqueue(name)
        scenario.record_event("scheduled")
        await run_job.enqueue("delayed").start(delay=timedelta(seconds=scenario.DELAY_SECONDS))


asyncio.run(enqueue_jobs())
asyncio.run(worker.run_async())
