"""Decides whether this node can serve requests, and whether clients should stay connected."""

from enum import Enum

import structlog

from tidelog_node.cluster.timeouts import QUORUM_TIMEOUT_TICKS
from tidelog_node.keyspace.events import EventBus
from tidelog_node.raft.config import TICK_MS
from tidelog_node.raft.core import Raft
from tidelog_node.raft.membership import NO_NODE_ID, Membership
from tidelog_node.replication.applier import Applier
from tidelog_node.replication.snapshot_receiver import SnapshotReceiver


class Outage(Enum):
    """The reason why a node cannot serve. Each value is the log event that reports it."""

    NO_QUORUM = "lost quorum"
    NOT_JOINED = "waiting for the cluster to form"
    RECEIVING_SNAPSHOT = "cannot serve until the snapshot is installed"
    REMOVED = "removed from the cluster"


class AvailabilityMonitor:
    """A node is unavailable once it has been unable to serve for 3 s, or has been removed."""

    def __init__(
        self, events: EventBus, raft: Raft, applier: Applier, receiver: SnapshotReceiver
    ) -> None:
        self.is_available = True
        self._events = events
        self._raft = raft
        self._applier = applier
        self._receiver = receiver
        # The last membership that included this node. Each read of a socket would search it.
        self._own_membership: Membership | None = None
        self._was_member = False
        self._outage_ticks = 0

    def can_serve(self) -> bool:
        """Return True if this node could apply its own proposals, given a leader."""
        return (
            not self._applier.config.is_bootstrapping
            and self._receiver.download is None
            and self._is_member()
        )

    def tick(self) -> None:
        outage = self._detect_outage()
        outage_ms = self._outage_ticks * TICK_MS
        self._outage_ticks = 0 if outage is None else self._outage_ticks + 1
        if outage is None and not self.is_available:
            structlog.get_logger().info("regained quorum", outage_ms=outage_ms)
            self._set_available(True)
        elif (
            outage is not None
            and self.is_available
            and (outage is Outage.REMOVED or self._outage_ticks >= QUORUM_TIMEOUT_TICKS)
        ):
            structlog.get_logger().warning(f"{outage.value}; closing client connections")
            self._set_available(False)

    def _detect_outage(self) -> Outage | None:
        if not self._is_member():
            return Outage.REMOVED if self._was_member else Outage.NOT_JOINED
        self._was_member = True
        if self._applier.config.is_bootstrapping:
            return Outage.NOT_JOINED
        if self._receiver.download is not None:
            return Outage.RECEIVING_SNAPSHOT
        return Outage.NO_QUORUM if self._raft.leader_id == NO_NODE_ID else None

    def _is_member(self) -> bool:
        membership = self._raft.membership
        if membership is not self._own_membership and self._raft.id in membership.members:
            self._own_membership = membership
        return membership is self._own_membership

    def _set_available(self, is_available: bool) -> None:
        self.is_available = is_available
        self._events.emit("availability", [])
