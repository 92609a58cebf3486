"""An in-memory `Disk` that gives only the durability that `wal/disk.py` assumes.

A power failure preserves a random subset of the unsynced sectors and directory changes.
"""

import errno

from tidelog_node.wal.disk import File

SECTOR_BYTES = 512


class SimulatedCrash(BaseException):
    """The process crashes between two disk operations."""


class FakeFile(File):
    """A file's current content, and its content at the last sync."""

    def __init__(self, disk):
        self.disk = disk
        self.content = bytearray()
        self.synced_content = b""

    def read(self, offset, size):
        return bytes(self.content[offset : offset + size])

    def write(self, offset, data):
        self.disk.count_operation()
        end = offset + len(data)
        if end > len(self.content):
            if end - len(self.content) > self.disk.get_free_bytes():
                raise OSError(errno.ENOSPC, "No space left on device")
            self.content.extend(bytes(end - len(self.content)))
        self.content[offset:end] = data

    def allocate(self, size):
        self.write(0, bytes(size))

    def get_size(self):
        return len(self.content)

    def sync(self):
        self.disk.count_operation()
        self.disk.sync_count += 1
        if self.disk.fail_next_sync:
            self.disk.fail_next_sync = False
            raise OSError(errno.EIO, "Input/output error")
        self.synced_content = bytes(self.content)

    def close(self):
        pass

    def lose_power(self, random):
        if self.content == self.synced_content:
            return
        survival_probability = random.choice((0, 0, 0.5, 0.9, 1))
        size = random.choice(
            (len(self.content), random.randint(len(self.synced_content), self.get_size()))
        )
        surviving_content = bytearray(self.synced_content.ljust(size, b"\0"))
        for start in range(0, size, SECTOR_BYTES):
            if random.random() < survival_probability:
                end = min(size, start + SECTOR_BYTES)
                surviving_content[start:end] = self.content[start:end]
        self.replace_content(surviving_content)

    def replace_content(self, content):
        self.content = bytearray(content)
        self.synced_content = bytes(content)


class FakeDisk:
    """A directory of `FakeFile` objects, with injectable crashes and sync failures."""

    def __init__(self, capacity_bytes=2**40):
        self.capacity_bytes = capacity_bytes
        self.files = {}
        # None disables the crash.
        self.operations_until_crash = None
        self.fail_next_sync = False
        self.sync_count = 0
        self._durable_files = {}
        self._unsynced_changes = []

    def get_path(self, name):
        return f"/fake/{name}"

    def list_names(self):
        return sorted(self.files)

    def open(self, name):
        if name not in self.files:
            raise FileNotFoundError(name)
        return self.files[name]

    def create(self, name):
        file = FakeFile(self)
        self._change_directory({name: file})
        return file

    def rename(self, old_name, new_name):
        self._change_directory({new_name: self.open(old_name), old_name: None})

    def remove(self, name):
        self.open(name)
        self._change_directory({name: None})

    def sync_directory(self):
        self.count_operation()
        self._durable_files = dict(self.files)
        self._unsynced_changes = []

    def get_file_size(self, name):
        return self.files[name].get_size()

    def flip_bit(self, name, random):
        content = bytearray(self.files[name].content)
        content[random.randrange(len(content))] ^= 1 << random.randrange(8)
        self.files[name].replace_content(content)

    def get_used_bytes(self):
        return sum(len(file.content) for file in self.files.values())

    def get_free_bytes(self):
        return max(0, self.capacity_bytes - self.get_used_bytes())

    def count_operation(self):
        if self.operations_until_crash is not None:
            self.operations_until_crash -= 1
            if self.operations_until_crash < 0:
                self.operations_until_crash = None
                raise SimulatedCrash

    def lose_power(self, random):
        self.operations_until_crash = None
        self.files = dict(self._durable_files)
        for change in self._unsynced_changes:
            if random.random() < 0.5:
                self._apply_change(change)
        self.sync_directory()
        for file in self.files.values():
            file.lose_power(random)

    def _change_directory(self, change):
        self.count_operation()
        self._apply_change(change)
        self._unsynced_changes.append(change)

    def _apply_change(self, change):
        for name, file in change.items():
            if file is None:
                self.files.pop(name, None)
            else:
                self.files[name] = file
