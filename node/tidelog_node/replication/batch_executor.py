"""Executes the requests of this node's clients, and delivers their replies."""

from collections.abc import Callable

from tidelog_node.cluster.host import Host
from tidelog_node.commands.request import Request
from tidelog_node.gather_writer import GatherWriter
from tidelog_node.keyspace.events import EventBus
from tidelog_node.protocol.replies import CommandError
from tidelog_node.replication.blocked_clients import BlockedClients
from tidelog_node.replication.local_reads import LocalReads
from tidelog_node.replication.long_reads import LongReads
from tidelog_node.replication.outbox import Outbox, ReplyHandler
from tidelog_node.replication.preemptible_task import PreemptibleTask
from tidelog_node.replication.quorum_errors import NOT_EXECUTED, OUTCOME_UNKNOWN
from tidelog_node.state_machine.interface import AT_LOG_TIME, PREFETCH_COUNT, StateMachine
from tidelog_node.state_machine.log_codec import gather_request


class RequestBatch:
    """The requests that were submitted between two passes of the replica."""

    def __init__(self, number: int, created_tick: int) -> None:
        self.number = number
        self.created_tick = created_tick
        self.handlers: list[ReplyHandler] = []
        self.requests: list[Request] = []
        # The errors of writes that were rejected before proposal, by index in `requests`.
        self.rejections: dict[int, CommandError] | None = None
        self.size_bytes = 0
        # True if the batch needs a log entry.
        self.has_writes = False
        # True while its only writes may be no-ops, and are not encoded.
        self.is_speculative = False
        # How many of its first requests `Pipeline.predict_no_ops` has checked.
        self.predicted_count = 0
        # The encoded writes, if there are any, until the batch is proposed.
        self.encoded_writes: GatherWriter | None = None
        # The proposal.
        self.data = b""
        # None until the batch is first proposed. From then on it may take effect.
        self.sequence: int | None = None
        # The leader's commit index and log time. The index is None until the leader has replied.
        self.barrier_index: int | None = None
        self.barrier_time_ms = 0

    def encode_write(self, request: Request) -> None:
        if self.encoded_writes is None:
            self.encoded_writes = GatherWriter()
        gather_request(request, self.encoded_writes)

    def get_encoded_bytes(self) -> int:
        return 0 if self.encoded_writes is None else int(self.encoded_writes.get_size_bytes())

    def require_log_entry(self) -> None:
        """Make this batch a proposal, and encode the writes that it has held as possible no-ops."""
        self.has_writes = True
        if self.is_speculative:
            self.is_speculative = False
            for index, request in enumerate(self.requests):
                if self.is_accepted_write(index):
                    self.encode_write(request)

    def is_accepted_write(self, index: int) -> bool:
        is_rejected = self.rejections is not None and index in self.rejections
        return self.requests[index].is_write and not is_rejected


class BatchExecutor:
    """Runs a batch once the pipeline has determined its position in the log."""

    def __init__(
        self,
        host: Host,
        events: EventBus,
        time_slice_us: int,
        schedule_processing: Callable[[], None],
        submit: Callable[[ReplyHandler, Request], None],
    ) -> None:
        self._events = events
        # Runs log entries, and the reads between them.
        self.apply_task = PreemptibleTask(host, time_slice_us, events)
        self.outbox = Outbox(schedule_processing, self.apply_task)
        self.long_reads = LongReads(host, self.outbox, time_slice_us)
        self.blocked_clients = BlockedClients(host, events, self.outbox, submit)
        self.local_reads = LocalReads(self.outbox, self.long_reads, self.blocked_clients)

    def has_waiting_clients(self) -> bool:
        return bool(self.blocked_clients.by_handler) or self._events.has_subscribers()

    def is_idle(self) -> bool:
        has_reads = not (self.long_reads.is_idle() and self.local_reads.is_idle())
        return not (self.apply_task.is_suspended or has_reads)

    def has_unfired_timer(self, machine: StateMachine, batch: RequestBatch) -> bool:
        """Return True if `batch` could read data that had expired at the time of its barrier."""
        return bool(batch.requests) and machine.is_log_behind(batch.barrier_time_ms)

    def are_writes_no_ops(
        self, machine: StateMachine, batch: RequestBatch, request_count: int, now_ms: int
    ) -> bool:
        """Check the first `request_count` requests of a speculative batch.

        If this is suspended, the batch may stop being speculative.
        """
        for index in range(request_count):
            request = batch.requests[index]
            if batch.is_accepted_write(index) and not machine.is_no_op(request, now_ms):
                return False
        return True

    def run_after_barrier(self, machine: StateMachine, batch: RequestBatch) -> None:
        """Run a batch of reads and no-ops whose barrier index has been applied."""
        now_ms = batch.barrier_time_ms
        self.local_reads.run(machine, now_ms)
        for index, request in enumerate(batch.requests):
            if index % PREFETCH_COUNT == 0:
                machine.prefetch(batch.requests, index)
            handler = batch.handlers[index]
            if request.is_write:
                if not self._deliver_rejection(batch, index):
                    self.outbox.deliver(handler, request, machine.execute_no_op(request))
            elif not self.long_reads.try_start(machine, handler, request, now_ms):
                self.blocked_clients.reply_or_block(handler, request, machine.read(request, now_ms))

    def run_in_entry(self, machine: StateMachine, batch: RequestBatch) -> None:
        """Run `batch` as part of the log entry that is being applied."""
        self.local_reads.run(machine, AT_LOG_TIME)
        for index, request in enumerate(batch.requests):
            if index % PREFETCH_COUNT == 0:
                machine.prefetch(batch.requests, index)
            handler = batch.handlers[index]
            if request.is_write:
                if self._deliver_rejection(batch, index):
                    continue
                request.report_execution()
            elif self.long_reads.try_start(machine, handler, request, AT_LOG_TIME):
                continue
            self._events.current_handler = handler
            reply = machine.execute(request, True)
            self._events.current_handler = None
            self.blocked_clients.reply_or_block(handler, request, reply)
            self.blocked_clients.serve_ready_keys(machine)

    def fail_batch(self, batch: RequestBatch, can_read_locally: bool) -> None:
        """Reply to each request with an error that says whether it may have taken effect.

        With `can_read_locally`, the reads that allow stale state run without a barrier instead.
        """
        for index, request in enumerate(batch.requests):
            if can_read_locally and request.allows_stale_state:
                self.local_reads.submit(batch.handlers[index], request)
                continue
            was_proposed = batch.sequence is not None and request.is_write
            error = OUTCOME_UNKNOWN if was_proposed else NOT_EXECUTED
            if batch.rejections is not None:
                error = batch.rejections.get(index, error)
            self.local_reads.deliver_error(batch.handlers[index], request, error)

    def close(self) -> None:
        self.apply_task.close()
        self.long_reads.close()

    def _deliver_rejection(self, batch: RequestBatch, index: int) -> bool:
        """Return False if the write at `index` was not rejected before its proposal."""
        if batch.rejections is None or index not in batch.rejections:
            return False
        self.outbox.deliver(batch.handlers[index], batch.requests[index], batch.rejections[index])
        return True
