"""The blocked reads of this node's clients: their timeouts and their replies.

From cluster version 2 on, a consuming read is a *waiter* in the replicated state, which any log
entry may serve. So only the log can end its wait: after a timeout, the client still receives the
entries that were delivered before the timeout was logged. Other reads wait in `WakeQueues`.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

from tidelog_node.cluster.host import Host
from tidelog_node.commands.blocking import ConsumingRead
from tidelog_node.commands.request import Request
from tidelog_node.keyspace.events import EventBus
from tidelog_node.protocol.replies import NULL_ARRAY, WOULD_BLOCK, CommandError, Reply
from tidelog_node.replication.outbox import Outbox, ReplyHandler
from tidelog_node.replication.quorum_errors import NOT_EXECUTED, OUTCOME_UNKNOWN
from tidelog_node.replication.wake_queues import BlockedClient, WakeQueues
from tidelog_node.state_machine.interface import (
    CONFIRMATION_REQUESTED,
    UNREGISTERED,
    StateMachine,
    WaiterEvent,
)
from tidelog_node.state_machine.waiter_control import (
    CANCEL_WAITER,
    CONFIRM_WAITER,
    EXPIRE_WAITER,
    WaiterControl,
)
from tidelog_node.versions import VERSION_2

_MAX_TIMEOUT_MS: Final = 2**40


class _DiscardingHandler(ReplyHandler):
    def on_reply(self, request: Request, reply: Reply) -> None:
        pass


class BlockedClients:
    """All blocked reads of this node.

    `serve_ready_keys` and `fire_due_timers` may be suspended, so other changes wait until they end.
    """

    def __init__(
        self,
        host: Host,
        events: EventBus,
        outbox: Outbox,
        submit: Callable[[ReplyHandler, Request], None],
    ) -> None:
        self.by_handler: dict[ReplyHandler, BlockedClient] = {}
        self._host = host
        self._outbox = outbox
        self._submit = submit
        self._by_waiter_id: dict[int, BlockedClient] = {}
        self._wake_queues = WakeQueues(events.local_watch, submit, self._finish_wait)

    def reply_or_block(self, handler: ReplyHandler, request: Request, reply: Reply) -> None:
        if reply is not WOULD_BLOCK or isinstance(handler, BlockedClient):
            self._outbox.deliver(handler, request, reply)
            return
        client = self.by_handler[handler] = BlockedClient(handler, request, self._handle_reply)
        waiter_id = _get_waiter_id(client)
        if waiter_id:
            self._by_waiter_id[waiter_id] = client
        else:
            self._wake_queues.add(client)
        if handler.is_disconnected:
            self._end_wait(client, NULL_ARRAY, CANCEL_WAITER)
        elif request.block_ms > 0:
            delay_ms = min(request.block_ms, _MAX_TIMEOUT_MS)
            client.timer = self._host.call_later(delay_ms, partial(self._handle_timeout, client))

    def unblock(self, handler: ReplyHandler, reply: Reply) -> bool:
        """End the wait of `handler` with `reply`, unless the log gives it entries first."""
        client = self.by_handler.get(handler)
        if client is None:
            return False
        self._outbox.call_when_idle(partial(self._end_wait, client, reply, CANCEL_WAITER))
        return True

    def abandon(self, handler: ReplyHandler, reply: Reply) -> bool:
        """Like `unblock`, on a node without a quorum: do not wait for a waiter's cancellation."""
        client = self.by_handler.get(handler)
        if client is None:
            return False
        self.unblock(handler, reply)
        self._outbox.call_when_idle(partial(self._abandon_waiter, client))
        return True

    def serve_ready_keys(self, machine: StateMachine) -> None:
        """Handle the events of this node's waiters, and wake the other readers of changed keys."""
        waiters = machine.waiters
        if waiters.events:
            events, waiters.events = waiters.events, []
            for event in events:
                machine.preemption.add_work(5)
                self._handle_event(event)
        self._wake_queues.serve_ready_keys(machine)

    def fire_due_timers(self, machine: StateMachine, now_ms: int) -> None:
        self._wake_queues.fire_due_timers(machine, now_ms)

    def register_waiters(self, machine: StateMachine) -> None:
        """Propose the group reads that blocked at cluster version 1 again, once it has risen."""
        if machine.get_cluster_version() < VERSION_2:
            return
        for client in list(self.by_handler.values()):
            read = client.consuming_read
            if read is not None and not read.waiter_id:
                self._wake_queues.remove(client)
                if not client.is_waking:
                    self._propose_again(client)

    def resume_after_snapshot(self, machine: StateMachine, replica_id: int) -> None:
        """Reconcile the clients with a new state, whose log entries this node has not seen."""
        waiter_ids = set(machine.waiters.subscribe(replica_id))
        for waiter_id, client in list(self._by_waiter_id.items()):
            if waiter_id not in waiter_ids:
                self._finish_wait(client, _get_uncertain_reply(client))
        for waiter_id in sorted(waiter_ids):
            if waiter_id not in self._by_waiter_id:
                self._submit(_DiscardingHandler(), WaiterControl(CANCEL_WAITER, waiter_id))
        self.register_waiters(machine)
        self._wake_queues.recheck_all()

    def _handle_timeout(self, client: BlockedClient) -> None:
        self._outbox.call_when_idle(partial(self._end_wait, client, NULL_ARRAY, EXPIRE_WAITER))

    def _end_wait(self, client: BlockedClient, reply: Reply, action: int) -> None:
        if self.by_handler.get(client.handler) is not client:
            return
        was_ending = client.fallback_reply is not WOULD_BLOCK
        client.fallback_reply = reply
        waiter_id = _get_waiter_id(client)
        if waiter_id:
            if not was_ending:
                self._submit(client, WaiterControl(action, waiter_id))
        elif not client.is_waking:
            self._finish_wait(client, reply)
            self._outbox.schedule_flush()

    def _abandon_waiter(self, client: BlockedClient) -> None:
        if _get_waiter_id(client):
            self._finish_wait(client, _get_uncertain_reply(client))
            self._outbox.schedule_flush()

    def _handle_event(self, event: WaiterEvent) -> None:
        client = self._by_waiter_id.get(event.waiter_id)
        if client is None:
            return
        is_ending = client.fallback_reply is not WOULD_BLOCK
        if event.outcome is CONFIRMATION_REQUESTED:
            if not is_ending:
                self._submit(client, WaiterControl(CONFIRM_WAITER, event.waiter_id))
        elif event.outcome is not UNREGISTERED:
            self._finish_wait(client, event.outcome)
        elif is_ending:
            self._finish_wait(client, client.fallback_reply)
        else:
            # The cluster evicted this node's waiters, though it is alive.
            self._forget_waiter(client)
            self._propose_again(client)

    def _propose_again(self, client: BlockedClient) -> None:
        client.is_waking = True
        self._submit(client, client.request)

    def _handle_reply(self, client: BlockedClient, request: Request, reply: Reply) -> None:
        if isinstance(request, ConsumingRead):
            self._outbox.call_when_idle(partial(self._finish_wake, client, request, reply))
        elif isinstance(reply, CommandError):
            assert isinstance(request, WaiterControl)
            # If a confirmation fails, the log still decides the waiter's outcome.
            if request.action != CONFIRM_WAITER:
                self._outbox.call_when_idle(partial(self._abandon_waiter, client))

    def _finish_wake(self, client: BlockedClient, read: ConsumingRead, reply: Reply) -> None:
        """Handle the reply to a read that was proposed again."""
        self._wake_queues.finish_wake(client, read)
        is_ending = client.fallback_reply is not WOULD_BLOCK
        if read.waiter_id:
            self._by_waiter_id[read.waiter_id] = client
            if is_ending:
                self._submit(client, WaiterControl(CANCEL_WAITER, read.waiter_id))
        elif reply is not WOULD_BLOCK and reply is not NOT_EXECUTED:
            self._finish_wait(client, reply)
        elif is_ending:
            self._finish_wait(client, client.fallback_reply)
        elif not client.keys:
            self._propose_again(client)

    def _forget_waiter(self, client: BlockedClient) -> None:
        read = client.consuming_read
        if read is not None and read.waiter_id:
            del self._by_waiter_id[read.waiter_id]
            read.waiter_id = 0

    def _finish_wait(self, client: BlockedClient, reply: Reply) -> None:
        del self.by_handler[client.handler]
        if client.timer is not None:
            client.timer.cancel()
            client.timer = None
        self._forget_waiter(client)
        self._wake_queues.remove(client)
        self._outbox.deliver(client.handler, client.request, reply)


def _get_waiter_id(client: BlockedClient) -> int:
    read = client.consuming_read
    return 0 if read is None else read.waiter_id


def _get_uncertain_reply(client: BlockedClient) -> Reply:
    """Return the reply for a waiter that may have been served. It must not deny a delivery."""
    reply = client.fallback_reply
    is_empty = reply is None or reply is NULL_ARRAY
    is_denial = is_empty or reply is WOULD_BLOCK or reply is NOT_EXECUTED
    return OUTCOME_UNKNOWN if is_denial else reply
