"""Replicated work that is due at a later log time.

From cluster version 2, each log entry divides its work budget equally among the timer kinds that
are due, and serves the keys of a kind round-robin. So one key's backlog does not delay another key.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

from librt.strings import read_u64_be

from tidelog_node.format_constants import (
    TIMER_BATCH_SIZE,
    TIMER_BUDGET_UNITS,
    TIMER_BYTES_PER_UNIT,
    UNPARKED_TIMERS_PER_STEP,
)
from tidelog_node.keyspace.execution import ExecutionState
from tidelog_node.keyspace.layout import TIMERS, pack_u8
from tidelog_node.keyspace.log_clock import LogClock
from tidelog_node.keyspace.timer_queues import (
    KIND_QUEUES,
    OWNER_HEADS,
    OWNER_QUEUES,
    PARKED_TIMERS,
    OwnerQueue,
    ParkedTimers,
    TimerQueue,
    split_kind_key,
    split_owner_key,
)
from tidelog_node.storage.overlay import Overlay, get_prefix_end
from tidelog_node.versions import VERSION_2

# Timer kinds. They are stored, so a number is never reassigned.
EXPIRY_TIMER: Final = 1
PRODUCER_TIMER: Final = 2
SESSION_TIMER: Final = 3
CORRECTION_TIMER: Final = 4
FIELD_EXPIRY_TIMER: Final = 5
FIELD_CLEANUP_TIMER: Final = 6
TREE_CLEANUP_TIMER: Final = 7
UNPARK_TIMER: Final = 8
SCHEDULE_TIMER: Final = 16
DEAD_LETTER_TIMER: Final = 17
MAX_AGE_TIMER: Final = 18
ACKED_TRIM_TIMER: Final = 19
CONSUMER_EXPIRY_TIMER: Final = 20
RECONCILE_KEYS_TIMER: Final = 21
RECONCILE_GROUPS_TIMER: Final = 22
WAITER_TIMER: Final = 23
DEFERRAL_TIMER: Final = 24
STREAM_KEYS_TIMER: Final = 29
SCHEDULE_KEYS_TIMER: Final = 30

# The kinds of which one key can own any number of timers, each with the length of the payload
# prefix that identifies that key. Part of the log format.
_OWNER_BYTES: Final = {
    FIELD_EXPIRY_TIMER: 9,
    SCHEDULE_TIMER: 25,
    CONSUMER_EXPIRY_TIMER: 9,
    PRODUCER_TIMER: 9,
}
_NOT_COMPUTED: Final = -1


class TimerHandler:
    """The callbacks and the cost of one timer kind."""

    def __init__(
        self,
        fire: Callable[[bytes], None],
        cost: int,
        handle_move: Callable[[bytes, int], None] | None = None,
        update_timer: "Callable[[StoredTimer], StoredTimer] | None" = None,
    ) -> None:
        # Called with the timer's payload.
        self.fire = fire
        # The budget units that one call takes.
        self.cost = cost
        # Called with the payload and the new due time when a clock correction moves the timer.
        self.handle_move = handle_move
        # Called before a clock correction, for a kind whose timers may precede their deadline.
        self.update_timer = update_timer


class StoredTimer:
    """A timer's identity, and its `origin`, which is from `LogClock.encode_origin` or empty."""

    def __init__(self, due_ms: int, kind: int, payload: bytes, origin: bytes) -> None:
        self.due_ms = due_ms
        self.kind = kind
        self.payload = payload
        self.origin = origin


class Timers:
    """The replicated timers. Due time, kind and payload identify one, so `add` is idempotent."""

    def __init__(self, records: Overlay, execution: ExecutionState, clock: LogClock) -> None:
        self._records = records
        self._execution = execution
        self._clock = clock
        # By kind. The composition root sets it, because most handlers depend on this object.
        self.handlers: dict[int, TimerHandler] = {}
        # The composition root sets it too. Given a kind and a payload, it returns whether the
        # timer belongs to a slot that is not served.
        self.is_inert: Callable[[int, bytes], bool] = lambda kind, payload: False
        # Set only by offline recovery. It receives the kind, the payload and the call to make.
        self.interceptor: Callable[[int, bytes, Callable[[], None]], None] | None = None
        # The timers that were added at cluster version 1. They stay in this queue until they fire.
        self._shared_queue = TimerQueue(records, TIMERS, KIND_QUEUES)
        self._parked_timers = ParkedTimers(records)
        self._kind_queues: dict[int, TimerQueue] = {}
        start = KIND_QUEUES
        while keys := records.scan_keys(start, OWNER_QUEUES, 1):
            start = self._get_kind_queue(keys[0][len(KIND_QUEUES)]).stop
        self._next_due_ms = _NOT_COMPUTED
        # The record keys of the batch being fired, except those that a handler has cancelled.
        self._firing_keys: set[bytes] = set()
        self._remaining_budget = TIMER_BUDGET_UNITS

    def add(self, due_ms: int, kind: int, payload: bytes, is_absolute: bool = False) -> None:
        """With `is_absolute`, a deadline keeps its Unix time when the clock is corrected."""
        assert due_ms > 0
        self._next_due_ms = _NOT_COMPUTED
        if self._execution.cluster_version < VERSION_2:
            self._shared_queue.put(due_ms, pack_u8(kind) + payload, b"")
            return
        origin = b""
        if _is_deadline(kind):
            origin = self._clock.encode_origin(self._execution.now_ms, is_absolute)
        # A key's one expiry timer is always cancelled before the next is added.
        self._enqueue(due_ms, kind, payload, origin, is_new=kind == EXPIRY_TIMER)

    def move_deadline(
        self, old_due_ms: int, due_ms: int, kind: int, payload: bytes, is_absolute: bool
    ) -> None:
        """A cheaper `cancel` and `add`, for an owner's timer that was set at cluster version 2."""
        self._next_due_ms = _NOT_COMPUTED
        origin = self._clock.encode_origin(self._execution.now_ms, is_absolute)
        self.get_owner_queue(kind, payload).move(old_due_ms, due_ms, payload, origin)

    def add_stored(self, timer: StoredTimer) -> None:
        """Add a timer that keeps its origin."""
        self._enqueue(timer.due_ms, timer.kind, timer.payload, timer.origin)

    def add_imported(self, due_ms: int, kind: int, payload: bytes, origin: bytes) -> None:
        """Add a timer that had `origin` on another shard."""
        if _is_deadline(kind):
            origin = self._clock.rebase_origin(origin, self._execution.now_ms)
        self._enqueue(due_ms, kind, payload, origin)

    def find_origin(self, due_ms: int, kind: int, payload: bytes) -> bytes | None:
        """Return None if the timer does not exist."""
        if kind in _OWNER_BYTES:
            origin = self.get_owner_queue(kind, payload).get(due_ms, payload)
        else:
            origin = self._get_kind_queue(kind).get(due_ms, payload)
        if origin is None:
            origin = self._parked_timers.get(due_ms, kind, payload)
        if origin is None and self._shared_queue.may_contain(due_ms):
            origin = self._shared_queue.get(due_ms, pack_u8(kind) + payload)
        return origin

    def cancel(self, due_ms: int, kind: int, payload: bytes, has_siblings: bool = False) -> None:
        """With `has_siblings`, the owner keeps other timers, and its next one is not looked up."""
        self._next_due_ms = _NOT_COMPUTED
        self._delete_shared(due_ms, kind, payload)
        if self._execution.cluster_version < VERSION_2:
            return
        self._parked_timers.delete(due_ms, kind, payload)
        if kind in _OWNER_BYTES:
            queue = self.get_owner_queue(kind, payload)
            key = queue.delete(due_ms, payload)
            if not has_siblings and not queue.has_first_key():
                queue.requeue(self._execution.now_ms)
        else:
            key = self._get_kind_queue(kind).delete(due_ms, payload)
        if self._firing_keys:
            self._firing_keys.discard(key)

    def get_owner_queue(self, kind: int, payload: bytes) -> OwnerQueue:
        """Return the queue of the owner with which `payload` starts. Others must only read it."""
        owner = payload[: _OWNER_BYTES[kind]]
        return OwnerQueue(self._records, self._get_kind_queue(kind), kind, owner)

    def get_next_due_ms(self) -> int:
        """Return the earliest log time at which an entry would fire a timer; 0 for none."""
        if self._next_due_ms == _NOT_COMPUTED:
            next_ms = self._shared_queue.get_next_due_ms()
            for kind in self._kind_queues:
                due_ms = self._get_firing_ms(kind)
                if due_ms and (next_ms == 0 or due_ms < next_ms):
                    next_ms = due_ms
            self._next_due_ms = next_ms
        return self._next_due_ms

    def is_correcting_deadlines(self) -> bool:
        return self._get_kind_queue(CORRECTION_TIMER).get_next_due_ms() != 0

    def is_log_behind(self, time_ms: int) -> bool:
        """Return whether a read at `time_ms` must wait for a log entry with that time.

        It need not wait for a backlog of timers: a key is hidden once log time passes its expiry.
        """
        if self._execution.log_ms >= time_ms:
            return False
        if self._execution.log_ms < self._clock.deletion_resume_ms:
            return True  # Keys expire, but `get_next_due_ms` omits their suspended timers.
        return 0 < self.get_next_due_ms() <= time_ms

    def suspend_deletion(self, jump_end_ms: int) -> None:
        """Delay the expiry and MAXAGE timers, after log time has jumped to `jump_end_ms`."""
        self._clock.suspend_deletion(jump_end_ms)
        self._next_due_ms = _NOT_COMPUTED

    def charge_budget(self, units: int) -> None:
        """Charge for a handler's work beyond its cost. `units` must be equal on all replicas."""
        self._remaining_budget -= units

    def charge_bytes(self, size_bytes: int) -> None:
        """Charge the budget for `size_bytes` of data that a handler has copied."""
        self._remaining_budget -= size_bytes // TIMER_BYTES_PER_UNIT

    def fire_due(self) -> None:
        """Fire the timers that are due, until the log entry's budget is exhausted."""
        now_ms = self._execution.now_ms
        if not 0 < self.get_next_due_ms() <= now_ms:
            return
        kinds = sorted(
            [kind for kind in self._kind_queues if 0 < self._get_firing_ms(kind) <= now_ms]
        )
        is_shared_due = 0 < self._shared_queue.get_next_due_ms() <= now_ms
        queue_budget = TIMER_BUDGET_UNITS // (len(kinds) + int(is_shared_due))
        self._fire_queue(self._shared_queue, 0, queue_budget)
        for kind in kinds:
            self._fire_queue(self._kind_queues[kind], kind, queue_budget)
        self._firing_keys.clear()
        self._next_due_ms = _NOT_COMPUTED

    def unpark_batch(self, cursor: bytes) -> None:
        """Queue the parked timers after `cursor` that may fire, and set a timer for the others."""
        self._next_due_ms = _NOT_COMPUTED
        now_ms = self._execution.now_ms
        rows = self._parked_timers.scan(cursor, UNPARKED_TIMERS_PER_STEP)
        for key, origin in rows:
            due_ms, kind, payload = split_kind_key(key)
            if kind in _OWNER_BYTES:
                self._parked_timers.delete(due_ms, kind, payload)
                self.get_owner_queue(kind, payload).requeue(now_ms)
            elif not self.is_inert(kind, payload):
                self._enqueue(due_ms, kind, payload, origin)
        if len(rows) == UNPARKED_TIMERS_PER_STEP:
            self.add(now_ms, UNPARK_TIMER, rows[-1][0] + b"\0")
        else:
            self._parked_timers.end_scan()

    def scan_deadlines(self, start: bytes, limit: int) -> tuple[bytes, list[StoredTimer]]:
        """Return the next cursor, and the deadlines among `limit` timers from the cursor `start`.

        The cursor b"" starts and ends a scan.
        """
        expiry_queue = self._get_kind_queue(EXPIRY_TIMER)
        ranges = [(TIMERS, KIND_QUEUES), (expiry_queue.prefix, expiry_queue.stop)]
        for kind in (FIELD_EXPIRY_TIMER, SCHEDULE_TIMER):
            prefix = OWNER_QUEUES + pack_u8(kind)
            ranges.append((prefix, get_prefix_end(prefix)))
        rows: list[tuple[bytes, bytes]] = []
        for low, high in ranges:
            if start < high and len(rows) < limit:
                rows += self._records.scan(max(start, low), high, limit - len(rows))
        deadlines: list[StoredTimer] = []
        for key, origin in rows:
            timer = decode_timer(key, origin)
            if timer and _is_deadline(timer.kind) and not self.is_inert(timer.kind, timer.payload):
                deadlines.append(timer)
        return (rows[-1][0] + b"\0" if len(rows) == limit else b""), deadlines

    def correct_deadline(self, deadline: StoredTimer) -> None:
        """Reschedule `deadline` if the clock was corrected after it was set."""
        clock, handler = self._clock, self.handlers[deadline.kind]
        if handler.update_timer is not None:
            deadline = handler.update_timer(deadline)
        if not clock.is_corrected_since(deadline.origin):
            return
        is_absolute = clock.should_keep_unix_time(deadline.due_ms, deadline.origin)
        due_ms = deadline.due_ms
        if is_absolute:
            due_ms = clock.correct_due_ms(due_ms, deadline.origin)
        self.cancel(deadline.due_ms, deadline.kind, deadline.payload)
        if handler.handle_move is not None:
            handler.handle_move(deadline.payload, due_ms)
        self.add(due_ms, deadline.kind, deadline.payload, is_absolute)

    def _enqueue(
        self, due_ms: int, kind: int, payload: bytes, origin: bytes, is_new: bool = False
    ) -> None:
        self._next_due_ms = _NOT_COMPUTED
        self._delete_shared(due_ms, kind, payload)
        self._parked_timers.delete(due_ms, kind, payload)
        if kind in _OWNER_BYTES:
            self.get_owner_queue(kind, payload).put(due_ms, payload, origin)
        else:
            self._get_kind_queue(kind).put(due_ms, payload, origin, is_new)

    def _fire_queue(self, queue: TimerQueue, kind: int, budget: int) -> None:
        """`kind` is 0 for the shared queue, in which a payload starts with its kind."""
        now_ms = self._execution.now_ms
        self._remaining_budget = budget
        while self._remaining_budget > 0 and 0 < queue.get_next_due_ms() <= now_ms:
            batch = queue.scan_due(now_ms, TIMER_BATCH_SIZE)
            self._firing_keys = {key for key, _ in batch}
            for key, origin in batch:
                if self._remaining_budget <= 0 or key not in self._firing_keys:
                    continue
                due_ms, payload = queue.split_key(key)
                if kind in _OWNER_BYTES:
                    self._fire_owner(kind, payload)
                    continue
                queue.delete(due_ms, payload)
                if kind:
                    self._fire_or_park(due_ms, kind, payload, origin)
                else:
                    self._fire_or_park(due_ms, payload[0], payload[1:], origin)

    def _fire_or_park(self, due_ms: int, kind: int, payload: bytes, origin: bytes) -> None:
        if not self.is_inert(kind, payload):
            self._fire_timer(due_ms, kind, payload, origin)
            return
        self._remaining_budget -= 1
        if kind in _OWNER_BYTES:
            # It moves from the shared queue to its owner's, and `_fire_owner` parks the owner.
            self._enqueue(due_ms, kind, payload, origin)
        else:
            self._parked_timers.put(due_ms, kind, payload, origin)

    def _fire_owner(self, kind: int, owner: bytes) -> None:
        now_ms = self._execution.now_ms
        queue = self.get_owner_queue(kind, owner)
        batch = queue.scan_due(now_ms, TIMER_BATCH_SIZE)
        if not batch:  # Its first timer has been moved or cancelled.
            self._remaining_budget -= self.handlers[kind].cost
        self._firing_keys.update([key for key, _ in batch])
        for key, origin in batch:
            if self._remaining_budget > 0 and key in self._firing_keys:
                due_ms, payload = split_owner_key(key, len(owner))
                if self.is_inert(kind, payload):
                    self._remaining_budget -= 1
                    queue.dequeue()
                    self._parked_timers.put(0, kind, owner, b"")
                    return
                queue.delete(due_ms, payload)
                self._fire_timer(due_ms, kind, payload, origin)
        queue.requeue(now_ms)

    def _fire_timer(self, due_ms: int, kind: int, payload: bytes, origin: bytes) -> None:
        handler = self.handlers[kind]
        self._remaining_budget -= handler.cost
        if _is_deadline(kind) and self._clock.is_corrected_since(origin):
            self.correct_deadline(StoredTimer(due_ms, kind, payload, origin))
        elif _is_deletion_timer(kind) and self._execution.now_ms < self._clock.deletion_resume_ms:
            # Move it from the shared queue to its kind's queue, which is suspended.
            self.add(due_ms, kind, payload, True)
        elif self.interceptor is None:
            handler.fire(payload)
        else:
            self.interceptor(kind, payload, partial(handler.fire, payload))

    def _get_firing_ms(self, kind: int) -> int:
        """Return the next due time of `kind`, delayed by any suspension; 0 for none."""
        due_ms = self._kind_queues[kind].get_next_due_ms()
        if due_ms and _is_deletion_timer(kind):
            return max(due_ms, self._clock.deletion_resume_ms)
        return due_ms

    def _delete_shared(self, due_ms: int, kind: int, payload: bytes) -> None:
        if self._execution.cluster_version < VERSION_2 or self._shared_queue.may_contain(due_ms):
            self._firing_keys.discard(self._shared_queue.delete(due_ms, pack_u8(kind) + payload))

    def _get_kind_queue(self, kind: int) -> TimerQueue:
        queue = self._kind_queues.get(kind)
        if queue is None:
            prefix = KIND_QUEUES + pack_u8(kind)
            queue = self._kind_queues[kind] = TimerQueue(
                self._records, prefix, get_prefix_end(prefix)
            )
        return queue


def decode_timer(key: bytes, origin: bytes) -> StoredTimer | None:
    """Decode a record under TIMERS. Return None for one that only orders the queue of an owner."""
    if key < KIND_QUEUES:
        kind_index = len(TIMERS) + 8
        due_ms = int(read_u64_be(key, len(TIMERS)))
        return StoredTimer(due_ms, key[kind_index], key[kind_index + 1 :], origin)
    if OWNER_QUEUES <= key < OWNER_HEADS:
        kind = key[len(OWNER_QUEUES)]
        due_ms, payload = split_owner_key(key, _OWNER_BYTES[kind])
        return StoredTimer(due_ms, kind, payload, origin)
    if OWNER_HEADS <= key < PARKED_TIMERS:
        return None
    due_ms, kind, payload = split_kind_key(key)
    return None if kind in _OWNER_BYTES else StoredTimer(due_ms, kind, payload, origin)


def _is_deadline(kind: int) -> bool:
    return kind in (EXPIRY_TIMER, FIELD_EXPIRY_TIMER, SCHEDULE_TIMER)


def _is_deletion_timer(kind: int) -> bool:
    return kind in (EXPIRY_TIMER, FIELD_EXPIRY_TIMER, MAX_AGE_TIMER)
