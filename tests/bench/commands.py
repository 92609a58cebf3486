"""Times each command beside Redis: `make bench ARGS="commands short"`.

Each row runs on random keys, unpipelined and 32 deep. The peer is Redis with two replicas and
`appendfsync always`, without WAIT.
"""

import random
import socket
import statistics
import threading
from contextlib import ExitStack, contextmanager, suppress

import click
import hiredis

from tests.bench import report, tool
from tests.bench.command_rows import FAMILIES, NON_EMPTY, SHORT_SET, parse_sequence
from tests.bench.resp import BenchError, encode_command
from tests.bench.runner import DATA_OPTION, alternate_order, start_temporary_systems

CONNECTION_COUNT = 24
DEPTHS = (1, 32)
MIN_RATIO = 0.5
# The seconds of a sample, the number of rounds, and the seconds at a fixed rate.
_WHOLE_TABLE_TIMING = (0.15, 2, 0)
_SELECTION_TIMING = (0.3, 3, 0.7)
_EMPTY_REPLIES = (None, b"", b"0", b"0-0", b"none")


def is_empty_reply(reply):
    """Return True if `reply` shows that the command found nothing, changed nothing or failed."""
    if isinstance(reply, list):
        has_error = any(isinstance(item, hiredis.ReplyError) for item in reply)
        return has_error or all(map(is_empty_reply, reply))
    return reply <= 0 if isinstance(reply, int) else reply in _EMPTY_REPLIES


@contextmanager
def open_family(system, family, key_count):
    """Replace the data of `system` with that of `family`, and hold its subscriptions open."""
    system.clear()
    fill = parse_sequence(family.fill)
    with system.connect() as connection:
        requests = [
            request
            for index in range(key_count if fill else 0)
            for request in tool.encode_sequence(fill, key_count, {b"__rand_1st__": index})
        ]
        connection.run_pipeline(requests)
        for command in parse_sequence(family.setup + ";" + family.subscriptions):
            connection.call(*command)
        system.wait_until_idle(interval=0.05)

        def discard_messages():
            with suppress(OSError):
                while connection.socket.recv(1 << 18):
                    pass

        connection.socket.settimeout(None)
        reader = threading.Thread(target=discard_messages)
        reader.start()
        try:
            yield
        finally:
            connection.socket.shutdown(socket.SHUT_RDWR)
            reader.join()


def build_load(system, row, key_count, depth=1):
    commands = parse_sequence(row.sequence)
    for command in parse_sequence(row.last_argument):
        with system.connect() as connection:
            commands[-1].append(connection.call(*command))
    before, reset = parse_sequence(row.before), parse_sequence(row.reset)
    return tool.Load(commands, CONNECTION_COUNT, depth, key_count, before=before, reset=reset)


def check_row(system, row, key_count, request_count=1):
    """Send `row` to random keys. Raise BenchError unless each reply shows that it did its work."""
    load = build_load(system, row, key_count)
    with system.connect() as connection:
        for _ in range(request_count):
            numbers = {b"__rand_3rd__": random.randrange(10**12)}
            requests = tool.encode_sequence(load.before + load.commands, key_count, numbers)
            reply = connection.run_pipeline(requests)[-1]
            if is_empty_reply(reply) if row.expected is NON_EMPTY else reply != row.expected:
                raise BenchError(f"{row.name} did no work on {system.name}: it replied {reply!r}")
            connection.run_pipeline([encode_command(*command) for command in load.reset])


def measure_row(systems, row, key_count, timing):
    """Return the row's ratio at each depth, and its cells in the table."""
    seconds, rounds, latency_seconds = timing
    ratios, rate_cells, cpu_cells, latency_cells = [], [], [], []
    for depth in DEPTHS:
        loads = {system: build_load(system, row, key_count, depth) for system in systems}
        samples = {system: [] for system in systems}
        for system in alternate_order(systems, rounds):
            samples[system].append(tool.measure_peak(system, loads[system], seconds))
        medians = [report.get_median_sample(samples[system]) for system in systems]
        if len(systems) > 1:
            ratios.append(report.get_median_ratio(*samples.values()))
        rate_cells.append(" / ".join(report.format_rate(median.rate) for median in medians))
        cpu_cells.append(" / ".join(f"{median.server_cpu_us:.1f}" for median in medians))
        if depth == 1 and latency_seconds:
            rate = min(median.rate for median in medians) / 2
            latencies = [tool.measure_latency(s, loads[s], latency_seconds, rate) for s in systems]
            latency_cells.append(report.format_rate(rate))
            latency_cells.append(" / ".join(f"{sample.p99_ms:.1f}" for sample in latencies))
    # Checked last, so that it also detects a row that has used up its keys.
    for system in systems:
        check_row(system, row, key_count)
    ratio_cells = [report.format_ratio(ratio, MIN_RATIO) for ratio in ratios] or ["", ""]
    return ratios, [f"`{row.name}`", *ratio_cells, *rate_cells, *cpu_cells, *latency_cells]


def select_rows(names):
    """Return the rows of each family that `names` select, or all rows."""
    names = {name.lower() for name in names}
    if "short" in names:
        names = names - {"short"} | {name.lower() for name in SHORT_SET}
    rows_by_family, unknown = {}, set(names)
    for family_name, family in FAMILIES.items():
        for row in family.rows:
            row_names = {f"{family_name}:*", row.name.lower()}
            if not names or names & row_names:
                rows_by_family.setdefault(family_name, []).append(row)
                unknown -= row_names
    if unknown:
        raise click.BadParameter(f"{min(unknown)!r} is no row; use --list", param_hint="NAMES")
    return rows_by_family


@click.command()
@click.argument("names", nargs=-1)
@click.option("--list", "is_listing", is_flag=True, help="Print the rows instead.")
@click.option("--keys", "key_count", type=click.IntRange(1000), default=100_000, show_default=True)
@click.option("--seconds", type=click.FloatRange(0.01), help="Per sample.")
@click.option("--rounds", type=click.IntRange(1))
@click.option("--latency-seconds", type=click.FloatRange(0), help="At a fixed rate; 0 skips it.")
@DATA_OPTION
def main(names, is_listing, key_count, seconds, rounds, latency_seconds, data):
    """Time the rows in NAMES, or all. `short` is a set of rows, and `hash:*` is a family.

    Selected rows get longer samples than the whole table does.
    """
    rows_by_family = select_rows(names)
    if is_listing:
        for family_name, rows in rows_by_family.items():
            for row in rows:
                click.echo(f"{family_name:<14}{row.name:<28}{row.sequence}")
        return
    defaults = _SELECTION_TIMING if names else _WHOLE_TABLE_TIMING
    options = zip((seconds, rounds, latency_seconds), defaults, strict=True)
    timing = [default if option is None else option for option, default in options]
    headers = ["Command", "Unpipelined", "32 deep", "Per second, unpipelined", "32 deep"]
    headers += ["CPU µs, unpipelined", "32 deep", *(["Fixed rate", "p99 ms"] if timing[2] else [])]
    all_ratios = []
    with start_temporary_systems(["tidelog", "redis-nowait"], data) as systems_by_name:
        systems = list(systems_by_name.values())
        report.print_header(headers)
        for family_name, rows in rows_by_family.items():
            family = FAMILIES[family_name]
            family_key_count = min(key_count, family.max_key_count)
            with ExitStack() as stack:
                for system in systems if any(row.is_in_redis for row in rows) else systems[:1]:
                    stack.enter_context(open_family(system, family, family_key_count))
                    system.wait_until_settled()
                for row in rows:
                    row_systems = systems if row.is_in_redis else systems[:1]
                    ratios, cells = measure_row(row_systems, row, family_key_count, timing)
                    all_ratios += [ratios] if ratios else []
                    report.print_row(cells)
    if all_ratios:
        medians = [f"{statistics.median(column):.2f}" for column in zip(*all_ratios, strict=True)]
        report.print_row(["Median", *medians, *[""] * (len(headers) - 3)])
        met_count = sum(min(ratios) >= MIN_RATIO for ratios in all_ratios)
        click.echo(f"\n{met_count} of {len(all_ratios)} rows reach {MIN_RATIO} in both columns.")
    click.echo(f"Pairs are Tidelog / Redis. {report.describe_conditions(timing[1], timing[0])}")
