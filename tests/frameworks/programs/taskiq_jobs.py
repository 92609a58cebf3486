"""taskiq on a list, with its retry middleware and its scheduler."""

import asyncio
from datetime import UTC, datetime, timedelta

import scenario
from taskiq import SimpleRetryMiddleware, TaskiqScheduler
from taskiq.api import run_receiver_task, run_scheduler_task
from taskiq_redis import ListQueueBroker, ListRedisScheduleSource

# A socket timeout would close the connection during BRPOP, which can lose a job.
broker = ListQueueBroker(scenario.URL, socket_timeout=None).with_middlewares(
    SimpleRetryMiddleware()
)
source = ListRedisScheduleSource(scenario.URL)


@broker.task(task_name="run", retry_on_error=True)
async def run_job(name):
    return scenario.run_job(name)


async def main():
    await broker.startup()
    for name in [*scenario.JOB_NAMES, "flaky"]:
        await run_job.kiq(name)
    scenario.record_event("scheduled")
    when = datetime.now(UTC) + timedelta(seconds=scenario.DELAY_SECONDS)
    await run_job.schedule_by_time(source, when, "delayed")
    scheduler = TaskiqScheduler(broker, [source])
    await asyncio.gather(
        run_receiver_task(broker), run_scheduler_task(scheduler, interval=timedelta(seconds=1))
    )


asyncio.run(main())
