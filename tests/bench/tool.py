"""Sends load with valkey-benchmark, the fork of redis-benchmark that accepts command sequences.

A sequence lets it follow writes with WAIT, which redis-benchmark cannot send.
"""

import itertools
import math
import random
import re
import resource
import subprocess
from dataclasses import dataclass, field

from tests.bench.load import Sample, Step, repeat_steps, run_load
from tests.bench.resp import BenchError, encode_command
from tests.support.redis import require_program

PLACEHOLDER_PATTERN = re.compile(rb"__rand_(?:int|\d\w\w)__")
# A load that uses up its keys draws at most this fraction of them, so 90% of draws are distinct.
_MAX_DRAWN_FRACTION = 0.2
_IDLE_INTERVAL_SECONDS = 0.02
_MAX_POOL_BYTES = 8 << 20
# A page that starts this near to either end of a stream would have a shorter reply.
_END_MARGIN = 10
_seeds = itertools.count(1)


@dataclass
class Load:
    """A sequence of commands that every connection repeats. A command is a list of bytes.

    Each `__rand_int__` in an argument is a random number below `key_count`. So are `__rand_1st__`
    to `__rand_9th__`, each of which has one value throughout a sequence.
    """

    commands: list
    connection_count: int
    # The number of sequences in a pipeline.
    depth: int = 1
    key_count: int = 10**9
    # The number of entries or operations that one sequence counts as.
    entries: int = 1
    # Whether the system's WAIT, if it has one, follows each sequence.
    is_write: bool = False
    # An untimed sequence that runs first with the same random numbers, to create what `commands`
    # remove. It must have the same placeholders.
    before: list = field(default_factory=list)
    # Commands that restore the keys after each batch, if `commands` use them up.
    reset: list = field(default_factory=list)
    # The last measured sequences per second of each system, which size its next batch.
    rates: dict = field(default_factory=dict)

    def get_commands(self, system):
        return [*self.commands, *(system.wait_commands if self.is_write else ())]


def build_command_line(system, load, commands, count, seed=0):
    """Return the arguments and the stdin that send the sequence `commands` `count` times."""
    host, port = system.address
    options = ["-h", host, "-p", port, "-c", load.connection_count, "-P", load.depth, "--csv"]
    options += ["-n", count * len(commands), "-r", load.key_count, "--seed", seed]
    if system.tls:
        options += ["--tls", "--insecure"]
    args = [arg for command in commands for arg in (b";", *command)][1:]
    stdin = b""
    if b"\0" in args[-1]:
        options.append("-x")
        stdin = args.pop()
    return [require_program("valkey-benchmark"), *map(str, options), "--", *args], stdin


def _run_tool(system, load, commands, count, seed):
    """Return the elapsed seconds. The tool exits at the first error reply."""
    args, stdin = build_command_line(system, load, commands, count, seed)
    result = subprocess.run(args, input=stdin, capture_output=True, timeout=600)
    if result.returncode:
        error = result.stderr.decode(errors="replace").strip()[-300:]
        raise BenchError(f"{commands[0][0].decode()} failed on {system.name}: {error}")
    # The first column is the command, whose quotes are not escaped.
    commands_per_second = float(result.stdout.split(b'","')[-7])
    # The tool's clock counts whole milliseconds.
    return max(0.001, count * len(commands) / commands_per_second)


def _get_tool_cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def reset_keys(system, load):
    if load.reset:
        with system.connect() as connection:
            connection.run_pipeline([encode_command(*command) for command in load.reset])
        system.wait_until_idle(interval=_IDLE_INTERVAL_SECONDS)


def run_batch(system, load, count):
    """Send about `count` sequences. Return their number, the seconds, and the CPU seconds."""
    if load.reset:
        count = min(count, _MAX_DRAWN_FRACTION * load.key_count)
    count = load.depth * math.ceil(count / load.depth)
    seed = next(_seeds)
    if load.before:
        _run_tool(system, load, load.before, count, seed)
        system.wait_until_idle(interval=_IDLE_INTERVAL_SECONDS)
    tool_cpu, server_cpu = _get_tool_cpu_seconds(), system.get_cpu_seconds()
    seconds = _run_tool(system, load, load.get_commands(system), count, seed)
    system.wait_until_idle(interval=_IDLE_INTERVAL_SECONDS)
    tool_cpu, server_cpu = _get_tool_cpu_seconds() - tool_cpu, system.get_cpu_seconds() - server_cpu
    reset_keys(system, load)
    load.rates[system.name, system.address] = count / seconds
    return count, seconds, tool_cpu, server_cpu


def measure_peak(system, load, seconds):
    """Send `load` as fast as `system` replies, for about `seconds`."""
    min_count = load.connection_count * max(load.depth, 16 // load.entries)
    warm_up_count = 0
    if (system.name, system.address) not in load.rates:
        # A short batch gives a first rate, which is low because connecting takes part of its time.
        warm_up_count = run_batch(system, load, min_count)[0]
    batches, elapsed = [], 0
    while elapsed < 0.6 * seconds:
        count = max(min_count, load.rates[system.name, system.address] * (seconds - elapsed))
        batches.append(run_batch(system, load, count))
        elapsed += batches[-1][1]
    count, elapsed, tool_cpu, server_cpu = map(sum, zip(*batches, strict=True))
    entries = count * load.entries
    return Sample(
        rate=entries / elapsed,
        # The tool times only the first reply of a pipeline, which would exclude WAIT.
        p50_ms=None,
        p99_ms=None,
        total=entries + warm_up_count * load.entries,
        load_cpu_us=1e6 * tool_cpu / entries,
        server_cpu_us=1e6 * server_cpu / entries,
    )


def encode_sequence(commands, key_count, numbers=()):
    """Encode each command with its placeholders replaced. `numbers` overrides their values."""
    numbers, margin = dict(numbers), min(_END_MARGIN, key_count // 4)

    def replace_placeholder(match):
        number = numbers.get(match[0], random.randrange(margin, key_count - margin))
        if match[0] != b"__rand_int__":
            numbers[match[0]] = number
        return b"%012d" % number

    return [
        PLACEHOLDER_PATTERN.sub(replace_placeholder, encode_command(*command))
        for command in commands
    ]


def measure_latency(system, load, seconds, rate):
    """Send `load` at `rate` entries per second, with the generator in load.py.

    Every reply to a pipeline must have the same number of lines.
    """
    commands, entries = load.get_commands(system), load.entries * load.depth

    def encode_pipeline():
        sequences = (encode_sequence(commands, load.key_count) for _ in range(load.depth))
        return b"".join(itertools.chain.from_iterable(sequences))

    with system.connect() as connection:
        connection.socket.sendall(request := encode_pipeline())
        for _ in range(len(commands) * load.depth):
            connection.receive()
    request_count = min(1.3 * seconds * rate / entries, _MAX_POOL_BYTES / len(request))
    scripts = [
        repeat_steps(
            [
                Step(encode_pipeline(), connection.lines_received, entries=entries)
                for _ in range(math.ceil(request_count / load.connection_count))
            ]
        )
        for _ in range(load.connection_count)
    ]
    sample = run_load(system, scripts, seconds, rate=rate)
    sample.total += entries
    reset_keys(system, load)
    return sample


def run_workload(system, load, seconds, rate=None):
    """Measure the peak rate of `load`, or its latency at `rate`."""
    if rate:
        return measure_latency(system, load, seconds, rate)
    return measure_peak(system, load, seconds)
