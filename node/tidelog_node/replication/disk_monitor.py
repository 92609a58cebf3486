"""Detects that a node is about to run out of space."""

import structlog

from tidelog_node.cluster.data_directory import DataDirectory
from tidelog_node.storage.files import ADDRESS_SPACE_ADVICE


class DiskMonitor:
    """Compares the free space of the disk, and of the store's memory map, with the reserve."""

    def __init__(self, directory: DataDirectory, reserve_bytes: int) -> None:
        self.is_disk_low = False
        self._directory = directory
        self._reserve_bytes = reserve_bytes
        self._is_map_low = False

    def check_disk_space(self, is_checkpoint_stalled: bool) -> None:
        reserve_bytes = self._reserve_bytes
        if self.is_disk_low:
            reserve_bytes += reserve_bytes // 8  # Hysteresis, so that the flag does not flap.
        free_bytes = self._directory.disk.get_free_bytes()
        # LMDB's free pages can hold new entries, but the log needs free space on the disk itself.
        is_below_reserve = free_bytes < reserve_bytes and (
            free_bytes < reserve_bytes // 2
            or free_bytes + self._directory.store.get_reusable_bytes() < reserve_bytes
        )
        self._check_map_space(reserve_bytes)
        self.is_disk_low = is_below_reserve or self._is_map_low or is_checkpoint_stalled

    def is_disk_nearly_low(self) -> bool:
        """Return True shortly before the cluster rejects writes with NOSPACE, and while it does."""
        min_free_bytes = self._reserve_bytes * 5 // 4
        return self.is_disk_low or self._directory.disk.get_free_bytes() < min_free_bytes

    def _check_map_space(self, reserve_bytes: int) -> None:
        """Under a limit on address space, the store's memory map can fill before the disk."""
        store = self._directory.store
        map_bytes = store.get_map_bytes()
        is_low = store.get_free_map_bytes() < min(reserve_bytes, map_bytes // 2)
        if is_low and not self._is_map_low:
            structlog.get_logger().warning(
                f"the store's memory map is nearly full; {ADDRESS_SPACE_ADVICE}", bytes=map_bytes
            )
        self._is_map_low = is_low
