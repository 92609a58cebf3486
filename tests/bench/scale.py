"""Memory, disk, restarts and stalls on a cluster with much data: `make bench ARGS=scale`."""

import json
import sys

import click

from tests.bench import report, scale_queues, scale_streams
from tests.bench.runner import DATA_OPTION, create_data_directory
from tests.bench.scale_harness import ScaleCheck
from tests.bench.servers import SystemSetup, start_systems

CHECKS = {
    check.__name__.removeprefix("check_"): check
    for check in (
        scale_streams.check_entries,
        scale_streams.check_streams,
        scale_streams.check_disk,
        scale_streams.check_blocked,
        scale_streams.check_stalls,
        scale_streams.check_scattered,
        scale_queues.check_timers,
        scale_queues.check_acked,
        scale_queues.check_locked_key,
        scale_queues.check_distinct_keys,
        scale_queues.check_idempotency,
        scale_streams.check_failover,
    )
}


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(CHECKS)))
@click.option("--factor", type=click.FloatRange(0.0001, 10), default=1.0, help="Scales all sizes.")
@click.option("--nodes", "node_count", type=click.IntRange(1, 7), default=3)
@DATA_OPTION
@click.option("--json", "json_file", type=click.File("w", lazy=False), help="Write the results.")
def main(names, factor, node_count, data, json_file):
    """Run the named checks, or all, each on a fresh cluster. Exits with 1 if a goal is missed."""
    results, setup = [], SystemSetup(tidelog_node_count=node_count)
    for name in names or CHECKS:
        with (
            create_data_directory(data) as directory,
            start_systems(directory / name, ["tidelog"], setup) as systems,
        ):
            CHECKS[name](ScaleCheck(systems["tidelog"], directory, factor, results))
    report.print_table(
        ["Check", "Measured", "Goal"],
        [
            (
                result["what"],
                f"{result['value']:,.1f} {result['unit']}",
                result["goal"] + ("" if result["met"] else " (missed)"),
            )
            for result in results
        ],
    )
    if json_file:
        json.dump(
            {"hardware": report.describe_hardware(), "findings": results}, json_file, indent=2
        )
    sys.exit(0 if all(result["met"] for result in results) else 1)
