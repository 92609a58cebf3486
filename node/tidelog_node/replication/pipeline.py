"""Orders this node's requests: batches them, sends them to the leader, and times them out.

Requests that arrive between two passes form one batch, and batches finish strictly in order, which
preserves the order of each connection. A batch with a write becomes a proposal. Its reads are not
logged: they run on this node only, between the writes. A read-only batch waits for a read barrier,
unless a later proposal commits first, which equally proves that the state is current.

A batch whose only writes may be no-ops is *speculative*, and waits for a barrier too. It becomes a
proposal if one of them is not a no-op at the barrier, or before a later batch is proposed. So no
proposal is ever in flight behind a speculative batch, and none can overtake it.
"""

from collections import deque
from collections.abc import Callable
from typing import Final

from tidelog_node.cluster.data_directory import DataDirectory
from tidelog_node.cluster.frames import PROPOSAL, encode_frame
from tidelog_node.cluster.host import Host
from tidelog_node.cluster.timeouts import QUORUM_TIMEOUT_TICKS, RESEND_INTERVAL_TICKS
from tidelog_node.commands.request import Request
from tidelog_node.keyspace.events import EventBus
from tidelog_node.limits import MIB
from tidelog_node.protocol.replies import CommandError
from tidelog_node.replication.backpressure import Backpressure
from tidelog_node.replication.batch_executor import BatchExecutor, RequestBatch
from tidelog_node.replication.forwarder import Forwarder
from tidelog_node.replication.outbox import ReplyHandler
from tidelog_node.replication.quorum_errors import NOT_EXECUTED
from tidelog_node.replication.throttle import MAX_DELAY_TICKS, WriteThrottle
from tidelog_node.state_machine.interface import StateMachine
from tidelog_node.versions import MAX_CLUSTER_VERSION

# The memory of a request's objects, which is counted in addition to its encoded size.
_REQUEST_OVERHEAD_BYTES: Final = 256
# Each further argument counts as a request. It may be an element, which takes a few bytes of log
# but as long to apply as a request. By size alone, one pipeline could queue many seconds of work.
_FREE_ARGUMENT_COUNT: Final = 4
_MAX_BATCH_BYTES: Final = MIB
# Predicting more requests of a batch would cost more than the barrier that it might save.
_MAX_PREDICTED_COUNT: Final = 64


class Pipeline:
    """The queue of this node's batches. Each is open, then unsent, then sent, then finished."""

    def __init__(
        self,
        directory: DataDirectory,
        forwarder: Forwarder,
        host: Host,
        events: EventBus,
        schedule_processing: Callable[[], None],
        time_slice_us: int,
    ) -> None:
        # True if a batch has finished since this node last had no leader.
        self.is_caught_up = False
        self.incarnation = directory.identity.incarnation
        self.replica_id = directory.identity.replica_id
        self.throttle = WriteThrottle()
        self.backpressure = Backpressure(schedule_processing)
        self.executor = BatchExecutor(host, events, time_slice_us, schedule_processing, self.submit)
        self._directory = directory
        # A copy, because `directory` is not compiled. It is current once it is the highest.
        self._cluster_version = 0
        self._forwarder = forwarder
        self._schedule_processing = schedule_processing
        self._open_batch: RequestBatch | None = None
        self._unsent: deque[RequestBatch] = deque()
        self._sent: deque[RequestBatch] = deque()
        # False only if no batch in `_sent` is speculative.
        self._may_have_speculative_batches = False
        # True while a failed proposal may yet apply, which the next proposal rules out.
        self._has_failed_proposals = False
        self._last_batch_number = 0
        self._last_sequence = 0
        self._ticks = 0
        self._progress_tick = 0

    def submit(self, handler: ReplyHandler, request: Request) -> None:
        batch = self._open_batch or self._start_batch()
        if request.is_write and self._check_proposal(batch, request):
            if request.may_be_no_op and not batch.has_writes:
                batch.is_speculative = True
                # It is not encoded, but may yet be, so it counts towards the limits.
                for argument in request.args:
                    batch.size_bytes += len(argument)
            else:
                batch.require_log_entry()
                batch.encode_write(request)
        batch.handlers.append(handler)
        batch.requests.append(request)
        extra_count = max(request.get_argument_count() - _FREE_ARGUMENT_COUNT, 0)
        batch.size_bytes += _REQUEST_OVERHEAD_BYTES * (1 + extra_count)
        if batch.get_encoded_bytes() + batch.size_bytes >= _MAX_BATCH_BYTES:
            self._seal_batch()

    def is_idle(self) -> bool:
        return not self._has_batches() and self.executor.is_idle()

    def is_open_batch_speculative(self) -> bool:
        return self._open_batch is not None and self._open_batch.is_speculative

    def predict_no_ops(self, machine: StateMachine, now_ms: int) -> None:
        """Save the open batch a barrier, if this node's state shows that it needs a log entry."""
        batch = self._open_batch
        assert batch is not None
        request_count = batch.predicted_count = min(len(batch.requests), _MAX_PREDICTED_COUNT)
        are_no_ops = self.executor.are_writes_no_ops(machine, batch, request_count, now_ms)
        if not are_no_ops and batch is self._open_batch:
            batch.require_log_entry()

    def dispatch(self) -> None:
        """Send the unsent batches to the leader, up to the first that the write limit delays."""
        self._seal_batch()
        if not self._unsent or not self._forwarder.has_route():
            return
        is_throttled = self.throttle.is_exhausted()
        last_batch = None
        while self._unsent and not (is_throttled and self._can_delay(self._unsent[0])):
            last_batch = batch = self._unsent.popleft()
            if batch.has_writes:
                self._propose_speculative_batches()
                self._propose_batch(batch)
            elif batch.is_speculative:
                self._may_have_speculative_batches = True
            self._sent.append(batch)
        if last_batch is not None and not last_batch.has_writes:
            self._forwarder.request_barrier(self.incarnation, last_batch.number)

    def resend(self) -> None:
        """Send every unfinished batch again. `AppliedState` discards duplicate proposals."""
        if not self._sent or not self._forwarder.has_route():
            return
        for batch in self._sent:
            if batch.has_writes:
                self._forwarder.propose(batch.data)
        last_batch = self._sent[-1]
        if not last_batch.has_writes:
            self._forwarder.request_barrier(self.incarnation, last_batch.number)

    def resolve_barrier(
        self, incarnation: int, batch_number: int, index: int, time_ms: int
    ) -> None:
        """Let the batches up to `batch_number` read once the entry at `index` is applied."""
        if incarnation != self.incarnation:
            return
        for batch in self._sent:
            if batch.number <= batch_number and batch.barrier_index is None:
                batch.barrier_index = index
                batch.barrier_time_ms = time_ms

    def has_runnable_reads(self) -> bool:
        """Return True if the first batch is read-only and its barrier is resolved."""
        if not self._sent:
            return False
        batch = self._sent[0]
        return not batch.has_writes and batch.barrier_index is not None

    def run_reads(self, machine: StateMachine) -> None:
        """Run the leading read-only batches whose barrier index has been applied."""
        while self._sent:
            batch = self._sent[0]
            index = batch.barrier_index
            if batch.has_writes or index is None or index > machine.get_applied_index():
                return
            if self.executor.has_unfired_timer(machine, batch):
                # Any proposal advances log time, so make an empty one if none is queued.
                if not any(queued.has_writes for queued in [*self._sent, *self._unsent]):
                    (self._open_batch or self._start_batch()).require_log_entry()
                return
            if batch.is_speculative and not self._confirm_no_ops(machine, batch):
                continue
            self._sent.popleft()
            self.executor.run_after_barrier(machine, batch)
            self._finish_batch(batch)

    def run_proposal(self, machine: StateMachine, proposal: bytes) -> None:
        """Apply a proposal of this node, after the read-only batches that precede it."""
        if self._find_first_proposal() != proposal:
            self._directory.reject_old_copy("the log holds a write that it made later")
        self._has_failed_proposals = False
        while True:
            batch = self._sent.popleft()
            self.executor.run_in_entry(machine, batch)
            self._finish_batch(batch)
            if batch.has_writes:
                return

    def abandon_through(self, sequence: int) -> None:
        """Fail the proposals up to `sequence`: a snapshot covers them, so they have no replies."""
        covered = [
            batch
            for batch in self._sent
            if batch.sequence is not None and batch.sequence <= sequence
        ]
        # Earlier reads fail too. If they ran now, they would see writes that were sent after them.
        if covered:
            self.executor.local_reads.fail_all(NOT_EXECUTED)
        while covered and self._sent and self._sent[0].number <= covered[-1].number:
            self._fail_batch(self._sent.popleft(), can_read_locally=False)

    def reset_timeout(self) -> None:
        """Restart the quorum timeout, because the cluster is making progress."""
        self._progress_tick = self._ticks

    def tick(self) -> None:
        self._ticks += 1
        self.throttle.tick()
        if self._sent:
            waited_ticks = self._get_waited_ticks(self._sent[0])
            is_resend_due = waited_ticks > 0 and waited_ticks % RESEND_INTERVAL_TICKS == 0
            if waited_ticks >= QUORUM_TIMEOUT_TICKS:
                self._fail_sent_batches()
            elif is_resend_due and not self._forwarder.is_send_buffer_full():
                self.resend()
        while (
            not self._sent
            and self._unsent
            and self._get_waited_ticks(self._unsent[0]) >= QUORUM_TIMEOUT_TICKS
        ):
            if self._unsent[0].has_writes and self._last_sequence:
                # The batch may cancel a waiter, which must not outlive its client.
                self._start_incarnation()
            self._fail_batch(self._unsent.popleft())
        if not self.is_caught_up and not self._has_batches() and self._forwarder.has_route():
            self._start_batch()  # When this empty batch finishes, the node has caught up.

    def _check_proposal(self, batch: RequestBatch, request: Request) -> bool:
        """Return True if `request`, the next of `batch`, may be logged. Else record its error."""
        if self._cluster_version < MAX_CLUSTER_VERSION:
            self._cluster_version = self._directory.identity.cluster_version
        try:
            request.check_proposal(self._cluster_version)
        except CommandError as error:
            if batch.rejections is None:
                batch.rejections = {}
            batch.rejections[len(batch.requests)] = error.with_traceback(None)
            return False
        return True

    def _confirm_no_ops(self, machine: StateMachine, batch: RequestBatch) -> bool:
        """Return True if the first sent batch can run without a log entry. Otherwise propose it."""
        # An unlogged PUBLISH must not overtake a failed write either.
        are_no_ops = not self._has_failed_proposals and self.executor.are_writes_no_ops(
            machine, batch, len(batch.requests), batch.barrier_time_ms
        )
        # While that call was suspended, the batch may have been proposed or have timed out.
        if batch.has_writes or not self._sent or self._sent[0] is not batch:
            return False
        if not are_no_ops:
            self._propose_speculative_batches()
            self.reset_timeout()
            self._schedule_processing()
        return are_no_ops

    def _propose_speculative_batches(self) -> None:
        if not self._may_have_speculative_batches:
            return
        self._may_have_speculative_batches = False
        for batch in self._sent:
            if batch.is_speculative:
                batch.require_log_entry()
                batch.size_bytes += batch.get_encoded_bytes()
                self.backpressure.add_bytes(batch.get_encoded_bytes())
                self._propose_batch(batch)

    def _propose_batch(self, batch: RequestBatch) -> None:
        self._last_sequence += 1
        batch.sequence = self._last_sequence
        header = encode_frame(PROPOSAL, [self.replica_id, self.incarnation, batch.sequence])
        batch.data = header if batch.encoded_writes is None else batch.encoded_writes.join(header)
        batch.encoded_writes = None
        if self._forwarder.has_route():
            self._forwarder.propose(batch.data)

    def _can_delay(self, batch: RequestBatch) -> bool:
        # Once sent, a speculative batch is proposed regardless of the write limit.
        is_unpredicted = batch.is_speculative and batch.predicted_count < len(batch.requests)
        may_have_data = batch.encoded_writes is not None or is_unpredicted
        return may_have_data and self._ticks - batch.created_tick < MAX_DELAY_TICKS

    def _find_first_proposal(self) -> bytes | None:
        for batch in self._sent:
            if batch.has_writes:
                return batch.data
        return None

    def _start_batch(self) -> RequestBatch:
        self._last_batch_number += 1
        batch = self._open_batch = RequestBatch(self._last_batch_number, self._ticks)
        self._schedule_processing()
        return batch

    def _seal_batch(self) -> None:
        batch = self._open_batch
        if batch is None:
            return
        self._open_batch = None
        batch.size_bytes += batch.get_encoded_bytes()
        self.backpressure.add_bytes(batch.size_bytes)
        self._unsent.append(batch)

    def _has_batches(self) -> bool:
        return self._open_batch is not None or bool(self._unsent) or bool(self._sent)

    def _finish_batch(self, batch: RequestBatch) -> None:
        self.backpressure.remove_bytes(batch.size_bytes)
        self.is_caught_up = True
        self.reset_timeout()

    def _get_waited_ticks(self, batch: RequestBatch) -> int:
        return self._ticks - max(batch.created_tick, self._progress_tick)

    def _fail_sent_batches(self) -> None:
        if any(batch.has_writes for batch in self._sent):
            self._start_incarnation()
        while self._sent:
            self._fail_batch(self._sent.popleft())

    def _start_incarnation(self) -> None:
        """Its first proposal discards this node's proposals in flight, and evicts its waiters."""
        self.incarnation = self._directory.increment_incarnation()
        self._has_failed_proposals = True
        self._last_sequence = 0

    def _fail_batch(self, batch: RequestBatch, can_read_locally: bool = True) -> None:
        self.backpressure.remove_bytes(batch.size_bytes)
        self.executor.fail_batch(batch, can_read_locally)
