"""Describes a log entry to an operator who must decide whether to skip it."""

from datetime import UTC, datetime
from typing import Final

from tidelog_node.cluster.frames import PROPOSAL, PROPOSAL_HEADER_BYTES
from tidelog_node.commands.request import Request
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.raft.entries import COMMAND, Entry
from tidelog_node.state_machine.command_table import decode_requests
from tidelog_node.state_machine.transaction import CommandBatch

_MAX_ARGUMENT_COUNT: Final = 12
_MAX_ARGUMENT_BYTES: Final = 64


def has_commands(entry: Entry) -> bool:
    return (
        entry.kind == COMMAND
        and len(entry.data) > PROPOSAL_HEADER_BYTES
        and entry.data[0] == PROPOSAL
    )


def describe_entry(entry: Entry) -> str:
    """Return a heading, and one line for each command, with long arguments truncated."""
    time = datetime.fromtimestamp(entry.time_ms / 1000, UTC)
    heading = (
        f"Entry {entry.index} (term {entry.term}, log time {time:%Y-%m-%d %H:%M:%S} UTC, "
        f"{len(entry.data):,} bytes)"
    )
    if not has_commands(entry):
        return f"{heading} holds no commands."
    try:
        requests = decode_requests(entry.data, PROPOSAL_HEADER_BYTES)
    except Exception as error:  # This may be the reason why the entry cannot be applied.
        start = format_bytes(entry.data[PROPOSAL_HEADER_BYTES:])
        return f"{heading} cannot be decoded: {error!r}. It starts with {start}"
    lines = [line for request in requests for line in _describe_request(request)]
    return "\n  ".join([f"{heading} holds:", *lines])


def format_bytes(data: bytes) -> str:
    """Return `data` as one printable token, quoted and truncated if necessary."""
    text = repr(data[:_MAX_ARGUMENT_BYTES])[1:]
    if len(data) > _MAX_ARGUMENT_BYTES:
        return f"{text}...({len(data):,} bytes)"
    return text if not data or " " in text or "\\" in text else text[1:-1]


def _describe_request(request: Request) -> list[str]:
    if isinstance(request, CommandBatch):
        steps = [line for step in request.iterate_steps() for line in _describe_request(step)]
        return [f"{request.spec.name}:", *(f"  {line}" for line in steps)]
    if isinstance(request, AppendBatch):
        keys = _format_arguments(list(dict.fromkeys(request.span_keys)))
        return [f"db {request.db}: {request.entry_count:,} XADD to {keys}"]
    return [f"db {request.db}: {_format_arguments(request.args)}"]


def _format_arguments(arguments: list[bytes]) -> str:
    text = " ".join(map(format_bytes, arguments[:_MAX_ARGUMENT_COUNT]))
    omitted_count = len(arguments) - _MAX_ARGUMENT_COUNT
    return f"{text} ...({omitted_count:,} more)" if omitted_count > 0 else text
