"""Compares an ordered group with an unordered one: `make bench ARGS=ordering`."""

import json
import random
import re
import socket
import statistics
import tempfile
import time
from pathlib import Path

import click
import psutil

from tests.bench.resp import encode_command
from tests.support.cluster import HOST, Cluster

KEY_COUNT = 10_000
ENTRY_COUNT = 200_000
WORKER_COUNT = 8
BATCH_SIZE = 100
ROUND_COUNT = 5

_FIND_IDS = re.compile(rb"\*2\r\n\$\d+\r\n(\d+-\d+)").findall
_PING = encode_command("PING")


def _receive_until_pong(connection):
    data = b""
    while not data.endswith(b"+PONG\r\n"):
        data += connection.recv(1 << 20)
    assert not data.startswith(b"-"), data[:200]
    return data


def _append_entries(connection, stream, rng):
    """Return the seconds that the appends took."""
    pipelines = []
    for start in range(0, ENTRY_COUNT, 1000):
        commands = [
            encode_command(
                *("XADD", stream, "*", "customer", f"customer-{rng.randrange(KEY_COUNT)}"),
                *("order", json.dumps({"number": number, "total": rng.random(), "items": 3})),
            )
            for number in range(start, start + 1000)
        ]
        pipelines.append(b"".join([*commands, _PING]))
    start_time = time.perf_counter()
    for pipeline in pipelines:
        connection.sendall(pipeline)
        _receive_until_pong(connection)
    return time.perf_counter() - start_time


def _consume_entries(connections, stream):
    """Each worker acknowledges its last batch and reads the next. Return the seconds taken."""
    start_time = time.perf_counter()
    acks = [b""] * len(connections)
    delivered_count = 0
    while delivered_count < ENTRY_COUNT:
        for index, connection in enumerate(connections):
            read = encode_command(
                "XREADGROUP", "GROUP", "g", index, "COUNT", BATCH_SIZE, "STREAMS", stream, ">"
            )
            connection.sendall(acks[index] + read + _PING)
        for index, connection in enumerate(connections):
            ids = _FIND_IDS(_receive_until_pong(connection))
            acks[index] = encode_command("XACK", stream, "g", *ids) if ids else b""
            delivered_count += len(ids)
    return time.perf_counter() - start_time


def _get_cpu_seconds(cluster):
    """Return the CPU time of all nodes and of this process."""
    processes = [psutil.Process(node.process.pid) for node in cluster.nodes]
    return time.process_time() + sum(sum(process.cpu_times()[:2]) for process in processes)


@click.command()
def main():
    """Compare an ordered group with an unordered one."""
    rng = random.Random(0)
    samples_by_stream = {"unordered": [], "ordered": []}
    with tempfile.TemporaryDirectory() as directory, Cluster(Path(directory)) as cluster:
        leader = cluster.get_leader()
        client = leader.connect_redis()
        client.execute_command("XPOLICY SET ordered GROUP g ORDERBY customer")
        address = (HOST, leader.resp_port)
        connections = [socket.create_connection(address) for _ in range(WORKER_COUNT)]
        for _ in range(ROUND_COUNT):
            for stream, samples in samples_by_stream.items():
                client.xgroup_create(stream, "g", mkstream=True)
                append_seconds = _append_entries(connections[0], stream, rng)
                initial_cpu_seconds = _get_cpu_seconds(cluster)
                consume_seconds = _consume_entries(connections, stream)
                cpu_seconds = _get_cpu_seconds(cluster) - initial_cpu_seconds
                client.delete(stream)
                total_seconds = append_seconds + consume_seconds
                samples.append((consume_seconds, total_seconds, cpu_seconds))
    for stream, samples in samples_by_stream.items():
        consume_rate, total_rate, cpu_rate = (
            ENTRY_COUNT / statistics.median(seconds) for seconds in zip(*samples, strict=True)
        )
        print(
            f"{stream}: {consume_rate:,.0f}/s read and ack, {cpu_rate:,.0f} for each CPU second; "
            f"{total_rate:,.0f}/s with the appends"
        )
