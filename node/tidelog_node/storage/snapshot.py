"""Snapshots: a store as a sequence of chunks, for a follower that is behind or for a backup.

The first chunk is a header with the format version. Each later chunk holds whole records in their
stored form:

    length of the key (2) | length of the value (4) | key | value with its trailer
"""

import shutil
from collections.abc import Iterable, Iterator
from io import FileIO
from pathlib import Path
from struct import Struct
from typing import Final

from tidelog_node.errors import CorruptionError
from tidelog_node.limits import MIB
from tidelog_node.storage.checksum import RecordTotals
from tidelog_node.storage.commit_record import (
    add_to_totals,
    check_totals,
    read_checksum,
    read_commit,
)
from tidelog_node.storage.files import (
    DATA_FILE,
    FORMAT_VERSION,
    WILDCARD_MANIFEST,
    StoreManifest,
    build_store_manifest,
    check_version,
    get_incoming_directory,
    open_lmdb,
    sync_directory,
    translate_lmdb_errors,
    write_store_manifest,
)
from tidelog_node.storage.journal import UNJOURNALED_KEYS
from tidelog_node.storage.lmdb_view import LmdbView
from tidelog_node.storage.pages import PageVerifier
from tidelog_node.storage.value_format import describe_invalid_record, has_valid_checksum

_MAGIC: Final = b"TLSNAP\0\0"
_HEADER: Final = Struct("<8sI")
_LENGTHS: Final = Struct("<HI")
_CHUNK_BYTES: Final = MIB
# Sync at this interval. One large sync at the end would delay the Raft log's syncs.
_SYNC_BYTES: Final = 64 * MIB


class SnapshotReader:
    """Encodes one commit of a store as chunks. For one thread at a time."""

    def __init__(self, view: LmdbView, total_bytes: int) -> None:
        commit = read_commit(view)
        self.applied_index = commit.applied_index
        self.cluster_state = commit.cluster_state
        # An estimate. The chunks exceed it only slightly, if at all.
        self.total_bytes = total_bytes
        self._view = view
        self._records = _iterate_records(view)
        self._has_sent_header = False

    def get_record(self, key: bytes) -> bytes | None:
        assert key in UNJOURNALED_KEYS, f"a journal may hold a newer value of {key!r}"
        return self._view.get(key)

    def read_chunk(self) -> bytes:
        """Return the next chunk, or b"" at the end. Raise CorruptionError for a corrupt record."""
        if not self._has_sent_header:
            self._has_sent_header = True
            return _HEADER.pack(_MAGIC, FORMAT_VERSION)
        parts: list[bytes] = []
        chunk_bytes = 0
        for key, stored in self._records:
            parts += (_LENGTHS.pack(len(key), len(stored)), key, stored)
            chunk_bytes += _LENGTHS.size + len(key) + len(stored)
            if chunk_bytes >= _CHUNK_BYTES:
                break
        return b"".join(parts)

    def close(self) -> None:
        self._view.close()


class SnapshotWriter:
    """Builds a store from chunks, next to `directory`. For one thread at a time."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._incoming_directory = get_incoming_directory(directory)
        shutil.rmtree(self._incoming_directory, ignore_errors=True)
        self._incoming_directory.mkdir(parents=True)
        self._environment = open_lmdb(self._incoming_directory, sync=False)
        self._has_received_header = False
        self._totals = RecordTotals()
        self._unsynced_bytes = 0
        self._manifest: StoreManifest | None = None
        # Set by `finish`.
        self.applied_index = 0
        self.cluster_state = b""

    def write_chunk(self, chunk: bytes) -> None:
        if not self._has_received_header:
            if len(chunk) != _HEADER.size or not chunk.startswith(_MAGIC):
                raise _build_corruption_error("its first chunk is not a snapshot header")
            check_version("the snapshot", _HEADER.unpack(chunk)[1])
            self._has_received_header = True
            return
        records = _decode_chunk(chunk)
        for key, stored in records:
            add_to_totals(self._totals, key, stored)
        with translate_lmdb_errors(self._incoming_directory):
            with self._environment.begin(write=True) as txn:
                if txn.cursor().putmulti(records, append=True)[1] != len(records):
                    raise _build_corruption_error("its records are out of order")
            self._unsynced_bytes += len(chunk)
            if self._unsynced_bytes >= _SYNC_BYTES:
                self._environment.sync(True)
                self._unsynced_bytes = 0

    def finish(self) -> None:
        """Verify that no record is missing or stale, and make the new store durable."""
        with translate_lmdb_errors(self._incoming_directory):
            record_count = self._environment.stat()["entries"]
            if record_count == 0:
                raise _build_corruption_error("it holds no records")
            with (
                self._environment.begin() as txn,
                FileIO(self._incoming_directory / DATA_FILE) as file,
            ):
                verifier = PageVerifier(file, self._environment.stat()["psize"], txn.id())
                view = LmdbView(verifier, txn.abort)
                commit, checksum = read_commit(view), read_checksum(view)
            if record_count != commit.record_count:
                raise _build_corruption_error(
                    f"it holds {record_count} of its {commit.record_count} records"
                )
            if checksum not in (None, self._totals.checksum):
                raise _build_corruption_error("the checksum of all its records does not match")
            self._environment.sync(True)
        self._manifest = build_store_manifest(
            self._incoming_directory, self._environment, commit.sequence
        )
        self._environment.close()
        self.applied_index = commit.applied_index
        self.cluster_state = commit.cluster_state
        write_store_manifest(self._incoming_directory, self._manifest)
        sync_directory(self._incoming_directory)

    def install(self) -> None:
        """Replace the store, which must be closed. A crash leaves either the old or the new one."""
        assert self._manifest is not None
        if self._directory.exists():
            write_store_manifest(self._directory, WILDCARD_MANIFEST)
            (self._incoming_directory / DATA_FILE).replace(self._directory / DATA_FILE)
            sync_directory(self._directory)
            write_store_manifest(self._directory, self._manifest)
            shutil.rmtree(self._incoming_directory)
        else:
            self._incoming_directory.rename(self._directory)
        sync_directory(self._directory.parent)

    def abort(self) -> None:
        self._environment.close()
        shutil.rmtree(self._incoming_directory, ignore_errors=True)


def install_snapshots(directories: dict[int, Path], chunks: Iterable[tuple[int, bytes]]) -> None:
    """Create or replace the stores in `directories`, which must not be open.

    Each chunk comes with its key in `directories`, and is skipped if there is none. If reading,
    verifying or writing `chunks` fails, all existing stores are left unchanged.
    """
    writers: dict[int, SnapshotWriter] = {}
    try:
        for index, directory in directories.items():
            writers[index] = SnapshotWriter(directory)
        for index, chunk in chunks:
            if index in writers:
                writers[index].write_chunk(chunk)
        for writer in writers.values():
            writer.finish()
    except BaseException:
        for writer in writers.values():
            writer.abort()
        raise
    for writer in writers.values():
        writer.install()


def _iterate_records(view: LmdbView) -> Iterator[tuple[bytes, bytes]]:
    """Verify and yield every record in its stored form, then verify the totals."""
    totals = RecordTotals()
    for key, stored in view.iterate_stored(b""):
        add_to_totals(totals, key, stored)
        yield key, stored
    check_totals(view, totals, read_checksum(view))


def _decode_chunk(chunk: bytes) -> list[tuple[bytes, bytes]]:
    records = []
    offset = 0
    while offset < len(chunk):
        start = offset + _LENGTHS.size
        if start > len(chunk):
            raise _build_corruption_error(f"a chunk is truncated at byte {len(chunk)}")
        key_bytes, stored_bytes = _LENGTHS.unpack_from(chunk, offset)
        offset = start + key_bytes + stored_bytes
        key, stored = chunk[start : start + key_bytes], chunk[start + key_bytes : offset]
        if offset > len(chunk) or not has_valid_checksum(key, stored):
            raise _build_corruption_error(describe_invalid_record(key))
        records.append((key, stored))
    return records


def _build_corruption_error(problem: str) -> CorruptionError:
    return CorruptionError("the snapshot", problem)
