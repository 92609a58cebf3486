"""huey, with priorities, which use sorted sets."""

import scenario
from huey import PriorityRedisHuey

huey = PriorityRedisHuey("jobs", url=scenario.URL)
run_job = huey.task(retries=1)(scenario.run_job)

scenario.enqueue_jobs(run_job)
run_job("flaky")
scenario.record_event("scheduled")
run_job.schedule(("delayed",), delay=scenario.DELAY_SECONDS)
huey.create_consumer(workers=2).run()
