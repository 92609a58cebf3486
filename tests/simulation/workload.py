"""Generates the commands that simulated clients send."""

from tests.simulation import model
from tests.simulation.collection_workload import CollectionWorkload
from tests.simulation.model import Model
from tests.simulation.operations import (
    ConsumingOperation,
    LongRead,
    Operation,
    build_append_batch,
    build_fields,
    format_id,
    get_request_key,
    increment_counter,
    read_counter,
    read_pending,
    read_range,
)
from tests.simulation.queue_workload import QueueWorkload
from tidelog_node.versions import VERSION_1, VERSION_2


class Workload:
    """Generates random operations. It reads the model to choose IDs that exist."""

    def __init__(self, random, history):
        self._random = random
        self._history = history
        # The checker identifies a write by its request, so no two may be equal.
        self._write_keys = set()
        self._name_count = 0
        self._handles = []
        self._due_times = set()
        self._generator_weights = {
            **{self.add: 6, self._add_batch: 2, self._read_group: 5, self._ack: 2, self._claim: 1},
            **{
                self._increment_counter: 2,
                self._acquire_lease: 1,
                self._schedule: 1,
                self._unschedule: 0.5,
            },
            **{self._remove: 0.5, self._read: 7, self._tail: 2, self._poll_group: 3},
            **{self._add_idempotent: 1, self._release: 1, self._push: 2, self._pop: 3},
        }
        if random.random() < 0.4:  # With no timers, a read never has to wait for a write.
            self._generator_weights |= {
                self._acquire_lease: 0,
                self._schedule: 0,
                self._read_group: 1,
            }
        # A seed that concentrates on one area reaches deeper states than one that covers all.
        extension_type = random.choice((None, QueueWorkload, CollectionWorkload))
        self._extension = extension_type and extension_type(random, history.model, self)

    def generate_operation(self, reads_only=False):
        if reads_only:
            return self._random.choice((self._read, self._read, self._read, self._tail))()
        weights = self._generator_weights
        if self._extension and self._has_version_2() and self._random.random() < 0.75:
            weights = self._extension.generator_weights
        [generate] = self._random.choices(list(weights), list(weights.values()))
        operation = generate()
        if operation is None or get_request_key(operation.request) in self._write_keys:
            return self.generate_operation()
        if operation.request.is_write:
            self._write_keys.add(get_request_key(operation.request))
        if weights is not self._generator_weights:
            operation.since = VERSION_2
        return operation

    def read_everything(self):
        reads = [read_range(key) for key in ("log", "jobs", "dead")]
        reads += [read_pending("jobs"), read_pending("retry"), read_counter()]
        if self._has_version_2():
            reads.append(Operation("LRANGE queue 0 -1", Model.read_queue))
            reads += self._extension.read_everything() if self._extension else []
        return reads

    def add(self):
        key, value = self._choose_key(), self.generate_value()
        return Operation(f"XADD {key} * {' '.join(build_fields(value))}", Model.add, key, value)

    def generate_value(self):
        # The long order key is stored as a hash.
        return self.generate_unique_name(self._random.choice(("v", "a:v", "b:v", "c" * 130 + ":v")))

    def _add_idempotent(self):
        name, value = f"r{self._random.randrange(8)}", self.generate_unique_name("v")
        text = f"XADD jobs IDMP p {name} * f {value}"
        return Operation(text, Model.add_idempotent, ("p", name), value, model.IDMP_MS + 1)

    def _add_batch(self):
        return build_append_batch([(self._choose_key(), self.generate_value()) for _ in range(3)])

    def _read_group(self):
        return self.read_group(self._random.choice(("jobs", "retry")))

    def read_group(self, key):
        consumer = self.generate_unique_name("c")
        count, block = self._random.choice((1, 2, 5)), self._choose_block_option()
        is_no_ack = key == "jobs" and self._random.random() < 0.4
        options = f"COUNT {count} {block} {'NOACK' * is_no_ack}"
        return ConsumingOperation(
            f"XREADGROUP GROUP g {consumer} {options} STREAMS {key} >",
            Model.read_group,
            *(key, consumer, count, is_no_ack),
            wait_key=key,
            demand=count,
            is_lossy=is_no_ack,
        )

    def _poll_group(self):
        return self.poll_group(self._random.choice(("jobs", "retry")))

    def poll_group(self, key):
        """One consumer sends all polls, so those that find nothing are rarely logged."""
        options = f"COUNT 20 MAXCOUNT {self.generate_unique_name('100')}"
        text = f"XREADGROUP GROUP g poller {options} STREAMS {key} >"
        return Operation(text, Model.read_group, key, "poller", 20, False)

    def _push(self):
        if not self._has_version_2():
            return None
        values = tuple(self.generate_unique_name("v") for _ in range(self._random.choice((1, 3))))
        return Operation(f"RPUSH queue {' '.join(values)}", Model.push, values)

    def _pop(self):
        if not self._has_version_2():
            return None
        name = self._random.choice(("LMPOP", "BLMPOP 0.03", "BLMPOP 0.3", "BLMPOP 0"))
        # The second key never exists, and makes the request unique.
        text = f"{name} 2 queue {self.generate_unique_name('missing')} LEFT"
        return ConsumingOperation(text, Model.pop, wait_key="queue", demand=1, is_lossy=True)

    def _ack(self):
        key = self._random.choice(("jobs", "retry"))
        entry_id = self._choose_id(self._get_stream(key).pending)
        text = f"XACK {key} g {format_id(entry_id)} {self.generate_unique_name('0-')}"
        return Operation(text, Model.ack, key, entry_id)

    def _release(self):
        is_fatal = self._history.model.has_dead_letters and self._random.random() < 0.3
        mode = "FATAL" if is_fatal else "FAIL"
        entry_id = self._choose_id(self._get_stream("retry").pending)
        ids = f"IDS 2 {format_id(entry_id)} {self.generate_unique_name('0-')}"
        return Operation(f"XNACK retry g {mode} {ids}", Model.release, "retry", entry_id, mode)

    def _claim(self):
        consumer, idle_ms = self.generate_unique_name("c"), self._random.choice((0, 100, 500))
        entry_id = self._choose_id(self._get_stream("jobs").pending)
        text = f"XCLAIM jobs g {consumer} {idle_ms} {format_id(entry_id)}"
        return Operation(text, Model.claim, "jobs", consumer, idle_ms, entry_id)

    def _increment_counter(self):
        return increment_counter(int(self.generate_unique_name("")))

    def _acquire_lease(self):
        value = self.generate_unique_name("v")
        return Operation(f"SET lease {value} NX PX 200", Model.acquire_lease, value, 200)

    def _schedule(self):
        key, value = self._choose_key(), self.generate_unique_name("v")
        due_ms = self._history.model.unix_ms + self._random.randrange(1000)
        if due_ms in self._due_times:
            return None
        self._due_times.add(due_ms)

        def keep_handle(handle):
            self._handles.append((key, due_ms, handle))
            return due_ms

        text = f"XSCHEDULE {key} AT {due_ms} f {value}"
        return Operation(text, Model.schedule, key, due_ms, value, view=keep_handle)

    def _unschedule(self):
        if not self._handles:
            return None
        key, due_ms, handle = self._handles.pop()
        return Operation(f"XUNSCHEDULE {key} {format_id(handle)}", Model.unschedule, due_ms)

    def _remove(self):
        entry_id = self._choose_id(self._get_stream("log").entries)
        if self._random.random() < 0.5:
            return Operation(f"XDEL log {format_id(entry_id)}", Model.delete, "log", entry_id)
        return Operation(f"XTRIM log MINID {format_id(entry_id)}", Model.trim, "log", entry_id)

    def _read(self):
        return self._random.choice(
            (
                lambda: read_range(self._random.choice(("log", "dead"))),
                lambda: read_pending(self._random.choice(("jobs", "retry"))),
                lambda: Operation("XLEN jobs", Model.get_length, "jobs"),
                lambda: Operation("GET lease", Model.get_lease),
                read_counter,
                self._read_from_snapshot,
            )
        )()

    def _read_from_snapshot(self):
        operation = self._random.choice((read_counter(), read_pending("jobs")))
        operation.request = LongRead(operation.request)
        return operation

    def _tail(self):
        key = self._random.choice(("log", "jobs"))
        last_id = self._get_stream(key).last_id
        text = f"XREAD {self._choose_block_option()} STREAMS {key} {format_id(last_id)}"
        return Operation(text, Model.read, key, last_id)

    def _has_version_2(self):
        return self._history.cluster_version > VERSION_1

    def _choose_block_option(self):
        return self._random.choice(("", "", "BLOCK 30", "BLOCK 300", "BLOCK 0"))

    def _choose_key(self):
        return self._random.choice(("log", "jobs", "retry"))

    def _get_stream(self, key):
        return self._history.model.streams[key]

    def _choose_id(self, ids):
        return self._random.choice(list(ids) or [(1, 1)])

    def generate_unique_name(self, prefix):
        self._name_count += 1
        return f"{prefix}{self._name_count}"
