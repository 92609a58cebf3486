"""An operation, the hash slot that it belongs to, and its encoding in a batch."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final, Generic, TypeVar

from tidelog._wire import decode_name
from tidelog.errors import CommandError, CrossSlotError, TidelogError, create_error
from tidelog.slots import get_slot
from tidelog.v1.service_pb2 import BatchRequest, BatchResponse, Once, Operation

T = TypeVar("T")

#: Stands for the slot of an operation that has no stream, and that shard 1 serves.
GLOBAL_SLOT: Final = -1


@dataclass
class Op(Generic[T]):
    """An operation, with the function that decodes its response messages."""

    operation: Operation
    decode: Callable[[list[Any]], T]
    timeout: float | None
    is_write: bool = False
    #: For a blocking read, the maximum time to wait for entries. 0 means no limit.
    block_ms: int | None = None
    #: An error of this kind is decoded as an empty list of response messages.
    ignored_error_kind: str = ""
    #: The fields of the request that are omitted while the cluster is at version 1.
    version_2_fields: tuple[str, ...] = ()
    #: For a blocking read, runs before a retry if an attempt may have delivered entries.
    recover: Callable[[], Awaitable[None]] | None = None
    #: Runs instead of the operation if its streams are in several slots.
    run_across_slots: Callable[[], Awaitable[T]] | None = None


def get_request(operation: Operation) -> Any:
    return getattr(operation, str(operation.WhichOneof("request")))


def list_keys(op: Op[Any]) -> list[bytes]:
    """Return the names of the streams that `op` accesses."""
    name = str(op.operation.WhichOneof("request"))
    request = getattr(op.operation, name)
    match name:
        case "read" | "read_group":
            return [position.stream for position in request.streams]
        case "delete_streams":
            return list(request.streams)
        case "commit":
            return [request.stream, *(append.stream for append in request.appends)]
        case "redrive":
            return [request.stream, request.dead_letter_stream]
        case "set_policy" | "delete_policy" | "list_policies" | "list_streams":
            return []
    return [request.stream]


def get_common_slot(keys: Iterable[bytes]) -> int:
    """Return the slot of `keys`, or GLOBAL_SLOT if there are none. Raises `CrossSlotError`."""
    key_by_slot = {get_slot(key): key for key in dict.fromkeys(keys)}
    if len(key_by_slot) > 1:
        first, second, *_ = map(decode_name, key_by_slot.values())
        raise CrossSlotError(
            f"CROSSSLOT an atomic operation must stay in one hash slot, but {first!r} and "
            f"{second!r} are in different slots. Give the streams the same hash tag, as in "
            "'{orders}:new' and '{orders}:billed'"
        )
    return next(iter(key_by_slot), GLOBAL_SLOT)


def get_batch_slot(ops: list[Op[Any]]) -> int:
    """Return the slot in which `ops` can run atomically. Raises `CrossSlotError`."""
    if any(op.operation.HasField("list_streams") for op in ops):
        raise CrossSlotError("CROSSSLOT with shards, a pipeline cannot list streams")
    key_lists = list(map(list_keys, ops))
    if any(key_lists) and not all(key_lists):
        raise CrossSlotError(
            "CROSSSLOT with shards, an atomic pipeline cannot access both policies and streams"
        )
    return get_common_slot(key for keys in key_lists for key in keys)


def build_batch_request(
    ops: list[Op[Any]], cluster_version: int, once: Once | None = None
) -> BatchRequest:
    request = BatchRequest(operations=[op.operation for op in ops], once=once)
    if cluster_version < 2:
        for op, operation in zip(ops, request.operations, strict=True):
            for field_name in op.version_2_fields:
                get_request(operation).ClearField(field_name)
    return request


def decode_outcomes(ops: list[Op[T]], responses: list[BatchResponse]) -> list[T | TidelogError]:
    """Return the result or the error of each operation."""
    messages: dict[int, list[Any]] = {}
    errors: dict[int, TidelogError] = {}
    for response in responses:
        # Iterating over a repeated field itself is slow, because it ends with an exception.
        for result in response.results[:]:
            name: Any = result.WhichOneof("response")
            if name != "error":
                messages.setdefault(result.index, []).append(getattr(result, name))
            elif result.error.kind != ops[result.index].ignored_error_kind:
                errors[result.index] = create_error(result.error.code, result.error.message)
    outcomes: list[T | TidelogError] = []
    for index, op in enumerate(ops):
        try:
            outcomes.append(errors.get(index) or op.decode(messages.get(index, [])))
        except CommandError as error:
            outcomes.append(error)
    return outcomes


def unwrap_outcome(outcome: T | TidelogError) -> T:
    if isinstance(outcome, TidelogError):
        raise outcome
    return outcome
