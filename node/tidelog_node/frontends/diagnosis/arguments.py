"""The arguments of a command as SLOWLOG and MONITOR show them: bounded, and without passwords."""

from typing import Final

from librt.strings import read_u32_le
from mypy_extensions import i64

from tidelog_node.commands.request import CommandSpec, Request
from tidelog_node.commands.stream.ack import AckRequest
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.protocol.digits import DOLLAR, STAR
from tidelog_node.protocol.entry_id import format_id
from tidelog_node.protocol.framing import read_length

_REDACTED: Final = b"(redacted)"


class ArgumentFormatter:
    """Keeps `max_count` arguments of `max_bytes` each, and marks omissions as Redis does."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self._max_count = max_count
        self._max_bytes = max_bytes

    def format_command(self, spec: CommandSpec, args: list[bytes]) -> list[bytes]:
        shown_args = args[: self._max_count]
        if spec.name in ("auth", "hello") or spec.name.startswith("acl|"):
            shown_args[spec.name_length :] = [_REDACTED] * (len(shown_args) - spec.name_length)
        return self._abbreviate(shown_args, len(args))

    def format_request(self, request: Request, command_index: int) -> list[bytes]:
        """`command_index` selects one of the XADD commands of an append batch."""
        if isinstance(request, AckRequest) and request.id_ranges:
            return self._format_ack(request)
        if not isinstance(request, AppendBatch):
            shown_args = self.format_command(request.spec, request.args)
            # A parser may have replaced the name with a marker for the log.
            shown_args[:1] = [request.spec.name.partition("|")[0].upper().encode()]
            return shown_args
        request.finish_columns()
        args = [b"XADD", _find_entry_key(request, command_index), *request.options, b"*"]
        bodies = request.bodies
        offset: i64 = 0
        if command_index:
            offset = i64(read_u32_le(request.ends, 4 * (command_index - 1)))
        item_count, offset = read_length(bodies, offset, STAR)
        total_count = len(args) + int(item_count)
        while len(args) < min(total_count, self._max_count):
            item_bytes, offset = read_length(bodies, offset, DOLLAR)
            args.append(bodies[offset : offset + item_bytes])
            offset += item_bytes + 2
        return self._abbreviate(args, total_count)

    def _format_ack(self, request: AckRequest) -> list[bytes]:
        """The IDs in `request.args` may be packed, so show each range as `first..last`."""
        args = [b"XACK", request.key, request.group_name]
        for ids in request.id_ranges[: self._max_count - 3]:
            suffix = b"" if ids.is_single_id() else b".." + format_id(ids.last_id)
            args.append(format_id(ids.first_id) + suffix)
        return self._abbreviate(args, 3 + len(request.id_ranges))

    def _abbreviate(self, first_args: list[bytes], total_count: int) -> list[bytes]:
        max_bytes = self._max_bytes
        args = [
            arg
            if len(arg) <= max_bytes
            else arg[:max_bytes] + b"... (%d more bytes)" % (len(arg) - max_bytes)
            for arg in first_args
        ]
        if total_count > len(args):
            args[-1] = b"... (%d more arguments)" % (total_count - len(args) + 1)
        return args


def _find_entry_key(batch: AppendBatch, entry_index: int) -> bytes:
    low_index, high_index = 0, len(batch.span_keys) - 1
    while low_index < high_index:
        middle_index = (low_index + high_index) // 2
        if int(read_u32_le(batch.span_stops, 4 * middle_index)) <= entry_index:
            low_index = middle_index + 1
        else:
            high_index = middle_index
    return batch.span_keys[low_index]
