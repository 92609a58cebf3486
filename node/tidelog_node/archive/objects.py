"""The names and contents of an archive's objects. Each Raft group has a directory of its own:

    CLUSTER/heads/TERM                          how far the archive is complete
    CLUSTER/log/LAST-FIRST-TERM-TIME            a segment: the entries from index FIRST to LAST
    CLUSTER/snapshots/INDEX-TIME-TERM           a snapshot's manifest, written after its parts
    CLUSTER/parts/INDEX-TIME-TERM.NUMBER        some chunks of that snapshot

TERM is that of the leader that wrote the object, so two leaders never write the same name. They
upload only committed entries, so their segments agree where they overlap. TIME is log time.

An object is a format version (1 byte), a SHA-256 of its name and the rest, and MessagePack in a
Zstandard frame. So an object that is truncated, modified or stored under another name is detected.
"""

import hashlib
import re
from typing import Final, NamedTuple, TypeVar

import msgspec
import zstandard

from tidelog_node.archive.errors import ArchiveError
from tidelog_node.archive.timeline import ClockCorrection
from tidelog_node.cluster.applied_state import TermStart
from tidelog_node.errors import CorruptionError

_ContentT = TypeVar("_ContentT")

HEADS: Final = "heads"
LOG: Final = "log"
SNAPSHOTS: Final = "snapshots"
PARTS: Final = "parts"

_FORMAT_VERSION: Final = 1
_HEADER_BYTES: Final = 33


class ArchiveGap(msgspec.Struct, frozen=True):
    """The entries after `last_index`, up to `resume_index`, were compacted before their upload."""

    last_index: int
    # The log time up to which the archive was complete.
    last_ms: int
    resume_index: int


class ArchiveHead(msgspec.Struct, frozen=True):
    """The commit point of a group's archive. Its leader rewrites it even while nothing changes."""

    term: int
    # The entries up to `index` include every write that was acknowledged before `log_ms`.
    index: int
    log_ms: int
    # The archived log is contiguous from here to `index`, so it needs a snapshot in that range.
    base_index: int
    gaps: list[ArchiveGap] = []
    corrections: list[ClockCorrection] = []
    # They distinguish the cluster from one that runs on a copy of its data directories.
    term_starts: list[TermStart] = []
    # The rest is set only for a shard.
    shard_id: int = 0
    shard_token: str = ""
    sharded_cluster_id: str = ""
    # The tokens of the shards that are not standby, by shard ID.
    active_shards: dict[int, str] = {}


class SnapshotManifest(msgspec.Struct, frozen=True):
    """Marks a snapshot as complete."""

    part_count: int
    # Used only if the group's head is damaged.
    head: ArchiveHead


class SegmentKey(NamedTuple):
    """The name of a segment. Its content is a list of encoded `AppendEntries` messages."""

    last_index: int
    first_index: int
    term: int
    last_ms: int


class SnapshotKey(NamedTuple):
    """The name of a snapshot, which has the state at `index` and at the log time `log_ms`."""

    log_index: int
    log_ms: int
    term: int


def format_name(cluster_id: str, directory: str, key: tuple[int, ...]) -> str:
    """Fields have a fixed width, so that names sort as their keys do."""
    return f"{cluster_id}/{directory}/{'-'.join(f'{field:016d}' for field in key)}"


def format_part_name(cluster_id: str, snapshot: SnapshotKey, part_index: int) -> str:
    return f"{format_name(cluster_id, PARTS, snapshot)}.{part_index:08d}"


def parse_name(name: str, field_count: int) -> list[int] | None:
    """Return the key in `name`, or None if it is not the name of an archive's object."""
    key = re.fullmatch(r".*/([0-9]{16}(?:-[0-9]{16})*)(\.[0-9]{8})?", name)
    fields = [int(field) for field in key[1].split("-")] if key else []
    return fields if len(fields) == field_count else None


def encode_object(name: str, content: object) -> bytes:
    payload = zstandard.ZstdCompressor(level=1).compress(msgspec.msgpack.encode(content))
    return bytes([_FORMAT_VERSION]) + _compute_digest(name, _FORMAT_VERSION, payload) + payload


def decode_object(url: str, name: str, data: bytes, content_type: type[_ContentT]) -> _ContentT:
    payload = data[_HEADER_BYTES:]
    if not payload or data[1:_HEADER_BYTES] != _compute_digest(name, data[0], payload):
        raise CorruptionError(f"{url}/{name}", "its checksum does not match")
    if data[0] != _FORMAT_VERSION:
        raise ArchiveError(f"{url}/{name} has format version {data[0]}, which needs a later build")
    return msgspec.msgpack.decode(zstandard.decompress(payload), type=content_type)


def _compute_digest(name: str, version: int, payload: bytes) -> bytes:
    digest = hashlib.sha256(b"%d %b " % (version, name.encode()))
    digest.update(payload)
    return digest.digest()
