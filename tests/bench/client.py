"""Compares the Python client with redis-py and hiredis: `make bench ARGS=client`.

They alternate, with the same work and batch size: Tidelog on three nodes, and Redis with two
replicas, `appendfsync always` and a WAIT in each pipeline of writes.
"""

import gc
import time
from itertools import cycle, islice

import click
import redis
from redis.utils import HIREDIS_AVAILABLE

import tidelog
from tests.bench import report
from tests.bench.load import Sample
from tests.bench.payloads import generate_payload
from tests.bench.resp import check_equal
from tests.bench.runner import DATA_OPTION, alternate_order, start_temporary_systems

# For each batch size, an entry count that takes redis-py a few seconds.
ENTRY_COUNTS = {1: 2000, 10: 15_000, 100: 50_000, 1000: 100_000}
OPERATIONS = {"append": "Append", "consume": "Consume and ack"}
MIN_RATIO = 2
PAYLOAD_SIZE = 100
_PAYLOADS = [generate_payload(PAYLOAD_SIZE) for _ in range(10_000)]


def generate_entries(count):
    return ({"data": payload} for payload in islice(cycle(_PAYLOADS), count))


def generate_batches(count, batch_size):
    entries = generate_entries(count)
    while batch := list(islice(entries, batch_size)):
        yield batch


class TidelogDriver:
    def __init__(self, system):
        self.client = tidelog.connect(system.leader.grpc_address)
        self.stream = self.client.stream("s")
        self.group = self.stream.group("g", create=True)

    def append(self, count, batch_size):
        """Like redis-py, it waits for each batch's reply before it sends the next."""
        if batch_size == 1:
            return len([self.stream.append(fields) for fields in generate_entries(count)])
        batches = generate_batches(count, batch_size)
        return sum(len(self.stream.append_many(batch, batch_size=batch_size)) for batch in batches)

    def consume(self, count, batch_size):
        processed_count = 0
        for message in self.group.consume("c", batch_size=batch_size, limit=count):
            processed_count += len(message["data"]) == PAYLOAD_SIZE
            message.ack()
        return processed_count

    def get_pending_count(self):
        return self.group.pending_summary().count


class RedisDriver:
    def __init__(self, system):
        self.client = redis.Redis(*system.address, socket_timeout=60)
        self.client.xgroup_create("s", "g", "0", mkstream=True)

    def append(self, count, batch_size):
        ids = []
        for batch_entries in generate_batches(count, batch_size):
            pipeline = self.client.pipeline(transaction=False)
            for fields in batch_entries:
                pipeline.xadd("s", fields)
            ids += pipeline.wait(1, 0).execute()[:-1]
        return len(ids)

    def consume(self, count, batch_size):
        """Like the Tidelog client, it sends a batch's acks together with the next read."""
        processed_count, ids = 0, []
        while True:
            pipeline = self.client.pipeline(transaction=False)
            if ids:
                pipeline.xack("s", "g", *ids)
            reply = (
                pipeline.xreadgroup("g", "c", {"s": ">"}, count=batch_size).wait(1, 0).execute()[-2]
            )
            if not reply:
                return processed_count
            ids = []
            for entry_id, fields in reply[0][1]:
                processed_count += len(fields[b"data"]) == PAYLOAD_SIZE
                ids.append(entry_id)

    def get_pending_count(self):
        return self.client.xpending("s", "g")["pending"]


DRIVERS = {"tidelog": TidelogDriver, "redis": RedisDriver}


def measure_operations(system, count, batch_size):
    """Return a sample of each operation."""
    system.clear()
    driver, samples = DRIVERS[system.name](system), {}
    with driver.client:
        for operation in OPERATIONS:
            gc.collect()
            system.wait_until_idle()
            client_cpu, server_cpu = time.process_time(), system.get_cpu_seconds()
            started_at = time.perf_counter()
            processed_count = getattr(driver, operation)(count, batch_size)
            rate = count / (time.perf_counter() - started_at)
            client_us = 1e6 * (time.process_time() - client_cpu) / count
            server_us = 1e6 * (system.get_cpu_seconds() - server_cpu) / count
            samples[operation] = Sample(rate, None, None, count, client_us, server_us)
            check_equal(f"the count of {operation} on {system.name}", processed_count, count)
        check_equal("the number left pending", driver.get_pending_count(), 0)
    system.wait_until_idle()
    return samples


def format_row(title, batch_size, samples_by_system):
    ratio = report.get_median_ratio(*samples_by_system)
    medians = list(map(report.get_median_sample, samples_by_system))
    return [
        *(title, f"{batch_size:,}"),
        *(report.format_ratio(ratio), report.format_target(ratio, MIN_RATIO)),
        *(report.format_rate(median.rate) for median in medians),
        " / ".join(f"{median.load_cpu_us:.1f}" for median in medians),
        " / ".join(f"{median.server_cpu_us:.1f}" for median in medians),
    ]


@click.command(context_settings={"show_default": True})
@click.argument("batch_sizes", nargs=-1, type=click.Choice(list(ENTRY_COUNTS)))
@click.option("--factor", type=click.FloatRange(0.01), default=1.0, help="Scales the entry counts.")
@click.option("--rounds", type=click.IntRange(1), default=3)
@DATA_OPTION
def main(batch_sizes, factor, rounds, data):
    """Compare the Python client with redis-py at each of BATCH_SIZES, or at all."""
    assert HIREDIS_AVAILABLE, "the comparison is with redis-py at its fastest"
    headers = ["Entries per second", "Batch", "Ratio", "Target", "Tidelog", "redis-py"]
    with start_temporary_systems(DRIVERS, data) as systems:
        report.print_header([*headers, "Client's CPU µs", "Servers' CPU µs"])
        for batch_size in batch_sizes or ENTRY_COUNTS:
            count = int(factor * ENTRY_COUNTS[batch_size])
            samples = {operation: {name: [] for name in systems} for operation in OPERATIONS}
            for name in alternate_order(systems, rounds):
                for operation, sample in measure_operations(
                    systems[name], count, batch_size
                ).items():
                    samples[operation][name].append(sample)
            for operation, title in OPERATIONS.items():
                report.print_row(format_row(title, batch_size, samples[operation].values()))
    click.echo(f"\n{report.describe_hardware()}. Medians of {rounds} rounds.")
