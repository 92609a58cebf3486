"""The operation table: converts request messages to commands, and replies to responses."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, NamedTuple, TypeVar, cast

from google.protobuf.message import Message

from tidelog.v1.streams_pb2 import AppendRequest, AppendResponse
from tidelog_node.commands.request import Request
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.frontends.grpc import requests, responses
from tidelog_node.frontends.grpc.columns import REQUEST_TOO_LARGE, fill_append_batch
from tidelog_node.frontends.grpc.errors import build_error_message
from tidelog_node.limits import MAX_ARGUMENTS, MAX_REQUEST_BYTES
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.entry_body import check_entry_size, encode_body
from tidelog_node.protocol.replies import AppendBatchReply, CommandError, IdRange, Reply
from tidelog_node.state_machine import command_table

_RequestT = TypeVar("_RequestT", bound=Message)
_ResultT = TypeVar("_ResultT")

# The approximate cost of converting one operation or entry message, in `Preemption` units.
MESSAGE_WORK_UNITS: Final = 5

# The bytes that an argument takes in the log, in addition to its content.
_ARGUMENT_OVERHEAD_BYTES: Final = 8
# Each entry may need its own ID range in the response, which must fit in one message.
_MAX_TYPED_ENTRIES: Final = 100_000


class OperationCodec(NamedTuple):
    """Converts one operation between its protobuf messages and commands."""

    # Takes the database and the request message.
    parse_request: Callable[[int, Any, Preemption | None], Iterable[Request]]
    # Takes the request message and the commands' replies. Raises the error of a failed operation.
    build_responses: Callable[[Any, list[Reply]], Iterator[Message]]


def parse_command(
    db: int, args: requests.CommandArgs, preemption: Preemption | None = None
) -> Request:
    if len(args) > MAX_ARGUMENTS:
        raise CommandError(REQUEST_TOO_LARGE)
    return command_table.parse_request(db, args, preemption)


def estimate_log_bytes(step: Request) -> int:
    """Return the approximate size of `step` in the log."""
    if isinstance(step, AppendBatch):
        return step.get_size_bytes() + sum(map(len, step.span_keys))
    return sum(map(len, step.args)) + _ARGUMENT_OVERHEAD_BYTES * len(step.args)


def _create_command_codec(
    encode_args: Callable[[_RequestT], requests.CommandArgs],
    build_responses: Callable[[_RequestT, _ResultT], Iterator[Message]],
) -> OperationCodec:
    """Return the codec of an operation that maps to exactly one command."""
    return _create_preemptible_codec(lambda request, _: encode_args(request), build_responses)


def _create_preemptible_codec(
    encode_args: Callable[[_RequestT, Preemption | None], requests.CommandArgs],
    build_responses: Callable[[_RequestT, _ResultT], Iterator[Message]],
) -> OperationCodec:
    """Like `_create_command_codec`, for a request whose ID list may take long to encode."""

    def parse_request(db: int, request: _RequestT, preemption: Preemption | None) -> list[Request]:
        return [parse_command(db, encode_args(request, preemption), preemption)]

    def build_command_responses(request: _RequestT, replies: list[Reply]) -> Iterator[Message]:
        if isinstance(replies[0], CommandError):
            raise CommandError(replies[0].text)
        return build_responses(request, cast(_ResultT, replies[0]))

    return OperationCodec(parse_request, build_command_responses)


def _parse_append_request(
    db: int, request: AppendRequest, preemption: Preemption | None
) -> Iterator[Request]:
    """Yield the commands of an append. Consecutive entries with generated IDs form one batch."""
    key, producer = request.stream, request.producer
    options = requests.encode_append_options(request)
    entries = request.entries[: _MAX_TYPED_ENTRIES + 1]
    if len(entries) > _MAX_TYPED_ENTRIES:
        raise CommandError(REQUEST_TOO_LARGE)
    batch = AppendBatch(db, options)
    if request.HasField("packed"):
        packed = request.packed
        if entries or producer or packed.ids:
            raise CommandError(b"ERR packed entries take no IDs, producer or other entries")
        fill_append_batch(batch, key, packed.field_counts, packed.sizes, packed.data)
    for entry in entries:
        if preemption is not None:
            preemption.add_work(MESSAGE_WORK_UNITS)
        id_args = requests.encode_entry_id_args(request, entry)
        fields = requests.encode_fields(entry.fields)
        if id_args == [b"*"]:
            if len(fields) > MAX_ARGUMENTS or batch.get_size_bytes() > MAX_REQUEST_BYTES:
                raise CommandError(REQUEST_TOO_LARGE)
            check_entry_size(fields)
            batch.add_entry(key, encode_body(fields))
            continue
        if batch.entry_count:
            yield batch
            batch = AppendBatch(db, options)
        yield parse_command(db, [b"XADD", key, *options, *id_args, *fields], preemption)
    if batch.entry_count:
        yield batch


def _build_append_response(request: AppendRequest, replies: list[Reply]) -> Iterator[Message]:
    response = AppendResponse()
    first_error: CommandError | None = None
    # Each is [ms, first seq, count].
    id_ranges: list[list[int]] = []
    entry_index = 0
    for reply in replies:
        for part in reply.parts if isinstance(reply, AppendBatchReply) else [reply]:
            if isinstance(part, IdRange):
                id_ranges.append([part.ms, part.seq, part.count])
                entry_index += part.count
                continue
            if isinstance(part, bytes):
                ms, seq = map(int, part.split(b"-"))
                if (
                    id_ranges
                    and id_ranges[-1][0] == ms
                    and id_ranges[-1][1] + id_ranges[-1][2] == seq
                ):
                    id_ranges[-1][2] += 1
                else:
                    id_ranges.append([ms, seq, 1])
            elif isinstance(part, CommandError):
                first_error = first_error or part
                response.refused.append(entry_index)
            entry_index += 1
    if first_error is not None:
        if not id_ranges:
            raise CommandError(first_error.text)
        response.refusal.CopyFrom(build_error_message(first_error))
    for ms, seq, count in id_ranges:
        response.ids.add(ms=ms, seq=seq, count=count)
    return iter([response])


# Keyed by the field names of the `Operation` message.
OPERATIONS: Final = {
    "append": OperationCodec(_parse_append_request, _build_append_response),
    "length": _create_command_codec(requests.encode_length, responses.build_count),
    "range": _create_command_codec(requests.encode_range, responses.build_range_pages),
    "read": _create_command_codec(requests.encode_read, responses.build_read_pages),
    "trim": _create_command_codec(requests.encode_trim, responses.build_count),
    "delete_entries": _create_preemptible_codec(
        requests.encode_delete_entries, responses.build_deletions
    ),
    "describe_stream": _create_command_codec(
        requests.encode_describe_stream, responses.build_stream_info
    ),
    "list_streams": _create_command_codec(
        requests.encode_list_streams, responses.build_stream_list
    ),
    "delete_streams": _create_command_codec(requests.encode_delete_streams, responses.build_count),
    "set_last_id": _create_command_codec(requests.encode_set_last_id, responses.build_empty),
    "configure_idempotency": _create_command_codec(
        requests.encode_configure_idempotency, responses.build_empty
    ),
    "record_idempotency_key": _create_command_codec(
        requests.encode_record_idempotency_key, responses.build_empty
    ),
    "create_group": _create_command_codec(requests.encode_create_group, responses.build_empty),
    "set_group_position": _create_command_codec(
        requests.encode_set_group_position, responses.build_empty
    ),
    "destroy_group": _create_command_codec(requests.encode_destroy_group, responses.build_count),
    "list_groups": _create_command_codec(requests.encode_list_groups, responses.build_group_list),
    "create_consumer": _create_command_codec(
        requests.encode_create_consumer, responses.build_count
    ),
    "delete_consumer": _create_command_codec(
        requests.encode_delete_consumer, responses.build_count
    ),
    "list_consumers": _create_command_codec(
        requests.encode_list_consumers, responses.build_consumer_list
    ),
    "read_group": _create_command_codec(requests.encode_read_group, responses.build_read_pages),
    "ack": _create_preemptible_codec(requests.encode_ack, responses.build_count),
    "ack_and_delete": _create_preemptible_codec(
        requests.encode_ack_and_delete, responses.build_deletions
    ),
    "nack": _create_preemptible_codec(requests.encode_nack, responses.build_count),
    "extend": _create_preemptible_codec(requests.encode_extend, responses.build_extend_result),
    "commit": _create_preemptible_codec(requests.encode_commit, responses.build_commit_result),
    "list_locked_keys": _create_command_codec(
        requests.encode_list_locked_keys, responses.build_locked_key_list
    ),
    "summarize_pending": _create_command_codec(
        requests.encode_summarize_pending, responses.build_pending_summary
    ),
    "list_pending": _create_command_codec(
        requests.encode_list_pending, responses.build_pending_list
    ),
    "claim": _create_preemptible_codec(requests.encode_claim, responses.build_claim_result),
    "auto_claim": _create_command_codec(
        requests.encode_auto_claim, responses.build_auto_claim_result
    ),
    "set_policy": _create_command_codec(requests.encode_set_policy, responses.build_empty),
    "get_policy": _create_command_codec(
        requests.encode_get_policy, responses.build_effective_policy
    ),
    "list_policies": _create_command_codec(
        requests.encode_list_policies, responses.build_policy_list
    ),
    "delete_policy": _create_command_codec(requests.encode_delete_policy, responses.build_count),
    "schedule": _create_command_codec(requests.encode_schedule, responses.build_schedule_handle),
    "list_scheduled": _create_command_codec(
        requests.encode_list_scheduled, responses.build_scheduled_pages
    ),
    "unschedule": _create_preemptible_codec(requests.encode_unschedule, responses.build_count),
    "set_recurring": _create_command_codec(requests.encode_set_recurring, responses.build_count),
    "list_recurring": _create_command_codec(
        requests.encode_list_recurring, responses.build_recurring_list
    ),
    "delete_recurring": _create_command_codec(
        requests.encode_delete_recurring, responses.build_count
    ),
    "redrive": _create_command_codec(requests.encode_redrive, responses.build_redrive_result),
}
