"""The file system interface of the log, and its implementation for a local directory.

The log assumes only this after a power failure: a file contains what was written before its last
`sync`, the directory contains the names that it had at its last `sync_directory`, and a 512-byte
sector is written atomically. Any subset of the later changes may have reached the disk.
"""

import errno
import fcntl
import os
import shutil
import sys
from pathlib import Path
from typing import Final, Protocol, final

from mypy_extensions import mypyc_attr

# Compiled code would look this up in `os` for each write of the log.
_PWRITE: Final = os.pwrite


@mypyc_attr(allow_interpreted_subclasses=True)
class File:
    """An open file. It is a base class so that compiled calls are direct."""

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes, or fewer at the end of the file. Safe during a `write`."""
        raise NotImplementedError

    def write(self, offset: int, data: bytes) -> None:
        raise NotImplementedError

    def allocate(self, size: int) -> None:
        """Allocate `size` bytes of disk space to the file."""
        raise NotImplementedError

    def get_size(self) -> int:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class Disk(Protocol):
    """A directory without subdirectories. Its methods raise OSError on failure."""

    def get_path(self, name: str) -> str:
        """Return the path of `name`, for error messages."""

    def list_names(self) -> list[str]: ...

    def open(self, name: str) -> File: ...

    def create(self, name: str) -> File:
        """Create an empty file, replacing any file with that name."""

    def rename(self, old_name: str, new_name: str) -> None: ...

    def remove(self, name: str) -> None: ...

    def sync_directory(self) -> None: ...

    def get_free_bytes(self) -> int: ...


@final
class LocalFile(File):
    """A `File` on the local file system. It adds its path to each OSError."""

    def __init__(self, path: str, flags: int) -> None:
        self._path = path
        self._descriptor = os.open(path, flags, 0o600)

    def read(self, offset: int, size: int) -> bytes:
        data = b""
        try:
            while len(data) < size:
                chunk = os.pread(self._descriptor, size - len(data), offset + len(data))
                if not chunk:
                    break
                data += chunk
        except OSError as error:
            raise self._attach_path(error) from None
        return data

    def write(self, offset: int, data: bytes) -> None:
        try:
            written_bytes: int = _PWRITE(self._descriptor, data, offset)
            while written_bytes < len(data):
                written_bytes += _PWRITE(
                    self._descriptor, data[written_bytes:], offset + written_bytes
                )
        except OSError as error:
            raise self._attach_path(error) from None

    def allocate(self, size: int) -> None:
        if sys.platform != "darwin":
            try:
                os.posix_fallocate(self._descriptor, 0, size)
                return
            except OSError as error:
                # Some file systems do not support fallocate, and only glibc emulates it.
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
                    raise self._attach_path(error) from None
        self.write(0, bytes(size))

    def get_size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def sync(self) -> None:
        try:
            if sys.platform == "darwin":  # On macOS, fsync does not flush the drive's cache.
                fcntl.fcntl(self._descriptor, fcntl.F_FULLFSYNC)
            else:
                os.fdatasync(self._descriptor)
        except OSError as error:
            raise self._attach_path(error) from None

    def close(self) -> None:
        os.close(self._descriptor)

    def _attach_path(self, error: OSError) -> OSError:
        return OSError(error.errno, error.strerror, self._path)


@final
class LocalDisk:
    """A `Disk` that is a directory on the local file system."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def get_path(self, name: str) -> str:
        return str(self._directory / name)

    def list_names(self) -> list[str]:
        return sorted(os.listdir(self._directory))

    def open(self, name: str) -> File:
        return LocalFile(self.get_path(name), os.O_RDWR)

    def create(self, name: str) -> File:
        return LocalFile(self.get_path(name), os.O_RDWR | os.O_CREAT | os.O_TRUNC)

    def rename(self, old_name: str, new_name: str) -> None:
        os.replace(self.get_path(old_name), self.get_path(new_name))

    def remove(self, name: str) -> None:
        os.remove(self.get_path(name))

    def sync_directory(self) -> None:
        descriptor = os.open(self._directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._directory)) from None
        finally:
            os.close(descriptor)

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(self._directory).free
