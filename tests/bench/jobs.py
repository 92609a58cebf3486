"""Compares job frameworks' workers on Tidelog and on Redis: `make bench ARGS=jobs`.

One worker, from tests/frameworks, works through a backlog of jobs that do almost nothing. The peer
is Redis with two replicas and `appendfsync always`. No framework sends WAIT.
"""

import io
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import click

from tests.bench import report
from tests.bench.load import Sample
from tests.bench.runner import DATA_OPTION, alternate_order, start_temporary_systems
from tests.frameworks.runner import FrameworkRun

# The title of each framework, and a job count that takes its worker a few seconds.
FRAMEWORKS = {"celery": ("Celery", 2000), "rq": ("RQ", 300), "bullmq": ("BullMQ", 4000)}
MIN_RATIO = 1
_WARM_UP_FRACTION = 0.1
_TIMEOUT_SECONDS = 600


class BacklogRun(FrameworkRun):
    """Starts only the producer on entry, so that the worker never waits for a job."""

    def __enter__(self):
        self._worker_command = self._commands.pop(0)
        return super().__enter__()

    def start_worker(self):
        self._commands = [self._worker_command]
        super().__enter__()

    def wait_for_events(self, names, timeout=_TIMEOUT_SECONDS):
        """Print the processes' log only after a failure, because stdout is the table."""
        try:
            with redirect_stdout(io.StringIO()) as log:
                return super().wait_for_events(names, timeout)
        except AssertionError:
            click.echo(log.getvalue(), err=True)
            raise


def measure_worker(system, framework, job_count):
    system.clear()
    url = "redis://{}:{}".format(*system.address)
    with (
        tempfile.TemporaryDirectory() as directory,
        BacklogRun(framework, Path(directory), job_count, url) as run,
    ):
        run.wait_for_events([f"enqueued-{run.job_names[-1]}"])
        system.wait_until_idle()
        run.start_worker()
        run.wait_for_events(run.job_names[:1])
        initial_cpu_seconds, started_at = system.get_cpu_seconds(), time.time()
        events = run.wait_for_events(run.job_names)
        cpu_seconds = system.get_cpu_seconds() - initial_cpu_seconds
    times = sorted(events[name][0] for name in run.job_names)
    cpu_us = 1e6 * cpu_seconds / max(1, sum(job_time > started_at for job_time in times))
    times = times[int(_WARM_UP_FRACTION * job_count) :]
    rate = (len(times) - 1) / (times[-1] - times[0])
    return Sample(rate, None, None, job_count, load_cpu_us=None, server_cpu_us=cpu_us)


@click.command(context_settings={"show_default": True})
@click.argument("frameworks", nargs=-1, type=click.Choice(list(FRAMEWORKS)))
@click.option("--factor", type=click.FloatRange(0.01), default=1.0, help="Scales the job counts.")
@click.option("--rounds", type=click.IntRange(1), default=3)
@DATA_OPTION
def main(frameworks, factor, rounds, data):
    """Measure the jobs per second of one worker of each of FRAMEWORKS, or of all."""
    headers = ["Jobs per second", "Ratio", "Target", "Tidelog", "Redis", "Servers' CPU µs per job"]
    with start_temporary_systems(["tidelog", "redis-nowait"], data) as systems:
        report.print_header(headers)
        for framework in frameworks or FRAMEWORKS:
            title, job_count = FRAMEWORKS[framework]
            samples = {system: [] for system in systems.values()}
            for system in alternate_order(samples, rounds):
                samples[system].append(measure_worker(system, framework, int(factor * job_count)))
            ratio = report.get_median_ratio(*samples.values())
            medians = list(map(report.get_median_sample, samples.values()))
            report.print_row(
                [title, report.format_ratio(ratio), report.format_target(ratio, MIN_RATIO)]
                + [report.format_rate(median.rate) for median in medians]
                + [" / ".join(f"{median.server_cpu_us:,.0f}" for median in medians)]
            )
    click.echo(f"\n{report.describe_hardware()}. Medians of {rounds} rounds.")
