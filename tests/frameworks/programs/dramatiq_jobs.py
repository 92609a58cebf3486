"""Dramatiq."""

import threading

import dramatiq
import scenario
from dramatiq.brokers.redis import RedisBroker

broker = RedisBroker(url=scenario.URL)
run_job = dramatiq.actor(scenario.run_job, broker=broker, min_backoff=100, max_backoff=200)
dramatiq.Worker(broker, worker_threads=2).start()

scenario.enqueue_jobs(run_job.send)
run_job.send("flaky")
scenario.record_event("scheduled")
run_job.send_with_options(args=["delayed"], delay=scenario.DELAY_SECONDS * 1000)
threading.Event().wait()
