"""Sends a batch, and retries it so that each write takes effect exactly once.

A session belongs to one shard. A batch is retried there until its outcome is known, and goes to
another shard only after MOVED, which the session caches like any other reply.
"""

from operator import attrgetter
from typing import Any, Final

from tidelog._calls import InterruptedCallError, ResponseStream, collect_responses
from tidelog._failover import Deadline, RetryState
from tidelog._op import Op, build_batch_request, decode_outcomes
from tidelog._routed_call import MAX_PARALLEL_READS, RoutedCall
from tidelog._routing import Route, StaleRouteError
from tidelog.errors import CommandError, UncertainError
from tidelog.v1.service_pb2 import BatchResponse, Once, OpenSessionRequest, Session

_is_write: Final = attrgetter("is_write")


class BatchCall(RoutedCall):
    """Operations that do not block."""

    _started_batch: "ShardBatch | None" = None

    async def start(self) -> None:
        """Send an atomic batch without waiting, so that the caller can work until `finish`."""
        while True:
            route, _ = self._select_route([])
            self._started_batch = ShardBatch(route, self._ops, self._deadline)
            try:
                return await self._started_batch.start()
            except StaleRouteError:
                self.close()

    async def finish(self) -> list[Any]:
        if self._started_batch is not None:
            self._deadline.reset()  # The caller's work since `start` does not count.
        return await super().finish()

    def close(self) -> None:
        """Cancel a batch that was started and not finished."""
        if self._started_batch is not None:
            self._started_batch.close()
            self._started_batch = None

    async def _call_shard(self, route: Route, ops: list[Op[Any]]) -> list[Any]:
        spans_slots = route.is_sharded and not self._is_atomic and len(ops) > 1
        batch = self._started_batch or ShardBatch(route, ops, self._deadline, spans_slots)
        self._started_batch = None
        return await batch.finish()


class ShardBatch:
    """One batch on one shard."""

    def __init__(
        self, route: Route, ops: list[Op[Any]], deadline: Deadline, spans_slots: bool = False
    ) -> None:
        self._route = route
        self._nodes = route.shard.nodes
        self._ops = ops
        self._deadline = deadline
        is_write = any(map(_is_write, ops))
        self._retry_state = RetryState(self._nodes, deadline, is_write=is_write, route=route)
        # A batch spans slots only in a session, which costs a log entry that plain reads avoid.
        is_parallel_read = (
            spans_slots
            and len(ops) <= MAX_PARALLEL_READS
            and all(op.operation.HasField("read") for op in ops)
        )
        self._method = "Streams/ParallelRead" if is_parallel_read else "Streams/Batch"
        self._needs_session = is_write or (spans_slots and not is_parallel_read)
        self._session: Once | None = None
        self._call: ResponseStream | None = None

    async def start(self) -> None:
        self._call = await self._send_batch()
        await self._nodes.transport.flush_requests()

    async def finish(self) -> list[Any]:
        try:
            while True:
                try:
                    call, self._call = self._call or await self._send_batch(), None
                    return decode_outcomes(self._ops, await collect_responses(call))
                except InterruptedCallError as error:
                    self._retry_state.record_failure(error)
                except CommandError as error:
                    if error.kind == "NOSESSION":
                        self._session = None
                    if self._retry_state.is_uncertain and error.kind != "MOVED":
                        raise UncertainError(f"an earlier attempt may have run: {error}") from error
                    if error.kind != "NOSESSION":
                        raise
        finally:
            self.close()

    def close(self) -> None:
        """Cancel the call and release the session.

        The session's next batch confirms this sequence number, so a delayed copy of this batch can
        no longer run.
        """
        if self._call is not None:
            self._call.cancel()
        if self._session is not None:
            self._route.shard.idle_sessions.append(self._session)
        self._call = self._session = None

    async def _send_batch(self) -> ResponseStream:
        if self._needs_session and self._session is None:
            try:
                session = self._route.shard.idle_sessions.pop()
            except IndexError:
                session = await self._open_session()
            self._session = session
            session.confirmed = sequence = session.sequence
            session.sequence = sequence + 1
        address = await self._retry_state.select_next_address()
        request = build_batch_request(self._ops, self._nodes.cluster_version, self._session)
        timeout = self._deadline.get_remaining_seconds()
        return self._nodes.transport.call(address, self._method, request, BatchResponse, timeout)

    async def _open_session(self) -> Once:
        retry_state = RetryState(self._nodes, self._deadline, route=self._route)
        (session,) = await retry_state.call_with_retries(
            "Streams/OpenSession", OpenSessionRequest(), Session
        )
        return Once(session=session.id)
