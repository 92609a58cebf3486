"""Shards of in-process replicas, and the steps that transfer the upper half of the slots."""

from tests.support.machine import LocalMachine
from tidelog_node.keyspace.slots import (
    FOREIGN,
    IMPORTING,
    PURGING,
    RELEASED,
    SERVED,
    SLOT_COUNT,
    get_slot,
)
from tidelog_node.sharding.records import ShardMap, ShardState, SlotExport, SlotImport, SlotSpan
from tidelog_node.sharding.transfer.exporter import SlotExporter
from tidelog_node.sharding.transfer.importer import SlotImporter
from tidelog_node.sharding.transfer.purger import SlotPurger

# The tags {a} and {d} are in these slots, and {b} and {c} are not.
MOVED_RANGES = [(SLOT_COUNT // 2, SLOT_COUNT)]


def is_moved(key):
    return get_slot(key) >= MOVED_RANGES[0][0]


class LocalShard:
    """Replicas with different segment sizes. It serves the slots outside MOVED_RANGES."""

    def __init__(self, path, segment_sizes, **options):
        path.mkdir()
        self.replicas = [LocalMachine(path / str(size), size, **options) for size in segment_sizes]
        self.leader = self.replicas[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for replica in self.replicas:
            replica.close()

    def __call__(self, *parts):
        return self.run_on_replicas(lambda replica: replica(*parts))

    def run_on_replicas(self, function):
        """Return the result of `function`, which must be equal on all replicas."""
        first_result, *other_results = [function(replica) for replica in self.replicas]
        assert other_results == [first_result] * len(other_results)
        return first_result

    def apply(self, step_class, method_name, *args):
        """Call a method of SlotImporter or SlotPurger in the current log entry."""

        def call_method(replica):
            step = step_class(replica.state.keyspace, replica.state.streams)
            return getattr(step, method_name)(*args)

        return self.run_on_replicas(call_method)

    def advance_time(self, ms):
        self.run_on_replicas(lambda replica: replica.advance_time(ms))

    def check_digests(self):
        self.run_on_replicas(LocalMachine.compute_digest)

    def set_slot_state(self, slot_state):
        """Give MOVED_RANGES a state. Each shard takes itself for shard 1, to accept policies."""
        ((start, stop),) = MOVED_RANGES
        spans = [SlotSpan(start, stop, 1 if slot_state in (SERVED, RELEASED) else 2)]
        state = ShardState(
            1,
            "token",
            ShardMap(owners=[SlotSpan(0, start, 1), *spans]),
            slot_export=SlotExport(1, 2, "", spans, True) if slot_state == RELEASED else None,
            slot_import=SlotImport(2, 1, spans) if slot_state == IMPORTING else None,
            purged_ranges=MOVED_RANGES if slot_state == PURGING else [],
        )
        for replica in self.replicas:
            replica.state.shards.save(state)
            assert replica.state.keyspace.slots.states[start] == slot_state

    def iterate_purge_steps(self):
        self.set_slot_state(PURGING)
        cursor = b""
        while cursor := self.apply(SlotPurger, "purge_step", MOVED_RANGES, cursor):
            yield
        self.set_slot_state(FOREIGN)

    def purge(self):
        for _ in self.iterate_purge_steps():
            self.advance_time(0)
        self.advance_time(0)


class Transfer:
    """One attempt to move MOVED_RANGES."""

    def __init__(self, source, target):
        self.source, self.target = source, target
        state = source.leader.state
        self.exporter = SlotExporter(state.keyspace, state.streams, MOVED_RANGES)
        target.advance_time(0)
        target.set_slot_state(IMPORTING)
        target.apply(SlotImporter, "begin", MOVED_RANGES)

    def copy_batch(self, max_bytes=256 * 1024):
        batch = self.exporter.read_batch(max_bytes)
        assert len(batch) <= max_bytes
        self.target.apply(SlotImporter, "apply_batch", batch)
        return batch

    def catch_up(self, max_bytes=256 * 1024):
        self.copy_batch(max_bytes)
        while not self.exporter.is_caught_up:
            self.copy_batch(max_bytes)

    def release(self):
        self.source.set_slot_state(RELEASED)

    def adopt(self):
        self.exporter.close()
        self.target.set_slot_state(SERVED)
        self.target.apply(SlotImporter, "adopt")

    def discard(self):
        self.exporter.close()
        self.target.set_slot_state(PURGING)
        self.target.apply(SlotImporter, "discard")

    def reclaim(self):
        self.source.set_slot_state(SERVED)
        self.source.apply(SlotPurger, "handle_reclaim", MOVED_RANGES)

    def finish(self):
        self.release()
        self.catch_up()
        self.adopt()
        self.source.purge()
