"""An extra replica of one shard, which applies each request as soon as the checker sees it commit.

It tells the checker which slots the shard serves between any two requests, and at what log time.
The model alone decides what the commands on those slots return.
"""

from tidelog_node.cluster import frames
from tidelog_node.cluster.applied_state import AppliedState
from tidelog_node.keyspace.events import EventBus
from tidelog_node.raft.entries import COMMAND, Entry, SnapshotMetadata
from tidelog_node.raft.membership import EMPTY_MEMBERSHIP
from tidelog_node.replication.applier import Applier
from tidelog_node.state_machine.machine import CommandStateMachine
from tidelog_node.storage.store import Store

_SEGMENT_BYTES = 65536


class LogReplayer:
    def __init__(self, path):
        self._store = Store.create(path)
        self.machine = CommandStateMachine(self._store, EventBus(), _SEGMENT_BYTES)
        applied_state = AppliedState(SnapshotMetadata(0, 0, 0, EMPTY_MEMBERSHIP))
        self._applier = Applier(self.machine, applied_state, None)

    def begin_entry(self, entry):
        """Apply all of `entry` except the requests of a proposal."""
        if entry.kind == COMMAND and entry.data[:1] == bytes([frames.PROPOSAL]):
            header = entry.data[: frames.PROPOSAL_HEADER_BYTES]
            entry = Entry(entry.index, entry.term, entry.time_ms, entry.kind, header)
        self._applier.apply_entry(entry)

    def apply_request(self, request):
        self.machine.execute(request, False)

    def close(self):
        self._store.close()
