"""Blocked reads that only their own node knows of. It wakes them when it applies an entry.

A plain read (XREAD) runs again immediately. At cluster version 1, a group read is proposed again,
and only as many group readers are woken as there are entries to deliver.
"""

import heapq
from collections import OrderedDict
from collections.abc import Callable
from typing import final

from tidelog_node.cluster.host import TimerHandle
from tidelog_node.commands.blocking import ConsumingRead
from tidelog_node.commands.request import Request
from tidelog_node.keyspace.events import KeyWatch
from tidelog_node.protocol.replies import WOULD_BLOCK, Reply
from tidelog_node.replication.outbox import ReplyHandler
from tidelog_node.state_machine.interface import AT_LOG_TIME, StateMachine


@final
class BlockedClient(ReplyHandler):
    """One blocked read. It also receives the replies to what this node proposes on its behalf."""

    def __init__(
        self,
        handler: ReplyHandler,
        request: Request,
        handle_reply: Callable[["BlockedClient", Request, Reply], None],
    ) -> None:
        super().__init__()
        self.handler = handler
        self.request = request
        self.consuming_read = request if isinstance(request, ConsumingRead) else None
        # The keys on which it is in `WakeQueues`.
        self.keys: list[bytes] = []
        self.timer: TimerHandle | None = None
        # True while its read has been proposed again and has no result yet.
        self.is_waking = False
        # The reply if its wait ends without entries. WOULD_BLOCK means to keep waiting.
        self.fallback_reply: Reply = WOULD_BLOCK
        self._handle_reply = handle_reply

    def on_reply(self, request: Request, reply: Reply) -> None:
        self._handle_reply(self, request, reply)


class _WaitQueue:
    """Group readers that compete for the same entries, in order of arrival."""

    def __init__(self) -> None:
        self.clients: OrderedDict[BlockedClient, None] = OrderedDict()
        self.waking_count = 0


class _KeyClients:
    """The readers that are blocked on one key."""

    def __init__(self) -> None:
        self.plain_readers: dict[BlockedClient, None] = {}
        # By group name, then by wait queue ID.
        self.queues: dict[bytes, dict[int, _WaitQueue]] = {}

    def get_queue(self, read: ConsumingRead) -> _WaitQueue:
        return self.queues[read.group_name][read.wait_queue_id]

    def add(self, client: BlockedClient) -> bool:
        """Add `client`. Return True if it is the first of a new queue of group readers."""
        read = client.consuming_read
        if read is None:
            self.plain_readers[client] = None
            return False
        queues = self.queues.setdefault(read.group_name, {})
        is_first = read.wait_queue_id not in queues
        if is_first:
            queues[read.wait_queue_id] = _WaitQueue()
        queues[read.wait_queue_id].clients[client] = None
        return is_first

    def remove(self, client: BlockedClient) -> None:
        read = client.consuming_read
        if read is None:
            del self.plain_readers[client]
            return
        clients = self.get_queue(read).clients
        del clients[client]
        if not clients:
            queues = self.queues[read.group_name]
            del queues[read.wait_queue_id]
            if not queues:
                del self.queues[read.group_name]


class WakeQueues:
    """The clients by key. `finish_wait` must `remove` the client that it receives."""

    def __init__(
        self,
        watch: KeyWatch,
        submit: Callable[[ReplyHandler, Request], None],
        finish_wait: Callable[[BlockedClient, Reply], None],
    ) -> None:
        self._watch = watch
        self._submit = submit
        self._finish_wait = finish_wait
        self._by_key: dict[tuple[int, bytes], _KeyClients] = {}
        # The times at which pending entries become claimable: a heap, and the earliest of each
        # group.
        self._claim_timers: list[tuple[int, int, bytes, bytes]] = []
        self._claim_due_ms: dict[tuple[int, bytes, bytes], int] = {}

    def add(self, client: BlockedClient) -> None:
        db, read = client.request.db, client.consuming_read
        keys = client.request.get_keys() if read is None else read.get_wait_keys()
        client.keys = list(dict.fromkeys(keys))
        for key in client.keys:
            key_clients = self._by_key.get((db, key))
            if key_clients is None:
                key_clients = self._by_key[db, key] = _KeyClients()
                self._watch.keys[db].add(key)
            if key_clients.add(client) and read is not None:
                # Checking the new queue sets its claim timer.
                self._watch.mark_group(db, key, read.group_name)

    def remove(self, client: BlockedClient) -> None:
        db = client.request.db
        for key in client.keys:
            key_clients = self._by_key[db, key]
            key_clients.remove(client)
            if not key_clients.plain_readers and not key_clients.queues:
                del self._by_key[db, key]
                self._watch.keys[db].remove(key)
        client.keys = []

    def finish_wake(self, client: BlockedClient, read: ConsumingRead) -> None:
        self._set_waking(client, read, False)
        # Entries that were reserved for this reader may now be available to another.
        for key in client.keys:
            self._watch.mark_group(read.db, key, read.group_name)

    def recheck_all(self) -> None:
        for db in range(len(self._watch.keys)):
            self._watch.mark_database(db)

    def serve_ready_keys(self, machine: StateMachine) -> None:
        """Serve or wake the readers of every key and group that has changed."""
        while self._watch.ready:
            # A plain reader reads all its keys at once, however many of them have changed.
            still_blocked: set[BlockedClient] = set()
            for (db, key), group_names in self._watch.take_ready().items():
                machine.preemption.add_work()
                key_clients = self._by_key.get((db, key))
                if key_clients is None:
                    continue
                if group_names is None:
                    self._serve_plain_readers(machine, key_clients, still_blocked)
                for group_name in list(key_clients.queues if group_names is None else group_names):
                    for queue in list(key_clients.queues.get(group_name, {}).values()):
                        # Each wake signals its group when it ends. Checking the queue only after
                        # the last one keeps the work linear in the number of readers woken.
                        if group_names is None or queue.waking_count == 0:
                            self._wake_queue(machine, key, queue)

    def fire_due_timers(self, machine: StateMachine, now_ms: int) -> None:
        """Wake the first reader of each queue that has an entry that is claimable by `now_ms`."""
        while self._claim_timers and self._claim_timers[0][0] <= now_ms:
            machine.preemption.add_work()
            due_ms, db, key, group_name = heapq.heappop(self._claim_timers)
            if self._claim_due_ms.get((db, key, group_name)) != due_ms:
                continue
            del self._claim_due_ms[db, key, group_name]
            key_clients = self._by_key.get((db, key))
            if key_clients is None:
                continue
            for queue in key_clients.queues.get(group_name, {}).values():
                first_client = next(iter(queue.clients))
                read = first_client.consuming_read
                assert read is not None
                if first_client.is_waking:
                    continue
                claim_due_ms = machine.get_claim_due_ms(read, key)
                if claim_due_ms is not None and claim_due_ms <= now_ms:
                    self._wake_client(machine, first_client, read)
            self._watch.mark_group(db, key, group_name)

    def _serve_plain_readers(
        self,
        machine: StateMachine,
        key_clients: _KeyClients,
        still_blocked: set[BlockedClient],
    ) -> None:
        for client in list(key_clients.plain_readers):
            if client in still_blocked:
                continue
            reply = machine.read(client.request, AT_LOG_TIME)
            if reply is WOULD_BLOCK:
                still_blocked.add(client)
            else:
                self._finish_wait(client, reply)

    def _wake_queue(self, machine: StateMachine, key: bytes, queue: _WaitQueue) -> None:
        machine.preemption.add_work()
        if queue.waking_count == len(queue.clients):
            return
        reserved_count = 0
        count_limit = 0
        available_count = 0
        for client in queue.clients:
            machine.preemption.add_work()
            read = client.consuming_read
            assert read is not None
            if not client.is_waking:
                if reserved_count >= count_limit:
                    # Doubling the limit keeps the cost of counting linear in the readers woken.
                    count_limit = 2 * reserved_count + 1
                    available_count = machine.count_deliverable(read, key, count_limit)
                if available_count <= reserved_count:
                    if reserved_count == 0:
                        self._set_claim_timer(read, key, machine.get_claim_due_ms(read, key))
                    return
                self._wake_client(machine, client, read)
            max_entry_count = read.get_max_entry_count()
            if max_entry_count == 0:
                return
            reserved_count += max_entry_count

    def _wake_client(
        self, machine: StateMachine, client: BlockedClient, read: ConsumingRead
    ) -> None:
        self._set_waking(client, read, True)
        self._submit(client, read)
        machine.preemption.add_work(5 + len(client.keys))

    def _set_waking(self, client: BlockedClient, read: ConsumingRead, is_waking: bool) -> None:
        client.is_waking = is_waking
        for key in client.keys:
            self._by_key[read.db, key].get_queue(read).waking_count += 1 if is_waking else -1

    def _set_claim_timer(self, read: ConsumingRead, key: bytes, due_ms: int | None) -> None:
        if due_ms is None:
            return
        db, group_name = read.db, read.group_name
        if due_ms < self._claim_due_ms.get((db, key, group_name), due_ms + 1):
            self._claim_due_ms[db, key, group_name] = due_ms
            heapq.heappush(self._claim_timers, (due_ms, db, key, group_name))
