"""Runs the handler of a call in either protocol, with its authentication and message limits."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Final, TypeAlias

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from tidelog_node.commands.access import AclDeniedError
from tidelog_node.errors import CorruptionError
from tidelog_node.frontends.auth.acl_log import describe_client
from tidelog_node.frontends.grpc.call import Call, CallHandler, RpcContext
from tidelog_node.frontends.grpc.connections import ClientConnection
from tidelog_node.frontends.grpc.errors import CallAbortedError
from tidelog_node.frontends.grpc.inbound import InboundStream
from tidelog_node.frontends.grpc.memory import ReservationBudget
from tidelog_node.frontends.grpc.messages import CallContext, MessageChannel, MessageLimits
from tidelog_node.limits import DATABASE_COUNT, MAX_REQUEST_BYTES, MIB
from tidelog_node.protocol.replies import CommandError, ReplyExpiredError

_DATABASE_BY_HEADER: Final = {str(number): number for number in range(DATABASE_COUNT)}
_EXPIRED_ERROR: Final = (
    b"EXPIRED the reply was read too slowly, and the rest of its entries are gone"
)
_REQUEST_BUDGET_BYTES: Final = MAX_REQUEST_BYTES + 32 * MIB
_RESPONSE_BUDGET_BYTES: Final = 32 * MIB
_BLOCKED_REQUEST_BUDGET_BYTES: Final = 32 * MIB
# Limits for the services that need no authentication. Their requests contain only a name.
_PUBLIC_REQUEST_BYTES: Final = 1024
_PUBLIC_INFLATED_BYTES: Final = MIB // 2
_PUBLIC_BUDGET_BYTES: Final = 4 * MIB

ChannelHandler: TypeAlias = Callable[[MessageChannel], Awaitable[None]]


class MethodHandler:
    """Serves the calls of one method."""

    def __init__(self, request_type: Any, limits: MessageLimits) -> None:
        self._request_type = request_type
        self._limits = limits

    async def serve(
        self,
        context: CallContext,
        metadata: dict[str, Any],
        connection: ClientConnection,
        stream: InboundStream,
    ) -> None:
        """Raise `CommandError` or `CallAbortedError` if the call fails."""
        channel = MessageChannel(
            context, metadata, connection, stream, self._request_type, self._limits
        )
        try:
            await self._serve_channel(channel)
        finally:
            channel.close()

    async def _serve_channel(self, channel: MessageChannel) -> None:
        raise NotImplementedError


class _PublicMethodHandler(MethodHandler):
    def __init__(self, request_type: Any, limits: MessageLimits, handler: ChannelHandler) -> None:
        super().__init__(request_type, limits)
        self._handler = handler

    async def _serve_channel(self, channel: MessageChannel) -> None:
        channel.connection.discard_pending_login(channel.stream)
        await self._handler(channel)


class _AuthenticatedMethodHandler(MethodHandler):
    def __init__(
        self,
        request_type: Any,
        limits: MessageLimits,
        handler: CallHandler,
        rpc_context: RpcContext,
        is_local: bool,
    ) -> None:
        super().__init__(request_type, limits)
        self._handler = handler
        self._rpc_context = rpc_context
        self._is_local = is_local

    async def _serve_channel(self, channel: MessageChannel) -> None:
        rpc_context, connection = self._rpc_context, channel.connection
        if not self._is_local:
            rpc_context.check_available()
            rpc_context.inbound_streams.add(channel.stream)
        try:
            user = await rpc_context.access_controller.authenticate(
                channel.metadata.get("authorization"), connection.address, local=self._is_local
            )
            connection.mark_authenticated()
            db = _DATABASE_BY_HEADER.get(channel.metadata.get("tidelog-database", "0"))
            if db is None:
                raise CommandError(b"ERR DB index is out of range")
            await self._handler(Call(rpc_context, channel, user, db))
        except AclDeniedError as denial:
            client_info = describe_client(connection.address)
            rpc_context.access_controller.acl_log.record_denial(denial, client_info)
            raise
        except ReplyExpiredError:
            raise CommandError(_EXPIRED_ERROR) from None
        except CorruptionError as corruption:
            rpc_context.node.fail(corruption)
            raise CallAbortedError("UNAVAILABLE", "the node is stopping") from None
        finally:
            rpc_context.inbound_streams.discard(channel.stream)


class CallDispatcher:
    """Creates the handlers of each service, and owns the memory budgets of their messages."""

    def __init__(self, rpc_context: RpcContext) -> None:
        self._rpc_context = rpc_context
        self._limits = MessageLimits(
            MAX_REQUEST_BYTES,
            MAX_REQUEST_BYTES,
            ReservationBudget(_REQUEST_BUDGET_BYTES),
            ReservationBudget(_RESPONSE_BUDGET_BYTES),
            ReservationBudget(_BLOCKED_REQUEST_BUDGET_BYTES),
        )
        public_budget = ReservationBudget(_PUBLIC_BUDGET_BYTES)
        self._public_limits = MessageLimits(
            _PUBLIC_REQUEST_BYTES,
            _PUBLIC_INFLATED_BYTES,
            public_budget,
            public_budget,
            public_budget,
        )

    def create_service(
        self,
        service: ServiceDescriptor,
        handlers: Mapping[str, CallHandler],
        *,
        is_local: bool = False,
    ) -> dict[str, MethodHandler]:
        """Build a service whose calls are authenticated. With `is_local`, it needs no quorum."""
        return {
            name: _AuthenticatedMethodHandler(
                _get_request_type(service, name), self._limits, handler, self._rpc_context, is_local
            )
            for name, handler in handlers.items()
        }

    def create_public_service(
        self, service: ServiceDescriptor, handlers: Mapping[str, ChannelHandler]
    ) -> dict[str, MethodHandler]:
        """Build a service whose calls need no authentication."""
        return {
            name: _PublicMethodHandler(
                _get_request_type(service, name), self._public_limits, handler
            )
            for name, handler in handlers.items()
        }


def _get_request_type(service: ServiceDescriptor, method_name: str) -> Any:
    return GetMessageClass(service.methods_by_name[method_name].input_type)
