"""Computes the digests with which `tidelog digest` compares the replicas."""

from functools import partial

import structlog

from tidelog_node.cluster.data_directory import DataDirectory
from tidelog_node.cluster.host import Host
from tidelog_node.cluster.messages import StateDigest
from tidelog_node.replication.applier import Applier
from tidelog_node.replication.disk_monitor import DiskMonitor


class DigestRunner:
    """Hashes the state on a worker thread, at the index of each DIGEST entry."""

    def __init__(
        self, host: Host, directory: DataDirectory, applier: Applier, disk_monitor: DiskMonitor
    ) -> None:
        self.digest = StateDigest(applier.applied_state.digest_nonce)
        self._host = host
        self._directory = directory
        self._applier = applier
        self._disk_monitor = disk_monitor
        self._file_bytes_at_start = 0
        self._nonce = applier.applied_state.digest_nonce

    def on_entry_applied(self) -> None:
        if self._applier.applied_state.digest_nonce != self._nonce:
            self._start_digest()

    def on_snapshot_installed(self) -> None:
        """Skip a DIGEST entry that the snapshot covers: the state at its index is not available."""
        self._nonce = self._applier.applied_state.digest_nonce

    def cancel_digest(self) -> None:
        if self.digest.is_running():
            self.digest = StateDigest(self.digest.nonce, self.digest.index, is_cancelled=True)

    def cancel_digest_if_disk_is_low(self) -> None:
        """A digest's view of the store prevents the reuse of freed pages."""
        if (
            self.digest.is_running()
            and self._directory.store.get_file_bytes() > self._file_bytes_at_start
            and self._disk_monitor.is_disk_nearly_low()
        ):
            self.cancel_digest()
            structlog.get_logger().warning(
                "cancelled a digest, as it made the data file grow on a disk that is nearly full; "
                "add disk space, and run `tidelog digest`"
            )

    def _start_digest(self) -> None:
        nonce = self._nonce = self._applier.applied_state.digest_nonce
        index = self._applier.applied_state.index
        running_digest = self.digest = StateDigest(nonce, index)
        self._file_bytes_at_start = self._directory.store.get_file_bytes()
        # Not closures: compiled, they would form a reference cycle.
        job = self._applier.machine.prepare_digest(partial(self._is_replaced, running_digest))
        self._host.run_job(job, partial(self._finish_digest, running_digest))

    def _is_replaced(self, digest: StateDigest) -> bool:
        return self.digest is not digest

    def _finish_digest(self, digest: StateDigest, value: bytes) -> None:
        if not self._is_replaced(digest):
            self.digest = StateDigest(digest.nonce, digest.index, value.hex())
