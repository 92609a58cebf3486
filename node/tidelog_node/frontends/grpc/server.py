"""The gRPC server: its limits, its TLS configuration and its services."""

import asyncio
import logging
import os
import secrets
import sys
import tempfile
from contextlib import suppress
from functools import partial
from typing import Final

import grpc

from tidelog.v1 import service_pb2
from tidelog_node.errors import StartError
from tidelog_node.frontends.auth.controller import AccessController
from tidelog_node.frontends.command_metrics import CommandMetrics
from tidelog_node.frontends.grpc import admin, batches, cluster, parallel_read, streaming
from tidelog_node.frontends.grpc.call import CallHandler, RpcContext
from tidelog_node.frontends.grpc.connections import ConnectionRegistry
from tidelog_node.frontends.grpc.dispatcher import CallDispatcher
from tidelog_node.frontends.grpc.framed_connection import MAX_METADATA_BYTES
from tidelog_node.frontends.grpc.framed_server import FramedServer
from tidelog_node.frontends.grpc.library import create_library_service
from tidelog_node.frontends.grpc.operations import OPERATIONS
from tidelog_node.frontends.grpc.protocol_selector import HANDSHAKE_TIMEOUT_MS, ProtocolSelector
from tidelog_node.frontends.grpc.public import create_public_services
from tidelog_node.frontends.grpc.relay import MAX_FRAME_BYTES, Relay, RelayRegistry
from tidelog_node.frontends.node import Node
from tidelog_node.limits import MAX_REQUEST_BYTES
from tidelog_node.transport.listener import Listener, ListenerOptions, get_descriptor_budget

# The client's socket, and both ends of the relay's connection to the library.
DESCRIPTORS_PER_CONNECTION: Final = 3

_STREAMS_SERVICE: Final = service_pb2.DESCRIPTOR.services_by_name["Streams"]
_MAX_UNAUTHENTICATED_CONNECTIONS: Final = 512
_STOP_POLL_SECONDS: Final = 0.005
_STOP_GRACE_SECONDS: Final = 1.0
_SERVER_OPTIONS: Final = {
    # Keep each stream's window at 64 KiB until its handler reads. BDP probing would raise it to
    # megabytes.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.max_frame_size": MAX_FRAME_BYTES,
    "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
    "grpc.absolute_max_metadata_size": MAX_METADATA_BYTES,
    "grpc.max_concurrent_streams": 10_000,
    "grpc.server_handshake_timeout_ms": HANDSHAKE_TIMEOUT_MS,
    "grpc.max_connection_idle_ms": 300_000,
    # Detect dead clients, whose blocked reads would otherwise consume entries.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    # Allow clients to send keepalive pings once a second.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 500,
    "grpc.http2.max_pings_without_data": 0,
    # By default, gRPC rejects calls once 1,000 arrive in one iteration of the event loop.
    "grpc.server.max_pending_requests": 10_000,
    "grpc.server.max_pending_requests_hard_limit": 20_000,
}

# The library logs a failed write to a client that has left, unless it has already seen the
# cancellation. On a busy node it often has not. The exception's class is private to the library.
logging.getLogger("grpc._cython.cygrpc").addFilter(
    lambda record: (
        not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")
    )
)


class GrpcServer:
    """Serves the gRPC port, by relaying HTTP/2 to the gRPC library, and in the framed protocol."""

    def __init__(
        self, node: Node, access_controller: AccessController, command_metrics: CommandMetrics
    ) -> None:
        self._node = node
        # An abstract socket needs no writable directory, and leaves no file behind.
        name = f"tidelog-{secrets.token_hex(8)}"
        if sys.platform == "linux":
            socket_path, self._target = f"\0{name}", f"unix-abstract:{name}"
        else:
            socket_path = os.path.join(tempfile.gettempdir(), name)
            self._target = f"unix:{socket_path}"
        self._connections = ConnectionRegistry(node.settings.max_clients)
        self._relays = RelayRegistry(socket_path)
        self._rpc_context = RpcContext(node, access_controller, command_metrics)
        self._server = grpc.aio.server(options=list(_SERVER_OPTIONS.items()))

    async def start(self) -> None:
        server, settings = self._server, self._node.settings
        dispatcher = CallDispatcher(self._rpc_context)
        services = {
            _STREAMS_SERVICE: dispatcher.create_service(
                _STREAMS_SERVICE, _create_stream_handlers()
            ),
            cluster.SERVICE: dispatcher.create_service(
                cluster.SERVICE, {"Status": cluster.serve_status}, is_local=True
            ),
            admin.SERVICE: dispatcher.create_service(admin.SERVICE, admin.HANDLERS),
        }
        names = [service.full_name for service in services]
        services |= create_public_services(dispatcher, self._node, names)
        server.add_generic_rpc_handlers(
            [create_library_service(*item, self._relays) for item in services.items()]
        )
        server.add_insecure_port(self._target)
        await server.start()

        framed_handlers = {
            f"{service.name}/{name}": handler
            for service in (_STREAMS_SERVICE, cluster.SERVICE)
            for name, handler in services[service].items()
        }
        self._framed_server = FramedServer(self._connections, framed_handlers, self._is_crowded)
        create_relay = partial(Relay, self._connections, self._relays)
        options = ListenerOptions(
            "gRPC",
            partial(ProtocolSelector, create_relay, self._framed_server.create_connection),
            ProtocolSelector.is_authenticated,
            self._node.tls,
            max_unauthenticated=_MAX_UNAUTHENTICATED_CONNECTIONS,
            max_connections=settings.max_clients,
            descriptors_per_connection=DESCRIPTORS_PER_CONNECTION,
            is_dual_stack=True,
            is_grpc=True,
        )
        try:
            self._port = Listener(settings.grpc, options)
        except OSError as error:
            raise StartError(
                f"cannot listen for gRPC on {settings.grpc}: {error.strerror}"
            ) from None

    async def stop(self) -> None:
        self._port.close()
        self._framed_server.begin_shutdown()
        self._rpc_context.fail_waiting_calls()
        await self._server.stop(_STOP_GRACE_SECONDS)
        # The relays may still be forwarding the last responses, and framed calls may be running.
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOP_GRACE_SECONDS):
                while self._connections.has_connections():
                    await asyncio.sleep(_STOP_POLL_SECONDS)
        self._framed_server.close()

    def _is_crowded(self) -> bool:
        """Return True if over half of the port's connections or of all descriptors are in use."""
        budget = get_descriptor_budget()
        descriptor_count = sum(listener.descriptor_count for listener in budget.listeners)
        return (
            2 * descriptor_count > budget.shared_count
            or 2 * self._port.connection_count > self._port.options.max_connections
        )


def _create_stream_handlers() -> dict[str, CallHandler]:
    handlers: dict[str, CallHandler] = {
        name.title().replace("_", ""): partial(batches.serve_operation, name) for name in OPERATIONS
    }
    return handlers | {
        "AppendStream": batches.serve_append_stream,
        "Tail": streaming.serve_tail,
        "Consume": streaming.serve_consume,
        "Batch": batches.serve_batch,
        "ParallelRead": parallel_read.serve_parallel_read,
        "OpenSession": batches.serve_open_session,
        "CloseSession": batches.serve_close_session,
    }
