"""The membership of a Raft group, which the dissertation calls its configuration (§4)."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

from librt.strings import BytesWriter, read_i64_le, read_u32_le, write_i64_le, write_u32_le

# Member IDs are positive and never reused. This value means "no member", also on disk.
NO_NODE_ID: Final = 0


@dataclass(frozen=True)
class Membership:
    """The IDs of a group's voters and learners."""

    voters: tuple[int, ...]
    # Learners receive the log, but do not count towards a quorum (§4.2.1).
    learners: tuple[int, ...]
    # Opaque application data that is replicated with the membership.
    context: bytes

    @staticmethod
    def create(
        voters: Iterable[int], learners: Iterable[int] = (), context: bytes = b""
    ) -> "Membership":
        return Membership(tuple(sorted(voters)), tuple(sorted(learners)), context)

    @property
    def members(self) -> tuple[int, ...]:
        return self.voters + self.learners

    @property
    def quorum_size(self) -> int:
        return len(self.voters) // 2 + 1

    def validate_change(self, proposed: "Membership") -> None:
        """Raise ValueError unless `proposed` is a valid single-server change (§4.1)."""
        if len(set(proposed.voters) ^ set(self.voters)) > 1:
            raise ValueError(
                f"voters must change one at a time, not from {self.voters} to {proposed.voters}"
            )
        if not proposed.voters or len(set(proposed.members)) < len(proposed.members):
            raise ValueError(
                "a membership needs at least one voter and no duplicate IDs, "
                f"but has voters {proposed.voters} and learners {proposed.learners}"
            )

    def encode(self) -> bytes:
        out = BytesWriter()
        write_u32_le(out, len(self.voters))
        write_u32_le(out, len(self.learners))
        for member in self.members:
            write_i64_le(out, member)
        out.write(self.context)
        return out.getvalue()

    @staticmethod
    def decode(data: bytes) -> "Membership":
        voter_count = int(read_u32_le(data, 0))
        end = 8 + 8 * (voter_count + int(read_u32_le(data, 4)))
        members = [int(read_i64_le(data, offset)) for offset in range(8, end, 8)]
        return Membership.create(members[:voter_count], members[voter_count:], data[end:])


# The membership of a new node, until it receives the log of the group that it joins.
EMPTY_MEMBERSHIP: Final = Membership((), (), b"")
