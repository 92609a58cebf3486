"""Schedules all work on the state machine: committed entries, reads and blocked clients."""

from collections.abc import Callable
from functools import partial
from typing import Final

import structlog

from tidelog_node.cluster.data_directory import DataDirectory
from tidelog_node.cluster.peers import PeerTable
from tidelog_node.keyspace.events import EventBus
from tidelog_node.limits import MIB
from tidelog_node.raft.core import Raft
from tidelog_node.replication.applier import Applier
from tidelog_node.replication.effect_relay import EffectRelay
from tidelog_node.replication.leader_tasks import LeaderTasks
from tidelog_node.replication.pipeline import Pipeline
from tidelog_node.replication.store_tasks import StoreTasks

# After this many bytes of log, applying yields to network and disk I/O.
_MAX_APPLY_BYTES: Final = MIB


class ApplyLoop:
    """Runs that work in a preemptible task, so that a long command does not stall Raft."""

    def __init__(
        self,
        directory: DataDirectory,
        events: EventBus,
        raft: Raft,
        peers: PeerTable,
        pipeline: Pipeline,
        applier: Applier,
        store_tasks: StoreTasks,
        leader_tasks: LeaderTasks,
        schedule_processing: Callable[[], None],
    ) -> None:
        self.effect_relay = EffectRelay(peers)
        self._directory = directory
        self._events = events
        self._raft = raft
        self._peers = peers
        self._pipeline = pipeline
        self._applier = applier
        self._store_tasks = store_tasks
        self._leader_tasks = leader_tasks
        self._schedule_processing = schedule_processing
        self._task = pipeline.executor.apply_task
        self._outbox = pipeline.executor.outbox
        self._local_reads = pipeline.executor.local_reads
        self._throttle = pipeline.throttle
        self._apply_job = self._apply_entries_and_reads
        self._is_tick_queued = False
        self._index_at_last_tick = applier.applied_state.index

    def run_ready_work(self) -> None:
        """Apply committed entries, run the reads that they allow, and flush the replies."""
        if not self._task.is_suspended and (
            self._raft.has_committed_entries()
            or self._pipeline.has_runnable_reads()
            or self._events.local_watch.ready
            or not self._local_reads.is_idle()
        ):
            self._run_preemptible(self._apply_job)
        self._outbox.flush()
        self._pipeline.backpressure.release_if_drained()

    def predict_no_ops(self) -> None:
        if self._pipeline.is_open_batch_speculative() and not self._task.is_suspended:
            machine, now_ms = self._applier.machine, self._raft.clock_ms
            self._run_preemptible(partial(self._pipeline.predict_no_ops, machine, now_ms))

    def run_when_idle(self, job: Callable[[], None]) -> None:
        """Run `job`, which uses the state machine, preemptibly and after any suspended command."""
        self._task.call_when_idle(partial(self._run_preemptible, job))

    def check_progress(self) -> None:
        """Keep requests from timing out while they wait only for this node's backlog."""
        index = self._applier.applied_state.index
        leader_status = self._peers.get_status(self._raft.leader_id)
        is_behind = leader_status is not None and leader_status.applied_index > index
        if (
            self._raft.has_committed_entries()
            or self._task.is_suspended
            or (is_behind and index > self._index_at_last_tick)
        ):
            self._pipeline.reset_timeout()
        self._index_at_last_tick = index

    def tick(self) -> None:
        """Queue the timers that use the state machine. They wait for a suspended command."""
        if not self._is_tick_queued:
            self._is_tick_queued = True
            self.run_when_idle(self._run_timers)

    def _run_timers(self) -> None:
        self._is_tick_queued = False
        blocked_clients = self._pipeline.executor.blocked_clients
        blocked_clients.fire_due_timers(self._applier.machine, self._raft.clock_ms)
        self._leader_tasks.propose_timer_entry()
        self._store_tasks.tick()

    def _run_preemptible(self, job: Callable[[], None]) -> None:
        self._task.run(job)
        if self._task.is_suspended:
            self._task.call_when_idle(self._schedule_processing)

    def _apply_entries_and_reads(self) -> None:
        self._local_reads.run(self._applier.machine, self._raft.clock_ms)
        checkpointer = self._store_tasks.checkpointer
        if self._raft.has_committed_entries() and not checkpointer.is_write_stalled():
            self._apply_entries()
        machine = self._applier.machine
        self._pipeline.run_reads(machine)
        self._pipeline.executor.blocked_clients.serve_ready_keys(machine)

    def _apply_entries(self) -> None:
        raft, applier = self._raft, self._applier
        for entry in raft.take_committed_entries(_MAX_APPLY_BYTES):
            previous_version = applier.machine.get_cluster_version()
            self.effect_relay.begin_entry(applier.machine, entry, raft.is_leader)
            applier.apply_entry(entry)
            self.effect_relay.end_entry(applier.machine, entry)
            if applier.machine.get_cluster_version() > previous_version:
                self._record_cluster_version(applier.machine.get_cluster_version())
            self._throttle.charge_entry(entry.index, entry.get_size_bytes())
            self._store_tasks.on_entry_applied()
            # Checked for each log entry, because even a small one can fire timers that write much
            # data.
            if self._store_tasks.checkpointer.is_write_stalled():
                raft.rewind_applied_index(entry.index)
                break
        if self._events.has_emitted:
            # A listener on any node may be waiting for the event.
            self._events.has_emitted = False
            self._peers.request_eager_replication_for_all()
        if self._leader_tasks.propose_timer_entry() or raft.has_committed_entries():
            self._schedule_processing()

    def _record_cluster_version(self, version: int) -> None:
        """Make older builds reject the data directory, before a checkpoint holds `version`."""
        self._directory.raise_cluster_version(version)
        structlog.get_logger().info("raised the cluster version", version=version)
