"""Log entries, and the metadata that replaces a compacted prefix of the log."""

from dataclasses import dataclass
from typing import Final, final

from librt.strings import BytesWriter, read_i64_le, write_i64_le

from tidelog_node.raft.membership import Membership

# Entry kinds, as stored on disk. An empty command is a no-op that only advances log time.
COMMAND: Final = 0
MEMBERSHIP: Final = 1

# Added to the size of each entry's data, so that byte limits also bound the count of empty entries.
ENTRY_OVERHEAD_BYTES: Final = 64


@final
class Entry:
    """A log entry. `time_ms` comes from the leader's clock, so it is equal on all replicas."""

    def __init__(self, index: int, term: int, time_ms: int, kind: int, data: bytes) -> None:
        self.index = index
        self.term = term
        self.time_ms = time_ms
        self.kind = kind
        self.data = data

    def get_size_bytes(self) -> int:
        return len(self.data) + ENTRY_OVERHEAD_BYTES


@dataclass(frozen=True)
class SnapshotMetadata:
    """The last index, term, time and membership that a checkpoint or a snapshot covers."""

    index: int
    term: int
    time_ms: int
    membership: Membership

    def encode(self) -> bytes:
        out = BytesWriter()
        write_i64_le(out, self.index)
        write_i64_le(out, self.term)
        write_i64_le(out, self.time_ms)
        out.write(self.membership.encode())
        return out.getvalue()

    @staticmethod
    def decode(data: bytes) -> "SnapshotMetadata":
        membership = Membership.decode(data[24:])
        return SnapshotMetadata(
            read_i64_le(data, 0), read_i64_le(data, 8), read_i64_le(data, 16), membership
        )
