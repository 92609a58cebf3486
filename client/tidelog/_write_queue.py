"""Coalesces concurrent writes to one shard into batches: group commit in the client.

A call costs far more than a small write. Without this, hundreds of tasks would each hold a call and
a session, and delay every other request of the client, including its lease extensions.
"""

import copy
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any, Final

from tidelog._batch_call import BatchCall
from tidelog._failover import Deadline, RetryState
from tidelog._op import Op
from tidelog._routing import Route, Router, ShardConnection, StaleRouteError
from tidelog._tasks import Semaphore, Task
from tidelog._transport import Transport
from tidelog.errors import (
    CommandError,
    NotOwnerError,
    TidelogError,
    UnavailableError,
    UncertainError,
)

# Their replies are only IDs and counts, so a session caches those of a whole batch.
_COALESCED_OPERATIONS: Final = frozenset({"append", "commit", "ack", "nack", "schedule"})
_MAX_CALLS_IN_FLIGHT: Final = 2
_MAX_BATCH_OPERATIONS: Final = 1000
_MAX_BATCH_BYTES: Final = 1024 * 1024
_MAX_OPERATION_BYTES: Final = 64 * 1024
_OUTAGE_DELAY_SECONDS: Final = 0.05


def can_coalesce(op: Op[Any]) -> bool:
    return op.operation.WhichOneof("request") in _COALESCED_OPERATIONS


@dataclass(eq=False)
class _QueuedWrite:
    op: Op[Any]
    deadline: Deadline
    size_bytes: int
    #: Released once `outcome` is set.
    completion: Semaphore
    is_sent: bool = False
    outcome: Any = None


class WriteQueue:
    """Sends a write at once if few calls are in flight. Otherwise it joins the next batch."""

    def __init__(self, transport: Transport, router: Router, shard: ShardConnection) -> None:
        self._transport = transport
        self._router = router
        self._shard = shard
        self._lock = threading.Lock()
        self._writes: deque[_QueuedWrite] = deque()
        self._call_count = 0
        # The event loop keeps only a weak reference to a task.
        self._senders: deque[Task] = deque(maxlen=_MAX_CALLS_IN_FLIGHT)
        self._unavailable_reason = "earlier writes have not completed"

    async def perform(self, op: Op[Any], deadline: Deadline) -> Any:
        """Return the result or the error of `op`, as if it had a batch of its own."""
        write = None
        with self._lock:
            if has_capacity := self._call_count < _MAX_CALLS_IN_FLIGHT:
                self._call_count += 1
            elif (size_bytes := op.operation.ByteSize()) <= _MAX_OPERATION_BYTES:
                write = _QueuedWrite(op, deadline, size_bytes, self._transport.create_semaphore())
                self._writes.append(write)
        if write is not None:
            outcome = await self._wait_for_outcome(write)
            # The rejection may be due to another operation of the batch, such as a forbidden one.
            if not isinstance(outcome, CommandError) or isinstance(outcome, NotOwnerError):
                return outcome
            deadline.reset()
        try:
            return (await BatchCall(self._transport, self._router, [op], deadline).finish())[0]
        finally:
            if has_capacity and not self._end_call_if_idle():
                self._senders.append(self._transport.start_task(self._send_all(), "tidelog-writes"))

    async def _wait_for_outcome(self, write: _QueuedWrite) -> Any:
        try:
            is_complete = await write.completion.acquire(write.deadline.get_remaining_seconds())
        finally:
            with self._lock:
                if not write.is_sent:
                    self._writes.remove(write)
        if not write.is_sent:
            return UnavailableError(
                f"not sent in {write.deadline.timeout:g} s: {self._unavailable_reason}"
            )
        if not is_complete:
            await write.completion.acquire(None)
        return write.outcome

    def _end_call_if_idle(self) -> bool:
        """Return False if writes are queued. The caller must then send them."""
        with self._lock:
            if self._writes:
                return False
            self._call_count -= 1
            return True

    async def _send_all(self) -> None:
        while not self._end_call_if_idle():
            if await self._wait_for_node() and (writes := self._take_batch()):
                await self._send_batch(writes)
                # Under asyncio, this lets the callers queue their next writes for the next batch.
                await self._transport.sleep(0)

    async def _wait_for_node(self) -> bool:
        """Return False during an outage, so that each write times out unsent, at its own time."""
        with self._lock:
            deadline = self._writes[0].deadline if self._writes else None
        if deadline is None:
            return False
        route = Route(self._router, self._shard)
        try:
            await RetryState(self._shard.nodes, deadline, route=route).select_next_address()
        except UnavailableError as error:
            self._unavailable_reason = str(error)
            await self._transport.sleep(_OUTAGE_DELAY_SECONDS)
            return False
        except (StaleRouteError, TidelogError):
            pass  # The batch is routed again, or fails with the same error.
        return True

    def _take_batch(self) -> list[_QueuedWrite]:
        """Take the oldest writes that have the same timeout, and so about the same deadline."""
        writes: list[_QueuedWrite] = []
        size_bytes = 0
        with self._lock:
            other_writes: deque[_QueuedWrite] = deque()
            while (
                self._writes
                and len(writes) < _MAX_BATCH_OPERATIONS
                and size_bytes < _MAX_BATCH_BYTES
            ):
                write = self._writes.popleft()
                if writes and write.deadline.timeout != writes[0].deadline.timeout:
                    other_writes.appendleft(write)
                else:
                    write.is_sent = True
                    size_bytes += write.size_bytes
                    writes.append(write)
            self._writes.extendleft(other_writes)
        return writes

    async def _send_batch(self, writes: list[_QueuedWrite]) -> None:
        ops, deadline = [write.op for write in writes], writes[-1].deadline
        outcomes: list[Any] = [UncertainError("the batch was interrupted")] * len(writes)
        try:
            call = BatchCall(self._transport, self._router, ops, deadline, is_atomic=False)
            outcomes = await call.finish()
        except Exception as error:
            outcomes = [UncertainError(f"the batch was interrupted: {error}")] * len(writes)
        finally:
            for write, outcome in zip(writes, outcomes, strict=True):
                # Each caller raises its own exception object, which gets its own traceback.
                write.outcome = copy.copy(outcome) if isinstance(outcome, Exception) else outcome
                write.completion.release()
