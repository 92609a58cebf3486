"""Serves single operations, batches, and the sessions that make batches safe to retry."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Final

from google.protobuf.message import Message

from tidelog.v1.service_pb2 import BatchRequest, BatchResponse, Once, Session
from tidelog.v1.streams_pb2 import EmptyResponse
from tidelog_node.commands.generic import ScanPage
from tidelog_node.commands.request import Request
from tidelog_node.commands.stream.results import (
    AutoClaimResult,
    ClaimResult,
    PendingEntriesPage,
    PendingSummary,
)
from tidelog_node.frontends.grpc.call import Call
from tidelog_node.frontends.grpc.columns import PAGE_BYTES, REQUEST_TOO_LARGE
from tidelog_node.frontends.grpc.errors import build_error_message
from tidelog_node.frontends.grpc.idempotency import set_default_ttl
from tidelog_node.frontends.grpc.operations import (
    MESSAGE_WORK_UNITS,
    OPERATIONS,
    estimate_log_bytes,
)
from tidelog_node.frontends.preemptible_call import call_preemptibly
from tidelog_node.limits import MAX_REQUEST_BYTES
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.replies import CommandError, Entries, EntriesByStream, Reply
from tidelog_node.state_machine.sessions import (
    IdempotentBatch,
    build_close_session,
    build_idempotent_batch,
    build_open_session,
)
from tidelog_node.state_machine.transaction import CommandBatch, Transaction, build_transaction

_MAX_OPERATIONS: Final = 100_000
# Other clients are served between responses, so this bounds the time that one takes to build.
_MAX_RESULTS_PER_RESPONSE: Final = 1000
# A larger request is parsed in time slices, so that it cannot delay other clients.
_LARGE_REQUEST_BYTES: Final = 4096
# An upper bound on what a result adds to the size of its message.
_RESULT_OVERHEAD_BYTES: Final = 16


async def serve_operation(name: str, call: Call) -> None:
    await _execute_and_respond(call, name, await call.receive_first())


async def serve_append_stream(call: Call) -> None:
    while (request := await call.receive()) is not None:
        await _execute_and_respond(call, "append", request)
        del request  # It may be large, and the next message may arrive much later.


async def serve_batch(call: Call) -> None:
    batch: BatchRequest = await call.receive_first()
    messages = batch.operations[: _MAX_OPERATIONS + 1]
    if len(messages) > _MAX_OPERATIONS:
        raise CommandError(REQUEST_TOO_LARGE)
    operations: list[tuple[str, Message]] = []
    for operation in messages:
        name = operation.WhichOneof("request")
        if name is None:
            raise CommandError(b"ERR an operation is empty, or unknown to this version")
        operations.append((name, getattr(operation, name)))
    replies = await execute_operations(
        call, operations, batch.once if batch.HasField("once") else None
    )
    await send_batch_responses(call, operations, replies)


async def send_batch_responses(
    call: Call, operations: list[tuple[str, Message]], replies: list[list[Reply]]
) -> None:
    if _may_be_large(replies):
        await call.reserve_response()
    response, result_count, response_bytes = BatchResponse(), 0, 0
    for index, (name, request) in enumerate(operations):
        messages: Iterator[Message]
        try:
            messages = OPERATIONS[name].build_responses(request, replies[index])
        except CommandError as error:
            name, messages = "error", iter([build_error_message(error)])
        for message in messages:
            result_bytes = message.ByteSize() + _RESULT_OVERHEAD_BYTES
            if result_count == _MAX_RESULTS_PER_RESPONSE or (
                result_count and response_bytes + result_bytes > PAGE_BYTES
            ):
                await call.send(response)
                response, result_count, response_bytes = BatchResponse(), 0, 0
            fields: dict[str, Any] = {"index": index, name: message}
            response.results.add(**fields)
            result_count += 1
            response_bytes += result_bytes
    await call.send(response)
    call.release_response()


async def serve_open_session(call: Call) -> None:
    await call.receive_first()
    session_id: Any = await call.execute_unchecked(build_open_session())
    await call.send(Session(id=session_id))


async def serve_close_session(call: Call) -> None:
    session: Session = await call.receive_first()
    await call.execute_unchecked(build_close_session(session.id))
    await call.send(EmptyResponse())


async def execute_operations(
    call: Call, operations: list[tuple[str, Message]], once: Once | None = None
) -> list[list[Reply]]:
    """Execute the (name, request message) pairs atomically. Return the replies of each one.

    With `once`, the batch is deduplicated within its session.
    """
    is_slow = call.get_request_bytes() > _LARGE_REQUEST_BYTES
    cluster_version = call.node.cluster_version
    for name, message in operations:
        set_default_ttl(message, cluster_version)
        # Resolving a time zone takes milliseconds.
        is_slow |= name == "set_recurring"
    if is_slow:
        parsed = await call_preemptibly(partial(_build_request, call.db, operations, once))
    else:
        parsed = _build_request(call.db, operations, once, None)
    request, steps_by_operation = parsed
    reply: Any = await call.execute(request)
    if isinstance(request, IdempotentBatch):
        request.check_redirection(reply)
    return _split_replies(request, steps_by_operation, reply)


def _split_replies(
    request: Request, steps_by_operation: list[list[Request]], reply: Any
) -> list[list[Reply]]:
    replies: list[Reply] = reply if isinstance(request, CommandBatch) else [reply]
    replies_by_operation: list[list[Reply]] = []
    start = 0
    for steps in steps_by_operation:
        reply_count = len(steps)
        if isinstance(request, Transaction):
            # It returns one reply per entry of an append batch, not one for the whole batch.
            reply_count = sum([step.get_command_count() for step in steps])
        replies_by_operation.append(replies[start : start + reply_count])
        start += reply_count
    return replies_by_operation


def _build_request(
    db: int, operations: list[tuple[str, Message]], once: Once | None, preemption: Preemption | None
) -> tuple[Request, list[list[Request]]]:
    """Return one request that executes all of `operations`, and the commands of each operation."""
    steps_by_operation = _parse_operations(db, operations, preemption)
    steps = [step for operation_steps in steps_by_operation for step in operation_steps]
    request: Request
    if once is not None:
        request = build_idempotent_batch(
            db, once.session, once.sequence, once.confirmed, steps, preemption
        )
    elif len(steps) == 1:
        request = steps[0]
    else:
        request = build_transaction(db, steps, None, preemption)
    return request, steps_by_operation


def _parse_operations(
    db: int, operations: list[tuple[str, Message]], preemption: Preemption | None
) -> list[list[Request]]:
    steps_by_operation: list[list[Request]] = []
    total_bytes = 0
    for name, request in operations:
        steps_by_operation.append([])
        for step in OPERATIONS[name].parse_request(db, request, preemption):
            total_bytes += estimate_log_bytes(step)
            if total_bytes > MAX_REQUEST_BYTES:
                raise CommandError(REQUEST_TOO_LARGE)
            steps_by_operation[-1].append(step)
            if preemption is not None:
                preemption.add_work(MESSAGE_WORK_UNITS)
    return steps_by_operation


async def _execute_and_respond(call: Call, name: str, request: Message) -> None:
    (replies,) = await execute_operations(call, [(name, request)])
    if _may_be_large([replies]):
        await call.reserve_response()
    for response in OPERATIONS[name].build_responses(request, replies):
        await call.send(response)
    call.release_response()


def _may_be_large(replies: list[list[Reply]]) -> bool:
    """Only then is memory reserved, so an append or an ack never waits behind slow readers."""
    return len(replies) > _MAX_RESULTS_PER_RESPONSE or any(
        _is_unbounded(reply) for operation_replies in replies for reply in operation_replies
    )


def _is_unbounded(reply: Reply) -> bool:
    return isinstance(
        reply,
        (
            Entries,
            EntriesByStream,
            AutoClaimResult,
            ClaimResult,
            PendingEntriesPage,
            PendingSummary,
            ScanPage,
            list,
        ),
    )
