"""`python -m tests.bench.slot_transfer`: the CPU time of moving a slot, without Raft."""

import tempfile
import time
from collections import defaultdict
from pathlib import Path

import click

from tests.support.slot_transfer import LocalShard, Transfer
from tidelog_node.keyspace.slots import SERVED
from tidelog_node.limits import MIB
from tidelog_node.protocol.entry_body import encode_body
from tidelog_node.sharding.transfer.importer import SlotImporter

_BATCH_BYTES = 256 * 1024
_CHECKPOINT_BYTES = 32 * MIB
_SEGMENT_BYTES = 64 * 1024
_VALUE = b"x" * 64


def write_keys(machine, start, count):
    keys = [b"{a}%d" % index for index in range(start, start + count)]
    machine("MSET", *[part for key in keys for part in (key, _VALUE)])


def write_fields(machine, start, count):
    fields = [part for index in range(start, start + count) for part in (index, _VALUE)]
    machine("HSETEX", "{a}hash", "PX", 3_600_000, "FIELDS", count, *fields)


def write_entries(machine, start, count):
    machine.begin_entry()
    keyspace, appender = machine.state.keyspace, machine.state.streams.appender
    stream = keyspace.get(0, b"{a}stream") or appender.create_stream(0, b"{a}stream")
    body = encode_body([b"field", _VALUE])
    for _ in range(count):
        appender.append_entry(stream, body)


WRITERS = {"keys": write_keys, "fields": write_fields, "entries": write_entries}


class StepTimer:
    """Records the CPU time of each step, by name."""

    def __init__(self):
        self.seconds_by_name = defaultdict(list)

    def run_step(self, name, function, *args):
        start_seconds = time.thread_time()
        result = function(*args)
        self.seconds_by_name[name].append(time.thread_time() - start_seconds)
        return result

    def write_due_checkpoint(self, name, machine):
        if machine.machine.get_dirty_bytes() > _CHECKPOINT_BYTES:
            self.run_step(name, machine.write_checkpoint)


def measure_transfer(source, target, write, count):
    """Write `count` items, and move them while 100 more are written before each batch."""
    timer = StepTimer()
    source.set_slot_state(SERVED)
    for start in range(0, count, 5000):
        write(source.leader, start, min(5000, count - start))
        StepTimer().write_due_checkpoint("", source.leader)
    source.leader.reopen()
    transfer = Transfer(source, target)

    def copy_batch():
        batch = timer.run_step("export", transfer.exporter.read_batch, _BATCH_BYTES)
        timer.run_step("import", target.apply, SlotImporter, "apply_batch", batch)
        timer.write_due_checkpoint("import checkpoint", target.leader)

    while not transfer.exporter.is_nearly_caught_up:
        copy_batch()
        write(source.leader, count, 100)
        count += 100
        StepTimer().write_due_checkpoint("", source.leader)
    transfer.release()
    timer.run_step("pause", lambda: (transfer.catch_up(_BATCH_BYTES), transfer.adopt()))
    purge_steps = source.iterate_purge_steps()
    while timer.run_step("purge", next, purge_steps, "done") != "done":
        timer.write_due_checkpoint("purge checkpoint", source.leader)
    return count, timer.seconds_by_name


@click.command()
@click.argument("kind", type=click.Choice(list(WRITERS)))
@click.argument("count", type=int)
def main(kind, count):
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalShard(Path(directory) / "source", [_SEGMENT_BYTES]) as source,
        LocalShard(Path(directory) / "target", [_SEGMENT_BYTES]) as target,
    ):
        count, seconds_by_name = measure_transfer(source, target, WRITERS[kind], count)
    click.echo(f"{count:,} {kind}")
    for name, seconds in sorted(seconds_by_name.items()):
        click.echo(
            f"{name:18} {len(seconds):6} steps {sum(seconds):7.2f} s, "
            f"median {1000 * sorted(seconds)[len(seconds) // 2]:6.1f} ms, "
            f"longest {1000 * max(seconds):6.1f} ms"
        )


if __name__ == "__main__":
    main()
