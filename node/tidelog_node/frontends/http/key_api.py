"""The API for finding keys, for the policies, and for the page of a key that is not a stream."""

from typing import Any, Final

from aiohttp import web

from tidelog_node.frontends.http.api import PAGE_ROW_COUNT, ApiCall, ApiHandler, build_json_response
from tidelog_node.frontends.http.permissions import create_key_filter
from tidelog_node.frontends.http.time_slicer import TimeSlicer
from tidelog_node.frontends.http.views import (
    JsonObject,
    build_key_view,
    build_policy_view,
    build_stream_view,
    format_text,
)
from tidelog_node.protocol.replies import Double
from tidelog_node.streams.stream import STREAM_TYPE_NAME, Stream

# After this much work, a search returns its partial result and a cursor.
_SEARCH_BUDGET_SECONDS: Final = 0.1
_MAX_LISTED_POLICIES: Final = 200
_STRING_PAGE_BYTES: Final = 16 * 1024
_MAX_ELEMENT_BYTES: Final = 4096
_SCAN_COMMANDS: Final = {b"hash": b"hscan", b"set": b"sscan"}


async def _serve_key_list(call: ApiCall) -> web.Response:
    """List the streams, or the other keys, whose names contain `search`, newest first."""
    call.check_permission(b"scan", b"0")
    cursor, search = call.get_integer("cursor"), call.get_bytes("search").lower()
    lists_streams = call.get_bytes("types") != b"other"
    command = [b"xinfo", b"stream"] if lists_streams else [b"type"]
    is_visible = create_key_filter(call.access_controller, call.user, *command)
    time_slicer = TimeSlicer()
    views: list[JsonObject] = []
    while True:
        state = await call.node.get_idle_state()
        cursor, key_infos = state.keyspace.scan(call.db, cursor, PAGE_ROW_COUNT)
        for key_info in key_infos:
            key, is_stream = key_info.key, key_info.type_name == STREAM_TYPE_NAME
            if is_stream == lists_streams and search in key.lower() and is_visible(key):
                state.release_memory()
                value = state.keyspace.get(call.db, key)
                if isinstance(value, Stream):
                    views.append(build_stream_view(value))
                elif value is not None:
                    views.append(build_key_view(state, value))
        await time_slicer.yield_if_due()
        is_over_budget = time_slicer.busy_seconds > _SEARCH_BUDGET_SECONDS
        if not cursor or len(views) >= PAGE_ROW_COUNT or is_over_budget:
            return build_json_response(keys=views, cursor=cursor)


async def _serve_key(call: ApiCall) -> web.Response:
    """Return one page of a value as rows. The next cursor is "0" after the last page."""
    value = await call.find_value()
    key, type_name = value.key, value.get_type_name()
    call.check_permission(b"type", key)
    view, start = build_key_view(call.node.state, value), call.get_integer("cursor")
    stop = start + (_STRING_PAGE_BYTES if type_name == b"string" else PAGE_ROW_COUNT)
    bounds = (b"%d" % start, b"%d" % (stop - 1))
    items: Any
    if type_name == b"string":
        items = await call.execute(b"getrange", key, *bounds)
        rows = [[format_text(items, len(items))]]
        cursor = stop if len(items) == stop - start else 0
    elif type_name in _SCAN_COMMANDS:
        page: Any = await call.execute(
            _SCAN_COMMANDS[type_name], key, bounds[0], b"COUNT", b"%d" % PAGE_ROW_COUNT
        )
        rows, cursor = _build_rows(page[1], 2 if type_name == b"hash" else 1), int(page[0])
    else:
        is_list = type_name == b"list"
        args = [b"lrange", key, *bounds] if is_list else [b"zrange", key, *bounds, b"WITHSCORES"]
        items = await call.execute(*args)
        # The reply is an empty list if the key has just been deleted.
        rows = _build_rows(items, 1) if is_list or not items else _build_rows(items.items, 2)
        cursor = stop if len(rows) == stop - start else 0
    return build_json_response(key=view, rows=rows, cursor=str(cursor))


def _build_rows(items: list[bytes | Double], column_count: int) -> list[list[str]]:
    texts = [
        format_text(item.text if isinstance(item, Double) else item, _MAX_ELEMENT_BYTES)
        for item in items
    ]
    return [texts[index : index + column_count] for index in range(0, len(texts), column_count)]


async def _serve_policies(call: ApiCall) -> web.Response:
    call.check_permission(b"xpolicy", b"list")
    policies = (await call.node.get_idle_state()).streams.policies[call.db].list_sorted()
    views = [build_policy_view(policy) for policy in policies[:_MAX_LISTED_POLICIES]]
    return build_json_response(policies=views, count=len(policies))


HANDLERS: Final[dict[str, ApiHandler]] = {
    "keys": _serve_key_list,
    "key": _serve_key,
    "policies": _serve_policies,
}
