"""Prevents two processes from using one data directory."""

import fcntl
import os
from pathlib import Path

from tidelog_node.errors import StartError


class DirectoryLock:
    """An exclusive `flock`, held until `close`. Raises StartError if it cannot be acquired."""

    def __init__(self, path: Path, create: bool = False) -> None:
        try:
            if create:
                _create_directory(path.absolute())
            self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise StartError(f"cannot use the data directory {path}: {error.strerror}") from None
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise StartError(
                f"the data directory {path} is in use by another process; stop that process first"
            ) from None

    def close(self) -> None:
        os.close(self._descriptor)


def _create_directory(path: Path) -> None:
    if path.exists():
        return
    _create_directory(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)
    # Files in a new directory are durable only once its entry in the parent is synced.
    parent = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(parent)
    finally:
        os.close(parent)
