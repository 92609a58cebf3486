"""`python -m tests.bench`: compares Tidelog with Redis, Kvrocks and NATS on the same cores."""

import fnmatch
import gc
import importlib
import json
import sys
from collections import defaultdict

import click

from tests.bench import features, headline, report
from tests.bench.runner import DATA_OPTION, alternate_order, create_data_directory
from tests.bench.servers import TITLES, start_systems

BENCHMARK_SETS = {"headline": headline.BENCHMARKS, "features": features.BENCHMARKS}
BENCHMARKS = [benchmark for benchmarks in BENCHMARK_SETS.values() for benchmark in benchmarks]
# The modules that a first argument selects.
SUBCOMMANDS = ("commands", "jobs", "client", "scale", "stalls", "ordering", "shards")


def _parse_benchmarks(context, parameter, text):
    selected = []
    for pattern in text.split(","):
        matches = BENCHMARK_SETS.get(pattern) or [
            benchmark for benchmark in BENCHMARKS if fnmatch.fnmatchcase(benchmark.name, pattern)
        ]
        if not matches:
            names = ", ".join([*BENCHMARK_SETS, *(benchmark.name for benchmark in BENCHMARKS)])
            raise click.BadParameter(f"{pattern!r} matches none of {names}")
        selected += [benchmark for benchmark in matches if benchmark not in selected]
    return selected


def _parse_systems(context, parameter, text):
    if unknown := set(text.split(",")) - set(TITLES):
        raise click.BadParameter(f"{min(unknown)!r} is none of {', '.join(TITLES)}")
    return text.split(",")


def measure_sample(benchmark, system, seconds, **options):
    workload = benchmark.nats_workload if system.name == "nats" else benchmark.workload
    gc.disable()  # A collection in the load generator would count as a server's latency.
    try:
        sample = workload(system, seconds, **options)
    finally:
        gc.enable()
    click.echo(f"{benchmark.name:<22}{system.name:<13}{report.format_sample(sample)}", err=True)
    system.clear()
    system.wait_until_idle()
    return sample


def measure_benchmark(benchmark, systems, seconds, rounds):
    compared = [name for name in ("tidelog", *benchmark.targets) if name in systems]
    references = [name for name in benchmark.systems if name in systems.keys() - compared]
    samples = defaultdict(list)
    for name in alternate_order(compared, rounds) + references:
        samples[name].append(measure_sample(benchmark, systems[name], seconds))
    fixed_rate, fixed_rate_samples = None, {}
    if benchmark.has_fixed_rate and compared:
        fixed_rate = min(report.get_median_sample(samples[name]).rate for name in compared) / 2
        for name in compared:
            sample = measure_sample(benchmark, systems[name], seconds, rate=fixed_rate)
            fixed_rate_samples[name] = sample
    return report.summarize_samples(benchmark, samples, fixed_rate, fixed_rate_samples)


def run_benchmarks(benchmarks, names, seconds, rounds, directory):
    results = []
    for index, setup in enumerate(dict.fromkeys(benchmark.setup for benchmark in benchmarks)):
        same_setup = [benchmark for benchmark in benchmarks if benchmark.setup == setup]
        system_names = [
            name for name in names if any(name in benchmark.systems for benchmark in same_setup)
        ]
        with start_systems(directory / str(index), system_names, setup) as systems:
            results += [
                measure_benchmark(benchmark, systems, seconds, rounds) for benchmark in same_setup
            ]
    return results


@click.command(context_settings={"show_default": True})
@click.option(
    "--rows",
    "benchmarks",
    default="headline",
    callback=_parse_benchmarks,
    help=f"Comma-separated benchmark names or globs, or the sets {' and '.join(BENCHMARK_SETS)}.",
)
@click.option("--systems", "names", default=",".join(TITLES), callback=_parse_systems)
@click.option("--seconds", type=click.FloatRange(0.01, 600), default=2.0, help="Per sample.")
@click.option("--rounds", type=click.IntRange(1, 100), default=3)
@DATA_OPTION
@click.option("--json", "json_file", type=click.File("w", lazy=False), help="Write the results.")
@click.option("--plot", type=click.Path(dir_okay=False), help="Draw the ratios, as PNG or SVG.")
def main(benchmarks, names, seconds, rounds, data, json_file, plot):
    """Measure Tidelog against a Redis that keeps three synced copies.

    Nodes run in the Python that $TIDELOG_TEST_PYTHON names. valkey-benchmark, redis-server,
    kvrocks and nats-server must be on PATH. A first argument of `commands`, `jobs`, `client`,
    `scale`, `stalls`, `ordering` or `shards` runs that benchmark instead.
    """
    with create_data_directory(data) as directory:
        results = run_benchmarks(benchmarks, names, seconds, rounds, directory)
    report.print_results(results)
    click.echo(report.describe_conditions(rounds, seconds))
    if json_file:
        conditions = {"hardware": report.describe_hardware(), "seconds": seconds, "rounds": rounds}
        json.dump(conditions | {"rows": results}, json_file, indent=2)
    if plot:
        report.plot_ratios(results, plot)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in SUBCOMMANDS:
        importlib.import_module(f"tests.bench.{sys.argv[1]}").main(sys.argv[2:])
    main()
