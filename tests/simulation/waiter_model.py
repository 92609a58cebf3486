"""The reference model of blocked consuming reads, as docs/architecture.md describes them."""

from dataclasses import dataclass

CONFIRMATION_TIMEOUT_MS = 1000
CONFIRMATION_TTL_MS = 250
WAITER_IDS_PER_ENTRY = 2**16


@dataclass
class ModelWaiter:
    operation: object
    replica_id: int
    incarnation: int
    # The deadline of a requested confirmation, or 0.
    deadline_ms: int = 0
    confirmed_until_ms: int = 0


class WaiterModel:
    """The waiters of one Raft group. Each waits on one key, whose waiters form a single queue."""

    def __init__(self):
        self.now_ms = 0
        self.waiters = {}
        # True during an atomic batch, which serves no waiter before it ends.
        self.is_suspended = False
        # The (operation, result) of each waiter that was served since the checker last looked.
        self.served = []
        # The replica ID and the incarnation of the node that proposed the current entry.
        self.proposer = (None, None)
        self._next_waiter_id = 0

    def is_waiting(self, operation):
        return any(waiter.operation is operation for waiter in self.waiters.values())

    def begin_entry(self, now_ms):
        self.now_ms = now_ms
        self.proposer = (None, None)
        for waiter in list(self.waiters.values()):
            if 0 < waiter.deadline_ms <= self.now_ms:
                self._remove_node(waiter.replica_id)
        self.serve_waiters()

    def begin_proposal(self, index, replica_id, incarnation):
        if any(
            waiter.replica_id == replica_id and waiter.incarnation != incarnation
            for waiter in self.waiters.values()
        ):
            self.evict_node(replica_id)
        self.proposer = (replica_id, incarnation)
        self._next_waiter_id = index * WAITER_IDS_PER_ENTRY

    def evict_node(self, replica_id):
        self._remove_node(replica_id)
        self.serve_waiters()

    def add_waiter(self, operation):
        self.waiters[self._next_waiter_id] = ModelWaiter(operation, *self.proposer)
        self._next_waiter_id += 1

    def is_all_reserved(self, operation):
        queue = self._get_queue(operation).values()
        return 0 < operation.count_deliverable() <= sum(w.operation.demand for w in queue)

    def redirect_waiters(self, history):
        """End the waiters on the keys of `history`, whose slot has left this shard."""
        for waiter_id, waiter in list(self.waiters.items()):
            if waiter.operation.history is history:
                self.served.append((self.waiters.pop(waiter_id).operation, "MOVED"))

    def apply_control(self, action, waiter_id):
        waiter = self.waiters.get(waiter_id)
        if waiter is None:
            return
        if action == b"confirm":
            waiter.deadline_ms = 0
            waiter.confirmed_until_ms = self.now_ms + CONFIRMATION_TTL_MS
        elif action == b"expire" and waiter.operation.count_deliverable():
            self._serve_waiter(waiter_id)
        else:
            del self.waiters[waiter_id]
        self.serve_waiters()

    def serve_waiters(self):
        if self.is_suspended:
            return
        operations = {w.operation.get_queue_id(): w.operation for w in self.waiters.values()}
        for _, operation in sorted(operations.items()):
            for waiter_id, waiter in self._get_queue(operation).items():
                if waiter.deadline_ms or not operation.count_deliverable():
                    break
                if waiter.replica_id != self.proposer[0] and self._is_unconfirmed(waiter):
                    self._request_confirmations(operation)
                    break
                self._serve_waiter(waiter_id)

    def _get_queue(self, operation):
        return {
            waiter_id: waiter
            for waiter_id, waiter in self.waiters.items()
            if waiter.operation.get_queue_id() == operation.get_queue_id()
        }

    def _is_unconfirmed(self, waiter):
        return waiter.operation.is_lossy and waiter.confirmed_until_ms <= self.now_ms

    def _request_confirmations(self, operation):
        remaining_count = operation.count_deliverable()
        for waiter in self._get_queue(operation).values():
            if remaining_count > 0 and self._is_unconfirmed(waiter) and not waiter.deadline_ms:
                waiter.deadline_ms = self.now_ms + CONFIRMATION_TIMEOUT_MS
            remaining_count -= waiter.operation.demand

    def _serve_waiter(self, waiter_id):
        operation = self.waiters.pop(waiter_id).operation
        self.served.append((operation, operation.run_on(operation.history.model)))

    def _remove_node(self, replica_id):
        self.waiters = {
            waiter_id: waiter
            for waiter_id, waiter in self.waiters.items()
            if waiter.replica_id != replica_id
        }
