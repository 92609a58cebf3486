"""The steps that every append shares: creating the stream, waking readers, and retention."""

from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.protocol.arguments import format_argument
from tidelog_node.protocol.replies import CommandError
from tidelog_node.streams.retention import RetentionEnforcer
from tidelog_node.streams.segment_cache import SegmentCache
from tidelog_node.streams.stream import Stream


class StreamAppender:
    """Creates streams and appends to them, for commands and for timers."""

    def __init__(
        self, keyspace: Keyspace, segment_cache: SegmentCache, retention: RetentionEnforcer
    ) -> None:
        self._keyspace = keyspace
        self._segment_cache = segment_cache
        self._retention = retention

    def find_creation_error(self, db: int, key: bytes) -> CommandError | None:
        """Return TRYAGAIN if the missing `key` has entries that a jump of log time has hidden.

        Replacing that stream would lose acknowledged entries if the clock is wrong, and restoring
        it would expose expired entries if the clock is right. So neither is done until a clock
        correction arrives or deletion resumes.
        """
        keyspace = self._keyspace
        hidden_value = keyspace.get_hidden(db, key)
        if not isinstance(hidden_value, Stream) or hidden_value.length == 0:
            return None
        remaining_ms = keyspace.clock.deletion_resume_ms - keyspace.execution.log_ms
        return CommandError(
            b"TRYAGAIN stream '%b' expired when the cluster's clock jumped ahead, and is kept for "
            b"another %d ms in case the clock is wrong; retry then, or DEL the key to discard it"
            % (format_argument(key), remaining_ms)
        )

    def create_stream(self, db: int, key: bytes) -> Stream:
        """Replace any value of `key` with an empty stream, or raise `find_creation_error`."""
        error = self.find_creation_error(db, key)
        if error is not None:
            raise error
        keyspace = self._keyspace
        object_id = keyspace.execution.allocate_id()
        stream = Stream(self._segment_cache, keyspace.get_database(db), key, object_id, b"")
        keyspace.insert(stream)
        return stream

    def append_entry(self, stream: Stream, body: bytes) -> None:
        """Append an entry under a generated ID, as XADD does."""
        stream.append(stream.generate_id(self._keyspace.get_unix_ms()), body)
        self.notify_appended(stream)

    def notify_appended(self, stream: Stream) -> None:
        """Wake the blocked readers of `stream`, and enforce its retention policy."""
        self._keyspace.events.notify_key_changed(stream.db, stream.key)
        if self._retention.has_any_policy():
            self._retention.enforce_limits(stream)
