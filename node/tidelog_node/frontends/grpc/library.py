"""Registers the handlers of a service with the gRPC library."""

from collections.abc import Mapping
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from tidelog_node.frontends.grpc.dispatcher import MethodHandler
from tidelog_node.frontends.grpc.errors import CallAbortedError, build_error_status
from tidelog_node.frontends.grpc.relay import STREAM_HEADER, RelayRegistry
from tidelog_node.protocol.replies import CommandError


def create_library_service(
    service: ServiceDescriptor, handlers: Mapping[str, MethodHandler], relays: RelayRegistry
) -> grpc.GenericRpcHandler:
    """Register each method as a bidirectional stream, which has the same wire format.

    For a streaming method, gRPC reads no message until the handler asks for it. The handler can
    therefore authenticate the call and reserve memory first.
    """
    methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        name: grpc.stream_stream_rpc_method_handler(_adapt_handler(handler, relays))
        for name, handler in handlers.items()
    }
    return grpc.method_handlers_generic_handler(service.full_name, methods)


def _adapt_handler(handler: MethodHandler, relays: RelayRegistry) -> Any:
    async def serve_call(_: object, context: Any) -> None:
        # The relay adds its header last, so it overrides one that the client sent.
        metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        relay_and_stream = relays.streams_by_token.get(metadata.get(STREAM_HEADER, ""))
        if relay_and_stream is None:
            context.set_code(grpc.StatusCode.CANCELLED)
            return
        try:
            await handler.serve(context, metadata, *relay_and_stream)
        except CommandError as error:
            status = build_error_status(error)
            context.set_code(status.code)
            context.set_details(status.details)
            context.set_trailing_metadata(status.trailing_metadata)
        except CallAbortedError as error:
            await context.abort(error.code, str(error))

    return serve_call
