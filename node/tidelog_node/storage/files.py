"""The files of a store: LMDB's data file, and a manifest that describes its last commit.

LMDB opens an empty file as a new database, silently falls back to the previous commit, and crashes
on a corrupt header or a truncated file. Comparing with the manifest turns each case into an error.
"""

import errno
import os
import resource
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from struct import Struct
from typing import Final, NamedTuple

import lmdb
import lmdb.verify
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from tidelog_node.errors import CorruptionError, StartError
from tidelog_node.limits import MIB
from tidelog_node.storage.overlay import StoreClosedError

FORMAT_VERSION: Final = 1
DATA_FILE: Final = "data.mdb"
STORE_MANIFEST_FILE: Final = "stamp"
ADDRESS_SPACE_ADVICE: Final = "raise or remove the limit on address space (ulimit -v, LimitAS)"

_MAGIC: Final = b"TLSTATE\0"
_MANIFEST: Final = Struct("<8sIQQQIQQQ")
_LMDB_SERIES: Final = 0
# LMDB's first two pages each start with a header, whose last field is a transaction ID.
_HEADER_BYTES: Final = 152
_MAX_READERS: Final = 1024
_MAX_MAP_BYTES: Final = 1 << 44
# A map takes this fraction of a limited address space. Receiving a snapshot needs a second map.
_ADDRESS_SPACE_DIVISOR: Final = 4
_MIN_MAP_GROWTH_BYTES: Final = 64 * MIB


class StoreManifest(NamedTuple):
    """The state of LMDB's data file after a commit."""

    sequence: int
    record_count: int
    file_bytes: int
    page_bytes: int
    # LMDB's ID for the commit.
    transaction_id: int
    first_header_hash: int
    second_header_hash: int


# Matches any data file. It is written while a snapshot replaces the data file.
WILDCARD_MANIFEST: Final = StoreManifest(0, 0, 0, 0, 0, 0, 0)


def get_incoming_directory(directory: Path) -> Path:
    """Return the directory in which a snapshot is built before it replaces `directory`."""
    return directory.with_name(directory.name + ".incoming")


def open_lmdb(directory: Path, sync: bool = True) -> lmdb.Environment:
    map_bytes = _choose_map_bytes(directory)
    try:
        return lmdb.open(
            str(directory),
            map_size=map_bytes,
            mode=0o600,
            sync=sync,
            max_readers=_MAX_READERS,
            max_spare_txns=0,
            lib_version=_LMDB_SERIES,
        )
    except lmdb.Error as error:
        if error.code == errno.ENOMEM:
            raise StartError(
                f"cannot map {map_bytes // MIB:,} MiB of address space for "
                f"{directory / DATA_FILE}; {ADDRESS_SPACE_ADVICE}"
            ) from error
        raise translate_lmdb_error(directory, error) from error


def _choose_map_bytes(directory: Path) -> int:
    # The map consumes only address space. Twice the disk's size allows the disk to be enlarged.
    map_bytes = min(2 * shutil.disk_usage(directory).total, _MAX_MAP_BYTES)
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit_bytes == resource.RLIM_INFINITY:
        return map_bytes
    path = directory / DATA_FILE
    file_bytes = path.stat().st_size if path.exists() else 0
    allowed_bytes = max(limit_bytes // _ADDRESS_SPACE_DIVISOR, file_bytes + _MIN_MAP_GROWTH_BYTES)
    return min(map_bytes, allowed_bytes // MIB * MIB)


def translate_lmdb_error(directory: Path, error: lmdb.Error) -> Exception:
    """Return the exception to raise for `error`.

    Error codes are positive for the operating system, negative for LMDB, and 0 for its binding.
    """
    path = str(directory / DATA_FILE)
    if error.code > 0:
        return OSError(error.code, os.strerror(error.code), path)
    if isinstance(error, lmdb.MapFullError):
        return StartError(f"{path} has filled its memory map; {ADDRESS_SPACE_ADVICE}")
    if isinstance(error, lmdb.ReadersFullError | lmdb.TxnFullError):
        return OSError(f"{path}: {error}")
    if error.code == 0:
        return StoreClosedError(f"{path}: {error}")
    return CorruptionError(path, str(error))


@contextmanager
def translate_lmdb_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except lmdb.Error as error:
        raise translate_lmdb_error(directory, error) from error


def build_store_manifest(
    directory: Path, environment: lmdb.Environment, sequence: int
) -> StoreManifest:
    path, stats = directory / DATA_FILE, environment.stat()
    headers = _read_headers(path, stats["psize"])
    return StoreManifest(
        sequence,
        stats["entries"],
        path.stat().st_size,
        stats["psize"],
        max(map(_get_transaction_id, headers)),
        *map(xxh3_64_intdigest, headers),
    )


def write_store_manifest(directory: Path, manifest: StoreManifest) -> None:
    """Overwrite the manifest in place. It fits in one sector, so the write cannot be torn."""
    content = _MANIFEST.pack(_MAGIC, FORMAT_VERSION, *manifest)
    descriptor = os.open(directory / STORE_MANIFEST_FILE, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, content + xxh3_64_digest(content))
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_store_manifest(directory: Path) -> StoreManifest:
    """Return the manifest, after checking that LMDB can safely open the data file."""
    path, data_path = directory / STORE_MANIFEST_FILE, directory / DATA_FILE
    for required_path in (data_path, path):
        if not required_path.is_file():
            raise CorruptionError(str(required_path), "it is missing")
    stored = path.read_bytes()
    content = stored[:-8]
    if stored[-8:] != xxh3_64_digest(content) or not content.startswith(_MAGIC):
        raise CorruptionError(str(path), "its checksum does not match")
    check_version(str(path), int.from_bytes(content[8:12], "little"))
    manifest = StoreManifest(*_MANIFEST.unpack(content)[2:])
    file_bytes = data_path.stat().st_size
    if file_bytes < max(manifest.file_bytes, 1):
        raise CorruptionError(
            str(data_path), f"it was truncated from {manifest.file_bytes} to {file_bytes} bytes"
        )
    if manifest != WILDCARD_MANIFEST and not _has_expected_headers(data_path, manifest):
        raise CorruptionError(
            str(data_path), "its header is corrupt, or its last commit is missing"
        )
    return manifest


def check_pages(directory: Path) -> None:
    """Verify LMDB's whole tree, with a verifier that a corrupt page cannot crash."""
    path = str(directory / DATA_FILE)
    try:
        problems = lmdb.verify.verify(path)  # type: ignore[no-untyped-call]
    except lmdb.verify.VerifyError as error:
        problems = [str(error)]
    if problems:
        raise CorruptionError(path, problems[0])


def check_version(source: str, version: int) -> None:
    if version != FORMAT_VERSION:
        raise StartError(
            f"{source} has format version {version}, and this build reads version {FORMAT_VERSION}"
        )


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _read_headers(path: Path, page_bytes: int) -> list[bytes]:
    with path.open("rb") as file:
        return [os.pread(file.fileno(), _HEADER_BYTES, offset) for offset in (0, page_bytes)]


def _has_expected_headers(path: Path, manifest: StoreManifest) -> bool:
    """Return True if the headers match `manifest`, or a crash left them one commit ahead of it."""
    headers = _read_headers(path, manifest.page_bytes)
    hashes = [manifest.first_header_hash, manifest.second_header_hash]
    changed_pages = [page for page in (0, 1) if xxh3_64_intdigest(headers[page]) != hashes[page]]
    if len(changed_pages) != 1:
        return not changed_pages
    new_header, old_header = headers[changed_pages[0]], headers[1 - changed_pages[0]]
    return (
        _get_transaction_id(old_header)
        == manifest.transaction_id
        == _get_transaction_id(new_header) - 1
    )


def _get_transaction_id(header: bytes) -> int:
    return int.from_bytes(header[-8:], sys.byteorder)
