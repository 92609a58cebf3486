"""Runs the reads that accept this node's committed state, with no read barrier (READONLY)."""

from collections import deque

from tidelog_node.commands.request import Request
from tidelog_node.protocol.replies import CommandError
from tidelog_node.replication.blocked_clients import BlockedClients
from tidelog_node.replication.long_reads import LongReads
from tidelog_node.replication.outbox import Outbox, ReplyHandler
from tidelog_node.state_machine.interface import StateMachine


class LocalReads:
    """A queue that runs before every batch, so no later request of a handler overtakes it."""

    def __init__(
        self, outbox: Outbox, long_reads: LongReads, blocked_clients: BlockedClients
    ) -> None:
        self._outbox = outbox
        self._long_reads = long_reads
        self._blocked_clients = blocked_clients
        # A request with an error is not executed. It is queued only to keep the order of replies.
        self._queue: deque[tuple[ReplyHandler, Request, CommandError | None]] = deque()

    def is_idle(self) -> bool:
        return not self._queue

    def submit(self, handler: ReplyHandler, request: Request) -> None:
        """`handler` must have no earlier request in the pipeline."""
        self._queue.append((handler, request, None))
        self._outbox.schedule_flush()

    def deliver_error(self, handler: ReplyHandler, request: Request, error: CommandError) -> None:
        """Reply with `error` after the reads that are queued."""
        if self._queue:
            self._queue.append((handler, request, error))
        else:
            self._outbox.deliver(handler, request, error)

    def run(self, machine: StateMachine, now_ms: int) -> None:
        """Run the reads that are queued now. Later ones wait, so that they cannot stall the log."""
        for _ in range(len(self._queue)):
            handler, request, error = self._queue.popleft()
            if error is not None:
                self._outbox.deliver(handler, request, error)
            elif not self._long_reads.try_start(machine, handler, request, now_ms):
                reply = machine.read(request, now_ms)
                self._blocked_clients.reply_or_block(handler, request, reply)

    def fail_all(self, default_error: CommandError) -> None:
        for _ in range(len(self._queue)):
            handler, request, error = self._queue.popleft()
            self._outbox.deliver(handler, request, error or default_error)
