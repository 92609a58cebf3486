"""Converts samples to a table, JSON and a plot."""

import dataclasses
import math
import os
import platform
from statistics import median

import psutil

from tests.bench.load import Sample
from tests.bench.servers import TITLES

_MET_COLOR, _MISSED_COLOR, _TEXT_COLOR = "#0f766e", "#c2410c", "#334155"


def describe_hardware():
    memory_gib = psutil.virtual_memory().total / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, {memory_gib:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}"
    )


def summarize_samples(benchmark, samples, fixed_rate, fixed_rate_samples):
    """Return each system's medians, and Tidelog's ratio to each system that alternated with it."""
    return {
        "name": benchmark.name,
        "title": benchmark.title,
        "by_latency": benchmark.by_latency,
        "targets": benchmark.targets,
        "ratios": {
            name: get_median_ratio(samples["tidelog"], samples[name], benchmark.by_latency)
            for name in benchmark.targets
            if {"tidelog", name} <= samples.keys()
        },
        "systems": {name: dataclasses.asdict(get_median_sample(samples[name])) for name in samples},
        "fixed_rate": fixed_rate,
        "at_fixed_rate": {
            name: dataclasses.asdict(sample) for name, sample in fixed_rate_samples.items()
        },
    }


def format_sample(sample):
    latencies = f"p50 {sample.p50_ms:.2f} ms  p99 {sample.p99_ms:.2f} ms" if sample.p50_ms else ""
    return (
        f"{sample.rate:>11,.0f}/s  CPU per entry: servers {sample.server_cpu_us:.2f} µs, "
        f"load {sample.load_cpu_us:.2f} µs  {latencies}"
    )


def get_median_sample(samples):
    """Return the median of each field. A field that was not measured stays None."""
    columns = zip(*map(dataclasses.astuple, samples), strict=True)
    return Sample(*(None if None in column else median(column) for column in columns))


def get_median_ratio(samples, peer_samples, by_latency=False):
    """Return the median ratio of samples from the same round. Above 1, the peer is slower."""
    return median(
        peer_sample.p50_ms / sample.p50_ms if by_latency else sample.rate / peer_sample.rate
        for sample, peer_sample in zip(samples, peer_samples, strict=True)
    )


def format_rate(rate):
    """Format `rate` with three significant digits."""
    return f"{float(f'{rate:.3g}'):,.0f}"


def format_ratio(ratio, min_ratio=0):
    """Format `ratio`, rounded down so that a miss never shows as the target itself."""
    text = f"{math.floor(100 * ratio) / 100:.2f}"
    return text if ratio >= min_ratio else f"{text} (missed)"


def format_target(ratio, min_ratio):
    if min_ratio is None:
        return ""
    return f"{min_ratio:.3g}, {'met' if ratio >= min_ratio else '**missed**'}"


def describe_conditions(rounds, seconds):
    return f"{describe_hardware()}. Medians of {rounds} x {seconds} s."


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(headers):
    """Start a Markdown table, with every column but the first aligned right."""
    print_row(headers)
    print("|---|" + "--:|" * (len(headers) - 1))


def print_table(headers, rows):
    print_header(headers)
    for row in rows:
        print_row(row)
    print()


def _print_columns(first_header, results, columns):
    """Print the `columns`, pairs of a header and a function of a result, that have any value."""

    def format_cell(format_value, result):
        try:
            return format_value(result)
        except KeyError:  # That system did not run this benchmark.
            return ""

    cells = [[format_cell(function, result) for result in results] for _, function in columns]
    headers = [header for (header, _), column in zip(columns, cells, strict=True) if any(column)]
    if headers:
        titles = [result["title"] for result in results]
        print_table([first_header, *headers], zip(titles, *filter(any, cells), strict=True))


def _build_ratio_columns(name):
    return [
        (f"Against {TITLES[name]}", lambda result: format_ratio(result["ratios"][name])),
        ("Target", lambda result: format_target(result["ratios"][name], result["targets"][name])),
    ]


def _build_system_columns(names, format_value, section="systems"):
    return [
        (TITLES[name], lambda result, name=name: format_value(result[section][name]))
        for name in names
    ]


def _format_sample_rate(sample):
    return format_rate(sample["rate"])


def _format_latencies(sample):
    return f"{sample['p50_ms']:.2f} / {sample['p99_ms']:.2f}"


def _format_cpu(sample):
    return f"{sample['server_cpu_us']:.1f} + {sample['load_cpu_us']:.1f}"


def print_results(results):
    by_rate = [result for result in results if not result["by_latency"]]
    by_latency = [result for result in results if result["by_latency"]]
    ratios = [*_build_ratio_columns("redis"), *_build_ratio_columns("redis-nowait")]
    fixed_rate = ("Per second", lambda result: format_rate(result["fixed_rate"]))
    latencies = _build_system_columns(TITLES, _format_latencies, "at_fixed_rate")
    _print_columns("Workload", by_rate, ratios)
    _print_columns(
        "Entries per second", by_rate, _build_system_columns(TITLES, _format_sample_rate)
    )
    _print_columns(
        "CPU µs per entry, servers + load", by_rate, _build_system_columns(TITLES, _format_cpu)
    )
    _print_columns(
        "p50 / p99 ms at a fixed rate",
        [result for result in results if result["fixed_rate"]],
        [fixed_rate, *latencies],
    )
    _print_columns(
        "p50 / p99 ms", by_latency, [*ratios, *_build_system_columns(TITLES, _format_latencies)]
    )


def plot_ratios(results, path):
    from matplotlib.figure import Figure

    results = [result for result in reversed(results) if "redis" in result["ratios"]]
    ratios = [result["ratios"]["redis"] for result in results]
    figure = Figure(figsize=(9, 1 + 0.36 * len(results)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [result["title"].replace("`", "") for result in results],
        ratios,
        color=[_MET_COLOR if ratio >= 1 else _MISSED_COLOR for ratio in ratios],
        height=0.62,
    )
    label_background = {"color": "white", "pad": 1}
    axes.bar_label(bars, fmt="%.1fx", padding=4, color=_TEXT_COLOR, bbox=label_background)
    axes.axvline(1, color=_TEXT_COLOR, linewidth=1, linestyle=":")
    axes.set_xlabel("Tidelog's speed, where Redis with three synced copies and WAIT is 1")
    axes.set_title(describe_hardware(), loc="right", fontsize="small", color=_TEXT_COLOR)
    axes.margins(x=0.08, y=0.02)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=110)
