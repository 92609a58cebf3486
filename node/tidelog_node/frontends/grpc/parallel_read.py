"""Serves ParallelRead: independent reads, which may name different slots and may block."""

import asyncio
from typing import Final

from google.protobuf.message import Message

from tidelog.v1.service_pb2 import BatchRequest
from tidelog_node.frontends.grpc.batches import execute_operations, send_batch_responses
from tidelog_node.frontends.grpc.call import Call
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.replication.quorum_errors import NOT_EXECUTED, OUTCOME_UNKNOWN

_MAX_OPERATIONS: Final = 1000
# A task's first step parses and submits its read, so other clients are served between this many.
_STARTS_PER_SLICE: Final = 50
_UNBLOCK_RETRY_SECONDS: Final = 0.005
_NOT_EXECUTED_PREFIXES: Final = (b"NOQUORUM", b"TRYAGAIN")
_INVALID_REQUEST: Final = (
    b"ERR ParallelRead takes 1 to %d read or read_group operations, and no once" % _MAX_OPERATIONS
)


async def serve_parallel_read(call: Call) -> None:
    batch: BatchRequest = await call.receive_first()
    if batch.HasField("once") or not 1 <= len(batch.operations) <= _MAX_OPERATIONS:
        raise CommandError(_INVALID_REQUEST)
    operations: list[tuple[str, Message]] = []
    for operation in batch.operations:
        name = operation.WhichOneof("request")
        if name not in ("read", "read_group"):
            raise CommandError(_INVALID_REQUEST)
        operations.append((name, getattr(operation, name)))
    replies = await _execute_reads(call, operations)
    _check_quorum_errors(replies)
    await send_batch_responses(call, operations, [[reply] for reply in replies])


async def _execute_reads(call: Call, operations: list[tuple[str, Message]]) -> list[Reply]:
    async with asyncio.TaskGroup() as task_group:
        reads = []
        for operation in operations:
            reads.append(task_group.create_task(_execute_read(call, operation)))
            if len(reads) % _STARTS_PER_SLICE == 0:
                await asyncio.sleep(0)
        half_close = task_group.create_task(call.wait_for_input())
        await asyncio.wait([*reads, half_close], return_when=asyncio.FIRST_COMPLETED)
        half_close.cancel()
        # This has no effect on a read that has not blocked yet, so repeat it.
        while pending_reads := [read for read in reads if not read.done()]:
            call.unblock(None if call.node.is_available else NOT_EXECUTED)
            await asyncio.wait(pending_reads, timeout=_UNBLOCK_RETRY_SECONDS)
    return [read.result() for read in reads]


async def _execute_read(call: Call, operation: tuple[str, Message]) -> Reply:
    try:
        return (await execute_operations(call, [operation]))[0][0]
    except CommandError as error:
        return error


def _check_quorum_errors(replies: list[Reply]) -> None:
    """Fail the whole call if the client must repeat a read on another node."""
    errors = [
        reply
        for reply in replies
        if isinstance(reply, CommandError)
        and reply.text.startswith((*_NOT_EXECUTED_PREFIXES, b"UNCERTAIN"))
    ]
    if errors:
        has_no_effect = len(errors) == len(replies) and all(
            error.text.startswith(_NOT_EXECUTED_PREFIXES) for error in errors
        )
        raise CommandError((errors[0] if has_no_effect else OUTCOME_UNKNOWN).text)
