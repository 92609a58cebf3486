"""FastStream on a list. It has no retries or delays there, so the application publishes again."""

import asyncio

import scenario
from faststream.redis import RedisBroker

broker = RedisBroker(scenario.URL, logger=None)


@broker.subscriber(list="jobs")
async def run_job(name: str):
    try:
        scenario.run_job(name)
    except RuntimeError:
        await broker.publish(name, list="jobs")


async def main():
    await broker.start()
    for name in [*scenario.JOB_NAMES, "flaky"]:
        await broker.publish(name, list="jobs")
    scenario.record_event("scheduled")
    await asyncio.sleep(scenario.DELAY_SECONDS)
    await broker.publish("delayed", list="jobs")
    await asyncio.Event().wait()


asyncio.run(main())
