"""The state machine's interface to replication: apply, query and checkpoint.

Restoring needs no method: the replica swaps the store, and opens a new machine on it.

These are abstract base classes and not protocols, because compiled code calls the methods of a
base class through a virtual table, and looks up those of a protocol by name.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Final, TypeAlias, final

from tidelog_node.commands.blocking import ConsumingRead
from tidelog_node.commands.request import Request
from tidelog_node.keyspace.events import EventBus
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.replies import Reply, ReplyMarker
from tidelog_node.storage.checkpoint import Checkpoint
from tidelog_node.storage.store import Store

# A `now_ms` for a query that needs no later time than that of the last applied entry.
AT_LOG_TIME: Final = 0

PREFETCH_COUNT: Final = 32

# The outcomes of a `WaiterEvent` that are not replies.
CONFIRMATION_REQUESTED: Final = ReplyMarker("confirmation requested")
UNREGISTERED: Final = ReplyMarker("unregistered")


@final
class WaiterEvent:
    """What a log entry did to a waiter of this node. `outcome` is its reply, or a marker above."""

    def __init__(self, waiter_id: int, outcome: Reply) -> None:
        self.waiter_id = waiter_id
        self.outcome = outcome


class WaiterRegistry(ABC):
    """The blocked consuming reads of the whole cluster, from cluster version 2 on.

    Executing one that returns WOULD_BLOCK registers it as a waiter of the node that proposed it.
    """

    def __init__(self) -> None:
        # The events that the replica has not yet taken.
        self.events: list[WaiterEvent] = []

    @abstractmethod
    def begin_proposal(self, replica_id: int, incarnation: int) -> None:
        """Call before a proposal's requests. It evicts the waiters of earlier incarnations."""

    @abstractmethod
    def evict_node(self, replica_id: int) -> None:
        """Apply the log entry that unregisters all waiters of a node."""

    @abstractmethod
    def get_incarnations(self) -> dict[int, int]:
        """Return the incarnation that registered the waiters of each replica ID that has any."""

    @abstractmethod
    def subscribe(self, replica_id: int) -> list[int]:
        """Produce events for the existing waiters of `replica_id`, and return their IDs."""


class ReadSnapshot(ABC):
    """The state at one moment, for a read that runs while later entries are applied."""

    def __init__(self, preemption: Preemption) -> None:
        self.preemption = preemption

    @abstractmethod
    def read(self, request: Request) -> Reply: ...

    @abstractmethod
    def close(self) -> None: ...


class StateMachine(ABC):
    """A deterministic function of the log. Any method may be suspended through `preemption`."""

    def __init__(self, preemption: Preemption, waiters: WaiterRegistry) -> None:
        self.preemption = preemption
        self.waiters = waiters

    # Applying the log.

    @abstractmethod
    def begin_term(self, time_ms: int) -> None:
        """Call with the time of a term's first entry, before `begin_entry`."""

    @abstractmethod
    def begin_entry(self, index: int, time_ms: int, is_disk_full: bool) -> None:
        """Advance to the log entry at `index`, and fire the timers that are due."""

    @abstractmethod
    def iterate_requests(self, data: bytes, offset: int) -> Iterator[Request]:
        """Decode the requests of a log entry, a few at a time, and prefetch for them."""

    @abstractmethod
    def prefetch(self, requests: list[Request], start: int) -> None:
        """Speed up the `PREFETCH_COUNT` requests from index `start` on, which run next."""

    @abstractmethod
    def execute(self, request: Request, needs_reply: bool) -> Reply:
        """Execute a command of the current log entry, and then serve the waiters."""

    @abstractmethod
    def begin_script_effects(self, index: int, effects: bytes, should_record: bool) -> None:
        """Optionally call it before the entry at `index`, and `end_script_effects` after it.

        `effects` is empty, or what another replica recorded for that entry. It only saves work.
        """

    @abstractmethod
    def end_script_effects(self) -> bytes:
        """Return the recorded writes of the entry's scripts, or b"" if there are none."""

    @abstractmethod
    def raise_cluster_version(self, version: int) -> None:
        """Apply the log entry that raises the cluster version. A lower `version` has no effect."""

    @abstractmethod
    def correct_clock(self, offset_ms: int) -> None:
        """Apply the log entry that sets the offset of log time from Unix time."""

    # The position in the log. It tells the leader when to propose entries of its own.

    @abstractmethod
    def get_applied_index(self) -> int: ...

    @abstractmethod
    def get_cluster_version(self) -> int: ...

    @abstractmethod
    def get_log_ms(self) -> int: ...

    @abstractmethod
    def get_clock_offset_ms(self) -> int:
        """Return log time minus Unix time."""

    @abstractmethod
    def get_next_due_ms(self) -> int:
        """Return the log time at which the first timer is due, or 0 if there is none."""

    # Queries, which change nothing.

    @abstractmethod
    def is_log_behind(self, time_ms: int) -> bool:
        """Return True if a read at `time_ms` must wait for a log entry to fire a timer."""

    @abstractmethod
    def read(self, request: Request, now_ms: int) -> Reply:
        """Execute a read between log entries, at `now_ms` or at log time if that is later."""

    @abstractmethod
    def is_no_op(self, request: Request, now_ms: int) -> bool:
        """Return True if the write `request` need not be executed at `now_ms`, as in `read`."""

    @abstractmethod
    def execute_no_op(self, request: Request) -> Reply:
        """Return the reply to a write that `is_no_op` has accepted since the last log entry."""

    @abstractmethod
    def needs_snapshot(self, request: Request) -> bool:
        """Return True for a long read, which should run on `open_snapshot`."""

    @abstractmethod
    def open_snapshot(self, now_ms: int) -> ReadSnapshot:
        """Capture the state for reads at `now_ms`, or at log time if that is later."""

    @abstractmethod
    def count_deliverable(self, read: ConsumingRead, key: bytes, limit: int) -> int:
        """Count the entries that `key` could deliver to the blocked `read`, up to `limit`."""

    @abstractmethod
    def get_claim_due_ms(self, read: ConsumingRead, key: bytes) -> int | None:
        """Return the log time at which a pending entry of `key` becomes deliverable to `read`."""

    # Checkpoints and digests.

    @abstractmethod
    def get_dirty_bytes(self) -> int:
        """Estimate the memory that a checkpoint would release."""

    @abstractmethod
    def has_garbage(self) -> bool:
        """Return True if another checkpoint is likely to free space on disk."""

    @abstractmethod
    def prepare_checkpoint(self) -> bool:
        """Do a short part of the work of `begin_checkpoint`. Return True if the rest is short."""

    @abstractmethod
    def begin_checkpoint(self, cluster_state: bytes) -> Checkpoint:
        """Freeze the changes so far. The result writes them on any thread, while applies go on."""

    @abstractmethod
    def end_checkpoint(self, checkpoint: Checkpoint) -> None: ...

    @abstractmethod
    def prepare_digest(self, is_cancelled: Callable[[], bool] | None = None) -> Callable[[], bytes]:
        """Capture the state, and return a function that hashes it once, on any thread.

        That function polls `is_cancelled`, and returns b"" if it is cancelled.
        """


StateMachineFactory: TypeAlias = Callable[[Store, EventBus], StateMachine]
