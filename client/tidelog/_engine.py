"""The state that all handles of one client share, and the entry points for their operations."""

import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Final, TypeVar

from tidelog._batch_call import BatchCall
from tidelog._blocking_read import BlockingRead
from tidelog._calls import InterruptedCallError, collect_responses
from tidelog._failover import Deadline, validate_timeout
from tidelog._op import Op, get_batch_slot, list_keys, unwrap_outcome
from tidelog._routing import Router, ShardConnection
from tidelog._transport import Transport
from tidelog._write_queue import WriteQueue, can_coalesce
from tidelog.errors import CommandError, CrossSlotError, TidelogError
from tidelog.slots import get_slot
from tidelog.v1.service_pb2 import Session
from tidelog.v1.streams_pb2 import EmptyResponse

T = TypeVar("T")

_CLOSE_SESSION_TIMEOUT_SECONDS: Final = 0.5


class Engine:
    """One client's transport, shard map and sessions."""

    def __init__(self, transport: Transport, seed_addresses: list[str], timeout: float) -> None:
        self.transport = transport
        self.router = Router(transport, seed_addresses)
        #: Run before any other operation on their shard. They create the groups requested by
        #: `stream.group(create=True)`, which is not awaited under asyncio or in a pipeline.
        self.setup_operations: list[Op[Any]] = []
        #: One callback for each running consumer.
        self.close_callbacks: set[Callable[[], Awaitable[None]]] = set()
        #: The time, stream and packed IDs of each page that a group read recently returned.
        self.recent_reads: deque[tuple[float, bytes, bytes]] = deque()
        #: The partition count that the cluster has confirmed for each partitioned stream.
        self.partition_counts: dict[str, int] = {}
        self._write_queues: dict[ShardConnection, WriteQueue] = {}
        self._default_timeout = validate_timeout(timeout)

    def resolve_timeout(self, timeout: float | None) -> float:
        return self._default_timeout if timeout is None else validate_timeout(timeout)

    def create_deadline(self, timeout: float | None) -> Deadline:
        return Deadline(self.resolve_timeout(timeout))

    def create_batch_call(
        self, ops: list[Op[Any]], timeout: float | None, is_atomic: bool = True
    ) -> BatchCall:
        return BatchCall(self.transport, self.router, ops, self.create_deadline(timeout), is_atomic)

    def create_blocking_read(
        self, ops: list[Op[Any]], timeout: float | None, block_ms: int
    ) -> BlockingRead:
        deadline = self.create_deadline(timeout)
        return BlockingRead(self.transport, self.router, ops, deadline, block_ms)

    async def perform(self, op: Op[T]) -> T:
        if self.setup_operations:
            await self.run_setup_operations(list_keys(op))
        try:
            return await self._perform_directly(op)
        except CrossSlotError:
            if op.run_across_slots is None:
                raise
        return await op.run_across_slots()

    async def perform_all(
        self, ops: list[Op[T]], timeout: float | None, is_atomic: bool = True
    ) -> list[T]:
        """Run `ops` in one batch for each shard. Return their results, or raise the first error."""
        outcomes = await self.create_batch_call(ops, timeout, is_atomic).finish()
        return list(map(unwrap_outcome, outcomes))

    async def run_setup_operations(self, keys: Iterable[bytes] = ()) -> None:
        """Run those on the shards of `keys`, so that no other shard can delay a request.

        Without `keys`, run them all.
        """
        if not self.setup_operations:
            return
        router = self.router
        await router.discover_shards(self.create_deadline(None))
        slots = set(map(get_slot, keys))

        def is_due(op: Op[Any]) -> bool:
            return not slots or router.get_owner(get_batch_slot([op])) in map(
                router.get_owner, slots
            )

        while op := next(filter(is_due, self.setup_operations), None):
            try:
                await self._perform_directly(op)
            except CommandError:
                self._remove_setup_operation(op)
                raise
            self._remove_setup_operation(op)

    async def close(self) -> None:
        if self.transport.is_closed:
            return
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.push_async_callback(self.transport.close)
            cleanup.push_async_callback(self._close_sessions)
            for close_callback in list(self.close_callbacks):
                cleanup.push_async_callback(close_callback)
            await self.run_setup_operations()

    def _remove_setup_operation(self, op: Op[Any]) -> None:
        # A concurrent task may have run and removed it already.
        self.setup_operations = [other for other in self.setup_operations if other is not op]

    async def _perform_directly(self, op: Op[T]) -> T:
        if op.block_ms is not None:
            (outcome,) = await self.create_blocking_read([op], op.timeout, op.block_ms).finish()
        elif can_coalesce(op):
            outcome = await self._perform_small_write(op)
        else:
            (outcome,) = await self.create_batch_call([op], op.timeout).finish()
        result: T = unwrap_outcome(outcome)
        return result

    async def _perform_small_write(self, op: Op[Any]) -> Any:
        router, deadline = self.router, self.create_deadline(op.timeout)
        if not router.has_connected:
            await router.discover_shards(deadline)
        shard = router.get_owner(get_batch_slot([op])) if router.is_sharded else router.seed_shard
        queue = self._write_queues.get(shard) or self._write_queues.setdefault(
            shard, WriteQueue(self.transport, router, shard)
        )
        return await queue.perform(op, deadline)

    async def _close_sessions(self) -> None:
        """Close the idle sessions, best effort: the cluster also expires them."""
        method, timeout = "Streams/CloseSession", _CLOSE_SESSION_TIMEOUT_SECONDS
        for call in [
            self.transport.call(address, method, Session(id=once.session), EmptyResponse, timeout)
            for shard in self.router.list_shards()
            if (address := shard.nodes.current_address)
            for once in shard.idle_sessions
        ]:
            with contextlib.suppress(InterruptedCallError, TidelogError):
                await collect_responses(call)
