"""Small files that are checksummed, versioned and replaced atomically.

    | "TIDELOG\\n" | version: u32 | payload | XXH3 of the preceding bytes: u64 |

Every format version uses this envelope, so corruption is never mistaken for a newer version.
"""

from functools import partial
from typing import Final

from librt.strings import BytesWriter, write_u32_le

from tidelog_node.errors import CorruptionError, StartError
from tidelog_node.hashing import compute_xxh3_digest
from tidelog_node.wal.disk import Disk, File
from tidelog_node.wal.space import retry_with_space

_MAGIC: Final = b"TIDELOG\n"
_PAYLOAD_OFFSET: Final = 12
_CHECKSUM_BYTES: Final = 8


def encode_envelope(payload: bytes, version: int) -> bytes:
    out = BytesWriter()
    out.write(_MAGIC)
    write_u32_le(out, version)
    out.write(payload)
    out.write(compute_xxh3_digest(out.getvalue()))
    return out.getvalue()


def decode_envelope(data: bytes, max_version: int, path: str) -> tuple[int, bytes]:
    """Return the version and the payload. Versions from 1 to `max_version` are accepted."""
    body = data[:-_CHECKSUM_BYTES]
    if not body.startswith(_MAGIC) or compute_xxh3_digest(body) != data[-_CHECKSUM_BYTES:]:
        raise CorruptionError(path, "its checksum does not match")
    version = int.from_bytes(body[len(_MAGIC) : _PAYLOAD_OFFSET], "little")
    if not 1 <= version <= max_version:
        supported = "1" if max_version == 1 else f"1 to {max_version}"
        raise StartError(
            f"{path} has format version {version}, and this build reads only {supported}"
        )
    return version, body[_PAYLOAD_OFFSET:]


def open_required_file(disk: Disk, name: str) -> File:
    try:
        return disk.open(name)
    except FileNotFoundError:
        raise CorruptionError(disk.get_path(name), "the file is missing") from None


def write_record(disk: Disk, name: str, payload: bytes, version: int = 1) -> None:
    """Replace the file `name` durably. A crash leaves either the old content or the new.

    If the disk is full, release reserved space and retry.
    """
    retry_with_space(disk, partial(_replace_file, disk, name, encode_envelope(payload, version)))


def _replace_file(disk: Disk, name: str, content: bytes) -> None:
    temporary_name = name + ".new"
    file = disk.create(temporary_name)
    try:
        file.write(0, content)
        file.sync()
    finally:
        file.close()
    disk.rename(temporary_name, name)
    disk.sync_directory()


def read_record(disk: Disk, name: str, max_version: int = 1) -> bytes:
    return read_versioned_record(disk, name, max_version)[1]


def read_versioned_record(disk: Disk, name: str, max_version: int) -> tuple[int, bytes]:
    """Return the format version, from 1 to `max_version`, and the payload."""
    file = open_required_file(disk, name)
    try:
        return decode_envelope(file.read(0, file.get_size()), max_version, disk.get_path(name))
    finally:
        file.close()
