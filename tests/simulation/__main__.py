"""Run the simulation: `python -m tests.simulation --help`."""

import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import click
from rich.console import Console
from rich.progress import track

from tests.simulation.mutations import MUTATIONS, run_until_failure
from tests.simulation.node_schedule import NodeSchedule
from tests.simulation.raft_schedule import RaftSchedule
from tests.simulation.shards.schedule import ShardSchedule

SCHEDULE_TYPES = {"nodes": NodeSchedule, "core": RaftSchedule, "shards": ShardSchedule}


def add_schedule_options(command):
    for name, description in (
        ("shards", "Several shards that move slots."),
        ("core", "The Raft core alone."),
        ("nodes", "The whole nodes of one cluster. This is the default."),
    ):
        default = {"default": True} if name == "nodes" else {}
        option = click.option(f"--{name}", "kind", flag_value=name, help=description, **default)
        command = option(command)
    return command


def run_seed(seed, kind):
    try:
        SCHEDULE_TYPES[kind](seed).run()
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} in {frame.name}: {str(error) or frame.line}"
    return None


@click.group()
def main():
    """Seeded simulation of Tidelog under faults."""


@main.command()
@add_schedule_options
@click.option("--seeds", default=1000, show_default=True, help="Number of seeds to run.")
@click.option("--first", default=0, show_default=True, help="The first seed.")
@click.option("--jobs", default=os.cpu_count(), show_default=True, help="Processes to use.")
def run(kind, seeds, first, jobs):
    """Run seeds until one fails."""
    start_time, seed_range = time.monotonic(), range(first, first + seeds)
    console = Console(stderr=True)
    # Python 3.14's default start method cannot import a function of a package's `__main__`.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        failures = pool.map(
            partial(run_seed, kind=kind), seed_range, chunksize=1 if kind == "shards" else 5
        )
        results = track(failures, "Seeds", seeds, console=console, disable=not console.is_terminal)
        for seed, failure in zip(seed_range, results, strict=True):
            if failure:
                pool.shutdown(cancel_futures=True)
                click.echo(f"Seed {seed} fails. {failure}")
                click.echo(f"Replay: python -m tests.simulation replay --{kind} {seed}")
                sys.exit(1)
    click.echo(f"{seeds} seeds passed in {time.monotonic() - start_time:.0f} s.")


@main.command()
@add_schedule_options
@click.argument("seed", type=int)
def replay(kind, seed):
    """Run one seed, and print its trace."""
    if kind == "core":
        click.echo(f"{len(RaftSchedule(seed).run().committed)} entries were committed.")
        return
    schedule = SCHEDULE_TYPES[kind](seed)
    try:
        schedule.run()
    finally:
        click.echo("\n".join(schedule.simulator.trace_lines))


@main.command("plant")
@click.option("--seeds", default=2000, show_default=True, help="Maximum seeds per mutation.")
@click.argument("names", nargs=-1, type=click.Choice([mutation.name for mutation in MUTATIONS]))
def run_mutations(seeds, names):
    """Apply each mutation to a copy of the source, and check that a seed detects it."""
    missed_count = 0
    for mutation in MUTATIONS:
        if not names or mutation.name in names:
            failure = run_until_failure(mutation, seeds)
            missed_count += failure is None
            click.echo(f"{mutation.name:28} {(failure or 'MISSED')[:130]}")
    sys.exit(1 if missed_count else 0)


if __name__ == "__main__":
    main(prog_name="python -m tests.simulation")
