"""What the gRPC library may write to a node's log."""

import asyncio

import grpc
import pytest
from grpc._cython.cygrpc import ExecuteBatchError

# Installs the log filter, which matches that private class by its name.
import tidelog_node.frontends.grpc.server  # noqa: F401


@pytest.mark.parametrize(
    ("error_type", "is_logged"), [(ExecuteBatchError, False), (KeyError, True)]
)
def test_only_failed_write_is_omitted_from_log(caplog, error_type, is_logged):
    async def call_failing_handler():
        has_raised = asyncio.Event()

        async def raise_error(request, context):
            asyncio.get_running_loop().call_soon(has_raised.set)
            raise error_type("failed")

        methods = {"Fail": grpc.unary_unary_rpc_method_handler(raise_error)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Test", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            call = channel.unary_unary("/Test/Fail")(b"")
            await has_raised.wait()
            call.cancel()
        await server.stop(None)

    asyncio.run(call_failing_handler())
    assert (error_type.__name__ in caplog.text) == is_logged
