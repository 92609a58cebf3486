"""Stream workloads. Each takes a system, a duration and maybe a rate, and returns a `Sample`."""

import functools
import itertools
import operator
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from tests.bench import tool
from tests.bench.load import Sample, build_request_pool, repeat_steps, run_load
from tests.bench.payloads import generate_payload, generate_payload_template
from tests.bench.resp import check_equal, encode_bulk_strings, encode_command
from tests.bench.servers import SystemSetup

# The number of lines of an ID in a reply, and of an entry with one field.
ID_LINES = 2
ENTRY_LINES = 8
# An ID as it is framed in a reply, which is also how a request frames it.
FRAMED_ID = rb"\$\d+\r\n\d+-\d+\r\n"
# The ID of a random entry of those that `fill_stream` appends.
RANDOM_ID = "__rand_int__-1"
# The number of batches that a queue's worker holds unacknowledged.
_HELD_BATCH_COUNT = 4


@dataclass(frozen=True)
class Benchmark:
    name: str
    title: str
    workload: Callable
    # The systems that alternate with Tidelog, each with the target for the ratio to it, or None.
    targets: dict
    # The systems that run once, for reference.
    references: tuple[str, ...] = ()
    # The equivalent workload for NATS, if there is one.
    nats_workload: Callable | None = None
    # Also measured at a fixed rate.
    has_fixed_rate: bool = False
    # Compared by p50 latency instead of by rate.
    by_latency: bool = False
    setup: SystemSetup = SystemSetup()  # noqa: RUF009 (it is frozen)

    @property
    def systems(self):
        nats = ["nats"] if self.nats_workload else []
        return ("tidelog", *self.targets, *self.references, *nats)


def build_command(*args):
    return [arg if isinstance(arg, bytes) else str(arg).encode() for arg in args]


def build_xadd(key="s", *options, size=100):
    """Return an XADD for valkey-benchmark, whose payload differs in every request."""
    return build_command("XADD", key, *options, "*", "data", generate_payload_template(size))


def encode_xadd(key="s", *options, size=100):
    return encode_command("XADD", key, *options, "*", "data", generate_payload(size))


def get_entries_added(connection, key):
    """Return the total number of entries ever added to the stream `key`."""
    info = connection.call("XINFO", "STREAM", key)
    return info[info.index(b"entries-added") + 1]


def check_entries_added(system, total, keys=("s",)):
    with system.connect() as connection:
        stored = sum(
            get_entries_added(connection, key) for key in keys if connection.call("EXISTS", key)
        )
    check_equal("the number of entries stored", stored, total)


def create_write_workload(commands, connection_count, entries, keys=("s",), **load_options):
    """Return a workload whose pipeline is `commands`, which append `entries` entries to `keys`."""
    load = tool.Load(commands, connection_count, entries=entries, is_write=True, **load_options)

    def run_workload(system, seconds, rate=None):
        sample = tool.run_workload(system, load, seconds, rate)
        check_entries_added(system, sample.total, keys)
        return sample

    return run_workload


def create_append_workload(connection_count, depth, size=100, options=(), stream_count=1):
    key, load_options = "s", {}
    if stream_count > 1:
        keys = [f"s:{index:012}" for index in range(stream_count)]
        key, load_options = "s:__rand_int__", {"keys": keys, "key_count": stream_count}
    commands = [build_xadd(key, *options, size=size) for _ in range(depth)]
    return create_write_workload(commands, connection_count, depth, **load_options)


def create_queue_workload(connection_count, batch, key="s"):
    """Return a work queue workload in which all connections share one stream and one group.

    Each connection holds several batches, and acknowledges a random selection of their entries.
    valkey-benchmark cannot send this, because each XACK names IDs from earlier replies.
    """
    requests = functools.cache(
        lambda: build_request_pool(
            lambda _: b"".join(encode_xadd(key) for _ in range(batch)), connection_count
        )
    )
    # Skipping each body is faster than searching it.
    find_ids = re.compile(
        rb"(?s)(%b).{%d}" % (FRAMED_ID, len(encode_command("data", bytes(100))))
    ).findall
    ack = b"*%d\r\n%b" % (3 + batch, encode_bulk_strings("XACK", key, "g"))
    held_count = _HELD_BATCH_COUNT * batch

    def build_read(consumer, count):
        return ("XREADGROUP", "GROUP", "g", f"c{consumer}", "COUNT", count, "STREAMS", key, ">")

    def generate_steps(system, consumer, adds, held_ids, permutations):
        # Each connection adds before it reads, so there is always a full batch.
        read = encode_command(*build_read(consumer, batch))
        read = system.build_write_step(read, 5 + ENTRY_LINES * batch)
        ack_step = system.build_write_step(b"", 1, batch, ending=b":%d\r\n" % batch)
        for add, permute in zip(repeat_steps(adds), itertools.cycle(permutations), strict=True):
            yield add
            ids = permute(held_ids + find_ids((yield read)))
            held_ids[:] = ids[batch:]
            ack_step.request = b"".join([ack, *ids[:batch], system.wait_command])
            yield ack_step

    def run_workload(system, seconds, rate=None):
        # Precomputed, because random.shuffle would cost as much as a server's work.
        indexes = range(held_count + batch)
        permutations = [
            operator.itemgetter(*random.sample(indexes, len(indexes))) for _ in range(64)
        ]
        with system.connect() as connection:
            connection.call("XGROUP", "CREATE", key, "g", 0, "MKSTREAM")
            initial_count = held_count * connection_count
            connection.run_pipeline([encode_xadd(key) for _ in range(initial_count)])
            scripts, all_held_ids = [], []
            for consumer, adds in enumerate(requests()):
                [[_, entries]] = connection.call(*build_read(consumer, held_count))
                all_held_ids.append([encode_bulk_strings(entry_id) for entry_id, _ in entries])
                steps = [system.build_write_step(add, ID_LINES * batch) for add in adds]
                scripts.append(
                    generate_steps(system, consumer, steps, all_held_ids[-1], permutations)
                )
            sample = run_load(system, scripts, seconds, rate=rate)
            ids = [framed_id.split()[1] for held_ids in all_held_ids for framed_id in held_ids]
            check_equal("the last XACK", connection.call("XACK", key, "g", *ids), initial_count)
            check_equal("the number left pending", connection.call("XPENDING", key, "g")[0], 0)
        check_entries_added(system, initial_count + sample.total, [key])
        return sample

    return run_workload


@functools.cache
def _build_history(count):
    return [
        encode_command("XADD", "s", f"{index}-1", "data", generate_payload())
        for index in range(count)
    ]


def fill_stream(system, count):
    """Append the entries 0-1, 1-1 and so on to the stream "s"."""
    requests = _build_history(count)
    with system.connect() as connection:
        for start in range(0, count, 1000):
            batch = requests[start : start + 1000]
            if system.name == "kvrocks":  # Outside a transaction, it syncs once for each command.
                batch = [encode_command("MULTI"), *batch, encode_command("EXEC")]
            connection.run_pipeline(batch)
        check_equal("the length of the stream", connection.call("XLEN", "s"), count)


def create_range_workload(connection_count, count, history_length):
    """Return a workload that reads pages of `count` entries, each from a random position."""
    command = build_command("XRANGE", "s", RANDOM_ID, "+", "COUNT", count)
    load = tool.Load([command], connection_count, key_count=history_length - count, entries=count)

    def run_workload(system, seconds, rate=None):
        fill_stream(system, history_length)
        with system.connect() as connection:
            [page] = connection.run_pipeline(tool.encode_sequence([command], load.key_count))
        check_equal("the length of a page", len(page), count)
        system.wait_until_idle()
        return tool.run_workload(system, load, seconds, rate)

    return run_workload


def run_wake_workload(system, seconds, has_group=False):
    """Measure the time from sending XADD until a client blocked on another node has the entry.

    For a system that needs WAIT, measure the time until WAIT returns instead, with no reader.
    """
    with system.connect() as writer, system.connect(system.replica_address) as reader:
        last_id = writer.call("XADD", "s", "*", "data", "first")
        if has_group:
            writer.call("XGROUP", "CREATE", "s", "g", "$")

        def measure_latency():
            nonlocal last_id
            request = encode_xadd() + system.wait_command
            read = ("XREAD", "BLOCK", 0, "STREAMS", "s", last_id)
            if has_group:
                read = ("XREADGROUP", "GROUP", "g", "c", "BLOCK", 0, "STREAMS", "s", ">")
            if not system.wait_command:
                reader.socket.sendall(encode_command(*read))
            time.sleep(0.004)  # Let the reader block first.
            started_at = time.perf_counter()
            writer.socket.sendall(request)
            if system.wait_command:
                _, replica_count = writer.receive(), writer.receive()
                check_equal("whether a replica confirmed the entry", replica_count > 0, True)
                return time.perf_counter() - started_at
            [[_, [[read_id, _]]]] = reader.receive()
            latency = time.perf_counter() - started_at
            last_id = writer.receive()
            check_equal("the entry that woke the reader", read_id, last_id)
            return latency

        return Sample.measure_calls(system, measure_latency, seconds)
