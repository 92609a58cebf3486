"""Replaces a replica's state with a snapshot that it has received."""

import structlog

from tidelog_node.cluster.applied_state import AppliedState
from tidelog_node.cluster.data_directory import STATE_DIRECTORY, DataDirectory
from tidelog_node.keyspace.events import EventBus
from tidelog_node.raft.core import Raft
from tidelog_node.replication.applier import Applier, open_state_machine
from tidelog_node.replication.pipeline import Pipeline
from tidelog_node.replication.store_tasks import StoreTasks
from tidelog_node.state_machine.interface import StateMachineFactory
from tidelog_node.storage.snapshot import SnapshotWriter
from tidelog_node.storage.store import Store


class SnapshotInstaller:
    """Swaps the store, and updates every component that depends on the applied state."""

    def __init__(
        self,
        create_machine: StateMachineFactory,
        directory: DataDirectory,
        events: EventBus,
        raft: Raft,
        pipeline: Pipeline,
        applier: Applier,
        store_tasks: StoreTasks,
    ) -> None:
        self._create_machine = create_machine
        self._directory = directory
        self._events = events
        self._raft = raft
        self._pipeline = pipeline
        self._applier = applier
        self._store_tasks = store_tasks

    def can_install(self) -> bool:
        """Return False while a command or a background task is using the old store."""
        is_suspended = self._pipeline.executor.apply_task.is_suspended
        return not is_suspended and not self._store_tasks.is_using_store()

    def install_snapshot(self, writer: SnapshotWriter, applied_state: AppliedState) -> None:
        directory, pipeline = self._directory, self._pipeline
        directory.store.close()
        writer.install()
        directory.store = Store.open(directory.path / STATE_DIRECTORY)
        assert directory.store.applied_index == applied_state.index
        machine = open_state_machine(self._create_machine, directory, self._events, pipeline)
        self._applier.restore(machine, applied_state)
        self._raft.restore_snapshot(applied_state.get_snapshot_metadata())
        self._store_tasks.on_snapshot_installed()
        last_sequence = applied_state.get_last_sequence(pipeline.replica_id, pipeline.incarnation)
        pipeline.abandon_through(last_sequence)
        pipeline.executor.blocked_clients.resume_after_snapshot(machine, pipeline.replica_id)
        self._events.emit("restored", [])
        structlog.get_logger().info("installed a snapshot", index=applied_state.index)
