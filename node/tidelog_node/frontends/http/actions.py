"""The dashboard's actions. Each is a command that runs as the user, and is logged."""

import time
from collections.abc import Awaitable, Callable
from typing import Final

import structlog
from aiohttp import web

from tidelog_node.commands.stream.results import RedriveResult
from tidelog_node.frontends.http.api import ApiCall, build_json_response
from tidelog_node.frontends.http.views import format_text
from tidelog_node.keyspace.values import Value
from tidelog_node.protocol.entry_body import decode_body
from tidelog_node.protocol.entry_id import format_id
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.state_machine.transaction import PrecomputedReply
from tidelog_node.streams.dead_letters import parse_dead_letter
from tidelog_node.streams.stream import Stream

# A browser sends a custom header to another origin only if that origin allows it, and this port
# allows none. So another site cannot act with the credentials that the browser has stored.
_ACTION_HEADER: Final = "X-Tidelog-Action"
# Below the timeout of the page's requests.
_REDRIVE_BUDGET_SECONDS: Final = 5.0


async def serve_action(call: ApiCall) -> web.Response:
    headers = call.request.headers
    action = _ACTIONS.get(headers.get(_ACTION_HEADER, ""))
    if action is None or headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        raise web.HTTPForbidden(text="Only the dashboard's own pages can request an action.\n")
    # The key's ID is resolved on the local state, so bring that up to date.
    await call.node.execute(PrecomputedReply(None))
    value = await call.find_value("stream" if call.get_integer("stream") else "key")
    # Behind a load balancer, the page may have come from another shard, whose IDs differ.
    if call.request.query.get("name") != format_text(value.key):
        raise web.HTTPConflict(text="This is not the key that was confirmed. Reload the page.\n")
    return build_json_response(message=await action(call, value))


async def _execute_logged(call: ApiCall, *args: bytes) -> Reply:
    outcome = "interrupted"  # A client that disconnects does not undo the command.
    try:
        reply = await call.execute(*args)
        outcome = "executed"
        return reply
    except CommandError as error:
        outcome = format_text(error.text)
        raise
    finally:
        structlog.get_logger().warning(
            "dashboard action",
            user=format_text(call.user.name),
            client=call.request.remote,
            db=call.db,
            command=" ".join(map(format_text, args)),
            outcome=outcome,
        )


async def _ack_entry(call: ApiCall, value: Value) -> str:
    names, entry_id = _get_group_names(call, value), format_id(call.get_entry_id())
    count = await _execute_logged(call, b"XACK", *names, entry_id)
    return "The entry is acknowledged." if count else "The entry was no longer pending."


async def _release_entry(call: ApiCall, value: Value) -> str:
    names, entry_id = _get_group_names(call, value), format_id(call.get_entry_id())
    options = (b"SILENT", b"IDS", b"1", entry_id, b"DELAY", b"0")
    count = await _execute_logged(call, b"XNACK", *names, *options)
    return "The entry is released." if count else "The entry was no longer pending."


async def _delete_entry(call: ApiCall, value: Value) -> str:
    count = await _execute_logged(call, b"XDEL", value.key, format_id(call.get_entry_id()))
    return "The entry is deleted." if count else "The entry no longer existed."


async def _delete_key(call: ApiCall, value: Value) -> str:
    count = await _execute_logged(call, b"DEL", value.key)
    return "The key is deleted." if count else "The key no longer existed."


async def _redrive_entry(call: ApiCall, value: Value) -> str:
    entry_id = call.get_entry_id()
    return await _redrive_range(call, _require_stream(value), entry_id, entry_id)


async def _redrive_group(call: ApiCall, value: Value) -> str:
    """Redrive the dead letters of the entry's group, but none that are added meanwhile."""
    stream = _require_stream(value)
    return await _redrive_range(call, stream, 0, stream.last_id)


async def _redrive_range(call: ApiCall, stream: Stream, start_id: int, end_id: int) -> str:
    # The source's name comes from the entry, and appears in the log.
    call.check_permission(b"xrevrange", stream.key, b"+", b"-")
    body = stream.get_body(call.get_entry_id())
    dead_letter = None if body is None else parse_dead_letter(decode_body(body))
    if dead_letter is None:
        raise web.HTTPNotFound(text="This dead letter no longer exists.\n")
    names = (stream.key, dead_letter.stream_key, dead_letter.group_name)
    deadline = time.monotonic() + _REDRIVE_BUDGET_SECONDS
    redriven_count = skipped_count = 0
    while True:
        bounds = (b"START", format_id(start_id), b"END", format_id(end_id), b"COUNT", b"10000")
        result = await _execute_logged(call, b"XREDRIVE", *names, *bounds)
        assert isinstance(result, RedriveResult)
        redriven_count += result.redriven_count
        skipped_count += result.skipped_count
        start_id = result.cursor
        if not start_id or time.monotonic() > deadline:
            break
    message = f"Dead letters redriven: {redriven_count:,}."
    if skipped_count:
        message += f" Skipped, as the group has yet to process them: {skipped_count:,}."
    return f"{message} More remain; redrive again." if start_id else message


def _get_group_names(call: ApiCall, value: Value) -> tuple[bytes, bytes]:
    return value.key, call.find_group(_require_stream(value)).name


def _require_stream(value: Value) -> Stream:
    if not isinstance(value, Stream):
        raise web.HTTPBadRequest(text="This action needs a stream.\n")
    return value


_ACTIONS: Final[dict[str, Callable[[ApiCall, Value], Awaitable[str]]]] = {
    "ack": _ack_entry,
    "release": _release_entry,
    "delete-entry": _delete_entry,
    "delete-key": _delete_key,
    "redrive": _redrive_entry,
    "redrive-group": _redrive_group,
}
