"""Converts each command's reply to response messages.

Every public function takes the request message and the command's typed result.
"""

from collections.abc import Iterable, Iterator
from typing import Final, TypeVar

from google.protobuf.message import Message

from tidelog.v1 import delivery_pb2 as delivery
from tidelog.v1 import entries_pb2 as entries
from tidelog.v1 import groups_pb2 as groups
from tidelog.v1 import streams_pb2 as streams
from tidelog_node.commands.generic import ScanPage
from tidelog_node.commands.stream import results
from tidelog_node.commands.stream.delete import DELETED, NOT_FOUND, STILL_REFERENCED
from tidelog_node.commands.stream.recurring import RecurringScheduleInfo
from tidelog_node.frontends.grpc.columns import PAGE_BYTES
from tidelog_node.frontends.grpc.pages import build_entries, build_multi_stream_pages, build_pages
from tidelog_node.protocol.entry_id import MAX_ID_PART, EntryIdReply
from tidelog_node.protocol.replies import Entries, Reply

_Row = TypeVar("_Row", bound=Message | bytes)

_MAX_CHUNK_ROWS: Final = 2000
_DELETION_BY_CODE: Final = {
    NOT_FOUND: entries.DELETION_NOT_FOUND,
    DELETED: entries.DELETION_DELETED,
    STILL_REFERENCED: entries.DELETION_REFERENCED,
}


def _build_entry_id(entry_id: int) -> entries.EntryId:
    return entries.EntryId(ms=entry_id >> 64, seq=entry_id & MAX_ID_PART)


def _build_cursor(cursor: int) -> entries.EntryId | None:
    return _build_entry_id(cursor) if cursor else None


def _build_id_chunks(ids: list[EntryIdReply]) -> Iterator[list[entries.EntryId]]:
    return _split_into_chunks(_build_entry_id(reply.entry_id) for reply in ids)


def _split_into_chunks(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    """Yield `rows` in chunks that fit in one message. Without rows, yield one empty chunk."""
    chunk: list[_Row] = []
    chunk_bytes = 0
    for row in rows:
        row_bytes = len(row) if isinstance(row, bytes) else row.ByteSize()
        if chunk and (chunk_bytes + row_bytes > PAGE_BYTES or len(chunk) == _MAX_CHUNK_ROWS):
            yield chunk
            chunk, chunk_bytes = [], 0
        chunk.append(row)
        chunk_bytes += row_bytes
    yield chunk


def build_empty(request: Message, reply: Reply) -> Iterator[Message]:
    yield streams.EmptyResponse()


def build_count(request: Message, reply: int) -> Iterator[Message]:
    yield streams.CountResponse(count=reply)


def build_deletions(request: Message, reply: list[int]) -> Iterator[Message]:
    yield streams.DeletionsResponse(deletions=[_DELETION_BY_CODE[code] for code in reply])


def build_range_pages(request: streams.RangeRequest, reply: Entries) -> Iterator[Message]:
    return build_pages(request.stream, reply, request.packed)


def build_read_pages(
    request: streams.ReadRequest | groups.ReadGroupRequest, reply: Reply
) -> Iterator[Message]:
    return build_multi_stream_pages(reply, request.packed)


def build_stream_info(request: Message, info: results.StreamInfo) -> Iterator[Message]:
    stats, first, last = info.stats, info.first_entry, info.last_entry
    yield streams.StreamInfo(
        length=stats.length,
        last_id=_build_entry_id(stats.last_id),
        first_entry_id=None if first is None else _build_entry_id(first.entry_id),
        last_entry_id=None if last is None else _build_entry_id(last.entry_id),
        max_deleted_id=_build_entry_id(stats.max_deleted_id),
        entries_added=stats.entries_added,
        groups=info.group_count,
        idempotency=streams.IdempotencyInfo(
            duration_seconds=stats.idempotency_duration_seconds,
            max_keys=stats.idempotency_max_size,
            producers=stats.producer_count,
            keys=stats.tracked_request_count,
            keys_added=stats.added_request_count,
            duplicates=stats.duplicate_count,
        ),
    )


def build_stream_list(request: Message, page: ScanPage) -> Iterator[Message]:
    for chunk in _split_into_chunks(page.keys):
        yield streams.ListStreamsResponse(streams=chunk, cursor=page.cursor)


def _discard_negative(number: int | None) -> int | None:
    """Return None for a negative `number`, which an unsigned field cannot hold."""
    return None if number is None or number < 0 else number


def build_group_list(request: Message, infos: list[results.GroupInfo]) -> Iterator[Message]:
    rows = (
        groups.GroupInfo(
            name=info.name,
            consumers=info.consumer_count,
            pending=info.pending_count,
            last_delivered_id=_build_entry_id(info.last_delivered_id),
            entries_read=_discard_negative(info.entries_read),
            lag=_discard_negative(info.lag),
            deferred=info.deferred_count,
            locked_keys=info.locked_key_count,
        )
        for info in infos
    )
    return (groups.ListGroupsResponse(groups=chunk) for chunk in _split_into_chunks(rows))


def build_consumer_list(request: Message, infos: list[results.ConsumerInfo]) -> Iterator[Message]:
    rows = (
        groups.ConsumerInfo(
            name=info.name,
            pending=info.pending_count,
            idle_ms=info.idle_ms,
            inactive_ms=_discard_negative(info.inactive_ms),
        )
        for info in infos
    )
    return (groups.ListConsumersResponse(consumers=chunk) for chunk in _split_into_chunks(rows))


def build_extend_result(request: Message, result: results.ExtendResult) -> Iterator[Message]:
    for chunk in _build_id_chunks(result.lost_ids):
        yield groups.ExtendResponse(redeliver_ms=result.redeliver_ms, lost_ids=chunk)


def build_commit_result(request: Message, ids: list[EntryIdReply]) -> Iterator[Message]:
    return (groups.CommitResponse(ids=chunk) for chunk in _build_id_chunks(ids))


def build_locked_key_list(
    request: Message, infos: list[results.LockedKeyInfo]
) -> Iterator[Message]:
    rows = (
        groups.LockedKey(
            key=info.key,
            id=_build_entry_id(info.entry_id),
            consumer=info.consumer,
            deferred=info.queue_length,
        )
        for info in infos
    )
    return (groups.ListLockedKeysResponse(keys=chunk) for chunk in _split_into_chunks(rows))


def build_pending_summary(request: Message, summary: results.PendingSummary) -> Iterator[Message]:
    response = groups.PendingSummary()
    if summary.count:
        response = groups.PendingSummary(
            count=summary.count,
            first_id=_build_entry_id(summary.first_id),
            last_id=_build_entry_id(summary.last_id),
        )
    rows = (
        groups.PendingSummary.Consumer(name=consumer.name, count=consumer.count)
        for consumer in summary.consumers
    )
    for chunk in _split_into_chunks(rows):
        response.consumers.extend(chunk)
        yield response
        response = groups.PendingSummary()


def build_pending_list(request: Message, pending: results.PendingEntriesPage) -> Iterator[Message]:
    rows = (
        groups.PendingEntry(
            id=_build_entry_id(entry.entry_id),
            consumer=entry.consumer,
            idle_ms=entry.idle_ms,
            deliveries=entry.delivery_count,
        )
        for entry in pending.iterate_entries()
    )
    return (groups.ListPendingResponse(entries=chunk) for chunk in _split_into_chunks(rows))


def build_claim_result(
    request: groups.ClaimRequest | groups.AutoClaimRequest, result: results.ClaimResult
) -> Iterator[Message]:
    if result.ids is not None:
        return (groups.ClaimResponse(ids=chunk) for chunk in _build_id_chunks(result.ids))
    pages = build_pages(request.stream, result.entries, request.packed)
    return (groups.ClaimResponse(page=page) for page in pages)


def build_auto_claim_result(
    request: groups.AutoClaimRequest, result: results.AutoClaimResult
) -> Iterator[Message]:
    yield from build_claim_result(request, result.claimed)
    chunks = _build_id_chunks(result.deleted_ids)
    previous_chunk = next(chunks)
    for chunk in chunks:
        yield groups.ClaimResponse(deleted_ids=previous_chunk)
        previous_chunk = chunk
    yield groups.ClaimResponse(deleted_ids=previous_chunk, next_start=_build_cursor(result.cursor))


def _build_policy(policy: results.PolicyInfo) -> delivery.Policy:
    return delivery.Policy(
        pattern=policy.pattern,
        group_pattern=policy.group_pattern,
        max_age_ms=policy.max_age_ms,
        max_length=policy.max_length,
        max_bytes=policy.max_bytes,
        acked=policy.is_acked,
        redeliver_ms=policy.redeliver_ms,
        backoff_factor=policy.get_backoff_factor(),
        backoff_max_ms=policy.backoff_max_ms,
        max_deliveries=policy.max_deliveries,
        dead_letter_stream=policy.dead_letter_key,
        dead_letter_suffix=policy.dead_letter_suffix,
        consumer_ttl_ms=policy.consumer_ttl_ms,
        retry_delay_ms=policy.retry_delay_ms,
        order_by=policy.order_field,
    )


def build_effective_policy(
    request: Message, policy: results.PolicyInfo | None
) -> Iterator[Message]:
    return build_policy_list(request, [] if policy is None else [policy])


def build_policy_list(request: Message, policies: list[results.PolicyInfo]) -> Iterator[Message]:
    return (
        delivery.PoliciesResponse(policies=chunk)
        for chunk in _split_into_chunks(map(_build_policy, policies))
    )


def build_schedule_handle(request: Message, handle: EntryIdReply) -> Iterator[Message]:
    yield delivery.ScheduleResponse(handle=_build_entry_id(handle.entry_id))


def build_scheduled_pages(
    request: delivery.ListScheduledRequest, scheduled: list[results.ScheduledEntry]
) -> Iterator[Message]:
    for start in range(0, len(scheduled), _MAX_CHUNK_ROWS):
        rows = [(entry.handle, entry.body) for entry in scheduled[start : start + _MAX_CHUNK_ROWS]]
        yield from build_pages(request.stream, build_entries(rows), request.packed)


def _build_recurring_schedule(info: RecurringScheduleInfo) -> delivery.RecurringSchedule:
    schedule = info.schedule
    pairs = zip(schedule.fields[::2], schedule.fields[1::2], strict=True)
    row = delivery.RecurringSchedule(
        stream=schedule.key,
        name=schedule.name,
        fields=[entries.Field(name=name, value=value) for name, value in pairs],
        start_unix_ms=schedule.start_ms or None,
        catch_up_ms=schedule.catch_up_ms,
        next_unix_ms=info.position.next_ms or None,
        last_unix_ms=info.position.last_ms or None,
    )
    if schedule.interval_ms:
        row.every_ms = schedule.interval_ms
    else:
        row.cron, row.time_zone = schedule.cron.decode(), schedule.time_zone.decode()
    return row


def build_recurring_list(request: Message, infos: list[RecurringScheduleInfo]) -> Iterator[Message]:
    chunks = _split_into_chunks(map(_build_recurring_schedule, infos))
    return (delivery.ListRecurringResponse(schedules=chunk) for chunk in chunks)


def build_redrive_result(request: Message, result: results.RedriveResult) -> Iterator[Message]:
    yield delivery.RedriveResponse(
        redriven=result.redriven_count,
        skipped=result.skipped_count,
        next_start=_build_cursor(result.cursor),
    )
