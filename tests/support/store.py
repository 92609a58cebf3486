"""Utilities that write to a store, read its snapshot and corrupt its data file."""

import mmap
import struct
from contextlib import closing

from tidelog_node.storage.checkpoint import Checkpoint
from tidelog_node.storage.files import DATA_FILE
from tidelog_node.storage.snapshot import install_snapshots
from tidelog_node.storage.store import Store

# Enough records for a tree with a branch page. `link_stale_leaf` depends on these keys and values.
STALE_LEAF_RECORDS = {b"key-%04d" % number: b"old-%04d" % number for number in range(2000)}


def commit_changes(store, changes, applied_index, cluster_state=b"cluster"):
    Checkpoint(store, changes, applied_index, cluster_state, []).write()
    store.refresh_view()


def read_snapshot_chunks(directory):
    with closing(Store.open(directory)) as store, closing(store.export_snapshot()) as reader:
        return list(iter(reader.read_chunk, b""))


def flip_bit(path, offset, bit=0):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def link_stale_leaf(directory):
    """Redirect a branch page's pointer from the leaf with `key-1000` to that leaf's previous copy.

    The store must hold STALE_LEAF_RECORDS, with `key-1000` set to `new-1000` by the last commit.
    """
    path = directory / DATA_FILE
    data = path.read_bytes()
    old_page, new_page = (
        data.index(value) // mmap.PAGESIZE for value in (b"old-1000", b"new-1000")
    )
    pointer = struct.pack("<IHH", new_page, 0, len(b"key-1000"))
    assert data.count(pointer) == 1
    path.write_bytes(data.replace(pointer, struct.pack("<I", old_page) + pointer[4:]))


def install_snapshot(directory, chunks):
    install_snapshots({0: directory}, ((0, chunk) for chunk in chunks))
