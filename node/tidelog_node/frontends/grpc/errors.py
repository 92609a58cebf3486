"""Maps errors to gRPC statuses."""

from typing import Final

import grpc
import structlog
from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped]
from grpc_status import rpc_status

from tidelog.v1.entries_pb2 import Error
from tidelog.v1.framed_pb2 import CallStatus
from tidelog_node.frontends.error_counts import ERROR_COUNTS
from tidelog_node.protocol.replies import CommandError

_STATUS_CODE_BY_KIND: Final = {
    "NOGROUP": grpc.StatusCode.NOT_FOUND,
    "NOSHARD": grpc.StatusCode.NOT_FOUND,
    "BUSYGROUP": grpc.StatusCode.ALREADY_EXISTS,
    "WRONGTYPE": grpc.StatusCode.FAILED_PRECONDITION,
    "NOSESSION": grpc.StatusCode.FAILED_PRECONDITION,
    "MOVED": grpc.StatusCode.FAILED_PRECONDITION,
    "NOAUTH": grpc.StatusCode.UNAUTHENTICATED,
    "WRONGPASS": grpc.StatusCode.UNAUTHENTICATED,
    "NOPERM": grpc.StatusCode.PERMISSION_DENIED,
    "NOSPACE": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "OUTOFORDER": grpc.StatusCode.ABORTED,
    "NOTOWNER": grpc.StatusCode.ABORTED,
    "EXPIRED": grpc.StatusCode.ABORTED,
    "NOQUORUM": grpc.StatusCode.UNAVAILABLE,
    "TRYAGAIN": grpc.StatusCode.UNAVAILABLE,
    "CLUSTERDOWN": grpc.StatusCode.UNAVAILABLE,
    "UNCERTAIN": grpc.StatusCode.UNKNOWN,
}
# Redis reports a missing stream with the generic kind ERR, so the text identifies it.
_MISSING_STREAM_PREFIXES: Final = (
    "ERR no such key",
    "ERR The XGROUP subcommand requires the key to exist",
)
# An error can quote a name of any length. The metadata contains the message twice, and is limited
# to 8 KiB.
_MAX_MESSAGE_BYTES: Final = 512


class CallAbortedError(Exception):
    """Ends a call with a status that has no error kind. `code_name` names a `grpc.StatusCode`."""

    def __init__(self, code_name: str, details: str) -> None:
        super().__init__(details)
        self.code = grpc.StatusCode[code_name]


def build_error_message(error: CommandError) -> Error:
    """Convert `error` for a response, and count it."""
    ERROR_COUNTS.record_error(error.text)
    text = error.text[:_MAX_MESSAGE_BYTES].decode(errors="backslashreplace")
    kind = text.partition(" ")[0]
    code = _STATUS_CODE_BY_KIND.get(kind, grpc.StatusCode.INVALID_ARGUMENT)
    if text.startswith(_MISSING_STREAM_PREFIXES):
        code = grpc.StatusCode.NOT_FOUND
    return Error(code=code.value[0], kind=kind, message=text)


def build_error_status(error: CommandError) -> grpc.Status:
    message = build_error_message(error)
    status = status_pb2.Status(code=message.code, message=message.message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=message.kind, domain="tidelog"))
    return rpc_status.to_status(status)


def encode_framed_status(error: Exception) -> bytes:
    """Like the gRPC library, report an unexpected exception as UNKNOWN, and log it."""
    if isinstance(error, CommandError):
        message = build_error_message(error)
        status = CallStatus(code=message.code, message=message.message)
    elif isinstance(error, CallAbortedError):
        status = CallStatus(code=error.code.value[0], message=str(error))
    else:
        structlog.get_logger().error("a call failed unexpectedly", exc_info=error)
        status = CallStatus(code=grpc.StatusCode.UNKNOWN.value[0], message=type(error).__name__)
    return status.SerializeToString()
