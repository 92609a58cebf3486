"""The HTTP server: its routes, and the checks on every request."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from typing import Final

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from tidelog_node.acl.user import User
from tidelog_node.commands.access import AclDeniedError
from tidelog_node.errors import CorruptionError
from tidelog_node.frontends.auth.acl_log import describe_client
from tidelog_node.frontends.auth.client_address import ClientAddress
from tidelog_node.frontends.auth.controller import AccessController
from tidelog_node.frontends.command_metrics import CommandMetrics
from tidelog_node.frontends.http import key_api, stream_api
from tidelog_node.frontends.http.actions import serve_action
from tidelog_node.frontends.http.api import ApiCall, ApiHandler
from tidelog_node.frontends.http.group_stats import GroupStatsScanner
from tidelog_node.frontends.http.hosts import HostAllowlist
from tidelog_node.frontends.http.listener import HttpListener
from tidelog_node.frontends.http.metrics import MetricsEndpoint
from tidelog_node.frontends.http.overview_api import OverviewApi
from tidelog_node.frontends.http.throughput import ThroughputSampler
from tidelog_node.frontends.node import Node
from tidelog_node.protocol.replies import CommandError
from tidelog_node.text import escape_unprintable

_PageHandler = Callable[[web.Request, User], Awaitable[web.Response]]

_RESPONSE_HEADERS: Final = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Server": "tidelog",
    "X-Content-Type-Options": "nosniff",
}
_AUTH_CHALLENGE_HEADERS: Final = {hdrs.WWW_AUTHENTICATE: 'Basic realm="Tidelog", charset="UTF-8"'}
_STATUS_BY_KIND: Final = {
    b"NOAUTH": 401,
    b"WRONGPASS": 401,
    b"NOPERM": 403,
    b"NOQUORUM": 503,
    b"TRYAGAIN": 503,
    b"UNCERTAIN": 503,
}
_CONTENT_TYPES: Final = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}


class HttpServer:
    """Serves health checks, metrics and the dashboard."""

    def __init__(
        self, node: Node, access_controller: AccessController, command_metrics: CommandMetrics
    ) -> None:
        self._node = node
        self._access_controller = access_controller
        self._host_allowlist = HostAllowlist(node.settings)
        self._stats_scanner = GroupStatsScanner(node)
        self._throughput = ThroughputSampler(node, command_metrics)
        overview = OverviewApi(node, self._stats_scanner, self._throughput)
        page_handlers: dict[str, _PageHandler] = {
            "/metrics": MetricsEndpoint(
                node, access_controller, command_metrics, self._stats_scanner
            ).serve_metrics,
        }
        api_handlers = (
            {"overview": overview.serve_overview} | stream_api.HANDLERS | key_api.HANDLERS
        )
        for name, api_handler in api_handlers.items():
            page_handlers[f"/api/{name}"] = partial(self._serve_api, api_handler)
        for file in files("tidelog_node.frontends.http").joinpath("static").iterdir():
            if content_type := _CONTENT_TYPES.get(file.name.rpartition(".")[2]):
                path = "/" if file.name == "index.html" else f"/static/{file.name}"
                page_handlers[path] = partial(_serve_static_file, file.read_bytes(), content_type)

        app = web.Application(middlewares=[self._check_host])
        app.on_response_prepare.append(_add_headers)
        app.add_routes(
            [web.get("/healthz", _serve_health), web.get("/readyz", self._serve_readiness)]
        )
        app.add_routes(
            web.get(path, self._require_authentication(page_handler))
            for path, page_handler in page_handlers.items()
        )
        action_handler = self._require_authentication(partial(self._serve_api, serve_action))
        app.add_routes([web.post("/api/action", action_handler)])
        self._listener = HttpListener(node.settings, node.tls, app)

    async def start(self) -> None:
        await self._listener.start()
        self._sampler_task = asyncio.create_task(self._throughput.sample_forever())

    async def stop(self) -> None:
        self._sampler_task.cancel()
        self._stats_scanner.stop()
        await self._listener.stop()

    async def _serve_api(
        self, handler: ApiHandler, request: web.Request, user: User
    ) -> web.Response:
        return await handler(ApiCall(self._node, self._access_controller, request, user))

    async def _serve_readiness(self, request: web.Request) -> web.Response:
        if self._node.check_readiness():
            return _build_closing_response(200, "ready")
        return _build_closing_response(
            503, "not ready: this node knows no leader, is catching up, or is looking for shards"
        )

    @web.middleware
    async def _check_host(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._host_allowlist.is_allowed(request.headers.get(hdrs.HOST)):
            return _build_closing_response(
                403, "unknown host name: to use it, start the node with --http-host"
            )
        return await handler(request)

    def _require_authentication(self, page_handler: _PageHandler) -> Handler:
        async def handle_request(request: web.Request) -> web.Response:
            try:
                user = await self._authenticate_user(request)
                self._listener.mark_authenticated(request.protocol)
                return await page_handler(request, user)
            except CommandError as error:
                if isinstance(error, AclDeniedError):
                    client_info = describe_client(_get_client_address(request))
                    self._access_controller.acl_log.record_denial(error, client_info)
                status = _STATUS_BY_KIND.get(error.text.partition(b" ")[0], 400)
                return _build_closing_response(status, escape_unprintable(error.text))
            except CorruptionError as error:
                self._node.fail(error)
                return _build_closing_response(500, "this node's data is damaged")

        return handle_request

    async def _authenticate_user(self, request: web.Request) -> User:
        authorization = request.headers.get(hdrs.AUTHORIZATION)
        client_address = _get_client_address(request)
        # Monitoring must keep working without a quorum. It then uses this node's local ACL users.
        if self._node.is_ready and authorization:
            return await self._access_controller.authenticate(authorization, client_address)
        return await self._access_controller.authenticate_without_quorum(
            authorization, client_address
        )


def _get_client_address(request: web.Request) -> ClientAddress:
    return ClientAddress.from_socket("http", request.get_extra_info("peername"))


async def _serve_health(request: web.Request) -> web.Response:
    return _build_closing_response(200, "ok")


async def _serve_static_file(
    body: bytes, content_type: str, request: web.Request, user: User
) -> web.Response:
    return web.Response(body=body, content_type=content_type, charset="utf-8")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_RESPONSE_HEADERS)


def _build_closing_response(status: int, text: str) -> web.Response:
    """Return a one-line text response that closes the connection."""
    headers = _AUTH_CHALLENGE_HEADERS if status == 401 else None
    response = web.Response(status=status, text=text + "\n", headers=headers)
    response.force_close()
    return response
