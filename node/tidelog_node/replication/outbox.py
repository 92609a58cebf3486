"""Delivers replies in order, and flushes each client connection once per pass."""

from collections import deque
from collections.abc import Callable
from typing import Final

from mypy_extensions import mypyc_attr

from tidelog_node.commands.request import Request
from tidelog_node.protocol.replies import Reply
from tidelog_node.replication.preemptible_task import PreemptibleTask

# Each flush is a system call, and thousands in a row would delay Raft's heartbeats.
_MAX_FLUSHES_PER_PASS: Final = 256


class PendingReply:
    """A reply that is queued to keep its position in its handler's order."""

    def __init__(self, request: Request, reply: Reply, is_complete: bool) -> None:
        self.request = request
        self.reply = reply
        self.is_complete = is_complete


@mypyc_attr(allow_interpreted_subclasses=True)
class ReplyHandler:
    """Receives the replies for one client connection. Its methods may submit more requests."""

    def __init__(self) -> None:
        self.is_disconnected = False
        self.is_flush_pending = False
        # While a long read of this handler is running: its reply, and the replies after it.
        self.pending_replies: deque[PendingReply] | None = None

    def on_reply(self, request: Request, reply: Reply) -> None:
        """Called once for each request, in order of submission."""
        raise NotImplementedError

    def flush(self) -> None:
        """Called after the last reply of a pass."""


class Outbox:
    """Calls the handlers, and remembers which of them need a flush."""

    def __init__(self, schedule_flush: Callable[[], None], apply_task: PreemptibleTask) -> None:
        self.schedule_flush = schedule_flush
        self.call_when_idle: Callable[[Callable[[], None]], None] = apply_task.call_when_idle
        self._apply_task = apply_task
        self._unflushed_handlers: deque[ReplyHandler] = deque()

    def deliver(self, handler: ReplyHandler, request: Request, reply: Reply) -> None:
        request.report_execution()
        if handler.pending_replies is None:
            self._deliver_now(handler, request, reply)
        else:
            handler.pending_replies.append(PendingReply(request, reply, True))

    def reserve_reply(self, handler: ReplyHandler, request: Request) -> PendingReply:
        """Queue the handler's later replies until `complete_reply` is called for this one."""
        request.report_execution()
        if handler.pending_replies is None:
            handler.pending_replies = deque()
        pending_reply = PendingReply(request, None, False)
        handler.pending_replies.append(pending_reply)
        return pending_reply

    def complete_reply(
        self, handler: ReplyHandler, pending_reply: PendingReply, reply: Reply
    ) -> None:
        pending_reply.reply = reply
        pending_reply.is_complete = True
        queue = handler.pending_replies
        assert queue is not None
        while queue and queue[0].is_complete:
            first = queue.popleft()
            self._deliver_now(handler, first.request, first.reply)
        if not queue:
            handler.pending_replies = None
        self.schedule_flush()

    def flush(self) -> None:
        for _ in range(_MAX_FLUSHES_PER_PASS):
            if not self._unflushed_handlers:
                return
            handler = self._unflushed_handlers.popleft()
            handler.is_flush_pending = False
            if not handler.is_disconnected:
                handler.flush()
        self.schedule_flush()

    def _deliver_now(self, handler: ReplyHandler, request: Request, reply: Reply) -> None:
        if handler.is_disconnected:
            return
        if not handler.is_flush_pending:
            handler.is_flush_pending = True
            self._unflushed_handlers.append(handler)
        task = self._apply_task
        was_preemptible = task.is_preemptible
        task.is_preemptible = False
        handler.on_reply(request, reply)
        task.is_preemptible = was_preemptible
