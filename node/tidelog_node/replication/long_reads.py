"""Runs long reads on a snapshot of the state, in slices between other clients' commands."""

from collections import deque
from typing import Final

from tidelog_node.cluster.host import Host
from tidelog_node.commands.request import Request
from tidelog_node.replication.outbox import Outbox, PendingReply, ReplyHandler
from tidelog_node.replication.preemptible_task import PreemptibleTask
from tidelog_node.state_machine.interface import ReadSnapshot, StateMachine

# Each long read holds a copy of the overlay's index and an LMDB read transaction.
_MAX_SNAPSHOTS: Final = 4


class _LongRead:
    def __init__(
        self, snapshot: ReadSnapshot, handler: ReplyHandler, pending_reply: PendingReply
    ) -> None:
        self.snapshot = snapshot
        self.handler = handler
        self.pending_reply = pending_reply


class LongReads:
    """A queue of reads that each hold a snapshot, and run one after another."""

    def __init__(self, host: Host, outbox: Outbox, time_slice_us: int) -> None:
        self._host = host
        self._outbox = outbox
        self._task = PreemptibleTask(host, time_slice_us)
        self._queue: deque[_LongRead] = deque()

    def is_idle(self) -> bool:
        return not self._queue

    def try_start(
        self, machine: StateMachine, handler: ReplyHandler, request: Request, now_ms: int
    ) -> bool:
        """Queue `request` if it is a long read. If False, the caller must run it inline."""
        if not machine.needs_snapshot(request) or len(self._queue) == _MAX_SNAPSHOTS:
            return False
        snapshot = machine.open_snapshot(now_ms)
        self._queue.append(
            _LongRead(snapshot, handler, self._outbox.reserve_reply(handler, request))
        )
        if len(self._queue) == 1:
            self._host.call_soon(self._start_first)
        return True

    def close(self) -> None:
        self._task.close()
        while self._queue:
            self._queue.popleft().snapshot.close()

    def _start_first(self) -> None:
        self._task.run(self._run_first)

    def _run_first(self) -> None:
        read = self._queue[0]
        self._task.attach(read.snapshot.preemption)
        reply = (
            None if read.handler.is_disconnected else read.snapshot.read(read.pending_reply.request)
        )
        read.snapshot.close()
        self._queue.popleft()
        if self._queue:
            self._host.call_soon(self._start_first)
        self._outbox.complete_reply(read.handler, read.pending_reply, reply)
