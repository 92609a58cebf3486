"""arq."""

import asyncio

import scenario
from arq import Retry, Worker, create_pool
from arq.connections import RedisSettings


async def run_job(context, name):
    try:
        return scenario.run_job(name)
    except RuntimeError as error:
        raise Retry(defer=0.1) from error


async def main():
    pool = await create_pool(RedisSettings.from_dsn(scenario.URL))
    for name in [*scenario.JOB_NAMES, "flaky"]:
        await pool.enqueue_job("run_job", name)
    scenario.record_event("scheduled")
    await pool.enqueue_job("run_job", "delayed", _defer_by=scenario.DELAY_SECONDS)
    await Worker([run_job], redis_pool=pool, poll_delay=0.1).async_run()


asyncio.run(main())
