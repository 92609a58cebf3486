"""Serves the long-lived streaming reads: Tail and Consume."""

import asyncio
from copy import deepcopy
from typing import Any, Final

from google.protobuf.message import Message

from tidelog.v1.entries_pb2 import Page
from tidelog.v1.groups_pb2 import ConsumeRequest, ConsumeResponse
from tidelog.v1.streams_pb2 import TailRequest
from tidelog_node.frontends.grpc.batches import execute_operations
from tidelog_node.frontends.grpc.call import Call
from tidelog_node.frontends.grpc.operations import parse_command
from tidelog_node.frontends.grpc.pages import (
    build_multi_stream_pages,
    build_pages,
    count_entries,
    get_last_id,
)
from tidelog_node.frontends.grpc.tasks import wait_for_first
from tidelog_node.protocol.entry_id import create_id, format_id
from tidelog_node.protocol.replies import CommandError, EntriesByStream, Reply

# The maximum number of entries per read. It bounds the memory that a stalled call retains.
_MAX_READ_COUNT: Final = 5000
_PROGRESS_DELAY_SECONDS: Final = 0.01
_UNBLOCK_RETRY_SECONDS: Final = 0.005


async def serve_tail(call: Call) -> None:
    request: TailRequest = await call.receive_first()
    position, key = request.position, request.position.stream
    after_id = create_id(position.after.ms, position.after.seq)
    starts_at_end = position.only_new or position.last
    if starts_at_end and (newest_id := await _get_newest_id(call, key)) is not None:
        after_id = newest_id - position.last
    await call.send(Page(stream=key))
    while True:
        after_id = await _send_next_entries(call, key, after_id, request.packed)


async def _get_newest_id(call: Call, key: bytes) -> int | None:
    reply = await call.execute(
        parse_command(call.db, [b"XREVRANGE", key, b"+", b"-", b"COUNT", b"1"])
    )
    page = next(build_pages(key, reply, packed=True), None)
    return None if page is None else get_last_id(page, 0)


async def _send_next_entries(call: Call, key: bytes, after_id: int, packed: bool) -> int:
    """Block for entries after `after_id`, send them, and return the last ID sent.

    This is a separate function so that the pages are freed before the next read blocks.
    """
    options = [b"COUNT", b"%d" % _MAX_READ_COUNT, b"BLOCK", b"0"]
    reply = await call.execute(
        parse_command(call.db, [b"XREAD", *options, b"STREAMS", key, format_id(after_id)])
    )
    await call.reserve_response()
    for page in build_multi_stream_pages(reply, packed):
        after_id = get_last_id(page, after_id)
        await call.send(page)
    call.release_response()
    return after_id


async def serve_consume(call: Call) -> None:
    first_request: ConsumeRequest = await call.receive_first()
    if not first_request.HasField("start"):
        raise CommandError(b"ERR the first message must hold start")
    consume_call = _ConsumeCall(call, first_request.start)
    coroutines = [
        consume_call.receive_requests(first_request),
        consume_call.deliver_entries(),
        consume_call.report_progress(),
    ]
    if first_request.start.report_empty:
        coroutines.append(consume_call.report_empty_reads())
    del first_request
    await wait_for_first([asyncio.create_task(coroutine) for coroutine in coroutines])


def _omit_empty_histories(reply: Reply) -> None:
    """Omit the delivery columns if all entries are new, as zeros cost time on both sides."""
    if isinstance(reply, EntriesByStream):
        streams: list[tuple[bytes, Any]] = reply.streams
        for _, entries in streams:
            if entries and not entries.claim_history:
                entries.claim_history = None


class _ConsumeCall:
    """The state of one Consume call, shared by concurrent tasks.

    `receive_requests` applies acks and adds credit, `deliver_entries` spends the credit, and
    `report_progress` tells the client which acks are committed. `report_empty_reads` is optional.
    """

    def __init__(self, call: Call, start: ConsumeRequest.Start) -> None:
        self._call = call
        # Copy it, because a submessage keeps its whole parent message in memory.
        self._start = deepcopy(start)
        self._streams = [start.stream, *start.lower_priority_streams]
        self._group = start.group
        self._read_args = [b"XREADGROUP", b"GROUP", start.group, start.consumer]
        self._read_args += [b"WITHDELIVERIES"] * start.with_deliveries
        self._is_packed = start.packed
        self._omits_empty_histories = start.packed and not start.HasField("claim_idle_ms")
        self._is_half_closed = False
        self._is_reading = False
        self._has_unreported_read = asyncio.Event()
        self._credit = 0
        self._credit_added = asyncio.Event()
        self._applied_ack_count = 0
        self._reported_ack_count = 0
        self._progress_changed = asyncio.Event()
        self._send_lock = asyncio.Lock()

    async def receive_requests(self, message: ConsumeRequest | None) -> None:
        while message is not None:
            # The acks are submitted just before the read that this wakes, so one commit covers
            # both.
            self._credit += message.credit
            self._credit_added.set()
            await self._apply_acknowledgements(message)
            if message.repeat_read:
                self._call.unblock(None)
            message = None  # It may be large, and the next message may arrive much later.
            message = await self._call.receive()
            if message is not None and message.HasField("start"):
                raise CommandError(b"ERR only the first message may hold start")
        await self._finish_read()
        # Hold the lock until the call ends, so that no task is cancelled in the middle of a send.
        await self._send_lock.acquire()
        await self._send_progress()

    async def _finish_read(self) -> None:
        """Stop reading. Cancelling a read instead could leave entries pending and unsent."""
        self._is_half_closed = True
        while self._is_reading:
            # This has no effect on a read that has not blocked yet, so repeat it.
            self._call.unblock(None)
            await asyncio.sleep(_UNBLOCK_RETRY_SECONDS)

    async def report_progress(self) -> None:
        while True:
            await self._progress_changed.wait()
            # A page usually reports the progress during this delay, which saves a message.
            await asyncio.sleep(_PROGRESS_DELAY_SECONDS)
            self._progress_changed.clear()
            async with self._send_lock:
                await self._send_progress()

    async def report_empty_reads(self) -> None:
        while True:
            await self._has_unreported_read.wait()
            # Polling needs no extra read, and a busy consumer's read ends during this delay.
            await asyncio.sleep(_PROGRESS_DELAY_SECONDS)
            async with self._send_lock:
                if self._call.is_blocked():
                    self._has_unreported_read.clear()
                    await self._send_response(ConsumeResponse(empty=True))

    async def deliver_entries(self) -> None:
        start = self._start
        for stream in [] if start.skip_pending else self._streams:
            after_id = 0
            while (last_id := await self._read_and_send([], [stream], after_id)) != after_id:
                after_id = last_id
        options = [b"BLOCK", b"0"] + [b"NOACK"] * start.no_ack
        if start.HasField("claim_idle_ms"):
            options += [b"CLAIM", b"%d" % start.claim_idle_ms]
        while True:
            await self._read_and_send(options, self._streams, None)

    async def _read_and_send(
        self, options: list[bytes], streams: list[bytes], pending_after_id: int | None
    ) -> int:
        """Send the next entries of `streams`: new ones if `pending_after_id` is None.

        Otherwise send the consumer's pending entries after that ID, and return the last one's ID.
        """
        while self._credit == 0 or self._is_half_closed:
            self._credit_added.clear()
            await self._credit_added.wait()
        last_id, was_pending = pending_after_id or 0, pending_after_id is not None
        args = self._read_args + options
        args += [b"COUNT" if len(streams) == 1 else b"MAXCOUNT"]
        args += [b"%d" % min(self._credit, _MAX_READ_COUNT), b"STREAMS", *streams]
        args += [format_id(last_id) if was_pending else b">"] * len(streams)
        self._is_reading = True
        self._has_unreported_read.set()
        reply = await self._call.execute(parse_command(self._call.db, args))
        self._has_unreported_read.clear()
        self._credit -= count_entries(reply)
        if self._omits_empty_histories:
            _omit_empty_histories(reply)
        await self._call.reserve_response()
        for page in build_multi_stream_pages(reply, self._is_packed):
            if was_pending:
                last_id = get_last_id(page, last_id)
            async with self._send_lock:
                await self._send_response(ConsumeResponse(page=page, was_pending=was_pending))
        self._call.release_response()
        self._is_reading = False
        return last_id

    async def _apply_acknowledgements(self, message: Any) -> None:
        operations: list[tuple[str, Message]] = []
        for name in ("ack", "nack"):
            if message.HasField(name):
                request = getattr(message, name)
                request.group = self._group
                if request.stream not in self._streams:
                    request.stream = self._streams[0]
                operations.append((name, request))
        if not operations:
            return
        for (reply,) in await execute_operations(self._call, operations):
            if isinstance(reply, CommandError):
                raise CommandError(reply.text)
        self._applied_ack_count += 1
        self._progress_changed.set()

    async def _send_progress(self) -> None:
        if self._reported_ack_count < self._applied_ack_count:
            await self._send_response(ConsumeResponse())

    async def _send_response(self, response: ConsumeResponse) -> None:
        response.settled = self._reported_ack_count = self._applied_ack_count
        await self._call.send(response)
