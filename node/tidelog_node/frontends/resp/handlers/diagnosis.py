"""MONITOR, SLOWLOG and LATENCY, which describe only this node."""

from itertools import accumulate
from statistics import fmean
from typing import Final

from tidelog_node.frontends.command_metrics import LATENCY_BOUNDS_SECONDS, LatencyHistogram
from tidelog_node.frontends.diagnosis.latency_events import COMMAND_EVENT, SYNC_EVENT
from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.frontends.resp.handlers.client import build_subcommand_error
from tidelog_node.frontends.resp.replies import VerbatimReply
from tidelog_node.protocol.arguments import parse_int_at_least
from tidelog_node.protocol.replies import OK, CommandError, Map, Reply

_DEFAULT_ENTRY_COUNT: Final = 10
_INVALID_COUNT_ERROR: Final = b"ERR count should be greater than or equal to -1"
_ADVICE_BY_EVENT: Final = {
    COMMAND_EVENT: (
        "SLOWLOG GET lists the commands. If they are cheap, they waited for a sync, an election "
        "or a long command, which may have come through another node."
    ),
    SYNC_EVENT: (
        "The disk was slow to sync the log. Look for other I/O on the disk of the data directory, "
        "or move the directory to a faster one."
    ),
}


def _execute_monitor(connection: Connection, args: list[bytes]) -> Reply:
    if connection.session.is_in_exec:
        raise CommandError(b"ERR MONITOR isn't allowed for DENY BLOCKING client")
    connection.context.monitor_feed.add_receiver(connection.id, connection.push_message)
    return OK


def _execute_slowlog_get(connection: Connection, args: list[bytes]) -> Reply:
    if len(args) > 3:
        raise build_subcommand_error(args)
    count = _DEFAULT_ENTRY_COUNT
    if len(args) == 3:
        count = parse_int_at_least(args[2], -1, _INVALID_COUNT_ERROR)
    entries = list(connection.context.slow_log.entries)
    return entries if count == -1 else entries[:count]


def _execute_slowlog_len(connection: Connection, args: list[bytes]) -> Reply:
    return len(connection.context.slow_log.entries)


def _execute_slowlog_reset(connection: Connection, args: list[bytes]) -> Reply:
    connection.context.slow_log.entries.clear()
    return OK


def _execute_latency_latest(connection: Connection, args: list[bytes]) -> Reply:
    rows: list[Reply] = []
    for name, event in connection.context.metrics.latency_events.by_name.items():
        row: list[Reply] = [name, *event.samples[-1], event.max_ms]
        rows.append(row)
    return rows


def _execute_latency_history(connection: Connection, args: list[bytes]) -> Reply:
    event = connection.context.metrics.latency_events.by_name.get(args[2])
    return [] if event is None else [list(sample) for sample in event.samples]


def _execute_latency_reset(connection: Connection, args: list[bytes]) -> Reply:
    events = connection.context.metrics.latency_events.by_name
    names = [name for name in events if len(args) == 2 or name in args[2:]]
    for name in names:
        del events[name]
    return len(names)


def _execute_latency_histogram(connection: Connection, args: list[bytes]) -> Reply:
    requested_names = set(map(bytes.lower, args[2:]))
    items: list[Reply] = []
    for command_name, histogram in sorted(connection.context.metrics.histograms.items()):
        name = command_name.encode()
        if not requested_names or requested_names & {name, name.partition(b"|")[0]}:
            buckets = _describe_buckets(histogram)
            items += [name, Map([b"calls", histogram.count, b"histogram_usec", buckets])]
    return Map(items)


def _describe_buckets(histogram: LatencyHistogram) -> Map:
    """Map the bound of each bucket that is not empty, in microseconds, to its cumulative count."""
    items: list[Reply] = []
    counts = histogram.list_bucket_counts()[:-1]
    for bound, count, total in zip(LATENCY_BOUNDS_SECONDS, counts, accumulate(counts), strict=True):
        if count:
            items += [round(bound * 1e6), total]
    return Map(items)


def _execute_latency_doctor(connection: Connection, args: list[bytes]) -> Reply:
    events = connection.context.metrics.latency_events
    paragraphs = [
        f"{name.decode()}: {len(event.samples)} latency spikes "
        f"(average {fmean(duration_ms for _, duration_ms in event.samples):.0f} ms, "
        f"worst {event.max_ms} ms).\n{_ADVICE_BY_EVENT[name]}\n"
        for name, event in events.by_name.items()
    ]
    no_spikes = f"No command or sync has taken {events.threshold_seconds * 1000:g} ms or more.\n"
    return VerbatimReply(("\n".join(paragraphs) or no_spikes).encode())


HANDLERS: Final = {
    "monitor": Handler(_execute_monitor, needs_current_acl=True),
    "slowlog|get": Handler(_execute_slowlog_get),
    "slowlog|len": Handler(_execute_slowlog_len),
    "slowlog|reset": Handler(_execute_slowlog_reset),
    "latency|latest": Handler(_execute_latency_latest),
    "latency|history": Handler(_execute_latency_history),
    "latency|reset": Handler(_execute_latency_reset),
    "latency|histogram": Handler(_execute_latency_histogram),
    "latency|doctor": Handler(_execute_latency_doctor),
}
