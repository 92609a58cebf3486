"""Looks up streams and consumer groups, with Redis's errors for missing ones."""

from tidelog_node.commands.context import Context
from tidelog_node.commands.stream.options import format_full_argument
from tidelog_node.protocol.replies import CommandError
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.stream import Stream


def require_stream_and_group(
    context: Context, key: bytes, name: bytes, error_suffix: bytes = b""
) -> tuple[Stream, ConsumerGroup]:
    """Raise NOGROUP, ending in `error_suffix`, if the stream or its group `name` is missing."""
    stream = context.keyspace.get_typed(context.db, key, Stream)
    group = context.streams.get_group(stream, name)
    if stream is None or group is None:
        raise CommandError(
            b"NOGROUP No such key '%b' or consumer group '%b'%b"
            % (format_full_argument(key), format_full_argument(name), error_suffix)
        )
    return stream, group


def require_group_in_stream(context: Context, stream: Stream, name: bytes) -> ConsumerGroup:
    group = context.streams.get_group(stream, name)
    if group is None:
        raise CommandError(
            b"NOGROUP No such consumer group '%b' for key name '%b'"
            % (format_full_argument(name), format_full_argument(stream.key))
        )
    return group
