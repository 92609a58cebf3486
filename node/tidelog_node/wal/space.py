"""Spare segments and reserve files: disk space that a node can release when the disk is full.

Any thread may release one of them, so the directory listing is the only record of which exist.
"""

import errno
from collections.abc import Callable
from contextlib import suppress
from typing import Final, final

from tidelog_node.wal.disk import Disk, File

RESERVE_FILE: Final = "log-reserve"

_SPARE_PREFIX: Final = "log-spare-"
_MAX_SPARES: Final = 4
# These are released one at a time, and never for a checkpoint. A node can therefore still start and
# vote after a checkpoint or another process has consumed the space of the main reserve.
_SMALL_RESERVES: Final = [f"{RESERVE_FILE}-{number}" for number in range(8)]
_SMALL_RESERVE_DIVISOR: Final = 64


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def release_space(disk: Disk, may_use_small_reserves: bool) -> bool:
    """Remove one spare segment or reserve. Return False if there is none left."""
    names = disk.list_names()
    reserves = [RESERVE_FILE, *_SMALL_RESERVES] if may_use_small_reserves else [RESERVE_FILE]
    for name in _find_spares(names) + reserves:
        if name in names:
            with suppress(FileNotFoundError):  # Another thread removed it first.
                disk.remove(name)
            disk.sync_directory()
            return True
    return False


def retry_with_space(disk: Disk, operation: Callable[[], None]) -> None:
    """Run `operation`, and release space and retry for as long as the disk is full.

    `operation` must rewrite all data that it syncs, because a failed sync may have dropped it.
    """
    while True:
        try:
            operation()
            return
        except OSError as error:
            if not _release_space_after(disk, error):
                raise


def write_with_space(disk: Disk, file: File, offset: int, data: bytes) -> None:
    """Like `retry_with_space` for one write, without the cost of a callable."""
    while True:
        try:
            file.write(offset, data)
            return
        except OSError as error:
            if not _release_space_after(disk, error):
                raise


def _release_space_after(disk: Disk, error: OSError) -> bool:
    return is_disk_full(error) and release_space(disk, True)


@final
class SpaceManager:
    """Recycles segment files and allocates the reserves."""

    def __init__(self, disk: Disk, reserve_bytes: int) -> None:
        self._disk = disk
        self._reserve_bytes = reserve_bytes
        # Whether the main reserve existed at the last `restore_reserves`.
        self.has_reserve = RESERVE_FILE in disk.list_names()

    def acquire_file(self, name: str) -> File:
        """Return a file named `name` with arbitrary content. Reuse a spare segment if possible."""
        # Syncing an overwrite is faster than syncing an append, which also has to commit the file
        # system's journal.
        for spare in _find_spares(self._disk.list_names()):
            with suppress(FileNotFoundError):
                self._disk.rename(spare, name)
                return self._disk.open(name)
        return self._disk.create(name)

    def recycle_file(self, name: str, is_reusable: bool) -> None:
        """Keep the file `name` as a spare segment if one is needed, and otherwise remove it."""
        names = self._disk.list_names()
        if is_reusable and RESERVE_FILE in names and len(_find_spares(names)) < _MAX_SPARES:
            self._disk.rename(name, _SPARE_PREFIX + name.rpartition("-")[2])
        else:
            self._disk.remove(name)

    def restore_reserves(self) -> None:
        """Allocate each missing reserve, if at least twice its size is free."""
        names = self._disk.list_names()
        small_bytes = self._reserve_bytes // _SMALL_RESERVE_DIVISOR
        for name in _SMALL_RESERVES:
            if small_bytes and name not in names:
                self._allocate_reserve(name, small_bytes)
        self.has_reserve = RESERVE_FILE in names or self._allocate_reserve(
            RESERVE_FILE, self._reserve_bytes
        )

    def _allocate_reserve(self, name: str, size_bytes: int) -> bool:
        if self._disk.get_free_bytes() < 2 * size_bytes:
            return False
        # Use a temporary name, so that a crash cannot leave a partially allocated reserve.
        temporary_name = RESERVE_FILE + ".new"
        try:
            file = self._disk.create(temporary_name)
            try:
                file.allocate(size_bytes)
                file.sync()
            finally:
                file.close()
            self._disk.rename(temporary_name, name)
        except OSError as error:
            if not is_disk_full(error):
                raise
            with suppress(FileNotFoundError):
                self._disk.remove(temporary_name)
            return False
        return True


def _find_spares(names: list[str]) -> list[str]:
    return [name for name in names if name.startswith(_SPARE_PREFIX)]
