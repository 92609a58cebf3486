"""The LMDB database that holds the state as of the last checkpoint."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Final
from weakref import WeakKeyDictionary

import lmdb

from tidelog_node.limits import MIB
from tidelog_node.storage.checksum import TotalsDelta
from tidelog_node.storage.commit_record import put_commit, read_checksum, read_commit
from tidelog_node.storage.files import (
    DATA_FILE,
    WILDCARD_MANIFEST,
    build_store_manifest,
    check_pages,
    get_incoming_directory,
    open_lmdb,
    read_store_manifest,
    sync_directory,
    translate_lmdb_errors,
    write_store_manifest,
)
from tidelog_node.storage.lmdb_view import LmdbView
from tidelog_node.storage.overlay import CHANGE_OVERHEAD_BYTES, GARBAGE_PREFIX, get_prefix_end
from tidelog_node.storage.pages import DEFAULT_PAGE_CACHE_BYTES, PageVerifier
from tidelog_node.storage.scrub import ScrubState
from tidelog_node.storage.snapshot import SnapshotReader

# These limits keep verification at startup to about a second: every record of a small store, and
# the tree structure of a medium one. At any size, each read verifies the pages and records that it
# uses, and the scrub verifies the rest.
_MAX_RECORDS_CHECKED_AT_OPEN: Final = 200_000
_MAX_BYTES_READ_AT_OPEN: Final = 64 * MIB
_MAX_BYTES_WALKED_AT_OPEN: Final = 1024 * MIB
# For the view that commands use. It holds the branch pages of over 10 million small records.
_MAX_CACHED_PAGE_BYTES: Final = 24 * MIB
# Scattered changes to a large tree rewrite a page each. Counting a sixth of a page for each bounds
# a checkpoint's writes to six times its size, which by default fits the disk reserve. A smaller
# tree is itself such a bound.
_MAX_SMALL_TREE_BYTES: Final = 192 * MIB
# LMDB reports a short write as EIO, and ext4 writes short while it still reports megabytes free. So
# EIO with less free space than this counts as a full disk. Misreading a real I/O error is safe,
# because a retried transaction writes all of its pages again.
_SHORT_WRITE_FREE_BYTES: Final = 64 * MIB


class StoreFullError(OSError):
    """A transaction was rolled back because the disk is full."""


class Store:
    """An open LMDB environment and its transactions. Use `create` or `open` to get an instance."""

    def __init__(self, directory: Path, environment: lmdb.Environment) -> None:
        self.directory = directory
        self._environment = environment
        # The views given to other threads, each with the file's size when it was opened.
        self._reader_views: WeakKeyDictionary[LmdbView, int] = WeakKeyDictionary()
        self._page_bytes: int = environment.stat()["psize"]
        self._file = FileIO(directory / DATA_FILE)
        try:
            # A view of the last checkpoint, for the thread that applies the log.
            self.view = self._open_view(_MAX_CACHED_PAGE_BYTES)
            self._commit = read_commit(self.view)
            # It is ahead of `_commit` until `refresh_view`.
            self._last_sequence = self._commit.sequence
            self._scrub = ScrubState(read_checksum(self.view))
        except BaseException:
            self._close_files()
            raise

    @classmethod
    def create(cls, directory: Path) -> "Store":
        """Create an empty store, replacing anything left by an interrupted first startup."""
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        environment = open_lmdb(directory)
        with translate_lmdb_errors(directory), environment.begin(write=True) as txn:
            put_commit(txn, 0, 0, b"", 0)
        store = cls(directory, environment)
        store._write_manifest(0)
        sync_directory(directory)
        sync_directory(directory.parent)
        return store

    @classmethod
    def open(cls, directory: Path) -> "Store":
        shutil.rmtree(get_incoming_directory(directory), ignore_errors=True)
        manifest = read_store_manifest(directory)
        file_bytes = (directory / DATA_FILE).stat().st_size
        has_few_records = manifest.record_count <= _MAX_RECORDS_CHECKED_AT_OPEN
        if has_few_records and file_bytes <= _MAX_BYTES_WALKED_AT_OPEN:
            check_pages(directory)
        store = cls(directory, open_lmdb(directory))
        try:
            if store._commit.sequence < manifest.sequence:
                raise store.view.build_corruption_error("its last commit is missing")
            if has_few_records and file_bytes <= _MAX_BYTES_READ_AT_OPEN:
                store._check_records()
            if store._commit.sequence > manifest.sequence or manifest == WILDCARD_MANIFEST:
                store._write_manifest(store._commit.sequence)
        except BaseException:
            store.close()
            raise
        return store

    @property
    def applied_index(self) -> int:
        return self._commit.applied_index

    @property
    def cluster_state(self) -> bytes:
        return self._commit.cluster_state

    @property
    def is_verified(self) -> bool:
        """Whether every record has been verified since the store was opened."""
        return self._scrub.is_verified

    def get_file_bytes(self) -> int:
        return (self.directory / DATA_FILE).stat().st_size

    def get_reusable_bytes(self) -> int:
        """Return the size of the free pages in the file that new records can use."""
        file_bytes = self.get_file_bytes()
        # If the file grew while a view was open, the older free pages are used up, and that view
        # prevents reuse of the newer ones.
        if any(
            view.is_open and file_bytes > bytes_at_open
            for view, bytes_at_open in self._reader_views.items()
        ):
            return 0
        return max(0, file_bytes - self._get_used_bytes())

    def get_map_bytes(self) -> int:
        """Return the size of LMDB's memory map, beyond which the file cannot grow."""
        return self._environment.info()["map_size"]

    def get_free_map_bytes(self) -> int:
        return self.get_map_bytes() - self._get_used_bytes()

    def has_dirty_checksum(self) -> bool:
        """Return True if the scrub has computed a checksum that the last commit lacks."""
        return self._scrub.has_dirty_checksum()

    def run_scrub_step(self) -> bool:
        """Verify the next records, on any thread. Return True at the end of each pass."""
        return self._scrub.run_step(self._open_view)

    def has_garbage(self) -> bool:
        return bool(self.view.scan_keys(GARBAGE_PREFIX, get_prefix_end(GARBAGE_PREFIX), 1))

    def verify(self) -> None:
        """Verify every page and record, or raise CorruptionError. No checkpoint may be running."""
        check_pages(self.directory)
        self._check_records()

    def export_snapshot(self) -> SnapshotReader:
        return SnapshotReader(self.open_reader_view(), self._get_used_bytes())

    def open_reader_view(self) -> LmdbView:
        """Return a view of the latest commit for another thread. The caller must close it."""
        view = self._open_view()
        self._reader_views[view] = self.get_file_bytes()
        return view

    def create_page_verifier(self, transaction_id: int) -> PageVerifier:
        """Return a verifier for the latest commit, whose LMDB ID is `transaction_id`."""
        return PageVerifier(self._file, self._page_bytes, transaction_id)

    def has_open_readers(self) -> bool:
        """Return True if closing the store would interrupt a snapshot or a digest."""
        return any(view.is_open for view in self._reader_views)

    @contextmanager
    def begin_transaction(
        self, applied_index: int, cluster_state: bytes
    ) -> Iterator[tuple[lmdb.Transaction, TotalsDelta]]:
        """Run an atomic, durable write transaction, on any one thread.

        The caller must report every record that it puts or deletes to the delta.
        """
        sequence = self._last_sequence + 1
        with self._scrub.track_transaction() as delta, self._begin_write() as txn:
            yield txn, delta
            checksum = self._scrub.compute_checksum(delta)
            put_commit(txn, sequence, applied_index, cluster_state, checksum)
        self._last_sequence = sequence
        self._write_manifest(sequence)

    def refresh_view(self) -> None:
        """Replace `view` with a view of the transaction that was just committed."""
        self.view.close()
        self.view = self._open_view(_MAX_CACHED_PAGE_BYTES)
        self._commit = read_commit(self.view)

    def close(self) -> None:
        self.view.close()
        self._close_files()

    @contextmanager
    def _begin_write(self) -> Iterator[lmdb.Transaction]:
        try:
            with (
                translate_lmdb_errors(self.directory),
                self._environment.begin(write=True, buffers=True) as txn,
            ):
                yield txn
        except OSError as error:
            free_bytes = shutil.disk_usage(self.directory).free
            is_short_write = error.errno == errno.EIO and free_bytes < _SHORT_WRITE_FREE_BYTES
            if is_short_write or error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StoreFullError(errno.ENOSPC, "the disk is full", error.filename) from error
            raise

    def _close_files(self) -> None:
        self._environment.close()
        self._file.close()

    def _write_manifest(self, sequence: int) -> None:
        manifest = build_store_manifest(self.directory, self._environment, sequence)
        write_store_manifest(self.directory, manifest)

    def _open_view(self, max_cache_bytes: int = DEFAULT_PAGE_CACHE_BYTES) -> LmdbView:
        with translate_lmdb_errors(self.directory):
            txn = self._environment.begin()
            is_small = txn.stat()["leaf_pages"] * self._page_bytes <= _MAX_SMALL_TREE_BYTES
            verifier = PageVerifier(self._file, self._page_bytes, txn.id(), max_cache_bytes)
        overhead_bytes = CHANGE_OVERHEAD_BYTES if is_small else self._page_bytes // 6
        return LmdbView(verifier, txn.abort, overhead_bytes)

    def _check_records(self) -> None:
        self._scrub.restart_pass()
        while not self.run_scrub_step():
            pass

    def _get_used_bytes(self) -> int:
        stats = self._environment.stat()
        page_count = stats["branch_pages"] + stats["leaf_pages"] + stats["overflow_pages"]
        return page_count * stats["psize"]
