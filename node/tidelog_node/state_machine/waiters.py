"""Serves waiters, in order of arrival across the cluster, in the entry that gives them data.

A pop or a NOACK read leaves no pending entry, so it runs only on evidence that its client's node is
alive: that node proposed the current log entry, or has confirmed the waiter on request. Until then
the data stays in its key, and the later waiters of the queue wait too.
"""

import heapq
from itertools import islice
from typing import Final, final

from librt.strings import read_u64_be

from tidelog_node.commands.blocking import BlockingPop, ConsumingRead
from tidelog_node.commands.context import Context
from tidelog_node.format_constants import (
    CONFIRMATION_TIMEOUT_MS,
    CONFIRMATION_TTL_MS,
    MAX_CONFIRMATION_BATCH_SIZE,
)
from tidelog_node.keyspace.timers import WAITER_TIMER, TimerHandler
from tidelog_node.protocol.arguments import MAX_INT
from tidelog_node.protocol.replies import WOULD_BLOCK, CommandError, Reply
from tidelog_node.state_machine.execution import execute_request
from tidelog_node.state_machine.interface import (
    CONFIRMATION_REQUESTED,
    UNREGISTERED,
    WaiterEvent,
    WaiterRegistry,
)
from tidelog_node.state_machine.state import ReplicatedState
from tidelog_node.state_machine.waiter_control import CONFIRM_WAITER, EXPIRE_WAITER, WaiterControl
from tidelog_node.state_machine.waiter_store import Waiter, WaiterQueue, WaiterStore

_NO_PROPOSER: Final = 0
# A waiter's ID is the index of its log entry, followed by this many bits that count within it.
_ID_COUNTER_BITS: Final = 16


@final
class WaiterScheduler(WaiterRegistry):
    """Registers waiters, and executes them again when their keys change."""

    def __init__(self, state: ReplicatedState, context: Context) -> None:
        super().__init__()
        self._store = WaiterStore(state)
        self._context = context
        self._watch = state.events.waiter_watch
        # The node that proposed the current log entry.
        self._proposer_id = _NO_PROPOSER
        self._proposer_incarnation = 0
        self._next_waiter_id = 0
        state.timers.handlers[WAITER_TIMER] = TimerHandler(self._fire_timer, 1)

    def begin_entry(self) -> None:
        """Call after the entry's timers have fired."""
        self._proposer_id = _NO_PROPOSER
        self.serve_ready_keys()

    def begin_proposal(self, replica_id: int, incarnation: int) -> None:
        owner = self._store.owners.get(replica_id)
        if owner is not None and owner.incarnation != incarnation:
            self.evict_node(replica_id)
        self._proposer_id = replica_id
        self._proposer_incarnation = incarnation
        self._next_waiter_id = self._context.execution.index << _ID_COUNTER_BITS

    def evict_node(self, replica_id: int) -> None:
        self._unregister_node(replica_id)
        self.serve_ready_keys()

    def get_incarnations(self) -> dict[int, int]:
        return {replica_id: owner.incarnation for replica_id, owner in self._store.owners.items()}

    def subscribe(self, replica_id: int) -> list[int]:
        owner = self._store.owners.get(replica_id)
        if owner is None:
            return []
        for waiter in owner.waiters.values():
            waiter.is_local = True
        return list(owner.waiters)

    def is_empty(self) -> bool:
        return not self._store.by_id

    def has_waiters(self, db: int, key: bytes) -> bool:
        return key in self._watch.keys[db]

    def execute_read(self, read: ConsumingRead) -> Reply:
        """Execute a read that may block, and register it if it does."""
        context = self._context
        if self._proposer_id == _NO_PROPOSER:
            return execute_request(context, read)
        if not (isinstance(read, BlockingPop) and self._is_all_reserved(read)):
            reply = execute_request(context, read)
            if reply is not WOULD_BLOCK:
                return reply
        read.waiter_id = self._next_waiter_id
        self._next_waiter_id += 1
        waiter = Waiter(read.waiter_id, self._proposer_id, read)
        waiter.is_local = context.needs_reply
        self._store.add(waiter, self._proposer_incarnation)
        # The first waiter of a queue holds its timer.
        self._notify_if_first(waiter)
        return WOULD_BLOCK

    def apply_control(self, control: WaiterControl) -> None:
        waiter = self._store.by_id.get(control.waiter_id)
        if waiter is None or waiter.replica_id != self._proposer_id:
            return
        if control.action == CONFIRM_WAITER:
            # The confirmation outlives this entry. Otherwise non-blocking pops could starve the
            # waiter, by always taking the element before its confirmation arrives.
            waiter.confirmed_until_ms = self._context.now_ms + CONFIRMATION_TTL_MS
            self._store.update_status(waiter, 0, False)
            self._notify_if_first(waiter)
        elif not (
            control.action == EXPIRE_WAITER
            and self._has_deliverable(waiter)
            and self._execute_waiter(waiter)
        ):
            self._finish_waiter(waiter, UNREGISTERED)

    def redirect_waiters(self) -> None:
        """End the waiters whose slot this shard no longer serves."""
        for waiter in list(self._store.by_id.values()):
            self._context.preemption.add_work()
            try:
                waiter.read.check_slots(self._context.keyspace.slots, self._context.preemption)
            except CommandError as error:
                self._finish_waiter(waiter, error.with_traceback(None))

    def serve_ready_keys(self) -> None:
        """Serve the waiters of every key that has changed, including those that serving changes."""
        if not self._watch.ready:
            return
        # A read runs at most once here: it covers all its keys, and one that stays blocked can mark
        # them again, which would repeat this loop indefinitely.
        blocked_ids: set[int] = set()
        while self._watch.ready:
            for (db, key), group_names in self._watch.take_ready().items():
                self._serve_key(key, self._store.list_queues(db, key, group_names), blocked_ids)

    def _serve_key(self, key: bytes, queues: list[WaiterQueue], blocked_ids: set[int]) -> None:
        """Merge `queues` by order of arrival."""
        heap = [(queue.get_first().waiter_id, index) for index, queue in enumerate(queues)]
        heapq.heapify(heap)
        while heap:
            _, index = heapq.heappop(heap)
            queue = queues[index]
            if self._serve_first(key, queue, blocked_ids) and queue.waiters:
                heapq.heappush(heap, (queue.get_first().waiter_id, index))

    def _serve_first(self, key: bytes, queue: WaiterQueue, blocked_ids: set[int]) -> bool:
        """Return True if the first waiter of `queue` has received its reply."""
        waiter = queue.get_first()
        self._context.preemption.add_work()
        if waiter.is_confirming:
            return False
        if self._count_deliverable(waiter.read, key, 1):
            if waiter.waiter_id in blocked_ids:
                self._advance_timer(waiter, self._context.now_ms + 1)
                return False
            if waiter.replica_id != self._proposer_id and self._needs_confirmation(waiter):
                self._request_confirmations(key, queue)
                return False
            if self._execute_waiter(waiter):
                return True
            blocked_ids.add(waiter.waiter_id)
        self._set_claim_timer(waiter, key)
        return False

    def _needs_confirmation(self, waiter: Waiter) -> bool:
        is_confirmed = self._context.now_ms < waiter.confirmed_until_ms
        return waiter.read.needs_confirmation() and not is_confirmed

    def _request_confirmations(self, key: bytes, queue: WaiterQueue) -> None:
        """Request them for the leading waiters, as far as the entries of `key` suffice."""
        reserved_count = 0
        deadline_ms = self._context.now_ms + CONFIRMATION_TIMEOUT_MS
        for waiter in islice(queue.waiters.values(), MAX_CONFIRMATION_BATCH_SIZE):
            if reserved_count and not self._has_more_than(waiter.read, key, reserved_count):
                return
            if not waiter.is_confirming and self._needs_confirmation(waiter):
                self._store.update_status(waiter, deadline_ms, True)
                self._add_event(waiter, CONFIRMATION_REQUESTED)
            reserved_count += waiter.demand

    def _is_all_reserved(self, pop: BlockingPop) -> bool:
        """Return True if `pop` would take an element that an earlier waiter needs."""
        if self.is_empty():
            return False
        has_reserved = False
        for key in pop.wait_keys:
            self._context.preemption.add_work()
            queue = self._store.find_queue(pop, key)
            if queue is not None and not has_reserved:
                has_reserved = self._count_deliverable(pop, key, 1) > 0
        if not has_reserved:
            return False
        for key in pop.wait_keys:
            queue = self._store.find_queue(pop, key)
            if self._has_more_than(pop, key, 0 if queue is None else queue.total_demand):
                return False
        return True

    def _has_deliverable(self, waiter: Waiter) -> bool:
        return any(self._has_more_than(waiter.read, key, 0) for key in waiter.keys)

    def _has_more_than(self, read: ConsumingRead, key: bytes, count: int) -> bool:
        return count < MAX_INT and self._count_deliverable(read, key, count + 1) > count

    def _count_deliverable(self, read: ConsumingRead, key: bytes, limit: int) -> int:
        context = self._context
        context.preemption.add_work()
        context.keyspace.evict_values()
        context.db = read.db
        return read.count_deliverable(context, key, limit)

    def _execute_waiter(self, waiter: Waiter) -> bool:
        """Return True if `waiter` has received its reply."""
        context = self._context
        context.execution.needs_reply = waiter.is_local
        context.reply_limit.reset()
        reply = execute_request(context, waiter.read)
        if reply is WOULD_BLOCK:
            return False
        self._finish_waiter(waiter, reply)
        return True

    def _set_claim_timer(self, waiter: Waiter, key: bytes) -> None:
        context = self._context
        context.db = waiter.read.db
        claim_due_ms = waiter.read.get_claim_due_ms(context, key)
        if claim_due_ms is not None:
            self._advance_timer(waiter, max(claim_due_ms, context.now_ms + 1))

    def _advance_timer(self, waiter: Waiter, due_ms: int) -> None:
        """Ensure that the timer of `waiter` fires no later than `due_ms`."""
        if waiter.due_ms == 0 or due_ms < waiter.due_ms:
            self._store.update_status(waiter, due_ms, False)

    def _fire_timer(self, payload: bytes) -> None:
        waiter = self._store.by_id[int(read_u64_be(payload, 0))]
        if waiter.is_confirming:
            self._unregister_node(waiter.replica_id)
        else:
            self._store.update_status(waiter, 0, False)
            self._notify_if_first(waiter)

    def _unregister_node(self, replica_id: int) -> None:
        owner = self._store.owners.get(replica_id)
        if owner is not None:
            for waiter in list(owner.waiters.values()):
                self._finish_waiter(waiter, UNREGISTERED)

    def _finish_waiter(self, waiter: Waiter, outcome: Reply) -> None:
        if waiter.due_ms:
            # The next waiter takes over its timer, or the entries that it was about to receive.
            self._notify_if_first(waiter)
        self._store.remove(waiter)
        self._add_event(waiter, outcome)

    def _notify_if_first(self, waiter: Waiter) -> None:
        """Mark the queues in which `waiter` is first for `serve_ready_keys`."""
        read = waiter.read
        for key in waiter.keys:
            self._context.preemption.add_work()
            queue = self._store.find_queue(read, key)
            if queue is not None and queue.get_first() is waiter:
                self._watch.mark_group(read.db, key, read.group_name)

    def _add_event(self, waiter: Waiter, outcome: Reply) -> None:
        if waiter.is_local:
            self.events.append(WaiterEvent(waiter.waiter_id, outcome))
