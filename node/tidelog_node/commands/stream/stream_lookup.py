"""Looks up a stream for the commands that fail on a missing key."""

from tidelog_node.commands.context import Context
from tidelog_node.protocol.arguments import NO_SUCH_KEY
from tidelog_node.protocol.replies import CommandError
from tidelog_node.streams.stream import Stream


def require_stream(context: Context, key: bytes, error: bytes = NO_SUCH_KEY) -> Stream:
    """Return the stream at `key`. Raise `error` if it is missing, or WRONGTYPE."""
    stream = context.keyspace.get_typed(context.db, key, Stream)
    if stream is None:
        raise CommandError(error)
    return stream
