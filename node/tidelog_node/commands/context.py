"""The execution context: everything that a command may read or modify."""

from typing import final

from tidelog_node.acl.user import User
from tidelog_node.keyspace.events import EventBus
from tidelog_node.keyspace.execution import ExecutionState
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.log_clock import LogClock
from tidelog_node.keyspace.timers import Timers
from tidelog_node.protocol.reply_limit import ReplyLimit
from tidelog_node.pubsub.subscriptions import SubscriberCounts
from tidelog_node.scripting.registry import ScriptRegistry
from tidelog_node.sharding.store import ShardStore
from tidelog_node.storage.overlay import Overlay
from tidelog_node.streams.registry import StreamRegistry


@final
class Context:
    """A state machine has one, which it passes to every command. Commands must not retain it."""

    def __init__(
        self,
        execution: ExecutionState,
        keyspace: Keyspace,
        streams: StreamRegistry,
        clock: LogClock,
        timers: Timers,
        events: EventBus,
        records: Overlay,
        reply_limit: ReplyLimit,
        shards: ShardStore,
    ) -> None:
        # The database of the current command.
        self.db = 0
        # True for the steps of a transaction, batch or script, which must not block.
        self.in_transaction = False
        # The work budget for the long reads and replies of one batch. It is not replicated.
        self.max_batch_reply_units = 5_000_000
        self.execution = execution
        self.keyspace = keyspace
        self.streams = streams
        self.shards = shards
        self.clock = clock
        self.timers = timers
        self.events = events
        # Replicated records that belong to no key, such as users and subscriber counts.
        self.records = records
        # Every loop whose length depends on a client's input must report its work here.
        self.preemption = records.preemption
        self.reply_limit = reply_limit
        self.subscribers = SubscriberCounts(records)
        self.scripting = ScriptRegistry(records)
        # The users who recently ran a script, by their record.
        self.script_users: dict[bytes, User] = {}

    @property
    def now_ms(self) -> int:
        """The log time. During a write it is the same on every replica."""
        return self.execution.now_ms

    @property
    def cluster_version(self) -> int:
        return self.execution.cluster_version

    @property
    def needs_reply(self) -> bool:
        """False if this node discards the reply, so that a write may skip building it."""
        return self.execution.needs_reply
