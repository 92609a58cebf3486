"""The requests that one connection has submitted to the cluster and that have no reply yet."""

from typing import Final, final

from mypy_extensions import i64

from tidelog_node.frontends.resp.window import ReplyWindow
from tidelog_node.limits import MIB
from tidelog_node.protocol.replies import Reply

# At either limit, the connection starts no further commands until a reply arrives.
_MAX_REQUEST_COUNT: Final = 2048
_MAX_REQUEST_BYTES: Final = 4 * MIB
# The input of the requests that share a node counts towards that limit until all have a reply.
_MAX_SHARED_NODE_BYTES: Final = 16 * 1024


@final
class PendingRequest:
    """A node of `PendingRequestQueue`: one request, or consecutive ones that have equal fields."""

    def __init__(self, started_at: float, input_offset: i64, is_in_window: bool) -> None:
        # The number of its requests that have no reply yet.
        self.remaining_count: i64 = 1
        self.started_at = started_at
        # The offset of the end of its first request in the connection's input.
        self.input_offset = input_offset
        # True if the request counts against the `ReplyWindow`.
        self.is_in_window = is_in_window
        # Replies to later, local commands, which must be sent after its last request's reply.
        self.queued_replies: list[Reply] | None = None
        # The size of the pub/sub messages among `queued_replies`.
        self.push_bytes: i64 = 0
        # For a subscription barrier: the number of the last UNSUBSCRIBE that it confirms.
        self.unsubscribe_number: i64 = 0
        self.next: PendingRequest | None = None
        # True if CLIENT REPLY has turned its reply off.
        self.is_muted = False
        # True if it is a local read, which implies that all earlier pending requests are too.
        self.is_local = False

    def is_finished(self) -> bool:
        return self.remaining_count == 0

    def queue_reply(self, reply: Reply) -> None:
        if self.queued_replies is None:
            self.queued_replies = [reply]
        else:
            self.queued_replies.append(reply)


@final
class PendingRequestQueue:
    """A bounded FIFO queue. It is a linked list, which mypyc compiles to plain pointer updates."""

    def __init__(self) -> None:
        self.count: i64 = 0
        self.window = ReplyWindow()
        self.newest: PendingRequest | None = None
        self._oldest: PendingRequest | None = None

    def is_full(self, input_offset: i64) -> bool:
        """`input_offset` is the number of bytes parsed on the connection so far."""
        oldest = self._oldest
        return oldest is not None and (
            self.count >= _MAX_REQUEST_COUNT
            or self.window.is_full()
            or input_offset - oldest.input_offset >= _MAX_REQUEST_BYTES
        )

    def append(self, request: PendingRequest) -> None:
        if self.newest is None:
            self._oldest = request
        else:
            self.newest.next = request
        self.newest = request
        self._count_request(request.is_in_window)

    def extend_newest(self, started_at: float, input_offset: i64, is_in_window: bool) -> bool:
        """Add a request that is neither muted, local nor tracked to the newest node, if it fits."""
        newest = self.newest
        if (
            newest is None
            or newest.started_at != started_at
            or newest.is_in_window != is_in_window
            or newest.is_muted
            or newest.is_local
            or newest.queued_replies is not None
            or input_offset - newest.input_offset > _MAX_SHARED_NODE_BYTES
        ):
            return False
        newest.remaining_count += 1
        self._count_request(is_in_window)
        return True

    def pop_oldest(self) -> PendingRequest:
        """Remove the oldest request, and return its node."""
        oldest = self._oldest
        assert oldest is not None
        oldest.remaining_count -= 1
        if oldest.is_finished():
            self._oldest, oldest.next = oldest.next, None
        self.count -= 1
        if self.count == 0:
            self.newest = None
        return oldest

    def clear(self) -> None:
        self._oldest = self.newest = None
        self.count = 0

    def _count_request(self, is_in_window: bool) -> None:
        self.count += 1
        if is_in_window:
            self.window.add_request()
