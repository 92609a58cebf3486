"""Applies committed entries to the state machine and to the cluster layer's state."""

from collections.abc import Callable

from tidelog_node.cluster.applied_state import AppliedState, TermStart
from tidelog_node.cluster.config import ClusterConfig
from tidelog_node.cluster.data_directory import DataDirectory
from tidelog_node.cluster.frames import (
    CLOCK,
    DIGEST,
    EVICT,
    PROPOSAL,
    PROPOSAL_HEADER_BYTES,
    SPACE,
    VERSION,
    read_frame_field,
)
from tidelog_node.errors import ApplyError, CorruptionError, StartError
from tidelog_node.keyspace.events import EventBus
from tidelog_node.raft.entries import MEMBERSHIP, Entry
from tidelog_node.raft.membership import Membership
from tidelog_node.replication.pipeline import Pipeline
from tidelog_node.state_machine.interface import StateMachine, StateMachineFactory
from tidelog_node.versions import MAX_CLUSTER_VERSION


def open_state_machine(
    create_machine: StateMachineFactory,
    directory: DataDirectory,
    events: EventBus,
    pipeline: Pipeline,
) -> StateMachine:
    """Open the state in `directory`, with its commands preemptible by the apply task."""
    machine = create_machine(directory.store, events)
    pipeline.executor.apply_task.attach(machine.preemption)
    directory.raise_cluster_version(machine.get_cluster_version())
    return machine


class Applier:
    """Interprets each log entry. `pipeline` is None when replaying the log of a stopped node."""

    def __init__(
        self, machine: StateMachine, applied_state: AppliedState, pipeline: Pipeline | None
    ) -> None:
        self.machine = machine
        self.applied_state = applied_state
        self.config = ClusterConfig.decode(applied_state.membership.context)
        # The amount of log that a restart would have to replay.
        self.log_bytes_since_checkpoint = 0
        self._pipeline = pipeline

    def restore(self, machine: StateMachine, applied_state: AppliedState) -> None:
        self.machine = machine
        self.applied_state = applied_state
        self.log_bytes_since_checkpoint = 0
        self.set_membership(applied_state.membership)

    def set_membership(self, membership: Membership) -> None:
        self.applied_state.membership = membership
        self.config = ClusterConfig.decode(membership.context)

    def call_when_idle(self, callback: Callable[[], None]) -> None:
        """Call `callback`, which uses the machine, once no command is suspended in it."""
        if self._pipeline is None:
            callback()
        else:
            self._pipeline.executor.apply_task.call_when_idle(callback)

    def apply_entry(self, entry: Entry) -> None:
        try:
            self._apply_entry(entry)
        except (CorruptionError, OSError, StartError):
            raise  # A failure of this node, not of the entry.
        except Exception as error:
            raise ApplyError(entry.index, error) from error

    def _apply_entry(self, entry: Entry) -> None:
        applied_state = self.applied_state
        assert entry.index == applied_state.index + 1
        if entry.term != applied_state.term:
            self.machine.begin_term(entry.time_ms)
            applied_state.record_term_start(TermStart(entry.term, entry.index, entry.time_ms))
        applied_state.index = entry.index
        applied_state.term = entry.term
        applied_state.time_ms = entry.time_ms
        self.log_bytes_since_checkpoint += entry.get_size_bytes()
        self.machine.begin_entry(entry.index, entry.time_ms, applied_state.is_out_of_space)
        self._serve_blocked_clients()
        data = entry.data
        if entry.kind == MEMBERSHIP:
            self.set_membership(Membership.decode(data))
        elif not data:
            return
        elif data[0] == PROPOSAL:
            self._apply_proposal(data)
        elif data[0] == SPACE:
            applied_state.is_out_of_space = read_frame_field(data, 0) == 1
        elif data[0] == DIGEST:
            applied_state.digest_nonce = read_frame_field(data, 0)
        elif data[0] == CLOCK:
            self.machine.correct_clock(read_frame_field(data, 0))
        elif data[0] == EVICT:
            self.machine.waiters.evict_node(read_frame_field(data, 0))
        elif data[0] == VERSION and read_frame_field(data, 0) <= MAX_CLUSTER_VERSION:
            self.machine.raise_cluster_version(read_frame_field(data, 0))
            if self._pipeline is not None:
                self._pipeline.executor.blocked_clients.register_waiters(self.machine)
        else:
            raise StartError(f"log entry {entry.index} needs a later build; upgrade this node")
        self._serve_blocked_clients()

    def _apply_proposal(self, data: bytes) -> None:
        origin_id = read_frame_field(data, 0)
        incarnation = read_frame_field(data, 1)
        sequence = read_frame_field(data, 2)
        if not self.applied_state.accept_proposal(origin_id, incarnation, sequence):
            return
        self.machine.waiters.begin_proposal(origin_id, incarnation)
        pipeline = self._pipeline
        if (
            pipeline is not None
            and origin_id == pipeline.replica_id
            and incarnation >= pipeline.incarnation
        ):
            pipeline.run_proposal(self.machine, data)
            return
        for request in self.machine.iterate_requests(data, PROPOSAL_HEADER_BYTES):
            self.machine.execute(request, False)
            self._serve_blocked_clients()

    def _serve_blocked_clients(self) -> None:
        if self._pipeline is not None:
            self._pipeline.executor.blocked_clients.serve_ready_keys(self.machine)
