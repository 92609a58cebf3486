"""The replicated queues of blocked consuming reads, which are called waiters.

WAITERS waiter-ID 0   the replica ID and incarnation of the client's node, then the request
WAITERS waiter-ID 1   the timer and the confirmation, once the waiter has had either

All waiters are also in memory. The nodes' limits on client connections bound their number.
"""

from collections import OrderedDict
from struct import Struct
from typing import Final, final

from librt.strings import BytesWriter, read_u64_be

from tidelog_node.commands.blocking import ConsumingRead
from tidelog_node.keyspace.layout import WAITERS, pack_u64
from tidelog_node.keyspace.timers import WAITER_TIMER
from tidelog_node.protocol.arguments import MAX_INT
from tidelog_node.state_machine.command_table import COMMAND_TABLE
from tidelog_node.state_machine.log_codec import encode_request, read_requests
from tidelog_node.state_machine.state import ReplicatedState

_REQUEST_SUFFIX: Final = b"\0"
_STATUS_SUFFIX: Final = b"\1"
_OWNER: Final = Struct("<QQ")
_STATUS: Final = Struct("<QQ?")


@final
class Waiter:
    """One blocked read. IDs increase in order of arrival."""

    def __init__(self, waiter_id: int, replica_id: int, read: ConsumingRead) -> None:
        self.waiter_id = waiter_id
        self.replica_id = replica_id
        self.read = read
        self.keys = list(dict.fromkeys(read.get_wait_keys()))
        # The maximum number of entries that it takes from one key.
        self.demand = read.get_max_entry_count() or MAX_INT
        # The time of its timer, or 0. This is the deadline of its confirmation if `is_confirming`,
        # and otherwise the time at which a pending entry becomes deliverable.
        self.due_ms = 0
        self.is_confirming = False
        # The log time at which its last confirmation expires.
        self.confirmed_until_ms = 0
        # Whether its client is connected to this node. It is not replicated.
        self.is_local = False
        self.has_status_record = False


@final
class WaiterQueue:
    """The waiters that compete for the same entries of one key, in order of arrival."""

    def __init__(self) -> None:
        self.waiters: OrderedDict[int, Waiter] = OrderedDict()
        self.total_demand = 0

    def get_first(self) -> Waiter:
        return next(iter(self.waiters.values()))


@final
class WaiterOwner:
    """The waiters of one node, which all belong to one of its incarnations."""

    def __init__(self, incarnation: int) -> None:
        self.incarnation = incarnation
        self.waiters: dict[int, Waiter] = {}


@final
class WaiterStore:
    """Keeps the waiters' records, timers and in-memory indexes consistent."""

    def __init__(self, state: ReplicatedState) -> None:
        self.by_id: dict[int, Waiter] = {}
        # By replica ID.
        self.owners: dict[int, WaiterOwner] = {}
        # By database and key, then by group name, then by wait queue ID.
        self._queues: dict[tuple[int, bytes], dict[bytes, dict[int, WaiterQueue]]] = {}
        self._records = state.records
        self._timers = state.timers
        self._watch = state.events.waiter_watch
        self._watch.clear()
        self._load_waiters()

    def find_queue(self, read: ConsumingRead, key: bytes) -> WaiterQueue | None:
        groups = self._queues.get((read.db, key))
        queues = None if groups is None else groups.get(read.group_name)
        return None if queues is None else queues.get(read.wait_queue_id)

    def list_queues(
        self, db: int, key: bytes, group_names: dict[bytes, None] | None
    ) -> list[WaiterQueue]:
        """Return the queues of `group_names`, or all if it is None, in no replicated order."""
        queues: list[WaiterQueue] = []
        groups = self._queues.get((db, key))
        if groups is not None:
            for group_name in list(groups) if group_names is None else list(group_names):
                self._records.preemption.add_work()
                if group_name in groups:
                    queues.extend(groups[group_name].values())
        return queues

    def add(self, waiter: Waiter, incarnation: int) -> None:
        record = BytesWriter()
        record.write(_OWNER.pack(waiter.replica_id, incarnation))
        encode_request(waiter.read, record)
        self._records.insert(_get_prefix(waiter) + _REQUEST_SUFFIX, record.getvalue())
        self._index_waiter(waiter, incarnation)

    def update_status(self, waiter: Waiter, due_ms: int, is_confirming: bool) -> None:
        """Set the timer of `waiter` (0 cancels it), and save its status."""
        self._move_timer(waiter, due_ms)
        waiter.is_confirming = is_confirming
        record_key = _get_prefix(waiter) + _STATUS_SUFFIX
        record = _STATUS.pack(due_ms, waiter.confirmed_until_ms, is_confirming)
        if waiter.has_status_record:
            self._records.put(record_key, record)
        else:
            self._records.insert(record_key, record)
            waiter.has_status_record = True

    def remove(self, waiter: Waiter) -> None:
        self._move_timer(waiter, 0)
        prefix = _get_prefix(waiter)
        self._records.delete(prefix + _REQUEST_SUFFIX)
        if waiter.has_status_record:
            self._records.delete(prefix + _STATUS_SUFFIX)
        del self.by_id[waiter.waiter_id]
        owner = self.owners[waiter.replica_id]
        del owner.waiters[waiter.waiter_id]
        if not owner.waiters:
            del self.owners[waiter.replica_id]
        for key in waiter.keys:
            self._records.preemption.add_work()
            self._dequeue_waiter(waiter, key)

    def _load_waiters(self) -> None:
        for record_key, record in self._records.scan_prefix(WAITERS):
            waiter_id = int(read_u64_be(record_key, len(WAITERS)))
            if record_key.endswith(_STATUS_SUFFIX):
                waiter = self.by_id[waiter_id]
                status = _STATUS.unpack(record)
                waiter.due_ms, waiter.confirmed_until_ms, waiter.is_confirming = status
                waiter.has_status_record = True
            else:
                replica_id, incarnation = _OWNER.unpack_from(record)
                read = next(read_requests(COMMAND_TABLE, record, _OWNER.size, None))
                assert isinstance(read, ConsumingRead)
                self._index_waiter(Waiter(waiter_id, replica_id, read), incarnation)

    def _index_waiter(self, waiter: Waiter, incarnation: int) -> None:
        self.by_id[waiter.waiter_id] = waiter
        if waiter.replica_id not in self.owners:
            self.owners[waiter.replica_id] = WaiterOwner(incarnation)
        self.owners[waiter.replica_id].waiters[waiter.waiter_id] = waiter
        read = waiter.read
        for key in waiter.keys:
            self._records.preemption.add_work()
            queue = self.find_queue(read, key)
            if queue is None:
                groups = self._queues.setdefault((read.db, key), {})
                queue = groups.setdefault(read.group_name, {})[read.wait_queue_id] = WaiterQueue()
                self._watch.keys[read.db].add(key)
            queue.waiters[waiter.waiter_id] = waiter
            queue.total_demand += waiter.demand

    def _dequeue_waiter(self, waiter: Waiter, key: bytes) -> None:
        read = waiter.read
        groups = self._queues[read.db, key]
        queues = groups[read.group_name]
        queue = queues[read.wait_queue_id]
        del queue.waiters[waiter.waiter_id]
        queue.total_demand -= waiter.demand
        if not queue.waiters:
            del queues[read.wait_queue_id]
        if not queues:
            del groups[read.group_name]
        if not groups:
            del self._queues[read.db, key]
            self._watch.keys[read.db].remove(key)

    def _move_timer(self, waiter: Waiter, due_ms: int) -> None:
        if waiter.due_ms:
            self._timers.cancel(waiter.due_ms, WAITER_TIMER, pack_u64(waiter.waiter_id))
        if due_ms:
            self._timers.add(due_ms, WAITER_TIMER, pack_u64(waiter.waiter_id))
        waiter.due_ms = due_ms


def _get_prefix(waiter: Waiter) -> bytes:
    return WAITERS + pack_u64(waiter.waiter_id)
