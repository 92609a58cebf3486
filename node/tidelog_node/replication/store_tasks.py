"""The background tasks that work on a replica's store."""

from collections.abc import Callable

from tidelog_node.cluster.data_directory import DataDirectory
from tidelog_node.cluster.host import Host
from tidelog_node.replication.applier import Applier
from tidelog_node.replication.checkpointer import Checkpointer
from tidelog_node.replication.digest_runner import DigestRunner
from tidelog_node.replication.disk_monitor import DiskMonitor
from tidelog_node.replication.scrubber import Scrubber
from tidelog_node.settings import Settings


class StoreTasks:
    """Forwards the replica's events to the checkpointer, disk monitor, digests and scrubber."""

    def __init__(
        self,
        settings: Settings,
        host: Host,
        directory: DataDirectory,
        applier: Applier,
        schedule_processing: Callable[[], None],
    ) -> None:
        self.checkpointer = Checkpointer(
            host, directory, applier, settings.checkpoint_bytes, schedule_processing
        )
        self.disk_monitor = DiskMonitor(directory, settings.disk_reserve_bytes)
        self.digest_runner = DigestRunner(host, directory, applier, self.disk_monitor)
        self._scrubber = Scrubber(host, directory)
        self._directory = directory

    def is_using_store(self) -> bool:
        return (
            self.checkpointer.is_checkpointing
            or self._scrubber.is_running
            or self._directory.store.has_open_readers()
        )

    def on_entry_applied(self) -> None:
        self.digest_runner.on_entry_applied()
        self.checkpointer.on_entry_applied()

    def on_snapshot_installed(self) -> None:
        self.checkpointer.on_snapshot_installed()
        self.digest_runner.on_snapshot_installed()
        self._scrubber.restart()

    def check_disk_space(self) -> bool:
        """Measure the free space, and return True if it is low."""
        self.disk_monitor.check_disk_space(self.checkpointer.is_waiting_for_space())
        self.digest_runner.cancel_digest_if_disk_is_low()
        return self.disk_monitor.is_disk_low

    def tick(self) -> None:
        self._scrubber.tick()
        self.checkpointer.tick(self.disk_monitor.is_disk_low)
