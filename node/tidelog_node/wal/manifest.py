"""The manifest and the sync marker. They record what the log must contain, to detect data loss.

The manifest holds the term, the vote and the list of segments. Replacing it atomically commits
every change except an append. The marker holds the synced length of the last segment.
"""

import struct
from typing import Final, final

from tidelog_node.wal.disk import Disk
from tidelog_node.wal.records import encode_envelope, read_record, write_record
from tidelog_node.wal.segment import FORMAT_VERSION, SegmentExtent

MANIFEST_FILE: Final = "log-manifest"
MARKER_FILE: Final = "log-synced"

_PAIR: Final = struct.Struct("<2q")
_EXTENT: Final = struct.Struct("<6q")


@final
class LogManifest:
    """The content of the manifest file."""

    def __init__(self, term: int, voted_for: int, extents: list[SegmentExtent]) -> None:
        self.term = term
        self.voted_for = voted_for
        # Oldest first. The last segment may have grown since; the others are immutable.
        self.extents = extents


def write_manifest(disk: Disk, manifest: LogManifest) -> None:
    parts = [_PAIR.pack(manifest.term, manifest.voted_for)]
    for extent in manifest.extents:
        parts.append(
            _EXTENT.pack(
                extent.number,
                extent.salt,
                extent.prev_index,
                extent.prev_term,
                extent.length,
                extent.last_index,
            )
        )
    write_record(disk, MANIFEST_FILE, b"".join(parts), FORMAT_VERSION)


def read_manifest(disk: Disk) -> LogManifest:
    payload = read_record(disk, MANIFEST_FILE, FORMAT_VERSION)
    term, voted_for = _PAIR.unpack_from(payload)
    extents: list[SegmentExtent] = []
    for fields in _EXTENT.iter_unpack(payload[_PAIR.size :]):
        extent = SegmentExtent(fields[0], fields[1], fields[2], fields[3])
        extent.length = fields[4]
        extent.last_index = fields[5]
        extents.append(extent)
    return LogManifest(term, voted_for, extents)


def encode_marker(extent: SegmentExtent) -> bytes:
    """Return the marker file's content. It fits in a sector, so it can be overwritten in place."""
    return encode_envelope(_PAIR.pack(extent.number, extent.length), FORMAT_VERSION)


def read_marker(disk: Disk) -> tuple[int, int]:
    """Return a segment's number and a length up to which that segment was synced."""
    number, length = _PAIR.unpack(read_record(disk, MARKER_FILE, FORMAT_VERSION))
    return number, length
