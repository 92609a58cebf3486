"""The state machine: it applies log entries, answers reads and produces checkpoints."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Final, final

from mypy_extensions import i64

from tidelog_node.commands.blocking import ConsumingRead
from tidelog_node.commands.context import Context
from tidelog_node.commands.request import Request
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.commands.stream.append_slice import get_span_stop, slice_append_batch
from tidelog_node.keyspace.events import EventBus
from tidelog_node.keyspace.pins import Pin
from tidelog_node.limits import DATABASE_COUNT, DEFAULT_CACHE_BYTES, MIB
from tidelog_node.protocol.replies import AppendBatchReply, Reply
from tidelog_node.state_machine.command_table import COMMAND_TABLE
from tidelog_node.state_machine.digest import compute_digest
from tidelog_node.state_machine.execution import check_no_op, execute_request
from tidelog_node.state_machine.interface import PREFETCH_COUNT, ReadSnapshot, StateMachine
from tidelog_node.state_machine.log_codec import read_requests
from tidelog_node.state_machine.state import ReplicatedState
from tidelog_node.state_machine.waiter_control import WaiterControl
from tidelog_node.state_machine.waiters import WaiterScheduler
from tidelog_node.storage.checkpoint import Checkpoint
from tidelog_node.storage.journal import load_journal
from tidelog_node.storage.overlay import Overlay
from tidelog_node.storage.store import Store
from tidelog_node.versions import VERSION_2

_SAVED_VALUES_PER_STEP: Final = 4096
_SNAPSHOT_CACHE_BYTES: Final = 16 * MIB


def _create_context(state: ReplicatedState) -> Context:
    return Context(
        state.execution,
        state.keyspace,
        state.streams,
        state.clock,
        state.timers,
        state.events,
        state.records,
        state.cache.reply_limit,
        state.shards,
    )


class _StateSnapshot(ReadSnapshot):
    def __init__(self, state: ReplicatedState, release: Callable[[], None]) -> None:
        super().__init__(state.preemption)
        self._context = _create_context(state)
        self._release = release

    def read(self, request: Request) -> Reply:
        return execute_request(self._context, request)

    def close(self) -> None:
        self._release()


@final
class CommandStateMachine(StateMachine):
    """Executes requests against the replicated state, and checkpoints it to `store`."""

    def __init__(
        self,
        store: Store,
        events: EventBus,
        segment_bytes: int,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        records = Overlay(store.view)
        has_journal = load_journal(records)
        self._store = store
        self._records = records
        self.state = ReplicatedState(self._records, events, store.applied_index, segment_bytes)
        self.state.cache.max_bytes = cache_bytes
        self.context = _create_context(self.state)
        self._scheduler = WaiterScheduler(self.state, self.context)
        super().__init__(records.preemption, self._scheduler)
        # The pins that were active when the current checkpoint began.
        self._checkpoint_pins: list[Pin] = []
        # The pins that kept the last checkpoint from collecting garbage.
        self._blocking_pins: list[Pin] = []
        self._has_remaining_garbage = has_journal or store.has_garbage()

    def begin_term(self, time_ms: int) -> None:
        self.state.clock_steps.begin_term(time_ms)

    def begin_entry(self, index: int, time_ms: int, is_disk_full: bool) -> None:
        execution = self.state.execution
        execution.index = index
        execution.advance_log_time(time_ms)
        execution.is_disk_full = is_disk_full
        self.state.release_memory()
        self.state.timers.fire_due()
        self._scheduler.begin_entry()

    def execute(self, request: Request, needs_reply: bool) -> Reply:
        self.state.execution.needs_reply = needs_reply
        self.state.cache.reply_limit.reset()
        if not request.is_write:
            return execute_request(self.context, request)
        reply: Reply = None
        if isinstance(request, WaiterControl):
            self._scheduler.apply_control(request)
        else:
            self.state.applied_write_count += request.get_command_count()
            reply = self._execute_write(request)
            if self.state.shards.has_changed_slots:
                self._redirect_blocked_reads()
        self._scheduler.serve_ready_keys()
        return reply

    def iterate_requests(self, data: bytes, offset: int) -> Iterator[Request]:
        requests: list[Request] = []
        for request in read_requests(COMMAND_TABLE, data, offset, self.context.preemption):
            requests.append(request)
            if len(requests) == PREFETCH_COUNT:
                self.prefetch(requests, 0)
                yield from requests
                requests.clear()
        self.prefetch(requests, 0)
        yield from requests

    def prefetch(self, requests: list[Request], start: int) -> None:
        stop = min(start + PREFETCH_COUNT, len(requests))
        if stop - start < 2:
            return
        database = self.state.keyspace.get_database(requests[start].db)
        if database.hints.resize(len(database.cached_values)):
            keys: list[bytes] = []
            for index in range(start, stop):
                requests[index].collect_prefetch_keys(keys)
            database.hints.prefetch(keys)

    def begin_script_effects(self, index: int, effects: bytes, should_record: bool) -> None:
        self.context.scripting.effects.begin_entry(index, effects, should_record)

    def end_script_effects(self) -> bytes:
        return self.context.scripting.effects.end_entry()

    def raise_cluster_version(self, version: int) -> None:
        self.state.raise_cluster_version(version)

    def correct_clock(self, offset_ms: int) -> None:
        self.state.clock_steps.correct_clock(offset_ms)
        self._scheduler.serve_ready_keys()

    def get_applied_index(self) -> int:
        return self.state.execution.index

    def get_cluster_version(self) -> int:
        return self.state.execution.cluster_version

    def get_log_ms(self) -> int:
        return self.state.execution.log_ms

    def get_clock_offset_ms(self) -> int:
        return self.state.clock.offset_ms

    def is_log_behind(self, time_ms: int) -> bool:
        return self.state.timers.is_log_behind(time_ms)

    def needs_snapshot(self, request: Request) -> bool:
        self.context.db = request.db
        return request.needs_snapshot(self.context)

    def read(self, request: Request, now_ms: int) -> Reply:
        execution = self.state.execution
        self.state.cache.reply_bytes = 0
        execution.now_ms = max(execution.log_ms, now_ms)
        reply = self.execute(request, True)
        execution.now_ms = execution.log_ms
        return reply

    def is_no_op(self, request: Request, now_ms: int) -> bool:
        execution = self.state.execution
        execution.now_ms = max(execution.log_ms, now_ms)
        is_no_op = execution.cluster_version >= VERSION_2 and check_no_op(self.context, request)
        execution.now_ms = execution.log_ms
        return is_no_op

    def execute_no_op(self, request: Request) -> Reply:
        return request.execute_no_op(self.context)

    def count_deliverable(self, read: ConsumingRead, key: bytes, limit: int) -> int:
        self.context.db = read.db
        return read.count_deliverable(self.context, key, limit)

    def get_claim_due_ms(self, read: ConsumingRead, key: bytes) -> int | None:
        self.context.db = read.db
        return read.get_claim_due_ms(self.context, key)

    def get_next_due_ms(self) -> int:
        return self.state.timers.get_next_due_ms()

    def get_dirty_bytes(self) -> int:
        return self._records.changed_bytes + self.state.cache.dirty_bytes

    def has_garbage(self) -> bool:
        if self._has_remaining_garbage or self._records.has_garbage or self.state.cache.has_garbage:
            return True
        return not all(pin.is_active() for pin in self._blocking_pins)

    def prepare_checkpoint(self) -> bool:
        if len(self.state.cache.dirty_values) <= _SAVED_VALUES_PER_STEP:
            return True
        self.state.keyspace.store.save_oldest_values(_SAVED_VALUES_PER_STEP)
        return False

    def begin_checkpoint(self, cluster_state: bytes) -> Checkpoint:
        assert self._records.parent is self._store.view, "a checkpoint is already running"
        self.state.save()
        self.state.cache.has_garbage = False
        self._checkpoint_pins = list(self.state.cache.pins.get_active_pins())
        pinned_ranges = [(pin.start, pin.stop) for pin in self._checkpoint_pins]
        changes = self._records.freeze().changes
        return Checkpoint(
            self._store, changes, self.state.execution.index, cluster_state, pinned_ranges
        )

    def end_checkpoint(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.is_written
        self._store.refresh_view()
        self._records.parent = self._store.view
        self._has_remaining_garbage = checkpoint.has_remaining_garbage
        self._blocking_pins = [self._checkpoint_pins[index] for index in checkpoint.blocking_pins]
        for pin in self._blocking_pins:
            pin.charge(checkpoint.written_bytes)

    def prepare_digest(self, is_cancelled: Callable[[], bool] | None = None) -> Callable[[], bytes]:
        records, release = self._copy_records()
        return partial(compute_digest, records, release, is_cancelled)

    def open_snapshot(self, now_ms: int) -> ReadSnapshot:
        records, release = self._copy_records()
        state = ReplicatedState(
            records, EventBus(), self.state.execution.index, self.state.segment_bytes
        )
        state.cache.max_bytes = _SNAPSHOT_CACHE_BYTES
        state.execution.now_ms = max(state.execution.log_ms, now_ms)
        return _StateSnapshot(state, release)

    def _execute_write(self, request: Request) -> Reply:
        execution = self.state.execution
        if isinstance(request, AppendBatch):
            if not (self._scheduler.is_empty() or execution.is_disk_full):
                return self._append_between_waiters(request)
        elif (
            request.block_ms >= 0
            and isinstance(request, ConsumingRead)
            and execution.cluster_version >= VERSION_2
        ):
            return self._scheduler.execute_read(request)
        return execute_request(self.context, request)

    def _redirect_blocked_reads(self) -> None:
        self.state.shards.has_changed_slots = False
        self._scheduler.redirect_waiters()
        for db in range(DATABASE_COUNT):
            self.state.events.local_watch.mark_database(db)

    def _append_between_waiters(self, batch: AppendBatch) -> Reply:
        """Serve the waiters after each XADD to a key that has any, as if it were a request."""
        batch.finish_columns()
        needs_reply = self.context.needs_reply
        parts: list[Reply] = []
        # The first entry that has not been appended, and its span.
        start: i64 = 0
        first_span: i64 = 0
        stop: i64 = 0
        for span_index, key in enumerate(batch.span_keys):
            self.preemption.add_work()
            span_stop = get_span_stop(batch, span_index)
            while stop < span_stop and self._scheduler.has_waiters(batch.db, key):
                stop += 1
                parts += self._append_slice(slice_append_batch(batch, first_span, start, stop))
                self._scheduler.serve_ready_keys()
                self.state.execution.needs_reply = needs_reply
                start = stop
                first_span = span_index + 1 if stop == span_stop else span_index
            stop = span_stop
        if start == 0:
            return execute_request(self.context, batch)
        if start < stop:
            parts += self._append_slice(slice_append_batch(batch, first_span, start, stop))
        return AppendBatchReply(parts)

    def _append_slice(self, batch: AppendBatch) -> list[Reply]:
        reply = execute_request(self.context, batch)
        assert isinstance(reply, AppendBatchReply), "only a full disk fails a whole append batch"
        return reply.parts

    def _copy_records(self) -> tuple[Overlay, Callable[[], None]]:
        """Return a point-in-time copy of the records, and a function that releases it."""
        self.state.save()
        view = self._store.open_reader_view()
        return self._records.copy_onto(view), view.close
