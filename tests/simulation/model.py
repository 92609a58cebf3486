"""The reference model: what the workload's commands do on one machine with no faults.

It is written from the documentation and shares no code with the product. An ID is a pair of
integers, an entry is an ID and its one value, and an error is its kind. A value of the form
`key:text` has that order key.
"""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from tests.simulation.collection_model import CollectionModel
from tests.simulation.recurring_model import RECURRING_KEYS, RecurringModel

STREAM_KEYS = ("log", "jobs", "retry", "dead", *RECURRING_KEYS)
MAXLEN = 12
REDELIVER_MS = 150
RETRY_DELAY_MS = 40
MAX_BACKOFF_MS = 400
MAX_DELIVERIES = 3
IDMP_MS = 100_000


def get_order_key(value):
    """Return the order key of an entry's `value`, or "" if it has none."""
    return value.rpartition(":")[0]


def _apply_backoff(base_ms, delivery_count):
    return min(base_ms * 2 ** max(delivery_count - 1, 0), MAX_BACKOFF_MS)


class ModelPendingEntry(NamedTuple):
    consumer: str
    delivery_count: int
    delivered_ms: int
    # Its position in the order of all deliveries.
    delivery_sequence: int
    # From this time on, a read redelivers it.
    deadline_ms: float
    reason: str | None = None


@dataclass
class ModelStream:
    entries: dict = field(default_factory=dict)
    last_id: tuple = (0, 0)
    # The state of the stream's only consumer group.
    unread_ids: tuple = ()
    pending: dict = field(default_factory=dict)

    def get_entries_after(self, entry_id):
        return [entry for entry in self.entries.items() if entry[0] > entry_id]


class Model:
    """`log` has a length limit; `jobs` a plain group; `retry` a group that redelivers to `dead`."""

    def __init__(self, has_dead_letters):
        self.has_dead_letters = has_dead_letters
        # The wait after a failure in `retry`, which cluster version 1 does not have.
        self.retry_delay_ms = 0
        self.is_ordered = False
        self.now_ms = 0
        # Log time minus Unix time. IDs and the times of schedules are in Unix time.
        self.offset_ms = 0
        self.is_out_of_space = False
        self.last_delivery_sequence = 0
        self.streams = {key: ModelStream() for key in STREAM_KEYS}
        # By requested due time, which the workload keeps unique.
        self.scheduled = {}
        # By producer and request: the ID of an idempotent append, and when its key expires.
        self.requests = {}
        # The list `queue`.
        self.queue = ()
        self.counter = None
        # Its value and its expiry time.
        self.lease = None
        self.collections = CollectionModel(self)
        self.recurring = RecurringModel(self)
        # The checker's `WaiterModel`. Copies share it, as they only answer reads.
        self.waiters = None

    def copy(self):
        clone = Model.__new__(Model)
        vars(clone).update(vars(self), scheduled=dict(self.scheduled), streams={})
        for key, stream in self.streams.items():
            clone.streams[key] = ModelStream(
                dict(stream.entries), stream.last_id, stream.unread_ids, dict(stream.pending)
            )
        clone.collections = self.collections.copy(clone)
        clone.recurring = self.recurring.copy(clone)
        return clone

    @property
    def unix_ms(self):
        return self.now_ms - self.offset_ms

    def advance_time(self, now_ms):
        """Fire the timers that are due at `now_ms`. Return True if the state changed."""
        self.now_ms = now_ms
        due = [name for name, (due_ms, _, _) in self.scheduled.items() if due_ms <= self.unix_ms]
        for name in sorted(due, key=lambda name: self.scheduled[name][0]):
            self.append_entry(*self.scheduled.pop(name)[1:])
        retry = self.streams["retry"]
        exhausted_ids = [
            entry_id
            for entry_id in self._get_overdue_ids(retry)
            if self._is_exhausted(retry.pending[entry_id])
        ]
        for entry_id in exhausted_ids:
            self._move_to_dead_letter(entry_id)
        changes = [self.remove_expired(), self.recurring.append_due_entries()]
        return bool(due or exhausted_ids or any(changes))

    def remove_expired(self):
        """Return True if a key or a field has expired. That does not wait for a timer."""
        has_expired = self.lease is not None and self.lease[1] < self.now_ms
        if has_expired:
            self.lease = None
        return self.collections.remove_expired() or has_expired

    def set_up(self):
        return "OK"

    def raise_cluster_version(self):
        self.retry_delay_ms = self.retry_delay_ms or REDELIVER_MS

    def set_order_policy(self):
        if self.is_out_of_space:
            return "NOSPACE"
        self.is_ordered, self.retry_delay_ms = True, RETRY_DELAY_MS
        return "OK"

    def add(self, key, value):
        return "NOSPACE" if self.is_out_of_space else self.append_entry(key, value)

    def add_idempotent(self, name, value, ttl_ms):
        if self.is_out_of_space:
            return "NOSPACE"
        if name not in self.requests or self.requests[name][1] <= self.now_ms:
            entry_id = self.append_entry("jobs", value)
            self.requests = self.requests | {name: (entry_id, self.now_ms + ttl_ms)}
        return self.requests[name][0]

    def add_batch(self, entries):
        if self.is_out_of_space:
            return "NOSPACE"
        ids = []
        for entry in entries:
            ids.append(self.append_entry(*entry))
            self.waiters.serve_waiters()
        return ids

    def delete(self, key, entry_id):
        return int(self.streams[key].entries.pop(entry_id, None) is not None)

    def trim(self, key, min_id):
        stream = self.streams[key]
        old_length = len(stream.entries)
        stream.entries = {
            entry_id: value for entry_id, value in stream.entries.items() if entry_id >= min_id
        }
        return old_length - len(stream.entries)

    def read_group(self, key, consumer, count, is_no_ack):
        stream = self.streams[key]
        ids = self.get_deliverable_ids(key)[:count]
        for entry_id in ids:
            if entry_id in stream.pending or not is_no_ack:
                self._deliver(key, entry_id, consumer)
        stream.unread_ids = tuple(entry_id for entry_id in stream.unread_ids if entry_id not in ids)
        return [(entry_id, stream.entries[entry_id]) for entry_id in ids] or None

    def get_deliverable_ids(self, key):
        stream = self.streams[key]
        ids = self._get_overdue_ids(stream)
        if key != "retry" or not self.is_ordered:
            return [*ids, *stream.unread_ids]
        # An entry waits for the pending entries of its order key, and for the earlier unread ones.
        locked_keys = {get_order_key(stream.entries[entry_id]) for entry_id in stream.pending}
        for entry_id in stream.unread_ids:
            order_key = get_order_key(stream.entries[entry_id])
            if not order_key or order_key not in locked_keys:
                ids.append(entry_id)
            locked_keys.add(order_key)
        return ids

    def count_deliverable(self, key):
        return len(self.queue if key == "queue" else self.get_deliverable_ids(key))

    def push(self, values):
        if self.is_out_of_space:
            return "NOSPACE"
        self.queue += values
        return len(self.queue)

    def pop(self):
        values, self.queue = self.queue[:1], self.queue[1:]
        return ["queue", list(values)] if values else None

    def read_queue(self):
        return list(self.queue)

    def ack(self, key, entry_id):
        return int(self.streams[key].pending.pop(entry_id, None) is not None)

    def release(self, key, entry_id, mode, delay_ms=None, reason=None, owner=None):
        pending = self.streams[key].pending
        if entry_id not in pending or (owner and not self._is_owner(key, entry_id, owner)):
            return 0
        entry = pending[entry_id]
        entry = pending[entry_id] = entry._replace(
            consumer="",
            delivery_count=max(entry.delivery_count - (mode == "SILENT"), 0),
            reason=reason or entry.reason,
        )
        if key == "retry" and (mode == "FATAL" or self._is_exhausted(entry)):
            self._move_to_dead_letter(entry_id)
            return 1
        if delay_ms is None and mode == "FAIL" and self.retry_delay_ms:
            delay_ms = _apply_backoff(self.retry_delay_ms, entry.delivery_count)
        if mode == "SILENT" and delay_ms == 0:  # In ID order, after the entries without a wait.
            due_ms, sequence = 0, 0
        else:
            due_ms = -1 if delay_ms is None else self.now_ms + delay_ms
            sequence = self._allocate_delivery_sequence()
        pending[entry_id] = entry._replace(
            delivered_ms=due_ms, deadline_ms=due_ms, delivery_sequence=sequence
        )
        return 1

    def extend(self, key, entry_id, owner):
        timeout_ms = REDELIVER_MS if key == "retry" else None
        if not self._is_owner(key, entry_id, owner):
            return [timeout_ms, [entry_id]]
        pending = self.streams[key].pending
        sequence = pending[entry_id].delivery_sequence
        self._deliver(key, entry_id, owner[0], is_counted=False)
        pending[entry_id] = pending[entry_id]._replace(delivery_sequence=sequence)
        return [timeout_ms, []]

    def commit(self, key, entry_id, owner, entries):
        if self.is_out_of_space:
            return "NOSPACE"
        if not self._is_owner(key, entry_id, owner):
            return "NOTOWNER"
        self.ack(key, entry_id)
        return [self.append_entry(*entry) for entry in entries]

    def claim(self, key, consumer, min_idle_ms, entry_id):
        stream = self.streams[key]
        pending = stream.pending.get(entry_id)
        if pending is None:
            return []
        # A released entry can be claimed as soon as it is due, whatever `min_idle_ms` is.
        if self.now_ms < pending.delivered_ms + (min_idle_ms if pending.consumer else 0):
            return []
        self._deliver(key, entry_id, consumer)
        return [(entry_id, stream.entries[entry_id])]

    def schedule(self, key, due_ms, value):
        if self.is_out_of_space:
            return "NOSPACE"
        self.scheduled[due_ms] = (max(due_ms, self.unix_ms), key, value)
        return due_ms

    def unschedule(self, due_ms):
        return int(self.scheduled.pop(due_ms, None) is not None)

    def increment_counter(self, amount):
        if self.is_out_of_space:
            return "NOSPACE"
        self.counter = (self.counter or 0) + amount
        return self.counter

    def acquire_lease(self, value, duration_ms):
        if self.is_out_of_space:
            return "NOSPACE"
        if self.lease:
            return None
        self.lease = (value, self.now_ms + duration_ms)
        return "OK"

    def get_counter(self):
        return None if self.counter is None else str(self.counter)

    def get_lease(self):
        return self.lease and self.lease[0]

    def get_length(self, key):
        return len(self.streams[key].entries)

    def read_range(self, key):
        return list(self.streams[key].entries.items())

    def read(self, key, after_id):
        return self.streams[key].get_entries_after(after_id) or None

    def get_pending(self, key):
        pending = sorted(self.streams[key].pending.items())
        return [
            (entry_id, pending_entry.consumer, pending_entry.delivery_count)
            for entry_id, pending_entry in pending
        ]

    def append_entry(self, key, value):
        stream = self.streams[key]
        last_ms, last_sequence = stream.last_id
        unix_ms = self.unix_ms
        stream.last_id = (unix_ms, 0) if unix_ms > last_ms else (last_ms, last_sequence + 1)
        stream.entries[stream.last_id] = value
        stream.unread_ids += (stream.last_id,)
        if key == "log" and len(stream.entries) > MAXLEN:
            del stream.entries[next(iter(stream.entries))]
        return stream.last_id

    def _move_to_dead_letter(self, entry_id):
        retry = self.streams["retry"]
        reason, value = retry.pending.pop(entry_id).reason, retry.entries[entry_id]
        self.append_entry("dead", f"{value} {reason}" if reason else value)

    def _deliver(self, key, entry_id, consumer, is_counted=True):
        pending = self.streams[key].pending
        old_entry = pending.get(entry_id)
        count = (old_entry.delivery_count if old_entry else 0) + is_counted
        timeout_ms = _apply_backoff(REDELIVER_MS, count) if key == "retry" else inf
        pending[entry_id] = ModelPendingEntry(
            *(consumer, count, self.now_ms, self._allocate_delivery_sequence()),
            deadline_ms=self.now_ms + timeout_ms,
            reason=old_entry and old_entry.reason,
        )

    def _allocate_delivery_sequence(self):
        self.last_delivery_sequence += 1
        return self.last_delivery_sequence

    def _is_owner(self, key, entry_id, owner):
        entry = self.streams[key].pending.get(entry_id)
        return entry is not None and (entry.consumer, entry.delivery_count) == owner

    def _get_overdue_ids(self, stream):
        # At equal deadlines, a timeout precedes a retry.
        deadlines = sorted(
            (entry.deadline_ms, not entry.consumer, entry.delivery_sequence, entry_id)
            for entry_id, entry in stream.pending.items()
        )
        return [entry_id for deadline_ms, *_, entry_id in deadlines if deadline_ms <= self.now_ms]

    def _is_exhausted(self, pending):
        return self.has_dead_letters and pending.delivery_count >= MAX_DELIVERIES
