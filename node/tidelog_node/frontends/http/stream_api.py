"""The API of a stream's page: its groups, entries, pending entries, locked keys and schedules."""

from typing import Final, cast

from aiohttp import hdrs, web

from tidelog_node.commands.stream.results import ConsumerInfo, LockedKeyInfo, PendingEntriesPage
from tidelog_node.frontends.http.api import PAGE_ROW_COUNT, ApiCall, ApiHandler, build_json_response
from tidelog_node.frontends.http.group_stats import sample_groups, select_largest_backlogs
from tidelog_node.frontends.http.views import (
    JsonObject,
    build_entry_views,
    build_fields_view,
    build_group_view,
    build_policy_view,
    build_stream_view,
    build_whole_entry_view,
    format_text,
)
from tidelog_node.protocol.entry_body import decode_body
from tidelog_node.protocol.entry_id import MAX_ID, format_id, parse_range_end, parse_range_start
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.pending_range import FATAL, NO_OWNER
from tidelog_node.streams.stream import Stream

_ENTRY_ROW_COUNT: Final = PAGE_ROW_COUNT // 2
_SCHEDULE_ROW_COUNT: Final = 10
_MAX_LISTED_CONSUMERS: Final = 2000


async def _serve_stream(call: ApiCall) -> web.Response:
    stream, state = await call.find_stream(), call.node.state
    call.check_permission(b"xinfo", b"stream", stream.key)
    call.check_permission(b"xinfo", b"groups", stream.key)
    groups = sample_groups(state, stream)
    return build_json_response(
        stream=build_stream_view(stream) | {"bytes": stream.get_size_bytes()},
        lag=sum(group.health.lag for group in groups),
        pending=sum(group.health.pending_count for group in groups),
        groups=[
            build_group_view(state, group)
            for group in select_largest_backlogs(groups)[:PAGE_ROW_COUNT]
        ],
    )


async def _serve_entries(call: ApiCall) -> web.Response:
    """List the entries that precede `end` or follow `start`, as XRANGE bounds, newest first."""
    stream = await call.find_stream()
    call.check_permission(b"xrevrange", stream.key, b"+", b"-")
    end_id = parse_range_end(call.get_bytes("end") or b"+")
    if start := call.get_bytes("start"):
        id_ranges = stream.get_id_ranges(parse_range_start(start), MAX_ID, _ENTRY_ROW_COUNT)
        end_id = id_ranges[-1][1] if id_ranges else MAX_ID
    entries = build_entry_views(stream.read_range(0, end_id, _ENTRY_ROW_COUNT, reverse=True))
    return build_json_response(
        entries=entries,
        hasOlder=stream.count_range(0, end_id, len(entries) + 1) > len(entries),
        hasNewer=end_id < stream.get_last_entry_id(),
    )


async def _serve_entry(call: ApiCall) -> web.Response:
    """Return one entry, and its delivery in the group if it is pending there."""
    stream, entry_id = await call.find_stream(), call.get_entry_id()
    group = call.find_group(stream) if call.get_integer("group") else None
    delivery = group and _build_delivery_view(call, stream, group, entry_id)
    fields = _read_fields(call, stream, group, entry_id)
    if fields is None and delivery is None:
        raise web.HTTPNotFound(text="This entry no longer exists.\n")
    return build_json_response(
        id=format_id(entry_id).decode(),
        delivery=delivery,
        isDeleted=not stream.contains(entry_id),
        **build_whole_entry_view(fields or []),
    )


async def _serve_entry_item(call: ApiCall) -> web.Response:
    """Download one field's value as it is stored."""
    stream = await call.find_stream()
    group = call.find_group(stream) if call.get_integer("group") else None
    values = (_read_fields(call, stream, group, call.get_entry_id()) or [])[1::2]
    body = values[call.get_integer("index", len(values))]
    return web.Response(body=body, headers={hdrs.CONTENT_DISPOSITION: "attachment"})


def _read_fields(
    call: ApiCall, stream: Stream, group: ConsumerGroup | None, entry_id: int
) -> list[bytes] | None:
    call.check_permission(b"xrevrange", stream.key, b"+", b"-")
    pending = group and group.pending.find_first(entry_id, entry_id)
    # The group stores the body of a redriven entry.
    if group and pending and pending.has_stored_body:
        body = group.get_body(stream, pending)
    else:
        body = stream.get_body(entry_id)
    return None if body is None else decode_body(body)


def _build_delivery_view(
    call: ApiCall, stream: Stream, group: ConsumerGroup, entry_id: int
) -> JsonObject | None:
    pending = group.pending.find_first(entry_id, entry_id)
    if pending is None:
        return None
    call.check_permission(b"xpending", stream.key, group.name)
    is_owned, reason = pending.owner != NO_OWNER, group.nack_reasons.get(entry_id)
    has_time = is_owned or pending.is_delayed()
    return {
        "group": format_text(group.name),
        "consumer": format_text(group.consumers.get_by_id(pending.owner).name)
        if is_owned
        else None,
        # The last delivery, or for an entry without a consumer the end of its delay.
        "timeMs": call.node.state.clock.to_unix_ms(pending.time_ms) if has_time else None,
        "count": None if pending.delivery_count == FATAL else pending.delivery_count,
        "isRedriven": pending.has_stored_body,
        "reason": reason and format_text(reason, len(reason)),
    }


async def _serve_group(call: ApiCall) -> web.Response:
    """List a group's consumers, its locked keys, and its pending entries from `pendingStart`."""
    stream = await call.find_stream()
    call.check_permission(b"xinfo", b"groups", stream.key)
    group = call.find_group(stream)
    names, consumer_count = (stream.key, group.name), group.consumers.count
    is_ordered, row_count = group.ordering is not None, b"%d" % PAGE_ROW_COUNT
    start = call.get_bytes("pendingStart") or b"-"
    pending = await call.execute(b"xpending", *names, start, b"+", row_count)
    assert isinstance(pending, PendingEntriesPage)
    pending_rows = [
        {
            "id": format_id(entry.entry_id).decode(),
            "consumer": format_text(entry.consumer or b""),
            "idleMs": -1 if entry.idle_ms is None else entry.idle_ms,
            "count": entry.delivery_count,
        }
        for entry in pending.iterate_entries()
    ]
    consumers: list[ConsumerInfo] = []
    if consumer_count <= _MAX_LISTED_CONSUMERS:
        consumers = cast(list[ConsumerInfo], await call.execute(b"xinfo", b"consumers", *names))
        consumers.sort(key=lambda consumer: -consumer.pending_count)
    locks = (
        await call.execute(b"xinfo", b"locks", *names, b"COUNT", row_count) if is_ordered else []
    )
    return build_json_response(
        name=format_text(names[1]),
        consumerCount=consumer_count,
        consumers=[
            {
                "name": format_text(consumer.name),
                "pending": consumer.pending_count,
                "idleMs": consumer.idle_ms,
            }
            for consumer in consumers[:PAGE_ROW_COUNT]
        ],
        pending=pending_rows,
        hasMorePending=len(pending_rows) == PAGE_ROW_COUNT,
        isOrdered=is_ordered,
        locks=[
            {
                "key": format_text(lock.key),
                "id": format_id(lock.entry_id).decode(),
                "consumer": lock.consumer and format_text(lock.consumer),
                "queued": lock.queue_length,
            }
            for lock in cast(list[LockedKeyInfo], locks)
        ],
    )


async def _serve_stream_policies(call: ApiCall) -> web.Response:
    """Return the policies that apply to the stream and to the group."""
    stream = await call.find_stream()
    call.check_permission(b"xpolicy", b"get", stream.key)
    policies = [call.node.state.streams.policies[call.db].find_stream_policy(stream.key)]
    if call.get_integer("group"):
        policies.append(call.find_group(stream).get_rules().policy)
    return build_json_response(policies=[build_policy_view(item) for item in policies if item])


async def _serve_schedules(call: ApiCall) -> web.Response:
    key, streams = (await call.find_stream()).key, call.node.state.streams
    call.check_permission(b"xscheduled", key)
    call.check_permission(b"xrecur", b"list", key)
    rows: list[JsonObject] = [
        {
            "name": format_text(schedule.name),
            "intervalMs": schedule.interval_ms,
            "cron": format_text(schedule.cron + b" " + schedule.time_zone),
            "dueMs": position.next_ms,
            **build_fields_view(schedule.fields),
        }
        for schedule, position in streams.recurring[call.db].list_schedules(
            key, b"", _SCHEDULE_ROW_COUNT
        )
    ]
    rows += [
        {"dueMs": handle >> 64, **build_fields_view(decode_body(body))}
        for handle, body in streams.schedules[call.db].list_scheduled(key, 0, _SCHEDULE_ROW_COUNT)
    ]
    return build_json_response(schedules=rows, limit=_SCHEDULE_ROW_COUNT)


HANDLERS: Final[dict[str, ApiHandler]] = {
    "stream": _serve_stream,
    "entries": _serve_entries,
    "entry": _serve_entry,
    "entry-item": _serve_entry_item,
    "group": _serve_group,
    "stream-policies": _serve_stream_policies,
    "schedules": _serve_schedules,
}
