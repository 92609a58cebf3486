"""Compares three shards with one, at equal CPU quotas per node: `make bench ARGS=shards`."""

import itertools
import secrets
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import click
import psutil

from tests.bench import report, tool
from tests.bench.containers import NodeContainers
from tests.bench.resp import BenchError
from tests.bench.runner import DATA_OPTION, alternate_order, create_data_directory
from tests.bench.system import SystemUnderTest
from tests.bench.workloads import build_xadd, create_queue_workload, get_entries_added
from tests.support.cluster import HOST
from tests.support.sharded_cluster import ShardedCluster

SHARD_COUNTS = (1, 3)
MIN_RATIO = 2.7
_WARM_UP_SECONDS = 1.0


class ShardSystem(SystemUnderTest):
    """One shard, and a key that it serves."""

    def __init__(self, cluster, containers):
        self._cluster = cluster
        self._pids = {node: containers.get_pid(node) for node in cluster.nodes}
        self.find_leader()
        self.key = next(filter(self._is_served, (f"s{index}" for index in itertools.count())))
        self.queue_workload = create_queue_workload(8, 100, self.key)

    def find_leader(self):
        leader = self._cluster.get_leader()
        self.address = (HOST, leader.resp_port)
        self.leader_process = psutil.Process(self._pids[leader])

    def get_pids(self):
        return list(self._pids.values())

    def _is_served(self, key):
        with self.connect() as connection:
            try:
                connection.call("EXISTS", key)
            except BenchError as error:
                if "MOVED" not in str(error):
                    raise
                return False
        return True


def measure_appends(connection_count, depth, shard, seconds):
    """Run valkey-benchmark, and return the rate at which the stream grows."""
    load = tool.Load([build_xadd(shard.key) for _ in range(depth)], connection_count)
    command, _ = tool.build_command_line(shard, load, load.commands, 10**7)

    def read_counter():
        return get_entries_added(connection, shard.key), time.perf_counter()

    with shard.connect() as connection:
        connection.call("XGROUP", "CREATE", shard.key, "g", 0, "MKSTREAM")
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                time.sleep(_WARM_UP_SECONDS)
                start_count, start_time = read_counter()
                time.sleep(seconds)
                stop_count, stop_time = read_counter()
                if process.poll() is not None:  # It exits at the first error reply.
                    raise BenchError(f"valkey-benchmark failed: {process.stderr.read()}")
            finally:
                process.kill()
    return (stop_count - start_count) / (stop_time - start_time)


def measure_queue(shard, seconds):
    """valkey-benchmark cannot send this, because each XACK names the IDs of the previous reply."""
    return shard.queue_workload(shard, seconds).rate


WORKLOADS = {
    "`XADD`, 8 connections, 128 deep": partial(measure_appends, 8, 128),
    "`XADD`, 50 connections, no pipeline": partial(measure_appends, 50, 1),
    "add, group read and ack; 8 connections, 100 at a time": measure_queue,
}


def measure_cluster(workload, shards, seconds):
    """Run `workload` on all `shards` at once. Return their total rate, and a leader's mean cores.

    If the leaders used much less than their quota, the machine limited the rate instead.
    """

    def read_leader_cpu_seconds():
        return sum(sum(shard.leader_process.cpu_times()[:2]) for shard in shards) / len(shards)

    with ThreadPoolExecutor(len(shards)) as pool:
        start_cpu_seconds, start_time = read_leader_cpu_seconds(), time.perf_counter()
        rate = sum(pool.map(lambda shard: workload(shard, seconds), shards))
        cpu_seconds = read_leader_cpu_seconds() - start_cpu_seconds
        leader_cpu_count = cpu_seconds / (time.perf_counter() - start_time)
        list(pool.map(reset_shard, shards))
    return rate, leader_cpu_count


def reset_shard(shard):
    shard.wait_until_idle(timeout=3)
    shard.find_leader()
    shard.clear()


def start_shards(stack, containers, path, shard_count):
    env = {"TIDELOG_PEER_SECRET": secrets.token_hex(24)}
    cluster = ShardedCluster(path, shard_count, env=env, prepare_node=containers.add_node)
    stack.enter_context(cluster)
    return [ShardSystem(shard, containers) for shard in cluster.shards.values()]


def run_benchmark(directory, cpu_count, seconds, rounds):
    """Return the rows of the result table."""
    rows = []
    with ExitStack() as stack:
        containers = stack.enter_context(NodeContainers(directory))
        clusters = {
            count: start_shards(stack, containers, directory / str(count), count)
            for count in SHARD_COUNTS
        }
        containers.set_cpu_quota(cpu_count)
        for title, workload in WORKLOADS.items():
            rates = {count: [] for count in SHARD_COUNTS}
            for count in alternate_order(SHARD_COUNTS, rounds):
                rate, leader_cpu_count = measure_cluster(workload, clusters[count], seconds)
                rates[count].append(rate)
                usage = f"leaders at {leader_cpu_count / cpu_count:.0%} of their quota"
                click.echo(f"{title}; shards: {count}; {rate:,.0f}/s; {usage}", err=True)
            ratio = statistics.median(many / one for one, many in zip(*rates.values(), strict=True))
            missed = " (missed)" if ratio < MIN_RATIO else ""
            medians = [f"{statistics.median(samples):,.0f}" for samples in rates.values()]
            rows.append([title, f"{ratio:.2f}x", f"{MIN_RATIO}x{missed}", *medians])
    return rows


@click.command(context_settings={"show_default": True})
@click.option("--cpus", type=click.FloatRange(0.01), default=0.15, help="Each node's quota.")
@click.option("--seconds", type=click.FloatRange(0.1, 600), default=6.0, help="Per sample.")
@click.option("--rounds", type=click.IntRange(1, 100), default=3)
@DATA_OPTION
def main(cpus, seconds, rounds, data):
    """Compare three shards with one. It needs Docker and valkey-benchmark."""
    with create_data_directory(data) as directory:
        rows = run_benchmark(directory, cpus, seconds, rounds)
    report.print_table(["Entries per second", "Ratio", "Goal", "1 shard", "3 shards"], rows)
    click.echo(f"{report.describe_hardware()}. {cpus} cores for each node.")
    click.echo(f"Medians of {rounds} x {seconds} s.")
