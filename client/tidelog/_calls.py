"""The interface of a call, and its errors, in both gRPC and the framed protocol."""

from typing import Any, Final, Protocol

import grpc
from google.protobuf.message import Message

from tidelog.errors import CommandError, create_error

# A name is never split across messages, and may be as large as an entry.
MAX_RESPONSE_BYTES: Final = 64 * 1024 * 1024

_RETRIABLE_CODES: Final = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.ABORTED,
}
_NOT_EXECUTED_PREFIXES: Final = (
    "NOQUORUM",
    "TRYAGAIN",
    "CLUSTERDOWN",
    "failed to connect to all addresses",
    "errors resolving",
)


class InterruptedCallError(Exception):
    """A call failed with a transient error: a retry, possibly on another node, may succeed."""

    def __init__(self, reason: str, is_timeout: bool = False) -> None:
        super().__init__(reason)
        self.is_timeout = is_timeout
        self.may_have_run = not reason.startswith(_NOT_EXECUTED_PREFIXES)


def translate_status(code: grpc.StatusCode, details: str | None) -> Exception:
    """Return the exception for the status of a failed call."""
    details = details or code.name
    if code in _RETRIABLE_CODES:
        return InterruptedCallError(details, code is grpc.StatusCode.DEADLINE_EXCEEDED)
    if code is grpc.StatusCode.UNIMPLEMENTED:
        return CommandError("ERR the server is not a Tidelog node, or is too old for this call")
    return create_error(code.value[0], details)


class ResponseStream(Protocol):
    """The responses of a server-streaming call."""

    async def receive(self) -> Any:
        """Return the next message, or None at the end of the stream."""

    def cancel(self) -> None: ...


class BidiStream(ResponseStream, Protocol):
    """A bidirectional streaming call."""

    def send(self, message: Message | None) -> None:
        """Queue `message` without blocking. None closes the request stream."""


async def collect_responses(responses: ResponseStream) -> list[Any]:
    """Return all response messages of a call. Cancel the call on any exception."""
    try:
        messages = []
        while (message := await responses.receive()) is not None:
            messages.append(message)
        return messages
    except BaseException:
        responses.cancel()
        raise
