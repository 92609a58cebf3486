"""The gRPC services that need no authentication: health and reflection."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, Final

from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tidelog_node.frontends.grpc.dispatcher import CallDispatcher, MethodHandler
from tidelog_node.frontends.grpc.errors import CallAbortedError
from tidelog_node.frontends.grpc.messages import MessageChannel
from tidelog_node.frontends.node import Node

_HEALTH: Final[Any] = health_pb2.DESCRIPTOR.services_by_name["Health"]
_REFLECTION: Final[Any] = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
_HEALTH_POLL_SECONDS: Final = 0.25


def create_public_services(
    dispatcher: CallDispatcher, node: Node, service_names: list[str]
) -> dict[Any, dict[str, MethodHandler]]:
    health = _HealthService(node, service_names)
    pool: Any = _MethodAwareDescriptorPool()
    servicer = reflection.aio.ReflectionServicer(
        [*service_names, _HEALTH.full_name, _REFLECTION.full_name], pool
    )
    return {
        _HEALTH: dispatcher.create_public_service(
            _HEALTH, {"Check": health.serve_check, "Watch": health.serve_watch}
        ),
        _REFLECTION: dispatcher.create_public_service(
            _REFLECTION, {"ServerReflectionInfo": partial(_serve_reflection, servicer)}
        ),
    }


async def _serve_reflection(servicer: Any, channel: MessageChannel) -> None:
    async def read_requests() -> AsyncIterator[Any]:
        while (request := await channel.receive()) is not None:
            yield request

    async for response in servicer.ServerReflectionInfo(read_requests(), channel.context):
        await channel.send(response)


class _MethodAwareDescriptorPool:
    """Wraps the default descriptor pool, which does not resolve method names as symbols."""

    def __init__(self) -> None:
        self._pool: Any = descriptor_pool.Default()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def FindFileContainingSymbol(self, symbol: str) -> Any:
        try:
            return self._pool.FindFileContainingSymbol(symbol)
        except KeyError:
            return self._pool.FindMethodByName(symbol).containing_service.file


class _HealthService:
    """Reports SERVING while /readyz returns 200."""

    def __init__(self, node: Node, service_names: list[str]) -> None:
        self._node = node
        self._service_names = {"", *service_names}

    async def serve_check(self, channel: MessageChannel) -> None:
        service = (await channel.receive_first()).service
        if service not in self._service_names:
            raise CallAbortedError("NOT_FOUND", "no such service")
        await channel.send(self._get_status(service))

    async def serve_watch(self, channel: MessageChannel) -> None:
        service = (await channel.receive_first()).service
        last_status = None
        while True:
            if (status := self._get_status(service)) != last_status:
                await channel.send(last_status := status)
            await asyncio.sleep(_HEALTH_POLL_SECONDS)

    def _get_status(self, service: str) -> health_pb2.HealthCheckResponse:
        if service not in self._service_names:
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        is_serving = self._node.check_readiness()
        return health_pb2.HealthCheckResponse(status="SERVING" if is_serving else "NOT_SERVING")
