"""Runs blocking reads, across failovers and slot moves.

A blocking read has no sequence number, so it is not deduplicated. Instead, `Op.recover` makes the
entries of an interrupted attempt available again.
"""

import math
import time
from typing import Any

from tidelog import _wire as wire
from tidelog._batch_call import BatchCall
from tidelog._calls import BidiStream, InterruptedCallError, collect_responses
from tidelog._failover import Deadline, RetryState
from tidelog._op import Op, build_batch_request, decode_outcomes, get_request, unwrap_outcome
from tidelog._routed_call import MAX_PARALLEL_READS, RoutedCall
from tidelog._routing import Route, Router
from tidelog._transport import Transport
from tidelog.ids import EntryId
from tidelog.v1.service_pb2 import BatchRequest, BatchResponse, Operation
from tidelog.v1.streams_pb2 import Position, ReadRequest


class BlockingRead(RoutedCall):
    """One read for each slot. When one of them ends, the others stop blocking."""

    _max_ops_per_call = MAX_PARALLEL_READS

    def __init__(
        self,
        transport: Transport,
        router: Router,
        ops: list[Op[Any]],
        deadline: Deadline,
        block_ms: int,
    ) -> None:
        super().__init__(transport, router, ops, deadline, is_atomic=len(ops) == 1)
        self._block_deadline = time.monotonic() + block_ms / 1000 if block_ms else math.inf
        self._is_ending = False
        self._routes: set[Route] = set()
        self._open_calls: set[BidiStream] = set()

    async def _run_operations(self, indexes: list[int]) -> None:
        try:
            await super()._run_operations(indexes)
        finally:
            self._is_ending = True
            for route in self._routes.copy():
                route.is_cancelled = True
            for call in self._open_calls.copy():
                call.send(None)

    async def _call_shard(self, route: Route, ops: list[Op[Any]]) -> list[Any]:
        self._routes.add(route)
        try:
            outcomes = await self._read_with_failover(route, ops)
        finally:
            self._routes.remove(route)
        redirect = next(filter(route.is_redirect, outcomes), None)
        if redirect is None:
            return outcomes
        # The redirection also ended the other reads. Unless one has a result, all must block again.
        outcomes = [[] if route.is_redirect(outcome) else outcome for outcome in outcomes]
        return outcomes if any(outcomes) else [redirect] * len(ops)

    async def _follow_redirect(self, route: Route, delay_seconds: float) -> bool:
        self._extend_deadline()
        return await super()._follow_redirect(route, delay_seconds)

    def _extend_deadline(self) -> None:
        """The time spent blocking does not count towards the timeout."""
        now, deadline = time.monotonic(), self._deadline
        deadline.time = max(deadline.time, min(now, self._block_deadline) + deadline.timeout)

    async def _read_with_failover(self, route: Route, ops: list[Op[Any]]) -> list[Any]:
        nodes = route.shard.nodes
        retry_state = RetryState(nodes, self._deadline, is_write=ops[0].is_write, route=route)
        while retry_state.is_uncertain or not self._is_ending:
            address = await retry_state.select_next_address()
            if retry_state.is_uncertain and nodes.cluster_version >= 2:
                for op in ops:
                    if op.recover is not None:
                        await op.recover()
            if route.is_sharded:
                await self._resolve_new_positions(ops)
            request = build_batch_request(ops, nodes.cluster_version)
            try:
                return decode_outcomes(ops, await self._send_request(address, request))
            except InterruptedCallError as error:
                retry_state.record_failure(error)
                self._extend_deadline()
        return [[] for _ in ops]

    async def _send_request(self, address: str, request: BatchRequest) -> list[BatchResponse]:
        block_ms, timeout = 0, None
        if self._block_deadline < math.inf:
            block_ms = max(math.ceil((self._block_deadline - time.monotonic()) * 1000), 1)
            timeout = block_ms / 1000 + self._deadline.timeout
        for operation in request.operations:
            get_request(operation).block_ms = block_ms
        if self._is_atomic:
            return await collect_responses(
                self._transport.call(address, "Streams/Batch", request, BatchResponse, timeout)
            )
        call = self._transport.open_stream(address, "Streams/ParallelRead", BatchResponse, timeout)
        call.send(request)
        self._open_calls.add(call)
        try:
            if self._is_ending:
                call.send(None)
            return await collect_responses(call)
        finally:
            self._open_calls.remove(call)
            call.cancel()

    async def _resolve_new_positions(self, ops: list[Op[Any]]) -> None:
        """Replace "new" by an ID. After a move, "new" would skip the entries appended meanwhile."""
        positions = [
            position for op in ops for position in op.operation.read.streams if position.only_new
        ]
        if not positions:
            return
        last_entry_reads: list[Op[Any]] = []
        for position in positions:
            request = ReadRequest(
                streams=[Position(stream=position.stream, last=True)], packed=True
            )
            last_entry_reads.append(Op(Operation(read=request), wire.decode_entries, None))
        outcomes = await BatchCall(
            self._transport, self._router, last_entry_reads, self._deadline, is_atomic=False
        ).finish()
        for position, entries in zip(positions, map(unwrap_outcome, outcomes), strict=True):
            position.after.CopyFrom(wire.encode_id(entries[0].id if entries else EntryId(0)))
