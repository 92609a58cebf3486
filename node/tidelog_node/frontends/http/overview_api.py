"""The API of the dashboard's first page. It reads the local state, so it needs no quorum."""

from importlib.metadata import version
from typing import Final

from aiohttp import web

from tidelog_node.frontends.http.api import ApiCall, build_json_response
from tidelog_node.frontends.http.group_stats import (
    GroupStatsScanner,
    find_stream,
)
from tidelog_node.frontends.http.permissions import create_key_filter
from tidelog_node.frontends.http.throughput import ThroughputSampler
from tidelog_node.frontends.http.views import (
    build_group_view,
    build_sharding_view,
    build_stream_view,
)
from tidelog_node.frontends.node import Node
from tidelog_node.limits import DATABASE_COUNT

_OVERVIEW_GROUP_COUNT: Final = 12


class OverviewApi:
    """Reports the nodes, the totals and the groups that are furthest behind."""

    def __init__(
        self,
        node: Node,
        stats_scanner: GroupStatsScanner,
        throughput: ThroughputSampler,
    ) -> None:
        self._node = node
        self._stats_scanner = stats_scanner
        self._throughput = throughput
        self._version = version("tidelog")

    async def serve_overview(self, call: ApiCall) -> web.Response:
        call.check_permission(b"info")
        stats = await self._stats_scanner.get_stats(timeout_seconds=0.1)
        state = await self._node.get_idle_state()
        is_visible = create_key_filter(call.access_controller, call.user, b"xinfo", b"groups")
        groups = [group for group in stats.top_groups if is_visible(group.key)][
            :_OVERVIEW_GROUP_COUNT
        ]
        dead_letters = [
            build_stream_view(stream)
            for db, key in sorted(stats.dead_letter_streams)
            if is_visible(key) and (stream := find_stream(state, db, key))
        ]
        view = self._node.shards.get_view()
        totals = {
            "streams": stats.stream_count,
            "entries": stats.entry_count,
            "groups": stats.group_count,
            "lag": stats.total_lag,
            "pending": stats.pending_count,
            "time": stats.scanned_at,
        }
        return build_json_response(
            version=self._version,
            status=self._node.get_status(),
            sharding=view and build_sharding_view(view),
            totals=totals,
            throughput=list(self._throughput.history),
            backlog=list(self._stats_scanner.backlog_history),
            groups=[build_group_view(state, group) for group in groups],
            deadLetters=dead_letters,
            databases=[
                db for db in range(DATABASE_COUNT) if db == 0 or state.keyspace.get_key_count(db)
            ],
        )
