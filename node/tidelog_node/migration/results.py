"""What an import reports for each key."""

from dataclasses import dataclass, field
from enum import Enum

from tidelog_node.migration.key_reader import is_expiring_soon

# The length of a missing key. An empty string or stream has length 0.
MISSING_LENGTH = -1


class ImportOutcome(Enum):
    """What the import did with a key. The values appear in the `--json` output."""

    IDENTICAL = "identical"
    # The source changed while it was being copied.
    BEHIND = "behind"
    REJECTED = "refused"
    # The source no longer has the key, but its copy still exists.
    ORPHANED = "left over"
    PRUNED = "pruned"
    # The key's type is not one of those to import.
    SKIPPED = "skipped"


@dataclass(slots=True)
class CopyStats:
    """What a copier has written, and what it has verified."""

    # The entries of a stream, or the elements of another type. A string is one element.
    entries_copied: int = 0
    pending_copied: int = 0
    # The key's length in the source, once it is verified as identical.
    verified_length: int | None = None
    # When the key or the first of its fields expires. It is not set for a stream.
    first_expiry_ms: int | None = None

    def matches_length(self, length: object) -> bool:
        """Return whether the copy may still be identical to a source key of `length`.

        The copy expires too, so a source that has shrunk by expiry has not changed.
        """
        if not isinstance(length, int) or self.verified_length is None:
            return False
        return length == self.verified_length or (
            length < self.verified_length and is_expiring_soon(self.first_expiry_ms)
        )


@dataclass(frozen=True, slots=True)
class ImportResult:
    """The outcome of the import for one key."""

    db: int
    key: bytes
    # None for a skipped key that the source's user may not read.
    type_name: str | None
    outcome: ImportOutcome
    reason: str = ""
    stats: CopyStats = field(default_factory=CopyStats)
