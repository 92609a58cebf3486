"""pydocket."""

import asyncio
from datetime import UTC, datetime, timedelta

import scenario
from docket import Docket, Retry, Worker

RETRY = Retry(attempts=2, delay=timedelta(seconds=0.1))


async def run_job(name: str, retry: Retry = RETRY) -> str:
    return scenario.run_job(name)


async def main():
    async with Docket(url=scenario.URL) as docket:
        for name in [*scenario.JOB_NAMES, "flaky"]:
            await docket.add(run_job)(name)
        scenario.record_event("scheduled")
        when = datetime.now(UTC) + timedelta(seconds=scenario.DELAY_SECONDS)
        await docket.add(run_job, when=when)("delayed")
        async with Worker(docket) as worker:
            await worker.run_forever()


asyncio.run(main())
