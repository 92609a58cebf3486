"""`python -m tests.bench.stalls [NAME...]`: how long one command makes another client wait.

Each `stalls_*.py` module in this directory lists its scenarios in `SCENARIOS`.
"""

import fnmatch
import importlib
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import click
import pytest
import redis

from tests.support.cluster import Cluster
from tests.support.redis import ORACLE, RedisServer

# Another client may wait this long, or this many times what Redis makes it wait.
ALLOWED_WAIT_SECONDS = 0.25
ALLOWED_REDIS_RATIO = 3

_PROBE_DB = 15
_PROBE_INTERVAL_SECONDS = 0.002
# The probe outlasts the command, to cover the checkpoint and the timers that it causes.
_SETTLE_SECONDS = 2
_TIMEOUT_SECONDS = 600
_PIPELINE_COMMANDS = 5000


@dataclass(frozen=True)
class Scenario:
    """`prepare(client)` fills an empty server, and `run(client)` is measured.

    `client` is a redis-py client of database 0. `runs_on_redis` is False for a scenario that uses
    commands that Redis lacks.
    """

    name: str
    prepare: Callable[[redis.Redis], object]
    run: Callable[[redis.Redis], object]
    runs_on_redis: bool = True


@dataclass(frozen=True)
class Measurement:
    run_seconds: float
    max_wait_seconds: float
    errors: list[str]


def send_commands(client, commands):
    """Send an iterable of argument tuples, in pipelines of bounded size."""
    commands = iter(commands)
    while batch := list(islice(commands, _PIPELINE_COMMANDS)):
        pipeline = client.pipeline(transaction=False)
        for args in batch:
            pipeline.execute_command(*args)
        pipeline.execute()


def load_scenarios():
    paths = sorted(Path(__file__).parent.glob("stalls_*.py"))
    modules = [importlib.import_module(f"tests.bench.{path.stem}") for path in paths]
    return [scenario for module in modules for scenario in module.SCENARIOS]


def run_probe(host, port, pipe):
    """Alternate a write and a read until `pipe` is readable. Send the longest wait and errors."""
    client = redis.Redis(host, port, db=_PROBE_DB, socket_timeout=_TIMEOUT_SECONDS)
    pipe.send(client.ping())
    max_wait_seconds, errors = 0.0, set()
    for index in count():
        if pipe.poll(_PROBE_INTERVAL_SECONDS):
            break
        start = time.perf_counter()
        try:
            client.execute_command("INCR" if index % 2 else "GET", "probe")
        except redis.RedisError as error:
            errors.add(f"probe: {error}")
        max_wait_seconds = max(max_wait_seconds, time.perf_counter() - start)
    pipe.send((max_wait_seconds, sorted(errors)))


def measure_run(scenario, client, host, port):
    # The probe has its own process, or parsing a large reply here would count as its wait.
    context = multiprocessing.get_context("spawn")
    pipe, probe_pipe = context.Pipe()
    probe = context.Process(target=run_probe, args=(host, port, probe_pipe), daemon=True)
    probe.start()
    probe_pipe.close()
    pipe.recv()
    errors = []
    start = time.perf_counter()
    try:
        scenario.run(client)
    except redis.RedisError as error:
        errors.append(f"command: {error}")
    run_seconds = time.perf_counter() - start
    time.sleep(_SETTLE_SECONDS)
    pipe.send(None)
    max_wait_seconds, probe_errors = pipe.recv()
    probe.join()
    return Measurement(run_seconds, max_wait_seconds, errors + probe_errors)


def measure_tidelog(scenario, directory):
    """Return the measurement on a three-node cluster's leader, and whether the term changed."""
    with Cluster(directory) as cluster:
        with cluster.get_leader().connect_redis(socket_timeout=_TIMEOUT_SECONDS) as client:
            scenario.prepare(client)
            time.sleep(_SETTLE_SECONDS)
            term = cluster.get_leader().get_raft_info()["raft_term"]
            address = client.connection_pool.connection_kwargs
            measurement = measure_run(scenario, client, address["host"], address["port"])
        return measurement, cluster.get_leader().get_raft_info()["raft_term"] != term


def measure_redis(scenario, directory):
    with (
        RedisServer(directory, ORACLE) as server,
        server.connect_redis(socket_timeout=_TIMEOUT_SECONDS) as client,
    ):
        scenario.prepare(client)
        return measure_run(scenario, client, server.host, server.port)


def report_scenario(scenario, directory):
    """Measure `scenario` and print its row. Return whether it meets the target."""
    tidelog, term_changed = measure_tidelog(scenario, directory / "tidelog")
    allowed_seconds, redis_wait, errors = ALLOWED_WAIT_SECONDS, "-", tidelog.errors
    if scenario.runs_on_redis:
        baseline = measure_redis(scenario, directory / "redis")
        allowed_seconds = max(allowed_seconds, ALLOWED_REDIS_RATIO * baseline.max_wait_seconds)
        redis_wait = f"{baseline.max_wait_seconds:.3f}"
        errors = errors + [f"Redis {error}" for error in baseline.errors]
    passed = tidelog.max_wait_seconds <= allowed_seconds and not term_changed and not errors
    print_row(
        scenario.name,
        f"{tidelog.run_seconds:.3f}",
        f"{tidelog.max_wait_seconds:.3f}",
        redis_wait,
        f"{allowed_seconds:.3f}",
        "changed" if term_changed else "same",
        "pass" if passed else "FAIL",
    )
    for error in errors:
        click.echo(f"    {error}")
    return passed


def print_row(name, *cells):
    click.echo(f"{name:<32}" + "".join(f"{cell:>12}" for cell in cells))


@click.command()
@click.argument("names", nargs=-1)
@click.option("--data", type=click.Path(exists=True, file_okay=False), help="The disk to use.")
def main(names, data):
    """Measure another client's longest wait during each scenario that NAMES (globs) select.

    Times are in seconds. Nodes run in the Python that $TIDELOG_TEST_PYTHON names, and Redis 8.8
    must be on PATH as redis-oracle. Exits with status 1 if a scenario misses its target.
    """
    scenarios = load_scenarios()
    all_names = [scenario.name for scenario in scenarios]
    selected_names = set()
    for pattern in names or ["*"]:
        if not (matches := fnmatch.filter(all_names, pattern)):
            raise click.BadParameter(f"{pattern!r} matches none of {', '.join(all_names)}")
        selected_names.update(matches)
    print_row("scenario", "run time", "wait", "Redis wait", "allowed", "Raft term", "result")
    results = []
    for scenario in scenarios:
        if scenario.name in selected_names:
            with tempfile.TemporaryDirectory(prefix="tidelog-stalls-", dir=data) as directory:
                try:
                    results.append(report_scenario(scenario, Path(directory)))
                except pytest.skip.Exception as error:
                    sys.exit(f"Error: {error}")
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
