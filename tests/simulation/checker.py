"""Checks that the clients' history is linearizable, and that the replicas agree.

The committed log supplies the order of the writes and each write's time. The checker applies it to
the model of each `History`, which then checks the replies. A write runs at most once, except that a
blocked group read may also have run before and found nothing. From cluster version 2 on, such a
read also runs in the entry in which `WaiterModel` serves it.
"""

from tests.simulation.history import check_executions
from tests.simulation.model import Model
from tests.simulation.operations import UNANSWERED, get_request_key
from tests.simulation.waiter_model import WaiterModel
from tests.support.raft_group import advance_snapshot
from tidelog_node.cluster import frames
from tidelog_node.raft.entries import COMMAND, SnapshotMetadata
from tidelog_node.raft.membership import EMPTY_MEMBERSHIP
from tidelog_node.state_machine.command_table import decode_requests
from tidelog_node.state_machine.waiter_control import WaiterControl
from tidelog_node.versions import VERSION_1

FAILURE_REPLIES = ("NOQUORUM", "UNCERTAIN", UNANSWERED)


class LinearizabilityChecker:
    """Follows the log of one Raft group, which orders the writes of `histories`."""

    def __init__(self, histories):
        self.histories = list(histories)
        self.waiters = WaiterModel()
        self.committed = SnapshotMetadata(0, 0, 0, EMPTY_MEMBERSHIP)
        self.cluster_version = VERSION_1
        self.is_out_of_space = False
        self.answered_count = 0
        self.failed_count = 0
        self._writes = {}
        # By log index: the entry's term, and the position that each history reached in it.
        self._terms = [0]
        self._positions = [dict.fromkeys(histories, 0)]
        self._last_proposals = {}
        self._digests = {}
        for history in histories:
            history.model.waiters = self.waiters

    @property
    def membership(self):
        return self.committed.membership

    def is_read_ready(self, operation, index):
        """Return True if a read that is blocked must be answered once `index` is applied."""
        position = self._positions[index].get(operation.history)
        return position is None or bool(operation.run_on(operation.history.states[position]))

    def record_request(self, operation):
        """`operation.history` must be set."""
        operation.history.record_request(operation)
        if operation.request.is_write:
            self._writes[get_request_key(operation.request)] = operation

    def observe(self, replica):
        log = replica.raft.log
        while self.committed.index < log.commit_index:
            for entry in log.read_entries(self.committed.index + 1, log.commit_index, 10_000):
                self._apply_entry(entry)
        applied_state, digest = (
            replica.applier.applied_state,
            replica.store_tasks.digest_runner.digest,
        )
        assert self._terms[applied_state.index] == applied_state.term, (
            f"two entries committed at {applied_state.index}"
        )
        if digest.value:
            self.compare_digest(digest.index, digest.value)

    def compare_digest(self, index, value):
        assert self._digests.setdefault(index, value) == value, f"replicas differ at {index}"

    def check_reply(self, operation, connection_position):
        """Check the reply of `operation`. Return the position that its connection reached."""
        min_position = max(operation.min_position, connection_position)
        if operation.reply in FAILURE_REPLIES:
            self.failed_count += 1
            check_executions(operation)
            return min_position
        may_be_rejected = operation.proposer_version < operation.since and not operation.executions
        if may_be_rejected and operation.reply in ("ERR", "NOSCRIPT"):
            # Its node had not yet applied the entry that raises the cluster version. The error of
            # an operation that was executed must instead match the model.
            operation.is_linearized = True
            return min_position
        self.answered_count += 1
        return operation.history.linearize_operation(operation, min_position)

    def _apply_entry(self, entry):
        assert entry.time_ms >= self.committed.time_ms, "time went back"
        self.committed = advance_snapshot(self.committed, entry)
        self._terms.append(entry.term)
        self._begin_entry(entry)
        kind = entry.data[0] if entry.kind == COMMAND and entry.data else None
        if kind == frames.PROPOSAL:
            if self._accept_proposal(entry.data):
                self._apply_proposal(entry)
        elif kind is not None:
            self._apply_control_entry(kind, frames.read_frame_field(entry.data, 0))
        self._record_executions([])
        self._positions.append({history: history.position for history in self.histories})

    def _begin_entry(self, entry):
        self._advance_time(entry.time_ms)

    def _advance_time(self, now_ms):
        for history in self.histories:
            if history.model.advance_time(now_ms):
                history.record_state()
        self.waiters.begin_entry(now_ms)
        self._record_executions([])

    def _apply_control_entry(self, kind, value):
        if kind == frames.SPACE:
            self.is_out_of_space = bool(value)
        elif kind == frames.VERSION:
            self.cluster_version = max(self.cluster_version, value)
        elif kind == frames.EVICT:
            self.waiters.evict_node(value)
        for history in self.histories:
            history.model.is_out_of_space = self.is_out_of_space
            if kind == frames.CLOCK:
                history.model.offset_ms = value
            elif kind == frames.VERSION and self.cluster_version > VERSION_1:
                history.cluster_version = self.cluster_version
                history.model.raise_cluster_version()

    def _apply_proposal(self, entry):
        replica_id, incarnation = (frames.read_frame_field(entry.data, index) for index in (0, 1))
        self.waiters.begin_proposal(entry.index, replica_id, incarnation)
        for request in decode_requests(entry.data, frames.PROPOSAL_HEADER_BYTES):
            self._record_executions([])
            self._apply_request(request)

    def _apply_request(self, request):
        if isinstance(request, WaiterControl):
            self.waiters.apply_control(request.args[1], request.waiter_id)
        else:
            self._execute_operation(self._writes[get_request_key(request)])

    def _accept_proposal(self, proposal):
        """Deduplicate proposals independently of the product, so that its rule is checked too."""
        origin_id, incarnation, sequence = (
            frames.read_frame_field(proposal, field_index) for field_index in range(3)
        )
        last = self._last_proposals.get(origin_id, (0, 0))
        if (incarnation, sequence - 1) != last and (incarnation <= last[0] or sequence != 1):
            return False
        self._last_proposals[origin_id] = (incarnation, sequence)
        return True

    def _execute_operation(self, operation):
        waiters = self.waiters
        if operation.executions:
            assert operation.is_blocking and operation.executions[-1][1] is None, (
                f"{operation.text} ran twice"
            )
            assert not waiters.is_waiting(operation), f"{operation.text} is registered twice"
        result = self._run_operation(operation)
        if result is None and operation.is_blocking and self.cluster_version > VERSION_1:
            waiters.add_waiter(operation)
        waiters.serve_waiters()
        self._record_executions([(operation, result)])

    def _run_operation(self, operation):
        is_blocking_pop = operation.is_blocking and operation.model_method is Model.pop
        if is_blocking_pop and self.waiters.is_all_reserved(operation):
            return None
        return operation.run_on(operation.history.model)

    def _record_executions(self, executions):
        """Give one position to `executions` and to the waiters that were served since the last."""
        executions, self.waiters.served = executions + self.waiters.served, []
        for operation, result in executions:
            operation.history.record_execution(operation, result)
        for history in {operation.history for operation, _ in executions}:
            history.record_state()
